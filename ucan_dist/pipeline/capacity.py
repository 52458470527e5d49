"""How much of a cluster a run may ask for. Nodes come and go, so nothing here is remembered but what was once there."""

import math
from typing import Any

from ucan_dist.config import Resources
from ucan_dist.errors import InputError, UcanError

TASKS_PER_GPU = 8


class Capacity:
    def __init__(self, ray: Any, resources: Resources) -> None:
        self._ray, self._resources = ray, resources
        self._scales_to: dict[str, int] = ray._private.state.state.get_max_resources_from_cluster_config() or {}
        """What an autoscaler could start. Empty on a fixed cluster."""
        most = max(self._present("GPU"), self._scales_to.get("GPU", 0))
        if resources.gpus is not None and resources.gpus > most:
            raise InputError(
                f"resources.gpus is {resources.gpus}, and the cluster has at most {most}. Lower it, or leave it out."
            )
        self.uses_gpus = bool(self._present("GPU") if resources.gpus is None else resources.gpus)
        self._needed = [kind for kind in ("CPU", "GPU")[: 1 + self.uses_gpus] if self._present(kind)]

    @property
    def autoscales(self) -> bool:
        return bool(self._scales_to)

    @property
    def cpus(self) -> int:
        return max(1, self._present("CPU"))

    @property
    def gpus(self) -> int:
        """How many to use."""
        if not self.uses_gpus:
            return 0
        present = self._present("GPU")
        return max(1, min(self._resources.gpus or present, max(present, self._scales_to.get("GPU", 0))))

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
        """For each of these Train workers, which must all be placed at once. If they outnumber devices, they share."""
        return {"CPU": 0, "GPU": _share(self.gpus, workers)} if self.uses_gpus else {"CPU": _share(self.cpus, workers)}

    def check(self) -> None:
        """Raises if work is waiting for something that has gone, and that no autoscaler will bring back."""
        for kind in self._needed:
            if not self._present(kind) and not self._scales_to.get(kind):
                raise UcanError(
                    f"The cluster has lost its last {kind}. The same command goes on from what was finished."
                )

    def _present(self, kind: str) -> int:
        return int(self._ray.cluster_resources().get(kind, 0))


def _share(devices: int, users: int) -> float:
    """A whole number of users fit on each device, as they must when the devices are on different nodes."""
    return math.floor(10_000 / math.ceil(users / devices)) / 10_000
