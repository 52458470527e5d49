"""Linear algebra on stacks of small matrices. Vectors are rows, so a matrix M maps them as `rows @ M`."""

import torch
from torch import Tensor

from ucan_dist.numerics.decompositions import eigh, svd

# Coefficients (a, b, c) of the Newton-Schulz step that takes each singular value s to a * s + b * s^3 + c * s^5.
_GROWTH_STEP = (3.0, -3.2, 1.2)
"""This triples the small singular values, and keeps the large ones near 1."""
_POLISH_STEP = (15 / 8, -10 / 8, 3 / 8)
"""This is the classical step, which converges cubically to 1."""
_NUM_POLISH_STEPS = 4
_MOST_ITERATED_SIZE = 512
"""Above this size, a CPU finds an SVD two to four times sooner than it does the steps' matrix products."""


def moments(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted mean (d,) and covariance (d, d) of `rows` (n, d), and Kish's effective sample size."""
    shares = weights / weights.sum()
    mean = shares @ rows
    scaled = (rows - mean) * shares.sqrt()[:, None]
    return mean, scaled.T @ scaled, 1 / shares.square().sum()


def solve_positive_definite(matrices: Tensor, right_sides: Tensor) -> Tensor:
    """Return X with `matrices @ X = right_sides`, for positive definite matrices (..., d, d). It makes no host sync.

    Use this in place of `torch.linalg.solve` and `inv`. Those go through MKL's LU, which crashes or hangs on a stack of
    wide matrices once the caller has set torch's number of threads above 1.
    """
    lower = torch.linalg.cholesky_ex(matrices).L
    halfway = torch.linalg.solve_triangular(lower, right_sides, upper=False)
    return torch.linalg.solve_triangular(lower.mT, halfway, upper=True)


class Spectrum:
    """The eigendecomposition of positive semi-definite matrices (..., d, d), for taking their powers.

    `floor` regularises them: that share of a matrix's mean eigenvalue is added to each of its eigenvalues. It is one
    number, or one for each matrix. `values` (..., d) are the eigenvalues in ascending order, and the columns of
    `vectors` (..., d, d) are the eigenvectors.
    """

    def __init__(self, matrices: Tensor, floor: Tensor | float = 0.0) -> None:
        values, self.vectors = eigh(matrices)
        values = values.clamp(min=0)
        self.values = values + (floor * values.mean(-1))[..., None] + 1e-12

    @property
    def trace(self) -> Tensor:
        """The sum of each matrix's eigenvalues, with the floor."""
        return self.values.sum(-1)

    def power(self, exponent: Tensor | float) -> Tensor:
        """Return the matrices raised to `exponent`, which is one number, or one for each matrix shaped (..., 1, 1)."""
        return (self.vectors * self.values[..., None, :] ** exponent) @ self.vectors.mT

    def shape(self) -> Tensor:
        """Return the matrices' square roots, each scaled so that its largest eigenvalue is 1."""
        return self.power(0.5) / self.values[..., -1, None, None].sqrt()


def nearest_rotation(matrices: Tensor, steps: int = 12) -> Tensor:
    """Return the orthogonal polar factor of each matrix (..., d, d), which solves the orthogonal Procrustes problem.

    It may include a reflection. It is found by Newton-Schulz iteration, whose matrix products run on a whole stack at
    once, where an SVD takes one matrix at a time. Each further step reaches singular values three times smaller.
    """
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-30)
    schedule = [_GROWTH_STEP if remaining > _NUM_POLISH_STEPS else _POLISH_STEP for remaining in range(steps, 0, -1)]
    if x.device.type == "cpu" and min(x.shape[-2:]) > _MOST_ITERATED_SIZE and x.isfinite().all():
        left, values, right = svd(x)
        for a, b, c in schedule:  # The same steps give the same result, in which the weakest directions stay short.
            values = a * values + b * values**3 + c * values**5
        return left * values[..., None, :] @ right
    for a, b, c in schedule:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def largest_gain(matrices: Tensor) -> Tensor:
    """Return an upper bound on the largest singular value of each matrix (..., d, d), shaped (..., 1, 1).

    It is the Schatten 16-norm, which takes only matrix products, and is at most d ** (1 / 16) times too high.
    """
    gram = matrices.mT @ matrices
    scale = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=1e-30)
    fourth_power = torch.linalg.matrix_power(gram / scale, 4)
    return (scale * torch.linalg.matrix_norm(fourth_power, keepdim=True).clamp(min=1e-30) ** 0.25).sqrt()


def gaussian_transport(source: Spectrum, target: Spectrum) -> Tensor:
    """Return the optimal transport map (..., d, d) between two centred Gaussians, given their covariances.

    Of all linear maps that give the source's rows the target's covariance, it moves them least.
    """
    root, inverse_root = source.power(0.5).double(), source.power(-0.5).double()
    middle = Spectrum(root @ target.power(1).double() @ root).power(0.5)
    return (inverse_root @ middle @ inverse_root).float()
