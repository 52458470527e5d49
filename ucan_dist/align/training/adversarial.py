"""Adversarial training (the UCAN paper, section IV) of many source-target pairs at once, as one stack of models.

For each pair, a generator G moves the source's rows, and a discriminator D learns to tell them from the target's rows.
G is trained to fool D while each row stays close, by cosine, to where the pair's start put it.

Every model in a stack sees the same random numbers, and they depend only on the seed and the step. So a model trains
the same alone, in any stack, and across a checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad, softplus
from torch.nn.utils.rnn import pad_sequence

from ucan_dist.align.maps import DomainMap, apply_generator
from ucan_dist.align.starts.closed_form import WeightedPair
from ucan_dist.align.training.hyperparams import Hyperparams
from ucan_dist.align.training.losses import KnownPairs, label_loss, neighbour_loss, pairwise_loss
from ucan_dist.device import autocast, seeded, to_host
from ucan_dist.numerics.forward import forward
from ucan_dist.numerics.mlp import FusedAdamW, init_layers

STEPS_PER_DRAW = 100
"""Random numbers are drawn on the CPU for this many steps at once, which spares a GPU a copy at every step."""
NOISE_TABLE_ROWS = 4_096
"""Input noise is looked up in a table, which is cheaper than drawing it. A batch takes only a small part of it."""
EMA_DECAY = 0.98
"""The generator's weights are averaged over about the last 50 steps, which smooths a GAN's oscillation."""
ADAM_BETA1 = 0.5
"""The usual momentum for GANs, where the default of 0.9 overshoots."""
LOSS_NAMES = ("discriminator", "generator", "adversarial", "cosine", "neighbour", "pairwise", "label", "paired")
"""The two networks' losses, and then the terms of the generator's, before their weights. A term that is off is 0."""
CURVE_POINTS = 50
"""The losses are recorded about this many times in a whole training, which is enough to draw them."""
GRAPH_WARM_UP_STEPS = 3
"""Torch's documentation asks for a few eager steps on a side stream before a CUDA graph is captured."""


@dataclass(frozen=True)
class TrainingState:
    """A checkpoint of one pair's training."""

    step: int
    averaged_generator: tuple[Tensor, ...]
    """The moving average of the generator's parameters, which is what the finished map uses."""
    tensors: tuple[Tensor, ...]
    """The running losses, the parameters of both networks, and Adam's moments."""
    losses: dict[str, float] = field(default_factory=dict)
    """Each of LOSS_NAMES, as a mean over about the last 50 steps."""
    loss_curve: dict[int, dict[str, float]] = field(default_factory=dict)
    """What `losses` was at evenly spaced steps so far, by step."""


@dataclass(frozen=True)
class PairSpec:
    """One pair to train: its rows, its start, its hyperparameters, and the checkpoint to resume from, if any."""

    pair: WeightedPair
    start: DomainMap
    hyperparams: Hyperparams
    state: TrainingState | None = None
    known_pairs: tuple[np.ndarray, np.ndarray] | None = None
    """The positions of source rows, and of their known partners among the target's."""


class AdversarialTrainer:
    """Trains one generator and one discriminator for each of `specs`.

    The specs must share a target, a step and `Hyperparams.stacking_key`. `dtype` is the type for autocast.
    """

    def __init__(self, specs: Sequence[PairSpec], target_map: DomainMap, seed: int, dtype: torch.dtype) -> None:
        self.specs, self.hyperparams, self.seed, self.dtype = specs, specs[0].hyperparams, seed, dtype
        target = specs[0].pair.target
        self.sphere, self.device, self.dimension = target_map.sphere, target.rows.device, target.rows.shape[1]

        # All sources' rows lie end to end in one tensor, and `source_offsets` says where each source begins.
        sources = [spec.pair.source for spec in specs]
        self.source_rows = torch.cat([spec.start.apply_start(spec.pair.source.rows) for spec in specs])
        self.source_labels = torch.cat([source.labels for source in sources])
        self.source_overlap = torch.cat([spec.pair.source_weights for spec in specs])
        source_sizes = [len(source.rows) for source in sources]
        self.source_offsets = torch.tensor([0, *source_sizes[:-1]], device=self.device).cumsum(0)
        self.source_cdf = _cdf([spec.pair.source.weights * spec.pair.usable for spec in specs])
        self.target_rows, self.target_labels = target_map.apply_start(target.rows), target.labels
        self.target_cdf = _cdf([target.weights * spec.pair.target_weights for spec in specs])

        # Each of these has the shape (models,).
        self.alpha, self.beta, self.neighbour_pull, self.pairwise, self.label_pull, self.pair_pull, self.noise = (
            torch.tensor([float(getattr(spec.hyperparams, name)) for spec in specs], device=self.device)
            for name in ("alpha", "beta", "neighbour_pull", "pairwise", "label_pull", "pair_pull", "noise")
        )
        uses_neighbours = any(spec.hyperparams.neighbour_pull for spec in specs)
        self.raw_rows = _padded([source.rows for source in sources]) if uses_neighbours else None
        self.uses_pairwise = any(spec.hyperparams.pairwise for spec in specs)
        self.uses_labels = any(spec.hyperparams.label_pull for spec in specs) and self.source_labels.shape[1] > 0
        self.known_pairs = KnownPairs.of(
            [spec.known_pairs if spec.hyperparams.pair_pull else None for spec in specs], self.device
        )

        rng, widths = seeded(seed), [self.dimension, self.hyperparams.hidden, self.hyperparams.hidden]
        self.generator = init_layers([*widths, self.dimension], len(specs), rng, self.device)
        self.discriminator = init_layers([*widths, 1], len(specs), rng, self.device)
        if not self.hyperparams.as_in_paper:
            self.generator[
                -2
            ].detach().zero_()  # With a zero last layer, the residual generator begins as the identity.
        self.averaged_generator = [parameter.detach().clone() for parameter in self.generator]
        self.noise_table = torch.randn(NOISE_TABLE_ROWS, self.dimension, generator=rng).to(self.device)

        # A CUDA graph replays the same addresses, so what changes from step to step is written into these two.
        # The four rows of uniform draws pick the source rows, the target rows, and the noise for each of those.
        self.draws = torch.zeros(4, self.hyperparams.batch, device=self.device)
        self.learning_rate = torch.zeros((), device=self.device)
        self.loss_sums = torch.zeros(len(specs), len(LOSS_NAMES), device=self.device)
        self.recorded_loss_sums: dict[int, Tensor] = {}
        self.graph: torch.cuda.CUDAGraph | None = None
        self.step = self.first_step = specs[0].state.step if specs[0].state else 0
        self.generator_optimiser = FusedAdamW(self.generator, ADAM_BETA1, steps_taken=self.step)
        self.discriminator_optimiser = FusedAdamW(self.discriminator, ADAM_BETA1, steps_taken=self.step)
        if self.step:
            self._restore([spec.state for spec in specs if spec.state])

    @torch.enable_grad()
    def train(self, until_step: int) -> None:
        """Train until `until_step` steps have been taken in all."""
        take_step = self._graph_step if self.device.type == "cuda" else self._step
        while self.step < until_step:
            chunk, used = divmod(self.step, STEPS_PER_DRAW)
            rng = seeded(self.seed + 7_919 * (chunk + 1))  # The prime keeps nearby seeds from sharing chunks.
            draws = torch.rand(STEPS_PER_DRAW, *self.draws.shape, generator=rng)
            for step_draws in draws[used : used + until_step - self.step].to(self.device):
                self.draws.copy_(step_draws)
                self.learning_rate.fill_(self._scheduled_learning_rate())
                take_step()
                self.step += 1
                if self.step % max(1, self.hyperparams.steps // CURVE_POINTS) == 0:
                    self.recorded_loss_sums[self.step] = self.loss_sums.clone()

    def states(self) -> list[TrainingState]:
        """Return a checkpoint of each pair, on the CPU."""
        averaged = to_host([tensor.detach() for tensor in self.averaged_generator])
        tensors = to_host([tensor.detach() for tensor in self._checkpointed_tensors()])
        steps = [*self.recorded_loss_sums, self.step]
        loss_sums = torch.stack([*self.recorded_loss_sums.values(), self.loss_sums], 1).cpu()
        # The moving average starts from 0, which this division corrects for, as in Adam.
        all_losses = (loss_sums / (1 - EMA_DECAY ** torch.tensor(steps).clamp(min=1))[:, None]).tolist()
        states = []
        for model, spec in enumerate(self.specs):
            *recorded, latest = (dict(zip(LOSS_NAMES, losses, strict=True)) for losses in all_losses[model])
            curve = (spec.state.loss_curve if spec.state else {}) | dict(zip(steps[:-1], recorded, strict=True))
            generator, rest = (tuple(tensor[model].clone() for tensor in part) for part in (averaged, tensors))
            states.append(TrainingState(self.step, generator, rest, latest, curve))
        return states

    def maps(self) -> list[DomainMap]:
        """Return each pair's map as it is now. The maps share the trainer's tensors, and change as it trains."""
        generators = zip(*(parameter.unbind() for parameter in self.averaged_generator), strict=True)
        return [
            trained_map(spec.start, spec.hyperparams, TrainingState(self.step, generator, ()))
            for spec, generator in zip(self.specs, generators, strict=True)
        ]

    def snapshot(self, row_count: int) -> list[Tensor]:
        """Return the first `row_count` rows of each source as its model now maps them, in float16 on the CPU."""
        pairs = zip(self.specs, self.maps(), strict=True)
        return [domain_map(spec.pair.source.rows[:row_count]).half().cpu() for spec, domain_map in pairs]

    def _scheduled_learning_rate(self) -> float:
        """The rate is constant for the first half of training, and then falls linearly to 0."""
        decay = 1 if self.hyperparams.as_in_paper else min(1, 2 * (1 - self.step / self.hyperparams.steps))
        return self.hyperparams.learning_rate * decay

    def _step(self) -> None:
        """Update every discriminator once, and then every generator. Batches have the shape (models, batch, d)."""
        batch, models = self.hyperparams.batch, len(self.specs)
        source_picks = torch.searchsorted(self.source_cdf, self.draws[0].repeat(models, 1), right=True)
        source_picks = source_picks + self.source_offsets[:, None]
        target_picks = torch.searchsorted(self.target_cdf, self.draws[1].repeat(models, 1), right=True)
        started, real = _gather_rows(self.source_rows, source_picks), _gather_rows(self.target_rows, target_picks)
        noise = _gather_rows(self.noise_table, (self.draws[2:].flatten() * NOISE_TABLE_ROWS).long())
        # A row of a kind that the target lacks has weight 0 in the adversarial terms, and is only held near its start.
        weights = self.source_overlap[source_picks]
        weights = weights / weights.mean(1, keepdim=True).clamp(min=1 / batch)

        # The discriminator's loss, L_D in the paper: binary cross-entropy, with the target's rows as positives.
        with autocast(self.device, self.dtype):
            mapped = apply_generator(self.generator, started, not self.hyperparams.as_in_paper, self.sphere)
            noisy = torch.cat([mapped.detach(), real], 1).addcmul_(noise, self.noise[:, None, None])
            logits = forward(self.discriminator, noisy)[..., 0].float()
        discriminator_loss = (weights * softplus(logits[:, :batch]) + softplus(-logits[:, batch:])).mean(1)
        # Summing over models leaves each its own gradient, even beside one that has become NaN.
        self.discriminator_optimiser.step(discriminator_loss.sum(), self.learning_rate)

        # The generator's loss, L_G. The paper measures the cosine to the raw row, and we measure it to the started row.
        with autocast(self.device, self.dtype):
            noisy = mapped.addcmul(noise[:batch], self.noise[:, None, None])
            logits = forward([parameter.detach() for parameter in self.discriminator], noisy)[..., 0].float()
        adversarial = -logits.sigmoid() if self.hyperparams.saturating else softplus(-logits)
        # On the sphere rows have length sqrt(d), so the mean of their product is their cosine.
        cosines = (mapped * started).mean(2) if self.sphere else cosine_similarity(mapped, started, dim=2)
        adversarial, cosine = (weights * adversarial).mean(1), 1 - cosines.mean(1)
        neighbour = pairwise = label = paired = torch.zeros_like(cosine)
        half = batch // 2  # The next four terms cost the square of their rows, so they take half of the batch.
        if self.raw_rows is not None:
            picks = source_picks[:, :half]
            neighbour = neighbour_loss(_gather_rows(self.raw_rows, picks), mapped[:, :half], picks)
        if self.uses_pairwise:
            pairwise = pairwise_loss(started[:, :half], mapped[:, :half])
        if self.uses_labels:
            labels = self.source_labels[source_picks[:, :half]], self.target_labels[target_picks]
            label = label_loss(mapped[:, :half], real, *labels, self.dtype)
        if self.known_pairs:
            paired = self._paired_loss(self.known_pairs, real, target_picks)
        losses = self.beta * adversarial + self.alpha * cosine + self.pairwise * pairwise + self.label_pull * label
        losses = losses + self.neighbour_pull * neighbour + self.pair_pull * paired
        self.generator_optimiser.step(losses.sum(), self.learning_rate)

        with torch.no_grad():
            pairwise, label = pairwise * (self.pairwise > 0), label * (self.label_pull > 0)
            neighbour = neighbour * (self.neighbour_pull > 0)
            terms = [discriminator_loss, losses, adversarial, cosine, neighbour, pairwise, label, paired]
            self.loss_sums.lerp_(torch.stack(terms, 1), 1 - EMA_DECAY)
            update_share = 1 if self.hyperparams.as_in_paper else 1 - EMA_DECAY
            torch._foreach_lerp_(self.averaged_generator, self.generator, update_share)

    def _paired_loss(self, pairs: KnownPairs, real: Tensor, target_picks: Tensor) -> Tensor:
        """Return the label loss on a batch of known pairs, in which a row's label is the position of its partner.

        The pairs have a batch of their own, since a random one might hold none of them.
        """
        source_ends, target_ends = pairs.draw(self.draws[0, : self.hyperparams.batch // 2])
        started = _gather_rows(self.source_rows, source_ends + self.source_offsets[:, None])
        with autocast(self.device, self.dtype):
            mapped = apply_generator(self.generator, started, not self.hyperparams.as_in_paper, self.sphere)
        rivals = torch.cat([_gather_rows(self.target_rows, target_ends), real], 1)
        labels = target_ends[..., None], torch.cat([target_ends, target_picks], 1)[..., None]
        return label_loss(mapped, rivals, *labels, self.dtype) * (pairs.counts > 0)

    def _graph_step(self) -> None:
        """Take one step as a CUDA graph, since launching its many small kernels costs more than running them."""
        if self.step < self.first_step + GRAPH_WARM_UP_STEPS:
            side_stream = torch.cuda.Stream()
            side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side_stream):
                self._step()
            torch.cuda.current_stream().wait_stream(side_stream)
            return
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self._step()  # This records the step, and does not run it.
        self.graph.replay()

    def _checkpointed_tensors(self) -> list[Tensor]:
        return [self.loss_sums] + [
            tensor
            for optimiser in (self.generator_optimiser, self.discriminator_optimiser)
            for tensor in (*optimiser.parameters, *optimiser.exp_avgs, *optimiser.exp_avg_sqs)
        ]

    @torch.no_grad()
    def _restore(self, states: Sequence[TrainingState]) -> None:
        saved = zip(*(state.averaged_generator + state.tensors for state in states), strict=True)
        for tensor, of_each_model in zip(self.averaged_generator + self._checkpointed_tensors(), saved, strict=True):
            tensor.copy_(torch.stack(of_each_model))


def trained_map(start: DomainMap, hyperparams: Hyperparams, state: TrainingState | None) -> DomainMap:
    """Return the start followed by the generator in `state`, or the start alone if there is no state."""
    if state is None:
        return start
    return replace(start, layers=state.averaged_generator, residual=not hyperparams.as_in_paper)


def _cdf(weights: list[Tensor]) -> Tensor:
    """Return each model's cumulative row weights (models, rows), ending at 1, to turn a uniform draw into a row."""
    totals = pad_sequence(weights, batch_first=True).double().cumsum(1)
    return (totals / totals[:, -1:]).float()


def _padded(blocks: list[Tensor]) -> Tensor:
    """Return blocks of rows end to end, with zeros to fill out any that are narrower than the widest."""
    width = max(block.shape[1] for block in blocks)
    return torch.cat([pad(block, (0, width - block.shape[1])) for block in blocks])


def _gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices]`, by a call that is faster than indexing."""
    return rows.index_select(0, indices.flatten()).view(*indices.shape, -1)
