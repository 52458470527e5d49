"""Finds the figures of a release that are worse than in an earlier one.

The publishing gate objects only to losses that pass the user's limits. This lists the smaller ones too, and tells those
that are clear from those that another choice of test rows could explain.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple, get_args

from ucan_dist.records import Comparison, DomainReport, Gain, Loss, LostFigure, Report
from ucan_dist.report.summary import VERDICT_ORDER

MIN_CHANGE = 0.01
"""The smallest change in a figure, or relative change in rows, that counts. The reports show two decimals."""
CLEAR_ROWS_LOST = 0.05
"""The share of its rows that a domain must lose for a clear loss. An ordinary night deletes a percent or two."""
FALSE_ALARMS = 0.025
"""The chance that sampling error alone makes one figure a clear loss in any domain, however many there are."""
HIGHER_IS_WORSE = ("linear_auc", "nonlinear_auc", "rejected")


class Measured(NamedTuple):
    """A figure from 0 to 1, and its standard error."""

    value: float
    error: float

    @classmethod
    def share(cls, value: float, count: int) -> "Measured":
        """Return a mean of shares, or an AUC, over `count` rows, with the largest standard error that it can have."""
        return cls(value, math.sqrt(max(value * (1 - value), 0) / max(count, 1)))

    @classmethod
    def mean_of(cls, figures: Sequence["Measured"]) -> "Measured":
        """Return the mean of figures whose errors are independent."""
        values, errors = zip(*figures, strict=True)
        return cls(fmean(values), math.hypot(*errors) / len(errors))


Measurements = Mapping[tuple[LostFigure, str], Measured]
"""The figures by their name and by the label column that they are for, which is empty for most."""


def compare_reports(old: Report, new: Report) -> Comparison:
    """Return all that is worse in `new` than in `old`."""
    earlier = under_present_names(old, new)
    losses = [
        Loss(domain=name, figure="domain", before=domain.rows, after=None, clear=True)
        for name, domain in earlier.items()
        if name not in new.domains
    ]
    in_both = {name: (earlier[name], domain) for name, domain in new.domains.items() if name in earlier}
    for name, (before, after) in in_both.items():
        losses += _domain_losses(name, before, after, len(in_both))
    losses += _fallen(None, _release_figures(old), _release_figures(new), 1)
    losses += _mean_losses([(_domain_figures(before), _domain_figures(after)) for before, after in in_both.values()])
    order = get_args(LostFigure)
    losses.sort(key=lambda loss: (not loss.clear, order.index(loss.figure), -_size(loss)))
    return Comparison(since=old.release, losses=losses)


def under_present_names(old: Report, new: Report) -> dict[str, DomainReport]:
    """Return the domains of `old`, with any that `new` has renamed under its new name."""
    names = {was: now for now, was in new.space_change.renamed.items()} if new.space_change else {}
    return {names.get(name, name): domain for name, domain in old.domains.items()}


def _domain_losses(name: str, old: DomainReport, new: DomainReport, num_domains: int) -> Iterator[Loss]:
    if (rows_lost := (old.rows - new.rows) / max(old.rows, 1)) >= MIN_CHANGE:
        yield Loss(domain=name, figure="rows", before=old.rows, after=new.rows, clear=rows_lost >= CLEAR_ROWS_LOST)
    if (old.verdict == "target") != (new.verdict == "target"):  # A target's figures are not of the same search.
        return
    if VERDICT_ORDER[new.verdict] < VERDICT_ORDER[old.verdict]:
        yield Loss(domain=name, figure="verdict", before=old.verdict, after=new.verdict, clear=True)
    yield from _fallen(name, _domain_figures(old), _domain_figures(new), num_domains)


def _domain_figures(domain: DomainReport) -> Measurements:
    figures: dict[tuple[LostFigure, str], Measured] = {}
    names: tuple[LostFigure, ...] = ("precision", "transfer", "linear_auc", "nonlinear_auc")
    for name in names:
        if (value := getattr(domain.after, name)) is not None:
            figures[name, ""] = Measured.share(value, domain.test_rows)
    if domain.gain and domain.gain.measure == "recall":
        figures["recall", ""] = _aligned(domain.gain)
    if domain.query_gain:
        figures["own_queries", ""] = _aligned(domain.query_gain)
    for column, precision in domain.checks.precision.items() if domain.checks else ():
        figures["sampled_precision", column] = Measured(precision.mean, precision.error)
    return figures


def _release_figures(report: Report) -> Measurements:
    figures: dict[tuple[LostFigure, str], Measured] = {}
    figures["rejected", ""] = Measured.share(report.rows.rejected / max(report.rows.read, 1), report.rows.read)
    if report.queries:
        figures["own_queries", ""] = _aligned(report.queries.gain)
    if report.between_sources:
        figures["between_sources", ""] = _aligned(report.between_sources.gain)
    return figures


def _aligned(gain: Gain) -> Measured:
    return Measured.share(gain.aligned, gain.queries)


def _mean_losses(pairs: list[tuple[Measurements, Measurements]]) -> Iterator[Loss]:
    """Compare the mean over the domains of each figure of retrieval. It shows a small loss that all of them share."""
    keys: tuple[tuple[LostFigure, str], ...] = (("precision", ""), ("recall", ""))
    for key in keys:
        measured = [(old[key], new[key]) for old, new in pairs if key in old and key in new]
        if len(measured) > 1:
            old_mean, new_mean = map(Measured.mean_of, zip(*measured, strict=True))
            yield from _fallen(None, {key: old_mean}, {key: new_mean}, 1)


def _fallen(domain: str | None, old: Measurements, new: Measurements, num_tests: int) -> list[Loss]:
    """Return the worst loss in each figure. `num_tests` is the number of domains that are compared in this way."""
    least_errors = NormalDist().inv_cdf(1 - FALSE_ALARMS / num_tests)
    losses = []
    for (figure, column), before in old.items():
        after, value = new.get((figure, column)), round(before.value, 4)
        if after is None:
            if figure in ("precision", "recall"):  # The others go with these, or come and go with the settings.
                losses.append(Loss(domain=domain, figure=figure, before=value, after=None, clear=True))
            continue
        lost = round(after.value - before.value if figure in HIGHER_IS_WORSE else before.value - after.value, 4)
        if lost >= MIN_CHANGE:
            clear = lost > least_errors * math.hypot(before.error, after.error)
            losses.append(Loss(domain=domain, figure=figure, before=value, after=round(after.value, 4), clear=clear))
    worst = {loss.figure: loss for loss in sorted(losses, key=lambda loss: (loss.clear, _size(loss)))}
    return list(worst.values())


def _size(loss: Loss) -> float:
    """Return how large a loss is, for ordering it among others of the same figure."""
    if isinstance(loss.before, str) or isinstance(loss.after, str):
        return VERDICT_ORDER[str(loss.before)] - VERDICT_ORDER[str(loss.after)]
    size = abs(loss.before - (loss.after or 0))
    return size / loss.before if loss.figure == "rows" else size
