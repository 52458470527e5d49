"""Shortens long domain names so that they can still be told apart."""

from collections.abc import Collection
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix

MAX_WHOLE = 20
"""Names of up to this many characters fit wherever the page shows one."""
KEPT_ENDS = 3
"""How many characters are kept at each end of a stretch that several names share."""


def short_names(names: Collection[str]) -> dict[str, str]:
    """Return a short form of each long name, in which the stretches that it shares with other names are elided.

    What sets a name apart thus comes early, and survives when a narrow column cuts off the end. "store in Springfield,
    number 12" becomes "sto…er 12" among other stores in Springfield.
    """
    short = {}
    pending = [(sorted(name for name in names if len(name) > MAX_WHOLE), 0, "")]
    while pending:
        group, position, head = pending.pop()  # The group's names agree up to `position`, and `head` stands for that.
        if len(group) == 1:
            short[group[0]] = head + group[0][position:]
            continue
        shared = commonprefix(group)[position:]  # noqa: RUF071 (these are names, and not paths)
        end = position + len(shared)
        if len(shared) > 2 * KEPT_ENDS + 1:
            shared = f"{shared[:KEPT_ENDS]}…{shared[-KEPT_ENDS:]}"
        branches = groupby(group, key=itemgetter(slice(end, end + 1)))
        pending += [(list(branch), end, head + shared) for _, branch in branches]
    return short
