"""Taking an earlier release's maps over to tonight's raw vectors, which upstream may have retrained or rotated.

For each domain, a similarity transform takes tonight's raw vectors back to those that the map was fitted on, and is
multiplied into the map. It is fitted to the anchors' raw vectors from the time of the fit and not to last night's, so
the errors of many retrainings do not add up.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from ucan_dist.align.model import DomainMap
from ucan_dist.align.space.folding import after_affine
from ucan_dist.align.space.rotation import LEAST_AGREEMENT, LEAST_ROWS, fit_rotation, mean_cosine
from ucan_dist.numerics.low_rank import Matrix, identity, inner_product

UNMOVED_COSINE = 0.998
"""If half of a domain's anchors have this centred cosine, its embedding model is the same, and nothing is fitted."""
LEAST_GAIN = 0.01
"""A transform must raise the mean cosine by this much, since any change of a map rewrites the domain's rows."""
RELEARNT_COSINE = 0.9
"""Below this mean centred cosine, the model has not only turned, but has learnt other vectors. Two trainings of a
word2vec measure 0.84, and a rotation with 5% noise 0.98."""
COMMON_SHARE = 0.8
"""One model serves all domains if their common rotation reaches this share of the cosine that their own ones do."""
POOLED_ROWS = 20_000
"""The rows from all domains to which their common rotation is fitted. More would take longer and change little."""


@dataclass(frozen=True)
class Similarity:
    """The transform `rows @ matrix + shift`, whose matrix is orthonormal but for a scale."""

    matrix: Matrix
    shift: Tensor

    def before(self, domain_map: DomainMap) -> DomainMap:
        """Return the map that applies this transform, and then `domain_map`."""
        return after_affine(domain_map, self.matrix, self.shift)

    def undo(self, rows: Tensor) -> Tensor:
        """Return the rows that this transform takes to `rows`, or nearest to them."""
        squared_scale = inner_product(self.matrix, self.matrix) / min(self.matrix.shape)
        return (rows - self.shift) @ self.matrix.mT / squared_scale


@dataclass(frozen=True)
class Carried:
    """What has become of each domain's raw vectors. A domain that is in neither field needs a new map."""

    unmoved: list[str]
    """The domains whose map still fits as it is."""
    moved: dict[str, Similarity]
    """For the others, the transform from tonight's vectors to those that the map expects."""
    is_relearnt: bool
    """Whether one model serves all the domains, and has changed by much more than a rotation."""


def follow_raw_vectors(anchors: Mapping[str, tuple[Tensor, Tensor]]) -> Carried:
    """Compare, for each domain, tonight's unit rows (n, d) with the rows (n, d') that its map expects for those ids."""
    unmoved, by_widths = [], defaultdict[tuple[int, int], dict[str, tuple[Tensor, Tensor]]](dict)
    for name, (tonight, expected) in anchors.items():
        if _are_the_same(tonight, expected):
            unmoved.append(name)
        elif len(tonight) > 1:
            by_widths[tonight.shape[1], expected.shape[1]][name] = tonight, expected

    moved, own_cosines, common_cosines = {}, {}, {}
    for widths, group in by_widths.items():
        centred = {
            name: (tonight - tonight.mean(0), expected - expected.mean(0))
            for name, (tonight, expected) in group.items()
        }
        priors = [identity(widths[0], next(iter(group.values()))[0].device, widths[1])]
        if len(group) > 1:  # One model usually serves all domains, and the large ones then steady the small ones.
            share = max(LEAST_ROWS, POOLED_ROWS // len(group))
            source, goal = (torch.cat([pair[side][:share] for pair in centred.values()]) for side in (0, 1))
            priors.append(fit_rotation(source, goal, priors).matrix)
        for name, (tonight, expected) in group.items():
            rotation, as_it_is = fit_rotation(*centred[name], priors), _agreement(tonight, expected)
            own_cosines[name] = rotation.cosine
            common_cosines[name] = mean_cosine(centred[name][0] @ priors[-1], centred[name][1])
            if as_it_is >= max(LEAST_AGREEMENT, rotation.cosine - LEAST_GAIN):
                unmoved.append(name)
            elif rotation.is_sound:
                scale = centred[name][1].norm() / (centred[name][0] @ rotation.matrix).norm()
                matrix = rotation.matrix * scale
                moved[name] = Similarity(matrix, expected.mean(0) - tonight.mean(0) @ matrix)
    weights = [len(anchors[name][0]) for name in own_cosines]
    own, common = (fmean(found.values(), weights) if weights else 1 for found in (own_cosines, common_cosines))
    return Carried(unmoved, moved, not unmoved and own < RELEARNT_COSINE and common >= COMMON_SHARE * own)


def _are_the_same(tonight: Tensor, expected: Tensor) -> bool:
    if tonight.shape != expected.shape or not len(tonight):
        return False
    mean = expected.mean(0) if len(expected) > 1 else 0
    return bool(cosine_similarity(tonight - mean, expected - mean).quantile(0.5) >= UNMOVED_COSINE)


def _agreement(tonight: Tensor, expected: Tensor) -> float:
    """Return the mean cosine with no transform, seen from the earlier mean, as the map sees the rows."""
    return (
        mean_cosine(tonight - expected.mean(0), expected - expected.mean(0)) if tonight.shape == expected.shape else -1
    )
