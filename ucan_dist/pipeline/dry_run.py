"""What a run would do and roughly cost. It reads every column but the vectors, writes nothing, and starts no Ray."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

from ucan_dist.align.search import Search
from ucan_dist.align.settings import searched_settings
from ucan_dist.config import Config
from ucan_dist.errors import listing
from ucan_dist.pipeline.request import Request
from ucan_dist.pipeline.scan import add_tallies, tally_rows
from ucan_dist.store.domains import order_domains
from ucan_dist.store.input.survey import Part
from ucan_dist.store.sampling import Tally

# Seconds on one core, from the benchmarks in docs/performance.md.
FIXED_SECONDS = 8
TRAINING_FIXED_SECONDS = 15
SECONDS_PER_VALUE = 6e-8
SECONDS_PER_WEIGHT_AND_ROW = 1e-10
WORKER_BYTES = 1.2e9


def dry_run(config: Config) -> dict[str, str]:
    request = Request.of(config)
    survey, reader, reused = request.survey, request.survey.reader, request.reused

    def count(part: Part) -> dict[str, Tally]:
        return add_tallies(
            (tally_rows(reader, rows, config.keep) for rows in reader.read(part.pieces, with_vectors=False)), reader
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = {name: int(one[0] + one[1]) for name, one in add_tallies(pool.map(count, survey.parts), reader).items()}
    if reused:
        target, sources = reused.target, [name for name in rows if name not in reused.maps]
    else:
        target, *sources = order_domains(rows, request.target(rows), f'column "{config.columns.domain}"')

    settings, total, dimension = searched_settings(config.align), sum(rows.values()), reader.dimension
    search, setting = Search(settings, []), settings[0]
    steps = [0, *search.stops, setting.steps if setting.trains else 0]
    training = sum(size * (stop - start) for size, start, stop in zip(search.sizes, steps, steps[1:], strict=False))
    weights = setting.hidden * (3 * dimension + 2 * setting.hidden)
    seconds = (
        total * dimension * SECONDS_PER_VALUE
        + len(sources) * max(training, 0) * weights * setting.batch * SECONDS_PER_WEIGHT_AND_ROW
    )
    cores = os.cpu_count() or 1
    shards = sum(math.ceil(count / config.index.shard_rows) for count in rows.values())
    index_bytes = sum(
        count * (48 + dimension * (4 if count <= config.index.exact_rows else 1)) for count in rows.values()
    )
    aligned_bytes = total * (16 + dimension * (2 if config.dtype == "float16" else 4))
    largest = sorted(rows, key=lambda name: -rows[name])
    return {
        "input": f"{total:,} rows of {dimension} dimensions, in {survey.files:,} files of {_size(survey.size)}. {' '.join(survey.notes)}",
        "domains": f"{len(rows):,}: {listing((f'{name} ({rows[name]:,})' for name in largest), 8)}",
        "pairs": f"{len(sources):,} to fit, into {target}",
        "trials": f"{len(settings)} settings for each pair, in {len(search.stops)} rounds"
        if sources and search.stops
        else "none",
        "shards": f"{shards:,}",
        "memory": f"about {_size(WORKER_BYTES + 8 * dimension * min(config.index.shard_rows, max(rows.values())))} for each CPU in use",
        "storage": f"about {_size(aligned_bytes)} of aligned vectors and {_size(index_bytes)} of shards",
        "time": f"about {_duration(FIXED_SECONDS + TRAINING_FIXED_SECONDS * bool(sources) + seconds / cores)} on {cores} CPUs with no GPU",
    }


def _size(count: float) -> str:
    power = min(4, max(1, int(math.log10(max(count, 1)) / 3)))
    return f"{count / 1000**power:.1f} {'kMGT'[power - 1]}B"


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} seconds"
        if seconds < 100
        else f"{seconds / 60:.0f} minutes"
        if seconds < 6_000
        else f"{seconds / 3_600:.0f} hours"
    )
