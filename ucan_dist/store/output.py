"""An output folder: its releases, and the pointer to the current one."""

import contextlib
import json
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from ucan_dist.errors import InputError, UcanError, unknown
from ucan_dist.records import Report
from ucan_dist.store.folder import Folder
from ucan_dist.store.manifest import MANIFEST, REPORT, Damaged, Manifest, read_manifest
from ucan_dist.store.workspace import is_product_file

_NAME = re.compile(r"\d{8}T\d{9}Z-[0-9a-f]{6}")
_POINTER = "release.json"
ABANDONED_AFTER = timedelta(days=2)


@dataclass(frozen=True)
class Pointer:
    number: int
    release: str


class Output:
    """The pointer is a numbered series of files, of which the last counts.

    Moving it means creating the next one, which fails if someone else has: a conditional write that every store has.
    """

    def __init__(self, uri: str) -> None:
        self.folder = Folder.at(uri)

    def release(self, name: str) -> Folder:
        return self.folder / "releases" / name

    def new_name(self) -> str:
        """Names sort by the time their run began."""
        return f"{datetime.now(UTC).strftime('%Y%m%dT%H%M%S%f')[:-3]}Z-{secrets.token_hex(3)}"

    def names(self) -> list[str]:
        """Oldest first, finished or not."""
        return [name for name in (self.folder / "releases").children() if _NAME.fullmatch(name)]

    def pointer(self) -> Pointer | None:
        numbers = self._pointer_numbers()
        return self._read_pointer(numbers[-1]) if numbers else None

    def was_ever_current(self, name: str) -> bool:
        return any(self._read_pointer(number).release == name for number in reversed(self._pointer_numbers()))

    def move_pointer(self, seen: Pointer | None, name: str) -> bool:
        """False if the pointer is no longer `seen`."""
        number = seen.number + 1 if seen else 1
        body = {"release": name, "at": datetime.now(UTC).isoformat(), "write": secrets.token_hex(8)}
        return self.folder.claim(f"current/{number:08d}", _POINTER, json.dumps(body).encode())

    def open(self, name: str | None = None) -> tuple[Folder, Manifest]:
        """The release with that name, or the current one."""
        if name is None:
            pointer = self.pointer()
            if pointer is None:
                raise InputError(
                    f"There is no release in {self.folder.uri()}. It should be the output of a finished `ucan run`."
                )
            name = pointer.release
        manifest = read_manifest(self.release(name)) if _NAME.fullmatch(name) else None
        if manifest is None:
            raise unknown("release", name, self.finished())
        return self.release(name), manifest

    def report(self, name: str | None = None) -> Report:
        folder, manifest = self.open(name)
        report = Report.model_validate_json(manifest.read(folder, REPORT))
        return report.model_copy(update={"aligned": folder.uri(report.aligned)})  # the output may have been moved

    def finished(self) -> list[str]:
        return [name for name in self.names() if self.is_finished(name)]

    def is_finished(self, name: str) -> bool:
        return bool(self.folder.fs.exists(self.release(name).path(MANIFEST)))

    def listing(self) -> list[dict[str, Any]]:
        """One entry for each release, newest first."""
        if not self.names():
            self.open()  # raises the error that says so
        entries, pointer = [], self.pointer()
        for name in reversed(self.names()):
            entry: dict[str, Any] = {
                "release": name,
                "state": "unfinished",
                "rows": None,
                "domains": None,
                "failed": None,
            }
            try:
                if self.is_finished(name):
                    report = self.report(name)
                    failed = sum(one.verdict == "failed" for one in report.domains.values())
                    state = (
                        "current"
                        if pointer and pointer.release == name
                        else "held back"
                        if report.held_back
                        else "earlier"
                        if pointer and name < pointer.release
                        else "later"
                    )
                    entry |= {
                        "state": state,
                        "rows": report.rows.indexed,
                        "domains": len(report.domains),
                        "failed": failed,
                    }
            except Damaged:
                entry["state"] = "damaged"
            entries.append(entry)
        return entries

    def use(self, name: str) -> None:
        folder, manifest = self.open(name)
        manifest.check_sizes(folder)
        while not self.move_pointer(self.pointer(), name):
            pass

    def keep_newest(self, count: int) -> list[str]:
        """Removes older releases, and what runs that died long ago left. Returns their names.

        Files that releases share are hard links or copies, so a release never depends on another's folder.
        """
        if count < 1:
            raise InputError(f"--keep-newest should be at least 1. Found {count}.")
        finished = self.finished()
        old = finished[:-count] + [name for name in self.names() if name not in finished and self._is_abandoned(name)]
        return [name for name in sorted(old) if self.remove(name)]

    def remove(self, name: str) -> bool:
        """Never the current release, and only files that a run writes."""
        if self._is_current(name):
            return False
        folder = self.release(name)
        # The manifest goes first, after which nobody can switch to the release. It comes back if somebody just did.
        manifest = folder.read_if_there(MANIFEST)
        folder.remove([MANIFEST] if manifest else [])
        if manifest and self._is_current(name):
            folder.write(MANIFEST, manifest)
            return False
        ours = [file for file in folder.files() if is_product_file(file)]
        folder.remove(ours)
        return bool(manifest or ours)

    def _is_current(self, name: str) -> bool:
        pointer = self.pointer()
        return pointer is not None and pointer.release == name

    def _is_abandoned(self, name: str) -> bool:
        folder, limit = self.release(name), datetime.now(UTC) - ABANDONED_AFTER
        if name > limit.strftime("%Y%m%dT%H%M%S"):
            return False
        with contextlib.suppress(FileNotFoundError):
            return all(folder.fs.modified(folder.path(file)) < limit for file in folder.files())
        return False

    def _pointer_numbers(self) -> list[str]:
        return [number for number in (self.folder / "current").children() if re.fullmatch(r"\d{8}", number)]

    def _read_pointer(self, number: str) -> Pointer:
        name = f"current/{number}/{_POINTER}"
        try:
            return Pointer(int(number), json.loads(self.folder.read(name))["release"])
        except (FileNotFoundError, ValueError, KeyError):
            raise UcanError(
                f"{self.folder.uri(name)} cannot be read. Remove its folder to go back to the release before."
            ) from None

    def intact(self, name: str) -> Manifest | None:
        """The manifest of a finished release whose files are all there."""
        with contextlib.suppress(Damaged):
            manifest = read_manifest(self.release(name))
            if manifest:
                manifest.check_sizes(self.release(name))
            return manifest
        return None
