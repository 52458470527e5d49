"""Tombstones: the hashes by which forgotten ids are recognised without being stored.

A tombstone is 32 hex digits. The first 8 are the high half of the id's row keys (see `keys.py`), which picks the few
candidates among millions of rows with no Python object for any of them. The other 24 are from the id's SHA-256, so that
no other id is taken for it. Outputs store tombstones, so the way they are made must not change.
"""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ucan_dist.data.arrays import plain
from ucan_dist.data.keys import find_sorted
from ucan_dist.storage.hashing import hash_strings

EVERY_DOMAIN = ""
"""Stands for all domains, present and future. No domain has this name."""
_PREFIX_SHIFT = np.uint64(32)


def tombstones_of(ids: pa.Array) -> list[str]:
    """Return the tombstone of each id."""
    prefixes = (hash_strings(ids) >> _PREFIX_SHIFT).tolist()
    return [
        f"{prefix:08x}{hashlib.sha256(text.encode()).hexdigest()[:24]}"
        for prefix, text in zip(prefixes, ids.to_pylist(), strict=True)
    ]


@dataclass(frozen=True)
class Tombstones:
    """A set of forgotten rows. It is false if it is empty."""

    by_domain: Mapping[str, Set[str]] = field(default_factory=dict)
    """The tombstones that hold in each domain, and under `EVERY_DOMAIN` those that hold in all."""

    def __bool__(self) -> bool:
        return any(self.by_domain.values())

    def __or__(self, other: "Tombstones") -> "Tombstones":
        domains = self.by_domain.keys() | other.by_domain.keys()
        return Tombstones({name: {*self.by_domain.get(name, ()), *other.by_domain.get(name, ())} for name in domains})

    def __sub__(self, other: "Tombstones") -> "Tombstones":
        """Return the tombstones that `other` does not have, either for the same domain or for all."""
        left = {name: {stone for stone in own if not other.has(stone, name)} for name, own in self.by_domain.items()}
        return Tombstones({name: stones for name, stones in left.items() if stones})

    def as_json(self) -> dict[str, list[str]]:
        """Return the tombstones by domain, in sorted order."""
        return {name: sorted(stones) for name, stones in sorted(self.by_domain.items()) if stones}

    def under_names(self, first_names: Mapping[str, str]) -> "Tombstones":
        """Return the set in which each renamed domain also has the tombstones of its first name."""
        inherited = {name: self.by_domain[first] for name, first in first_names.items() if first in self.by_domain}
        return self | Tombstones(inherited) if inherited else self

    def has(self, tombstone: str, domain: str | None) -> bool:
        """Return whether a tombstone holds in this domain. None asks whether it holds in any."""
        if domain is None:
            return tombstone in self.in_any_domain
        return tombstone in self.by_domain.get(EVERY_DOMAIN, ()) or tombstone in self.by_domain.get(domain, ())

    @functools.cached_property
    def in_any_domain(self) -> frozenset[str]:
        """All the tombstones, whichever domain they hold in."""
        return frozenset().union(*self.by_domain.values())

    @functools.cached_property
    def prefixes(self) -> np.ndarray:
        """The high halves of the forgotten ids' row keys, as sorted uint64 below 2**32."""
        return _prefixes(self.in_any_domain)

    def prefixes_in(self, domain: str) -> np.ndarray:
        """Return those of `prefixes` that hold in one domain."""
        if self.by_domain.keys() <= {EVERY_DOMAIN, domain}:
            return self.prefixes
        return _prefixes({*self.by_domain.get(EVERY_DOMAIN, ()), *self.by_domain.get(domain, ())})

    def find(self, ids: pa.Array, domains: pa.Array | str | None) -> np.ndarray:
        """Return the positions of the forgotten rows, in rising order.

        `domains` has each row's domain, or is one name for all. A domain of None is taken for any.
        """
        if not self:
            return np.empty(0, np.int64)
        candidates = find_sorted(self.prefixes, hash_strings(ids) >> _PREFIX_SHIFT)[0]
        candidates = candidates[ids.take(candidates).is_valid().to_numpy(zero_copy_only=False)]
        is_one = domains is None or isinstance(domains, str)
        names = [domains] * len(candidates) if is_one else domains.take(candidates).to_pylist()  # type: ignore[union-attr]
        return candidates[np.array(list(map(self.has, tombstones_of(ids.take(candidates)), names)), bool)]

    def remaining(self, table: pa.Table) -> np.ndarray:
        """Return a mask of the rows that are not forgotten, in a table with the columns `id` and `domain`."""
        mask = np.ones(len(table), bool)
        mask[self.find(plain(table["id"]), plain(table["domain"]))] = False
        return mask

    def find_by_keys(self, keys: np.ndarray, key_rows: np.ndarray, ids: pa.Array, domain: str) -> np.ndarray:
        """Return what `find` does, for rows whose sorted `keys` are at hand. `key_rows` has the row of each key.

        This takes a binary search for each tombstone, and reads none of the other rows.
        """
        lowest = self.prefixes << _PREFIX_SHIFT
        starts, stops = keys.searchsorted(lowest), keys.searchsorted(lowest | np.uint64(0xFFFF_FFFF), "right")
        runs = [key_rows[starts[hit] : stops[hit]] for hit in np.flatnonzero(stops > starts)]
        candidates = np.sort(np.concatenate([np.empty(0, np.int64), *runs]))
        return candidates[self.find(ids.take(candidates), domain)]


def _prefixes(tombstones: Iterable[str]) -> np.ndarray:
    return np.unique(np.array([int(tombstone[:8], 16) for tombstone in tombstones], np.uint64))
