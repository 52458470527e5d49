"""Giving more weight to the directions that carry the kept labels, in the target and in every source.

A ridge regression predicts the labels from a domain's vectors. Each label's prediction is laid along that label's
direction in the target, and added to the vector. Rows that probably share a label then lie closer together, in any two
domains. All of this is linear, so a map is still one matrix and one bias.

The constants were chosen together on real venues, and checked on the other data sets of docs/results.md.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts.closed_form import WeightedPair
from ucan_dist.data.split import UNKNOWN, Sample
from ucan_dist.numerics.low_rank import Matrix, plus_product
from ucan_dist.numerics.principal import spread_rows
from ucan_dist.numerics.ridge import Ridge, fewest_rows

LEAST_CLASS_ROWS = 5
"""A label gets a direction if this many of the target's training rows have it. Names and spellings get none."""
MOST_CLASSES = 1_024
"""Only this many of a column's commonest labels get a direction, which bounds the cost."""
HALF_TRUST_ROWS = 15
"""A label with this many rows in a domain counts half there, because its centroid is largely noise."""
RARITY_POWER = 0.35
"""A label's prediction grows with its share of the rows to this power. At 1, which is plain regression, the commonest
labels would drown the rest. At 0, the noise in the rarest ones would."""
PREDICTION_RIDGE = 0.5
"""The ridge of the predictions, as a share of the mean variance. Less gains precision, and loses stability."""
DIRECTION_RIDGE = 0.8
"""A label's direction is its centroid, whitened with this ridge. That leans it away from the directions of most
variance, where the rest of a row's meaning lies."""
PROBE_RIDGE = 0.06
"""The ridge of the label classifiers that `SourceWeighting` lines up. It is as slight as a user's would be."""
PROBE_AGREEMENT = 0.7
"""How far the target's classifier is made to agree with the source's own. The rest keeps what the target has learnt
from its greater number of rows."""
PROBE_DAMPING = 0.2
"""The ridge on that correction, which keeps it small where two labels' classifiers are nearly the same."""
MEAN_KEPT = 0.2
"""A weighted target keeps this much of its mean, as a share of its rows' spread. Rows near the mean then have a
direction of their own, and keep more of their neighbours. More than this costs precision."""
RECENTRING_STEPS = 3
"""Rows are normalised after the bias is added, so one correction does not close the whole gap between two means."""


@dataclass(frozen=True)
class LabelClasses:
    """One sample's labels, as indices into the labels that have a direction. All columns share one numbering."""

    indices: Tensor
    """(label columns, rows). A row with another label, or with none, has the index `count`."""
    is_labelled: Tensor
    """(label columns, rows): 1 or 0."""
    columns: Tensor
    """(count,): the label column of each class."""
    count: int
    present: int
    """The most classes that the sample's training rows have in one column."""

    @classmethod
    def of(cls, sample: Sample, classes: list[np.ndarray]) -> "LabelClasses":
        """Return the indices on the host, given each column's sorted `classes`."""
        sizes = [len(column_classes) for column_classes in classes]
        labels, count = sample.host_labels.T, sum(sizes)
        indices, present = np.full(labels.shape, count), 0
        for column, column_classes in enumerate(classes):
            has_class = np.isin(labels[column], column_classes)
            indices[column, has_class] = sum(sizes[:column]) + column_classes.searchsorted(labels[column, has_class])
            present = max(present, len(np.setdiff1d(indices[column, sample.training], [count])))
        arrays = indices, (labels != UNKNOWN).astype(np.float32), np.repeat(np.arange(len(sizes)), sizes)
        class_indices, is_labelled, columns = map(torch.from_numpy, arrays)
        return cls(class_indices, is_labelled, columns, count, present)

    def centroids(self, rows: Tensor, mean: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each class's centroid (d, count), its share of the labelled rows, and how far to trust it (count,).

        A centroid is taken from the mean of the rows that have a label in its column, and is 0 if it has no rows.
        `mean` (d,) is taken from all the rows first, which keeps more digits of their sums.
        """
        sums, totals, sizes = rows.new_zeros(self.count + 1, rows.shape[1]), *rows.new_zeros(2, self.count + 1)
        weighted_rows = (rows - mean).mul_(weights[:, None])
        for indices in self.indices:
            sums.index_add_(0, indices, weighted_rows)
            totals.index_add_(0, indices, weights)
            sizes.index_add_(0, indices, weights.sign())
        sums, totals, sizes = sums[:-1], totals[:-1], sizes[:-1]
        labelled_totals = (self.is_labelled @ weights).clamp(min=1e-12)
        labelled_means = self.is_labelled @ weighted_rows / labelled_totals[:, None]
        centroids = (sums - totals[:, None] * labelled_means[self.columns]) / totals.clamp(min=1e-12)[:, None]
        return centroids.T, totals / labelled_totals[self.columns], sizes / (sizes + HALF_TRUST_ROWS)


def weighted_classes(target: Sample) -> list[np.ndarray]:
    """Return, for each label column, the sorted labels that get a direction. A column with only one gets none."""
    classes = []
    for labels in target.host_labels[target.training].T:
        values, counts = np.unique(labels[labels != UNKNOWN], return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:MOST_CLASSES]
        frequent = np.sort(values[commonest[counts[commonest] >= LEAST_CLASS_ROWS]])
        classes.append(frequent if len(frequent) > 1 else frequent[:0])
    return classes


class LabelRegression:
    """A domain's ridge regressions from its rows to the classes, fitted on the rows whose `weights` are not 0.

    The covariance is that of all those rows, with or without a label, so a column that is mostly null loses little.
    """

    def __init__(self, rows: Tensor, classes: LabelClasses, weights: Tensor) -> None:
        shares = weights / weights.sum().clamp(min=1e-12)
        self.mean = shares @ rows
        self.spread_rows = fewest_rows(spread_rows(rows, shares, self.mean))
        """Rows whose Gram matrix is the covariance. The norm of their product with a matrix is the spread under it."""
        self.centroids, class_shares, self.trust = classes.centroids(rows, self.mean, weights)
        self.ridge = Ridge(self.spread_rows)
        predictor, self.probe = (self.ridge.solve(self.centroids, ridge) for ridge in (PREDICTION_RIDGE, PROBE_RIDGE))
        self.predictor = predictor * class_shares**RARITY_POWER * self.trust
        """(d, classes): the coefficients that predict the classes, each scaled by how much it is to count."""
        between = class_shares * self.centroids.square().sum(0) / self.spread_rows.square().sum().clamp(min=1e-24)
        # By chance alone, each class's centroid takes one row's share of the variance.
        between = between - self.trust.sign() / (classes.is_labelled @ weights.sign()).clamp(min=1)[classes.columns]
        by_column = between.new_zeros(len(classes.indices)).index_add_(0, classes.columns, between)
        self.label_spread = by_column.max().clamp(0, 1).sqrt()
        """The share of the rows' spread that lies between the classes of the column that has the most."""


@dataclass(frozen=True)
class TargetWeighting:
    """The target's label directions, and the map that weights them."""

    centring: DomainMap
    """The target's map before any weighting. Starts are fitted into its space."""
    directions: Tensor
    """(classes, d): where each class's prediction is laid."""
    predictor: Tensor
    """(d, classes), with the target's weight in it."""
    shift: Tensor
    """(d,): what is added last."""
    probe: Tensor
    """(d, classes): unit coefficients of label classifiers on the mapped target."""
    probe_inverse: Tensor
    """(classes, d): the least change to a row that raises each classifier's score by about 1."""

    @classmethod
    def fit(cls, regression: LabelRegression, centring: DomainMap, weight: float) -> "TargetWeighting":
        """Return the weighting in which the target's predictions have `weight` times the spread of its rows."""
        spread = regression.spread_rows
        whitened = regression.ridge.solve(normalize(regression.centroids, dim=0), DIRECTION_RIDGE)
        directions = whitened.T * regression.trust[:, None]
        predictor = regression.predictor * weight * _ratio(spread, spread @ regression.predictor @ directions)

        def weighted(rows: Tensor) -> Tensor:
            return rows + rows @ predictor @ directions

        probe = normalize(Ridge(weighted(spread)).solve(weighted(regression.centroids.T).T, PROBE_RIDGE), dim=0)
        mean_eigenvalue = probe.shape[1] / len(probe)
        inverse = Ridge(probe.T).solve(probe, PROBE_DAMPING / mean_eigenvalue)
        kept = MEAN_KEPT * weighted(spread).norm() * (weight > 0)
        shift = regression.mean * (kept / regression.mean.norm().clamp(min=1e-12)).clamp(max=1)
        return cls(centring, directions, predictor, shift, probe, inverse.T / mean_eigenvalue)

    @property
    def target_map(self) -> DomainMap:
        return self.carry(self.centring)

    def carry(self, start: DomainMap) -> DomainMap:
        """Return a map into the centred target's space, followed by the target's own weighting."""

        def weighted(rows: Tensor) -> Tensor:
            return rows + rows @ self.predictor @ self.directions

        matrix = plus_product(start.matrix, start.matrix @ self.predictor, self.directions)
        clusters = start.clusters and replace(start.clusters, shifts=weighted(start.clusters.shifts))
        return replace(start, matrix=matrix, bias=weighted(start.bias) + self.shift, clusters=clusters)


class SourceWeighting:
    """Weights the label directions of one source by its own labels, on top of a start into the centred target.

    A source's own regression sees how its labels differ from the target's, which no rotation of the target's can.
    """

    def __init__(self, pair: WeightedPair, classes: LabelClasses, target: TargetWeighting) -> None:
        self._pair, self._classes, self._target = pair, classes, target

    @cached_property
    def _regression(self) -> LabelRegression:
        return LabelRegression(self._pair.source.rows, self._classes, self._pair.source.weights * self._pair.usable)

    def weighted(self, start: DomainMap, weight: float) -> DomainMap:
        """Return `start` plus predictions with `weight` times its spread. With 0, it has the target's weighting.

        The result has the mean and the spread that the target's weighting would give it.
        """
        target = self._target
        carried = target.carry(start)
        if not weight:
            return carried
        regression, spread = self._regression, self._regression.spread_rows
        scale = weight * _ratio(spread @ start.matrix, spread @ regression.predictor @ target.directions)
        matrix = plus_product(start.matrix, scale * regression.predictor, target.directions)
        matrix = plus_product(matrix, self._probe_correction(matrix), target.probe_inverse)
        matrix = matrix * _ratio(spread @ carried.matrix, spread @ matrix)
        bias = carried.bias + (regression.mean @ carried.matrix - regression.mean @ matrix)
        return replace(carried, matrix=matrix, bias=bias)

    def _probe_correction(self, matrix: Matrix) -> Tensor:
        """Return the change (d, classes) to the target's classifiers under `matrix` that makes them the source's.

        Classifiers lean on directions of little variance, so this hardly moves a row, and yet makes them transfer.
        """
        regression, transferred = self._regression, matrix @ self._target.probe
        spreads, own_spreads = ((regression.spread_rows @ side).norm(dim=0) for side in (transferred, regression.probe))
        own = regression.probe * spreads / own_spreads.clamp(min=1e-12)
        return PROBE_AGREEMENT * (own - transferred) * regression.trust.sqrt()


def recentred_start(start: DomainMap, pair: WeightedPair, mapped_target: Tensor) -> DomainMap:
    """Return the start with a bias under which the two domains have the same mean after their rows are normalised.

    Equal means before that step do not give equal means after it, and a linear probe would find the difference.
    """
    source_shares, target_shares = (normalize(w, p=1, dim=0) for w in (pair.source_weights, pair.target_weights))
    target_mean, rows = target_shares @ mapped_target, replace(start, sphere=False).apply_start(pair.source.rows)
    shift = torch.zeros_like(target_mean)
    for _ in range(RECENTRING_STEPS):
        lengths = rows.norm(dim=1).clamp(min=1e-12)
        step = (target_mean - (source_shares / lengths) @ rows) * (source_shares @ lengths)
        rows += step
        shift += step
    return replace(start, bias=start.bias + shift)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the ratio of two matrices' norms, or 0 if the second is 0."""
    norm = denominator.norm()
    return torch.where(norm > 1e-20, numerator.norm() / norm, 0)
