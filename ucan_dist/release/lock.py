"""The lock that lets one process at a time rewrite an output's releases. A killed process never keeps it for long."""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from ucan_dist.errors import UcanError
from ucan_dist.storage.folder import Folder

BEAT_SECONDS = 2.0
"""How often the holder shows that it is alive. Google Cloud Storage allows one write a second to an object."""
DEAD_AFTER_SECONDS = 30.0
"""A holder that has been silent for this long has died. It is also how long a command that follows a kill must wait."""
POLL_SECONDS = 0.2
"""How often a waiting process looks. It is short beside an erasure, and the requests are few."""
_CLAIM, _BEAT, _RELEASED = "claim", "beat", b"released"


@contextlib.contextmanager
def exclusive(folder: Folder, on_wait: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Hold the lock whose files are in `folder`, and call `on_wait` once if somebody else has it.

    This yields a function that raises if the lock has been lost, to be called before any step that cannot be undone.
    """
    with contextlib.ExitStack() as exits:
        if folder.is_local and _hold_file_lock(folder, on_wait, exits):
            yield lambda: None
        else:
            yield exits.enter_context(_leased(folder, on_wait))


def _hold_file_lock(folder: Folder, on_wait: Callable[[], None], exits: contextlib.ExitStack) -> bool:
    """Take an `flock`, which ends with its process, until `exits` closes. Return False on a disk that has no locks."""
    from filelock import FileLock, Timeout  # Imported here, so that opening a release for search stays quick.

    lock = FileLock(folder.path("flock"), fallback_to_soft=False)
    try:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire(poll_interval=POLL_SECONDS)
    except PermissionError:
        raise
    except OSError:
        return False
    exits.callback(lock.release)
    return True


@contextlib.contextmanager
def _leased(folder: Folder, on_wait: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Hold the lock in an object store, where it belongs to whoever has created the highest of numbered claims."""
    claim, stopped = _claim(folder, on_wait), threading.Event()

    def keep_beating() -> None:
        for count in itertools.count():
            if stopped.wait(BEAT_SECONDS):
                return
            with contextlib.suppress(OSError, UcanError):  # The holder's own writes will fail too, and say why.
                folder.write(f"{claim}/{_BEAT}", str(count).encode())

    def check_held() -> None:
        if _claims(folder)[-1:] != [claim]:
            raise UcanError("Another process has taken over the erasing, since this one was held up. Run it again.")

    thread = threading.Thread(target=keep_beating, name="ucan-lock", daemon=True)
    thread.start()
    try:
        yield check_held
    finally:
        stopped.set()
        thread.join()
        with contextlib.suppress(Exception):  # It is not retried, since a failing store may be why the block ends.
            folder.fs.pipe_file(folder.path(f"{claim}/{_BEAT}"), _RELEASED)


def _claim(folder: Folder, on_wait: Callable[[], None]) -> str:
    """Wait until the lock is free, and return the new claim. Silence is timed here, so clocks need not agree."""
    seen, seen_at = None, 0.0
    while True:
        claims = _claims(folder)
        state = claims[-1:], folder.read_if_there(f"{claims[-1]}/{_BEAT}") if claims else _RELEASED
        if state != seen:
            if seen is None and state[1] != _RELEASED:
                on_wait()
            seen, seen_at = state, time.monotonic()
        if state[1] == _RELEASED or time.monotonic() - seen_at > DEAD_AFTER_SECONDS:
            claim = f"{int(claims[-1]) + 1 if claims else 1:08d}"
            # A slow process can win a number that has been used and removed, so it must also be the highest.
            if folder.claim(claim, _CLAIM, secrets.token_bytes(8)) and _claims(folder)[-1] == claim:
                folder.remove(f"{old}/{name}" for old in claims for name in (_BEAT, _CLAIM))
                folder.remove_if_empty(claims)
                return claim
        time.sleep(POLL_SECONDS)


def _claims(folder: Folder) -> list[str]:
    return [name for name in folder.children() if name.isdigit()]
