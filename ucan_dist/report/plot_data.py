"""Defines the data that a release stores for the report page's plots, in `alignment/exhibits.json`.

The plots follow the same rows through a series of frames: raw, under the start, at each of `SNAPSHOTS`, and aligned.
The field names, and the order of the fields in the named tuples, are part of the stored format.
"""

from typing import NamedTuple

from ucan_dist.records import Record

MAX_TEXT_LENGTH = 80
"""Ids and labels are cut to this length, which keeps the page small."""


def shorten_text(text: str | None) -> str | None:
    """Return an id or a label as the plot data has it."""
    if text is None or len(text) <= MAX_TEXT_LENGTH:
        return text
    return text[: MAX_TEXT_LENGTH - 1] + "…"


class TrialScores(NamedTuple):
    """One trial of the hyperparameter search, scored on one source's validation rows.

    The scores are those of `Figures`. They are None for a trial that diverged.
    """

    alpha: float | None
    """This is None for the trial that keeps the start without training."""
    others: str
    """The trial's values of the other hyperparameters that were searched, as text."""
    step: int
    """The training step at which the trial was last scored."""
    chosen: bool
    nonlinear_auc: float | None = None
    precision: float | None = None
    transfer: float | None = None
    neighbours: float | None = None


class Row(NamedTuple):
    """An input row as the page shows it: its id, and its label in each of `PlotData.columns`."""

    id: str
    labels: list[str | None]


class Example(NamedTuple):
    """A source row, with its nearest target rows by cosine before and after alignment."""

    query: Row
    before: list[Row]
    after: list[Row]


class DomainPlot(Record):
    """The plot data of one domain. Coordinates are scaled to integers, which are shorter as JSON."""

    points: list[list[int]]
    """For each frame, the plotted rows' coordinates as x0, y0, x1, y1 and so on, in thousandths."""
    labels: list[list[str | None]]
    """For each of `PlotData.columns`, the plotted rows' labels."""
    means: list[list[int]]
    """The raw and the aligned mean along `PlotData.dimensions`, in hundredths of 1/sqrt(d)."""
    examples: list[Example] = []
    tried: list[TrialScores] = []


class Plane(Record):
    """The plane of one frame's first two principal components, which all domains share."""

    centre: list[float]
    """The mean of the plotted rows, of shape (d,)."""
    axes: list[list[float]]
    """The plane's orthonormal axes, of shape (2, d)."""
    variance: float
    """The share of the variance that lies in the plane."""
    at_home: float
    """The share of a plotted row's 10 nearest plotted rows, in all d dimensions, that are from its own domain."""


class PlotData(Record):
    """The plot data of all domains. It shows the rows of the release that holds it."""

    columns: list[str]
    """The kept columns by which points can be coloured."""
    dimensions: list[int]
    """The dimensions that the heatmap of domain means shows."""
    planes: list[Plane]
    """The plane of each frame."""
    mixed: float
    """The value that `Plane.at_home` would have if the domains were fully mixed."""
    domains: dict[str, DomainPlot]
