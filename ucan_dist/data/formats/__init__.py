"""One adapter for each format, and the choice between them. Optional libraries are imported where they are used."""

from collections.abc import Sequence
from dataclasses import replace

from ucan_dist.config import Columns
from ucan_dist.data.formats import arrays, word2vec
from ucan_dist.data.formats.arrow import ArrowTable
from ucan_dist.data.formats.delimited import DelimitedTable, IdLines
from ucan_dist.data.formats.dialect import check_is_matrix, find_dialect
from ucan_dist.data.formats.json_records import JsonTable
from ucan_dist.data.formats.lakehouse import FragmentTable
from ucan_dist.data.formats.paired import PairedTable
from ucan_dist.data.formats.parquet import ParquetTable
from ucan_dist.data.source import Source
from ucan_dist.data.table import Table
from ucan_dist.data.text import head


def open_vectors(source: Source, columns: Columns, carried: Sequence[str], dimension: int) -> Table:
    """Open a file of vectors, joined with its id table if it has one. `dimension` is 0 while it is not known."""
    wanted = [columns.id, columns.domain, columns.vector, *carried]
    table = _open_binary_or_json(source, columns)
    if table is None:
        lines = head(source)
        dialect = find_dialect(lines, wanted, source.settings.header, columns.vector)
        if source.file.format == "csv" or not word2vec.is_word2vec(source, list(lines.values()), dialect):
            table = DelimitedTable(source, dialect, columns.weight)
            if table.lacks_header and dialect.is_numeric:
                check_is_matrix(source.uri, lines, dialect)
        else:
            table = word2vec.TextTable(source, list(lines.values()), columns, dimension)
    if source.file.id_table is None:
        return table
    id_source = replace(source, file=source.file.id_table)
    with id_source.naming_errors():
        return PairedTable(source, table, id_source, open_ids(id_source, columns, wanted), columns.vector)


def open_plain(source: Source, wanted: Sequence[str]) -> Table:
    """Open a table that need not hold vectors, so that any text is taken as delimited."""
    table = _open_binary_or_json(source, Columns())
    return table or DelimitedTable(source, find_dialect(head(source), wanted, source.settings.header))


def open_ids(source: Source, columns: Columns, wanted: Sequence[str]) -> Table:
    """Open the table beside a matrix, which may be a bare list of ids."""
    if table := _open_binary_or_json(source, columns):
        return table
    names = () if columns.vector in source.settings.header else source.settings.header  # or they are the matrix's
    dialect = find_dialect(head(source), wanted, names)
    if dialect.is_named or (source.file.format == "csv" and len(dialect.cells) > 1 and dialect.delimiter != " "):
        return DelimitedTable(source, dialect, columns.weight)
    return IdLines(source, columns.id)


def _open_binary_or_json(source: Source, columns: Columns) -> Table | None:
    """Return None for plain text, whose first lines must say what it holds."""
    match source.file.format:
        case "parquet":
            return ParquetTable(source)
        case "arrow":
            return ArrowTable(source)
        case "json":
            return JsonTable(source, columns)
        case "binary words":
            return word2vec.BinaryTable(source, columns)
        case "npy":
            return arrays.open_npy(source, columns)
        case "npz":
            return arrays.open_npz(source, columns)
        case "h5ad":
            return arrays.open_h5ad(source, columns)
    return FragmentTable(source) if source.file.fragment else None
