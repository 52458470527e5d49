"""`ucan report` and `ucan releases`."""

import json
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from ucan_dist.cli.options import Verbs, verb
from ucan_dist.errors import InputError, first_line
from ucan_dist.report.text import printable, render, table

if TYPE_CHECKING:
    from ucan_dist.store.output import Output


def add(verbs: Verbs) -> None:
    report = verb(verbs, "report", _report, "show each domain's verdict and figures", "output", "--release", "--json")
    report.add_argument("--html", metavar="FILE", help="save the report's page, with its pictures, as this file or URI")

    summary = "list the releases, switch to one, or remove old ones"
    releases = verb(verbs, "releases", _releases, summary, "output", "--json")
    releases.add_argument("--use", metavar="RELEASE", help="make this release the current one")
    releases.add_argument("--keep-newest", type=int, metavar="N", help="remove older ones, but never the current one")


def _report(options: Namespace) -> None:
    from ucan_dist.store.output import Output

    output = Output.reached(options.output)
    report = output.report(options.release)
    if options.html is not None:
        _save_page(output, report.release, options.html)
    if options.json:
        print(report.model_dump_json(indent=1))
    elif options.html is None:
        print(render(report, full=True))


def _save_page(output: "Output", release: str, file: str) -> None:
    from ucan_dist.report.page import page_of
    from ucan_dist.store.folder import Folder

    if not file.lower().endswith((".html", ".htm")):  # so that a slip cannot overwrite data
        raise InputError(f'--html takes a file whose name ends in .html. Found "{file}".')
    page, place = page_of(output, release), Folder.at(file)
    try:
        place.write("", page)
    except OSError as error:
        raise InputError(f"Cannot write {place.uri()}: {first_line(error)}") from None
    print(f"Saved the page of release {release} as {printable(place.uri())}", file=sys.stderr)


def _releases(options: Namespace) -> None:
    from ucan_dist.store.cleanup import keep_newest
    from ucan_dist.store.history import Entry, history
    from ucan_dist.store.output import Output

    output = Output.reached(options.output)
    if options.use is not None:
        output.use(options.use)
    if options.keep_newest is not None:
        for name in keep_newest(output, options.keep_newest):
            print(f"Removed {name}", file=sys.stderr)
    entries = history(output)
    if options.json:
        print(json.dumps([entry._asdict() for entry in entries]))
    else:
        rows = [[name, state, *("" if n is None else f"{n:,}" for n in counts)] for name, state, *counts in entries]
        print(table(Entry._fields, rows, right=("rows", "domains", "failed")))
