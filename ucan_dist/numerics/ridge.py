"""Ridge systems, at a cost that grows only linearly with the width of their rows."""

import torch
from torch import Tensor

from ucan_dist.numerics.low_rank import LowRank
from ucan_dist.numerics.neighbours import inner_products
from ucan_dist.numerics.principal import MOST_EXACT_RANK, MOST_SPREAD_ROWS, LowRankSpectrum, gram_matrix, sum_of_squares

JITTER = 1e-6
"""This share of its trace keeps a singular Gram matrix positive definite, in spite of rounding to float32."""


class Ridge:
    """Solves (rows.T @ rows + ridge * I) X = right sides, for `rows` (n, d).

    A ridge is a share of the mean eigenvalue of rows.T @ rows, and X is in units of that mean. So the scale of the rows
    does not matter. With n < d the system is solved in their span, by the Woodbury identity. Of wide rows that
    are too many for that, only the leading directions of rows.T @ rows are told apart.
    """

    def __init__(self, rows: Tensor) -> None:
        count, width = rows.shape
        self._rows = rows
        if count >= MOST_SPREAD_ROWS and width > MOST_EXACT_RANK:
            self._gram = gram_matrix(rows)
        else:
            self._gram = inner_products(rows, rows) if count < width else rows.T @ rows
        self._mean_eigenvalue = sum_of_squares(rows).clamp(min=1e-24) / width

    def solve(self, right_sides: Tensor, ridge: float) -> Tensor:
        """Return X (d, k) for `right_sides` (d, k)."""
        rows, gram, mean = self._rows, self._gram, self._mean_eigenvalue
        if isinstance(gram, LowRank):
            return LowRankSpectrum(gram * (1 / mean), ridge).power(-1) @ right_sides
        factor = torch.linalg.cholesky_ex(gram / mean + ridge * torch.eye(len(gram), device=rows.device))[0]
        if len(gram) < rows.shape[1]:
            return (right_sides - rows.T @ torch.cholesky_solve(rows @ right_sides, factor) / mean) / ridge
        return torch.cholesky_solve(right_sides, factor)


def fewest_rows(rows: Tensor) -> Tensor:
    """Return d rows whose Gram matrix is that of `rows` (n, d), if that makes later products cheaper. Else `rows`."""
    if not rows.shape[1] < len(rows) or rows.shape[1] > MOST_EXACT_RANK:
        return rows
    gram = (rows.T @ rows).double()
    gram.diagonal().add_(JITTER * gram.diagonal().sum() + 1e-30)
    return torch.linalg.cholesky_ex(gram, upper=True)[0].to(rows.dtype)
