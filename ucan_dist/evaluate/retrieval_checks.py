"""The precision that users get from a release: its own sampled rows, searched within the target.

Unlike the figures in the report, this counts rows that the map was fitted on. Users query those too, and with seven
times the rows a loss shows sooner.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from ucan_dist.data.sampling import SampledRows
from ucan_dist.data.split import UNKNOWN, encode_labels
from ucan_dist.device import to_device
from ucan_dist.evaluate.pair import RowMap
from ucan_dist.evaluate.retrieval import RetrievalEval, first_labels, retrieve_each
from ucan_dist.records import Precision

MOST_QUERIES = 2_000
"""They give a standard error of about 0.01 at most."""
LEAST_QUERIES = 10
"""With fewer, the standard error would be too wide for any loss to show."""
MOST_GALLERY_ROWS = 4_000
"""Precision grows with the rows to choose from, so a fixed number keeps it comparable while the target grows."""


class TargetSearch:
    """Searches the target's sample. Each `rows` holds raw unit rows (rows, d), in the order of its `SampledRows`."""

    def __init__(self, target: SampledRows, rows: Tensor, target_map: RowMap) -> None:
        self._target, self._rows, self._map = target, rows, target_map
        self._labels, _ = encode_labels(target, target)
        self._gallery = {column: first_labels(labels, MOST_GALLERY_ROWS) for column, labels in self._labels.items()}
        self._aligned = _map_labelled(rows, target_map, self._gallery.values())

    def precision(self, source: SampledRows, rows: Tensor, source_map: RowMap) -> dict[str, Precision]:
        """Return the precision of a source's rows, for each label column that has enough of them."""
        labels, _ = encode_labels(source, self._target)
        return _precisions(labels, rows, source_map, self._gallery, self._aligned)

    def own_precision(self) -> dict[str, Precision]:
        """Return the precision of half of the target's rows, searched among the other half."""
        is_query, queries, gallery = self._target.keys % 2 == 0, {}, {}
        for column, labels in self._labels.items():
            queries[column] = np.where(is_query, labels, UNKNOWN)
            gallery[column] = first_labels(np.where(is_query, UNKNOWN, labels), MOST_GALLERY_ROWS)
        aligned = _map_labelled(self._rows, self._map, gallery.values())
        return _precisions(queries, self._rows, self._map, gallery, aligned)


def _precisions(
    labels: Mapping[str, np.ndarray], rows: Tensor, row_map: RowMap, gallery: Mapping[str, np.ndarray], aligned: Tensor
) -> dict[str, Precision]:
    """Search the `aligned` rows that have a label in `gallery`, with the first `rows` whose label is among those."""
    queries = {
        column: first_labels(np.where(np.isin(own, gallery[column]), own, UNKNOWN), MOST_QUERIES)
        for column, own in labels.items()
    }
    possible = {column: RetrievalEval.of(own, gallery[column], LEAST_QUERIES) for column, own in queries.items()}
    searches = to_device({column: search for column, search in possible.items() if search}, rows.device)
    retrievals = retrieve_each(list(searches.values()), _map_labelled(rows, row_map, queries.values()), aligned)
    return {
        column: Precision(
            mean=round(retrieval.precision.mean, 4),
            error=round(retrieval.precision.error, 4),
            chance=round(retrieval.chance, 4),
            queries=len(search.query_positions),
        )
        for (column, search), retrieval in zip(searches.items(), retrievals, strict=True)
    }


def _map_labelled(rows: Tensor, row_map: RowMap, columns: Iterable[np.ndarray]) -> Tensor:
    """Return the first rows after the map, up to the last one that has a label in any of the columns."""
    return row_map(rows[: max((np.flatnonzero(labels != UNKNOWN).max(initial=0) for labels in columns), default=0) + 1])
