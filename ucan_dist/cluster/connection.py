"""Connects to Ray: the one that the caller has started, or else the cluster at an address, or else an embedded one."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any, Self

from ucan_dist.cluster.address import choose_address, find_head, url_refusal
from ucan_dist.cluster.capacity import Capacity
from ucan_dist.cluster.embedded import embedded_ray, environment
from ucan_dist.cluster.gpu_pool import GpuPool
from ucan_dist.cluster.imports import Preload, import_modules
from ucan_dist.cluster.outcome import guarded
from ucan_dist.cluster.quiet import quiet_ray
from ucan_dist.cluster.ray_internals import is_ray_client, sigterm_left_alone
from ucan_dist.config import Resources
from ucan_dist.errors import InputError, debugging, first_line
from ucan_dist.gpu_access import without_gpus
from ucan_dist.storage.folder import Folder

RETRIES = 5
"""How often work is retried after its worker dies. This outlasts a few lost nodes, yet ends work that kills workers."""

_RAY_VARIABLES = {
    "RAY_DATA_LOG_LEVEL": "ERROR",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # each checkpoint waits for the next check
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # after which the cluster is counted again
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # a task that was given no GPU sees none
    "RAY_AIR_NEW_OUTPUT": "0",  # this and the next keep Tune from printing and writing logs of its own
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}
_ALLOCATOR_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),  # the most that glibc allows
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),  # room for a batch of rows and its aligned copy
    "MIMALLOC_PURGE_DELAY": "5000",  # in milliseconds, which outlasts the gap between two tasks
}
"""A run's workers keep freed memory for their next batch. glibc and Arrow's allocator would give it back to the system
at once, and faulting it in again doubled the system time of building shards. The user's own values win."""
_FORWARDED_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "UCAN_DEBUG")
"""Workers get these from the driver. Credentials are left out, since anyone who can see the cluster could read them."""
_JOB_WORKING_DIR = "/runtime_resources/working_dir_files/"
"""A part of the path under which Ray unpacks the `--working-dir` of a submitted job."""


class Cluster:
    """A lazy connection to Ray, which lasts until the end of the `with` block.

    Nothing is started until `ray` or `capacity` is first used, so a run with no work to do never pays for Ray. A Ray
    that the caller has started is used in place of `address`, and is left running.

    `marker` is the folder and name of a file in the output. On connecting, every node is checked to see that file.
    `preload` names the modules that the work will need.
    """

    def __init__(
        self,
        address: str | None,
        resources: Resources,
        marker: tuple[Folder, str] | None = None,
        preload: Preload | None = None,
    ) -> None:
        self._address, self._resources, self._marker = None, resources, marker
        self._preload = preload or Preload()
        if not _has_started_ray():
            self._address = choose_address(address)
        elif is_ray_client():
            raise url_refusal("ray://", "The address that ray.init() was given")
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(without_gpus())  # Ray gives the driver no GPU, and may give this node's to others.
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @functools.cached_property
    def ray(self) -> Any:
        """The `ray` module, connected. It must not be imported earlier, since it reads its settings on import."""
        variables = _RAY_VARIABLES | {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
        if self._preload.workers:
            variables |= {name: os.environ.get(name, value) for name, value in _ALLOCATOR_VARIABLES.items()}
        self._cleanup.enter_context(environment(variables))
        self._cleanup.enter_context(quiet_ray())
        if not _has_started_ray():
            level = logging.INFO if debugging() else logging.CRITICAL
            options: dict[str, Any] = {"logging_level": level, "log_to_driver": debugging()}
            if self._address is None:
                if self._resources.gpus is None and _has_cpu_build_of_torch():
                    options["num_gpus"] = 0  # Ray would count this machine's GPUs, and train on one core for each.
                self._cleanup.enter_context(embedded_ray(variables, self._preload.workers, **options))
                self._marker = None  # The only node is this machine.
            else:
                self._cleanup.enter_context(_connected(self._address, runtime_env={"env_vars": variables}, **options))
        if self._marker:
            _check_output_is_shared(sys.modules["ray"], *self._marker)
        return sys.modules["ray"]

    def warm_up(self, task_count: int) -> None:
        """Have workers for `task_count` tasks start and import what they need, while the driver does the same.

        Left to the first Dataset, the workers would only begin after the driver had imported Ray Data and started its
        two actors. A driver that has imported it already has used the cluster before, whose workers are warm.
        """
        load = self.ray.remote(import_modules).options(name="ucan-import", max_retries=0)
        for _ in range(0 if "ray.data" in sys.modules else min(task_count, self.capacity.cpus)):
            load.remote(["ray.data", *self._preload.workers])
        import_modules(["ray.data", *self._preload.driver])

    @functools.cached_property
    def capacity(self) -> Capacity:
        """What the run can use of this cluster. Asking for it connects to Ray."""
        return Capacity(self.ray, self._resources)

    @functools.cached_property
    def gpu_pool(self) -> GpuPool:
        """The actors that do tasks' arithmetic on the run's GPUs, if it has any. Asking for it connects to Ray."""
        return self._cleanup.enter_context(contextlib.closing(GpuPool(self.ray, self.capacity)))


def _has_cpu_build_of_torch() -> bool:
    return any(build.version.endswith("+cpu") for build in metadata.distributions(name="torch"))


def _has_started_ray() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextlib.contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    """Join the cluster at `address` for the length of the block. `options` are passed to `ray.init`."""
    import ray

    # Ray takes `auto` to mean RAY_ADDRESS, which may be there for `ray job submit` and hold the dashboard's URL.
    inherited = os.environ.get("RAY_ADDRESS", "")
    with environment({"RAY_ADDRESS": None} if "://" in inherited or inherited == "local" else {}):
        head = find_head(address)
    try:
        try:
            # Ray would refuse a variable that a submitted job's runtime environment sets too, even to the same value.
            with environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}), sigterm_left_alone():
                ray.init(head, **options)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Cannot reach Ray at {address}: {first_line(error)}") from None
        yield
    finally:
        ray.shutdown()


def _check_output_is_shared(ray: Any, folder: Folder, name: str) -> None:
    """Raise an `InputError` unless every node with CPUs can see the file `name`, and the folder outlives the job."""
    if folder.is_local and _JOB_WORKING_DIR in folder.root:
        raise InputError(
            "The output is inside the job's copy of its working folder, which Ray deletes when the job ends. "
            "Give a URI, or an absolute path on a disk that all nodes share."
        )
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    task = ray.remote(num_cpus=0)(guarded)
    on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    checks = [
        task.options(scheduling_strategy=on_node(node["NodeID"], soft=True)).remote(_why_not_visible, folder, name)
        for node in nodes
    ]
    for node, outcome in zip(nodes, ray.get(checks), strict=True):
        if reason := outcome.open():
            raise InputError(
                f"The node at {node['NodeManagerAddress']} cannot see {folder.uri()}: {reason} "
                "The output must be in an object store, or on a disk that all nodes share."
            )


def _why_not_visible(folder: Folder, name: str) -> str | None:
    """Return why this node cannot see the file, or None if it can."""
    try:
        return None if folder.has(name) else "it is not there."
    except PermissionError as error:
        return first_line(error)
