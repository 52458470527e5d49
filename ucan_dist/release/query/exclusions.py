"""The rows that must not be among a query's hits: its own row, those of its history, and the ids that it lists."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.config import MAX_EXCLUDED
from ucan_dist.data.arrays import as_ids
from ucan_dist.errors import InputError, shortened
from ucan_dist.release.query.answer import HitColumns
from ucan_dist.release.query.spec import BatchExclude


class Excluded(NamedTuple):
    """Some ids that are not to be hits. The arrays are equally long."""

    ids: pa.Array
    queries: np.ndarray | None = None
    """For each id, the position of the query that it is excluded from. None excludes the ids from every query."""
    domains: np.ndarray | None = None
    """For each id, the number of the one domain in which it is excluded. None excludes the ids in every domain."""

    @classmethod
    def listed(cls, exclude: BatchExclude, num_queries: int) -> "Excluded | None":
        """Return the ids in a caller's argument `exclude`, or None if it has none. They need not be in the release."""
        if exclude is None or not len(entries := _as_list(exclude)):
            return None
        if not any(map(_is_list, entries)):
            return cls(as_ids(_within_limit(entries)))
        if len(entries) != num_queries:
            raise InputError(f"There are {num_queries:,} queries and {len(entries):,} lists of ids to exclude.")
        lists = [_within_limit(_as_list(entry)) for entry in entries]
        ids = as_ids([id for one_list in lists for id in one_list])
        return cls(ids, np.repeat(np.arange(num_queries), list(map(len, lists)))) if len(ids) else None

    def covers(self, hits: HitColumns) -> np.ndarray:
        """Return whether each hit is excluded."""
        codes = pc.index_in(hits.id, self.ids).fill_null(-1).to_numpy()
        is_covered = codes >= 0
        if self.queries is None or not is_covered.any():
            return is_covered
        suspects, own_codes = np.flatnonzero(is_covered), pc.index_in(self.ids, self.ids).to_numpy()
        keys, own_keys = (
            hits.query[suspects] * len(self.ids) + codes[suspects],
            self.queries * len(self.ids) + own_codes,
        )
        if self.domains is not None:
            num_domains = max(self.domains.max(), hits.domain.max()) + 1
            keys, own_keys = keys * num_domains + hits.domain[suspects], own_keys * num_domains + self.domains
        is_covered[suspects] = np.isin(keys, own_keys)
        return is_covered


def _is_list(value: Any) -> bool:
    return not isinstance(value, str | int | bytes) and isinstance(value, Collection | pa.Array | pa.ChunkedArray)


def _as_list(ids: Any) -> list[Any]:
    if not _is_list(ids):
        raise InputError(f"exclude should be a list of ids, or a list for each query. Found {shortened(repr(ids))}.")
    return ids.to_pylist() if hasattr(ids, "to_pylist") else list(ids)


def _within_limit(ids: list[Any]) -> list[Any]:
    if len(ids) > MAX_EXCLUDED:
        raise InputError(f"A query may exclude {MAX_EXCLUDED:,} ids at most. Found {len(ids):,}.")
    return ids
