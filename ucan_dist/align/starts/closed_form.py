"""Affine starts that follow from means, covariances and label centroids, fitted for many sources at once.

An anchor is a label that both domains have. Its two centroids are a pair of points that the map should bring together.

The matrices of wide vectors, and those of a few anchors at any width, are `LowRank`, and are solved for in their span.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from ucan_dist.align.model import DomainMap
from ucan_dist.data.split import UNKNOWN, Sample
from ucan_dist.device import to_device
from ucan_dist.evaluate.overlap import Overlap
from ucan_dist.numerics.linalg import Spectrum, gaussian_transport, largest_gain, nearest_rotation
from ucan_dist.numerics.low_rank import LowRank, Matrix, compact, inner_product
from ucan_dist.numerics.principal import LowRankSpectrum, Moments, spectrum_of
from ucan_dist.numerics.span import cross_product, in_span, stack, unstack

# A rotation is the Procrustes solution for a weighted sum of matrices, each with a largest singular value of about 1.
# The anchors' matrix, or in self-learning that of the matched rows, has weight 1.
IDENTITY_WEIGHT = 0.05
"""The weight of no rotation at all. It is small, so it settles only the directions that nothing else does."""
MEAN_WEIGHT = 0.5
"""The weight of lining up the two means. It is below the anchors', so that labels win where the two disagree."""
ROTATION_MEAN_WEIGHT = 1.5
"""The same in a plain rotation. It must outweigh the pull toward the identity, or the two means would stay apart."""
SHAPE_WEIGHT = 1.0
"""The weight of lining up directions of like variance. More matches the covariances better, and the anchors worse."""
ANCHOR_WEIGHT = 0.5
"""The weight of the anchors in self-learning. They steady the result, and the far more numerous matches lead."""
SHAPE_STEPS = 16
"""The fixed-point steps that line up directions of like variance. Each costs one Procrustes solution."""
MOST_RESHAPING = 0.7
"""The share of the difference in covariance that `reshaped` removes, given many rows. More hides the domain
better, and changes more of each row's neighbours."""
LEAST_SQUARED_MEAN = 0.05
"""The squared length, beyond sampling error, that a mean of unit rows needs for its direction to be used."""
LEAST_SCALE_ROWS = 10
"""With fewer rows, part of a source's mean is left in, and a scale would enlarge that part."""
SHRINKAGE, SHRINKAGE_PER_DIMENSION = 0.05, 0.5
"""Each eigenvalue of a covariance is raised by (0.05 + 0.5 d / rows) times their mean, so that whitening does not blow
up noise. The fewer rows there are for each dimension, the closer the covariance is taken to be to a sphere's."""

WeightsKey = tuple[Overlap, str, tuple[int, int] | bool]
MomentCache = dict[WeightsKey, Moments]


@dataclass(frozen=True)
class WeightedPair:
    """What a map is fitted on: both samples, with a weight for each row that is 0 where the row is held out."""

    source: Sample
    target: Sample
    source_weights: Tensor
    target_weights: Tensor
    usable: Tensor
    """(source rows,): 1 for each row that is not held out, whether it overlaps the target or not, and otherwise 0."""
    source_weights_key: WeightsKey
    target_weights_key: WeightsKey
    """These identify the weights, by the overlap that they come from and the rows that they leave out."""

    @classmethod
    def from_overlap(
        cls, source: Sample, target: Sample, overlap: Overlap, held_out: slice | None = None
    ) -> "WeightedPair":
        """Weight the rows by `overlap`, leaving out the test rows.

        With `held_out`, the target's validation rows are left out too, and so are those source rows, unless they are
        the only ones that have any weight.
        """
        usable, target_weights = torch.ones_like(overlap.source), overlap.target.clone()
        usable[source.test] = target_weights[target.test] = 0
        if held_out is not None:
            target_weights[target.validation] = 0
            usable[held_out] *= (usable * overlap.source).count_nonzero() <= overlap.source[held_out].count_nonzero()
        source_key = overlap, "source", held_out is not None and (held_out.start, held_out.stop)
        target_key = overlap, "target", held_out is not None
        return cls(source, target, usable * overlap.source, target_weights, usable, source_key, target_key)


def fit_target_map(target: Sample) -> DomainMap:
    """Return the map that centres the target. Without it, the few rows nearest the mean would answer every query.

    Without labels, it takes out only as much of the mean as all rows have in common. That is 98% on word2vec vectors.
    Where the mean is long only because one cluster is large, taking it all would scatter that cluster's neighbours.
    """
    rows = target.rows[target.fitting]
    mean, share = rows.mean(0), _mean_share(len(rows))
    if (target.host_labels == UNKNOWN).all():
        projections = rows @ normalize(mean, dim=0)
        common = projections.mean().square() / projections.square().mean().clamp(min=1e-12)
        share = share * common**2  # On blood cells, squaring keeps 0.02 more neighbours for 0.001 of precision.
    return DomainMap.shift(-mean * share)


def count_anchors(source: Sample, target: Sample) -> int:
    """Return the largest number of labels that the fitting rows of both domains share in any one column."""
    return max(map(len, _shared_labels(source, target)), default=0)


class StartFitter:
    """Fits one kind of start for many pairs as a stack. Every tensor here has a leading axis for the pairs.

    Each method that fits a start returns a map for each pair, into the space that `target_map` puts the target in.
    `cache` keeps the moments between instances, since a source's starts all share them.
    """

    def __init__(self, pairs: Sequence[WeightedPair], target_map: DomainMap, cache: MomentCache | None = None) -> None:
        self._pairs, self._target_map = pairs, target_map
        cache, self._sources, self._targets = {} if cache is None else cache, list[Moments](), list[Moments]()
        for pair in pairs:
            for found, key, sample, weights in (
                (self._sources, pair.source_weights_key, pair.source, pair.source_weights),
                (self._targets, pair.target_weights_key, pair.target, pair.target_weights),
            ):
                if key not in cache:
                    cache[key] = Moments(sample.rows, weights)
                found.append(cache[key])
        self._source_mean, self._target_mean, self._source_size, target_size = (
            torch.stack([getattr(moments, name) for moments in side])
            for name in ("mean", "size")
            for side in (self._sources, self._targets)
        )
        self._dimension = self._source_mean.shape[1]
        smaller_size = torch.minimum(self._source_size, target_size)
        self._shrinkage = SHRINKAGE + SHRINKAGE_PER_DIMENSION * self._dimension / smaller_size
        no_columns = self._source_mean[..., None][..., :0]
        self._identity = LowRank(no_columns.new_ones(len(pairs), 1, 1), no_columns, no_columns.mT)

    @cached_property
    def _source_spectrum(self) -> Spectrum | LowRankSpectrum:
        return spectrum_of(stack([moments.covariance for moments in self._sources]), self._shrinkage)

    @cached_property
    def _target_spectrum(self) -> Spectrum | LowRankSpectrum:
        return spectrum_of(stack([moments.covariance for moments in self._targets]), self._shrinkage)

    def centre(self) -> list[DomainMap]:
        """Fit a shift from the source's weighted mean to the target's, and a scale that gives it the same variance.

        Scaling rows to length 1 shrinks a domain that lies far from the origin. Copies of one row keep their scale.
        """
        source_variance, target_variance = (
            torch.stack([moments.variance for moments in side]) for side in (self._sources, self._targets)
        )
        has_scale = (torch.minimum(source_variance, target_variance) > 1e-12) & (self._source_size >= LEAST_SCALE_ROWS)
        scales = torch.where(has_scale, target_variance / source_variance, 1).sqrt()
        return self._with_biases(self._identity * scales[:, None, None])

    def transport(self) -> list[DomainMap]:
        """Fit the optimal transport between two Gaussians, after the least rotation that lines up their means."""
        rotation = in_span(nearest_rotation, self._mean_cross_covariance() + IDENTITY_WEIGHT * self._identity)
        covariances = rotation.mT @ self._source_spectrum.power(1) @ rotation, self._target_spectrum.power(1)
        transport = in_span(lambda *both: gaussian_transport(*map(Spectrum, both)), symmetric=covariances)
        return self._with_biases(rotation @ transport)

    def anchored(self, pulls: Sequence[float]) -> list[DomainMap]:
        """Fit a rotation by Procrustes on the anchors' centroids, with one of `pulls` for each pair.

        The centroids are matched after whitening. That lines up the two domains' label classifiers, and not just their
        directions of most variance. A pull is the weight of no rotation at all, so a direction turns only as far as the
        anchors' evidence outweighs it.
        """
        terms = self._whitened(self.anchor_cross_covariance()) + ROTATION_MEAN_WEIGHT * self._mean_cross_covariance(0)
        weights = torch.stack([self._shrinkage.new_full((1, 1), pull) for pull in pulls])  # This copies nothing.
        rotation = in_span(nearest_rotation, terms + self._identity * weights)
        scales = (self._target_spectrum.trace / self._source_spectrum.trace).sqrt()
        return self._with_biases(rotation * scales[:, None, None])

    def reshaped(self, shape_steps: int = SHAPE_STEPS) -> list[DomainMap]:
        """Fit an anchored rotation that also removes most of the difference in covariance, which hides the domain.

        A direction that the anchors leave free stays where it is, unless the target varies far more or less along it.
        It then turns toward one of like variance, which leaves less for training to bend.
        """
        source, target = self._source_spectrum, self._target_spectrum
        anchors = self._whitened(self.anchor_cross_covariance())
        fixed_terms = anchors + MEAN_WEIGHT * self._mean_cross_covariance() + IDENTITY_WEIGHT * self._identity

        def lined_up(terms: Tensor, *shapes: Tensor) -> Tensor:
            rotation = nearest_rotation(terms)
            for _ in range(shape_steps):
                rotation = nearest_rotation(terms + SHAPE_WEIGHT * shapes[0] @ rotation @ shapes[1])
            return rotation

        rotation = in_span(lined_up, fixed_terms, symmetric=(source.shape(), target.shape()) if shape_steps else ())
        # A reshaping of 1 would whiten the source and give it the target's covariance. Few rows get little of it.
        reshaping = (MOST_RESHAPING * self._source_size / (self._source_size + self._dimension))[:, None, None]
        return self._with_target_scale(source.power(-reshaping / 2) @ rotation @ target.power(reshaping / 2))

    def from_matches(self, match_covariance: Matrix, anchor_covariance: Matrix | None = None) -> list[DomainMap]:
        """Fit a map from the cross-covariance (pairs, d, d) of matched rows, and optionally that of the anchors.

        The steps are whitening, rotation, reweighting each direction by how well the matches agree along it, and
        de-whitening. They follow Artetxe et al. (2018), with all of the reweighting on the source's side.
        """
        cross = self._whitened(match_covariance)
        if anchor_covariance is not None:
            cross = cross + ANCHOR_WEIGHT * self._whitened(anchor_covariance)

        def reweighted(cross: Tensor) -> Tensor:
            """Scale each direction by the root of its singular value. The floor keeps weak ones from vanishing."""
            floor = 0.01 * cross.shape[-1] / self._dimension
            return nearest_rotation(cross) @ Spectrum(cross.mT @ cross, floor).power(0.25)

        source, target = self._source_spectrum, self._target_spectrum
        return self._with_target_scale(source.power(-0.5) @ in_span(reweighted, cross) @ target.power(0.25))

    def anchor_cross_covariance(self) -> Matrix:
        """Return the cross-covariance (pairs, d, d) of the anchors' centroids in the source and in the target.

        It is a weighted sum of the outer products of each anchor's two centroids, in which columns count equally.
        """
        samples = {id(pair.source): (pair.source, pair.target) for pair in self._pairs}
        anchors = to_device({key: _find_anchors(*both) for key, both in samples.items()}, self._source_mean.device)
        covariances, key, target_centroids = [], None, []
        for pair, source_mean, target_mean in zip(self._pairs, self._source_mean, self._target_mean, strict=True):
            columns = anchors[id(pair.source)]
            if pair.target_weights_key != key:  # A source's folds follow one another, and share the target's centroids.
                key = pair.target_weights_key
                target_centroids = [rows.centroids(pair.target, pair.target_weights) for _, rows in columns]
            source_sides, target_sides = [source_mean[None][:0]], [target_mean[None][:0]]
            for (rows, _), (centroids, sizes) in zip(columns, target_centroids, strict=True):
                source_centroids, source_sizes = rows.centroids(pair.source, pair.source_weights)
                # Each anchor is weighted by the inverse of the variance of the difference between its two centroids.
                weights = source_sizes * sizes / (source_sizes + sizes).clamp(min=1)
                # The centroid of a domain's only label is its mean, which gives no direction.
                shares = normalize(weights, p=1, dim=0) * (weights.count_nonzero() >= 2)
                source_sides.append((source_centroids - source_mean) * shares)
                target_sides.append(centroids - target_mean)
            covariances.append(cross_product(torch.cat(source_sides), torch.cat(target_sides)))
        return stack(covariances)

    def _mean_cross_covariance(self, power: float = 0.5) -> LowRank:
        """Return a cross-covariance of rank 1 and norm 1 that pairs the directions of the two means.

        The default `power` of the covariances suits a map that whitens the rows, and 0 suits a plain rotation.

        On a sphere the rows curve around their mean, and how far a row lies from it says how typical the row is. That
        is one direction on which any two domains agree without labels. If a mean is near the origin, the result is 0.
        """
        source_direction = normalize(self._source_spectrum.power(power) @ self._source_mean[..., None], dim=1)
        target_direction = normalize(self._target_spectrum.power(power) @ self._target_mean[..., None], dim=1)
        squared_length = torch.minimum(self._source_mean.square().sum(1), self._target_mean.square().sum(1))
        # Sampling error alone gives the mean of n unit rows a squared length of about 1 / n.
        has_direction = squared_length > LEAST_SQUARED_MEAN + 3 / self._source_size
        return LowRank(None, source_direction * has_direction[:, None, None], target_direction.mT)

    def _whitened(self, cross_covariance: Matrix) -> Matrix:
        """Return the cross-covariance of the whitened domains, scaled to a largest singular value of about 1."""
        source, target = self._source_spectrum.power(-0.5), self._target_spectrum.power(-0.5)
        if not isinstance(cross_covariance, LowRank):
            whitened = source @ cross_covariance @ target
            return whitened / largest_gain(whitened)
        left, right = source @ cross_covariance.left, cross_covariance.right @ target
        # An orthonormal factor changes no singular value.
        return LowRank(None, left / largest_gain((torch.linalg.qr(left).R @ right).mT), right)

    def _with_target_scale(self, matrices: Matrix) -> list[DomainMap]:
        """Return maps whose matrices are scaled to give each source the target's total variance."""
        variance = inner_product(matrices, self._source_spectrum.power(1) @ matrices).clamp(min=1e-30)
        return self._with_biases(matrices * (self._target_spectrum.trace / variance).sqrt()[:, None, None])

    def _with_biases(self, matrices: Matrix) -> list[DomainMap]:
        """Return maps with these matrices that take each source's mean to the mean of the target rows it overlaps.

        The mean of a handful of rows is partly their meaning, so it is shrunk toward the target's.
        """
        source_mean = torch.lerp(self._target_mean, self._source_mean, _mean_share(self._source_size)[:, None])
        biases = self._target_mean + self._target_map.bias - (source_mean[:, None] @ matrices)[:, 0]
        return [DomainMap(*parts) for parts in zip(unstack(compact(matrices)), map(Tensor.clone, biases), strict=True)]


def _mean_share(row_count: Tensor | int) -> Tensor:
    """Return the share of a domain's mean to take out: half for a single row, and very nearly all from ten rows up.

    What is left must be small beside the spread of the rows, which is tiny if they all lie far from the origin.
    """
    return 1 - 0.5 ** torch.as_tensor(row_count)


@dataclass(frozen=True)
class _AnchorRows:
    """The rows of one sample whose label, in one column, is an anchor."""

    positions: Tensor
    """The rows of one anchor after another."""
    offsets: Tensor
    """(anchors,): where each anchor's rows begin in `positions`."""

    @classmethod
    def of(cls, labels: np.ndarray, anchors: np.ndarray) -> "_AnchorRows":
        positions = np.flatnonzero(np.isin(labels, anchors))
        positions = positions[labels[positions].argsort(kind="stable")]
        return cls(torch.from_numpy(positions), torch.from_numpy(labels[positions].searchsorted(anchors)))

    def centroids(self, sample: Sample, pair_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return each anchor's centroid (anchors, d) and total weight (anchors, 1), over the rows that a pair uses."""
        weights = sample.weights * (pair_weights > 0)
        sums = embedding_bag(
            self.positions, sample.rows, self.offsets, mode="sum", per_sample_weights=weights[self.positions]
        )
        totals = embedding_bag(self.positions, weights[:, None], self.offsets, mode="sum")
        return sums / totals.clamp(min=1e-12), totals


def _shared_labels(source: Sample, target: Sample) -> list[np.ndarray]:
    """Return, for each label column, the sorted labels that the fitting rows of both domains have."""
    columns = zip(source.host_labels[source.fitting].T, target.host_labels[target.fitting].T, strict=True)
    return [np.intersect1d(labels[labels != UNKNOWN], target_labels) for labels, target_labels in columns]


def _find_anchors(source: Sample, target: Sample) -> list[tuple[_AnchorRows, _AnchorRows]]:
    """Return the source's and the target's rows that have a shared label, for each label column."""
    columns = zip(source.host_labels.T, target.host_labels.T, _shared_labels(source, target), strict=True)
    return [
        (_AnchorRows.of(source_labels, anchors), _AnchorRows.of(target_labels, anchors))
        for source_labels, target_labels, anchors in columns
    ]
