"""Measuring finished maps, or the raw vectors, on test rows. These are the figures in the report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from torch import Tensor

from ucan_dist.data.split import Sample
from ucan_dist.device import to_host
from ucan_dist.evaluate.estimate import Estimate
from ucan_dist.evaluate.gain import SearchPrecision, precision_gain
from ucan_dist.evaluate.overlap import Overlap, overlap_by_labels
from ucan_dist.evaluate.pair import MappedTarget, PairEvaluator, RowMap, Scores
from ucan_dist.evaluate.probes import ProbePair, probe_domains
from ucan_dist.evaluate.retrieval import Retrieval
from ucan_dist.records import Figures, Gain

LEAST_KEPT_AUC_SHARE = 0.9
"""The UCAN paper gives no ratio for a map that lowers the kept AUC by more than 10% (section V.B)."""
MOST_QUEUED_SOURCES = 64
"""Results are fetched after this many sources. Each leaves about 1 MB for each label column until then."""


@dataclass(frozen=True)
class Assessment:
    """What one source's test rows show under one mapping: the evidence for its figures and its verdict."""

    scores: Scores
    retrievals: list[Retrieval]
    """One for each label column that has enough test rows. The raw vectors get no verdict, so theirs are not tested."""
    precisions: list[SearchPrecision]
    """One for each of `retrievals`."""
    kept_aucs: list[Estimate]
    within: Estimate | None
    """The precision of a search within the source itself. It is measured once, beside the aligned vectors."""

    def gain(self, raw: "Assessment | None") -> Gain | None:
        """Return the gain in precision over the `raw` vectors, or None without labels."""
        return precision_gain(self.precisions, raw.precisions if raw else [], _mean(self.within))

    def figures(self, raw: Figures | None = None) -> Figures:
        """Return the report's figures, rounded to four decimals. Those that could not be measured are left unset.

        Pass the `raw` vectors' figures, so that the ratio can be left out where the kept AUC fell too far.
        """
        scores = self.scores
        kept_auc = fmean(auc.mean for auc in self.kept_aucs) if self.kept_aucs else None
        figures = {
            "transfer": _mean(scores.transfer),
            "precision": _mean(scores.precision),
            "neighbours": _mean(scores.neighbours),
            "kept_auc": kept_auc,
        }
        if scores.domain_auc:
            figures["linear_auc"], figures["nonlinear_auc"] = scores.domain_auc.linear, scores.domain_auc.nonlinear
            if kept_auc and kept_auc >= LEAST_KEPT_AUC_SHARE * ((raw.kept_auc if raw else None) or 0):
                figures["ratio"] = kept_auc / max(scores.domain_auc.linear, 0.5)  # An AUC under 0.5 is only noise.
        if self.retrievals:
            figures["chance"] = scores.chance
            for index, name in enumerate(("p_at_1", "p_at_5", "p_at_10")):
                figures[name] = fmean(float(retrieval.hit_rates[index]) for retrieval in self.retrievals)
        return Figures(**{name: round(value, 4) for name, value in figures.items() if value is not None})


def assess(
    sources: Sequence[Sample], target: Sample, maps: Mapping[str, RowMap]
) -> Iterator[tuple[Assessment | None, Assessment]]:
    """Assess each source's raw vectors, and then its vectors under `maps`, which include the target's.

    Raw vectors of another width than the target's cannot be compared with it, and get None. Without labels the probes
    see all rows alike, so a difference in mix shows in their figures.
    """
    raw_target, mapped_target = MappedTarget(target, _identity), MappedTarget(target, maps[target.domain])
    for first in range(0, len(sources), MOST_QUEUED_SOURCES):
        yield from _assess_stack(sources[first : first + MOST_QUEUED_SOURCES], raw_target, mapped_target, maps)


def _assess_stack(
    sources: Sequence[Sample], raw_target: MappedTarget, mapped_target: MappedTarget, maps: Mapping[str, RowMap]
) -> list[tuple[Assessment | None, Assessment]]:
    target = raw_target.sample
    queued: dict[tuple[str, bool], Assessment] = {}

    def queue(source: Sample, evaluator: PairEvaluator, is_aligned: bool) -> ProbePair | None:
        source_map = maps[source.domain] if is_aligned else _identity
        mapped = source_map(evaluator.rows)
        retrievals, precisions = evaluator.measured_retrievals(mapped, tested=is_aligned)
        scores = evaluator.label_scores(mapped, retrievals)
        scores = replace(scores, neighbours=evaluator.neighbours(mapped))
        queued[source.domain, is_aligned] = Assessment(
            scores=scores,
            retrievals=retrievals,
            precisions=precisions,
            kept_aucs=evaluator.kept_aucs(mapped) if len(mapped) else [],
            within=evaluator.precision_within() if is_aligned else None,
        )
        return evaluator.probe_inputs(mapped, source_map)

    def queue_all() -> Iterator[ProbePair | None]:
        """Queue one source at a time, so that its mapped rows are freed once its probes have run."""
        for source in sources:
            overlap = overlap_by_labels(source, target) or Overlap.uniform(source, target)
            evaluator = PairEvaluator(source, mapped_target, overlap, source.test, target.test)
            yield queue(source, evaluator, is_aligned=True)
            if source.rows.shape[1] == target.rows.shape[1]:
                yield queue(source, evaluator.against(raw_target), is_aligned=False)

    aucs = probe_domains(queue_all())
    assessments = {
        key: replace(assessment, scores=replace(assessment.scores, domain_auc=auc))
        for (key, assessment), auc in zip(to_host(queued).items(), aucs, strict=True)
    }
    return [(assessments.get((source.domain, False)), assessments[source.domain, True]) for source in sources]


def _mean(estimate: Estimate | None) -> float | None:
    return estimate.mean if estimate else None


def _identity(rows: Tensor) -> Tensor:
    return rows
