"""Builds the JSON from which the page's scripts draw the plots and the interactive tables."""

from typing import Any

from ucan_dist.records import SNAPSHOTS, DomainReport, Figures, Gain
from ucan_dist.report.facts import Facts
from ucan_dist.report.gain import gain_with_interval
from ucan_dist.report.short_names import short_names
from ucan_dist.report.summary import worst_first

FIGURES = ("linear_auc", "nonlinear_auc", "transfer", "precision", "neighbours", "kept_auc", "ratio", "chance")
"""The fields of `Figures` that the scripts show. They are sent as lists in this order, to keep the page small."""


def script_data(facts: Facts) -> dict[str, Any]:
    """Return the object that the scripts know as `data`. Its domains are the target, then the worst sources first."""
    plot_data = facts.plot_data
    domains, short = [], short_names(facts.report.domains)
    for name, domain in worst_first(facts.report).items():
        plot = plot_data.domains.get(name) if plot_data else None
        curves = facts.curves.get(name)
        names = {"name": name, "short": short.get(name)}
        domains.append({**names, **_scores(domain), **(vars(plot) if plot else {}), "curves": curves})
    data: dict[str, Any] = {"domains": domains, "figures": FIGURES, "snapshots": SNAPSHOTS, "columns": []}
    if plot_data:
        data |= plot_data.model_dump(include={"columns", "dimensions", "mixed"})
        data["frames"] = [plane.model_dump(include={"variance", "at_home"}) for plane in plot_data.planes]
    return data


def _scores(domain: DomainReport) -> dict[str, Any]:
    return {
        **domain.model_dump(include={"rows", "verdict", "reason", "start", "alpha", "recall"}),
        "steps": domain.setting.get("steps"),
        "gain": _gain(domain.gain or domain.query_gain),
        "before": _as_list(domain.before),
        "after": _as_list(domain.after),
        "baselines": {method: _as_list(figures) for method, figures in domain.baselines.items()},
    }


def _gain(gain: Gain | None) -> tuple[str, float | None, str] | None:
    return (gain.outcome, gain.difference, gain_with_interval(gain)) if gain and gain.outcome else None


def _as_list(figures: Figures) -> list[float | None]:
    return [getattr(figures, field) for field in FIGURES]
