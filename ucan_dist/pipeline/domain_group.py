"""A group of sources as it travels to a worker, and the fitting that the worker does on it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ucan_dist.align.baselines import JOINT_METHODS
from ucan_dist.align.training.groups import GPU_MEMORY_SHARE, SMALL_GPU_BYTES, group_size, working_memory
from ucan_dist.align.training.pair_fitter import FittedStarts, PairFitter
from ucan_dist.config import Align
from ucan_dist.data.split import Sample, make_sample
from ucan_dist.device import best_device
from ucan_dist.pipeline.artifacts import Span, load_artifacts
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.sample import Samples
from ucan_dist.storage.hashing import fingerprint


def deal_sources(sample_rows: Mapping[str, int], dimension: int, memory_bytes: int, workers: int) -> list[list[str]]:
    """Divide sources into few groups that each fit in `memory_bytes`. `sample_rows` has them by falling cost.

    The groups come in rounds of one for each worker, and those of a round have about the same work, so the workers
    finish together. Every group repeats some work on the target, so later rounds, of smaller sources, take more.
    """
    left = list(sample_rows)
    groups: list[list[str]] = []
    while left:
        room = workers * group_size(dimension, max(sample_rows[name] for name in left), memory_bytes)
        count = math.ceil(len(left) / math.ceil(len(left) / room))  # No last round is left with next to nothing.
        dealt: list[list[str]] = [[] for _ in range(min(workers, count))]
        back_and_forth = itertools.cycle([*dealt, *reversed(dealt)])
        for name, group in zip(left[:count], back_and_forth, strict=False):
            group.append(name)
        left, groups = left[count:], groups + dealt
    return groups


@dataclass(frozen=True)
class DomainGroup:
    """Sources that are fitted to one target, by name. A worker reads their samples itself."""

    samples: Samples
    target: str
    sources: list[str]
    align: Align
    dimension: int
    """The number of dimensions of the widest domain, which decides how many sources fit in memory."""

    @classmethod
    def of(cls, job: Job, samples: Samples, target: str, sources: Sequence[str]) -> "DomainGroup":
        """Return the group of these sources, with the run's settings."""
        return cls(samples, target, list(sources), job.config.align, job.survey.reader.widest)

    def only(self, sources: Sequence[str]) -> "DomainGroup":
        samples = self.samples.only([self.target, *sources])
        return DomainGroup(samples, self.target, list(sources), self.align, self.dimension)

    def split(self, workers: int, on_gpus: bool = False) -> list["DomainGroup"]:
        """Return groups that each fit in a worker's memory, and enough of them to keep `workers` busy."""
        if self.align.method in JOINT_METHODS:
            return [self.only(self.sources)] if self.sources else []
        memory = int(GPU_MEMORY_SHARE * SMALL_GPU_BYTES) if on_gpus else working_memory(None)
        sample_rows = {name: self.samples.sizes[name] for name in self.sources}
        return [self.only(names) for names in deal_sources(sample_rows, self.dimension, memory, workers)]

    def source_keys(self) -> dict[str, str]:
        """Return, for each source, a fingerprint of the samples and the settings that its map depends on."""
        fitted_together = self.sources if self.align.method in JOINT_METHODS else []
        shared = fingerprint(
            [self.samples.keys[name] for name in (self.target, *fitted_together)],
            self.align.model_dump_json(exclude={"reuse", "space", "target"}),
        )
        return {name: fingerprint(shared, name, self.samples.keys[name]) for name in self.sources}

    def read(self) -> tuple[list[Sample], Sample]:
        """Return the sources' samples and the target's, on this process's device."""
        target_rows, device = self.samples.read(self.target), best_device()
        sources = [make_sample(name, self.samples.read(name), target_rows, self.align, device) for name in self.sources]
        return sources, make_sample(self.target, target_rows, target_rows, self.align, device)


@dataclass(frozen=True)
class SavedStart:
    """Where a source's start and the target's map are stored. `key` identifies both."""

    key: str
    start: Span
    target_map: Span


@dataclass(frozen=True)
class StartedGroup:
    """A group whose starts have been fitted. Training takes snapshots of `snapshot_rows` rows, for the report."""

    group: DomainGroup
    starts: Mapping[str, SavedStart]
    snapshot_rows: int

    def only(self, sources: Sequence[str]) -> "StartedGroup":
        return StartedGroup(self.group.only(sources), {name: self.starts[name] for name in sources}, self.snapshot_rows)

    def split(self, workers: int, on_gpus: bool) -> list["StartedGroup"]:
        return [self.only(part.sources) for part in self.group.split(workers, on_gpus)]


class GroupLoader:
    """Reads a started group in a worker, and keeps the last one, since a worker often goes on with the same group."""

    def __init__(self) -> None:
        self._key: tuple[list[str], torch.device] | None = None
        self._loaded: tuple[PairFitter, FittedStarts] | None = None

    def load(self, started: StartedGroup) -> tuple[PairFitter, FittedStarts]:
        """Return the group's fitter and starts, on the device that this process should use now."""
        group, device = started.group, best_device()
        if self._loaded is None or self._key != (group.sources, device):
            self._loaded = None  # The last group's memory is freed before the next one is read.
            saved = list(started.starts.values())
            spans = [saved[0].target_map, *(start.start for start in saved)]
            target_map, *starts = load_artifacts(group.samples.folder, spans, device)
            fitter = PairFitter(*group.read(), group.align, started.snapshot_rows)
            self._key = group.sources, device
            self._loaded = fitter, FittedStarts(target_map, dict(zip(started.starts, starts, strict=True)))
        return self._loaded
