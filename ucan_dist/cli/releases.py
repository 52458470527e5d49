"""`ucan report` and `ucan releases`."""

import json
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from ucan_dist.cli.options import Verbs, verb
from ucan_dist.report.text import render, table

if TYPE_CHECKING:
    from ucan_dist.store.output import Output


def add(verbs: Verbs) -> None:
    verb(verbs, "report", _report, "show each domain's verdict and figures", "output", "--release", "--json")

    summary = "list the releases, switch to one, or remove old ones"
    releases = verb(verbs, "releases", _releases, summary, "output", "--json")
    releases.add_argument("--use", metavar="RELEASE", help="make this release the current one")
    releases.add_argument("--keep-newest", type=int, metavar="N", help="remove older ones, but never the current one")


def open_output(uri: str) -> "Output":
    from ucan_dist.store.folder import check_reachable
    from ucan_dist.store.output import Output

    check_reachable(uri)
    return Output(uri)


def _report(options: Namespace) -> None:
    report = open_output(options.output).report(options.release)
    print(report.model_dump_json(indent=1) if options.json else render(report, full=True))


def _releases(options: Namespace) -> None:
    from ucan_dist.store.cleanup import keep_newest
    from ucan_dist.store.history import Entry, history

    output = open_output(options.output)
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
