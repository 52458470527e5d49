"""The verbs that query a release: `ucan search`, `ucan recommend`, `ucan get` and `ucan export`."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ucan_dist import api
from ucan_dist.cli.options import Verbs, verb
from ucan_dist.cli.where import parse_conditions
from ucan_dist.errors import InputError, counted, listing, shortened
from ucan_dist.terminal import printable, table

if TYPE_CHECKING:
    from ucan_dist.release.query.answer import Answer
    from ucan_dist.release.query.opened import Release
    from ucan_dist.release.query.spec import QuerySpec

MAX_CELL_CHARACTERS = 60
"""A longer field is cut short in a table, so that one description does not push the other columns off the screen."""


def add(verbs: Verbs) -> None:
    """Add the four verbs to the command."""
    reading = ("output", "--fields", "--release", "--expect-release", "--expect-space")
    shared = (*reading, "--within", "--where", "--exclude")
    summary = "find the rows that are most similar to a given row"
    search = verb(verbs, "search", _search, summary, *shared, "--skip-unknown", "--json")
    ids = search.add_argument("ids", nargs="+", metavar="ID", help="the row to search from; each gets its own hits")
    ids.required = False
    search.add_argument(
        "--vector", metavar="JSON", help="a raw vector to search from in place of ID, such as [0.1,-2]; - reads stdin"
    )
    search.add_argument("--domain", help="the domain of the vector, or of the row if several domains have its id")
    search.add_argument(
        "--vector-release",
        metavar="NAME",
        help="a release whose input came from the vector's embedding model (default: the one that is searched)",
    )

    summary = "recommend rows from a customer's history"
    recommend = verb(verbs, "recommend", _recommend, summary, *shared, "--skip-unknown", "--json")
    recommend.add_argument("ids", nargs="+", metavar="ID", help="the ids of the rows that the customer visited")
    recommend.add_argument("--domain", help="the domain of those rows; needed only if several domains have the ids")
    recommend.add_argument(
        "--weights",
        nargs="+",
        type=float,
        metavar="W",
        help="one number for each ID, which says how much it counts (default: all the same)",
    )
    recommend.add_argument(
        "--taste", type=float, help="how much the history counts against popularity; with inf, popularity is ignored"
    )

    summary = "print the aligned vectors and stored columns of rows"
    get = verb(verbs, "get", _get, summary, *reading, "--skip-unknown", "--json")
    get.add_argument("ids", nargs="+", metavar="ID", help="the ids of the rows")
    get.add_argument("--domain", help="the domain of those rows; needed only if several domains have the ids")

    summary = "search from every row of a domain, and write the hits as Parquet"
    export = verb(verbs, "export", _export, summary, *shared, "--address")
    export.add_argument(
        "--from", dest="domain", required=True, metavar="DOMAIN", help="the domain whose rows are the queries"
    )
    export.add_argument("--to", required=True, metavar="URI", help="an empty folder to write the files to")

    for parser in (search, recommend, get):
        parser.set_defaults(is_quick=True)
    for parser, default_k in ((search, 10), (recommend, 15), (export, 10)):
        parser.add_argument("-k", type=int, default=default_k, help=f"the number of hits (default: {default_k})")


def _open(options: Namespace) -> "Release":
    return api.load(
        options.output, options.release, expect_release=options.expect_release, expect_space=options.expect_space
    )


def _search(options: Namespace) -> None:
    if (options.ids is None) == (options.vector is None):
        is_swallowed = options.ids is None and (options.fields or options.exclude)
        advice = " Put it before --fields and --exclude, which take every word that follows." if is_swallowed else ""
        raise InputError(f"Give either an ID or --vector to search from.{advice}")
    if options.vector is None and options.vector_release is not None:
        raise InputError("--vector-release goes with --vector. To search an earlier release by id, give --release.")
    if options.vector is not None and options.domain is None:
        raise InputError("Give the domain of the vector with --domain.")
    release = _open(options)
    spec = _spec(release, options, _fields(release, options))._replace(skip_unknown=options.skip_unknown)
    if options.vector is None:
        answer = release.answer_ids(options.ids, spec)
        _print_skipped([options.ids[position] for position in answer.skipped])
    else:
        vectors = [_parse_vector(sys.stdin.read() if options.vector == "-" else options.vector)]
        answer = release.answer_vectors(vectors, spec, options.vector_release)
    _print_hits(answer, spec, options)


def _parse_vector(text: str) -> list[float]:
    """Return the numbers in `text`, which commas or spaces separate, with or without brackets around them."""
    try:
        return [float(number) for number in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InputError(f'--vector takes numbers, as in [0.1,-2]. Found "{shortened(text.strip())}".') from None


def _recommend(options: Namespace) -> None:
    release = _open(options)
    spec = _spec(release, options, _fields(release, options))._replace(skip_unknown=options.skip_unknown)
    answer = release.answer_histories([options.ids], spec, options.weights and [options.weights], options.taste)
    if options.skip_unknown:
        known = set(release.answer_get(options.ids, options.domain, [], True)["id"].to_pylist())
        _print_skipped([id for id in options.ids if id not in known])
    if not release.weight and options.taste is None:
        print(
            "These hits are ranked by the history alone, since the release has no popularity column. "
            "To blend in popularity, build it with `ucan run --weight COLUMN`.",
            file=sys.stderr,
        )
    _print_hits(answer, spec, options)


def _get(options: Namespace) -> None:
    from ucan_dist.release.query.fields import json_table

    release = _open(options)
    fields = _fields(release, options)
    rows = json_table(release.answer_get(options.ids, options.domain, fields, options.skip_unknown))
    found = {row["id"] for row in rows}
    _print_skipped([id for id in options.ids if id not in found])
    _print_warnings(release.warnings_for(row["domain"] for row in rows))
    if options.json:
        print(json.dumps(rows))
        return
    vectors = [f"[{','.join(f'{value:.6g}' for value in row['vector'])}]" for row in rows]
    cells = [[row["id"], row["domain"], *_cells(row), vector] for row, vector in zip(rows, vectors, strict=True)]
    print(table(["id", "domain", *fields, "vector"], cells))


def _export(options: Namespace) -> None:
    from ucan_dist.pipeline.export import export

    release = _open(options)
    export(release, options.domain, _spec(release, options, options.fields), options.to, options.address)
    _print_warnings(release.warnings_for([options.domain, *(options.within or release.domains)]))
    print(printable(options.to))


def _spec(release: "Release", options: Namespace, fields: Sequence[str] | None) -> "QuerySpec":
    from ucan_dist.release.query.spec import QuerySpec

    names = set(options.within or ())
    within = names.pop() if len(names) == 1 else names or None
    where = parse_conditions(options.where or (), release.manifest.filters)
    return QuerySpec(within, options.k, where, options.domain, fields, options.exclude)


def _fields(release: "Release", options: Namespace) -> list[str]:
    """Return the columns that were asked for, or for a table by default the display and kept columns."""
    if options.fields is not None or options.json:
        return list(dict.fromkeys(options.fields or ()))
    settings = release.manifest.settings
    return list(dict.fromkeys([*settings.get("display", ()), *settings["keep"]]))


def _print_warnings(warnings: Sequence[Warning]) -> None:
    for warning in warnings:
        print(printable(str(warning)), file=sys.stderr)


def _print_skipped(ids: Sequence[str]) -> None:
    if ids:
        print(printable(f"Skipped {counted(len(ids), 'unknown id')}: {listing(ids)}."), file=sys.stderr)


def _print_hits(answer: "Answer", spec: "QuerySpec", options: Namespace) -> None:
    """Print the hits as one list. If there are several queries, each hit also names the id that it is for."""
    from ucan_dist.index.filters import OPERATOR_ADVICE

    _print_warnings(answer.warnings())
    by_query = answer.json_hits()
    query_column = ["query"] if len(by_query) > 1 else []
    if query_column:
        by_query = [[{"query": id} | hit for hit in hits] for id, hits in zip(options.ids, by_query, strict=True)]
    hits = [hit for hits in by_query for hit in hits]
    if options.where and not hits and len(answer.skipped) < len(by_query):
        place, filters = listing(options.within or ["any domain"]), shortened(" ".join(options.where))
        advice = f" {OPERATOR_ADVICE}" if re.search("<>|=[=<>]", " ".join(options.where)) else ""
        print(printable(f"No other row of {place} matches the filter {filters}.{advice}"), file=sys.stderr)
    if options.json:
        print(json.dumps(hits))
        return
    names = [*query_column, "id", "domain"]
    cells = [[*(hit[name] for name in names), f"{hit['score']:.4f}", *_cells(hit)] for hit in hits]
    print(table([*names, "score", *(spec.fields or ())], cells))


def _cells(row: Mapping[str, Any]) -> list[str]:
    """Return the fields of a hit or a row as text for a table. A missing value is blank."""
    cells = []
    for value in row.get("fields", {}).values():
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        cells.append(text if len(text) <= MAX_CELL_CHARACTERS else f"{text[: MAX_CELL_CHARACTERS - 3]}...")
    return cells
