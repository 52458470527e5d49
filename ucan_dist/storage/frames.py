"""Frames: pieces of a file that each carry their own checksum, so that a byte range can be checked when it is read.

A frame is the payload's length and XXH3-64 checksum, as two little-endian uint64, and then the payload. The header's
16 bytes keep the payload as well aligned as the frame is.
"""

import struct
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import xxhash

from ucan_dist.storage.damage import damaged
from ucan_dist.storage.folder import Folder

Span = tuple[str, int, int]
"""A file's name, and the start and stop of a range of its bytes."""

_HEADER = struct.Struct("<QQ")


def frame(payload: Any) -> bytes:
    """Return the frame that holds `payload`, which is any contiguous buffer."""
    return b"".join([_HEADER.pack(memoryview(payload).nbytes, xxhash.xxh3_64_intdigest(payload)), payload])


def unframe(data: Any, where: str) -> list[memoryview]:
    """Return the payloads of the one or more frames that make up `data`, or raise `Damaged` and name `where`."""
    rest, payloads = memoryview(data), list[memoryview]()
    while len(rest) >= _HEADER.size:
        length, expected = _HEADER.unpack_from(rest)
        payload = rest[_HEADER.size : _HEADER.size + length]
        if len(payload) != length or xxhash.xxh3_64_intdigest(payload) != expected:
            break
        payloads.append(payload)
        rest = rest[_HEADER.size + length :]
    if len(rest) or not payloads:
        raise damaged(where, "does not match its checksum")
    return payloads


def read_frames(folder: Folder, spans: Sequence[Span]) -> list[memoryview]:
    """Return the payloads in byte ranges of files, in order. Each span holds whole frames."""
    try:
        ranges = folder.read_many(spans)
    except FileNotFoundError as error:
        raise damaged(str(error.filename or error), "is missing") from None
    payloads = []
    for (name, start, stop), data in zip(spans, ranges, strict=True):
        if len(data) != stop - start:
            raise damaged(folder.uri(name), "has the wrong size")
        payloads += unframe(data, folder.uri(name))
    return payloads


def table_frame(table: pa.Table) -> bytes:
    """Return the frame that holds a table as an Arrow stream."""
    with pa.ipc.new_stream(stream := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return frame(stream.getvalue())


def read_tables(folder: Folder, spans: Sequence[Span]) -> list[pa.Table]:
    """Return the tables that `table_frame` has stored in byte ranges of files, in order."""
    return [pa.ipc.open_stream(payload).read_all() for payload in read_frames(folder, spans)]


def read_all_frames(folder: Folder, name: str) -> list[memoryview]:
    """Return the payloads of a whole file."""
    if (data := folder.read_if_there(name)) is None:
        raise damaged(folder.uri(name), "is missing")
    return unframe(data, folder.uri(name))


def read_framed(folder: Folder, name: str) -> memoryview:
    """Return the payload of a file that is one frame."""
    return read_all_frames(folder, name)[0]
