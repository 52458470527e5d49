"""Drawing rows in proportion to their weights, in NumPy or torch."""

from ucan_dist.numerics.backend import Array, namespace


def systematic_resample(weights: Array, size: int) -> Array:
    """Return `size` row indices in ascending order, in which each row appears in proportion to its weight.

    Nothing is random: the indices are read off the cumulative `weights` (rows,) at evenly spaced points.
    """
    xp = namespace(weights)
    cumulative = weights.cumsum(0, dtype=xp.float64)
    points = (xp.arange(size, device=weights.device) + 0.5) * (cumulative[-1] / size)
    return xp.searchsorted(cumulative, points).clip(None, len(weights) - 1)
