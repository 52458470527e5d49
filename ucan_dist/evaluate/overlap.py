"""Row weights that say what a source has in common with the target.

Two domains often hold the same kinds of row in different proportions, and one may lack a kind altogether. A map that
matched their whole distributions would then move rows to the wrong kind. So the affine maps that begin a fit (the
starts), the adversarial training and the probes all work on rows with the weights made here.

The weights come from labels, or else from geometry: from mutual nearest neighbours, averaged over small k-means
clusters that are called cells here. They are estimated on the fitting rows, which are all but the test rows.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.data.split import UNKNOWN, Sample
from ucan_dist.device import to_device
from ucan_dist.numerics.kmeans import assign, k_means
from ucan_dist.numerics.neighbours import nearest

FREQUENT_LABEL_ROWS = 5
"""A label is frequent if the two domains together have this many rows of it. Fewer say nothing about their mixes."""
LEAST_FREQUENT_SHARE, LEAST_IN_BOTH_SHARE = 0.5, 0.1
"""A column gives weights if over half of the source's labelled rows have a frequent label, and over a tenth one that
is in both domains. Otherwise it is more like an id than a category, or the domains spell it differently."""
LEAST_EXPECTED_ROWS = 3
"""A domain lacks a label only if this many rows were expected. Chance then leaves none about 5% of the time."""
PSEUDO_COUNT = 2
"""Added to both counts of a label before they are divided, which draws the weights of rare labels toward 1."""
MOST_WEIGHT = 20
"""The cap on a target row's weight from one column, so that a few rows cannot stand for the whole target."""
IMPUTATION_NEIGHBOURS = 5
"""A row without a frequent label gets the mean weight of this many labelled rows. More would reach other clusters."""

MOST_GRAPH_ROWS = 2_000
"""Neighbours are looked for among this many rows of each domain. The cost grows with the square of this."""
MOST_PAIRED_ROWS = 1_000
"""Mutual neighbours are found again at every step, so they take fewer. A cell still has about 15."""
LEAST_GRAPH_ROWS = 30
"""With fewer rows there would be under three cells, which cannot describe a mix of clusters."""
MUTUAL_NEIGHBOURS = 4
"""It is small, since a cluster with fewer rows than this pairs with the wrong cluster, and pulls the shift astray."""
MOST_CELLS, CELL_ROWS = 64, 10
"""K-means cells should be smaller than the data's own clusters, and large enough to average over several rows."""
SHIFT_STEPS = 4
"""Each step removes most of the remaining shift. On made-up clusters it had settled after three."""


@dataclass(frozen=True, eq=False)
class Overlap:
    """A weight for every row of a source's sample, and of the target's, under which the two have like mixes.

    Weights from labels drop the source's kinds that the target lacks, and move the target's mix toward the source's.
    Weights from geometry give each cluster the same total weight in both domains.
    """

    source: Tensor
    """(source rows,) from 0 to 1. It is 0 where the target has no rows of the same kind."""
    target: Tensor
    """(target rows,) from 0 up. It is 0 where the source has no rows of the same kind."""

    @classmethod
    def uniform(cls, source: Sample, target: Sample) -> "Overlap":
        """Return a weight of 1 for every row."""
        return cls(torch.ones_like(source.weights), torch.ones_like(target.weights))


def overlap_by_labels(source: Sample, target: Sample) -> Overlap | None:
    """Weight rows by how often each domain has their labels. Return None if no label column is fit for that.

    The columns are taken in turn, and each corrects what the earlier ones left.
    """
    overlap = None
    for column in range(source.labels.shape[1]):
        so_far = overlap or Overlap(torch.ones(len(source.rows)), torch.ones(len(target.rows)))
        if reweighted := _reweight_by_column(source, target, column, so_far):
            overlap = reweighted
    if overlap and _leaves_rows_to_fit(overlap.source, source) and _leaves_rows_to_fit(overlap.target, target):
        return to_device(overlap, source.rows.device)
    return None


def _reweight_by_column(source: Sample, target: Sample, column: int, overlap: Overlap) -> Overlap | None:
    """Return `overlap` multiplied by the weights from one label column, or None if the column gives none.

    The weights are on the host, where counting labels makes nothing wait.
    """
    both_labels = np.concatenate([source.host_labels[:, column], target.host_labels[:, column]])
    labels, indices = torch.from_numpy(both_labels).unique(return_inverse=True)
    source_indices, target_indices = indices.split([len(source.rows), len(target.rows)])

    def count_labels(sample: Sample, label_indices: Tensor, weights: Tensor) -> Tensor:
        return label_indices[sample.fitting].bincount(weights[sample.fitting], len(labels)) * (labels != UNKNOWN)

    source_counts = count_labels(source, source_indices, overlap.source)
    target_counts = count_labels(target, target_indices, overlap.target)
    source_total, target_total = source_counts.sum(), target_counts.sum()
    is_frequent = source_counts + target_counts >= FREQUENT_LABEL_ROWS
    is_in_both = is_frequent & (source_counts > 0) & (target_counts > 0)
    if source_counts[is_frequent].sum() <= LEAST_FREQUENT_SHARE * source_total:
        return None
    if source_counts[is_in_both].sum() <= LEAST_IN_BOTH_SHARE * source_total:
        return None

    # A label's expected count in one domain is what it would have there under the other domain's mix.
    expected_in_target = source_counts * target_total / source_total
    target_lacks = (target_counts == 0) & (expected_in_target >= LEAST_EXPECTED_ROWS)
    expected_in_source = target_counts * source_counts[~target_lacks].sum() / target_total
    source_lacks = (source_counts == 0) & (expected_in_source >= LEAST_EXPECTED_ROWS)
    # The square root corrects half of the difference in mix, on a log scale. The other half stays visible to the
    # discriminator and the probes.
    ratios = ((source_counts + PSEUDO_COUNT) / (expected_in_source + PSEUDO_COUNT)).sqrt()
    ratios = torch.where(source_lacks, 0, ratios).clamp(max=MOST_WEIGHT)
    return Overlap(
        overlap.source * _impute(source, (~target_lacks).float()[source_indices], is_frequent[source_indices]),
        overlap.target * _impute(target, ratios[target_indices], is_frequent[target_indices]),
    )


def _impute(sample: Sample, weights: Tensor, is_known: Tensor) -> Tensor:
    """Give each row whose weight is not known the mean weight of its nearest rows whose weight is.

    Only fitting rows serve as neighbours, so that no test label shapes a map.
    """
    # The fitting rows come after the test rows, so adding `test_rows` gives positions in the whole sample.
    known_rows = (is_known[sample.fitting].nonzero()[:, 0] + sample.test_rows)[:MOST_GRAPH_ROWS]
    if len(known_rows) and not is_known.all():
        unknown, known = to_device(((~is_known).nonzero()[:, 0], known_rows), sample.rows.device)
        neighbours = nearest(sample.rows[unknown], sample.rows[known], IMPUTATION_NEIGHBOURS)[1].cpu()
        weights = weights.clone()
        weights[~is_known] = weights[known_rows][neighbours].mean(1)
    return weights


def overlap_by_geometry(
    source: Sample, target: Sample, target_cells: Tensor, scale: float = 1, shift: Tensor | float = 0
) -> Overlap | None:
    """Weight rows by the number of mutual nearest neighbours around them. Return None if there are too few rows.

    `target_cells` are the target's `k_means_cells`, which all sources share.

    Every mutual pair adds one to each side, so a cluster gets the same total weight in both domains whatever their
    mixes are, and none if only one domain has it. The source is shifted by the difference of the weighted means, and
    the pairs are found again. Mutual neighbours were first used so by Haghverdi et al. (2018), in single-cell biology.

    This assumes that the domains differ by little more than a translation. Under a rotation the pairs mean nothing.
    A large translation needs a first guess, which is `scale * rows + shift` for the source's rows.
    """
    source_rows, target_rows = (sample.rows[sample.fitting][:MOST_PAIRED_ROWS] for sample in (source, target))
    if min(len(source_rows), len(target_rows)) < LEAST_GRAPH_ROWS:
        return None
    source_cells = k_means_cells(source)
    for _ in range(SHIFT_STEPS):
        source_pairs, target_pairs = _count_mutual_pairs(scale * source_rows + shift, target_rows)
        source_weights = _spread_over_cells(source_pairs, source_cells, source)
        target_weights = _spread_over_cells(target_pairs, target_cells, target)
        shift = _weighted_mean(target, target_weights) - scale * _weighted_mean(source, source_weights)
    if not (_leaves_rows_to_fit(source_weights, source) and _leaves_rows_to_fit(target_weights, target)):
        return None
    return Overlap(source_weights / source_weights.max(), target_weights)


def k_means_cells(sample: Sample) -> Tensor:
    """Return the k-means cell of every row, from centres that were fitted without the test rows."""
    rows = normalize(sample.rows - sample.rows[sample.fitting].mean(0), dim=1)
    fitting_rows = rows[sample.fitting][:MOST_GRAPH_ROWS]
    return assign(rows, k_means(fitting_rows, max(1, min(MOST_CELLS, len(fitting_rows) // CELL_ROWS)), steps=5))


def _count_mutual_pairs(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each row of either domain, how many of its nearest rows in the other have it among their nearest."""
    nearest_targets, nearest_sources = _euclidean_neighbours(source, target), _euclidean_neighbours(target, source)
    source_positions = torch.arange(len(source), device=source.device)
    is_mutual = (nearest_sources[nearest_targets] == source_positions[:, None, None]).any(2)
    return is_mutual.sum(1).float(), _totals(nearest_targets.flatten(), is_mutual.flatten().float(), len(target))


def _euclidean_neighbours(queries: Tensor, rows: Tensor) -> Tensor:
    """Return the positions of each query's nearest rows. Shifted rows are off the sphere, so cosines would not do."""
    # Ranking by q.r - |r|^2 / 2 is ranking by -|q - r|^2.
    return nearest(queries, rows, MUTUAL_NEIGHBOURS, penalty=rows.square().sum(1) / 2)[1]


def _spread_over_cells(pair_counts: Tensor, cells: Tensor, sample: Sample) -> Tensor:
    """Share each cell's pairs equally among its rows. `pair_counts` has a count for each of the first fitting rows.

    Pairs favour the rows in the middle of a cluster, and more so in the domain that has more of it. If each row kept
    its own count, that would bring part of the difference in mix back into the shift.
    """
    fitting_cells = cells[sample.fitting]
    totals = _totals(fitting_cells[: len(pair_counts)], pair_counts, MOST_CELLS)
    return (totals / _totals(fitting_cells, pair_counts.new_ones(len(fitting_cells)), MOST_CELLS).clamp(min=1))[cells]


def _totals(indices: Tensor, values: Tensor, size: int) -> Tensor:
    """Return the sum of the values at each index below `size`. `bincount` would wait for a GPU to learn the size."""
    return values.new_zeros(size).index_add_(0, indices, values)


def _weighted_mean(sample: Sample, weights: Tensor) -> Tensor:
    return normalize(weights[sample.fitting], p=1, dim=0) @ sample.rows[sample.fitting]


def _leaves_rows_to_fit(weights: Tensor, sample: Sample) -> bool:
    """Return whether at least two training rows have weight, which is the least that gives a covariance.

    The training rows are the fitting rows less the validation rows. Candidate maps are fitted on them alone.
    """
    return int(weights[sample.training].count_nonzero()) >= 2
