"""The holder: a Serve replica that keeps one part of a release's shards in memory, and searches them for the fronts."""

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ucan_dist.cluster.outcome import Outcome, guarded
from ucan_dist.cluster.ray_internals import keep_replica_on_node_address
from ucan_dist.index.shard import Shard
from ucan_dist.index.shard_set import FetchRequest, RankRequest
from ucan_dist.release.live import LiveShards
from ucan_dist.release.manifest import Manifest
from ucan_dist.release.output import Output

FRONT_TIMEOUT_SECONDS = 120
"""A front that has sent no heartbeat for this long is presumed dead, and no longer keeps its releases open. A shorter
time would free memory sooner, at the risk of closing a release under a front that is only slow."""
IDLE_SECONDS = 2
"""A release stays open for this long after its last use, since a front may use one before its heartbeat lists it."""


def partition_shards(manifest: Manifest, num_parts: int) -> list[dict[str, list[Shard]]]:
    """Split a release's shards into parts of about equal bytes, and return each part's shards by domain.

    Each part is a run of consecutive shards, so most domains lie in one part. Fronts and holders each compute the
    split for themselves, and get the same one, whether they read the manifest before rows were erased or after.
    """
    shards = {shard.name: (domain, shard) for domain, own in manifest.shards.items() for shard in own}
    sizes = manifest.shard_sizes()
    parts: list[dict[str, list[Shard]]] = [{} for _ in range(num_parts)]
    offset, total_bytes = 0, sum(sizes.values())
    for name, size in sizes.items():
        midpoint = offset + size // 2  # a shard goes to the part in which its middle byte falls
        if name in shards:
            domain, shard = shards[name]
            parts[midpoint * num_parts // total_bytes].setdefault(domain, []).append(shard)
        offset += size
    return parts


class _Heartbeat(NamedTuple):
    """When a front last reported, by `time.monotonic`, and the names of the releases that it was using."""

    time: float
    releases: set[str]


class Holder:
    """Holds part number `part` out of `num_parts`, of every release that some front still uses.

    Every call names its release, which is opened on demand, so a replica that Serve has restarted needs no setup.
    Results and errors go back as an `Outcome`. `only` names the release that the service stays on, if it has one.
    """

    async def __init__(self, output: str, part: int, num_parts: int, only: str | None = None) -> None:  # type: ignore[misc]
        keep_replica_on_node_address()
        self._output = Output(output)
        self._part, self._num_parts = part, num_parts
        self._releases: dict[str, asyncio.Future[Outcome]] = {}
        """For each release, the opening of its shards, which may still be running or may have failed."""
        self._last_used: dict[str, float] = {}
        self._heartbeats: dict[str, _Heartbeat] = {}
        current = await asyncio.to_thread(guarded, lambda: only or self._output.current())
        if current.value:
            await self._start_opening(current.value)  # so that it is open before Serve sends this replica a query

    async def open(self, name: str) -> Outcome:
        """Open this part of the release `name`. The outcome has no value, since the shards stay in this process."""
        return await self._call(name, lambda _: None)

    async def fetch(self, name: str, requests: Sequence[FetchRequest]) -> Outcome:
        """Return a `FetchResult` for each request, from this part of the release `name`."""
        return await self._call(name, LiveShards.fetch, requests)

    async def rank(self, name: str, requests: Sequence[RankRequest]) -> Outcome:
        """Return a `RankResult` for each request, from this part of the release `name`."""
        return await self._call(name, LiveShards.rank, requests)

    async def heartbeat(self, front_id: str, releases: set[str]) -> set[str]:
        """Record which releases a front uses, close those that no front uses, and return the names of the open ones."""
        now = time.monotonic()
        self._heartbeats[front_id] = _Heartbeat(now, releases)
        self._heartbeats = {
            front: beat for front, beat in self._heartbeats.items() if now - beat.time < FRONT_TIMEOUT_SECONDS
        }
        for name in releases:
            self._start_opening(name)
        in_use = {name for beat in self._heartbeats.values() for name in beat.releases}
        for name in self._releases.keys() - in_use:
            if self._releases[name].done() and now - self._last_used[name] > IDLE_SECONDS:
                del self._releases[name], self._last_used[name]
                gc.collect()  # The traceback of a failed query can hold the shards in a reference cycle.
        return {name for name, opening in self._releases.items() if opening.done() and not opening.result().error}

    async def _call(self, name: str, method: Callable[..., Any], *arguments: Any) -> Outcome:
        """Call `method(shards, *arguments)` in a thread once the release is open, or return why it cannot be opened."""
        opened = await asyncio.shield(self._start_opening(name))  # a cancelled call must not cancel the opening
        return opened if opened.error else await asyncio.to_thread(guarded, method, opened.value, *arguments)

    def _start_opening(self, name: str) -> asyncio.Future[Outcome]:
        """Return the future of a release's shards. Start opening them on first use, and again after a failure."""
        self._last_used[name] = time.monotonic()
        opening = self._releases.get(name)
        if opening is None or (opening.done() and opening.result().error):
            opening = self._releases[name] = asyncio.ensure_future(asyncio.to_thread(guarded, self._open_shards, name))
        return opening

    def _open_shards(self, name: str) -> LiveShards:
        """Copy this part of a release to the node's cache, check it, and map it into memory."""
        part, num_parts = self._part, self._num_parts
        folder, manifest = self._output.open(name)
        return LiveShards(self._output, folder, manifest, lambda now: partition_shards(now, num_parts)[part], True)
