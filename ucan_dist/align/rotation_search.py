"""Finding the rotation between two domains without labels.

Thousands of random rotations of the top principal directions are annealed together, by soft matching between k-means
centres. The best distinct ones go on to more directions and more centres, where a right rotation pulls away from the
rest and a wrong one does not.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ucan_dist.align.linear import Spectrum, nearest_rotation
from ucan_dist.device import fast_dtype, seeded
from ucan_dist.metrics.clusters import k_means
from ucan_dist.metrics.neighbours import block_rows

LEVELS = ((16, 128, 2_048), (32, 256, 256), (64, 512, 48), (128, 1_024, 12))
"""Principal directions, centres and rotations at each level."""
LEAST_ROWS = 200
ANNEALING_STEPS = 24
BREEDING_ROUNDS = 2
WHITENING = 0.2
SAME = 0.6
"""Two rotations are one if they take the centres this close together, by mean cosine."""


@dataclass(frozen=True)
class Found:
    matrix: Tensor
    """(d, d), of the rank of the last level."""
    residual: float
    """Over the median of its distinct rivals': near 1 if the rotation is just the luckiest of many wrong ones."""
    unturned: float
    """The same figure for the rotation that grew from no rotation at all."""


def search_rotation(ours: Tensor, theirs: Tensor, seed: int) -> Found:
    """Both sides are centred rows."""
    generator, dimension = seeded(seed), ours.shape[1]
    (our_axes, our_scale), (their_axes, their_scale) = _principal(ours), _principal(theirs)
    rotations = None
    for level, (directions, centres, count) in enumerate(LEVELS):
        directions = min(directions, dimension)
        a, b = (
            k_means(normalize(rows @ (axes * scale)[:, :directions], dim=1), min(centres, len(rows) // 2), 10, seed)
            for rows, axes, scale in ((ours, our_axes, our_scale), (theirs, their_axes, their_scale))
        )
        if rotations is None:
            unturned = (our_axes.T @ their_axes)[None, :directions, :directions]
            rotations = torch.cat([unturned, _random(count - 1, directions, generator).to(a)])
        grown = directions - rotations.shape[1]
        rotations = pad(rotations[:count], (0, grown, 0, grown))
        rotations, residuals = _anneal(a, b, nearest_rotation(rotations, 7))
        for _ in range(BREEDING_ROUNDS if level == 1 else 0):
            best = rotations[_best_distinct(a, rotations, residuals, count // 4)]
            parents = torch.randint(len(best), (3, count), generator=generator).to(a.device)
            children = best[parents].sum(0) + 0.7 * _random(count, directions, generator).to(a)
            children, their_residuals = _anneal(a, b, nearest_rotation(children, 7))
            rotations, residuals = torch.cat([rotations, children]), torch.cat([residuals, their_residuals])
        order = _best_distinct(a, rotations, residuals, LEVELS[min(level + 1, len(LEVELS) - 1)][2])
        winner, best_residual, rivals, unturned_residual = (
            rotations[order[0]],
            residuals[order[0]],
            residuals[order[1:]],
            residuals[0],
        )
        rotations = torch.cat([rotations[:1], rotations[order]])
    typical = rivals.median() if len(rivals) else residuals.max()
    matrix = our_axes[:, :directions] @ winner @ their_axes[:, :directions].T
    return Found(matrix, float(best_residual / typical), float(unturned_residual / typical))


def _principal(rows: Tensor) -> tuple[Tensor, Tensor]:
    spectrum = Spectrum(rows.T @ rows / len(rows), 0.01)
    return spectrum.vectors.flip(1), spectrum.values.flip(0) ** -WHITENING


def _random(count: int, size: int, generator: torch.Generator) -> Tensor:
    """Random matrices that mostly mix directions of like rank, as the rotation between like clouds does."""
    ranks = torch.arange(1, size + 1).log()
    band = normalize(torch.exp(-2 * (ranks[:, None] - ranks).abs()), dim=1)
    return torch.randn(count, size, size, generator=generator) * band


def _anneal(a: Tensor, b: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
    """The rotations after soft matching at falling temperature, and the mean gap from each centre to its match."""
    dtype, stack = fast_dtype(a.device), max(1, block_rows(len(b), a.device) // len(a))
    fast_a, fast_b = a.to(dtype), b.to(dtype)
    for temperature in torch.logspace(-0.6, -1.0, ANNEALING_STEPS) * (16 / a.shape[1]) ** 0.4:
        crosses = []
        for some in rotations.split(stack):
            kernel = ((normalize(a @ some, dim=2) / temperature).to(dtype) @ fast_b.T).exp_()
            columns = (
                1 / ((1 / kernel.sum(2)[:, None]) @ kernel).mT
            )  # Sinkhorn's scaling: no centre is everyone's match
            rows = 1 / (kernel @ columns)
            crosses.append((fast_a * rows).mT @ (kernel @ (fast_b * columns)))
        rotations = nearest_rotation(torch.cat(crosses).float(), 7)
    cosines = (normalize(a @ some, dim=2) @ b.T for some in rotations.split(stack))
    return rotations, torch.cat([1 - (some.amax(1).mean(1) + some.amax(2).mean(1)) / 2 for some in cosines])


def _best_distinct(a: Tensor, rotations: Tensor, residuals: Tensor, most: int) -> Tensor:
    """Positions, best first, leaving out each rotation that is the same as a better one."""
    order = residuals.argsort(stable=True)[: 8 * most]
    images = normalize((a[:128] @ rotations[order]).flatten(1), dim=1)
    return order[~(images @ images.T > SAME).tril(-1).any(1)][:most]
