"""The apply stage: map every row, and write the aligned Parquet files, the rejects, and a sample for the checks."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ucan_dist.cluster.gpu_pool import GpuClient
from ucan_dist.data.arrays import group_rows
from ucan_dist.data.arrow_vectors import vector_column
from ucan_dist.data.keys import row_keys
from ucan_dist.data.reader import Reader
from ucan_dist.data.row_ranges import RowRange
from ucan_dist.data.rows import Rows
from ucan_dist.data.sampling import SampledRows
from ucan_dist.pipeline.gather import gather_frames
from ucan_dist.pipeline.input_pass import InputPass, PartSummary
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.mapping import map_rows
from ucan_dist.pipeline.part_sample import SampleBucket, SamplePlan, sample_batch, sample_file, write_sample
from ucan_dist.pipeline.rejections import Rejections
from ucan_dist.pipeline.scan import ScanStats
from ucan_dist.pipeline.stored import PlacedAlignment, StoredAlignment
from ucan_dist.release.aligned import plain_parquet, row_groups, to_parquet
from ucan_dist.release.manifest import ALIGNED
from ucan_dist.release.workspace import Task
from ucan_dist.storage.hashing import fingerprint

MAX_FILE_ROWS = 10**12
"""More rows than any input file has."""


@dataclass(frozen=True)
class Applied:
    """What the apply stage has written."""

    groups: dict[str, list[RowRange]]
    """Each domain's row groups in the aligned files."""
    files: list[str]
    """The aligned files, in the order in which every domain has its row groups."""
    rejections: Rejections
    labelled: dict[str, dict[str, int]]
    """How many rows have a value, by domain and kept column."""
    samples: dict[int, SampleBucket]
    """Where the parts' samples are, by bucket."""
    piece_files: list[str]
    """The input file of each piece of all parts."""


def apply(
    job: Job,
    scan_stats: ScanStats,
    alignment: StoredAlignment,
    placed: PlacedAlignment,
    plan: SamplePlan,
    reference_keys: np.ndarray,
) -> Applied:
    """Align every part. Raise an `InputError` if too many rows cannot be used.

    A part is redone only if its files have changed, or the map of one of its own domains. The domains' sizes and the
    `reference_keys` shape a part's sample too, but any sample of the part will do.
    """
    config, tasks = job.config, {}
    sampling = plan.target, plan.keep, plan.sample_rows, plan.seed, config.match_column, config.pairs
    for part in job.survey.parts:
        maps, to_read = [alignment.maps.get(name) for name in scan_stats.domains[part.key]], scan_stats.to_read(part)
        tasks[f"part-{fingerprint(part.key, maps, to_read.drops, config.dtype, sampling, alignment.space)}"] = to_read
    if unfinished := job.unfinished(tasks):
        gpus = job.cluster.gpu_pool.client()
        job.read_input(
            _Apply(job.survey.reader, gpus, placed, alignment.space, config.dtype, plan, reference_keys), unfinished
        )
    results, unchanged = job.results(tasks), len(tasks) - len(unfinished)
    rejections = Rejections(results.values())
    rejections.check(config)
    rejected = rejections.reasons.total()
    job.progress.summary = f"{rejections.usable:,} rows aligned"
    if rejected:
        job.progress.summary += f", {rejected:,} rejected"
    if rejections.forgotten:
        job.progress.summary += f", {rejections.forgotten:,} forgotten"
    if unchanged:
        job.progress.summary += f"; {unchanged:,} of {len(tasks):,} parts were unchanged"

    groups = row_groups(result["files"] for result in results.values())
    rows = {domain: sum(row_range.rows for row_range in ranges) for domain, ranges in groups.items()}
    labelled = {domain: dict.fromkeys(config.keep, count) for domain, count in rows.items()}
    spans, first_pieces, piece_files = defaultdict(list), defaultdict(list), list[str]()
    for key, result in results.items():
        for domain, column, count in result["unlabelled"]:
            labelled[domain][column] -= count
        for bucket, start, stop in result["sample"]:
            spans[bucket].append((sample_file(key), start, stop))
            first_pieces[bucket].append(len(piece_files))
        piece_files += [piece.file.name for piece in tasks[key].part.pieces]
    gathered = gather_frames(job, spans, [sample_file(key) for key, result in results.items() if result["sample"]])
    samples = {bucket: SampleBucket(gathered[bucket], first_pieces[bucket]) for bucket in spans}
    files = [file for result in results.values() for file in result["files"]]
    return Applied(groups, files, rejections, labelled, samples, piece_files)


class _AlignedBatch(NamedTuple):
    file: str
    row_groups: list[tuple[str, int]]
    """The domain and the number of rows of each row group in the file."""
    sample: pa.Table
    unlabelled: Counter[tuple[str, str]]
    """How many rows have no value, by domain and kept column."""


@dataclass(frozen=True)
class _Apply(InputPass[_AlignedBatch]):
    """Writes an aligned file for each batch, with its rows grouped by domain, then the part's rejects and sample."""

    name = "apply"
    reader: Reader
    gpus: GpuClient
    placed: PlacedAlignment
    space: str
    dtype: str
    plan: SamplePlan
    reference_keys: np.ndarray

    def map_batch(self, task: Task, rows: Rows) -> _AlignedBatch:
        ids, domains = rows.column("id"), rows.column("domain")
        groups = group_rows(domains)
        aligned = vector_column(map_rows(self.gpus, self.placed, rows.vectors, groups, self.dtype))
        table = rows.table.take(np.concatenate(list(groups.values())))
        table = table.add_column(2, pa.field("vector", aligned.type, nullable=False), aligned)
        data, written = to_parquet(table, {domain: len(members) for domain, members in groups.items()}, self.space)
        piece, first_row = rows.origins[0].tolist()  # They tell the batch from the part's others, in every attempt.
        file = task.write(f"{ALIGNED}/{task.key}-{piece * MAX_FILE_ROWS + first_row}.parquet", data)

        kept = {name: rows.column(name) for name in self.plan.keep}
        raw = SampledRows(row_keys(ids, domains), rows.vectors, kept, self.reader.weights(rows), ids)
        sample = sample_batch(self.plan, self.reference_keys, raw, domains, groups, rows.origins[:, 0])
        unlabelled = Counter[tuple[str, str]]()
        for name, labels in kept.items():
            for entry in domains.filter(labels.is_null()).value_counts().to_pylist():
                unlabelled[entry["values"], name] = entry["counts"]
        return _AlignedBatch(file, written, sample, unlabelled)

    def finish_part(self, task: Task, batches: list[_AlignedBatch], summary: PartSummary) -> dict[str, Any]:
        if len(summary.rejects):
            ordered = summary.rejects.sort_by([("file", "ascending"), ("row", "ascending")])
            task.write(f"rejects/{task.key}.parquet", plain_parquet(ordered))
        unlabelled = sum((batch.unlabelled for batch in batches), Counter[tuple[str, str]]())
        return summary.rejections.as_result() | {
            "files": {batch.file: batch.row_groups for batch in batches},
            "unlabelled": [(domain, column, count) for (domain, column), count in unlabelled.items()],
            "sample": write_sample(task, self.plan, [batch.sample for batch in batches]),
        }
