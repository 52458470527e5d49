"""Runs an `InputPass` as a Ray Dataset: a Datasource over the reader, `map_batches`, and a Datasink.

Ray fuses the three into one task for each part of the input, so the vectors never go through its object store. It
keeps all that a task's Datasink has been given until the task ends. That is why the aligned rows are written in
`map_batches`, and the Datasink gets only each batch's result: memory then stays bounded for a part of any size.

This module imports Ray, so import it only once `Cluster.ray` has been used.
"""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from ucan_dist.cluster.connection import Cluster
from ucan_dist.cluster.datasets import StageDatasink, stage_context, write_dataset
from ucan_dist.cluster.stage_state import StageState
from ucan_dist.data.reader import Reader
from ucan_dist.data.rows import REJECTS, Rows
from ucan_dist.errors import RESUME_ADVICE, UcanError, explaining
from ucan_dist.pipeline.input_blocks import EMPTY_SCHEMA, closing_block, rows_block, split_block
from ucan_dist.pipeline.input_pass import InputPass, PartSummary, PartToRead
from ucan_dist.pipeline.rejections import Rejections
from ucan_dist.release.manifest import Stamp
from ucan_dist.release.workspace import Task, TaskRecord
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.retries import retry_transient


def run_input_pass(
    cluster: Cluster,
    reader: Reader,
    folder: Folder,
    input_pass: InputPass[Any],
    tasks: Mapping[str, PartToRead],
    on_count: Callable[[int], None],
) -> Iterator[tuple[str, TaskRecord]]:
    """Yield the key and the record of each task that finishes, and then raise the first error if there was one."""

    def map_block(block: pa.Table) -> pa.Table:
        return _map_block(input_pass, folder, block)

    def execute(parts: Mapping[str, PartToRead], skip_failed_tasks: bool) -> Iterator[tuple[str, TaskRecord]]:
        sink = PartDatasink(input_pass, folder)
        with stage_context(skip_failed_tasks):
            source = InputDatasource(reader, parts, input_pass.with_vectors, sink.state)
            dataset = ray.data.read_datasource(source, override_num_blocks=len(parts))
            dataset = dataset.map_batches(map_block, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)
            dataset.set_name(f"ucan-{input_pass.name}")
            write_dataset(cluster, dataset, sink, lambda count: on_count(len(tasks) - len(unfinished) + count))
        error = sink.state.error()
        sink.state.clear()
        for key, record in filter(None, sink.results):
            del unfinished[key]
            yield key, record
        if error:
            raise error

    map_block.__name__ = input_pass.name  # Ray names the step after its function.
    unfinished = dict(tasks)
    yield from execute(tasks, skip_failed_tasks=True)
    # A task that fails before the Datasink begins, as on a worker that lacks this package, records no error. Run alone,
    # it either gives its error or finishes.
    for key, part in list(unfinished.items()):
        yield from execute({key: part}, skip_failed_tasks=False)
    if unfinished:
        raise UcanError(f"Ray Data ended with {len(unfinished):,} parts unfinished. {RESUME_ADVICE}")
    on_count(len(tasks))


class InputDatasource(ray.data.Datasource):
    """Reads each part of the input in a task of its own, and gives its checked rows as Arrow blocks."""

    def __init__(self, reader: Reader, tasks: Mapping[str, PartToRead], with_vectors: bool, state: StageState) -> None:
        super().__init__()
        self._reader, self._tasks, self._with_vectors, self._state = reader, tasks, with_vectors, state

    def estimate_inmemory_data_size(self) -> None:
        """Give no estimate. With one, Ray might divide a part between tasks."""

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        """Return one read task for each part, whatever the `parallelism`."""
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        # Tombstones can take megabytes, so the tasks then share one copy of the reader.
        reader = ray.put(self._reader) if self._reader.tombstones else self._reader
        return [
            ray.data.ReadTask(_read_function(reader, key, part, self._with_vectors, self._state), unknown)
            for key, part in self._tasks.items()
        ]


def _read_function(*arguments: Any) -> Callable[[], Iterator[pa.Table]]:
    """Return a call of `_read_part`. Ray pickles it for each part, which is slow for a closure that names a module."""
    return lambda: _read_part(*arguments)


def _read_part(
    given_reader: "Reader | ray.ObjectRef[Reader]",
    task_key: str,
    to_read: PartToRead,
    with_vectors: bool,
    state: StageState,
) -> Iterator[pa.Table]:
    if state.error():
        return
    reader = given_reader if isinstance(given_reader, Reader) else ray.get(given_reader)
    rejections, rejects, schema = Rejections(), [REJECTS.empty_table()], EMPTY_SCHEMA
    for rows in _resuming(lambda: reader.read(to_read.part.pieces, with_vectors, to_read.drops)):
        rejections.add(rows, with_ids=to_read.part.pieces[0].file.is_block)
        rejects.append(rows.rejects)
        if len(rows.table):
            block = rows_block(task_key, rows)
            schema = block.schema
            yield block
    summary = PartSummary(to_read.part, rejections, pa.concat_tables(rejects))
    yield closing_block(task_key, pickle.dumps(summary), schema)


def _resuming(read: Callable[[], Iterator[Rows]]) -> Iterator[Rows]:
    """Yield the batches of `read()`. If the store fails briefly, read again and pass over those already given."""
    batches: Iterator[Rows] | None = None
    given = 0

    @retry_transient
    def next_batch() -> Rows | None:
        nonlocal batches
        current, batches = batches or itertools.islice(read(), given, None), None
        rows = next(current, None)
        batches = current
        return rows

    with explaining():
        while (rows := next_batch()) is not None:
            given += 1
            yield rows


class _MappedBlock(NamedTuple):
    """What `map_batches` hands to the Datasink for one block."""

    task_key: str
    rows: int
    results: list[Any]
    files: dict[str, Stamp]
    summary: bytes | None


def _map_block(input_pass: InputPass[Any], folder: Folder, block: pa.Table) -> pa.Table:
    task_key, batches, summary = split_block(block)
    task = Task(folder, task_key)
    with explaining():
        results = [retry_transient(input_pass.map_batch)(task, rows) for rows in batches]
    mapped = _MappedBlock(task_key, len(block) - (summary is not None), results, task.files, summary)
    return pa.table({"mapped": pa.array([pickle.dumps(mapped, pickle.HIGHEST_PROTOCOL)], pa.large_binary())})


class PartDatasink(StageDatasink[tuple[str, TaskRecord] | None]):
    """Finishes each part and stores its task record, by which a later run knows that the part is done."""

    def __init__(self, input_pass: InputPass[Any], folder: Folder) -> None:
        super().__init__()
        self._input_pass, self._folder = input_pass, folder

    def consume(self, blocks: Iterable[pa.Table]) -> tuple[str, TaskRecord] | None:
        """Return the task's key and record, or None if its part was not read because the stage had failed."""
        mapped: list[_MappedBlock] = [
            pickle.loads(cell.as_buffer()) for block in blocks if len(block) for cell in block["mapped"]
        ]
        if not mapped:
            return None
        task = Task(self._folder, mapped[-1].task_key)
        summary: PartSummary | None = pickle.loads(mapped[-1].summary) if mapped[-1].summary else None
        rows = sum(block.rows for block in mapped if block.task_key == task.key)
        if summary is None or rows != summary.rejections.usable:
            raise UcanError(f"Ray {ray.__version__} has divided a part of the input between tasks. Use a tested Ray.")
        for block in mapped:
            task.files |= block.files
        batches = [result for block in mapped for result in block.results]
        with explaining():
            return task.key, task.finish(retry_transient(self._input_pass.finish_part)(task, batches, summary))
