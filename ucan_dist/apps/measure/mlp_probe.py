"""The non-linear probe: an MLP with one hidden layer for each split, all trained as one stack.

scikit-learn's `MLPClassifier` takes 2.5 times as long for the same number of steps, and cannot use a GPU.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ucan_dist.device import best_device, fast_dtype, seeded
from ucan_dist.numerics.forward import forward
from ucan_dist.numerics.mlp import init_layers, systematic_resample, train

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


def mlp_scores(vectors: np.ndarray, codes: np.ndarray, held_out: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Yield, for each split, the log odds (classes, held-out rows) that a row belongs to each class.

    `vectors` (rows, d) are standardised, `codes` number their classes from 0, and `held_out` is a mask (splits, rows).
    Batches draw each class in proportion to the square root of its size, so that small classes are learnt too.
    """
    generator, device = seeded(seed), best_device()
    inputs, targets, test_masks = (torch.tensor(array, device=device) for array in (vectors, codes, held_out))
    class_sizes = targets.bincount()
    steps = min(max(EPOCHS * len(inputs) // BATCH_SIZE, MIN_STEPS), MAX_STEPS)

    row_weights = class_sizes[targets] ** -0.5
    drawn = torch.stack([systematic_resample(row_weights * ~is_test, steps * BATCH_SIZE) for is_test in test_masks])
    batches = drawn[:, torch.randperm(steps * BATCH_SIZE, generator=generator).to(device)].split(BATCH_SIZE, 1)
    layers = init_layers([inputs.shape[1], HIDDEN_UNITS, len(class_sizes)], len(test_masks), generator, device)
    fast_inputs = inputs.to(fast_dtype(device))

    def batch_loss(rows: Tensor) -> Tensor:
        logits = forward(layers, fast_inputs.index_select(0, rows.flatten()).unflatten(0, rows.shape))
        return cross_entropy(logits.flatten(0, 1), targets[rows].flatten())

    train(layers, batches, batch_loss, lambda step: LEARNING_RATE * (1 - step / steps), WEIGHT_DECAY)

    for split, is_test in enumerate(test_masks):
        model = [parameter[split, None].detach() for parameter in layers]
        log_probabilities = forward(model, inputs[None, is_test])[0].log_softmax(1)
        log_complements = (-log_probabilities.expm1()).clamp(min=1e-30).log()
        yield (log_probabilities - log_complements).T.cpu().numpy()
