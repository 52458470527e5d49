"""Matrices that are a multiple of the identity plus a low-rank term, which is how the maps of wide vectors are held.

A dense map of 8,192 dimensions takes 268 MB, and as many multiplications for each row. A shift, or a rotation that 30
labels determine, takes a hundredth of that in this form. `LowRank` has a tensor's operators, so most code takes either.
Multiplying rows by one works on NumPy arrays too, and does not import torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MOST_DENSE_WIDTH = 512
"""Maps of up to this width are dense. They take 1 MB at most, and every version can read a release that has them."""


@dataclass(frozen=True)
class LowRank:
    """The matrix `scale * eye(m, d) + left @ right`. A stack of such matrices has a leading axis in each part."""

    scale: Tensor | None
    """(1,), or (matrices, 1, 1) in a stack. None stands for 0, and keeps the rank of products low."""
    left: Tensor
    """(m, rank)."""
    right: Tensor
    """(rank, d)."""

    __array_ufunc__ = None  # NumPy then leaves `array @ self` to `__rmatmul__`.

    @property
    def shape(self) -> tuple[int, int]:
        """(m, d), even for a stack."""
        return self.left.shape[-2], self.right.shape[-1]

    @property
    def rank(self) -> int:
        """The width of the two factors, which the true rank of their product may be below."""
        return self.left.shape[-1]

    @property
    def mT(self) -> LowRank:
        """The transpose."""
        return LowRank(self.scale, self.right.mT, self.left.mT)

    def __len__(self) -> int:
        return self.shape[0]

    def to(self, device: torch.device) -> LowRank:
        """Return the same matrix on `device`."""
        scale = None if self.scale is None else self.scale.to(device)
        return LowRank(scale, self.left.to(device), self.right.to(device))

    def __rmatmul__(self, rows: Tensor) -> Tensor:
        product, width = rows @ self.left @ self.right, min(self.shape)
        if self.scale is not None and isinstance(product, np.ndarray):
            product[..., :width] += self.scale * rows[..., :width]
        elif self.scale is not None:
            product[..., :width].addcmul_(rows[..., :width], self.scale)  # This saves a copy of the rows.
        return product

    @overload
    def __matmul__(self, other: LowRank) -> LowRank: ...
    @overload
    def __matmul__(self, other: Tensor) -> Tensor: ...
    def __matmul__(self, other: Matrix) -> Matrix:
        if not isinstance(other, LowRank):
            return (other.mT @ self.mT).mT
        if self.scale is None and (other.scale is not None or self.rank <= other.rank):
            return LowRank(None, self.left, self.right @ other)
        if other.scale is None:
            return LowRank(None, self @ other.left, other.right)
        if len(other) < min(len(self), other.shape[1]):  # The two identities would not multiply to a third.
            return LowRank(None, dense(self), dense(other))
        assert self.scale is not None
        scaled_identity = LowRank(self.scale, self.left[..., :0], self.right[..., :0, :])
        first = LowRank(self.scale * other.scale, scaled_identity @ other.left, other.right)
        return first + LowRank(None, self.left, self.right @ other)

    def __mul__(self, factor: Tensor | float) -> LowRank:
        return LowRank(None if self.scale is None else self.scale * factor, self.left * factor, self.right)

    __rmul__ = __mul__

    @overload
    def __add__(self, other: LowRank) -> LowRank: ...
    @overload
    def __add__(self, other: Tensor) -> Tensor: ...
    def __add__(self, other: Matrix) -> Matrix:
        import torch

        if not isinstance(other, LowRank):
            return dense(self) + other
        scales = [scale for scale in (self.scale, other.scale) if scale is not None]
        left, right = torch.cat([self.left, other.left], -1), torch.cat([self.right, other.right], -2)
        return LowRank(sum(scales[1:], scales[0]) if scales else None, left, right)

    def __radd__(self, other: Tensor) -> Tensor:
        return self + other


if TYPE_CHECKING:
    Matrix: TypeAlias = Tensor | LowRank
else:
    Matrix = Any | LowRank  # Annotations elsewhere are evaluated, and naming `Tensor` here would import torch.


def is_wide(*widths: int) -> bool:
    """Return whether a map between vectors of these widths is worth holding as a `LowRank`."""
    return min(widths) > MOST_DENSE_WIDTH


def identity(width: int, device: torch.device, columns: int | None = None) -> Matrix:
    """Return `torch.eye(width, columns)`, as a `LowRank` if it is wide."""
    import torch

    left, right = torch.empty(width, 0, device=device), torch.empty(0, columns or width, device=device)
    return compact(LowRank(torch.ones(1, device=device), left, right))


def is_identity(matrix: Matrix) -> bool:
    """Return whether the matrix is exactly what `identity` gives for a square one."""
    if isinstance(matrix, LowRank):
        return (
            len(matrix) == matrix.shape[1] and not matrix.rank and matrix.scale is not None and bool(matrix.scale == 1)
        )
    return matrix.equal(matrix.new_ones(len(matrix)).diag())


def dense(matrix: Matrix) -> Tensor:
    """Return the matrix as a tensor."""
    if not isinstance(matrix, LowRank):
        return matrix
    product = matrix.left @ matrix.right
    if matrix.scale is not None:
        product.diagonal(dim1=-2, dim2=-1)[..., None, :].add_(matrix.scale)
    return product


def compact(matrix: Matrix) -> Matrix:
    """Return the matrix in the form that a map holds: as a `LowRank` only if it is wide, and smaller that way."""
    rows, columns = matrix.shape[-2:]
    if isinstance(matrix, LowRank) and is_wide(rows, columns) and matrix.rank * (rows + columns) < rows * columns:
        return matrix
    return dense(matrix)


def plus_product(matrix: Matrix, left: Tensor, right: Tensor) -> Matrix:
    """Return `matrix + left @ right`, in compact form."""
    return compact(matrix + LowRank(None, left, right))


def inner_product(first: Matrix, second: Matrix) -> Tensor:
    """Return the sum of the products of two matrices' entries, or that for each pair of matrices in two stacks."""
    if not (isinstance(first, LowRank) and isinstance(second, LowRank)):
        return (dense(first) * dense(second)).sum((-2, -1))
    total, width = ((first.left.mT @ second) * first.right).sum((-2, -1)), min(first.shape)
    if first.scale is None:
        return total
    trace = (second.left[..., :width, :] * second.right[..., :width].mT).sum((-2, -1))
    if second.scale is not None:
        trace = trace + width * second.scale.reshape(total.shape)
    return total + first.scale.reshape(total.shape) * trace
