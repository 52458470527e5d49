"""The non-linear probe: an MLP with one hidden layer for each split, all trained as one stack, in NumPy or torch.

The gradients and AdamW are written out here, because on a small file importing torch or scikit-learn would take longer
than the whole command does.
"""

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from ucan_dist.numerics.backend import Array, affine, like, namespace, row_max, softmax, to_numpy
from ucan_dist.numerics.resampling import systematic_resample

# A larger network or a longer training would find fainter structure, and would make `measure` slower. These values
# score within about 0.01 AUC of `MLPClassifier` on the real data sets of benchmarks/measure.py.
HIDDEN_UNITS = 128
BATCH_SIZE = 128
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 0.1
EPOCHS = 40
MIN_STEPS = 200
"""On a few hundred rows, EPOCHS would be too few steps to learn anything."""
MAX_STEPS = 800
"""This bounds the time on a large sample."""
FITTED_ERROR = 0.01
"""Training ends early once the right class of a training row has all but this much probability, on average over
CHECK_STEPS. Wide vectors get there in a few epochs, and further steps change the AUC by about 0.005 either way."""
CHECK_STEPS = 20
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
"""Adam's usual constants."""
LEAST_LOGIT = -30
"""In training, a logit is at most this far below the highest. Smaller probabilities would lead to subnormal floats,
on which a CPU is many times slower."""


def mlp_scores(vectors: Array, codes: np.ndarray, held_out: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Yield, for each split, the log odds (classes, held-out rows) that a row belongs to each class.

    `vectors` (rows, d) are standardised, `codes` number their classes from 0, and `held_out` is a mask (splits, rows).
    Batches draw each class in proportion to the square root of its size, so that small classes are learnt too.
    """
    rng, class_sizes = np.random.default_rng(seed), np.bincount(codes)
    steps = min(max(EPOCHS * len(codes) // BATCH_SIZE, MIN_STEPS), MAX_STEPS)
    row_weights, order = class_sizes[codes] ** -0.5, rng.permutation(steps * BATCH_SIZE)
    drawn = np.stack([systematic_resample(row_weights * ~is_test, len(order))[order] for is_test in held_out])
    batches = like(drawn.reshape(len(held_out), steps, BATCH_SIZE), vectors)
    one_hot = like(np.eye(len(class_sizes), dtype=np.float32)[codes], vectors)

    stack = StackedMLP(len(held_out), len(class_sizes), vectors, rng)
    for first in range(0, steps, CHECK_STEPS):
        errors = []
        for step in range(first, min(first + CHECK_STEPS, steps)):
            rows = batches[:, step]
            errors.append(stack.backpropagate(vectors[rows], one_hot[rows]))
            stack.update(LEARNING_RATE * (1 - step / steps))
        if sum(errors) / len(errors) < FITTED_ERROR:
            break

    for split, is_test in enumerate(held_out):
        logits = to_numpy(stack.forward(vectors[like(is_test, vectors)][None], slice(split, split + 1))[1][0])
        logits = logits.astype(np.float64) - row_max(logits)
        log_probabilities = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        yield (log_probabilities - np.log((-np.expm1(log_probabilities)).clip(1e-30, None))).T


class StackedMLP:
    """Classifiers with one hidden layer of ReLUs, for rows like `vectors`. All begin with the same weights."""

    def __init__(self, models: int, classes: int, vectors: Array, rng: np.random.Generator) -> None:
        initial = []
        for fan_in, fan_out in ((vectors.shape[1], HIDDEN_UNITS), (HIDDEN_UNITS, classes)):
            weight = rng.uniform(-1, 1, (1, fan_in, fan_out)) / fan_in**0.5
            initial += [weight.repeat(models, 0), np.zeros((models, 1, fan_out))]
        # The layers are views of one array, so that a step of the optimiser is a few calls.
        self._parameters = like(np.concatenate([layer.ravel() for layer in initial], dtype=np.float32), vectors)
        self._gradient, self._mean, self._square = (namespace(vectors).zeros_like(self._parameters) for _ in range(3))
        spans = list(zip(initial, accumulate(layer.size for layer in initial), strict=True))
        self.layers, self.gradients = (
            [flat[stop - layer.size : stop].reshape(layer.shape) for layer, stop in spans]
            for flat in (self._parameters, self._gradient)
        )
        self._steps = 0

    def forward(self, inputs: Array, models: slice = slice(None)) -> tuple[Array, Array]:
        """Return the hidden units and the logits of these models, for `inputs` (models, rows, d)."""
        first, first_bias, second, second_bias = (layer[models] for layer in self.layers)
        hidden = affine(inputs, first, first_bias)
        hidden *= hidden > 0
        return hidden, affine(hidden, second, second_bias)

    def backpropagate(self, inputs: Array, one_hot: Array) -> Array:
        """Set `gradients` to those of each model's mean cross-entropy on its batch (models, rows, d).

        Return the mean probability that the models give to the wrong classes.
        """
        xp, (hidden, logits) = namespace(inputs), self.forward(inputs)
        logit_errors = (softmax((logits - row_max(logits)).clip(LEAST_LOGIT, None)) - one_hot) / inputs.shape[1]
        hidden_errors = logit_errors @ self.layers[2].mT
        hidden_errors *= hidden > 0
        for layer, (layer_inputs, errors) in enumerate(((inputs, hidden_errors), (hidden, logit_errors))):
            xp.matmul(layer_inputs.mT, errors, out=self.gradients[2 * layer])
            xp.matmul(xp.ones_like(errors[:, :, :1]).mT, errors, out=self.gradients[2 * layer + 1])
        return abs(logit_errors).sum() / (2 * len(inputs))

    def update(self, learning_rate: float) -> None:
        """Take one step of AdamW. This overwrites `gradients`."""
        xp, scratch = namespace(self._gradient), self._gradient
        self._steps += 1
        # The moments are kept as sums. Dividing by the sum of their weights gives Adam's bias-corrected averages.
        mean_weight, square_weight = ((1 - beta**self._steps) / (1 - beta) for beta in (BETA1, BETA2))
        self._mean *= BETA1
        self._mean += self._gradient
        self._square *= BETA2
        self._square += xp.square(self._gradient, out=scratch)
        xp.sqrt(self._square, out=scratch)
        scratch += EPSILON * math.sqrt(square_weight)
        xp.divide(self._mean, scratch, out=scratch)
        scratch *= learning_rate * math.sqrt(square_weight) / mean_weight
        self._parameters *= 1 - learning_rate * WEIGHT_DECAY
        self._parameters -= scratch
