"""What reading gives: checked rows, and the rejects beside them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ucan_dist.data.arrays import plain

REJECTS = pa.schema([("file", pa.string()), ("row", pa.int64()), ("id", pa.string()), ("reason", pa.string())])


@dataclass(frozen=True)
class Rows:
    table: pa.Table
    """`id` and `domain` as text, and the carried columns."""
    vectors: np.ndarray
    """(rows, d) float32, or (rows, 0) if vectors were not asked for."""
    origins: np.ndarray
    """(rows, 2): the position of each row's piece, and the row's number in its file."""
    rejects: pa.Table
    kept_na: int = 0
    """How many cells held a bare NA, and were read as that text."""
    forgotten: int = 0
    """How many rows were left out because of a tombstone."""

    def column(self, name: str) -> pa.Array:
        return plain(self.table[name])

    @classmethod
    def joined(cls, batches: Sequence["Rows"]) -> "Rows":
        return cls(
            pa.concat_tables(batch.table for batch in batches).combine_chunks(),
            np.concatenate([batch.vectors for batch in batches]),
            np.concatenate([batch.origins for batch in batches]),
            pa.concat_tables(batch.rejects for batch in batches),
            sum(batch.kept_na for batch in batches),
            sum(batch.forgotten for batch in batches),
        )


def batched(chunks: Iterable[Rows], max_rows: int) -> Iterator[Rows]:
    """Join chunks into batches of one width, each of up to `max_rows` rows read or of one larger chunk."""
    unfinished: dict[int, _Batch] = {}
    for chunk in chunks:
        width = chunk.vectors.shape[1]
        if width in unfinished and unfinished[width].rows_read + len(chunk.table) + len(chunk.rejects) > max_rows:
            yield unfinished.pop(width).finish()
        if width not in unfinished:
            unfinished[width] = _Batch(max(max_rows, len(chunk.table)), width)
        unfinished[width].add(chunk)
    yield from (batch.finish() for batch in unfinished.values())


class _Batch:
    """Vectors are copied into place as they come, so that a batch is never held twice. Unused pages cost nothing."""

    def __init__(self, capacity: int, width: int) -> None:
        self.vectors, self.filled, self.rows_read = np.empty((capacity, width), np.float32), 0, 0
        self.chunks: list[Rows] = []

    def add(self, chunk: Rows) -> None:
        count = len(chunk.table)
        self.vectors[self.filled : self.filled + count] = chunk.vectors
        self.chunks.append(replace(chunk, vectors=np.empty((count, 0), np.float32)))
        self.filled, self.rows_read = self.filled + count, self.rows_read + count + len(chunk.rejects)

    def finish(self) -> Rows:
        return replace(Rows.joined(self.chunks), vectors=self.vectors[: self.filled])
