"""Fittings for Ray Tune and Ray Train. Importing this imports Ray, so it waits until Ray has been set up."""

from typing import Any

import pyarrow.fs
import ray.tune

from ucan_dist.pipeline.progress import Progress
from ucan_dist.store.folder import Folder
from ucan_dist.store.workspace import WORK


def storage_options(folder: Folder) -> dict[str, Any]:
    """Inside the release's work folder, through the same client and credentials as everything else."""
    filesystem = pyarrow.fs.LocalFileSystem() if folder.is_local else pyarrow.fs.PyFileSystem(_Handler(folder.fs))
    return {"storage_path": folder.path(f"{WORK}/ray"), "storage_filesystem": filesystem}


class Counting(ray.tune.Callback):
    def __init__(self, progress: Progress | None = None) -> None:
        self.progress = progress

    def __getstate__(self) -> dict[str, Any]:
        """Tune saves its callbacks, and a stream cannot be saved."""
        return {"progress": None}

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if self.progress:
            self.progress.count(sum(one.is_finished() or one is trial for one in trials), len(trials))


class _Handler(pyarrow.fs.FSSpecHandler):
    def create_dir(self, path: str, recursive: bool) -> None:
        """An object store has no folders, and s3fs would try to create the bucket."""
