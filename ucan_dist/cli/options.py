"""Adds a verb to the command, with the arguments that several verbs share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

Verbs = Any
"""What `add_subparsers` returns, whose class is private to argparse."""

_SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "output": {"metavar": "OUTPUT", "help": "the folder or URI that `ucan run` wrote its releases to"},
    "--release": {"metavar": "NAME", "help": "use this release (default: the current one)"},
    "--expect-release": {"metavar": "NAME", "help": "fail unless this is the release that would answer"},
    "--expect-space": {"metavar": "ID", "help": "fail unless the release that would answer is in this space"},
    "--within": {
        "action": "append",
        "metavar": "DOMAIN",
        "help": "a domain to search in; may be repeated (default: every domain)",
    },
    "--where": {
        "action": "append",
        "metavar": "CONDITION",
        "help": "return only rows that meet it, such as zip=30001, 'price<=20', 'category!=bar' or 'rating is null'; "
        "repeat it for more conditions, or to allow more values of a column",
    },
    "--exclude": {"action": "extend", "nargs": "+", "metavar": "ID", "help": "ids that are not to be among the hits"},
    "--fields": {
        "action": "extend",
        "nargs": "*",
        "metavar": "COLUMN",
        "help": "the stored columns to give for each row (default: the display and kept columns in a table, else none)",
    },
    "--skip-unknown": {"action": "store_true", "help": "ignore ids that are not in the release"},
    "--set": {
        "action": "append",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "change one setting; may be repeated",
    },
    "--address": {
        "help": "the Ray cluster to use: auto, HOST:PORT, or local for a private Ray on this machine "
        "(default: RAY_ADDRESS if it is set, and otherwise local)"
    },
    "--json": {"action": "store_true", "help": "print the result as JSON"},
}


def verb(verbs: Verbs, name: str, act: Callable[[Namespace], None], summary: str, *shared: str) -> ArgumentParser:
    """Add a verb that calls `act` with the parsed options, and return its parser.

    `summary` is its line in `ucan --help`, and `shared` names the shared arguments that it takes.
    """
    parser = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(act=act)
    for argument in shared:
        parser.add_argument(argument, **_SHARED_ARGUMENTS[argument])
    return parser
