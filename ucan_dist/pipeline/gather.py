"""Regrouping small pieces of many files in an object store, so that each reader needs few requests.

A pass over the input writes a file for each part, with a piece in it for each later reader: a bucket of keys, or a
domain's rows. With 8,000 parts and 300 readers, fetching the pieces one by one takes 2.4 million requests. So a
gathering task reads some files whole, and writes their pieces to the work folder with each reader's side by side. A
reader then makes one request for each such task. This is the merge step of an external shuffle.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ucan_dist.pipeline.job import Job
from ucan_dist.release.manifest import Stamp
from ucan_dist.release.workspace import WORK, Task
from ucan_dist.storage.folder import THREADS
from ucan_dist.storage.frames import Span
from ucan_dist.storage.hashing import fingerprint

K = TypeVar("K")
Piece = Sequence[Any]
"""A tuple that says where some rows are. Its first field is the name of their file."""
Cut = Callable[[bytes, Sequence[Any]], Sequence[bytes]]
"""Takes a whole file and some of its pieces, and returns each piece as one or more frames."""

SMALL_PIECE_BYTES = 512 << 10
"""Larger pieces are read where they are. Copying them twice more would take longer than their requests do."""
LEAST_NEEDED_SHARE = 0.25
"""Files are read whole only if this much of them is needed. A refresh that rebuilds a few shards needs less."""
LEAST_SAVING = 2
"""Gathering is a further step that all readers wait for, so it has to divide the requests by this much."""
TASK_BYTES = 1 << 30
"""A task holds about this much in memory. It is 16 aligned files of the usual size."""
TASK_FILES = 64
"""Small files are limited by their number, which leaves enough tasks to keep a cluster busy."""
FILE_BYTES = 64 << 20
"""The size of the files that a task writes. s3fs uploads such a file in one request."""
READ_AHEAD_BYTES = 256 << 20
"""A task fetches files side by side up to this size in all."""


class _Source(NamedTuple):
    """One file, with the pieces to take from it, and the number of each piece's reader."""

    name: str
    stamp: Stamp
    pieces: list[Piece]
    readers: list[int]


def gather(
    job: Job, wanted: Mapping[K, Sequence[Piece]], files: Sequence[str], needed_bytes: int, cut: Cut
) -> dict[K, list[Span]]:
    """Return byte ranges that hold each reader's `wanted` pieces as frames, in order, or {} if gathering does not pay.

    `files` are written by finished tasks, and each reader's pieces must be in their order. `needed_bytes` is about the
    size of all the pieces together.
    """
    num_pieces = sum(map(len, wanted.values()))
    if job.folder.is_local or not num_pieces or needed_bytes > SMALL_PIECE_BYTES * num_pieces:
        return {}
    sources = {name: _Source(name, stamp, [], []) for name, stamp in job.workspace.stamps(files).items()}
    for reader, pieces in enumerate(wanted.values()):
        for piece in pieces:
            sources[piece[0]].pieces.append(piece)
            sources[piece[0]].readers.append(reader)
    needed = [source for source in sources.values() if source.pieces]
    groups = list(_runs(needed, TASK_BYTES, TASK_FILES))
    requests = len(needed) + sum(len({reader for source in group for reader in source.readers}) for group in groups)
    whole_bytes = sum(source.stamp.size for source in needed)
    if LEAST_SAVING * requests > num_pieces or needed_bytes < LEAST_NEEDED_SHARE * whole_bytes:
        return {}

    tasks = {
        f"gather-{fingerprint([(source.stamp.checksum, source.pieces, source.readers) for source in group])}": group
        for group in groups
    }
    spans: list[list[Span]] = [[] for _ in wanted]
    for result in job.finish(functools.partial(_gather_files, cut), tasks).values():
        for reader, name, start, stop in result:
            spans[reader].append((name, start, stop))
    return dict(zip(wanted, spans, strict=True))


def gather_frames(job: Job, wanted: Mapping[K, Sequence[Span]], files: Sequence[str]) -> dict[K, list[Span]]:
    """Return byte ranges that hold the same frames as each reader's `wanted` ones, in as few requests as pays."""
    needed_bytes = sum(stop - start for spans in wanted.values() for _, start, stop in spans)
    return gather(job, wanted, files, needed_bytes, _cut_spans) or {key: list(spans) for key, spans in wanted.items()}


def _cut_spans(data: bytes, spans: Sequence[Span]) -> list[bytes]:
    return [data[start:stop] for _, start, stop in spans]


def _runs(sources: Sequence[_Source], most_bytes: int, most_files: int) -> Iterator[list[_Source]]:
    """Yield the files in order, in runs that end on reaching either limit."""
    run, size = list[_Source](), 0
    for source in sources:
        run.append(source)
        size += source.stamp.size
        if size >= most_bytes or len(run) >= most_files:
            yield run
            run, size = [], 0
    if run:
        yield run


def _gather_files(cut: Cut, task: Task, sources: Sequence[_Source]) -> list[tuple[int, str, int, int]]:
    """Write the pieces of these files by reader. Return each reader's number, file, start and stop."""
    frames: dict[int, list[bytes]] = defaultdict(list)
    with ThreadPoolExecutor(THREADS) as pool:
        for run in _runs(sources, READ_AHEAD_BYTES, THREADS):
            contents = pool.map(lambda source: source.stamp.read(task.folder, source.name), run)
            for source, data in zip(run, contents, strict=True):
                for reader, piece in zip(source.readers, cut(data, source.pieces), strict=True):
                    frames[reader].append(piece)
    sizes = {reader: sum(map(len, frames[reader])) for reader in sorted(frames)}
    starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    spans = []
    for number, run_of_readers in itertools.groupby(sizes, lambda reader: starts[reader] // FILE_BYTES):
        readers = list(run_of_readers)
        data = b"".join(piece for reader in readers for piece in frames.pop(reader))
        name, first = task.write(f"{WORK}/{task.key}-{number}.frames", data), starts[readers[0]]
        spans += [(reader, name, starts[reader] - first, starts[reader] - first + sizes[reader]) for reader in readers]
    return spans
