"""Calls a function at intervals while other work goes on."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator


@contextlib.contextmanager
def repeating(action: Callable[[], None], gaps: Iterable[float], name: str) -> Iterator[None]:
    """Call `action` after each of `gaps`, in seconds, until the block ends. No call outlasts the block.

    A thread with this `name` makes the calls, so they go on while the block waits or computes.
    """
    ended = threading.Event()

    def repeat() -> None:
        for gap in gaps:
            if ended.wait(gap):
                return
            action()

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
