"""Finding the rotation between two domains from random restarts.

The search is a multi-start, coarse-to-fine point set registration. Thousands of random rotations of the top principal
directions are annealed together, by soft matching between k-means centres. The best distinct ones go on to levels with
more directions and more centres, where a right rotation pulls away from the rest and a wrong one does not.

An attempt is one pass through all the levels. Alternate attempts also charge a cost for matching centres that differ in
two invariants, which no rotation changes: their local density, and their rows' weights.

Self-learning, in matching.py, refines a rotation by matching single rows and refitting on the matches, over and over.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ucan_dist.align.starts.matching import self_learn
from ucan_dist.align.starts.registration import anneal, best_distinct, directions_holding, random_matrices
from ucan_dist.device import fast_dtype, seeded
from ucan_dist.numerics.kmeans import assign, k_means_of_each
from ucan_dist.numerics.linalg import Spectrum, nearest_rotation
from ucan_dist.numerics.low_rank import dense
from ucan_dist.numerics.neighbours import hub_penalty, nearest

STANDOUT_RATIO = 0.95
"""A rotation stands out if its residual is under this share of its rivals' median. Right rotations measure 0.83 to
0.94, and wrong ones nearly always 0.96 or more."""
SELF_LEARNED_STANDOUT_RATIO = 0.9
"""The same after self-learning, which takes a rotation that is right in part much further than a wrong one."""
LEARNING_ROWS = (2_500, 6_000)
"""The rows of each domain in each stage of that self-learning. A step's cost grows with the square of this."""
ROTATION_COUNTS = (2_048, 256, 48, 12)
"""How many rotations enter each level, so its length is the number of levels. More rotations are likelier to include
a right one, and take time in proportion."""
FIRST_VARIANCE_SHARE, LAST_VARIANCE_SHARE = 0.94, 0.99
"""The first level and the last use no more directions than hold these shares of the variance. Each further direction
is more to search, and adds less to match by."""
MOST_DIRECTIONS = 128
"""The principal directions at the last level, at most. Self-learning fits the remaining ones afterwards."""
MOST_ATTEMPTS, ROWS_PER_ATTEMPT = 8, 1_000
"""The search is hard with the most directions, and is then tried with up to this many seeds. A small domain gets
fewer, since its rows fix too few of those directions for a further seed to help."""
ANNEALING_STEPS = 24
"""The steps at each level. Slower cooling escapes more local optima, and takes time in proportion."""
CROSSOVER_ROUNDS, CROSSOVER_PARENTS, MUTATION = 2, 3, 0.7
"""At the second level, new rotations are made twice from the sum of three good ones and 0.7 of a random one. Wrong
rotations are often right in part, and the sum of a few may be right in more."""
WHITENING = 0.25
"""Each direction is divided by this power of its variance. At 0 the top directions would decide every match, and at
0.5 the noisiest would count as much as they do."""
INVARIANT_WEIGHT = 0.15
"""The cost of a match for each unit of squared distance between standardised invariants. More guides the search
better where the invariants agree between the domains, and misleads it more where they do not."""
DUPLICATE_COSINE = 0.6
"""Two rotations count as one if they take the centres this close together, by mean cosine. It is loose, so that the
winner's rivals are other solutions and not its own near copies."""


@dataclass(frozen=True)
class _Attempt:
    """The outcome of one pass through all the levels. Each ratio is a residual over that of the median rival."""

    winner: Tensor
    median_rival: Tensor
    winner_ratio: float
    identity_ratio: float


class _Level(NamedTuple):
    num_directions: int
    num_centres: int


class PointCloud:
    """One domain as the search sees it: centred unit `rows` (n, d), highest weight first, and their `weights` (n,).

    The weights are `Sample.weights`, which rank the rows by the user's weight column, such as a count of visits.
    """

    def __init__(self, rows: Tensor, weights: Tensor) -> None:
        # Each variance is raised by 1% of their mean, so that whitening never divides by nearly zero.
        spectrum = Spectrum(rows.T @ rows / len(rows), floor=0.01)
        self.rows = rows
        self.axes, self._variances = spectrum.vectors.flip(1), spectrum.values.flip(0)  # The largest comes first.
        fast_rows = rows.to(fast_dtype(rows.device))
        # The CSLS penalty is half of a row's mean cosine to its nearest rows, so it is high where rows are dense.
        density = hub_penalty(fast_rows, fast_rows[:: max(1, len(rows) // 5_000)])
        density_rank = density.argsort().argsort() / len(rows)
        self._invariants = torch.stack([density_rank, weights], 1)

    @property
    def is_wide(self) -> bool:
        """Whether the variance is spread over as many directions as the last level can take, or more."""
        return self.directions_holding(LAST_VARIANCE_SHARE) >= MOST_DIRECTIONS

    @cached_property
    def _host_variances(self) -> Tensor:
        return self._variances.cpu()

    def directions_holding(self, share: float) -> int:
        """Return how many principal directions hold this share of the variance, and at least two."""
        return directions_holding(self._host_variances, share)

    def cluster(self, levels: Sequence[_Level], seed: int) -> list[tuple[Tensor, Tensor]]:
        """Return each level's centres (centres, directions), and their standardised mean invariants (centres, 2)."""
        projection = self.axes * self._variances**-WHITENING
        points = [normalize(self.rows @ projection[:, : level.num_directions], dim=1) for level in levels]
        problems = [(rows, level.num_centres, seed) for rows, level in zip(points, levels, strict=True)]
        return list(map(self._with_invariants, points, k_means_of_each(problems, steps=10)))

    def _with_invariants(self, rows: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
        clusters = assign(rows, centres)
        sums = self._invariants.new_zeros(len(centres), 2)
        sums.index_add_(0, clusters, self._invariants - self._invariants.mean(0))
        sizes = sums.new_zeros(len(centres)).index_add_(0, clusters, sums.new_ones(len(rows)))
        invariants = sums / sizes.clamp(min=1)[:, None]
        return centres, (invariants - invariants.mean(0)) / invariants.std(0).clamp(min=1e-4)


def search_from_random(source: PointCloud, target: PointCloud, seed: int, persist: bool) -> tuple[Tensor, bool, bool]:
    """Return the best rotation (d, d), whether it stands out, and whether the one from the identity does.

    `persist` allows further attempts on wide vectors. It is for domains that are of no use without a rotation.
    """
    levels, row_count = _plan_levels(source, target), min(len(source.rows), len(target.rows))
    is_wide = levels[-1].num_directions == MOST_DIRECTIONS
    attempts, rival_distance = [], None
    for number in range(min(MOST_ATTEMPTS, math.ceil(row_count / ROWS_PER_ATTEMPT)) if is_wide and persist else 1):
        uses_invariants = is_wide and number % 2 == 0
        attempt = _run_attempt(source, target, levels, INVARIANT_WEIGHT if uses_invariants else 0.0, seed + number)
        attempts.append(attempt)
        stands_out, identity_stands_out = attempt.winner_ratio < STANDOUT_RATIO, attempt.identity_ratio < STANDOUT_RATIO
        if stands_out or identity_stands_out:
            return attempt.winner, stands_out, identity_stands_out
        if is_wide and row_count > LEARNING_ROWS[0]:
            # The first attempt's rival shows how close a wrong rotation gets, and serves for the later attempts too.
            rival_distance = rival_distance or _refine(source, target, attempt.median_rival)[1]
            matrix, distance = _refine(source, target, attempt.winner)
            if distance < SELF_LEARNED_STANDOUT_RATIO * rival_distance:
                return matrix, True, False
    best = min(attempts, key=lambda attempt: attempt.winner_ratio)
    return best.winner, False, False


def _plan_levels(source: PointCloud, target: PointCloud) -> list[_Level]:
    """Return levels that grow geometrically from 16 directions and 128 centres, as far as variance and rows allow."""
    row_count = min(len(source.rows), len(target.rows))
    first = max(cloud.directions_holding(FIRST_VARIANCE_SHARE) for cloud in (source, target))
    last = max(cloud.directions_holding(LAST_VARIANCE_SHARE) for cloud in (source, target))
    directions = np.geomspace(min(16, first), min(MOST_DIRECTIONS, last), len(ROTATION_COUNTS))
    centres = np.geomspace(min(128, row_count // 6), min(1_024, row_count // 2), len(ROTATION_COUNTS))
    return [_Level(round(width), round(count)) for width, count in zip(directions, centres, strict=True)]


def _refine(source: PointCloud, target: PointCloud, matrix: Tensor) -> tuple[Tensor, float]:
    """Return the rotation after self-learning, and the mean cosine distance from a row to its nearest target row."""
    stages = [(source.rows[:count], target.rows[:count]) for count in LEARNING_ROWS]
    matrix = nearest_rotation(dense(self_learn(stages, matrix)))
    rotated = normalize(source.rows[:: max(1, len(source.rows) // 2_000)] @ matrix, dim=1)
    return matrix, 1 - float(nearest(rotated, target.rows, 1)[0].mean())


def _run_attempt(
    source: PointCloud, target: PointCloud, levels: list[_Level], invariant_weight: float, seed: int
) -> _Attempt:
    """Take random rotations through all the levels. They act on principal directions until they are returned."""
    generator, width = seeded(seed), levels[0].num_directions
    # Fewer centres make each rotation cheaper, so a small domain gets up to three times as many.
    count = int(ROTATION_COUNTS[0] * min(3, 128 / levels[0].num_centres))
    identity = (source.axes.T @ target.axes)[None, :width, :width]
    # The identity stays at position 0 through every level, to be compared with the winner, which ends at position 1.
    rotations = torch.cat([identity, random_matrices(count, width, generator).to(identity)])
    source_levels, target_levels = source.cluster(levels, seed), target.cluster(levels, seed)
    for number, level in enumerate(levels):
        width = level.num_directions
        source_centres, source_invariants = source_levels[number]
        target_centres, target_invariants = target_levels[number]
        # The cap leaves every match a prior of at least e^-7, about 0.001.
        match_costs = (invariant_weight * torch.cdist(source_invariants, target_invariants).square()).clamp(max=7)
        # The level's new directions are padded with zeros. They count for nothing in the first matching, and the
        # Procrustes step after it fills them in.
        added = width - rotations.shape[1]
        rotations = pad(rotations, (0, added) * 2)
        # In 16 directions the temperature falls from 0.25 to 0.1. Random cosines shrink as width^-0.5, and the
        # temperature follows them down, a little more slowly.
        temperatures = (torch.logspace(-0.6, -1.0, ANNEALING_STEPS) * (16 / width) ** 0.4).tolist()
        rotations, residuals = anneal(source_centres, target_centres, rotations, temperatures, match_costs)

        for _ in range(CROSSOVER_ROUNDS if number == 1 else 0):
            parent_count = ROTATION_COUNTS[number] // 4
            best = rotations[best_distinct(source_centres, rotations, residuals, parent_count, DUPLICATE_COSINE)]
            parents = torch.randint(len(best), (CROSSOVER_PARENTS, ROTATION_COUNTS[number]), generator=generator)
            mutations = MUTATION * random_matrices(ROTATION_COUNTS[number], width, generator).to(source_centres)
            children = best[parents.to(best.device)].sum(0) + mutations
            children, child_residuals = anneal(source_centres, target_centres, children, temperatures, match_costs)
            rotations, residuals = torch.cat([rotations, children]), torch.cat([residuals, child_residuals])

        survivor_count = ROTATION_COUNTS[min(number + 1, len(ROTATION_COUNTS) - 1)]
        survivors = best_distinct(source_centres, rotations, residuals, survivor_count, DUPLICATE_COSINE)
        survivors = torch.cat([survivors.new_zeros(1), survivors])
        rotations, residuals = rotations[survivors], residuals[survivors]

    # If only one distinct rotation is left, it is its own median rival, and so does not stand out.
    median = (len(rotations) + 1) // 2
    winner, median_rival = source.axes[:, :width] @ rotations[[1, median]] @ target.axes[:, :width].T
    median_residual = residuals[median].clamp(min=1e-6)
    return _Attempt(winner, median_rival, float(residuals[1] / median_residual), float(residuals[0] / median_residual))
