"""Choosing a source's start, its pull and its label weight by how well they retrieve the labels of held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ucan_dist.align.starts.candidate_fitting import CandidateFitter, FitRequest, Purpose
from ucan_dist.align.starts.candidates import (
    PULLS,
    ROTATING_STARTS,
    SourceState,
)
from ucan_dist.align.starts.cross_validation import Candidate, CrossValidator, cross_validate
from ucan_dist.align.starts.weighted_target import WeightedTarget
from ucan_dist.evaluate.label_probes import is_above_chance
from ucan_dist.evaluate.pair import Scores
from ucan_dist.evaluate.selection import choose, clearly_beats, does_harm

SIGNIFICANCE_LEVEL = 0.01
"""The p-value under which a start is better than chance. The verdict tests the result again, and more strictly."""
MOST_CHANCE = 0.95
"""A label that nearly every target row has too, such as a placeholder, says nothing about where a row belongs."""


@dataclass
class _Entry:
    """One of a source's candidate starts, and what cross-validation has shown of it."""

    name: str
    candidate: Candidate
    tested: bool = False
    """Whether its retrievals are tested against chance."""
    scores: Scores = field(default_factory=Scores)
    beats_chance: bool = False
    is_informative: bool = False
    """Whether the labels say anything about where the source's rows belong, under this start."""

    @property
    def is_ruled_out(self) -> bool:
        """Whether it may rotate the source any distance, and has failed to beat chance."""
        return self.name in ROTATING_STARTS and self.tested and not self.beats_chance


def choose_by_labels(fitter: CandidateFitter, states: Sequence[SourceState]) -> None:
    """Set each source's winner by its labels. If they show nothing, the winner is its first candidate."""
    labelled = []
    for state in states:
        state.winner = state.candidates[0]
        if not (state.forced and state.winner in ("searched", "self-learned")):
            validator = CrossValidator(state.sample, fitter.weighted, state.overlap, state.paired)
            if validator.evaluator.has_labels:
                labelled.append((state, validator))

    requests = [
        FitRequest(state, name, fold)
        for state, validator in labelled
        for name in state.candidates
        for fold in validator.folds
    ]
    maps = iter(fitter.fit(requests, Purpose.COMPARISON))  # They are taken in the order of the requests.
    entries: list[list[_Entry]] = []
    for state, validator in labelled:
        plain = {name: Candidate(validator, [next(maps) for _ in validator.folds]) for name in state.candidates}
        entries.append([_Entry(name, candidate) for name, candidate in plain.items()])
        # Faint labels may show only once they are weighted, and this start is the one that they usually choose.
        if "anchored" in plain and (weight := fitter.weighted.weights_for(state.sample)[0]):
            entries[-1].append(_Entry("anchored", plain["anchored"].with_weight(weight)))

    # The test against chance is costly. If the likeliest winner passes, its plain form and the shifts need none.
    for group in entries:
        likeliest = {entry.name: entry for entry in group if entry.name in ROTATING_STARTS}.values()
        for entry in likeliest or group:
            entry.tested = True
    _score([entry for group in entries for entry in group], fitter.weighted)
    in_doubt = [entry for group in entries for entry in group if not entry.tested and _is_in_doubt(entry, group)]
    for entry in in_doubt:
        entry.tested = True
    _score(in_doubt, fitter.weighted)

    for (state, _), group in zip(labelled, entries, strict=True):
        if _labels_show(group):
            usable = [entry for entry in group if state.forced or not entry.is_ruled_out]
            state.winner = _best_by_labels(
                state, [(entry.name, entry.candidate.weight, entry.scores) for entry in usable]
            )
            # The weighted start comes last, and is the one that the choice of a pull begins from.
            winner = next(entry for entry in reversed(group) if entry.name == state.winner)
            state.compared = replace(winner.candidate, scores=replace(winner.scores, domain_auc=None))
            state.labels_are_informative = True


def _score(entries: Sequence[_Entry], weighted: WeightedTarget) -> None:
    """Cross-validate the entries, and fill in what that shows."""
    results = cross_validate([entry.candidate for entry in entries], [entry.tested for entry in entries], probed=True)
    for entry, (scores, retrievals) in zip(entries, results, strict=True):
        p_values = [retrieval.p_value for retrieval in retrievals if entry.tested]
        entry.scores = scores
        entry.beats_chance = any(p_value is not None and p_value < SIGNIFICANCE_LEVEL for p_value in p_values)
        # If most labels are null, too few rows are left to search, and the target's classifier shows more.
        entry.beats_chance |= bool(entry.candidate.weight) and is_above_chance(scores.transfer) and weighted.labels_show
        # A source with a single label has no p-value, but the label does say where in the target it belongs.
        entry.is_informative = entry.beats_chance or (None in p_values and scores.chance < MOST_CHANCE)


def _is_in_doubt(entry: _Entry, group: Sequence[_Entry]) -> bool:
    """Return whether the first tests leave open if the labels show anything, or if this kind of start may be used."""
    return not _labels_show(group) or any(other.is_ruled_out for other in group if other.name == entry.name)


def _labels_show(entries: Sequence[_Entry]) -> bool:
    return any(entry.is_informative for entry in entries)


def choose_pulls(fitter: CandidateFitter, states: Sequence[SourceState]) -> None:
    """Set the pull of each source's anchored rotation, by cross-validation at its default label weight."""
    compared = [(state, state.compared) for state in states if state.compared]
    requests = [
        FitRequest(replace(state, pull=pull), "anchored", fold)
        for state, winner in compared
        for pull in PULLS[1:]
        for fold in winner.validator.folds
    ]
    maps, groups = iter(fitter.fit(requests, Purpose.COMPARISON)), []
    for state, winner in compared:
        first = winner.with_weight(fitter.weighted.weights_for(state.sample)[0])
        others = (Candidate(first.validator, [next(maps) for _ in first.fold_maps], first.weight) for _ in PULLS[1:])
        groups.append([first, *others])
    for (state, _), (index, best) in zip(compared, _best_of_each(groups), strict=True):
        state.pull, state.compared = PULLS[index], best


def choose_weights(fitter: CandidateFitter, states: Sequence[SourceState]) -> None:
    """Set the weight of each source's label directions, by cross-validation if labels chose its start."""
    compared, groups = [], []
    for state in states:
        weights = fitter.weighted.weights_for(state.sample)
        state.label_weight = weights[-1]
        if state.compared and len(weights) > 1:
            compared.append(state)
            groups.append([state.compared.with_weight(weight) for weight in weights])
    for state, (_, best) in zip(compared, _best_of_each(groups), strict=True):
        state.label_weight = best.weight


def _best_by_labels(state: SourceState, usable: Sequence[tuple[str, float, Scores]]) -> str:
    """Return the best start, given each one's name, label weight and scores in order of preference.

    If labels cannot part `centre` and `none`, the rows decide.
    """
    plain = {name: scores for name, weight, scores in usable if not weight}
    if {"self-learned", "anchored"} <= plain.keys():
        # The test is on the anchors' own kind of label, which favours anchored, so that must lead clearly.
        loser = "self-learned" if clearly_beats(plain["anchored"], plain["self-learned"]) else "anchored"
        usable = [entry for entry in usable if entry[0] != loser or entry[1]]
    usable = sorted(usable, key=lambda entry: not entry[1])  # With labels that show, a weighted start is the default.
    unaligned = plain["none"].precision if "none" in plain else None
    names = [name for name, _, _ in usable]
    checked = [replace(scores, may_harm=does_harm(scores, unaligned)) for _, _, scores in usable]
    best = names[choose(checked) or 0]
    if best == "centre" and "none" in names:
        centre, none = names.index("centre"), names.index("none")
        checked[centre], checked[none] = checked[none], checked[centre]
        if choose(checked) == centre:
            return state.label_free.plain_shift()
    return best


def _best_of_each(groups: Sequence[Sequence[Candidate]]) -> list[tuple[int, Candidate]]:
    """Return the index of each group's best candidate, or 0 if all may do harm, and that candidate with its scores."""
    results = iter(cross_validate([candidate for group in groups for candidate in group if not candidate.scores]))
    winners = []
    for group in groups:
        scores = [candidate.scores or next(results)[0] for candidate in group]
        best = choose(scores) or 0
        winners.append((best, replace(group[best], scores=scores[best])))
    return winners
