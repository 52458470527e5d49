"""CSV and TSV files, with every column as text."""

import csv
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ucan_dist.config import MAX_LINE_BYTES
from ucan_dist.errors import InputError
from ucan_dist.store.folder import Folder, traffic
from ucan_dist.store.input.binary import open_stream
from ucan_dist.store.input.files import InputFile
from ucan_dist.store.input.lines import head
from ucan_dist.store.input.table import Chunk

DELIMITERS = ",\t;|"
TITLE_LINES = 20
SHORT_ROW = "wrong number of fields"


@dataclass(frozen=True)
class Header:
    line: int
    """How many lines that are not blank stand above it."""
    delimiter: str
    names: list[str]
    known: int = 0
    """How many of the names were looked for."""


def find_header(lines: Sequence[str], wanted: Collection[str]) -> Header | None:
    """The line and delimiter that give the most of the `wanted` column names, if any gives one."""
    folded, best = {name.casefold() for name in wanted}, Header(0, "", [])
    for line, text in enumerate(lines[:TITLE_LINES]):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([text[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            known = len(folded & {name.casefold() for name in names})
            if (known, len(names) * (line == best.line)) > (best.known, len(best.names)):
                best = Header(line, delimiter, names, known)
    return best if best.known else None


class DelimitedTable:
    """With no header that has a wanted name, the first line is taken for one, so that an error can list it."""

    def __init__(self, folder: Folder, file: InputFile, header: Header | None) -> None:
        self.folder, self.file = folder, file
        if header is None:
            first = next(iter(head(folder, file)), "")
            delimiter = max(DELIMITERS, key=first.count)
            header = Header(0, delimiter, [name.strip(' "') for name in first.split(delimiter)] if first else [])
        self.header = header
        self.schema = pa.schema((name, pa.string()) for name in header.names)

    def chunks(self, columns: Sequence[str], rows: int) -> Iterator[Chunk]:
        places = [str(place) for place in range(len(self.header.names))]
        invalid: dict[int, str] = {}

        def note(row: Any) -> str:
            invalid[row.number] = row.text
            return "skip"

        traffic["read"] += self.file.size
        seen, counted = self._lines_to_skip(), 0
        reader = pyarrow.csv.open_csv(
            open_stream(self.folder, self.file),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=MAX_LINE_BYTES, column_names=places, skip_rows=seen),
            pyarrow.csv.ParseOptions(self.header.delimiter, newlines_in_values=True, invalid_row_handler=note),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(places, pa.string()), null_values=[], strings_can_be_null=False
            ),
        )
        for batch in self._batches(reader):
            # pyarrow may have read ahead, so only the invalid rows that fall within this batch's span are its own.
            span = np.arange(seen + 1, seen + len(batch) + len(invalid) + 1)
            valid = np.setdiff1d(span, list(invalid))[: len(batch)]
            seen = int(valid[-1]) if len(batch) else max(invalid, default=seen)
            bad = [
                number
                for number in list(invalid)
                if number <= seen and invalid.pop(number).strip(f' \t\x1a"{self.header.delimiter}')
            ]
            cells = [pc.ascii_trim(column, " ") for column in batch.columns]
            filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in cells)).to_numpy(
                zero_copy_only=False
            )
            order = np.sort(np.concatenate([valid[filled], np.array(bad, int)]))
            table = pa.table({name: cells[self.header.names.index(name)] for name in columns}).filter(filled)
            broken = dict.fromkeys((counted + 1 + np.searchsorted(order, bad)).tolist(), SHORT_ROW)
            yield Chunk(table, counted + 1 + np.searchsorted(order, valid[filled]), broken)
            counted += len(order)

    def _batches(self, reader: Any) -> Iterator[pa.RecordBatch]:
        """Ends with an empty batch, which collects the invalid rows after the last valid one."""
        for batch in reader:
            if len(batch):
                yield batch
        yield pa.RecordBatch.from_pylist([], reader.schema)

    def _lines_to_skip(self) -> int:
        """The header and all above it, blank lines included."""
        data = open_stream(self.folder, self.file).read(2 * MAX_LINE_BYTES).removeprefix(b"\xef\xbb\xbf")
        filled = [
            place for place, line in enumerate(re.split(rb"\r\n|\r|\n", data, maxsplit=10_000)) if line.strip(b" ")
        ]
        if len(filled) <= self.header.line:
            raise InputError(f"{self.folder.uri(self.file.name)} has no header near its start.")
        return filled[self.header.line] + 1
