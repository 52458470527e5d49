"""The ordering and the wording that the terminal report and the page share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Protocol

from ucan_dist.errors import listing
from ucan_dist.records import BetweenSources, DomainReport, Gain, QueryTest, Report

VERDICT_ORDER = {"target": 0, "failed": 1, "unverified": 2, "verified": 3}
"""Where each verdict comes in a list of domains: the target first, then the sources from worst to best."""
NAME_CHARACTERS = 60
"""The room that one sentence has for names, so that a phone's first screen holds all of the sentences."""


class Tested(Protocol):
    """The results of an alignment's tests, which both a release's `Report` and an `Alignment` have."""

    @property
    def domains(self) -> Mapping[str, DomainReport]: ...
    @property
    def gain(self) -> Gain | None: ...
    @property
    def between_sources(self) -> BetweenSources | None: ...
    @property
    def queries(self) -> QueryTest | None: ...


def worst_first(report: Tested) -> dict[str, DomainReport]:
    """Return the report's domains in `VERDICT_ORDER`, and within each verdict from the worst search to the best."""
    return dict(sorted(report.domains.items(), key=lambda item: _standing(item[1])))


def _standing(domain: DomainReport) -> tuple[float, ...]:
    """Return a key that is lower for a worse domain. Without a test of search, the one that shows most is the worst."""
    gain, after = domain.gain or domain.query_gain, domain.after
    above_chance = gain.aligned - gain.chance if gain else (after.precision or 0) - (after.chance or 0)
    is_worse_than_raw = bool(gain and gain.outcome == "worse")
    return VERDICT_ORDER[domain.verdict], not is_worse_than_raw, above_chance, -(after.linear_auc or 1), -domain.rows


def without_target(domains: Mapping[str, DomainReport]) -> dict[str, DomainReport]:
    """Return the source domains, in the same order."""
    return {name: domain for name, domain in domains.items() if domain.verdict != "target"}


def names_by_reason(domains: Mapping[str, DomainReport]) -> dict[tuple[str, str], list[str]]:
    """Return the names of the sources that are not verified, by their verdict and its reason."""
    names = defaultdict[tuple[str, str], list[str]](list)
    for name, source in without_target(domains).items():
        if source.verdict != "verified":
            names[source.verdict, source.reason].append(name)
    return dict(names)


def two_decimals(figure: float | None) -> str:
    """Format a figure, or return a dash for one that could not be measured."""
    return "-" if figure is None else f"{figure:.2f}"


def reuse_note(report: Report, origin: str | None = None) -> str:
    """Say which rows the figures of a reused alignment describe. `origin` is the output that it came from."""
    reused = f"The alignment was reused from {origin}" if origin else "The alignment was reused"
    if not any(domain.checks for domain in report.domains.values()):  # Version 0.1 did not test reused maps again.
        return f"{reused}. Its figures are from when each map was fitted."
    note = f"{reused}, and tested again on this release's rows."
    if any(domain.baselines for domain in report.domains.values()):
        note += " The baselines' figures are from when it was fitted."
    return note


def few_names(names: Iterable[object]) -> str:
    """List the first names for a sentence on the first screen: up to five, fewer if they are long, and at least one."""
    all_names = list(names)
    lengths = accumulate(len(str(name)) + len(", ") for name in all_names[:5])
    return listing(all_names, max(1, sum(length <= NAME_CHARACTERS for length in lengths)))
