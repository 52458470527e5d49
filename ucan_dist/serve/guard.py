"""The middleware that every request passes first. It enforces access and the limits on load, size and time."""

import asyncio
import time
from collections.abc import Container

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ucan_dist.serve import access
from ucan_dist.serve.http_error import HTTPError
from ucan_dist.serve.metrics import Metrics
from ucan_dist.serve.refusal_log import OTHER_ROUTE, RefusalLog
from ucan_dist.serve.uploads import BUSY_MESSAGE, EVICTED, Uploads

DEADLINE_SECONDS = 30
"""The time for a request's body to arrive and be answered. The largest body arrives in this time at 2.3 Mbit/s."""
PAGE_FILES = "/docs/static"
"""Where the OpenAPI page's script, style sheet and icon are. They all count as this one route."""
PUBLIC_PATHS = ("/health", "/ready", "/docs", PAGE_FILES, "/openapi.json")
"""These need no token, which neither a health check nor a browser's address bar can send. They reveal no data."""
UNLIMITED_PATHS = (*PUBLIC_PATHS, "/metrics")
"""These are exempt from the limit on waiting requests, because they matter most when the service is overloaded."""
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Guard:
    """ASGI middleware that admits or refuses each request, turns any error into JSON, and logs and counts it.

    It reads the body itself, and passes it to the application as `scope["body"]`. A request holds one of `max_waiting`
    slots only from the end of its body to the start of its response, so a slow client never holds one.
    `routes` has the known paths. Any other is logged and counted as "other".
    """

    def __init__(
        self, app: ASGIApp, routes: Container[str], max_waiting: int, metrics: Metrics, log: RefusalLog
    ) -> None:
        self._app, self._routes = app, routes
        self._metrics, self._log = metrics, log
        self._token, self._forget_token = access.token(), access.forget_token()
        self._free_slots = max_waiting
        self._uploads = Uploads(max_waiting)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = path if path in self._routes else PAGE_FILES if path.startswith(f"{PAGE_FILES}/") else OTHER_ROUTE
        sent_status, fault = 0, ""  # until the response has begun

        async def send_and_record(message: Message) -> None:
            nonlocal sent_status
            sent_status = message.get("status", sent_status)
            await send(message)

        try:
            headers = dict(scope["headers"])
            if route == access.FORGET_PATH:
                access.check_bearer(headers, self._forget_token, access.FORGET_TOKEN_VARIABLE)
            elif not self._token:
                access.check_local(headers)
            elif route not in PUBLIC_PATHS:
                access.check_bearer(headers, self._token)
            if route in UNLIMITED_PATHS:
                await self._app(scope, receive, send_and_record)
            else:
                for message in await self._answer_in_time(scope, receive, int(headers.get(b"content-length", 0))):
                    await send_and_record(message)
        except Exception as error:
            http_error = HTTPError.from_exception(error)
            status = http_error.status
            if status == 500:
                fault = str(http_error)
            if not sent_status:
                response = JSONResponse(http_error.body(), status, _ERROR_HEADERS.get(status))
                await response(scope, receive, send_and_record)
        self._metrics.count_request(route, sent_status, time.perf_counter() - start_time)
        if sent_status >= 400 and route != "/ready":
            self._log.record(scope, route, sent_status, fault)

    async def _answer_in_time(self, scope: Scope, receive: Receive, declared_bytes: int) -> list[Message]:
        """Read the body and compute the response under one deadline, and return the response's messages."""
        body, deadline = None, asyncio.timeout(DEADLINE_SECONDS)
        try:
            async with deadline:
                body = await self._uploads.read(receive, declared_bytes, deadline)
                return await self._answer_in_slot({**scope, "body": body}, receive)
        except TimeoutError:
            if deadline.when() == EVICTED:
                raise HTTPError(429, BUSY_MESSAGE) from None
            if body is None:
                raise HTTPError(408, f"The body did not arrive within {DEADLINE_SECONDS} seconds.") from None
            raise HTTPError(503, f"There was no answer within {DEADLINE_SECONDS} seconds.") from None
        finally:
            if body is not None:
                self._uploads.free(body)

    async def _answer_in_slot(self, scope: Scope, receive: Receive) -> list[Message]:
        """Return the application's response unsent, so that a client who does not read it cannot keep the slot."""
        if not self._free_slots:
            raise HTTPError(429, BUSY_MESSAGE)
        messages: list[Message] = []

        async def collect(message: Message) -> None:
            messages.append(message)

        self._free_slots -= 1
        try:
            await self._app(scope, receive, collect)
        finally:
            self._free_slots += 1
        return messages
