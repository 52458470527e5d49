"""The errors that users see, each with the exit code it gives."""

import errno
from collections.abc import Iterable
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


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, with near spellings where there are any."""
    by_folded = {option.casefold(): option for option in known}
    near = [by_folded[match] for match in get_close_matches(str(name).casefold(), by_folded)]
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Found: {listing(by_folded.values())}."
    return InputError(f'Unknown {kind} "{name}". {hint}')


def explained(error: BaseException) -> UcanError:
    """One message for any error, without the layers that Ray puts around it."""
    while True:
        inner = next(iter(getattr(error, "worker_failures", {}).values()), None)
        inner = inner or next(
            filter(None, (getattr(error, name, None) for name in ("cause", "_base_exc", "controller_failure"))), None
        )
        if not isinstance(inner, BaseException):
            break
        error = inner
    if isinstance(error, UcanError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return UcanError("The disk is full. Free some space and run the same command: finished work is kept.")
    summary = next((line.strip() for line in str(error).splitlines() if line.strip()), "no details")
    return UcanError(
        f"{type(error).__name__}: {summary[:400]} (Run again to go on from finished work. UCAN_DEBUG=1 shows the traceback.)"
    )
