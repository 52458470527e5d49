"""Keeping NumPy's threads out of FAISS's way.

NumPy's OpenBLAS has a pool of threads of its own, which spin for tens of milliseconds after a product. A FAISS search
that follows then waits for those cores at each of its steps, which made a batch of queries 3 to 7 times slower.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

import numpy  # noqa: F401 (its BLAS must be loaded for threadpoolctl to find it)
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limit = contextlib.ExitStack()
_open_blocks = 0


@contextlib.contextmanager
def numpy_on_one_thread() -> Iterator[None]:
    """Run NumPy's products on the calling thread for the length of the block.

    The setting belongs to the whole process, so it is restored when the last of any overlapping blocks ends.
    """
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _limit.enter_context(_own_pools().limit(limits=1))
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _limit.close()


@functools.cache
def _own_pools() -> ThreadpoolController:
    """Return the BLAS libraries that have their own threads. That of FAISS uses its OpenMP threads, and is left out."""
    return ThreadpoolController().select(threading_layer="pthreads")
