"""Label probes: one-against-all ridge classifiers, whose held-out AUC says how well vectors still carry a label.

Which rows train or test a probe follows from the labels alone. It is worked out once, on the host, and serves for any
mapping of the rows. Fitting and scoring then never wait for the device.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ucan_dist.data.split import UNKNOWN
from ucan_dist.evaluate.estimate import Estimate, macro_weights
from ucan_dist.evaluate.probes import placements
from ucan_dist.numerics.ridge import Ridge

MOST_CLASSES = 128
"""A label probe covers this many of the commonest labels, which bounds its cost on a column such as chain names."""
LEAST_CLASS_ROWS = 10
"""A label probe leaves out a label with fewer training rows, whose direction would be mostly noise."""
LABEL_RIDGE = 0.05
"""As a share of the mean variance. It keeps the label probe stable where there are fewer rows than dimensions."""
CHANCE_Z = 3.5
"""The standard errors by which an AUC must exceed 0.5. It is strict, since the error counts only the rows scored."""


def is_above_chance(auc: Estimate | None) -> bool:
    """Return whether a label probe's AUC is clearly above 0.5."""
    return auc is not None and auc.mean - 0.5 > CHANCE_Z * auc.error


def frequent_labels(labels: np.ndarray) -> np.ndarray:
    """Return the commonest labels that have enough rows for a probe, in ascending order."""
    values, counts = np.unique(labels[labels != UNKNOWN], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MOST_CLASSES]
    return np.sort(values[commonest[counts[commonest] >= LEAST_CLASS_ROWS]])


@dataclass(frozen=True)
class LabelProbe:
    """The labelled rows that a probe is fitted on, and the classes that it is to tell apart."""

    positions: Tensor
    labels: Tensor
    classes: Tensor

    @classmethod
    def of(cls, labels: np.ndarray, classes: np.ndarray) -> "LabelProbe":
        """Return the probe for all rows whose label is known. A row of none of the `classes` counts against each."""
        positions = np.flatnonzero(labels != UNKNOWN)
        return cls(*map(torch.from_numpy, (positions, labels[positions], classes)))

    def fit(self, rows: Tensor) -> Tensor:
        """Return the coefficients (d, classes), given all the rows (n, d) that the labels were for."""
        if not len(self.classes):
            return rows.T[:, :0]
        rows = rows[self.positions]
        rows -= rows.mean(0)
        return Ridge(rows).solve(rows.T @ (self.labels[:, None] == self.classes).float(), LABEL_RIDGE)


@dataclass(frozen=True)
class ProbeTest:
    """The held-out rows that a label probe is scored on: those whose label is one of its classes."""

    positions: Tensor
    probe_columns: Tensor
    """Which of the probe's classes these rows have."""
    class_indices: Tensor
    """For each row, the place of its class in `probe_columns`."""
    slots: Tensor
    """For each row, how many rows of its class come before it."""
    other_rows: Tensor
    """For each row, the number of rows that have another class."""
    largest_class: int
    weights: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, classes: np.ndarray, least_rows: int = 0) -> "ProbeTest | None":
        """Return the test of a probe for the sorted `classes`, or None with under two of them or too few rows."""
        positions = np.flatnonzero(np.isin(labels, classes))
        present, class_indices, sizes = np.unique(labels[positions], return_inverse=True, return_counts=True)
        if len(present) < 2 or len(positions) < least_rows:
            return None
        places_when_sorted = np.argsort(np.argsort(class_indices, kind="stable"))
        slots = places_when_sorted - (sizes.cumsum() - sizes)[class_indices]
        arrays = positions, classes.searchsorted(present), class_indices, slots, len(positions) - sizes[class_indices]
        rows, columns, indices, slot_indices, other_rows = map(torch.from_numpy, arrays)
        return cls(rows, columns, indices, slot_indices, other_rows, int(sizes.max()), macro_weights(class_indices))

    def auc(self, rows: Tensor, coefficients: Tensor) -> Estimate:
        """Return the one-against-all AUC, averaged over the classes, given all the rows that the labels were for.

        A row's value is the share of other classes' rows that score lower for that row's class.
        """
        scores = rows[self.positions] @ coefficients[:, self.probe_columns]
        is_member = self.class_indices == torch.arange(scores.shape[1], device=scores.device)[:, None]
        # Only a class's own rows are ranked by its scores. They are packed to the left of a (classes, rows) table.
        positives = scores.new_zeros(scores.shape[1], self.largest_class)
        positives[self.class_indices, self.slots] = scores.gather(1, self.class_indices[:, None])[:, 0]
        shares_of_all_rows = placements(positives, scores.T.masked_fill(is_member, torch.inf))
        shares = shares_of_all_rows[self.class_indices, self.slots] * len(scores) / self.other_rows
        return Estimate(shares, torch.from_numpy(self.weights))


def two_fold_probes(labels: np.ndarray) -> list[tuple[LabelProbe, ProbeTest]]:
    """Return a probe fitted on the even rows with its test on the odd ones, and the reverse, as far as labels allow."""
    is_even = np.arange(len(labels)) % 2 == 0
    even, odd = np.where(is_even, labels, UNKNOWN), np.where(is_even, UNKNOWN, labels)
    folds = []
    for training, held_out in ((even, odd), (odd, even)):
        classes = frequent_labels(training[np.isin(training, held_out)])
        if test := ProbeTest.of(held_out, classes):
            folds.append((LabelProbe.of(training, classes), test))
    return folds
