"""Compares a release with the one before it: totals, domains and settings."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ucan_dist.records import DomainReport, Loss, Report
from ucan_dist.report.facts import Facts
from ucan_dist.report.loss_sentences import describe_losses
from ucan_dist.report.losses import HIGHER_IS_WORSE, MIN_CHANGE, compare_reports, under_present_names
from ucan_dist.report.summary import VERDICT_ORDER, two_decimals

FIGURES = {
    "precision": "Precision",
    "transfer": "Transfer",
    "linear_auc": "Linear AUC",
    "nonlinear_auc": "Non-linear AUC",
}
"""The headings of the fields of `Figures` that the table of changed domains shows."""


class Cell(NamedTuple):
    """One figure in both releases."""

    old: str
    new: str
    trend: Literal["lost", "dipped", "gained", ""]
    """`lost` is a clear loss, and `dipped` one within the usual variation. It is empty if nothing changed."""


@dataclass(frozen=True)
class DomainChange:
    """One row of the table of changed domains."""

    name: str
    cells: list[Cell]
    """The verdict, each of `FIGURES`, and the number of rows."""
    others: list[str]
    """A sentence for each clear loss in a figure that has no column."""


@dataclass(frozen=True)
class ReleaseChange:
    """The values that the template `change.html` shows."""

    earlier_release: str
    totals: dict[str, tuple[int, int]]
    """The old and the new value of each count, by its label."""
    added_domains: list[str]
    removed_domains: list[str]
    worse_domains: list[DomainChange]
    """Every domain with a clear loss, the worst first."""
    other_domains: list[DomainChange]
    """The other domains that changed, with those that have a slight loss first."""
    settings: dict[str, tuple[str, str]]
    """The old and the new value, as JSON, of each setting that changed, by its dotted name."""


def compare_releases(old: Facts, new: Facts) -> ReleaseChange:
    """Return what differs between an earlier release and a later one."""
    old_totals, earlier = _totals(old.report), under_present_names(old.report, new.report)
    losses = defaultdict[str | None, dict[str, Loss]](dict)
    for loss in compare_reports(old.report, new.report).losses:
        losses[loss.domain][loss.figure] = loss
    # The losses come with the worst first, and so do their domains.
    names = [name for name in dict.fromkeys([*losses, *new.report.domains]) if name in earlier]
    changes = [
        _domain_change(name, earlier[name], new.report.domains[name], losses[name])
        for name in names
        if name in new.report.domains
    ]
    worse = {name for name, found in losses.items() if any(loss.clear for loss in found.values())}
    return ReleaseChange(
        earlier_release=old.report.release,
        totals={label: (old_totals[label], total) for label, total in _totals(new.report).items()},
        added_domains=[name for name in new.report.domains if name not in earlier],
        removed_domains=[name for name in earlier if name not in new.report.domains],
        worse_domains=[change for change in changes if change.name in worse],
        other_domains=[
            change for change in changes if change.name not in worse and any(cell.trend for cell in change.cells)
        ],
        settings=_changed_settings(old.settings, new.settings),
    )


def _totals(report: Report) -> dict[str, int]:
    verdicts = [domain.verdict for domain in report.domains.values()]
    return {
        "Rows indexed": report.rows.indexed,
        "Rows rejected": report.rows.rejected,
        "Domains": len(report.domains),
        "Domains verified": verdicts.count("verified"),
        "Domains unverified": verdicts.count("unverified"),
        "Domains failed": verdicts.count("failed"),
        "Seconds": round(sum(report.seconds.values())),
    }


def _domain_change(name: str, old: DomainReport, new: DomainReport, losses: Mapping[str, Loss]) -> DomainChange:
    def cell(figure: str, before: str, after: str, gained: bool) -> Cell:
        if loss := losses.get(figure):
            return Cell(before, after, "lost" if loss.clear else "dipped")
        return Cell(before, after, "gained" if gained else "")

    is_promoted = VERDICT_ORDER[new.verdict] > VERDICT_ORDER[old.verdict] > VERDICT_ORDER["target"]
    cells = [cell("verdict", old.verdict, new.verdict, is_promoted)]
    for figure in FIGURES:
        before, after = getattr(old.after, figure), getattr(new.after, figure)
        rise = 0 if None in (before, after) else after - before
        gained = (-rise if figure in HIGHER_IS_WORSE else rise) >= MIN_CHANGE
        cells.append(cell(figure, two_decimals(before), two_decimals(after), gained))
    cells.append(cell("rows", f"{old.rows:,}", f"{new.rows:,}", new.rows >= (1 + MIN_CHANGE) * old.rows))
    others = [loss for figure, loss in losses.items() if loss.clear and figure not in {"verdict", "rows", *FIGURES}]
    return DomainChange(name, cells, [describe_losses([loss]) for loss in others])


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    old_values = dict(_flatten(old))
    return {
        name: (_hide_uri(old_values[name]), _hide_uri(value))
        for name, value in _flatten(new)
        if name in old_values and old_values[name] != value and name != "output"
    }


def _hide_uri(value: str) -> str:
    """The page may be passed on to others, so it must not show a bucket, a host or a password."""
    return "a URI" if "://" in value else value


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each setting's dotted name and its value as JSON. A range, which has a key "low", counts as one value."""
    for name, value in settings.items():
        if isinstance(value, Mapping) and "low" not in value:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False)
