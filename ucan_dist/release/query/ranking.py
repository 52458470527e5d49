"""Asking the shards for each query's best k rows that are not excluded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ucan_dist.data.arrays import equal_runs, ranks_in_order
from ucan_dist.index.shard_set import RankRequest, ShardSet
from ucan_dist.release.query.answer import HitColumns
from ucan_dist.release.query.exclusions import Excluded
from ucan_dist.release.query.spec import Scopes

ROUND_HITS = 1 << 22
"""The shards are asked for about this many hits at a time, which bounds the memory that long exclusions can take."""


@dataclass(frozen=True)
class BatchRanker:
    """Ranks the rows of a release for one batch of queries. The last four fields go into each `RankRequest`."""

    shards: ShardSet
    domains: Sequence[str]
    """The names of all the release's domains."""
    queries: np.ndarray
    """(queries, index width)."""
    scopes: Scopes
    where: Mapping[str, Any]
    weight: str | None
    widen: bool
    fields: Sequence[str]

    def best(self, asked: np.ndarray, k: int, exclusions: Sequence[Excluded], expected: np.ndarray) -> HitColumns:
        """Return k hits for each of the queries at the ascending positions `asked`, or all that it can have.

        `expected` (queries,) is how many excluded rows are likely to be among each query's best. A query that is left
        with too few hits is searched again, more deeply, so excluded ids cost time only where they are near it.
        """
        if not exclusions:
            return self._hits(asked, np.full(len(expected), k))
        depths, parts = k + _rounded_up(expected), []
        while True:
            num_now = 1 + depths[asked[1:]].cumsum().searchsorted(ROUND_HITS)
            now, later = asked[:num_now], asked[num_now:]
            hits = self._hits(now, depths)
            kept = np.flatnonzero(~np.logical_or.reduce([excluded.covers(hits) for excluded in exclusions]))
            num_found = np.bincount(hits.query, minlength=len(depths))
            num_kept = np.bincount(hits.query[kept], minlength=len(depths))
            is_short = (num_kept < k) & (num_found == depths)
            kept = kept[(ranks_in_order(hits.query[kept]) < k) & ~is_short[hits.query[kept]]]
            parts.append(hits.take(kept))
            if not len(later) and not is_short.any():
                return HitColumns.by_query(parts)
            depths[is_short] = k + _rounded_up(2 * (num_found - num_kept)[is_short])
            asked = np.concatenate([np.flatnonzero(is_short), later])

    def _hits(self, asked: np.ndarray, depths: np.ndarray) -> HitColumns:
        """Return as many hits as its entry in `depths` for each of the `asked` queries, sorted by query.

        A deeper search probes more of the index, and may find other hits. Queries therefore share a request only if
        they have the same depth as well as the same scope.
        """
        if not len(asked):  # Only a shard knows the types of the fields.
            return self._search([(asked, self.scopes.domains[0][:1], 1)])
        keys = (self.scopes.of_query[asked] << 32) + depths[asked]
        order = keys.argsort(kind="stable")
        groups = [asked[order[run]] for run in equal_runs(keys[order])]
        return self._search(
            [(group, self.scopes.domains[self.scopes.of_query[group[0]]], int(depths[group[0]])) for group in groups]
        )

    def _search(self, groups: Sequence[tuple[np.ndarray, tuple[int, ...], int]]) -> HitColumns:
        """Search for each group, which is the positions of its queries, the numbers of its domains, and its depth."""
        options = self.where, self.weight, self.widen, self.fields
        requests = [
            RankRequest([self.domains[number] for number in domains], self._vectors(group), depth, *options)
            for group, domains, depth in groups
        ]
        parts = []
        for (group, domains, _), (scores, ids, places, fields) in zip(groups, self.shards.rank(requests), strict=True):
            parts.append(
                HitColumns(group.repeat(scores.shape[1]), ids, np.array(domains)[places], scores.ravel(), fields)
            )
        return HitColumns.by_query(parts)

    def _vectors(self, group: np.ndarray) -> np.ndarray:
        return self.queries if len(group) == len(self.queries) else self.queries[group]


def _rounded_up(counts: np.ndarray) -> np.ndarray:
    """Return each count above 0 rounded up to a power of two, so that a batch has few different depths."""
    return np.where(counts, 1 << np.frexp(counts - 1)[1], 0).astype(int)
