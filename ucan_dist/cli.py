"""The `ucan` command: parse, call, print, and give the exit code."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from ucan_dist import api
from ucan_dist.config import read_config
from ucan_dist.errors import InputError, debugging, explained
from ucan_dist.report.text import printable, render, table

if TYPE_CHECKING:
    from ucan_dist.store.output import Output


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.act(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has what it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from what was finished.", file=sys.stderr)
        return 130
    except Exception as error:
        if debugging():
            raise
        known = explained(error)
        print(f"Error: {printable(str(known))}", file=sys.stderr)
        return known.exit_code
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ucan",
        description="Remove a nuisance feature, such as city or language, from embeddings, and search across it.",
        epilog="Exit codes: 0 done, 1 the run failed, 2 bad input or settings, 3 built but not published.",
    )
    parser.add_argument("--version", action="version", version=f"ucan-dist {metadata.version('ucan-dist')}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def verb(
        name: str, act: Callable[[argparse.Namespace], None], summary: str, output: bool = True
    ) -> argparse.ArgumentParser:
        one = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        one.set_defaults(act=act)
        if output:
            one.add_argument("output", metavar="OUTPUT", help="the output folder or URI of a run")
        return one

    demo = verb("demo", _demo, "take made-up cities through the whole pipeline", output=False)
    demo.add_argument(
        "folder", nargs="?", default="ucan-demo", metavar="DIR", help="where to write (default: ucan-demo)"
    )

    run = verb("run", _run, "align and index the input, and publish the release", output=False)
    run.add_argument("config", nargs="?", metavar="CONFIG.yaml")
    run.add_argument("--input", metavar="URI", help="a file, folder or glob")
    run.add_argument("--output", metavar="URI")
    run.add_argument(
        "--keep", action="append", metavar="COLUMN", help="a label whose meaning should survive; may be repeated"
    )
    run.add_argument("--dry-run", action="store_true", help="print the plan and its rough cost, and write nothing")
    run.add_argument("--fresh", action="store_true", help="redo work that earlier runs have finished")

    search = verb("search", _search, "find the rows of a domain that are most like a given row")
    search.add_argument("id", metavar="ID")
    search.add_argument("--domain", help="the row's own domain, if several have the id")
    export = verb("export", _export, "write the top k in one domain for every row of another, as Parquet")
    export.add_argument("--from", dest="source", required=True, metavar="DOMAIN")
    export.add_argument("--to", required=True, metavar="URI", help="an empty folder")
    report = verb("report", _report, "show each domain's verdict and figures")
    releases = verb("releases", _releases, "list the releases, switch to one, or remove old ones")
    releases.add_argument("--use", metavar="RELEASE", help="make this release the current one")
    releases.add_argument("--keep-newest", type=int, metavar="N", help="remove older ones, but never the current one")

    for one in (search, export):
        one.add_argument("--within", required=True, metavar="DOMAIN", help="the domain to search in")
        one.add_argument("-k", type=int, default=10, help="how many hits (default: 10)")
        one.add_argument(
            "--where", action="append", default=[], metavar="COLUMN=VALUE", help="keep only such hits; may be repeated"
        )
    for one in (demo, run):
        one.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, such as align.alpha=[3,30]"
        )
    for one in (demo, run, export):
        one.add_argument("--address", help="a Ray cluster (default: RAY_ADDRESS, or else an embedded Ray)")
    for one in (search, export, report):
        one.add_argument("--release", help="a release other than the current one")
    for one in (search, report, releases):
        one.add_argument("--json", action="store_true")
    return parser


def _run(options: argparse.Namespace) -> None:
    config = read_config(options.config, options.set, input=options.input, output=options.output, keep=options.keep)
    if options.dry_run:
        from ucan_dist.pipeline.dry_run import dry_run

        print("\n".join(f"{name:<9}{printable(text)}".rstrip() for name, text in dry_run(config).items()))
    else:
        from ucan_dist.pipeline.run import run_pipeline

        name = run_pipeline(config, options.address, options.fresh)
        print(render(_output(config.output).report(name)))


def _search(options: argparse.Namespace) -> None:
    release = api.load(options.output, options.release)
    hits = release.search(options.id, options.within, options.k, _filters(options.where), options.domain)
    if release.report.domains[options.within].verdict == "failed":
        print(f"The alignment of {printable(options.within)} failed its test. See `ucan report`.", file=sys.stderr)
    if options.json:
        print(json.dumps([hit._asdict() for hit in hits]))
    else:
        print(table(["id", "domain", "score"], [[hit.id, hit.domain, f"{hit.score:.4f}"] for hit in hits]))


def _export(options: argparse.Namespace) -> None:
    from ucan_dist.pipeline.export import export

    release = api.load(options.output, options.release)
    export(release, options.source, options.within, options.to, options.k, _filters(options.where), options.address)
    print(printable(options.to))


def _report(options: argparse.Namespace) -> None:
    report = _output(options.output).report(options.release)
    print(report.model_dump_json(indent=1) if options.json else render(report, full=True))


def _releases(options: argparse.Namespace) -> None:
    from ucan_dist.store.cleanup import keep_newest
    from ucan_dist.store.history import Entry, history

    output = _output(options.output)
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


def _demo(options: argparse.Namespace) -> None:
    from ucan_dist.demo import show_search, write_cities

    folder = Path(options.folder)
    config = read_config(None, options.set, input=write_cities(folder), output=folder / "out", keep="category")
    release = api.run(config, address=options.address)
    print(render(release.report), show_search(release, config.output), sep="\n\n")


def _output(uri: str) -> "Output":
    from ucan_dist.store.folder import check_reachable
    from ucan_dist.store.output import Output

    check_reachable(uri)
    return Output(uri)


def _filters(assignments: Sequence[str]) -> dict[str, list[str]]:
    """Several values for one column mean any of them."""
    filters: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f'--where takes COLUMN=VALUE. Found "{assignment}".')
        filters.setdefault(name, []).append(value)
    return filters
