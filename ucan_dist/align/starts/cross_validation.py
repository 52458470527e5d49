"""Scoring a source's candidate starts by cross-validation on its labels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts.closed_form import WeightedPair
from ucan_dist.align.starts.weighted_target import WeightedTarget
from ucan_dist.data.split import Sample
from ucan_dist.device import to_host
from ucan_dist.evaluate.overlap import Overlap
from ucan_dist.evaluate.pair import PairEvaluator, Scores
from ucan_dist.evaluate.probes import ProbePair, probe_domains
from ucan_dist.evaluate.retrieval import Retrieval
from ucan_dist.evaluate.selection import does_harm

MOST_FOLDS, ENOUGH_QUERIES = 5, 1_500
"""Folds are added until they hold 1,500 rows, which give a share to about 0.013. Each costs a fit of every start."""
STRUCTURE_ROWS = 300
"""Neighbours and stability are measured on this many rows. They vary little between rows, so few are needed."""


@dataclass(frozen=True)
class Candidate:
    """A start as it was fitted for each of a validator's folds, and the label weight to give it."""

    validator: "CrossValidator"
    fold_maps: Sequence[DomainMap]
    weight: float = 0
    scores: Scores | None = None
    """Its scores without the domain probe, if it has been cross-validated already."""

    def with_weight(self, weight: float) -> "Candidate":
        """Return the same start with this label weight."""
        return self if weight == self.weight else Candidate(self.validator, self.fold_maps, weight)


class CrossValidator:
    """One source's folds, and the search of the target's validation rows that its starts are scored by.

    `paired` says that rows have counterparts in the target, which weighting must then not part them from.
    """

    def __init__(self, source: Sample, target: WeightedTarget, overlap: Overlap, paired: bool) -> None:
        self._source, self._target, self._paired, self.folds = source, target, paired, _folds(source)
        # A single fold is all of the validation rows, which may be more than are needed as queries.
        self._scored = [slice(fold.start, min(fold.stop, fold.start + ENOUGH_QUERIES)) for fold in self.folds]
        all_folds = slice(self._scored[0].start, self._scored[-1].stop) if self.folds else slice(0)
        mapped_target = target.mapped_target
        self.evaluator = PairEvaluator(source, mapped_target, overlap, all_folds, mapped_target.sample.validation)
        folds = self.folds if self.evaluator.has_labels else []
        self._weighers = target.weighers(
            [WeightedPair.from_overlap(source, mapped_target.sample, overlap, fold) for fold in folds]
        )

    def queue(
        self, candidate: Candidate, tested: bool, probed: bool
    ) -> tuple[Scores, list[Retrieval], ProbePair | None]:
        """Return a candidate's scores while they are still on the device, and what its domain probe needs."""
        starts, evaluator = candidate.fold_maps, self.evaluator
        maps = [weigh(start, candidate.weight) for weigh, start in zip(self._weighers, starts, strict=True)]
        out_of_fold = torch.cat([fit(self._source.rows[fold]) for fit, fold in zip(maps, self._scored, strict=True)])
        retrievals, rows = evaluator.retrievals(out_of_fold, tested=tested), evaluator.rows[:STRUCTURE_ROWS]
        first, *second = (fit(rows) for fit in maps[:2])
        scores = replace(
            evaluator.label_scores(out_of_fold, retrievals),
            neighbours=evaluator.neighbours(first),
            stability=evaluator.stability(first, second[0]) if second else None,
        )
        if self._paired and candidate.weight:
            scores = replace(scores, counterparts=evaluator.counterparts(self._target.carry(starts[0])(rows), first))
        return scores, retrievals, evaluator.probe_inputs(out_of_fold) if probed else None


def cross_validate(
    candidates: Sequence[Candidate], tested: Sequence[bool] = (), probed: bool = False
) -> list[tuple[Scores, list[Retrieval]]]:
    """Return each candidate's scores and retrievals. The candidates of many sources wait for the device only once.

    `tested` says of each candidate whether to test its retrievals against chance, which costs more than the rest of
    its scores. With `probed`, the scores include the linear domain probe.
    """
    queued: list[tuple[Scores, list[Retrieval]]] = []

    def probe_inputs() -> Iterator[ProbePair | None]:  # The probes take their rows a stack at a time, to bound memory.
        for candidate, is_tested in zip(candidates, tested or [False] * len(candidates), strict=True):
            scores, retrievals, inputs = candidate.validator.queue(candidate, is_tested, probed)
            queued.append((scores, retrievals))
            yield inputs

    aucs = probe_domains(probe_inputs())
    return [
        (replace(scores, domain_auc=auc, may_harm=does_harm(scores)), retrievals)
        for (scores, retrievals), auc in zip(to_host(queued), aucs, strict=True)
    ]


def _folds(source: Sample) -> list[slice]:
    """Return the folds for cross-validation: the validation rows if they are enough, or else runs of fitting rows."""
    fold_size = source.validation_rows
    if fold_size < ENOUGH_QUERIES:
        fold_size = max(fold_size, (len(source.rows) - source.test_rows) // MOST_FOLDS)
    fold_count = min(MOST_FOLDS, math.ceil(ENOUGH_QUERIES / fold_size)) if fold_size else 0
    firsts = (source.test_rows + fold * fold_size for fold in range(fold_count))
    return [slice(first, first + fold_size) for first in firsts]
