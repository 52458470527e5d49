"""The input as it is known before Ray starts: its files, its columns, and its division into parts of work."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pyarrow as pa

from ucan_dist.config import Columns, Config, Reading
from ucan_dist.data.discovery import find_files
from ucan_dist.data.files import InputFile
from ucan_dist.data.formats.parquet import ParquetTable
from ucan_dist.data.inference import infer_schema
from ucan_dist.data.pairing import pair_with_ids
from ucan_dist.data.reader import Piece, Reader
from ucan_dist.data.strays import without_strays
from ucan_dist.data.table import check_promised_rows
from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import InputError, listing
from ucan_dist.storage.folder import THREADS, Folder
from ucan_dist.storage.hashing import fingerprint
from ucan_dist.storage.retries import retry_transient

PART_BYTES = 64 << 20
"""About a second of work, against which starting a task costs little."""
FILE_COST = 256 << 10
"""Opening a file is worth about this many bytes of reading."""
ENOUGH_PARTS = 8
"""Dividing a row group costs extra decoding, so it is done only for an input with fewer pieces than this."""
READER_VERSION = 2
"""Raised whenever the same files may give other rows, so that work on the old reading is not reused."""


@dataclass(frozen=True)
class Part:
    """What one task reads."""

    key: str
    """Changes when its files change, or how they are read."""
    pieces: tuple[Piece, ...]


@dataclass
class InputPlan:
    """How the input is read, and how it is divided among tasks."""

    reader: Reader
    parts: list[Part]
    files: int
    size: int
    """The total size of the files, in bytes."""
    notes: list[str]
    """What was assumed or passed over, to tell the user."""
    content: str | None = None
    """For a Ray Dataset: a fingerprint of its rows, which does not depend on how they are divided into parts."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the input's rows may have."""
        return self.content or fingerprint([part.key for part in self.parts])

    def without(self, tombstones: Tombstones, revision: object = None) -> "InputPlan":
        """Return the plan that leaves out the forgotten rows.

        The parts keep their keys, since `ucan forget` erases the rows from finished work too. Where that does not
        hold, a `revision`, which is any JSON value, gives every part a new key.
        """
        plan = replace(self, reader=replace(self.reader, tombstones=tombstones))
        if revision is None:
            return plan
        parts = [replace(part, key=fingerprint(part.key, revision)) for part in self.parts]
        return replace(plan, parts=parts, content=self.content and fingerprint(self.content, revision))

    def number_rows(self, rows_read: Mapping[str, int]) -> None:
        """Complete the plan after a first pass, given the rows and rejects in each part by its key.

        Nothing but reading tells how many rows come before a range of bytes in a text file.
        """
        totals: Counter[str] = Counter()
        for position, part in enumerate(self.parts):
            piece = part.pieces[0]  # a span is always alone in its part
            if piece.rows_before is None:
                self.parts[position] = Part(part.key, (replace(piece, rows_before=totals[piece.file.name]),))
                totals[piece.file.name] += rows_read[part.key]
                if piece.file.format == "words" and piece.span and piece.span.stop == piece.file.size:
                    opened = self.reader.open(piece.file)
                    check_promised_rows(opened.where, totals[piece.file.name], opened.table.promised_rows)


def plan_input(config: Config, output: Folder) -> InputPlan:
    """List a run's input and divide it into parts. Files under `output` are left out."""
    if config.input is None:
        raise InputError("The setting input is missing. Give --input, or put it in the settings file or the Config.")
    return plan_files(config.input, config.columns, config.carried, output, config.reading())


@retry_transient
def plan_blocks(config: Config, folder: Folder, files: list[InputFile]) -> InputPlan:
    """Divide the stored blocks of a Ray Dataset into parts. A part's key does not depend on where they are stored."""
    carried = pa.schema((name, pa.string()) for name in config.carried)
    reader = infer_schema(Reader(folder, config.columns, carried, config.reading()), files)
    return _plan(reader, None, files, [Piece(file) for file in files], [])


@retry_transient
def plan_files(
    uri: str,
    columns: Columns,
    carried: Sequence[str],
    output: Folder | None = None,
    settings: Reading | None = None,
    needs_ids: bool = True,
    divide_row_groups: bool = True,
) -> InputPlan:
    """Plan the reading of any vectors. Dividing row groups pays only if a task does much more than read its rows."""
    settings = settings or Reading()
    found = find_files(uri, settings.exclude, output)
    reader = Reader(found.folder, columns, pa.schema((name, pa.string()) for name in carried), settings, needs_ids)
    files, strays = without_strays(reader, pair_with_ids(reader, found.files))
    reader = infer_schema(reader, files)
    passed_over = {
        "empty or not data": found.skipped,
        "holding no vectors": strays,
        "named with a leading _": found.hidden,
    }
    notes = [f"Passed over, as {why}: {listing(names, 5)}." for why, names in passed_over.items() if names]
    pieces = _pieces(reader, files, within_row_groups=False)
    if divide_row_groups and len(pieces) < ENOUGH_PARTS:
        pieces = _pieces(reader, files, within_row_groups=True)
    return _plan(reader, found.folder.uri(), files, pieces, notes)


def _plan(reader: Reader, uri: str | None, files: list[InputFile], pieces: list[Piece], notes: list[str]) -> InputPlan:
    """Bundle the pieces into parts, whose keys cover all that decides which rows the reader gives."""
    assert reader.usual
    settings = reader.settings.model_dump(exclude={"exclude"})
    how: list[object] = [READER_VERSION, uri, reader.columns.model_dump(), settings]
    how += [str(reader.carried), reader.dimension, reader.whole, reader.usual.vector_name, reader.usual.domain_is_name]
    parts = [Part(fingerprint(how, [piece.identity for piece in group]), tuple(group)) for group in _bundle(pieces)]
    return InputPlan(reader, parts, len(files), sum(file.size for file in files), [*reader.usual.notes, *notes])


def _pieces(reader: Reader, files: list[InputFile], within_row_groups: bool) -> list[Piece]:
    def divide(file: InputFile) -> list[Piece]:
        opened, count = reader.open(file), round(file.size / PART_BYTES)
        table = opened.table
        with opened.source.naming_errors():
            if within_row_groups and isinstance(table, ParquetTable):
                spans = table.split_row_groups(count)
            else:
                spans = table.split(count)
        return [Piece(file, span, None if table.row_count is None else span.start) for span in spans if span]

    large = [file for file in files if file.is_seekable and file.size > 1.5 * PART_BYTES]
    with ThreadPoolExecutor(THREADS) as pool:
        divided = dict(zip((file.name for file in large), pool.map(divide, large), strict=True))
    return [piece for file in files for piece in divided.get(file.name) or [Piece(file)]]


def _bundle(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Put small files together. A file's name decides whether a part ends with it, so a new file changes one part."""
    parts: list[list[Piece]] = [[]]
    total = 0
    for piece in pieces:
        size = piece.file.size + FILE_COST
        if piece.span:
            parts.append([])
        parts[-1].append(piece)
        total += size
        draw = int(fingerprint(piece.file.name)[:8], 16) / 2**32
        if draw < size / PART_BYTES or 2 * size > PART_BYTES or total > 2 * PART_BYTES:
            parts.append([])
            total = 0
    return [part for part in parts if part]
