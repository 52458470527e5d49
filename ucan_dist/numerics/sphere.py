"""Scaling rows to a fixed length, in NumPy or torch."""

from ucan_dist.numerics.backend import Array, row_max, row_norm, rsqrt


def unit(rows: Array) -> Array:
    """Return the rows (..., d) with length 1. Dividing by the largest entry first keeps the squares within float32."""
    scaled = rows / row_max(abs(rows)).clip(min=1e-38)
    return scaled / row_norm(scaled).clip(min=1e-12)


def scale_to_sphere(rows: Array) -> Array:
    """Return the rows (..., d) with length sqrt(d), at which a coordinate has a variance near 1, as an MLP expects."""
    return rows * rsqrt((rows**2).mean(-1, keepdims=True).clip(min=1e-24))
