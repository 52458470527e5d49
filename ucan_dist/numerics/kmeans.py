"""Spherical k-means in torch, for the rotation search and for the shards' inverted lists.

scikit-learn's `KMeans` takes 2.5 times as long (`benchmarks/measure.py libraries`), and cannot use a GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.device import fast_dtype, seeded, to_device
from ucan_dist.numerics.neighbours import block_rows
from ucan_dist.numerics.ordering import argmax


def assign(rows: Tensor, centres: Tensor) -> Tensor:
    """Return, for each of the unit `rows` (n, d), the index of the centre with which it has the largest inner product.

    The products are taken in bfloat16 where the hardware supports it, so a near tie may go either way.
    """
    device, dtype = centres.device, fast_dtype(centres.device)
    columns = centres.T.to(dtype).contiguous()
    blocks = rows.split(block_rows(4 * len(centres), device))
    return torch.cat([argmax(block.to(device, dtype) @ columns) for block in blocks])


def k_means(rows: Tensor, count: int, steps: int, seed: int = 0) -> Tensor:
    """Return `count` unit centres (count, d) for the unit `rows` (n, d), after `steps` iterations from random rows."""
    return k_means_of_each([(rows, count, seed)], steps)[0]


def k_means_of_each(problems: Sequence[tuple[Tensor, int, int]], steps: int) -> list[Tensor]:
    """Return `k_means` for each (rows, count, seed). Their random draws reach the device in one copy."""
    draws = [torch.randperm(len(rows), generator=seeded(seed))[:count] for rows, count, seed in problems]
    draws = to_device(draws, problems[0][0].device)
    return [refine_centres(rows, rows[drawn], steps) for (rows, _, _), drawn in zip(problems, draws, strict=True)]


def refine_centres(rows: Tensor, centres: Tensor, steps: int) -> Tensor:
    """Return the unit `centres` after `steps` more iterations on `rows`."""
    for _ in range(steps):
        # The trace of the old centre keeps one that has lost all its rows where it is.
        sums = (1e-6 * centres).index_add_(0, assign(rows, centres), rows)
        centres = normalize(sums, dim=1)
    return centres
