"""The one pass over the input of `measure`, which leaves a sample for each feature."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from ucan_dist.apps.measure.classes import cut_at_thresholds
from ucan_dist.apps.measure.sample import FeatureSample
from ucan_dist.apps.measure.settings import MeasureSettings
from ucan_dist.apps.release_scan import ReleaseScan
from ucan_dist.cores import usable_cores
from ucan_dist.data.arrays import as_column, as_matrix, as_text
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.data.labels import carried_type, na_notes
from ucan_dist.data.plan import Part, plan_files
from ucan_dist.data.vectors import is_text
from ucan_dist.errors import InputError, listing
from ucan_dist.release.manifest import ALIGNED, MANIFEST, read_manifest
from ucan_dist.release.output import Output
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.hashing import hash_vectors

MAX_READER_THREADS = 4
"""Each thread holds a batch of the input, and all of them wait for one lock to add it to the samples."""
ARRAY_BATCH_ROWS = 1 << 16
"""An array is sampled in batches of this size, so that hashing it does not copy the whole of it."""


class SampleCollector:
    """Reads files, a release or arrays, and keeps a `FeatureSample` for each feature and counts of the rows."""

    def __init__(self, features: Iterable[str], settings: MeasureSettings) -> None:
        self.settings = settings
        self.samples = {
            name: FeatureSample(settings.sample_rows, settings.most_classes, settings.seed) for name in features
        }
        self.rows = 0
        """The number of rows that have a usable vector."""
        self.dimension = 0
        self.rejected: Counter[str] = Counter()
        self.notes: list[str] = []
        self.from_text_files = False
        """Whether the features came from files such as CSV, which hold their numbers as text."""
        self.integers_as_text: tuple[str, ...] = ()
        """The features whose text is all whole numbers."""
        self._lock = threading.Lock()

    def read_uri(self, uri: str) -> None:
        """Read input files or a release. The output of a run stands for its current release."""
        output = Output.reached(uri)
        if name := output.current():
            release = output.release(name)
            self.notes.append(f"These are the aligned vectors of the current release, in {release.uri(ALIGNED)}.")
            self._read_release(release)
        elif output.names():
            raise InputError(f"{uri} is the output of a run that has not published a release yet.")
        elif output.folder.has(MANIFEST) and output.folder.has(ALIGNED):
            self._read_release(output.folder)
        else:
            self._read_files(uri)

    def read_arrays(self, vectors: Any, features: Mapping[str, Any]) -> None:
        """Read `vectors` (rows, d), with one value for each row under each feature's name."""
        matrix = as_matrix(vectors, allow_zero=not self.settings.normalise)
        columns = {name: _feature_column(values, len(matrix), name) for name, values in features.items()}
        if not len(matrix):
            raise InputError("There are no vectors to measure.")
        for start in range(0, len(matrix), ARRAY_BATCH_ROWS):
            batch = slice(start, start + ARRAY_BATCH_ROWS)
            self._add_batch(matrix[batch], {name: column[batch] for name, column in columns.items()})

    def _read_release(self, folder: Folder) -> None:
        manifest = read_manifest(folder)
        if manifest is None:
            self._read_files(folder.uri(ALIGNED))
            return
        scan = ReleaseScan(folder, manifest)
        stored_names = {name: _find_column(name, scan.column_names, folder.uri(ALIGNED)) for name in self.samples}

        def add(batch: pa.Table) -> None:
            columns = {name: _feature_column(batch[stored], len(batch), name) for name, stored in stored_names.items()}
            self._add_batch(vector_matrix(batch["vector"]).astype(np.float32, copy=False), columns)

        list(scan.map(add, list({"vector", *stored_names.values()})))

    def _read_files(self, uri: str) -> None:
        columns = self.settings.columns.model_copy(update={"weight": None})
        plan = plan_files(
            uri, columns, list(self.samples), settings=self.settings.reading(), needs_ids=False, divide_row_groups=False
        )
        self.notes += plan.notes
        self.integers_as_text = plan.reader.whole
        self.from_text_files = any(piece.file.label_file.is_text for part in plan.parts for piece in part.pieces)
        rows_by_part: Counter[str] = Counter()
        na_counts: list[int] = []

        def read_part(part: Part) -> None:
            for rows in plan.reader.read(part.pieces):
                self._add_batch(rows.vectors, {name: rows.column(name) for name in self.samples})
                with self._lock:
                    self.rejected.update(rows.rejects["reason"].to_pylist())
                    rows_by_part[part.key] += len(rows.table) + len(rows.rejects)
                    na_counts.append(rows.kept_na)

        with ThreadPoolExecutor(min(MAX_READER_THREADS, usable_cores())) as pool:
            list(pool.map(read_part, plan.parts))
        plan.number_rows(rows_by_part)  # This raises if a file that was read in several parts is cut short.
        self.notes += na_notes(sum(na_counts))

    def _add_batch(self, vectors: np.ndarray, columns: dict[str, pa.Array]) -> None:
        """Offer a batch to every sample. Several threads may call this at once."""
        hashes = hash_vectors(vectors)
        # Given thresholds are applied before sampling, so that a rare bin is topped up as a rare class is.
        for name, thresholds in self.settings.thresholds.items():
            if thresholds != "median":
                columns[name] = cut_at_thresholds(columns[name], name, thresholds)
        with self._lock:
            self.rows += len(vectors)
            self.dimension = vectors.shape[1]
            for name, sample in self.samples.items():
                sample.add(columns[name], vectors, hashes)


def _feature_column(values: Any, num_rows: int, name: str) -> pa.Array:
    """Return a feature's values in the type that the file reader gives them, with NaN and empty text as null."""
    column = as_column(values, num_rows, f'values of "{name}"')
    column = column.cast(carried_type(name, [column]), safe=False)
    return as_text(column, name) if is_text(column.type) else column


def _find_column(feature: str, names: list[str], uri: str) -> str:
    """Return the one of a release's column `names` that holds `feature`, in any letter case."""
    if feature in names:
        return feature
    for name in names:
        if name.casefold() == feature.casefold():
            return name
    raise InputError(
        f'Column "{feature}" is not in {uri}. Found: {listing(names)}. A release holds only the columns that its run '
        "was told to store, so name one of these, or add it to filters and run again."
    )
