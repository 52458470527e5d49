"""The Ray cluster that most tests share."""

import contextlib

from forked_workers import NODE_OPTIONS, forked_workers
from waiting import wait_until

from ucan_dist.cluster.ray_internals import lean_head

PRELOADED = ("s3fs", "gcsfs")
SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "health_check_initial_delay_ms": 0,  # With these two, Ray notices a dead node within a few seconds.
    "health_check_period_ms": 500,
    "num_workers_soft_limit": 3,  # Ray ends idle workers beyond this number, which is one for each CPU by default.
}


@contextlib.contextmanager
def shared_ray(worker_environment):
    """Yield a `ray.cluster_utils.Cluster` of two nodes with one CPU each, to which this process is connected."""
    import ray
    from ray.cluster_utils import Cluster

    # isort: split
    import psutil  # Ray brings it.

    class Nodes(Cluster):
        def add_node(self, **options):
            return super().add_node(**NODE_OPTIONS, **options)

        def workers(self):
            """Return the worker processes of this cluster's nodes, and of no other Ray."""
            return psutil.Process(server.pid).children()

    with forked_workers(*PRELOADED) as server:
        nodes = Nodes()
        try:
            with lean_head(worker_script=None):
                nodes.add_node(include_dashboard=False, _system_config=SYSTEM_CONFIG)
                nodes.add_node()
                ray.init(nodes.address, runtime_env={"env_vars": worker_environment}, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def wait_for_free_cpus(count):
    import ray

    wait_until(lambda: ray.available_resources().get("CPU", 0) == count)


@contextlib.contextmanager
def holding_cpus(count):
    """Reserve CPUs of the two-CPU cluster, as a service's replicas do."""
    import ray

    group = ray.util.placement_group([{"CPU": 1}] * count)
    try:
        wait_for_free_cpus(2 - count)
        assert group.wait(300)
        yield
    finally:
        ray.util.remove_placement_group(group)
