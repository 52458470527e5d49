"""Turning a column's values into class labels: as they are, or by cutting amounts at thresholds."""

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.data.binning import assign_bins, median_edge
from ucan_dist.data.labels import as_carried
from ucan_dist.data.vectors import is_number
from ucan_dist.errors import InputError

MAX_INTEGER_CLASSES = 50
"""Integers with more distinct values than this are taken as amounts, not as codes. A higher limit would make a class
of every value of a count or an age. The setting `classes` overrides it."""


def as_numbers(values: pa.Array, name: str) -> pa.Array:
    """Return the values of the column `name` as float64, with NaN and text such as "NA" as null."""
    try:
        numbers = as_carried(values, pa.field(name, pa.float64()), True, "")
    except InputError:
        raise InputError(
            f'Column "{name}" should hold plain numbers, such as 1234.5, to be cut at thresholds.'
        ) from None
    return pc.if_else(pc.is_nan(numbers), None, numbers)


def as_amounts(values: pa.Array, from_text_file: bool) -> pa.Array | None:
    """Return the values as numbers or timestamps if they look like amounts, and None if they look like classes.

    A text file holds its numbers as text, which is parsed unless a value has a leading zero, as postal codes do.
    """
    if from_text_file and values.type == pa.string():
        has_leading_zero = pc.any(pc.match_substring_regex(values, r"^0\d")).as_py()
        if not has_leading_zero:
            with contextlib.suppress(InputError):
                values = as_numbers(values, "")
    if is_number(values.type):
        numbers = values.cast(pa.float64(), safe=False)
        is_discrete = pc.all(pc.equal(pc.floor(numbers), numbers)).as_py()
    elif pa.types.is_temporal(values.type):
        is_discrete = True
    else:
        return None
    max_classes = MAX_INTEGER_CLASSES if is_discrete else 2
    return values if pc.count_distinct(values).as_py() > max_classes else None


def cut_at_thresholds(values: pa.Array, name: str, thresholds: Sequence[float]) -> pa.Array:
    """Return the number of thresholds that lie below each value of the column `name`, or null where it has none."""
    return assign_bins(as_numbers(values, name).to_numpy(zero_copy_only=False), np.sort(thresholds))


def cut_at_median(amounts: pa.Array, uniform_rows: int) -> tuple[pa.Array, Any]:
    """Return whether each amount is above the median, and that median as a number or, for a timestamp, as text.

    The median is taken over the first `uniform_rows`, which are a uniform sample of the input. That of durations is in
    seconds.
    """
    if pa.types.is_duration(amounts.type):
        amounts = pc.divide(amounts, pa.scalar(datetime.timedelta(seconds=1)))
    median = median_edge(amounts, uniform_rows)
    if median is None:
        return amounts, None
    return pc.greater(amounts, median), median.as_py() if is_number(amounts.type) else str(median)
