"""Defines a release's report and the records in it.

The field names are the keys of the stored `report.json` and of `ucan report --json`, so they cannot change.
"""

from ucan_dist.records.base import Record
from ucan_dist.records.checks import (
    Comparison,
    DomainChecks,
    Loss,
    LostFigure,
    Movement,
    Precision,
    SpaceChange,
    VectorChange,
)
from ucan_dist.records.report import (
    PAGE,
    SNAPSHOTS,
    DomainBound,
    DomainReport,
    MapOrigin,
    Ranking,
    Report,
    RowCounts,
    Verdict,
)
from ucan_dist.records.scores import (
    INTERVAL_Z,
    BackTest,
    BetweenSources,
    DomainSearch,
    Figures,
    Gain,
    HitRates,
    Measure,
    Outcome,
    QueryTest,
)
from ucan_dist.records.stages import StageProgress, Traffic

__all__ = [
    "INTERVAL_Z",
    "PAGE",
    "SNAPSHOTS",
    "BackTest",
    "BetweenSources",
    "Comparison",
    "DomainBound",
    "DomainChecks",
    "DomainReport",
    "DomainSearch",
    "Figures",
    "Gain",
    "HitRates",
    "Loss",
    "LostFigure",
    "MapOrigin",
    "Measure",
    "Movement",
    "Outcome",
    "Precision",
    "QueryTest",
    "Ranking",
    "Record",
    "Report",
    "RowCounts",
    "SpaceChange",
    "StageProgress",
    "Traffic",
    "VectorChange",
    "Verdict",
]
