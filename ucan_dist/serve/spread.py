"""A front's side of a release whose shards are spread over holders: it sends them work, and tracks which are up."""

import asyncio
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import tenacity
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from ucan_dist.cluster.outcome import Outcome
from ucan_dist.index.shard_set import FetchRequest, FetchResult, RankRequest, RankResult
from ucan_dist.release.manifest import Manifest
from ucan_dist.serve.holder import partition_shards
from ucan_dist.serve.http_error import HTTPError

HOLDER_TIMEOUT_SECONDS = 25
"""How long a query waits for a holder to answer or restart. It ends before the request's deadline does."""
HEARTBEAT_SECONDS = 1
"""The pause between heartbeats. It must be shorter than a holder's `IDLE_SECONDS`."""
BROADCAST_TIMEOUT_SECONDS = 5
"""How long a replica has to answer a heartbeat or a question about its state, before it is counted as absent."""
_RETRY_PAUSE = tenacity.wait_fixed(0.1)
"""Queries are waiting, so the pause between tries is short and does not grow."""

ShardRequest = FetchRequest | RankRequest


class RemoteShards:
    """A `ShardSet` that reaches the shards of one release through the holders.

    Its calls block while the event loop `loop` talks to the holders, so they must be made from another thread.
    """

    def __init__(
        self, manifest: Manifest, holders: Sequence[DeploymentHandle], loop: asyncio.AbstractEventLoop
    ) -> None:
        self.release_name = manifest.name
        self._holders = holders
        self._loop = loop
        self._parts_of_domain: dict[str, list[int]] = defaultdict(list)
        for part, domains in enumerate(partition_shards(manifest, len(holders))):
            for domain in domains:
                self._parts_of_domain[domain].append(part)

    def fetch(self, requests: Sequence[FetchRequest]) -> list[FetchResult]:
        """Return the rows that each request asks for, from whichever holders have them."""
        return [FetchResult.merge(results) for results in self._scatter("fetch", requests)]

    def rank(self, requests: Sequence[RankRequest]) -> list[RankResult]:
        """Return the best hits for each request among those of all the holders."""
        scattered = zip(requests, self._scatter("rank", requests), strict=True)
        return [RankResult.merge(results, request.k) for request, results in scattered]

    def _scatter(self, method: str, requests: Sequence[ShardRequest]) -> list[list[Any]]:
        """Return for each request one result from every holder of its domains, in the order of the holders.

        Each holder gets all of its requests in one message, and the holders work at the same time.
        """
        requests_of_part: dict[int, list[ShardRequest]] = defaultdict(list)
        parts_of_request = [  # Any holder can answer for a domain that has no rows left.
            sorted({part for domain in request.domains for part in self._parts_of_domain[domain]}) or [0]
            for request in requests
        ]
        for request, parts in zip(requests, parts_of_request, strict=True):
            for part in parts:
                requests_of_part[part].append(request)
        futures = {
            part: asyncio.run_coroutine_threadsafe(self._ask_holder(part, method, part_requests), self._loop)
            for part, part_requests in requests_of_part.items()
        }
        results = {part: iter(future.result()) for part, future in futures.items()}
        return [[next(results[part]) for part in parts] for parts in parts_of_request]

    async def _ask_holder(self, part: int, method: str, requests: Sequence[ShardRequest]) -> list[Any]:
        try:
            async with asyncio.timeout(HOLDER_TIMEOUT_SECONDS):
                outcome = await _ask_any_copy(self._holders[part], method, self.release_name, requests)
                return outcome.open()
        except TimeoutError:
            raise HTTPError(503, f"Holder {part} does not answer. Try again shortly.") from None


class HolderPool:
    """A front's connection to all the holders.

    The front's heartbeats list every release for which a `RemoteShards` is still alive. The holders keep those open, so
    a query that began before a switch can finish on the old release.
    """

    def __init__(self, holders: Sequence[DeploymentHandle]) -> None:
        self._holders = holders
        self._loop = asyncio.get_running_loop()
        self._front_id = uuid.uuid4().hex
        self._live_shards: weakref.WeakSet[RemoteShards] = weakref.WeakSet()
        self.down: list[int] = []
        """The numbers of the holders of which no copy has the release in use open."""

    def connect(self, manifest: Manifest) -> RemoteShards:
        """Return the shards of a release, for a `Release` to search. Any thread may call this."""
        shards = RemoteShards(manifest, self._holders, self._loop)
        self._loop.call_soon_threadsafe(self._live_shards.add, shards)
        return shards

    async def open_release(self, name: str) -> None:
        """Open a release on every copy of every holder, and raise the error if one of them cannot."""
        for outcomes in await asyncio.gather(*(_open_on_every_copy(holder, name) for holder in self._holders)):
            for outcome in outcomes:
                outcome.open()

    async def send_heartbeats(self, release_in_use: Callable[[], str | None]) -> None:
        """Until cancelled, tell the holders which releases to keep open, and update `down` from their replies."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            in_use, to_keep = release_in_use(), {shards.release_name for shards in self._live_shards}
            replies = await asyncio.gather(*(self._send_heartbeat(holder, to_keep) for holder in self._holders))
            self.down = [part for part, open_releases in enumerate(replies) if in_use and in_use not in open_releases]

    async def _send_heartbeat(self, holder: DeploymentHandle, to_keep: set[str]) -> set[str]:
        """Return the releases that at least one copy of the holder has open."""
        replies = await ask_all_replicas(holder, "heartbeat", self._front_id, to_keep)
        return {name for reply in replies for name in reply}


async def ask_all_replicas(deployment: DeploymentHandle, method: str, *arguments: Any) -> list[Any]:
    """Call a method on every replica of a deployment, and return the replies of those that answer in time."""
    try:
        broadcast = deployment.broadcast(method, *arguments)
        replies = await broadcast.results_async(timeout_s=BROADCAST_TIMEOUT_SECONDS, return_exceptions=True)
    except (TimeoutError, DeploymentUnavailableError):
        return []
    return [reply for reply in replies if not isinstance(reply, BaseException)]


@tenacity.retry(retry=tenacity.retry_if_exception_type((RayActorError, DeploymentUnavailableError)), wait=_RETRY_PAUSE)
async def _ask_any_copy(holder: DeploymentHandle, method: str, name: str, requests: Sequence[ShardRequest]) -> Outcome:
    """Ask a holder until it answers. If a copy has died, Serve sends the next try to another or to its replacement."""
    return await getattr(holder, method).remote(name, requests)


@tenacity.retry(retry=tenacity.retry_if_exception_type(DeploymentUnavailableError), wait=_RETRY_PAUSE)
async def _open_on_every_copy(holder: DeploymentHandle, name: str) -> list[Outcome]:
    """Open a release on each running copy of a holder. If none has started yet, wait for one."""
    return await holder.broadcast("open", name).results_async()
