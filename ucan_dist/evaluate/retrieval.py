"""Whether the rows that a query retrieves share its label, and whether that could be chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.data.split import UNKNOWN
from ucan_dist.evaluate.estimate import FULL_LABEL_ROWS, Estimate, macro_weights
from ucan_dist.numerics.neighbours import hub_penalty, nearest
from ucan_dist.storage.hashing import checksum

K = 10
"""Precision is measured on this many results, which is the deepest of the papers' P@1, P@5 and P@10."""
LEAST_GALLERY_ROWS = 2 * K
"""In a smaller gallery, every query would retrieve over half of the rows whatever the map."""
MOST_RANKS = 250
"""The significance tests read this far down a ranking at most, which bounds their time and memory."""
LEAST_LABEL_QUERIES = 3
"""A label with fewer queries is too noisy to be an observation of its own in `matches_across_labels`."""
ACROSS_LABELS_Z = 3.5
"""The z-score that `matches_across_labels` asks for. A normal variable exceeds it about once in 4,000 draws."""
ACROSS_LABELS_SHARE = 0.8
"""Where few labels put that z-score out of reach, it asks for this share of the highest that is possible."""


@dataclass(frozen=True)
class Retrieval:
    """How well a set of queries retrieved their own labels."""

    precision: Estimate
    """The share of the K nearest rows that have the query's label, out of as many as there could be."""
    chance: float
    """The precision that a random ranking would have."""
    hit_rates: Tensor
    """The papers' P@1, P@5 and P@10: the share of queries that have their label anywhere in the top k."""
    log_p_value: Tensor | None = None
    across_labels_lead: Tensor | None = None

    @property
    def p_value(self) -> float | None:
        """A bound on the probability of so good a ranking if either side's labels were unrelated to its rows.

        It is None if the ranking was not tested, or if all queries have one label, since no test can then tell.
        """
        return None if self.log_p_value is None else math.exp(self.log_p_value)

    @property
    def matches_across_labels(self) -> bool:
        """Whether labels retrieve themselves better than a random pairing of them would, or are too few to say."""
        return self.across_labels_lead is None or bool(self.across_labels_lead > 0)


@dataclass(frozen=True)
class RetrievalEval:
    """Labelled queries, and the gallery of labelled rows that they search.

    It is made on the host from the labels alone, and must be moved to the rows' device. The vectors are passed to
    `retrieve`, so one instance can compare several maps.
    """

    query_positions: Tensor
    query_classes: Tensor
    query_counts: Tensor
    """(classes + 1,): the queries of each class."""
    gallery_positions: Tensor
    gallery_classes: Tensor
    """Gallery rows whose label no query has are in one extra class, the last."""
    gallery_counts: Tensor
    frequent_classes: Tensor
    """The classes with at least LEAST_LABEL_QUERIES queries."""
    weights: np.ndarray
    """The weight of each query in the precision."""
    chance: float
    row_sets: tuple[str, str]
    """Checksums of the positions of the queries and of the gallery. Searches with equal ones rank alike."""

    @classmethod
    def of(cls, query_labels: np.ndarray, gallery_labels: np.ndarray, least_queries: int) -> "RetrievalEval | None":
        """Return the search, or None if it has too few rows.

        The gallery is the rows whose label is known, and the queries are the rows whose label is in the gallery.
        """
        gallery = np.flatnonzero(gallery_labels != UNKNOWN)
        gallery_labels = gallery_labels[gallery]
        queries = np.flatnonzero(np.isin(query_labels, gallery_labels))
        if len(queries) < least_queries or len(gallery) < LEAST_GALLERY_ROWS:
            return None
        labels, query_classes = np.unique(query_labels[queries], return_inverse=True)
        gallery_classes = np.where(np.isin(gallery_labels, labels), labels.searchsorted(gallery_labels), len(labels))
        query_counts = np.bincount(query_classes, minlength=len(labels) + 1)
        gallery_counts = np.bincount(gallery_classes, minlength=len(labels) + 1)
        weights = macro_weights(query_classes)
        return cls(
            query_positions=torch.from_numpy(queries),
            query_classes=torch.from_numpy(query_classes),
            query_counts=torch.from_numpy(query_counts),
            gallery_positions=torch.from_numpy(gallery),
            gallery_classes=torch.from_numpy(gallery_classes),
            gallery_counts=torch.from_numpy(gallery_counts),
            frequent_classes=torch.from_numpy(np.flatnonzero(query_counts >= LEAST_LABEL_QUERIES)),
            weights=weights,
            chance=float(np.average(gallery_counts[query_classes].clip(min=K), weights=weights) / len(gallery)),
            row_sets=(checksum(queries), checksum(gallery)),
        )

    def retrieve(self, query_rows: Tensor, gallery_rows: Tensor, csls: bool = False, tested: bool = False) -> Retrieval:
        """Score the ranking by cosine, or by `csls`. The arguments hold a row for each label that `of` was given.

        With `tested`, also test whether it is better than chance. That reads the top third of each ranking.
        """
        return self.score(self.rank(query_rows, gallery_rows, self.depth(tested), csls), tested)

    def depth(self, tested: bool) -> int:
        """Return how far down each ranking `score` reads."""
        return min(max(K, len(self.gallery_positions) // 3), MOST_RANKS) if tested and self._can_test else K

    @property
    def _can_test(self) -> bool:
        return len(self.query_counts) > 2

    def rank(self, query_rows: Tensor, gallery_rows: Tensor, depth: int, csls: bool = False) -> Tensor:
        """Return each query's best hits (queries, depth), as positions in the gallery."""
        query_rows, gallery = normalize(query_rows, dim=1), normalize(gallery_rows[self.gallery_positions], dim=1)
        penalty = hub_penalty(gallery, query_rows) if csls else None
        return nearest(query_rows[self.query_positions], gallery, depth, penalty)[1]

    def score(self, ranked: Tensor, tested: bool) -> Retrieval:
        """Return what `retrieve` does, from a ranking of at least `depth(tested)` hits."""
        hits = self.gallery_classes[ranked[:, :K]] == self.query_classes[:, None]
        shares = hits.sum(1) / self.gallery_counts[self.query_classes].clamp(max=K)
        hit_rates = torch.stack([hits[:, :k].any(1) for k in (1, 5, 10)]).float().mean(1)
        retrieval = Retrieval(Estimate(shares, torch.from_numpy(self.weights)), self.chance, hit_rates)
        return self._tested(retrieval, ranked[:, : self.depth(tested)]) if tested and self._can_test else retrieval

    def _tested(self, retrieval: Retrieval, ranked: Tensor) -> Retrieval:
        """Return `retrieval` with the results of two significance tests on the rankings (queries, ranks).

        The statistic is a discounted gain that reads further down each ranking than precision does, so it takes far
        fewer rows to tell from chance. The queries' labels and the gallery's are permuted in turn, and the larger
        p-value counts. One permutation is not enough, since queries of one label share their hits, and so do hubs.
        """
        gains = torch.linspace(1, 0, ranked.shape[1] + 1, device=ranked.device)[:-1].expand(ranked.shape)
        pair_counts = self.query_counts.clamp(min=FULL_LABEL_ROWS) * self.gallery_counts.clamp(min=FULL_LABEL_ROWS)
        class_weights, class_count = pair_counts.rsqrt() * (self.query_counts > 0), len(pair_counts)
        # Entry [row, class] is the gain that the row would bring if it had that class.
        query_gains = gains.new_zeros(len(ranked), class_count).scatter_add_(1, self.gallery_classes[ranked], gains)
        gallery_gains = gains.new_zeros(len(self.gallery_classes), class_count)
        entries = ranked * class_count + self.query_classes[:, None]
        gallery_gains.view(-1).scatter_add_(0, entries.flatten(), gains.flatten())
        log_p_value = torch.maximum(
            _log_permutation_bound(query_gains * class_weights, self.query_classes, self.query_counts),
            _log_permutation_bound(gallery_gains * class_weights, self.gallery_classes, self.gallery_counts),
        )
        return replace(retrieval, log_p_value=log_p_value, across_labels_lead=self._across_labels_lead(query_gains))

    def _across_labels_lead(self, query_gains: Tensor) -> Tensor | None:
        """Return a number that is positive if labels retrieve themselves better than a random pairing of them would.

        A wrong rotation drops whole clusters here and there, and with many rows one lucky cluster gives a low p-value.
        This test counts each label as one observation. With n labels, its z-score is at most sqrt(n - 1).
        """
        classes = self.frequent_classes
        if len(classes) < 2:
            return None
        # Entry [a, b] is the mean gain that a query of class a gives to a gallery row of class b.
        confusion = query_gains.new_zeros(len(self.query_counts), len(classes))
        confusion.index_add_(0, self.query_classes, query_gains[:, classes])
        confusion = confusion[classes] / self.query_counts[classes, None] / self.gallery_counts[classes]
        confusion = confusion - confusion.mean(0) - confusion.mean(1, keepdim=True) + confusion.mean()
        null_deviation = (confusion.square().sum() / (len(classes) - 1)).sqrt()
        least_z = min(ACROSS_LABELS_Z, ACROSS_LABELS_SHARE * (len(classes) - 1) ** 0.5)
        return confusion.trace() - least_z * null_deviation


def rank_each(
    searches: Sequence[RetrievalEval], query_rows: Tensor, gallery_rows: Tensor, depth: int, csls: bool = False
) -> list[Tensor]:
    """Return `rank` for each search. Label columns that are known for the same rows share one ranking."""
    distinct = {search.row_sets: search for search in searches}
    rankings = {rows: search.rank(query_rows, gallery_rows, depth, csls) for rows, search in distinct.items()}
    return [rankings[search.row_sets] for search in searches]


def retrieve_each(
    searches: Sequence[RetrievalEval],
    query_rows: Tensor,
    gallery_rows: Tensor,
    csls: bool = False,
    tested: bool = False,
) -> list[Retrieval]:
    """Return `retrieve` for each search, with as few rankings as `rank_each` needs."""
    depth = max((search.depth(tested) for search in searches), default=K)
    rankings = rank_each(searches, query_rows, gallery_rows, depth, csls)
    return [search.score(ranked, tested) for search, ranked in zip(searches, rankings, strict=True)]


def first_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` known labels in their places, and UNKNOWN for every other row."""
    return np.where((labels != UNKNOWN).cumsum() <= count, labels, UNKNOWN)


def _log_permutation_bound(gains: Tensor, classes: Tensor, class_counts: Tensor) -> Tensor:
    """Return the log of a bound on how often the sum of gains[row, its class] is as large with `classes` permuted.

    The mean and variance are exact (Hoeffding 1951). The tail has Bernstein's form, exp(-t^2 / (2 (var + max t / 3))).
    With a normal tail, a single lucky hit on a rare label would pass for proof.
    """
    counts, centred = class_counts.double(), gains.double()
    centred -= centred.mean(0)
    centred -= (centred @ counts / len(classes))[:, None]
    excess = centred.gather(1, classes[:, None]).sum()
    variance = centred.square().sum(0) @ counts / max(len(classes) - 1, 1)
    log_bound = -(excess**2) / (2 * (variance + centred.max() * excess / 3))
    return torch.where((excess > 0) & (variance >= 1e-12), log_bound, 0).float()
