"""The verbs that run the pipeline: `ucan demo` on made-up data, and `ucan run` on the user's."""

import contextlib
import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from ucan_dist import api
from ucan_dist.cli.options import Verbs, verb
from ucan_dist.config import Config
from ucan_dist.errors import RESUME_ADVICE, InputError, NotPublished, explained
from ucan_dist.report.text import render
from ucan_dist.terminal import printable


def add(verbs: Verbs) -> None:
    """Add the two verbs to the command."""
    summary = "run the whole pipeline on made-up cities, and show a search"
    demo = verb(verbs, "demo", _demo, summary, "--set", "--address")
    demo.add_argument(
        "folder", nargs="?", default="ucan-demo", metavar="DIR", help="the folder to write to (default: ucan-demo)"
    )
    demo.add_argument("--events", action="store_true", help="only write the made-up events that the tutorial uses")

    summary = "align and index the input vectors, and publish them as a new release"
    run = verb(verbs, "run", _run, summary, "--set", "--address", "--json")
    run.add_argument("config", nargs="?", metavar="CONFIG.yaml", help="a file of settings; the flags override it")
    run.add_argument("--input", metavar="URI", help="the vectors to align: a file, folder or glob")
    run.add_argument("--output", metavar="URI", help="the folder or URI to write releases to")
    run.add_argument(
        "--keep",
        action="append",
        metavar="COLUMN",
        help="a label, such as category, that the alignment should preserve; may be repeated",
    )
    run.add_argument(
        "--display",
        action="append",
        metavar="COLUMN",
        help="a column, such as a name, to store only for showing with hits; may be repeated",
    )
    run.add_argument(
        "--match", metavar="COLUMN", help="a column, such as id, whose equal values are the same thing in two domains"
    )
    run.add_argument("--pairs", metavar="URI", help="a table of ids that are the same thing in two domains")
    run.add_argument("--weight", metavar="COLUMN", help="a column of popularity, for recommendations to blend in")
    run.add_argument(
        "--visits", metavar="URI", help="a table of which user visited which row, to fit recommendations to"
    )
    run.add_argument("--queries", metavar="URI", help="a table of queries and their right answers, to test search on")
    run.add_argument("--dry-run", action="store_true", help="print the plan and its rough cost, and write nothing")
    run.add_argument("--fresh", action="store_true", help="redo all the work, reusing none that earlier runs finished")
    for parser in (demo, run):
        parser.set_defaults(resumes=True)


def _run(options: Namespace) -> None:
    with _failure_as_json() if options.json else contextlib.nullcontext():
        names = ("input", "output", "keep", "display", "match", "pairs", "visits", "queries")
        flags = {name: getattr(options, name) for name in names}
        config = Config.read(options.config, options.set, **flags, **{"columns.weight": options.weight})
        print(_plan(config, options) if options.dry_run else _build(config, options))


def _plan(config: Config, options: Namespace) -> str:
    """Return what a dry run prints."""
    from ucan_dist.pipeline.dry_run import dry_run

    plan = dry_run(config)
    if options.json:
        return json.dumps({"outcome": "planned", "release": None, "error": None, "plan": plan})
    return "\n".join(f"{name:<9}{printable(text)}".rstrip() for name, text in plan.items())


def _build(config: Config, options: Namespace) -> str:
    """Run the pipeline, and return the report to print."""
    from ucan_dist.pipeline.run import run_pipeline
    from ucan_dist.release.output import Output

    result = run_pipeline(config, options.address, options.fresh)
    report = Output(config.output).report(result.release)
    if not options.json:
        return render(report)
    outcome = {"outcome": result.outcome, "release": result.release, "error": None}
    return json.dumps(outcome | {"report": json.loads(report.model_dump_json())})


@contextlib.contextmanager
def _failure_as_json() -> Iterator[None]:
    """Print the outcome of a run that ends with an error, and let the error go on to set the exit code."""
    try:
        yield
    except KeyboardInterrupt:
        print(json.dumps({"outcome": "interrupted", "release": None, "error": RESUME_ADVICE}))
        raise
    except Exception as error:
        cause = explained(error)
        if isinstance(cause, NotPublished):
            outcome, release = "held back", cause.release
        else:
            outcome, release = "refused" if isinstance(cause, InputError) else "failed", None
        print(json.dumps({"outcome": outcome, "release": release, "error": str(cause)}))
        raise


def _demo(options: Namespace) -> None:
    from ucan_dist.cluster.address import choose_address
    from ucan_dist.demo import demo_settings, show_search, write_cities, write_events

    folder = Path(options.folder)
    if options.events:
        print("\n".join(printable(str(path)) for path in write_events(folder)))
        return
    choose_address(options.address)  # A URL is refused before anything is said or written.
    settings = demo_settings(options.set)
    config = Config.read(None, settings, input=write_cities(folder), output=folder / "out", keep="category")
    release = api.run(config, address=options.address)
    print(render(release.report), show_search(release, config.output), sep="\n\n")
