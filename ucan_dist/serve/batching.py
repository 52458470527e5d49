"""Dynamic batching: requests that arrive while similar ones are being answered go together into the next call.

No timer holds a request back, so an idle service answers at once and batches grow with the load. Ray Serve's own
batching has one queue for all requests, but only requests with the same options can share a call here, so each
combination of options has its own queue. A queue has one batch in flight at a time, and the queues share the threads.
"""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ucan_dist.release.query.opened import Release
from ucan_dist.serve.http_error import HTTPError

Handler = Callable[[Release, Sequence[Any]], list[bytes]]
"""A function of `handlers.py`, which returns one response body for each request."""

MAX_BATCH_SIZE = 256
"""A larger batch spreads the cost of a call over more requests, but each of them has to wait for all the others."""


class Batcher:
    """Queues requests by handler, release and batch key, and answers each queue's requests in batches on a thread pool.

    At most `max_waiting` requests may be queued or running. Each comes with its release, and shares a batch only with
    others for the same one. `on_batch` is told the size of each batch.
    """

    def __init__(self, threads: int, max_waiting: int, on_batch: Callable[[int], None]) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._free_threads = asyncio.Semaphore(threads)
        self._free_slots = max_waiting
        self._on_batch = on_batch
        self._queues: dict[Hashable, list[tuple[Any, asyncio.Future[bytes | HTTPError]]]] = {}
        self._drain_tasks: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references to its tasks

    async def answer(self, handler: Handler, release: Release, request: Any, batch_key: Hashable) -> bytes:
        """Return the response body for one request, or raise its `HTTPError`. That is a 429 if too many are waiting."""
        if not self._free_slots:
            raise HTTPError(429, "Too many requests of this kind are waiting. Try again shortly.")
        queue_key = handler, release, batch_key
        if queue_key not in self._queues:
            self._queues[queue_key] = []
            task = asyncio.create_task(self._drain(handler, release, queue_key))
            self._drain_tasks.add(task)
            task.add_done_callback(self._drain_tasks.discard)
        future = asyncio.get_running_loop().create_future()
        self._queues[queue_key].append((request, future))
        self._free_slots -= 1
        try:
            result = await future
        finally:
            self._free_slots += 1
        if isinstance(result, HTTPError):
            raise HTTPError.from_exception(result)  # a copy, since the requests of a batch may share one error
        return result

    async def _drain(self, handler: Handler, release: Release, queue_key: Hashable) -> None:
        """Answer one queue a batch at a time, and remove it once it is empty."""
        queue, loop = self._queues[queue_key], asyncio.get_running_loop()
        while queue:
            async with self._free_threads:  # requests go on joining the queue until a thread is free
                batch = [(request, future) for request, future in queue[:MAX_BATCH_SIZE] if not future.cancelled()]
                del queue[:MAX_BATCH_SIZE]
                if not batch:
                    continue
                self._on_batch(len(batch))
                requests = [request for request, _ in batch]
                results = await loop.run_in_executor(self._pool, _run_batch, handler, release, requests)
            for (_, future), result in zip(batch, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)
        del self._queues[queue_key]


def _run_batch(handler: Handler, release: Release, requests: Sequence[Any]) -> list[bytes | HTTPError]:
    """Return a response or an error for each request.

    One bad request fails the whole call, so a failed batch is halved until the bad ones stand alone. A 503 means
    that the service is at fault, so all the requests get it without another try.
    """
    try:
        responses = handler(release, requests)
        return [response for response, _ in zip(responses, requests, strict=True)]  # one each, or all would wait
    except Exception as error:
        http_error = HTTPError.from_exception(error)
    if len(requests) == 1 or http_error.status == 503:
        return [http_error] * len(requests)
    half = len(requests) // 2
    return _run_batch(handler, release, requests[:half]) + _run_batch(handler, release, requests[half:])
