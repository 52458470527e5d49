"""Building one shard, reading it back as search will, and bringing it to the recall target."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa

from ucan_dist.config import Index
from ucan_dist.device import plain_torch
from ucan_dist.errors import InputError
from ucan_dist.index.encoding import filled_index, residual_range
from ucan_dist.index.factory import write_from_factory
from ucan_dist.index.hubs import hub_penalties
from ucan_dist.index.library import index_width, new_index, zero_padded
from ucan_dist.index.products import TRAINING_ROWS_PER_LIST, Offload, Partition, partition_rows, run_here
from ucan_dist.index.readback import read_back
from ucan_dist.index.recall import Calibration, Tuning
from ucan_dist.index.row_files import row_files
from ucan_dist.index.searcher import Searcher
from ucan_dist.index.shard import Shard

CODECS = ("SQ8", "SQfp16", "Flat")
"""Each is tried if the one before cannot tell the nearest rows apart, where probing more lists would not help."""
MIN_LISTS = 4
"""A shard that is too small to train this many lists gets an exact index."""


def build_shard(
    name: str,
    table: pa.Table,
    vectors: np.ndarray,
    calibration_queries: np.ndarray,
    settings: Index,
    csls: bool,
    offload: Offload = run_here,
    display: Sequence[str] = (),
) -> tuple[Shard, dict[str, Any]]:
    """Build one shard from its rows and their aligned vectors (rows, d). Return its record, and its files by name.

    `table` has the columns `id` and `domain`, and then the filter and `display` columns. `calibration_queries`
    (queries, d) are aligned rows of other domains, if there are any. Recall is measured on them, and CSLS finds the
    shard's hubs with them. The large matrix products go through `offload`, and all else is done on this CPU.
    """
    others = calibration_queries.astype(np.float32).reshape(-1, vectors.shape[1])
    with tempfile.TemporaryDirectory(prefix="ucan-shard-") as folder:
        path = Path(folder) / "index.faiss"
        factory, tuning = _write_index(path, vectors, others, settings, csls, offload)
        data = path.read_bytes()
    shard = Shard(name=name, rows=len(table), factory=factory, **tuning._asdict())
    return shard, {shard.index_file: data, **row_files(shard, table, display)}


@plain_torch()
def _write_index(
    path: Path, rows: np.ndarray, others: np.ndarray, settings: Index, csls: bool, offload: Offload
) -> tuple[str, Tuning]:
    """Write the index to `path`. Return its factory string, and how to search it, as measured on that file.

    A hub is a row that is near to very many queries. CSLS (Conneau et al. 2018) lowers its score by a penalty. With
    `csls`, that penalty becomes one more coordinate of the row, so that FAISS ranks by the corrected score itself.
    """
    dimension, is_exact = rows.shape[1], len(rows) <= max(settings.exact_rows, MIN_LISTS * TRAINING_ROWS_PER_LIST)
    partition = None if is_exact or settings.factory else partition_rows(rows, list_count(len(rows)), offload)
    if csls:
        rows, others = _with_hub_penalty(rows, others, partition, offload)
    if is_exact:
        index = new_index(rows.shape[1], "Flat")
        index.add(rows)
        faiss.write_index(index, str(path))
        read_back(path, rows)
        return "Flat", Tuning(effort=0, tolerance=0, usual_score=None, recall=1)

    calibration = Calibration(rows, others, dimension, settings.recall, offload)
    if settings.factory:
        write_from_factory(path, rows, settings.factory)
        tuning = calibration.tune(read_back(path, rows))
        if tuning.recall < settings.recall:
            raise InputError(
                f'index.factory "{settings.factory}" reaches a recall of {tuning.recall:.3f} at most, '
                f"and index.recall is {settings.recall}. Change one of them."
            )
        return settings.factory, tuning
    assert partition
    ends = residual_range(rows, partition)
    codec = _choose_codec(rows, dimension, partition, ends, calibration)
    faiss.write_index(filled_index(rows, dimension, partition, codec, ends), str(path))
    tuning = calibration.tune(read_back(path, rows))
    return f"IVF{len(partition.centroids)},{codec}", tuning


def _with_hub_penalty(
    rows: np.ndarray, others: np.ndarray, partition: Partition | None, offload: Offload
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows with their hub penalty as one more coordinate, and the other domains' rows with -1 there."""
    dimension = rows.shape[1]
    wide_rows, wide_others = (zero_padded(part, index_width(dimension, csls=True)) for part in (rows, others))
    if len(others):
        wide_rows[:, dimension], wide_others[:, dimension] = hub_penalties(rows, others, partition, offload), -1
    return wide_rows, wide_others


def _choose_codec(
    rows: np.ndarray, dimension: int, partition: Partition, ends: np.ndarray, calibration: Calibration
) -> str:
    """Return the smallest codec that is precise enough. Only the rows that the test reads are encoded for it."""
    tested = calibration.tested_rows()
    tested_rows, their_partition = rows[tested], partition._replace(lists=partition.lists[tested])
    for codec in CODECS[:-1]:
        trial = Searcher(filled_index(tested_rows, dimension, their_partition, codec, ends), 0, 0, None)
        if calibration.is_precise_enough(lambda wanted: trial.vectors(tested.searchsorted(wanted))):  # noqa: B023
            return codec
    return CODECS[-1]


def list_count(rows: int) -> int:
    """Return the number of IVF lists: about 2 sqrt(rows) in steps of 16, but no more than the rows can train."""
    return max(MIN_LISTS, min(round(2 * math.sqrt(rows) / 16) * 16, rows // TRAINING_ROWS_PER_LIST))
