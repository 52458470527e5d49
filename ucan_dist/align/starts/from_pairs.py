"""Fitting a linear map from known pairs of rows, and from the far more numerous rows that have no known partner.

The map is the Procrustes solution for a cross-covariance. The known pairs give one. Self-learning gives another: under
the map so far, it takes a weighted mean of nearby target rows as each source row's partner, refits, and repeats. The
weights are those of entropic optimal transport, as in Grave et al. (2019), so that no target row is everyone's partner.
It needs no row to have a true counterpart, only that the two domains hold the same kinds of thing.

A search has to tell a row from its neighbours. So the last fit is on each row's *detail*, which is the row less most of
the mean of its neighbours in its own domain.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from ucan_dist.align.starts.axis_search import LEVELS, search_axes
from ucan_dist.data.split import Sample
from ucan_dist.device import fast_dtype
from ucan_dist.numerics.decompositions import svd
from ucan_dist.numerics.linalg import Spectrum, nearest_rotation
from ucan_dist.numerics.low_rank import LowRank, Matrix, compact
from ucan_dist.numerics.neighbours import block_rows, nearest
from ucan_dist.numerics.principal import MOST_EXACT_RANK, principal_axes, sum_of_squares
from ucan_dist.numerics.procrustes import pair_weights


class _Stage(NamedTuple):
    """Some steps of self-learning, on the leading principal axes and the most reliable rows of both domains."""

    axes: int
    rows: int
    steps: int
    temperature: float
    """Of the softmax over cosines. Lower ones follow single rows by luck, and higher ones blur fine structure."""
    whitening: float


STAGES = (
    _Stage(axes=32, rows=4_000, steps=6, temperature=0.07, whitening=0),
    _Stage(axes=64, rows=4_000, steps=6, temperature=0.06, whitening=0),
    _Stage(axes=128, rows=6_000, steps=6, temperature=0.06, whitening=0),
    _Stage(axes=256, rows=12_000, steps=2, temperature=0.05, whitening=0.1),
)
"""A few pairs can orient a few axes, and each stage orients the next. Starting at 128 axes cost 0.04 of nDCG with 25
pairs of texts. Axes beyond 256 add more noise to the matching than signal, though the final map has them all."""
PAIRS_PER_AXIS = 4
"""With this many pairs for each of a stage's axes, the pairs alone give the next stage its start."""
FIRST_TEMPERATURE = 0.1
"""For the first matching, by each row's cosines to the known pairs, which are too rough for a sharper one."""
PARTNER_LENGTH = 0.5
"""A guessed partner counts half as much as a known one. At one length, rows in sparse regions count as much as any."""
DETAIL_NEIGHBOURS, DETAIL_SHARE = 8, 0.8
"""A row's detail lacks this share of the mean of so many neighbours. That adds 0.01 to 0.02 of nDCG on texts. With the
whole mean gone, too little of the coarse structure is left to hold the map in place."""
VARIANCE_FLOOR = 0.2
"""This share of the mean variance is added to each axis's before whitening, so that noise is not blown up."""
WHITENING = 0.2
"""Both domains are scaled by their variances to the power of minus this before the last Procrustes. The weak axes then
have some say. Full whitening, at 0.5, did worse with any number of pairs."""
POLAR_STEPS = 16
"""This reaches singular values of about a millionth of the largest, where the default reaches a ten-thousandth."""


class PrincipalRows:
    """A sample's rows, centred, with length 1, and along their principal axes from the strongest down.

    Of wide rows only the leading axes are kept, which are `axis_count` or else those of `principal_axes`.
    """

    def __init__(self, sample: Sample, axis_count: int | None = None) -> None:
        self.sample = sample
        self.mean = sample.rows[sample.fitting].mean(0)
        centred = sample.rows - self.mean
        self.spread = sum_of_squares(centred[sample.fitting]) / len(centred[sample.fitting])
        """The mean squared distance of a raw row from the mean."""
        centred /= centred.norm(dim=1, keepdim=True).clamp(min=1e-12)
        squares, self.axes = principal_axes(centred[sample.fitting], axis_count)
        mean_square = sum_of_squares(centred[sample.fitting]) / centred.shape[1] + 1e-12
        self.variances = (squares / mean_square + VARIANCE_FLOOR) / (1 + VARIANCE_FLOOR)
        self.rows = centred @ self.axes

    def best(self, part: slice, count: int) -> Tensor:
        """Return the positions of up to `count` rows of `part`, those of highest weight first."""
        return self.sample.weights[part].argsort(descending=True, stable=True)[:count] + part.start

    @cached_property
    def details(self) -> Tensor:
        """Each row less most of the mean of its nearest training rows, other than itself."""
        stage, dtype = STAGES[-1], fast_dtype(self.rows.device)
        others, leading = self.best(self.sample.training, stage.rows), self.rows[:, : stage.axes].to(dtype)
        hits = nearest(leading, leading[others], DETAIL_NEIGHBOURS + 1)[1]
        is_other = others[hits] != torch.arange(len(leading), device=hits.device)[:, None]
        weights = normalize(is_other.float(), p=1, dim=1)
        return self.rows - DETAIL_SHARE * embedding_bag(others[hits], self.rows, mode="sum", per_sample_weights=weights)


class PairedFit:
    """Fits one source's maps on the rows in `part` of its sample. The target gives all of its fitting rows.

    Cross-covariances are (source axes, target axes), along the principal axes, and are sums over rows. Without
    `use_pairs`, the fit is as if none were known.
    """

    def __init__(self, source: PrincipalRows, target: PrincipalRows, part: slice, use_pairs: bool = True) -> None:
        self._source, self._target, self._part = source, target, part
        pairs = source.sample.pairs_with(target.sample, part if use_pairs else slice(0))
        self._source_ends, self._target_ends = (torch.from_numpy(ends).to(source.rows.device) for ends in pairs)
        self.pair_count, self.width = len(self._source_ends), min(len(source.mean), len(target.mean))

    @cached_property
    def _pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The two rows of each pair, and its weight (pairs, 1).

        They are centred again, since the paired rows may be of one kind, and lie far from their domain's mean.
        """
        source, target = self._source.rows[self._source_ends], self._target.rows[self._target_ends]
        source, target = source - source.mean(0), target - target.mean(0)
        return source, target, pair_weights(source, target)[:, None]

    @cached_property
    def of_pairs(self) -> Tensor:
        """The cross-covariance of the known pairs, in which those that seem wrong count for less."""
        if not self.pair_count:
            return self._source.rows.new_zeros(self._source.rows.shape[1], self._target.rows.shape[1])
        source, target, weights = self._pairs
        return (source * weights).T @ target

    @cached_property
    def of_pair_details(self) -> Tensor:
        """The same, between each row's detail and its partner. It takes many pairs to settle a map by itself."""
        if not self.pair_count:
            return self.of_pairs
        source, target, weights = self._pairs
        source_details, target_details = (
            self._source.details[self._source_ends],
            self._target.details[self._target_ends],
        )
        return ((source_details * weights).T @ target + (source * weights).T @ target_details) / 2

    def carried_over(self, other: "PairedFit", cross: Tensor) -> Tensor:
        """Return a cross-covariance of the `other` fit, which has the same rows on fewer axes, along this one's."""
        if other._source is self._source:
            return cross
        return self._source.axes.T @ other._source.axes @ cross @ (other._target.axes.T @ self._target.axes)

    def of_map(self, to_target: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the mean cross-covariance of a raw source row and the raw target row that `to_target` gives."""
        rows = self._source.sample.rows[self._part][: STAGES[0].rows]
        partners = to_target(rows)
        partners = normalize(partners - partners.mean(0), dim=1) @ self._target.axes
        return self._source.rows[self._part][: len(rows)].T @ partners / len(rows)

    def self_learn(self, start: Tensor | None = None) -> Tensor:
        """Return the cross-covariance that self-learning reaches from that of a whole map, or else from the pairs."""
        stages, last_two = self._stages(), max(len(self._stages()) - 2, 0)
        if start is not None:
            return self._run(stages[last_two:], start)
        if oriented := sum(self.pair_count >= PAIRS_PER_AXIS * stage.axes for stage in stages):
            return self._run(stages[min(oriented, last_two) :], self.of_pairs)
        return self._run(stages, self._first_matching())

    def self_learn_without_pairs(self, seed: int) -> Tensor:
        """Return the cross-covariance that self-learning reaches from the best orientation of the principal axes."""
        return self._run(self._stages(), search_axes(*self._rows(LEVELS[-1].rows), seed))

    def _stages(self) -> Sequence[_Stage]:
        """Return the stages up to the first that has all of both domains' axes."""
        widest = max(self._source.rows.shape[1], self._target.rows.shape[1])
        return STAGES[: 1 + sum(stage.axes < widest for stage in STAGES)]

    def _run(self, stages: Sequence[_Stage], cross: Tensor) -> Tensor:
        for stage in stages:
            cross = self._run_stage(stage, cross)
        # Matchings on different numbers of axes make different mistakes, so their mean is a little better than either.
        last_two = [stage._replace(rows=stages[-1].rows) for stage in stages[-2:]]
        return torch.stack([self._of_details(stage, cross) for stage in last_two]).mean(0)

    def _of_details(self, stage: _Stage, cross: Tensor) -> Tensor:
        """Match the rows once more, in both directions, and return the cross-covariance of details and partners."""
        source, target = self._best(stage.rows)
        source_rows, target_rows = self._source.rows[source], self._target.rows[target]
        mapped, fixed = self._mapped(source_rows, cross, stage), self._scaled(self._target, target_rows, stage)
        forward = _SoftMatcher(fixed, stage.temperature).balanced(mapped).partners(mapped, target_rows)
        backward = _SoftMatcher(mapped, stage.temperature).balanced(fixed).partners(fixed, source_rows)
        guessed = self._source.details[source].T @ forward + backward.T @ self._target.details[target]
        return guessed / 2 + self.of_pair_details

    def _first_matching(self) -> Tensor:
        """Match rows by their cosines to the known pairs, which can be compared across domains without any map."""
        stage = STAGES[0]
        source, target = self._rows(stage.rows)
        left, values, right = svd(self.of_pairs[: stage.axes, : stage.axes])
        matcher = _SoftMatcher(target[:, : stage.axes] @ right.T * values.sqrt(), FIRST_TEMPERATURE)
        queries = source[:, : stage.axes] @ left * values.sqrt()
        return source.T @ matcher.balanced(queries).partners(queries, target) + self.of_pairs

    def _run_stage(self, stage: _Stage, cross: Tensor) -> Tensor:
        source, target = self._rows(stage.rows)
        matcher = _SoftMatcher(self._scaled(self._target, target, stage), stage.temperature)
        for step in range(stage.steps):
            mapped = self._mapped(source, cross, stage)
            kept = slice(None if step == stage.steps - 1 else stage.axes)  # The next stage needs more axes.
            partners = (matcher if step else matcher.balanced(mapped)).partners(mapped, target[:, kept])
            cross = source[:, kept].T @ partners + self.of_pairs[kept, kept]
        return cross

    def _mapped(self, source_rows: Tensor, cross: Tensor, stage: _Stage) -> Tensor:
        """Return the rows under the rotation that `cross` gives between the stage's scaled axes."""
        whitened = self._scaled(self._source, self._scaled(self._target, cross, stage).T, stage).T
        return self._scaled(self._source, source_rows, stage) @ _polar(whitened)

    @staticmethod
    def _scaled(side: PrincipalRows, rows: Tensor, stage: _Stage) -> Tensor:
        return rows[:, : stage.axes] * side.variances[: stage.axes] ** -stage.whitening

    def _best(self, count: int) -> tuple[Tensor, Tensor]:
        return self._source.best(self._part, count), self._target.best(self._target.sample.fitting, count)

    def _rows(self, count: int) -> tuple[Tensor, Tensor]:
        source, target = self._best(count)
        return self._source.rows[source], self._target.rows[target]

    def affine_map(self, cross: Tensor, sharpen: bool) -> tuple[Matrix, Tensor]:
        """Return the matrix and the shift that a cross-covariance gives, from raw source rows to raw target rows.

        With `sharpen`, the mapped rows stay slightly whitened. That finds the right row more often if the map is
        noisy, and would only distort a map that is exact.
        """
        source, target = self._source, self._target
        source_scale, target_scale = source.variances**-WHITENING, target.variances**-WHITENING
        rotation = _polar(source_scale[:, None] * cross * target_scale)
        left = source.axes * source_scale @ (rotation if sharpen else rotation / target_scale)
        matrix = compact(LowRank(None, left, target.axes.T))
        source_rows = source.sample.rows[source.sample.fitting][: STAGES[0].rows] - source.mean
        spread = (source_rows @ matrix).square().sum(1).mean().clamp(min=1e-30)
        matrix = matrix * (target.spread / spread).sqrt()
        return matrix, target.mean - source.mean @ matrix + self._shift_of_pairs(matrix)

    def _shift_of_pairs(self, matrix: Matrix) -> Tensor:
        """Return the shift that the pairs show beyond that of the means, shrunk by James and Stein's rule.

        It is not zero if the two domains hold different mixes of things, so that their means are not the same thing.
        """
        if not self.pair_count:
            return torch.zeros_like(self._target.mean)
        used = slice(STAGES[0].rows)  # So many pairs show any shift that matters.
        source, target, weights = self._source, self._target, self._pairs[2][used]
        source_rows = source.sample.rows[self._source_ends[used]]
        target_rows = target.sample.rows[self._target_ends[used]]
        residuals = target_rows - target.mean - (source_rows - source.mean) @ matrix
        shares = weights / weights.sum()
        shift = (shares * residuals).sum(0)
        noise = (shares * (residuals - shift)).square().sum() / (1 - shares.square().sum()).clamp(min=1e-6)
        return shift * (1 - noise / shift.square().sum().clamp(min=1e-30)).clamp(min=0)


class _SoftMatcher:
    """Matches queries to `rows` by entropic optimal transport, in bounded memory.

    Each call takes one step of Sinkhorn's iteration, from where the last call left it. The queries change little from
    call to call, so that is enough, and the matrix of all cosines is never held.
    """

    def __init__(self, rows: Tensor, temperature: float) -> None:
        self._dtype = fast_dtype(rows.device)
        self._rows, self._temperature = normalize(rows, dim=1).to(self._dtype), temperature
        self._log_scales = rows.new_zeros(len(rows))

    def balanced(self, queries: Tensor) -> "_SoftMatcher":
        """Take a first step, which finds the rows that are near to too many queries, and return this matcher."""
        self.partners(queries, self._rows[:, :0])
        return self

    def partners(self, queries: Tensor, values: Tensor) -> Tensor:
        """Return, for each query, the mean of `values` (rows, m) under its weights for the rows, at PARTNER_LENGTH."""
        queries = (normalize(queries, dim=1) / self._temperature).to(self._dtype)
        values, log_scales = values.to(self._dtype).contiguous(), self._log_scales.to(self._dtype)
        partners, totals = [], torch.zeros_like(self._log_scales)
        for block in queries.split(block_rows(len(self._rows), queries.device)):
            weights = torch.addmm(log_scales, block, self._rows.T).softmax(1)
            totals += weights.sum(0)
            partners.append(weights @ values)
        self._log_scales -= (totals / totals.mean()).clamp(min=1e-3).log()
        return normalize(torch.cat(partners).float(), dim=1) * PARTNER_LENGTH


def _polar(matrix: Tensor) -> Tensor:
    """Return the polar factor, in which directions that `matrix` lacks stay 0. The narrow side first is cheaper."""
    if len(matrix) > matrix.shape[1]:
        return nearest_rotation(matrix.T, POLAR_STEPS).T
    if len(matrix) <= MOST_EXACT_RANK:
        return nearest_rotation(matrix, POLAR_STEPS)
    # For one matrix this large, an eigendecomposition takes a quarter of the time.
    precise = matrix.double() / matrix.norm().clamp(min=1e-30)
    return (Spectrum(precise @ precise.T).power(-0.5) @ precise).float()
