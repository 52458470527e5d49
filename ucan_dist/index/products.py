"""The large matrix products of a shard's build, which are the part that a GPU can take over.

Each step hands blocks of rows to an `Offload`, as NumPy arrays, and gets a few numbers for each row back. So a GPU
never holds more than one block, or the sample for k-means, however large the shard is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.device import best_device, host_tensor, plain_torch, retry_out_of_memory
from ucan_dist.numerics.kmeans import assign, k_means, refine_centres

R = TypeVar("R")

BLOCK_VALUES = 1 << 24
"""64 MiB of float32. A call to another process costs little beside that, and a shard still has several to share out."""
GPU_SPEEDUP = 8
"""These steps take a core 1 to 10 microseconds a row, and sending the row to a GPU's process about 0.2."""
TRAINING_ROWS_PER_LIST = 40
"""k-means sees about this many rows for each centroid. FAISS warns of poor centroids with fewer than 39."""
K_MEANS_STRIDES = (4, 4, 2, 2, 1)
"""Each step of k-means takes every n-th of its rows. The early steps need few, and a search scans as few rows with
these lists as after eight steps on all. Rough centroids cost search time but not recall, which is measured later."""


class Offload(Protocol):
    """Runs a function here or in another process, as `GpuClient.run` does."""

    def __call__(self, function: Callable[..., R], *arguments: Any, speedup: float = 1) -> R:
        """Return `function(*arguments)`."""


def run_here(function: Callable[..., R], *arguments: Any, speedup: float = 1) -> R:
    """Return `function(*arguments)` from this process, which uses its own GPU if it has one."""
    return retry_out_of_memory(function)(*arguments)


class Partition(NamedTuple):
    """How a shard's rows are divided into the lists of an IVF index."""

    centroids: np.ndarray
    """(lists, d), without a column for the CSLS penalty."""
    lists: np.ndarray
    """The list of each row, (rows,)."""


def partition_rows(rows: np.ndarray, num_lists: int, offload: Offload) -> Partition:
    """Divide `rows` (rows, d) into lists by k-means."""
    stride = max(1, len(rows) // (num_lists * TRAINING_ROWS_PER_LIST))
    centroids = offload(_centroids, np.ascontiguousarray(rows[::stride]), num_lists, speedup=GPU_SPEEDUP)
    lists = [offload(_assign_lists, rows[block], centroids, speedup=GPU_SPEEDUP) for block in blocks_of(rows.shape)]
    return Partition(centroids, np.concatenate(lists))


def blocks_of(shape: tuple[int, ...]) -> list[slice]:
    """Return the slices in which the rows of a matrix of this shape are handed to an `Offload`."""
    step = max(1, BLOCK_VALUES // shape[1])
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def on_device(array: np.ndarray) -> Tensor:
    """Return an array as a read-only tensor on this process's device."""
    return host_tensor(array).to(best_device())


@plain_torch()
def _centroids(sample: np.ndarray, count: int) -> np.ndarray:
    rows = on_device(sample)
    centres = normalize(k_means(rows, count, steps=0), dim=1)
    for step, stride in enumerate(K_MEANS_STRIDES):
        centres = refine_centres(rows[step % stride :: stride], centres, steps=1)
    return centres.cpu().numpy()


@plain_torch()
def _assign_lists(block: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return assign(on_device(block), on_device(centroids)).cpu().numpy()
