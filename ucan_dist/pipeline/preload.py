"""What a run's processes import while Ray starts, so that no stage has to wait for an import later."""

from ucan_dist.cluster.imports import Preload
from ucan_dist.pipeline.request import Request

_FOR_EVERY_RUN = (
    "ucan_dist.pipeline.build",
    "ucan_dist.pipeline.input_dataset",
    "ucan_dist.pipeline.check_task",
    "ucan_dist.pipeline.fit",
)
"""These bring in Ray Data and torch. FAISS is quick to import, and its GPU build may load CUDA, so it is left out."""
_FOR_TRAINING = ("ucan_dist.pipeline.tuner", "ucan_dist.pipeline.trainer")


def preload_for(request: Request, fresh: bool) -> Preload:
    """Return the modules that this run is going to need. The driver needs torch only if the run fits new maps."""
    if request.reused:
        return Preload(workers=_FOR_EVERY_RUN)
    is_sure_to_fit = fresh or request.current is None
    return Preload(workers=_FOR_EVERY_RUN + _FOR_TRAINING, driver=("ucan_dist.pipeline.fit",) if is_sure_to_fit else ())
