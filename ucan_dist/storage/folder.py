"""A folder on a local disk or in any fsspec store. Files are written whole, so a reader never sees half of one."""

import contextlib
import copy
import errno
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from ucan_dist.errors import InputError, UcanError, first_line
from ucan_dist.storage.retries import is_unanswered, lacks_credentials, retry_transient
from ucan_dist.storage.traffic import traffic

T = TypeVar("T")

THREADS = 16
"""The storage requests that run side by side. They mostly wait, so this need not follow the number of cores."""
STAGED = re.compile(r"\.[0-9a-f]{32}\.partial")
"""The name of a local file while it is being written."""
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
"""The extra of ucan-dist that installs the client for each protocol."""
_SECRET = re.compile(r"://[^/@:]*:(?!\d+/)[^@]*@|[?&][\w-]*(sig|signature|token|key)=", re.IGNORECASE)
"""Finds a password before a URI's host, or a signature in its query."""
_NO_HANDLER = logging.NullHandler()


def check_reachable(uri: str) -> None:
    """Raise an error at once if the store at `uri` does not answer, or if there are no credentials for it.

    Other operations wait out an outage. A store that has never answered is more likely misnamed than down.
    """
    folder = Folder.at(uri)
    try:
        folder.fs.info(folder.path("releases"))
    except Exception as error:  # Any answer will do, even a refusal.
        if lacks_credentials(error):
            raise InputError(f"Cannot open {uri}: {first_line(error)} Set up credentials for it.") from None
        if is_unanswered(error):
            raise UcanError(f"Cannot reach {uri}: {first_line(error)} Check the endpoint and the network.") from None


def _storage_options(protocol: str, uri: str) -> dict[str, Any]:
    """Return the arguments for the fsspec client of a URI."""
    options = fsspec.get_filesystem_class(protocol)._get_kwargs_from_urls(uri)
    if _EXTRAS.get(protocol) == "s3":  # botocore's default of five tries would add up to 15 seconds to each retry.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 3}} | configured
    if _EXTRAS.get(protocol) == "gcs":  # gcsfs logs each error that it raises, and without a handler Python prints it.
        logging.getLogger("gcsfs").addHandler(_NO_HANDLER)
    return {**options, "use_listings_cache": False}  # Another run may write at any time.


class Folder:
    """A folder in a store. Its operations are retried through short outages.

    A file's name is relative to the folder, with `/` between its parts, and the empty name is the folder itself.
    `folder / name` is a subfolder.
    """

    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        self.fs, self.root = fs, root.rstrip("/") or "/"
        self.is_local = isinstance(fs, LocalFileSystem)
        self._host: tuple[str, str] | None = None
        """For stores whose paths leave out the host: the start of the URI, and the start of the path that it gives."""

    @classmethod
    def at(cls, uri: str) -> "Folder":
        """Return the folder at a local path or a URI, which need not exist. No request is made."""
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
        folder = cls(fs, fs._strip_protocol(uri))
        if not folder.is_local and (authority := uri.partition("://")[2].partition("/")[0]):
            path_start = fs._strip_protocol(f"{protocol}://{authority}/x").removesuffix("x").rstrip("/")
            if authority not in path_start:
                folder._host = f"{protocol}://{authority}", path_start
        return folder

    def with_root(self, root: str) -> "Folder":
        """Return the folder at another path of the same store."""
        folder = copy.copy(self)
        folder.root = root.rstrip("/") or "/"
        return folder

    def __truediv__(self, name: str) -> "Folder":
        return self.with_root(self.path(name))

    def path(self, name: str) -> str:
        """Return a file's path as the store's fsspec client takes it."""
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def uri(self, name: str = "") -> str:
        """Return a URI from which `Folder.at` reaches the same place, on any machine."""
        if self._host:
            uri_start, path_start = self._host
            return f"{uri_start}/{self.path(name).removeprefix(path_start).lstrip('/')}"
        return self.path(name) if self.is_local else self.fs.unstrip_protocol(self.path(name))

    @retry_transient
    def details(self, name: str = "") -> dict[str, Any] | None:
        """Return fsspec's details of a file or folder, or None if the store says that there is none.

        fsspec's own `exists`, `isfile` and `isdir` return False on any error. This raises the error.
        """
        try:
            return dict(self.fs.info(self.path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def has(self, name: str) -> bool:
        """Return whether a file or folder exists. An error from the store is raised, never taken for a no."""
        return self.details(name) is not None

    @retry_transient
    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Return a file's bytes from `start` to `stop`, or by default all of them."""
        data: bytes = self.fs.cat_file(self.path(name), start=start, end=stop)
        traffic["read"] += len(data)
        return data

    def read_many(self, spans: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Return the bytes of each span (name, start, stop). From a remote store they are read side by side."""
        return self._map(lambda span: self.read(*span), spans)

    def _map(self, request: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Make a request for each item. Threads help only where each request waits on a network."""
        if self.is_local:
            return list(map(request, items))
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(request, items))

    @contextlib.contextmanager
    def refusing_if_unwritable(self) -> Iterator[None]:
        """Turn an error that says that the folder cannot be changed into an `InputError` that names the folder."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # A full disk has a message of its own.
                raise
            raise InputError(
                f"Cannot write to {self.uri()}: {str(error.strerror or error).rstrip('.')}. "
                "Check that the path is right, and that you may write and delete there."
            ) from None

    def check_writable(self) -> None:
        """Raise an `InputError` unless a file can be written here. Call it before long work."""
        trial = f".{uuid.uuid4().hex}.partial"
        with self.refusing_if_unwritable():
            self.write(trial, b"")
        with contextlib.suppress(PermissionError):  # A bucket may allow writing and not deleting.
            self.remove([trial])

    def read_if_there(self, name: str) -> bytes | None:
        """Return a file's bytes, or None if the store says that there is no such file."""
        try:
            return self.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    @retry_transient
    def open(self, name: str) -> Any:
        """Open a file for pyarrow to read. A local one is a native file, which pyarrow reads without the GIL."""
        return pa.OSFile(self.path(name)) if self.is_local else self.fs.open(self.path(name), "rb", cache_type="none")

    @retry_transient
    def write(self, name: str, data: Any, durably: bool = False) -> None:
        """Create or replace a file with the bytes of any buffer, atomically. Missing folders are created.

        With `durably`, even a power cut leaves either the old file or the new one.
        """
        if self.is_local:
            with self._staged(Path(self.path(name))) as staged:
                staged.write_bytes(data)
                if durably:
                    _fsync(staged)
            if durably:
                self.flush([name])
        else:
            self.fs.pipe_file(self.path(name), bytes(data))
        traffic["written"] += memoryview(data).nbytes

    def flush(self, names: Iterable[str]) -> None:
        """Wait until these local files, and the folders from this one down to them, would survive a power cut.

        An object store has stored a file durably by the time that it answers the write.
        """
        if self.is_local:
            paths = {self.root / path for name in names for path in (Path(name), *Path(name).parents)}
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(_fsync, paths))

    @retry_transient
    def claim(self, folder: str, name: str, data: bytes) -> bool:
        """Create `folder` with one file in it, unless it exists, and return whether this call did.

        Of several writers who try at once, exactly one succeeds. Each must write different `data`.
        """
        try:
            if self.is_local:
                # A rename replaces a file silently, but not a folder that holds something.
                with self._staged(Path(self.path(folder))) as staged:
                    staged.mkdir()
                    (staged / name).write_bytes(data)
                    self.with_root(str(staged)).flush([name])
            else:
                self.fs.pipe_file(self.path(f"{folder}/{name}"), data, mode="create")
        except OSError:
            existing = self.read_if_there(f"{folder}/{name}")
            if existing is None:
                raise
            return existing == data  # An earlier try of this same write may have succeeded without an answer.
        self.flush([folder])
        return True

    def check_exclusive_create(self, trial: str) -> None:
        """Raise an `InputError` unless `claim` has exactly one winner here. This leaves a folder named `trial`."""
        # fsspec's fallback for stores such as HDFS and SFTP looks first and then writes, so two writers can both win.
        only_looks = not self.fs.async_impl and type(self.fs).pipe_file is fsspec.AbstractFileSystem.pipe_file
        try:
            if only_looks and not self.is_local:
                problem = "Its fsspec client has no such operation."
            elif self.claim(trial, "claim", b"first") and not self.claim(trial, "claim", b"second"):
                return
            else:
                problem = "It let a second writer replace the first one's file."
        except (OSError, NotImplementedError, TypeError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            problem = f"A trial failed: {first_line(error)}"
        raise InputError(
            f"The storage at {self.uri()} has no exclusive create, which publishing a release needs. {problem} "
            "Use S3, GCS, or a disk on which a folder can be renamed."
        )

    @retry_transient
    def copy_from(self, other: "Folder", name: str, new_name: str | None = None) -> None:
        """Give this folder the file `name` of `other`, under that or a new name, as cheaply as the stores allow.

        That is a hard link on a disk, a copy inside an object store, and otherwise a read and a write.
        """
        new_name = new_name or name
        if self.is_local and other.is_local:
            with self._staged(Path(self.path(new_name))) as staged:
                try:
                    staged.hardlink_to(other.path(name))
                except OSError:
                    shutil.copyfile(other.path(name), staged)
        elif self.fs == other.fs:
            self.fs.cp_file(other.path(name), self.path(new_name))
        else:
            self.write(new_name, other.read(name))

    @retry_transient
    def files(self, skip: Callable[[str], bool] = lambda name: False) -> dict[str, dict[str, Any]]:
        """Return fsspec's details of every file below the folder, by name. A folder that is not there has none.

        A folder that cannot be listed raises the store's error, unless `skip` is true of its name: where folders are
        listed one by one, those are not entered.
        """
        if self.fs.async_impl and self.fs.protocol[0] in _EXTRAS:  # S3 and GCS list a whole tree, and raise errors
            entries = self.fs.find(self.root, detail=True).values()
        else:  # fsspec's own `find` would pass over a folder that it cannot list.
            entries = self._walk(self.root, skip)
        return {
            self._name_of(details["name"]): details
            for details in sorted(entries, key=lambda details: details["name"])
            if details["type"] != "directory" and not details["name"].endswith("/")  # A console's empty "folder".
        }

    def _walk(self, path: str, skip: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        for details in self._list(path, detail=True):
            if details["type"] != "directory":
                yield details
            elif details["name"].rstrip("/") != path and not skip(self._name_of(details["name"])):
                yield from self._walk(details["name"].rstrip("/"), skip)

    def _list(self, path: str, detail: bool) -> list[Any]:
        try:
            return list(self.fs.ls(path, detail=detail))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _name_of(self, path: str) -> str:
        return path[len(self.root) :].strip("/")

    @retry_transient
    def children(self) -> list[str]:
        """Return the names of the files and folders directly in this one. A folder that is not there has none."""
        paths = self._list(self.root, detail=False)
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self.root)

    def remove(self, names: Iterable[str]) -> None:
        """Remove files, or raise the store's error. A file that is not there counts as removed."""
        # One request for each file, since fsspec's `rm` takes paths as patterns, and s3fs drops a batch's errors.
        self._map(self._remove_file, names)

    @retry_transient
    def _remove_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def remove_if_empty(self, folders: Iterable[str]) -> None:
        """Remove those of these subfolders that are empty. An object store has no empty folders."""
        if not self.is_local:
            return
        for name in folders:
            with contextlib.suppress(OSError):
                os.rmdir(self.path(name))

    def clear(self) -> None:
        """Remove the folder and all that is in it."""
        self.remove(self.files())
        if self.is_local:
            shutil.rmtree(self.root, ignore_errors=True)  # Only empty folders are left.

    @contextlib.contextmanager
    def _staged(self, path: Path) -> Iterator[Path]:
        """Yield a hidden path beside `path`, which is renamed to it if the block succeeds and removed if not."""
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            yield staged
            staged.rename(path)
        finally:
            with contextlib.suppress(OSError):  # It is gone already, or the error that is being raised says more.
                if staged.is_dir():
                    shutil.rmtree(staged)
                staged.unlink()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some network disks cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
