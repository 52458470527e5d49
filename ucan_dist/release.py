"""An opened release. It needs neither Ray nor, until a vector has to be mapped, torch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.config import MAX_K
from ucan_dist.errors import InputError, listing, unknown
from ucan_dist.index.library import check_install, index_width
from ucan_dist.index.search import OpenShard, search_shards
from ucan_dist.records import Report
from ucan_dist.store import keys
from ucan_dist.store.arrays import as_column, as_matrix, as_name, as_text
from ucan_dist.store.cache import local_path
from ucan_dist.store.hashing import hash_strings
from ucan_dist.store.manifest import DESCRIPTION, WEIGHTS
from ucan_dist.store.output import Output

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ucan_dist.align.maps import Alignment

Where = Mapping[str, Any] | None


class Hit(NamedTuple):
    id: str
    domain: str
    score: float
    """The cosine; less the hit's hub penalty if the release ranks by CSLS and the query is from another domain."""


class Release:
    """One release, whatever is published later. Its files are opened when first needed. Threads may share it."""

    def __init__(self, output: str, name: str | None = None) -> None:
        check_install()
        self._output = Output(output)
        self.output = self._output.folder.uri()
        self.folder, self.manifest = self._output.open(name)
        self.name, self.domains = self.manifest.name, list(self.manifest.shards)
        self._locate = functools.partial(local_path, self.folder, self.manifest)
        self._shards = {
            name: [OpenShard(one, self._locate) for one in some] for name, some in self.manifest.shards.items()
        }
        self._domain_hashes = hash_strings(pa.array(self.domains))
        self._buckets: dict[int, np.ndarray] = {}

    def __repr__(self) -> str:
        return f"Release({self.folder.uri()!r})"

    @functools.cached_property
    def report(self) -> Report:
        return self._output.report(self.name)

    @functools.cached_property
    def alignment(self) -> Alignment:
        from ucan_dist.align.maps import Alignment

        return Alignment.from_files(*(self.manifest.read(self.folder, name) for name in (DESCRIPTION, WEIGHTS)))

    def search(
        self, id: str | int, within: str, k: int = 10, where: Where = None, domain: str | None = None
    ) -> list[Hit]:
        """The k rows of domain `within` that are most like the row `id`, best first, and never that row itself.

        `where` maps a kept or filter column to a value, or to a list of them. `domain` says which row is meant if
        several domains have the id.
        """
        return _hits(self._by_id(pa.array([as_name(id)]), within, k, where, domain), within)

    def search_vector(self, vector: ArrayLike, domain: str, within: str, k: int = 10, where: Where = None) -> list[Hit]:
        """`search` for a raw vector of `domain`, which need not be in the release."""
        return _hits(self._by_vector(as_matrix([vector]), domain, within, k, where), within)

    def search_many(
        self, ids: Sequence[str | int], within: str, k: int = 10, where: Where = None, domain: str | None = None
    ) -> pa.Table:
        """`search` for many ids, as a table of `query` (a position in `ids`), `rank` (from 1), `id` and `score`."""
        if isinstance(ids, str):
            raise InputError(f'search_many takes a list of ids. Found the text "{ids}".')
        names = as_text(as_column(ids, len(ids), "ids"), "ids")
        if names.null_count:
            raise InputError(f"Position {pc.index(names.is_null(), True)} of the ids is empty.")
        return _table(self._by_id(names, within, k, where, domain))

    def search_vectors(
        self, vectors: ArrayLike, domain: str, within: str, k: int = 10, where: Where = None
    ) -> pa.Table:
        """`search_many` for raw vectors of `domain`."""
        return _table(self._by_vector(as_matrix(vectors), domain, within, k, where))

    def search_aligned(
        self, ids: pa.Array, vectors: np.ndarray, domain: str, within: str, k: int, where: Where = None
    ) -> pa.Table:
        """`search_many` for rows of `domain` whose aligned vectors are at hand."""
        self.check_query(within, k, where)
        return _table(self._answer(vectors, np.full(len(ids), domain == within), ids, within, k, where))

    def check_query(self, within: str, k: int, where: Where) -> None:
        if not isinstance(within, str):
            raise InputError(f'Domains are named by text: give "{as_name(within)}".')
        if within not in self._shards:
            raise unknown("domain", within, self.domains)
        if not isinstance(k, int | np.integer) or not 1 <= k <= MAX_K:
            raise InputError(f"k should be a whole number from 1 to {MAX_K:,}. Found {k!r}.")
        for name in where or ():
            if name not in self.manifest.filters:
                raise InputError(
                    f'Cannot filter on "{name}", only on: {listing(self.manifest.filters)}. Add it to filters.'
                )

    def _by_id(self, ids: pa.Array, within: str, k: int, where: Where, domain: str | None) -> _Answer:
        self.check_query(within, k, where)
        vectors, homes = self._look_up(ids, domain)
        return self._answer(vectors, homes == self.domains.index(within), ids, within, k, where)

    def _by_vector(self, vectors: np.ndarray, domain: str, within: str, k: int, where: Where) -> _Answer:
        self.check_query(within, k, where)
        return self._answer(
            self.alignment.transform(vectors, domain), np.full(len(vectors), domain == within), None, within, k, where
        )

    def _answer(
        self, vectors: np.ndarray, at_home: np.ndarray, ids: pa.Array | None, within: str, k: int, where: Where
    ) -> _Answer:
        dimension, csls = self.manifest.dimension, self.manifest.ranking == "csls"
        queries = np.zeros((len(vectors), index_width(dimension, csls)), np.float32)
        queries[:, :dimension] = vectors
        if csls:
            queries[~at_home, dimension] = -1
        may_find_itself = ids is not None and bool(at_home.any())
        scores, found = search_shards(self._shards[within], queries, int(k) + may_find_itself, where or {})
        kept = np.ones(scores.shape, bool)
        if ids is not None and may_find_itself:
            own = pc.equal(found, ids.take(np.repeat(np.arange(len(ids)), scores.shape[1])))
            kept = ~(own.to_numpy(zero_copy_only=False).reshape(scores.shape) & at_home[:, None])
        ranks = kept.cumsum(1)
        kept &= ranks <= k
        return _Answer(
            np.nonzero(kept)[0],
            ranks[kept],
            found if kept.all() else found.filter(kept.ravel()),
            scores[kept].clip(max=1),
        )

    def _look_up(self, ids: pa.Array, domain: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Each id's aligned vector, and the position of its domain."""
        hashes = hash_strings(ids)
        if domain is None:
            asked, homes = self._possible_homes(hashes)
        elif (domain := as_name(domain)) in self._shards:
            asked, homes = np.arange(len(ids)), np.full(len(ids), self.domains.index(domain))
        else:
            raise unknown("domain", domain, self.domains)
        vectors, found = np.zeros((len(ids), self.manifest.dimension), np.float32), np.full(len(ids), -1)
        for home in np.unique(homes):
            left = asked[homes == home]
            for shard in self._shards[self.domains[home]]:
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
        if (found < 0).any():
            place = f'domain "{domain}"' if domain else f"release {self.name}"
            raise InputError(f'Unknown id "{ids[int(found.argmin())]}": it is not in {place}.')
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), found

    def _possible_homes(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        buckets, asked, homes = (
            keys.bucket_of(hashes, len(self.manifest.lookup)),
            [np.empty(0, int)],
            [np.empty(0, int)],
        )
        for bucket in np.unique(buckets).tolist():
            if bucket not in self._buckets:
                self._buckets[bucket] = np.frombuffer(
                    pa.memory_map(self._locate(self.manifest.lookup[bucket])).read_buffer(), "<u8"
                )
            some = np.flatnonzero(buckets == bucket)
            some = some[hashes[some].argsort()]  # binary searches in order share their cache lines
            places, domains = keys.domains_holding(self._buckets[bucket], hashes[some], self._domain_hashes)
            asked.append(some[places])
            homes.append(domains)
        return np.concatenate(asked), np.concatenate(homes)


class _Answer(NamedTuple):
    query: np.ndarray
    rank: np.ndarray
    id: pa.Array
    score: np.ndarray


def _hits(answer: _Answer, domain: str) -> list[Hit]:
    return [Hit(id, domain, score) for id, score in zip(answer.id.to_pylist(), answer.score.tolist(), strict=True)]


def _table(answer: _Answer) -> pa.Table:
    return pa.table(answer._asdict())
