"""How forgotten rows are taken out of each kind of file that has an entry for every row.

Each function is an edit for `Revision.edit`. It takes a file's bytes last, and returns the new bytes and its findings.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ucan_dist.data.arrays import plain
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.data.keys import domains_holding, find_sorted, row_keys
from ucan_dist.data.row_ranges import RowRange
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.index.row_files import arrow_file
from ucan_dist.release.aligned import SPACE_KEY, plain_parquet, to_parquet
from ucan_dist.release.revision import DROPPED, UNCHANGED
from ucan_dist.storage.frames import table_frame, unframe
from ucan_dist.storage.hashing import hash_strings


class AlignedEdit(NamedTuple):
    """What an aligned file has lost."""

    removed: list[np.ndarray]
    """For each of its earlier row groups, the positions of the rows that have left it."""
    group_numbers: list[int]
    """The number that each of those groups has now. A group that has lost all of its rows has none that counts."""
    groups: list[tuple[str, int]]
    """The domain and the number of rows of each row group that is left."""
    rows: Counter[str]
    labelled: Counter[tuple[str, str]]
    vectors: np.ndarray
    """These three are as in `ErasedRows`."""

    def moved(self, rows: RowRange) -> RowRange:
        """Return a range of the earlier file with the group and the start that it has in the new one."""
        start = rows.start - int(self.removed[rows.group].searchsorted(rows.start))
        return rows._replace(group=self.group_numbers[rows.group], start=start)


def erase_aligned(tombstones: Tombstones, data: bytes) -> tuple[Any, AlignedEdit]:
    """Write an aligned file again, with the same row groups, and with statistics and checksums of the rows left."""
    parquet = pq.ParquetFile(pa.BufferReader(data))
    tables, removed, numbers, groups, lost = [], [], [], list[tuple[str, int]](), []
    for group in range(parquet.num_row_groups):
        table = parquet.read_row_group(group, use_threads=False).replace_schema_metadata()
        domain = table["domain"][0].as_py()
        removed.append(positions := tombstones.find(plain(table["id"]), domain))
        numbers.append(len(groups))
        lost.append(table.take(positions))
        if len(positions) < len(table):
            tables.append(_without(table, positions))
            groups.append((domain, len(tables[-1])))
    gone = pa.concat_tables(lost).combine_chunks()
    labelled = Counter(
        (domain, name)
        for name in gone.column_names
        for domain in gone["domain"].filter(gone[name].is_valid()).to_pylist()
    )
    vectors = vector_matrix(gone["vector"]).astype(np.float32)
    edit = AlignedEdit(removed, numbers, groups, Counter(gone["domain"].to_pylist()), labelled, vectors)
    if not tables:
        return DROPPED, edit
    # With an entry for each row group in place of each domain, the rows stay in their groups.
    sizes = {str(number): len(table) for number, table in enumerate(tables)}
    space = (parquet.metadata.metadata or {}).get(SPACE_KEY, b"").decode()
    return to_parquet(pa.concat_tables(tables), sizes, space)[0], edit


def erase_shard_ids(tombstones: Tombstones, domain: str, data: bytes) -> tuple[Any, tuple[np.ndarray, list[str]]]:
    """Erase a shard's file of ids. The findings are the rows' sorted positions in the shard, and their ids."""
    table = pa.ipc.open_file(pa.BufferReader(data)).read_all()
    ids, keys, key_rows = plain(table["id"]), table["key"].to_numpy(), table["row"].to_numpy()
    positions = tombstones.find_by_keys(keys, key_rows, ids, domain)
    findings = positions, ids.take(positions).to_pylist()
    if len(positions) in (0, len(table)):
        return DROPPED if len(positions) else UNCHANGED, findings
    # `key` and `row` are in the order of the keys, and the other columns in that of the rows.
    stays = ~np.isin(key_rows, positions)
    renumbered = (key_rows[stays] - positions.searchsorted(key_rows[stays])).astype(key_rows.dtype)
    left = _without(table, positions)
    for name, column in (("key", keys[stays]), ("row", renumbered)):
        left = left.set_column(left.column_names.index(name), name, pa.array(column))
    return arrow_file(left), findings


def erase_shard_columns(positions: np.ndarray, data: bytes) -> tuple[Any, None]:
    """Erase a shard's file of display columns."""
    return arrow_file(_without(pa.ipc.open_file(pa.BufferReader(data)).read_all(), positions)), None


def erase_sample(tombstones: Tombstones, ranges: Sequence[Sequence[int]], data: bytes) -> tuple[Any, list[list[int]]]:
    """Erase a part's sample. `ranges` has each frame's bucket, start and stop, and the findings are the new ones."""
    frames, new_ranges, size = [], [], 0
    for bucket, start, stop in ranges:
        frame: Any = memoryview(data)[start:stop]
        table = pa.ipc.open_stream(unframe(frame, "A sample")[0]).read_all()
        positions = tombstones.find(plain(table["id"]), plain(table["domain"]))
        if len(positions) < len(table):
            frames.append(table_frame(_without(table, positions).combine_chunks()) if len(positions) else frame)
            new_ranges.append([bucket, size, size := size + len(frames[-1])])
    return b"".join(frames) if frames else DROPPED, new_ranges


def erase_rejects(tombstones: Tombstones, data: bytes) -> tuple[Any, list[str]]:
    """Blank the forgotten ids in a file of rejects, which are the findings. The rows still count as rejected.

    A reject has no domain, so a tombstone of any domain applies.
    """
    table = pq.read_table(pa.BufferReader(data), use_threads=False)
    ids = plain(table["id"])
    if not len(positions := tombstones.find(ids, None)):
        return UNCHANGED, []
    stays = np.ones(len(ids), bool)
    stays[positions] = False
    blanked = pc.if_else(stays, ids, pa.scalar(None, ids.type))
    return plain_parquet(table.set_column(table.column_names.index("id"), "id", blanked)), ids.take(
        positions
    ).to_pylist()


def erase_lookup(
    tombstones: Tombstones, ids: pa.Array, domains: Sequence[str], data: bytes
) -> tuple[Any, tuple[np.ndarray, set[str]]]:
    """Erase a file of sorted keys for these ids, in any of `domains`. The findings are the keys and their domains."""
    stored, names = np.frombuffer(data, "<u8"), pa.array(domains, pa.string())
    id_positions, domain_positions = domains_holding(stored, hash_strings(ids), hash_strings(names))
    ids, names = ids.take(id_positions), names.take(domain_positions)
    forgotten = tombstones.find(ids, names)
    found = row_keys(ids.take(forgotten), names.take(forgotten))
    findings = found, set(names.take(forgotten).to_pylist())
    return np.delete(stored, stored.searchsorted(found)) if len(found) else UNCHANGED, findings


def drop_if_holding(keys: np.ndarray, data: bytes) -> tuple[str, None]:
    """Drop a file of uint64 if any of them is among the sorted `keys`."""
    return DROPPED if len(find_sorted(keys, np.frombuffer(data, "<u8"))[0]) else UNCHANGED, None


def _without(table: pa.Table, positions: np.ndarray) -> pa.Table:
    """Return a copy of the table without some rows. A slice would still have their bytes in its buffers."""
    if not len(positions):
        return table
    return table.take(np.delete(np.arange(len(table)), positions))
