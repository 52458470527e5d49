"""Finding a shard's best rows by log popularity plus inner product, without scoring them all.

This is Fagin's threshold algorithm. Rows are scored from the most popular down. A query is settled once the next row
could not reach its k-th best score even with the largest inner product that is still possible. At first that bound is
the query's norm, which is the weight that the blend gives to similarity. If that is too loose, FAISS finds the rows
with the largest products, and the smallest of those products then bounds all the other rows. In a large shard FAISS is
approximate, so the result is too, to the shard's recall.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ucan_dist.index.blas import numpy_on_one_thread
from ucan_dist.index.library import inner_products
from ucan_dist.index.popularity import PassingRows
from ucan_dist.index.scans import RowHits, best_first, without_repeats
from ucan_dist.index.search import OpenShard
from ucan_dist.index.ties import search_in_order

FIRST_ROWS_PER_HIT = 4
"""Every query scores this many times k rows. That settles most queries under the default blend."""
ROWS_BEFORE_FAISS = 512
"""A query that is not settled after this many rows asks FAISS. More would slow each query that has to ask anyway."""
MIN_FAISS_ROWS = 8_192
"""If no more rows than this pass the filter, scoring them all is quicker than searching for them with FAISS."""
BLOCK_SCORES = 1 << 22
"""The most scores that are held at once, which is 16 MiB of float32."""
BLOCK_QUERIES = 256
"""A block of rows is kept small enough that this many queries can score it in one matrix product."""
EXTRA_NEAREST = 128
"""FAISS is asked for this many rows beyond k. More give a tighter bound on the other rows, and a slower search."""
MAX_ROW_LENGTH = 1.02
"""Rows have unit length, and the excess allows for the error of their quantised codes."""


@numpy_on_one_thread()
def search_blended(shard: OpenShard, queries: np.ndarray, k: int, where: Mapping[str, Any], weight: str) -> RowHits:
    """Return each query's best k rows, or all that pass the filter if there are fewer.

    `queries` is (queries, d), with d as in the shard's index. `weight` names the weight column, which holds popularity.
    """
    return search_in_order(functools.partial(_search, shard, shard.by_weight(weight, where)), queries, k, shard.ids)


def _search(shard: OpenShard, passing: PassingRows, queries: np.ndarray, k: int) -> RowHits:
    step = max(1, BLOCK_SCORES // (FIRST_ROWS_PER_HIT * k))
    if len(queries) <= step:
        return _search_block(shard, passing, queries, k)
    blocks = [_search_block(shard, passing, queries[start : start + step], k) for start in range(0, len(queries), step)]
    return np.vstack([scores for scores, _ in blocks]), np.vstack([rows for _, rows in blocks])


def _search_block(shard: OpenShard, passing: PassingRows, queries: np.ndarray, k: int) -> RowHits:
    first_rows, log_weights = passing.between(0, FIRST_ROWS_PER_HIT * k), passing.log_weights
    k, num_scored = min(k, len(first_rows)), len(first_rows)
    if not k:
        return np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)

    # The three functions below work on the search's state: each query's best `scores` and `rows` so far, its entry in
    # `product_bounds`, and `num_scored`, the number of the most popular rows that have been scored.
    def score(selected: np.ndarray, block: np.ndarray) -> RowHits:
        vectors, weights = shard.vectors(block), log_weights[block]
        places = _best_places(selected @ vectors.T + weights, k)
        return inner_products(selected, vectors, places) + weights[places], block[places]

    def unsettled() -> np.ndarray:
        """Return the positions of the queries whose best k an unscored row could still enter."""
        next_row = passing.between(num_scored, num_scored + 1)
        return (log_weights[next_row] + product_bounds > scores[:, -1]).nonzero()[0] if len(next_row) else next_row

    def merge(selected: np.ndarray, new_scores: np.ndarray, new_rows: np.ndarray) -> None:
        all_scores, all_rows = np.hstack([scores[selected], new_scores]), np.hstack([rows[selected], new_rows])
        all_scores, all_rows = best_first(without_repeats(all_scores, all_rows), all_rows)
        scores[selected], rows[selected] = all_scores[:, :k], all_rows[:, :k]

    scores, rows = best_first(*score(queries, first_rows))
    product_bounds, has_asked = MAX_ROW_LENGTH * np.sqrt(np.einsum("qd,qd->q", queries, queries)), False
    while len(pending := unsettled()):
        if num_scored >= ROWS_BEFORE_FAISS and not has_asked:
            has_asked = True
            if passing.candidates.size > max(MIN_FAISS_ROWS, 2 * num_scored):
                products, nearest = shard.searcher.search(queries[pending], k + EXTRA_NEAREST, passing.candidates)
                best = np.take_along_axis(nearest, _best_places(products + log_weights[nearest], k), 1)
                # FAISS rounds its products in another way, and a row's score must not depend on how it was found.
                distinct, places = np.unique(best, return_inverse=True)
                own_products = inner_products(queries[pending], shard.vectors(distinct), places.reshape(best.shape))
                merge(pending, own_products + log_weights[best], best)
                product_bounds[pending] = products[:, -1]
            continue
        # Each pass scores as many rows again as all before it, up to the memory limit. That number does not depend on
        # the other queries, so neither do a query's hits.
        num_rows = max(ROWS_BEFORE_FAISS, min(num_scored, BLOCK_SCORES // max(BLOCK_QUERIES, queries.shape[1])))
        block = passing.between(num_scored, num_scored + num_rows)
        for selected in np.array_split(pending, math.ceil(len(pending) / (BLOCK_SCORES // num_rows))):
            merge(selected, *score(queries[selected], block))
        num_scored += num_rows
    return scores, rows


def _best_places(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the columns of each query's k highest scores, or of all if there are fewer, in any order."""
    k = min(k, scores.shape[1])
    return scores.argpartition(-k, axis=1)[:, -k:]
