"""What a run would do and roughly cost. It writes nothing, starts no Ray, and reads one batch of vectors."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ucan_dist.align.training.search import Schedule
from ucan_dist.config import Config
from ucan_dist.cores import usable_cores
from ucan_dist.data.domains import order_domains
from ucan_dist.data.labels import na_notes, spelling_notes
from ucan_dist.data.plan import InputPlan, Part
from ucan_dist.data.sampling import Tally
from ucan_dist.errors import counted, listing
from ucan_dist.pipeline.cost import Workload
from ucan_dist.pipeline.rejections import Rejections
from ucan_dist.pipeline.request import Request
from ucan_dist.pipeline.scan import add_tallies, tally_rows
from ucan_dist.storage.retries import retry_transient
from ucan_dist.terminal import duration_in_words, size_in_words

_KEPT_MAPS = ", at most: under unchanged settings, the current release's maps are kept where they still serve"


def dry_run(config: Config) -> dict[str, str]:
    """Return what a run with these settings would do, as lines of text by their heading."""
    request = Request.of(config)
    plan, reused = request.survey, request.reused
    rows, notes = _count(plan, config)
    if reused:
        target, sources = reused.target, [name for name in rows if name not in reused.maps]
    else:
        target, *sources = order_domains(rows, request.target(rows), f'column "{config.columns.domain}"')

    may_keep = request.current and not reused and config.align.space == "keep"
    total, dimension = sum(rows.values()), plan.reader.dimension
    files = f"in {counted(plan.files, 'file')} of {size_in_words(plan.size)}."
    largest = (f"{name} ({rows[name]:,})" for name in sorted(rows, key=lambda name: -rows[name]))
    aligned = total * (16 + dimension * (2 if config.dtype == "float16" else 4))
    shards = sum(count * (48 + dimension * (4 if count <= config.index.exact_rows else 1)) for count in rows.values())
    cores, workload = usable_cores(), Workload(config, rows, target, sources, dimension)
    seconds, searching = workload.seconds(plan, cores)
    if_rotated = f", and up to {duration_in_words(searching)} more if rotations have to be searched for"
    return {
        "input": " ".join([f"{total:,} rows of {dimension} dimensions,", files, *plan.notes, *notes]),
        "domains": f"{len(rows):,}: {listing(largest, 8)}",
        "pairs": f"{len(sources):,} to fit, into {target}{_KEPT_MAPS if may_keep else ''}",
        "trials": Schedule.of(config.align).describe(len(sources)) if sources else "none",
        "shards": f"{sum(math.ceil(count / workload.shard_rows) for count in rows.values()):,}",
        "memory": f"about {size_in_words(workload.memory())} for each CPU in use",
        "storage": f"about {size_in_words(aligned)} of aligned vectors and {size_in_words(shards)} of shards",
        "time": f"about {duration_in_words(seconds)} on {cores} CPUs, no GPU{if_rotated if searching else ''}",
    }


def _count(plan: InputPlan, config: Config) -> tuple[dict[str, int], list[str]]:
    """Return the number of rows in each domain, and notes on what else was read."""

    @retry_transient
    def count(part: Part) -> tuple[dict[str, Tally], dict[str, Any]]:
        tallies, rejections = [], Rejections()
        for rows in plan.reader.read(part.pieces, with_vectors=False):
            tallies.append(tally_rows(plan.reader, rows, config.keep))
            rejections.add(rows)
        return add_tallies(tallies, plan.reader), rejections.as_result()

    with ThreadPoolExecutor(usable_cores()) as pool:
        tallies, results = zip(*pool.map(count, plan.parts), strict=True)
    plan.number_rows({part.key: result["read"] for part, result in zip(plan.parts, results, strict=True)})
    rejections = Rejections(results)
    reasons = listing(f"{reason}: {number:,}" for reason, number in rejections.reasons.most_common())
    notes = [f"Rows that will be rejected: {rejections.reasons.total():,} ({reasons})."] if rejections.reasons else []
    if rejections.is_over_limit(config):
        notes.append("That is over limits.rejected, so the run will stop.")
    notes.append("Only a run finds bad vectors and repeated ids.")
    totals = add_tallies(tallies, plan.reader)
    notes += na_notes(rejections.kept_na) + spelling_notes(totals)
    return {name: int(tally[0] + tally[1]) for name, tally in totals.items()}, notes
