"""Choosing how much to do to a source when no label can show whether a map keeps its meaning.

Matching two distributions is no evidence of that: a map can match them by moving rows to the wrong cluster. So the
candidates are tried from the least change to the most, and each must bring held-out rows significantly closer to the
target's rows than the one before. `benchmarks/no_harm.py` measures the result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts import cluster_shifts
from ucan_dist.align.starts.closed_form import StartFitter, WeightedPair
from ucan_dist.align.starts.denoising import denoising_matrix, hidden_agreement
from ucan_dist.align.starts.label_weighting import recentred_start
from ucan_dist.align.starts.matching import have_counterparts
from ucan_dist.align.starts.shared_clusters import Guess, shift_between_clusters
from ucan_dist.align.starts.target_geometry import MOST_ROWS, TargetGeometry, fitting_rows
from ucan_dist.data.split import Sample
from ucan_dist.evaluate.closeness import hit_centroids, hit_movement, log_gap
from ucan_dist.evaluate.estimate import SIGNIFICANT_Z, Estimate
from ucan_dist.evaluate.overlap import Overlap, overlap_by_geometry

REFINING_STARTS = ("clusters", "denoised")
"""The starts that `LabelFreeChooser.refine` fits."""
LEAST_REFINING_ROWS = 100
"""They need this many fitting rows of each domain. Half of that gives three clusters, hardly more than one shift."""
COMPRESSED_SPACING = 1 / 7
"""The relative spacing under which a source is centred. An offset of 2.5 times the rows' length gives about this. A
different mix changes the spacing far less, except in very few dimensions."""
REFINING_MOVEMENT = 0.15
"""The largest hit movement at which `overlap` counts as a refinement of `none` or `centre`. Right shifts measured up
to 0.1, and those that laid one domain's largest cluster on a different cluster of the other from 0.3."""
MEAN_CORRECTION = 0.5
"""Scaling centred rows to length 1 parts the means again, and `centre` takes back this share of that. On real venues,
half lowers the linear domain AUC from 0.60 to 0.55. All of it gives 0.52, and costs twice as many neighbours."""
MISPLACED_MOVEMENT = 0.03
"""Where the clusters form the same pattern in both domains, a plain shift whose hits are further than this from those
under `overlap` is ruled out."""
MUCH_CLOSER = math.log(0.9)
"""The fall in the log gap that `overlap` needs to displace `centre`, and that training needs to displace its start.
Both gain a few percent on any data by drifting toward the target's dense regions, which costs neighbours."""
SHIFT_ROWS_PER_DIMENSION, CLOSER = 2, math.log(0.98)
"""With fewer rows than this for each dimension, `clusters` must make the gap 2% smaller. On translated sentences it
gained under 1%, and its noise parted a few from their translations."""
NOISY_SPACING = math.log(0.6)
"""Rows are noisy if the target's nearest neighbours are further apart than this, which is a cosine of 0.4. Photo
histograms measure under 0.3, and embeddings of sentences about 0.5."""
LEAST_AGREEMENT = 1.0
"""Hits must agree with their queries by this much to begin with. Photo histograms measure 4 or more. Domains that are
rotated against each other measure near 0, and any gain there is chance."""
DENOISING_GAIN = 0.05
"""The relative gain in agreement that `denoised` needs. Photo histograms gain 14% or more, and sentences lose 5%."""
RESHAPING_MOVEMENT = 0.02
"""The largest hit movement that transport or training may cause. On made-up clusters, transport that moved hits
by up to 0.03 lost as much as 0.08 of precision, and up to 0.05 twice that. On real venues it moves them by 0.2."""
ROWS_PER_DIMENSION = 8
"""With fewer rows than this for each dimension, a difference between two covariances is mostly sampling error."""
APART_SHARE, APART_GAP = 0.1, math.log(2)
"""A source lies apart if nine tenths of its rows are twice as far from the target's rows as those are from each other.
Domains that share even a small cluster do not."""
ROTATION_CLOSER = math.log(0.8)
"""The fall in the log gap that a searched rotation needs. Right rotations of word vectors leave 0.67 of the gap, and
those of venues 0.2. A false one between photo features that already share a space left 0.97."""


@dataclass(frozen=True)
class MappedRows:
    """Held-out source rows after some map, beside the mapped rows of the target."""

    source: Tensor
    target: Tensor

    @cached_property
    def gap(self) -> Estimate:
        """The mean log distance from a row to the nearest row of the other domain."""
        return log_gap(self.source, self.target)

    @cached_property
    def hits(self) -> Tensor:
        """The centroid of each source row's nearest target rows."""
        return hit_centroids(self.source, self.target)

    def closer_than(self, other: "MappedRows", margin: float = 0) -> bool:
        """Return whether the log gap is lower by more than sampling error, and the change is below `margin`."""
        change = self.gap - other.gap
        return change.mean < min(-SIGNIFICANT_Z * change.error, margin)

    def movement_from(self, other: "MappedRows") -> float:
        """Return how far search results move between `other` and these rows."""
        return hit_movement(other.hits, self.hits)

    def safely_reshapes(self, other: "MappedRows", margin: float = 0) -> bool:
        """Return whether the rows are closer to the target than in `other`, and still find the same kind of row."""
        return self.closer_than(other, margin) and self.movement_from(other) <= RESHAPING_MOVEMENT


@dataclass(frozen=True)
class LabelFreeChoice:
    """The start that was chosen without labels."""

    start: str
    overlap: Overlap
    """The row weights to fit the start with, and to train with."""
    same_space: bool = False
    """Whether the source's rows lie among the target's after the start, so that there is no rotation to look for."""


class _Shift(NamedTuple):
    """The best of the starts that move all rows alike: `none`, `centre` and `overlap`."""

    name: str
    half_maps: list[DomainMap]
    """The start as fitted on each half of the source."""
    rows: MappedRows


class LabelFreeChooser:
    """Compares one source's starts by two-fold cross-validation: each half of its rows is mapped by the other's fit."""

    def __init__(self, source: Sample, target: TargetGeometry) -> None:
        self._source, self._geometry, self._target, self._target_map = source, target, target.sample, target.map
        row_count = len(source.rows[source.fitting][:MOST_ROWS])
        self._halves = [fitting_rows(source, 0, row_count // 2), fitting_rows(source, row_count // 2, row_count)]

    def plain_shift(self) -> str:
        """Return the better of `none` and `centre`. Centring does harm if the means differ because of the mix."""
        if not len(self._halves[0].rows) or self._is_compressed or self._centred.rows.closer_than(self._unmoved.rows):
            return "centre"
        return "none"

    def choose(self, may_reshape: bool) -> LabelFreeChoice:
        """Choose a shift, and then try `clusters`. With `may_reshape`, try `denoised` and `transport` too."""
        if not self._half_overlaps:
            return LabelFreeChoice(self.plain_shift(), Overlap.uniform(self._source, self._target))
        start, best, overlap = self._shift.name, self._shift.rows, self._overlap
        same_space = have_counterparts(best.source, self._geometry.mapped)
        if same_space and self.can_refine and (clustered := self._try_clusters()):
            start, best = "clusters", clustered
        if not may_reshape:
            return LabelFreeChoice(start, overlap, same_space)

        if not same_space and self.can_refine and self._denoising_helps():
            return LabelFreeChoice("denoised", overlap, same_space=True)
        row_count = min(int(overlap.source[self._source.fitting].count_nonzero()), _fitting_count(self._target))
        if row_count >= ROWS_PER_DIMENSION * self._source.rows.shape[1]:
            overlaps = None if self._shift.name == "centre" else self._half_overlaps
            if self._held_out(self._fit_halves(StartFitter.transport, overlaps)).safely_reshapes(best):
                start = "transport"
        return LabelFreeChoice(start, overlap, same_space)

    @property
    def can_refine(self) -> bool:
        """Whether both domains have the rows for `clusters` and `denoised`."""
        return min(_fitting_count(self._source), _fitting_count(self._target)) >= LEAST_REFINING_ROWS

    def refine(self, name: str, held_out: slice | None) -> DomainMap:
        """Fit `clusters` or `denoised`, on top of the best shift. `held_out` is as in `WeightedPair.from_overlap`."""
        source, target, shift = self._source, self._target, self._target_map
        if self._shift.name != "none":
            (shift,) = StartFitter([WeightedPair.from_overlap(source, target, self._overlap, held_out)], shift).centre()
        rows = source.rows[source.fitting]
        if held_out is not None:
            rows = torch.cat([source.rows[source.test_rows : held_out.start], source.rows[held_out.stop :]])
            rows = rows[:MOST_ROWS]  # A map that is only compared need not be as exact.
        if name == "denoised":
            return _denoised(rows, shift)
        target_rows = target.rows[target.fitting] if held_out is None else target.rows[target.training][:MOST_ROWS]
        return self._add_clusters(rows, shift, target_rows)

    def recentred(self, start: DomainMap, held_out: slice | None) -> DomainMap:
        """Return the start `centre` with part of the difference between the normalised rows' means taken out."""
        if not self.can_refine:
            return start
        source, target = self._source, self._target
        pair = WeightedPair.from_overlap(source, target, Overlap.uniform(source, target), held_out)
        bias = recentred_start(start, pair, self._target_map(target.rows)).bias
        return replace(start, bias=torch.lerp(start.bias, bias, MEAN_CORRECTION))

    @property
    def lies_apart(self) -> bool:
        """Whether, even after the best shift, hardly any source row lies among the target's rows."""
        rows = self._shift.rows
        source_gaps = rows.gap.values[: len(rows.source)]
        return bool(source_gaps.quantile(APART_SHARE) - self._geometry.log_spacing > APART_GAP)

    def rotation_helps(self, rotated: DomainMap, shifted: DomainMap) -> bool:
        """Return whether `rotated` is much closer than `shifted` on the validation rows, which neither has seen."""
        rows, target = self._source.rows[self._source.validation], self._geometry.mapped
        return MappedRows(rotated(rows), target).closer_than(MappedRows(shifted(rows), target), ROTATION_CLOSER)

    def _add_clusters(self, rows: Tensor, shift: DomainMap, target_rows: Tensor) -> DomainMap:
        target_rows = target_rows[: cluster_shifts.MOST_ROWS] @ self._target_map.matrix + self._target_map.bias
        return cluster_shifts.fit_cluster_shifts(rows, target_rows, shift)

    def _try_clusters(self) -> MappedRows | None:
        """Return the held-out rows under a shift for each cluster, if that is closer than one shift and refines it.

        The shifts follow the very target rows that they are fitted on, so the gap is measured to others. Given
        enough rows, any gain will do: needless shifts add noise and widen the gap, and the final fit has more rows.
        """
        target_rows, shift = self._geometry.subset.rows, self._shift
        fitted_rows, unseen = target_rows[::2], self._geometry.mapped[1::2]
        halves = zip(self._halves, shift.half_maps, strict=True)
        rows = self._held_out([self._add_clusters(half.rows, half_map, fitted_rows) for half, half_map in halves])
        change = log_gap(rows.source, unseen) - log_gap(shift.rows.source, unseen)
        margin = 0 if _fitting_count(self._source) >= SHIFT_ROWS_PER_DIMENSION * rows.source.shape[1] else CLOSER
        return rows if change.mean < margin and rows.movement_from(shift.rows) <= REFINING_MOVEMENT else None

    def _denoising_helps(self) -> bool:
        """Return whether the rows are noisy, and their hits agree better with them after denoising."""
        if self._geometry.log_spacing < NOISY_SPACING:
            return False
        target, halves = self._geometry.mapped, self._shift.rows.source.tensor_split([len(self._halves[0].rows)])
        before = hidden_agreement([(half, None) for half in halves], target)
        after = hidden_agreement(list(zip(halves, map(denoising_matrix, halves[::-1]), strict=True)), target)
        gain = after - before
        return before.mean > LEAST_AGREEMENT and gain.mean > max(
            SIGNIFICANT_Z * gain.error, DENOISING_GAIN * before.mean
        )

    @cached_property
    def _half_overlaps(self) -> list[Overlap] | None:
        """The row weights from mutual neighbours for each half, or None if there are too few rows."""
        first, second = (
            self._mutual_overlap(half, self._geometry.subset, self._geometry.subset_cells) for half in self._halves
        )
        return [first, second] if first and second else None

    @cached_property
    def _shift(self) -> _Shift:
        """The shift between shared clusters, if it is closer than the best plain shift and refines one. Else that."""
        best = self._centred if self.plain_shift() == "centre" else self._unmoved
        if not self._half_overlaps or (self._is_compressed and not self._guess):
            return best
        maps = self._fit_halves(StartFitter.centre, self._half_overlaps)
        rows = self._held_out(maps)
        if self._guess and rows.movement_from(best.rows) > MISPLACED_MOVEMENT:
            # However close the plain shift is, it has put rows in the wrong clusters.
            best = self._unmoved
            if self._guess.moves and rows.movement_from(best.rows) > REFINING_MOVEMENT:
                return _Shift("overlap", maps, rows)
        is_closer = rows.closer_than(best.rows, MUCH_CLOSER if best.name == "centre" else 0)
        if is_closer and any(rows.movement_from(plain.rows) <= REFINING_MOVEMENT for plain in (self._unmoved, best)):
            return _Shift("overlap", maps, rows)
        return best

    @cached_property
    def _guess(self) -> Guess | None:
        """A rough scale and shift, if the two domains' clusters form the same pattern."""
        source_rows = self._source.rows[self._source.fitting][:MOST_ROWS]
        if not (self.can_refine and 0 < self._spacing < math.inf):
            return None
        return shift_between_clusters(source_rows, self._geometry.subset.rows, self._spacing**-0.5)

    @cached_property
    def _overlap(self) -> Overlap:
        """The row weights for the best shift. Where centring wins, the whole distributions are to be matched."""
        source, target = self._source, self._target
        weighted = None if self._shift.name == "centre" else self._mutual_overlap(source, target, self._geometry.cells)
        return weighted or Overlap.uniform(source, target)

    @property
    def _is_compressed(self) -> bool:
        """Whether the source is at a far smaller scale than the target, as a domain far from the origin is.

        Such a domain is a tiny patch of the sphere, and would lie close to target rows inside any single cluster.
        Only centring spreads it out again.
        """
        return self._spacing < COMPRESSED_SPACING

    @cached_property
    def _spacing(self) -> float:
        return self._geometry.relative_spacing(torch.cat([half.rows for half in self._halves]))

    @cached_property
    def _unmoved(self) -> _Shift:
        maps = [self._target_map] * 2
        return _Shift("none", maps, self._held_out(maps))

    @cached_property
    def _centred(self) -> _Shift:
        maps = self._fit_halves(StartFitter.centre, None)
        return _Shift("centre", maps, self._held_out(maps))

    def _mutual_overlap(self, source: Sample, target: Sample, target_cells: Tensor) -> Overlap | None:
        if self._guess:
            return overlap_by_geometry(source, target, target_cells, self._guess.scale, self._guess.shift)
        return overlap_by_geometry(source, target, target_cells)

    def _fit_halves(
        self, fit: Callable[[StartFitter], list[DomainMap]], overlaps: list[Overlap] | None
    ) -> list[DomainMap]:
        """Fit a start on each half, with that half's overlap if there are any."""
        overlaps = overlaps or [Overlap.uniform(half, self._geometry.subset) for half in self._halves]
        pairs = [
            WeightedPair.from_overlap(half, self._geometry.subset, overlap)
            for half, overlap in zip(self._halves, overlaps, strict=True)
        ]
        return fit(StartFitter(pairs, self._target_map))

    def _held_out(self, half_maps: list[DomainMap]) -> MappedRows:
        """Map each half by the map that was fitted on the other."""
        (first_half, second_half), (first_map, second_map) = self._halves, half_maps
        return MappedRows(torch.cat([second_map(first_half.rows), first_map(second_half.rows)]), self._geometry.mapped)


def _denoised(rows: Tensor, shift: DomainMap) -> DomainMap:
    matrix = denoising_matrix(shift(rows))
    return DomainMap(shift.matrix @ matrix, shift.bias @ matrix)


def _fitting_count(sample: Sample) -> int:
    return len(sample.rows) - sample.test_rows
