"""Scoring a source's map on held-out rows, against the target.

Which rows are queries, gallery rows or a probe's folds follows from labels and weights, and is worked out once on the
host. Scoring then only queues work on the device. To score many sources or candidates, queue them all, and fetch the
results together with `to_host` or `with_domain_aucs`.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.data.split import UNKNOWN, Sample
from ucan_dist.device import to_device, to_host
from ucan_dist.evaluate.estimate import Estimate, average_estimates
from ucan_dist.evaluate.gain import RANKS_READ, SearchPrecision, ranking_precision
from ucan_dist.evaluate.label_probes import LabelProbe, ProbeTest, frequent_labels, two_fold_probes
from ucan_dist.evaluate.matched import PairSearch
from ucan_dist.evaluate.overlap import Overlap
from ucan_dist.evaluate.probes import MLP_ROWS, DomainAuc, ProbeFolds, ProbeInputs, ProbePair, probe_domains
from ucan_dist.evaluate.retrieval import (
    LEAST_GALLERY_ROWS,
    K,
    Retrieval,
    RetrievalEval,
    first_labels,
    rank_each,
    retrieve_each,
)
from ucan_dist.numerics.neighbours import nearest, own_neighbours, share_kept

RowMap = Callable[[Tensor], Tensor]
"""Any map from one domain's rows (n, d) to rows (n, d) in the shared space."""

LEAST_ROWS = 8
"""No score is given on fewer held-out rows, since it would be nearly all noise."""
STABILITY_GALLERY_ROWS = 4_000
"""Stability is measured among this many target rows. Its weight in selection was chosen on targets of about this size,
and a search of a whole large sample would cost more than all of a candidate's other scores."""


@dataclass(frozen=True)
class Scores:
    """A candidate map's validation scores, which selection goes by. Each is None if rows or labels are too few."""

    precision: Estimate | None = None
    """The share of a row's nearest target rows that have its label."""
    chance: float = 0
    """The precision of a random ranking."""
    transfer: Estimate | None = None
    """The AUC, on source rows, of a label probe that was fitted on the target."""
    neighbours: Estimate | None = None
    """The share of each row's neighbours among the raw vectors that it still has."""
    counterparts: Estimate | None = None
    """Whether each row still has the nearest target row that it had under the start."""
    pair_mrr: Estimate | None = None
    """The mean reciprocal rank of a row's known partner among all of the target's sample."""
    stability: Estimate | None = None
    """The share of a row's nearest target rows that is the same in two fits, or under a trained map and its start."""
    domain_auc: DomainAuc | None = None
    may_harm: bool = False
    """Whether the map retrieves worse than no map, or reshapes its start without evidence where labels show nothing."""


class MappedTarget:
    """The target's rows after its map, and the label probes fitted on them. All sources' evaluators share one."""

    def __init__(self, sample: Sample, target_map: RowMap) -> None:
        self.sample, self.rows = sample, target_map(sample.rows)
        self.classes = [frequent_labels(labels) for labels in sample.host_labels[sample.training].T]
        """For each label column, the labels that its probe tells apart."""

    @cached_property
    def label_probes(self) -> list[Tensor]:
        """For each label column, the probe's coefficients (d, classes)."""
        training = self.sample.training
        probes = list(map(LabelProbe.of, self.sample.host_labels[training].T, self.classes))
        return [probe.fit(self.rows[training]) for probe in to_device(probes, self.rows.device)]


class PairEvaluator:
    """Scores maps of one source on its rows `source_held_out`, against the target's rows `target_held_out`.

    `rows` are those source rows, unmapped. Where a method takes `mapped`, it means `rows` after the map to be scored.
    An evaluator holds only row positions, so it is cheap to keep. Making one costs a copy to the device.
    """

    def __init__(
        self, source: Sample, target: MappedTarget, overlap: Overlap, source_held_out: slice, target_held_out: slice
    ) -> None:
        self.rows = source.rows[source_held_out]
        self._source, self._target, self._overlap = source, target, overlap
        self._source_held_out, self._target_held_out = source_held_out, target_held_out
        self._raw_neighbours: dict[int, Tensor] = {}
        searches, transfer_tests = {}, {}
        for column, classes in enumerate(target.classes):
            labels = source.host_labels[source_held_out, column]
            if search := RetrievalEval.of(labels, self._gallery_labels(column), LEAST_ROWS):
                searches[column] = search
            if test := ProbeTest.of(labels, classes, LEAST_ROWS):
                transfer_tests[column] = test
        self._searches, self._transfer_tests = to_device((searches, transfer_tests), self.rows.device)

    def _gallery_labels(self, column: int) -> np.ndarray:
        """Return the target's labels, with UNKNOWN for each row that could have influenced the fit.

        A map can memorise the target's training rows, labels and all, so the gallery is the held-out rows. A training
        row may join it if the only source row with its label is held out, since nothing was then drawn toward it.
        """
        source_labels, target_labels = (sample.host_labels[:, column] for sample in (self._source, self._target.sample))
        _, label_indices, counts = np.unique(source_labels, return_inverse=True, return_counts=True)
        never_fitted = source_labels[self._source_held_out][counts[label_indices[self._source_held_out]] == 1]
        in_gallery = np.isin(target_labels, never_fitted)
        in_gallery[self._target_held_out] = True
        return np.where(in_gallery, target_labels, UNKNOWN)

    def against(self, target: MappedTarget) -> "PairEvaluator":
        """Return an evaluator of the same rows against another mapping of the same target."""
        evaluator = copy.copy(self)
        evaluator._target = target
        return evaluator

    @property
    def has_labels(self) -> bool:
        """Whether any label column has enough rows to give a score."""
        return bool(self._searches or self._transfer_tests)

    def retrievals(self, mapped: Tensor, csls: bool = False, tested: bool = False) -> list[Retrieval]:
        """Return the retrieval for each label column that has enough rows. See `RetrievalEval.retrieve`."""
        return retrieve_each(list(self._searches.values()), mapped, self._target.rows, csls, tested)

    def measured_retrievals(self, mapped: Tensor, tested: bool) -> tuple[list[Retrieval], list[SearchPrecision]]:
        """Return `retrievals`, and the precision of each with what its interval needs, from one search for both."""
        retrievals, precisions, target_rows = [], [], self._target.rows
        searches = list(self._searches.values())
        depth = max([RANKS_READ, *(search.depth(tested) for search in searches)])
        for search, ranked in zip(searches, rank_each(searches, mapped, target_rows, depth), strict=True):
            retrievals.append(search.score(ranked, tested))
            precisions.append(ranking_precision(search, ranked, len(mapped), len(target_rows)))
        return retrievals, precisions

    def precision_within(self) -> Estimate | None:
        """Return the precision of the same queries among the source's other raw rows, as many as the gallery has."""
        searches = []
        for column in self._searches:
            gallery_labels, own_labels = self._gallery_labels(column), self._source.host_labels[:, column].copy()
            labels = own_labels[self._source_held_out]
            labels = np.where(np.isin(labels, gallery_labels), labels, UNKNOWN)
            own_labels[self._source_held_out] = UNKNOWN
            own_labels = first_labels(own_labels, int((gallery_labels != UNKNOWN).sum()))
            searches.append(RetrievalEval.of(labels, own_labels, LEAST_ROWS))
        if not all(searches):  # A mean over other columns could not be set beside the search of the target.
            return None
        on_device = list(filter(None, to_device(searches, self.rows.device)))
        return average_estimates([found.precision for found in retrieve_each(on_device, self.rows, self._source.rows)])

    def label_scores(self, mapped: Tensor, retrievals: Sequence[Retrieval] | None = None) -> Scores:
        """Return precision and transfer, averaged over the label columns. Pass `retrievals` if they are at hand."""
        retrievals = self.retrievals(mapped) if retrievals is None else retrievals
        aucs = [test.auc(mapped, self._target.label_probes[column]) for column, test in self._transfer_tests.items()]
        return Scores(
            precision=average_estimates([retrieval.precision for retrieval in retrievals]),
            chance=sum(retrieval.chance for retrieval in retrievals) / max(len(retrievals), 1),
            transfer=average_estimates(aucs),
        )

    @cached_property
    def _pair_search(self) -> PairSearch | None:
        search = PairSearch.of(self._source, self._target.sample, self._source_held_out)
        return search if search and len(search.rows) >= LEAST_ROWS else None

    @property
    def has_pairs(self) -> bool:
        """Whether enough of `rows` have a known partner to give a score."""
        return self._pair_search is not None

    def pair_mrr(self, source_map: RowMap) -> Estimate | None:
        """Return the mean reciprocal rank of the known partners of `rows`, among all of the target's rows."""
        search = self._pair_search
        return search.retrieve(source_map(search.rows), self._target.rows).reciprocal_rank if search else None

    def neighbours(self, mapped: Tensor) -> Estimate | None:
        """Return the share of each row's nearest source rows that it keeps. `mapped` may be only the first rows."""
        count = len(mapped)
        if count < LEAST_GALLERY_ROWS:
            return None
        if count not in self._raw_neighbours:
            self._raw_neighbours[count] = own_neighbours(normalize(self.rows[:count], dim=1))
        raw = self._raw_neighbours[count]
        return Estimate.over_rows(
            share_kept(raw, raw if mapped is self.rows else own_neighbours(normalize(mapped, dim=1)))
        )

    def counterparts(self, before: Tensor, after: Tensor) -> Estimate | None:
        """Return the share of rows that keep their nearest target row between two mappings of `rows`."""
        return self.stability(before, after, k=1)

    def stability(self, first: Tensor, second: Tensor, k: int = K) -> Estimate | None:
        """Return the share of each row's `k` nearest target rows that is the same under two mappings of `rows`."""
        if len(first) < LEAST_ROWS:
            return None
        if second is first:
            return Estimate.over_rows(first.new_ones(len(first)))
        gallery = self._target.rows[: STABILITY_GALLERY_ROWS if k > 1 else None]  # A counterpart may be any row.
        first_hits, second_hits = nearest(torch.cat([first, second]), gallery, k)[1].chunk(2)
        return Estimate.over_rows((first_hits[:, :, None] == second_hits[:, None, :]).any(2).float().mean(1))

    def probe_inputs(self, mapped: Tensor, source_map: RowMap | None = None) -> ProbePair | None:
        """Return (source, target) inputs for the domain probes, or None if either has too few rows.

        The MLP probe needs `source_map`, to map more rows. Without it, the inputs are for the linear probe alone.
        """
        source_folds, target_folds = self._probe_folds
        if not (source_folds and target_folds):
            return None
        source_training = target_training = None
        if source_map is not None:
            source_training = source_map(self._source.rows[self._source.training][:MLP_ROWS])
            target_training = self._target.rows[self._target.sample.training][:MLP_ROWS]
        return (
            ProbeInputs(source_folds, mapped, source_training),
            ProbeInputs(target_folds, self._target.rows[self._target_held_out], target_training),
        )

    @cached_property
    def _probe_folds(self) -> list[ProbeFolds | None]:
        """The rows are weighted by the overlap, so that a difference in the mix of labels counts for less."""
        source, target = self._overlap.source, self._overlap.target
        weights = [
            (source[self._source_held_out], source[self._source.training][:MLP_ROWS]),
            (target[self._target_held_out], target[self._target.sample.training][:MLP_ROWS]),
        ]
        folds = [ProbeFolds.of(held_out, training, LEAST_ROWS) for held_out, training in to_host(weights)]
        return to_device(folds, self.rows.device)

    def kept_aucs(self, mapped: Tensor) -> list[Estimate]:
        """Return the AUCs of one label probe for both domains' held-out rows, for each label column and fold.

        Their mean is the UCAN paper's AUC of the retained feature F1 (section V).
        """
        rows = torch.cat([mapped, self._target.rows[self._target_held_out]])
        return [test.auc(rows, probe.fit(rows)) for probe, test in self._kept_folds]

    @cached_property
    def _kept_folds(self) -> list[tuple[LabelProbe, ProbeTest]]:
        source_labels = self._source.host_labels[self._source_held_out]
        labels = np.concatenate([source_labels, self._target.sample.host_labels[self._target_held_out]])
        return to_device([fold for column in labels.T for fold in two_fold_probes(column)], self.rows.device)


def with_domain_aucs(all_scores: Sequence[Scores], probe_inputs: Iterable[ProbePair | None]) -> list[Scores]:
    """Return the scores on the host, with `domain_auc` filled in where there are inputs. The probes train stacked."""
    aucs = probe_domains(probe_inputs)
    return [replace(scores, domain_auc=auc) for scores, auc in zip(to_host(list(all_scores)), aucs, strict=True)]
