"""Filling an IVF index with rows whose lists are known."""

import math
from collections.abc import Iterator
from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

from ucan_dist.device import host_tensor
from ucan_dist.index.library import EIGHT_BIT_STEP, new_index, with_padding, zero_padded
from ucan_dist.index.products import Partition
from ucan_dist.numerics.ordering import highest_columns

STEPS = 255
"""FAISS cuts the range of each coordinate into this many steps for an 8-bit code, and decodes to a step's middle."""
MOST_CHANGES = 1.5
"""At most this many times sqrt(d) coordinates of a row are rounded the other way. A typical row needs a fifth of it."""
BLOCK_VALUES = 1 << 17
"""Rows are encoded in blocks of this many values, so that the work on a block stays in the cache."""


def residual_range(rows: np.ndarray, partition: Partition) -> np.ndarray:
    """Return the least and the greatest value (2, width) of each coordinate of a row less its list's centroid."""
    centroids, extremes = host_tensor(zero_padded(partition.centroids, rows.shape[1])), []
    for block, lists in _blocks(rows, partition):
        residuals = host_tensor(block) - centroids.index_select(0, host_tensor(lists))
        extremes += [residuals.amin(0), residuals.amax(0)]
    return torch.stack(torch.stack(extremes).aminmax(dim=0)).numpy()


def filled_index(rows: np.ndarray, dimension: int, partition: Partition, codec: str, ends: np.ndarray) -> Any:
    """Return an IVF index of `rows` (rows, width), each in the list that `partition` gives for it.

    `codec` is FAISS's name for how rows are stored, and `ends` is the shard's `residual_range`, which 8-bit codes span.
    The columns from `dimension` on hold the CSLS penalty, if any.
    """
    width, eight_bits = rows.shape[1], codec == "SQ8"
    padding = -width % EIGHT_BIT_STEP if eight_bits else 0
    index = new_index(width + padding, f"IVF{len(partition.centroids)},{codec}")
    centroids = zero_padded(partition.centroids, index.d)
    index.quantizer.add(centroids)
    index.is_trained = True
    if not eight_bits:
        for block, lists in _blocks(rows, partition):
            index.add_core(len(block), faiss.swig_ptr(block), None, faiss.swig_ptr(lists))
        return index

    ends = zero_padded(ends, index.d) + np.array([[0], [1e-6]], np.float32)
    index.sq.train(ends)
    step = torch.from_numpy((ends[1] - ends[0])[:width] / STEPS)
    middles = torch.from_numpy((centroids + ends[0])[:, :width]) + step / 2
    # FAISS takes a row as the number of its list, in as few little-endian bytes as will do, and then its codes.
    prefix = index.coarse_code_size()
    for block, lists in _blocks(rows, partition):
        entries = np.zeros((len(block), prefix + index.d), np.uint8)
        entries[:, :prefix] = lists.astype("<u4")[:, None].view(np.uint8)[:, :prefix]
        codes = _length_preserving(host_tensor(block), dimension, middles.index_select(0, host_tensor(lists)), step)
        entries[:, prefix : prefix + width] = codes.numpy()
        index.add_sa_codes(entries, np.arange(index.ntotal, index.ntotal + len(block)))
    return with_padding(index, width)


def _blocks(rows: np.ndarray, partition: Partition) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    step = max(1, BLOCK_VALUES // rows.shape[1])
    for start in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[start : start + step], np.float32), partition.lists[start : start + step]


def _length_preserving(rows: Tensor, dimension: int, origins: Tensor, step: Tensor) -> Tensor:
    """Return whole numbers n from 0 to 255 for which `origins + n * step` is near to each row, and as long as it.

    A query points nearly the way that its neighbours do, so an error in a row's length changes its score far more than
    an equal error in its direction. Some coordinates lie almost midway between two codes, and rounding those the other
    way costs next to nothing. As many of them are changed, from the nearest to midway on, as best cancel the error.
    """
    positions = torch.sub(rows, origins, out=origins).mul_(1 / step)
    codes = positions.round()
    errors = positions.sub_(codes)[:, :dimension]
    weights = rows[:, :dimension] * step[:dimension]
    shortfall = (errors * weights).sum(1, keepdim=True)
    # A coordinate's gain is 0.5 if it lies midway and the other code would cancel some of the shortfall.
    gains = weights.sign().mul_(errors).mul_(shortfall.sign())
    count = min(dimension // 2, math.ceil(MOST_CHANGES * math.sqrt(dimension)))
    columns = highest_columns(gains.add_(1), count)
    chosen_weights = weights.gather(1, columns)
    sizes = chosen_weights.abs()
    helps = sizes.cumsum(1).sub_(sizes, alpha=0.5) < shortfall.abs()
    return codes.scatter_add_(1, columns, chosen_weights.mul_(shortfall).sign_().mul_(helps)).clamp_(0, STEPS)
