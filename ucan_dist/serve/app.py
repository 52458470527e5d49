"""The application builder, for `serve run ucan_dist.serve.app:build output=URI` and for a RayService."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from ucan_dist.serve import access
from ucan_dist.serve.front import Front
from ucan_dist.serve.holder import Holder
from ucan_dist.serve.settings import Settings

_EVERY_DEPLOYMENT = {
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 1,
    "graceful_shutdown_wait_loop_s": 0.1,
}


def build(args: Settings | Mapping[str, Any]) -> serve.Application:
    """The deployments are named Front, and Holder0, Holder1 and so on."""
    settings = Settings.model_validate(args)
    memory = {"memory": int(settings.holder_gb * 1e9)} if settings.holder_gb else {}
    holder = serve.deployment(
        Holder,
        num_replicas=settings.copies,
        ray_actor_options={"num_cpus": settings.cpus, **memory},
        max_ongoing_requests=64,
        **_EVERY_DEPLOYMENT,
    )
    front = serve.deployment(
        serve.ingress()(Front),
        num_replicas=settings.replicas,
        ray_actor_options={"num_cpus": settings.cpus},
        # Above the front's own limit, so that a request too many gets its 429 at once, and a probe its answer.
        max_ongoing_requests=2 * settings.max_waiting + 16,
        max_queued_requests=2 * settings.max_waiting + 16,
        **_EVERY_DEPLOYMENT,
    )
    holders = [
        holder.options(name=f"Holder{part}").bind(settings.output, part, settings.holders)
        for part in range(settings.holders)
    ]
    return front.bind(settings, holders, bool(access.token()))
