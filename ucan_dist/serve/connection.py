"""The HTTP server of a front that listens without Serve's proxy: uvicorn, plus the timeouts that it lacks."""

import asyncio
import logging

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

KEEP_ALIVE_SECONDS = 90
"""How long a connection may be idle. Serve's proxy allows the same, and it is above a load balancer's usual 60."""
HEADER_SECONDS = 10
"""How long the headers may take after their first byte. They fit in a packet or two, so this allows several resends."""
UNREAD_SECONDS = 30
"""How long a client may leave a response unread once the socket's buffers are full. A body has as long to arrive."""


def http_server(app: ASGIApp) -> uvicorn.Server:
    """Return a server for `app`, which the caller starts on a socket of its own with `await server.serve([socket])`."""
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # It would warn of each request that is not HTTP.
    config = uvicorn.Config(
        app,
        http=TimedConnection,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


class TimedConnection(HttpToolsProtocol):
    """A connection that drops a client who sends nothing, never finishes the headers, or does not read the response.

    A slow body is left to `Guard`, which can still answer it with an error.
    """

    _header_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the idle timer, which uvicorn itself starts only after a first response."""
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        """Start the header timer if bytes arrive while no request is being handled.

        Any byte cancels uvicorn's idle timer, even a blank line or the rest of a body that has been refused.
        """
        super().data_received(data)
        if self._header_timer is None and (self.cycle is None or self.cycle.response_complete):
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.transport.abort)

    def on_headers_complete(self) -> None:
        _cancel(self._header_timer)
        self._header_timer = None
        super().on_headers_complete()

    def pause_writing(self) -> None:
        """Start the timer for an unread response. asyncio calls this when the write buffer is full."""
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel(self._unread_timer)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._header_timer)
        _cancel(self._unread_timer)
        super().connection_lost(exc)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
