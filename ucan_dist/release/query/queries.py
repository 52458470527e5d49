"""Turning a batch of queries into hits, wherever the shards are. A query gets the same hits alone as in any batch."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ucan_dist.data.arrays import as_name
from ucan_dist.data.arrow_vectors import vector_column
from ucan_dist.index.library import index_width, zero_padded
from ucan_dist.index.shard_set import ShardSet
from ucan_dist.records import Report
from ucan_dist.release.manifest import Manifest
from ucan_dist.release.query.answer import Answer, HitColumns
from ucan_dist.release.query.blend import Blend
from ucan_dist.release.query.exclusions import Excluded
from ucan_dist.release.query.histories import Histories
from ucan_dist.release.query.lookup import Lookup
from ucan_dist.release.query.ranking import BatchRanker
from ucan_dist.release.query.spec import Fields, QuerySpec, Scopes, SpecChecker


class _Origins(NamedTuple):
    """The rows that a batch's queries come from: one for each search, and a history's for a recommendation."""

    ids: pa.Array | None
    """None for raw vectors, which are not rows of the release."""
    domains: np.ndarray
    """The number of each row's domain, or -1 if its id is unknown."""
    queries: np.ndarray
    """The position of each row's query."""


class Queries:
    """Checks and answers batches of queries on one release.

    Domains are numbered by their position in the manifest. `report` is called when the verdicts are first needed.
    """

    def __init__(self, manifest: Manifest, lookup: Lookup, shards: ShardSet, report: Callable[[], Report]) -> None:
        self._manifest, self._lookup, self._shards, self._report = manifest, lookup, shards, report
        self._domains, self._checker = list(manifest.shards), SpecChecker(manifest)

    def check(self, spec: QuerySpec) -> list[str]:
        """Check the arguments of one search, and return the names of the domains that it looks in."""
        scopes, _ = self._checker.check(spec, 1)
        Excluded.listed(spec.exclude, 1)
        return [self._domains[number] for number in scopes.domains[0]]

    def get(self, ids: pa.Array, domain: str | None, fields: Fields, skip_unknown: bool) -> pa.Table:
        """Return a table with the `id`, `domain`, aligned `vector` and any `fields` of each id that is known."""
        vectors, domains, values = self._lookup.find(ids, domain, skip_unknown, self._checker.fields(fields))
        known = np.flatnonzero(domains >= 0)
        names = pa.array(self._domains).take(domains[known])
        table = pa.table({"id": ids.take(known), "domain": names, "vector": vector_column(vectors[known])})
        return table if values is None else table.append_column("fields", values.take(known))

    def by_id(self, ids: pa.Array, spec: QuerySpec) -> Answer:
        """Return the rows most like each of the release's rows `ids`, never including the row itself."""
        scopes, fields = self._checker.check(spec, len(ids))
        vectors, row_domains, _ = self._lookup.find(ids, spec.domain, spec.skip_unknown)
        return self._similar(vectors, _Origins(ids, row_domains, np.arange(len(ids))), spec, scopes, fields)

    def by_vector(self, aligned: np.ndarray, ids: pa.Array | None, spec: QuerySpec) -> Answer:
        """Return the rows most like each aligned vector (queries, d) of `spec.domain`, but for the vector's own id."""
        scopes, fields = self._checker.check(spec, len(aligned))
        row_domains = np.full(len(aligned), self._checker.number(as_name(spec.domain)))
        return self._similar(aligned, _Origins(ids, row_domains, np.arange(len(aligned))), spec, scopes, fields)

    def by_history(self, histories: Histories, blend: Blend, spec: QuerySpec, skip_empty: bool) -> Answer:
        """Return the rows that the blend ranks highest for each history, never including a row of the history.

        A history of unknown ids alone is an error, unless `skip_empty` is set.
        """
        scopes, fields = self._checker.check(spec, len(histories.starts))
        vectors, row_domains, _ = self._lookup.find(histories.ids, spec.domain, spec.skip_unknown)
        is_known = histories.known(row_domains, skip_empty)
        queries = histories.tastes(vectors, row_domains, self._domains, blend)
        has_several = scopes.have_several()
        if has_several.any():
            # The rotations and the draws were fitted to rank the rows of one domain, and not to compare domains.
            plain = Blend(blend.taste)
            queries[has_several] = plain.queries(histories.tastes(vectors, row_domains, (), plain)[has_several], "")
        for scope, members in enumerate(scopes.domains):
            if len(members) == 1:
                selected = scopes.of_query == scope
                queries[selected] = blend.queries(queries[selected], self._domains[members[0]])
        weight = self._manifest.settings["columns"]["weight"] if blend.weighs_popularity else None
        ranker = BatchRanker(
            self._shards, self._domains, self._padded(queries), scopes, spec.where or {}, weight, True, fields
        )
        return self._answer(ranker, _Origins(histories.ids, row_domains, histories.owners), is_known, spec)

    def _similar(
        self, vectors: np.ndarray, origins: _Origins, spec: QuerySpec, scopes: Scopes, fields: Sequence[str]
    ) -> Answer:
        queries = self._padded(vectors)
        if self._manifest.ranking == "csls":
            # A row's extra coordinate holds its hubness penalty, which is measured on queries from other domains. It
            # would not be fair to the query's own domain, so a search of several compares them all by the cosine.
            by_cosine = scopes.have_several() | scopes.cover(origins.queries, origins.domains)
            queries[:, self._manifest.dimension] = np.where(by_cosine, 0, -1)
        ranker = BatchRanker(self._shards, self._domains, queries, scopes, spec.where or {}, None, False, fields)
        return self._answer(ranker, origins, origins.domains >= 0, spec)

    def _answer(self, ranker: BatchRanker, origins: _Origins, is_known: np.ndarray, spec: QuerySpec) -> Answer:
        """Return the answer to the queries that are known, without their own rows and the ids that they exclude."""
        scopes, num_queries = ranker.scopes, len(is_known)
        exclusions = [listed] if (listed := Excluded.listed(spec.exclude, num_queries)) else []
        expected = np.zeros(num_queries, int)
        if origins.ids is not None and len(own := np.flatnonzero(scopes.cover(origins.queries, origins.domains))):
            exclusions.append(Excluded(origins.ids.take(own), origins.queries[own], origins.domains[own]))
            expected = np.bincount(origins.queries[own], minlength=num_queries)
        hits = ranker.best(np.flatnonzero(is_known), spec.k, exclusions, expected)
        if not ranker.weight:
            hits = hits._replace(score=np.minimum(hits.score, 1))  # Quantised vectors can give a little more.
        failed = self._failed(scopes, origins, hits)
        return Answer(hits, num_queries, self._domains, not scopes.are_single_names, np.flatnonzero(~is_known), failed)

    def _failed(self, scopes: Scopes, origins: _Origins, hits: HitColumns) -> dict[str, np.ndarray]:
        """Return `Answer.failed`. A query depends on the domains that it comes from, names, or has a hit in.

        A search of all domains is thus not warned of every failed one, of which a large release may have hundreds.
        """
        if self._has_failed is None:
            return {}
        failed = collections.defaultdict[int, np.ndarray](lambda: np.zeros(len(scopes.of_query), bool))
        for queries, domains in ((origins.queries, origins.domains), (hits.query, hits.domain)):
            involved = (domains >= 0) & self._has_failed[domains]
            queries, domains = queries[involved], domains[involved]
            for number in np.unique(domains).tolist():
                failed[number][queries[domains == number]] = True
        for scope, members in enumerate(scopes.domains):
            for number in () if scopes.is_unnamed[scope] else np.compress(self._has_failed[list(members)], members):
                failed[number] |= scopes.of_query == scope
        return {self._domains[number]: flags for number, flags in sorted(failed.items()) if flags.any()}

    @functools.cached_property
    def _has_failed(self) -> np.ndarray | None:
        """Whether each domain's verdict is `failed`, or None if no domain's is."""
        reports = self._report().domains
        flags = np.array([name in reports and reports[name].verdict == "failed" for name in self._domains])
        return flags if flags.any() else None

    def _padded(self, vectors: np.ndarray) -> np.ndarray:
        return zero_padded(vectors, index_width(vectors.shape[1], self._manifest.ranking == "csls"))
