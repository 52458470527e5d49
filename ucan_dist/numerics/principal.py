"""The principal axes and the covariance of rows, at a cost that grows only linearly with their width.

Both are exact if the rows or their dimensions number at most 1,024. Beyond that they keep the leading 512 directions,
and a covariance is taken to be the same in all the others, as in probabilistic PCA (Tipping and Bishop 1999).
"""

from functools import cached_property

import torch
from torch import Tensor

from ucan_dist.device import seeded
from ucan_dist.numerics.linalg import Spectrum
from ucan_dist.numerics.low_rank import LowRank, Matrix, is_wide
from ucan_dist.numerics.neighbours import inner_products
from ucan_dist.numerics.resampling import systematic_resample

MOST_EXACT_RANK = 1_024
"""An eigendecomposition of this size takes 0.2 s on one core, and each doubling takes eight times as long."""
LEADING_DIRECTIONS = 512
"""The directions that are kept of a larger matrix. Those of two domains together then span MOST_EXACT_RANK."""
ROWS_PER_DIRECTION = 8
"""Leading directions are estimated from this many rows for each. More rows change only the weakest of them."""
MOST_SPREAD_ROWS = ROWS_PER_DIRECTION * LEADING_DIRECTIONS
NEGLIGIBLE_VARIANCE = 1e-6
"""Below this share of the largest variance, an axis that is computed in float32 is rounding error."""


def kept_directions(*sizes: int) -> int:
    """Return how many directions to keep of a matrix whose rank is at most the smallest of `sizes`."""
    return min(sizes) if min(sizes) <= MOST_EXACT_RANK else LEADING_DIRECTIONS


def sum_of_squares(rows: Tensor) -> Tensor:
    """Return the sum of the squares of all entries, without a copy. One norm of millions would lose digits."""
    return torch.linalg.vector_norm(rows, dim=1).square().sum()


def leading_range(matrix: Matrix, count: int) -> Tensor:
    """Return orthonormal columns (m, count) that nearly span the leading left singular vectors of `matrix` (m, d).

    This is the randomised range finder of Halko et al. (2011), with one power iteration.
    """
    device = (matrix.left if isinstance(matrix, LowRank) else matrix).device
    sketch = _product(matrix, torch.randn(matrix.shape[-1], count, generator=seeded(0)).to(device))
    return torch.linalg.qr(_product(matrix, torch.linalg.qr(_product(matrix.mT, sketch)).Q)).Q


def _product(first: Matrix, second: Tensor) -> Tensor:
    return first @ second if isinstance(first, LowRank) else inner_products(first, second.T)


def principal_axes(rows: Tensor, count: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the sums of squares (k,) of `rows` (n, d) along their leading axes, largest first, and the axes (d, k).

    The rows are not centred here. k is at most `count`, or else `kept_directions`. If wide rows are fewer than their
    dimensions, k is at most n too, and any axis along which they do not vary is 0.
    """
    count = count or kept_directions(*rows.shape)
    if is_wide(rows.shape[1]) and kept_directions(*rows.shape) < min(rows.shape) > 2 * count:
        some = rows[:: max(1, len(rows) // (ROWS_PER_DIRECTION * count))]
        rows = _product(leading_range(some, count).T, some) * (len(rows) / len(some)) ** 0.5
    by_gram = is_wide(rows.shape[1]) and len(rows) < rows.shape[1]
    spectrum = Spectrum(inner_products(rows, rows) if by_gram else rows.T @ rows)
    squares, axes = spectrum.values.flip(0)[:count], spectrum.vectors.flip(1)[:, :count]
    if by_gram:
        axes = _product(rows.T, axes * squares.rsqrt() * (squares > NEGLIGIBLE_VARIANCE * squares[0]))
    return squares, axes


def spread_rows(rows: Tensor, shares: Tensor, mean: Tensor) -> Tensor:
    """Return rows whose Gram matrix is the covariance of `rows` (n, d) under the weights `shares`, which sum to 1.

    If only its leading directions will be kept, they are a sample of the rows that is large enough for those.
    """
    if len(rows) > MOST_SPREAD_ROWS and rows.shape[1] > MOST_EXACT_RANK:
        return rows[systematic_resample(shares, MOST_SPREAD_ROWS)].sub_(mean).div_(MOST_SPREAD_ROWS**0.5)
    return (rows - mean).mul_(shares.sqrt()[:, None])


def gram_matrix(rows: Tensor) -> Matrix:
    """Return `rows.T @ rows`. For wide rows it is a `LowRank`, whose right factor holds their principal axes."""
    if not is_wide(width := rows.shape[1]):
        return rows.T @ rows
    squares, axes = principal_axes(rows)
    elsewhere = (sum_of_squares(rows) - squares.sum()).clamp(min=0) / max(1, width - len(squares))
    elsewhere = torch.minimum(elsewhere, squares[-1])
    return LowRank(elsewhere[None], axes * (squares - elsewhere), axes.T)


class Moments:
    """The mean (d,) of `rows` (n, d) under `weights` (n,), and their spread, which is computed on first use."""

    def __init__(self, rows: Tensor, weights: Tensor) -> None:
        self._rows, self._shares = rows, weights / weights.sum()
        self.mean = self._shares @ rows
        self.size = 1 / self._shares.square().sum()
        """Kish's effective number of rows."""

    @cached_property
    def variance(self) -> Tensor:
        """The sum of the variances along all d axes."""
        return sum_of_squares(spread_rows(self._rows, self._shares, self.mean))

    @cached_property
    def covariance(self) -> Matrix:
        """(d, d), in the form that `gram_matrix` gives it."""
        return gram_matrix(spread_rows(self._rows, self._shares, self.mean))


class LowRankSpectrum:
    """What `Spectrum` is to a dense matrix, for the result of `gram_matrix` on wide rows, or for a stack of them."""

    def __init__(self, matrices: LowRank, floor: Tensor | float = 0.0) -> None:
        assert matrices.scale is not None
        self._axes = matrices.right
        self._excess = (matrices.left * self._axes.mT).sum(-2, keepdim=True)
        mean = matrices.scale + self._excess.sum(-1, keepdim=True).reshape(matrices.scale.shape) / len(matrices)
        added = (floor * mean.flatten()).reshape(mean.shape) + 1e-12
        self._elsewhere = matrices.scale + added
        self.trace = (len(matrices) * (mean + added)).flatten()

    def power(self, exponent: Tensor | float) -> LowRank:
        """Return the matrices raised to `exponent`."""
        scale = self._elsewhere**exponent
        return LowRank(scale, self._axes.mT * ((self._elsewhere + self._excess) ** exponent - scale), self._axes)

    def shape(self) -> LowRank:
        """Return the square roots of a stack of matrices, each scaled so that its largest eigenvalue is 1."""
        return self.power(0.5) * (self._elsewhere + self._excess.amax(-1, keepdim=True)).rsqrt()


def spectrum_of(matrices: Matrix, floor: Tensor | float = 0.0) -> Spectrum | LowRankSpectrum:
    """Return the spectrum of a result of `gram_matrix`, or of a stack of them. `floor` is as in `Spectrum`."""
    return LowRankSpectrum(matrices, floor) if isinstance(matrices, LowRank) else Spectrum(matrices, floor)
