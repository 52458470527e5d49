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

from ucan_dist.index.library import inner_products
from ucan_dist.index.scans import RowHits, best_first, without_repeats
from ucan_dist.index.search import OpenShard
from ucan_dist.index.searcher import Candidates
from ucan_dist.index.ties import search_in_order

FIRST_ROWS = 512
"""The most popular rows that every query scores. More would slow each query, and fewer leave more for FAISS."""
BLOCK_SCORES = 1 << 22
"""The most scores that are held at once, which is 16 MiB of float32."""
BLOCK_QUERIES = 256
"""A block of rows is kept small enough that this many queries can score it in one matrix product."""
EXTRA_NEAREST = 128
"""FAISS is asked for this many rows beyond k. More give a tighter bound on the other rows, and a slower search."""
MAX_ROW_LENGTH = 1.02
"""Rows have unit length, and the excess allows for the error of their quantised codes."""
SPARSE_FILTER = 50
"""If a filter passes fewer than one row in this many, sorting those is quicker than a pass over the full order."""


def search_blended(shard: OpenShard, queries: np.ndarray, k: int, where: Mapping[str, Any], weight: str) -> RowHits:
    """Return each query's best k rows, or all that pass the filter if there are fewer.

    `queries` is (queries, d), with d as in the shard's index. `weight` names the weight column, which holds popularity.
    """
    return search_in_order(functools.partial(_search, shard, shard.candidates(where), weight), queries, k, shard.ids)


def _search(shard: OpenShard, candidates: Candidates, weight: str, queries: np.ndarray, k: int) -> RowHits:
    step = max(1, BLOCK_SCORES // max(FIRST_ROWS, 2 * k))
    starts = range(0, max(len(queries), 1), step)  # With no queries, one empty block gives the result its shape.
    blocks = [_search_block(shard, queries[start : start + step], k, candidates, weight) for start in starts]
    return np.vstack([scores for scores, _ in blocks]), np.vstack([rows for _, rows in blocks])


def _search_block(shard: OpenShard, queries: np.ndarray, k: int, candidates: Candidates, weight: str) -> RowHits:
    log_weights, order = _passing_by_weight(shard, candidates, weight)
    k, num_scored = min(k, len(order)), min(len(order), max(FIRST_ROWS, 2 * k))
    if not k:
        return np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)

    # The three functions below work on the search's state: each query's best `scores` and `rows` so far, its entry in
    # `product_bounds`, and `num_scored`, the number of rows at the front of `order` that have been scored.
    def score(selected: np.ndarray | slice, block: np.ndarray) -> RowHits:
        vectors = shard.vectors(block)
        places = _top_k(queries[selected] @ vectors.T + log_weights[block], np.arange(len(block)), k)[1]
        rows = block[places]
        return best_first(inner_products(queries[selected], vectors, places) + log_weights[rows], rows)

    def unsettled() -> np.ndarray:
        """Return the positions of the queries whose best k an unscored row could still enter."""
        if num_scored >= len(order):
            return np.empty(0, np.int64)
        return np.flatnonzero(log_weights[order[num_scored]] + product_bounds > scores[:, -1])

    def merge(selected: np.ndarray, new_scores: np.ndarray, new_rows: np.ndarray) -> None:
        all_scores, all_rows = np.hstack([scores[selected], new_scores]), np.hstack([rows[selected], new_rows])
        scores[selected], rows[selected] = _top_k(without_repeats(all_scores, all_rows), all_rows, k)

    scores, rows = score(slice(None), order[:num_scored])
    product_bounds = MAX_ROW_LENGTH * np.linalg.norm(queries, axis=1)
    pending = unsettled()
    if len(pending) and len(order) > 4 * num_scored:  # With few rows left, they are simply all scored.
        products, nearest_rows = shard.searcher.search(queries[pending], k + EXTRA_NEAREST, candidates)
        best_rows = _top_k(products + log_weights[nearest_rows], nearest_rows, k)[1]
        # FAISS rounds its products in another way, and a row's score must not depend on how the row was found.
        distinct, places = np.unique(best_rows, return_inverse=True)
        best_products = inner_products(queries[pending], shard.vectors(distinct), places.reshape(best_rows.shape))
        merge(pending, best_products + log_weights[best_rows], best_rows)
        product_bounds[pending] = products[:, -1]
        pending = unsettled()
    while len(pending):
        # Each pass scores as many rows again as all before it, up to the memory limit. That number does not depend on
        # the other queries, so neither do a query's hits.
        num_rows = max(FIRST_ROWS, min(num_scored, BLOCK_SCORES // max(BLOCK_QUERIES, queries.shape[1])))
        for selected in np.array_split(pending, math.ceil(len(pending) / (BLOCK_SCORES // num_rows))):
            merge(selected, *score(selected, order[num_scored : num_scored + num_rows]))
        num_scored += num_rows
        pending = unsettled()
    return scores, rows


def _passing_by_weight(shard: OpenShard, candidates: Candidates, weight: str) -> tuple[np.ndarray, np.ndarray]:
    """Return every row's log weight, and the undeleted rows that pass the filter, from the most popular down."""
    log_weights, order = shard.by_weight(weight)
    allowed = candidates.mask
    if allowed is None:
        return log_weights, order
    if SPARSE_FILTER * candidates.size < len(order):
        passing = np.flatnonzero(allowed)
        return log_weights, passing[np.argsort(-log_weights[passing], kind="stable")]
    return log_weights, order[allowed[order]]


def _top_k(scores: np.ndarray, rows: np.ndarray, k: int) -> RowHits:
    """Return each query's k highest scores and their rows, best first. Among those, ties go by row number."""
    rows = np.broadcast_to(rows, scores.shape)
    if scores.shape[1] > k:
        places = np.argpartition(-scores, k - 1, axis=1)[:, :k]
        scores, rows = np.take_along_axis(scores, places, 1), np.take_along_axis(rows, places, 1)
    places = np.lexsort((rows, -scores))
    return np.take_along_axis(scores, places, 1), np.take_along_axis(rows, places, 1)
