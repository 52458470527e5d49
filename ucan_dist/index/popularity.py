"""A shard's rows from the most popular down, and those of them that pass a filter."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ucan_dist.data.sampling import log_weights
from ucan_dist.index.filters import FilterColumn, passing_all
from ucan_dist.index.searcher import Candidates

HEAD_ROWS = 16_384
"""A filter is first applied to this many of the most popular rows. If it passes 1% of them, that is enough for most
recommendations, and in a full shard takes a thirtieth of the time."""
SPARSE_FILTER = 50
"""If a filter passes fewer than one row in this many, sorting those is quicker than a pass over the full order."""


class Popularity:
    """The order of a shard's rows by one weight column. Threads may share it."""

    def __init__(self, weights: pa.Array) -> None:
        self.log_weights = log_weights(weights.fill_null(0).to_numpy())
        self.order = np.argsort(-self.log_weights, kind="stable")
        self._heads: dict[str, FilterColumn] = {}

    def passing_head(
        self, where: Mapping[str, Any], whole_column: Callable[[str], FilterColumn], live: np.ndarray | None
    ) -> np.ndarray:
        """Return those of the `HEAD_ROWS` most popular rows that are live and pass the filter, in order."""
        rows = self.order[:HEAD_ROWS]
        if where:
            for name in where.keys() - self._heads.keys():
                self._heads[name] = whole_column(name).subset(rows)
            rows = rows[passing_all(where, self._heads.__getitem__).nonzero()[0]]
        return rows if live is None else rows[live[rows]]


class PassingRows:
    """The rows that one query may return, from the most popular down. Only as many are found as it asks for.

    `head` has the first of them, and `candidates` is called if the others are needed.
    """

    def __init__(self, popularity: Popularity, head: np.ndarray, candidates: Callable[[], Candidates]) -> None:
        self.log_weights, self._order = popularity.log_weights, popularity.order
        self._head, self._candidates = head, candidates

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the rows from place `start` to place `stop`, or to their end."""
        return (self._head if stop <= len(self._head) or len(self._order) <= HEAD_ROWS else self._all)[start:stop]

    @functools.cached_property
    def candidates(self) -> Candidates:
        """All the rows, as a mask."""
        return self._candidates()

    @functools.cached_property
    def _all(self) -> np.ndarray:
        mask = self.candidates.mask
        if mask is None:
            return self._order
        if SPARSE_FILTER * self.candidates.size < len(self._order):
            rows = np.flatnonzero(mask)
            return rows[np.argsort(-self.log_weights[rows], kind="stable")]
        return self._order[mask[self._order]]
