"""The functions behind `ucan forget`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ucan_dist.apps.forget.erasure import erase
from ucan_dist.data.arrays import as_ids, as_name
from ucan_dist.data.tombstones import EVERY_DOMAIN, Tombstones, tombstones_of
from ucan_dist.errors import InputError, UcanError, counted, explaining, shortened, unknown
from ucan_dist.progress import Progress
from ucan_dist.records import Record
from ucan_dist.release.output import Output
from ucan_dist.release.repair import readable_manifests
from ucan_dist.release.tombstone_log import TombstoneLog, poll_soon

MAX_IDS = 1_000_000
"""The most ids in one call. Each worker of a run holds the tombstones, and this many take about 200 MB there."""

Ids = str | int | Sequence[str | int]
Domain = str | Sequence[str | None] | None


class Forgotten(Record):
    """What one call of `forget` has done, as `ucan forget --json` prints it."""

    ids: int
    """How many different ids were given."""
    rows: dict[str, int]
    """How many rows the current release has lost, by domain."""
    releases: list[str]
    """The releases that had something to erase."""
    not_found: list[str]
    """The ids that no release had. Later runs leave them out all the same."""
    already_forgotten: list[str]
    """The ids that had a tombstone before this call."""
    removed: list[str]
    """The unfinished releases of dead runs, which were removed whole."""
    building: list[str]
    """The releases that live runs are building. Each run erases its own before it publishes."""


class Added(NamedTuple):
    """The outcome of adding tombstones."""

    ids: dict[str, str]
    """The ids that were given, by their tombstones."""
    new: Tombstones
    """The tombstones that the output did not have yet."""
    log: TombstoneLog
    """The log as it was before."""


def forget(output: str | Path, ids: Ids, domain: Domain = None) -> Forgotten:
    """Take the rows with these ids out of every answer, erase them from every release, and keep them out of later runs.

    Without a `domain`, an id is forgotten in all domains. `domain` may also be a list with an entry for each id. The
    erasing cannot be undone. If it is cut short, the rows stay out of all answers, and the same call finishes it.

    >>> forget("s3://acme/aligned/", ["m-1042", "m-7"]).rows
    {'chicago': 2}
    """
    with explaining():
        opened = Output.reached(str(output))
        return erase_added(opened, add_tombstones(opened, ids, domain), Progress())


def unforget(output: str | Path, ids: Ids, domain: Domain = None) -> list[str]:
    """Take the tombstones of these ids back, and return the ids that had one.

    The rows return with the next run, if the input still has them. That run maps and indexes every row again. Without a
    `domain`, an id's tombstones in all domains are taken back.
    """
    with explaining():
        opened = Output.reached(str(output))
        ids_by_tombstone, wanted = _as_tombstones(opened, ids, domain, known_domains_only=False)
        while True:
            log = TombstoneLog.read(opened.folder)
            in_force = log.after()
            left = in_force - wanted
            if too_wide := wanted.in_any_domain & set(left.by_domain.get(EVERY_DOMAIN, ())):
                example = shortened(ids_by_tombstone[min(too_wide)])
                raise InputError(f'The id "{example}" is forgotten in every domain. Leave out the domain.')
            restored = Tombstones(
                {name: own - left.by_domain.get(name, set()) for name, own in in_force.by_domain.items()}
            )
            with opened.folder.refusing_if_unwritable():
                if not restored or log.try_to_add(Tombstones(), restored):
                    poll_soon()
                    return [text for stone, text in ids_by_tombstone.items() if stone in restored.in_any_domain]


def add_tombstones(output: Output, ids: Ids, domain: Domain) -> Added:
    """Record the ids as forgotten. This takes a few requests, and readers then hide the rows within seconds."""
    ids_by_tombstone, wanted = _as_tombstones(output, ids, domain, known_domains_only=True)
    while True:
        log = TombstoneLog.read(output.folder)
        new = wanted - log.after()
        with output.folder.refusing_if_unwritable():
            if not new or log.try_to_add(new, Tombstones()):
                poll_soon()
                return Added(ids_by_tombstone, new, log)


def erase_added(output: Output, added: Added, progress: Progress) -> Forgotten:
    """Erase what `add_tombstones` has recorded, and whatever else is still to erase. Raise if a release cannot be."""
    with output.folder.refusing_if_unwritable():
        erasure = erase(output, progress, added.ids)
    poll_soon()
    if erasure.failed:
        causes = " ".join(f"Release {name}: {cause}" for name, cause in erasure.failed.items())
        raise UcanError(
            f"The rows are out of all answers, but {counted(len(erasure.failed), 'release')} could not be erased. "
            f"{causes} `ucan releases OUTPUT --verify` and a `ucan run` repair a damaged release, and "
            "`ucan releases OUTPUT --keep-newest N` removes old ones. Then run the same command again."
        )
    # A process that erased some release first, on behalf of both, may have been the one to find an id.
    earlier_marks = {entry.mark for entry in added.log.entries}
    later_marks = {
        entry.mark for entry in TombstoneLog.read_from(output.folder, added.log.mark).entries
    } - earlier_marks
    missing = set() if erasure.marks & later_marks else set(added.ids.values()) - erasure.ids
    new = added.new.in_any_domain
    return Forgotten(
        ids=len(added.ids),
        rows=dict(sorted(erasure.rows.get(output.current() or "", {}).items())),
        releases=list(erasure.rows),
        not_found=[text for stone, text in added.ids.items() if stone in new and text in missing],
        already_forgotten=[text for stone, text in added.ids.items() if stone not in new],
        removed=erasure.removed,
        building=erasure.building,
    )


def _as_tombstones(
    output: Output, ids: Ids, domain: Domain, known_domains_only: bool
) -> tuple[dict[str, str], Tombstones]:
    """Check a caller's arguments. Return the ids by their tombstones, and the tombstones with their domains."""
    ids = [ids] if isinstance(ids, str | int | np.integer) else ids
    if not hasattr(ids, "__len__") or isinstance(ids, bytes):
        raise InputError(f"The ids should be a list. Found a {type(ids).__name__}.")
    if not 1 <= len(ids) <= MAX_IDS:
        raise InputError(f"Give from 1 to {MAX_IDS:,} ids. Found {len(ids):,}.")
    names = as_ids(list(ids) if isinstance(ids, set | frozenset) else ids)
    domains = [domain] * len(names) if domain is None or np.isscalar(domain) else list(domain)
    if len(domains) != len(names):
        raise InputError(f"There are {len(names):,} ids and {len(domains):,} domains.")
    if not output.names():
        raise InputError(f"There is no release in {output.folder.uri()}. It should be the output of a `ucan run`.")
    aliases = _aliases(output, set(domains), known_domains_only)
    tombstones, by_domain = tombstones_of(names.cast(pa.string())), defaultdict(set)
    for tombstone, name in zip(tombstones, domains, strict=True):
        for alias in aliases[name]:
            by_domain[alias].add(tombstone)
    return dict(zip(tombstones, names.to_pylist(), strict=True)), Tombstones(dict(by_domain))


def _aliases(output: Output, domains: set, known_only: bool) -> dict[object, set[str]]:
    """Return the names under which each domain's tombstones are kept: its own, and its first if it has been renamed.

    With `known_only`, a domain that no release has is refused, since a misspelt one would forget nothing.
    """
    aliases: dict[object, set[str]] = {None: {EVERY_DOMAIN}}
    if not (named := domains - {None}):
        return aliases
    manifests = [manifest for _, manifest in readable_manifests(output)]
    known = {name for manifest in manifests for name in manifest.shards}
    known |= TombstoneLog.read(output.folder).after().by_domain.keys()  # It may have lost its last row that way.
    for domain in named:
        name = as_name(domain)
        if not name or (known_only and manifests and name not in known):
            raise unknown("domain", name, sorted(known - {EVERY_DOMAIN}))
        aliases[domain] = {name, *(manifest.first_names.get(name, name) for manifest in manifests)}
    return aliases
