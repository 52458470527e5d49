"""Every use of Ray that its public API does not cover, each with the reason for it.

Ray may change any of these in any release. `tests/cluster/test_ray_internals.py` has a test for each that fails when it
does, and a test that no other module reaches into Ray. Run them before widening the range of Ray versions.
"""

import contextlib
import contextvars
import functools
import importlib
import pickle
import runpy
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ucan_dist.errors import debugging

# Running stages


class KeyValueStore:
    """The keys under one prefix in the head's key-value store. It can be pickled, and used by tasks and the driver.

    The public way to share state is an actor, which costs a process of its own and can die with a worker node.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def put(self, key: str, value: bytes, overwrite: bool = True) -> None:
        """Store a value. Without `overwrite`, an earlier value stays."""
        _internal_kv()._internal_kv_put(self._prefix + key, value, overwrite)

    def get(self, key: str) -> bytes | None:
        """Return a key's value, or None if it has none."""
        return _internal_kv()._internal_kv_get(self._prefix + key)

    def keys(self, prefix: str) -> list[str]:
        """Return the keys that begin with `prefix`."""
        found = _internal_kv()._internal_kv_list(self._prefix + prefix)
        return [key.decode().removeprefix(self._prefix) for key in found]

    def delete(self, prefix: str = "") -> None:
        """Delete the keys that begin with `prefix`."""
        _internal_kv()._internal_kv_del(self._prefix + prefix, del_by_prefix=True)


def _internal_kv() -> Any:
    from ray.experimental import internal_kv

    return internal_kv


_on_dataset_step: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar("on_dataset_step")


class _DatasetStepCallback:
    """Stands in for Ray Data's `ExecutionCallback`. Ray makes one, without arguments, in the thread that executes."""

    def __init__(self) -> None:
        self._on_step = _on_dataset_step.get(lambda: None)

    def on_execution_step(self, _executor: Any) -> None:
        self._on_step()

    def before_execution_starts(self, *_: Any) -> None:
        """Do nothing."""

    after_execution_succeeds = after_execution_fails = before_execution_starts


@contextlib.contextmanager
def watching_dataset(dataset: Any, on_step: Callable[[], None]) -> Iterator[None]:
    """Have Ray Data call `on_step` several times a second while the block executes `dataset`. An error stops it.

    `Dataset.write_datasink` returns only at the end. It has no public way to report progress, or to give up on a
    cluster that has lost its last CPU.
    """
    callbacks = dataset.context.custom_execution_callback_classes
    token = _on_dataset_step.set(on_step)
    callbacks.append(_DatasetStepCallback)
    try:
        yield
    finally:
        callbacks.remove(_DatasetStepCallback)
        _on_dataset_step.reset(token)


def free_resources_by_node() -> list[dict[str, float]]:
    """Return what each node has free. `ray.available_resources` adds the nodes up, but a task needs room on one."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


@contextlib.contextmanager
def trials_without_credentials() -> Iterator[None]:
    """Keep Tune from adding variables of its own to its trials' runtime environment, for which it has no option.

    It would copy the driver's AWS keys there, where anyone who can see the cluster could read them. And with any
    variable that the run's tasks lack, a trial cannot take over a worker that has already imported torch.
    """
    from ray.tune.execution import class_cache

    harmless = {name for name in class_cache.ENV_VARS_TO_PROPAGATE if not name.startswith("AWS_")}
    with _replaced(class_cache, "ENV_VARS_TO_PROPAGATE", harmless), _replaced(class_cache, "DEFAULT_ENV_VARS", {}):
        yield


def tune_without_usage_tags() -> contextlib.AbstractContextManager[None]:
    """Keep Tune from noting which callbacks are in use, which it does even with usage reports off.

    To recognise them it imports MLflow, Weights & Biases and others, if they are installed. That takes seconds.
    """
    from ray.air._internal import usage

    return _replaced(usage, "tag_callbacks", lambda _: None)


def drop_idle_cleaner(trainer: Any) -> None:
    """Keep a trainer from starting the actor that frees its CPUs if its controller dies, where that cannot work.

    The actor asks the dashboard about the controller. In a Ray without one it only adds two seconds to the training.
    """
    import ray
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback as Cleaner

    if not ray._private.worker.get_dashboard_url():
        create = trainer._create_default_callbacks
        trainer._create_default_callbacks = lambda: [each for each in create() if not isinstance(each, Cleaner)]


def latest_trial_error(trial: Any) -> BaseException | None:
    """Return a Tune trial's latest error, from the driver's own disk. The public copy is uploaded only later."""
    return pickle.loads(Path(trial.pickled_error_file).read_bytes()) if trial.pickled_error_file else None


def is_placement_timeout(error: BaseException) -> bool:
    """Return whether this is the error that Ray Train's controller meets if its workers are not placed in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)


# Starting and joining Ray

NO_DASHBOARD = "127.0.0.1:none"
"""The dashboard's address in a Ray that has none. Its port is no number, so a request fails before it is sent.

Train and Data ask the dashboard about their actors and tasks. With no address they would wait 40 s for one, and with
Ray's default they would send the token to whatever listens on port 8265."""
_AGENT_WITHOUT_MODULES = (
    "import runpy, sys, ray.dashboard.utils as utils; utils.get_all_modules = lambda _: []; "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)
"""Runs the dashboard's agent, which a raylet needs, without its modules. Even a minimal one would import them all."""


def is_ray_client() -> bool:
    """Return whether this process is connected through Ray Client, which `ray.is_initialized` does not tell apart."""
    from ray.util.client import ray as client

    return bool(client.is_connected())


def head_address(address: str) -> str:
    """Return the HOST:PORT that `ray.init(address)` would connect to, so that it can be checked first."""
    from ray._private.services import canonicalize_bootstrap_address

    return str(canonicalize_bootstrap_address(address))


def container_cpus() -> float:
    """Return the CPUs that Ray would count: it heeds a container's limit, but not the affinity that has to cap it."""
    from ray._private.utils import get_num_cpus

    return get_num_cpus()


def embedded_options(temp_folder: str) -> dict[str, Any]:
    """Return the options of `ray.init` that keep all of Ray's files in one folder, and save time at its start.

    Ray would wait for a first worker on each CPU, which no task could use, since it lacks the run's variables.
    """
    switched_off = ("enable_metrics_collection", "enable_worker_prestart", "prestart_worker_first_driver")
    return {"_temp_dir": temp_folder, "_system_config": dict.fromkeys(switched_off, False)}


@contextlib.contextmanager
def lean_head(worker_script: str | None) -> Iterator[None]:
    """Have the block's `ray.init` start only the processes that a private Ray needs, for which it has no options.

    Each of these takes one to three CPU seconds to start: the autoscaler's monitor, the monitor that sends workers'
    logs to the driver, the dashboard's head, which without a dashboard only reports usage, and the modules of
    its agent. `worker_script`, if given, is what the raylet runs to start a worker.
    """
    from ray._private import parameter, ray_constants, services, utils

    parameters = functools.partial(
        parameter.RayParams, no_monitor=True, include_log_monitor=debugging(), setup_worker_path=worker_script
    )
    python_for = services._build_python_executable_command_memory_profileable

    def lean_python_for(component: str, session_folder: str) -> list[str]:
        is_agent = component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT
        return python_for(component, session_folder) + (["-P", "-c", _AGENT_WITHOUT_MODULES] if is_agent else [])

    with (
        _replaced(services, python_for.__name__, lean_python_for),
        _replaced(parameter, "RayParams", parameters),
        _replaced(services, "start_api_server", lambda *_, **__: ("", None)),
        _replaced(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield
    key, namespace = ray_constants.DASHBOARD_ADDRESS, ray_constants.KV_NAMESPACE_DASHBOARD
    _internal_kv()._internal_kv_put(key, NO_DASHBOARD.encode(), namespace=namespace)


def loopback_only() -> contextlib.AbstractContextManager[None]:
    """Keep Ray's addresses on loopback. Ray reads that variable on import, which the caller may have done long ago."""
    from ray._private import ray_constants

    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextlib.contextmanager
def sigterm_left_alone() -> Iterator[None]:
    """Keep `ray.init` from taking SIGTERM over, for which it has no option.

    Its Python handlers exit with code 1 or 15, and its native one prints a stack dump. That one also prints the stack
    after a crash, so it stays when debugging.
    """
    from ray._private import ray_constants, utils

    no_native_handler = ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER or not debugging()
    with (
        _replaced(utils, "set_sigterm_handler", lambda _: None),
        _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", no_native_handler),
    ):
        yield


def own_process_groups() -> contextlib.AbstractContextManager[None]:
    """Start Ray's processes outside the caller's process group, to which `timeout` and `kill %1` send SIGTERM.

    The driver can then stop its work on a Ray that still answers. Linux ends those processes if the driver is killed.
    Elsewhere Ray relies on the shared group for that, so nothing changes there.
    """
    from ray._private import services

    options = {"process_group": 0} if sys.platform == "linux" else {}
    return _replaced(services, "ConsolePopen", functools.partial(services.ConsolePopen, **options))


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a module for the length of the block. It raises if Ray no longer has the attribute."""
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


# Forked workers. Ray has no public way to start a worker other than as a new Python process.

LATE_IMPORTS = {
    "ray": (
        "pydantic.v1.fields",
        "ray._private.arrow_serialization",
        "ray.dag.compiled_dag_node",
        "starlette.requests",
    ),
    "ray.data": ("ray.data._internal.issue_detection", "ray.data._internal.planner.plan_udf_map_op"),
}
"""What each library imports only once a worker is running, which takes about 0.2 s in every worker."""


def ordinary_worker_script() -> str:
    """Return the path of the script that a raylet runs to start a worker."""
    from ray._private import ray_constants

    return str(Path(ray_constants.__file__).parent / "workers" / ray_constants.SETUP_WORKER_FILENAME)


def prepare_for_forked_workers() -> None:
    """Import what every worker imports, and name this process, which Ray can do only with its first environment."""
    import ray._private.workers.default_worker
    import ray._private.workers.setup_worker

    ray._raylet.setproctitle("ucan fork server")
    for name in [name for library, names in LATE_IMPORTS.items() if library in sys.modules for name in names]:
        with contextlib.suppress(ImportError):  # Starlette is optional.
            importlib.import_module(name)


def worker_for(arguments: Sequence[str]) -> Callable[[], object] | None:
    """Do what `ordinary_worker_script` does with these arguments, but return the worker as a function to call here.

    Return None if the worker's runtime environment does more than set variables, since that needs a new process.
    """
    from ray._private.runtime_env.context import RuntimeEnvContext
    from ray._private.utils import update_envs
    from ray._private.workers.setup_worker import parser

    options, command = parser.parse_known_args(arguments)
    context = RuntimeEnvContext.deserialize(options.serialized_runtime_env_context or "{}")
    if vars(context) != vars(RuntimeEnvContext(env_vars=context.env_vars)) or not command[0].endswith(".py"):
        return None
    update_envs(context.env_vars)
    sys.argv = command
    return functools.partial(runpy.run_path, command[0], run_name="__main__")


# The autoscaler. Its public API can make a request, but can neither read the standing one nor give the answer.


def has_autoscaler() -> bool:
    """Return whether the cluster runs version 2 of the autoscaler, as those of `ray up` and KubeRay do.

    Such a cluster replaces the nodes that it loses, but need not be able to grow: `ray start` turns version 2 on in
    every KubeRay head, and without `enableInTreeAutoscaling` it only watches. Any other cluster has version 1.
    """
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return bool(is_autoscaler_v2(fetch_from_server=True))


def requested_bundles() -> list[dict[str, float]]:
    """Return the resources of each bundle in the cluster's standing `request_resources` call."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    state = get_cluster_resource_state(_internal_kv().internal_kv_get_gcs_client())
    groups = (group for constraint in state.cluster_resource_constraints for group in constraint.resource_requests)
    return [dict(group.request.resources_bundle) for group in groups for _ in range(group.count)]


def request_bundles(bundles: list[dict[str, float]]) -> int:
    """Replace the cluster's standing request, and return a version of the cluster's state that includes it."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state, request_cluster_resources

    gcs = _internal_kv().internal_kv_get_gcs_client()
    request_cluster_resources(gcs.address, [{"resources": bundle} for bundle in bundles])
    return get_cluster_resource_state(gcs).cluster_resource_state_version


class AutoscalerReport(NamedTuple):
    """What the autoscaler said in its latest round."""

    state_version: int
    """The version of the cluster's state that it looked at."""
    can_meet_request: bool


def autoscaler_report() -> AutoscalerReport:
    """Return the autoscaler's latest report."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    status = GetClusterStatusReply.FromString(_internal_kv().internal_kv_get_gcs_client().get_cluster_status())
    report = status.autoscaling_state
    return AutoscalerReport(
        report.last_seen_cluster_resource_state_version, not report.infeasible_cluster_resource_constraints
    )


# Ray Serve


def serve_http_address() -> tuple[str, int]:
    """Return the HTTP host and port that Serve was started with. `serve.start` ignores its own if Serve is running."""
    from ray.serve.context import _get_global_client

    options = _get_global_client().http_config
    return options.host or "127.0.0.1", options.port  # Serve has no host if it runs no proxy


def keep_replica_on_node_address() -> None:
    """Make this replica's gRPC port listen only on the node's address. Call it from the replica's constructor.

    Once the constructor has run, Serve opens that port on all interfaces, and no setting prevents it. Other replicas
    only ever dial the node's address, which in an embedded Ray is loopback.
    """
    import ray
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


class ServeProxy:
    """One of Serve's proxies, from which a replica takes the ASGI messages that hold its requests' bodies."""

    def __init__(self, name: str) -> None:
        import ray
        from ray.serve._private.constants import SERVE_NAMESPACE

        self._actor = ray.get_actor(name, namespace=SERVE_NAMESPACE)

    async def take_arrived(self, request_ids: list[str]) -> list[list[Any]]:
        """Return the messages that have arrived for each of many requests, in one call that waits for none of them."""

        def take(proxy: Any, ids: list[str]) -> list[list[Any]]:  # local, as the proxy may lack this package
            queues = proxy.http_proxy.asgi_receive_queues
            return [queues[id].get_messages_nowait() if id in queues else [] for id in ids]

        return await self._actor.__ray_call__.remote(take, request_ids)

    async def take_next(self, request_id: str) -> list[Any]:
        """Wait for a request's next messages, and return them. There are none if the proxy has ended the request."""
        request = types.SimpleNamespace(internal_request_id=request_id, request_id=request_id)
        try:
            return pickle.loads(await self._actor.receive_asgi_messages.remote(request))
        except KeyError:
            return []


def replace_proxy_receive(make_receive: Callable[[str, str], Any]) -> None:
    """Give each proxied request in this replica the ASGI `receive` that `make_receive(proxy name, request id)` returns.

    Serve's own looks the proxy up and calls it twice for every request, the second time only to learn that the request
    has ended. Those calls cost more than a search does, and no setting avoids them.
    """
    from ray.serve._private import common, replica

    common.StreamingHTTPRequest.receive_asgi_messages = property(lambda request: request._proxy_actor_name)
    replica.ASGIReceiveProxy = lambda _, metadata, proxy: make_receive(proxy, metadata.internal_request_id)
