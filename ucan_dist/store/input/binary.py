"""Parquet and `.npy` files."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ucan_dist.errors import InputError
from ucan_dist.store.folder import Folder, traffic
from ucan_dist.store.input.files import InputFile
from ucan_dist.store.input.table import Chunk, Table

BUFFER_BYTES = 8 << 20


def open_stream(folder: Folder, file: InputFile) -> Any:
    """The file's bytes from its start, decompressed."""
    return pa.input_stream(folder.open(file.name), compression=file.codec, buffer_size=1 << 20)


def open_parquet(source: Any) -> pq.ParquetFile:
    """Column chunks are streamed, so that one huge row group takes no more memory than a small one."""
    return pq.ParquetFile(source, buffer_size=BUFFER_BYTES, pre_buffer=False)


def count_read(parquet: pq.ParquetFile, groups: Sequence[int], columns: Sequence[str]) -> None:
    for group in map(parquet.metadata.row_group, groups):
        chunks = map(group.column, range(group.num_columns))
        traffic["read"] += sum(
            one.total_compressed_size for one in chunks if one.path_in_schema.partition(".")[0] in columns
        )


class ParquetTable:
    def __init__(self, folder: Folder, file: InputFile, groups: range | None = None) -> None:
        self.file = open_parquet(
            pa.BufferReader(open_stream(folder, file).read()) if file.codec else folder.open(file.name)
        )
        self.schema = self.file.schema_arrow
        self.groups = range(self.file.num_row_groups) if groups is None else groups

    def chunks(self, columns: Sequence[str], rows: int) -> Iterator[Chunk]:
        done = sum(self.file.metadata.row_group(group).num_rows for group in range(self.groups.start))
        if not self.groups:
            return
        count_read(self.file, self.groups, columns)
        for batch in self.file.iter_batches(rows, list(self.groups), columns, use_threads=False):
            yield Chunk(pa.Table.from_batches([batch]), np.arange(done + 1, done + len(batch) + 1))
            done += len(batch)


class ArrayTable:
    """The rows of an `.npy` file as the column `vector`, beside the columns of its table."""

    def __init__(self, folder: Folder, file: InputFile, table: Table, vector: str) -> None:
        self.folder, self.file, self.table, self.vector = folder, file, table, vector
        self.schema = pa.schema(
            [*(one for one in table.schema if one.name != vector), (vector, pa.list_(pa.float32()))]
        )

    def chunks(self, columns: Sequence[str], rows: int) -> Iterator[Chunk]:
        assert self.file.table
        peers = self.file.peers or (self.file,)
        counts = [_header(open_stream(self.folder, peer), self.folder.uri(peer.name))[0][0] for peer in peers]
        place = [peer.name for peer in peers].index(self.file.name)
        chunks = list(self.table.chunks([name for name in columns if name != self.vector], rows))
        listed, broken = sum(len(one.table) for one in chunks), [row for one in chunks for row in one.broken.items()]
        if broken or listed != sum(counts):
            found = (
                f"row {broken[0][0]} is unreadable ({broken[0][1]})"
                if broken
                else f"it has {listed:,} rows for {sum(counts):,} vectors"
            )
            raise InputError(
                f"{self.folder.uri(self.file.table.name)} cannot give the ids of {self.file.name}: {found}."
            )
        if not counts[place]:
            return
        table = pa.concat_tables(one.table for one in chunks).slice(sum(counts[:place]), counts[place])
        blocks = self._blocks(rows) if self.vector in columns else None
        for first in range(0, len(table), rows):
            some = table.slice(first, rows)
            if blocks:
                block = next(blocks)
                some = some.append_column(self.vector, pa.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1]))
            yield Chunk(some, np.arange(first + 1, first + len(some) + 1))

    def _blocks(self, rows: int) -> Iterator[np.ndarray]:
        stream, where = open_stream(self.folder, self.file), self.folder.uri(self.file.name)
        shape, by_column, dtype = _header(stream, where)
        traffic["read"] += self.file.size

        def take(count: int) -> np.ndarray:
            data = stream.read(count * dtype.itemsize)
            if len(data) < count * dtype.itemsize:
                raise InputError(f"{where} is cut short: its header promises {shape[0]:,} rows.")
            with np.errstate(over="ignore"):
                return np.frombuffer(data, dtype).astype(np.float32)

        whole = take(math.prod(shape)).reshape(shape, order="F") if by_column else None
        for first in range(0, shape[0], rows):
            count = min(rows, shape[0] - first)
            yield take(count * shape[1]).reshape(count, -1) if whole is None else whole[first : first + count]


def _header(stream: Any, where: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        version = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except ValueError as error:
        raise InputError(f"{where} is not a NumPy array: {error}") from None
    if len(shape) != 2 or dtype.kind not in "fiu":
        raise InputError(
            f"{where} should hold numbers in the shape (rows, dimensions). Found {dtype} in the shape {shape}."
        )
    return shape, by_column, dtype
