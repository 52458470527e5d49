"""Which of a file's columns is the id, the domain and the vector."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ucan_dist.config import Columns
from ucan_dist.errors import InputError, listing
from ucan_dist.store.input.files import InputFile
from ucan_dist.store.input.vectors import is_number, is_text, list_item

_PIECE_OF_A_TABLE = re.compile(
    r"(part|chunk|shard|data|batch|train|output)[-_.]?\d.*|\d{5,}[-_].*|.*[0-9a-f]{8}-?[0-9a-f]{4}.*", re.IGNORECASE
)
_VECTOR_CELL = re.compile(
    r"(array|tensor)?[\[{(\s]*(np\.float\d+\()?[-+]?\.?\d[\d.,eE+-]*\)?[,;\s]+(np\.float\d+\()?[-+]?\.?\d[-+\d\s.,;eE()\]}npfloatdy=]*"
)


@dataclass(frozen=True)
class Constant:
    """A value that the file's path or name gives for all of its rows."""

    value: str | None


@dataclass(frozen=True)
class Roles:
    id: str
    domain: str | Constant
    vector: list[str]
    """One column, or numbered ones in their order."""
    carried: dict[str, str | Constant]
    guesses: list[str]
    """What was assumed, to tell the user."""

    def needed(self, vectors: bool) -> list[str]:
        names = [self.id, self.domain, *self.carried.values(), *(self.vector if vectors else [])]
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def assign_roles(
    schema: pa.Schema,
    file: InputFile,
    where: str,
    columns: Columns,
    carried: Sequence[str],
    peek: Callable[[], pa.Table],
) -> Roles:
    """`peek` gives the file's first rows."""
    numbered, guesses = _numbered(schema), []
    shown = [name for name in schema.names if not any(name in group[1:-1] for group in numbered.values())]

    def missing(name: str, advice: str) -> InputError:
        return InputError(
            f'Column "{name}" is not in {where}. Found: {listing([*shown, *file.partitions], 30)}. {advice}'
        )

    def find(name: str) -> str | Constant | None:
        column, key = _match(name, schema.names, where), _match(name, list(file.partitions), where)
        return column or (Constant(file.partitions[key]) if key else None)

    id_column = _match(columns.id, schema.names, where)
    if id_column is None:
        raise missing(columns.id, "Set columns.id to one of these.")

    extra = {name: find(name) or (name if file.format == "jsonl" else None) for name in carried}
    for name, found in extra.items():
        if found is None:
            raise missing(name, "Check keep, filters and columns.weight.")

    domain = find(columns.domain)
    if domain is None:
        below = [
            key for key in file.partitions if re.search(f"(^|/){re.escape(key)}=", file.name) and key not in carried
        ]
        if (
            columns.domain != Columns().domain
            or len(below) > 1
            or (not below and _PIECE_OF_A_TABLE.fullmatch(file.stem))
        ):
            raise missing(columns.domain, "Set columns.domain to one of these.")
        domain = Constant(file.partitions[below[0]] if below else file.stem)
        source = f"the partition {below[0]}" if below else "each file's name"
        guesses.append(f'There is no column "{columns.domain}", so {source} gives the domain.')

    named = _match(columns.vector, schema.names, where)
    vector = [named] if named else numbered.get(columns.vector.casefold().rstrip("_"))
    if vector is None:
        taken = {id_column, domain, *extra.values()}
        options = [[name] for name in _vector_columns(schema, peek) if name not in taken]
        options += [group for group in numbered.values() if taken.isdisjoint(group)]
        if columns.vector != Columns().vector or len(options) != 1:
            raise missing(columns.vector, "Set columns.vector to one of these, or to what numbered columns begin with.")
        vector = options[0]
        span = f'column "{vector[0]}"' if len(vector) == 1 else f'columns "{vector[0]}" to "{vector[-1]}"'
        guesses.append(f'There is no column "{columns.vector}", so the vector is read from {span}.')
    kind = schema.field(vector[0]).type
    item = list_item(kind) or (kind.value_type if pa.types.is_dictionary(kind) else kind)
    if not (is_text(item) or pa.types.is_null(item) or (is_number(item) and (item != kind or len(vector) > 1))):
        raise InputError(f'Column "{vector[0]}" in {where} should hold lists of numbers. Found {kind}.')
    return Roles(id_column, domain, vector, {name: found for name, found in extra.items() if found}, guesses)


def _match(name: str, names: Sequence[str], where: str) -> str | None:
    same = [one for one in names if one == name] or [one for one in names if one.strip().casefold() == name.casefold()]
    if len(same) > 1:
        raise InputError(f'{where} has {len(same)} columns that could be "{name}": {listing(same)}. Keep one.')
    return next(iter(same), None)


def _numbered(schema: pa.Schema) -> dict[str, list[str]]:
    """Runs of columns such as v0, v1, v2, by what they begin with."""
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for one in schema:
        parts = re.fullmatch(r"(.*?)[-_. \[]*(\d+)\]?", one.name)
        if parts and (is_number(one.type) or is_text(one.type)):
            groups[parts[1].casefold()].append((int(parts[2]), one.name))
    return {
        prefix: [name for _, name in sorted(group)]
        for prefix, group in groups.items()
        if len(group) > 1
        and min(group)[0] <= 1
        and sorted(number - min(group)[0] for number, _ in group) == list(range(len(group)))
    }


def _vector_columns(schema: pa.Schema, peek: Callable[[], pa.Table]) -> list[str]:
    names = [one.name for one in schema if is_number(list_item(one.type) or pa.null())]
    if any(is_text(one.type) for one in schema):
        first = peek()
        for name in (one.name for one in first.schema if is_text(one.type)):
            cells = [cell for cell in first[name][:20].to_pylist() if cell]
            if 2 * sum(
                bool(_VECTOR_CELL.fullmatch(cell)) and not re.fullmatch(r"-?\d+,\d+(e.*)?", cell, re.IGNORECASE)
                for cell in cells
            ) > len(cells):
                names.append(name)
    return names
