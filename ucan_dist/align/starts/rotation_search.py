"""Finding the rotation between two domains without labels: which searches to run, and on which rows.

Matching clusters is quick, and suits domains with few directions of variance. Random restarts take longer, and also
find the rotation between wide vectors, such as those of words. Either returns a rotation that *stands out* if it fits
much better than its rivals. Otherwise it may be just the luckiest of many wrong ones.
"""

from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.align.starts.cluster_matching import VARIANCE_SHARE, Effort, dominant_directions, match_clusters
from ucan_dist.align.starts.random_restarts import PointCloud, search_from_random
from ucan_dist.data.split import Sample
from ucan_dist.numerics.low_rank import LowRank, Matrix, dense, is_wide
from ucan_dist.numerics.principal import principal_axes
from ucan_dist.numerics.procrustes import polar_factor

LEAST_ROWS = 200
"""The search needs this many fitting rows of each domain, which gives a cluster of average size under ten."""
FEW_ROWS = 500
"""With fewer fitting rows, even the right rotation seldom stands out: on simulated cities it measures 0.91 to 0.98."""
MANY_DIRECTIONS = 8
"""In fewer directions than this, few rows are enough. If no rotation stands out there, the data has a symmetry."""
MOST_MISFIT = 1.9
"""A guess must fit nearly as well as the target's own rows do. Small simulated cities measure 1.45 to 1.7. Airports,
whose regions differ by more than a rotation, measure over 2."""
STANDOUT_RATIO = 0.88
"""Matched clusters stand out if their residual is under this share of their rivals' median. Right rotations of 700 rows
mostly measure 0.65 to 0.85, and wrong ones from 0.93."""
QUICK_STANDOUT_RATIO = 0.8
"""A quick search has weaker rivals, among which a rotation that is right only in part can stand out too."""
QUICK, THOROUGH = Effort(beams=4, generations=0), Effort(beams=48, generations=5)
"""On simulated cities of 700 rows or more, the first mostly succeeds, in a tenth of the time."""
SEARCHED_AXES = 256
"""The principal axes of each wide domain that the search sees, which is twice as many as it turns."""
UNRELATED_AXES = 0.15
"""Under this `axes_agreement`, the raw coordinates of two domains have nothing in common. Separately trained vectors
measure up to 0.07, and real cities from one model 0.45 or more."""


@dataclass(frozen=True)
class RotationResult:
    """The best rotation that the search found."""

    matrix: Matrix
    """(d, d), from the source's centred rows to the target's. It may send the directions of least variance to zero."""
    stands_out: bool
    identity_stands_out: bool = False
    """Whether the candidate that started from the identity stands out. If so, the domains already share a space."""
    is_guess: bool = False
    """Whether it does not stand out, and is worth taking all the same, since the raw vectors have nothing to lose."""


def search_rotation(source: Sample, target: Sample, seed: int, may_guess: bool = False) -> RotationResult:
    """Search without the source's validation rows, so that they can test the result.

    Two searches need every row. One is that from random restarts on wide vectors, whose result is refitted without the
    validation rows before they test it. The other is for a guess, which `may_guess` allows if the source's rows lie
    apart from the target's.
    """
    parts = source.rows[source.training], target.rows[target.fitting]
    count = SEARCHED_AXES if is_wide(source.rows.shape[1]) else None
    principal = [principal_axes(rows - rows.mean(0), count) for rows in parts]
    is_unrelated = axes_agreement(*principal) < UNRELATED_AXES
    if count is None:
        return _search(source, target, seed, may_guess, is_unrelated)
    # The search turns only leading axes, so wide domains are reduced to those. The source's are lined up with the
    # target's as far as they agree, which keeps the meaning of the identity as a candidate.
    shared = min(len(squares) for squares, _ in principal)
    source_axes, target_axes = (axes[:, :shared] for _, axes in principal)
    source_axes = source_axes @ dense(polar_factor(source_axes.T @ target_axes))
    source, target = replace(source, rows=source.rows @ source_axes), replace(target, rows=target.rows @ target_axes)
    result = _search(source, target, seed, may_guess, is_unrelated)
    return replace(result, matrix=LowRank(None, source_axes @ result.matrix, target_axes.T))


def _search(source: Sample, target: Sample, seed: int, may_guess: bool, is_unrelated: bool) -> RotationResult:
    source_rows, source_weights = _centred(source, source.training)
    target_rows, target_weights = _centred(target, target.fitting)
    views = dict.fromkeys([dominant_directions(target_rows), 0])
    quick_ratios = []
    for dominant in views:
        match = match_clusters(source_rows, target_rows, dominant, QUICK, seed)
        quick_ratios.append(match.ratio)
        if match.ratio < QUICK_STANDOUT_RATIO:
            return RotationResult(match.matrix, stands_out=True)

    target_cloud = PointCloud(normalize(target_rows, dim=1), target_weights)
    if target_cloud.is_wide:
        source_rows, source_weights = _centred(source, source.fitting)
    elif is_unrelated:
        lacks_rows = len(source.rows[source.fitting]) < FEW_ROWS
        is_guess = may_guess and lacks_rows and target_cloud.directions_holding(VARIANCE_SHARE) >= MANY_DIRECTIONS
        rows = _centred(source, source.fitting)[0] if is_guess else source_rows
        match = match_clusters(rows, target_rows, next(iter(views)), THOROUGH, seed)
        # Evolution makes the rivals partly right too, so the quick search's ratio on the same view counts as well.
        if min(match.ratio, quick_ratios[0]) < STANDOUT_RATIO:
            return RotationResult(match.matrix, stands_out=True)
        if is_guess:
            return RotationResult(match.hedged_matrix, stands_out=False, is_guess=match.misfit < MOST_MISFIT)
    source_cloud = PointCloud(normalize(source_rows, dim=1), source_weights)
    return RotationResult(*search_from_random(source_cloud, target_cloud, seed, persist=is_unrelated))


def axes_agreement(source: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> float:
    """Return how well two results of `principal_axes` agree: 1 if fully, and 0 if only by chance.

    It is the inner product of the covariances' square roots, between its mean and its maximum over all rotations.
    """
    (source_squares, source_axes), (target_squares, target_axes) = source, target
    products = source_squares.sqrt()[:, None] * target_squares.sqrt()
    found = (products * (source_axes.T @ target_axes).square()).sum()
    by_chance, most = products.sum() / len(source_axes), products.diagonal().sum()
    return float((found - by_chance) / (most - by_chance).clamp(min=1e-12))


def _centred(sample: Sample, rows: slice) -> tuple[Tensor, Tensor]:
    """Return these rows less their mean, and their weights, with the highest weight first."""
    weights, order = sample.weights[rows].sort(descending=True, stable=True)
    return sample.rows[rows][order] - sample.rows[rows].mean(0), weights
