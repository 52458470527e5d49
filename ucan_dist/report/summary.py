"""The ordering and the wording that the terminal report and the page share."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from ucan_dist.records import BetweenSources, DomainReport, Gain, QueryTest, Report

VERDICT_ORDER = {"target": 0, "failed": 1, "unverified": 2, "verified": 3}
"""Where each verdict comes in a list of domains: the target first, then the sources from worst to best."""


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
    """Return the report's domains in `VERDICT_ORDER`, and the largest first within each verdict."""
    return dict(sorted(report.domains.items(), key=lambda item: (VERDICT_ORDER[item[1].verdict], -item[1].rows)))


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
