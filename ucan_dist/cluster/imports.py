"""Imports modules ahead of the work that needs them. Ray, torch and this package take a process seconds to import."""

import gc
import importlib
from collections.abc import Sequence
from typing import NamedTuple


class Preload(NamedTuple):
    """The names of the modules to import while Ray starts."""

    workers: Sequence[str] = ()
    """An embedded Ray imports these once, and forks its workers from that process. Elsewhere each worker does."""
    driver: Sequence[str] = ()
    """The driver imports these once it has connected, when it would otherwise only wait for its first workers."""


def import_modules(names: Sequence[str]) -> None:
    """Import modules with the garbage collector paused. It would take a fifth of the time, and free next to nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for name in names:
            importlib.import_module(name)
    finally:
        if was_enabled:
            gc.enable()
