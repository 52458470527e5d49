"""The verb `ucan serve`, which runs the HTTP service."""

import sys
from argparse import Namespace

from ucan_dist.cli.options import Verbs, verb
from ucan_dist.errors import InputError
from ucan_dist.serve.settings import Settings
from ucan_dist.terminal import printable

_SETTING_HELP = {
    "replicas": "the number of fronts, which are the processes that take requests",
    "holders": "split the shards among this many holder processes; with 0, each front holds them all",
    "copies": "the number of copies of each holder",
    "holder_gb": "the gigabytes of memory to reserve for each holder on a cluster",
    "poll_seconds": "the seconds between checks for a new release",
    "max_waiting": "the most requests that a front works on at once; any more get status 429",
    "max_pinned": "the most releases that a front keeps open for callers who pin them, beside the one in use",
    "pin_seconds": "the seconds for which a pinned release stays open after its last request",
}
"""The fields of `Settings` that have a flag. Their types and defaults come from there."""


def add(verbs: Verbs) -> None:
    """Add the verb to the command."""
    summary = "answer queries over HTTP, from whichever release is current"
    serve = verb(verbs, "serve", _serve, summary, "output", "--address")
    serve.add_argument("--release", metavar="NAME", help="stay on this release, whichever is current")
    serve.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; any but loopback needs a secret in UCAN_TOKEN (default: 127.0.0.1)",
    )
    serve.add_argument("--port", type=int, default=8000, help="the port to listen on (default: 8000)")
    serve.add_argument(
        "--no-proxy",
        dest="listen",
        action="store_true",
        help="on a cluster, have the fronts listen on their own nodes, which is much faster than Serve's proxy",
    )
    for name, help_text in _SETTING_HELP.items():
        field = Settings.model_fields[name]
        serve.add_argument(
            _flag(name),
            type=int if field.annotation is int else float,
            default=field.default,
            metavar="N",
            help=f"{help_text} (default: {field.default})",
        )


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _serve(options: Namespace) -> None:
    from pydantic import ValidationError

    from ucan_dist.serve.launch import run_service

    if not 0 <= options.port <= 65_535:
        raise InputError(f"--port should be from 0 to 65535. Found {options.port}.")
    try:
        settings = Settings(
            **{name: getattr(options, name) for name in ("output", "release", "listen", *_SETTING_HELP)}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{_flag(str(problem['loc'][0]))}: {problem['msg']}.") from None
    run_service(
        settings, options.host, options.port, options.address, lambda line: print(printable(line), file=sys.stderr)
    )
