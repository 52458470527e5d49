"""The final training on Ray Train. Importing this module imports Ray.

The workers share out the groups, and exchange no gradients. A checkpoint says how far each group has got, whichever
worker had it, so training can go on from it with any number of workers.
"""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ucan_dist.align.training.curves import Curve, curve_of, mean_point
from ucan_dist.align.training.hyperparams import candidates_to_search
from ucan_dist.align.training.pair_fitter import Trial
from ucan_dist.cluster.capacity import Capacity
from ucan_dist.cluster.connection import RETRIES
from ucan_dist.cluster.ray_internals import drop_idle_cleaner, is_placement_timeout
from ucan_dist.cluster.spread import WATCH_SECONDS
from ucan_dist.errors import UcanError, explaining, root_cause
from ucan_dist.pipeline.artifacts import pack, unpack
from ucan_dist.pipeline.domain_group import GroupLoader
from ucan_dist.pipeline.job import Job
from ucan_dist.pipeline.ray_air import signals_restored, storage_options
from ucan_dist.pipeline.train import TrainTask, save_maps, train_until
from ucan_dist.pipeline.train_reports import ReportRelay, following_reports
from ucan_dist.release.workspace import Task
from ucan_dist.storage.hashing import fingerprint
from ucan_dist.storage.retries import retry_transient
from ucan_dist.storage.traffic import traffic

LEAST_CHECKPOINTS = 3
"""More would lose less work to a dead worker, and make all workers wait for each other more often."""
MOST_CHECKPOINT_STEPS = 2_500
"""A long training has a checkpoint this often, which is about a minute of work for a group on a CPU."""


class _GroupProgress(NamedTuple):
    """How many of its checkpoints a group has passed, and its trials at the last one, unless it has finished."""

    passed: int = 0
    trials: dict[str, Trial] | None = None


def run_trainer(
    job: Job, tasks: Sequence[TrainTask], first_step: int, log_curves: Callable[[Mapping[str, Curve]], None] | None
) -> None:
    """Train the groups from `first_step` to the end. `log_curves` is called as the workers report.

    When a worker dies, Train restarts the workers from the last checkpoint. It asks for as many as before, though,
    which a cluster that has lost a node cannot give. If they are not placed in time, a new trainer is started on what
    is free by then. It has the same name, and so goes on from the same checkpoint.
    """
    capacity, last_step = job.cluster.capacity, candidates_to_search(job.config.align)[0].steps
    count = max(LEAST_CHECKPOINTS, math.ceil((last_step - first_step) / MOST_CHECKPOINT_STEPS))
    steps = [first_step + (last_step - first_step) * (index + 1) // count for index in range(count)]

    def take_reports(reports: Sequence[Mapping[str, Any]]) -> None:
        job.progress.count(reports[0]["checkpoints_passed"], count * len(tasks))
        if log_curves:
            log_curves({name: curve for report in reports for name, curve in report["curves"].items()})

    loop_config = {
        "tasks": ray.put(tasks),  # They go by reference, so that Train's controller need not import torch.
        "checkpoint_steps": steps,
        "sends_curves": log_curves is not None,
    }
    name = f"train-{fingerprint([task.key for task in tasks])}"
    job.cluster.gpu_pool.stop()  # Its workers hold the GPUs that Train will ask for.
    job.progress.count(0, count * len(tasks))
    failures = 0
    with following_reports(job.folder, take_reports):
        while True:
            free = _wait_for_devices(capacity, min(capacity.workers, len(tasks)))
            workers = min(capacity.train_workers(free), len(tasks))
            try:
                with signals_restored():
                    _trainer(job, name, loop_config, workers, capacity.for_worker(workers, free)).fit()
                return
            except SystemExit:  # This is Train's answer to Ctrl-C.
                raise KeyboardInterrupt from None
            except (ray.train.ControllerError, ray.exceptions.RayActorError) as error:
                # Train does not retry if its controller dies, or a worker while it starts. Waiting is no failure.
                failures += not is_placement_timeout(root_cause(error))
                if isinstance(root_cause(error), UcanError) or failures > RETRIES:
                    raise


def _wait_for_devices(capacity: Capacity, wanted: int) -> int:
    """Return how many devices are free for workers, once any is. Raise if the cluster has lost its last one."""
    needs = {"GPU" if capacity.trains_on_gpus else "CPU": 1}
    if not (free := capacity.free_devices(wanted)):
        # An empty task runs as soon as a device is free, and meanwhile tells an autoscaler that one is wanted.
        empty_task = ray.remote(num_cpus=needs.get("CPU", 0), num_gpus=needs.get("GPU", 0))(lambda: None).remote()
        try:
            while not ray.wait([empty_task], timeout=WATCH_SECONDS)[0]:
                capacity.check(waiting_for=needs)
        except UcanError:
            ray.cancel(empty_task)
            raise
        free = capacity.free_devices(wanted)
    capacity.check(waiting_for=needs)
    return free


def _trainer(
    job: Job, name: str, loop_config: dict[str, Any], workers: int, resources: dict[str, float]
) -> DataParallelTrainer:
    trainer = DataParallelTrainer(
        _train_groups,
        train_loop_config=loop_config,
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu="GPU" in resources, resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(
            name=name,
            failure_config=ray.train.FailureConfig(max_failures=RETRIES, controller_failure_limit=0),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
            callbacks=[ReportRelay(job.folder)],
            **storage_options(job.folder),
        ),
    )
    drop_idle_cleaner(trainer)
    return trainer


def _train_groups(config: dict[str, Any]) -> None:
    """Run one worker. A report is a barrier, so every worker reports equally often, whether or not it has work left."""
    context, tasks, steps = ray.train.get_context(), ray.get(config["tasks"]), config["checkpoint_steps"]
    rank, workers, worker = context.get_world_rank(), context.get_world_size(), _Worker(steps)
    with explaining():
        progress = dict.fromkeys((task.key for task in tasks), _GroupProgress()) | _restored_progress()
    unfinished = [task for task in tasks if progress[task.key].passed < len(steps)]
    # Each worker's queue names a task once for each checkpoint that it has left.
    queues = [
        [task for task in unfinished[first::workers] for _ in steps[progress[task.key].passed :]]
        for first in range(workers)
    ]
    passed_by_all = sum(passed for passed, _ in progress.values())
    own_keys = {task.key for task in queues[rank]}
    progress = {key: group for key, group in progress.items() if key in own_keys or group.passed == len(steps)}

    for turn in range(max(map(len, queues))):
        curves: dict[str, Curve] = {}
        if turn < len(queues[rank]):
            task = queues[rank][turn]
            with explaining():
                progress[task.key], curves = worker.advance(task, progress[task.key])
        passed_by_all += sum(turn < len(queue) for queue in queues)
        metrics = mean_point([curve[-1] for curve in curves.values()])
        with tempfile.TemporaryDirectory() as directory:
            (Path(directory) / f"{rank}.pt").write_bytes(pack({key: tuple(group) for key, group in progress.items()}))
            ray.train.report(
                metrics | {"checkpoints_passed": passed_by_all, "curves": curves if config["sends_curves"] else {}},
                ray.train.Checkpoint.from_directory(directory),
            )


def _restored_progress() -> dict[str, _GroupProgress]:
    """Return each group's progress by its task's key, from all workers' files in the last checkpoint, if any."""
    progress: dict[str, _GroupProgress] = {}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            for file in sorted(Path(directory).glob("*.pt")):
                saved = unpack(file.read_bytes(), "A training checkpoint")
                progress |= {key: _GroupProgress(*group) for key, group in saved.items()}
    return progress


class _Worker:
    """Trains one group after another, a checkpoint at a time."""

    def __init__(self, checkpoint_steps: Sequence[int]) -> None:
        self._steps, self._loader, self._counted_traffic = checkpoint_steps, GroupLoader(), traffic.copy()

    @retry_transient
    def advance(self, spec: TrainTask, progress: _GroupProgress) -> tuple[_GroupProgress, dict[str, Curve]]:
        """Take a group to its next checkpoint, and store its maps if that is the last. Return its curves so far too."""
        trials = train_until(spec, self._loader, progress.trials or spec.load_winners(), self._steps[progress.passed])
        curves = {name: curve for name, trial in trials.items() if (curve := curve_of(trial))}
        if progress.passed + 1 < len(self._steps):
            return _GroupProgress(progress.passed + 1, trials), curves
        task = Task(spec.started.group.samples.folder, spec.key)
        results = save_maps(task, spec, self._loader, trials)
        task.finish({"sources": results, "traffic": dict(traffic - self._counted_traffic)})
        self._counted_traffic = traffic.copy()
        return _GroupProgress(len(self._steps)), curves
