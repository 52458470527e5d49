"""Finding the domain and the aligned vector of each id."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ucan_dist.data import keys
from ucan_dist.data.arrays import as_name, equal_runs, unit_rows
from ucan_dist.errors import InputError, listing, shortened, unknown
from ucan_dist.index.shard_set import FetchRequest, ShardSet, joined_fields
from ucan_dist.release.manifest import Manifest
from ucan_dist.storage.hashing import hash_strings


class FoundRows(NamedTuple):
    """What a release holds for some ids. Each field has an entry for each id."""

    vectors: np.ndarray
    """The aligned unit vectors (ids, d), with zeros for an unknown id."""
    domains: np.ndarray
    """The number of each id's domain, or -1 for an unknown id."""
    fields: pa.StructArray | None


class Lookup:
    """Looks ids up in a release. Domains are numbered by their position in the manifest.

    The release's lookup table, which is divided into buckets by the hash of the id, says which domains may hold an id.
    Only those domains' shards are then asked for it. `locate` turns the name of a bucket's file into a local path.
    """

    def __init__(self, manifest: Manifest, shards: ShardSet, locate: Callable[[str], str]) -> None:
        self._manifest, self._shards, self._locate = manifest, shards, locate
        self._domains = list(manifest.shards)
        self._domain_hashes = hash_strings(pa.array(self._domains))
        self._buckets: dict[int, np.ndarray] = {}

    def open_all(self) -> None:
        """Map every bucket of the lookup table now, instead of when it is first needed."""
        for number in range(len(self._manifest.lookup)):
            self._bucket(number)

    def find(self, ids: pa.Array, domain: str | None, skip_unknown: bool, fields: Sequence[str] = ()) -> FoundRows:
        """Return each id's vector and domain, and its values in the stored columns `fields`.

        With a `domain`, only that domain is looked in. An unknown id is an error, unless `skip_unknown` is set.
        """
        self._manifest.check_has_rows()
        id_positions, candidate_domains, row_keys = self._candidates(hash_strings(ids), domain)
        groups = equal_runs(candidate_domains)
        requests = [
            FetchRequest(
                self._domains[candidate_domains[run.start]], row_keys[run], ids.take(id_positions[run]), fields
            )
            for run in groups
        ]
        if fields and not requests:  # Only a shard knows the columns' types.
            groups, requests = [slice(0)], [FetchRequest(self._domains[0], row_keys, ids[:0], fields)]
        results, places, num_found = self._shards.fetch(requests), np.zeros(len(ids), int), 0
        vectors, id_domains = np.zeros((len(ids), self._manifest.dimension), np.float32), np.full(len(ids), -1)
        for group, fetched in zip(groups, results, strict=True):
            if not len(fetched.positions):
                continue
            positions = id_positions[group][fetched.positions]
            ambiguous = positions[id_domains[positions] >= 0]
            if len(ambiguous):
                names = sorted(self._domains[number] for number in candidate_domains[id_positions == ambiguous[0]])
                raise InputError(
                    f'The id "{shortened(ids[ambiguous[0]])}" is in several domains: {listing(names)}. '
                    "Say which with --domain, or the argument domain."
                )
            vectors[positions] = fetched.vectors[:, : vectors.shape[1]]
            id_domains[positions] = candidate_domains[group.start]
            if fields:
                places[positions] = num_found + np.arange(len(positions))
                num_found += len(positions)
        if not skip_unknown and (id_domains < 0).any():
            place = f'domain "{domain}"' if domain else f"release {self._manifest.name}"
            raise InputError(f'Unknown id "{shortened(ids[int(id_domains.argmin())])}": it is not in {place}.')
        values = None
        if fields:
            values = joined_fields([result.fields for result in results], pa.array(places, mask=id_domains < 0))
        return FoundRows(unit_rows(vectors), id_domains, values)

    def _candidates(self, id_hashes: np.ndarray, domain: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows that the ids may mean, sorted by domain, as (position of the id, domain, row key)."""
        id_positions = id_hashes.argsort()  # Binary searches for sorted values share their cache lines.
        if domain is None:
            id_positions, domains = self._from_table(id_hashes, id_positions)
        elif as_name(domain) in self._manifest.shards:
            domains = np.full(len(id_hashes), self._domains.index(as_name(domain)))
        else:
            raise unknown("domain", as_name(domain), self._domains)
        return id_positions, domains, keys.combine(id_hashes[id_positions], self._domain_hashes[domains])

    def _from_table(self, id_hashes: np.ndarray, hash_order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (position of the id, domain) pairs that the lookup table lists, sorted by domain."""
        buckets = keys.bucket_of(id_hashes[hash_order], len(self._manifest.lookup))
        pairs = [(hash_order[:0], hash_order[:0])]
        for group in equal_runs(buckets):
            positions, bucket = hash_order[group], self._bucket(int(buckets[group.start]))
            matches, domains = keys.domains_holding(bucket, id_hashes[positions], self._domain_hashes)
            pairs.append((positions[matches], domains))
        id_positions, domains = map(np.concatenate, zip(*pairs, strict=True))
        order = domains.argsort(kind="stable")
        return id_positions[order], domains[order]

    def _bucket(self, number: int) -> np.ndarray:
        if number not in self._buckets:
            path = self._locate(self._manifest.lookup[number])
            self._buckets[number] = np.frombuffer(pa.memory_map(path).read_buffer(), "<u8")
        return self._buckets[number]
