"""Stacks of small MLPs, and the loop that trains them.

A stack holds many independent models of one architecture. Each parameter has a leading axis with one entry per model,
so a layer of the whole stack is one batched matrix product. Models this small spend most of their time in the overhead
of each call, which a stack pays once.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ucan_dist.device import autocast, fast_dtype, to_device

Batch = TypeVar("Batch")


def init_layers(
    sizes: Sequence[int], num_models: int, generator: torch.Generator, device: torch.device
) -> list[Tensor]:
    """Return the parameters of a new stack: a weight (models, in, out), then a bias (models, 1, out), for each layer.

    `sizes` lists the widths from input to output. All models get the same initial values, so a model trains the same
    wherever it stands in a stack.
    """
    layers = []
    for fan_in, fan_out in pairwise(sizes):
        weight = (2 * torch.rand(fan_in, fan_out, generator=generator) - 1) / fan_in**0.5
        layers += [weight.repeat(num_models, 1, 1), torch.zeros(num_models, 1, fan_out)]
    return [parameter.requires_grad_() for parameter in to_device(layers, device)]


def train(
    parameters: list[Tensor],
    batches: Iterable[Batch],
    batch_loss: Callable[[Batch], Tensor],
    learning_rate: Callable[[int], float],
    weight_decay: float = 0.0,
) -> None:
    """Train `parameters` in place, with one step of AdamW for each of `batches`.

    `batch_loss` returns the scalar loss of a batch, and runs in bfloat16 autocast where the hardware supports it.
    `learning_rate` returns the rate for a step, counted from 0. Gradients are on here even if the caller has them off.
    """
    device = parameters[0].device
    dtype = fast_dtype(device)
    optimiser = FusedAdamW(parameters, weight_decay=weight_decay)
    for step, batch in enumerate(batches):
        with torch.enable_grad(), autocast(device, dtype):
            loss = batch_loss(batch)
        optimiser.step(loss, learning_rate(step))


class FusedAdamW:
    """The state for `torch.optim`'s functional AdamW, whose step can be captured in a CUDA graph.

    `torch.optim.AdamW` does the same sums, but imports torch's compiler: 1 s and 70 MB more in every process.

    To resume training, pass the number of `steps_taken`, and copy the saved moments into `exp_avgs` and `exp_avg_sqs`.
    """

    def __init__(
        self, parameters: list[Tensor], beta1: float = 0.9, weight_decay: float = 0.0, steps_taken: int = 0
    ) -> None:
        self.parameters = parameters
        self.beta1 = beta1
        self.weight_decay = weight_decay
        self.exp_avgs = [torch.zeros_like(parameter) for parameter in parameters]
        self.exp_avg_sqs = [torch.zeros_like(parameter) for parameter in parameters]
        self._steps = [torch.full((), float(steps_taken), device=parameter.device) for parameter in parameters]

    def step(self, loss: Tensor, learning_rate: float | Tensor) -> None:
        """Backpropagate `loss` to this optimiser's parameters alone, and update them.

        Inside a CUDA graph, give `learning_rate` as a tensor on the device, so that it can change between replays.
        """
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, self.parameters)]
        with torch.no_grad():
            adamw(
                self.parameters,
                gradients,
                self.exp_avgs,
                self.exp_avg_sqs,
                max_exp_avg_sqs=[],
                state_steps=self._steps,
                fused=True,
                capturable=loss.is_cuda,
                lr=learning_rate,
                beta1=self.beta1,
                beta2=0.999,  # This and eps are torch's defaults.
                eps=1e-8,
                weight_decay=self.weight_decay,
                amsgrad=False,
                maximize=False,
            )
