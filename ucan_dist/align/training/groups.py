"""Dividing the sources into groups. A group is fitted as one stack of models, so it must fit in memory."""

import math
from collections.abc import Sequence

import torch

from ucan_dist.align.baselines import JOINT_METHODS
from ucan_dist.config import Align
from ucan_dist.device import gpu_memory, memory_scale
from ucan_dist.numerics.principal import kept_directions

MAX_GROUP_SIZE = 64
"""Stacking shares each call's overhead between models. Past this many, little of it is left to share."""
CPU_MEMORY_BYTES = 512 << 20
"""On a CPU a larger group is no faster, and every worker holds one."""
GPU_MEMORY_SHARE = 0.25
"""The rest is for the next group as it is loaded, the target, blocks of scores, and the error of the estimate."""
SMALL_GPU_BYTES = 16 << 30
"""The driver of a run plans the groups without seeing a GPU, so it plans for the smallest card in common use."""


def working_memory(device: torch.device | None) -> int:
    """Return the bytes that one group may take on `device`. None stands for a CPU."""
    if device and device.type == "cuda":
        return int(GPU_MEMORY_SHARE * gpu_memory(device) * memory_scale())
    return CPU_MEMORY_BYTES


def group_size(dimension: int, sample_rows: int, memory_bytes: int) -> int:
    """Return how many sources can be fitted together in `memory_bytes`."""
    # In float32, a source needs about four copies of its sample, and a hundred matrices for its starts' folds.
    source_bytes = 4 * dimension * (4 * sample_rows + 100 * kept_directions(dimension))
    return max(1, min(MAX_GROUP_SIZE, memory_bytes // source_bytes))


def split_sources(sources: Sequence[str], align: Align, size: int) -> list[list[str]]:
    """Return groups of at most `size` sources, as equal as can be. A method that fits all together gets one group."""
    if not sources:
        return []
    count = 1 if align.method in JOINT_METHODS else math.ceil(len(sources) / size)
    return [list(sources[first::count]) for first in range(count)]
