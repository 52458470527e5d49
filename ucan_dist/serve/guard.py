"""What every request passes first: access, room, the size of its body, and a deadline. Errors leave here as JSON."""

import asyncio
import logging
import time

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ucan_dist.serve import access
from ucan_dist.serve.bodies import MAX_BODY_BYTES
from ucan_dist.serve.metrics import Metrics
from ucan_dist.serve.refusal import Refusal

DEADLINE_SECONDS = 30
MAX_HELD_BYTES = 16 * MAX_BODY_BYTES
PROBES = ("/health", "/ready")
OPEN = (*PROBES, "/docs", "/openapi.json")
"""They say nothing of what a release holds, and neither a probe nor a browser's address bar can send a token."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_BUSY = "Too many requests are waiting. Try again shortly."
_TOO_LARGE = f"The body may have at most {MAX_BODY_BYTES:,} bytes. Send smaller batches."


class Guard:
    """The body is read here, and handed on as `scope["body"]`."""

    def __init__(self, app: ASGIApp, max_waiting: int, metrics: Metrics) -> None:
        self._app, self._metrics, self._token = app, metrics, access.token()
        self._room, self._held_bytes = max_waiting, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began, path, status = time.perf_counter(), scope["path"].removeprefix(scope.get("root_path", "")), 0

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = dict(scope["headers"])
            if not self._token:
                access.check_local(headers)
            elif path not in OPEN:
                access.check_bearer(headers, self._token)
            if path in OPEN or path == "/metrics":  # they are wanted most when there is no room
                await self._app(scope, receive, noting)
            else:
                await self._admit(scope, int(headers.get(b"content-length", 0)), receive, noting)
        except Exception as error:
            refusal = Refusal.of(error)
            if refusal.status == 500:
                logging.getLogger("ray.serve").error("A request failed: %r", str(refusal))
            if not status:
                response = JSONResponse({"detail": str(refusal)}, refusal.status, _HEADERS.get(refusal.status))
                await response(scope, receive, noting)
        self._metrics.count_request(path, status, time.perf_counter() - began)

    async def _admit(self, scope: Scope, declared: int, receive: Receive, send: Send) -> None:
        if declared > MAX_BODY_BYTES:
            raise Refusal(413, _TOO_LARGE)
        if not self._room:
            raise Refusal(429, _BUSY)
        self._room -= 1
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                while more:
                    message = await receive()
                    body += (chunk := message.get("body", b""))
                    self._held_bytes += len(chunk)
                    if len(body) > MAX_BODY_BYTES:
                        raise Refusal(413, _TOO_LARGE)
                    if self._held_bytes > MAX_HELD_BYTES:
                        raise Refusal(429, _BUSY)
                    more = message.get("more_body", False)
                await self._app({**scope, "body": body}, receive, send)
        except TimeoutError:
            status, late = (408, "The body did not arrive") if more else (503, "There was no answer")
            raise Refusal(status, f"{late} within {DEADLINE_SECONDS} seconds.") from None
        finally:
            self._room += 1
            self._held_bytes -= len(body)
