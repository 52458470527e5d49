"""Picks the release that answers a request, and keeps open the few releases that callers have pinned."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ucan_dist.errors import InputError, ReleaseConflict, explained, shortened
from ucan_dist.release.output import Output, is_release_name
from ucan_dist.release.query.opened import Release
from ucan_dist.serve.http_error import HTTPError
from ucan_dist.serve.schemas import RequestBody
from ucan_dist.serve.settings import Settings
from ucan_dist.storage.damage import Damaged

BUSY_SECONDS = 10
"""A release that was asked for this recently is not closed to make room for another. Callers of too many releases then
get a prompt 409, where they would otherwise have the front open each release again and again."""
REMEMBER_SECONDS = 10
"""How long a release that is missing or damaged is not looked at again, so that its callers do not load the store."""
_UNPUBLISHED = "has never been published"


@dataclass
class _Pin:
    """An open release, and when a request last pinned it, by `time.monotonic`."""

    release: Release
    last_used: float


class PinnedReleases:
    """Chooses the release for each request: the one in use, or the one that it pins.

    Beside the release in use, at most `settings.max_pinned` are open. Each is closed `settings.pin_seconds` after its
    last request, and opened again if another comes. Only a release that has been current can be pinned, so callers
    cannot get around the publishing gate. `in_use` returns the release in use, and `open_release` opens one by name.
    """

    def __init__(
        self, settings: Settings, in_use: Callable[[], Release], open_release: Callable[[str], Awaitable[Release]]
    ) -> None:
        self._settings, self._in_use, self._open_release = settings, in_use, open_release
        self._output = Output(settings.output)
        self._pins: dict[str, _Pin] = {}
        """This has the release in use too, if callers pin it, so that they keep it across a switch without a pause."""
        self._openings: dict[str, asyncio.Task[Release | HTTPError]] = {}
        self._one_at_a_time = asyncio.Lock()
        self._free_places = max(1, settings.max_waiting // 2)
        """How many more requests may wait for an opening. The rest of the front's slots stay free for other callers."""
        self._unusable: dict[str, str] = {}
        """Why each release that was lately asked for cannot be used."""
        self._published: set[str] = set()
        """The releases that are known to have been current, so that `vector_release` need not ask the store again."""

    async def choose(self, request: RequestBody) -> Release:
        """Return the release that answers the whole of a request, or raise a 409 if it is not what the caller needs."""
        release = self._in_use()
        if request.release == release.name:
            self._pins[release.name] = _Pin(release, time.monotonic())
        elif request.release in self._pins:
            pin = self._pins[request.release]
            release, pin.last_used = pin.release, time.monotonic()
        elif request.release is not None:
            del release  # A long wait must not keep it in memory across a switch.
            release = await self._wait_for(request.release)
        release.expect(request.expect_release, request.expect_space)
        if (name := getattr(request, "vector_release", None)) not in (None, release.name):
            await self._check_vector_release(str(name))
        return release

    def names(self) -> list[str]:
        """Return the names of the open releases other than the one in use, least recently asked for first."""
        others = self._pins.keys() - {self._in_use().name} if self._pins else ()
        return sorted(others, key=lambda name: self._pins[name].last_used)

    async def sweep_forever(self) -> None:
        """Until cancelled, close the releases that are idle, over the limit, or no longer in the output."""
        checking: asyncio.Task[None] | None = None
        while True:
            were_open = self._open_names()
            await asyncio.sleep(self._settings.poll_seconds)
            were_open |= self._open_names()
            self.close_surplus()
            if were_open - self._open_names():
                gc.collect()  # The traceback of a failed query can hold a closed release in a reference cycle.
            if checking is None or checking.done():  # It is not awaited, since a store that is down holds it up.
                checking = asyncio.create_task(self.check_output())

    def close_surplus(self) -> None:
        """Close the releases that are idle, and the least recently used ones if a switch has left too many."""
        oldest_use = time.monotonic() - self._settings.pin_seconds
        self._pins = {name: pin for name, pin in self._pins.items() if pin.last_used > oldest_use}
        for name in self.names()[::-1][self._settings.max_pinned :]:
            del self._pins[name]

    async def check_output(self) -> None:
        """Close the releases that have been removed. If the store is down, they go on answering."""
        for name in self.names():
            try:
                if not await asyncio.to_thread(self._output.is_finished, name):
                    self._pins.pop(name, None)
            except Exception:  # The watcher reports that the store is down.
                return

    def _open_names(self) -> set[str]:
        """Return the names of all the open releases. There is none until the watcher has found a usable one."""
        with contextlib.suppress(HTTPError):
            return {self._in_use().name, *self._pins}
        return set()

    async def _wait_for(self, name: str) -> Release:
        """Return a release that is not open yet. All the requests that pin it wait for the same opening."""
        if not is_release_name(name):  # This comes first, since the name is about to become part of a path.
            raise self._conflict(name, "is not the name of a release")
        if name in self._unusable:
            raise self._conflict(name, self._unusable[name])
        is_full = len(self._openings) >= self._settings.max_waiting and name not in self._openings
        if is_full or not self._free_places:
            raise HTTPError(503, "Too many requests are waiting for a pinned release to open. Try again shortly.")
        if name not in self._openings:
            self._openings[name] = asyncio.create_task(self._open_in_turn(name))
        self._free_places -= 1
        try:
            result = await asyncio.shield(self._openings[name])  # It goes on if this request passes its deadline.
        finally:
            self._free_places += 1
        if isinstance(result, HTTPError):
            raise HTTPError.from_exception(result)  # a copy, since the requests share one error
        return result

    async def _open_in_turn(self, name: str) -> Release | HTTPError:
        """Open a release once no other pinned one is being opened, and return it or the error for its callers."""
        try:
            async with self._one_at_a_time:
                return await self._open(name)
        except ReleaseConflict as conflict:
            return HTTPError.from_exception(conflict)
        except Exception as error:
            cause = explained(error)  # It may name files, so it is for the log and not for the caller.
            if not isinstance(cause, Damaged | InputError):
                return HTTPError(503, f"Release {name} could not be read from the store. Try again shortly.")
            logging.getLogger("ray.serve").error("%r", f"Release {name} cannot be pinned: {cause}")
            return HTTPError.from_exception(self._remember(name, "is damaged"))
        finally:
            del self._openings[name]

    async def _open(self, name: str) -> Release:
        if not await asyncio.to_thread(self._output.is_finished, name):
            raise self._remember(name, "is not in the output. It may have been removed")
        await self._check_published(name)
        self._make_room(name)
        release = await self._open_release(name)
        self._pins[name] = _Pin(release, time.monotonic())
        self.close_surplus()  # There may have been a switch meanwhile.
        return release

    async def _check_vector_release(self, name: str) -> None:
        """Raise a 409 if the output has this release, and it has never been current. The query refuses other names."""
        if name in self._published or not is_release_name(name):
            return
        if self._unusable.get(name) == _UNPUBLISHED:
            raise self._conflict(name, _UNPUBLISHED)
        if await asyncio.to_thread(self._output.is_finished, name):
            await self._check_published(name)

    async def _check_published(self, name: str) -> None:
        if not await asyncio.to_thread(self._output.was_published, name):
            raise self._remember(name, _UNPUBLISHED)
        self._published.add(name)

    def _make_room(self, name: str) -> None:
        self.close_surplus()
        open_names, limit = self.names(), self._settings.max_pinned
        if len(open_names) < limit:
            return
        if not open_names or time.monotonic() - self._pins[open_names[0]].last_used < BUSY_SECONDS:
            raise self._conflict(name, f"cannot be opened, since the service is at its limit of max_pinned={limit}")
        del self._pins[open_names[0]]

    def _remember(self, name: str, problem: str) -> ReleaseConflict:
        self._unusable[name] = problem
        asyncio.get_running_loop().call_later(REMEMBER_SECONDS, self._unusable.pop, name, None)
        return self._conflict(name, problem)

    def _conflict(self, name: str, problem: str) -> ReleaseConflict:
        now = self._in_use()
        message = f'Release "{shortened(name)}" {problem}. The service is on release {now.name}, in space {now.space}.'
        return ReleaseConflict(message, now.name, now.space)
