"""Maps a function over items as plain Ray tasks. Passes over the input use Ray Data instead (`datasets.py`)."""

import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from ucan_dist.cluster.connection import Cluster
from ucan_dist.cluster.outcome import Outcome, measured
from ucan_dist.cluster.stage_state import StageState

T = TypeVar("T")
R = TypeVar("R")

WATCH_SECONDS = 2.0
"""How often a stage with no new result checks the cluster. Each check is a few calls to the head."""
SPARE_TASKS = 16
"""How many tasks are submitted beyond two for each CPU. Queued tasks are what makes an autoscaler add nodes."""


def map_with_tasks(
    cluster: Cluster, work: Callable[[T], R], items: Sequence[T], device: bool = False, name: str = "ucan"
) -> Generator[tuple[int, R], None, None]:
    """Run `work(item)` for each item as a Ray task, and yield (the item's position, its result) as each finishes.

    After an error no further work begins, and the error is raised once the running tasks have ended. With `device`,
    a task offers its call to the run's GPU workers. `name` is the tasks' name in Ray's dashboard.
    """
    ray = cluster.ray
    if device:
        work = functools.partial(cluster.gpu_pool.client().run, work)
    state, work_refs, has_failed = StageState(), [ray.put(work)], False
    unsubmitted = enumerate(items)
    pending: dict[Any, int] = {}  # from each task's object ref to its item's position
    # Ray retries a task whose worker has died for as long as it takes, since `StageState` counts the attempts.
    task = ray.remote(_run).options(name=name, num_cpus=1, max_retries=-1)
    while True:
        room = 0 if has_failed else max(0, SPARE_TASKS + 2 * cluster.capacity.cpus - len(pending))
        for position, item in itertools.islice(unsubmitted, room):
            pending[task.remote(state, work_refs, ray.cloudpickle.dumps(item))] = position
        if not pending:
            break
        done, _ = ray.wait(list(pending), timeout=WATCH_SECONDS)
        if not done:
            cluster.capacity.check(state.waiting_for())
            continue
        cluster.capacity.end_wait()
        position = pending.pop(done[0])
        try:
            outcome = ray.get(done[0])
        except ray.exceptions.RayError as error:
            state.fail(error)  # A task that has run has recorded its own error, which stays.
            outcome = None
        if outcome is None:
            has_failed = True
        else:
            yield position, outcome.open()
    first_error = state.error()
    state.clear()
    if first_error:
        raise first_error


def _run(state: StageState, work_refs: Sequence[Any], item: bytes) -> Outcome | None:
    """Work on one pickled item, or return None if the stage has failed.

    Unpickling the work and the item may import torch, so it is done once the task counts as running.
    """
    import ray

    if state.error():
        return None
    with state.running():
        return measured(ray.get(work_refs[0]), pickle.loads(item))
