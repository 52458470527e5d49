"""Reaching Ray, and spreading work over it."""

import contextlib
import functools
import logging
import os
import pickle
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ucan_dist.config import Resources
from ucan_dist.errors import InputError, UcanError, explained
from ucan_dist.pipeline.embedded import embedded_ray, environment
from ucan_dist.store.folder import Folder, patient, traffic

T = TypeVar("T")
R = TypeVar("R")

TASKS_PER_GPU = 8
RETRIES = 5
_QUIET = {
    "RAY_DATA_LOG_LEVEL": "ERROR",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # each checkpoint waits for the next check
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # a task that was given no GPU sees none
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}
_FORWARDED = ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION")
"""Where the storage is. Credentials are never sent: a runtime environment can be read by all who can see the cluster."""


@dataclass(frozen=True)
class Outcome:
    """What comes back from a worker. An error travels as a value, so that it is not retried or wrapped by Ray."""

    value: Any
    error: UcanError | None
    moved: Counter[str]

    def open(self) -> Any:
        traffic.update(self.moved)
        if self.error:
            raise self.error
        return self.value


def guarded(work: Callable[..., Any], *arguments: Any) -> Outcome:
    """Runs in a worker."""
    before = traffic.copy()
    try:
        return Outcome(patient(work)(*arguments), None, traffic - before)
    except Exception as error:
        if os.environ.get("UCAN_DEBUG"):
            raise
        return Outcome(None, explained(error), traffic - before)


class Cluster:
    """Ray is reached only when there is first something for it to do."""

    def __init__(self, address: str | None, resources: Resources) -> None:
        self.address, self.resources = address or os.environ.get("RAY_ADDRESS"), resources
        self.marker: tuple[Folder, str] | None = None
        """A file that every node must be able to see."""
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._exits.close()
        if isinstance(error, Exception) and not isinstance(error, UcanError) and not os.environ.get("UCAN_DEBUG"):
            raise explained(error) from error

    @functools.cached_property
    def ray(self) -> Any:
        settings = _QUIET | {name: os.environ[name] for name in (*_FORWARDED, "UCAN_DEBUG") if name in os.environ}
        self._exits.enter_context(environment(settings))
        self._exits.enter_context(_silence())
        options = {"logging_level": logging.CRITICAL, "log_to_driver": bool(os.environ.get("UCAN_DEBUG"))}
        running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        if not running and self.address in (None, "local"):
            self._exits.enter_context(embedded_ray(settings, **options))
            return sys.modules["ray"]
        import ray

        if not running:
            self._exits.callback(ray.shutdown)
            try:
                ray.init(self.address, runtime_env={"env_vars": settings}, **options)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Cannot reach Ray at {self.address}: {str(error).splitlines()[0]}") from None
        self._check_storage(ray)
        return ray

    @functools.cached_property
    def gpus(self) -> int:
        """How many to use."""
        present, wanted = int(self.ray.cluster_resources().get("GPU", 0)), self.resources.gpus
        most = (self.ray._private.state.state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)
        if wanted is not None and wanted > max(present, most):
            raise InputError(
                f"resources.gpus is {wanted}, and the cluster has at most {max(present, most)}. Lower it, or leave it out."
            )
        return present if wanted is None else wanted

    @property
    def cpus(self) -> int:
        return max(1, int(self.ray.cluster_resources().get("CPU", 0)))

    @property
    def workers(self) -> int:
        """How many stacks can train at once."""
        return self.gpus or self.cpus

    @property
    def slots(self) -> int:
        """How many tasks can use a device at once. Several share a GPU, so that some read and write while others compute."""
        return self.gpus * min(TASKS_PER_GPU, max(1, self.cpus // self.gpus)) if self.gpus else self.cpus

    def share(self, device: bool) -> dict[str, float]:
        """The resources of one task. Asking for the GPUs here refuses a number that cannot be had before any work."""
        gpu = int(1000 * self.gpus / self.slots) / 1000
        return {"num_cpus": 1, "num_gpus": gpu if device else 0}

    def tasks(self, work: Callable[[T], R], items: Sequence[T], device: bool = False) -> Iterator[tuple[int, R]]:
        """Each item's position and result, as they finish."""
        task = self.ray.remote(guarded).options(max_retries=RETRIES, **self.share(device))
        shared = self.ray.put(work)
        waiting = {task.remote(shared, item): place for place, item in enumerate(items)}
        try:
            while waiting:
                (done,), _ = self.ray.wait(list(waiting))
                yield waiting.pop(done), self.ray.get(done).open()
        finally:
            for left in waiting:
                self.ray.cancel(left)

    def dataset(self, work: Callable[[T], R], items: Sequence[T], device: bool = False) -> Iterator[tuple[int, R]]:
        """The same through Ray Data, for passes over the input. Its rows name the files, and the data stays in the workers."""
        shared = self.ray.put(work)
        import ray.data

        context = ray.data.DataContext.get_current().copy()
        context.enable_progress_bars = context.print_on_execution_start = False

        def process(row: dict[str, Any]) -> dict[str, Any]:
            return {"place": row["place"], "outcome": pickle.dumps(guarded(ray.get(shared), pickle.loads(row["item"])))}

        with ray.data.DataContext.current(context):
            rows = [{"place": place, "item": pickle.dumps(item)} for place, item in enumerate(items)]
            mapped = ray.data.from_items(rows, override_num_blocks=len(rows)).map(process, **self.share(device))
        for row in mapped.iter_rows():
            yield int(row["place"]), pickle.loads(row["outcome"]).open()

    def _check_storage(self, ray: Any) -> None:
        if self.marker is None:
            return
        folder, name = self.marker
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        look = ray.remote(num_cpus=0)(guarded)
        pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        looks = [
            look.options(scheduling_strategy=pinned(node["NodeID"], soft=True)).remote(folder.read_if_there, name)
            for node in nodes
        ]
        for node, outcome in zip(nodes, ray.get(looks), strict=True):
            if outcome.value is None:
                raise InputError(
                    f"The node at {node['NodeManagerAddress']} cannot see {folder.uri()}. {outcome.error or ''}"
                    "On a cluster, the output must be in an object store or on a disk that all nodes share."
                )


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Ray's libraries set up their loggers as they are imported, so only a switch above all loggers holds."""
    before = logging.root.manager.disable
    with warnings.catch_warnings():
        if not os.environ.get("UCAN_DEBUG"):
            warnings.simplefilter("ignore")
            logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(before)
