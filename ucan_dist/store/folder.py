"""A folder on a local disk or in any fsspec store, with whole-file writes that readers never see half of."""

import contextlib
import errno
import functools
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from ucan_dist.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 16
PAUSES = (0.5, 1, 2, 4, 8, 15, 30)
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG}
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}

traffic: Counter[str] = Counter()
"""Bytes that this process has "read" and "written"."""


def patient(action: Callable[P, T]) -> Callable[P, T]:
    """Tries again for about a minute when a store fails in a way that may pass."""

    @functools.wraps(action)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> T:
        for pause in PAUSES:
            try:
                return action(*args, **kwargs)
            except Exception as error:
                if not _may_pass(error):
                    raise
            time.sleep(pause)
        return action(*args, **kwargs)

    return attempt


def _may_pass(error: Exception) -> bool:
    if isinstance(error, OSError):
        final = FileNotFoundError | FileExistsError | PermissionError | IsADirectoryError | NotADirectoryError
        return error.errno is not None and error.errno not in _LASTING and not isinstance(error, final)
    return any(kind.__name__ in ("HTTPClientError", "ConnectionError") for kind in type(error).__mro__)


class Folder:
    """Names are relative to the folder, with `/` between their parts."""

    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        self.fs, self.root = fs, root.rstrip("/") or "/"
        self.is_local = isinstance(fs, LocalFileSystem)

    @classmethod
    def at(cls, uri: str) -> "Folder":
        protocol = fsspec.core.split_protocol(uri)[0] or "file"
        try:
            # Another run may write at any time, so listings are never cached.
            fs = fsspec.filesystem(
                protocol, **fsspec.get_filesystem_class(protocol)._get_kwargs_from_urls(uri), use_listings_cache=False
            )
        except ImportError as error:
            advice = f"Install ucan-dist with its {_EXTRAS[protocol]} extra." if protocol in _EXTRAS else error
            raise InputError(f"Cannot open {uri}. {advice}") from None
        except ValueError:
            raise InputError(f'Cannot open {uri}: "{protocol}" is not a kind of storage that fsspec knows.') from None
        return cls(fs, fs._strip_protocol(uri))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.fs, self.path(name))

    def path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def uri(self, name: str = "") -> str:
        return self.path(name) if self.is_local else self.fs.unstrip_protocol(self.path(name))

    @patient
    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        data: bytes = self.fs.cat_file(self.path(name), start=start, end=stop)
        traffic["read"] += len(data)
        return data

    def read_many(self, spans: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Byte ranges of files, side by side where each read waits on a network."""
        with ThreadPoolExecutor(THREADS) as pool:
            return list((map if self.is_local else pool.map)(lambda span: self.read(*span), spans))

    def read_if_there(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    @patient
    def open(self, name: str) -> Any:
        """For pyarrow, which reads a local file without Python in the way."""
        return pa.OSFile(self.path(name)) if self.is_local else self.fs.open(self.path(name), "rb", cache_type="none")

    @patient
    def write(self, name: str, data: Any) -> None:
        """`data` is any buffer."""
        traffic["written"] += memoryview(data).nbytes
        if not self.is_local:
            self.fs.pipe_file(self.path(name), bytes(data))
            return
        with self._staged(Path(self.path(name))) as staged:
            staged.write_bytes(data)

    @patient
    def claim(self, folder: str, name: str, data: bytes) -> bool:
        """Creates `folder` holding one file, unless it is there. Of several who try at once, exactly one succeeds."""
        try:
            if self.is_local:
                # A rename replaces a file silently, but not a folder that holds something.
                with self._staged(Path(self.path(folder))) as staged:
                    staged.mkdir()
                    with open(staged / name, "wb") as file:
                        file.write(data)
                        os.fsync(file.fileno())
            else:
                self.fs.pipe_file(self.path(f"{folder}/{name}"), data, mode="create")
        except OSError:
            found = self.read_if_there(f"{folder}/{name}")
            if found is None:
                raise
            return found == data  # an earlier try of this same write may have landed unanswered
        return True

    @patient
    def copy_from(self, other: "Folder", name: str) -> None:
        """A hard link on a disk, and a copy inside the store otherwise, where both folders are in the same one."""
        if self.is_local and other.is_local:
            with self._staged(Path(self.path(name))) as staged:
                try:
                    staged.hardlink_to(other.path(name))
                except OSError:
                    shutil.copyfile(other.path(name), staged)
        elif self.fs == other.fs:
            self.fs.cp_file(other.path(name), self.path(name))
        else:
            self.write(name, other.read(name))

    @patient
    def files(self) -> dict[str, dict[str, Any]]:
        """fsspec's details of every file below the folder."""
        found = self.fs.find(self.root, detail=True)
        return {path[len(self.root) :].lstrip("/"): details for path, details in found.items()}

    @patient
    def children(self) -> list[str]:
        try:
            paths = self.fs.ls(self.root, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self.root)

    @patient
    def remove(self, names: Iterable[str]) -> None:
        """These files, and on a disk the folders that this leaves empty, this one included."""
        paths = [self.path(name) for name in names]
        if self.is_local:
            for path in paths:
                Path(path).unlink(missing_ok=True)
            for folder, _, _ in os.walk(self.root, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        elif paths:
            self.fs.rm(paths)

    @contextlib.contextmanager
    def _staged(self, path: Path) -> Any:
        """A hidden path beside `path`, which is renamed to it if all goes well and removed if not."""
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            yield staged
            staged.rename(path)
        finally:
            if staged.is_dir():
                shutil.rmtree(staged)
            staged.unlink(missing_ok=True)
