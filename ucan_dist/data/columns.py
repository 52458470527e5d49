"""Which of a file's columns is the id, the domain and the vector."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from ucan_dist.config import Columns
from ucan_dist.data import nested, vector_columns
from ucan_dist.data.formats.dialect import counts_up
from ucan_dist.data.formats.json_records import JsonTable
from ucan_dist.data.source import Source
from ucan_dist.data.table import Chunk, Table
from ucan_dist.data.vectors import is_bytes, is_number, is_text, list_item, stored_type
from ucan_dist.errors import InputError, listing

DEFAULTS = Columns()
SAVED_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_PIECE_OF_A_TABLE = re.compile(
    r"(part|chunk|shard|data|batch|train|output|embeddings?|vectors?)[-_.]?\d.*|\d{5,}[-_].*"
    r"|.*[0-9a-f]{8}-?[0-9a-f]{4}.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Constant:
    """A value that the file's path or name gives for all of its rows."""

    value: str | None


@dataclass(frozen=True)
class Roles:
    """The column, or the constant, that gives each part of a row in one file."""

    id: str | Constant
    domain: str | Constant
    domain_is_name: bool
    """Whether the file's name stands in for the domain."""
    vector: list[str]
    """One column, or numbered ones in their order."""
    vector_name: str
    """That column's name, or what the numbered ones begin with."""
    carried: dict[str, str | Constant]
    notes: list[str]
    """What was assumed, to tell the user."""

    def needed(self, with_vectors: bool) -> list[str]:
        names = [self.id, self.domain, *self.carried.values(), *(self.vector if with_vectors else [])]
        return list(dict.fromkeys(name for name in names if isinstance(name, str))) or self.vector[:1]

    @property
    def coordinates(self) -> list[str]:
        """The columns that hold one coordinate each and have no other role."""
        others = set(self.needed(False)) if len(self.vector) > 1 else set(self.vector)
        return [name for name in self.vector if name not in others]


class FileColumns:
    """An open file's columns and partitions, found by the names that settings give them."""

    def __init__(
        self, table: Table, source: Source, where: str, settings: Columns = DEFAULTS, example_header: str = ""
    ) -> None:
        """`where` is the file that messages name, which for a matrix is its id table.

        `example_header` is shown in the advice for a file that has none, if the `header` setting applies to the file.
        """
        self.example_header = example_header
        self.table, self.source, self.file, self.where, self.settings = table, source, source.file, where, settings
        self.names: list[str] = table.schema.names

    def find(self, name: str) -> str | Constant | None:
        """Return the column, nested value or partition with this name, in any letter case."""
        if column := self._column(name):
            return column
        key = self._match(name, list(self.file.partitions))
        return Constant(self.file.partitions[key]) if key else None

    def find_anywhere(self, name: str) -> str | Constant | None:
        """Like `find`, but also search all of a JSON file, whose writer may leave out a key whose value is null."""
        if (found := self.find(name)) or not self.table.has_optional_keys:
            return found
        labels = getattr(self.table, "ids", self.table)
        with self.source.naming_errors():
            return name if isinstance(labels, JsonTable) and labels.has_key(name) else None

    def first_of(self, names: Sequence[str]) -> str | None:
        """Return the first of these names that the file has."""
        at_start = next((name for name in names if self.find(name)), None)
        return at_start or next((name for name in names[:1] if self.find_anywhere(name)), None)

    def roles(self, carried: Sequence[str], usual: Roles | None, needs_ids: bool) -> Roles:
        """`usual` are the roles in the file that was looked at first. Without `needs_ids`, the domain is optional."""
        notes: list[str] = []
        id_column = self._column(self.settings.id) or Constant(None)
        if isinstance(id_column, Constant) and needs_ids:
            raise self.missing(self.settings.id, "Set columns.id to one of these.")
        as_domain = [name for name in carried if name.casefold() == self.settings.domain.casefold()]
        extra = {name: self._carried(name, needs_ids) for name in carried if name not in as_domain}
        domain = self._domain(list(extra), usual, notes) if needs_ids or as_domain else Constant(None)
        domain_source = domain or self._name_as_domain(notes)
        extra |= dict.fromkeys(as_domain, domain_source)
        name = self.settings.vector
        if not self.vector(name):
            taken = [id_column, domain_source, *extra.values()]
            name = usual.vector_name if usual and self.vector(usual.vector_name) else self._only_vector(taken, notes)
        return Roles(id_column, domain_source, domain is None, self._checked(self.vector(name)), name, extra, notes)

    def vector(self, name: str) -> list[str]:
        """Return the column with this name, or the numbered columns that begin with it, or nothing."""
        column = self._column(name) if name else None
        return [column] if column else self._runs.get(name.casefold().rstrip("-_. "), [])

    def has_vectors(self) -> bool:
        return bool(self.vector(self.settings.vector) or self._candidates)

    def has_only_vectors(self) -> bool:
        """Return whether the file is a matrix, whose ids must be in another file. A saved row number does not count."""
        if not self.names or self._column(self.settings.id):
            return False
        in_vectors = {column for candidate in self._candidates for column in self.vector(candidate.name)}
        others = [name for name in self.names if name not in in_vectors]
        if not in_vectors or not others:
            return bool(in_vectors)
        if others != self.names[:1] or not SAVED_INDEX.fullmatch(others[0]):
            return False
        return counts_up(list(map(str, vector_columns.first_values(self.table, others)[others[0]])))

    def missing(self, name: str, advice: str) -> InputError:
        """Return the error for a column that the file lacks."""
        if name == self.settings.id and not (self.file.id_table or self.file.is_block) and self.has_only_vectors():
            stem = self.file.stem
            return InputError(
                f"{self.where} holds vectors and no ids. Put a table with one row for each vector beside it, such as "
                f"{stem}_ids.csv, or a list with one id on each line, such as {stem}_ids.txt."
            )
        by_position = f", or name the columns by position, as in --set 'header=[{self.example_header}]'"
        header_advice = f"Add a header{by_position if self.example_header else ''}."
        if self.table.lacks_header:
            return InputError(f'Column "{name}" is not in {self.where}, whose first line holds values. {header_advice}')
        if self.table.may_lack_header:
            advice += f" If they are values, the first line is not a header. {header_advice}"
        spans = {run[0]: f"{run[0]} to {run[-1]}" for run in self._runs.values() if len(run) > 2}
        hidden = {column for run in self._runs.values() if len(run) > 2 for column in run[1:]}
        columns = [spans.get(column, column[:60]) for column in self.names if column not in hidden]
        found = listing([*columns, *self.file.partitions, *self._inner], 30)
        if (outer := name.partition(".")[0]) in self.names and not any(key.startswith(outer) for key in self._inner):
            advice = f'"{outer}" holds text or a map, not nested keys. Save the key as a column of its own.'
        indexes = (self.table.schema.pandas_metadata or {}).get("index_columns", [])
        if any(isinstance(index, dict) and index.get("name") == name for index in indexes):
            advice = "It is an index that pandas left out of the columns. Save the table after reset_index()."
        if any("\0" in column for column in self.names):
            advice = "The zero bytes suggest UTF-16, which --set encoding=utf-16-le reads."
        return InputError(f'Column "{name}" is not in {self.where}. Found: {found}. {advice}')

    def _column(self, name: str) -> str | None:
        return self._match(name, self.names) or self._match(nested.normalised(name), list(self._inner))

    def _match(self, name: str, names: Sequence[str]) -> str | None:
        same = [other for other in names if other == name]
        same = same or [other for other in names if other.strip().casefold() == name.casefold()]
        if len(same) > 1:
            raise InputError(f'{self.where} has {len(same)} columns that could be "{name}": {listing(same)}. Keep one.')
        return next(iter(same), None)

    def _carried(self, name: str, needs_ids: bool) -> str | Constant:
        found = self.find(name)
        if found is None and not self.table.has_optional_keys:
            raise self.missing_carried(name, needs_ids)
        return found or name

    def missing_carried(self, name: str, needs_ids: bool) -> InputError:
        return self.missing(
            name, "Check keep, filters, display and columns.weight." if needs_ids else "Name one of these."
        )

    def _domain(self, carried: Sequence[str], usual: Roles | None, notes: list[str]) -> str | Constant | None:
        """Return None if the file's name has to stand in."""
        domain = self.find(self.settings.domain) or self._lone_partition(carried, notes)
        if usual and usual.domain_is_name != (domain is None):
            has, others = ("has no", "have one") if domain is None else ("has a", "have none, and go by their names")
            raise InputError(
                f'{self.where} {has} column or partition "{self.settings.domain}", but other files {others}. '
                "Give it to all files or to none."
            )
        return domain

    def _lone_partition(self, carried: Sequence[str], notes: list[str]) -> Constant | None:
        """Partitions above the input's own folder are the same for every file, and do not count."""
        taken = {name.casefold() for name in carried}
        depth = sum("=" in part for part in self.file.name.split("/")[:-1]) * (not self.file.fragment)
        below = [key for key in list(self.file.partitions)[::-1][:depth] if key.casefold() not in taken]
        if not below:
            return None
        if len(below) > 1 or self.settings.domain != DEFAULTS.domain:
            raise self.missing(self.settings.domain, "Set columns.domain to one of these.")
        notes.append(f'There is no column "{self.settings.domain}", so the partition {below[0]} gives the domain.')
        return Constant(self.file.partitions[below[0]])

    def _name_as_domain(self, notes: list[str]) -> Constant:
        if self.file.is_block:
            raise self.missing(self.settings.domain, "Set columns.domain to one of these.")
        is_misspelt = self.settings.domain != DEFAULTS.domain and (len(self.names) > 2 or self._inner)
        if is_misspelt or _PIECE_OF_A_TABLE.fullmatch(self.file.stem):
            raise self.missing(
                self.settings.domain,
                "Set columns.domain to one of these, or leave it and name each file for its domain.",
            )
        notes.append(f'There is no column "{self.settings.domain}", so each file\'s name gives the domain.')
        return Constant(self.file.stem)

    def _only_vector(self, taken: Sequence[str | Constant], notes: list[str]) -> str:
        candidates = [option for option in self._candidates if set(taken).isdisjoint(self.vector(option.name))]
        name = vector_columns.choose(candidates) if self.settings.vector == DEFAULTS.vector else None
        if name is None:
            options = listing(f'"{option.name}"' for option in candidates)
            could_be = f" These could be vectors: {options}." if candidates else ""
            raise self.missing(
                self.settings.vector,
                f"Set columns.vector to one of these, or to what numbered columns begin with.{could_be}",
            )
        first, *others = self.vector(name)
        if not SAVED_INDEX.fullmatch(first):
            span = f'columns "{first}" to "{others[-1]}"' if others else f'column "{first}"'
            notes.append(f'There is no column "{self.settings.vector}", so the vector is read from {span}.')
        return name

    def _checked(self, vector: list[str]) -> list[str]:
        name = vector[0]
        kind = stored_type(self.table.schema.field(name).type if name in self.names else self._inner[name])
        if len(vector) > 1 or is_text(kind) or pa.types.is_null(kind):
            return vector
        if is_bytes(kind):
            if self.source.settings.vector_dtype is None:
                raise InputError(f'Column "{name}" in {self.where} holds bytes. {vector_columns.PACKED_ADVICE}')
            return vector
        if (item := list_item(kind)) is not None and (is_number(item) or is_text(item) or pa.types.is_null(item)):
            return vector
        inside = [option.name for option in self._candidates if option.name.startswith((f"{name}.", f"{name}["))]
        advice = f"Name a key inside it: --set 'columns.vector={inside[0]}'." if inside else "Check columns.vector."
        found = "nested keys" if inside else kind
        raise InputError(f'Column "{name}" in {self.where} should hold lists of numbers. Found {found}. {advice}')

    @cached_property
    def _inner(self) -> dict[str, pa.DataType]:
        return nested.inner_types(self.table.schema)

    @cached_property
    def _runs(self) -> dict[str, list[str]]:
        return vector_columns.numbered_runs(self.table, {self.settings.id.casefold(), self.settings.domain.casefold()})

    @cached_property
    def _candidates(self) -> list[vector_columns.Candidate]:
        with self.source.naming_errors():
            return vector_columns.candidates(self.table, self._runs, self._inner)


def column_of(chunk: Chunk, column: str | Constant) -> pa.ChunkedArray:
    if isinstance(column, Constant):
        return pa.chunked_array([pa.repeat(pa.scalar(column.value, pa.string()), len(chunk.numbers))])
    return chunk.table[column]
