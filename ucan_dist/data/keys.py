"""Row keys: a uint64 whose high 32 bits are a hash of the row's id, and whose low 32 bits hash its id and domain.

Sorting keys brings duplicate rows together. It also brings together the rows of one id, and so tells which domains
hold that id. Releases store these keys, so the way they are made must not change.
"""

import numpy as np
import pyarrow as pa

from ucan_dist.storage.hashing import hash_strings, scramble

SLICES = 256
"""The range of keys is cut into this many slices, one for each value of the top byte."""
BUCKET_KEYS = 4_000_000
"""A bucket is a run of slices that is sorted and read as one array. This many keys take 32 MB."""
_LOW_BITS = np.uint64(0xFFFF_FFFF)
_TOP_BYTE_SHIFT = np.uint64(56)
_BLOCK_KEYS = 1 << 20
"""`domains_holding` computes this many keys (8 MB) at a time, which bounds its memory."""


def combine(id_hashes: np.ndarray, domain_hashes: np.ndarray) -> np.ndarray:
    """Return the keys for uint64 hashes of ids and of domains. The two arrays broadcast."""
    return (id_hashes & ~_LOW_BITS) | (scramble(id_hashes ^ scramble(domain_hashes)) & _LOW_BITS)


def row_keys(ids: pa.Array, domains: pa.Array) -> np.ndarray:
    """Return each row's key, from its id and its domain as text."""
    encoded = domains.dictionary_encode()
    return combine(hash_strings(ids), hash_strings(encoded.dictionary)[encoded.indices.to_numpy()])


def slice_bounds(keys: np.ndarray) -> list[int]:
    """Return the position in sorted `keys` at which each slice begins, and then the end of the last."""
    first_keys = np.arange(SLICES, dtype=np.uint64) << _TOP_BYTE_SHIFT
    return [*np.searchsorted(keys, first_keys).tolist(), len(keys)]


def bucket_count(row_count: float) -> int:
    """Return the fewest buckets that leave each under BUCKET_KEYS keys, as a power of two up to SLICES."""
    return min(SLICES, 1 << int(row_count // BUCKET_KEYS).bit_length())


def bucket_of(id_hashes: np.ndarray, num_buckets: int) -> np.ndarray:
    """Return the number of the bucket that holds each id's keys, whatever their domain."""
    return (id_hashes >> _TOP_BYTE_SHIFT).astype(int) * num_buckets // SLICES


def domains_holding(
    keys: np.ndarray, id_hashes: np.ndarray, domain_hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find each pair of an id and a domain whose key is among sorted `keys`.

    Returns the pairs as two arrays of one length: positions in `id_hashes`, and positions in `domain_hashes`.
    """
    # Every key that shares an id's high bits is a candidate. Its low bits then tell which domain it is of, if any.
    starts = np.searchsorted(keys, id_hashes & ~_LOW_BITS)
    stops = np.searchsorted(keys, id_hashes | _LOW_BITS, "right")
    counts = stops - starts
    candidate_ids = np.repeat(np.arange(len(id_hashes)), counts)
    candidate_keys = keys[np.arange(len(candidate_ids)) - np.repeat(np.cumsum(counts) - stops, counts)]

    id_positions, domain_positions = [candidate_ids[:0]], [candidate_ids[:0]]
    block_size = max(1, _BLOCK_KEYS // max(1, len(domain_hashes)))
    for first in range(0, len(candidate_ids), block_size):
        block = slice(first, first + block_size)
        key_in_each_domain = combine(id_hashes[candidate_ids[block], None], domain_hashes)
        candidates, domains = np.nonzero(key_in_each_domain == candidate_keys[block, None])
        id_positions.append(candidate_ids[block][candidates])
        domain_positions.append(domains)
    return np.concatenate(id_positions), np.concatenate(domain_positions)


def find_sorted(sorted_keys: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Look up `queries` by binary search. Return the positions of the hits in `queries`, and in `sorted_keys`."""
    if not len(sorted_keys):
        return np.empty(0, int), np.empty(0, int)
    positions = np.searchsorted(sorted_keys, queries).clip(max=len(sorted_keys) - 1)
    hits = np.flatnonzero(sorted_keys[positions] == queries)
    return hits, positions[hits]
