"""The map of one domain into the shared space.

Its parameters and rows are torch tensors in a run, and NumPy arrays in a query, which must not wait for torch to load.
Applying a map therefore uses only operators and the functions of `numerics/backend.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ucan_dist.numerics.backend import add_scaled, as_float32, beside, product, softmax
from ucan_dist.numerics.forward import forward
from ucan_dist.numerics.low_rank import Matrix, identity
from ucan_dist.numerics.sphere import scale_to_sphere

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def apply_generator(layers: Sequence[Tensor], started: Tensor, residual: bool, sphere: bool) -> Tensor:
    """Apply a stack of generators to rows (models, rows, d). With `sphere`, rows come and go with length sqrt(d)."""
    output = forward(layers, started)
    output = started + output if residual else as_float32(output)
    return scale_to_sphere(output) if sphere else output


@dataclass(frozen=True)
class ClusterShifts:
    """A shift for each soft cluster. A raw unit row x is shifted by softmax(x @ gate + gate_bias) @ shifts."""

    gate: Tensor
    """(the domain's raw width, clusters)."""
    gate_bias: Tensor
    """(clusters,)."""
    shifts: Tensor
    """(clusters, d), in the aligned space."""

    def __call__(self, rows: Tensor) -> Tensor:
        """Return the shift (rows, d) of each row."""
        scores = rows @ beside(self.gate, rows)
        scores += beside(self.gate_bias, rows)
        return softmax(scores) @ beside(self.shifts, rows)


@dataclass(frozen=True)
class DomainMap:
    """The map from one domain into the shared space: an affine start, and then a generator if there is one.

    For a unit row x, the start is s = normalise(x @ matrix + bias), and the result is normalise(s + mlp(s)).
    If there are `clusters`, their shift is added beside the bias.
    """

    matrix: Matrix
    """(the domain's raw width, d), where d is the width of the aligned vectors. A wide one may be a `LowRank`."""
    bias: Tensor
    """(d,)."""
    layers: tuple[Tensor, ...] = ()
    """The generator's weights and biases, alternating. There are none if the start is the whole map."""
    residual: bool = True
    """Whether the generator's output is added to its input. In the papers' own method it replaces it."""
    sphere: bool = True
    """Whether the map works on directions. It is false only for baselines fitted with `normalise=False`."""
    clusters: ClusterShifts | None = None

    @classmethod
    def shift(cls, bias: Tensor, sphere: bool = True) -> DomainMap:
        """Return the map that only adds `bias` (d,)."""
        return cls(identity(len(bias), bias.device), bias, sphere=sphere)

    def apply_start(self, rows: Tensor) -> Tensor:
        """Return the generator's input (rows, d). With `sphere`, `rows` have length 1, and the result sqrt(d)."""
        started = product(rows, beside(self.matrix, rows))
        started += beside(self.bias, rows)
        if self.clusters:
            started += self.clusters(rows)
        if not self.sphere:
            return started
        # A row that sits exactly on the domain's mean has no direction left. It keeps its own, and stays searchable.
        width = min(rows.shape[-1], started.shape[-1])
        add_scaled(started[..., :width], rows[..., :width], 1e-9)
        return scale_to_sphere(started)

    def __call__(self, rows: Tensor) -> Tensor:
        """Return the aligned rows (rows, d). With `sphere`, both `rows` and the result have length 1."""
        mapped = self.apply_start(rows)
        if self.layers and rows.ndim == 3:  # `batched` has stacked several maps, and their rows.
            mapped = apply_generator(self.layers, mapped, self.residual, self.sphere)
        elif self.layers:
            stack_of_one = [beside(layer, rows)[None] for layer in self.layers]
            mapped = apply_generator(stack_of_one, mapped[None], self.residual, self.sphere)[0]
        return mapped / mapped.shape[-1] ** 0.5 if self.sphere else mapped

    def to(self, device: torch.device | str) -> DomainMap:
        """Return the same map with its tensors on `device`."""
        from ucan_dist.device import to_device

        return to_device(self, device)
