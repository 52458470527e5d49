"""Checked rows and rejects, from pieces of files in any format."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ucan_dist.config import Columns, Reading
from ucan_dist.data import labels, vectors
from ucan_dist.data.arrays import group_rows, plain
from ucan_dist.data.columns import FileColumns, Roles, column_of
from ucan_dist.data.consistency import StoredFile, check_unchanged
from ucan_dist.data.files import InputFile
from ucan_dist.data.formats import open_vectors
from ucan_dist.data.rows import REJECTS, Rows, batched
from ucan_dist.data.sampling import as_weights
from ucan_dist.data.source import Source, map_in_order
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import InputError
from ucan_dist.storage.folder import Folder

BATCH_VALUES = 3 << 23
"""A batch holds 96 MiB of float32, so that a task of the usual size gives one."""
CHUNK_VALUES = 1 << 20
"""Rows are checked 4 MiB at a time, while they are still in the processor's cache."""
ROW_VALUES = 8
"""What a row without its vector counts for."""
Drops = Mapping[int, Mapping[str, list[int]]]
"""Row numbers by the position of their piece, and by reason."""


@dataclass(frozen=True)
class Piece:
    """A file, or a span of a large one."""

    file: InputFile
    span: range | None = None
    """Rows, bytes or record batches, as the format's adapter divides a file."""
    rows_before: int | None = 0
    """The number of rows in the file before the span. While it is None, rows are numbered from the span's start."""

    @property
    def identity(self) -> list[object]:
        return [self.file.identity, self.span and [self.span.start, self.span.stop]]


@dataclass(frozen=True)
class UncheckedRows:
    """A chunk of one piece, with its columns named by their roles."""

    source: Source
    position: int
    """Of the piece, among those that are being read."""
    numbers: np.ndarray
    broken: dict[int, str]
    labels: pa.Table
    vectors: pa.Table
    dimension: int
    kept_na: int

    def is_like(self, other: "UncheckedRows") -> bool:
        same_types = self.labels.schema == other.labels.schema and self.vectors.schema == other.vectors.schema
        return same_types and self.dimension == other.dimension


@dataclass(frozen=True)
class Reader:
    folder: Folder
    columns: Columns
    carried: pa.Schema
    """The carried columns, with the type that each is given in every file."""
    settings: Reading = field(default_factory=Reading)
    needs_ids: bool = True
    """If false, a row or a whole file may lack an id and a domain."""
    dimension: int = 0
    """The width of the vectors in every domain that is not in `dimensions`."""
    dimensions: Mapping[str, int] = field(default_factory=dict)
    """The width of each domain that has its own. A batch holds vectors of one width."""
    usual: Roles | None = None
    """The roles in the file that gave the dimension."""
    whole: tuple[str, ...] = ()
    """The carried columns that hold whole numbers as text."""
    lengths_only: bool = False
    """If true, each row's vector is replaced by its number of values, as (rows, 1), and none is rejected."""
    tombstones: Tombstones = field(default_factory=Tombstones)
    """Rows that have been forgotten. They are only counted, and are neither among the rows nor among the rejects."""

    @property
    def widest(self) -> int:
        """The largest width of any domain's vectors."""
        return max([self.dimension, *self.dimensions.values()])

    def width(self, domain: str) -> int:
        """Return the width that a domain's vectors must have."""
        return self.dimensions.get(domain, self.dimension)

    def read(
        self, pieces: Sequence[Piece], with_vectors: bool = True, dropped: Iterable[Sequence] = ()
    ) -> Iterator[Rows]:
        """Yield batches of bounded size. `dropped` names further rows to reject, as (piece, row number, reason).

        A batch is given out only once its files are known not to have changed since the input was listed.
        """
        drops: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for position, number, reason in dropped:
            drops[position][reason].append(number)
        width = self.widest if with_vectors else ROW_VALUES
        rows = max(1, CHUNK_VALUES // width)
        unverified: list[StoredFile] = []
        runs = _gathered(self._unchecked(pieces, with_vectors, rows, unverified), rows)
        try:
            for batch in batched((self._check_together(alike, drops) for alike in runs), BATCH_VALUES // width):
                check_unchanged(self.folder, unverified)
                unverified.clear()
                yield batch
        except (InputError, OSError):  # a file that was changed while it was read usually looks damaged
            check_unchanged(self.folder, [file for piece in pieces for file in piece.file.stored])
            raise
        check_unchanged(self.folder, unverified)

    def weights(self, rows: Rows) -> np.ndarray | None:
        name = self.columns.weight
        return None if name is None else as_weights(rows.column(name), f'weights in column "{name}"')

    def open(self, file: InputFile) -> FileColumns:
        source = Source(self.folder, file, self.settings)
        with source.naming_errors():
            table = open_vectors(source, self.columns, self.carried.names, self.dimension)
        where, header = (
            replace(source, file=file.label_file).uri,
            "id, domain" if file.id_table else "id, domain, vector",
        )
        return FileColumns(table, source, where, self.columns, header)

    def open_with_roles(self, file: InputFile) -> tuple[FileColumns, Roles | None]:
        """There are no roles in a file that has no columns, such as one of blank lines."""
        opened = self.open(file)
        return opened, opened.roles(self.carried.names, self.usual, self.needs_ids) if opened.names else None

    def _unchecked(
        self, pieces: Sequence[Piece], with_vectors: bool, rows: int, unverified: list[StoredFile]
    ) -> Iterator[UncheckedRows]:
        """Adds a piece's files to `unverified` each time that they have been read from."""
        files = map_in_order(self.folder, self.open_with_roles, [piece.file for piece in pieces])
        for position, (piece, (opened, roles)) in enumerate(zip(pieces, files, strict=True)):
            for chunk in self._chunks(piece, position, opened, roles, with_vectors, rows) if roles else ():
                unverified += piece.file.stored
                yield from self._by_dimension(chunk) if self.dimensions and with_vectors else [chunk]
            unverified += piece.file.stored

    def _chunks(
        self, piece: Piece, position: int, opened: FileColumns, roles: Roles, with_vectors: bool, rows: int
    ) -> Iterator[UncheckedRows]:
        columns = {"id": roles.id, "domain": roles.domain, **roles.carried}
        texts = {column for name, column in columns.items() if isinstance(column, str) and name != self.columns.weight}
        with opened.source.naming_errors():
            for chunk in opened.table.chunks(roles.needed(with_vectors), rows, piece.span, roles.coordinates):
                chunk = chunk.shifted(piece.rows_before or 0)
                yield UncheckedRows(
                    opened.source,
                    position,
                    chunk.numbers,
                    chunk.broken,
                    labels=pa.table({name: column_of(chunk, column) for name, column in columns.items()}),
                    vectors=chunk.table.select(roles.vector if with_vectors else []),
                    dimension=self.dimension,
                    kept_na=labels.count_na(chunk.table.select(list(texts))) if opened.table.keeps_na else 0,
                )

    def _by_dimension(self, found: UncheckedRows) -> Iterator[UncheckedRows]:
        domains = labels.as_names(plain(found.labels["domain"]), f"domains in {found.source.uri}").fill_null("")
        widths = np.full(len(domains), self.dimension)
        for domain, rows in group_rows(domains).items():
            widths[rows] = self.width(domain)
        for width in np.unique(widths).tolist() or [self.dimension]:
            rows = np.flatnonzero(widths == width)
            tables = {"labels": found.labels.take(rows), "vectors": found.vectors.take(rows)}
            yield replace(found, numbers=found.numbers[rows], dimension=width, **tables)
            found = replace(found, broken={}, kept_na=0)

    def _check_together(self, alike: Sequence[UncheckedRows], drops: Drops) -> Rows:
        """A check has a fixed cost, so small files share one. If it fails, one for each finds the file to blame."""
        if len(alike) > 1:
            with contextlib.suppress(InputError):
                return self._check(alike, drops)
            return Rows.joined([self._check([chunk], drops) for chunk in alike])
        return self._check(alike, drops)

    def _check(self, alike: Sequence[UncheckedRows], drops: Drops) -> Rows:
        source = alike[0].source
        positions = np.repeat([chunk.position for chunk in alike], [len(chunk.labels) for chunk in alike])
        origins = np.stack([positions, np.concatenate([chunk.numbers for chunk in alike])], 1)
        with source.naming_errors():
            where = replace(source, file=source.file.label_file).uri
            table = self._labels(pa.concat_tables(chunk.labels for chunk in alike), where)
            matrix, unusable = self._matrix([chunk.vectors for chunk in alike], len(table), alike[0].dimension)
        needed = ("id", "domain") if self.needs_ids else ()
        faults = [(f"no {name}", vectors.flagged(plain(table[name]).is_null())) for name in needed]
        faults += unusable.items()
        names = {chunk.position: chunk.source.file.name for chunk in alike}
        for position in sorted(drops.keys() & names.keys()):
            for reason, numbers in drops[position].items():
                faults.append((reason, np.flatnonzero((positions == position) & np.isin(origins[:, 1], numbers))))

        good = np.ones(len(table), bool)
        forgotten = self.tombstones.find(plain(table["id"]), plain(table["domain"]))
        good[forgotten] = False
        rejects = [REJECTS.empty_table(), *(_broken_rows(chunk) for chunk in alike if chunk.broken)]
        for reason, rows in faults:
            rows = rows[good[rows]]
            if len(rows):
                good[rows] = False
                files = pa.array(names.values()).take(np.searchsorted(list(names), positions[rows]))
                found = [files, origins[rows, 1], table["id"].take(rows), pa.repeat(reason, len(rows))]
                rejects.append(pa.table(found, schema=REJECTS))
        if not good.all():
            table, matrix, origins = table.filter(good), matrix[good], origins[good]
        kept_na = sum(chunk.kept_na for chunk in alike)
        return Rows(table, matrix, origins, pa.concat_tables(rejects), kept_na, len(forgotten))

    def _labels(self, table: pa.Table, where: str) -> pa.Table:
        columns = {role: labels.as_names(plain(table[role]), f"{role}s in {where}") for role in ("id", "domain")}
        for carried in self.carried:
            column = labels.as_carried(plain(table[carried.name]), carried, carried.name == self.columns.weight, where)
            columns[carried.name] = labels.without_point(column) if carried.name in self.whole else column
        return pa.table(columns)

    def _matrix(self, tables: Sequence[pa.Table], count: int, dimension: int) -> tuple[np.ndarray, vectors.Faults]:
        if not tables[0].num_columns:
            return np.empty((count, 0), np.float32), {}
        lists, unreadable = vectors.as_lists(pa.concat_tables(tables).columns, self.settings.vector_dtype)
        if self.lengths_only:
            return vectors.lengths(lists).astype(np.float32)[:, None], {}
        matrix, unusable = vectors.to_matrix(lists, dimension)
        return matrix, unreadable | unusable


def _gathered(chunks: Iterable[UncheckedRows], rows: int) -> Iterator[list[UncheckedRows]]:
    """Yield runs of chunks whose columns have the same types. A run ends when it has an eighth of `rows`."""
    alike: list[UncheckedRows] = []
    count = 0
    for chunk in chunks:
        if alike and (8 * count >= rows or not chunk.is_like(alike[0])):
            yield alike
            alike, count = [], 0
        alike.append(chunk)
        count += len(chunk.labels) + len(chunk.broken)
    if alike:
        yield alike


def _broken_rows(chunk: UncheckedRows) -> pa.Table:
    count = len(chunk.broken)
    files, ids = pa.repeat(chunk.source.file.name, count), pa.nulls(count, pa.string())
    return pa.table([files, list(chunk.broken), ids, list(chunk.broken.values())], schema=REJECTS)
