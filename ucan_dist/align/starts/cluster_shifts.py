"""The start `clusters`: a shift for each soft cluster, for batches whose effect depends on the kind of row.

The model, a soft clustering with a shrunk shift for each cluster and batch, is that of Harmony (Korsunsky et al. 2019).
The fit differs. A cluster's shift is the mean difference between softly matched rows, and not between all of its rows,
so a different mix within a cluster does not count as a shift. The clusters are a function of the raw row, so the map
applies to new rows too. No step reads a value from the device.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from ucan_dist.align.model import ClusterShifts, DomainMap
from ucan_dist.device import fast_dtype
from ucan_dist.numerics.kmeans import assign, k_means

MOST_ROWS = 4_096
"""The rows used of each domain. A cluster with 1% of them still has 40."""
BLOCK_ROWS = 512
"""Rows are matched within blocks of this size, so that the cost grows with the rows and not with their square."""
ROWS_PER_CLUSTER, MOST_CLUSTERS = 32, 64
"""The rows are those of both domains. Smaller clusters follow finer effects, and have noisier shifts."""
STEPS = 5
"""Rounds of matching and shifting. On blood cells, more than three changed the precision by under 0.001."""
SHRINKAGE_ROWS = 3
"""A cluster's shift is drawn toward the common shift as if this many more matches had shown that."""

# These two are in units of the spread, which is the mean squared distance from a row to its cluster's centre.
CLUSTER_TEMPERATURE = 0.5
"""At this softness the clusters that divide one blob share their rows, and separate blobs do not."""
MATCH_TEMPERATURE = 0.1
"""Softer matches average over more rows, which mixes the domains better, but pair more rows of different kinds."""
FAR_MATCH = 2.0
"""A row stays unmatched if its nearest row is this many times the median squared distance away. So a cluster that only
one domain has is not drawn onto another."""
UNMATCHED_WEIGHT = 0.01
"""The second balancing of the matches does not raise a row whose total weight is well under this."""


class _Matched(NamedTuple):
    """What the soft matches come to for each row of one domain."""

    totals: Tensor
    """(blocks, rows, 1): the weight of all the row's matches."""
    differences: Tensor
    """(blocks, rows, d): the weighted sum over the row's matches of the target's row less the source's."""


def fit_cluster_shifts(source: Tensor, target: Tensor, start: DomainMap) -> DomainMap:
    """Return the affine `start` with a shift added for each cluster.

    `source` holds raw unit rows, and `target` the target's rows after its affine map, not yet normalised. Both are in
    random order.
    """
    block_count = math.ceil(min(len(source), len(target), MOST_ROWS) / BLOCK_ROWS)
    source, target = (_in_blocks(rows, block_count) for rows in (source, target))
    origin = target.mean((0, 1))  # Squared distances keep more of their digits near the origin.
    started, target = source @ start.matrix + (start.bias - origin), target - origin
    centres, spread = _cluster(torch.cat([started, target], 1).flatten(0, 1))
    temperature = CLUSTER_TEMPERATURE * spread

    def memberships(rows: Tensor, centres: Tensor) -> Tensor:
        weights, biases = _gate(centres, temperature)
        return (rows @ weights + biases).softmax(-1)

    shifts, buffer = torch.zeros_like(centres), started.new_empty(block_count, started.shape[1], target.shape[1])
    for _ in range(STEPS):
        in_source, in_target = memberships(started, centres - shifts), memberships(target, centres)
        kernel = _match_kernel(started + in_source @ shifts, target, MATCH_TEMPERATURE * spread, out=buffer)
        matches = _balanced_matches(*kernel, started, target)
        shifts = _shrunk_shifts(*matches, in_source, in_target)
        sums = (in_source.mT @ (started + in_source @ shifts) + in_target.mT @ target).sum(0)
        sizes = (in_source.sum((0, 1)) + in_target.sum((0, 1)))[:, None]
        centres = (sums + 1e-3 * centres) / (sizes + 1e-3)  # A cluster that has lost its rows stays where it is.

    weights, biases = _gate(centres - shifts, temperature)
    return replace(
        start, clusters=ClusterShifts(start.matrix @ weights, (start.bias - origin) @ weights + biases, shifts)
    )


def _in_blocks(rows: Tensor, count: int) -> Tensor:
    """Return (count, rows, d). The larger domain fills its blocks up to twice as full, for better matches."""
    size = min(len(rows) // count, 2 * BLOCK_ROWS, MOST_ROWS // count)
    return rows[: count * size].unflatten(0, (count, size))


def _cluster(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return k-means centres (clusters, d), and the mean squared distance from a row to its centre."""
    count, directions = max(2, min(MOST_CLUSTERS, len(rows) // ROWS_PER_CLUSTER)), normalize(rows, dim=1)
    members = one_hot(assign(directions, k_means(directions, count, steps=4)), count).to(rows)
    centres = members.T @ rows / members.sum(0).clamp(min=1)[:, None]
    # The floor keeps the temperatures above rounding error where the rows are a few vectors repeated.
    return centres, (rows - members @ centres).square().sum(1).mean() + 1e-3 * rows.square().sum(1).mean() + 1e-12


def _gate(centres: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """Return the linear layer whose softmax is that of minus the squared distances to `centres`, over `temperature`."""
    return 2 * centres.T / temperature, -centres.square().sum(1) / temperature


def _match_kernel(source: Tensor, target: Tensor, temperature: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Return a Gaussian kernel of the rows' distances that is 1 for a typical match, and its value for a far match.

    It is written into `out` (blocks, source rows, target rows). Passes over it are most of the cost of this start.
    """
    scale = math.log2(math.e) / temperature  # Powers of 2 take a quarter of the time of powers of e.
    source_squares, target_squares = (rows.square().sum(2, keepdim=True) for rows in (source, target))
    # With these two further columns, the product is minus the squared distance.
    left = torch.cat([2 * source, -source_squares, -torch.ones_like(source_squares)], 2)
    right = torch.cat([target, torch.ones_like(target_squares), target_squares], 2)
    exponents = torch.bmm(scale * left, right.mT, out=out)
    typical = torch.maximum(exponents.amax(2).median(), exponents.amax(1).median()).clamp(max=0)
    # The clamps keep the kernel and its sums within float32.
    return exponents.sub_(typical).clamp_(-86, 43).exp2_(), ((FAR_MATCH - 1) * typical).clamp(min=-58).exp2()


def _balanced_matches(kernel: Tensor, far_weight: Tensor, source: Tensor, target: Tensor) -> tuple[_Matched, _Matched]:
    """Return the matches of each domain's rows, whose weights are high for rows that are among each other's nearest.

    The weights are the kernel after two symmetric steps of Sinkhorn's scaling. Run to the end, that would match every
    row, whatever the mixes. The scales are applied to the rows, which are far smaller than the kernel.
    """
    source_scales, target_scales = ((kernel.sum(axis) + far_weight).rsqrt()[..., None] for axis in (2, 1))
    # Torch multiplies a vector by a matrix many times faster than the reverse.
    source_sums = source_scales * (target_scales.mT @ kernel.mT).mT
    target_sums = target_scales * (source_scales.mT @ kernel).mT
    source_scales = source_scales * (source_sums + UNMATCHED_WEIGHT).rsqrt()
    target_scales = target_scales * (target_sums + UNMATCHED_WEIGHT).rsqrt()

    # A cluster's shift is a mean over many rows, in which the rounding of bfloat16 cancels out.
    kernel = kernel.to(fast_dtype(kernel.device))
    of_source = source_scales * (kernel @ (target_scales * pad(target, (0, 1), value=1)).to(kernel))
    of_target = target_scales * ((source_scales * pad(source, (0, 1), value=1)).to(kernel).mT @ kernel).mT
    source_totals, target_totals = of_source[..., -1:], of_target[..., -1:]
    return (
        _Matched(source_totals, of_source[..., :-1] - source_totals * source),
        _Matched(target_totals, target_totals * target - of_target[..., :-1]),
    )


def _shrunk_shifts(source: _Matched, target: _Matched, in_source: Tensor, in_target: Tensor) -> Tensor:
    """Return each cluster's mean difference (clusters, d) between matched rows, shrunk toward that of all matches.

    A match counts half in the clusters of each of its two rows. A row's matches lie nearer the middle of their blob
    than it does, so the source's side alone would shrink every blob. The target's side has the opposite bias.
    """
    in_clusters = torch.cat([in_source, in_target], 1).flatten(0, 1).T
    row_totals, row_differences = (torch.cat(both, 1).flatten(0, 1) for both in zip(source, target, strict=True))
    differences, totals = in_clusters @ row_differences, in_clusters @ row_totals + 1e-9
    # Kish's effective number of matches. It is small if many rows of one domain match the same few of the other.
    squares = in_clusters @ row_totals.square()
    counts = totals.square() / torch.maximum(squares, totals) / 2
    shifts = differences / totals
    return torch.lerp(counts.T @ shifts / counts.sum(), shifts, counts / (counts + SHRINKAGE_ROWS))
