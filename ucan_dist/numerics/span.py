"""Running dense linear algebra on `LowRank` matrices, inside the span of their factors.

Outside that span each matrix is a multiple of the identity, and so is any polar factor, power or product of them. So
one more coordinate can stand for all the other directions, and the result is exact.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ucan_dist.numerics.low_rank import LowRank, Matrix, dense, is_wide
from ucan_dist.numerics.principal import kept_directions, leading_range

LOW_RANK_SHARE = 0.2
"""A narrow matrix of up to this rank for each dimension is quicker to rotate by in the span of its factors."""


def in_span(function: Callable[..., Tensor], *matrices: Matrix, symmetric: Sequence[Matrix] = ()) -> Matrix:
    """Return `function(*matrices, *symmetric)`, for square matrices or stacks of them, which it gets as tensors.

    `function` must commute with a change of orthonormal basis, and must not go by the size of its arguments. The
    `symmetric` matrices add only one of their factors to the span.
    """
    arguments = [*matrices, *symmetric]
    parts = [matrix for matrix in arguments if isinstance(matrix, LowRank)]
    columns = [part.right.mT for part in parts] + [part.left for part in parts[: len(matrices)]]
    if len(parts) < len(arguments) or sum(column.shape[-1] for column in columns) >= len(parts[0]):
        return function(*map(dense, arguments))
    basis = torch.linalg.qr(torch.cat(columns, -1)).Q
    padded = pad(basis, (0, 1))
    result = function(*(dense(LowRank(part.scale, padded.mT @ part.left, part.right @ padded)) for part in parts))
    if all(part.scale is None for part in parts):
        return LowRank(None, basis @ result[..., :-1, :-1], basis.mT)
    scale = result[..., -1:, -1:] if result.dim() > 2 else result[-1, -1:]
    return LowRank(scale, basis @ result[..., :-1, :-1] - scale * basis, basis.mT)


def cross_product(first: Tensor, second: Tensor, rank: int | None = None) -> Matrix:
    """Return `first.T @ second` for rows (n, m) and (n, d), as a `LowRank` if they are wide or few.

    For wide rows it keeps `rank` leading directions at most, or else `kept_directions`.
    """
    product, sizes = LowRank(None, first.T, second), (len(first), first.shape[1], second.shape[1])
    rank = rank or kept_directions(*sizes)
    if not is_wide(*product.shape):
        return product if len(first) <= LOW_RANK_SHARE * min(product.shape) else dense(product)
    if len(first) <= rank:
        return product
    if rank >= min(product.shape):
        return dense(product)
    directions = leading_range(product, rank)
    return LowRank(None, directions, directions.T @ product)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Return the matrices as one stack. Factors are padded with zeros to the highest rank."""
    parts = [matrix for matrix in matrices if isinstance(matrix, LowRank)]
    if len(parts) < len(matrices):
        return torch.stack(list(map(dense, matrices)))
    rank, scale = max(part.rank for part in parts), None
    if any(part.scale is not None for part in parts):
        scale = torch.stack([part.left.new_zeros(1) if part.scale is None else part.scale for part in parts])[..., None]
    left = torch.stack([pad(part.left, (0, rank - part.rank)) for part in parts])
    return LowRank(scale, left, torch.stack([pad(part.right, (0, 0, 0, rank - part.rank)) for part in parts]))


def unstack(matrices: Matrix) -> list[Matrix]:
    """Return a copy of each matrix in a stack."""
    if not isinstance(matrices, LowRank):
        return [matrix.clone() for matrix in matrices]
    scales = [None] * len(matrices.left) if matrices.scale is None else [scale[0].clone() for scale in matrices.scale]
    factors = zip(scales, matrices.left, matrices.right, strict=True)
    return [LowRank(scale, left.clone(), right.clone()) for scale, left, right in factors]
