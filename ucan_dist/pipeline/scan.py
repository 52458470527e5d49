"""The scan stage: count each domain's rows, and find ids that occur twice. It reads every column but the vectors."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ucan_dist.data import keys
from ucan_dist.data.arrays import group_rows
from ucan_dist.data.domains import check_domain_count
from ucan_dist.data.labels import na_notes, spelling_notes
from ucan_dist.data.links import SplitLinks
from ucan_dist.data.plan import Part
from ucan_dist.data.reader import Reader, Rows
from ucan_dist.data.sampling import Tally, has_label, priorities, tally
from ucan_dist.pipeline.gather import gather_frames
from ucan_dist.pipeline.input_pass import Drop, InputPass, PartSummary, PartToRead
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.rejections import Rejections
from ucan_dist.pipeline.repeats import keys_file, resolve_repeats
from ucan_dist.release.workspace import Task
from ucan_dist.storage.frames import Span, frame, read_frames
from ucan_dist.storage.hashing import fingerprint


@dataclass(frozen=True)
class ScanStats:
    """What the scan has learnt about the input."""

    tallies: dict[str, Tally]
    """Each domain's tally. Rows whose vectors turn out to be unusable are still counted here."""
    domains: dict[str, dict[str, Tally]]
    """The domains in each part with their tallies there, by the part's key."""
    drops: dict[str, list[Drop]]
    """The repeated rows to reject in each part that has any, by the part's key."""
    lookup: list[str]
    """The release's files of sorted row keys, which tell a query which domains hold an id."""
    links: Mapping[str, SplitLinks] = field(default_factory=dict)
    """Each domain's sampled links to the target, once the match stage has found them."""

    @property
    def rows(self) -> dict[str, int]:
        """The number of rows in each domain."""
        return {name: int(counts[0] + counts[1]) for name, counts in self.tallies.items()}

    def counts(self, parts: Container[str] | None = None) -> dict[str, tuple[float, float]]:
        """Return each domain's rows and its labelled rows, in the parts with these keys or by default in all."""
        counts = dict.fromkeys(self.tallies, (0.0, 0.0))
        for tallies in (tallies for key, tallies in self.domains.items() if parts is None or key in parts):
            for name, (unlabelled, labelled, *_) in tallies.items():
                counts[name] = counts[name][0] + unlabelled + labelled, counts[name][1] + labelled
        return counts

    def to_read(self, part: Part) -> PartToRead:
        """Return a part as the later passes read it, without its repeated rows."""
        return PartToRead(part, self.drops.get(part.key, []))


def scan(job: Job) -> ScanStats:
    """Count the rows and sort their keys. Raise an `InputError` if too many rows cannot be used."""
    plan, config = job.survey, job.config
    task_keys = [f"keys-{fingerprint(part.key, config.keep)}" for part in plan.parts]
    tasks = {key: PartToRead(part) for key, part in zip(task_keys, plan.parts, strict=True)}
    results = job.read_input(_Scan(plan.reader, config.keep), tasks)
    tallies = add_tallies((result["tallies"] for result in results.values()), plan.reader)
    plan.number_rows({to_read.part.key: results[key]["read"] for key, to_read in tasks.items()})
    parts = dict(zip(task_keys, plan.parts, strict=True))
    rejections = Rejections(_numbered_in_file(results[key], part) for key, part in parts.items())
    rejections.check(config)
    for note in na_notes(rejections.kept_na) + spelling_notes(tallies):
        job.progress.note(note)

    buckets = _bucket_spans(results, keys.bucket_count(rejections.read))
    gathered = gather_frames(job, job.unfinished(buckets), list(map(keys_file, results)))
    repeat_counts = job.finish(_merge_keys, buckets | gathered)
    repeats = {_repeats_file(key): count for key, count in repeat_counts.items() if count}
    drops = resolve_repeats(job, parts, repeats, rejections) if repeats else {}
    domains = {part.key: results[key]["tallies"] for key, part in parts.items()}
    job.progress.summary = f"{rejections.read:,} rows of {plan.reader.dimension} dimensions in {len(tallies):,} domains"
    return ScanStats(tallies, domains, drops, [_lookup_file(key) for key in repeat_counts])


class _ScannedBatch(NamedTuple):
    keys: np.ndarray
    tallies: dict[str, Tally]


@dataclass(frozen=True)
class _Scan(InputPass[_ScannedBatch]):
    """Tallies a part's domains, and writes its sorted row keys with a frame for each slice of the range of keys."""

    name = "scan"
    with_vectors = False
    reader: Reader
    keep: Sequence[str]

    def map_batch(self, task: Task, rows: Rows) -> _ScannedBatch:
        tallies = tally_rows(self.reader, rows, self.keep)
        return _ScannedBatch(keys.row_keys(rows.column("id"), rows.column("domain")), tallies)

    def finish_part(self, task: Task, batches: list[_ScannedBatch], summary: PartSummary) -> dict[str, Any]:
        ordered = np.sort(np.concatenate([np.empty(0, np.uint64), *(batch.keys for batch in batches)]))
        frames = [frame(ordered[start:stop]) for start, stop in itertools.pairwise(keys.slice_bounds(ordered))]
        task.write(keys_file(task.key), b"".join(frames))
        return summary.rejections.as_result() | {
            "rows_before": summary.part.pieces[0].rows_before or 0,
            "tallies": add_tallies((batch.tallies for batch in batches), self.reader),
            "bounds": [0, *itertools.accumulate(map(len, frames))],
        }


def sampling_terms(reader: Reader, rows: Rows, keep: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each row has a label, and each row's priority in the sample."""
    return has_label(map(rows.column, keep), len(rows.table)), priorities(reader.weights(rows), len(rows.table))


def tally_rows(reader: Reader, rows: Rows, keep: Sequence[str]) -> dict[str, Tally]:
    """Return the tally of each domain in one batch."""
    domains = rows.column("domain")
    check_domain_count(len(domains.unique()), f'Column "{reader.columns.domain}"')
    return tally(group_rows(domains), *sampling_terms(reader, rows, keep))


def add_tallies(tallies: Iterable[Mapping[str, Tally]], reader: Reader) -> dict[str, Tally]:
    """Return the sum of each domain's tallies, in the order of the domains' names."""
    totals: dict[str, Any] = defaultdict(lambda: (0.0,) * 4)
    for by_domain in tallies:
        for name, counts in by_domain.items():
            totals[name] = tuple(total + count for total, count in zip(totals[name], counts, strict=True))
        check_domain_count(len(totals), f'Column "{reader.columns.domain}"')
    return dict(sorted(totals.items()))


def _numbered_in_file(result: dict[str, Any], part: Part) -> dict[str, Any]:
    """Return a part's result with its examples' rows counted from the start of the file, and not of the span."""
    missed = (part.pieces[0].rows_before or 0) - result["rows_before"]
    return result | {"examples": {reason: [row + missed, file] for reason, (row, file) in result["examples"].items()}}


def _bucket_spans(results: Mapping[str, Any], bucket_count: int) -> dict[str, list[Span]]:
    """Return a task for each bucket of keys, whose item is the bucket's byte range in every part's file of keys."""
    step, tasks = keys.SLICES // bucket_count, {}
    for first in range(0, keys.SLICES, step):
        spans = [
            (keys_file(key), result["bounds"][first], result["bounds"][first + step]) for key, result in results.items()
        ]
        tasks[f"lookup-{fingerprint(spans)}"] = spans
    return tasks


def _merge_keys(task: Task, spans: Sequence[Span]) -> int:
    """Write one bucket of all parts' keys, and beside it those that occur twice. Return how many rows are repeats."""
    ordered = np.sort(np.frombuffer(b"".join(read_frames(task.folder, spans)), "<u8"))
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1])
    task.write(_lookup_file(task.key), np.delete(ordered, repeats))
    if len(repeats):
        task.write(_repeats_file(task.key), np.unique(ordered[repeats]))
    return len(repeats)


def _lookup_file(task_key: str) -> str:
    return f"lookup/{task_key}.u64"


def _repeats_file(task_key: str) -> str:
    return f"lookup/{task_key}-0.u64"
