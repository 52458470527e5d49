"""The train stage: each source's winner is trained to the end and assessed. `trainer.py` runs it on Ray Train."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ucan_dist.align.model import DomainMap
from ucan_dist.align.training.curves import Curve, curve_of
from ucan_dist.align.training.hyperparams import Hyperparams
from ucan_dist.align.training.pair_fitter import FittedSource, Trial
from ucan_dist.device import retry_out_of_memory
from ucan_dist.pipeline.artifacts import ArtifactWriter, Span, load_artifacts
from ucan_dist.pipeline.domain_group import GroupLoader, StartedGroup
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.loggers import TrialLogger
from ucan_dist.pipeline.source_results import SourceResults
from ucan_dist.records import DomainReport
from ucan_dist.release.workspace import Task
from ucan_dist.report.plot_samples import PlotSample, take_plot_samples
from ucan_dist.storage.hashing import fingerprint

LEAST_UNTRAINED_PER_WORKER = 4
"""Sources that keep their start only have to be assessed. A few of them ride along in Train's groups, which spares
their own work on the target. More go to plain tasks, where no worker waits for another at a checkpoint."""


@dataclass(frozen=True)
class SavedWinner:
    """The trial that won a source's search. `key` identifies it."""

    key: str
    number: int | None
    """The trial's number in the search, or None if the source keeps its start because no trial may be used."""
    hyperparams: Hyperparams
    trial: Trial | Span
    """The trial itself if it has no state, and otherwise where the search has saved it."""


@dataclass(frozen=True)
class TrainTask:
    """One group's part of the final training."""

    key: str
    started: StartedGroup
    winners: dict[str, SavedWinner]
    source_keys: dict[str, str]
    domain_count: int
    """The number of domains in the whole alignment, which share the room in the report's plots."""

    def load_winners(self) -> dict[str, Trial]:
        saved = {name: winner.trial for name, winner in self.winners.items() if not isinstance(winner.trial, Trial)}
        loaded = dict(zip(saved, load_artifacts(self.started.group.samples.folder, list(saved.values())), strict=True))
        return {name: loaded.get(name, winner.trial) for name, winner in self.winners.items()}


@dataclass(frozen=True)
class Trained:
    """The finished maps, and what the report shows of them."""

    target_map: DomainMap
    sources: dict[str, FittedSource]
    plot_samples: dict[str, PlotSample]
    curves: dict[str, Curve]


def train(
    job: Job,
    started: StartedGroup,
    winners: Mapping[str, SavedWinner],
    first_step: int,
    domain_count: int,
    logger: TrialLogger,
) -> Trained:
    """Finish every source's map, going on from `first_step`. Ray Train is started only if some winner trains."""

    def log_curves(curves: Mapping[str, Curve]) -> None:
        for name, curve in curves.items():
            if (number := winners[name].number) is not None:
                logger.log(name, number, winners[name].hyperparams.params(), curve)

    results = SourceResults(job.workspace, "train")
    keys = {name: fingerprint(started.starts[name].key, winner.key, domain_count) for name, winner in winners.items()}
    finished, capacity = results.finished(keys), job.cluster.capacity

    def tasks_for(sources: Sequence[str], workers: int, on_gpus: bool) -> dict[str, TrainTask]:
        tasks = {}
        for part in started.only(sources).split(workers, on_gpus):
            part_keys = {name: keys[name] for name in part.group.sources}
            key = results.task_key(part_keys.values())
            tasks[key] = TrainTask(key, part, {name: winners[name] for name in part_keys}, part_keys, domain_count)
        return tasks

    to_train = [name for name, winner in winners.items() if name not in finished and winner.hyperparams.trains]
    untrained = [name for name, winner in winners.items() if name not in finished and not winner.hyperparams.trains]
    if to_train:
        from ucan_dist.pipeline.trainer import run_trainer  # It imports Ray, which has been set up by now.

        if len(untrained) < LEAST_UNTRAINED_PER_WORKER * capacity.workers:
            to_train, untrained = to_train + untrained, []
        tasks = tasks_for(to_train, capacity.workers, capacity.trains_on_gpus)
        run_trainer(job, list(tasks.values()), first_step, log_curves if logger.is_on else None)
        for key in tasks:
            results.collect(key)
    tasks = tasks_for(untrained, capacity.cpus, on_gpus=False)
    job.finish(_finish_untrained, tasks, device=True)
    results.add(tasks)

    trained = _load_results(job, started.group.target, results.finished(keys))
    log_curves(trained.curves)
    verdicts = Counter(source.report.verdict for source in trained.sources.values())
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    any_trains = any(winner.hyperparams.trains for winner in winners.values())
    job.progress.summary = counts if any_trains else f"nothing to train; {counts}"
    return trained


@retry_out_of_memory
def train_until(spec: TrainTask, loader: GroupLoader, trials: Mapping[str, Trial], step: int) -> dict[str, Trial]:
    """Return a group's trials, trained up to `step`."""
    fitter, starts = loader.load(spec.started)
    return fitter.train(starts, trials, step)


@retry_out_of_memory
def save_maps(task: Task, spec: TrainTask, loader: GroupLoader, trained: Mapping[str, Trial]) -> dict[str, Any]:
    """Assess and store a group's maps, from its trials as training left them. Return each source's result by key."""
    fitter, starts = loader.load(spec.started)
    fitted, target = fitter.finalise(starts, spec.load_winners(), trained), fitter.target.domain
    maps = {target: starts.target_map.to("cpu")} | {name: source.map for name, source in fitted.items()}
    start_maps = {name: starts.sources[name].final if maps[name].layers else maps[name] for name in fitted}
    snapshots = {name: trained[name].snapshots for name in fitted if maps[name].layers}
    sources = list(fitter.labelled_sources.values())
    plot_samples = take_plot_samples(sources, fitter.labelled_target, maps, start_maps, snapshots, spec.domain_count)
    with ArtifactWriter(task) as artifacts:
        target_span = artifacts.add((maps[target], plot_samples[target]))
        return {
            spec.source_keys[name]: {
                "report": source.report,
                "source": artifacts.add((source.map, plot_samples[name], curve_of(trained[name]))),
                "target": target_span,
            }
            for name, source in fitted.items()
        }


def _finish_untrained(task: Task, spec: TrainTask) -> dict[str, Any]:
    return {"sources": save_maps(task, spec, GroupLoader(), spec.load_winners())}


def _load_results(job: Job, target: str, results: Mapping[str, Any]) -> Trained:
    spans = [next(iter(results.values()))["target"], *(result["source"] for result in results.values())]
    (target_map, target_plot_sample), *artifacts = load_artifacts(job.folder, spans)
    trained = Trained(target_map, {}, {target: target_plot_sample}, {})
    for (name, result), (domain_map, plot_sample, curve) in zip(results.items(), artifacts, strict=True):
        trained.sources[name] = FittedSource(domain_map, DomainReport.model_validate(result["report"]))
        trained.plot_samples[name], trained.curves[name] = plot_sample, curve
    return trained
