"""Label-free measures of how mapped source rows lie among the target's rows. All rows have length 1.

They look at where the rows are, not at how many are there. Two domains with the same clusters in different
proportions therefore count as close, although a classifier can tell them apart.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from ucan_dist.evaluate.estimate import Estimate
from ucan_dist.evaluate.retrieval import K
from ucan_dist.numerics.neighbours import nearest, nearest_scores

DISTANCE_FLOOR = 1e-4
"""Added to cosine distances before the logarithm, so that rounding between identical rows counts for nothing."""


def log_gap(source: Tensor, target: Tensor) -> Estimate:
    """Return the mean logarithm of the cosine distance from a row to the nearest row of the other domain.

    Both directions count equally, so a map gains nothing by collapsing the source onto one dense spot. The logarithm
    keeps a cluster that only one domain has from outweighing the rows that do have close neighbours.
    """
    distances = [1 - cosines for cosines in nearest_scores(source, target)]
    weights = [torch.full((len(direction),), 1 / len(direction)) for direction in distances]
    return Estimate((torch.cat(distances).clamp(min=0) + DISTANCE_FLOOR).log(), torch.cat(weights))


def log_spacing(rows: Tensor) -> Tensor:
    """Return the median logarithm of the cosine distance from a row to the nearest other row of its own domain."""
    return ((1 - nearest(rows, rows, 2)[0][:, -1]).clamp(min=0) + DISTANCE_FLOOR).log().median()


def hit_centroids(rows: Tensor, target: Tensor) -> Tensor:
    """Return the centroid (rows, d) of each row's 10 nearest target rows."""
    return target[nearest(rows, target, K)[1]].mean(1)


def hit_movement(old: Tensor, new: Tensor) -> float:
    """Return how far search results move between two mappings of the same source rows, given their `hit_centroids`.

    This is the mean cosine distance between the centroids. It is near 0 for a row whose results stay in one cluster,
    and near 1 for a row whose results move to another.
    """
    return 1 - float(cosine_similarity(old, new).mean())


def neighbour_distances(rows: Tensor) -> Tensor:
    """Return the squared distance from each of the distinct `rows` to its third neighbour among them."""
    # Taking the difference keeps the digits that a cosine near 1 would round away.
    return (rows - rows[nearest(rows, rows, 4)[1][:, -1]]).square().sum(1)


def relative_spacing(source: Tensor, target: Tensor, target_distances: Tensor) -> float:
    """Return the median of the source's `neighbour_distances`, over the median of the target's.

    The target's is taken over all its rows or over those nearest the source, whichever is smaller.
    """
    near_source = target_distances[nearest(source, target, 1)[1][:, 0]]
    return float(neighbour_distances(source).median() / torch.minimum(near_source.median(), target_distances.median()))
