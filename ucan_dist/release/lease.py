"""How a run shows that it is alive, so that cleanup never takes its folder for that of a dead run.

There are two signs. A file lock shows at once when the run has died, but only on the machine that holds it. A heartbeat
file, which the run rewrites regularly, shows it on any machine, once the heartbeat has grown old.
Neither keeps another run out: each run has a folder of its own. The heartbeat also says which stage the run is in.
"""

import contextlib
import fcntl
import itertools
import json
import socket
import time
from collections.abc import Callable, Iterator

from ucan_dist.errors import UcanError
from ucan_dist.records import StageProgress
from ucan_dist.release.workspace import WORK
from ucan_dist.repeating import repeating
from ucan_dist.storage.folder import Folder

LOCK = f"{WORK}/lock"
HEARTBEAT = f"{WORK}/heartbeat.json"
"""Holds `at`, the Unix time of the last beat or 0 after the run has ended, and `locked_on`, the name of the
machine that holds the lock, if one does. Machines that share an output must therefore have different host names.
While the run lasts, `progress` holds a `StageProgress`."""
BEAT_SECONDS = 60.0
"""One small write a minute costs nothing, and many in a row can fail before the run counts as dead."""
PROGRESS_SECONDS = 2.0
"""A run that has made progress beats this soon. Google Cloud Storage allows one write a second to an object."""
DEAD_AFTER_SECONDS = 3_600
"""This is long because removing a live run's folder loses its work, while keeping a dead one only takes up space."""


@contextlib.contextmanager
def lease(folder: Folder, read_progress: Callable[[], StageProgress]) -> Iterator[None]:
    """Show a release as being built for the length of the block. The first write here creates its folder."""
    with contextlib.ExitStack() as exits:
        with folder.refusing_if_unwritable():
            is_locked = folder.is_local and _hold_lock(folder, exits)
            host = socket.gethostname() if is_locked else None
            _beat(folder, host, first_progress := read_progress())
        written, written_at = first_progress, time.monotonic()

        def beat_if_due() -> None:
            nonlocal written, written_at
            progress = read_progress()
            has_moved = (progress.stage, progress.done) != (written.stage, written.done)
            if has_moved or time.monotonic() - written_at >= BEAT_SECONDS:
                written, written_at = progress, time.monotonic()
                with contextlib.suppress(OSError, UcanError):  # The run's own writes will fail too, and say why.
                    _beat(folder, host, progress)

        exits.callback(_sign_off, folder)  # It runs after the thread has ended, so no late beat can overwrite it.
        gaps = itertools.repeat(min(PROGRESS_SECONDS, BEAT_SECONDS))
        exits.enter_context(repeating(beat_if_due, gaps, "ucan-heartbeat"))
        yield


def is_alive(folder: Folder, began: float) -> bool:
    """Return whether the run that builds in `folder` is alive. Nothing in the folder is created or changed.

    If it has no heartbeat yet, the Unix time at which it `began` counts as its last one.
    """
    try:
        beat = json.loads(folder.read(HEARTBEAT))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        beat = {"at": began, "locked_on": None}
    if folder.is_local and beat["locked_on"] == socket.gethostname():
        return _is_locked(folder)
    return bool(time.time() - beat["at"] < DEAD_AFTER_SECONDS)


def last_progress(folder: Folder) -> StageProgress | None:
    """Return the progress in a live run's last heartbeat, with its times brought up to now, or None if it has none."""
    try:
        beat = json.loads(folder.read(HEARTBEAT))
        progress, age = StageProgress.model_validate(beat["progress"]), max(0.0, time.time() - beat["at"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError):
        return None
    seconds_left = round((progress.seconds_left or 0) - age, 1)
    times = {"seconds": round(progress.seconds + age, 1), "seconds_left": seconds_left if seconds_left > 0 else None}
    return progress.model_copy(update=times)


def _beat(folder: Folder, host: str | None, progress: StageProgress) -> None:
    beat = {"at": time.time(), "locked_on": host, "progress": progress.model_dump()}
    folder.write(HEARTBEAT, json.dumps(beat).encode())


def _sign_off(folder: Folder) -> None:
    """Mark the run as ended. This is not retried, since a failing store may be why the run ends."""
    with contextlib.suppress(Exception):
        folder.fs.pipe_file(folder.path(HEARTBEAT), json.dumps({"at": 0, "locked_on": None}).encode())


def _hold_lock(folder: Folder, exits: contextlib.ExitStack) -> bool:
    """Take the lock, an exclusive `flock`, until `exits` closes. Return False on a disk that has no locks."""
    from filelock import FileLock  # Imported here, so that opening a release for search stays quick.

    try:
        # A soft lock is a file that outlives a killed run, so it would show nothing. The heartbeat serves instead.
        exits.enter_context(FileLock(folder.path(LOCK), fallback_to_soft=False))
    except OSError:
        return False
    return True


def _is_locked(folder: Folder) -> bool:
    # filelock cannot do this: it would create the file and its folder, and its exclusive lock would make two processes
    # that look at once take each other for the run.
    try:
        with open(folder.path(LOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
