"""What a release remembers of the rows that its alignment was fitted on.

Witnesses and axes show later whether the vectors still come from the same embedding model. Visitors stand in for the
queries that a shard will get.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import safetensors.numpy
import torch

from ucan_dist.align.linear import Spectrum
from ucan_dist.align.maps import DomainMap, unit
from ucan_dist.align.sample import Sample
from ucan_dist.store.keys import find_sorted

WITNESSES = 64
MOVED = 0.9
"""A witness has moved if its cosine to what it was is below this."""
AXES = 4
VISITORS = 4_096
CHECKED_ROWS = 128


@dataclass(frozen=True)
class Landmarks:
    """Of one domain."""

    keys: np.ndarray
    """Sorted."""
    witnesses: np.ndarray
    """The raw unit rows with those keys."""
    axes: np.ndarray
    """(d, AXES): the directions along which the raw rows mostly lie."""
    energy: np.ndarray
    """The share of held-out rows' squared length that lay along the axes."""
    visitors: np.ndarray
    """Aligned rows."""

    @classmethod
    @torch.no_grad()
    def of(cls, sample: Sample, through: DomainMap, domains: int) -> "Landmarks":
        keys = sample.keys[:WITNESSES].numpy().view(np.uint64)
        fitted, held_out = sample.rows[1::2], sample.rows[::2]
        axes = Spectrum(fitted.T @ fitted).vectors[:, -min(AXES, sample.rows.shape[1] // 2) :]
        return cls(
            np.sort(keys),
            sample.rows[:WITNESSES].half().cpu().numpy()[keys.argsort()],
            axes.cpu().numpy(),
            (held_out @ axes).square().sum(1).mean(0, keepdim=True).cpu().numpy(),
            through(sample.best_rows(max(16, VISITORS // (domains - 1)))).half().cpu().numpy(),
        )

    def observe(self, keys: np.ndarray, vectors: np.ndarray, rows: np.ndarray) -> list[float]:
        """For those `rows`: witnesses seen, witnesses moved, rows checked, and their energy as a share of the old one.

        The counts of several batches add up.
        """
        here, places = find_sorted(self.keys, keys[rows])
        wanted = np.concatenate([rows[here], rows[:: -(-len(rows) // CHECKED_ROWS)]])
        seen, checked = np.split(unit(torch.from_numpy(vectors[wanted])).numpy(), [len(here)])
        moved = (seen * self.witnesses[places]).sum(1) < MOVED
        # An axis takes 1/d of any row's energy by chance. A domain that had little more than that proves nothing.
        chance = self.axes.shape[1] / len(self.axes)
        telling = bool(self.energy[0] > 1.5 * chance)
        kept = (
            (np.square(checked @ self.axes).sum() - chance * len(checked)) / (self.energy[0] - chance) if telling else 0
        )
        return [len(here), int(moved.sum()), len(checked) * telling, float(kept)]


def visitors_to(domain: str, landmarks: Mapping[str, Landmarks]) -> np.ndarray:
    rows = np.concatenate([one.visitors for name, one in landmarks.items() if name != domain])
    return rows[:: max(1, len(rows) // VISITORS)][:VISITORS]


def save_landmarks(landmarks: Sequence[Landmarks]) -> bytes:
    """In the order of the alignment's domains."""
    named = (
        (f"{number}.{one.name}", getattr(marks, one.name))
        for number, marks in enumerate(landmarks)
        for one in fields(marks)
    )
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in named})


def load_landmarks(data: bytes, domains: Sequence[str]) -> dict[str, Landmarks]:
    arrays = safetensors.numpy.load(data)
    return {
        name: Landmarks(*(arrays[f"{number}.{one.name}"] for one in fields(Landmarks)))
        for number, name in enumerate(domains)
    }
