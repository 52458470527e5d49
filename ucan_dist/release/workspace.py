"""A release while it is being built: its finished tasks, and the cache of tasks that earlier runs finished.

A task is one piece of work, such as mapping a part of the input or building a shard. Its key is a fingerprint of all
that goes into it, and when it is done it leaves a task record, which holds its result and the stamps of its files. A
later run that needs a task with the same key links or copies those files instead of doing the work. That one rule gives
both resuming and refreshing. A task that another version of the code has done is never reused.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ucan_dist.records import Record
from ucan_dist.release.manifest import MANIFEST, TASK_RECORDS, Stamp, read_manifest
from ucan_dist.release.version import code_version
from ucan_dist.storage.damage import Damaged, note_damage
from ucan_dist.storage.folder import THREADS, Folder
from ucan_dist.storage.frames import frame, read_framed

WORK = "work"
"""The subfolder for what only the run itself needs. It is removed when the release is finished."""
RAY_FILES = f"{WORK}/ray"
"""Where Ray Tune and Ray Train keep their checkpoints."""


class TaskRecord(Record):
    """What a finished task has left behind."""

    result: Any = None
    """Any JSON value."""
    files: dict[str, Stamp] = {}
    code: str | None = None
    """The `code_version` that did the work. Version 0.1 recorded none."""

    @property
    def is_lasting(self) -> bool:
        """Whether the task's files belong to the finished release, as opposed to the run's work folder."""
        return not any(name.startswith(f"{WORK}/") for name in self.files)


class Task:
    """Writes one task's files. A second attempt writes the same names, so a retry duplicates nothing."""

    def __init__(self, folder: Folder, key: str) -> None:
        self.folder, self.key = folder, key
        self.files: dict[str, Stamp] = {}

    def write(self, name: str, data: Any) -> str:
        """Write any buffer as the release's file `name`, and return that name."""
        self.folder.write(name, data)
        self.files[name] = Stamp.of_file(name, data)
        return name

    def write_work(self, data: bytes) -> None:
        """Write what only later tasks of this run need. `read_work` reads it."""
        self.write(_work_file(self.key), frame(data))

    def finish(self, result: Any) -> TaskRecord:
        """Store the task's record, and return it as a later run would read it, with lists in place of tuples."""
        data = TaskRecord(result=result, files=self.files, code=code_version()).model_dump_json().encode()
        self.folder.write(_record_file(self.key), frame(data))
        return TaskRecord.model_validate_json(data)


def read_work(folder: Folder, key: str) -> bytes:
    """Return what the task `key` passed to `write_work`."""
    return bytes(read_framed(folder, _work_file(key)))


def _work_file(key: str) -> str:
    return f"{WORK}/{key}.safetensors"


class Workspace:
    """The tasks of the release that is being built in `folder`.

    `cache_sources` are the folders of earlier releases, finished or not, in order of preference. Their files are reused
    without being read, which is what makes a refresh cheap. With `verify`, each is first checked against its checksum.
    """

    def __init__(self, folder: Folder, cache_sources: Sequence[Folder], verify: bool = False) -> None:
        self.folder, self._verify = folder, verify
        self.task_records: dict[str, TaskRecord] = {}
        """The tasks whose files are in this release's folder, by key."""
        self.cached_tasks: dict[str, tuple[Folder, TaskRecord]] = {}
        """The tasks that could be reused, by key, each with the folder that has its files."""
        for source in reversed(cache_sources):
            self.cached_tasks |= {key: (source, record) for key, record in _reusable_records(source).items()}
        # After a power cut, a file that was never flushed can have its full size and hold zeros.
        self._unflushed = [source for source in cache_sources if source.is_local and not source.has(MANIFEST)]
        self._flusher, self._flushes = ThreadPoolExecutor(1), list[Future[None]]()

    def reuse_cached(self, keys: Iterable[str]) -> None:
        """Bring in those of these tasks that are cached. The others, and any that prove damaged, stay unfinished."""
        wanted = {key for key in keys if key in self.cached_tasks and key not in self.task_records}
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(self._reuse, wanted))

    def _reuse(self, key: str) -> None:
        source, record = self.cached_tasks[key]
        if self._verify or source in self._unflushed:
            faulty = [name for name, stamp in record.files.items() if stamp.fault_at(source, name)]
            if faulty:
                note_damage(source, faulty)  # Earlier releases may share the files, and can be restored from this one.
                del self.cached_tasks[key]
                return
        with contextlib.suppress(FileNotFoundError):  # The source is being removed, so the task is done again.
            if source is not self.folder:
                for name in record.files:
                    self.folder.copy_from(source, name)
            self.task_records[key] = record

    def record(self, key: str, record: TaskRecord) -> None:
        """Count a task of this run as finished. Its files are flushed in the background, to save time at the end."""
        self.task_records[key] = record
        if record.is_lasting and self.folder.is_local:
            self._flushes.append(self._flusher.submit(self.folder.flush, record.files))

    def collect(self, key: str) -> None:
        """Count a task as finished from the record that a worker of this run has stored."""
        self.record(key, _read_record(self.folder, key))

    def stamps(self, names: Iterable[str]) -> dict[str, Stamp]:
        """Return the stamps of files that finished tasks have written."""
        known = {name: stamp for record in self.task_records.values() for name, stamp in record.files.items()}
        return {name: known[name] for name in names}

    def read(self, name: str) -> bytes:
        """Return a file that a finished task has written, or raise `Damaged`."""
        return self.stamps([name])[name].read(self.folder, name)

    def start_over(self) -> None:
        """Prepare to build the release again after damage was found, and keep only the tasks that prove sound.

        Damage seldom comes alone, so from now on every task is checked, this run's own included.
        """
        self.cached_tasks |= {key: (self.folder, record) for key, record in self.task_records.items()}
        self.task_records, self._verify = {}, True
        (self.folder / RAY_FILES).clear()  # Ray Train would otherwise resume from a damaged checkpoint.

    def seal(self, last_files: Mapping[str, bytes]) -> dict[str, Stamp]:
        """Write `last_files` and the task records, and return the stamps of all files that belong to the release."""
        lasting = {key: record for key, record in sorted(self.task_records.items()) if record.is_lasting}
        records_file = json.dumps({key: record.model_dump(mode="json") for key, record in lasting.items()}).encode()
        stamps = {name: stamp for record in lasting.values() for name, stamp in record.files.items()}
        for name, data in {**last_files, TASK_RECORDS: records_file}.items():
            self.folder.write(name, data)
            stamps[name] = Stamp.of(data)
        if self._verify:  # An earlier attempt may have left files of tasks that the release no longer has.
            present = self.folder.files(skip=lambda name: name == WORK)
            self.folder.remove(name for name in present if name not in stamps and not name.startswith(f"{WORK}/"))
        while self._flushes:
            with contextlib.suppress(FileNotFoundError):
                self._flushes.pop().result()  # A disk reports a failed write only to the first flush.
        return stamps


def _record_file(key: str) -> str:
    return f"{WORK}/receipts/{key}.json"


def _read_record(folder: Folder, key: str) -> TaskRecord:
    return TaskRecord.model_validate_json(bytes(read_framed(folder, _record_file(key))))


def _reusable_records(source: Folder) -> dict[str, TaskRecord]:
    """Return the records that this version of the code wrote, and whose files are all there at their full size."""
    sizes = {name: details["size"] for name, details in source.files().items()}
    try:
        if manifest := read_manifest(source):
            stored = json.loads(manifest.read(source, TASK_RECORDS))
            records = {key: TaskRecord.model_validate(values) for key, values in stored.items()}
        else:
            records = _unsealed_records(source, sizes)
    except (Damaged, ValueError):
        return {}
    return {
        key: record
        for key, record in records.items()
        if record.code == code_version() and all(sizes.get(name) == stamp.size for name, stamp in record.files.items())
    }


def _unsealed_records(source: Folder, file_names: Iterable[str]) -> dict[str, TaskRecord]:
    """Return the sound records of an unfinished release, where each still has a file of its own."""

    def read_if_sound(key: str) -> TaskRecord | None:
        with contextlib.suppress(Damaged):
            return _read_record(source, key)
        return None

    pattern = re.compile(_record_file(r"([\w-]+)"))
    keys = [match[1] for match in map(pattern.fullmatch, file_names) if match]
    with ThreadPoolExecutor(THREADS) as pool:
        return {key: record for key, record in zip(keys, pool.map(read_if_sound, keys), strict=True) if record}
