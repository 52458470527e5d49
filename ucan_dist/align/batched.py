"""Applying the maps of many domains to their rows in few calls.

A batch of input may hold hundreds of domains with a few rows each, and a call for each would be nearly all overhead.
So maps of the same form are stacked into one map with a leading axis, and their rows are padded to the same number.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ucan_dist.device import (
    CPU,
    DeviceCache,
    best_device,
    gpu_memory,
    host_tensor,
    map_tensors,
    memory_scale,
    plain_torch,
    retry_out_of_memory,
    to_device,
)
from ucan_dist.numerics.neighbours import block_rows, block_values
from ucan_dist.numerics.sphere import unit

COPIES_PER_ROW = 2
"""A row counts this many times in a block, for a layer's input and output. On a CPU, blocks of a quarter of that size
take half as long again, since they need more calls."""
MIN_ROW_VALUES = 64
"""A narrower row is counted as this wide, since the generator's hidden layers do not shrink with it."""
FREE_PADDING = 16
"""So many rows of padding cost less than another call. Beyond that, a stack's pieces are at least half full."""
RESIDENT_SHARE = 0.25
"""The share of a process's GPU memory in which maps are kept. Any further maps are copied there for each use."""


class Map(Protocol):
    """A dataclass of tensors that maps rows (..., rows, d). Its arithmetic must broadcast over a leading axis."""

    @property
    def sphere(self) -> bool:
        """Whether it takes rows of length 1."""

    def __call__(self, rows: Tensor) -> Tensor:
        """Return the aligned rows."""


class _Piece(NamedTuple):
    """Some rows of one domain: where they are in the input, and where they go in the output."""

    domain: str
    sources: np.ndarray
    destinations: np.ndarray


class BatchedMaps:
    """Applies maps by domain name. On a GPU, each map stays there after its first use. Threads may share it."""

    def __init__(self, maps: Mapping[str, Map]) -> None:
        self._maps = maps
        self._forms: dict[str, tuple[str, int]] = {}
        self._resident = DeviceCache[Map]()
        self._resident_values = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the copies on the GPU out of a pickle, which may be loaded on a machine that has none."""
        return BatchedMaps, (self._maps,)

    @retry_out_of_memory
    @plain_torch()
    def apply(self, vectors: np.ndarray, groups: Mapping[str, np.ndarray], out: np.ndarray, grouped: bool) -> None:
        """Map `vectors[rows]` for each domain's `rows` in `groups` into `out`.

        With `grouped`, the groups follow one another in `out`. Otherwise each row keeps its row number.
        """
        if not len(out):
            return
        device = best_device()
        # If all the rows fit on the device, they cross to it once, and are picked out and put in order there.
        home = device if max(vectors.size, out.size) <= block_values(device) else CPU
        inputs, host_outputs = host_tensor(vectors).to(home), torch.from_numpy(out)
        outputs = host_outputs if home == CPU else torch.empty(out.shape, dtype=host_outputs.dtype, device=home)
        row_values = COPIES_PER_ROW * max(vectors.shape[1], out.shape[1], MIN_ROW_VALUES)
        pieces = _pieces(groups, block_rows(row_values, device), grouped)
        for stack in self._stacks(pieces, row_values, block_values(device)):
            mapped = self._apply_stack(stack, inputs, device)
            destinations = np.concatenate([piece.destinations for piece in stack])
            if (np.diff(destinations) == 1).all():
                outputs[destinations[0] : destinations[-1] + 1].copy_(mapped)  # This saves a pass over the rows.
            else:
                outputs.index_copy_(0, torch.from_numpy(destinations).to(home), mapped.to(home, outputs.dtype))
        if home != CPU:
            host_outputs.copy_(outputs)

    def _apply_stack(self, stack: Sequence[_Piece], inputs: Tensor, device: torch.device) -> Tensor:
        """Return the aligned rows of these pieces, one piece after another, from one call."""
        maps = self._on_device([piece.domain for piece in stack], device)
        sources = np.concatenate([piece.sources for piece in stack])
        if len(stack) == 1:
            rows = inputs.index_select(0, torch.from_numpy(sources).to(inputs.device)).to(device)
            return maps[0](unit(rows) if maps[0].sphere else rows)
        sizes = np.array([len(piece.sources) for piece in stack])
        is_real = np.arange(sizes.max()) < sizes[:, None]
        padded = np.full(is_real.shape, sources[0])
        padded[is_real] = sources
        rows = inputs.index_select(0, torch.from_numpy(padded.ravel()).to(inputs.device)).to(device)
        stacked_map, rows = map_tensors(_stack, *maps), rows.unflatten(0, is_real.shape)
        mapped = stacked_map(unit(rows) if stacked_map.sphere else rows)
        return mapped.flatten(0, 1).index_select(0, torch.from_numpy(np.flatnonzero(is_real)).to(device))

    def _stacks(self, pieces: Iterator[_Piece], row_values: int, most_values: int) -> Iterator[list[_Piece]]:
        """Yield the pieces in stacks of one form and of similar sizes, whose rows and weights fit in `most_values`."""
        ordered = sorted(pieces, key=lambda piece: (self._form(piece.domain), -len(piece.sources)))
        for (_, map_values), same_form in itertools.groupby(ordered, lambda piece: self._form(piece.domain)):
            first, *others = same_form
            stack = [first]
            for piece in others:
                longest = len(stack[0].sources)
                has_room = (len(stack) + 1) * (longest * row_values + map_values) <= most_values
                if not has_room or longest > max(2 * len(piece.sources), FREE_PADDING):
                    yield stack
                    stack = []
                stack.append(piece)
            yield stack

    def _form(self, domain: str) -> tuple[str, int]:
        """Return a text that is the same for maps that can be stacked, and the number of values in this map."""
        if domain not in self._forms:
            shapes: list[torch.Size] = []
            without_tensors = map_tensors(lambda tensor: shapes.append(tensor.shape), self._maps[domain])
            self._forms[domain] = f"{without_tensors} {shapes}", sum(shape.numel() for shape in shapes)
        return self._forms[domain]

    def _on_device(self, domains: Sequence[str], device: torch.device) -> list[Map]:
        """Return these domains' maps on `device`, and keep them there if there is room."""
        found = {domain: self._resident.get((domain, device)) for domain in domains}
        copied = to_device({domain: self._maps[domain] for domain in domains if found[domain] is None}, device)
        for domain, domain_map in copied.items():
            values = self._form(domain)[1] + (self._resident_values if self._resident else 0)
            if device == CPU or 4 * values <= RESIDENT_SHARE * gpu_memory(device) * memory_scale():
                self._resident[domain, device], self._resident_values = domain_map, values
        return [found[domain] or copied[domain] for domain in domains]


def _pieces(groups: Mapping[str, np.ndarray], most_rows: int, grouped: bool) -> Iterator[_Piece]:
    """Yield each domain's rows in pieces of at most `most_rows`."""
    position = 0
    for domain, rows in groups.items():
        for start in range(0, len(rows), most_rows):
            sources = rows[start : start + most_rows].astype(np.int64, copy=False)
            yield _Piece(domain, sources, np.arange(position, position + len(sources)) if grouped else sources)
            position += len(sources)


def _stack(*tensors: Tensor) -> Tensor:
    """Stack one parameter of several maps. A vector (d,) becomes (maps, 1, d), so that it broadcasts over the rows."""
    stacked = torch.stack(tensors)
    return stacked.view(len(tensors), 1, -1) if stacked.dim() < 3 else stacked
