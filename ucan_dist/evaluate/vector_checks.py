"""Checks on one domain's raw vectors against earlier releases, and the choice of its next reference rows."""

from dataclasses import dataclass, field

import numpy as np

from ucan_dist.data.arrays import ranks_within
from ucan_dist.data.lookup import MISSING, KeyIndex
from ucan_dist.data.reference_rows import ReferenceRows
from ucan_dist.evaluate.drift import Familiarity, centred, compare_vectors, familiarity_by_file, share_of_copies
from ucan_dist.records import VectorChange

REFERENCE_VALUES = 1 << 25
"""All domains' reference rows together take about 64 MB at most, unless that would leave a domain under 64 rows."""
UNUSUAL_FILES = 32
"""This many files that the random rows represent worst get two reference rows each, so that a file of a rare kind
of row is known on the next night."""
COMPARED_ROWS = 32
"""How well the random rows represent a file is measured on this many of its rows, which is enough to rank the files."""


@dataclass(frozen=True)
class SampledVectors:
    """One domain's sampled rows. Those that were drawn at random come first, in an order that their keys decide."""

    keys: np.ndarray
    """(rows,) uint64."""
    rows: np.ndarray
    """(rows, d) of length 1."""
    files: np.ndarray
    """The number of the input file that each row came from."""
    random_rows: int
    """This many of the first rows were drawn at random. The rest make sure that each input file is seen."""


@dataclass(frozen=True)
class VectorChecks:
    """What one domain's raw vectors show, which needs no labels."""

    copies: float
    """The share of rows that are nearly the same as many others, as placeholder vectors are."""
    change: VectorChange | None
    """How the vectors of the same ids have changed since the current release."""
    reference: ReferenceRows
    """The rows that the new release keeps, for later runs to compare with."""
    change_since_reused: VectorChange | None = None
    """How they have changed since the release whose map is reused."""
    familiarity: dict[int, Familiarity] = field(default_factory=dict)
    """For each input file, by its number: how much its rows look like those of the release whose map is reused."""


def reference_size(domains: int, dimension: int) -> int:
    """Return how many random rows of each domain a release keeps. With 256, a share is known to about 0.03."""
    return max(64, min(256, REFERENCE_VALUES // (domains * dimension)))


def check_vectors(
    sampled: SampledVectors,
    current: ReferenceRows | None,
    reused: ReferenceRows | None,
    size: int,
    map_fingerprint: str,
) -> VectorChecks:
    """Compare the rows with the `current` release's reference and the `reused` one's, and pick `size` new ones."""
    mean = sampled.rows[: sampled.random_rows].mean(0)
    copies = share_of_copies(sampled.rows[: sampled.random_rows])
    change, reference = _compare(sampled, mean, current), _pick_reference(sampled, mean, size, map_fingerprint)
    if reused is None or copies > 0.5:  # Placeholders are no sign of another model, and have a check of their own.
        return VectorChecks(copies, change, reference)
    familiarity = familiarity_by_file(reused, sampled.rows, sampled.files)
    since_reused = change if reused is current else _compare(sampled, mean, reused)
    return VectorChecks(copies, change, reference, since_reused, familiarity)


def _compare(sampled: SampledVectors, mean: np.ndarray, old: ReferenceRows | None) -> VectorChange | None:
    """Compare the random rows of an `old` reference with the sampled rows that have the same keys."""
    if old is None:
        return None
    positions = KeyIndex(sampled.keys).find(old.keys[: old.random_rows])
    shared = np.flatnonzero(positions != MISSING)
    return compare_vectors(old.directions[shared], old.mean, sampled.rows[positions[shared]], mean)


def _pick_reference(sampled: SampledVectors, mean: np.ndarray, size: int, map_fingerprint: str) -> ReferenceRows:
    """Return the first `size` random rows, and two rows from each of the files that those represent worst."""
    random_rows = min(size, sampled.random_rows)
    chosen = [np.arange(random_rows)]
    others = random_rows + np.flatnonzero(ranks_within(sampled.files[random_rows:]) < COMPARED_ROWS)
    if len(others):
        _, files, counts = np.unique(sampled.files[others], return_inverse=True, return_counts=True)
        cosines = centred(sampled.rows[others], mean) @ centred(sampled.rows[:random_rows], mean).T
        closeness = np.bincount(files, cosines.max(1)) / counts
        chosen += [others[files == file][:2] for file in closeness.argsort()[:UNUSUAL_FILES]]
    positions = np.concatenate(chosen)
    return ReferenceRows.of(sampled.keys[positions], sampled.rows[positions], mean, random_rows, map_fingerprint)
