"""How much better search is with aligned vectors than with raw ones, with a 95% interval.

Both searches have the same queries and the same gallery, so the comparison is paired. With labels, the gallery is a
sample too, and its luck matters: raw queries often land on a few hubs, whose labels then decide the raw precision.
So the error counts the influence of each query and of each gallery row. `benchmarks/intervals.py` measures how often
the intervals hold the true gain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.evaluate.estimate import FULL_LABEL_ROWS, Estimate
from ucan_dist.evaluate.retrieval import K, RetrievalEval
from ucan_dist.records import Gain, Measure

UNSEEN_CHANGE = {"precision": 0.5, "recall": 1.5}
"""Each error includes one imagined query that changed by this much, so that a few equal queries prove nothing. Recall
is often all or nothing. If none of n queries changed, its interval is 3 / n to each side, the usual 95% bound on an
event that was never seen."""
QUERY_FOLDS = 4
"""A gallery row's influence is kept apart for this many folds of the queries. More steady the error only a little."""
HUB_MARGIN = 1.25
"""The gallery's error is widened by this factor. It often rests on a few hubs, and so is itself uncertain: without the
margin, some simulated intervals held the true gain only 90% of the time."""
NEXT_ROWS = 4
"""The row that would move up into a query's top K is stood in for by the mean of this many, which is less noisy."""
RANKS_READ = K + NEXT_ROWS


@dataclass(frozen=True)
class SearchPrecision:
    """The precision of one search, and how much each row moved it. Those influences give its standard error."""

    mean: Tensor
    query_influence: Tensor
    """A value for each row of the querying domain that the search was given. It is 0 for a row that is no query."""
    gallery_influence: Tensor
    """(QUERY_FOLDS, rows of the searched domain): each row's influence through each fold of the queries."""
    chance: float
    queries: int


def measure_precision(search: RetrievalEval, query_rows: Tensor, gallery_rows: Tensor) -> SearchPrecision:
    """Return the precision that `search.retrieve` would, with the influence of each row. It makes no host sync."""
    ranked = search.rank(query_rows, gallery_rows, RANKS_READ)
    return ranking_precision(search, ranked, len(query_rows), len(gallery_rows))


def ranking_precision(
    search: RetrievalEval, ranked: Tensor, query_row_count: int, gallery_row_count: int
) -> SearchPrecision:
    """Return the same from a ranking of at least RANKS_READ hits, and the numbers of rows that `rank` was given."""
    ranked = ranked[:, :RANKS_READ]
    classes, class_count = search.query_classes, len(search.query_counts)
    hits = (search.gallery_classes[ranked] == classes[:, None]).float()
    hits, next_hit = hits[:, :K], hits[:, K:].mean(1, keepdim=True)
    class_sizes, relevant = search.query_counts[classes], search.gallery_counts[classes]
    weights, possible = normalize(1 / class_sizes.clamp(min=FULL_LABEL_ROWS), p=1, dim=0), relevant.clamp(max=K)
    values = hits.sum(1) / possible
    mean = weights @ values

    # A frequent label has the same total weight in any sample, so its queries vary about its own mean.
    class_means = values.new_zeros(class_count).index_add_(0, classes, values / class_sizes)[classes]
    about_class = (values - class_means) * (class_sizes / (class_sizes - 1).clamp(min=1)).sqrt()
    by_query = weights * torch.where(class_sizes >= FULL_LABEL_ROWS, about_class, values - mean)

    # The jackknife: without a gallery row, each query that found it gets its next row instead. If its label is rare,
    # that label's queries also have fewer rows to find. If it is its label's only row, they leave the test.
    one_fewer = (relevant - 1).clamp(min=1, max=K)
    if_hit = (relevant > 1)[:, None] * (1 - next_hit) / one_fewer[:, None]
    losses = weights[:, None] * torch.where(hits > 0, if_hit, -next_hit / possible[:, None])
    folds = torch.arange(len(classes), device=classes.device) % QUERY_FOLDS
    by_label = values.new_zeros(QUERY_FOLDS * class_count)
    if_same_label = torch.where(relevant > 1, values * (1 - possible / one_fewer), values - mean)
    by_label.index_add_(0, folds * class_count + classes, weights * if_same_label)
    by_row = by_label.view(QUERY_FOLDS, -1)[:, search.gallery_classes].flatten()
    by_row.index_add_(0, (folds[:, None] * len(search.gallery_positions) + ranked[:, :K]).flatten(), losses.flatten())
    by_row = by_row.view(QUERY_FOLDS, -1) - by_row.view(QUERY_FOLDS, -1).mean(1, keepdim=True)
    return SearchPrecision(
        mean,
        values.new_zeros(query_row_count).index_add_(0, search.query_positions, by_query),
        values.new_zeros(QUERY_FOLDS, gallery_row_count).index_add_(1, search.gallery_positions, by_row),
        search.chance,
        len(classes),
    )


def paired_influences(aligned: Sequence[SearchPrecision], raw: Sequence[SearchPrecision]) -> tuple[Tensor, Tensor]:
    """Return the influence of each query and of each gallery row on the gain, averaged over the label columns."""
    columns = list(zip(aligned, raw, strict=True))
    return (
        torch.stack([after.query_influence - before.query_influence for after, before in columns]).mean(0),
        torch.stack([after.gallery_influence - before.gallery_influence for after, before in columns]).mean(0),
    )


def gallery_variance(influence: Tensor) -> float:
    """Return the variance that comes from the choice of gallery rows, given their `influence` (QUERY_FOLDS, rows).

    Only what different folds agree on counts. The luck of a single query with a single row is already in that query's
    influence, and counting it again would make the interval of a small gain over twice too wide.
    """
    across_folds = influence.sum(0).square().sum() - influence.square().sum()
    return HUB_MARGIN**2 * max(float(across_folds), 0) * QUERY_FOLDS / (QUERY_FOLDS - 1)


def precision_gain(
    aligned: Sequence[SearchPrecision], raw: Sequence[SearchPrecision], within: float | None = None
) -> Gain | None:
    """Return the gain in precision, averaged over the label columns, or None if there are none.

    The searches must be on the host. `raw` is empty if the raw vectors cannot be compared.
    """
    if not aligned:
        return None
    queries, raw_mean, error, shared_error = max(search.queries for search in aligned), None, None, 0.0
    if raw:
        by_query, by_row = paired_influences(aligned, raw)
        shared_error = math.sqrt(gallery_variance(by_row))
        raw_mean = fmean(float(search.mean) for search in raw)
        error = math.hypot(by_query.norm(), shared_error, UNSEEN_CHANGE["precision"] / queries)
    return Gain(
        measure="precision",
        aligned=fmean(float(search.mean) for search in aligned),
        raw=raw_mean,
        error=error,
        shared_error=shared_error,
        chance=fmean(search.chance for search in aligned),
        within=within,
        queries=queries,
    )


def search_gain(aligned: Estimate, raw: Estimate | None, chance: float, measure: Measure = "recall") -> Gain:
    """Return the gain of a search whose gallery is fixed, from each query's score with aligned and raw vectors."""
    return Gain(
        measure=measure,
        aligned=aligned.mean,
        raw=raw.mean if raw else None,
        error=paired_error(aligned, raw) if raw else None,
        chance=chance,
        queries=len(aligned.values),
    )


def paired_error(first: Estimate, second: Estimate) -> float:
    """Return the standard error of the difference between two scores of the same queries."""
    return math.hypot((first - second).error, UNSEEN_CHANGE["recall"] / len(first.values))
