"""Builds the Ray Serve application for `ucan serve`, `serve run ucan_dist.serve.app:build` and a RayService."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from ucan_dist.serve import access
from ucan_dist.serve.front import Front
from ucan_dist.serve.holder import Holder
from ucan_dist.serve.settings import Settings

HOLDER_CONCURRENCY = 64
"""How many calls Serve lets into one holder at once. Each front sends up to ten queries, one for each thread."""
SPARE_FRONT_CONCURRENCY = 16
"""How many requests Serve lets into a full front, so that the front can send a 429 at once and answer health checks."""

LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
"""A log line for each request costs throughput. At level INFO, Serve still makes the record and then drops it."""

_COMMON_OPTIONS = {
    "logging_config": LOGGING,
    "health_check_period_s": 1,  # so that a dead replica is replaced while queries are still waiting for it
    "graceful_shutdown_wait_loop_s": 0.1,  # a replica that is stopping waits at least this long
}
SINGLE_EVENT_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}
"""By default Serve passes each request between event loops, in case the application blocks its own loop. This one does
its blocking work in threads, so it can save that cost."""


def build(args: Settings | Mapping[str, Any]) -> serve.Application:
    """Return the application for these settings. Its deployments are named Front, Holder0, Holder1 and so on."""
    settings = Settings.model_validate(args)
    access.forget_token()  # A wrong one is refused here, and not by each front in turn.
    actor_options = {"num_cpus": settings.cpus, "runtime_env": _runtime_env()}
    holder_memory = {"memory": int(settings.holder_gb * 1e9)} if settings.holder_gb else {}
    holder = serve.deployment(
        Holder,
        num_replicas=settings.copies,
        ray_actor_options=actor_options | holder_memory,
        max_ongoing_requests=HOLDER_CONCURRENCY,
        **_COMMON_OPTIONS,
    )
    # A front admits `max_waiting` requests whose bodies are arriving, and as many again that wait for an answer.
    front_concurrency = 2 * settings.max_waiting + SPARE_FRONT_CONCURRENCY
    front = serve.deployment(
        serve.ingress()(Front),
        num_replicas=settings.replicas,
        ray_actor_options=actor_options,
        max_ongoing_requests=front_concurrency,
        max_queued_requests=front_concurrency,
        **_COMMON_OPTIONS,
    )
    holders = [
        holder.options(name=f"Holder{part}").bind(settings.output, part, settings.holders, settings.release)
        for part in range(settings.holders)
    ]
    return front.bind(settings, holders, token_required=bool(access.token()))


def _runtime_env() -> dict[str, Any]:
    """Return the job's runtime environment with the replicas' variables added. Serve would not merge the two."""
    inherited = ray.get_runtime_context().runtime_env if ray.is_initialized() else {}
    return {**inherited, "env_vars": SINGLE_EVENT_LOOP | inherited.get("env_vars", {})}
