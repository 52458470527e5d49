"""Arrays that Python callers hand in, checked and brought to the form that the rest of the package trusts."""

import contextlib
import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.config import MAX_DIMENSION
from ucan_dist.errors import InputError, shortened

MOST_NUMERIC_DOMAINS = 32
"""Up to this many different numbers are taken to name groups, as star ratings do, however few rows each has."""


def vector_faults(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Return the positions of the rows of a float32 matrix that have no direction, by reason."""
    with np.errstate(all="ignore"):
        squared_lengths = np.einsum("nd,nd->n", matrix, matrix)
    # A sound row is a suspect too if its squares overflow or underflow float32, so each suspect gets a second look.
    suspects = np.flatnonzero(~np.isfinite(squared_lengths) | (squared_lengths == 0))
    rows = matrix[suspects]
    return {
        "NaN or infinite value": suspects[~np.isfinite(rows).all(1)],
        "all-zero vector": suspects[np.abs(rows).max(1, initial=0) < np.finfo(np.float32).tiny],
    }


def unit_rows(matrix: np.ndarray) -> np.ndarray:
    """Return the rows scaled to length 1. A row of zeros stays as it is."""
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), np.finfo(np.float32).tiny)


def check_dimension(dimension: int, where: str) -> None:
    """Refuse an unsupported width. `where` is the subject of the error's sentence, such as "The vectors"."""
    if not 2 <= dimension <= MAX_DIMENSION:
        raise InputError(f"{where} have {dimension:,} dimensions. They may have from 2 to {MAX_DIMENSION:,}.")


def as_matrix(vectors: Any, allow_zero: bool = False) -> np.ndarray:
    """Return any array-like as contiguous float32 rows (n, d). Refuse rows that are not finite, or are all zero."""
    try:
        with np.errstate(over="ignore"):
            nested = getattr(vectors, "dtype", None) == np.dtype(object)
            matrix = np.asarray(list(vectors) if nested else _from_torch(vectors), np.float32, order="C")
    except (TypeError, ValueError) as error:
        cause = "their lengths differ." if "inhomogeneous" in str(error) else error
        raise InputError(f"The vectors are not rows of numbers of one length: {cause}") from None
    if matrix.ndim != 2:
        raise InputError(f"The vectors should have the shape (rows, dimensions). Found {matrix.shape}.")
    check_dimension(matrix.shape[1], "The vectors")
    for reason, rows in vector_faults(matrix).items():
        if len(rows) and not (allow_zero and reason == "all-zero vector"):
            raise InputError(f"Row {rows[0]} of the vectors cannot be used: {reason} ({len(rows):,} such rows).")
    return matrix


def as_column(values: Any, rows: int, name: str) -> pa.Array:
    """Return any array-like as an Arrow array of `rows` values, with None and NaN as null. Errors call it `name`."""
    values = _single_column(values, rows, name)
    try:
        column = values if isinstance(values, pa.Array | pa.ChunkedArray) else _to_arrow(_from_torch(values))
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(f"The {name} should be one column of text or of numbers: {error}") from None
    if len(column) != rows:
        raise InputError(f"There are {rows:,} vectors and {len(column):,} {name}. Give one for each vector.")
    return plain(column)


def _single_column(values: Any, rows: int, name: str) -> Any:
    """Return the only column of a table, and refuse several. Anything that is not a table is returned as it is."""
    shape = getattr(values, "shape", ())
    if len(shape) == 2:
        columns = list(np.asarray(_from_torch(values)).T)
    elif isinstance(values, list | tuple) and values and all(np.shape(column) == (rows,) for column in values):
        columns = list(values)
    else:
        return values
    if len(columns) != 1:
        raise InputError(
            f"The {name} should be one column, with a value for each vector. Found {len(columns):,} columns. "
            "Pick one, or join them into one column of text."
        )
    return columns[0]


def _from_torch(values: Any) -> Any:
    """Return a torch tensor of any device and type as a NumPy array, and anything else as it is."""
    if not hasattr(values, "detach"):
        return values
    return (values.float() if values.is_floating_point() else values).detach().cpu().numpy()


def _to_arrow(values: Any) -> pa.Array:
    """Return the values as an Arrow array. Mixed types, and intervals such as pandas' bins, become text."""
    with contextlib.suppress(pa.ArrowException):
        column = plain(pa.array(values, from_pandas=True))
        if not isinstance(column.type, pa.BaseExtensionType):
            return column
    # Only NaN differs from itself.
    return pa.array([None if value is None or value != value else str(value) for value in values], pa.string())


def as_name(value: Any) -> str:
    """Return one id or domain as text, spelt as it would be if it came from a column."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple | set) or getattr(value, "ndim", 0) > 0:
        raise InputError(f"Give one id or domain here, and not several. Found {shortened(repr(value))}.")
    return as_text(as_column([value], 1, "name"), "name")[0].as_py() or ""


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the column as one chunk, without dictionary encoding, and with NaN as null."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64()) if column.type == pa.float16() else column
        column = pc.if_else(pc.is_nan(column), None, column)
    return column


def as_text(column: pa.Array, name: str) -> pa.Array:
    """Return the values as strings, with empty ones as null. Errors call the column `name`."""
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"The {name} should be text or numbers. Found {column.type}.") from None
    empty = pc.equal(text, "")
    return pc.if_else(empty, None, text) if pc.any(empty).as_py() else text


def as_ids(ids: Any) -> pa.Array:
    """Return a list of ids as text, and refuse an empty id."""
    if isinstance(ids, str):
        raise InputError(f'The ids should be a list. Found the text "{ids}".')
    if isinstance(ids, list) and set(map(type, ids)) == {str} and all(ids):  # The usual case needs no conversion.
        return pa.array(ids, pa.string())
    names = as_text(as_column(ids, len(ids), "ids"), "ids")
    if names.null_count:
        raise InputError(f"Position {pc.index(names.is_null(), True)} of the ids is empty.")
    return names


def as_domains(domains: Any, rows: int) -> pa.Array:
    """Return each row's domain as text. `domains` holds a name for each row, or is one name for all."""
    if np.isscalar(domains):
        return pa.repeat(as_name(domains), rows)
    names = as_text(as_column(domains, rows, "domains"), "domains")
    if names.null_count:
        raise InputError(f"Row {pc.index(names.is_null(), True)} has no domain ({names.null_count:,} such rows).")
    return names


def check_not_continuous(domains: pa.Array) -> None:
    """Refuse numbers that are measurements, such as prices, which would make nearly every row its own domain."""
    if not (pa.types.is_floating(domains.type) or pa.types.is_integer(domains.type)):
        return
    values = domains.drop_null().unique().to_numpy()
    if len(values) > MOST_NUMERIC_DOMAINS and (len(values) > len(domains) / 3 or (values != values.round()).any()):
        raise InputError(
            f"`domains` has {len(values):,} different numbers in {len(domains):,} rows, so it looks like a continuous "
            "column. A domain is a group such as a city or a language. Bin the numbers first, for example with "
            "pandas.qcut, or pass them as text if each really names a group."
        )


def equal_runs(values: np.ndarray) -> list[slice]:
    """Return the slice that each distinct value takes up in a sorted array."""
    if len(values) and values[0] == values[-1]:
        return [slice(0, len(values))]
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges) if stop > start]


def ranks_in_order(codes: np.ndarray) -> np.ndarray:
    """Return how many earlier codes equal each of sorted, non-negative `codes`: [0, 0, 2, 2] gives [0, 1, 0, 1]."""
    counts = np.bincount(codes)
    return np.arange(len(codes)) - (counts.cumsum() - counts).repeat(counts)


def ranks_within(codes: np.ndarray) -> np.ndarray:
    """Return how many earlier codes equal each of non-negative `codes`, which may be in any order."""
    order, ranks = np.argsort(codes, kind="stable"), np.empty(len(codes), np.int64)
    ranks[order] = ranks_in_order(codes[order])
    return ranks


def group_rows(names: pa.Array) -> dict[str, np.ndarray]:
    """Return the ascending row numbers of each distinct name, with the names in sorted order."""
    if not len(names):
        return {}
    encoded = names.dictionary_encode()
    # NumPy sorts integers of up to 16 bits by radix, in linear time.
    codes = encoded.indices.to_numpy().astype(np.min_scalar_type(len(encoded.dictionary)))
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return dict(sorted(zip(encoded.dictionary.to_pylist(), groups, strict=True), key=lambda group: group[0]))
