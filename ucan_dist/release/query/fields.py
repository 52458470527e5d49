"""The values of stored columns, as Python objects and as JSON. A missing value, or NaN, is None."""

import math
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.data.arrays import plain
from ucan_dist.data.arrow_vectors import vector_matrix


def python_rows(fields: pa.StructArray) -> list[dict[str, Any]]:
    """Return a dict for each row. Times are `datetime` objects, unless one lies outside their years 1 to 9999."""
    return _rows(fields, _python_values)


def json_rows(fields: pa.StructArray) -> list[dict[str, Any]]:
    """Return a dict of standard JSON values for each row. Times are ISO 8601 text, and an infinity is text too."""
    return _rows(fields, _json_values)


def json_table(rows: pa.Table) -> list[dict[str, Any]]:
    """Return the rows of a table from `Release.get` as JSON values."""
    columns = {name: rows[name].to_pylist() for name in ("id", "domain")}
    columns["vector"] = vector_matrix(rows["vector"]).tolist()
    if "fields" in rows.column_names:
        columns["fields"] = json_rows(rows["fields"].combine_chunks())
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _rows(fields: pa.StructArray, convert: Callable[[pa.Array], list[Any]]) -> list[dict[str, Any]]:
    names, columns = fields.type.names, [convert(plain(column)) for column in fields.flatten()]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _python_values(column: pa.Array) -> list[Any]:
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):
        if len(column) == 1:
            return _json_values(column)
        return [_python_values(column.slice(row, 1))[0] for row in range(len(column))]


def _json_values(column: pa.Array) -> list[Any]:
    kind = column.type
    if pa.types.is_floating(kind):
        infinities = {math.inf: "Infinity", -math.inf: "-Infinity"}
        return [infinities.get(value, value) for value in column.to_pylist()]
    if pa.types.is_duration(kind):
        digits = {"s": 0, "ms": 3, "us": 6, "ns": 9}[kind.unit]
        return [None if count is None else _duration(count, digits) for count in column.cast(pa.int64()).to_pylist()]
    if pa.types.is_temporal(kind):
        text = pc.replace_substring_regex(column.cast(pa.string()), r"(\d) (\d)", r"\1T\2")
        return pc.replace_substring_regex(text, r"\.0+(Z?)$", r"\1").to_pylist()
    return column.to_pylist()


def _duration(count: int, digits: int) -> str:
    """Return `count` units of 10 ** -digits seconds as an ISO 8601 duration, such as PT1.5S."""
    seconds, fraction = divmod(abs(count), 10**digits)
    return f"{'-' * (count < 0)}PT{seconds}{f'.{fraction:0{digits}}'.rstrip('0').rstrip('.')}S"
