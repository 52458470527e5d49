"""The `ucan` command: parse, call, print, and give the exit code.

Each verb imports what it needs when it is run, so that `--help` and `search` load neither torch nor Ray.
"""

import argparse
import contextlib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import NoReturn

from ucan_dist.cli import audit, embed, measure, query, releases, run, serve
from ucan_dist.errors import debugging, explained
from ucan_dist.report.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        with _no_lost_interrupt():
            options.act(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has what it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        resumes = " The same command goes on from what was finished." * getattr(options, "resumes", False)
        print(f"Interrupted.{resumes}", file=sys.stderr)
        return 130
    except Exception as error:
        if debugging():
            raise
        known = explained(error)
        print(f"Error: {printable(str(known))}", file=sys.stderr)
        return known.exit_code
    return 0


@contextlib.contextmanager
def _no_lost_interrupt() -> Iterator[None]:
    """Python drops a Ctrl-C that lands in a finaliser, of which Ray runs many. It is then sent again."""
    usual = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            usual(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        dashed = re.search(r"required: ID$|unrecognized arguments: -[^-]", message)
        super().error(message + ". An id that begins with a dash goes last, after --" * bool(dashed))


def parser() -> argparse.ArgumentParser:
    whole = _Parser(
        "ucan",
        description="Remove a nuisance feature, such as city or language, from embeddings, and search across it.",
        epilog="Exit codes: 0 done, 1 the run failed, 2 bad input or settings, 3 built but not published.",
    )
    whole.add_argument("--version", action="version", version=f"ucan-dist {metadata.version('ucan-dist')}")
    verbs = whole.add_subparsers(required=True, metavar="VERB")
    for module in (run, query, releases, measure, audit, embed, serve):
        module.add(verbs)
    return whole
