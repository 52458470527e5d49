"""The errors that users see, each with the exit code it gives."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from difflib import get_close_matches


class UcanError(Exception):
    """The run failed. The message says what was found, where, and what to do."""

    exit_code = 1


class InputError(UcanError, ValueError):
    """The input or the settings are at fault."""

    exit_code = 2


class NotPublished(UcanError):
    """A release was built, and held back because it is worse than the current one."""

    exit_code = 3


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short past `most`."""
    items = [str(name) for name in names]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more if items else "nothing"


def near_spelling(name: object, known: Iterable[str]) -> str | None:
    """A question that offers the names it may have been meant for, if there are any."""
    by_folded = {option.casefold(): option for option in known}
    near = [by_folded[match] for match in get_close_matches(str(name).casefold(), by_folded)]
    return f"Did you mean {' or '.join(near)}?" if near else None


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist."""
    names = list(known)
    return InputError(f'Unknown {kind} "{name}". ' + (near_spelling(name, names) or f"Found: {listing(names)}."))


def first_line(error: BaseException) -> str:
    """As a sentence."""
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), "no details")
    return line[:400].rstrip(".") + "."


def root_cause(error: BaseException) -> BaseException:
    """The error without the layers that Ray Core and Ray Train put around it."""
    inner = [*getattr(error, "worker_failures", {}).values()]
    inner += [getattr(error, name, None) for name in ("cause", "_base_exc", "controller_failure")]
    return next((root_cause(one) for one in inner if isinstance(one, BaseException)), error)


def explained(error: BaseException) -> UcanError:
    """One message for any error."""
    error = root_cause(error)
    if isinstance(error, UcanError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return UcanError(
            f"The disk is full, or a limit on it has been reached: {error.strerror}. "
            "Make room and run the same command: finished work is kept."
        )
    return UcanError(f"{type(error).__name__}: {first_line(error)} UCAN_DEBUG=1 shows the traceback.")


def debugging() -> bool:
    return bool(os.environ.get("UCAN_DEBUG"))


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Every error leaves the block as a `UcanError`."""
    try:
        yield
    except Exception as error:
        if debugging() or (known := explained(error)) is error:
            raise
        raise known from error
