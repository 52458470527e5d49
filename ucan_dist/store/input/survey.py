"""A first look at the input, before Ray starts: its files, its columns, and its division into parts of work."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ucan_dist.config import Columns
from ucan_dist.errors import InputError, listing
from ucan_dist.store.arrays import check_dimension
from ucan_dist.store.folder import Folder, patient
from ucan_dist.store.hashing import fingerprint
from ucan_dist.store.input import vectors
from ucan_dist.store.input.binary import ParquetTable
from ucan_dist.store.input.files import InputFile, find_files
from ucan_dist.store.input.reader import Piece, Reader
from ucan_dist.store.input.roles import Constant

PART_BYTES = 64 << 20
FILE_COST = 256 << 10
"""Opening a file is worth about this many bytes of reading."""


@dataclass(frozen=True)
class Part:
    """What one task reads."""

    key: str
    """Changes when its files change, or how they are read."""
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Survey:
    reader: Reader
    parts: list[Part]
    files: int
    size: int
    notes: list[str]

    @property
    def fingerprint(self) -> str:
        return fingerprint([part.key for part in self.parts])


def survey(uri: str, columns: Columns, carried: Sequence[str], output: Folder | None = None) -> Survey:
    folder, files, skipped = find_files(uri, output)
    reader = Reader(folder, columns, pa.schema((name, pa.string()) for name in carried), 0)
    reader, notes = _first_look(reader, files)
    if skipped:
        notes.append(f"Passed over, as not of a known format: {listing(skipped, 5)}.")
    with ThreadPoolExecutor(16) as pool:
        pieces = [piece for some in pool.map(lambda file: _pieces(reader, file), files) for piece in some]
    how = [folder.uri(), columns.model_dump(), str(reader.carried), reader.dimension]
    parts = [Part(fingerprint(how, [piece.identity for piece in some]), tuple(some)) for some in _bundle(pieces)]
    return Survey(reader, parts, len(files), sum(file.size for file in files), notes)


@patient
def _first_look(reader: Reader, files: Sequence[InputFile]) -> tuple[Reader, list[str]]:
    """The dimension and the column types, from the largest file that has vectors."""
    for file in sorted(files, key=lambda one: -one.size):
        with reader.blaming(file):
            table, roles = reader.open(Piece(file))
            if roles is None:
                continue
            if len(files) == 1 and isinstance(roles.domain, Constant):
                raise InputError(
                    f'Column "{reader.columns.domain}" is not in {reader.folder.uri(file.name)}, which would make it one domain. '
                    f"Found: {listing(table.schema.names)}. Set columns.domain to one of these, or give one file for each domain."
                )
            for chunk in table.chunks(roles.needed(True), 256):
                first = chunk.table.slice(0, 256)
                lists, faults = vectors.as_lists([first[name].combine_chunks() for name in roles.vector])
                sizes = vectors.lengths(lists).copy()
                for reason, rows in faults.items():
                    sizes[rows] = 0
                    if 2 * len(rows) > len(sizes):
                        raise InputError(
                            f"The vectors in {reader.folder.uri(file.name)} cannot be used: {reason}. Save them in full."
                        )
                if sizes.any():
                    dimension = int(np.bincount(sizes[sizes > 0]).argmax())
                    check_dimension(dimension, f"The vectors in {reader.folder.uri(file.name)}")
                    types = {
                        name: first.schema.field(one).type if isinstance(one, str) else pa.string()
                        for name, one in roles.carried.items()
                    }
                    carried = pa.schema((name, _carried_type(name, kind, reader)) for name, kind in types.items())
                    return replace(reader, carried=carried, dimension=dimension), list(roles.guesses)
    raise InputError(f"There are no vectors in {listing(reader.folder.uri(file.name) for file in files)}.")


def _carried_type(name: str, kind: pa.DataType, reader: Reader) -> pa.DataType:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_nested(kind):
        raise InputError(f'Column "{name}" should hold one value a row to be kept or filtered on. Found {kind}.')
    if name == reader.columns.weight or pa.types.is_floating(kind):
        return pa.float64()
    if pa.types.is_signed_integer(kind):
        return pa.int64()
    return pa.string() if vectors.is_text(kind) or pa.types.is_null(kind) else kind


@patient
def _pieces(reader: Reader, file: InputFile) -> list[Piece]:
    if file.format != "parquet" or file.codec or file.size <= 1.5 * PART_BYTES:
        return [Piece(file)]
    with reader.blaming(file):
        groups = ParquetTable(reader.folder, file).file.num_row_groups
    cuts = np.unique(np.linspace(0, groups, round(file.size / PART_BYTES) + 1).round().astype(int)).tolist()
    return [Piece(file, range(start, stop)) for start, stop in pairwise(cuts)]


def _bundle(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Small files go together. A file's name decides whether a part ends with it, so a new file changes one part."""
    parts: list[list[Piece]] = [[]]
    total = 0
    for piece in pieces:
        size = PART_BYTES if piece.groups else piece.file.size + FILE_COST
        parts[-1].append(piece)
        total += size
        if (
            int(fingerprint(piece.file.name)[:8], 16) / 2**32 < size / PART_BYTES
            or 2 * size > PART_BYTES
            or total > 2 * PART_BYTES
        ):
            parts.append([])
            total = 0
    return [part for part in parts if part]
