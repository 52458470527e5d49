"""The front: the Serve replica that takes HTTP requests and answers them from the current release."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Sequence

import uvicorn
from prometheus_client import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from ucan_dist.cluster import ray_internals
from ucan_dist.errors import InputError, UcanError
from ucan_dist.release.query.opened import Release
from ucan_dist.serve import access, handlers
from ucan_dist.serve.connection import http_server
from ucan_dist.serve.held_back import HeldBack
from ucan_dist.serve.metrics import Metrics, exposition
from ucan_dist.serve.pins import PinnedReleases
from ucan_dist.serve.proxy_bodies import ProxyBodies
from ucan_dist.serve.refusal_log import RefusalLog
from ucan_dist.serve.routes import create_app
from ucan_dist.serve.schemas import SearchRequest, ServiceState
from ucan_dist.serve.settings import Settings
from ucan_dist.serve.spread import HolderPool, ask_all_replicas
from ucan_dist.serve.watcher import ReleaseWatcher


class Front:
    """Connects the HTTP routes, the release watcher, the pinned releases and the holders, if there are any.

    `token_required` says that a token was set where the application was built. A front whose own node lacks the token
    then refuses to start, since it would serve without authentication.
    """

    _listener: socket.socket | None = None
    _server: uvicorn.Server | None = None

    async def __init__(self, settings: Settings, holders: Sequence[DeploymentHandle], token_required: bool) -> None:  # type: ignore[misc]
        ray_internals.keep_replica_on_node_address()
        ray_internals.replace_proxy_receive(ProxyBodies().receiver)
        host, port = ray_internals.serve_http_address()
        access.check_address(host)
        if token_required and not access.token():
            raise InputError(
                f"{access.TOKEN_VARIABLE} is not set on this node. Set it before Ray starts, on every node."
            )
        if settings.listen and serve.status().proxies:
            raise InputError("With listen, the fronts need the port of Serve's proxy. Set proxy_location: Disabled.")

        self._output = settings.output
        self._metrics, self._log = Metrics(), RefusalLog()
        self._openings: dict[str, asyncio.Task[Release]] = {}
        self._holders = HolderPool(holders) if holders else None
        self._watcher = ReleaseWatcher(settings.output, self._open_release, self._metrics, settings.release)
        self._pins = PinnedReleases(settings, self._watcher.current, self._open_release)
        self._held_back = HeldBack(settings.output)
        await self._watcher.poll()
        while settings.wait and self._watcher.release is None:
            await asyncio.sleep(settings.poll_seconds)
            await self._watcher.poll()
        await asyncio.to_thread(self._warm_up)
        loops = [
            self._watcher.poll_forever(settings.poll_seconds),
            self._pins.sweep_forever(),
            self._held_back.count_forever(self._release_name, settings.poll_seconds),
            *([self._holders.send_heartbeats(self._release_name)] if self._holders else []),
        ]
        self._tasks = [asyncio.create_task(loop) for loop in loops]

        self._app = create_app(
            self._pins.choose,
            self._state,
            self._scrape,
            self._metrics,
            self._log,
            settings.max_waiting,
            settings.output,
        )
        if settings.listen:
            self._listener = access.listening_socket(host, port, shared=settings.replicas > 1)

    async def check_health(self) -> None:
        """Start this front's own HTTP server, if it has one, or raise the error that has ended it.

        Serve first calls this at the very end of a replica's start, whose last steps would hold up a first request.
        """
        if self._listener and not self._server:
            self._server = http_server(self._app)
            self._server_task = asyncio.create_task(self._server.serve([self._listener]))
        elif self._server and self._server_task.done():
            self._server_task.result()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        """Give Serve the application for its proxy's requests. `serve.ingress()` calls this after `__init__`."""
        return self._app

    async def drain(self) -> None:
        """Stop this front's own HTTP server, if it has one, once it has answered the requests that it has accepted."""
        if self._server:
            self._server.should_exit = True
            await self._server_task

    __del__ = drain  # Serve awaits this as it stops a replica. It waits only for the requests that it passed on itself.

    async def status(self) -> tuple[str | None, list[str], list[str]]:
        """Return what `ucan serve` prints: the release in use, the present problems, and the new lines of the log."""
        down = self._holders.down if self._holders else []
        problems = self._watcher.problems() + [f"Holder {part} is down." for part in down]
        return self._release_name(), problems, self._log.take_lines()

    async def collect_metrics(self) -> tuple[int, list[Metric]]:
        """Return this front's rank among the replicas, and its metrics."""
        report = self._watcher.release.report if self._watcher.release else None
        families = self._metrics.collect(self._state(), report, self._held_back.count, len(self._pins.names()))
        return serve.get_replica_context().rank.rank, families

    async def _scrape(self) -> bytes:
        """Return the `/metrics` page, with the metrics of every front that answers in time."""
        context, replies = serve.get_replica_context(), []
        if context.world_size > 1:
            fronts = serve.get_deployment_handle(context.deployment, context.app_name)
            replies = await ask_all_replicas(fronts, "collect_metrics")
        return exposition(dict([*replies, await self.collect_metrics()]))

    async def _open_release(self, name: str) -> Release:
        """Open a release. If a caller pins one while the watcher is opening it, it is opened only once."""
        if name not in self._openings:
            self._openings[name] = asyncio.create_task(self._open_everywhere(name))
            self._openings[name].add_done_callback(lambda _: self._openings.pop(name))
        return await self._openings[name]

    async def _open_everywhere(self, name: str) -> Release:
        """Check and open a release, here and on every holder, so that no query has to wait for its files."""
        connect = self._holders.connect if self._holders else None
        release = await asyncio.to_thread(Release, self._output, name, resident=True, elsewhere=connect)
        if self._holders:
            await self._holders.open_release(name)
        return release

    def _warm_up(self) -> None:
        """Answer one search by vector, so that the first caller does not pay for what libraries set up on first use."""
        with contextlib.suppress(UcanError):  # There may be no release yet, or no row in its target.
            release = self._watcher.current()
            target = release.manifest.target
            vector = [1.0] * release.report.widths.get(target, release.manifest.dimension)
            request = json.dumps({"vector": vector, "domain": target, "within": target})
            handlers.search(release, [SearchRequest.parse(request.encode())])

    def _release_name(self) -> str | None:
        return self._watcher.release.name if self._watcher.release else None

    def _state(self) -> ServiceState:
        release, refused = self._watcher.release, self._watcher.refused
        holders_down = len(self._holders.down) if self._holders else 0
        return ServiceState(
            ready=release is not None and not holders_down,
            release=release.name if release else None,
            space=release.space if release else None,
            refused=refused.release if refused else None,
            store_reachable=self._watcher.store_reachable,
            holders_down=holders_down,
        )
