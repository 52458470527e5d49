"""Putting hits in an order that depends on neither k nor the shards: by score, and equal scores by id.

FAISS returns any of the rows that tie for its last place. A search therefore asks for one more hit than it needs, and
if that hit ties with the last, it goes deeper until it has seen them all.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.index.scans import RowHits, without_repeats

Search = Callable[[np.ndarray, int], RowHits]
"""Returns so many hits for each of some queries (queries, d), or all that there are."""
ReadIds = Callable[[np.ndarray], pa.Array]
"""Returns the ids of some rows."""

DEEPENING = 8
"""Each search for the rest of a tie goes this many times deeper. A smaller factor takes more searches for a large tie,
and a larger one wastes more on a small one."""
BLOCK_HITS = 1 << 20
"""Those searches return about this many hits at a time, which bounds their memory."""


def search_in_order(search: Search, queries: np.ndarray, k: int, ids: ReadIds) -> RowHits:
    """Return each query's best k hits. Of the rows that tie for the last places, the lowest ids are taken."""
    scores, rows = search(queries, k + 1)
    is_tie = scores[:, 1:] == scores[:, :-1]
    if is_tie.any():
        tied = np.flatnonzero(is_tie.any(1))
        scores[tied], rows[tied] = _sorted(scores[tied], rows[tied], ids)
        if scores.shape[1] > k and len(cut := np.flatnonzero(is_tie[:, -1])):
            # Copies of one vector ask the same question, so their tie is settled once.
            _, first, copies = np.unique(queries[cut], return_index=True, return_inverse=True, axis=0)
            distinct = cut[first]
            rows[cut] = _settle_last_tie(search, queries[distinct], scores[distinct], rows[distinct], ids)[copies]
    return scores[:, :k], rows[:, :k]


def best_in_order(scores: np.ndarray, rows: np.ndarray, k: int, ids: ReadIds) -> RowHits:
    """Return each query's best k of some hits (queries, hits) that are in any order. Equal ids go by row."""
    best = np.arange(len(scores))[:, None], np.argsort(-scores, axis=1)[:, : k + 1]
    best_scores, best_rows = scores[best], rows[best]
    is_tie = best_scores[:, 1:] == best_scores[:, :-1]
    if is_tie.any():
        tied = np.flatnonzero(is_tie.any(1))
        contenders = np.where(scores[tied] >= best_scores[tied, -1:], scores[tied], -np.inf)
        best_rows[tied] = _sorted(contenders, rows[tied], ids)[1][:, : k + 1]
    return best_scores[:, :k], best_rows[:, :k]


def _settle_last_tie(
    search: Search, queries: np.ndarray, scores: np.ndarray, rows: np.ndarray, ids: ReadIds
) -> np.ndarray:
    """Return the hits' rows, with those that share the last score chosen by id from all the rows that have it.

    A deeper search probes more of an index, and may find better hits too. Those are left out, so that a tie does not
    make the hits above it depend on k.
    """
    pending, depth = np.arange(len(queries)), scores.shape[1]
    while len(pending):
        depth, unsettled = DEEPENING * depth, []
        step = max(1, BLOCK_HITS // depth)
        for block in np.split(pending, range(step, len(pending), step)):
            deep_scores, deep_rows = search(queries[block], depth)
            goes_on = (deep_scores[:, -1] >= scores[block, -1]) & (deep_scores.shape[1] == depth)
            unsettled.append(block[goes_on])
            if len(done := block[~goes_on]):
                ties = np.where(deep_scores[~goes_on] == scores[done, -1:], scores[done, -1:], -np.inf)
                all_scores, all_rows = np.hstack([scores[done], ties]), np.hstack([rows[done], deep_rows[~goes_on]])
                rows[done] = _sorted(without_repeats(all_scores, all_rows), all_rows, ids)[1][:, : rows.shape[1]]
        pending = np.concatenate(unsettled)
    return rows


def _sorted(scores: np.ndarray, rows: np.ndarray, ids: ReadIds) -> RowHits:
    """Return the hits by score and then by id. The ids of those that score minus infinity are not read."""
    counts, id_ranks = scores > -np.inf, np.zeros(rows.shape, np.uint64)
    distinct, copies = np.unique(rows[counts], return_inverse=True)
    id_ranks[counts] = pc.rank(ids(distinct), tiebreaker="first").to_numpy()[copies]
    order = np.arange(len(rows))[:, None], np.lexsort((id_ranks, -scores))
    return scores[order], rows[order]
