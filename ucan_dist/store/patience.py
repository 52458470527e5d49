"""Waiting out a store that fails for a while."""

import errno
import functools
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ucan_dist.errors import UcanError, first_line

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE_SECONDS = 60.0
_PASSING = {"EIO", "EREMOTEIO", "EBUSY", "EAGAIN", "ESTALE", "ENETDOWN", "ENETUNREACH", "EHOSTUNREACH"}
"""s3fs gives EREMOTEIO for status 500, EBUSY for 503, and EIO for any code that it does not know."""
# The clients are optional, so their errors are known by name.
_UNANSWERED = {"ConnectionError", "ClientConnectionError", "TimeoutError"}
_CUT_SHORT = {"HTTPClientError", "ClientPayloadError", "IncompleteRead", "IncompleteReadError", "ResponseParserError"}


def patient(action: Callable[P, T]) -> Callable[P, T]:
    """Tries again for a minute from the first failure that may pass.

    It gives up with an error that does not pass, so patient calls within patient calls wait only once.
    """

    @functools.wraps(action)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> T:
        pause, deadline = 0.25, None
        while True:
            try:
                return action(*args, **kwargs)
            except Exception as error:
                if not may_pass(error):
                    raise
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() >= deadline:
                    raise UcanError(
                        f"The storage has kept failing for {PATIENCE_SECONDS:g} seconds: {first_line(error)} "
                        "Once it is back, the same command goes on from what was finished."
                    ) from error
            time.sleep(pause)
            pause = min(2 * pause, 8)

    return attempt


def may_pass(error: BaseException) -> bool:
    code = errno.errorcode.get(error.errno or 0) if isinstance(error, OSError) else None
    return code in _PASSING or is_kind(error, _UNANSWERED | _CUT_SHORT)


def is_unanswered(error: BaseException) -> bool:
    return is_kind(error, _UNANSWERED)


def is_kind(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)
