"""An output folder: its releases, and the pointer to the current one."""

import contextlib
import json
import re
import secrets
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from ucan_dist.errors import InputError, UcanError, unknown
from ucan_dist.records import Report
from ucan_dist.release.lease import HEARTBEAT, is_alive
from ucan_dist.release.manifest import MANIFEST, REPORT, Manifest, read_manifest
from ucan_dist.release.workspace import WORK
from ucan_dist.storage.damage import Damaged, damaged, read_notes
from ucan_dist.storage.folder import Folder, check_reachable

_NAME = re.compile(r"\d{8}T\d{9}Z-[0-9a-f]{6}")
_TIME = "%Y%m%dT%H%M%S%f"
_POINTER = "release.json"


def is_release_name(name: str) -> bool:
    """Return whether `name` has the form of a release's name. Such a name cannot lead out of the output."""
    return bool(_NAME.fullmatch(name))


def start_time(name: str) -> float:
    """Return when the run that built a release began, in seconds since 1970. The release's name says so."""
    return datetime.strptime(name.partition("Z")[0], _TIME).replace(tzinfo=UTC).timestamp()


@dataclass(frozen=True)
class Pointer:
    """One switch of the current release."""

    number: int
    """Switches are numbered from 1, and the one with the highest number is in force."""
    release: str
    chosen: bool
    """Whether a person made the switch, with `ucan releases --use`. Otherwise a run did."""


class Output:
    """The folder that runs write their releases to.

    The pointer to the current release is a numbered series of files, of which the last counts. Moving it means creating
    the next file, which fails if someone else already has. That exclusive create works on a disk, on S3 and on GCS, so
    several runs can share an output without a lock.
    """

    def __init__(self, uri: str) -> None:
        self.folder = Folder.at(uri)

    @classmethod
    def reached(cls, uri: str) -> "Output":
        """Return the output at a URI that a user has just given, and fail at once if its store does not answer."""
        check_reachable(uri)
        return cls(uri)

    def release(self, name: str) -> Folder:
        """Return the folder of a release, which need not exist."""
        return self.folder / "releases" / name

    def new_name(self) -> str:
        """Return a name for a new release. It begins with the present time, so names sort by age."""
        return f"{datetime.now(UTC).strftime(_TIME)[:-3]}Z-{secrets.token_hex(3)}"

    def names(self) -> list[str]:
        """Return the names of all releases, finished or not, oldest first."""
        return [name for name in (self.folder / "releases").children() if _NAME.fullmatch(name)]

    def finished(self) -> list[str]:
        """Return the names of the finished releases, oldest first."""
        return [name for name in self.names() if self.is_finished(name)]

    def is_finished(self, name: str) -> bool:
        """Return whether a release has its manifest. It may still be unpublished or damaged."""
        return self.release(name).has(MANIFEST)

    def is_being_built(self, name: str) -> bool:
        """Return whether a release's run is alive. A run goes on after writing the manifest, until it has published."""
        folder = self.release(name)
        return (folder.has(HEARTBEAT) or not self.is_finished(name)) and is_alive(folder, start_time(name))

    def open(self, name: str | None = None) -> tuple[Folder, Manifest]:
        """Return the folder and manifest of the finished release `name`, or by default of the current one."""
        if name is None:
            name = self.current()
        if name is None:
            raise InputError(self.why_nothing_is_current())
        folder = self.release(name)
        if _NAME.fullmatch(name) and (manifest := read_manifest(folder)):
            return folder, manifest
        if name == self.current():
            raise damaged(folder.uri(MANIFEST), "is missing")
        raise unknown("release", name, self.finished())

    def why_nothing_is_current(self) -> str:
        """Return the message for an output that has no pointer, as when its first release was held back."""
        finished = self.finished()
        if not finished:
            return f"There is no release in {self.folder.uri()}. It should be the output of a finished `ucan run`."
        uri, newest = shlex.quote(self.folder.uri()), finished[-1]
        return (
            f"No release in {self.folder.uri()} has been published. Release {newest} was built, and then held back or "
            f"interrupted. `ucan report {uri} --release {newest}` shows its report, and "
            f"`ucan releases {uri} --use {newest}` publishes it."
        )

    def check(self, name: str, manifest: Manifest) -> None:
        """Raise `Damaged` if a file of the release is missing, has the wrong size, or is noted as damaged and still is.

        Only noted files are read.
        """
        folder = self.release(name)
        manifest.check_sizes(folder)
        noted = {file for note in read_notes(self.folder) if name in note.releases for file in note.files}
        for file in sorted(noted & manifest.files.keys()):
            manifest.files[file].verify(folder, file)

    def intact(self, name: str) -> Manifest | None:
        """Return the manifest of a release that is finished and passes `check`, or else None."""
        with contextlib.suppress(Damaged):
            if manifest := read_manifest(self.release(name)):
                self.check(name, manifest)
                return manifest
        return None

    def report(self, name: str | None = None) -> Report:
        """Return the report of the release `name`, or by default of the current one."""
        folder, manifest = self.open(name)
        report = Report.model_validate_json(manifest.read(folder, REPORT))
        # The stored path is relative, and a report of version 0.1 has no space id.
        return report.model_copy(update={"aligned": folder.uri(report.aligned), "space": manifest.space})

    def current(self) -> str | None:
        """Return the name of the current release, or None if none has been published."""
        pointer = self.pointer()
        return pointer.release if pointer else None

    def pointer(self) -> Pointer | None:
        """Return the latest switch, or None if there has been none."""
        return next(self.pointers(), None)

    def pointers(self) -> Iterator[Pointer]:
        """Yield every switch that there has been, latest first."""
        for number in reversed((self.folder / "current").children()):
            if re.fullmatch(r"\d{8}", number):
                yield self._read_pointer(number)

    def was_published(self, name: str) -> bool:
        """Return whether this release is current, or ever has been."""
        return any(pointer.release == name for pointer in self.pointers())

    def move_pointer(self, seen: Pointer | None, name: str, chosen: bool = False) -> bool:
        """Name a release as the current one, once it is on disk. Return False if the pointer is no longer `seen`."""
        self._flush(name)
        number = seen.number + 1 if seen else 1
        # The random `write` lets `claim` recognise this very write, if the store's answer to it is lost.
        body = {"release": name, "chosen": chosen, "at": datetime.now(UTC).isoformat(), "write": secrets.token_hex(8)}
        return self.folder.claim(f"current/{number:08d}", _POINTER, json.dumps(body).encode())

    def use(self, name: str) -> None:
        """Make a release the current one at a person's request, whatever the gate says. It must not be damaged."""
        while True:
            seen = self.pointer()
            self.check(name, self.open(name)[1])
            if self.move_pointer(seen, name, chosen=True):
                self.confirm_switch(seen, name)
                return

    def confirm_switch(self, seen: Pointer | None, name: str) -> None:
        """Call this after moving the pointer from `seen` to `name`. If `name` is being removed, undo that and raise.

        A removal deletes the manifest and then looks at the pointer, and a switch does the two the other way round.
        At least one of them therefore sees the other.
        """
        if not self.is_finished(name):
            if seen:
                self.move_pointer(Pointer(seen.number + 1, name, chosen=True), seen.release, chosen=True)
            raise UcanError(f"Release {name} is being removed, so it cannot be made current.")

    def _flush(self, name: str) -> None:
        """Flush a local release. Its run has flushed all but the manifest, but it may have been copied here."""
        if self.folder.is_local:
            files = self.release(name).files(skip=lambda folder: folder == WORK)
            with contextlib.suppress(FileNotFoundError):  # It is being removed, which the caller finds out.
                self.folder.flush(f"releases/{name}/{file}" for file in files)

    def _read_pointer(self, number: str) -> Pointer:
        name = f"current/{number}/{_POINTER}"
        try:
            body = json.loads(self.folder.read(name))
            return Pointer(int(number), body["release"], body.get("chosen", False))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise UcanError(
                f"{self.folder.uri(name)} cannot be read. Remove its folder to go back to the release before."
            ) from None
