"""JSON Lines, and JSON arrays of records, through pyarrow.

Every value but a list of numbers is read as text, so that an id such as 2^63 + 1 stays exact.
"""

import codecs
import contextlib
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ucan_dist.config import MAX_LINE_BYTES, Columns
from ucan_dist.data import text
from ucan_dist.data.source import Source
from ucan_dist.data.table import Chunk, Table
from ucan_dist.errors import InputError

UNLIKE = "not a JSON object like the others"
MAX_DEPTH = 12
"""Deeper values are ignored. An embedding in an API's batch output is five levels down."""
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ONE_RECORD_A_ROW = 'Save one record for each row. From pandas, write it with orient="records", lines=True.'


class JsonTable(Table):
    has_optional_keys = True

    def __init__(self, source: Source, columns: Columns) -> None:
        self.source, self.columns = source, columns
        self.is_lines = _is_json_lines(source)
        if self.is_lines:
            lines = list(text.head(source).values())
        else:
            lines = list(itertools.islice(self._values(), text.HEAD_LINES))
        records = [record for record in map(_record, lines) if record is not None]
        if 2 * len(records) < len(lines):
            raise InputError(f"{source.uri} is not JSON Lines: each line should be one whole object.")
        if len(records) == 1 and _is_whole_table(records[0], columns):
            raise InputError(f"{source.uri} holds one JSON object, with all the rows inside it. {_ONE_RECORD_A_ROW}")
        if all(record.get(columns.vector, []) is None for record in records):  # a sorted export may begin with nulls
            records = [record | {columns.vector: []} for record in records]
        self.schema = pa.schema(_common_type(records, 0) if records else [])

    def read(self, columns: pa.Schema, rows: int, span: range | None) -> Iterator[Chunk]:
        """A key that the first records lack is read as text: writers leave out a key whose value is null."""
        types = dict(zip(self.schema.names, self.schema.types, strict=True))
        # Numbered keys are text like any other, since one of them may hold a number in quotes.
        schema = pa.schema((f.name, types[f.name] if f.type == pa.float64() else f.type) for f in columns)
        keys = _key_pattern(list(_text_keys(pa.struct(schema))))
        needs_quotes = False
        for lines, numbers in self._blocks(span):
            table = None if needs_quotes else _parse_together(lines, schema)
            if table is None:  # pyarrow reads no number as text, so such values are put in quotes
                needs_quotes = True
                lines = pc.replace_substring_regex(lines, keys + "NaN", r"\1null")
                lines = pc.replace_substring_regex(lines, keys + r"(-?\d[\d.eE+-]*|-?Infinity|true|false)", r'\1"\2"')
                table = _parse_together(lines, schema)
            yield _parse_each(lines, numbers, schema) if table is None else Chunk(table, numbers)

    def split(self, count: int) -> list[range]:
        return text.split_at_rows(self.source, count, lambda lines: 0) if self.is_lines else []

    def has_key(self, name: str) -> bool:
        """Return whether any record has a plain or dotted name. This may read the whole file."""
        root, key = re.split(r"[.\[]", name)[0], name.rpartition(".")[2]
        pattern = _key_pattern([key if root in self.schema.names else name])
        return any(pc.any(pc.match_substring_regex(lines, pattern)).as_py() for lines, _ in self._blocks(None))

    def all_keys(self) -> list[str]:
        """Return the keys of every record, in the order in which they first appear."""
        lines = (line for block, _ in self._blocks(None) for line in block.to_pylist())
        return list(dict.fromkeys(key for line in lines for key in _record(line) or () if _is_unicode(key)))

    def _blocks(self, span: range | None) -> Iterator[tuple[pa.Array, np.ndarray]]:
        if self.is_lines:
            yield from text.numbered_lines(self.source, span)
            return
        lines, size, done = [], 0, 0
        for line in itertools.chain(self._values(), [""]):
            lines += [line] if line else []
            size += len(line)
            if lines and (size > text.BLOCK_BYTES or not line):
                yield pa.array(lines), np.arange(done + 1, done + len(lines) + 1)
                lines, size, done = [], 0, done + len(lines)

    def _values(self) -> Iterator[str]:
        """Yield each record as one line. A bare value in an array is an id, and a bare list is a vector."""
        for value in _stream_values(self.source):
            if value[0] != "{":
                value = f"{{{json.dumps(self.columns.vector if value[0] == '[' else self.columns.id)}: {value}}}"
            yield value.replace("\n", " ").replace("\r", " ")


def _is_json_lines(source: Source) -> bool:
    """Return whether most of the first lines begin an object, unlike those of an array or of indented objects."""
    start = next(text.decoded_blocks(source, block_bytes=text.HEAD_BYTES), b"")
    lines = [line.strip() for line in start.splitlines() if line.strip()][: text.HEAD_LINES]
    if not lines or (source.file.suffix == "json" and (len(lines) == 1 or lines[0].startswith(b"["))):
        return False
    is_array = re.match(rb"\[\s*[\[{\"]", start.lstrip())
    return not is_array and 2 * sum(line.startswith(b"{") and line != b"{" for line in lines) > len(lines)


def _stream_values(source: Source) -> Iterator[str]:
    """Yield the text of each value in a JSON array, or of objects that follow each other, in bounded memory."""
    blocks, decoder = codecs.iterdecode(text.decoded_blocks(source), "utf-8"), json.JSONDecoder(parse_int=len)
    gap, data, position, count = re.compile(r"[\s,\x1a]*"), next(blocks, "").lstrip(), 0, 0
    has_list_lines = bool(re.match(r'\[[^][{"]*\]\s+\[', data))  # a bare vector on each line
    is_open = data.startswith("[") and not has_list_lines
    position += is_open
    while True:
        if len(data) - position <= MAX_LINE_BYTES and (block := next(blocks, None)) is not None:
            data, position = data[position:] + block, 0
            continue
        position = gap.match(data, position).end()  # type: ignore[union-attr]
        start = data[position : position + 1]
        if is_open and start == "]":
            is_open, position = False, position + 1
        elif not start and not is_open:
            return
        else:
            try:
                if not is_open and start != ("[" if has_list_lines else "{"):
                    raise ValueError("Expecting an object")
                end = decoder.raw_decode(data, position)[1]
            except (ValueError, RecursionError) as error:
                if len(data) - position > MAX_LINE_BYTES and getattr(error, "pos", 0) - position > MAX_LINE_BYTES // 2:
                    raise text.too_long(source, _ONE_RECORD_A_ROW) from None
                raise InputError(
                    f"{source.uri} is neither JSON Lines nor a JSON array: {getattr(error, 'msg', error)} in record "
                    f"{count + 1:,}, at {data[position : position + 40]!r}. If it is cut short, copy it again."
                ) from None
            yield data[position:end]
            position, count = end, count + 1


def _record(line: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line.strip(text.PADDING), parse_int=float), dict):
            return value
    return None


def _is_unicode(key: str) -> bool:
    """Return whether a key can name a column. One with half of a surrogate pair, as a cut-off emoji leaves, cannot."""
    return not _SURROGATE.search(key)


def _is_whole_table(record: dict[str, Any], columns: Columns) -> bool:
    """Return whether an object holds many rows: by column as pandas writes it, by id, or in a list of records."""
    if not isinstance(record.get(columns.id, []), list | dict):
        return False
    containers = [value for value in record.values() if isinstance(value, list | dict)]
    has_rows = any(
        isinstance(value, list) and len(value) > 1 and isinstance(value[0], list | dict) for value in containers
    )
    return has_rows or 1 < len(containers) == len(record)


def _common_type(values: Sequence[Any], depth: int) -> pa.DataType:
    """Return the Arrow type that most of the values have. Numbers are text unless they are in a list."""
    shapes = Counter(type(value) if isinstance(value, dict | list) else str for value in values if value is not None)
    shape = shapes.most_common(1)[0][0] if shapes and depth < MAX_DEPTH else str
    if shape is dict:
        by_key = defaultdict(list)
        for key, value in (item for record in values if isinstance(record, dict) for item in record.items()):
            by_key[key].append(value)
        return pa.struct({key: _common_type(by_key[key], depth + 1) for key in filter(_is_unicode, by_key)})
    if shape is list:
        firsts = [value[0] for value in values if isinstance(value, list) and value and value[0] is not None]
        is_numeric = 2 * sum(isinstance(first, float) for first in firsts) >= len(firsts)
        return pa.list_(pa.float64() if is_numeric else _common_type(firsts, depth + 1))
    return pa.string()


def _text_keys(kind: pa.DataType) -> Iterator[str]:
    if pa.types.is_list(kind):
        yield from _text_keys(kind.value_type)
    for field in kind if pa.types.is_struct(kind) else ():
        yield from [field.name] if field.type == pa.string() else _text_keys(field.type)


def _key_pattern(names: Sequence[str]) -> str:
    """Return a pattern whose one group is any of these keys with its colon."""
    spellings = {json.dumps(name, ensure_ascii=escaped) for name in names or [""] for escaped in (True, False)}
    return rf"((?:{'|'.join(map(re.escape, sorted(spellings)))})\s*:\s*)"


def _parse_together(lines: pa.Array, schema: pa.Schema) -> pa.Table | None:
    """Return None if pyarrow refuses the block, as it does for one broken line."""
    if not pc.all(pc.and_(pc.starts_with(lines, "{"), pc.ends_with(lines, "}"))).as_py():
        return None
    data = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), reading, parsing)
    except pa.ArrowInvalid:
        return None
    return table if len(table) == len(lines) else None


def _parse_each(lines: pa.Array, numbers: np.ndarray, schema: pa.Schema) -> Chunk:
    kind, rows, broken = pa.struct(schema), [], {}
    for number, line in zip(numbers.tolist(), lines.to_pylist(), strict=True):
        try:
            row = pa.array([_record(line)], kind)
        except (pa.ArrowException, ValueError):
            row = None
        if row is None or row.null_count:
            broken[number] = UNLIKE
        else:
            rows.append(row)
    table = pa.Table.from_struct_array(pa.concat_arrays(rows)) if rows else schema.empty_table()
    return Chunk(table, np.setdiff1d(numbers, list(broken)).astype(int), broken)
