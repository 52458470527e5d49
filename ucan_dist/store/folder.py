"""A folder on a local disk or in any fsspec store, with whole-file writes that readers never see half of."""

import contextlib
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from ucan_dist.errors import InputError, UcanError, first_line
from ucan_dist.store.patience import is_kind, is_unanswered, patient

THREADS = 16
STAGED = re.compile(r"\.[0-9a-f]{32}\.partial")
"""The name of a local file while it is being written."""
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_SECRET = re.compile(r"://[^/@:]*:(?!\d+/)[^@]*@|[?&][\w-]*(sig|signature|token|key)=", re.IGNORECASE)

traffic: Counter[str] = Counter()
"""Bytes that this process has "read" and "written"."""


def check_reachable(uri: str) -> None:
    """A store that has never answered is more likely misnamed than down, so it is not waited for."""
    folder = Folder.at(uri)
    try:
        folder.fs.exists(folder.path("releases"))
    except Exception as error:  # any answer will do, even a refusal
        if is_kind(error, {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}):
            raise InputError(f"Cannot open {uri}: {first_line(error)} Set up credentials for it.") from None
        if is_unanswered(error):
            raise UcanError(f"Cannot reach {uri}: {first_line(error)} Check the endpoint and the network.") from None


def _storage_options(protocol: str, uri: str) -> dict[str, Any]:
    options = fsspec.get_filesystem_class(protocol)._get_kwargs_from_urls(uri)
    if _EXTRAS.get(protocol) == "s3":  # botocore's own five tries would take up to 15 seconds of each of ours
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 3}} | own
    return {**options, "use_listings_cache": False}  # another run may write at any time


class Folder:
    """Names are relative to the folder, with `/` between their parts."""

    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        self.fs, self.root = fs, root.rstrip("/") or "/"
        self.is_local = isinstance(fs, LocalFileSystem)

    @classmethod
    def at(cls, uri: str) -> "Folder":
        protocol = fsspec.core.split_protocol(uri)[0] or "file"
        if protocol != "file" and _SECRET.search(uri):
            raise InputError(
                "A URI holds a password or a signature, which would then stand in logs and in the release. Give "
                "credentials through the environment, or through fsspec's configuration."
            )
        try:
            fs = fsspec.filesystem(protocol, **_storage_options(protocol, uri))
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
    def has(self, name: str) -> bool:
        return bool(self.fs.exists(self.path(name)))

    @patient
    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        data: bytes = self.fs.cat_file(self.path(name), start=start, end=stop)
        traffic["read"] += len(data)
        return data

    def read_many(self, spans: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Byte ranges of files, side by side where each read waits on a network."""
        with ThreadPoolExecutor(THREADS) as pool:
            return list((map if self.is_local else pool.map)(lambda span: self.read(*span), spans))

    def check_writable(self) -> None:
        """Before long work whose result is to go here."""
        trial = f".{uuid.uuid4().hex}.partial"
        try:
            self.write(trial, b"")
        except OSError as error:
            raise InputError(f"Cannot write to {self.uri()}: {error.strerror or error}.") from None
        with contextlib.suppress(PermissionError):  # a bucket may allow writing alone
            self.remove([trial])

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
        paths = [self.path(name) for name in names]
        if self.is_local:
            for path in paths:
                Path(path).unlink(missing_ok=True)
        elif paths:
            self.fs.rm(paths)

    def remove_if_empty(self, folders: Iterable[str]) -> None:
        """Only a disk has empty folders."""
        for name in folders if self.is_local else ():
            with contextlib.suppress(OSError):
                os.rmdir(self.path(name))

    def clear(self) -> None:
        """Removes the folder and all that is in it."""
        if self.is_local:
            shutil.rmtree(self.root, ignore_errors=True)  # another run may be at it too
        else:
            self.remove(self.files())

    @contextlib.contextmanager
    def _staged(self, path: Path) -> Iterator[Path]:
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
