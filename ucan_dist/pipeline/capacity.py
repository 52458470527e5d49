"""How much of a cluster a run may ask for. Nodes come and go, so nothing here is remembered but what was once there."""

import math
from typing import Any

from ucan_dist.config import Resources
from ucan_dist.errors import InputError, UcanError
from ucan_dist.pipeline.autoscaler import has_autoscaler, start_gpus

TASKS_PER_GPU = 8


class Capacity:
    def __init__(self, ray: Any, resources: Resources) -> None:
        self._ray, self._resources = ray, resources
        self.autoscales = has_autoscaler()
        """Whether missing nodes can be expected to come."""
        wanted, present = resources.gpus or 0, self._present("GPU")
        if wanted > present and not (self.autoscales and (present or start_gpus(wanted))):
            raise InputError(
                f"resources.gpus is {wanted}, and the cluster has at most {present}. Lower it, or leave it out."
            )
        self.uses_gpus = bool(present if resources.gpus is None else wanted)
        self._needed = [kind for kind in ("CPU", "GPU")[: 1 + self.uses_gpus] if self._present(kind)]

    @property
    def cpus(self) -> int:
        return max(1, self._present("CPU"))

    @property
    def gpus(self) -> int:
        """How many to use. Work for those that an autoscaler has yet to start is what makes it start them."""
        return (self.autoscales and self._resources.gpus) or self._ready_gpus

    @property
    def workers(self) -> int:
        """How many stacks train at once."""
        return self._resources.train_workers or self.gpus or self.cpus

    @property
    def slots(self) -> int:
        """How many tasks run at once. Several share a GPU, so that some read and write while others compute."""
        gpus, cpus = self.gpus, self.cpus
        return gpus * min(TASKS_PER_GPU, max(1, cpus // gpus)) if gpus else cpus

    def for_task(self, device: bool) -> dict[str, float]:
        return {"num_cpus": 1, "num_gpus": _share(self.gpus, self.slots) if device and self.uses_gpus else 0}

    def for_worker(self, workers: int) -> dict[str, float]:
        """For each of these Train workers, which must all be placed at once, and so share the devices that are up."""
        if self.uses_gpus:
            return {"CPU": 0, "GPU": _share(self._ready_gpus, workers)}
        return {"CPU": _share(self.cpus, workers)}

    def check(self) -> None:
        """Raises if work is waiting for something that has gone, and that no autoscaler will bring back."""
        for kind in self._needed:
            if not self._present(kind) and not self.autoscales:
                raise UcanError(
                    f"The cluster has lost its last {kind}. The same command goes on from what was finished."
                )

    @property
    def _ready_gpus(self) -> int:
        present = self._present("GPU")
        return max(1, min(self._resources.gpus or present, present)) if self.uses_gpus else 0

    def _present(self, kind: str) -> int:
        return int(self._ray.cluster_resources().get(kind, 0))


def _share(devices: int, users: int) -> float:
    """A whole number of users fit on each device, as they must when the devices are on different nodes."""
    return math.floor(10_000 / math.ceil(users / devices)) / 10_000
