"""Local paths for a release's files, so that they can be memory-mapped, with a cache on disk for remote ones."""

import contextlib
import mmap
import os
import tempfile
import time
from pathlib import Path

from ucan_dist.errors import UcanError
from ucan_dist.release.manifest import Manifest, Stamp
from ucan_dist.release.output import Output
from ucan_dist.release.repair import readable_manifests
from ucan_dist.release.tombstone_log import TombstoneLog
from ucan_dist.storage.damage import Damaged, damaged
from ucan_dist.storage.folder import STAGED, Folder
from ucan_dist.storage.hashing import fingerprint

DEFAULT_GIGABYTES = 20
"""The size of the cache unless `UCAN_CACHE_GB` sets it. More saves downloads, and takes more of the temporary disk."""
WRITING_SECONDS = 60
"""A half-written file that has not grown for this long was left by a process that was killed."""


def local_path(folder: Folder, manifest: Manifest, name: str, copy: bool = False) -> str:
    """Return a local path at which the release's file `name` matches its checksum, or raise `Damaged`.

    A remote file is downloaded into the cache, under its checksum, so releases that share it download it once. With
    `copy`, a local file goes into the cache too. A long-lived process needs that, because it dies if a file that it has
    mapped is cut short, or is removed from a network disk.
    """
    stamp = manifest.files[name]
    if folder.is_local:
        with manifest.noting_damage(folder, name):
            path = stamp.at_either_name(name, lambda name: _check(Path(folder.path(name)), stamp))
        if not copy and path == folder.path(name):  # A pending file is about to be removed.
            return path
    cached = _cache_folder() / f"{stamp.checksum}.ucan"
    try:
        os.utime(cached)  # The time of change records the last use.
        _check(cached, stamp)
    except (Damaged, FileNotFoundError):
        _make_room(cached.parent, stamp.size)
        with manifest.noting_damage(folder, name):
            Folder.at(str(cached.parent)).write(cached.name, stamp.read(folder, name))
    return str(cached)


def purge_cache(output: Output, log: TombstoneLog, again: bool = True) -> None:
    """Remove every cached file but those of the output's erased releases. A mapped file stays readable.

    The cache does not record which output a file came from, so those of other outputs go too. Without `again`, nothing
    is done if the cache has been purged since the last entry of the log.
    """
    if not log.mark or not _cache_path().is_dir():
        return
    folder = _cache_folder()
    done = folder / f"{fingerprint(output.folder.uri())}.purged"
    if not again and done.exists() and done.read_text() == log.mark:
        return
    manifests = (manifest for _, manifest in readable_manifests(output) if not log.after(manifest.erased))
    clean = {stamp.checksum for manifest in manifests for stamp in manifest.files.values()}
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process is purging too.
            is_abandoned = STAGED.fullmatch(path.name) and time.time() - path.stat().st_mtime > WRITING_SECONDS
            if is_abandoned or (path.suffix == ".ucan" and path.stem not in clean):
                path.unlink()
    done.write_text(log.mark)


def _check(path: Path, stamp: Stamp) -> str:
    """Return the path, or raise `Damaged` unless the file matches its stamp. Mapping it is quicker than reading it."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size != stamp.size:
                raise damaged(str(path), "has the wrong size")
            if stamp.size:  # An empty file cannot be mapped.
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    if not stamp.matches(data):
                        raise damaged(str(path), "does not match its checksum")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise damaged(str(path), "is missing") from None
    return str(path)


def _cache_path() -> Path:
    return Path(os.environ.get("UCAN_CACHE") or Path(tempfile.gettempdir()) / f"ucan-dist-cache-{os.getuid()}")


def _cache_folder() -> Path:
    """Return the cache's folder, and create it if need be. The default one must be this user's own."""
    path = _cache_path()
    path.mkdir(0o700, parents=True, exist_ok=True)
    if not os.environ.get("UCAN_CACHE") and path.lstat().st_uid != os.getuid():
        raise UcanError(f"The cache {path} belongs to another user. Set UCAN_CACHE to a folder of your own.")
    return path


def _make_room(folder: Path, size: int) -> None:
    """Remove the least recently used files until `size` more bytes fit. A mapped file stays readable."""
    room = float(os.environ.get("UCAN_CACHE_GB", DEFAULT_GIGABYTES)) * 1e9 - size
    with contextlib.suppress(FileNotFoundError):  # Another process is making room too.
        for path in sorted(folder.glob("*.ucan"), key=lambda file: -file.stat().st_mtime):
            room -= path.stat().st_size
            if room < 0:
                path.unlink()
