"""What a batch of queries returns: the hits, and a warning for each failed domain that they depend on."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ucan_dist.data.arrays import ranks_in_order
from ucan_dist.index.shard_set import joined_fields
from ucan_dist.release.query.fields import json_rows, python_rows


class _HitTuple(NamedTuple):
    id: str
    domain: str
    score: float
    """What the hits are ranked by: for a search the cosine, or its CSLS form; for a recommendation the blend."""


class Hit(_HitTuple):
    """One row that a search or a recommendation has returned. It is the tuple (id, domain, score)."""

    fields: Mapping[str, Any] = MappingProxyType({})
    """The row's value in each stored column that the query asked for."""

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, fields={self.fields!r})" if self.fields else super().__repr__()


class FailedAlignmentWarning(UserWarning):
    """An answer depends on a domain whose verdict is `failed`. The attribute `domain` names it."""

    def __init__(self, domain: str, report: str = "ucan report") -> None:
        """`report` is the command or the expression that gives the verdict's reason."""
        super().__init__(domain)
        self.domain, self._report = domain, report

    def __str__(self) -> str:
        return f"The alignment of {self.domain} failed its test. See `{self._report}`."


class HitColumns(NamedTuple):
    """Hits of a batch of queries. Each field has one entry for each hit."""

    query: np.ndarray
    """The position of the hit's query in the batch."""
    id: pa.Array
    domain: np.ndarray
    """The position of the hit's domain in the manifest."""
    score: np.ndarray
    fields: pa.StructArray | None

    @classmethod
    def by_query(cls, parts: Sequence["HitColumns"]) -> "HitColumns":
        """Return the hits of one or more parts, sorted by query. Each part is so sorted, and none shares a query."""
        if len(parts) == 1:
            return parts[0]
        queries, ids, domains, scores, fields = zip(*parts, strict=True)
        query, domain, score = map(np.concatenate, (queries, domains, scores))
        return cls(query, pa.concat_arrays(ids), domain, score, joined_fields(fields)).take(
            query.argsort(kind="stable")
        )

    def take(self, hits: np.ndarray) -> "HitColumns":
        """Return the hits at these positions."""
        fields = None if self.fields is None else self.fields.take(hits)
        return HitColumns(self.query[hits], self.id.take(hits), self.domain[hits], self.score[hits], fields)


class Answer(NamedTuple):
    """The answer to a batch of queries."""

    columns: HitColumns
    """The hits, sorted by query, and best first."""
    num_queries: int
    domains: Sequence[str]
    """The names of all the release's domains."""
    needs_domains: bool
    """Whether a hit's domain is news to the caller, who has not named a single one for each query."""
    skipped: np.ndarray
    """The positions of the queries that have no hits because their ids are unknown."""
    failed: Mapping[str, np.ndarray]
    """For each failed domain that is involved, whether each query depends on it."""

    def hits(self) -> list[Hit]:
        """Return the hits of a single query."""
        hits = list(map(Hit, *self._plain_columns()))
        if self.columns.fields is not None:
            for hit, fields in zip(hits, python_rows(self.columns.fields), strict=True):
                hit.fields = fields
        return hits

    def json_hits(self) -> list[list[dict[str, Any]]]:
        """Return each query's hits as JSON values, which the command and the service both give."""
        columns = zip(*self._plain_columns(), strict=True)
        hits = [{"id": id, "domain": domain, "score": score} for id, domain, score in columns]
        if self.columns.fields is not None:
            for hit, fields in zip(hits, json_rows(self.columns.fields), strict=True):
                hit["fields"] = fields
        ends = np.bincount(self.columns.query, minlength=self.num_queries).cumsum().tolist()
        return [hits[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def table(self) -> pa.Table:
        """Return a table with `query`, `rank`, `id` and `score`, then `domain` if it is needed, and any `fields`."""
        hits = self.columns
        table = {"query": hits.query, "rank": 1 + ranks_in_order(hits.query), "id": hits.id, "score": hits.score}
        if self.needs_domains:
            table["domain"] = pa.array(self.domains).take(hits.domain)
        if hits.fields is not None:
            table["fields"] = hits.fields
        return pa.table(table)

    def warnings(self, query: int | None = None) -> Sequence[FailedAlignmentWarning]:
        """Return the warnings for the query at this position, or by default for all of the queries."""
        return [FailedAlignmentWarning(name) for name, flags in self.failed.items() if query is None or flags[query]]

    def _plain_columns(self) -> tuple[list[str], list[str], list[float]]:
        hits, names = self.columns, self.domains
        ids = hits.id.to_numpy(zero_copy_only=False).tolist()  # This is several times quicker than `to_pylist`.
        return ids, [names[number] for number in hits.domain.tolist()], hits.score.tolist()
