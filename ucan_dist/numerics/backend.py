"""The few operations of a map that NumPy and torch spell differently.

A map is written once, in operators and these functions. Runs apply it to torch tensors, on any device. Queries apply it
to NumPy arrays, because importing torch takes seconds. Nothing here imports torch until it is given a tensor.
"""

import sys
from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor. The arguments of one call are all of the same kind."""


def namespace(values: Array) -> Any:
    """Return the module `numpy` or `torch`, for the functions that the two spell alike."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def like(values: np.ndarray, other: Array) -> Array:
    """Return `values` as an array of the same kind as `other`, and on its device."""
    return values if isinstance(other, np.ndarray) else namespace(other).tensor(values, device=other.device)


def to_numpy(values: Array) -> np.ndarray:
    """Return the values in NumPy, without a copy if they are on the host."""
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def beside(parameter: Array, rows: Array) -> Array:
    """Return `parameter` on the device of `rows`."""
    return parameter if isinstance(rows, np.ndarray) else parameter.to(rows.device)


def as_float32(values: Array) -> Array:
    """Return the values in float32, without a copy if they already are."""
    return values.astype(np.float32, copy=False) if isinstance(values, np.ndarray) else values.float()


def affine(inputs: Array, weight: Array, bias: Array) -> Array:
    """Return `inputs @ weight + bias` for stacks (models, rows, in), (models, in, out) and (models, 1, out)."""
    if isinstance(inputs, np.ndarray):
        return inputs @ weight + bias
    if len(inputs) == 1 and _is_only_applied(inputs):
        from ucan_dist.numerics.neighbours import inner_products

        return inner_products(inputs[0], weight[0].T, bias.flatten())[None]
    return bias.baddbmm(inputs, weight)


def product(rows: Array, matrix: Array) -> Array:
    """Return `rows @ matrix`, where `matrix` may also be a `LowRank`."""
    if type(matrix) is type(rows) and rows.ndim == 2 and not isinstance(rows, np.ndarray) and _is_only_applied(rows):
        from ucan_dist.numerics.neighbours import inner_products

        return inner_products(rows, matrix.T)
    return rows @ matrix


def _is_only_applied(rows: Array) -> bool:
    """Return whether torch needs no gradient and no mixed precision, so that the faster `inner_products` will do."""
    import torch

    return not torch.is_grad_enabled() and not torch.is_autocast_enabled(rows.device.type)


def add_scaled(values: Array, other: Array, scale: float) -> None:
    """Add `scale * other` to `values`, in place."""
    if isinstance(values, np.ndarray):
        values += scale * other
    else:
        values.add_(other, alpha=scale)


def leaky_relu(values: Array, slope: float) -> Array:
    """Multiply the negative values by `slope`, which is below 1, in place, and return the values."""
    if isinstance(values, np.ndarray):
        return np.maximum(values, slope * values, out=values)
    from torch.nn.functional import leaky_relu_

    return leaky_relu_(values, slope)


def softmax(scores: Array) -> Array:
    """Return the softmax along the last axis."""
    if not isinstance(scores, np.ndarray):
        return scores.softmax(-1)
    weights = np.exp(scores - row_max(scores))
    return weights / weights.sum(-1, keepdims=True)


def row_max(rows: Array) -> Array:
    """Return the largest entry (..., 1) of each row."""
    return rows.max(-1, keepdims=True) if isinstance(rows, np.ndarray) else rows.amax(-1, keepdim=True)


def row_norm(rows: Array) -> Array:
    """Return the length (..., 1) of each row."""
    if isinstance(rows, np.ndarray):
        return np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows.norm(2, -1, keepdim=True)


def rsqrt(values: Array) -> Array:
    """Return one over the square root of each value."""
    return 1 / np.sqrt(values) if isinstance(values, np.ndarray) else values.rsqrt()
