"""Eigenvalue and singular value decompositions that also converge where many of those values are equal.

LAPACK's float32 routines now and then give up on such a matrix, and they are common here: the Gram matrix of rows of
which many have no weight, or a rotation plus a term of low rank. Always using float64 would take nearly twice as long.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ucan_dist.device import seeded

SEPARATING_NOISE = 1e-11
"""Noise of this size, as a share of the largest entry, sets equal values apart in float64 and is lost in float32."""


def eigh(matrices: Tensor) -> Sequence[Tensor]:
    """Return the ascending eigenvalues (..., d) of symmetric matrices, and the eigenvectors as columns (..., d, d)."""
    # Rows of zeros make LAPACK underflow, and it may then return NaN with no error. A ramp along the diagonal prevents
    # that, and is a hundredth of the rounding error.
    ramp = torch.linspace(0.01, 0.02, matrices.shape[-1], device=matrices.device) * torch.finfo(matrices.dtype).eps
    largest = matrices.diagonal(dim1=-2, dim2=-1).amax(-1, keepdim=True)
    return _converged(torch.linalg.eigh, matrices + torch.diag_embed(largest * ramp))


def svd(matrices: Tensor) -> Sequence[Tensor]:
    """Return the thin factors `left`, `values` and `right` of matrices, which equal `left * values @ right`."""
    return _converged(lambda some: torch.linalg.svd(some, full_matrices=False), matrices)


def pseudo_inverse(matrices: Tensor) -> Tensor:
    """Return the Moore-Penrose inverse, in which singular values that are only rounding error count as 0."""
    tolerance = max(matrices.shape[-2:]) * torch.finfo(matrices.dtype).eps
    return _converged(lambda some: [torch.linalg.pinv(some, rtol=tolerance)], matrices)[0]


def _converged(decompose: Callable[[Tensor], Sequence[Tensor]], matrices: Tensor) -> Sequence[Tensor]:
    try:
        return decompose(matrices)
    except torch.linalg.LinAlgError:
        noise = torch.randn(matrices.shape[-2:], generator=seeded(0)).to(matrices.device)
        size = SEPARATING_NOISE * matrices.abs().amax((-2, -1), keepdim=True).double()
        return [part.to(matrices.dtype) for part in decompose(matrices.double() + size * noise)]
