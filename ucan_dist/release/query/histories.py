"""Customers' histories, checked and flattened into arrays. A history is the ids of the rows that one has visited."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ucan_dist.config import MAX_HISTORY
from ucan_dist.data.arrays import as_column, as_ids
from ucan_dist.data.sampling import as_weights
from ucan_dist.errors import InputError, shortened
from ucan_dist.release.query.blend import Blend

History = Sequence[str | int]


@dataclass(frozen=True)
class Histories:
    """A batch of histories. The first three fields are equally long."""

    ids: pa.Array
    """The ids of all the histories, one history after another."""
    weights: np.ndarray
    """How much each id counts, scaled so that the largest weight of each history is 1."""
    owners: np.ndarray
    """For each id, the position of its history. No history is empty."""
    starts: np.ndarray
    """For each history, the position of its first id."""

    @classmethod
    def of(cls, histories: Sequence[History], weights: Sequence[Sequence[float]] | None) -> "Histories":
        """Return a caller's histories and their weights, or raise an `InputError`. Without weights, all count alike."""
        sizes = [_size(history) for history in histories]
        owners, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum([0, *sizes])[:-1]
        ids = as_ids([id for history in histories for id in history])
        if weights is None:
            return cls(ids, np.ones(len(ids), np.float32), owners, starts)
        if [len(values) if np.ndim(values) == 1 else None for values in weights] != sizes:
            raise InputError("Give one weight for each id of a history, or no weights.")
        column = as_column([value for values in weights for value in values], len(ids), "weights")
        if column.null_count:
            raise InputError("A weight is missing, or is not a number.")
        flat = as_weights(column, "weights")
        largest = np.maximum.reduceat(flat, starts)
        if not largest.all():
            raise InputError("The weights of a history are all 0. At least one should be above that.")
        return cls(ids, (flat / largest[owners]).astype(np.float32), owners, starts)

    def known(self, id_domains: np.ndarray, skip_unknown: bool) -> np.ndarray:
        """Return whether each history has a known id that counts. One that has none is an error, or is skipped."""
        is_known = np.add.reduceat(self.weights * (id_domains >= 0), self.starts) > 0
        if not skip_unknown and not is_known.all():
            first_id = shortened(self.ids[self.starts[is_known.argmin()]])
            raise InputError(f'No id of the history that begins with "{first_id}" is known.')
        return is_known

    def tastes(self, vectors: np.ndarray, id_domains: np.ndarray, domains: Sequence[str], blend: Blend) -> np.ndarray:
        """Return the weighted sum of each history's vectors in the blend's shared space, (histories, d).

        `vectors` is (ids, d). `id_domains` gives each id's position in `domains`, or -1 if the id is unknown.
        """
        weighted = vectors * self.weights[:, None]
        if blend.rotations:
            for number in np.unique(id_domains[id_domains >= 0]):
                selected = id_domains == number
                weighted[selected] = blend.leaving(weighted[selected], domains[number])
        return np.add.reduceat(weighted, self.starts)


def _size(history: Any) -> int:
    """Return the number of ids in a history, or raise an `InputError` if it is not one."""
    if isinstance(history, str | bytes | Mapping) or not hasattr(history, "__len__"):
        raise InputError(f"A history is a list of ids. Found {history!r:.60}.")
    if not 1 <= len(history) <= MAX_HISTORY:
        raise InputError(f"A history should have from 1 to {MAX_HISTORY:,} ids. Found {len(history):,}.")
    return len(history)
