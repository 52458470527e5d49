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
    "--within": {"required": True, "metavar": "DOMAIN", "help": "the domain to search in"},
    "--where": {
        "action": "append",
        "metavar": "COLUMN=VALUE",
        "help": "return only rows with this value; repeat it for more columns, or to allow more values of one",
    },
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
