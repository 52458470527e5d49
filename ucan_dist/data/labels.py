"""Ids, domains and carried columns, brought to one type however each file has them."""

import contextlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ucan_dist.data.arrays import as_text, plain
from ucan_dist.data.vectors import is_number, is_text
from ucan_dist.errors import InputError, listing

EXACT_FLOATS = {pa.float32(): 2**24, pa.float64(): 2**53}
NO_WEIGHT = pa.array(["na", "n/a", "#n/a", "null", "none", "-", "\\n"])
DECIMAL_COMMA = r"^(-?\d+),(\d{1,2}|\d{4,})$|^(-?0),(\d+)$", r"\1\3.\2\4"
"""A pattern and its replacement, which turn 4,5 into 4.5. In 1,234 the comma may be decimal or not, so that stays."""
_WHOLE = r"^(-?\d+)(\.0)?$"
_SAVETXT_WHOLE = r"-?\d\.\d{18}e\+\d\d"
"""`np.savetxt` writes the id 7 as 7.000000000000000000e+00."""


def as_names(column: pa.Array, what: str) -> pa.Array:
    """Ids or domains as text. pandas turns whole numbers into floats when one is missing; small ones survive that."""
    if isinstance(column.type, pa.UuidType):
        return _uuids(column.storage)
    if is_text(column.type) and len(column) and re.fullmatch(_SAVETXT_WHOLE, column[0].as_py() or ""):
        with contextlib.suppress(pa.ArrowInvalid):
            column = column.cast(pa.float64())
    if column.type not in EXACT_FLOATS:
        return as_text(column, what)
    if (pc.max(pc.abs(column)).as_py() or 0) >= EXACT_FLOATS[column.type]:
        raise InputError(f"The {what} are floats too large to be exact. Save them as text or as integers.")
    return _float_text(column)


def count_na(table: pa.Table) -> int:
    """Count the cells that hold the text NA."""
    return sum(pc.sum(pc.equal(column, "NA")).as_py() or 0 for column in table.columns if is_text(column.type))


def na_notes(count: int) -> list[str]:
    """Return the note that tells the user of cells with a bare NA, if there were any."""
    advice = "If it stands for a missing value, give --set missing_values=NA."
    return [f"Cells with a bare NA were kept as text, since it may be a name: {count:,}. {advice}"] if count else []


def spelling_notes(domains: Iterable[str]) -> list[str]:
    """Return a note if some domains differ only in letter case, Unicode form, or spaces and points at their ends."""
    spellings = defaultdict(list)
    for domain in domains:
        spellings[unicodedata.normalize("NFKC", domain).casefold().strip(" .")].append(ascii(domain))
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    advice = "If they are one domain, spell it one way in the input."
    return [f"These are separate domains, though spelt nearly alike: {listing(alike, 3)}. {advice}"] if alike else []


def carried_type(name: str, samples: Sequence[pa.ChunkedArray]) -> pa.DataType:
    """The type that holds all of a column's samples, one from each of some files. Nulls fit any type."""
    columns = list(map(plain, samples))
    kinds = {_widened(name, column.type) for column in columns if column.null_count < len(column)}
    kinds = kinds or {_widened(name, column.type) for column in columns if not pa.types.is_floating(column.type)}
    if len(kinds) == 1:
        return kinds.pop()
    return pa.float64() if pa.float64() in kinds and all(map(is_number, kinds)) else pa.string()


def holds_whole_numbers(samples: Sequence[pa.ChunkedArray]) -> bool:
    """Whether all that is in these text columns looks like `1` or `1.0`, and there is something."""
    cells = pa.chunked_array([as_text(plain(sample), "values") for sample in samples], pa.string())
    return bool(pc.all(pc.match_substring_regex(cells, _WHOLE)).as_py())


def without_point(column: pa.Array) -> pa.Array:
    """pandas writes the label 1 as `1.0` in a file where any label is missing."""
    return pc.replace_substring_regex(column, _WHOLE, r"\1") if pc.any(pc.ends_with(column, ".0")).as_py() else column


def as_carried(column: pa.Array, field: pa.Field, is_weight: bool, where: str) -> pa.Array:
    if is_text(column.type):
        column = as_text(column, field.name)
        if is_weight:
            column = pc.if_else(pc.is_in(pc.ascii_lower(column), NO_WEIGHT), None, column)
            column = pc.replace_substring_regex(column, *DECIMAL_COMMA)
    if column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    if column.type in EXACT_FLOATS and field.type == pa.string():
        return _float_text(column)
    try:
        return plain(column.cast(field.type, safe=not (is_weight or pa.types.is_timestamp(column.type))))
    except pa.ArrowException as error:
        advice = "Weights are plain numbers, such as 1234.5." if is_weight else "Save it with one type in every file."
        raise InputError(
            f'Column "{field.name}" in {where} should hold {field.type} values: {error}. {advice}'
        ) from None


def _widened(name: str, kind: pa.DataType) -> pa.DataType:
    if pa.types.is_nested(kind):
        raise InputError(
            f'Column "{name}" should hold one value a row to be kept, filtered on or measured. Found {kind}. '
            f"A key inside a column is named with a dot, as in {name}.KEY."
        )
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale):
        return pa.float64()
    if pa.types.is_integer(kind):
        return kind if kind == pa.uint64() else pa.int64()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    return kind if pa.types.is_boolean(kind) or pa.types.is_temporal(kind) else pa.string()


def _float_text(column: pa.Array) -> pa.Array:
    """Whole numbers read as the integers would: pyarrow's own text for 10^15 is 1e+15."""
    whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
    return pc.coalesce(pc.if_else(whole, column, None).cast(pa.int64()).cast(pa.string()), column.cast(pa.string()))


def _uuids(column: pa.Array) -> pa.Array:
    data = column.buffers()[1][16 * column.offset : 16 * (column.offset + len(column))]
    digits = np.frombuffer(memoryview(data).hex().encode(), np.uint8).reshape(-1, 32)
    text = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), 1)).view("S36").ravel()
    return pc.if_else(column.is_valid(), pa.array(text).cast(pa.string()), None)
