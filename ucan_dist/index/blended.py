"""The best rows of a shard by log weight plus inner product, without scoring them all.

Rows are scored from the heaviest down, until the weight of the next cannot be made up by any product that is left
(Fagin's threshold algorithm). At first a product is bounded by the query's length. If that does not settle it, FAISS
gives the largest products, and the last of those bounds all the others.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ucan_dist.index.search import OpenShard

FIRST_ROWS = 512
BLOCK_SCORES = 1 << 22
BLOCK_QUERIES = 256
NEAREST = 128
LONGEST_ROW = 1.02
"""Rows have unit length, but for the error of their codes."""


def search_blended(
    shard: OpenShard, queries: np.ndarray, k: int, where: Mapping[str, Any], weight: str
) -> tuple[np.ndarray, np.ndarray]:
    """Scores and rows, best first: k for each query, or all there are. `weight` names the column."""
    step = max(1, BLOCK_SCORES // max(FIRST_ROWS, 2 * k))
    blocks = [_search(shard, queries[at : at + step], k, where, weight) for at in range(0, len(queries) or 1, step)]
    return np.vstack([scores for scores, _ in blocks]), np.vstack([rows for _, rows in blocks])


def _search(
    shard: OpenShard, queries: np.ndarray, k: int, where: Mapping[str, Any], weight: str
) -> tuple[np.ndarray, np.ndarray]:
    priors, order = shard.by_weight(weight)
    if (allowed := shard.allowed(where)) is not None:
        if 50 * np.count_nonzero(allowed) < len(order):  # sorting a few is quicker than a pass over all
            passing = np.flatnonzero(allowed)
            order = passing[np.argsort(-priors[passing], kind="stable")]
        else:
            order = order[allowed[order]]
    k, done = min(k, len(order)), min(len(order), max(FIRST_ROWS, 2 * k))
    if not k:
        return np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)

    def scored(asking: np.ndarray | slice, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _best(queries[asking] @ shard.vectors(rows).T + priors[rows], rows[None], k)

    def unsettled() -> np.ndarray:
        return np.flatnonzero(priors[order[done]] + ceilings > scores[:, -1]) if done < len(order) else order[:0]

    def merge(asking: np.ndarray, more_scores: np.ndarray, more_rows: np.ndarray) -> None:
        both = np.hstack([scores[asking], more_scores]), np.hstack([rows[asking], more_rows])
        scores[asking], rows[asking] = _best(_without_repeats(*both), both[1], k)

    scores, rows = scored(slice(None), order[:done])
    ceilings = LONGEST_ROW * np.linalg.norm(queries, axis=1)
    if len(asking := unsettled()) and len(order) > 4 * done:
        products, near = shard.search(queries[asking], k + NEAREST, where)
        merge(asking, products + priors[near], near)
        ceilings[asking] = products[:, -1]
    while len(asking := unsettled()):
        # The same rows whatever the batch, so that a query's hits do not depend on the other queries.
        size = max(FIRST_ROWS, min(done, BLOCK_SCORES // max(BLOCK_QUERIES, queries.shape[1])))
        for some in np.array_split(asking, -(-len(asking) // (BLOCK_SCORES // size))):
            merge(some, *scored(some, order[done : done + size]))
        done += size
    return scores, rows


def _best(scores: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.broadcast_to(rows, scores.shape)
    if scores.shape[1] > k:
        places = np.argpartition(-scores, k - 1, axis=1)[:, :k]
        scores, rows = np.take_along_axis(scores, places, 1), np.take_along_axis(rows, places, 1)
    places = np.lexsort((rows, -scores))
    return np.take_along_axis(scores, places, 1), np.take_along_axis(rows, places, 1)


def _without_repeats(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A row that FAISS has given comes up again in its turn by weight, and then scores minus infinity."""
    places = np.argsort(rows, axis=1, kind="stable")
    repeats = np.zeros(rows.shape, bool)
    np.put_along_axis(repeats, places[:, 1:], np.diff(np.take_along_axis(rows, places, 1)) == 0, 1)
    return np.where(repeats, -np.inf, scores)
