"""Whether a finished release may become the current one, and making it so."""

from ucan_dist.config import Limits
from ucan_dist.errors import NotPublished, listing
from ucan_dist.records import Report
from ucan_dist.store.manifest import Damaged
from ucan_dist.store.output import Output

LARGE_SHARE = 0.05


def objections(new: Report, current: Report, limits: Limits) -> list[str]:
    """The ways in which `new` is clearly worse.

    Among hundreds of small domains that were never verified, one may tip over by chance. Those count only together.
    """
    found = []
    lost = current.rows.indexed - new.rows.indexed
    gone = [name for name in current.domains if name not in new.domains]
    lost = max(lost, sum(current.domains[name].rows for name in gone))
    if lost > limits.rows_lost * current.rows.indexed:
        domains = f", with all of {listing(gone, 5)}" if gone else ""
        found.append(f"{lost:,} of {current.rows.indexed:,} rows are gone{domains}, which is over limits.rows_lost.")
    was = {name: one.verdict for name, one in current.domains.items()}
    failing = [
        name for name, one in new.domains.items() if one.verdict == "failed" and was.get(name, "failed") != "failed"
    ]
    if (
        any(was[name] == "verified" for name in failing)
        or sum(new.domains[name].rows for name in failing) > LARGE_SHARE * new.rows.indexed
    ):
        found.append(
            f"Domains that did not fail before now do: {listing(failing, 5)}. In {failing[0]}: {new.domains[failing[0]].reason}"
        )
    return found


def publish(output: Output, name: str, limits: Limits) -> None:
    """Compares with whichever release is current at the moment of the switch, however many runs are going."""
    report, fingerprint = output.report(name), output.open(name)[1].fingerprint
    while True:
        seen = output.pointer()
        reasons = []
        if seen and seen.release != name:
            try:
                reasons = objections(report, output.report(seen.release), limits)
                if seen.release > name and output.open(seen.release)[1].fingerprint != fingerprint:
                    reasons.append("A run that began later, on newer input or settings, has been published.")
            except Damaged:
                pass  # anything whole is better
        if seen and reasons:
            raise NotPublished(
                f"Release {name} was built and not published, and {seen.release} stays current. {' '.join(reasons)} "
                f"To publish it anyway: ucan releases {output.folder.uri()} --use {name}"
            )
        if output.move_pointer(seen, name):
            return
