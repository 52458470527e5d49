"""Choosing an IVF index's lists for a query by how near their centroids are, and not by their number.

A query in the middle of a cluster finds its neighbours in one or two lists, and one between clusters needs dozens. What
they share is how far the centroids of those lists score below the nearest one. That gap is a shard's reach. For the
same recall, scanning the lists within it reads up to 40% fewer rows than scanning a fixed number does.
"""

from typing import Any, NamedTuple

import numpy as np

from ucan_dist.index.library import inner_products

MIN_LISTS = 2
"""Every query scans this many lists, since the nearest one may hold too few rows to judge the query by."""


class NearLists(NamedTuple):
    """Those of each query's nearest lists that are within its reach."""

    lists: np.ndarray
    """(queries, lists), with -1 in place of a list that is out of reach."""
    floors: np.ndarray
    """The least centroid score that is within each query's reach, (queries,)."""
    next_scores: np.ndarray
    """A bound on the centroid scores of each query's other lists, (queries,)."""


def near_lists(quantizer: Any, queries: np.ndarray, count: int, reach: float) -> NearLists:
    """Return the lists within `reach` among each query's `count` nearest."""
    scores, lists = quantizer.search(queries, count)
    floors = scores[:, 0] - np.float32(reach)
    is_beyond = scores < floors[:, None]
    is_beyond[:, :MIN_LISTS] = False
    lists[is_beyond] = -1
    first_beyond = np.where(is_beyond[:, -1], is_beyond.argmax(1), count - 1)
    return NearLists(lists, floors, scores[np.arange(len(queries)), first_beyond])


def further_lists(centroids: np.ndarray, queries: np.ndarray, floors: np.ndarray, scanned: np.ndarray) -> np.ndarray:
    """Return each query's lists whose centroids score at least its floor, but for those `scanned`, padded with -1."""
    is_wanted = np.zeros((len(queries), len(centroids) + 1), bool)  # The last column takes the -1 of `scanned`.
    is_wanted[:, :-1] = centroid_scores(centroids, queries, np.arange(len(centroids))) >= floors[:, None]
    np.put_along_axis(is_wanted, scanned, False, 1)
    owners, wanted = np.divmod(np.flatnonzero(is_wanted), is_wanted.shape[1])
    counts = np.bincount(owners, minlength=len(queries))
    lists = np.full((len(queries), max(1, counts.max())), -1)
    lists[np.arange(lists.shape[1]) < counts[:, None]] = wanted
    return lists


def centroid_scores(centroids: np.ndarray, queries: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """Return each query's score for the centroids of `lists`, (queries, lists).

    NumPy's matrix product would round differently with the size of the batch. It would also wake a second pool of
    threads, which then spin on the cores that FAISS needs.
    """
    return inner_products(queries, centroids, np.tile(lists, (len(queries), 1)))
