"""The verb `ucan forget`."""

import json
import shlex
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from ucan_dist.cli.options import Verbs, verb
from ucan_dist.errors import InputError, counted, listing
from ucan_dist.terminal import printable

if TYPE_CHECKING:
    from ucan_dist.apps.forget import Forgotten


def add(verbs: Verbs) -> None:
    """Add the verb to the command."""
    summary = "erase rows from every answer and every release, and keep them out of later runs"
    forget = verb(verbs, "forget", _forget, summary, "output", "--json")
    forget.add_argument("ids", nargs="*", metavar="ID", help="the ids of the rows")
    forget.add_argument("--domain", help="forget the ids in this domain alone (default: in every domain)")
    forget.add_argument(
        "--ids-from",
        metavar="URI",
        help="read ids from a file: one on each line, or a table with the column id and optionally domain",
    )
    forget.add_argument(
        "--undo", action="store_true", help="let later runs take these ids from the input again; nothing is restored"
    )
    forget.set_defaults(resumes=True)


def _forget(options: Namespace) -> None:
    from ucan_dist.apps.forget import forget, unforget
    from ucan_dist.data.id_list import read_ids

    ids, domains = list(options.ids), [options.domain] * len(options.ids)
    if options.ids_from is not None:
        listed, own_domains = read_ids(options.ids_from)
        if options.domain is not None and any(own_domains):
            raise InputError(f"{options.ids_from} has a column of domains. Leave out --domain, or that column.")
        ids, domains = ids + listed, domains + [name or options.domain for name in own_domains]
    if not ids:
        raise InputError("Give the ids to forget, or a file of them with --ids-from.")
    if options.undo:
        _print_restored(unforget(options.output, ids, domains), ids, options)
    else:
        _print_forgotten(forget(options.output, ids, domains), options)


def _print_forgotten(result: "Forgotten", options: Namespace) -> None:
    if options.json:
        print(result.model_dump_json())
    else:
        lost = listing((f"{count:,} in {domain}" for domain, count in result.rows.items()), 5)
        rows = f"{counted(sum(result.rows.values()), 'row')} ({lost})" if result.rows else "no row"
        print(printable(f"Forgot {counted(result.ids, 'id')}. The current release has lost {rows}."))
    notes = []
    if result.already_forgotten:
        notes.append(f"These had been forgotten before: {listing(result.already_forgotten, 5)}.")
    if result.not_found:
        where = "" if options.domain is None else f' in "{options.domain}"'
        notes.append(
            f"Warning: no release has {listing(result.not_found, 5)}{where}. Later runs will leave out such rows all "
            f"the same. If an id is misspelt, take it back with: ucan forget {shlex.quote(options.output)} --undo ID"
        )
    if result.removed:
        notes.append(f"Removed the unfinished work of dead runs: {listing(result.removed)}.")
    if result.building:
        notes.append(
            f"Warning: a run is building {listing(result.building)}, and its files may have the rows. It erases them "
            "before it publishes. If it fails, the next run erases them, or this command when it is run again."
        )
    for note in notes:
        print(printable(note), file=sys.stderr)


def _print_restored(restored: list[str], ids: list[str], options: Namespace) -> None:
    if options.json:
        print(json.dumps({"restored": restored}))
    else:
        print(f"Took back {counted(len(restored), 'id')}." + bool(restored) * " The next run may index them again.")
    if others := sorted(set(ids).difference(restored)):
        print(printable(f"Warning: these had not been forgotten: {listing(others, 5)}."), file=sys.stderr)
