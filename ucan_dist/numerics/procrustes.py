"""Orthogonal Procrustes on matched rows, some of which may be wrongly matched. The two sides may differ in width."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ucan_dist.device import seeded
from ucan_dist.numerics.decompositions import svd
from ucan_dist.numerics.low_rank import LowRank, Matrix, dense
from ucan_dist.numerics.principal import LEADING_DIRECTIONS, MOST_EXACT_RANK, principal_axes, sum_of_squares
from ucan_dist.numerics.span import in_span

REWEIGHTING_STEPS = 2
"""Each step costs one SVD. The first weights need no map and are close already, so few steps are needed."""
DOUBTED, TRUSTED = 0.3, 0.7
"""A pair's weight rises from 0 to 1 as its score goes between these shares of the median score. Wrong pairs score
about 0, and right ones about the median."""
TESTED_PAIRS, PERMUTATIONS, AGREEMENT_Z = 400, 24, 3.0
"""Pairs agree if their cosines to one another are more alike across the two sides, by three standard deviations, than
those of shuffled pairs. The cost grows with the square of the pairs tested, and 400 show even a faint agreement."""
LEAST_REMAINDER = 0.02
"""Directions that hold less than this share of the variance could add at most 0.01 to a cosine."""
LEAST_REMAINDER_CORRELATION = 0.1
"""The cosines of two remainders correlate this well if about a third of their variance is shared. The part of the
leading directions that sampling error leaves in them gives about 0.03."""


def polar_factor(cross_covariance: Matrix) -> Matrix:
    """Return the matrix (m, n) with orthonormal rows or columns, whichever are fewer, nearest to the one given.

    Unlike `nearest_rotation`, it is exactly orthonormal even where the input has low rank. That of a `LowRank` is
    the identity outside the span of its factors.
    """
    rows, columns = cross_covariance.shape
    if not isinstance(cross_covariance, LowRank) or 2 * cross_covariance.rank >= min(rows, columns):
        return _polar_factor(dense(cross_covariance))
    # If the widths differ, the narrower side is padded with zeros, and a rotation of the wider one is cut to size.
    left, right, width = cross_covariance.left, cross_covariance.right, max(rows, columns)
    scale = left.new_zeros(1) if cross_covariance.scale is None else cross_covariance.scale
    square = LowRank(scale, pad(left, (0, 0, 0, width - rows)), pad(right, (0, width - columns)))
    rotation = in_span(lambda small: torch.block_diag(_polar_factor(small[:-1, :-1]), small.new_ones(1, 1)), square)
    assert isinstance(rotation, LowRank)
    return LowRank(rotation.scale, rotation.left[:rows], rotation.right[:, :columns])


def _polar_factor(matrix: Tensor) -> Tensor:
    left, _, right = svd(matrix)
    return left @ right


def pairs_agree(source: Tensor, target: Tensor) -> bool:
    """Return whether the cosines between paired rows correlate across the two sides, by Mantel's permutation test."""
    source_cosines, target_cosines = _cosines(source), _cosines(target)
    orders = torch.rand(PERMUTATIONS, len(source), generator=seeded(0)).argsort(1).to(source.device)
    shuffled = torch.stack([(source_cosines * target_cosines[order][:, order]).sum() for order in orders])
    return bool((source_cosines * target_cosines).sum() > shuffled.mean() + AGREEMENT_Z * shuffled.std())


def _cosines(rows: Tensor) -> Tensor:
    """Return the cosines (n, n) between the centred rows, with 0 for a row and itself."""
    rows = normalize(rows - rows.mean(0), dim=1)
    return (rows @ rows.T).fill_diagonal_(0)


def shared_remainders(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return what the leading principal axes leave out of some pairs of centred rows, if the two sides share it.

    Otherwise a map between those axes loses nothing, and the result is None. The returned pairs are not among those
    that the axes come from, whose remainders would agree in any case. A side that keeps all its axes is returned whole.
    """
    if max(source.shape[1], target.shape[1]) <= MOST_EXACT_RANK or len(source) < TESTED_PAIRS + LEADING_DIRECTIONS:
        return None
    remainders = []
    for rows in (source, target):
        tested = remainder = rows[:TESTED_PAIRS]
        if rows.shape[1] > MOST_EXACT_RANK:
            axes = principal_axes(rows[TESTED_PAIRS:], LEADING_DIRECTIONS)[1]
            remainder = tested - tested @ axes @ axes.T
        if sum_of_squares(remainder) < LEAST_REMAINDER * sum_of_squares(tested):
            return None
        remainders.append(remainder)
    correlation = torch.corrcoef(torch.stack([_cosines(rows).flatten() for rows in remainders]))[0, 1]
    return (remainders[0], remainders[1]) if correlation >= LEAST_REMAINDER_CORRELATION else None


def pair_weights(source: Tensor, target: Tensor) -> Tensor:
    """Return how far to trust each pair of centred rows, source (n, m) and target (n, d), as weights (n,) up to 1.

    A right pair has like cosines to the other pairs on both sides. That needs no map, so it finds wrong pairs even
    where there are fewer pairs than dimensions, and a fitted map would bend to fit them.
    """
    source, target = normalize(source, dim=1), normalize(target, dim=1)

    def summed_products(first: Tensor, second: Tensor) -> Tensor:
        """Return, for each pair, the sum over the other pairs of its cosine in `first` times that in `second`."""
        if len(first) < first.shape[1]:
            return ((first @ first.T) * (second @ second.T)).sum(1) - 1
        return ((first @ (first.T @ second)) * second).sum(1) - 1

    norms = (summed_products(source, source) * summed_products(target, target)).clamp(min=1e-12).sqrt()
    return _weights_from_scores(summed_products(source, target) / norms)


def robust_procrustes(source: Tensor, target: Tensor, prior: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the orthonormal map (m, d) that takes `source` (n, m) nearest to `target` (n, d), and the pairs' weights.

    Row i of one is matched with row i of the other. Centre both first if their means should not count. Up to about a
    third of the pairs may be wrong: those get weights (n,) near 0, and the others near 1. `prior` (m, d) is added to
    the mean cross-covariance of the unit rows, so a small multiple of a map settles what the pairs leave open.
    """
    source, target = normalize(source, dim=1), normalize(target, dim=1)

    def solve(weights: Tensor) -> Tensor:
        cross_covariance = (source * (weights / weights.sum())[:, None]).T @ target
        return _polar_factor(cross_covariance if prior is None else cross_covariance + prior)

    weights = pair_weights(source, target)
    for _ in range(REWEIGHTING_STEPS):
        weights = _weights_from_scores(((source @ solve(weights)) * target).sum(1))
    return solve(weights), weights


def _weights_from_scores(scores: Tensor) -> Tensor:
    """Return a weight for each score. If the median score is not positive, no pair stands out and all get 1."""
    median = scores.quantile(0.5)
    weights = ((scores / median.clamp(min=1e-12) - DOUBTED) / (TRUSTED - DOUBTED)).clamp(0, 1)
    return torch.where(median > 1e-6, weights, 1)
