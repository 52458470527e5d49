"""The tune stage: the search over hyperparameters. `tuner.py` runs whatever it has due on Ray Tune.

One Tune trial trains one candidate on one group of sources, as a stack of models, a rung at a time. Each source is
scored by itself, and a source that has dropped the candidate leaves the stack.
"""

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ucan_dist.align.training.curves import curve_of, mean_point
from ucan_dist.align.training.hyperparams import Hyperparams
from ucan_dist.align.training.objective import Objective, RungResult
from ucan_dist.align.training.pair_fitter import Trial
from ucan_dist.align.training.search import SuccessiveHalving
from ucan_dist.device import retry_out_of_memory
from ucan_dist.errors import counted
from ucan_dist.pipeline.artifacts import ArtifactWriter, Span, load_artifacts
from ucan_dist.pipeline.domain_group import GroupLoader, StartedGroup
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.loggers import TrialLogger
from ucan_dist.pipeline.source_results import SourceResults
from ucan_dist.records import Record
from ucan_dist.release.workspace import Task
from ucan_dist.storage.hashing import fingerprint
from ucan_dist.user_code import source_code

MOST_CHOICES_SHOWN = 5
"""The stage's line names this many of the commonest choices, which keeps it to one line."""


class RungTask(Record):
    """What a Tune trial does next: train these sources up to `step`, and score them."""

    key: str
    rung: int
    step: int
    source_keys: dict[str, str]
    states: dict[str, Span]
    """Each source's trial as the rung before left it. At the first rung this is empty."""


class TuneStage:
    """Drives a search to its end, and remembers where each trial's state is saved."""

    def __init__(self, job: Job, started: StartedGroup, search: SuccessiveHalving, logger: TrialLogger) -> None:
        self.job, self.search, self._started, self._logger = job, search, started, logger
        self._results = SourceResults(job.workspace, "trial")
        self._objective_code = fingerprint(source_code(job.config.align.objective, "align.objective"))
        self._scored = 0
        self.saved: dict[tuple[int, str], tuple[str, Span]] = {}
        """The key and the place of each trial's latest state, by the trial's number and its source."""

    def run(self) -> None:
        """Finish the search. Ray Tune is started only if some result is not there from an earlier run."""
        self._take_finished(self.search.domains)
        if not self.search.is_finished:
            capacity = self.job.cluster.capacity
            from ucan_dist.pipeline.tuner import run_tuner  # It imports Ray, which has been set up by now.

            self._count_progress()
            rounds = [self._started.only(sources) for sources in self.search.rounds]
            groups = [group for started in rounds for group in started.split(capacity.workers, capacity.trains_on_gpus)]
            run_tuner(self, groups)
        self.job.progress.summary = f"{self.search.describe()}; {self._choices()}"

    def next_task(self, trial: int, sources: Sequence[str]) -> RungTask | None:
        """Return what is due of a trial on a group of sources, or None if none of them waits for it."""
        if not (due := self.search.due(trial, sources)):
            return None
        rung, names = due
        keys = {name: self._key(trial, rung, name) for name in names}
        return RungTask(
            key=self._results.task_key(keys.values()),
            rung=rung,
            step=self.search.schedule.rung_steps[rung],
            source_keys=keys,
            states={name: self.saved[trial, name][1] for name in names if rung},
        )

    def finish_task(self, trial: int, task: RungTask) -> None:
        """Give the search the results that a Tune trial has stored."""
        proposed = len(self.search.candidates)
        self._results.collect(task.key)
        self._record(trial, task.source_keys)
        self._take_finished(list(task.source_keys) if len(self.search.candidates) == proposed else self.search.domains)
        self._count_progress()

    def _take_finished(self, sources: Sequence[str]) -> None:
        """Give the search every result for these sources that it has due and that an earlier run has stored."""
        while True:
            scored, proposed = self._scored, len(self.search.candidates)
            for trial in range(proposed):
                due = {name: rung for name in sources if (rung := self.search.due(trial, [name]))}
                self._record(trial, {name: self._key(trial, rung, name) for name, (rung, _) in due.items()})
            if self._scored == scored:
                return
            if len(self.search.candidates) > proposed:
                sources = self.search.domains

    def _record(self, trial: int, keys: Mapping[str, str]) -> None:
        """Pass on those of a trial's results that are finished. `keys` has each source's key."""
        if not (finished := self._results.finished(keys)):
            return
        results = {name: RungResult.model_validate(entry["result"]) for name, entry in finished.items()}
        self.saved |= {(trial, name): (keys[name], tuple(entry["state"])) for name, entry in finished.items()}
        self._scored += len(results)
        if self._logger.is_on:
            curves = load_artifacts(self.job.folder, [entry["curve"] for entry in finished.values()])
            for (name, result), curve in zip(results.items(), curves, strict=True):
                scores = {"step": result.step, "objective": result.objective, **result.metrics}
                self._logger.log(name, trial, self.search.candidates[trial].params(), [*curve, scores])
        self.search.record(trial, results)

    def _key(self, trial: int, rung: int, source: str) -> str:
        return fingerprint(
            self._started.starts[source].key,
            self._started.snapshot_rows,
            self._objective_code,
            dataclasses.asdict(self.search.candidates[trial]),
            rung,
        )

    def _count_progress(self) -> None:
        searched = len(self.search.domains) - len(self.search.skipped)
        self.job.progress.count(self._scored, sum(self.search.schedule.rung_sizes) * searched)

    def _choices(self) -> str:
        """Return the winners in words, such as "chose alpha 20 for 4 domains"."""
        winners = (self.search.winner(name) for name in self.search.domains)
        alphas = Counter(math.inf if trial is None else self.search.candidates[trial].alpha for trial in winners)
        return "chose " + ", ".join(
            f"{f'alpha {alpha:g}' if math.isfinite(alpha) else 'the start alone'} for {counted(count, 'domain')}"
            for alpha, count in alphas.most_common(MOST_CHOICES_SHOWN)
        )


@retry_out_of_memory
def run_rung(
    task: Task,
    rung_task: RungTask,
    hyperparams: Hyperparams,
    started: StartedGroup,
    loader: GroupLoader,
    objective: Objective,
) -> tuple[dict[str, Any], dict[str, float]]:
    """Do a rung's work in a Tune trial. Return each source's result by its key, and the metrics to report.

    Each metric is a mean over the sources that are still in the trial.
    """
    fitter, starts = loader.load(started)
    trials = dict.fromkeys(rung_task.source_keys, Trial(hyperparams))
    trials |= zip(rung_task.states, load_artifacts(task.folder, list(rung_task.states.values())), strict=True)
    trials = fitter.run_trial(starts, trials, rung_task.step)
    results = {name: objective(name, trial, rung_task.step) for name, trial in trials.items()}
    curves = {name: curve_of(trial) for name, trial in trials.items()}
    with ArtifactWriter(task) as artifacts:
        entries = {
            key: {"result": results[name], "state": artifacts.add(trials[name]), "curve": artifacts.add(curves[name])}
            for name, key in rung_task.source_keys.items()
        }
    metrics = mean_point([curve[-1] for curve in curves.values() if curve])
    metrics |= mean_point([result.metrics for result in results.values()])
    return entries, metrics | {"objective": statistics.fmean(result.objective for result in results.values())}
