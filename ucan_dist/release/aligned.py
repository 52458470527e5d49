"""Writing and reading the Parquet files that hold a release's aligned vectors.

Each row group holds rows of one domain, so a shard can read its rows without a shuffle. A file's footer holds a
checksum for each column chunk, which is one column of one row group, and the file's stamp in the manifest holds the
footer's checksum. A reader can therefore check just the bytes that it needs.
"""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.data.row_ranges import RowRange, count_rows
from ucan_dist.data.source import map_in_order
from ucan_dist.release.manifest import Manifest, Stamp, parquet_footer
from ucan_dist.release.plain_pages import plain_values
from ucan_dist.storage.damage import damaged
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.frames import table_frame

GROUP_ROWS = 65_536
"""The most rows in a row group. Larger groups take more memory to read, and smaller ones more requests."""
CHECKSUMS_KEY = b"ucan_dist.checksums"
"""In the footer: the XXH3-64 of every column chunk, row group by row group, as 16 hex digits each."""
SPACE_KEY = b"ucan_dist.space"
"""In the footer and in the Arrow schema: the id of the space that the file's vectors are in."""
_DIGITS = 16
_Chunks = Mapping[tuple[int, int], memoryview]
"""The bytes of column chunks, by their (start, stop) in the file."""


def plain_parquet(table: pa.Table) -> pa.Buffer:
    """Return the bytes of a Parquet file for any other table. Dictionary columns are read back as plain ones."""
    pq.write_table(table, sink := pa.BufferOutputStream(), store_schema=False)
    return sink.getvalue()


def to_parquet(
    table: pa.Table, sizes: Mapping[str, int], space: str | None = None
) -> tuple[pa.Buffer, list[tuple[str, int]]]:
    """Return the bytes of an aligned file, and the domain and number of rows of each of its row groups.

    `sizes` gives the number of rows of each domain, in the order in which the table holds them. Vectors get no
    dictionary, compression or statistics, which cost several times the writing and save nothing. The first column, the
    id, gets no dictionary either, since its values are all different.
    """
    table = table.replace_schema_metadata({SPACE_KEY: space}) if space else table
    scalar_columns = [name for name in table.column_names if name != "vector"]
    leaf_columns = pq.read_metadata(pa.BufferReader(plain_parquet(table.schema.empty_table()))).num_columns
    sink, groups, done = pa.BufferOutputStream(), [], 0
    options = {
        "use_dictionary": scalar_columns[1:],
        "write_statistics": scalar_columns,
        "compression": dict.fromkeys(scalar_columns, "snappy"),
    }
    with pq.ParquetWriter(sink, table.schema, **options, write_batch_size=1 << 15) as writer:
        for domain, rows in sizes.items():
            for first in range(0, rows, GROUP_ROWS):
                groups.append((domain, min(GROUP_ROWS, rows - first)))
                writer.write_table(table.slice(done + first, groups[-1][1]))
            done += rows
        # Only the finished footer says where each chunk lies, so the checksums get their room now and are filled in.
        placeholder = b"?" * (_DIGITS * len(groups) * leaf_columns)
        writer.add_key_value_metadata({CHECKSUMS_KEY: placeholder})
    data = sink.getvalue()
    footer = parquet_footer(data)
    start = bytes(footer).index(placeholder, bytes(footer).rindex(CHECKSUMS_KEY))
    footer[start : start + len(placeholder)] = _chunk_checksums(pq.read_metadata(pa.BufferReader(data)), data)
    return data, groups


def _chunks(metadata: pq.FileMetaData, group: int) -> list[tuple[int, int]]:
    """Return the byte range of each column of a row group."""
    chunks = map(metadata.row_group(group).column, range(metadata.num_columns))
    starts_and_sizes = (
        (
            chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset,
            chunk.total_compressed_size,
        )
        for chunk in chunks
    )
    return [(start, start + size) for start, size in starts_and_sizes]


def _chunk_checksums(metadata: pq.FileMetaData, data: Any) -> bytes:
    """Return the value of `CHECKSUMS_KEY` for the file `data`."""
    view = memoryview(data)
    ranges = (chunk for group in range(metadata.num_row_groups) for chunk in _chunks(metadata, group))
    return "".join(xxhash.xxh3_64_hexdigest(view[start:stop]) for start, stop in ranges).encode()


def row_groups(written: Iterable[Mapping[str, Sequence[tuple[str, int]]]]) -> dict[str, list[RowRange]]:
    """Return each domain's row groups. Each of `written` maps file names to the groups that `to_parquet` listed."""
    groups: dict[str, list[RowRange]] = {}
    for files in written:
        for file, groups_of_file in files.items():
            for number, (domain, rows) in enumerate(groups_of_file):
                groups.setdefault(domain, []).append(RowRange(file, number, 0, rows))
    return dict(sorted(groups.items()))


def source_checksums(ranges: Iterable[RowRange], stamps: Mapping[str, Stamp]) -> dict[str, str]:
    """Return a short checksum of each file that the ranges lie in, for a shard's task record.

    A file's name does not settle what its row numbers mean, since forgotten rows are taken out of it.
    """
    return {rows.file: stamps[rows.file].checksum[:_DIGITS] for rows in ranges}


def unchanged_ranges(shard_result: Mapping[str, Any], stamps: Mapping[str, Stamp]) -> list[RowRange]:
    """Return the rows of a shard from its task's result. Those of a file that is not as it was then name no file."""
    ranges = [RowRange(*fields) for fields in shard_result["runs"]]
    present = source_checksums((rows for rows in ranges if rows.file in stamps), stamps)
    unchanged = {file for file, checksum in present.items() if shard_result["sources"].get(file) == checksum}
    return [rows if rows.file in unchanged else rows._replace(file="") for rows in ranges]


def row_frames(data: bytes, ranges: Sequence[RowRange]) -> list[bytes]:
    """Return each range of rows of the aligned file `data` as the frame of a table."""
    parquet = pq.ParquetFile(pa.BufferReader(data))
    tables = (parquet.read_row_group(rows.group, use_threads=False).slice(rows.start, rows.rows) for rows in ranges)
    return [table_frame(table.replace_schema_metadata()) for table in tables]


def split_vectors(table: pa.Table) -> tuple[pa.Table, list[np.ndarray]]:
    """Return aligned rows as `join_rows` takes them."""
    return table.drop_columns("vector"), [vector_matrix(table["vector"])]


def join_rows(pieces: Iterable[tuple[pa.Table, Sequence[np.ndarray]]], rows: int) -> tuple[pa.Table, np.ndarray]:
    """Return one table and one float32 matrix (rows, d), from tables without vectors that each come with matrices."""
    tables, joined, done = [], None, 0
    for table, matrices in pieces:
        tables.append(table)
        for matrix in matrices:
            joined = np.empty((rows, matrix.shape[1]), np.float32) if joined is None else joined
            joined[done : done + len(matrix)] = matrix
            done += len(matrix)
    assert joined is not None
    assert done == rows
    return pa.concat_tables(tables).combine_chunks(), joined


class _Layout(NamedTuple):
    """What a file's footer says. Each of the `columns` is one Parquet column, since none is a struct."""

    metadata: pq.FileMetaData
    columns: list[str]
    checksums: bytes
    vector_type: pa.DataType


class AlignedReader:
    """Reads row groups, and raises `Damaged` unless their bytes match their checksums. Threads may share a reader.

    It keeps each file's footer, since many shards read from one file. Given the `manifest`, it also leaves a note of
    any damage for the next run.
    """

    def __init__(self, folder: Folder, stamps: Mapping[str, Stamp], manifest: Manifest | None = None) -> None:
        self._folder, self._stamps, self._manifest = folder, stamps, manifest
        self._layouts: dict[str, _Layout] = {}

    @classmethod
    def of_release(cls, folder: Folder, manifest: Manifest) -> "AlignedReader":
        """Return a reader for the aligned files of a finished release."""
        return cls(folder, manifest.files, manifest)

    def metadata(self, file: str) -> pq.FileMetaData:
        """Return a file's Parquet metadata."""
        return self._layout(file).metadata

    def row_groups(
        self, file: str, groups: Sequence[int] | None = None, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Return these row groups of a file, with these columns. None stands for all."""
        groups = range(self.metadata(file).num_row_groups) if groups is None else groups
        return self._decode(file, self._checked_chunks(file, groups, columns), groups, columns)

    def tables(self, ranges: Iterable[RowRange]) -> Iterator[pa.Table]:
        """Yield a table with all columns for each range of rows."""
        for rows in ranges:
            yield self.row_groups(rows.file, [rows.group]).slice(rows.start, rows.rows)

    def read(self, ranges: Sequence[RowRange]) -> tuple[pa.Table, np.ndarray]:
        """Return the rows without their vectors, and the vectors (rows, d) as float32. There must be some rows."""
        return join_rows(map_in_order(self._folder, self._read_range, ranges), count_rows(ranges))

    def _read_range(self, rows: RowRange) -> tuple[pa.Table, list[np.ndarray]]:
        metadata, names, _, vector_type = self._layout(rows.file)
        chunks, groups = self._checked_chunks(rows.file, [rows.group], None), [rows.group]
        vectors = chunks[_chunks(metadata, rows.group)[names.index("vector")]]
        pages = plain_values(vectors, np.dtype(f"<f{vector_type.value_type.byte_width}"))
        is_whole = rows.rows == metadata.row_group(rows.group).num_rows
        if not is_whole or pages is None or any(len(page) % vector_type.list_size for page in pages):
            return split_vectors(self._decode(rows.file, chunks, groups, None).slice(rows.start, rows.rows))
        table = self._decode(rows.file, chunks, groups, [name for name in names if name != "vector"])
        return table, [page.reshape(-1, vector_type.list_size) for page in pages]

    def _checked_chunks(self, file: str, groups: Sequence[int], columns: Sequence[str] | None) -> _Chunks:
        metadata, names, checksums, _ = self._layout(file)
        wanted = {
            chunk: memoryview(checksums)[(group * len(names) + column) * _DIGITS :][:_DIGITS]
            for group in groups
            for column, chunk in enumerate(_chunks(metadata, group))
            if columns is None or names[column] in columns
        }

        def fetch_checked(name: str) -> dict[tuple[int, int], memoryview]:
            fetched = self._fetch(name, sorted(wanted))
            if any(xxhash.xxh3_64_hexdigest(fetched[chunk]).encode() != wanted[chunk] for chunk in wanted):
                raise damaged(self._folder.uri(name), "does not match its checksum")
            return fetched

        with self._noting_damage(file):
            return self._stamps[file].at_either_name(file, fetch_checked)

    def _decode(self, file: str, chunks: _Chunks, groups: Sequence[int], columns: Sequence[str] | None) -> pa.Table:
        source = _FetchedChunks(chunks, self._stamps[file].size)
        parquet = pq.ParquetFile(source, metadata=self.metadata(file), pre_buffer=False)
        return parquet.read_row_groups(groups, columns, use_threads=False).replace_schema_metadata()

    def _layout(self, file: str) -> _Layout:
        if file not in self._layouts:
            with self._noting_damage(file):
                stamp = self._stamps[file]
                self._layouts[file] = stamp.at_either_name(file, functools.partial(self._read_layout, stamp))
        return self._layouts[file]

    def _read_layout(self, stamp: Stamp, file: str) -> _Layout:
        if stamp.footer:
            (footer,) = self._fetch(file, [(stamp.size - stamp.footer.size, stamp.size)]).values()
            if not stamp.footer.matches(footer):
                raise damaged(self._folder.uri(file), "does not match its checksum")
            metadata = pq.read_metadata(pa.BufferReader(footer))
            checksums = metadata.metadata[CHECKSUMS_KEY]
        else:  # Version 0.1 kept only a checksum of the whole file.
            data = stamp.read(self._folder, file)
            metadata = pq.read_metadata(pa.BufferReader(data))
            checksums = _chunk_checksums(metadata, data)
        schema = metadata.schema.to_arrow_schema()
        return _Layout(metadata, schema.names, checksums, schema.field("vector").type)

    def _fetch(self, file: str, ranges: Sequence[tuple[int, int]]) -> dict[tuple[int, int], memoryview]:
        """Return the bytes of sorted (start, stop) byte ranges. Those that adjoin are read in one request."""
        breaks = [place for place in range(1, len(ranges)) if ranges[place][0] != ranges[place - 1][1]]
        fetched: dict[tuple[int, int], memoryview] = {}
        for first, last in itertools.pairwise([0, *breaks, len(ranges)] if ranges else []):
            offset, end = ranges[first][0], ranges[last - 1][1]
            try:
                data = memoryview(self._folder.read(file, offset, end))
            except OSError:  # An object store refuses a range that lies past the end of a file that was cut short.
                if (details := self._folder.details(file)) is None or details["size"] < end:
                    raise damaged(self._folder.uri(file), "has the wrong size" if details else "is missing") from None
                raise
            fetched |= {(start, stop): data[start - offset : stop - offset] for start, stop in ranges[first:last]}
        return fetched

    def _noting_damage(self, file: str) -> contextlib.AbstractContextManager[None]:
        return self._manifest.noting_damage(self._folder, file) if self._manifest else contextlib.nullcontext()


class _FetchedChunks(io.RawIOBase):
    """Stands in for the file, so that pyarrow decodes the very bytes that were checked, with no further copy."""

    def __init__(self, chunks: _Chunks, size: int) -> None:
        self._chunks, self._size, self._position = chunks, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start = self._position
        self._position += size
        return self._chunks[start, self._position]
