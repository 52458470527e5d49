"""Widening the search for a block of queries until more effort no longer changes their hits."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import faiss
import numpy as np

from ucan_dist.index.library import inner_products
from ucan_dist.index.reach import centroid_scores

RowHits = tuple[np.ndarray, np.ndarray]
"""Scores and rows, each of the shape (queries, k) and best first. A missing hit has the row -1."""
MIN_SORTED_QUERIES = 128
"""Fewer queries seldom share a list, so putting them in order would not pay."""
RUN_QUERIES = 32
"""A thread takes this many of the ordered queries in a row. Longer runs share more lists, and balance the work less."""


class Scan(Protocol):
    """A search for a block of queries that can be continued with more effort."""

    max_effort: int
    """The effort beyond which nothing more can be found."""

    def widen(self, pending: np.ndarray, effort: int, before: RowHits | None) -> RowHits:
        """Return the hits at a higher effort for the queries at the positions `pending`, which had `before`."""


def widen_until_settled(scan: Scan, num_queries: int, effort: int, tolerance: float) -> RowHits:
    """Double each query's effort, from half of `effort`, until at most the share `tolerance` of its hits is new."""
    pending, effort = np.arange(num_queries), min(scan.max_effort, math.ceil(effort / 2))
    scores, rows = scan.widen(pending, effort, None)
    while len(pending) and effort < scan.max_effort:
        effort, old_scores = min(scan.max_effort, 2 * effort), scores[pending]
        new_scores, new_rows = scan.widen(pending, effort, (old_scores, rows[pending]))
        scores[pending], rows[pending] = new_scores, new_rows
        displaced = (old_scores < new_scores[:, -1:]).sum(1)
        pending = pending[(displaced > tolerance * scores.shape[1]) | (new_rows[:, -1] < 0)]
    return scores, rows


class ListScan:
    """Scans an IVF index's lists from each query's nearest on, and no list twice.

    `centroids` is (all lists, d), and `lists` numbers those that may be scanned. The effort counts only these.
    """

    def __init__(
        self, index: Any, centroids: np.ndarray, lists: np.ndarray, queries: np.ndarray, k: int, selector: Any
    ) -> None:
        self._index, self._centroids, self._queries, self._k, self._selector = index, centroids, queries, k, selector
        self._lists, self.max_effort, self._scanned = lists, len(lists), 0
        self._order = _columns_by_score(centroid_scores(centroids, queries, lists))

    def widen(self, pending: np.ndarray, effort: int, before: RowHits | None) -> RowHits:
        """Scan the next lists, up to `effort` in all, and merge their hits with those from `before`."""
        places, self._scanned = self._order[pending, self._scanned : effort], effort
        queries, lists = self._queries[pending], self._lists[places]
        return merge_row_hits(before, scan_lists(self._index, self._centroids, queries, self._k, lists, self._selector))


class RepeatedSearch:
    """Searches anew at each effort, through `search(pending, effort)`. This works for any index, and on a GPU."""

    def __init__(self, search: Callable[[np.ndarray, int], RowHits], max_effort: int) -> None:
        self._search, self.max_effort = search, max_effort

    def widen(self, pending: np.ndarray, effort: int, before: RowHits | None) -> RowHits:
        """Search again from the start, with more effort."""
        return self._search(pending, effort)


def _columns_by_score(scores: np.ndarray) -> np.ndarray:
    """Return the columns of each row of float32 scores, from the highest score down."""
    # A sort is several times quicker than an argsort. As float64, a score has 29 spare bits that can carry its column.
    keys = np.negative(scores, dtype=np.float64)
    bits = keys.view(np.int64)
    bits |= np.arange(scores.shape[1])
    keys.sort(axis=1)
    return bits & ((1 << 29) - 1)


def merge_row_hits(before: RowHits | None, more: RowHits) -> RowHits:
    """Return the best k of two answers with k hits each and no row in common."""
    if before is None:
        return more
    return faiss.merge_knn_results(np.array([before[0], more[0]]), np.array([before[1], more[1]]), keep_max=True)


def without_repeats(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the scores with minus infinity wherever a query's hits have a row for the second time."""
    places = np.argsort(rows, axis=1, kind="stable")
    repeats = np.zeros(rows.shape, bool)
    np.put_along_axis(repeats, places[:, 1:], np.diff(np.take_along_axis(rows, places, 1)) == 0, 1)
    return np.where(repeats, -np.inf, scores)


def best_first(scores: np.ndarray, rows: np.ndarray) -> RowHits:
    """Return each query's hits from the highest score down."""
    if (scores[:, 1:] <= scores[:, :-1]).all():
        return scores, rows
    order = np.arange(len(rows))[:, None], np.argsort(-scores, axis=1)
    return scores[order], rows[order]


def scan_lists(
    index: Any, centroids: np.ndarray, queries: np.ndarray, k: int, lists: np.ndarray, selector: Any = None
) -> RowHits:
    """Return each query's best k in its own `lists` (queries, lists), of which -1 is none."""
    order = None
    if len(queries) >= MIN_SORTED_QUERIES:
        # Queries with the same lowest list share most of their lists, and taken in a row they find those in the cache.
        # That halves the time for 2,000 queries on a shard of 100,000 rows.
        order = lists.view(np.uint64).min(1).argsort()
        # That puts the queries with the most lists first, and FAISS gives each thread an equal stretch of the batch.
        # Short runs of queries are therefore dealt out to the threads in turn.
        threads = np.arange(len(order)) // RUN_QUERIES % faiss.omp_get_max_threads()
        order = order[threads.argsort(kind="stable")]
        queries, lists = queries.take(order, 0), lists.take(order, 0)
    scores, rows = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
    settings = faiss.SearchParametersIVF()
    settings.nprobe, settings.sel = lists.shape[1], selector
    # FAISS's Python form of this call takes no parameters. Its C form takes the addresses of contiguous arrays.
    lists = np.ascontiguousarray(lists)
    list_scores = inner_products(queries, centroids, lists)  # A code is relative to its centroid, so these are added.
    addresses = map(faiss.swig_ptr, (lists, list_scores, scores, rows))
    index.search_preassigned_c(len(queries), faiss.swig_ptr(queries), k, *addresses, False, settings)
    if order is not None:
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return scores.take(places, 0), rows.take(places, 0)
    return scores, rows


def fetch_depth(k: int, share: float) -> int:
    """Return how many hits to fetch so that k nearly always pass a random mask that allows `share` of the rows."""
    # This is the mean number of hits that it takes, plus two standard deviations.
    return math.ceil((k + 2 * math.sqrt(k * (1 - share))) / share)


def first_passing(hits: RowHits, mask: np.ndarray | None, k: int) -> tuple[RowHits, np.ndarray]:
    """Return each query's first k hits that `mask` allows, and whether it has too few, which makes its hits void.

    Without a mask, there must be just k hits for each query.
    """
    return (hits, hits[1][:, -1] < 0) if mask is None else first_kept(hits, mask[hits[1]], k)


def first_kept(hits: RowHits, is_kept: np.ndarray, k: int) -> tuple[RowHits, np.ndarray]:
    """Return what `first_passing` does, given whether each hit (queries, hits) passes."""
    scores, rows = hits
    is_kept = is_kept & (rows >= 0)
    first = np.arange(len(rows))[:, None], (~is_kept).argsort(axis=1, kind="stable")[:, :k]
    return (scores[first], rows[first]), ~is_kept[first][:, -1]
