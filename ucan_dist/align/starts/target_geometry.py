"""What the tests without labels need to know about the target. It is worked out once, for all the sources."""

from functools import cached_property

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from ucan_dist.align.model import DomainMap
from ucan_dist.data.copies import first_copies
from ucan_dist.data.split import Sample
from ucan_dist.evaluate.closeness import log_spacing, neighbour_distances, relative_spacing
from ucan_dist.evaluate.overlap import k_means_cells

MOST_ROWS = 2_000
"""This many rows of each domain are compared. The cost grows with the square of this."""
COUNTERPART_ROWS = 4_000
"""The target rows among which counterparts are looked for. With more rows, a row's counterpart is likelier there."""


class TargetGeometry:
    """The target's sample and its map, with properties that are each computed when a source first needs them."""

    def __init__(self, sample: Sample, target_map: DomainMap) -> None:
        self.sample, self.map = sample, target_map
        self.subset = fitting_rows(sample, 0, MOST_ROWS)
        """The rows that the sources are compared with."""

    @cached_property
    def mapped(self) -> Tensor:
        """The rows of `subset` after the target's map."""
        return self.map(self.subset.rows)

    @cached_property
    def log_spacing(self) -> float:
        """The median log cosine distance between neighbours in `mapped`."""
        return float(log_spacing(self.mapped))

    @cached_property
    def cells(self) -> Tensor:
        """The k-means cell of every row of the sample."""
        return k_means_cells(self.sample)

    @cached_property
    def subset_cells(self) -> Tensor:
        """The same for `subset`, centred on its own mean."""
        return k_means_cells(self.subset)

    @cached_property
    def counterpart_rows(self) -> Tensor:
        """The centred unit rows that `have_counterparts` searches."""
        return centred_rows(self.sample, COUNTERPART_ROWS)

    def relative_spacing(self, source_rows: Tensor) -> float:
        """Return the squared distance between neighbouring raw source rows, over that between the target's."""
        return relative_spacing(_distinct(source_rows), *self._distinct_with_distances)

    @cached_property
    def _distinct_with_distances(self) -> tuple[Tensor, Tensor]:
        rows = _distinct(self.subset.rows)
        return rows, neighbour_distances(rows)


def fitting_rows(sample: Sample, start: int, stop: int) -> Sample:
    """Return a run of the fitting rows as a sample of its own, with none held out."""
    rows = slice(sample.test_rows + start, sample.test_rows + stop)
    parts = sample.rows[rows], sample.labels[rows], sample.keys[rows], sample.weights[rows]
    return Sample(f"{sample.domain}[{start}:{stop}]", *parts, test_rows=0, validation_rows=0)


def centred_rows(sample: Sample, count: int) -> Tensor:
    """Return up to `count` fitting rows of highest weight, centred and scaled to length 1."""
    return normalize(sample.best_rows(count) - sample.rows[sample.fitting].mean(0), dim=1)


def _distinct(rows: Tensor) -> Tensor:
    return rows[np.unique(first_copies(rows.cpu().numpy())).tolist()]
