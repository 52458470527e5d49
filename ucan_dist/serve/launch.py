"""Starts the service for `ucan serve`, prints its status as that changes, and stops it on Ctrl-C or SIGTERM.

Ray is imported inside the functions, because it reads its settings on import and `Cluster` has to set them first.
"""

import asyncio
import contextlib
import logging
import re
import signal
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from ucan_dist.cluster.address import choose_address
from ucan_dist.cluster.connection import Cluster
from ucan_dist.cluster.embedded import environment
from ucan_dist.cluster.ray_internals import serve_http_address
from ucan_dist.config import Resources
from ucan_dist.errors import InputError, UcanError, debugging, first_line
from ucan_dist.release.output import Output
from ucan_dist.serve import access
from ucan_dist.serve.settings import Settings

APPLICATION_NAME = "ucan"
MAX_UNANSWERED_POLLS = 600
"""The command gives up when no front has answered this many polls in a row, which takes ten minutes or more. The wait
is long because a restarted front may have a whole release to download."""
_EMBEDDED_RAY_VARIABLES = {
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any busy process starves the service
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",  # either of these two would start a proxy on the fronts' port
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}


def run_service(settings: Settings, host: str, port: int, address: str | None, log: Callable[[str], None]) -> None:
    """Serve until a signal arrives, passing each line of status to `log`.

    On the cluster at `address`, requests come through Serve's proxies unless `settings.listen` is set. With no
    cluster, the service runs on an embedded Ray, and the fronts always listen on the port themselves.
    """
    access.check_address(host)
    if not all(map(find_spec, ("fastapi", "fastapi_offline", "uvicorn"))):
        raise InputError("Serving needs Ray Serve and FastAPI. Install ucan-dist with its serve extra.")
    output = Output.reached(settings.output)
    if settings.release is not None or output.current() is None:
        output.open(settings.release)  # raises the error that explains why there is no such release
    is_embedded = choose_address(address) is None
    if is_embedded:  # report a busy port before Ray starts, and turn port 0 into a free port
        with access.listening_socket(host, port) as trial_socket:
            port = trial_socket.getsockname()[1]
    listen = is_embedded or settings.listen
    settings = settings.model_copy(update={"output": output.folder.uri(), "wait": False, "listen": listen})

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _interrupt_once)
    with (
        contextlib.suppress(KeyboardInterrupt),
        environment(_EMBEDDED_RAY_VARIABLES if is_embedded else {}),
        Cluster(address, Resources()) as cluster,
    ):
        processes = settings.replicas + settings.holders * settings.copies
        if is_embedded:  # the replicas share half the cores, which leaves the rest to HTTP and to local clients
            cpus_each = round(cluster.ray.cluster_resources().get("CPU", 1) / 2 / processes, 3)
            settings = settings.model_copy(update={"cpus": cpus_each, "holder_gb": 0})
        else:
            needed, free = processes * settings.cpus, cluster.ray.available_resources().get("CPU", 0)
            if free < needed:
                log(f"Waiting for CPUs: the service needs {needed:g}, and the cluster has {free:g} free.")
        _deploy_and_monitor(settings, host, port, is_embedded, log)


def _interrupt_once(*_: object) -> None:
    """Raise `KeyboardInterrupt`, and ignore further signals, which would cut short the shutdown of Ray's processes."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _deploy_and_monitor(
    settings: Settings, host: str, port: int, is_embedded: bool, log: Callable[[str], None]
) -> None:
    """Deploy the application on the connected Ray, and take it down again when monitoring is interrupted."""
    from ray import serve

    from ucan_dist.serve.app import build

    if not debugging():  # Serve gives its logger a level and a handler of its own as it is imported.
        logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    before = serve.status()
    serve_was_running = bool(before.proxies or before.applications)
    serve.start("Disabled" if settings.listen else "EveryNode", {"host": host, "port": port})
    host, port = serve_http_address()  # a Serve that was already running keeps its own address
    access.check_address(host)
    if APPLICATION_NAME in serve.status().applications:
        raise InputError(f'The cluster already serves an application "{APPLICATION_NAME}". Stop that one first.')
    with contextlib.ExitStack() as cleanup:
        if not is_embedded:
            cleanup.callback(_undeploy, serve, serve_was_running)
        try:
            fronts = serve.run(build(settings), name=APPLICATION_NAME, route_prefix=None if settings.listen else "/")
        except RuntimeError as error:
            raise _startup_error(error) from None
        if is_embedded:
            # An embedded Ray is shut down as a whole, and may have had the signal too, so Serve is not asked to stop.
            cleanup.callback(_ask_fronts, fronts, "drain")
        _monitor(fronts, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", log)


def _startup_error(error: RuntimeError) -> UcanError:
    """Return the error that kept a replica from starting. Serve passes it on only as the text of a traceback."""
    messages = re.findall(r"ucan_dist\.errors\.\w+: (.*)", str(error))
    return UcanError(messages[-1] if messages else f"The service did not start: {first_line(error)}")


def _undeploy(serve: Any, serve_was_running: bool) -> None:
    """Remove the application from a cluster, and Serve too if this command started it and nothing else uses it."""
    serve.delete(APPLICATION_NAME)
    if not serve_was_running and not serve.status().applications:
        serve.shutdown()


def _monitor(fronts: Any, url: str, log: Callable[[str], None]) -> None:
    """Poll the fronts every second, and log each new release, problem and refusal. This only ends by an exception."""
    release, problems, refusals = fronts.status.remote().result()
    if release is None:
        raise UcanError(" ".join(problems))
    previous_lines: list[str] = []
    unanswered_polls = 0
    while unanswered_polls < MAX_UNANSWERED_POLLS:
        statuses = _ask_fronts(fronts, "status")
        unanswered_polls = 0 if statuses else unanswered_polls + 1
        lines = [f"Serving release {release} at {url}" for release, _, _ in statuses if release]
        lines += [problem for _, problems, _ in statuses for problem in problems]
        for line in dict.fromkeys(lines):  # several fronts may report the same
            if line not in previous_lines:
                log(line)
        previous_lines = lines
        for line in [*refusals, *(line for _, _, new_lines in statuses for line in new_lines)]:
            log(line)
        refusals = []
        time.sleep(1)
    raise UcanError("The service has stopped, and Ray has not restarted it. Set UCAN_DEBUG=1 to see Ray's messages.")


def _ask_fronts(fronts: Any, method: str) -> list[Any]:
    from ucan_dist.serve.spread import ask_all_replicas

    return asyncio.run(ask_all_replicas(fronts, method))
