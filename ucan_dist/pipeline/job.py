"""What every stage of one run works with, and the two ways in which a stage runs its tasks."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ucan_dist.cluster.connection import Cluster
from ucan_dist.cluster.spread import map_with_tasks
from ucan_dist.config import Config
from ucan_dist.data.plan import InputPlan
from ucan_dist.pipeline.input_pass import InputPass, PartToRead
from ucan_dist.progress import Progress
from ucan_dist.release.workspace import Task, TaskRecord, Workspace
from ucan_dist.storage.folder import Folder

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """One run's settings, input, unfinished release and cluster.

    A stage names each of its tasks by a key, which is a word and a fingerprint of all that goes into the task. Only
    the tasks that no run has finished are run.
    """

    config: Config
    survey: InputPlan
    workspace: Workspace
    cluster: Cluster
    progress: Progress

    @property
    def folder(self) -> Folder:
        """The folder of the release that is being built."""
        return self.workspace.folder

    def finish(self, work: Callable[[Task, T], Any], tasks: Mapping[str, T], device: bool = False) -> dict[str, Any]:
        """Run `work(task, item)` as a Ray task for each unfinished item, and return every task's result by its key.

        With `device`, a task offers its work to the run's GPU workers, if there are any.
        """
        if todo := list(self.unfinished(tasks).items()):
            run, name = functools.partial(_finish_task, work, self.folder), f"ucan-{todo[0][0].partition('-')[0]}"
            self.progress.count(0, len(todo))
            for count, (position, record) in enumerate(map_with_tasks(self.cluster, run, todo, device, name), 1):
                self.workspace.record(todo[position][0], record)
                self.progress.count(count, len(todo))
        return self.results(tasks)

    def read_input(self, input_pass: InputPass[Any], tasks: Mapping[str, PartToRead]) -> dict[str, Any]:
        """Run a pass over the unfinished parts on Ray Data, and return every task's result by its key."""
        if todo := self.unfinished(tasks):
            self.progress.count(0, len(todo))
            self.cluster.warm_up(len(todo))  # This connects to Ray, which reads its settings on import.
            from ucan_dist.pipeline.input_dataset import run_input_pass

            reader, on_count = self.survey.reader, functools.partial(self.progress.count, total=len(todo))
            for key, record in run_input_pass(self.cluster, reader, self.folder, input_pass, todo, on_count):
                self.workspace.record(key, record)
        return self.results(tasks)

    def unfinished(self, tasks: Mapping[str, T]) -> dict[str, T]:
        """Take over those of the tasks that an earlier run has finished, and return the others."""
        self.workspace.reuse_cached(tasks)
        return {key: item for key, item in tasks.items() if key not in self.workspace.task_records}

    def results(self, tasks: Mapping[str, Any]) -> dict[str, Any]:
        """Return the results of finished tasks by their keys."""
        return {key: self.workspace.task_records[key].result for key in tasks}


def _finish_task(work: Callable[[Task, T], Any], folder: Folder, entry: tuple[str, T]) -> TaskRecord:
    key, item = entry
    task = Task(folder, key)
    return task.finish(work(task, item))
