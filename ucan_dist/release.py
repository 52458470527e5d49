"""An opened release. It needs neither Ray nor, until a vector has to be mapped, torch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ucan_dist.config import MAX_K, MAX_TASTE
from ucan_dist.errors import InputError, listing, unknown
from ucan_dist.index.blended import search_blended
from ucan_dist.index.library import check_install, index_width
from ucan_dist.index.lookup import Lookup
from ucan_dist.index.search import OpenShard, merge_hits
from ucan_dist.recommend.blend import Blend
from ucan_dist.recommend.histories import Histories, History, among
from ucan_dist.records import Report
from ucan_dist.store.arrays import as_ids, as_matrix, as_name
from ucan_dist.store.cache import local_path
from ucan_dist.store.manifest import DESCRIPTION, WEIGHTS
from ucan_dist.store.output import Output

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ucan_dist.align.maps import Alignment

Where = Mapping[str, Any] | None
BLEND = "blend.safetensors"


class Hit(NamedTuple):
    id: str
    domain: str
    score: float
    """What the hits are ranked by: for a search the cosine, or its CSLS form; for a recommendation the blend."""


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
        self._lookup = Lookup(self.manifest, self._shards, self._locate)
        self.weight: str | None = self.manifest.settings["columns"]["weight"]

    def __repr__(self) -> str:
        return f"Release({self.folder.uri()!r})"

    @functools.cached_property
    def report(self) -> Report:
        return self._output.report(self.name)

    @functools.cached_property
    def alignment(self) -> Alignment:
        from ucan_dist.align.maps import Alignment

        return Alignment.from_files(*(self.manifest.read(self.folder, name) for name in (DESCRIPTION, WEIGHTS)))

    @functools.cached_property
    def blend(self) -> Blend:
        if BLEND in self.manifest.files:
            return Blend.from_bytes(self.manifest.read(self.folder, BLEND))
        return Blend() if self.weight else Blend(math.inf)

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
        return _table(self._by_id(as_ids(ids), within, k, where, domain))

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
        return _table(self._similar(vectors, np.full(len(ids), domain == within), ids, within, k, where))

    def recommend(
        self,
        ids: History,
        within: str,
        k: int = 15,
        where: Where = None,
        domain: str | None = None,
        *,
        weights: Sequence[float] | None = None,
        taste: float | None = None,
        skip_unknown: bool = False,
    ) -> list[Hit]:
        """The k rows of `within` that best suit a customer who has visited `ids`, and none of those.

        `weights` says how much each visit counts. `taste` replaces the blend's weight on the history's cosine, beside
        1 on log popularity; infinity is the cosine alone. `skip_unknown` passes over ids that the release lacks.
        """
        histories = Histories.of([ids], None if weights is None else [weights])
        return _hits(self._suited(histories, within, k, where, domain, taste, skip_unknown), within)

    def recommend_many(
        self,
        histories: Sequence[History],
        within: str,
        k: int = 15,
        where: Where = None,
        domain: str | None = None,
        *,
        weights: Sequence[Sequence[float]] | None = None,
        taste: float | None = None,
        skip_unknown: bool = False,
    ) -> pa.Table:
        """`recommend` for many customers, as a table like that of `search_many`."""
        return _table(self._suited(Histories.of(histories, weights), within, k, where, domain, taste, skip_unknown))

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
        vectors, homes = self._lookup.find(ids, domain)
        return self._similar(vectors, homes == self.domains.index(within), ids, within, k, where)

    def _by_vector(self, vectors: np.ndarray, domain: str, within: str, k: int, where: Where) -> _Answer:
        self.check_query(within, k, where)
        aligned = self.alignment.transform(vectors, domain)
        return self._similar(aligned, np.full(len(vectors), domain == within), None, within, k, where)

    def _similar(
        self, vectors: np.ndarray, at_home: np.ndarray, ids: pa.Array | None, within: str, k: int, where: Where
    ) -> _Answer:
        queries = self._widened(vectors)
        if self.manifest.ranking == "csls":
            queries[~at_home, self.manifest.dimension] = -1
        own = None if ids is None or not at_home.any() else _Left(ids.filter(at_home), np.flatnonzero(at_home))
        return self._answer(queries, within, k, where, own)

    def _suited(
        self,
        histories: Histories,
        within: str,
        k: int,
        where: Where,
        domain: str | None,
        taste: float | None,
        skip_unknown: bool,
    ) -> _Answer:
        self.check_query(within, k, where)
        blend = self._blend_with(taste)
        vectors, homes = self._lookup.find(histories.ids, domain, skip_unknown)
        queries = self._widened(blend.queries(histories.tastes(vectors, homes, self.domains, blend), within))
        there = homes == self.domains.index(within)
        visited = _Left(histories.ids.filter(there), histories.owners[there]) if there.any() else None
        return self._answer(queries, within, k, where, visited, self.weight if blend.weighs_popularity else None)

    def _blend_with(self, taste: float | None) -> Blend:
        if taste is None:
            return self.blend
        if not isinstance(taste, int | float | np.number) or not (0 <= taste <= MAX_TASTE or taste == math.inf):
            raise InputError(f"taste should be from 0 to {MAX_TASTE:,}, or infinity. Found {taste!r}.")
        if taste < math.inf and not self.weight:
            raise InputError("taste is weighed against popularity, which this release lacks. Run with --weight COLUMN.")
        return dataclasses.replace(self.blend, taste=float(taste))

    def _widened(self, vectors: np.ndarray) -> np.ndarray:
        queries = np.zeros((len(vectors), index_width(vectors.shape[1], self.manifest.ranking == "csls")), np.float32)
        queries[:, : vectors.shape[1]] = vectors
        return queries

    def _answer(
        self, queries: np.ndarray, within: str, k: int, where: Where, left: _Left | None, weight: str | None = None
    ) -> _Answer:
        """By inner product, plus the log of the column `weight` if one is named."""
        shards, where = self._shards[within], where or {}
        most = int(k) + (int(np.bincount(left.query).max()) if left else 0)
        if weight:
            answers = [search_blended(shard, queries, most, where, weight) for shard in shards]
        else:
            answers = [shard.search(queries, most, where) for shard in shards]
        scores, found = merge_hits(shards, answers, most)
        kept = np.ones(scores.shape, bool)
        if left:
            kept = ~among(found, np.repeat(np.arange(len(scores)), scores.shape[1]), *left).reshape(scores.shape)
        ranks = kept.cumsum(1)
        kept &= ranks <= k
        return _Answer(
            np.nonzero(kept)[0],
            ranks[kept],
            found if kept.all() else found.filter(kept.ravel()),
            scores[kept] if weight else scores[kept].clip(max=1),
        )


class _Left(NamedTuple):
    """Rows that are left out of the answers to some queries."""

    id: pa.Array
    query: np.ndarray


class _Answer(NamedTuple):
    query: np.ndarray
    rank: np.ndarray
    id: pa.Array
    score: np.ndarray


def _hits(answer: _Answer, domain: str) -> list[Hit]:
    return [Hit(id, domain, score) for id, score in zip(answer.id.to_pylist(), answer.score.tolist(), strict=True)]


def _table(answer: _Answer) -> pa.Table:
    return pa.table(answer._asdict())
