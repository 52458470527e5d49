"""The classifier's temporal convolution (UCAN paper, figure 5), stacked over models as in `numerics.mlp`.

The paper gives no sizes. Each level here has a stride of 2, which gives it the receptive field of a dilated
convolution at a total cost that does not grow with the depth.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ucan_dist.numerics.forward import forward
from ucan_dist.numerics.mlp import init_layers

# Wider kernels and more filters can tell more patterns apart, and every step of every row pays for them.
KERNEL_SIZE = 4
FILTERS = 16
STRIDE = 2
ACTIVATIONS_PER_VALUE = 16
"""About how many floats the convolution holds for each step and channel of its input. Batch sizes are set by it."""
OUTPUT_GAIN = 4
"""Means over time vary little, and without this factor the vector beside them would drown them out."""
SCALE_SAMPLE_SIZE = 100_000
"""How many values of a channel its scale is estimated from, which bounds the time of the median."""


def series_scales(series: np.ndarray) -> np.ndarray:
    """Return (3, channels) for `series` (rows, steps, channels): a typical size s, then a mean and a deviation.

    The last two are those of asinh(value / s), which tames heavy tails such as sums of money have.
    """
    scales = []
    for channel in np.moveaxis(series, 2, 0):
        values = channel[~np.isnan(channel)]
        if not len(values):
            scales.append([1, 0, 1])
            continue
        values = np.random.default_rng(0).choice(values, SCALE_SAMPLE_SIZE).astype(float)
        typical = np.median(np.abs(values[values != 0])) if values.any() else 1
        squashed = np.arcsinh(values / typical)
        scales.append([typical, squashed.mean(), squashed.std() if np.ptp(squashed) else 1])
    return np.array(scales, np.float32).T


def init_convolutions(
    steps: int, channels: int, num_models: int, generator: torch.Generator, device: torch.device
) -> list[Tensor]:
    """Return a weight and a bias for each level, with enough levels to bring `steps` down to one.

    The first level reads two inputs for each channel: the value, and whether there is one.
    """
    num_levels = max(2, (steps - 1).bit_length())
    parameters = []
    for width in [2 * channels] + [FILTERS] * (num_levels - 1):
        parameters += init_layers([KERNEL_SIZE * width, FILTERS], num_models, generator, device)
    return parameters


def summary_width(convolutions: Sequence[Tensor]) -> int:
    """Return the number of features that `summarise_series` gives for each row."""
    return len(convolutions) // 2 * FILTERS


def summarise_series(convolutions: Sequence[Tensor], series: Tensor) -> Tensor:
    """Return each level's mean activation over time, side by side, as (models, rows, summary width).

    `series` is (models, rows, steps, channels), with NaN where there is no value.
    """
    has_value = ~series.isnan()
    activations = torch.cat([series.nan_to_num(0), has_value.to(series.dtype)], -1)
    means = []
    for level in zip(convolutions[::2], convolutions[1::2], strict=True):
        steps, width = activations.shape[2:]
        # Only the past is padded, so that the last window ends on the latest step.
        padded = pad(activations, (0, 0, KERNEL_SIZE - STRIDE + steps % STRIDE, 0))
        windows = padded.flatten(2).unfold(2, KERNEL_SIZE * width, STRIDE * width)
        activations = forward(level, windows.flatten(1, 2)).relu().unflatten(1, windows.shape[1:3])
        means.append(activations.mean(2))
    return OUTPUT_GAIN * torch.cat(means, -1)
