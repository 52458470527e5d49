"""From ids to their domains and aligned vectors."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from ucan_dist.errors import InputError, listing, unknown
from ucan_dist.index.search import OpenShard
from ucan_dist.store import keys
from ucan_dist.store.arrays import as_name, unit_rows
from ucan_dist.store.hashing import hash_strings
from ucan_dist.store.manifest import Manifest


class Lookup:
    """`locate` gives a file's local path."""

    def __init__(
        self, manifest: Manifest, shards: Mapping[str, Sequence[OpenShard]], locate: Callable[[str], str]
    ) -> None:
        self.manifest, self.shards, self.locate, self.domains = manifest, shards, locate, list(shards)
        self._domain_hashes = hash_strings(pa.array(self.domains))
        self._buckets: dict[int, np.ndarray] = {}

    def find(self, ids: pa.Array, domain: str | None, skip_unknown: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Each id's aligned vector, and the position of its domain. One that is skipped has zeros, and -1."""
        hashes = hash_strings(ids)
        if domain is None:
            asked, homes = self._possible_homes(hashes)
        elif (domain := as_name(domain)) in self.shards:
            asked, homes = np.arange(len(ids)), np.full(len(ids), self.domains.index(domain))
        else:
            raise unknown("domain", domain, self.domains)
        vectors, found = np.zeros((len(ids), self.manifest.dimension), np.float32), np.full(len(ids), -1)
        for home in np.unique(homes):
            left = asked[homes == home]
            for shard in self.shards[self.domains[home]]:
                if not len(left):
                    break
                here, rows = shard.find(
                    keys.combine(hashes[left], self._domain_hashes[home : home + 1]), ids.take(left)
                )
                if len(twice := left[here][found[left[here]] >= 0]):
                    names = listing(sorted(self.domains[one] for one in homes[asked == twice[0]]))
                    raise InputError(
                        f'The id "{ids[twice[0]]}" is in several domains: {names}. '
                        "Say which with --domain, or domain= in Python."
                    )
                if len(rows):
                    vectors[left[here]], found[left[here]] = shard.vectors(rows)[:, : vectors.shape[1]], home
                left = np.delete(left, here)
        if not skip_unknown and (found < 0).any():
            place = f'domain "{domain}"' if domain else f"release {self.manifest.name}"
            raise InputError(f'Unknown id "{ids[int(found.argmin())]}": it is not in {place}.')
        return unit_rows(vectors), found

    def _possible_homes(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        buckets = keys.bucket_of(hashes, len(self.manifest.lookup))
        asked, homes = [np.empty(0, int)], [np.empty(0, int)]
        for bucket in np.unique(buckets).tolist():
            if bucket not in self._buckets:
                path = self.locate(self.manifest.lookup[bucket])
                self._buckets[bucket] = np.frombuffer(pa.memory_map(path).read_buffer(), "<u8")
            some = np.flatnonzero(buckets == bucket)
            some = some[hashes[some].argsort()]  # binary searches in order share their cache lines
            places, domains = keys.domains_holding(self._buckets[bucket], hashes[some], self._domain_hashes)
            asked.append(some[places])
            homes.append(domains)
        return np.concatenate(asked), np.concatenate(homes)
