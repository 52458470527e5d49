"""The arguments that several verbs share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

Verbs = Any
"""What `add_subparsers` returns, whose class is private to argparse."""

_SHARED: dict[str, dict[str, Any]] = {
    "output": {"metavar": "OUTPUT", "help": "the output folder or URI of a run"},
    "--release": {"help": "a release other than the current one"},
    "--within": {"required": True, "metavar": "DOMAIN", "help": "the domain to search in"},
    "--where": {"action": "append", "metavar": "COLUMN=VALUE", "help": "keep only such hits; may be repeated"},
    "--set": {"action": "append", "default": [], "metavar": "KEY=VALUE", "help": "a setting; may be repeated"},
    "--address": {"help": "a Ray cluster (default: RAY_ADDRESS, or else an embedded Ray)"},
    "--json": {"action": "store_true", "help": "print JSON"},
}


def verb(verbs: Verbs, name: str, act: Callable[[Namespace], None], summary: str, *shared: str) -> ArgumentParser:
    """Adds a verb with those of the shared arguments that are named."""
    parser = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(act=act)
    for argument in shared:
        parser.add_argument(argument, **_SHARED[argument])
    return parser
