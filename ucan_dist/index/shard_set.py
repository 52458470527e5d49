"""The interface through which queries reach a release's shards, and its implementation for shards in this process.

The service has a second implementation, which sends the requests to the holders that keep the shards. Requests and
results can therefore be pickled, and they name rows by id, since row numbers mean nothing outside a shard.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ucan_dist.data.arrays import equal_runs
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.index.blended import search_blended
from ucan_dist.index.search import OpenShard
from ucan_dist.index.shard import Shard
from ucan_dist.index.ties import best_in_order

MERGED_HITS = 1 << 20
"""The shards' hits are cut down to the best whenever there are this many, which bounds a search of many domains."""
_ROW_BITS = 32
"""A row of one of several shards is one number, with the shard's position above these low bits."""


class FetchRequest(NamedTuple):
    """A request for the stored vectors of some rows of one domain. Rows that the domain lacks are left out."""

    domain: str
    keys: np.ndarray
    """Each row's 64-bit key, (rows,)."""
    ids: pa.Array
    """Each row's id, which is compared too, since two ids can have the same key."""
    fields: Sequence[str] = ()
    """The stored columns to return too."""

    @property
    def domains(self) -> Sequence[str]:
        """The domains whose shards can answer."""
        return (self.domain,)


class FetchResult(NamedTuple):
    """The rows of a `FetchRequest` that were found, in no particular order."""

    positions: np.ndarray
    """Each row's position in the request, (rows,)."""
    vectors: np.ndarray
    """The vectors as the index holds them, (rows, index width)."""
    fields: pa.StructArray | None = None

    @classmethod
    def merge(cls, parts: Sequence["FetchResult"]) -> "FetchResult":
        """Return the rows of one or more results for the same request as one result."""
        parts = [part for part in parts if len(part.positions)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        positions, vectors, fields = zip(*parts, strict=True)
        return cls(np.concatenate(positions), np.vstack(vectors), joined_fields(fields))


class RankRequest(NamedTuple):
    """A request for each query's best `k` rows among all the rows of some domains, by inner product."""

    domains: Sequence[str]
    """In the order of the manifest."""
    queries: np.ndarray
    """(queries, index width)."""
    k: int
    where: Mapping[str, Any]
    """Only rows that pass this filter are ranked. See `filters`."""
    weight: str | None = None
    """The name of a popularity column, whose log is then added to each row's score."""
    widen: bool = False
    """Whether the queries are unlike any domain's rows, so that they may need more than the measured effort."""
    fields: Sequence[str] = ()
    """The stored columns to return for each hit."""


class RankResult(NamedTuple):
    """The hits for a `RankRequest`. Each query has `k`, or as many as there are rows to choose from.

    They are sorted by score, then by id, and then by domain. The other fields are in the order of `scores.ravel()`.
    """

    scores: np.ndarray
    """(queries, hits)."""
    ids: pa.Array
    domains: np.ndarray
    """The position of each hit's domain among those of the request."""
    fields: pa.StructArray | None

    @classmethod
    def merge(cls, parts: Sequence["RankResult"], k: int) -> "RankResult":
        """Return each query's best `k` hits among several results for the same request, given in the shards' order."""
        if len(parts) == 1:
            return parts[0]
        all_scores, all_ids, domains, fields = zip(*parts, strict=True)
        ids, starts = pa.concat_arrays(all_ids), np.cumsum([0, *map(len, all_ids)])
        positions = [
            np.arange(*starts[part : part + 2]).reshape(parts[part].scores.shape) for part in range(len(parts))
        ]
        scores, best = best_in_order(np.hstack(all_scores), np.hstack(positions), k, ids.take)
        best = best.ravel()
        return cls(scores, ids.take(best), np.concatenate(domains)[best], joined_fields(fields, best))


def joined_fields(parts: Sequence[pa.StructArray | None], order: Any = None) -> pa.StructArray | None:
    """Return several results' fields one after another, and then in `order`. Without fields, return None."""
    if parts[0] is None:
        return None
    joined = pa.concat_arrays([part for part in parts if part] or parts[:1])  # An empty one may lack the types.
    return joined if order is None else joined.take(order)


def _no_fields(names: Sequence[str]) -> pa.StructArray | None:
    """Return the fields of no rows, for where there is no shard to tell their types."""
    return pa.StructArray.from_arrays([pa.nulls(0)] * len(names), names) if names else None


class ShardSet(Protocol):
    """A release's shards, wherever they are. Each method takes a batch, so that remote shards cost one round trip."""

    def fetch(self, requests: Sequence[FetchRequest]) -> list[FetchResult]:
        """Return one result for each request."""

    def rank(self, requests: Sequence[RankRequest]) -> list[RankResult]:
        """Return one result for each request."""


class LocalShards:
    """A `ShardSet` whose shards are memory-mapped by this process. Threads may share it.

    `shards` lists them by domain, and `locate` turns the name of a file in the release into a local path. The rows of
    `hidden` are in no result. Shards that an `earlier` set of the same release has open are not opened again.
    """

    def __init__(
        self,
        shards: Mapping[str, Sequence[Shard]],
        locate: Callable[[str], str],
        hidden: Tombstones | None = None,
        earlier: "LocalShards | None" = None,
    ) -> None:
        opened = {shard.shard.name: shard for own in earlier._shards.values() for shard in own} if earlier else {}

        def open_shard(domain: str, shard: Shard) -> OpenShard:
            is_same = shard.name in opened and opened[shard.name].shard == shard
            return (opened[shard.name] if is_same else OpenShard(shard, locate)).hiding(hidden, domain)

        self._shards: dict[str, list[OpenShard]] = {
            domain: [open_shard(domain, shard) for shard in shards[domain]] for domain in shards
        }

    def open_all(self, weight: str | None, display: Sequence[str]) -> None:
        """Check and map every file, and build what a first query would. The arguments name the release's columns."""
        for shards in self._shards.values():
            for shard in shards:
                shard.open(weight, display)

    def fetch(self, requests: Sequence[FetchRequest]) -> list[FetchResult]:
        """Return the rows that each request asks for."""
        return [fetch_rows(self._shards.get(request.domain, ()), request) for request in requests]

    def rank(self, requests: Sequence[RankRequest]) -> list[RankResult]:
        """Return the hits for each request, among those of its domains that are here."""
        return [rank_rows(self._shards, request) for request in requests]


def fetch_rows(shards: Sequence[OpenShard], request: FetchRequest) -> FetchResult:
    """Look for the requested rows in each shard in turn. Later shards stay unopened once all rows are found."""
    if not shards:
        return FetchResult(np.empty(0, int), np.empty((0, 0), np.float32), _no_fields(request.fields))
    parts, num_missing = [], len(request.keys)
    for shard in shards:
        positions, rows = shard.find(request.keys, request.ids)
        vectors = shard.vectors(rows) if len(rows) else np.empty((0, 0), np.float32)
        parts.append(FetchResult(positions, vectors, shard.fields(rows, request.fields) if request.fields else None))
        num_missing -= len(rows)
        if not num_missing:
            break
    return FetchResult.merge(parts)


def rank_rows(shards_by_domain: Mapping[str, Sequence[OpenShard]], request: RankRequest) -> RankResult:
    """Search each shard of the request's domains, and merge their hits. Only the best hits' ids and fields are read."""
    shards, domains = list[OpenShard](), list[int]()
    for position, domain in enumerate(request.domains):
        shards += shards_by_domain.get(domain, ())
        domains += [position] * (len(shards) - len(domains))
    if not shards:
        no_scores = np.empty((len(request.queries), 0), np.float32)
        return RankResult(no_scores, pa.array([], pa.string()), np.empty(0, int), _no_fields(request.fields))
    ids = functools.partial(_read_rows, shards, OpenShard.ids)
    all_scores, all_rows, num_hits = [], [], 0
    for position, shard in enumerate(shards):
        if request.weight:
            scores, rows = search_blended(shard, request.queries, request.k, request.where, request.weight)
        else:
            scores, rows = shard.search(request.queries, request.k, request.where, request.widen)
        all_scores.append(scores)
        all_rows.append(rows + (position << _ROW_BITS))
        num_hits += rows.size
        if position and (num_hits > MERGED_HITS or position == len(shards) - 1):
            scores, rows = best_in_order(np.hstack(all_scores), np.hstack(all_rows), request.k, ids)
            all_scores, all_rows, num_hits = [scores], [rows], 0
    rows, fields = all_rows[0].ravel(), None
    if request.fields:
        fields = _read_rows(shards, lambda shard, rows: shard.fields(rows, request.fields), rows)
    return RankResult(all_scores[0], ids(rows), np.array(domains)[rows >> _ROW_BITS], fields)


def _read_rows(
    shards: Sequence[OpenShard], read: Callable[[OpenShard, np.ndarray], pa.Array], rows: np.ndarray
) -> pa.Array:
    """Return what `read(shard, its rows)` gives for rows of several shards, in the order of `rows`."""
    if len(shards) == 1 or not len(rows):
        return read(shards[0], rows)
    order = rows.argsort()
    positions, own_rows = np.divmod(rows[order], 1 << _ROW_BITS)
    parts = [read(shards[positions[run.start]], own_rows[run]) for run in equal_runs(positions)]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return pa.concat_arrays(parts).take(places)
