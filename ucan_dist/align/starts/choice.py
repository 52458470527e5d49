"""Choosing each source's start: by cross-validation where there are labels, and by other evidence where not.

docs/method.md describes each start, and says when it is a candidate.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from ucan_dist.align.starts.by_labels import choose_by_labels, choose_pulls, choose_weights
from ucan_dist.align.starts.candidate_fitting import CandidateFitter, FitRequest, Purpose
from ucan_dist.align.starts.candidates import ROTATING_STARTS, SourceState, can_search, list_candidates
from ucan_dist.align.starts.closed_form import count_anchors
from ucan_dist.align.starts.rotation_search import RotationResult, search_rotation
from ucan_dist.align.starts.start import Start
from ucan_dist.align.starts.target_geometry import TargetGeometry
from ucan_dist.align.starts.weighted_target import WeightedTarget
from ucan_dist.align.training.hyperparams import asks_for_hiding, asks_for_training
from ucan_dist.config import Align
from ucan_dist.data.split import UNKNOWN, Sample
from ucan_dist.evaluate.overlap import Overlap

LEAST_LABELS_TO_SHOW_HARM = 50
"""With fewer labelled validation rows, even a fall in precision of 0.15 can be within sampling error."""
SMALL_DOMAIN_ROWS, SMALL_DOMAIN_ANCHORS = 500, 8
"""If this many anchors show nothing in a domain this small, it lacks rows, and the rotation search would fail too."""
GUESSED = "The domain has too few rows for its rotation to stand out, so the rotation is a guess that may be wrong."


def choose_starts(
    sources: Sequence[Sample], target: Sample, weighted: WeightedTarget, align: Align, search_rotations: bool
) -> list[Start]:
    """Choose and fit each source's start. `search_rotations` allows the rotation search, by far the slowest.

    A start is fitted into the space of the centred target, and its label directions are then weighted.
    """
    fitter, geometry = CandidateFitter(target, weighted), TargetGeometry(target, weighted.centring)
    states = [list_candidates(source, geometry, align.start) for source in sources]
    choose_by_labels(fitter, states)
    for state in states:
        if state.forced and state.winner == "searched":
            state.rotation = _find_rotation(state, target, align.seed).matrix
        elif not (state.forced or state.labels_are_informative):
            _choose_without_labels(fitter, state, search_rotations, align.seed)
    choose_pulls(fitter, [state for state in states if state.compared and state.winner == "anchored"])
    choose_weights(fitter, states)
    starts = _finish(fitter, states, align)
    if not asks_for_hiding(align):
        return starts
    hiding = _finish(fitter, [_for_hiding(state, align) for state in states], align)
    return [replace(start, for_retrieval=other) for start, other in zip(hiding, starts, strict=True)]


def _choose_without_labels(fitter: CandidateFitter, state: SourceState, search_rotations: bool, seed: int) -> None:
    """Choose for a source whose labels are missing or show nothing. The row weights from its labels go too."""
    source, target = state.sample, fitter.target
    choice = state.label_free.choose(may_reshape=not state.paired)
    state.winner, state.overlap = choice.start, choice.overlap
    if not search_rotations or choice.same_space or state.paired or not can_search(source, target):
        return
    if len(source.rows) < SMALL_DOMAIN_ROWS and count_anchors(source, target) >= SMALL_DOMAIN_ANCHORS:
        return
    result = _find_rotation(state, target, seed)
    if not (result.stands_out or result.is_guess) or result.identity_stands_out:
        return

    uniform = Overlap.uniform(source, target)
    rotated = replace(state, overlap=uniform, rotation=result.matrix)
    (shifted_map,) = fitter.fit([FitRequest(state, state.winner, source.validation)], Purpose.TRIAL)
    (rotated_map,) = fitter.fit([FitRequest(rotated, "searched", source.validation)], Purpose.COMPARISON)
    if state.label_free.rotation_helps(rotated_map, shifted_map):
        state.candidates, state.rotation, state.overlap = ["searched", state.winner], result.matrix, uniform
        choose_by_labels(fitter, [state])  # Labels that showed nothing before may do so under the rotation.
        if result.is_guess and state.winner == "searched":
            state.note = " ".join(filter(None, [state.note, GUESSED]))
    else:
        state.paired, state.searched_in_vain = False, True


def _find_rotation(state: SourceState, target: Sample, seed: int) -> RotationResult:
    """Run the rotation search. Self-learning then refits its result on single rows."""
    result = search_rotation(state.sample, target, seed, state.label_free.lies_apart)
    state.paired = result.stands_out or result.identity_stands_out
    state.searched_in_vain = not state.paired
    return result


def _finish(fitter: CandidateFitter, states: Sequence[SourceState], align: Align) -> list[Start]:
    """Fit each source's winner for the search and for the final map, and weight its label directions."""
    is_scored = [_is_scored_on_validation(state, align) for state in states]
    trial_requests = [FitRequest(state, state.winner, state.sample.validation) for state in compress(states, is_scored)]
    trial_maps = iter(fitter.fit(trial_requests, Purpose.TRIAL))
    final_maps = fitter.fit([FitRequest(state, state.winner, None) for state in states], Purpose.FINAL)
    starts = []
    for state, has_trial, final_map in zip(states, is_scored, final_maps, strict=True):
        maps = [next(trial_maps) if has_trial else final_map, final_map]
        if state.winner == "centre" and not (state.labels_are_informative or state.forced):
            maps = list(map(state.label_free.recentred, maps, (state.sample.validation, None)))
        recentre = state.labels_are_informative and state.winner != "none"
        trial, final = fitter.weighted.finish(state.sample, state.overlap, maps, state.label_weight, recentre)
        starts.append(
            Start(
                name="anchored" if state.winner == "reshaped" else state.winner,
                trial=trial,
                final=final,
                overlap=state.overlap,
                paired=state.paired or state.winner == "self-learned",
                searched_in_vain=state.searched_in_vain,
                guarded=_needs_guard(state),
                note=state.note,
                pull=state.pull if state.winner == "anchored" else None,
                label_weight=state.label_weight,
            )
        )
    return starts


def _for_hiding(state: SourceState, align: Align) -> SourceState:
    """Return the state with the start that training best hides the domain from: one that matches the covariances.

    A source's own label weighting is left out, because it adds a trace of the domain that training cannot remove.
    """
    winner = "reshaped" if state.winner == "anchored" else state.winner
    if align.max_domain_auc is not None and winner in ("none", "centre", "overlap") and "transport" in state.candidates:
        winner = "transport"
    return replace(state, winner=winner, label_weight=state.label_weight if align.label_weight else 0)


def _is_scored_on_validation(state: SourceState, align: Align) -> bool:
    """Return whether labels, pairs or a search will score the start on validation rows, so it needs a fit without."""
    has_evidence = state.sample.labels.shape[1] > 0 or state.sample.links is not None
    return has_evidence or asks_for_training(align) or not _needs_guard(state)


def _needs_guard(state: SourceState) -> bool:
    """Return `Start.guarded`. A rotated domain is exempt: its raw neighbours in the target meant nothing."""
    labelled_rows = int((state.sample.host_labels[state.sample.validation] != UNKNOWN).any(1).sum())
    labels_can_show_harm = state.labels_are_informative and labelled_rows >= LEAST_LABELS_TO_SHOW_HARM
    return state.winner not in (*ROTATING_STARTS, "reshaped") and not labels_can_show_harm
