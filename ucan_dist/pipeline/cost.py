"""The time and memory that a run is expected to take on this machine's CPUs, to within a factor of about two.

Two things are measured, since they vary most: how fast the input is read, and how fast the machine multiplies. The
constants are core-seconds on the machine of docs/performance.md. `benchmarks/wide.py run` checks the result.
"""

import itertools
import math
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ucan_dist.align.starts.random_restarts import MOST_DIRECTIONS
from ucan_dist.align.training.hyperparams import asks_for_training, candidates_to_search, is_default_search
from ucan_dist.align.training.plan import pilot_count
from ucan_dist.align.training.search import Schedule
from ucan_dist.config import Config
from ucan_dist.data.plan import InputPlan
from ucan_dist.device import plain_torch, seeded
from ucan_dist.numerics.neighbours import nearest
from ucan_dist.storage.retries import retry_transient

REFERENCE_SEARCH_SECONDS = 0.02
"""What `_slowness` times, on the machine that the other figures are from."""
STARTING_SECONDS, TRAINING_START_SECONDS = 8, 4
"""Starting and stopping Ray, and then Tune and Train, which more cores hardly shorten."""
SECONDS_PER_VALUE = 6e-8
"""Mapping, writing and indexing one number of one row."""
SECONDS_PER_ROW = 2e-6
"""Hashing, checking and storing one row's id."""
DOMAIN_SECONDS, DOMAIN_SECONDS_PER_DIMENSION = 0.3, 2.5e-3
"""Scoring a domain of FULL_SAMPLE rows whose map is not fitted, and setting up its shard."""
FIT_SECONDS, FIT_SECONDS_PER_DIMENSION = 0.2, 9e-3
"""Fitting the start of such a domain, and scoring it."""
FULL_SAMPLE, SAMPLE_POWER = 20_000, 0.3
"""The cost for each dimension grows only as this power of the sample's rows, since most steps cap the rows they use."""
SECONDS_PER_WEIGHT_AND_ROW = 1.6e-10
"""A step of training, for each weight of the generator and the discriminator and each row of the batch."""
NARROW_SEARCH_SECONDS, WIDE_SEARCH_SECONDS = 10, 150
"""A search for one domain's rotation that fails. With fewer dimensions than MOST_DIRECTIONS it has one attempt."""
WORKER_BYTES = 0.9e9
"""A worker with torch, Arrow and FAISS loaded, a batch of rows, and its share of Ray's own processes."""
SAMPLE_COPIES, SHARD_COPIES = 10, 2.5
"""The copies of a sample's or a shard's vectors that a worker holds at its peak. Those of the target count too."""
BYTES_PER_DIMENSION = 1e5
"""The probes and the principal axes of a fit, whose rows are as many for any sample."""


@dataclass(frozen=True)
class Workload:
    """What a run has to do."""

    config: Config
    rows: Mapping[str, int]
    """The rows of each domain."""
    target: str
    sources: Sequence[str]
    """The domains whose maps are to be fitted."""
    dimension: int

    def memory(self) -> float:
        """Return the peak bytes for each CPU in use."""
        largest = max(self.rows.values(), default=0)
        sample, shard = min(largest, self.config.align.sample_rows), min(largest, self.shard_rows)
        fitting = 4 * SAMPLE_COPIES * sample + BYTES_PER_DIMENSION
        return WORKER_BYTES + self.dimension * max(fitting, 4 * SHARD_COPIES * shard)

    @property
    def shard_rows(self) -> int:
        """The most rows in one shard."""
        return self.config.index.rows_per_shard(self.dimension)

    def seconds(self, plan: InputPlan, cores: int) -> tuple[float, float]:
        """Return the expected wall-clock time, and the most that searching for rotations could add to it."""
        rows, slowness, workers = sum(self.rows.values()), _slowness(), max(1, min(cores, len(self.sources)))
        passes = 1 + bool(self.sources)  # A fit draws its samples in a pass of its own.
        reading = passes * rows * _reading_seconds(plan) / min(cores, len(plan.parts))
        mapping = rows * (SECONDS_PER_ROW + self.dimension * SECONDS_PER_VALUE)
        unfitted, training = self.rows.keys() - set(self.sources), self._training_seconds()
        checking = sum(self._scored(name, DOMAIN_SECONDS, DOMAIN_SECONDS_PER_DIMENSION) for name in unfitted)
        fitting = sum(self._scored(name, FIT_SECONDS, FIT_SECONDS_PER_DIMENSION) for name in self.sources)
        fitting += training * self._trained_sources
        expected = STARTING_SECONDS + (mapping + checking) / cores + fitting / workers
        expected += TRAINING_START_SECONDS if training and self.sources else 0
        longest_search = NARROW_SEARCH_SECONDS if self.dimension < MOST_DIRECTIONS else WIDE_SEARCH_SECONDS
        searching = math.ceil(len(self.sources) / workers) * longest_search * self._may_search
        return reading + slowness * expected, slowness * searching

    def _scored(self, domain: str, fixed: float, per_dimension: float) -> float:
        """Return the seconds of a step that works on this domain's sample beside the target's."""
        samples = (min(self.rows.get(name, 0), self.config.align.sample_rows) for name in (domain, self.target))
        return fixed + per_dimension * self.dimension * (statistics.fmean(samples) / FULL_SAMPLE) ** SAMPLE_POWER

    @property
    def _is_guided(self) -> bool:
        """Whether labels or pairs tell the fit where rows belong."""
        config = self.config
        return bool((config.keep and config.align.use_labels) or config.match or config.pairs)

    @property
    def _may_search(self) -> bool:
        align = self.config.align
        return align.method == "auto" and (align.start == "searched" or (align.start == "auto" and not self._is_guided))

    @property
    def _trained_sources(self) -> int:
        """How many sources get trials. By default only a few pilots of each size do, unless training helps those."""
        align = self.config.align
        sizes = Counter(len(str(min(self.rows[name], align.sample_rows))) for name in self.sources).values()
        return sum(pilot_count(count, align) if is_default_search(align) else count for count in sizes)

    def _training_seconds(self) -> float:
        """Return the time of one source's trials, if its winner is a trial that trains."""
        align = self.config.align
        is_asked_for = align.method != "auto" or asks_for_training(align)
        trained = [candidate for candidate in candidates_to_search(align) if candidate.trains]
        if not (trained and (self._is_guided or is_asked_for)):
            return 0
        schedule = Schedule.of(align)
        sizes = [min(size, len(trained)) for size in (*schedule.rung_sizes, 1)]
        stops = itertools.pairwise([0, *schedule.rung_steps, trained[0].steps])
        steps = sum(size * (stop - start) for size, (start, stop) in zip(sizes, stops, strict=True))
        step_costs = [trial.batch * trial.hidden * (3 * self.dimension + 2 * trial.hidden) for trial in trained]
        return steps * statistics.fmean(step_costs) * SECONDS_PER_WEIGHT_AND_ROW


@retry_transient
def _reading_seconds(plan: InputPlan) -> float:
    """Return the seconds that one worker takes to read a row, from the first batch of the input."""
    began, cpu_began = time.perf_counter(), time.process_time()
    batch = next(plan.reader.read(plan.parts[0].pieces), None)
    # Arrow decodes on several threads here, and a store's latency takes no CPU.
    seconds = max(time.perf_counter() - began, time.process_time() - cpu_began)
    return seconds / max(1, len(batch.table) + len(batch.rejects)) if batch else 0


@plain_torch()
def _slowness() -> float:
    """Return how many times as long as the reference machine this one takes over a search for nearest neighbours."""
    rows, threads, times = torch.randn(2_000, 256, generator=seeded(0)), torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        for _ in range(3):
            began = time.thread_time()
            nearest(rows, rows, 10)
            times.append(time.thread_time() - began)
    finally:
        torch.set_num_threads(threads)
    return min(times) / REFERENCE_SEARCH_SECONDS
