"""The start `denoised`: weight a source's principal directions by their variance, where its rows are mostly noise.

In a wide and noisy vector, such as a histogram of a few hundred counts, the directions of low variance hold little
that another row shares. Damping them is a Wiener filter. In a learnt embedding they hold meaning, so each source is
tested.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from ucan_dist.device import seeded
from ucan_dist.evaluate.estimate import Estimate
from ucan_dist.evaluate.retrieval import K
from ucan_dist.numerics.low_rank import Matrix, compact, identity
from ucan_dist.numerics.neighbours import nearest
from ucan_dist.numerics.principal import gram_matrix, spectrum_of

NOISE_VARIANCE = 8
"""A direction with this many times the mean variance is halved. On photo features, 3 gained four fifths as much."""
LEAST_GAIN = 0.05
"""The share that every direction keeps, so that a new row loses nothing that the fitted rows happen to lack."""


def denoising_matrix(rows: Tensor) -> Matrix:
    """Return the filter (d, d) for `rows` (n, d). It has their covariance's eigenvectors, and gains from 0.05 to 1."""
    spectrum = spectrum_of(gram_matrix((rows - rows.mean(0)) / len(rows) ** 0.5), NOISE_VARIANCE)
    noise = spectrum.trace / rows.shape[1] * NOISE_VARIANCE / (1 + NOISE_VARIANCE)
    # Wiener's gain, variance / (variance + noise), is 1 - noise / (variance + noise).
    return compact(spectrum.power(-1) * ((LEAST_GAIN - 1) * noise) + identity(rows.shape[1], rows.device))


def hidden_agreement(folds: Sequence[tuple[Tensor, Matrix | None]], target: Tensor) -> Estimate:
    """Return how well each query's hits agree with it in coordinates that the search did not see.

    A fold is some centred queries, and the matrix to apply to them, if any. Half of the coordinates are hidden, and the
    queries search the centred `target` by the others. Noise in the two halves is independent, so only hits that share a
    query's signal agree with its hidden half. The idea is that of Noise2Self (Batson and Royer 2019).

    The unit is the standard deviation of the agreement between random rows.
    """
    is_seen = (torch.randperm(target.shape[1], generator=seeded(0)) % 2).to(target)
    seen = torch.cat([rows * is_seen if matrix is None else (rows * is_seen) @ matrix for rows, matrix in folds])
    hits = nearest(seen, normalize(target * is_seen, dim=1), K)[1]
    queries = torch.cat([rows for rows, _ in folds])
    hidden_queries, hidden_target = (normalize(rows * (1 - is_seen), dim=1) for rows in (queries, target))
    agreements = (embedding_bag(hits, hidden_target, mode="mean") * hidden_queries).sum(1)
    return Estimate.over_rows(agreements * (K * len(is_seen) / 2) ** 0.5)
