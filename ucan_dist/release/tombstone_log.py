"""The log in which an output keeps its tombstones: a numbered series of entries, each of which forgets or restores ids.

An entry is added by an exclusive create, as a switch of the current release is, and is never changed. A manifest names
the last entry that its release has been erased for, so readers hide only the rows of later ones. See docs/forget.md.
"""

import itertools
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime

from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import UcanError
from ucan_dist.records import Record
from ucan_dist.release.manifest import Manifest
from ucan_dist.storage.folder import THREADS, Folder
from ucan_dist.storage.hashing import fingerprint

TOMBSTONES = "_tombstones"
"""The log's folder in an output. The underscore hides it from a run whose input holds its output."""
_ENTRY = "entry.json"

last_local_change = 0.0
"""When this process last forgot or erased rows, by `time.monotonic`."""


def poll_soon() -> None:
    """Have the releases that this process has open look for changes before their next query, and not a second later."""
    global last_local_change
    last_local_change = time.monotonic()


class LogEntry(Record):
    """One entry. Its tombstones are listed by domain, as in `Tombstones`."""

    number: int
    at: str
    write: str
    """A random token, by which the writer recognises its own file."""
    forgotten: dict[str, list[str]] = {}
    restored: dict[str, list[str]] = {}
    checksum: str = ""
    """A fingerprint of the other fields."""

    @property
    def mark(self) -> str:
        """Identifies the entry among those of all outputs, so a release that is copied elsewhere is not mistaken."""
        return f"{self.number:08d}-{self.write}"

    def own_checksum(self) -> str:
        """Return what `checksum` should be."""
        return fingerprint(self.number, self.at, self.write, self.forgotten, self.restored)


@dataclass(frozen=True)
class TombstoneLog:
    """The entries of an output's log as they were when it was read: all of them, or all from some entry on."""

    output: Folder
    entries: Sequence[LogEntry] = ()

    @classmethod
    def read(cls, output: Folder) -> "TombstoneLog":
        """Return the whole log."""
        numbers = [int(name) for name in (output / TOMBSTONES).children() if re.fullmatch(r"\d{8}", name)]
        with ThreadPoolExecutor(THREADS) as pool:
            entries = list(pool.map(lambda number: _read_entry(output, number), numbers))
        if None in entries:
            raise _unreadable(output, numbers[entries.index(None)])
        return cls(output, list(filter(None, entries)))

    @classmethod
    def read_from(cls, output: Folder, mark: str | None) -> "TombstoneLog":
        """Return as much of the log as `after(mark)` needs. That takes two requests if nothing came after it."""
        first = _read_entry(output, int(mark.partition("-")[0])) if mark else None
        return cls(output, [first]).extended() if first and first.mark == mark else cls.read(output)

    def extended(self) -> "TombstoneLog":
        """Return the log with the entries that have been added since, or this very object if there are none."""
        following = (_read_entry(self.output, number) for number in itertools.count(self._next_number))
        new = list(filter(None, itertools.takewhile(bool, following)))
        return TombstoneLog(self.output, [*self.entries, *new]) if new else self

    @property
    def mark(self) -> str | None:
        """The mark of the last entry, or None if there is none."""
        return self.entries[-1].mark if self.entries else None

    def after(self, mark: str | None = None) -> Tombstones:
        """Return the tombstones in force that came after the entry `mark`, or all of them if the log lacks that."""
        start = next((place + 1 for place, entry in enumerate(self.entries) if entry.mark == mark), 0)
        in_force: dict[str, set[str]] = defaultdict(set)
        for entry in self.entries[start:]:
            for domain, tombstones in entry.forgotten.items():
                in_force[domain].update(tombstones)
            for domain, tombstones in entry.restored.items():
                in_force[domain].difference_update(tombstones)
        return Tombstones({domain: tombstones for domain, tombstones in in_force.items() if tombstones})

    def not_erased_from(self, manifest: Manifest) -> Tombstones:
        """Return the tombstones whose rows a release may still have, under its own names for the domains."""
        return self.after(manifest.erased).under_names(manifest.first_names)

    @property
    def last_restore(self) -> str | None:
        """The mark of the last entry that has restored ids. Work that was done before it may lack their rows."""
        return next((entry.mark for entry in reversed(self.entries) if entry.restored), None)

    def try_to_add(self, forgotten: Tombstones, restored: Tombstones) -> bool:
        """Add an entry after the last one here. Return False if somebody else has added one first."""
        entry = LogEntry(
            number=self._next_number,
            at=datetime.now(UTC).isoformat(),
            write=secrets.token_hex(8),
            forgotten=forgotten.as_json(),
            restored=restored.as_json(),
        )
        data = entry.model_copy(update={"checksum": entry.own_checksum()}).model_dump_json().encode()
        return self.output.claim(f"{TOMBSTONES}/{entry.number:08d}", _ENTRY, data)

    @property
    def _next_number(self) -> int:
        return self.entries[-1].number + 1 if self.entries else 1


def still_to_erase(release: Folder, manifest: Manifest) -> Tombstones:
    """Return the tombstones of the rows that a reader of the release's own files must leave out."""
    output_root, _, last_part = release.root.rpartition("/")[0].rpartition("/")
    if last_part != "releases":  # It has been copied out of its output.
        return Tombstones()
    return TombstoneLog.read_from(release.with_root(output_root), manifest.erased).not_erased_from(manifest)


def _read_entry(output: Folder, number: int) -> LogEntry | None:
    if (data := output.read_if_there(f"{TOMBSTONES}/{number:08d}/{_ENTRY}")) is None:
        return None
    try:
        entry = LogEntry.model_validate_json(data)
    except ValueError:
        raise _unreadable(output, number) from None
    if entry.checksum != entry.own_checksum():
        raise _unreadable(output, number)
    return entry


def _unreadable(output: Folder, number: int) -> UcanError:
    return UcanError(
        f"{output.uri(f'{TOMBSTONES}/{number:08d}/{_ENTRY}')} is damaged, so forgotten rows could come back. Restore "
        "it from a backup, or remove its folder and run `ucan forget` again with the ids that it had."
    )
