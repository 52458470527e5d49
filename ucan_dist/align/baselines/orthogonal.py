"""MUSE (Conneau et al. 2018) and UMWE (Chen and Cardie 2018): orthogonal maps, learnt adversarially, then refined.

Both use SGD, a discriminator with input dropout and smoothed labels, and a step that holds the maps orthogonal. The
default discriminator and number of steps are smaller than the papers'; `align.hidden` and `align.steps` set them.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts.matching import mutual_matches
from ucan_dist.align.training.hyperparams import Hyperparams
from ucan_dist.data.split import Sample
from ucan_dist.device import autocast, fast_dtype, seeded
from ucan_dist.numerics.forward import forward
from ucan_dist.numerics.linalg import nearest_rotation
from ucan_dist.numerics.low_rank import dense
from ucan_dist.numerics.mlp import init_layers

# These five follow MUSE's paper and its published settings.
EPOCHS = 5
DISCRIMINATOR_STEPS = 5
"""For each step of the maps."""
LABEL_SMOOTHING = 0.1
INPUT_DROPOUT = 0.1
ORTHOGONALITY = 0.01
"""The size of the step that pulls a map back toward an orthogonal matrix, beta in MUSE."""

INPUT_LENGTH = 4
"""The discriminator sees rows of about this length, as it does fastText's, for which MUSE's learning rate was set.
At a length of sqrt(d), it did not find the rotation of a rotated copy of word vectors."""
REFINEMENT_ROWS = (2_500,) * 15 + (10_000,) * 2
"""Each round of refinement matches this many rows of highest weight, as the papers match the most frequent words. They
have five rounds. Our shorter adversarial training leaves more to do, so there are more, and most are small."""
PROCRUSTES_SWEEPS = 3
"""In UMWE each map depends on the others, so a round solves for each in turn, this many times."""

DrawBatches = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From the maps, draws a batch of mapped rows and a batch of real rows, each (discriminators, batch, d)."""


def muse(
    sources: Sequence[Sample], target: Sample, identity: DomainMap, hyperparams: Hyperparams, seed: int
) -> list[DomainMap]:
    """Return MUSE's maps. Each source has its own map and its own discriminator, and is refined by Procrustes."""
    domains = _DomainRows([*sources, target], hyperparams.batch, seed)

    def draw_batches(maps: Tensor) -> tuple[Tensor, Tensor]:
        rows = domains.draw_batch()
        return rows[:-1] @ maps, rows[-1:].expand_as(rows[:-1])

    maps = _train_adversarially(domains, draw_batches, len(sources), hyperparams, joint=False)
    pairs = [(source, len(sources)) for source in range(len(sources))]
    return [replace(identity, matrix=matrix) for matrix in _refine(domains, maps, pairs, sweeps=1)]


def umwe(
    sources: Sequence[Sample], target: Sample, identity: DomainMap, hyperparams: Hyperparams, seed: int
) -> list[DomainMap]:
    """Return UMWE's maps. Each domain has a discriminator, which sees a random domain's rows mapped into its space.

    Refinement then draws mutual nearest neighbours together, over all pairs of domains.
    """
    domains, domain_count = _DomainRows([*sources, target], hyperparams.batch, seed), len(sources) + 1

    def with_target(maps: Tensor) -> Tensor:
        return torch.cat([maps, dense(identity.matrix)[None]])

    def draw_batches(maps: Tensor) -> tuple[Tensor, Tensor]:
        partners = torch.randint(domain_count, (domain_count,), generator=domains.rng).to(maps.device)
        in_target_space = domains.draw_batch() @ with_target(maps)
        return in_target_space[partners] @ with_target(maps).mT, domains.draw_batch()

    maps = _train_adversarially(domains, draw_batches, domain_count, hyperparams, joint=True)
    pairs = list(itertools.combinations(range(domain_count), 2))
    return [replace(identity, matrix=matrix) for matrix in _refine(domains, maps, pairs, PROCRUSTES_SWEEPS)]


def _refine(domains: "_DomainRows", maps: Tensor, pairs: Sequence[tuple[int, int]], sweeps: int) -> list[Tensor]:
    """Match rows between each of these pairs of domains, fit orthogonal maps that draw them together, and repeat.

    UMWE's paper takes gradient steps on the matches' squared distance. Procrustes minimises the same loss exactly.
    """
    matrices = [*maps, torch.eye(maps.shape[1], device=maps.device)]
    for count in REFINEMENT_ROWS:
        rows, moments = [best_rows[:count] for best_rows in domains.best_rows], {}
        for i, j in pairs:
            matches_i, matches_j = mutual_matches(rows[i] @ matrices[i], rows[j] @ matrices[j])
            moments[i, j] = rows[i][matches_i].T @ rows[j][matches_j] / len(matches_i)
            moments[j, i] = moments[i, j].T
        for source in [*range(len(maps))] * sweeps:
            pulls = [moment @ matrices[j] for (i, j), moment in moments.items() if i == source]
            # A trace of the present map settles the directions that the matches leave free.
            matrices[source] = nearest_rotation(sum(pulls, 1e-4 * matrices[source]), 16)
    return matrices[:-1]


class _DomainRows:
    """The fitting rows of every domain, with the target's last."""

    def __init__(self, samples: Sequence[Sample], batch_size: int, seed: int) -> None:
        self.best_rows = [sample.best_rows(max(REFINEMENT_ROWS)) for sample in samples]
        self.rows = torch.cat([sample.rows[sample.fitting] for sample in samples])
        self.counts = torch.tensor([[len(sample.rows) - sample.test_rows] for sample in samples])
        self.batch_size, self.rng = batch_size, seeded(seed)

    def draw_batch(self) -> Tensor:
        """Return random rows of each domain, (domains, batch, d)."""
        within_domain = (torch.rand(self.batch_size, generator=self.rng) * self.counts).long()
        return self.rows[(within_domain + self.counts.cumsum(0) - self.counts).to(self.rows.device)]

    def mean_match_cosine(self, maps: Tensor) -> Tensor:
        """Return the papers' stand-in for validation: the mean cosine of each source's CSLS matches in the target."""
        cosines, target_rows = [], normalize(self.best_rows[-1][: REFINEMENT_ROWS[0]], dim=1)
        for rows, matrix in zip(self.best_rows[:-1], maps, strict=True):
            mapped = normalize(rows[: REFINEMENT_ROWS[0]] @ matrix, dim=1)
            source_matches, target_matches = mutual_matches(mapped, target_rows)
            cosines.append((mapped[source_matches] * target_rows[target_matches]).sum(1).mean())
        return torch.stack(cosines)


@torch.enable_grad()
def _train_adversarially(
    domains: _DomainRows, draw_batches: DrawBatches, discriminator_count: int, hyperparams: Hyperparams, joint: bool
) -> Tensor:
    """Return the maps (sources, d, d) of the best epoch: the best for each source, or if `joint` the best for all."""
    device, dimension = domains.rows.device, domains.rows.shape[1]
    maps = torch.eye(dimension, device=device).repeat(len(domains.best_rows) - 1, 1, 1).requires_grad_()
    widths = [dimension, hyperparams.hidden, hyperparams.hidden, 1]
    discriminator = init_layers(widths, discriminator_count, domains.rng, device)
    discriminator_optimiser = torch.optim.SGD(discriminator, hyperparams.learning_rate, fused=True)
    map_optimiser = torch.optim.SGD([maps], hyperparams.learning_rate, fused=True)
    # Each batch holds the mapped rows and then the real ones.
    labels = torch.tensor([LABEL_SMOOTHING, 1 - LABEL_SMOOTHING], device=device)
    labels = labels.repeat_interleave(hyperparams.batch).expand(discriminator_count, -1)
    scale, dtype = INPUT_LENGTH / domains.rows.norm(dim=1).mean(), fast_dtype(device)

    def step(optimiser: torch.optim.SGD, layers: Sequence[Tensor], rows: Tensor, wanted: Tensor) -> None:
        with autocast(device, dtype):
            logits = forward(layers, rows * scale)[..., 0].float()
        optimiser.zero_grad()
        binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1).sum().backward()
        optimiser.step()

    best_maps, best_scores = maps.detach().clone(), torch.full((len(maps),), -1.0, device=device)
    for _ in range(EPOCHS):
        for _ in range(hyperparams.steps // EPOCHS):
            for _ in range(DISCRIMINATOR_STEPS):
                rows = torch.cat(draw_batches(maps.detach()), 1)
                kept = torch.rand(rows.shape[1:], generator=domains.rng).to(device) > INPUT_DROPOUT
                step(discriminator_optimiser, discriminator, rows * kept / (1 - INPUT_DROPOUT), labels)
            frozen = [parameter.detach() for parameter in discriminator]
            step(map_optimiser, frozen, torch.cat(draw_batches(maps), 1), 1 - labels)
            _pull_toward_orthogonal(maps)
        scores = domains.mean_match_cosine(maps.detach().nan_to_num()).nan_to_num(-2)
        if joint:
            scores = scores.mean().expand_as(scores)
        improved = (scores > best_scores) & maps.isfinite().flatten(1).all(1)
        best_maps[improved], best_scores = maps.detach()[improved], torch.maximum(scores, best_scores)
        for optimiser in (discriminator_optimiser, map_optimiser):  # MUSE's schedule halves the rate after a bad epoch.
            optimiser.param_groups[0]["lr"] *= 0.95 if improved.any() else 0.5
    return best_maps


@torch.no_grad()
def _pull_toward_orthogonal(maps: Tensor) -> None:
    """Move each matrix a small step toward the nearest orthogonal one, in place."""
    maps.copy_((1 + ORTHOGONALITY) * maps - ORTHOGONALITY * maps @ maps.mT @ maps)
