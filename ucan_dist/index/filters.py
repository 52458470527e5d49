"""Which rows of a shard pass a `where` filter.

A column's filter is a value, a list of values that are all accepted, or a dict from operators to values, such as
`{">=": 10, "<": 20}`. `!=` passes exactly the rows that `=` does not, missing values included. No range passes a
missing value. Values may be given as text, as the command line and JSON must give some of them.
"""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter

from ucan_dist.data.labels import DECIMAL_COMMA
from ucan_dist.errors import InputError, shortened

RANGES = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
"""The name of Arrow's function for each operator that sets a bound."""
OPERATORS = ("=", "!=", *RANGES)
OPERATOR_ADVICE = f"The operators are: {' '.join(OPERATORS)}"
_NUMBER = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?\s*$"
_DATE = r"^\s*\d{4}-\d\d-\d\d"
_ZONE = r"\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)$"
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))(\.00?)?")
_SHORT_FRACTION = re.compile(r"(-?\d+)\.(\d\d?)")
"""With three decimals, the mark could be one that separates thousands."""
_UTC = pa.timestamp("us", "UTC")
_EXACT_FLOATS = 2**53
"""From here up, different whole numbers can be the same float64."""
_CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, ArithmeticError)


def passing_all(where: Mapping[str, Any], column: Callable[[str], "FilterColumn"]) -> np.ndarray:
    """Return whether each row passes the filters on one or more columns. `column` returns a column by its name."""
    return functools.reduce(np.logical_and, [column(name).passing(wanted) for name, wanted in where.items()])


class FilterColumn:
    """One stored column of a shard. What a filter learns about its values is kept for the next."""

    def __init__(self, name: str, values: pa.Array, whole: "FilterColumn | None" = None) -> None:
        self.name, self.values, self._whole = name, values, whole

    def subset(self, rows: np.ndarray) -> "FilterColumn":
        """Return some of the rows as a column, in which they pass the same filters as they do in this one."""
        return FilterColumn(self.name, self.values.take(rows), self)

    def as_written(self, rows: np.ndarray) -> pa.Array:
        """Return these rows' values. A fraction that came as float32 is given as it prints there, such as 4.1."""
        values = self.values.take(rows)
        if values.type != pa.float64() or not len(rows) or not self._is_float32:
            return values
        printed = values.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
        return pc.if_else(pc.equal(pc.floor(values), values), values, printed)

    def passing(self, wanted: Any) -> np.ndarray:
        """Return whether each row passes the filter `wanted`."""
        masks = []
        for operator, value in wanted.items() if isinstance(wanted, Mapping) else [("=", wanted)]:
            values = list(value) if isinstance(value, list | tuple | set | frozenset | np.ndarray) else [value]
            if operator in RANGES:
                masks += [self._in_range(operator, bound) for bound in values]
            else:
                is_equal = self._equal_to_any(values)
                masks.append(is_equal if operator == "=" else ~is_equal)
        return functools.reduce(np.logical_and, masks) if masks else np.ones(len(self.values), bool)

    def _equal_to_any(self, wanted: list[Any]) -> np.ndarray:
        try:
            values = self._as_stored(wanted)
        except _CONVERSION_ERRORS:
            raise self._wrong_type(wanted[0] if len(wanted) == 1 else wanted) from None
        if values.type == pa.string():
            values = _all_spellings(self._has_points, *wanted)
        if len(values) == 1 and not values.null_count:  # Comparing is many times faster than hashing.
            return _as_mask(pc.equal(self.values, values[0]))
        return _as_mask(pc.is_in(self.values, values))

    @functools.cached_property
    def _has_points(self) -> bool:
        """Whether any cell has a full stop. If none does, a whole number has one spelling, which is quicker to find."""
        return self._whole._has_points if self._whole else bool(pc.any(pc.match_substring(self.values, ".")).as_py())

    def _in_range(self, operator: str, bound: Any) -> np.ndarray:
        kind = self.values.type
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            # Text files have no types, so their numbers and dates are stored as text, in which "9" comes after "10".
            if _is_like(bound, Number, _NUMBER):
                return self._in_number_range(operator, bound)
            if _is_like(bound, datetime.date | np.datetime64, _DATE):
                return self._text_as_times._in_range(operator, bound)
        try:
            if pa.types.is_integer(kind):
                return self._in_integer_range(operator, _as_decimal(bound))
            if pa.types.is_temporal(kind) and not pa.types.is_duration(kind) and isinstance(bound, Number):
                raise TypeError("Arrow would take a year, such as 2020, for the microseconds since 1970.")
            if pa.types.is_date(kind):
                return _compare(operator, self.values.cast(pa.timestamp("ms")), _as_time(bound, None))
            (value,) = self._as_stored([float(_as_decimal(bound)) if pa.types.is_floating(kind) else bound])
            if not value.is_valid:
                raise TypeError("A missing value is no bound.")
            return _compare(operator, self.values, value)
        except _CONVERSION_ERRORS:
            raise self._wrong_type(bound) from None

    def _in_integer_range(self, operator: str, bound: Decimal) -> np.ndarray:
        """Compare exactly, whether the bound is a fraction, or too large for a float64 or for the column."""
        limits = np.iinfo(np.dtype(str(self.values.type)))
        if not limits.min <= bound <= limits.max:
            return _as_mask(self.values.is_valid()) & ((bound > 0) == operator.startswith("<"))
        whole = math.ceil(bound) if operator in ("<", ">=") else math.floor(bound)
        return _compare(operator, self.values, pa.scalar(whole, self.values.type))

    def _in_number_range(self, operator: str, bound: Any) -> np.ndarray:
        """Compare numbers that are stored as text."""
        text, numbers = self._text_as_numbers
        try:
            exact = _as_decimal(bound)
        except _CONVERSION_ERRORS:
            raise self._wrong_type(bound) from None
        passes = _compare(operator, numbers, float(exact))
        if abs(float(exact)) >= _EXACT_FLOATS:
            close = np.flatnonzero(_as_mask(pc.equal(numbers, float(exact))))
            signs = [int(Decimal(cell).compare(exact)) for cell in text.take(close).to_pylist()]
            passes[close] = _compare(operator, pa.array(signs, pa.int64()), 0)
        return passes

    def _as_stored(self, wanted: list[Any]) -> pa.Array:
        """Return the values in the column's type."""
        values = _all_converted(self.values.type, *wanted)
        return self._rounded(values) if values.type == pa.float64() else values

    def _rounded(self, values: pa.Array) -> pa.Array:
        """Return the float64 values as a column that came as float32 holds them, where 4.1 is 4.099999904632568.

        A release does not record the column's first type. A value is therefore rounded only if it is a fraction,
        float32 prints it exactly as it was given, and every value of the column is a float32.
        """
        narrow = values.cast(pa.float32())
        stored, printed = narrow.cast(pa.float64()), narrow.cast(pa.string()).cast(pa.float64())
        is_fraction = pc.not_equal(pc.floor(values), values)
        rounded = pc.and_(pc.and_(pc.equal(printed, values), is_fraction), pc.not_equal(stored, values))
        return pc.if_else(rounded, stored, values) if pc.any(rounded).as_py() and self._is_float32 else values

    @functools.cached_property
    def _is_float32(self) -> bool:
        if self._whole:
            return self._whole._is_float32
        return bool(pc.all(pc.equal(self.values.cast(pa.float32()), self.values)).as_py())

    @functools.cached_property
    def _text_as_numbers(self) -> tuple[pa.Array, pa.Array]:
        """The cells as plain decimal text, and as float64."""
        text = self._readable_cells(pc.replace_substring_regex(self.values, *DECIMAL_COMMA), _NUMBER, "a number")
        return text, text.cast(pa.float64())

    @functools.cached_property
    def _text_as_times(self) -> "FilterColumn":
        """The cells as times in UTC, which is also what those without a zone are taken to be in."""
        text = self._readable_cells(self.values, _DATE, "a date in the form 2024-01-31")
        has_zone = pc.match_substring_regex(text, _ZONE)
        try:
            plain = pc.if_else(has_zone, None, text).cast(pa.timestamp("us")).cast(_UTC)
            return FilterColumn(self.name, pc.coalesce(plain, pc.if_else(has_zone, text, None).cast(_UTC)))
        except pa.ArrowInvalid as error:
            raise InputError(f'Column "{self.name}" cannot be compared as times: {shortened(error)}.') from None

    def _readable_cells(self, text: pa.Array, pattern: str, meaning: str) -> pa.Array:
        """Return the cells that match `pattern`, and null for those without a digit, such as "n/a". Refuse others."""
        matches = pc.match_substring_regex(text, pattern)
        unreadable = text.filter(pc.and_not(pc.match_substring_regex(text, r"\d"), matches))
        if len(unreadable):
            raise InputError(
                f'Column "{self.name}" holds text, and "{shortened(unreadable[0])}" in it cannot be read as {meaning}, '
                "so the range cannot be applied. Save the column in Parquet with the type that it should have."
            )
        return pc.if_else(matches, pc.utf8_trim_whitespace(text), None)

    def _wrong_type(self, value: Any) -> InputError:
        kind = self.values.type
        message = f'Column "{self.name}" holds {kind} values, and {shortened(repr(value))} is not one.'
        if isinstance(value, str) and value.startswith(("<", ">", "=")):  # As in --where 'rating=>4'.
            message += f" {OPERATOR_ADVICE}"
        elif pa.types.is_temporal(kind) and not getattr(kind, "tz", None) and re.search(_ZONE, str(value)):
            message += " The column has no time zone, so give the value without one."
        return InputError(message)


def _is_like(bound: Any, kind: Any, pattern: str) -> bool:
    return bool(re.match(pattern, bound)) if isinstance(bound, str) else isinstance(bound, kind)


def _as_decimal(number: Any) -> Decimal:
    """Return a number exactly. A float stands for what it prints as, so a float32 of 4.1 is 4.1."""
    exact = Decimal(str(number))
    if exact.is_nan():
        raise ValueError("NaN is no bound.")
    return exact


@functools.lru_cache(16, typed=True)  # Every shard of a query converts the same few lists of values.
def _all_converted(kind: pa.DataType, *wanted: Any) -> pa.Array:
    try:
        values = pa.array(wanted)
        return values if values.type == kind else values.cast(kind)
    except _CONVERSION_ERRORS:
        return pa.concat_arrays([_converted(value, kind) for value in wanted])


@functools.lru_cache(16, typed=True)
def _all_spellings(has_points: bool, *wanted: Any) -> pa.Array:
    texts = _all_converted(pa.string(), *wanted).to_pylist()
    spellings = [spelling for text in texts for spelling in _spellings(text, has_points)]
    return pa.array(spellings + [spelling for value in wanted for spelling in _fraction_spellings(value)], pa.string())


def _spellings(text: str | None, has_points: bool) -> set[str | None]:
    """Return the ways in which a text file may have the value: `true` is also `True`, and `4` is also `4.0`."""
    if text and text.lower() in ("true", "false"):
        return {text, text.lower(), text.capitalize(), text.upper()}
    if whole := _WHOLE_NUMBER.fullmatch(text or ""):
        return {whole[1], f"{whole[1]}.0", f"{whole[1]}.00"} if has_points else {whole[1]}
    return {text}


def _fraction_spellings(value: Any) -> set[str]:
    """Return `4.5`, `4.50`, `4,5` and `4,50` for the number 4.5. The text "4.5" has none, as it may be a version."""
    if not isinstance(value, float | np.floating | Decimal) or not (parts := _SHORT_FRACTION.fullmatch(str(value))):
        return set()
    whole, decimals = parts.groups()
    return {f"{whole}{mark}{end}" for mark in ".," for end in (decimals.rstrip("0") or "0", decimals.ljust(2, "0"))}


def _converted(value: Any, kind: pa.DataType) -> pa.Array:
    """Return one value as an array of the type `kind`, where Arrow cannot cast the whole list at once."""
    if value is not None and pa.types.is_timestamp(kind):
        return pa.array([_as_time(value, kind.tz)]).cast(kind)
    if isinstance(value, str) and pa.types.is_time(kind):
        return pa.array([datetime.time.fromisoformat(value)]).cast(kind)
    if isinstance(value, str) and pa.types.is_duration(kind):
        return pa.array([TypeAdapter(datetime.timedelta).validate_python(value)]).cast(kind)
    with contextlib.suppress(OverflowError):
        return pa.array([value]).cast(kind)
    return pa.array([str(value)]).cast(kind)  # An integer of more than 63 bits.


def _as_time(value: Any, zone: str | None) -> pa.Scalar:
    """Return a date or a time as a timestamp in microseconds. One without a zone is in UTC, and a date is midnight."""
    moment = datetime.datetime.fromisoformat(str(value).strip())
    if moment.tzinfo and not zone:
        raise ValueError("The column's times are in no known zone.")
    return pa.scalar(moment, pa.timestamp("us", zone))


def _compare(operator: str, values: pa.Array, bound: Any) -> np.ndarray:
    return _as_mask(pc.call_function(RANGES[operator], [values, bound]))


def _as_mask(passes: pa.Array) -> np.ndarray:
    """Return a new Arrow array of booleans as a NumPy one, with null as False."""
    bits = np.frombuffer(passes.buffers()[1] or b"", np.uint8)
    if passes.null_count:
        bits = bits[: (len(passes) + 7) // 8] & np.frombuffer(passes.buffers()[0], np.uint8, (len(passes) + 7) // 8)
    return np.unpackbits(bits, count=len(passes), bitorder="little").view(bool)
