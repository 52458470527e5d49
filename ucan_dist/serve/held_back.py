"""Counts the newer releases that the publishing gate has held back, which the pointer does not show."""

import asyncio
import contextlib
from collections.abc import Callable

from ucan_dist.release.output import Output
from ucan_dist.storage.damage import Damaged

POLLS_PER_COUNT = 15
"""The count is taken once in this many polls of the pointer, since it is for alerts and not for queries."""


class HeldBack:
    """Keeps `count`, the number of an output's releases that are newer than the one in use and were held back."""

    def __init__(self, output: str) -> None:
        self._output = Output(output)
        self._is_held_back: dict[str, bool] = {}
        """What the report of each newer release says, so that it is read only once."""
        self.count = 0

    async def count_forever(self, release_in_use: Callable[[], str | None], poll_seconds: float) -> None:
        """Update `count` until cancelled. While the store is down, which the watcher reports, it stays as it was."""
        while True:
            with contextlib.suppress(Exception):
                await asyncio.to_thread(self.update, release_in_use() or "")
            await asyncio.sleep(POLLS_PER_COUNT * poll_seconds)

    def update(self, in_use: str) -> None:
        """Count the releases that are newer than the one named `in_use`. Names sort by age."""
        known, found = self._is_held_back, {}
        for name in self._output.names():
            if name in known and name > in_use:
                found[name] = known[name]
            elif name > in_use and self._output.is_finished(name):
                with contextlib.suppress(Damaged):
                    found[name] = bool(self._output.report(name).held_back)
        self._is_held_back, self.count = found, sum(found.values())
