"""The list of an output's releases, each with its state."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ucan_dist.errors import InputError
from ucan_dist.store.cleanup import is_product_file
from ucan_dist.store.folder import THREADS
from ucan_dist.store.manifest import Damaged
from ucan_dist.store.output import Output


class Entry(NamedTuple):
    release: str
    state: str
    rows: int | None = None
    domains: int | None = None
    failed: int | None = None


def history(output: Output) -> list[Entry]:
    """Newest first."""
    published = [pointer.release for pointer in output.pointers()]
    with ThreadPoolExecutor(THREADS) as pool:
        entries = list(filter(None, pool.map(lambda name: _entry(output, name, published), reversed(output.names()))))
    if not entries:
        raise InputError(f"There is no release in {output.folder.uri()}. It should be the output of a `ucan run`.")
    return entries


def _entry(output: Output, name: str, published: list[str]) -> Entry | None:
    """None for a release that has been removed, and whose folder stays for somebody else's files."""
    is_current = published[:1] == [name]
    if not is_current and not output.is_finished(name):
        if not any(map(is_product_file, output.release(name).files())):
            return None
        return Entry(name, "building" if output.is_being_built(name) else "abandoned")
    try:
        folder, manifest = output.open(name)
        manifest.check_sizes(folder)
        report = output.report(name)
    except Damaged:
        return Entry(name, "current, damaged" if is_current else "damaged")
    if name in published:
        state = "current" if is_current else "was current"
    else:
        state = "held back" if report.held_back else "not published"
    failed = sum(one.verdict == "failed" for one in report.domains.values())
    return Entry(name, state, report.rows.indexed, len(report.domains), failed)
