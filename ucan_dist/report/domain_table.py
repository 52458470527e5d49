"""An alignment's verdicts and figures as a data frame."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ucan_dist.records import DomainReport

_COMPARED = ("precision", "transfer", "linear_auc", "nonlinear_auc", "p_at_1")
"""The fields of `Figures` that get a column for the raw vectors, and one for the aligned vectors."""
_TEXT = ("domain", "verdict", "start", "reason")


def domain_table(domains: Mapping[str, DomainReport]) -> pd.DataFrame:
    """Return a row for each domain, the target first. The columns are always the same, with NaN for no figure."""
    table = pd.DataFrame([_row(name, report) for name, report in domains.items()])
    return table.astype({column: float for column in table.columns if column not in (*_TEXT, "rows", "test_rows")})


def _row(name: str, report: DomainReport) -> dict[str, Any]:
    gain = report.gain
    low, high = (gain and gain.interval) or (None, None)
    row = {"domain": name, "rows": report.rows, "verdict": report.verdict, "start": report.start}
    row |= {"gain": gain and gain.difference, "gain_low": low, "gain_high": high}
    for figure in _COMPARED:
        row |= {f"raw_{figure}": getattr(report.before, figure), figure: getattr(report.after, figure)}
    return row | {
        "neighbours": report.after.neighbours,
        "alpha": report.alpha,
        "test_rows": report.test_rows,
        "reason": report.reason,
    }
