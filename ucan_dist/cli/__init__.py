"""The `ucan` command. It parses the arguments, runs a verb (a subcommand), and turns any error into an exit code.

Each module here adds its verbs in a function `add`. A verb imports what it needs only when it runs, so that `--help`
and `search` load neither torch nor Ray.
"""

import argparse
import atexit
import contextlib
import gc
import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from ucan_dist.cli import audit, embed, forget, measure, query, releases, run, serve, trials
from ucan_dist.cli.quick_start import quick_start
from ucan_dist.cli.signals import StopSignals
from ucan_dist.errors import debugging, explained
from ucan_dist.progress import lines_on_stderr
from ucan_dist.terminal import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code. An error is printed as one line, unless `UCAN_DEBUG` is set."""
    options = parser().parse_args(arguments)
    signals = StopSignals(resumes=getattr(options, "resumes", False))
    owns_process = arguments is None  # With arguments, the process is a caller's.
    is_quick = owns_process and getattr(options, "is_quick", False)
    if owns_process:  # As it exits, Python would spend a second on collecting the objects of torch and Ray.
        atexit.register(gc.freeze)
    try:
        with signals, lines_on_stderr(), quick_start() if is_quick else contextlib.nullcontext():
            options.act(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants, so the rest is discarded
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return signals.report()
    except Exception as error:
        if debugging():
            raise
        user_error = explained(error)
        print(f"Error: {printable(str(user_error))}", file=sys.stderr)
        return user_error.exit_code
    return 0


class _Parser(argparse.ArgumentParser):
    """Adds a hint to the errors that argparse gives when it takes an id such as -x7Q for a flag."""

    def error(self, message: str) -> NoReturn:
        if re.search(r"required: ID$|unrecognized arguments: -[^-]", message):
            message += ". An id that begins with a dash goes last, after --"
        super().error(message)


def parser() -> argparse.ArgumentParser:
    """Return the parser of all the verbs. The parsed options hold the verb's function as `act`."""
    root = _Parser(
        "ucan",
        description="Remove a nuisance feature, such as city or language, from embeddings, and search across it.",
        epilog=(
            "Try `ucan demo` first, and `ucan VERB --help` for a verb's options. The exit code is 0 on success, "
            "1 if the work failed, 2 for bad input or settings, and 3 if a release was built but not published."
        ),
    )
    root.add_argument("--version", action="version", version=f"ucan-dist {metadata.version('ucan-dist')}")
    verbs = root.add_subparsers(required=True, metavar="VERB")
    for module in (run, query, releases, forget, trials, measure, audit, embed, serve):
        module.add(verbs)
    return root
