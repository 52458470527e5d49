"""The forward pass of a stack of MLPs, in NumPy or torch. `mlp.py` explains stacks, and trains them."""

from collections.abc import Sequence

from ucan_dist.numerics.backend import Array, affine, leaky_relu

LEAKY_SLOPE = 0.2
"""The slope of the activation below zero, as is usual in GANs. Stored maps were trained with it: it must not change."""


def forward(layers: Sequence[Array], inputs: Array) -> Array:
    """Map `inputs` (models, rows, in) to (models, rows, out), with a leaky ReLU between each two layers."""
    outputs = affine(inputs, layers[0], layers[1])
    for weight, bias in zip(layers[2::2], layers[3::2], strict=True):
        outputs = affine(leaky_relu(outputs, LEAKY_SLOPE), weight, bias)
    return outputs
