"""Fitting candidate starts by name, many sources and folds at a time."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts.candidates import SourceState
from ucan_dist.align.starts.closed_form import MomentCache, StartFitter, WeightedPair
from ucan_dist.align.starts.label_free import REFINING_STARTS
from ucan_dist.align.starts.matching import self_learn
from ucan_dist.align.starts.target_geometry import centred_rows
from ucan_dist.align.starts.weighted_target import WeightedTarget
from ucan_dist.data.split import Sample
from ucan_dist.numerics.low_rank import Matrix
from ucan_dist.numerics.span import stack

MATCH_ROWS = (2_500, 6_000, 14_000)
"""Self-learning matches this many rows of highest weight, in turn. The first stages are cheap and have the most
reliable rows. The last costs most, so only the final map gets it."""


class FitRequest(NamedTuple):
    """A start to fit for a source. `held_out` is as in `WeightedPair.from_overlap`."""

    source: SourceState
    start: str
    held_out: slice | None


class Purpose(Enum):
    """What a start is being fitted for. Each purpose gets a more thorough fit than the one before."""

    COMPARISON = auto()
    TRIAL = auto()
    FINAL = auto()


class CandidateFitter:
    """Fits starts into the space of the centred target. All the sources share one, and with it the target's moments."""

    def __init__(self, target: Sample, weighted: WeightedTarget) -> None:
        self.target, self.weighted, self._target_map = target, weighted, weighted.centring
        self._moment_cache: MomentCache = {}

    def fit(self, requests: Sequence[FitRequest], purpose: Purpose) -> list[DomainMap]:
        """Return a map for each request. All the requests for one kind of start are fitted as one stack."""
        maps = [self._target_map] * len(requests)  # The start "none" is the target's own map.
        for name in {request.start for request in requests} - {"none"}:
            named = {index: request for index, request in enumerate(requests) if request.start == name}
            for index, fitted in zip(named, self._fit_stack(name, list(named.values()), purpose), strict=True):
                maps[index] = fitted
        return maps

    def _fit_stack(self, name: str, requests: Sequence[FitRequest], purpose: Purpose) -> list[DomainMap]:
        if name in REFINING_STARTS:
            return [state.label_free.refine(name, held_out) for state, _, held_out in requests]
        pairs = [
            WeightedPair.from_overlap(state.sample, self.target, state.overlap, held_out)
            for state, _, held_out in requests
        ]
        fitter = StartFitter(pairs, self._target_map, self._moment_cache)
        if name in ("centre", "overlap"):  # They differ only in their row weights.
            return fitter.centre()
        if name == "transport":
            return fitter.transport()
        if name == "anchored":
            return fitter.anchored([state.pull for state, _, _ in requests])
        if name == "reshaped":
            return fitter.reshaped()
        if name == "self-learned":
            covariances = [
                self._self_learn(pair.source, anchored.matrix, purpose)
                for pair, anchored in zip(pairs, fitter.reshaped(shape_steps=0), strict=True)
            ]
            return fitter.from_matches(stack(covariances), fitter.anchor_cross_covariance())

        covariances = []
        for state, _, _ in requests:
            assert state.rotation is not None, "the start 'searched' is fitted only after the rotation search"
            source = state.sample if purpose is Purpose.FINAL else _without_validation(state.sample)
            covariances.append(self._self_learn(source, state.rotation, purpose))
        return fitter.from_matches(stack(covariances))

    def _self_learn(self, source: Sample, matrix: Matrix, purpose: Purpose) -> Matrix:
        """Return the cross-covariance (d, d) of the rows that self-learning matches, starting from `matrix`."""
        counts = MATCH_ROWS if purpose is Purpose.FINAL else MATCH_ROWS[:-1]
        stages = [(centred_rows(source, count), centred_rows(self.target, count)) for count in counts]
        return self_learn(stages, matrix)


def _without_validation(sample: Sample) -> Sample:
    """Return the sample with its validation rows counted as test rows, so that its fitting rows exclude them."""
    return replace(sample, test_rows=sample.training.start, validation_rows=0)
