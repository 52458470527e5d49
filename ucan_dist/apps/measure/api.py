"""The entry point of `ucan measure`, which follows section 3 of the DAN paper and section III of the UCAN paper."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ucan_dist.apps.measure.classes import as_amounts, as_numbers, cut_at_median
from ucan_dist.apps.measure.gathering import SampleCollector
from ucan_dist.apps.measure.results import Measured, Strength, describe_skipped
from ucan_dist.apps.measure.settings import MeasureSettings
from ucan_dist.apps.measure.strength import measure_strength
from ucan_dist.errors import InputError, listing


def measure(input: Any, features: str | Sequence[str] | Mapping[str, Any], **settings: Any) -> Measured:
    """Return how well classifiers can predict each feature from the vectors, on a sample of the rows.

    `input` is a file, folder, glob or the output of a run, and `features` names its columns. Or `input` is an array
    (rows, d), and `features` maps each name to one value for each row, with None where the value is unknown.
    `settings` are the fields of `MeasureSettings`, such as `thresholds={"price": [10, 50]}`. Ray is not needed.
    """
    options = MeasureSettings.checked(settings)
    is_uri = isinstance(input, str | os.PathLike)
    has_values = hasattr(features, "items")  # A DataFrame is not a Mapping, and is accepted too.
    if is_uri == has_values:
        raise InputError(
            'Give a URI with the names of its columns, or an array with values, as in features={"city": cities}.'
        )
    names = list(dict.fromkeys([features] if isinstance(features, str) else features))
    _check_feature_names(names, options)

    collector = SampleCollector(names, options)
    if is_uri:
        collector.read_uri(str(input))
    else:
        collector.read_arrays(input, dict(features))  # type: ignore[arg-type]
    try:
        strengths = {name: _measure_feature(name, collector) for name in names}
    except InputError as error:
        if collector.rejected:  # The classes that are lacking may be among those rows.
            raise InputError(f"{error} {describe_skipped(collector.rejected)}") from None
        raise
    return Measured(collector.rows, collector.dimension, strengths, dict(collector.rejected), collector.notes)


def _check_feature_names(names: Sequence[str], settings: MeasureSettings) -> None:
    if not names:
        raise InputError("There are no features to measure. Name one or more.")
    for name in (*settings.thresholds, *settings.classes):
        if name not in names:
            raise InputError(
                f'The setting thresholds or classes names "{name}", which is not among the features: {listing(names)}.'
            )
        if name in settings.thresholds and name in settings.classes:
            raise InputError(f'"{name}" has thresholds and is also listed in classes. Keep one of the two.')


def _measure_feature(name: str, collector: SampleCollector) -> Strength:
    sample, settings = collector.samples[name], collector.settings
    labels, thresholds = _class_labels(name, collector) if sample.rows_seen else (sample.values, None)
    has_label = labels.is_valid().to_numpy(zero_copy_only=False)
    if not has_label.any():
        raise InputError(f'Column "{name}" has no value in any of the {collector.rows:,} rows with a usable vector.')
    vectors = sample.vectors
    if settings.normalise:
        vectors = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)

    # The sample is in hash order, which changes if the vectors are rounded. Sorting by the first coordinate gives the
    # same splits whether the vectors came as text or in binary. The uniformly sampled rows stay in front.
    rows = np.flatnonzero(has_label)
    rows = rows[np.lexsort((vectors[rows, 0], rows >= sample.size))]
    codes = labels.take(rows).dictionary_encode().indices.to_numpy().astype(np.int64)
    strength = measure_strength(name, vectors[rows], codes, (rows < sample.size).sum(), settings)
    return replace(strength, nulls=collector.rows - round(sample.rows_seen * has_label.mean()), thresholds=thresholds)


def _class_labels(name: str, collector: SampleCollector) -> tuple[pa.Array, list[float | str] | None]:
    """Return the class of each sampled row, and the thresholds at which the column was cut, if it was."""
    sample, settings = collector.samples[name], collector.settings
    values, thresholds = sample.values, settings.thresholds.get(name)
    if thresholds == "median":
        amounts = values if pa.types.is_temporal(values.type) else as_numbers(values, name)
    elif thresholds:
        return values, sorted(thresholds)  # These values were binned as they were read.
    elif name in settings.classes or name.casefold() == settings.columns.domain.casefold():
        return values, None
    else:
        amounts = as_amounts(values, collector.from_text_files)
        if amounts is None:
            return values, None
        if pa.types.is_integer(values.type) or name in collector.integers_as_text:
            collector.notes.append(
                f"{name} is taken as an amount. If its values are codes, list it in the setting classes."
            )
    is_above, threshold = cut_at_median(amounts, sample.size)
    return is_above, [threshold]
