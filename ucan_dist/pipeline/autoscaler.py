"""Asking Ray's autoscaler. It does not publish its node types, only which waiting tasks none of them could run."""

from ucan_dist.pipeline.progress import Progress


def has_autoscaler() -> bool:
    """Version 2, as `ray up` and KubeRay start it. Any other cluster has version 1, which there only watches."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return bool(is_autoscaler_v2(fetch_from_server=True))


def start_gpus(count: int) -> bool:
    """Asks for `count` and waits for the first. False if the autoscaler has no kind of node with a GPU."""
    import ray

    Progress().note("Waiting for the autoscaler to start a GPU.")
    occupy = ray.remote(num_cpus=0, num_gpus=1)(lambda: None)
    demands = [occupy.remote() for _ in range(count)]
    while not ray.wait(demands, timeout=1)[0]:
        if _refused_gpus() >= count:
            for demand in demands:  # only here: to cancel a task just as it finishes can abort the driver
                ray.cancel(demand)
            return False
    return True


def _refused_gpus() -> int:
    """Tasks that do not fit on the nodes that are starting are called infeasible too, and are not counted."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    state = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status()).autoscaling_state
    if state.pending_instances or state.pending_instance_requests:
        return 0
    return sum("GPU" in request.resources_bundle for request in state.infeasible_resource_requests)
