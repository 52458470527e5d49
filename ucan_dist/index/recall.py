"""Measuring a shard's recall against exact search, and finding the least effort that reaches the target.

Recall is measured for each kind of query separately, since a mean over all kinds would hide the worst.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.device import host_tensor, seeded
from ucan_dist.index.exact import ExactSearch, search_exactly
from ucan_dist.index.library import max_effort
from ucan_dist.index.products import Offload
from ucan_dist.index.reach import MIN_LISTS
from ucan_dist.index.searcher import (
    MAX_EVIDENCE,
    MEASURED_K,
    MIN_EFFORT,
    PLAIN_SHARE,
    TOLERATED_HITS,
    Candidates,
    Searcher,
)
from ucan_dist.numerics.kmeans import assign

QUERIES = 192
"""Of each plain kind; the harder kinds have half as many. The standard error of recall is then about 0.005."""
STANDARD_ERRORS = 3
"""Measured recall must pass the target by this many, so that it holds on other queries too."""
CANDIDATES = 2 * MEASURED_K
"""The true neighbours that are kept for each query, to see whether a code would rank the wrong ones first."""
HISTORY_ROWS = 3
"""A history of a few unrelated rows is the hardest kind, since its mean lies between their clusters."""
REGIONS = 20
"""The test filters pass whole regions of the space, as a filter on one of about this many categories does."""
MAX_TOLERANCE = 0.2
"""With more, a search would stop on too little evidence even for a low recall target."""
CODE_SHARE = 0.6
"""The share of the allowed misses of the best hit that the codes may cause. The rest is for lists left unprobed."""
FIRST_HIT_ERRORS = 2
"""The recall of the best hit alone must pass the target by this many standard errors. They are larger than for ten
hits, and with three, most of the allowed misses would go to the margin."""
ERROR_SAMPLES = 32
"""Each query is tried with the code errors of this many queries, which lowers the standard error of its recall."""
TIE = 1e-6
"""Scores this close count as equal, since float32 sums differ by nearly as much with their order."""
EFFORT_STEP = 1.25
"""Each try multiplies the effort, or divides the tolerance, by this. A larger step would waste more effort."""
REACH_SHARE = 0.7
"""The first guess at the mean number of lists within reach, as a share of the fixed effort. It ends at 0.5 to 1."""

ReadRows = Callable[[np.ndarray], np.ndarray]
"""Returns the vectors (rows, width) that an index holds for some row numbers."""


class Tuning(NamedTuple):
    """The fields of a `Shard` that say how it is searched, and with what result."""

    effort: int
    tolerance: float
    usual_score: float | None
    recall: float
    reach: float | None = None


class _Width:
    """How widely a searcher's plain queries search, as one whole number, `level`, from `lowest` to `highest`.

    The level is the effort. If `gaps` are given, it is the mean number of lists that are within the reach instead.
    `gaps` (queries, lists) is how far each centroid scores below the nearest, for a sample of plain queries.
    """

    def __init__(self, searcher: Searcher, gaps: np.ndarray | None) -> None:
        self._searcher, self._fixed_effort = searcher, searcher.effort
        self._gaps = None if gaps is None else np.sort(gaps, axis=None)[len(gaps) - 1 :: len(gaps)]
        self.lowest, self.highest = MIN_EFFORT if gaps is None else MIN_LISTS, max_effort(searcher.index)
        self.set(searcher.effort if gaps is None else math.ceil(REACH_SHARE * searcher.effort))

    def set(self, level: int) -> None:
        """Change the searcher to this level."""
        self.level = self._searcher.effort = min(self.highest, max(self.lowest, level))
        if self._gaps is not None:
            self._searcher.effort = max(self._fixed_effort, self.level)
            self._searcher.reach = round(float(self._gaps[self.level - 1]), 6)

    def increase(self) -> None:
        """Go up by one step."""
        self.set(math.ceil(EFFORT_STEP * self.level))


class _QuerySet(NamedTuple):
    """Queries of one kind, with the scores and rows (queries, CANDIDATES) that exact search gives them."""

    queries: Tensor
    scores: Tensor
    best: Tensor
    candidates: Candidates
    own_rows: Tensor | None
    """The shard's rows that the queries are. A search by id reads such a query from the index, and skips its row."""


class Calibration:
    """Sample queries for a shard, and their exact answers, with which an index is brought to the recall `target`.

    `rows` are the shard's rows and `others` are rows of other domains, if any. Both are as wide as the index, and their
    columns from `dimension` on hold the CSLS penalty. Plain queries are single rows, for which the effort or the
    reach is set. Widened ones are histories and filtered queries, for which the effort grows as `searcher` describes.
    """

    def __init__(
        self, vectors: np.ndarray, others: np.ndarray, dimension: int, target: float, offload: Offload
    ) -> None:
        rows = host_tensor(vectors)
        self._rows, self._dimension, self._target = rows, dimension, target
        shuffled = torch.randperm(len(rows), generator=seeded(0))
        foreign = host_tensor(others)[torch.randperm(len(others), generator=seeded(0))]
        own = self._without_penalty(rows[shuffled[: HISTORY_ROWS * QUERIES]])
        plain = [ExactSearch(queries[:QUERIES].numpy(), None) for queries in (own, foreign) if len(queries)]

        mixed = torch.cat([own, foreign[: len(own)]])
        mixed = mixed[torch.randperm(len(mixed), generator=seeded(1))]
        visits = mixed[: len(mixed) // HISTORY_ROWS * HISTORY_ROWS].unflatten(0, (-1, HISTORY_ROWS))
        histories = self._without_penalty(visits.sum(1))
        widened = [ExactSearch(normalize(histories[: QUERIES // 2]).numpy(), None)]

        # Half of the regions, and a tenth of them, each searched by queries from the other regions.
        centres = own[-REGIONS:]
        row_regions, query_regions = assign(rows, centres), assign(mixed, centres)
        for passing in (REGIONS // 2, REGIONS // 10):
            queries, allowed = mixed[query_regions >= passing][: QUERIES // 2], row_regions < passing
            if len(queries) and allowed.sum() > CANDIDATES:
                widened.append(ExactSearch(queries.numpy(), allowed.numpy()))

        hits = search_exactly(vectors, plain + widened, CANDIDATES + 1, offload)
        query_sets = [
            self._query_set(search, *best, own_rows=None if number else shuffled[:QUERIES])
            for number, (search, best) in enumerate(zip(plain + widened, hits, strict=True))
        ]
        self._plain, self._widened = query_sets[: len(plain)], query_sets[len(plain) :]

    def _lists_needed(self, searcher: Searcher, centroids: np.ndarray) -> tuple[int, np.ndarray]:
        """Return the fixed effort that plain queries need, and their gaps for `_Width`.

        The effort comes from how far down each query's order of lists its true neighbours lie.
        """
        lists, needed, gaps = host_tensor(searcher.list_of_row).long(), [], []
        share = 1 - 0.6 * (1 - self._target)  # The rest of the allowed misses is left to the codes.
        for query_set in self._plain:
            scores = query_set.queries @ host_tensor(centroids)[:, : query_set.queries.shape[1]].T
            neighbours_lists = scores.gather(1, lists[query_set.best[:, :MEASURED_K]])
            ranks = (scores[:, None] > neighbours_lists[:, :, None]).sum(2)
            needed.append(int(ranks.float().quantile(share)) + 1)
            gaps.append(scores.amax(1, keepdim=True) - scores)
        return min(len(centroids), max(MIN_EFFORT, *needed)), torch.cat(gaps).numpy()

    def tested_rows(self) -> np.ndarray:
        """Return the numbers of the rows that `is_precise_enough` reads, in ascending order."""
        query_sets = self._plain + self._widened
        own_rows = [query_set.own_rows for query_set in query_sets if query_set.own_rows is not None]
        return np.unique(torch.cat([query_set.best.flatten() for query_set in query_sets] + own_rows).numpy())

    def is_precise_enough(self, read: ReadRows) -> bool:
        """Return whether rows as `read` gives them could reach the target if a search found every true neighbour.

        The best hit alone, which a search with k=1 gives, suffers most from a coarse code, so it is checked too.
        """
        if not self._is_within_share(self._first_hit_chances(read)):
            return False
        for query_set in self._plain + self._widened:
            hits = query_set.best.gather(1, self._coded_scores(query_set, read).topk(MEASURED_K).indices)
            if not self._is_reached(self._recalls(query_set, hits)):
                return False
        return True

    def _coded_scores(self, query_set: _QuerySet, read: ReadRows) -> Tensor:
        """Return the scores (queries, CANDIDATES) that the index's codes give to the true neighbours."""
        stored = torch.from_numpy(read(query_set.best.flatten().numpy()))
        queries = torch.from_numpy(self._as_asked(query_set, read))
        return (stored.view(*query_set.best.shape, -1) * queries[:, None]).sum(2)

    def _first_hit_chances(self, read: ReadRows) -> Tensor:
        """Return, for each plain query, the chance that errors like those of the codes leave its best hit first."""
        chances = []
        for query_set in self._plain:
            errors = self._coded_scores(query_set, read) - query_set.scores
            disturbed = torch.stack([query_set.scores + errors.roll(shift, 0) for shift in range(ERROR_SAMPLES)], 1)
            first_hit_scores = query_set.scores.gather(1, disturbed.argmax(2))
            chances.append((first_hit_scores >= query_set.scores[:, :1] - TIE).float().mean(1))
        return torch.cat(chances)

    def _is_within_share(self, first_hit_chances: Tensor) -> bool:
        """Return whether the codes alone miss the best hit seldom enough to leave room for unprobed lists."""
        return 1 - float(first_hit_chances.mean()) <= CODE_SHARE * (1 - self._target)

    def tune(self, index: Any) -> Tuning:
        """Find the least effort or reach for plain queries, and then a tolerance for the others."""
        full_effort = max_effort(index)
        # What a doubling finds is typically more than twice what is still missed after it.
        tolerance = min(MAX_TOLERANCE, round(2 * (1 - self._target), 6))
        usual_score = min(_lower_fence(query_set.scores[:, MEASURED_K - 1]) for query_set in self._plain)
        searcher, gaps = Searcher(index, MIN_EFFORT, tolerance, usual_score), None
        if searcher.centroids is not None:
            searcher.effort, gaps = self._lists_needed(searcher, searcher.centroids)
        width = _Width(searcher, gaps)
        recalls = self._set_least_width(searcher, width)
        if min(recalls) >= self._target:
            recalls += [self._lower_tolerance(query_set, searcher, full_effort) for query_set in self._widened]
            # Under a filter that passes many rows, a plain search answers some of the queries.
            dense = [query_set for query_set in self._widened if PLAIN_SHARE <= query_set.candidates.share < 1]
            recalls += [self._raise_width(query_set, searcher, width) for query_set in dense]
        return Tuning(searcher.effort, searcher.tolerance, usual_score, round(min(recalls), 4), searcher.reach)

    def _set_least_width(self, searcher: Searcher, width: _Width) -> list[float]:
        """Move the searcher's width to the least at which plain queries reach the target. Return each set's recall.

        The best hit alone must reach it too, unless the codes, as a factory string may choose them, are too coarse.
        """
        chances = self._first_hit_chances(searcher.vectors)
        first_hits_count = self._is_within_share(chances)

        def measure() -> tuple[bool, list[float]]:
            hits = [(query_set, self._search(query_set, searcher)) for query_set in self._plain]
            recalls = [self._recalls(query_set, rows) for query_set, rows in hits]
            best_found = [
                self._true_scores(query_set, rows).amax(1) >= query_set.scores[:, 0] - TIE for query_set, rows in hits
            ]
            first_hits = chances * torch.cat(best_found)
            first_reached = not first_hits_count or self._is_reached(first_hits, FIRST_HIT_ERRORS)
            return first_reached and all(map(self._is_reached, recalls)), [float(values.mean()) for values in recalls]

        reached, recalls = measure()
        while reached and (level := width.level) > width.lowest:
            width.set(math.floor(level / EFFORT_STEP))
            still_reached, lower_recalls = measure()
            if not still_reached:
                width.set(level)
                break
            recalls = lower_recalls
        while not reached and width.level < width.highest:
            width.increase()
            reached, recalls = measure()
        return recalls

    def _raise_width(self, query_set: _QuerySet, searcher: Searcher, width: _Width) -> float:
        """Raise the searcher's width until these queries reach the target or it is full. Return their recall."""
        while True:
            recalls = self._recalls(query_set, self._search(query_set, searcher))
            if self._is_reached(recalls) or width.level >= width.highest:
                return float(recalls.mean())
            width.increase()

    def _lower_tolerance(self, query_set: _QuerySet, searcher: Searcher, full_effort: int) -> float:
        """Lower the searcher's tolerance until these queries reach the target when widened. Return their recall."""
        while True:
            recalls = self._recalls(query_set, self._search(query_set, searcher, widen=True))
            if self._is_reached(recalls) or searcher.effort >= full_effort or not searcher.tolerance:
                return float(recalls.mean())
            tolerance = round(searcher.tolerance / EFFORT_STEP, 6)
            searcher.tolerance = tolerance if tolerance * MAX_EVIDENCE >= TOLERATED_HITS else 0

    def _without_penalty(self, rows: Tensor) -> Tensor:
        """Return rows as queries for the plain cosine, which a history and a row in its own domain both ask for."""
        return torch.nn.functional.pad(rows[:, : self._dimension], (0, rows.shape[1] - self._dimension))

    def _query_set(self, search: ExactSearch, scores: Tensor, rows: Tensor, own_rows: Tensor | None) -> _QuerySet:
        """Return a search with its true neighbours, given its exact hits. Each query's own row is left out."""
        if own_rows is not None:
            scores = scores.masked_fill(rows == own_rows[:, None], -torch.inf)
        scores, places = scores.topk(CANDIDATES, dim=1)
        candidates = Candidates(len(self._rows), search.allowed)
        return _QuerySet(torch.from_numpy(search.queries), scores, rows.gather(1, places), candidates, own_rows)

    def _as_asked(self, query_set: _QuerySet, read: ReadRows) -> np.ndarray:
        """Return the queries as a search would have them: a query by id has the precision of the index's codes."""
        if query_set.own_rows is None:
            return query_set.queries.numpy()
        return self._without_penalty(torch.from_numpy(read(query_set.own_rows.numpy()))).numpy()

    def _search(self, query_set: _QuerySet, searcher: Searcher, widen: bool = False) -> Tensor:
        """Return the rows (queries, MEASURED_K) that the searcher finds, best first."""
        k = MEASURED_K + (query_set.own_rows is not None)
        _, rows = searcher.search(self._as_asked(query_set, searcher.vectors), k, query_set.candidates, widen=widen)
        hits = torch.from_numpy(rows)
        if query_set.own_rows is not None:
            own_row_last = (hits == query_set.own_rows[:, None]).byte().argsort(dim=1, stable=True)
            hits = hits.gather(1, own_row_last[:, :MEASURED_K])
        return hits

    def _recalls(self, query_set: _QuerySet, hits: Tensor) -> Tensor:
        """Return each query's recall. It goes by score, so that one of several equal rows is as good as another."""
        return (self._true_scores(query_set, hits) >= query_set.scores[:, MEASURED_K - 1, None] - TIE).float().mean(1)

    def _true_scores(self, query_set: _QuerySet, hits: Tensor) -> Tensor:
        return (self._rows[hits] * query_set.queries[:, None]).sum(2)

    def _is_reached(self, recalls: Tensor, standard_errors: int = STANDARD_ERRORS) -> bool:
        """Return whether the mean of the queries' recalls passes the target by that many standard errors."""
        # Where there are only a few rows in other domains, they are all the queries of their kind, and no sample.
        error = recalls.std(correction=0) / math.sqrt(max(len(recalls), QUERIES // 2))
        return float(recalls.mean() - standard_errors * error) >= self._target


def _lower_fence(values: Tensor) -> float:
    """Return Tukey's fence, below which a value is an outlier: 1.5 interquartile ranges under the first quartile.

    The fence is raised to the lowest value, far below which it lies where the values form several groups.
    """
    first, third = float(values.quantile(0.25)), float(values.quantile(0.75))
    return max(first - 1.5 * (third - first), float(values.min()))
