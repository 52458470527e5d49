"""Draws the report's scatter plots and heatmaps as PNG images, for places that run no scripts.

NumPy does this in milliseconds, where a plotting library would be a large dependency for two kinds of picture.
"""

import base64
import struct
import zlib
from collections.abc import Sequence

import numpy as np

SCATTER_PIXELS = 440
"""The side of a scatter plot. It is shown at half of this size, which keeps it sharp on a dense screen."""
MANY_POINTS = 3_000
"""More points than this are drawn smaller, so that fewer are hidden."""
MARGIN = 0.05
"""The share of the side that stays empty at each edge. It is wider than a point, so no point is cut off."""


def scatter(points: np.ndarray, colours: np.ndarray, background: str) -> str:
    """Return the data URI of a plot of `points` (rows, 2) in `colours` (rows, 3). Later points cover earlier ones."""
    low, high = points.min(0), points.max(0)
    shares = 0.5 + (1 - 2 * MARGIN) * (points - (low + high) / 2) / max((high - low).max(), 1)
    radius = 2 if len(points) > MANY_POINTS else 3
    square = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T
    disc = square[np.hypot(*square.T) <= radius + 0.3]
    x, y = ((shares * SCATTER_PIXELS).astype(int)[:, None] + disc).reshape(-1, 2).T
    image = np.tile(rgb([background]), (SCATTER_PIXELS, SCATTER_PIXELS, 1))
    image[y, x] = colours.repeat(len(disc), 0)
    return _png(image)


def heatmap(values: np.ndarray, low: str, middle: str, high: str, cell: tuple[int, int]) -> str:
    """Return the data URI of a heatmap of `values` from -1 to 1. `cell` is the height and width of one, in pixels."""
    channels = [np.interp(values, (-1, 0, 1), ramp) for ramp in rgb([low, middle, high]).T]
    return _png(np.stack(channels, -1).astype(np.uint8).repeat(cell[0], 0).repeat(cell[1], 1))


def rgb(colours: Sequence[str]) -> np.ndarray:
    """Return colours such as "#0072b2" as uint8 of shape (colours, 3)."""
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours], np.uint8)


def _png(image: np.ndarray) -> str:
    """Return uint8 pixels (height, width, 3) as a data URI."""
    height, width, _ = image.shape
    lines = np.insert(image.reshape(height, -1), 0, 0, axis=1)  # Each line begins with its filter, and 0 is none.
    header = struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)  # 8 bits for each of red, green and blue
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND")
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()
