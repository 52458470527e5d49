"""Slow clients, against the front's own HTTP server on loopback. The application behind the guard only echoes."""

import asyncio
import contextlib
import socket

import pytest
from starlette.responses import Response

from ucan_dist.serve import connection, guard, uploads
from ucan_dist.serve.metrics import Metrics
from ucan_dist.serve.refusal_log import RefusalLog

ROOM = 4
LARGE_ANSWER_BYTES = 16 * 2**20
"""More than the buffers of a loopback socket hold."""


def headers(length, path="/echo"):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


async def echo(scope, receive, send):
    await Response(bytes(LARGE_ANSWER_BYTES if scope["path"] == "/large" else scope["body"]))(scope, receive, send)


class Server:
    def __init__(self):
        self.uvicorn, self._writers = connection.http_server(guard.Guard(echo, (), ROOM, Metrics(), RefusalLog())), []
        self.listener = socket.create_server(("127.0.0.1", 0))

    async def send(self, data):
        """Opens a connection, and gives the server time to read what is sent on it."""
        reader, writer = await asyncio.open_connection(*self.listener.getsockname())
        self._writers.append(writer)
        writer.write(data)
        await asyncio.sleep(0.01)
        return reader, writer

    async def ask(self):
        return await status((await self.send(headers(20) + bytes(20)))[0])

    async def wait_until_all_are_dropped(self):
        while self.uvicorn.server_state.connections:
            await asyncio.sleep(0.01)

    def run(self, clients):
        async def main():
            serving = asyncio.create_task(self.uvicorn.serve([self.listener]))
            while not self.uvicorn.started:
                await asyncio.sleep(0.01)
            try:
                await asyncio.wait_for(clients(), 20)  # which only turns a hang into a failure
            finally:
                for writer in self._writers:
                    writer.transport.abort()
                self.uvicorn.should_exit = True
                await serving

        asyncio.run(main())


async def status(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("UCAN_TOKEN", raising=False)
    return Server()


def test_stalled_bodies_make_way_and_the_latest_can_still_finish(server):
    async def clients():
        stalled = [await server.send(headers(10) + b"12345") for _ in range(3 * ROOM)]
        assert await server.ask() == 200
        assert [await status(reader) for reader, _ in stalled[: 2 * ROOM]] == [429] * 2 * ROOM
        reader, writer = stalled[-1]
        writer.write(b"67890")
        assert (await status(reader), await reader.read(10)) == (200, b"1234567890")

    server.run(clients)


def test_stalled_bodies_that_hold_all_the_memory_make_way(server, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 200)

    async def clients():
        (older, _), (newer, writer) = [await server.send(headers(101) + bytes(100)) for _ in range(2)]
        assert (await server.ask(), await status(older)) == (200, 429)
        writer.write(b"!")
        assert await status(newer) == 200
        assert await status((await server.send(headers(200) + bytes(200)))[0]) == 200  # every byte was given back

    server.run(clients)


def test_a_late_body_gets_408_and_is_disconnected(server, monkeypatch):
    monkeypatch.setattr(guard, "DEADLINE_SECONDS", 0.05)

    async def clients():
        reader, _ = await server.send(headers(10))
        assert await status(reader) == 408
        assert b"did not arrive" in await reader.read()

    server.run(clients)


@pytest.mark.parametrize(
    "start",
    [b"POST /echo HTTP/1.1\r\nHost: loc", headers(0) + b"POST /echo HTTP/1.1\r\nHost: loc", headers(10**9)],
    ids=["first request", "second request", "refused body"],
)
def test_a_client_that_trickles_bytes_outside_a_body_is_dropped(server, monkeypatch, start):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.1)

    async def clients():
        _, writer = await server.send(start)
        while server.uvicorn.server_state.connections:
            writer.write(b"a")
            with contextlib.suppress(ConnectionError):
                await writer.drain()
            await asyncio.sleep(0.02)

    server.run(clients)


def test_a_client_that_sends_nothing_is_dropped(server):
    server.uvicorn.config.timeout_keep_alive = 0.1

    async def clients():
        reader, _ = await server.send(b"")
        assert await reader.read() == b""

    server.run(clients)


def test_headers_in_pieces_start_no_timer_on_the_body_or_the_next_request(server, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.4)

    async def clients():
        reader, writer = await server.send(headers(1)[:9])
        writer.write(headers(1)[9:])
        await asyncio.sleep(0.5)
        writer.write(b"!" + headers(0))
        assert (await status(reader), await status(reader)) == (200, 200)

    server.run(clients)


def test_clients_that_do_not_read_their_answers_hold_no_room_and_are_dropped(server, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 1)

    async def clients():
        for _ in range(ROOM):
            await server.send(headers(0, "/large") + headers(0))
        reader, writer = await server.send(headers(0))
        assert await status(reader) == 200
        writer.close()
        await server.wait_until_all_are_dropped()

    server.run(clients)
