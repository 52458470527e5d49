"""Starts from labels and geometry for sources of any width. Those starts map a space onto itself, so a source that is
not as wide as the target is projected first, and the projection becomes part of its map."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ucan_dist.align.space.folding import after_affine
from ucan_dist.align.starts.choice import choose_starts
from ucan_dist.align.starts.start import Start
from ucan_dist.align.starts.weighted_target import WeightedTarget
from ucan_dist.config import Align
from ucan_dist.data.split import Sample
from ucan_dist.numerics.low_rank import LowRank, Matrix, compact, identity
from ucan_dist.numerics.principal import kept_directions, principal_axes


def choose_at_any_width(
    sources: Sequence[Sample], target: Sample, weighted: WeightedTarget, align: Align, search_rotations: bool
) -> dict[str, Start]:
    """Return what `choose_starts` does, by domain."""
    if not sources:
        return {}
    width = target.rows.shape[1]
    projections = {source.domain: _projection(source, width) for source in sources if source.rows.shape[1] != width}
    projected = [
        replace(source, rows=source.rows @ projections[source.domain]) if source.domain in projections else source
        for source in sources
    ]
    chosen = choose_starts(projected, target, weighted, align, search_rotations)
    starts = {source.domain: start for source, start in zip(sources, chosen, strict=True)}
    for name, projection in projections.items():
        starts[name] = starts[name].changed(
            partial(after_affine, matrix=projection, shift=target.rows.new_zeros(width))
        )
    return starts


def _projection(source: Sample, width: int) -> Matrix:
    """Return the matrix (raw width, `width`) that pads rows with zeros, or keeps their strongest principal axes."""
    rows = source.rows[source.fitting]
    if rows.shape[1] < width:
        return identity(rows.shape[1], rows.device, width)
    axes = principal_axes(rows, min(width, kept_directions(rows.shape[1], width)))[1].flip(1)
    axes = axes / (rows @ axes).norm(dim=1).mean()  # The starts expect rows of length 1.
    return compact(LowRank(None, axes, torch.eye(axes.shape[1], width, device=rows.device)))
