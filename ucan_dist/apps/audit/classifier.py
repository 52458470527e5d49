"""The label classifier of the UCAN paper (V.C.1): an MLP on the vector, joined by a convolution over a time series.

scikit-learn's `MLPClassifier` has no way to train the convolution with it, nor to take a prior for each domain.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ucan_dist.apps.audit.temporal import init_convolutions, series_scales, summarise_series, summary_width
from ucan_dist.device import autocast, best_device, plain_torch, retry_out_of_memory, seeded
from ucan_dist.numerics.forward import forward
from ucan_dist.numerics.mlp import init_layers, train

# The paper gives no sizes. Larger ones fit the true labels better, but cost time and also memorise more false labels.
HIDDEN_UNITS = 256
BATCH_SIZE = 256
EPOCHS = 10
LEARNING_RATE = 0.01
WARM_UP_STEPS = 20
MIN_STEPS = 150
"""On a small sample, EPOCHS would be too few steps to converge."""
MIN_STEPS_WITH_SERIES = 300
"""The convolution is deeper than the MLP, and needs longer."""
MAX_STEPS = 2_000
"""This bounds the time on a large sample."""
WEIGHT_DECAY = 0.5
INPUT_NOISE = 0.3
"""The deviation of the noise added to the vectors, whose coordinates have a variance near 1. Together with the strong
weight decay, it keeps false labels from being memorised."""
NOISE_BATCHES = 16
"""Noise for this many batches is drawn once, and each step takes a random slice, which is cheaper than new noise."""
SERIES_DROPOUT_ROWS = 32
"""This many rows of each batch are shown without their series, so that a row that has none is judged fairly."""
PRIOR_ROWS = 50
"""A domain's label distribution is shrunk toward the overall one, which counts as this many rows. So only a small
domain is much affected."""
UNIFORM_PRIOR_SHARE = 0.2
"""This share of the prior is spread evenly over the labels, so that none is ruled out just by being uncommon."""


@dataclass(frozen=True)
class ClassifierInputs:
    """Everything that the classifier sees of a batch of rows."""

    vectors: np.ndarray
    """Float32 (rows, d)."""
    domains: np.ndarray
    """Each row's domain, as a code from 0."""
    series: np.ndarray | None = None
    """Float32 (rows, steps, channels), with the latest step last and NaN where there is no value."""


@contextlib.contextmanager
def single_torch_thread() -> Iterator[None]:
    """Run torch on one thread. Its threads wait for each other after every small operation, which is slow when busy."""
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


class LabelClassifier:
    """A stack of models, one for each fold, that is trained on construction.

    The network learns how well each label fits a row. The log of the label's frequency in the row's domain is added to
    its output as a prior, which the paper does not do. So a domain with an unusual label distribution neither misleads
    the model about other domains nor is judged by their distribution.
    """

    @retry_out_of_memory
    @plain_torch()
    def __init__(
        self,
        inputs: ClassifierInputs,
        labels: np.ndarray,
        train_masks: np.ndarray,
        sampling_rates: np.ndarray,
        num_domains: int,
        seed: int = 0,
    ) -> None:
        """Train each model on the rows that `train_masks` (models, rows) gives it. `labels` are codes from 0.

        `sampling_rates` (labels,) is the share of each label's rows that was sampled, which the prior corrects for.
        """
        self.device = best_device()
        generator, num_models, num_labels = seeded(seed), len(train_masks), len(sampling_rates)
        self._vector_mean = self._tensor(inputs.vectors.mean(0, np.float64).astype(np.float32))
        variance = (self._tensor(inputs.vectors) - self._vector_mean).square_().mean()
        self._vector_scale = float(variance.sqrt().clamp(min=1e-6))
        self._convolutions: list[Tensor] = []
        if inputs.series is not None:
            _, steps, channels = inputs.series.shape
            self._series_scales = self._tensor(series_scales(inputs.series))
            self._convolutions = init_convolutions(steps, channels, num_models, generator, self.device)
        sizes = [inputs.vectors.shape[1] + summary_width(self._convolutions), HIDDEN_UNITS, num_labels]
        self._layers = init_layers(sizes, num_models, generator, self.device)
        self.activations_per_row = sum(sizes)
        """How many floats the MLP holds for each row that it scores."""

        # The priors are (models, domains, labels). Training uses the sample's own, and scoring those of all rows.
        priors = np.stack(
            [_label_frequencies(inputs.domains[mask], labels[mask], num_domains, num_labels) for mask in train_masks]
        )
        with single_torch_thread() if inputs.series is None else contextlib.nullcontext():
            self._train(inputs, labels, train_masks, self._tensor(priors).log(), generator)
        priors /= sampling_rates
        priors *= (1 - UNIFORM_PRIOR_SHARE) / priors.sum(2, keepdims=True)
        self._log_priors = self._tensor(priors).add_(UNIFORM_PRIOR_SHARE / num_labels).log_()

    @torch.no_grad()
    def log_probabilities(self, inputs: ClassifierInputs, models: np.ndarray) -> Tensor:
        """Return log probabilities (rows, labels). `models` (rows,) says which model scores each row."""
        vectors, series = self._standardise(inputs)
        logits = self._log_priors[self._tensor(models), self._tensor(inputs.domains)]
        with autocast(self.device, torch.float32):
            for model in np.unique(models).tolist():
                rows = self._tensor(np.flatnonzero(models == model))
                logits.index_add_(0, rows, self._logits(vectors, series, rows[None], slice(model, model + 1))[0])
        return logits.log_softmax(1)

    def _train(
        self,
        inputs: ClassifierInputs,
        labels: np.ndarray,
        train_masks: np.ndarray,
        log_priors: Tensor,
        generator: torch.Generator,
    ) -> None:
        """Train for a fixed number of steps, since early stopping would let the held-out rows' labels leak in."""
        vectors, series = self._standardise(inputs)
        domains, targets = self._tensor(inputs.domains), self._tensor(labels)
        min_steps = MIN_STEPS if series is None else MIN_STEPS_WITH_SERIES
        steps = min(max(EPOCHS * len(labels) // BATCH_SIZE, min_steps), MAX_STEPS)
        batches = torch.stack([_shuffled_batches(mask, steps, generator) for mask in train_masks], 1).to(self.device)
        noise = INPUT_NOISE * torch.randn(NOISE_BATCHES * BATCH_SIZE, vectors.shape[1], generator=generator)
        noise = noise.to(self.device)
        noise_offsets = torch.randint((NOISE_BATCHES - 1) * BATCH_SIZE, (steps,), generator=generator).tolist()
        models = torch.arange(len(train_masks), device=self.device)[:, None]

        def batch_loss(step: int) -> Tensor:
            rows, offset = batches[step], noise_offsets[step]
            logits = self._logits(vectors, series, rows, slice(None), noise[offset : offset + BATCH_SIZE])
            logits = logits.float() + log_priors[models, domains[rows]]
            return cross_entropy(logits.flatten(0, 1), targets[rows].flatten())

        def learning_rate(step: int) -> float:
            return LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / steps)

        train(self._layers + self._convolutions, range(steps), batch_loss, learning_rate, WEIGHT_DECAY)

    def _logits(
        self, vectors: Tensor, series: Tensor | None, rows: Tensor, models: slice, noise: Tensor | None = None
    ) -> Tensor:
        """Return the logits (models, batch, labels), before the prior, for the row indices `rows` (models, batch).

        `noise` (batch, d) is given only in training, and then some rows also lose their series.
        """
        features = vectors.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        if noise is not None:
            features += noise
        if series is not None:
            series = series.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            if noise is not None:
                series[:, :SERIES_DROPOUT_ROWS] = math.nan
            convolutions = [parameter[models] for parameter in self._convolutions]
            features = torch.cat([features, summarise_series(convolutions, series)], -1)
        return forward([parameter[models] for parameter in self._layers], features)

    def _standardise(self, inputs: ClassifierInputs) -> tuple[Tensor, Tensor | None]:
        """Return the vectors and the series on the device, each with a mean of 0 and a variance near 1."""
        vectors = torch.tensor(inputs.vectors, device=self.device).sub_(self._vector_mean).div_(self._vector_scale)
        if inputs.series is None:
            return vectors, None
        typical, mean, deviation = self._series_scales
        series = (self._tensor(inputs.series) / typical).nan_to_num_(math.nan)  # Gaps stay, and overflows are clipped.
        return vectors, series.asinh_().sub_(mean).div_(deviation)

    def _tensor(self, values: np.ndarray) -> Tensor:
        """Move an array to the device. On a CPU it is copied only if it is read-only."""
        return torch.from_numpy(np.require(values, requirements="W")).to(self.device)


def _label_frequencies(domains: np.ndarray, labels: np.ndarray, num_domains: int, num_labels: int) -> np.ndarray:
    """Return each label's smoothed share (domains, labels) of each domain's rows."""
    counts = np.bincount(domains * num_labels + labels, minlength=num_domains * num_labels).reshape(num_domains, -1)
    overall = counts.sum(0) + 0.5
    smoothed = counts + PRIOR_ROWS * overall / overall.sum()
    return (smoothed / smoothed.sum(1, keepdims=True)).astype(np.float32)


def _shuffled_batches(mask: np.ndarray, steps: int, generator: torch.Generator) -> Tensor:
    """Return indices (steps, BATCH_SIZE) that run through the rows of `mask`, in a new order for each epoch."""
    rows = torch.from_numpy(np.flatnonzero(mask))
    count = steps * BATCH_SIZE
    epochs = [torch.randperm(len(rows), generator=generator) for _ in range(math.ceil(count / len(rows)))]
    return rows[torch.cat(epochs)[:count]].view(steps, BATCH_SIZE)
