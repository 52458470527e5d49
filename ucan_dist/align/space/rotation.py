"""Fitting an orthogonal map between two sets of vectors of the same ids, and testing it on ids that it did not see."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from ucan_dist.numerics.low_rank import Matrix, compact, identity, inner_product, is_wide
from ucan_dist.numerics.principal import LEADING_DIRECTIONS, principal_axes
from ucan_dist.numerics.procrustes import polar_factor, robust_procrustes, shared_remainders
from ucan_dist.numerics.span import cross_product

LEAST_ROWS = 20
"""Fewer matched rows leave too few to hold out, so they can only confirm a rotation that is known already."""
HELD_OUT_EVERY = 5
PULLS = (3.0, 0.3, 1e-4)
"""The weights that a prior is tried with, in units of the cross-covariance's typical singular value. The last only
settles the directions that the rows leave open."""
NEGLIGIBLE_COSINE = 0.001
"""A candidate that relies less on the prior must raise the held-out cosine by this much."""
LEAST_AGREEMENT = 0.4
"""The lowest held-out cosine at which two sets of vectors count as the same ids' own. Two trainings of one word2vec
measure 0.6 or more, and vectors that are joined to the wrong ids about 0."""
LEAST_GENERALISATION = 0.8
"""Held-out rows must reach this share of the fitted rows' cosine. Below it, the rows are too few for their width."""
LEAST_RETAINED = 0.8
"""The share of their variance that vectors must keep when they are projected into a narrower space."""
EXPLAINED_COSINE = 0.5
"""A prior that gives this cosine beyond the leading axes of wide rows is kept there, since a fit would be noisier."""
MOST_ROTATED_DIRECTIONS = 4_096
"""A rotation is the identity outside a span of this many directions, which bounds its SVD's cubic cost."""


@dataclass(frozen=True)
class Rotation:
    """An orthonormal map (source width, goal width), with the evidence for it."""

    matrix: Matrix
    cosine: float
    """The mean cosine between held-out rows, once mapped, and their goals."""
    fitted_cosine: float
    """The same for the rows that it was fitted on."""
    retained: float
    """The mean squared length of the mapped unit rows. It is under 1 only if the goal is narrower than the source."""

    @property
    def is_determined(self) -> bool:
        """Whether the rows were enough to fix the map for other rows too."""
        return self.cosine >= LEAST_GENERALISATION * self.fitted_cosine

    @property
    def is_sound(self) -> bool:
        """Whether the map takes unseen rows to their goals, and keeps what they hold."""
        return self.cosine >= LEAST_AGREEMENT and self.is_determined and self.retained >= LEAST_RETAINED


def mean_cosine(rows: Tensor, goals: Tensor) -> float:
    """Return the mean cosine between matching rows (n, d)."""
    return float(cosine_similarity(rows, goals).mean())


def fit_rotation(source: Tensor, goal: Tensor, priors: Sequence[Matrix]) -> Rotation:
    """Return the orthonormal map that takes the rows of `source` (n, m) to those of `goal` (n, d), in direction.

    `priors` are one or more orthonormal guesses (m, d). The best is returned as it is, unless held-out rows show that
    Procrustes does better. Rows that match badly, such as those of ids whose meaning has changed, are left out.
    """
    source, goal = normalize(source, dim=1), normalize(goal, dim=1)

    def tested(matrix: Matrix, cosine: float, fitted_cosine: float) -> Rotation:
        return Rotation(matrix, cosine, fitted_cosine, float((source @ matrix).square().sum(1).mean()))

    cosines = [mean_cosine(source @ prior, goal) for prior in priors]
    prior, prior_cosine = next(pair for pair in zip(priors, cosines, strict=True) if pair[1] >= max(cosines) - 1e-6)
    if len(source) < LEAST_ROWS or prior_cosine > 1 - NEGLIGIBLE_COSINE:
        return tested(prior, prior_cosine, prior_cosine)

    held_out = slice(None, None, HELD_OUT_EVERY)
    is_fitted = (torch.arange(len(source), device=source.device) % HELD_OUT_EVERY > 0)[:, None]
    weighted, rank = (
        source * robust_procrustes(_leading(source), _leading(goal))[1][:, None],
        _rank(source, goal, prior),
    )
    # What follows a square prior is a rotation of low rank, if the two are wide, whatever the prior's own rank is.
    follows_prior = is_wide(*prior.shape) and len(prior) == goal.shape[1]
    weighted, start = (weighted @ prior, identity(len(prior), goal.device)) if follows_prior else (weighted, prior)
    cross, fitting_cross = (cross_product(rows, goal, rank) for rows in (weighted, weighted * is_fitted))

    def solve(cross_covariance: Matrix, pull: float) -> Matrix:
        typical = (inner_product(cross_covariance, cross_covariance) / min(prior.shape)).sqrt()
        rotation = polar_factor(cross_covariance + start * (pull * typical))
        return compact(prior @ rotation if follows_prior else rotation)

    best_pull, best_cosine = None, mean_cosine(source[held_out] @ prior, goal[held_out])
    for pull in PULLS:
        cosine = mean_cosine(source[held_out] @ solve(fitting_cross, pull), goal[held_out])
        if cosine > best_cosine + NEGLIGIBLE_COSINE:
            best_pull, best_cosine = pull, cosine
    if best_pull is None and prior_cosine >= LEAST_AGREEMENT:
        return tested(prior, prior_cosine, prior_cosine)
    matrix = solve(cross, PULLS[-1] if best_pull is None else best_pull)
    return tested(matrix, best_cosine, mean_cosine(source @ matrix, goal))


def _leading(rows: Tensor) -> Tensor:
    """Return wide rows along their leading principal axes, which is enough to tell the pairs that match badly."""
    return rows @ principal_axes(rows, LEADING_DIRECTIONS)[1] if is_wide(rows.shape[1]) else rows


def _rank(source: Tensor, goal: Tensor, prior: Matrix) -> int | None:
    """Return the rank for the cross-covariance, or None if its leading directions hold all that `prior` misses."""
    remainders = shared_remainders(source, goal)
    if remainders is None or mean_cosine(remainders[0] @ prior, remainders[1]) >= EXPLAINED_COSINE:
        return None
    width = min(prior.shape)
    return width if width <= MOST_ROTATED_DIRECTIONS else MOST_ROTATED_DIRECTIONS // 2
