"""Gathers everything that a release's page is drawn from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ucan_dist.errors import UcanError
from ucan_dist.index.shard import Shard
from ucan_dist.records import Comparison, Report
from ucan_dist.release.manifest import CURVES, PLOT_DATA
from ucan_dist.release.output import Output
from ucan_dist.report.curves import DomainCurves, page_curves
from ucan_dist.report.losses import compare_reports
from ucan_dist.report.plot_data import DomainPlot, PlotData


@dataclass(frozen=True)
class Facts:
    """What the page needs to know about one release."""

    report: Report
    settings: Mapping[str, Any]
    """The run's settings as JSON values, nested as in a settings file."""
    shards: Mapping[str, list[Shard]]
    """The index shards of each domain."""
    plot_data: PlotData | None = None
    """This is None if the alignment was stored without plot data."""
    earlier: "Facts | None" = None
    """The release to compare this one with, if there is one."""
    curves: Mapping[str, DomainCurves] = field(default_factory=dict)
    """The training curves of each domain that has any."""

    @property
    def comparison(self) -> Comparison | None:
        """What got worse since the last release. Version 0.1 did not store that, so it is then worked out."""
        if self.report.comparison or not self.earlier:
            return self.report.comparison
        return compare_reports(self.earlier.report, self.report)

    @property
    def domain_plots(self) -> list[DomainPlot]:
        """The plots of the release's domains. A reused alignment may also hold plots of domains that have gone."""
        if self.plot_data is None:
            return []
        return [plot for name, plot in self.plot_data.domains.items() if name in self.report.domains]


def earlier_facts(output: Output, name: str | None) -> Facts | None:
    """Read a release to compare with. Return None if `name` is None, or the release is damaged or was removed."""
    if not name:
        return None
    try:
        return _facts_without_plots(output, name)
    except UcanError:
        return None


def stored_facts(output: Output, name: str) -> Facts:
    """Read a finished release, and compare it with the last release before it that was ever current."""
    folder, manifest = output.open(name)
    plot_data = PlotData.model_validate_json(manifest.read(folder, PLOT_DATA)) if PLOT_DATA in manifest.files else None
    previous = next((pointer.release for pointer in output.pointers() if pointer.release < name), None)
    curves = page_curves(manifest.read(folder, CURVES) if CURVES in manifest.files else None)
    facts = _facts_without_plots(output, name)
    if facts.report.comparison:
        previous = facts.report.comparison.since
    return replace(facts, plot_data=plot_data, earlier=earlier_facts(output, previous), curves=curves)


def _facts_without_plots(output: Output, name: str) -> Facts:
    _, manifest = output.open(name)
    return Facts(output.report(name), manifest.settings, manifest.shards)
