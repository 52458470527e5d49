"""Brings the reports of Ray Train's workers to the driver while training runs. Importing this module imports Ray.

Train gives reports only to callbacks in its controller, which is a process of its own. So a callback puts the latest
ones in the work folder, and the driver looks there. The controller imports this module, which must stay free of torch.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray.train

from ucan_dist.errors import UcanError, root_cause
from ucan_dist.release.workspace import RAY_FILES
from ucan_dist.repeating import repeating
from ucan_dist.storage.folder import Folder

LATEST_REPORTS = f"{RAY_FILES}/latest-reports.json"
POLL_SECONDS = 1.0
"""Each look is one small request to the store. A report that is replaced unseen is lost only to the progress line."""


class ReportRelay(ray.train.UserCallback):
    """Stores the workers' reports for the driver, and keeps Train from retrying an error that would only come again."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        with contextlib.suppress(OSError):  # Training does not depend on this file.
            self._folder.write(LATEST_REPORTS, json.dumps(metrics).encode())

    def after_exception(self, run_context: Any, worker_exceptions: Mapping[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if isinstance(cause := root_cause(error), UcanError):
                raise cause


def following_reports(
    folder: Folder, take_reports: Callable[[Sequence[Mapping[str, Any]]], None]
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which a thread calls `take_reports` with each new list of the workers' reports."""
    seen = None

    def look() -> None:
        nonlocal seen
        with contextlib.suppress(OSError):
            if (latest := folder.read_if_there(LATEST_REPORTS)) and latest != seen:
                seen = latest
                take_reports(json.loads(latest))

    return repeating(look, itertools.repeat(POLL_SECONDS), "ucan-train-reports")
