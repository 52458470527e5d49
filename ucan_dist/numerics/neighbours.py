"""Exact nearest neighbours by inner product, in bounded memory."""

import functools

import numpy as np
import torch
from torch import Tensor

from ucan_dist.device import CPU, gpu_memory, memory_scale

CSLS_NEIGHBOURS = 10
"""The neighbourhood size of CSLS, as in Conneau et al. (2018)."""
CPU_BLOCK_VALUES = 1 << 20
"""4 MiB of float32, so that a block of scores is still in the cache when it is read again."""
GPU_BLOCK_VALUES = 1 << 28
"""1 GiB of float32. A GPU gains from few, large kernels."""
GPU_BLOCKS = 16
"""A block takes at most one part in this many of a process's GPU memory, which leaves room for its temporary copies."""
MIN_BLOCK_ROWS = 32
"""A matrix product with fewer rows than this makes poor use of each pass over the other matrix."""
MIN_GROUP_SIZE, MAX_GROUP_SIZE = 4, 32
"""For `top_k`. Smaller groups save too little to pay for a second pass, and larger ones make that pass long."""
GROUPS_PER_HIT, LEAST_GROUPS = 4, 64
"""For `_top_k_on_cpu`. With four groups for each hit, about 1.15 k scores pass the threshold. Fewer than 64 groups
would not fill the vector registers."""
LEAST_ONEDNN_PRODUCT = 1 << 25
"""The multiplications from which oneDNN pays for compiling a kernel for the product's shape."""


def block_values(device: torch.device) -> int:
    """Return how many float32 values to work on at once."""
    values = min(GPU_BLOCK_VALUES, gpu_memory(device) // GPU_BLOCKS // 4) if device.type == "cuda" else CPU_BLOCK_VALUES
    return int(values * memory_scale())


def block_rows(columns: int, device: torch.device) -> int:
    """Return how many rows of a similarity matrix with so many `columns` to compute at once."""
    return max(MIN_BLOCK_ROWS, block_values(device) // max(columns, 1))


def inner_products(queries: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `queries @ rows.T`, plus the `bias` (rows,) if there is one, without gradients.

    Torch's own float32 product is MKL's, which leaves AVX-512 unused on AMD processors. There oneDNN's, which torch's
    compiler calls by the operator below, is twice as fast.
    """
    is_large = len(queries) * rows.numel() >= LEAST_ONEDNN_PRODUCT
    if is_large and rows.device == CPU and rows.dtype == queries.dtype == torch.float32 and _has_fast_onednn():
        queries, rows = queries.detach().contiguous(), (rows if rows.T.is_contiguous() else rows.contiguous()).detach()
        return torch.ops.mkldnn._linear_pointwise(queries, rows, bias, "none", [], "")
    return queries @ rows.T if bias is None else torch.addmm(bias, queries, rows.T)


@functools.cache
def _has_fast_onednn() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def nearest(queries: Tensor, rows: Tensor, k: int, penalty: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the scores and the indices of the k best `rows` (n, d) for each of `queries` (m, d).

    Both are (m, min(k, n)), with the best first. A score is the inner product less the row's `penalty` (n,).
    """
    top_scores, top_indices = [], []
    for block in queries.split(block_rows(len(rows), rows.device)):
        scores = inner_products(block, rows)
        if penalty is not None:
            scores -= penalty
        block_scores, block_indices = top_k(scores, min(k, len(rows)))
        top_scores.append(block_scores)
        top_indices.append(block_indices)
    return torch.cat(top_scores), torch.cat(top_indices)


def nearest_scores(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's highest inner product with a row of the other matrix, for `first` and for `second`."""
    of_first, of_second = [], []
    for block in first.split(block_rows(len(second), second.device)):
        scores = inner_products(block, second)
        of_first.append(scores.amax(1))
        of_second.append(scores.amax(0))
    return torch.cat(of_first), torch.stack(of_second).amax(0)


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(k, dim=1)`, faster.

    A maximum is many times cheaper than `topk`. So the columns are put in groups, and only the k groups with the
    highest maxima, which must hold the k best scores, are searched in full.
    """
    num_queries, num_columns = scores.shape
    if scores.device == CPU and scores.dtype == torch.float32 and num_queries and k:
        columns = torch.from_numpy(_top_k_on_cpu(scores.detach(), k))
        return scores.gather(1, columns), columns
    group_size = min(MAX_GROUP_SIZE, int((num_columns / max(k, 1)) ** 0.5))
    if group_size < MIN_GROUP_SIZE or not num_queries:
        return scores.topk(k, dim=1)

    # Group g has the columns g, g + num_groups, g + 2 * num_groups and so on. Any left over are always searched.
    num_groups = num_columns // group_size
    num_grouped = num_groups * group_size
    group_maxima = scores[:, :num_grouped].unflatten(1, (group_size, num_groups)).amax(1)
    best_groups = group_maxima.topk(k, dim=1, sorted=False).indices
    columns = torch.arange(num_columns, device=scores.device)
    candidates = (best_groups[:, :, None] + columns[:group_size] * num_groups).flatten(1)
    candidates = torch.cat([candidates, columns[num_grouped:].expand(num_queries, -1)], 1)
    top_scores, top_candidates = scores.gather(1, candidates).topk(k, dim=1)
    return top_scores, candidates.gather(1, top_candidates)


def _top_k_on_cpu(scores: Tensor, k: int) -> np.ndarray:
    """Return the columns (rows, k) of each row's highest float32 scores. Of equal scores, the first column goes first.

    NumPy sorts with vector instructions, and torch does not. The k-th highest of a row's group maxima is a threshold
    that its k best scores must reach, and the few scores that do are then sorted, for all the rows at once.
    """
    values, (num_queries, num_columns) = scores.numpy(), scores.shape
    if k == 1:
        return values.argmax(1)[:, None]
    num_groups = min(num_columns, max(LEAST_GROUPS, GROUPS_PER_HIT * k))
    maxima = scores[:, : num_columns - num_columns % num_groups].unflatten(1, (-1, num_groups)).amax(1)
    is_below = values < np.sort(maxima.numpy(), 1)[:, -k, None]  # NaN is below nothing, so k scores always remain.
    passed = np.flatnonzero(np.logical_not(is_below, out=is_below))
    rows, bits = passed // num_columns, values.ravel()[passed].view(np.int32)
    # A float's bits order as it does, once those of a negative one are inverted. The key is (row, -score, column).
    keys = ((rows << 32) - (bits ^ ((bits >> 31) & 0x7FFF_FFFF)) - rows) * num_columns + passed
    keys.sort()
    return keys[rows.searchsorted(np.arange(num_queries))[:, None] + np.arange(k)] % num_columns


def hub_penalty(rows: Tensor, queries: Tensor) -> Tensor:
    """Return half of each row's mean cosine to its nearest queries, as (rows,). Both hold unit vectors.

    Ranking by cosine less this penalty is ranking by CSLS (Conneau et al. 2018), which holds back the hubs: rows that
    are near to very many queries.
    """
    blocks = rows.split(block_rows(len(queries), rows.device))
    k = min(CSLS_NEIGHBOURS, len(queries))
    return torch.cat([mean_of_top(inner_products(block, queries), k) for block in blocks]) / 2


def mean_of_top(scores: Tensor, k: int) -> Tensor:
    """Return the mean of the k highest scores of each row, as float32."""
    if scores.dtype == torch.bfloat16 and scores.device.type == "cpu" and k and len(scores):
        # Positive floats order as their bits do, and NumPy selects among 16-bit integers three times as fast.
        bits = np.partition(scores.view(torch.int16).numpy(), -k, axis=1)[:, -k:]
        if bits.min() >= 0:
            return torch.from_numpy(bits.copy()).view(torch.bfloat16).float().mean(1)
    return top_k(scores, k)[0].float().mean(1)


def own_neighbours(rows: Tensor, k: int = 10) -> Tensor:
    """Return the positions (n, k + 1) of each unit row's k nearest other rows, and its own, which it finds too."""
    return nearest(rows, rows, k + 1)[1]


def share_kept(old: Tensor, new: Tensor) -> Tensor:
    """Return, for each row, the share of its `own_neighbours` in `old` that are also in `new`."""
    num_shared = (old[:, :, None] == new[:, None, :]).any(2).sum(1) - 1
    return num_shared.clamp(min=0) / (old.shape[1] - 1)


def neighbours_kept(before: Tensor, after: Tensor, k: int = 10) -> Tensor:
    """Return, for each row, the share of its k nearest neighbours in `before` that still are so in `after`.

    Both hold the same unit rows (n, d), before and after a map.
    """
    return share_kept(own_neighbours(before, k), own_neighbours(after, k))
