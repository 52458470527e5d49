"""Follows a few rows of each domain from raw to aligned, for the report page's plots.

Nothing here changes a map or draws a random number, so the plots cannot affect the alignment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ucan_dist.align.model import DomainMap
from ucan_dist.data.split import UNKNOWN, Sample
from ucan_dist.numerics.neighbours import nearest
from ucan_dist.records import SNAPSHOTS
from ucan_dist.report.plot_data import Example, Row, shorten_text

# These limits trade detail for the page's size: with 300 domains it is about 1 MB (see docs/report.md).
# The totals are shared evenly among the domains, within the bounds for each domain.
TOTAL_POINTS = 9_000
MIN_DOMAIN_POINTS, MAX_DOMAIN_POINTS = 4, 400
TOTAL_EXAMPLES = 600
MAX_DOMAIN_EXAMPLES = 4
EXAMPLE_NEIGHBOURS = 5
MAX_LABEL_COLUMNS = 3

MEAN_ROWS = 2_000
"""How many rows a domain's mean is taken over. Its sampling error is then about 2% of a typical coordinate."""


@dataclass(frozen=True)
class PlotSample:
    """The plotted rows of one domain, before they are projected to two dimensions."""

    frames: Tensor
    """The rows in each frame, as float16 of shape (frames, rows, d)."""
    labels: dict[str, list[str | None]]
    """The rows' labels, by kept column."""
    means: Tensor
    """The domain's raw and aligned mean, of shape (2, d)."""
    examples: list[Example]


def shown_rows(domains: int) -> int:
    """Return how many rows of each source are plotted when the input has this many domains."""
    return max(MIN_DOMAIN_POINTS, min(MAX_DOMAIN_POINTS, TOTAL_POINTS // domains))


@torch.no_grad()
def take_plot_samples(
    sources: Sequence[Sample],
    target: Sample,
    maps: Mapping[str, DomainMap],
    starts: Mapping[str, DomainMap],
    snapshots: Mapping[str, Sequence[Tensor]],
    domains: int,
) -> dict[str, PlotSample]:
    """Return a plot sample of the target and of each source, by domain name.

    `maps` are the final maps, and `starts` the maps before training. For each source that was trained, `snapshots` has
    its plotted rows at each of `SNAPSHOTS`. `domains` counts all domains of the input, which share the page's limits.

    The plotted rows are the first of each `Sample`. These are its test rows in the order of a hash, so no row is
    picked for how it looks.
    """
    aligned_target = maps[target.domain](target.rows)
    unchanging = [aligned_target[:MAX_DOMAIN_POINTS]] * (1 + len(SNAPSHOTS))
    plot_samples = {target.domain: _plot_sample(target, unchanging, aligned_target[:MEAN_ROWS], [])}
    num_examples = max(1, min(MAX_DOMAIN_EXAMPLES, TOTAL_EXAMPLES // domains))
    for source in sources:
        name = source.domain
        at_start = starts[name](source.rows[: shown_rows(domains)])
        in_training = snapshots.get(name) or [at_start] * len(SNAPSHOTS)
        aligned = maps[name](source.rows[:MEAN_ROWS])
        examples = _examples(source, aligned, target, aligned_target, num_examples)
        plot_samples[name] = _plot_sample(source, [at_start, *in_training], aligned, examples)
    return plot_samples


def _plot_sample(sample: Sample, between: Sequence[Tensor], aligned: Tensor, examples: list[Example]) -> PlotSample:
    """Stack a domain's frames. `between` has those that come between the raw rows and the aligned rows."""
    count = len(between[0])
    raw = sample.rows[:MEAN_ROWS]
    if raw.shape[1] != aligned.shape[1]:  # They share the plot's axes, so they are cut off or padded with zeros.
        raw = normalize(pad(raw, (0, aligned.shape[1] - raw.shape[1])), dim=1)
    frames = torch.stack([rows[:count].half().cpu() for rows in (raw, *between, aligned)])
    means = torch.stack([raw.mean(0), aligned.mean(0)]).cpu()
    return PlotSample(frames.nan_to_num(0, 0, 0), _labels(sample, range(count)), means, examples)


def _examples(source: Sample, aligned: Tensor, target: Sample, aligned_target: Tensor, count: int) -> list[Example]:
    """Find the nearest target rows of the source's first `count` test rows, preferring rows that have a label."""
    candidates = min(len(aligned), source.test_rows or len(aligned))
    is_unlabelled = (source.labels[:candidates] == UNKNOWN).all(1)
    queries = is_unlabelled.int().argsort(stable=True)[:count]
    raw_neighbours: list[list[int]] = [[] for _ in queries]  # Raw vectors of different widths have none.
    if source.rows.shape[1] == target.rows.shape[1]:
        raw_neighbours = nearest(source.rows[queries], target.rows, EXAMPLE_NEIGHBOURS)[1].tolist()
    aligned_neighbours = nearest(aligned[queries], aligned_target, EXAMPLE_NEIGHBOURS)[1].tolist()
    query_rows = _rows(source, queries.tolist())
    return [
        Example(query, _rows(target, before), _rows(target, after))
        for query, before, after in zip(query_rows, raw_neighbours, aligned_neighbours, strict=True)
    ]


def _labels(sample: Sample, indices: Sequence[int]) -> dict[str, list[str | None]]:
    columns = list(sample.texts.items())[:MAX_LABEL_COLUMNS]
    return {
        name: [shorten_text(text) for text in texts.take(np.array(indices, int)).to_pylist()] for name, texts in columns
    }


def _rows(sample: Sample, indices: Sequence[int]) -> list[Row]:
    ids = [""] * len(indices) if sample.ids is None else sample.ids.take(np.array(indices, int)).to_pylist()
    columns = _labels(sample, indices).values()
    return [Row(shorten_text(row_id) or "", labels) for row_id, *labels in zip(ids, *columns, strict=True)]
