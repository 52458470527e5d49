"""Shows an alignment in a notebook: its verdicts, its figures and the report's pictures.

The result has no script, style sheet or element id. It therefore shows where scripts are not run, as in an untrusted
notebook or an exported one, and several alignments on one page cannot affect each other.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ucan_dist.errors import counted
from ucan_dist.report import raster
from ucan_dist.report.gain import search_tests, untested_note
from ucan_dist.report.page import page_colours, templates
from ucan_dist.report.plot_data import DomainPlot, PlotData
from ucan_dist.report.summary import names_by_reason, worst_first

if TYPE_CHECKING:
    from ucan_dist.align.model import Alignment

MAX_DOMAINS = 20
"""How many domains the table and the heatmaps show, so that each fits on a screen. `summary()` has them all."""
COLOURS = 14
"""How many colours page.css has for series. Any further domains or labels are grey."""
HEATMAP_ROW_PIXELS, HEATMAP_PIXELS = 18, 640
"""A row of a heatmap is as high as the line of text beside it, and is drawn about twice as wide as it is shown."""


class Scatters(NamedTuple):
    """The plotted rows, raw and aligned, in one colouring."""

    title: str
    images: list[str]
    legend: list[tuple[str, str]]
    """Each entry's text and colour."""


def draw_inline(alignment: "Alignment") -> str:
    """Return the HTML that a notebook shows for an alignment."""
    domains = dict(islice(worst_first(alignment).items(), MAX_DOMAINS))
    stored = alignment.provenance.plot_data
    plot_data = PlotData.model_validate_json(stored) if stored else None
    plots = {
        name: plot_data.domains[name] for name in worst_first(alignment) if plot_data and name in plot_data.domains
    }
    listed = {name: plots[name] for name in domains if name in plots}
    template = templates().get_template("inline.html")
    return template.render(
        alignment=alignment,
        search_tests=search_tests(alignment),
        untested=untested_note(alignment),
        domains=domains,
        reasons=names_by_reason(domains),
        colours=page_colours(),
        plot_data=plot_data,
        scatters=_scatters(plots, plot_data.columns) if plot_data and plots else [],
        heatmap_names=list(listed),
        heatmaps=_heatmaps(list(listed.values())) if listed else [],
        row_pixels=HEATMAP_ROW_PIXELS,
    )


def _scatters(plots: Mapping[str, DomainPlot], columns: Sequence[str]) -> list[Scatters]:
    """Plot the rows coloured by domain, and then by each kept column."""
    sizes = [len(plot.points[0]) // 2 for plot in plots.values()]
    # The domains take turns, so that none hides the others.
    order = np.argsort(np.concatenate([(np.arange(size) + 0.5) / size for size in sizes]), kind="stable")
    frames = [np.concatenate([plot.points[frame] for plot in plots.values()]).reshape(-1, 2) for frame in (0, -1)]
    by_domain = [name for name, size in zip(plots, sizes, strict=True) for _ in range(size)]
    scatters = [_coloured("domain", by_domain, list(plots), frames, order)]
    for number, column in enumerate(columns):
        labels = [label for plot in plots.values() for label in plot.labels[number]]
        commonest = [label for label, _ in Counter(labels).most_common() if label is not None]
        scatters.append(_coloured(column, labels, commonest, frames, order))
    return scatters


def _coloured(
    title: str, values: Sequence[str | None], ranked: Sequence[str], frames: Sequence[np.ndarray], order: np.ndarray
) -> Scatters:
    """Plot each frame's points, of which `values` has one for each. The first values in `ranked` get a colour."""
    colours = page_colours()
    palette = [colours[f"series-{number}"] for number in range(COLOURS)] + [colours["faint"]]
    series = {value: number for number, value in enumerate(ranked[:COLOURS])}
    codes = np.array([COLOURS if value is None else series.get(value, COLOURS) for value in values])
    order = order[np.argsort(codes[order] != COLOURS, kind="stable")]  # The grey points lie beneath.
    point_colours = raster.rgb(palette)[codes[order]]
    legend = [(value, palette[number]) for value, number in series.items()]
    grey = [counted(len(ranked) - COLOURS, "other")] * (len(ranked) > COLOURS) + ["no label"] * (None in values)
    legend += [(", or ".join(grey), colours["faint"])] if grey else []
    return Scatters(title, [raster.scatter(frame[order], point_colours, colours["panel"]) for frame in frames], legend)


def _heatmaps(plots: Sequence[DomainPlot]) -> list[str]:
    """Draw the domains' raw means and their aligned means, on one scale."""
    means = np.array([plot.means for plot in plots]).swapaxes(0, 1)  # (2, domains, dimensions)
    scale_end = max(1, np.quantile(np.abs(means), 0.99))  # A few extreme cells would wash out the rest.
    low, middle, high = (page_colours()[name] for name in ("series-0", "panel", "series-5"))
    cell = HEATMAP_ROW_PIXELS, max(1, HEATMAP_PIXELS // means.shape[2])
    return [raster.heatmap(side / scale_end, low, middle, high, cell) for side in means]
