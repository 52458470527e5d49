"""One shard, opened for queries: its FAISS index, and the ids and stored columns of its rows."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.data.keys import find_sorted
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.index.filters import FilterColumn, passing_all
from ucan_dist.index.library import read_index
from ucan_dist.index.popularity import PassingRows, Popularity
from ucan_dist.index.row_files import COLUMN_PREFIX, read_row_file
from ucan_dist.index.scans import RowHits
from ucan_dist.index.searcher import Candidates, Searcher
from ucan_dist.index.shard import Shard
from ucan_dist.index.ties import search_in_order


class OpenShard:
    """A shard whose files are memory-mapped when they are first needed. Threads may share it.

    `locate` turns the name of a file in the release into a local path. A row is known by its number in the index.
    """

    def __init__(self, shard: Shard, locate: Callable[[str], str]) -> None:
        self.shard, self.locate = shard, locate
        self._hidden: tuple[Tombstones, str] | None = None
        self._popularities: dict[str, Popularity] = {}
        self._filter_columns: dict[str, FilterColumn] = {}

    @functools.cached_property
    def searcher(self) -> Searcher:
        """The FAISS index, with the settings that were measured for it."""
        shard, index = self.shard, read_index(self.locate(self.shard.index_file))
        return Searcher(index, shard.effort, shard.tolerance, shard.usual_score, shard.reach)

    @functools.cached_property
    def table(self) -> pa.RecordBatch:
        """The ids, keys and filter columns, as `row_files` wrote them."""
        return read_row_file(self.locate(self.shard.rows_file))

    @functools.cached_property
    def display_table(self) -> pa.RecordBatch:
        """The columns that are stored for display alone. Only the shards of a release with such columns have this."""
        return read_row_file(self.locate(self.shard.display_file))

    def hiding(self, tombstones: Tombstones | None, domain: str) -> "OpenShard":
        """Return the same shard of `domain`, in which the rows of these tombstones, and of no others, count as gone."""
        shard = copy.copy(self)
        shard._hidden = (tombstones, domain) if tombstones else None
        for derived_from_live in ("live", "_live_candidates"):
            vars(shard).pop(derived_from_live, None)
        return shard

    @functools.cached_property
    def live(self) -> np.ndarray | None:
        """Whether each row is still in the domain, or None if they all are."""
        hidden = self._hidden[0].find_by_keys(*self._columns, self._hidden[1]) if self._hidden else np.empty(0, int)
        if not self.shard.gone and not len(hidden):
            return None
        live = np.ones(self.shard.rows, bool)
        live[hidden] = False
        for start, stop in self.shard.gone:
            live[start:stop] = False
        return live

    @functools.cached_property
    def _live_candidates(self) -> Candidates:
        return Candidates(self.shard.rows, self.live)

    @functools.cached_property
    def _columns(self) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """The sorted keys, the row that each key belongs to, and each row's id."""
        return self.table["key"].to_numpy(), self.table["row"].to_numpy(), self.table["id"]

    def open(self, weight: str | None, display: Sequence[str] = ()) -> None:
        """Do now the work that the first query would otherwise do. `weight` names the popularity column."""
        self.ids(np.zeros(1, np.int64))
        for name in display:
            self.column(name)
        self.searcher.prepare()
        if weight:
            self.by_weight(weight, {})

    def ids(self, rows: np.ndarray) -> pa.Array:
        """Return the ids of these rows."""
        return self._columns[2].take(rows)

    def column(self, name: str) -> pa.Array:
        """Return a stored column, with a value for each row."""
        stored_name = COLUMN_PREFIX + name
        return (self.table if stored_name in self.table.schema.names else self.display_table)[stored_name]

    def fields(self, rows: np.ndarray, names: Sequence[str]) -> pa.StructArray:
        """Return these rows' values in one or more stored columns."""
        return pa.StructArray.from_arrays([self._filter_column(name).as_written(rows) for name in names], names)

    def find(self, keys: np.ndarray, ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions in `keys` and `ids` of the rows that are live here, and their row numbers."""
        sorted_keys, key_rows, _ = self._columns
        positions, key_positions = find_sorted(sorted_keys, keys)
        rows = key_rows[key_positions].astype(np.int64)
        if not len(rows):
            return positions, rows
        wanted_ids = ids if len(positions) == len(ids) else ids.take(positions)
        matches = pc.equal(self.ids(rows), wanted_ids).to_numpy(zero_copy_only=False)  # Two ids can share a key.
        if self.live is not None:
            matches = matches & self.live[rows]
        return positions[matches], rows[matches]

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors of these rows as the index holds them, (rows, index width)."""
        return self.searcher.vectors(rows)

    def by_weight(self, column: str, where: Mapping[str, Any]) -> PassingRows:
        """Return the rows that are live and pass the filter, from the highest value in `column` down."""
        if column not in self._popularities:
            self._popularities[column] = Popularity(self.column(column))
        popularity = self._popularities[column]
        head = popularity.passing_head(where, self._filter_column, self.live)
        return PassingRows(popularity, head, functools.partial(self.candidates, where))

    def candidates(self, where: Mapping[str, Any]) -> Candidates:
        """Return the rows that are live and pass the filter."""
        if not where:
            return self._live_candidates
        allowed = passing_all(where, self._filter_column)
        return Candidates(self.shard.rows, allowed if self.live is None else allowed & self.live)

    def search(self, queries: np.ndarray, k: int, where: Mapping[str, Any], widen: bool = False) -> RowHits:
        """Return k hits for each query, or all there are. `widen` is as in `Searcher.search`."""
        search = functools.partial(self.searcher.search, candidates=self.candidates(where), widen=widen)
        return search_in_order(search, queries, k, self.ids)

    def _filter_column(self, name: str) -> FilterColumn:
        if name not in self._filter_columns:
            self._filter_columns[name] = FilterColumn(name, self.column(name))
        return self._filter_columns[name]
