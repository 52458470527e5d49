"""Rotating newly fitted maps into a kept space. One orthogonal map of the whole space changes no cosine in it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.align.model import DomainMap
from ucan_dist.align.space.carrying import POOLED_ROWS
from ucan_dist.align.space.rotation import LEAST_RETAINED, LEAST_ROWS, Rotation, fit_rotation, mean_cosine
from ucan_dist.numerics.low_rank import Matrix, identity
from ucan_dist.numerics.procrustes import polar_factor

LEAST_FROZEN_COSINE = 0.9
"""Where no rotation is allowed, the target's vectors must be this near to their earlier aligned vectors already."""


class Matched(NamedTuple):
    """The anchors of one domain that are in both releases."""

    raw: Tensor
    """(n, raw width): tonight's unit rows."""
    goal: Tensor
    """(n, d): where each of them belongs in the kept space."""


class Joined(NamedTuple):
    """The rotation (new width, kept width) into the kept space, or else a sentence that says why there is none."""

    rotation: Matrix | None
    problem: str | None = None


def onto_kept_target(new_map: DomainMap, kept_map: DomainMap, rows: Tensor) -> Matrix:
    """Return the rotation that takes the target's unit `rows` under a new map to the same rows under the kept one.

    Sources that were fitted into the new map join the kept space by this rotation.
    """
    new, kept = new_map(rows), kept_map(rows)
    return fit_rotation(new, kept, _priors(new_map, kept_map, kept.shape[1])).matrix


def into_kept_space(
    maps: Mapping[str, DomainMap],
    target: str,
    anchors: Mapping[str, Matched],
    kept_target: DomainMap | None,
    frozen: bool,
) -> Joined:
    """Find the rotation that takes all domains' anchors from where the new `maps` put them to their goals.

    `kept_target` is the earlier release's map of the target, if that can be read. `frozen` forbids any rotation.
    """
    share = max(LEAST_ROWS, POOLED_ROWS // max(1, len(anchors)))
    pairs = {
        name: (maps[name](matched.raw[:share]), normalize(matched.goal[:share], dim=1))
        for name, matched in anchors.items()
        if len(matched.raw)
    }
    if not pairs:
        return Joined(None, "No sampled id is in both releases, so nothing ties one to the other.")
    new, goal = (torch.cat(rows) for rows in zip(*pairs.values(), strict=True))
    if frozen:
        return _without_rotation(*pairs.get(target, (new, goal)))

    priors = _priors(maps[target], kept_target, goal.shape[1])
    rotation = fit_rotation(new, goal, priors)
    if not rotation.is_sound and target in pairs and len(pairs) > 1:
        # New labels can turn every source around. The space is still the same one if the target stays where it was.
        by_target = fit_rotation(*pairs[target], priors)
        rotation = by_target if by_target.is_sound else rotation
    return Joined(rotation.matrix) if rotation.is_sound else Joined(None, _why_unsound(rotation, len(new)))


def _priors(new_map: DomainMap, kept_map: DomainMap | None, width: int) -> list[Matrix]:
    """Return no rotation at all, and the rotation that would be right if the raw vectors had not changed."""
    priors = [identity(len(new_map.bias), new_map.bias.device, width)]
    if kept_map is not None and len(kept_map.matrix) == len(new_map.matrix):
        priors.append(polar_factor(new_map.matrix.mT @ kept_map.matrix))
    return priors


def _without_rotation(new: Tensor, goal: Tensor) -> Joined:
    if new.shape == goal.shape and mean_cosine(new, goal) >= LEAST_FROZEN_COSINE:
        return Joined(identity(new.shape[1], new.device))
    return Joined(None, "align.freeze_target leaves the target's vectors as they are, and they are not in that space.")


def _why_unsound(rotation: Rotation, shared_ids: int) -> str:
    width, kept_width = rotation.matrix.shape
    if shared_ids < LEAST_ROWS or (not rotation.is_determined and shared_ids < 2 * kept_width):
        return f"The releases share only {shared_ids:,} sampled ids, too few to rotate vectors of {width:,} dimensions."
    if rotation.retained < LEAST_RETAINED:
        return (
            f"The vectors have {width:,} dimensions and the space has {kept_width:,}, so they would lose "
            f"{1 - rotation.retained:.0%} of their variance."
        )
    return (
        "No rotation takes the ids that are in both releases to their earlier vectors: the best gives a mean cosine of "
        f"{rotation.cosine:.2f}."
    )
