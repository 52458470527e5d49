"""Brings every release of an output up to its tombstones. `ucan forget` calls this, and so does every run.

What is left to do follows from the output alone, so whoever comes next finishes an erasure that was cut short.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ucan_dist.errors import UcanError
from ucan_dist.progress import Progress
from ucan_dist.release.cache import purge_cache
from ucan_dist.release.cleanup import is_product_file, remove, remove_work
from ucan_dist.release.lock import exclusive
from ucan_dist.release.manifest import Manifest, read_manifest
from ucan_dist.release.output import Output
from ucan_dist.release.revision import Revision, SharedWork, install, leftovers
from ucan_dist.release.tombstone_log import TOMBSTONES, TombstoneLog
from ucan_dist.release.workspace import WORK
from ucan_dist.storage.damage import Damaged

RUN_MARK = f"{WORK}/tombstones.txt"
"""In an unfinished release: the mark of the last entry of the log that its run knew of."""


@dataclass
class Erasure:
    """What one pass over an output has done."""

    ids: set[str] = field(default_factory=set)
    """The forgotten ids that some release had."""
    rows: dict[str, Counter[str]] = field(default_factory=dict)
    """For each release that has changed, how many rows each domain has lost."""
    marks: set[str | None] = field(default_factory=set)
    """The entries of the log that the releases had been erased for before."""
    removed: list[str] = field(default_factory=list)
    """The unfinished releases of dead runs that were removed."""
    building: list[str] = field(default_factory=list)
    """The releases whose runs are alive. Each run erases its own before it publishes."""
    failed: dict[str, str] = field(default_factory=dict)
    """Why each release that could not be erased was not. Readers go on hiding the rows."""


def is_up_to_date(output: Output, name: str, log: TombstoneLog) -> bool:
    """Return whether a release, finished or not, is known to have no row that `log` has a tombstone for."""
    if not log.entries:
        return True
    try:
        manifest = read_manifest(folder := output.release(name))
    except Damaged:
        return False
    return not log.after(manifest.erased if manifest else (folder.read_if_there(RUN_MARK) or b"").decode())


def has_work(output: Output, log: TombstoneLog) -> bool:
    """Return whether `erase` would change anything. This needs no lock, and no right to write."""

    def needs_erasing(name: str) -> bool:
        if not is_up_to_date(output, name, log):
            return output.is_finished(name) or _is_abandoned(output, name)
        manifest = read_manifest(output.release(name))
        return bool(manifest and leftovers(output.release(name), manifest))

    return bool(log.entries) and any(map(needs_erasing, output.names()))


def erase(output: Output, progress: Progress, known_ids: Mapping[str, str] | None = None) -> Erasure:
    """Erase the forgotten rows from every release, and from this machine's cache.

    `known_ids` gives the ids of some tombstones, which saves reading the shards of domains that lack them.
    """
    result = Erasure()

    def say_waiting() -> None:
        progress.note("Waiting for another process that is erasing rows from this output, or was until it was killed.")

    with progress.stage("erase"), exclusive(output.folder / TOMBSTONES / "lock", say_waiting) as check_held:
        # The oldest goes first. The gate and the page compare a release with an earlier one, and must see no loss.
        names = output.names()
        eraser = _OutputEraser(output, TombstoneLog.read(output.folder), known_ids or {}, check_held, result)
        for count, name in enumerate(names):
            progress.count(count, len(names))
            eraser.erase(name)
        purge_cache(output, eraser.log)
        progress.summary = f"{len(result.rows):,} of {len(names):,} releases were rewritten"
    return result


class _OutputEraser:
    def __init__(
        self,
        output: Output,
        log: TombstoneLog,
        known_ids: Mapping[str, str],
        check_held: Callable[[], None],
        result: Erasure,
    ) -> None:
        self._output, self.log, self._known_ids, self._check_held = output, log, known_ids, check_held
        self._result, self._shared = result, SharedWork()

    def erase(self, name: str) -> None:
        """Erase one release, or note why not."""
        output, folder = self._output, self._output.release(name)
        # This is asked first, because a live run may finish at any moment, and a dead one cannot.
        is_being_built = output.is_being_built(name)
        try:
            manifest = read_manifest(folder)
            if manifest:
                self._erase_finished(name, manifest)
        except UcanError as error:
            self._check_held()
            if output.is_finished(name):  # Otherwise it is being removed.
                self._result.failed[name] = f"{error.finding}." if isinstance(error, Damaged) else str(error)
        if is_being_built:
            self._result.building.append(name)
        elif output.is_finished(name):
            remove_work(output, name)
        elif not is_up_to_date(output, name, self.log):
            if name == output.current():
                self._result.failed[name] = "Its manifest is missing."
            elif remove(output, name):
                self._result.removed.append(name)

    def _erase_finished(self, name: str, manifest: Manifest) -> None:
        folder = self._output.release(name)
        self._check_held()
        install(folder, manifest)  # An earlier erasure may have been cut short.
        self._result.marks.add(manifest.erased)
        tombstones = self.log.not_erased_from(manifest)
        if not tombstones:
            self._shared.offer(folder, manifest)
            return
        # These bring in FAISS and the page's templates, for which neither a tombstone nor an ordinary run should wait.
        from ucan_dist.apps.forget.rows import erase_rows
        from ucan_dist.apps.forget.summaries import erase_summaries

        revision = Revision(folder, manifest, self._shared, (manifest.erased, *sorted(manifest.first_names.items())))
        try:
            erased = erase_rows(revision, tombstones, self._known_ids)
            erase_summaries(self._output, revision, tombstones, erased)
        except (UcanError, OSError):
            self._check_held()
            install(folder, manifest)  # This removes the files that were written for nothing.
            raise
        fields: dict[str, object] = {"erased": self.log.mark, "shards": erased.shards}
        if erased.shards != manifest.shards:
            fields["built_shards"] = manifest.shard_sizes()
        if revision.commit(self._check_held, **fields) and revision.files != manifest.files:
            self._result.rows[name] = erased.rows
        self._result.ids |= erased.ids


def _is_abandoned(output: Output, name: str) -> bool:
    return not output.is_being_built(name) and any(map(is_product_file, output.release(name).files()))
