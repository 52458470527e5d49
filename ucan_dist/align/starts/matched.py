"""Choosing the start of a source that has known pairs.

Such a source first gets the start that it would have had without its pairs, here called its ordinary start. Maps that
are fitted on the pairs then compete with that on the validation pairs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ucan_dist.align.model import DomainMap
from ucan_dist.align.space.folding import after_affine
from ucan_dist.align.starts.from_pairs import PairedFit, PrincipalRows
from ucan_dist.align.starts.other_widths import choose_at_any_width
from ucan_dist.align.starts.start import Start
from ucan_dist.align.starts.weighted_target import WeightedTarget
from ucan_dist.config import Align
from ucan_dist.data.split import Sample
from ucan_dist.device import seeded, to_host
from ucan_dist.evaluate.estimate import SIGNIFICANT_Z
from ucan_dist.evaluate.matched import PairRetrieval, PairSearch
from ucan_dist.evaluate.overlap import Overlap, overlap_by_labels
from ucan_dist.evaluate.pair import LEAST_ROWS, PairEvaluator
from ucan_dist.evaluate.selection import choose
from ucan_dist.numerics.decompositions import pseudo_inverse
from ucan_dist.numerics.low_rank import Matrix
from ucan_dist.numerics.neighbours import nearest
from ucan_dist.numerics.principal import MOST_EXACT_RANK, MOST_SPREAD_ROWS
from ucan_dist.numerics.procrustes import TESTED_PAIRS, pairs_agree, shared_remainders
from ucan_dist.numerics.span import in_span

LEAST_PAIRS = 5
"""Fewer pairs have under ten cosines between them, which cannot show that they are right."""
SIGNIFICANCE_LEVEL = 0.01
"""The p-value under which an ordinary start finds partners better than chance, and so is worth building on."""
PRIOR_WEIGHTS = (4.0, 1.0, 0.25)
"""The ordinary start may count as this many pairs for each dimension."""
AMPLE_PAIRS = 16
"""From this many pairs for each dimension, self-learning is skipped. At ten it already gained nothing on texts."""
EXACT_COSINE = 0.9
"""If held-out pairs have a higher median cosine than this, the map is not sharpened. Two embedding models give 0.8."""
LEAST_ROWS_WITHOUT_PAIRS = 500
"""Fewer rows give principal axes that are mostly noise. Even 2,000 texts gave only half the nDCG of 4,500."""
CLOSENESS_ROWS = 2_000
"""The mean cosine of this many rows to their nearest target rows is known to about 0.003."""
LEAST_PAIRS_TO_TRAIN, MOST_MRR_TO_TRAIN = 50, 0.9
"""Training is tried by default only if this many validation pairs could show a gain, and the start leaves one."""
MOST_AXES = 3_072
"""The most principal axes of a final map. The widest common models have this many, and the cost is their cube."""


class _Recipe(NamedTuple):
    """One way to fit a map on pairs."""

    self_learning: bool = False
    prior_weight: float = 0
    details: bool = False
    """Whether the pairs alone are fitted by their details. Self-learning always ends with those."""


def choose_with_pairs(
    sources: Sequence[Sample], target: Sample, weighted: WeightedTarget, align: Align, search_rotations: bool
) -> list[Start]:
    """Return each source's start into the `weighted` target's space, whatever its width, and whether it has pairs."""
    notes = {source.domain: _why_not_matched(source, target, align) for source in sources}
    paired = [source for source in sources if notes[source.domain] is None]
    unpaired = [source for source in sources if notes[source.domain] is not None]
    width, forced = target.rows.shape[1], align.start == "matched"
    align = align.model_copy(update={"start": "auto"}) if forced else align
    # Without labels, the ordinary start of a source of another width could be no more than a guess.
    comparable = [source for source in paired if source.labels.shape[1] or source.rows.shape[1] == width]
    starts = choose_at_any_width(comparable, target, weighted, align, search_rotations=False)
    starts |= choose_at_any_width(unpaired, target, weighted, align, search_rotations)

    chooser = _MatchedChooser(target, weighted)
    for source in paired:
        starts[source.domain] = chooser.choose(source, starts.get(source.domain), forced)
    for source in unpaired:
        start = starts[source.domain]
        is_guess = (
            source.rows.shape[1] != width and (start.guarded or start.name == "searched") and align.start == "auto"
        )
        if is_guess and search_rotations and min(len(source.rows), len(target.rows)) >= LEAST_ROWS_WITHOUT_PAIRS:
            start = chooser.without_pairs(source, start, align.seed)
        starts[source.domain] = replace(start, note=notes[source.domain] or start.note)
    return [starts[source.domain] for source in sources]


def _why_not_matched(source: Sample, target: Sample, align: Align) -> str | None:
    """Return None if the source's pairs can be used. Otherwise return a sentence for its report, which may be empty."""
    if align.start not in ("auto", "matched"):
        return ""
    source_ends, target_ends = source.pairs_with(target, source.fitting)
    if len(source_ends) < LEAST_PAIRS:
        is_expected = len(source_ends) or align.start == "matched"
        return f"The start matched was not used, because it needs {LEAST_PAIRS} pairs to fit on." if is_expected else ""
    tested = torch.randperm(len(source_ends), generator=seeded(align.seed))[:TESTED_PAIRS].numpy()
    if align.start == "matched" or pairs_agree(source.rows[source_ends[tested]], target.rows[target_ends[tested]]):
        return None
    return "The pairs were not used, because rows that are alike do not clearly have partners that are alike."


class _MatchedChooser:
    """Fits and compares the maps of one source at a time, with what all sources share of the target."""

    def __init__(self, target: Sample, weighted: WeightedTarget) -> None:
        self._target, self._weighted = target, weighted

    @cached_property
    def _principal(self) -> PrincipalRows:
        return PrincipalRows(self._target)

    @cached_property
    def _to_raw(self) -> Matrix:
        """The matrix that takes directions in the aligned space back to the target's raw space."""
        return in_span(pseudo_inverse, self._weighted.target_map.matrix)

    def choose(self, source: Sample, ordinary: Start | None, forced: bool) -> Start:
        """Return the start matched, unless the `ordinary` one works, and held-out pairs show no gain over it.

        A start that labels vouch for is given up only for a significant gain.
        """
        if ordinary and ordinary.guarded and not self._finds_partners(source, ordinary.final):
            ordinary = None
        incumbent = None if forced else ordinary
        search = PairSearch.of(source, self._target, source.validation)
        if incumbent and (search is None or (len(search.rows) < LEAST_ROWS and not incumbent.guarded)):
            return incumbent

        principal = PrincipalRows(source)
        trial_fit = PairedFit(principal, self._principal, source.training)
        final_fit = PairedFit(principal, self._principal, source.fitting)
        recipes = _recipes(final_fit, has_prior=ordinary is not None)[: None if search else 1]
        trial_prior, final_prior = (ordinary.trial, ordinary.final) if ordinary else (None, None)
        crosses = [self._cross_covariance(trial_fit, recipe, trial_prior) for recipe in recipes]
        best, sharpen, trial_works = 0, True, False
        if search:
            maps = [self._weighted.carry(self._centred_map(trial_fit, cross, sharpen)) for cross in crosses]
            results = self._retrieve(search, maps + ([incumbent.trial] if incumbent else []))
            best = max(range(len(maps)), key=lambda index: float(results[index].margins.mean()))
            if incumbent and not _leads(results[best], results[-1], 1 if incumbent.guarded else SIGNIFICANT_Z):
                return replace(incumbent, paired=incumbent.paired or incumbent.guarded)
            sharpen = float(results[best].cosines.median()) < EXACT_COSINE
            trial_works = results[best].p_value < SIGNIFICANCE_LEVEL
        final_fit = self._on_more_axes(source) or final_fit
        final_cross = self._cross_covariance(final_fit, recipes[best], final_prior)
        if recipes[best].self_learning and trial_works:  # Two runs settle apart, and their mean is better.
            final_cross = (final_cross + final_fit.carried_over(trial_fit, crosses[best])) / 2
        trial_map = self._centred_map(trial_fit, crosses[best], sharpen)
        return self._with_label_weight(source, [trial_map, self._centred_map(final_fit, final_cross, sharpen)])

    def _on_more_axes(self, source: Sample) -> PairedFit | None:
        """Return a fit on more than the leading axes of wide rows, if their pairs agree beyond those too."""
        ends = source.pairs_with(self._target, source.fitting)
        if max(source.rows.shape[1], self._target.rows.shape[1]) <= MOST_EXACT_RANK:
            return None
        paired = [
            sample.rows[rows[:MOST_SPREAD_ROWS]] for sample, rows in zip((source, self._target), ends, strict=True)
        ]
        if shared_remainders(*(rows - rows.mean(0) for rows in paired)) is None:
            return None
        count = min(MOST_AXES, max(MOST_EXACT_RANK, len(ends[0])))
        return PairedFit(PrincipalRows(source, count), PrincipalRows(self._target, count), source.fitting)

    def without_pairs(self, source: Sample, ordinary: Start, seed: int) -> Start:
        """Return the start that self-learning reaches for a source of another width that has no useful label.

        It begins from the principal axes, and from the `ordinary` start if that is a searched rotation. The result that
        lies closer to the target wins. Nothing shows that it is right, but it can be no worse than a bare projection.
        """
        fit = PairedFit(PrincipalRows(source), self._principal, source.fitting, use_pairs=False)
        crosses = [fit.self_learn_without_pairs(seed)]
        if ordinary.name == "searched":
            crosses.append(self._cross_covariance(fit, _Recipe(True, PRIOR_WEIGHTS[0]), ordinary.final))
        maps = [self._weighted.carry(self._centred_map(fit, cross, sharpen=True)) for cross in crosses]
        rows, gallery = source.rows[source.fitting][:CLOSENESS_ROWS], self._weighted.mapped_target.rows
        found = max(maps, key=lambda candidate: float(nearest(candidate(rows), gallery, 1)[0].mean()))
        return Start("searched", found, found, Overlap.uniform(source, self._target), paired=True, guarded=True)

    def _cross_covariance(self, fit: PairedFit, recipe: _Recipe, prior_map: DomainMap | None) -> Tensor:
        cross = None
        if prior_map and recipe.prior_weight:
            prior = fit.of_map(lambda rows: prior_map(rows) @ self._to_raw)
            cross = fit.of_pairs + recipe.prior_weight * fit.width * prior
        if recipe.self_learning:
            return fit.self_learn(cross)
        return cross if cross is not None else fit.of_pair_details if recipe.details else fit.of_pairs

    def _centred_map(self, fit: PairedFit, cross: Tensor, sharpen: bool) -> DomainMap:
        """Return the map into the space of the centred target."""
        return after_affine(self._weighted.centring, *fit.affine_map(cross, sharpen))

    def _with_label_weight(self, source: Sample, centred_maps: Sequence[DomainMap]) -> Start:
        """Return the start for a trial map and a final one, with the label weight that suits labels and pairs."""
        target, weighted = self._target, self._weighted
        overlap = overlap_by_labels(source, target) or Overlap.uniform(source, target)
        evaluator = PairEvaluator(source, weighted.mapped_target, overlap, source.validation, target.validation)
        weights = weighted.weights_for(source)[::-1]  # The lightest comes first, and so wins a tie.
        weights = weights if evaluator.has_pairs and evaluator.has_labels else weights[:1]
        candidates = [weighted.finish(source, overlap, centred_maps, weight, recentre=False) for weight in weights]
        all_scores = to_host(
            [
                replace(evaluator.label_scores(trial(evaluator.rows)), pair_mrr=evaluator.pair_mrr(trial))
                for trial, _ in candidates
            ]
        )
        best = choose(all_scores) or 0
        (trial, final), mrr = candidates[best], all_scores[best].pair_mrr
        may_gain = mrr is not None and len(mrr.values) >= LEAST_PAIRS_TO_TRAIN and mrr.mean <= MOST_MRR_TO_TRAIN
        return Start("matched", trial, final, overlap, paired=True, guarded=not may_gain, label_weight=weights[best])

    def _finds_partners(self, source: Sample, domain_map: DomainMap) -> bool:
        """Return whether a map that saw no pair finds the partners of fitting rows better than chance."""
        search = PairSearch.of(source, self._target, source.fitting, TESTED_PAIRS)
        return search is not None and self._retrieve(search, [domain_map])[0].p_value < SIGNIFICANCE_LEVEL

    def _retrieve(self, search: PairSearch, maps: Sequence[DomainMap]) -> list[PairRetrieval]:
        gallery = self._weighted.mapped_target.rows
        return to_host([search.retrieve(domain_map(search.rows), gallery) for domain_map in maps])


def _recipes(fit: PairedFit, has_prior: bool) -> list[_Recipe]:
    """Return the recipes to compare. The first is the one to use if there are no validation pairs."""
    recipes = [_Recipe(prior_weight=weight) for weight in PRIOR_WEIGHTS if has_prior]
    if fit.pair_count < AMPLE_PAIRS * fit.width:
        recipes += [_Recipe(True, weight) for weight in (0, PRIOR_WEIGHTS[0]) if has_prior or not weight]
    return [*recipes, _Recipe(details=True), _Recipe()]


def _leads(rival: PairRetrieval, other: PairRetrieval, least_z: float) -> bool:
    """Return whether `rival` has the wider margins, by more than `least_z` standard errors. One query never does."""
    leads = rival.margins - other.margins
    return len(leads) > 1 and bool(leads.mean() > least_z * leads.std() / len(leads) ** 0.5)
