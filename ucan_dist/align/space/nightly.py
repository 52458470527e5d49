"""The two steps that tie a run to an earlier release: taking over its maps, and adding newly fitted ones.

Both work on anchor rows alone, which are a few thousand of each domain.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ucan_dist.align.model import Alignment, DomainMap
from ucan_dist.align.space.carrying import UNMOVED_COSINE, follow_raw_vectors
from ucan_dist.align.space.folding import rotated
from ucan_dist.align.space.joining import Matched, into_kept_space, onto_kept_target
from ucan_dist.config import Config
from ucan_dist.data.anchor_rows import Anchors, DrawnAnchors
from ucan_dist.numerics.low_rank import Matrix, is_identity
from ucan_dist.numerics.sphere import unit


@dataclass(frozen=True)
class TakenOver:
    """The earlier maps that fit tonight's raw vectors, as they were or once they have been carried over."""

    alignment: Alignment | None
    """None if the target's map is not among them, since the others are then of no use."""
    carried: list[str]
    raw: dict[str, np.ndarray]
    """The earlier anchors' raw vectors as the carried maps expect them, unless their width has changed."""


@torch.no_grad()
def take_over_maps(
    alignment: Alignment, earlier: Mapping[str, Anchors], tonight: Mapping[str, DrawnAnchors], config: Config
) -> TakenOver:
    """Return the maps of `alignment` that can serve tonight's rows. All arguments have tonight's names for domains."""
    pairs, maps = {}, dict[str, DomainMap]()
    for name in (name for name in alignment.maps if name in earlier and name in tonight):
        anchors, domain_map = earlier[name], alignment.maps[name]
        here, there = anchors.shared_with(tonight[name])
        rows = _tensor(tonight[name].raw[here])
        if anchors.raw is not None:
            pairs[name] = rows, _tensor(anchors.raw[there])
        elif len(rows) and rows.shape[1] == len(domain_map.matrix):
            cosines = (domain_map(rows) * unit(_tensor(anchors.aligned[there]))).sum(1)
            maps |= {name: domain_map} if cosines.quantile(0.5) >= UNMOVED_COSINE else {}

    followed, raw = follow_raw_vectors(pairs), {}
    maps |= {name: alignment.maps[name] for name in followed.unmoved}
    for name, transform in followed.moved.items():
        maps[name], earlier_raw = transform.before(alignment.maps[name]), earlier[name].raw
        if earlier_raw is not None and transform.matrix.shape[0] == transform.matrix.shape[1]:
            raw[name] = transform.undo(_tensor(earlier_raw)).numpy().astype(np.float16)
    if alignment.target not in maps or (config.align.freeze_target and alignment.target in followed.moved):
        return TakenOver(None, [], {})
    # Labels and pairs tie a map to the very vectors that it was fitted on. After a second training of a word2vec, a
    # consumer's classifier loses 0.02 of AUC under carried maps, and nothing under new ones rotated into the space.
    if followed.is_relearnt and ((config.keep and config.align.use_labels) or config.match or config.pairs):
        return TakenOver(None, [], {})
    names = [name for name in alignment.maps if name in maps]
    kept = replace(
        alignment, maps={name: maps[name] for name in names}, domains={name: alignment.domains[name] for name in names}
    )
    return TakenOver(kept, list(followed.moved), raw)


@torch.no_grad()
def add_sources(kept: Alignment, new: Alignment, target_rows: DrawnAnchors) -> Alignment:
    """Return `kept` with the sources of `new`, which were fitted to a map of their own of the same target."""
    rotation = onto_kept_target(new.maps[new.target], kept.maps[kept.target], _tensor(target_rows.raw))
    new, sources = _rotated(new, rotation), [name for name in new.maps if name != new.target]
    return replace(
        kept,
        maps={**kept.maps, **{name: new.maps[name] for name in sources}},
        domains={**kept.domains, **{name: new.domains[name] for name in sources}},
    )


@torch.no_grad()
def rotate_into_space(
    new: Alignment,
    old: Alignment | None,
    earlier: Mapping[str, Anchors],
    tonight: Mapping[str, DrawnAnchors],
    frozen_target: bool,
) -> tuple[Alignment, str | None]:
    """Return `new` in the space of the `earlier` anchors, or else as it is, with the reason why it cannot be.

    `old` is the alignment that made those anchors, if it can be read.
    """
    matched = {}
    for name in (name for name in new.maps if name in earlier and name in tonight):
        here, there = earlier[name].shared_with(tonight[name])
        # The latest vectors keep tonight's near to last night's, and the origins pull the space back if it has drifted.
        goal = _tensor(earlier[name].aligned[there]) + _tensor(earlier[name].origins[there])
        matched[name] = Matched(_tensor(tonight[name].raw[here]), goal)
    joined = into_kept_space(new.maps, new.target, matched, old.maps.get(new.target) if old else None, frozen_target)
    return (new if joined.rotation is None else _rotated(new, joined.rotation)), joined.problem


def _rotated(alignment: Alignment, rotation: Matrix) -> Alignment:
    if is_identity(rotation):  # The maps keep their fingerprints, and finished work its use.
        return alignment
    return replace(alignment, maps={name: rotated(domain_map, rotation) for name, domain_map in alignment.maps.items()})


def _tensor(rows: np.ndarray) -> Tensor:
    return torch.from_numpy(rows.astype(np.float32))
