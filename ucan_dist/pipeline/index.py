"""The index stage: one Ray task for each shard, which reads its rows from the aligned files and builds it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ucan_dist.cluster.gpu_pool import GpuClient
from ucan_dist.config import Index
from ucan_dist.data.row_ranges import RowRange, count_rows
from ucan_dist.index.plan import ShardPlan, plan_shards
from ucan_dist.index.shard import Shard
from ucan_dist.pipeline.apply import Applied
from ucan_dist.pipeline.gather import gather
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.stored import PlacedAlignment, StoredAlignment
from ucan_dist.records import Ranking
from ucan_dist.release.aligned import (
    AlignedReader,
    join_rows,
    row_frames,
    source_checksums,
    split_vectors,
    unchanged_ranges,
)
from ucan_dist.release.manifest import Manifest, Stamp
from ucan_dist.release.workspace import Task
from ucan_dist.storage.folder import Folder
from ucan_dist.storage.frames import Span, read_tables
from ucan_dist.storage.hashing import fingerprint

FileStamps = tuple[tuple[str, Stamp], ...]
"""The aligned files' names and stamps, in a form that a worker's cache can hash."""


class _ShardRows(NamedTuple):
    """The rows from which one shard is built."""

    domain: str
    ranges: Sequence[RowRange]
    gathered: Sequence[Span] = ()
    """Where the same rows are in the work folder, if they were gathered there."""


def build_shards(
    job: Job,
    applied: Applied,
    alignment: StoredAlignment,
    placed: PlacedAlignment,
    ranking: Ranking,
    previous: Manifest | None,
) -> dict[str, list[Shard]]:
    """Return each domain's shards, and build those that are new.

    A shard of the `previous` release is kept while most of its rows remain, with the others marked as gone.
    """
    settings, csls, display = job.config.index, ranking == "csls", job.config.display_only
    # With CSLS, a shard's hub penalties depend on the other domains' maps too.
    settings_key = fingerprint(settings.model_dump(), csls and alignment.fingerprint, *display)
    previous_shards = previous.shards if previous else {}
    stamps, max_rows = job.workspace.stamps(applied.files), settings.rows_per_shard(alignment.dimension)
    plans = {
        domain: _plan_domain(job, ranges, previous_shards.get(domain, []), settings_key, stamps, max_rows)
        for domain, ranges in applied.groups.items()
    }
    largest_first = sorted(  # so that no large shard is left to the end
        ((name, domain, plan) for domain, domain_plans in plans.items() for name, plan in domain_plans.items()),
        key=lambda entry: -entry[2].rows,
    )
    tasks = {name: _ShardRows(domain, plan.ranges) for name, domain, plan in largest_first}
    to_build = {name: rows.ranges for name, rows in job.unfinished(tasks).items()}
    num_kept = len(tasks) - len(to_build)
    row_bytes = sum(stamp.size for stamp in stamps.values()) / sum(map(count_rows, applied.groups.values()))
    needed_bytes = round(row_bytes * sum(map(count_rows, to_build.values())))
    for name, spans in gather(job, to_build, applied.files, needed_bytes, row_frames).items():
        tasks[name] = tasks[name]._replace(gathered=spans)

    gpus = job.cluster.gpu_pool.client()
    builder = _ShardBuilder(placed, tuple(stamps.items()), settings, csls, display, settings_key, gpus)
    results = job.finish(builder.build, tasks)
    shards = {
        domain: [Shard(name=name, gone=plan.gone, **results[name]["shard"]) for name, plan in domain_plans.items()]
        for domain, domain_plans in plans.items()
    }
    lowest_recall = min(shard.recall for domain_shards in shards.values() for shard in domain_shards)
    kept = f"; {num_kept:,} were kept" if num_kept else ""
    job.progress.summary = f"{len(tasks):,} shards, recall@10 at least {lowest_recall:.3f}{kept}"
    return shards


def _plan_domain(
    job: Job,
    row_groups: Sequence[RowRange],
    previous: Sequence[Shard],
    settings_key: str,
    stamps: Mapping[str, Stamp],
    max_rows: int,
) -> dict[str, ShardPlan]:
    """Return the plans of one domain's shards by name, and bring in the files of the `previous` shards that stay."""
    workspace, cached = job.workspace, job.workspace.cached_tasks
    results = {shard.name: cached[shard.name][1].result for shard in previous if shard.name in cached}
    reusable = {
        name: unchanged_ranges(result, stamps) for name, result in results.items() if result["recipe"] == settings_key
    }
    workspace.reuse_cached(plan.earlier for plan in plan_shards(row_groups, max_rows, reusable) if plan.earlier)
    # The previous release may be removed at any time, so the plan is made again from the shards that really arrived.
    reused = {name: ranges for name, ranges in reusable.items() if name in workspace.task_records}
    plans = plan_shards(row_groups, max_rows, reused)
    return {
        plan.earlier or f"shard-{fingerprint(plan.ranges, source_checksums(plan.ranges, stamps), settings_key)}": plan
        for plan in plans
    }


@dataclass(frozen=True)
class _ShardBuilder:
    """What every task of the stage needs. It is sent to the workers."""

    placed: PlacedAlignment
    stamps: FileStamps
    settings: Index
    csls: bool
    display: Sequence[str]
    settings_key: str
    gpus: GpuClient

    def build(self, task: Task, rows: _ShardRows) -> dict[str, Any]:
        """Build one shard and write its files. Return the task's result, whose keys are part of the release format."""
        from ucan_dist.index.build import build_shard  # It imports torch, which the driver can often do without.

        if rows.gathered:
            tables = read_tables(task.folder, rows.gathered)
            table, vectors = join_rows(map(split_vectors, tables), count_rows(rows.ranges))
        else:
            table, vectors = _aligned_reader(self.placed.uri, self.stamps).read(rows.ranges)
        queries = self.placed.calibration_queries(rows.domain)
        shard, files = build_shard(
            task.key, table, vectors, queries, self.settings, self.csls, self.gpus.run, self.display
        )
        for name, data in files.items():
            task.write(name, data)
        return {
            "shard": shard.model_dump(exclude={"name", "gone"}),
            "runs": rows.ranges,
            "sources": source_checksums(rows.ranges, dict(self.stamps)),
            "recipe": self.settings_key,
        }


@functools.lru_cache(1)
def _aligned_reader(uri: str, stamps: FileStamps) -> AlignedReader:
    """Return a reader that a worker's tasks share, so that it parses each file's footer once."""
    return AlignedReader(Folder.at(uri), dict(stamps))
