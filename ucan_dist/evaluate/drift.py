"""How a domain's raw rows differ from an earlier release's reference rows. None of this needs labels.

Rows are unit vectors (rows, d). They are centred before they are compared, since a large common mean makes every
cosine high whatever else has changed. docs/publishing.md has the measurements behind the thresholds.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from ucan_dist.data.arrays import ranks_within
from ucan_dist.data.reference_rows import ReferenceRows
from ucan_dist.errors import listing
from ucan_dist.records import VectorChange

MOVED_COSINE = 0.8
"""A vector has moved if its centred cosine to the earlier one is lower. Rounding and small updates stay far above."""
LEAST_SHARED_ROWS = 24
"""With fewer ids in common, the nearest rows are too large a share of all rows to tell anything from chance."""
COPY_DISTANCE = 0.01
"""Unit rows this close are copies. The tightest honest domain that was measured has a radius of 0.05."""
COPY_ROWS = 512
"""This many rows give the share of copies to about 0.02, in a millisecond."""
NULL_DRAWS = 4
"""The number of random rotations to average over. With one, chance alone moves the score in few dimensions."""
FAMILIARITY_ERRORS = 6
"""The standard errors by which a score must fall short. It is high because a run may judge ten thousand files, and the
rows of one file are often alike."""
LEAST_JUDGED_ROWS = 20
"""Fewer rows than this are too easily all of one rare kind."""
ENOUGH_ERRORS, LEAST_SCORED_ROWS = 20, 64
"""Of each file, as many rows are scored as put their expected score this many standard errors above 0. Rows of the same
model are then 12 errors clear of either limit below, and more rows would change no decision."""
LEAST_DOMAIN_FAMILIARITY, LEAST_FILE_FAMILIARITY = 0.4, 0.25
"""Rows of the same model measure about 1, and of another 0.2 at most. A file may hold one new kind of row."""


def centred(rows: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the direction of each row from `mean`."""
    offsets = rows - mean
    return offsets / np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1e-12)


def share_of_copies(rows: np.ndarray) -> float:
    """Return the share of rows whose vector is nearly the same as that of at least 2% of the rows, and five rows."""
    rows = rows[:: math.ceil(len(rows) / COPY_ROWS)]
    copies = (rows @ rows.T > 1 - COPY_DISTANCE**2 / 2).sum(1)
    return float((copies >= max(5, 0.02 * len(rows))).mean())


def compare_vectors(
    old_directions: np.ndarray, old_mean: np.ndarray, rows: np.ndarray, mean: np.ndarray
) -> VectorChange | None:
    """Compare the same ids in two releases, whose widths may differ. `rows[i]` is the new vector of old row i.

    A rotation moves every vector and keeps all of its neighbours. A vector that is attached to the wrong id moves too,
    and keeps its neighbours only by chance.
    """
    if len(rows) < LEAST_SHARED_ROWS:
        return None
    old = old_directions.astype(np.float32)
    moved = np.ones(len(rows), bool)
    if old.shape == rows.shape:
        moved = (centred(rows, old_mean) * old).sum(1) < MOVED_COSINE
    if moved.sum() < 2:
        return VectorChange(compared=len(rows), moved=int(moved.sum()))
    # The nearest 4% before are looked for among the nearest 12% now, so that a swap of close ranks does not count.
    nearest = max(2, len(rows) // 25)
    before = _neighbours(old, moved, nearest)
    after = _neighbours(centred(rows, mean), moved, 3 * nearest)
    chance = 3 * nearest / (len(rows) - 1)
    kept = ((before[:, :, None] == after[:, None]).any(2).mean(1) - chance) / (1 - chance)
    return VectorChange(
        compared=len(rows),
        moved=len(kept),
        neighbours_kept=round(float(kept.mean()), 4),
        error=round(float(kept.std()) / len(kept) ** 0.5, 4),
    )


def _neighbours(directions: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` nearest other rows, for each row that the mask `queries` selects."""
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, -np.inf)
    return np.argpartition(-cosines[queries], count, axis=1)[:, :count]


@dataclass(frozen=True)
class Familiarity:
    """How much a group of rows looks like the reference rows, as sums that add up over groups.

    A row's score is its cosine to the nearest reference row, less that cosine after the reference has been rotated at
    random. Rows from an unrelated embedding model therefore score 0 on average, whatever their ids.
    """

    rows: int = 0
    score: float = 0
    """The sum of the rows' scores."""
    expected: float = 0
    """A low estimate of `score` for as many rows from the reference's own model."""
    variance: float = 0
    """The variance of `score` for such rows."""

    def __add__(self, other: Self) -> "Familiarity":
        return Familiarity(
            self.rows + other.rows,
            self.score + other.score,
            self.expected + other.expected,
            self.variance + other.variance,
        )

    def is_below(self, share: float) -> bool:
        """Return whether the score is under this share of the expected one, and too far below it to be chance."""
        shortfall = self.expected - self.score
        surely_lower = self.rows >= LEAST_JUDGED_ROWS and shortfall > FAMILIARITY_ERRORS * self.variance**0.5
        return surely_lower and self.score < share * self.expected


def familiarity_by_file(known: ReferenceRows, rows: np.ndarray, files: np.ndarray) -> dict[int, Familiarity]:
    """Score rows against the `known` reference rows, and sum the scores by each row's number in `files`.

    The rows must be in random order. One that lies beyond the reference's radius from its mean scores less in
    proportion: another model's rows all lie far off in one direction, which may point at a reference row by chance.
    The result is empty if the reference rows are not clearly closer to each other than to rotated rows.
    """
    if (random_rows := known.random_rows) < LEAST_SHARED_ROWS:
        return {}
    reference, rng = known.directions.astype(np.float32), np.random.default_rng(0)
    width = reference.shape[1]
    # Permuting and flipping the coordinates is a rotation that costs no matrix product.
    rotated = [
        reference[:, rng.permutation(width)] * rng.choice(np.array([-1, 1], np.float32), width)
        for _ in range(NULL_DRAWS)
    ]

    def scores(queries: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        return cosines.max(1) - np.stack([(queries @ null.T).max(1) for null in rotated]).mean(0)

    own_cosines = reference[:random_rows] @ reference.T
    np.fill_diagonal(own_cosines, -1)
    own = scores(reference[:random_rows], own_cosines)
    expected, variance = float(own.mean() - 2 * own.std() / len(own) ** 0.5), float(own.var())
    if expected <= 0:
        return {}
    scored = ranks_within(files) < max(LEAST_SCORED_ROWS, ENOUGH_ERRORS**2 * variance / expected**2)
    offsets = (rows[scored] - known.mean) / max(known.radius, 1e-12)
    numbers, file_indices, counts = np.unique(files[scored], return_inverse=True, return_counts=True)
    lengths = np.linalg.norm(offsets, axis=1)
    directions = offsets / np.maximum(lengths[:, None], 1e-12)
    totals = np.bincount(file_indices, scores(directions, directions @ reference.T) / np.maximum(lengths, 1))
    return {
        number: Familiarity(count, total, count * expected, count * variance)
        for number, count, total in zip(numbers.tolist(), counts.tolist(), totals.tolist(), strict=True)
    }


def sign_of_another_model(
    changes: Mapping[str, VectorChange], domains: Mapping[str, Familiarity], files: Mapping[str, Familiarity]
) -> str | None:
    """Return a sentence on the first sign that the rows come from another embedding model, if there is one."""
    for name, change in changes.items():
        if change.is_retraining:
            return (
                f'In domain "{name}", {change.moved} of {change.compared} sampled ids have moved far from the vectors '
                "that they had."
            )
    unfamiliar = [name for name, familiarity in files.items() if familiarity.is_below(LEAST_FILE_FAMILIARITY)]
    if unfamiliar:
        return f"The vectors in {listing(unfamiliar, 3)} lie little nearer to earlier rows than unrelated ones would."
    groups = {f'domain "{name}"': familiarity for name, familiarity in domains.items()}
    groups["the input"] = sum(domains.values(), Familiarity())
    for where, familiarity in groups.items():
        if familiarity.is_below(LEAST_DOMAIN_FAMILIARITY):
            return f"The vectors of {where} lie little nearer to earlier rows than unrelated ones would."
    return None
