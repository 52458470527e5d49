"""Polls the output for its current release, and switches to a new one only after that has been checked and opened."""

import asyncio
import gc
import logging
import time
from collections.abc import Awaitable, Callable

from ucan_dist.errors import explained
from ucan_dist.release.output import Output, Pointer
from ucan_dist.release.query.opened import Release
from ucan_dist.serve.http_error import HTTPError
from ucan_dist.serve.metrics import Metrics

UNREACHABLE_SECONDS = 3
"""A store that has been silent for this long is reported as unreachable, though the read is retried for far longer."""
FIRST_RETRY_SECONDS = 5
"""The wait before a refused release is tried again. It is short, in case the fault was a passing one of the store."""
MAX_RETRY_SECONDS = 600
"""The wait doubles up to this, because each try may download and check a whole release."""


class ReleaseWatcher:
    """Holds the release that a front answers from, and replaces it when the output's pointer moves.

    `open_release` takes a name and returns that release, ready for queries. If it raises, the release is *refused*: the
    one in use stays, and the refused one is tried again at a later poll, since it may have been repaired by then.
    With the name of a release in `only`, the watcher holds that one, wherever the pointer goes.
    """

    def __init__(
        self, output: str, open_release: Callable[[str], Awaitable[Release]], metrics: Metrics, only: str | None = None
    ) -> None:
        self._only = only
        self._output = Output(output)
        self._open_release = open_release
        self._metrics = metrics
        self.release: Release | None = None
        """The release in use."""
        self.refused: Pointer | None = None
        """The output's present pointer, if the release that it names could not be opened."""
        self._refusal_message = ""
        self._store_problem = ""
        self._retry_seconds = 0.0
        self._retry_time = 0.0

    @property
    def store_reachable(self) -> bool:
        """Whether the last poll could read which release is current."""
        return not self._store_problem

    def current(self) -> Release:
        """Return the release in use, or raise a 503 if there is none yet."""
        if self.release is None:
            raise HTTPError(503, "There is no usable release to serve yet.")
        return self.release

    def problems(self) -> list[str]:
        """Return a message for each present problem. They name files, so they are for the log and not for clients."""
        problems = [self._refusal_message] if self.refused else []
        if self._store_problem:
            problems.append(self._store_problem)
        return problems

    async def poll_forever(self, interval_seconds: float) -> None:
        """Call `poll` until cancelled, with a pause before each call."""
        while True:
            await asyncio.sleep(interval_seconds)
            await self.poll()

    async def poll(self) -> None:
        """Read the pointer, and switch if it names another release. A problem is logged when it appears, not raised."""
        known_problems = self.problems()
        try:
            pointer = await self._read_pointer()
            if self.release and self.release.name == pointer.release:
                self.refused = None
            elif pointer != self.refused or time.monotonic() >= self._retry_time:
                await self._switch_or_refuse(pointer)
        except Exception as error:
            self._store_problem = str(explained(error))
        for problem in self.problems():
            if problem not in known_problems:
                logging.getLogger("ray.serve").error("%r", problem)

    async def _read_pointer(self) -> Pointer:
        reading = asyncio.ensure_future(asyncio.to_thread(self._output.pointer))
        await asyncio.wait([reading], timeout=UNREACHABLE_SECONDS)
        if not reading.done() and not self._store_problem:
            self._store_problem = f"{self._output.folder.uri()} does not answer."
        pointer = await reading
        if self._only:
            pointer = Pointer(0, self._only, chosen=True)
        if pointer is None:
            raise HTTPError(503, f"There is no release in {self._output.folder.uri()}.")
        self._store_problem = ""
        return pointer

    async def _switch_or_refuse(self, pointer: Pointer) -> None:
        problem = await self._try_switch(pointer.release)
        if not problem:
            self.refused = None
            return
        self._metrics.refusals.inc()
        # The backoff only sets a time. A retry loop that slept here would miss a newer pointer.
        is_repeat = pointer == self.refused
        self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS) if is_repeat else FIRST_RETRY_SECONDS
        self._retry_time = time.monotonic() + self._retry_seconds
        self.refused = pointer
        self._refusal_message = f"Release {pointer.release} is refused: {problem}"
        if self.release is None and not self._only:
            await self._fall_back(refused_name=pointer.release)

    async def _fall_back(self, refused_name: str) -> None:
        """Switch to the last usable release that was current before, which any older front is still serving."""
        newest_first = await asyncio.to_thread(lambda: [pointer.release for pointer in self._output.pointers()])
        for name in dict.fromkeys(newest_first):
            if name != refused_name and not await self._try_switch(name):
                return

    async def _try_switch(self, name: str) -> str | None:
        """Switch to a release. Return None on success, and otherwise what is wrong with the release."""
        try:
            self.release = await self._open_release(name)
        except Exception as error:
            problem = str(explained(error))
        else:
            self._metrics.switches.inc()
            return None
        gc.collect()  # reference cycles in the traceback would keep the half-opened release in memory
        return problem
