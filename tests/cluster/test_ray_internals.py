"""What the package relies on in Ray beyond its public API. Each test fails when Ray changes that.

Where only a Ray of its own could show the behaviour, the test reads Ray's source for the lines that the package counts
on. `test_embedded_ray.py`, `test_fork_server.py`, `test_fixed_cluster.py` and the service's tests then show the
behaviour itself.
"""

import ast
import importlib.util
import inspect
import re
import signal
import subprocess
from pathlib import Path

import pytest

import ucan_dist
from ucan_dist.cluster import connection, ray_internals

PRIVATE_MODULE = re.compile(r"\bray\.(\w+\.)*(_\w|experimental|autoscaler\.v2|core\b|serve\.context|util\.client)")


def test_no_other_module_uses_anything_private_in_ray():
    def is_private(node):
        if isinstance(node, ast.ImportFrom):
            return any(PRIVATE_MODULE.match(f"{node.module}.{alias.name}") for alias in node.names)
        if isinstance(node, ast.Import | ast.Attribute):
            return PRIVATE_MODULE.search(ast.unparse(node).replace("._ray.", ".ray.").replace(".__version__", ""))
        return isinstance(node, ast.keyword) and (node.arg or "").startswith("_")

    package = Path(ucan_dist.__file__).parent
    files = [file for layer in ("cluster", "pipeline", "serve") for file in (package / layer).rglob("*.py")]
    users = {file.name for file in files if any(map(is_private, ast.walk(ast.parse(file.read_text()))))}
    assert users == {"ray_internals.py"}


def test_the_key_value_store_is_shared_with_tasks(cluster):
    import ray

    store, other = ray_internals.KeyValueStore("test-store/"), ray_internals.KeyValueStore("test-other/")
    ray.get(ray.remote(lambda: (store.put("a/1", b"first"), store.put("b/1", b""))).remote())
    store.put("a/1", b"second", overwrite=False)
    assert (store.get("a/1"), other.get("a/1"), store.keys("b/")) == (b"first", None, ["b/1"])
    store.delete("a/")
    assert store.keys("") == ["b/1"]
    store.delete()
    assert store.keys("") == []


def test_a_watcher_stops_a_dataset_that_cannot_run(cluster):
    import ray.data

    steps = []

    def give_up():
        steps.append(None)
        if len(steps) == 3:
            raise TimeoutError("given up")

    dataset = ray.data.from_items([1]).map_batches(lambda batch: batch, resources={"absent": 1})
    with ray_internals.watching_dataset(dataset, give_up), pytest.raises(TimeoutError, match="given up"):
        dataset.materialize()
    assert not dataset.context.custom_execution_callback_classes


def test_the_settings_of_a_stage_exist_in_ray_data():
    """A `DataContext` accepts any attribute, so a setting that Ray has renamed would be ignored in silence."""
    import ray.data

    from ucan_dist.cluster.datasets import stage_context

    known = set(vars(ray.data.DataContext.get_current()))
    with stage_context(skip_failed_tasks=True):
        assert set(vars(ray.data.DataContext.get_current())) == known


def test_tune_is_kept_from_sending_the_drivers_keys_to_its_trials(monkeypatch):
    import ray
    from ray.tune.execution.class_cache import _ActorClassCache

    monkeypatch.setattr(ray, "remote", lambda runtime_env: lambda _: runtime_env["env_vars"])
    assert "AWS_SECRET_ACCESS_KEY" in _ActorClassCache().get(object)
    with ray_internals.trials_without_credentials():
        assert _ActorClassCache().get(object).keys() <= connection._RAY_VARIABLES.keys()


def test_tune_tags_its_callbacks_through_the_function_that_is_replaced():
    from ray.air._internal import usage
    from ray.tune import tune

    assert "air_usage.tag_callbacks(callbacks)" in inspect.getsource(tune)
    with ray_internals.tune_without_usage_tags():
        assert tune.air_usage.tag_callbacks.__module__ != usage.__name__


@pytest.mark.parametrize(("dashboard", "cleaners"), [("", 0), ("127.0.0.1:8265", 1)])
def test_train_starts_its_cleaner_only_beside_a_dashboard(cluster, tmp_path, monkeypatch, dashboard, cleaners):
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    monkeypatch.setattr(ray._private.worker, "get_dashboard_url", lambda: dashboard)
    trainer = DataParallelTrainer(lambda: None, run_config=ray.train.RunConfig(storage_path=str(tmp_path)))
    ray_internals.drop_idle_cleaner(trainer)
    assert "self._create_default_callbacks()" in inspect.getsource(DataParallelTrainer.fit)
    assert sum("Cleaner" in type(callback).__name__ for callback in trainer._create_default_callbacks()) == cleaners


def test_tune_and_train_give_their_errors_where_they_are_looked_for():
    """`test_tuning.py` has a trial that fails, and `test_faults.py` a trainer whose workers cannot be placed."""
    from ray.train.v2._internal.execution.worker_group import worker_group
    from ray.tune.experiment import Trial

    assert 'open(self.pickled_error_file, "wb")' in inspect.getsource(Trial.handle_error)
    assert "raise WorkerGroupStartupTimeoutError(" in inspect.getsource(worker_group)
    assert ray_internals.is_placement_timeout(worker_group.WorkerGroupStartupTimeoutError(num_workers=2))


def test_the_cluster_is_described(cluster):
    import ray

    assert len(ray_internals.free_resources_by_node()) == sum(node["Alive"] for node in ray.nodes())
    assert all("memory" in node for node in ray_internals.free_resources_by_node())
    assert (ray_internals.is_ray_client(), ray_internals.has_autoscaler()) == (False, False)
    assert ray_internals.head_address(cluster.address) == ray.get_runtime_context().gcs_address
    assert ray_internals.container_cpus() > 0


def test_a_request_to_the_autoscaler_is_read_back(cluster):
    standing, bundles = ray_internals.requested_bundles(), [{"GPU": 1.0}] * 2
    try:
        version = ray_internals.request_bundles(bundles)
        assert ray_internals.requested_bundles() == bundles
        assert ray_internals.autoscaler_report().state_version < version  # This cluster has no autoscaler to answer.
    finally:
        ray_internals.request_bundles(standing)


def test_ray_reads_the_loopback_switch_when_it_starts(monkeypatch):
    from ray._private import ray_constants, services, worker

    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "the address on the network")
    assert services.get_node_ip_address() == "the address on the network"
    with ray_internals.loopback_only():
        assert services.get_node_ip_address() == "127.0.0.1"


def test_ray_init_takes_the_options_of_an_embedded_ray():
    import ray

    options = ray_internals.embedded_options("folder")
    assert all(f'"{option}"' in inspect.getsource(ray.init) for option in options)
    native_code = Path(ray._raylet.__file__).read_bytes()
    assert all(f"RAY_{name}".encode() in native_code for name in options["_system_config"])


def test_ray_starts_its_optional_processes_through_what_is_replaced():
    import ray
    from ray._private import node, services

    assert "ray._private.parameter.RayParams(" in inspect.getsource(ray.init)
    assert "ray._private.services.start_api_server(" in inspect.getsource(node)
    assert "ray._private.utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    assert "_build_python_executable_command_memory_profileable(" in inspect.getsource(services.start_raylet)
    assert "dashboard_utils.get_all_modules(" in (Path(ray.__file__).parent / "dashboard/agent.py").read_text()
    for option in ("no_monitor", "include_log_monitor", "setup_worker_path"):
        assert f"self._ray_params.{option}" in inspect.getsource(node)


def test_a_request_to_the_missing_dashboard_fails_without_a_connection(cluster, monkeypatch):
    from ray.util.state import list_actors
    from ray.util.state.exception import RayStateApiException

    monkeypatch.setattr("urllib3.util.connection.create_connection", lambda *_, **__: pytest.fail("It connected."))
    with pytest.raises(RayStateApiException, match=ray_internals.NO_DASHBOARD):
        list_actors(cluster.address)


def test_the_modules_that_ray_imports_late_exist():
    assert all(importlib.util.find_spec(name) for names in ray_internals.LATE_IMPORTS.values() for name in names)


def test_ray_takes_sigterm_only_through_the_function_that_is_replaced():
    from ray._private import node, utils, worker

    for module in (node, worker):
        source = inspect.getsource(module)
        assert "ray._private.utils.set_sigterm_handler(" in source
        assert "signal.signal(signal.SIGTERM" not in source
    handler = signal.getsignal(signal.SIGTERM)
    with ray_internals.sigterm_left_alone():
        utils.set_sigterm_handler(print)
    assert signal.getsignal(signal.SIGTERM) is handler


def test_ray_starts_its_processes_through_the_class_that_is_replaced():
    from ray._private import services

    assert "ConsolePopen(" in inspect.getsource(services.start_ray_process)
    with ray_internals.own_process_groups():
        process = services.ConsolePopen(["cut", "-d", " ", "-f5", "/proc/self/stat"], stdout=subprocess.PIPE)
    assert int(process.communicate()[0]) == process.pid


def test_serve_opens_a_replicas_port_through_the_function_that_is_replaced(monkeypatch):
    import ray
    from ray.serve._private import replica

    class Server:
        def add_insecure_port(self, address):
            return address

    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)  # to put it back
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    ray_internals.keep_replica_on_node_address()
    assert replica.add_port_to_grpc_server(Server(), "[::]:0") == "127.0.0.1:0"


def test_serve_makes_a_requests_receive_from_the_parts_that_are_replaced(monkeypatch):
    from ray.serve._private import common, proxy, replica

    assert "self.asgi_receive_queues[internal_request_id] = receive_queue" in inspect.getsource(proxy.HTTPProxy)
    monkeypatch.setattr(replica, "ASGIReceiveProxy", replica.ASGIReceiveProxy)  # to put them back
    monkeypatch.setattr(common.StreamingHTTPRequest, "receive_asgi_messages", None)
    ray_internals.replace_proxy_receive(lambda *given: given)
    metadata = common.RequestMetadata("from a header", "own id", _request_protocol=common.RequestProtocol.HTTP)
    request = common.StreamingHTTPRequest({"type": "http"}, proxy_actor_name="proxy")
    assert replica.Replica._unpack_proxy_args(None, metadata, (request,), {})[0][1] == ("proxy", "own id")


def test_serves_client_has_its_http_options():
    from ray.serve._private.client import ServeControllerClient
    from ray.serve.context import _get_global_client

    assert "ServeControllerClient" in str(inspect.signature(_get_global_client).return_annotation)
    assert isinstance(ServeControllerClient.http_config, property)


def test_train_has_the_trainer_and_the_error_that_a_run_knows_by_name():
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError  # noqa: F401
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    assert DataParallelTrainer._annotated_type.value == "DeveloperAPI"


def test_ray_still_reads_the_variables_that_a_run_sets():
    import ray

    folders = [Path(ray.__file__).parent / name for name in ("_private", "air", "data", "train", "tune")]
    source = b"".join(file.read_bytes() for folder in folders for file in folder.rglob("*.py"))
    assert [name for name in connection._RAY_VARIABLES if name.encode() not in source] == []
