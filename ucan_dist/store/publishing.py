"""Whether a finished release may become the current one, and making it so."""

import shlex

from ucan_dist.config import Limits
from ucan_dist.errors import NotPublished, listing
from ucan_dist.records import Report
from ucan_dist.store.manifest import Damaged
from ucan_dist.store.output import Output

LARGE_SHARE = 0.05


def publish(output: Output, name: str, limits: Limits) -> None:
    """Compares with whichever release is current at the moment of the switch, however many runs are going."""
    report = output.report(name)
    while True:
        seen = output.pointer()
        if seen and seen.release == name:
            return
        if seen and (
            reasons := objections(output, report, seen.release, limits) + _overtaken(output, name, seen.release)
        ):
            page = f"(Report page: {report.page}) " * report.has_page
            raise NotPublished(
                f"Release {name} was built and not published, and {seen.release} stays current. {' '.join(reasons)} "
                f"{page}To publish it anyway: ucan releases {shlex.quote(output.folder.uri())} --use {name}"
            )
        if output.move_pointer(seen, name):
            return


def objections(output: Output, new: Report, current: str, limits: Limits) -> list[str]:
    """The ways in which `new` is clearly worse than the release named `current`."""
    try:
        old = output.report(current)
    except Damaged:
        return []  # anything whole is better
    return _rows_gone(new, old, limits) + _domains_failing(new, old)


def _rows_gone(new: Report, old: Report, limits: Limits) -> list[str]:
    """New rows elsewhere do not make up for domains that have vanished."""
    gone = [name for name in old.domains if name not in new.domains]
    lost = max(old.rows.indexed - new.rows.indexed, sum(old.domains[name].rows for name in gone))
    if lost <= limits.rows_lost * old.rows.indexed:
        return []
    domains = f", with all of {listing(gone, 5)}" if gone else ""
    return [f"{lost:,} of {old.rows.indexed:,} rows are gone{domains}, which is over limits.rows_lost."]


def _domains_failing(new: Report, old: Report) -> list[str]:
    """Among hundreds of small domains that were never verified, one may tip over by chance. Those count together."""
    was = {name: one.verdict for name, one in old.domains.items() if one.verdict != "failed"}
    failing = [name for name, one in new.domains.items() if one.verdict == "failed" and name in was]
    many = sum(new.domains[name].rows for name in failing) > LARGE_SHARE * new.rows.indexed
    if not many and all(was[name] != "verified" for name in failing):
        return []
    example = f"In {failing[0]}: {new.domains[failing[0]].reason}"
    return [f"Domains that did not fail before now do: {listing(failing, 5)}. {example}"]


def _overtaken(output: Output, name: str, current: str) -> list[str]:
    later = output.intact(current) if current > name else None
    if later and later.fingerprint != output.open(name)[1].fingerprint:
        return ["A run that began later, on other input or settings, has been published."]
    return []
