"""What a batch of queries returns: the hits, and a warning for each failed domain that they depend on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class Hit(NamedTuple):
    """One row that a search or a recommendation has returned."""

    id: str
    domain: str
    score: float
    """What the hits are ranked by: for a search the cosine, or its CSLS form; for a recommendation the blend."""


class FailedAlignmentWarning(UserWarning):
    """An answer depends on a domain whose verdict is `failed`. The attribute `domain` names it."""

    def __init__(self, domain: str, report: str = "ucan report") -> None:
        """`report` is the command or the expression that gives the verdict's reason."""
        super().__init__(domain)
        self.domain, self._report = domain, report

    def __str__(self) -> str:
        return f"The alignment of {self.domain} failed its test. See `{self._report}`."


class Answer(NamedTuple):
    """The hits for a batch of queries. The first four fields have one entry for each hit, sorted by query and rank."""

    query: np.ndarray
    """The position of the hit's query in the batch."""
    rank: np.ndarray
    """1 for a query's best hit."""
    id: pa.Array
    score: np.ndarray
    failed: Mapping[str, np.ndarray]
    """For each failed domain that is involved, whether each query comes from it or searches it."""

    def hits(self, domain: str) -> list[Hit]:
        """Return the hits of a single query within `domain`."""
        return [Hit(id, domain, score) for id, score in zip(self.id.to_pylist(), self.score.tolist(), strict=True)]

    def table(self) -> pa.Table:
        """Return the hits as a table with the columns `query`, `rank`, `id` and `score`."""
        return pa.table({"query": self.query, "rank": self.rank, "id": self.id, "score": self.score})

    def warnings(self, query: int | None = None) -> Sequence[FailedAlignmentWarning]:
        """Return the warnings for the query at this position, or by default for all of the queries."""
        return [FailedAlignmentWarning(name) for name, flags in self.failed.items() if query is None or flags[query]]
