"""Parquet files."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ucan_dist.store.folder import Folder, traffic
from ucan_dist.store.input.files import InputFile
from ucan_dist.store.input.source import SMALL_BYTES, open_stream
from ucan_dist.store.input.table import Chunk

BUFFER_BYTES = 8 << 20


def count_read(parquet: pq.ParquetFile, groups: Sequence[int], columns: Sequence[str]) -> None:
    names = set(columns)
    for group in map(parquet.metadata.row_group, groups):
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in names or chunk.path_in_schema.partition(".")[0] in names:
                traffic["read"] += chunk.total_compressed_size


class ParquetTable:
    def __init__(self, folder: Folder, file: InputFile, groups: range | None = None) -> None:
        self.in_memory = bool(file.codec) or file.size <= SMALL_BYTES
        if self.in_memory:
            self.file = pq.ParquetFile(pa.BufferReader(open_stream(folder, file).read()), pre_buffer=False)
        else:
            # With a buffer, column chunks are streamed: one huge row group takes no more memory than a small one.
            self.file = pq.ParquetFile(folder.open(file.name), buffer_size=BUFFER_BYTES, pre_buffer=False)
        self.schema = self.file.schema_arrow
        self.groups = range(self.file.num_row_groups) if groups is None else groups

    def chunks(self, columns: Sequence[str], rows: int) -> Iterator[Chunk]:
        if not self.groups:
            return
        if not self.in_memory:
            count_read(self.file, self.groups, columns)
        done = sum(self.file.metadata.row_group(group).num_rows for group in range(self.groups.start))
        for batch in self.file.iter_batches(rows, list(self.groups), columns, use_threads=False):
            yield Chunk(pa.Table.from_batches([batch]), np.arange(done + 1, done + len(batch) + 1))
            done += len(batch)
