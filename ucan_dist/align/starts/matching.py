"""Self-learning: match rows across domains under a map, refit the map on the matches, and repeat.

This is the refinement step of Conneau et al. (2018), repeated until it converges.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.device import fast_dtype, seeded
from ucan_dist.numerics.linalg import nearest_rotation
from ucan_dist.numerics.low_rank import LowRank, Matrix, dense, is_wide
from ucan_dist.numerics.neighbours import hub_penalty, nearest
from ucan_dist.numerics.principal import MOST_EXACT_RANK, principal_axes

MOST_STEPS = 20
"""The cap on the steps in one stage, which bounds the time spent on a map that keeps improving slowly."""
LEAST_MATCH_GROWTH = 1.005
"""A stage has converged once a step adds under 0.5% to the number of matches."""
COUNTERPART_GAP_RATIO = 0.87
"""Translated sentences measure under 0.8, and domains whose rows have no counterparts 0.95 or more."""
COUNTERPART_QUERIES = 1_000
"""This many source rows are tested for counterparts, which gives the mean gap to about 2%."""
NULL_FLIPS, NULL_QUERIES = 3, 334
"""The gap without counterparts is averaged over this many random reflections. Each takes its own part of the queries,
so that together they cost one search."""
FLIPPED_AXES = 256
"""Of very wide rows, only this many principal axes are flipped. The weaker ones hardly decide which row is nearest."""


def mutual_matches(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions in `source` and in `target` of the rows that are each other's nearest by CSLS."""
    dtype = fast_dtype(source.device)
    source, target = normalize(source, dim=1).to(dtype), normalize(target, dim=1).to(dtype)
    nearest_target = nearest(source, target, 1, hub_penalty(target, source).to(dtype))[1][:, 0]
    nearest_source = nearest(target, source, 1, hub_penalty(source, target).to(dtype))[1][:, 0]
    mutual = (nearest_source[nearest_target] == torch.arange(len(source), device=source.device)).nonzero()[:, 0]
    return mutual, nearest_target[mutual]


def have_counterparts(source: Tensor, target: Tensor) -> bool:
    """Return whether centred unit `source` rows have counterparts in `target` as they are, with no rotation.

    Flipping principal axes at random keeps the shape of the source's distribution, and parts every row from its
    counterpart. If there were counterparts, the nearest target rows are then much further away.
    """
    width = source.shape[1]
    both = torch.cat([source / len(source) ** 0.5, target / len(target) ** 0.5])
    axes = principal_axes(both, FLIPPED_AXES if width > MOST_EXACT_RANK else None)[1].flip(1)
    all_signs = torch.randn(NULL_FLIPS, width, generator=seeded(0)).sign().to(axes)
    source, flipped = source[:COUNTERPART_QUERIES], []
    for flip, signs in enumerate(all_signs):
        rows = source.roll(-flip * NULL_QUERIES, 0)[:NULL_QUERIES]
        along_axes = rows @ axes
        # What the axes of wide rows leave out has no shape to speak of, and is flipped along the raw coordinates.
        flipped.append((along_axes * signs[: axes.shape[1]]) @ axes.T + (rows - along_axes @ axes.T) * signs)
    gaps = 1 - nearest(torch.cat([source, *flipped]), target, 1)[0]
    return bool(gaps[: len(source)].mean() < COUNTERPART_GAP_RATIO * gaps[len(source) :].mean())


def self_learn(stages: Sequence[tuple[Tensor, Tensor]], matrix: Matrix) -> Matrix:
    """Refine `matrix` (d, d) by Procrustes on mutual matches, and return the last matches' cross-covariance (d, d).

    Each stage is a source's and the target's centred unit rows, more of them than in the stage before. Very wide
    rows are matched on their leading principal axes.
    """
    if len(matrix) > MOST_EXACT_RANK or (is_wide(len(matrix)) and max(map(len, stages[-1])) < len(matrix)):
        source_axes, target_axes = (principal_axes(rows)[1] for rows in stages[-1])
        stages = [(source @ source_axes, target @ target_axes) for source, target in stages]
        return LowRank(None, source_axes @ _self_learn(stages, source_axes.T @ matrix @ target_axes), target_axes.T)
    return _self_learn(stages, dense(matrix))


def _self_learn(stages: Sequence[tuple[Tensor, Tensor]], matrix: Tensor) -> Tensor:
    # A small domain gives the same rows to several stages, and one of those is enough.
    for source, target in {(len(source), len(target)): (source, target) for source, target in stages}.values():
        match_count = 0
        for _ in range(MOST_STEPS):
            source_matches, target_matches = mutual_matches(source @ matrix, target)
            cross_covariance = source[source_matches].T @ target[target_matches] / len(source_matches)
            if len(source_matches) < LEAST_MATCH_GROWTH * match_count:
                break
            matrix, match_count = nearest_rotation(cross_covariance), len(source_matches)
    return cross_covariance
