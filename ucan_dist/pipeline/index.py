"""The index stage: Ray tasks that read their shards' row groups from the aligned files, and build them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ucan_dist.config import Index
from ucan_dist.index.plan import Planned, plan_shards
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.stored import PlacedAlignment, StoredAlignment
from ucan_dist.records import Ranking
from ucan_dist.store.aligned import AlignedReader
from ucan_dist.store.folder import Folder
from ucan_dist.store.hashing import fingerprint
from ucan_dist.store.manifest import Manifest, Run, Shard
from ucan_dist.store.workspace import Unit


def build_shards(
    job: Job,
    groups: Mapping[str, list[Run]],
    alignment: StoredAlignment,
    placed: PlacedAlignment,
    ranking: Ranking,
    before: Manifest | None,
) -> dict[str, list[Shard]]:
    """Shards of the release `before` are kept while most of their rows remain, with the others marked as gone."""
    settings, workspace = job.config.index, job.workspace
    recipe = fingerprint(settings.model_dump(), ranking == "csls" and alignment.fingerprint)
    plans: dict[str, dict[str, Planned]] = {}
    for domain, some in groups.items():
        names = [shard.name for shard in before.shards.get(domain, [])] if before else []
        offered = {name: workspace.offers[name][1].result for name in names if name in workspace.offers}
        earlier = {name: [Run(*run) for run in one["runs"]] for name, one in offered.items() if one["recipe"] == recipe}
        planned = plan_shards(some, settings.shard_rows, earlier)
        workspace.adopt(one.earlier for one in planned if one.earlier)
        if any(
            one.earlier and one.earlier not in workspace.receipts for one in planned
        ):  # that release has just been removed
            planned = plan_shards(
                some, settings.shard_rows, {name: runs for name, runs in earlier.items() if name in workspace.receipts}
            )
        plans[domain] = {one.earlier or f"shard-{fingerprint(one.runs, recipe)}": one for one in planned}

    units = {key: (domain, one.runs) for domain, some in plans.items() for key, one in some.items()}
    units = dict(
        sorted(units.items(), key=lambda unit: -sum(run.rows for run in unit[1][1]))
    )  # no large one is left to the end
    fresh = len(job.unfinished(units))
    built = job.finish(functools.partial(_build, placed, settings, ranking == "csls", recipe), units, device=True)
    shards = {
        domain: [Shard(name=key, gone=one.gone, **built[key]["shard"]) for key, one in some.items()]
        for domain, some in plans.items()
    }
    worst = min(shard.recall for some in shards.values() for shard in some)
    kept = f"; {len(units) - fresh:,} were kept" if fresh < len(units) else ""
    job.progress.summary = f"{len(units):,} shards, recall@10 at least {worst:.3f}{kept}"
    return shards


def _build(
    placed: PlacedAlignment, settings: Index, csls: bool, recipe: str, unit: Unit, item: tuple[str, Sequence[Run]]
) -> dict[str, Any]:
    from ucan_dist.align.landmarks import visitors_to
    from ucan_dist.index.build import build_index, index_file, rows_file

    domain, runs = item
    table, vectors = _reader(placed).read(runs)
    built = build_index(vectors, visitors_to(domain, placed.load()[1]), settings, csls)
    shard = Shard(name=unit.key, rows=len(table), factory=built.factory, effort=built.effort, recall=built.recall)
    unit.write(shard.index_file, index_file(built.index))
    unit.write(shard.rows_file, rows_file(table))
    return {"shard": shard.model_dump(exclude={"name", "gone"}), "runs": runs, "recipe": recipe}


@functools.lru_cache(1)
def _reader(placed: PlacedAlignment) -> AlignedReader:
    return AlignedReader(Folder.at(placed.uri))
