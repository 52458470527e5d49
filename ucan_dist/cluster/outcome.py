"""Carries a result or an error back from a worker, with the bytes that the worker moved.

The service's replicas return their errors in this way. A run's tasks raise theirs, so that Ray shows them as failed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ucan_dist.errors import UcanError, explaining
from ucan_dist.storage.folder import traffic
from ucan_dist.storage.retries import retry_transient


@dataclass(frozen=True)
class Outcome:
    """The value or the error of one call in a worker, and the bytes that it read from and wrote to storage."""

    value: Any
    error: UcanError | None
    storage_bytes: Counter[str]

    def open(self) -> Any:
        """Return the value or raise the error, after adding the worker's bytes to this process's count."""
        traffic.update(self.storage_bytes)
        if self.error:
            raise self.error
        return self.value


def measured(work: Callable[..., Any], *arguments: Any) -> Outcome:
    """Call `work(*arguments)` in a worker, again if the store fails briefly. Return its outcome, or raise."""
    bytes_before = traffic.copy()
    with explaining():
        return Outcome(retry_transient(work)(*arguments), None, traffic - bytes_before)


def guarded(work: Callable[..., Any], *arguments: Any) -> Outcome:
    """Do as `measured` does, but return an error as the outcome."""
    bytes_before = traffic.copy()
    try:
        return measured(work, *arguments)
    except UcanError as error:
        return Outcome(None, error, traffic - bytes_before)
