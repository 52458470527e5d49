"""Finding rows that have the same vector, as a chain's outlets or repeated sentences do."""

import numpy as np

COPY_TOLERANCE = 2e-3
"""Rows are copies if they are closer than this share of the rows' typical distance from their mean. It allows for
rounding: float16 keeps a value to about 5e-4."""
PROJECTED_DIMENSIONS = 16
"""Rows are compared in this many random directions. That is cheap at any width, and keeps distances roughly."""
WINDOW = 8
"""Each row is compared with this many before it in sorted order, since unrelated rows may fall between two copies."""


def first_copies(rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows` (n, d), the position of the first row that equals it to within rounding.

    A row that has no earlier copy gets its own position. Sorted along one random direction, copies lie side by side,
    so this takes O(n log n) time.
    """
    projection = np.random.default_rng(0).standard_normal((rows.shape[1], PROJECTED_DIMENSIONS), np.float32)
    points = (rows @ projection).astype(float)
    # The second term is float32's own rounding, which is all the spread there is if every row is the same.
    squared_limit = COPY_TOLERANCE**2 * points.var(0).sum() + 1e-12 * np.square(points).sum(1).mean()
    order = np.argsort(points[:, 0], kind="stable")
    points, along = points[order], points[order, 0]

    # Link each row to a copy before it in sorted order, then follow the links until every group has one root.
    root = np.arange(len(rows))
    for offset in range(1, WINDOW + 1):
        later = np.flatnonzero(np.square(along[offset:] - along[:-offset]) <= squared_limit) + offset
        later = later[np.square(points[later] - points[later - offset]).sum(1) <= squared_limit]
        root[later] = later - offset
    while (root[root] != root).any():
        root = root[root]

    first_of_group = np.full(len(rows), len(rows))
    np.minimum.at(first_of_group, root, order)
    return first_of_group[root][np.argsort(order)]
