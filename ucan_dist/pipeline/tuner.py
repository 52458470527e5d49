"""The search on Ray Tune: its trainable, its searcher and its scheduler. Importing this module imports Ray.

Tune's own halving schedulers compare one number for each trial, and ASHA's choices depend on which trial finishes
first. Here a trial holds many sources that each decide for themselves, so the scheduler asks `SuccessiveHalving`.
"""

import contextlib
import dataclasses
import inspect
import io
import itertools
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import TrialScheduler

from ucan_dist.align.training.hyperparams import Hyperparams, default_hyperparams, search_space
from ucan_dist.align.training.objective import Objective
from ucan_dist.align.training.searchers import METRIC, Searcher
from ucan_dist.cluster.capacity import Capacity
from ucan_dist.cluster.connection import RETRIES
from ucan_dist.cluster.ray_internals import latest_trial_error, trials_without_credentials, tune_without_usage_tags
from ucan_dist.cluster.spread import WATCH_SECONDS
from ucan_dist.config import Align, Range
from ucan_dist.errors import InputError, UcanError, explained, explaining, root_cause
from ucan_dist.pipeline.domain_group import GroupLoader, StartedGroup
from ucan_dist.pipeline.ray_air import signals_restored, storage_options
from ucan_dist.pipeline.tune import RungTask, TuneStage, run_rung
from ucan_dist.release.workspace import RAY_FILES, Task
from ucan_dist.storage.frames import frame, read_framed
from ucan_dist.storage.retries import retry_transient
from ucan_dist.storage.traffic import traffic
from ucan_dist.user_code import import_factory

SPARE_TRIALS = 16
"""How many trials wait beyond those that can run. Waiting trials are what makes an autoscaler add nodes."""


def run_tuner(stage: TuneStage, groups: Sequence[StartedGroup]) -> None:
    """Run Tune trials on these groups until the stage's search is finished.

    Tune retries a trial whose worker dies while it runs, but not one whose worker dies before it has begun. A new
    experiment then goes on from the rungs that have finished.
    """
    for _ in range(RETRIES):
        with contextlib.suppress(ray.exceptions.RayActorError):
            return _run_experiment(stage, groups)
    return _run_experiment(stage, groups)


def _run_experiment(stage: TuneStage, groups: Sequence[StartedGroup]) -> None:
    job, align, capacity = stage.job, stage.job.config.align, stage.job.cluster.capacity
    resources, queue = {"CPU": 1, "GPU": int(capacity.trains_on_gpus)}, _TrialQueue(stage, groups)
    objective = Objective(align)
    with _sent_by_value(objective.user_function):
        parameters = {"groups": groups, "objective": ray.cloudpickle.dumps(objective)}
    param_space = dataclasses.asdict(default_hyperparams(align)) | _distributions(align)
    trainable = tune.with_resources(tune.with_parameters(StackTrainable, **parameters), resources)
    trainable.__qualname__ = StackTrainable.__name__  # Ray's dashboard would show the name of Tune's wrapper.
    tuner = tune.Tuner(
        trainable,
        param_space=param_space | {"group": tune.choice(range(len(groups)))},
        tune_config=tune.TuneConfig(
            metric=METRIC,
            mode="max",
            num_samples=-1,  # The searcher says when there are no more.
            search_alg=CandidateSearcher(queue),
            scheduler=DomainHalvingScheduler(queue),
            max_concurrent_trials=stage.search.schedule.trials * len(groups),  # Paused trials count too.
            reuse_actors=True,
            trial_name_creator=_trial_name,
            trial_dirname_creator=_trial_name,
        ),
        run_config=tune.RunConfig(
            name="tune-search",
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=RETRIES),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # A trial's state is in its task's file.
            callbacks=[_Supervisor(capacity, resources), *_user_callbacks(job.config.loggers.callbacks)],
            **storage_options(job.folder),
        ),
    )
    job.cluster.gpu_pool.stop()  # Its workers hold the GPUs that the trials will ask for.
    try:
        with (
            signals_restored(),
            trials_without_credentials(),
            tune_without_usage_tags(),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            tuner.fit()  # It prints a banner, however quiet it is told to be.
    except tune.TuneError as error:  # Tune wraps whatever a scheduler or a callback raises.
        cause: BaseException = error
        while isinstance(cause, tune.TuneError) and cause.__context__:
            cause = cause.__context__
        raise cause from cause.__cause__
    if not stage.search.is_finished:
        raise KeyboardInterrupt  # Tune takes Ctrl-C as a wish to stop early, and returns.


def user_searcher(align: Align) -> Searcher:
    """Return the searcher of Ray Tune's that `align.searcher` names, set up with the search space."""
    searcher = import_factory(align.searcher, "align.searcher")()
    if not isinstance(searcher, tune.search.Searcher):
        raise InputError(f"align.searcher returned a {type(searcher).__name__}, which is no ray.tune.search.Searcher.")
    if not searcher.set_search_properties(METRIC, "max", _distributions(align)):
        raise InputError("align.searcher has a search space of its own. Create it without one: it is in the settings.")
    return searcher


class StackTrainable(tune.Trainable):
    """One candidate on one group of sources. Each step is one rung, for the sources that the scheduler has named."""

    def setup(self, config: dict[str, Any], groups: Sequence[StartedGroup], objective: bytes) -> None:
        self._groups, self._pickled_objective, self._loader = groups, objective, GroupLoader()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # A step reads `self.config`, which Tune has replaced.

    def step(self) -> dict[str, Any]:
        with explaining():
            return retry_transient(self._run_rung)()

    def _run_rung(self) -> dict[str, Any]:
        started, traffic_before = self._groups[self.config["group"]], traffic.copy()
        folder = started.group.samples.folder
        hyperparams = Hyperparams(**{name: value for name, value in self.config.items() if name != "group"})
        rung_task = RungTask.model_validate_json(bytes(read_framed(folder, _task_file(self.trial_id))))
        task, objective = Task(folder, rung_task.key), pickle.loads(self._pickled_objective)
        results, metrics = run_rung(task, rung_task, hyperparams, started, self._loader, objective)
        task.finish({"sources": results, "traffic": dict(traffic - traffic_before)})
        # Tune's loggers plot against timesteps_total. It would count iterations from 1 again after each pause.
        position = {"timesteps_total": rung_task.step, "training_iteration": rung_task.rung + 1}
        return metrics | position | {"step": rung_task.step, "domains": len(results)}


class _TrialQueue:
    """Hands the search's due work to Tune trials, and no more of it at a time than the cluster can take."""

    def __init__(self, stage: TuneStage, groups: Sequence[StartedGroup]) -> None:
        self.stage, self._groups = stage, [started.group.sources for started in groups]
        self._workers = stage.job.cluster.capacity.workers
        self._trials: dict[str, tuple[int, int]] = {}
        """The candidate's number and the group's number of each Tune trial, by its id."""
        self._tasks: dict[str, RungTask] = {}
        """What each pending or running trial has been given to do."""

    def __getstate__(self) -> dict[str, Any]:
        """Tune saves its searcher and scheduler to restore a search. A run resumes from its task records instead."""
        return {}

    def start(self, trial_id: str) -> dict[str, Any] | None:
        """Give work to a new Tune trial and return its config, or None if no new trial should start now."""
        if self._is_full():
            return None
        candidates, taken = self.stage.search.candidates, set(self._trials.values())
        # A round of groups, one for each worker, has its trials together, so that it soon reaches its next rung and the
        # workers can keep their samples. Trials that do not train are short, so they go last and fill the gaps.
        in_order = sorted(enumerate(candidates), key=lambda numbered: not numbered[1].trains)
        for first in range(0, len(self._groups), self._workers):
            groups = range(len(self._groups))[first : first + self._workers]
            for (number, candidate), group in itertools.product(in_order, groups):
                if (number, group) not in taken and self._assign(trial_id, number, group):
                    return dataclasses.asdict(candidate) | {"group": group}
        return None

    def resume(self, paused: Sequence[Any]) -> Any | None:
        """Give work to one of the paused trials and return it, or None if none should go on now."""
        if not paused or self._is_full():
            return None
        return next((trial for trial in paused if self._assign(trial.trial_id, *self._trials[trial.trial_id])), None)

    def finish(self, trial_id: str) -> None:
        self.stage.finish_task(self._trials[trial_id][0], self._tasks.pop(trial_id))

    def may_go_on(self, trial_id: str) -> bool:
        """Return whether any source of the trial's group may yet need another rung of it."""
        number, group = self._trials[trial_id]
        return any(self.stage.search.may_go_on(number, source) for source in self._groups[group])

    def _assign(self, trial_id: str, number: int, group: int) -> bool:
        """Store the trial's next task where it will look for it. Its config stays the same from rung to rung."""
        if task := self.stage.next_task(number, self._groups[group]):
            self.stage.job.folder.write(_task_file(trial_id), frame(task.model_dump_json().encode()))
            self._trials[trial_id], self._tasks[trial_id] = (number, group), task
        return task is not None

    def _is_full(self) -> bool:
        capacity = self.stage.job.cluster.capacity
        return len(self._tasks) >= (capacity.training_gpus or capacity.cpus + SPARE_TRIALS * capacity.autoscales)


class CandidateSearcher(tune.search.Searcher):
    """Suggests each of the search's candidates once for each group that has work for it."""

    def __init__(self, queue: _TrialQueue) -> None:
        super().__init__(metric=METRIC, mode="max")
        self._queue = queue

    def set_search_properties(self, metric: str, mode: str, config: Mapping[str, Any], **spec: Any) -> bool:
        return True

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        return True  # The queue limits the trials, and Tune should not.

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        return self.FINISHED if self._queue.stage.search.is_finished else self._queue.start(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has passed on each source's result already."""


class DomainHalvingScheduler(TrialScheduler):
    """Pauses a trial at each rung until its sources have decided, and stops it once all of them have dropped it."""

    supports_buffered_results = False

    def __init__(self, queue: _TrialQueue) -> None:
        super().__init__()
        self._queue = queue

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Mapping[str, Any]) -> str:
        self._queue.finish(trial.trial_id)
        if not self._queue.may_go_on(trial.trial_id):
            return self.STOP
        tune_controller.pause_trial(trial, should_checkpoint=False)
        return self.NOOP

    def choose_trial_to_run(self, tune_controller: Any) -> Any | None:
        paused = []
        for trial in tune_controller.get_trials():
            if trial.status == trial.PAUSED:
                if self._queue.may_go_on(trial.trial_id):
                    paused.append(trial)
                else:
                    tune_controller.stop_trial(trial)
        return self._queue.resume(paused)

    def debug_string(self) -> str:
        return "Using successive halving for each domain."

    def _ignore(self, *arguments: Any) -> None:
        """A trial that failed keeps its task, and does it again when Tune restarts it."""

    on_trial_add = on_trial_error = on_trial_complete = on_trial_remove = _ignore


class _Supervisor(tune.Callback):
    """Ends the search if a trial fails in a way that a retry cannot mend, or waits for what the cluster has lost."""

    def __init__(self, capacity: Capacity, resources: Mapping[str, float]) -> None:
        self._capacity, self._resources, self._checked_at = capacity, resources, time.monotonic()
        self._earlier_placement_groups = set(ray.util.placement_group_table())

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() > self._checked_at + WATCH_SECONDS:
            self._checked_at = time.monotonic()
            is_served = any(trial.status == trial.RUNNING for trial in trials) or self._has_placed_trial()
            self._capacity.check(waiting_for=None if is_served else self._resources)

    def _has_placed_trial(self) -> bool:
        """Return whether some trial has its resources. Tune calls it pending until its worker has started too."""
        groups = ray.util.placement_group_table().items()
        return any(group["state"] == "CREATED" for key, group in groups if key not in self._earlier_placement_groups)

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """Let Tune retry a trial whose worker died. An error that the trial raised would only come again."""
        if isinstance(error := latest_trial_error(trial), ray.exceptions.RayTaskError):
            raise root_cause(error)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = latest_trial_error(trial)
        if isinstance(error, ray.exceptions.RayActorError) and trial.num_failures <= RETRIES:
            raise error  # The trial had not begun, so `run_tuner` retries it.
        raise explained(error) if error else UcanError("A trial of Ray Tune failed. Set UCAN_DEBUG=1 to see why.")


def _trial_name(trial: Any) -> str:
    """Return a short name. Tune's own would list every hyperparameter, and be too long for a folder."""
    return f"alpha-{trial.config['alpha']:g}-group-{trial.config['group']}-{trial.trial_id}"


def _task_file(trial_id: str) -> str:
    return f"{RAY_FILES}/next-rung/{trial_id}"


def _distributions(align: Align) -> dict[str, Any]:
    """Return the lists and ranges of the settings as Tune's distributions."""
    distributions = {}
    for name, values in search_space(align).items():
        if isinstance(values, Range):
            distributions[name] = (tune.loguniform if values.low else tune.uniform)(values.low, values.high)
        else:
            distributions[name] = tune.choice(list(dict.fromkeys(values)))
    return distributions


def _user_callbacks(references: Sequence[str]) -> list[Any]:
    callbacks = [import_factory(reference, "loggers.callbacks")() for reference in references]
    for reference, callback in zip(references, callbacks, strict=True):
        if not isinstance(callback, tune.Callback):
            raise InputError(
                f'loggers.callbacks has "{reference}", which returned a {type(callback).__name__} and not a '
                "ray.tune.Callback."
            )
    return callbacks


@contextlib.contextmanager
def _sent_by_value(function: Any) -> Iterator[None]:
    """Pickle the module of the user's function as code, so that the cluster's nodes need not have its file."""
    module = inspect.getmodule(function) if function else None
    if module:
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        if module:
            ray.cloudpickle.unregister_pickle_by_value(module)
