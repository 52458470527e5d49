"""The Arrow IPC files with a shard's ids and stored columns, which are memory-mapped and used as they are."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ucan_dist.data.keys import row_keys
from ucan_dist.errors import InputError
from ucan_dist.index.shard import Shard

COLUMN_PREFIX = "column:"
"""A stored column's name in the files begins with this, so that it cannot clash with `id`, `key` or `row`."""


def row_files(shard: Shard, table: pa.Table, display: Sequence[str]) -> dict[str, pa.Buffer]:
    """Return a shard's Arrow files by name. `table` has `id`, `domain` and the stored columns, in the index's order.

    In the rows file, `key` holds the rows' keys in sorted order, and `row` says which row each key belongs to. The
    `display` columns get a file of their own, which only a query that asks for one of them downloads, checks and maps.
    """
    keys = row_keys(table["id"].combine_chunks(), table["domain"].combine_chunks())
    order = keys.argsort()
    columns = {"id": table["id"], "key": keys[order], "row": order.astype(np.uint32)}
    columns |= {COLUMN_PREFIX + name: table[name] for name in table.column_names[2:] if name not in display}
    files = {shard.rows_file: arrow_file(pa.table(columns))}
    if display:
        files[shard.display_file] = arrow_file(pa.table({COLUMN_PREFIX + name: table[name] for name in display}))
    return files


def read_row_file(path: str) -> pa.RecordBatch:
    """Return the content of one of the files, memory-mapped."""
    return pa.ipc.open_file(pa.memory_map(path)).get_batch(0)


def arrow_file(table: pa.Table) -> pa.Buffer:
    """Return the bytes of a file that holds the table as one batch."""
    table, sink = table.combine_chunks(), pa.BufferOutputStream()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.num_chunks > 1:  # Arrow's text has 32-bit offsets.
            raise InputError(
                f'Column "{name.removeprefix(COLUMN_PREFIX)}" has more than 2 GB of text in a shard of '
                f"{len(table):,} rows. Lower index.shard_rows, or store a shorter column."
            )
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()
