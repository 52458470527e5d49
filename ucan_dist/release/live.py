"""The shards of an open release, kept in step with `ucan forget`.

A new tombstone hides its rows at once, by a mask. Once the release has been erased, its new files take the place of the
old ones, and the mask is dropped.
"""

import contextlib
import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ucan_dist.data.tombstones import Tombstones
from ucan_dist.errors import UcanError, explained
from ucan_dist.index.shard import Shard
from ucan_dist.index.shard_set import FetchRequest, FetchResult, LocalShards, RankRequest, RankResult
from ucan_dist.records import Report
from ucan_dist.release import tombstone_log
from ucan_dist.release.cache import local_path, purge_cache
from ucan_dist.release.manifest import MANIFEST, Manifest, read_manifest
from ucan_dist.release.output import Output
from ucan_dist.release.tombstone_log import TombstoneLog
from ucan_dist.storage.folder import Folder

T = TypeVar("T")

POLL_SECONDS = 1.0
"""How often the store is asked for new tombstones, which takes one request."""
LOCAL_POLL_SECONDS = 0.05
"""The same for a query that reads a local release. Looking takes tens of microseconds, which is then not noticed."""
WAIT_SECONDS = 3.0
"""A query waits this long for the store's answer, and then goes on with the tombstones that it knows."""


class _Version(NamedTuple):
    """The release as one of its manifests has it."""

    manifest: Manifest
    shards: LocalShards
    report: Callable[[], Report]
    file_identity: object
    """For a release that is mapped where it lies: what tells this manifest's file from one that has replaced it."""


class LiveShards:
    """A `ShardSet` over the shards that `select` picks from a manifest. Threads may share it.

    A `resident` one copies and opens every file at once, and polls in a thread of its own, so that no query waits for
    the store. Any other polls before a query, if it has not done so lately.
    """

    def __init__(
        self,
        output: Output,
        folder: Folder,
        manifest: Manifest,
        select: Callable[[Manifest], Mapping[str, Sequence[Shard]]],
        resident: bool,
    ) -> None:
        self._output, self._folder, self._select, self._resident = output, folder, select, resident
        self._is_in_place = folder.is_local and not resident
        self._lock, self._reopening = threading.Lock(), threading.Lock()
        self._polled, self._poller = time.monotonic(), threading.Thread()
        self._deadline, self._problem = 0.0, ""
        self._log = TombstoneLog.read_from(output.folder, manifest.erased)
        self._version = self._open(manifest, None, None)
        if not self._is_in_place:
            purge_cache(output, self._log, again=False)
        if resident:
            self._call(self._load)
            self._poller = _start(_poll_while_open, weakref.ref(self))

    @property
    def manifest(self) -> Manifest:
        """The release's manifest, which an erasure replaces."""
        return self._call(lambda version: version.manifest)

    def report(self) -> Report:
        """Return the release's report."""
        return self._call(lambda version: version.report())

    def locate(self, name: str) -> str:
        """Return a local path of one of the release's files."""
        return self._call(lambda version: local_path(self._folder, version.manifest, name, self._resident))

    def fetch(self, requests: Sequence[FetchRequest]) -> list[FetchResult]:
        """Return the rows that each request asks for."""
        return self._call(lambda version: version.shards.fetch(requests))

    def rank(self, requests: Sequence[RankRequest]) -> list[RankResult]:
        """Return the hits for each request."""
        return self._call(lambda version: version.shards.rank(requests))

    def poll(self) -> None:
        """Hide the rows of any new tombstones, and switch to the erased files if there are any yet."""
        started = time.monotonic()
        with self._logging_errors():
            has_new = self._extend_log()
            is_watched = self._is_in_place or self._reopening.locked()  # `_call` sees a local manifest change.
            if not is_watched and (has_new or self._hidden(self._version.manifest)):
                if self._resident:  # Downloading may take minutes, and later tombstones must not wait for it.
                    _start(self._logging_errors()(self._reopen))
                else:
                    self._reopen()
        self._polled = started

    def _call(self, read: Callable[[_Version], T]) -> T:
        """Return `read` of the present version, and read again if the release was erased meanwhile."""
        if not self._resident:
            self._poll_if_due()
        while True:
            version = self._version
            try:
                result = read(version)
            except (UcanError, OSError, RuntimeError, ValueError, IndexError) as error:
                if getattr(error, "exit_code", 1) == 1 and self._reopen() is not version.manifest:
                    continue
                raise
            # A file that is mapped where it lies may have been replaced between its check and its opening. No file is
            # replaced before the manifest is.
            if not self._is_in_place or self._identity() == version.file_identity or self._reopen() is version.manifest:
                return result

    @contextlib.contextmanager
    def _logging_errors(self) -> Iterator[None]:
        """Log an error once and go on, since a store that is down must not stop the queries that need nothing of it."""
        try:
            yield
        except Exception as error:
            if (problem := str(explained(error))) != self._problem:
                self._problem = problem
                logging.getLogger("ucan_dist").warning("Warning: cannot follow the forgotten rows: %r", problem)

    def _poll_if_due(self) -> None:
        interval = LOCAL_POLL_SECONDS if self._is_in_place else POLL_SECONDS
        if self._polled > max(tombstone_log.last_local_change, time.monotonic() - interval):
            return
        if self._is_in_place:
            self.poll()
            return
        with self._lock:
            if not self._poller.is_alive():
                self._poller, self._deadline = _start(self.poll), time.monotonic() + WAIT_SECONDS
        self._poller.join(max(0, self._deadline - time.monotonic()))

    def _extend_log(self) -> bool:
        """Read the log's new entries, hide their rows, and return whether there were any."""
        log = self._log.extended()
        with self._lock:
            if len(log.entries) <= len(self._log.entries):
                return False
            self._log, version = log, self._version
            self._version = self._open(version.manifest, version, version.file_identity)
        return True

    def _reopen(self) -> Manifest:
        """Switch to the release's stored manifest if that is a newer one, and return the manifest in use."""
        with self._reopening:
            identity, manifest, old = self._identity(), read_manifest(self._folder), self._version
            if manifest is None or manifest.erased == old.manifest.erased:
                with self._lock:
                    self._version = self._version._replace(file_identity=identity)
                return old.manifest
            self._extend_log()
            new = self._open(manifest, old, identity)
            if self._resident:
                self._load(new)
            with self._lock:
                self._version = self._open(manifest, new, identity)  # More tombstones may have come.
            if not self._is_in_place:
                purge_cache(self._output, self._log)
            return manifest

    def _open(self, manifest: Manifest, earlier: _Version | None, identity: object) -> _Version:
        """Return the version for a manifest. It shares with an `earlier` one the shards that are the same in both."""
        locate = functools.partial(local_path, self._folder, manifest, copy=self._resident)
        shards = LocalShards(
            self._select(manifest), locate, self._hidden(manifest), earlier.shards if earlier else None
        )
        if earlier and earlier.manifest is manifest:
            return _Version(manifest, shards, earlier.report, identity)
        return _Version(
            manifest, shards, functools.cache(functools.partial(self._output.report, manifest.name)), identity
        )

    def _load(self, version: _Version) -> None:
        version.report()
        version.shards.open_all(version.manifest.settings["columns"]["weight"], version.manifest.display)

    def _hidden(self, manifest: Manifest) -> Tombstones:
        return self._log.not_erased_from(manifest)

    def _identity(self) -> object:
        if self._is_in_place:
            with contextlib.suppress(OSError):
                status = os.stat(self._folder.path(MANIFEST))
                return status.st_ino, status.st_mtime_ns
        return None


def _start(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="ucan-tombstones", daemon=True)
    thread.start()
    return thread


def _poll_while_open(reference: "weakref.ref[LiveShards]") -> None:
    while True:
        time.sleep(POLL_SECONDS)
        if (shards := reference()) is None:
            return
        shards.poll()
        del shards
