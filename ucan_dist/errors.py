"""The errors that users see, each with its exit code, and helpers that word their messages."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from difflib import get_close_matches

MAX_QUOTED_CHARACTERS = 200
"""How much of a user's value a message repeats. It is enough for any usual id, name or URI, and fits in a few lines."""
MAX_DETAIL_CHARACTERS = 400
"""How much of another library's error a message repeats. Some put a whole request or row on their first line."""
RESUME_ADVICE = "Run the same command to resume: finished work is kept."


class UcanError(Exception):
    """The base class of the package's errors. The message says what was found, where, and what to do."""

    exit_code = 1


class InputError(UcanError, ValueError):
    """The input, the settings or a query is at fault, so trying again unchanged will not help."""

    exit_code = 2


class ReleaseConflict(InputError):
    """A query needs another release or space than the one that would answer it. The service gives status 409."""

    def __init__(self, message: str, release: str | None = None, space: str | None = None) -> None:
        super().__init__(message)
        self.release = release
        """The name of the release that would have answered."""
        self.space = space
        """The id of that release's space."""


class NotPublished(UcanError):
    """A release was built but held back, so it did not become the current one.

    Either it is clearly worse than the releases before it, or it fails a check that needs no comparison, as a first
    release does when every source has failed.
    """

    exit_code = 3

    def __init__(self, message: str, release: str | None = None) -> None:
        super().__init__(message)
        self.release = release
        """The name of the release that was held back, which `load` and `ucan releases --use` accept."""


def shortened(value: object) -> str:
    """Return a user's value as text for a message, cut short and followed by its length if it is very long."""
    text = str(value)
    if len(text) <= MAX_QUOTED_CHARACTERS:
        return text
    return f"{text[:MAX_QUOTED_CHARACTERS]}... ({len(text):,} characters)"


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Return the first `limit` names for a message, as in "a, b and 3 more". No names give "nothing"."""
    all_names = list(names)
    if not all_names:
        return "nothing"
    shown = ", ".join(map(shortened, all_names[:limit]))
    return f"{shown} and {len(all_names) - limit:,} more" if len(all_names) > limit else shown


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def near_spelling(name: object, known: Iterable[str]) -> str | None:
    """Return "Did you mean ...?" with the known names that resemble `name` in any letter case, or None if none does."""
    known_by_folded = {option.casefold(): option for option in known}
    matches = get_close_matches(str(name).casefold(), known_by_folded)
    if not matches:
        return None
    return f"Did you mean {' or '.join(shortened(known_by_folded[match]) for match in matches)}?"


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that does not exist. It suggests similar names, or else lists the known ones."""
    names = list(known)
    advice = near_spelling(name, names) or f"Found: {listing(names)}."
    return InputError(f'Unknown {kind} "{shortened(name)}". {advice}')


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, ending in a full stop so that another sentence can follow it."""
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), "no details")
    return line[:MAX_DETAIL_CHARACTERS].rstrip(".") + "."


def root_cause(error: BaseException) -> BaseException:
    """Return the original error inside the wrappers that Ray Core and Ray Train put around a worker's error."""
    wrapped = [*getattr(error, "worker_failures", {}).values()]
    wrapped += [getattr(error, name, None) for name in ("cause", "controller_failure")]
    return next((root_cause(inner) for inner in wrapped if isinstance(inner, BaseException)), error)


def explained(error: BaseException) -> UcanError:
    """Return any error as a `UcanError` whose message can be shown to a user without a traceback."""
    error = root_cause(error)
    if isinstance(error, UcanError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return UcanError(
            f"The disk is full, or a limit on it has been reached: {error.strerror}. "
            "Make room and run the same command: finished work is kept."
        )
    return UcanError(f"{type(error).__name__}: {first_line(error)} Set UCAN_DEBUG=1 to see the traceback.")


def debugging() -> bool:
    """Return whether `UCAN_DEBUG` is set, which turns on tracebacks and Ray's own messages."""
    return bool(os.environ.get("UCAN_DEBUG"))


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Turn any error that leaves the block into a `UcanError`, unless `UCAN_DEBUG` is set."""
    try:
        yield
    except Exception as error:
        user_error = explained(error)
        if debugging() or user_error is error:
            raise
        raise user_error from error
