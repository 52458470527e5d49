"""The verb `ucan audit`, which finds the rows of a release whose label is probably wrong."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from ucan_dist import api
from ucan_dist.cli.options import Verbs, verb
from ucan_dist.cores import wait_without_spinning
from ucan_dist.terminal import printable, table

if TYPE_CHECKING:
    import pyarrow as pa


SHOWN_ROWS = 50
"""The rows of the printed table, unless `--limit` is given. That is about one screen."""


def add(verbs: Verbs) -> None:
    """Add the verb to the command."""
    summary = "find the rows whose label is probably wrong"
    audit = verb(verbs, "audit", _audit, summary, "output", "--release", "--set", "--json")
    audit.add_argument(
        "--label", required=True, metavar="COLUMN", help="the label to check: a kept or filter column of the release"
    )
    audit.add_argument("-k", help="flag a row if its label is not among the k likeliest (default: 5)")
    audit.add_argument(
        "--series",
        action="append",
        metavar="COLUMN",
        help="a column with a time series for each row, as further evidence; may be repeated",
    )
    audit.add_argument(
        "--series-table", metavar="URI", help="the table that has the series (default: the release's input)"
    )
    audit.add_argument(
        "--limit",
        metavar="N",
        help=f"give only the N most suspicious rows (default: {SHOWN_ROWS} in the printed table, and otherwise all)",
    )
    audit.add_argument("--to", metavar="URI", help="also write the flagged rows to this new Parquet file")


def _audit(options: Namespace) -> None:
    wait_without_spinning()
    from ucan_dist.apps.audit import audit
    from ucan_dist.apps.audit.saving import json_pieces, new_file
    from ucan_dist.apps.audit.settings import AuditSettings
    from ucan_dist.progress import Progress

    flags = {name: getattr(options, name) for name in ("label", "k", "series", "series_table", "limit")}
    settings = AuditSettings.read(None, options.set, **flags)
    release = api.load(options.output, options.release)
    save = new_file(options.to) if options.to else None
    limit = settings.limit or (None if options.json or options.to else SHOWN_ROWS)
    findings = audit(release, progress=Progress().note, limit=limit, **settings.model_dump(exclude={"limit"}))
    if save:
        save(findings.suspects)
    if options.json:
        sys.stdout.writelines(json_pieces(findings.suspects))
        sys.stdout.flush()
    elif findings.flagged:
        shown = findings.suspects[: settings.limit or SHOWN_ROWS]
        _print_table(shown)
        if len(shown) < findings.flagged:
            _print_note(
                f"The table has only the {len(shown):,} most suspicious of the flagged rows. "
                "To get all, use --json or --to without --limit."
            )
    for line in findings.summary():
        _print_note(line)


def _print_note(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _print_table(suspects: "pa.Table") -> None:
    rows = [
        [row["id"], row["domain"], row["reported"], f"{row['probability']:.1e}", ", ".join(row["likely"])]
        for row in suspects.to_pylist()
    ]
    print(table(["id", "domain", "reported", "probability", "likely"], rows, right=["probability"]), flush=True)
