"""Reading the vectors of an aligned file where they lie in its bytes.

They are stored plain and uncompressed, so each Parquet page ends with its values as they would be in memory. This is
hand-written because pyarrow also rebuilds the lists from their repetition levels, which takes five times as long.
"""

import re

import numpy as np

_INTEGER = rb"\x15([\x80-\xff]{0,4}[\x00-\x7f])"
"""A struct's next field in Thrift's compact protocol, if it is a 32-bit integer."""
_SIZE = _INTEGER + rb"\x15\1"
"""A page's size, which must be the same before and after compression."""
_NO_STATISTICS = rb"(?:\x1c\x00)?\x00\x00"
_PAGE_HEADERS = (
    # A data page of version 1: its size, its number of values, plain values, and two kinds of run-length levels.
    re.compile(rb"\x15\x00" + _SIZE + rb"\x2c" + _INTEGER + rb"\x15\x00\x15\x06\x15\x06" + _NO_STATISTICS),
    # Of version 2: its size, its number of values, no nulls, its rows, plain values, its levels' sizes, no compression.
    re.compile(rb"\x15\x06%b\x5c%b\x15\x00%b\x15\x00%b%b\x12%b" % (_SIZE, *[_INTEGER] * 4, _NO_STATISTICS)),
)


def plain_values(chunk: memoryview, dtype: np.dtype) -> list[np.ndarray] | None:
    """Return a view of the values in each page of a column chunk without nulls, or None if it has any other page."""
    pages, position = [], 0
    while position < len(chunk):
        header = next(filter(None, (pattern.match(chunk, position) for pattern in _PAGE_HEADERS)), None)
        if header is None:
            return None
        size, count = map(_integer, header.group(1, 2))
        position = header.end() + size
        pages.append(np.frombuffer(chunk, dtype, count, position - count * dtype.itemsize))
    return pages


def _integer(varint: bytes) -> int:
    """Return a Thrift integer that is not negative: seven bits in each byte, after a sign bit."""
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint)) >> 1
