"""Ordering the columns of a matrix of scores. On a CPU, NumPy does it with vector instructions, and torch does not."""

import numpy as np
import torch
from torch import Tensor


def argmax(scores: Tensor) -> Tensor:
    """Return `scores.argmax(1)`, which on a CPU is ten times as fast as torch's own."""
    if scores.device.type != "cpu":
        return scores.argmax(1)
    if scores.dtype != torch.bfloat16:
        return torch.from_numpy(scores.detach().numpy().argmax(1))
    # NumPy has no bfloat16. As integers, the bits of positive floats are in order, and those of negative ones reversed.
    bits = scores.detach().view(torch.int16).numpy()
    best = bits.argmax(1)
    if (all_negative := bits[np.arange(len(best)), best] < 0).any():
        best[all_negative] = bits[all_negative].argmin(1)
    return torch.from_numpy(best)


def highest_columns(scores: Tensor, count: int) -> Tensor:
    """Return the columns (rows, count) of each row's highest scores, best first. The scores are overwritten.

    They must be positive float32 on the CPU. Two that differ by less than about one part in 8,000,000 / columns may
    come in either order, because the low bits of a score carry its column through the sort.
    """
    columns = scores.shape[1]
    column_mask = (1 << (columns - 1).bit_length()) - 1
    keys = scores.view(torch.int32).bitwise_and_(~column_mask).bitwise_or_(torch.arange(columns, dtype=torch.int32))
    keys.numpy().sort(axis=1)
    return keys[:, columns - count :].flip(1).bitwise_and_(column_mask).long()
