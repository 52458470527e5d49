"""Fetches the bodies of requests from Serve's proxies, for many requests in one call.

A proxy sends a front only a request's headers, and the front has to call back for the body. Those calls are the largest
cost of a small query, so requests that arrive while one call is under way share the next.
"""

import asyncio
import collections
import functools
from collections.abc import Callable

from starlette.types import Message, Receive

from ucan_dist.cluster.ray_internals import ServeProxy

MAX_PROXIES = 1_024
"""How many proxies a front remembers. A cluster has one on each node, and nodes come and go."""


class ProxyBodies:
    """Makes the ASGI `receive` of each request that comes through a proxy. `connect` finds a proxy by its name."""

    def __init__(self, connect: Callable[[str], ServeProxy] = ServeProxy) -> None:
        self._find = functools.lru_cache(MAX_PROXIES)(connect)
        self._waiting: dict[str, dict[str, asyncio.Future[list[Message]]]] = {}
        """For each proxy to which a call is under way, the requests that wait for the next call, by their ids."""
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references to its tasks

    def receiver(self, proxy_name: str, request_id: str) -> Receive:
        """Return the `receive` of one request. Nothing is fetched until it is called, so a refusal costs no call."""
        messages: collections.deque[Message] = collections.deque()
        is_first = True

        async def receive() -> Message:
            nonlocal is_first
            if is_first:
                is_first = False
                messages.extend(await self._take_arrived(proxy_name, request_id))
            if not messages:  # A body that is slow or large waits in calls of its own, and holds up no other.
                messages.extend(await self._find(proxy_name).take_next(request_id))
            return messages.popleft() if messages else {"type": "http.disconnect"}

        return receive

    def _take_arrived(self, proxy_name: str, request_id: str) -> asyncio.Future[list[Message]]:
        if proxy_name not in self._waiting:
            self._waiting[proxy_name] = {}
            task = asyncio.create_task(self._drain(proxy_name))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        future = self._waiting[proxy_name][request_id] = asyncio.get_running_loop().create_future()
        return future

    async def _drain(self, proxy_name: str) -> None:
        """Call a proxy for all the requests that wait, until none does."""
        while batch := self._waiting[proxy_name]:
            self._waiting[proxy_name] = {}
            try:
                arrived = await self._find(proxy_name).take_arrived(list(batch))
            except Exception:
                # Serve may have replaced the proxy under the same name. Each request now asks the new one by itself.
                self._find.cache_clear()
                arrived = [[] for _ in batch]
            for future, messages in zip(batch.values(), arrived, strict=True):
                if not future.cancelled():
                    future.set_result(messages)
        del self._waiting[proxy_name]
