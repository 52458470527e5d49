"""Hashes that are the same on every machine. Stored releases depend on them, so they never change."""

import json
import struct
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
"""For each count from 0 to 8, the mask that keeps that many bytes of a little-endian word."""
_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
"""The constants of SplitMix64."""
_MIN_VECTORISED_ROWS = 32
"""A step over arrays costs about as much as this many steps over Python integers, however few rows it has."""
_BLOCK_VALUES = 1 << 18
"""`hash_vectors` copies 1 MB at a time, which stays in the cache, and not the whole matrix."""


def scramble(values: np.ndarray) -> np.ndarray:
    """Mix each uint64 with SplitMix64, a bijection in which every input bit affects every output bit."""
    values = values + np.uint64(_INCREMENT)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(_FIRST_FACTOR)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(_SECOND_FACTOR)
    return values ^ (values >> np.uint64(31))


def hash_strings(strings: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a uint64 hash of each string.

    A hash starts from the string's length, and mixes in eight bytes at a time with `scramble`. All strings take each
    step together, straight from Arrow's buffers, so that no Python object is made for a row.
    """
    if len(strings) < _MIN_VECTORISED_ROWS and strings.type == pa.string() and not strings.null_count:
        texts = [text.encode() for text in strings.to_pylist()]
        return np.array([_absorb(_absorb(0, len(text).to_bytes(8, "little")), text) for text in texts], np.uint64)
    strings = strings.cast(pa.large_string())
    if isinstance(strings, pa.ChunkedArray):
        strings = strings.combine_chunks()
    if not len(strings):
        return np.empty(0, np.uint64)
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    text = np.concatenate([np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], np.zeros(8, np.uint8)])
    # An overlapping view, in which word_at[i] is the eight bytes that begin at byte i.
    word_at = np.ndarray((len(text) - 7,), "<u8", text, strides=(1,))
    starts, remaining = offsets[:-1] - offsets[0], np.diff(offsets)
    hashes, rows = scramble(remaining.astype(np.uint64)), np.arange(len(strings))
    while len(rows) >= _MIN_VECTORISED_ROWS:
        hashes[rows] = scramble(hashes[rows] ^ (word_at[starts] & _BYTE_MASKS[np.minimum(remaining, 8)]))
        longer = remaining > 8
        rows, starts, remaining = rows[longer], starts[longer] + 8, remaining[longer] - 8
    for row, start, length in zip(rows.tolist(), starts.tolist(), remaining.tolist(), strict=True):
        hashes[row] = _absorb(int(hashes[row]), text[start : start + length].tobytes())
    return hashes


def _absorb(state: int, text: bytes) -> int:
    """Return the hash that the loop in `hash_strings` would reach from `state` over the rest of one string.

    Each word's step needs the one before, so a long string cannot be vectorised. This is `scramble` on a Python
    integer, which is about 30 times faster than on an array of one.
    """
    mask = 2**64 - 1
    for (word,) in struct.iter_unpack("<Q", text + bytes(-len(text) % 8 if text else 8)):
        state = ((state ^ word) + _INCREMENT) & mask
        state = ((state ^ (state >> 30)) * _FIRST_FACTOR) & mask
        state = ((state ^ (state >> 27)) * _SECOND_FACTOR) & mask
        state ^= state >> 31
    return state


def hash_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each row of a float32 matrix. Equal rows have equal hashes."""
    factors = scramble(np.arange(vectors.shape[1], dtype=np.uint64)) | np.uint64(1)
    sums = []
    for block in np.array_split(vectors, 1 + vectors.size // _BLOCK_VALUES):
        bits = np.ascontiguousarray(block + np.float32(0)).view(np.uint32)  # Adding zero turns -0.0 into 0.0.
        sums.append(np.einsum("nd,d->n", bits, factors))
    return scramble(np.concatenate(sums))


def checksum(data: Any) -> str:
    """Return the XXH3-128 of any buffer, in hex. It finds damage, and is no defence against tampering."""
    return xxhash.xxh3_128_hexdigest(data)


def fingerprint(*values: object) -> str:
    """Return 20 hex digits that identify these JSON values, whatever the order of their dictionaries' keys."""
    return checksum(json.dumps(values, sort_keys=True).encode())[:20]
