"""Checked rows and rejects, from pieces of files in any format."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.config import MAX_LINE_BYTES, Columns
from ucan_dist.errors import InputError
from ucan_dist.store.arrays import as_text, plain
from ucan_dist.store.folder import Folder
from ucan_dist.store.input import vectors
from ucan_dist.store.input.binary import ArrayTable, ParquetTable
from ucan_dist.store.input.delimited import DelimitedTable, find_header
from ucan_dist.store.input.files import InputFile
from ucan_dist.store.input.lines import IdList, JsonTable, WordsTable, head
from ucan_dist.store.input.roles import Constant, Roles, assign_roles
from ucan_dist.store.input.table import Chunk, Table
from ucan_dist.store.sampling import as_weights

BATCH_VALUES = 1 << 24
CHUNK_VALUES = 1 << 20
EXACT_FLOAT_IDS = {pa.float32(): 2**24, pa.float64(): 2**53}
REJECTS = pa.schema([("file", pa.string()), ("row", pa.int64()), ("id", pa.string()), ("reason", pa.string())])


@dataclass(frozen=True)
class Piece:
    """A file, or some row groups of a large Parquet file."""

    file: InputFile
    groups: range | None = None

    @property
    def identity(self) -> list[object]:
        return [self.file.identity, self.groups and [self.groups.start, self.groups.stop]]


@dataclass(frozen=True)
class Rows:
    table: pa.Table
    """`id` and `domain` as text, and the carried columns."""
    vectors: np.ndarray
    """(rows, d) float32, or (rows, 0) if vectors were not asked for."""
    origins: np.ndarray
    """(rows, 2): the position of each row's piece, and the row's number in its file."""
    rejects: pa.Table

    def column(self, name: str) -> pa.Array:
        return plain(self.table[name])


@dataclass(frozen=True)
class Reader:
    folder: Folder
    columns: Columns
    carried: pa.Schema
    """The carried columns, with the type that each is given in every file."""
    dimension: int

    def read(
        self, pieces: Sequence[Piece], with_vectors: bool = True, dropped: Iterable[Sequence] = ()
    ) -> Iterator[Rows]:
        """Batches of bounded size. `dropped` names further rows to reject, as (piece, row number, reason)."""
        drops: dict[int, dict[str, list[int]]] = {}
        for place, number, reason in dropped:
            drops.setdefault(place, {}).setdefault(reason, []).append(number)
        waiting: list[Rows] = []
        count = 0
        for place, piece in enumerate(pieces):
            with self.blaming(piece.file):
                table, roles = self.open(piece)
                rows = max(1, CHUNK_VALUES // self.dimension) if with_vectors else 1 << 17
                for chunk in table.chunks(roles.needed(with_vectors), rows) if roles else ():
                    assert roles
                    waiting.append(self._check(chunk, roles, piece.file, place, with_vectors, drops.get(place, {})))
                    count += len(chunk.table)
                    if count * (self.dimension if with_vectors else 8) >= 1.5 * BATCH_VALUES:
                        yield _joined(waiting)
                        count = 0
        if waiting:
            yield _joined(waiting)

    def weights(self, rows: Rows) -> np.ndarray | None:
        name = self.columns.weight
        return None if name is None else as_weights(rows.column(name), f'weights in column "{name}"')

    def open(self, piece: Piece) -> tuple[Table, Roles | None]:
        """There are no roles in a file that has no columns, as an empty one."""
        table = self._table(piece.file, piece.groups)
        if not table.schema:
            return table, None

        def peek() -> pa.Table:
            names = [one.name for one in table.schema if vectors.is_text(one.type) and one.name]
            return next((chunk.table for chunk in table.chunks(names, 20)), pa.table({}))

        return table, assign_roles(
            table.schema, piece.file, self.folder.uri(piece.file.name), self.columns, self.carried.names, peek
        )

    @contextlib.contextmanager
    def blaming(self, file: InputFile) -> Iterator[None]:
        """Turns the readers' complaints about a file's content into errors that name it."""
        where = self.folder.uri(file.name)
        try:
            yield
        except FileNotFoundError:
            raise InputError(f"{where} has gone since the input was listed, or this machine cannot see it.") from None
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError) or (
                getattr(error, "errno", None) and not isinstance(error, PermissionError)
            ):
                raise
            if "straddl" in str(error):
                raise InputError(
                    f"{where} has a row of over {MAX_LINE_BYTES >> 20} MiB, which is the limit, or a quote that is never closed."
                ) from None
            raise InputError(f"Cannot read {where}: {error}") from None

    def _table(self, file: InputFile, groups: range | None = None, ids_only: bool = False) -> Table:
        if file.format == "parquet":
            return ParquetTable(self.folder, file, groups)
        if file.format == "jsonl":
            return JsonTable(self.folder, file)
        if file.table:
            return ArrayTable(self.folder, file, self._table(file.table, ids_only=True), self.columns.vector)
        wanted = [self.columns.id, self.columns.domain, self.columns.vector, *self.carried.names]
        header = find_header(head(self.folder, file), wanted)
        # A .txt file may hold a table. It may also hold the word "id" and its vector.
        if (header and (file.format == "csv" or ids_only or header.known > 1)) or (
            file.format == "csv" and not ids_only
        ):
            return DelimitedTable(self.folder, file, header)
        if ids_only:
            return IdList(self.folder, file, self.columns.id)
        return WordsTable(self.folder, file, self.columns.id, self.columns.vector)

    def _check(
        self, chunk: Chunk, roles: Roles, file: InputFile, place: int, with_vectors: bool, drops: dict[str, list[int]]
    ) -> Rows:
        count, where = len(chunk.table), self.folder.uri(file.name)

        def column(source: str | Constant) -> pa.Array:
            if isinstance(source, Constant):
                return pa.repeat(pa.scalar(source.value, pa.string()), count)
            return plain(chunk.table[source])

        ids, domains = _ids(column(roles.id), where), as_text(column(roles.domain), f"domains in {where}")
        faults = {"no id": vectors.where(ids.is_null()), "no domain": vectors.where(domains.is_null())}
        matrix = np.empty((count, 0), np.float32)
        if with_vectors:
            lists, unreadable = vectors.as_lists([chunk.table[name].combine_chunks() for name in roles.vector])
            matrix, unusable = vectors.to_matrix(lists, self.dimension)
            faults |= unreadable | unusable
        faults |= {reason: np.flatnonzero(np.isin(chunk.numbers, numbers)) for reason, numbers in drops.items()}

        good, rejects = np.ones(count, bool), []
        for reason, rows in faults.items():
            rows = rows[good[rows]]
            if len(rows):
                good[rows] = False
                rejects.append(_rejects(file, chunk.numbers[rows], ids.take(rows), pa.repeat(reason, len(rows))))
        if chunk.broken:
            rejects.append(
                _rejects(
                    file, list(chunk.broken), pa.nulls(len(chunk.broken), pa.string()), list(chunk.broken.values())
                )
            )

        carried = {one.name: self._carry(column(roles.carried[one.name]), one, where) for one in self.carried}
        table = pa.table({"id": ids, "domain": domains, **carried})
        origins = np.stack([np.full(count, place), chunk.numbers], 1)
        if not good.all():
            table, matrix, origins = table.filter(good), matrix[good], origins[good]
        return Rows(table, matrix, origins, pa.concat_tables(rejects) if rejects else REJECTS.empty_table())

    def _carry(self, column: pa.Array, field: pa.Field, where: str) -> pa.Array:
        if vectors.is_text(column.type):
            column = as_text(column, field.name)
            if field.name == self.columns.weight:
                column = pc.replace_substring_regex(column, r"^(\d+),(\d{1,2}|\d{4,})$", r"\1.\2")
        try:
            return column.cast(field.type)
        except pa.ArrowException as error:
            raise InputError(f'Column "{field.name}" in {where} should hold {field.type} values: {error}') from None


def _ids(column: pa.Array, where: str) -> pa.Array:
    """pandas turns whole numbers into floats when one is missing. Small ones survive that."""
    if column.type in EXACT_FLOAT_IDS and pc.all(pc.equal(pc.floor(column), column)).as_py():
        if pc.max(pc.abs(column)).as_py() >= EXACT_FLOAT_IDS[column.type]:
            raise InputError(f"The ids in {where} are floats too large to be exact. Save them as text or as integers.")
        column = column.cast(pa.int64())
    return as_text(column, f"ids in {where}")


def _rejects(file: InputFile, numbers: Sequence[int] | np.ndarray, ids: pa.Array, reasons: Sequence[str]) -> pa.Table:
    return pa.table([pa.repeat(file.name, len(ids)), numbers, ids, reasons], schema=REJECTS)


def _joined(waiting: list[Rows]) -> Rows:
    """Empties the list, so that the rows are not held twice."""
    rows = Rows(
        pa.concat_tables(one.table for one in waiting).combine_chunks(),
        np.concatenate([one.vectors for one in waiting]),
        np.concatenate([one.origins for one in waiting]),
        pa.concat_tables(one.rejects for one in waiting),
    )
    waiting.clear()
    return rows
