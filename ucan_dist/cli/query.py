"""The verbs that query a release: `ucan search`, `ucan recommend` and `ucan export`."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucan_dist import api
from ucan_dist.cli.options import Verbs, verb
from ucan_dist.errors import InputError, shortened
from ucan_dist.terminal import printable, table

if TYPE_CHECKING:
    from ucan_dist.release.query.answer import Answer
    from ucan_dist.release.query.opened import Release


def add(verbs: Verbs) -> None:
    """Add the three verbs to the command."""
    shared = ("output", "--within", "--where", "--release", "--expect-release", "--expect-space")
    summary = "find the rows of a domain that are most similar to a given row"
    search = verb(verbs, "search", _search, summary, *shared, "--json")
    search.add_argument("id", metavar="ID", help="the id of the row to search from").required = False
    search.add_argument(
        "--vector", metavar="JSON", help="a raw vector to search from in place of ID, such as [0.1,-2]; - reads stdin"
    )
    search.add_argument("--domain", help="the domain of the vector, or of the row if several domains have its id")
    search.add_argument(
        "--vector-release",
        metavar="NAME",
        help="a release whose input came from the vector's embedding model (default: the one that is searched)",
    )

    summary = "recommend rows of a domain from a customer's history"
    recommend = verb(verbs, "recommend", _recommend, summary, *shared, "--json")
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
    recommend.add_argument("--skip-unknown", action="store_true", help="ignore ids that are not in the release")

    summary = "search from every row of a domain, and write the hits as Parquet"
    export = verb(verbs, "export", _export, summary, *shared, "--address")
    export.add_argument(
        "--from", dest="source", required=True, metavar="DOMAIN", help="the domain whose rows are the queries"
    )
    export.add_argument("--to", required=True, metavar="URI", help="an empty folder to write the files to")

    for parser, default_k in ((search, 10), (recommend, 15), (export, 10)):
        parser.add_argument("-k", type=int, default=default_k, help=f"the number of hits (default: {default_k})")


def _open(options: Namespace) -> "Release":
    return api.load(
        options.output, options.release, expect_release=options.expect_release, expect_space=options.expect_space
    )


def _search(options: Namespace) -> None:
    if (options.id is None) == (options.vector is None):
        raise InputError("Give either an ID or --vector to search from.")
    if options.vector is None and options.vector_release is not None:
        raise InputError("--vector-release goes with --vector. To search an earlier release by id, give --release.")
    if options.vector is not None and options.domain is None:
        raise InputError("Give the domain of the vector with --domain.")
    release, where = _open(options), _filters(options.where)
    if options.vector is None:
        answer = release.answer_ids([options.id], options.within, options.k, where, options.domain)
    else:
        vectors = [_parse_vector(sys.stdin.read() if options.vector == "-" else options.vector)]
        answer = release.answer_vectors(
            vectors, options.domain, options.within, options.k, where, options.vector_release
        )
    _print_hits(answer, options)


def _parse_vector(text: str) -> list[float]:
    """Return the numbers in `text`, which commas or spaces separate, with or without brackets around them."""
    try:
        return [float(number) for number in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InputError(f'--vector takes numbers, as in [0.1,-2]. Found "{shortened(text.strip())}".') from None


def _recommend(options: Namespace) -> None:
    release = _open(options)
    where = _filters(options.where)
    weights = [options.weights] if options.weights else None
    answer = release.answer_histories(
        [options.ids], options.within, options.k, where, options.domain, weights, options.taste, options.skip_unknown
    )
    if not release.weight and options.taste is None:
        print(
            "These hits are ranked by the history alone, since the release has no popularity column. "
            "To blend in popularity, build it with `ucan run --weight COLUMN`.",
            file=sys.stderr,
        )
    _print_hits(answer, options)


def _export(options: Namespace) -> None:
    from ucan_dist.pipeline.export import export

    release = _open(options)
    export(release, options.source, options.within, options.to, options.k, _filters(options.where), options.address)
    _print_warnings(release.warnings_for([options.source, options.within]))
    print(printable(options.to))


def _print_warnings(warnings: Sequence[Warning]) -> None:
    for warning in warnings:
        print(printable(str(warning)), file=sys.stderr)


def _print_hits(answer: "Answer", options: Namespace) -> None:
    _print_warnings(answer.warnings())
    hits = answer.hits(options.within)
    if options.where and not hits:
        filters = shortened(" ".join(options.where))
        print(printable(f"No other row of {options.within} matches the filter {filters}."), file=sys.stderr)
    if options.json:
        print(json.dumps([hit._asdict() for hit in hits]))
    else:
        print(table(["id", "domain", "score"], [[hit.id, hit.domain, f"{hit.score:.4f}"] for hit in hits]))


def _filters(assignments: Sequence[str] | None) -> dict[str, list[str]]:
    """Return the values that the `--where` flags allow for each column. A row may have any one of a column's values."""
    filters: dict[str, list[str]] = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f'--where takes COLUMN=VALUE. Found "{shortened(assignment)}".')
        filters.setdefault(name, []).append(value)
    return filters
