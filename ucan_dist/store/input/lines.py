"""Formats with one row on each line: word2vec and fastText text, and JSON Lines."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ucan_dist.config import MAX_LINE_BYTES
from ucan_dist.errors import InputError
from ucan_dist.store.folder import Folder, traffic
from ucan_dist.store.input.binary import open_stream
from ucan_dist.store.input.files import InputFile
from ucan_dist.store.input.table import Chunk
from ucan_dist.store.input.vectors import NUMBER

HEAD_LINES = 200


def read_lines(folder: Folder, file: InputFile) -> Iterator[pa.Array]:
    """Blocks of the file's lines, without their ends and without the empty ones."""
    stream, where, rest, encoding = open_stream(folder, file), folder.uri(file.name), b"", "utf-8-sig"
    while data := rest + (block := stream.read(MAX_LINE_BYTES)):
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 if block else len(data)
        if len(data) - end > MAX_LINE_BYTES:
            raise InputError(f"{where} has a line of over {MAX_LINE_BYTES >> 20} MiB, which is the limit.")
        try:
            text = data[:end].decode(encoding)
        except UnicodeDecodeError:
            raise InputError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
        rest, encoding = data[end:], "utf-8" if end else encoding
        lines = pc.split_pattern(pa.array([text.replace("\r", "\n")]), "\n").flatten()
        lines = lines.filter(pc.not_equal(pc.ascii_trim(lines, " "), ""))
        if len(lines):
            yield lines


def head(folder: Folder, file: InputFile) -> list[str]:
    return next((lines[:HEAD_LINES].to_pylist() for lines in read_lines(folder, file)), [])


def _numbered(folder: Folder, file: InputFile, skip: int = 0) -> Iterator[tuple[pa.Array, np.ndarray]]:
    traffic["read"] += file.size
    done = 0
    for lines in read_lines(folder, file):
        lines = pc.ascii_trim(lines.slice(skip), " \t\x1a")
        lines, skip = lines.filter(pc.not_equal(lines, "")), 0
        yield lines, np.arange(done + 1, done + len(lines) + 1)
        done += len(lines)


class WordsTable:
    """The last d fields of a line are its vector, and all before them is its id, spaces and all."""

    def __init__(self, folder: Folder, file: InputFile, id_name: str, vector_name: str) -> None:
        self.folder, self.file = folder, file
        self.schema = pa.schema([(id_name, pa.string()), (vector_name, pa.list_(pa.string()))])
        lines = [re.split(r"[ \t]+", line.strip(" \t")) for line in head(folder, file)]
        counted = bool(lines) and len(lines[0]) == 2 and all(part.isdigit() for part in lines[0])
        self.skip, self.promised = (1, int(lines[0][0])) if counted else (0, 0)
        tails = Counter(_numbers_at_end(line[1:]) for line in lines)
        self.dimension = int(lines[0][1]) if counted else max(tails, key=tails.__getitem__, default=0)

    def chunks(self, columns: Sequence[str], rows: int) -> Iterator[Chunk]:
        done = 0
        for lines, numbers in _numbered(self.folder, self.file, self.skip):
            fields = pc.ascii_split_whitespace(lines, max_splits=self.dimension, reverse=True)
            yield Chunk(pa.table([pc.list_element(fields, 0), pc.list_slice(fields, 1)], self.schema.names), numbers)
            done += len(lines)
        if done < self.promised:
            raise InputError(
                f"{self.folder.uri(self.file.name)} is cut short: it has {done:,} rows, and its first line promises {self.promised:,}."
            )


class IdList:
    """The ids of an `.npy` file, one on each line with no header."""

    def __init__(self, folder: Folder, file: InputFile, id_name: str) -> None:
        self.folder, self.file, self.schema = folder, file, pa.schema([(id_name, pa.string())])

    def chunks(self, columns: Sequence[str], rows: int) -> Iterator[Chunk]:
        for lines, numbers in _numbered(self.folder, self.file):
            yield Chunk(pa.table([lines], schema=self.schema), numbers)


def _numbers_at_end(fields: list[str]) -> int:
    return next((count for count, one in enumerate(reversed(fields)) if not re.fullmatch(NUMBER, one)), len(fields))


class JsonTable:
    """Every value but a list of numbers is read as text, so that an id such as 2^63 + 1 stays exact."""

    def __init__(self, folder: Folder, file: InputFile) -> None:
        self.folder, self.file = folder, file
        lines = head(folder, file)
        kinds: dict[str, pa.DataType] = {}
        objects = 0
        for line in lines:
            with contextlib.suppress(ValueError, AttributeError):
                for name, value in json.loads(line).items():
                    if kinds.get(name, pa.null()) == pa.null():
                        kinds[name] = _json_type(value)
                objects += 1
        if lines and not objects:
            raise InputError(f"{folder.uri(file.name)} is not JSON Lines: each line should be one whole object.")
        self.schema = pa.schema({name: pa.string() if kind == pa.null() else kind for name, kind in kinds.items()})

    def chunks(self, columns: Sequence[str], rows: int) -> Iterator[Chunk]:
        """A column that the first lines lack is read as text: writers leave out a key whose value is null."""
        schema = pa.schema(
            self.schema.field(name) if name in self.schema.names else (name, pa.string()) for name in columns
        )
        keys = [
            json.dumps(one.name, ensure_ascii=plain)
            for one in schema
            if one.type == pa.string()
            for plain in (True, False)
        ]
        scalars = f"((?:{'|'.join(map(re.escape, keys))})\\s*:\\s*)"
        for lines, numbers in _numbered(self.folder, self.file):
            lines = pc.replace_substring_regex(lines, scalars + "NaN", r"\1null")
            lines = pc.replace_substring_regex(lines, scalars + r"(-?\d[\d.eE+-]*|true|false)", r'\1"\2"')
            yield from _parse_json(lines, numbers, schema)


def _json_type(value: Any) -> pa.DataType:
    if isinstance(value, list):
        return pa.list_(pa.string() if value and isinstance(value[0], str) else pa.float64())
    if isinstance(value, dict):
        return pa.struct(
            {
                name: pa.int64() if name == "type" else _json_type(one)
                for name, one in value.items()
                if name in ("type", "values")
            }
        )
    return pa.null() if value is None else pa.string()


def _parse_json(lines: pa.Array, numbers: np.ndarray, schema: pa.Schema) -> Iterator[Chunk]:
    """pyarrow refuses a whole block for one bad line, so a refused block is halved until that line stands alone."""
    if not len(lines):
        return
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
    with contextlib.suppress(pa.ArrowInvalid):
        if pc.all(pc.starts_with(lines, "{")).as_py():
            table = pyarrow.json.read_json(pa.BufferReader(text), reading, parsing)
            if len(table) == len(lines):
                yield Chunk(table, numbers)
                return
    if len(lines) == 1:
        yield Chunk(schema.empty_table(), numbers[:0], {int(numbers[0]): "not a JSON object like the others"})
        return
    half = len(lines) // 2
    yield from _parse_json(lines[:half], numbers[:half], schema)
    yield from _parse_json(lines[half:], numbers[half:], schema)
