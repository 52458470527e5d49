"""Replacing some files of a finished release, so that it is whole at every moment. Only `ucan forget` does this.

1. Each new file is written under `pending/`, by its checksum. No reader looks at it yet.
2. The manifest is replaced. This one write is the switch, and from then on a reader that finds an old file under a
   name turns to the pending one.
3. Each pending file is put in its place, and the files that the manifest no longer lists are removed.

No file is changed in place, so other hard links to the old files stay valid. A process that is killed before step 2 has
changed nothing, and after it `install` can be called again.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ucan_dist.release.cleanup import is_product_file
from ucan_dist.release.manifest import MANIFEST, PENDING, Manifest, Stamp
from ucan_dist.release.workspace import WORK
from ucan_dist.storage.folder import THREADS, Folder

T = TypeVar("T")

UNCHANGED, DROPPED = "unchanged", "dropped"
"""What an edit returns in place of a file's new bytes, if the file stays as it is or is removed."""


class SharedWork:
    """What the revisions of an output's releases share, so that a file that several have is read and written once."""

    def __init__(self) -> None:
        self.edits: dict[Hashable, tuple[Stamp | str, Any]] = {}
        """The outcome of each edit that has been made: the new stamp, `UNCHANGED` or `DROPPED`, and its findings."""
        self.copies: dict[Stamp, tuple[Folder, str]] = {}
        """Where a file with each stamp may be found."""
        self.written: set[Stamp] = set()
        """The files that this process has written, which need no checking."""

    def offer(self, folder: Folder, manifest: Manifest) -> None:
        """Let later revisions link to the files of this release."""
        self.copies |= {stamp: (folder, name) for name, stamp in manifest.files.items()}


class Revision:
    """The changes to one release. Threads may share it.

    Edits of equal files are taken to have equal outcomes in all revisions that have the same `purpose`.
    """

    def __init__(self, folder: Folder, manifest: Manifest, shared: SharedWork, purpose: Hashable) -> None:
        self.folder, self.manifest, self._shared, self._purpose = folder, manifest, shared, purpose
        self.files = dict(manifest.files)
        """The stamps that the new manifest will have."""
        self._lock = threading.Lock()

    def read(self, name: str) -> bytes:
        """Return a file as the changes so far have left it, or raise `Damaged`."""
        with self.manifest.noting_damage(self.folder, name):
            return self.files[name].read(self.folder, name)

    def edit(self, name: str, change: Callable[[bytes], tuple[Any, T]]) -> T:
        """Replace a file by `change(its bytes)[0]`, and return the rest of that result.

        If another release has had the same file, `change` is not called, and this one gets a link to the result.
        """
        key = self._purpose, name, self.files[name]
        if key in self._shared.edits:
            outcome, findings = self._shared.edits[key]
            if outcome == DROPPED:
                self.drop(name)
            if not isinstance(outcome, Stamp) or self._link(name, outcome):
                return findings
        data, findings = change(self.read(name))
        if isinstance(data, str) and data == DROPPED:
            self.drop(name)
        self._shared.edits[key] = data if isinstance(data, str) else self.write(name, data), findings
        return findings

    def write(self, name: str, data: Any) -> Stamp:
        """Give a file the bytes of any buffer, and return its new stamp."""
        stamp = Stamp.of_file(name, data)
        if stamp.checksum == self.files[name].checksum:
            return self.files[name]
        if not self._link(name, stamp):
            self.folder.write(stamp.pending_name, data)
            with self._lock:
                self.files[name] = stamp
                self._shared.written.add(stamp)
        return stamp

    def drop(self, name: str) -> None:
        """Take a file out of the release."""
        with self._lock:
            self.files.pop(name, None)

    def commit(self, check_allowed: Callable[[], None], **fields: Any) -> Manifest | None:
        """Switch to the new files, with these `fields` of the manifest changed. Return the new manifest.

        `check_allowed` is called just before the switch. The result is None if the release has been removed meanwhile.
        """
        manifest = self.manifest.model_copy(update={**fields, "files": self.files})
        self.folder.flush(
            stamp.pending_name for name, stamp in self.files.items() if stamp != self.manifest.files[name]
        )
        check_allowed()
        if not self.folder.has(MANIFEST):
            return None
        self.folder.write(MANIFEST, manifest.to_bytes(), durably=True)
        install(self.folder, manifest)
        self._shared.offer(self.folder, manifest)
        return manifest

    def _link(self, name: str, stamp: Stamp) -> bool:
        """Take the file with this stamp from another release, and return whether there was a sound one."""
        if stamp != self.files[name]:
            source, source_name = self._shared.copies.get(stamp, (None, ""))
            if source is None or (stamp not in self._shared.written and stamp.fault_at(source, source_name)):
                return False
            try:
                self.folder.copy_from(source, source_name, stamp.pending_name)
            except FileNotFoundError:  # That release is being removed.
                return False
        with self._lock:
            self.files[name] = stamp
        return True


def leftovers(folder: Folder, manifest: Manifest) -> list[str]:
    """Return the files of a revision that is unfinished, and any others of ours that the manifest does not list."""
    present = folder.files(skip=lambda name: name == WORK)
    unlisted = (name for name in present if name not in manifest.files and name != MANIFEST)
    return [name for name in unlisted if is_product_file(name) and not name.startswith(f"{WORK}/")]


def install(folder: Folder, manifest: Manifest) -> None:
    """Put the pending files that the manifest lists in their places, and then remove all `leftovers`."""
    extra = set(leftovers(folder, manifest))
    pending = {name: stamp.pending_name for name, stamp in manifest.files.items() if stamp.pending_name in extra}
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda name: folder.copy_from(folder, pending[name], name), pending))
    folder.flush(pending)
    folder.remove(sorted(extra))
    with contextlib.suppress(FileNotFoundError):
        folder.flush({name.rpartition("/")[0] for name in extra} - {""})  # A power cut must not bring them back.
    folder.remove_if_empty([PENDING])
