"""`Release`, the public class for searching a release. Its queries need neither Ray nor torch."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ucan_dist.align.model import Alignment
from ucan_dist.config import MAX_TASTE
from ucan_dist.data.arrays import as_ids, as_matrix, as_name
from ucan_dist.errors import InputError, ReleaseConflict, shortened
from ucan_dist.index.blas import numpy_on_one_thread
from ucan_dist.index.library import check_install
from ucan_dist.index.shard_set import ShardSet
from ucan_dist.records import Report
from ucan_dist.release.live import LiveShards
from ucan_dist.release.manifest import BLEND, DESCRIPTION, WEIGHTS, Manifest
from ucan_dist.release.output import Output
from ucan_dist.release.query.answer import Answer, FailedAlignmentWarning, Hit
from ucan_dist.release.query.blend import Blend
from ucan_dist.release.query.earlier_maps import OtherReleases
from ucan_dist.release.query.histories import Histories, History
from ucan_dist.release.query.lookup import Lookup
from ucan_dist.release.query.queries import Queries
from ucan_dist.release.query.spec import BatchExclude, BatchWithin, Fields, Ids, QuerySpec, Where, Within
from ucan_dist.release.saved import release_provenance

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Release:
    """One release of an output, opened for queries. It stays on that release whatever is published later.

    `name` picks a release other than the current one. Files are opened when they are first needed, and threads may
    share the object. A search or recommendation that comes from a failed domain, or looks within one, issues a
    `FailedAlignmentWarning`. The `answer_` methods, which the service and the export use, return their warnings
    instead. Rows that `ucan forget` names leave its answers within seconds.

    The keyword arguments are for the service. With `resident`, every file is checked and copied at once, and a query
    reads the store only for a `vector_release`. `elsewhere` returns a client for shards that other processes hold.
    """

    def __init__(
        self,
        output: str,
        name: str | None = None,
        *,
        resident: bool = False,
        elsewhere: Callable[[Manifest], ShardSet] | None = None,
    ) -> None:
        check_install()
        self._output = Output(output)
        self.output = self._output.folder.uri()
        self.folder, manifest = self._output.open(name)
        if resident:
            manifest.check_sizes(self.folder)
        self._live = LiveShards(
            self._output, self.folder, manifest, lambda now: {} if elsewhere else now.shards, resident
        )
        self.name, self.domains = manifest.name, list(manifest.shards)
        self.space = self.manifest.space
        """The id of the space that the aligned vectors are in. Releases with the same id have comparable vectors."""
        self._alignment: tuple[Manifest, Alignment] | None = None
        self._others = OtherReleases(self._output, self.manifest)
        self.weight: str | None = self.manifest.settings["columns"]["weight"]
        shards = elsewhere(manifest) if elsewhere else self._live
        self._lookup = Lookup(manifest, shards, self._live.locate)
        self._queries = Queries(manifest, self._lookup, shards, self._live.report)
        if resident:
            _ = self.blend, self._numpy_alignment  # Each is cached once it has been read.
            self._lookup.open_all()

    def __repr__(self) -> str:
        return f"Release({self.folder.uri()!r})"

    @property
    def manifest(self) -> Manifest:
        """The list of the release's files, with what a query needs to know. `ucan forget` replaces it."""
        return self._live.manifest

    @property
    def report(self) -> Report:
        """Each domain's verdict and figures, as `ucan report --json` prints them."""
        return self._live.report()

    @property
    def alignment(self) -> Alignment:
        """The fitted maps, which turn raw vectors into aligned ones. Reading this loads torch."""
        manifest, known = self.manifest, self._alignment
        if known is None or known[0] is not manifest:  # Its provenance has rows, which an erasure may have removed.
            alignment = known[1] if known else Alignment.from_files(*self._alignment_files)
            provenance = release_provenance(self.folder, manifest)
            known = self._alignment = manifest, dataclasses.replace(alignment, provenance=provenance)
        return known[1]

    def alignment_for(self, vector_release: str | None) -> Alignment:
        """Return the maps that take raw vectors of the named release's embedding model into this release's space.

        Raises `InputError` if that release is in another space, or has been removed. None names this release.
        """
        if vector_release is None or vector_release == self.name:
            return self.alignment
        return self._others.alignment(as_name(vector_release), "torch")

    def align_vectors(self, vectors: ArrayLike, domains: ArrayLike, vector_release: str | None = None) -> np.ndarray:
        """Return what `alignment_for(vector_release).transform` does. This uses NumPy, so it does not load torch."""
        if vector_release is None or vector_release == self.name:
            return self._numpy_alignment.transform(vectors, domains)
        return self._others.alignment(as_name(vector_release), "numpy").transform(vectors, domains)

    def expect(self, release: str | None = None, space: str | None = None) -> None:
        """Raise a `ReleaseConflict` unless this release has the name `release` and is in `space`, where given."""
        for kind, expected, actual in (("release", release, self.name), ("space", space, self.space)):
            if expected is not None and expected != actual:
                found = f"Found release {self.name}, in space {self.space}."
                raise ReleaseConflict(f'Expected {kind} "{shortened(expected)}". {found}', self.name, self.space)

    @functools.cached_property
    def _numpy_alignment(self) -> Alignment:
        return Alignment.from_files(*self._alignment_files, "numpy")

    @functools.cached_property
    def _alignment_files(self) -> tuple[bytes, bytes]:
        return self.manifest.read(self.folder, DESCRIPTION), self.manifest.read(self.folder, WEIGHTS)

    @functools.cached_property
    def blend(self) -> Blend:
        """How recommendations weigh popularity against taste. Without a weight column, only the cosine counts."""
        if BLEND in self.manifest.files:
            return Blend.from_bytes(self.manifest.read(self.folder, BLEND))
        return Blend() if self.weight else Blend(math.inf)

    def get(
        self, ids: Sequence[str | int], domain: str | None = None, *, fields: Fields = None, skip_unknown: bool = False
    ) -> pa.Table:
        """Return a table with the `id`, `domain` and aligned `vector` of each id, and any `fields`, in the ids' order.

        The vectors have the precision of the index. With `skip_unknown`, an id that the release lacks has no row.
        """
        rows = self.answer_get(ids, domain, fields, skip_unknown)
        for warning in self.warnings_for(rows["domain"].unique().to_pylist()):
            warnings.warn(warning, stacklevel=2)
        return rows

    def search(
        self,
        id: str | int,
        within: Within = None,
        k: int = 10,
        where: Where = None,
        domain: str | None = None,
        *,
        fields: Fields = None,
        exclude: Ids | None = None,
    ) -> list[Hit]:
        """Return the k rows that are most like the row `id`, best first, and never that row itself.

        `within` is the domain to look in, or a list of several, or None for all. `where` maps a kept or filter column
        to a value, a list of values, or a dict of operators such as `{">=": 4, "!=": 7}`. `domain` says which row is
        meant if several domains have the id. `fields` names stored columns whose values each hit is to carry, and
        `exclude` lists ids that are not to be hits.
        """
        spec = QuerySpec([within], k, where, domain, fields, exclude)
        return _issue_warnings(self._queries.by_id(pa.array([as_name(id)]), spec)).hits()

    def search_vector(
        self,
        vector: ArrayLike,
        domain: str,
        within: Within = None,
        k: int = 10,
        where: Where = None,
        *,
        fields: Fields = None,
        exclude: Ids | None = None,
        vector_release: str | None = None,
    ) -> list[Hit]:
        """Search as `search` does, for a raw vector (d,) of `domain` that need not be in the release.

        The vector must come from the embedding model of this release's input. If it comes from another model,
        `vector_release` must name a release whose input did too, and that release's map is applied to it.
        """
        spec = QuerySpec([within], k, where, domain, fields, exclude)
        return _issue_warnings(self.answer_vectors(as_matrix([vector]), spec, vector_release)).hits()

    def search_many(
        self,
        ids: Sequence[str | int],
        within: BatchWithin = None,
        k: int = 10,
        where: Where = None,
        domain: str | None = None,
        *,
        fields: Fields = None,
        exclude: BatchExclude = None,
        skip_unknown: bool = False,
    ) -> pa.Table:
        """Search for many ids. Return a table of `query` (a position in `ids`), `rank` (from 1), `id` and `score`.

        `within` is a domain, a set of domains or None for all, or else a list with an entry for each query. Unless each
        query names a single domain, the table also has the hit's `domain`. `fields` adds a struct column of that name.
        `exclude` is one list of ids for all the queries, or a list for each. With `skip_unknown`, an id that the
        release lacks gets no hits, and the other queries keep their positions.
        """
        spec = QuerySpec(within, k, where, domain, fields, exclude, skip_unknown)
        return _issue_warnings(self.answer_ids(ids, spec)).table()

    def search_vectors(
        self,
        vectors: ArrayLike,
        domain: str,
        within: BatchWithin = None,
        k: int = 10,
        where: Where = None,
        *,
        fields: Fields = None,
        exclude: BatchExclude = None,
        vector_release: str | None = None,
    ) -> pa.Table:
        """Search as `search_many` does, for raw vectors (queries, d) of `domain`. See `search_vector`."""
        spec = QuerySpec(within, k, where, domain, fields, exclude)
        return _issue_warnings(self.answer_vectors(vectors, spec, vector_release)).table()

    def search_aligned(
        self,
        ids: Sequence[str | int],
        vectors: ArrayLike,
        domain: str,
        within: BatchWithin = None,
        k: int = 10,
        where: Where = None,
        *,
        fields: Fields = None,
        exclude: BatchExclude = None,
    ) -> pa.Table:
        """Search as `search_many` does, for rows of `domain` whose aligned vectors (ids, d) the caller has."""
        spec = QuerySpec(within, k, where, domain, fields, exclude)
        return _issue_warnings(self.answer_aligned(ids, vectors, spec)).table()

    def recommend(
        self,
        ids: History,
        within: Within = None,
        k: int = 15,
        where: Where = None,
        domain: str | None = None,
        *,
        fields: Fields = None,
        exclude: Ids | None = None,
        weights: Sequence[float] | None = None,
        taste: float | None = None,
        skip_unknown: bool = False,
    ) -> list[Hit]:
        """Return the k rows of `within` that best suit a customer who has visited `ids`, leaving those rows out.

        A row's score is its log popularity plus `taste` times its cosine with the history. By default `taste` is the
        release's own, and infinity ranks by the cosine alone. `weights` says how much each visit counts. With
        `skip_unknown`, ids that the release lacks are ignored. The other arguments are as in `search`.
        """
        spec = QuerySpec([within], k, where, domain, fields, exclude, skip_unknown)
        return _issue_warnings(self.answer_histories([ids], spec, None if weights is None else [weights], taste)).hits()

    def recommend_many(
        self,
        histories: Sequence[History],
        within: BatchWithin = None,
        k: int = 15,
        where: Where = None,
        domain: str | None = None,
        *,
        fields: Fields = None,
        exclude: BatchExclude = None,
        weights: Sequence[Sequence[float]] | None = None,
        taste: float | None = None,
        skip_unknown: bool = False,
    ) -> pa.Table:
        """Recommend for many customers, as `search_many` searches. A history whose ids are all skipped gets no hits."""
        spec = QuerySpec(within, k, where, domain, fields, exclude, skip_unknown)
        return _issue_warnings(self.answer_histories(histories, spec, weights, taste, skip_empty=skip_unknown)).table()

    def answer_get(self, ids: Sequence[str | int], domain: str | None, fields: Fields, skip_unknown: bool) -> pa.Table:
        """Return the table of `get`, and issue no warnings."""
        return self._queries.get(as_ids(ids), domain, fields, skip_unknown)

    def answer_ids(self, ids: Sequence[str | int], spec: QuerySpec) -> Answer:
        """Return the hits of `search_many` together with its warnings."""
        return self._queries.by_id(as_ids(ids), spec)

    @numpy_on_one_thread()
    def answer_vectors(self, vectors: ArrayLike, spec: QuerySpec, vector_release: str | None = None) -> Answer:
        """Return the hits of `search_vectors` together with its warnings."""
        domain = as_name(spec.domain)
        aligned = self.align_vectors(as_matrix(vectors), domain, vector_release)
        if vector_release is not None:
            spec = spec._replace(domain=self._others.renamed(domain, vector_release))
        return self._queries.by_vector(aligned, None, spec)

    def answer_aligned(self, ids: Sequence[str | int], vectors: ArrayLike, spec: QuerySpec) -> Answer:
        """Return the hits of `search_aligned` together with its warnings."""
        matrix, names = as_matrix(vectors), as_ids(ids)
        shape = len(names), self.manifest.dimension
        if matrix.shape != shape:
            raise InputError(f"These ids need aligned vectors of the shape {shape}. Found {matrix.shape}.")
        return self._queries.by_vector(matrix, names, spec)

    @numpy_on_one_thread()
    def answer_histories(
        self,
        histories: Sequence[History],
        spec: QuerySpec,
        weights: Sequence[Sequence[float]] | None,
        taste: float | None,
        skip_empty: bool = False,
    ) -> Answer:
        """Return the hits of `recommend_many` with its warnings. See `Queries.by_history` for `skip_empty`."""
        return self._queries.by_history(Histories.of(histories, weights), self._blend_with(taste), spec, skip_empty)

    def warnings_for(self, domains: Iterable[str]) -> list[FailedAlignmentWarning]:
        """Return a warning for each of these domains whose verdict is `failed`."""
        reports = self.report.domains
        names = sorted(reports.keys() & set(domains))
        return [FailedAlignmentWarning(name) for name in names if reports[name].verdict == "failed"]

    def check_query(self, spec: QuerySpec) -> list[str]:
        """Raise an `InputError` if a search with these arguments would, and else return the domains searched."""
        return self._queries.check(spec)

    def _blend_with(self, taste: float | None) -> Blend:
        """Return the release's blend, with the caller's `taste` if there is one."""
        if taste is None:
            return self.blend
        if not isinstance(taste, int | float | np.number) or not (0 <= taste <= MAX_TASTE or taste == math.inf):
            raise InputError(f"taste should be from 0 to {MAX_TASTE:,}, or infinity. Found {taste!r}.")
        if taste < math.inf and not self.weight:
            raise InputError("taste is weighed against popularity, which this release lacks. Run with --weight COLUMN.")
        return dataclasses.replace(self.blend, taste=float(taste))


def _issue_warnings(answer: Answer) -> Answer:
    """Issue the answer's warnings, as coming from the line that called the release."""
    for warning in answer.warnings():
        warnings.warn(warning, stacklevel=3)
    return answer
