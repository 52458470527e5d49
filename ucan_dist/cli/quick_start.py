"""Shortens the start of a command that answers one query, most of whose time goes to imports."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def quick_start() -> Iterator[None]:
    """Keep pandas and the garbage collector out of a short block, after which the process is about to end.

    pyarrow imports pandas, if it can, just to ask whether a list is a Series. That takes a third of a search's time.
    The collector would go through the imported modules again and again, and once more when Python exits.
    """
    sys.meta_path.insert(0, finder := _WithoutPandas())
    gc.disable()
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        gc.freeze()
        gc.enable()


class _WithoutPandas:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("This command does without pandas.", name=name)
