"""Builds a release's plot data: projects all domains' plot samples by PCA, and lists the trials of the search."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ucan_dist.align.training.hyperparams import SEARCHABLE
from ucan_dist.device import plain_torch, seeded
from ucan_dist.evaluate.retrieval import K
from ucan_dist.numerics.decompositions import eigh, svd
from ucan_dist.numerics.neighbours import nearest
from ucan_dist.records import DomainReport
from ucan_dist.report.plot_data import DomainPlot, Plane, PlotData, TrialScores
from ucan_dist.report.plot_samples import TOTAL_EXAMPLES, PlotSample

# Like the limits in `plot_samples`, these trade detail for the page's size, and the totals are shared by the domains.
TOTAL_HEATMAP_CELLS = 40_000
MIN_HEATMAP_DIMENSIONS, MAX_HEATMAP_DIMENSIONS = 16, 256
TOTAL_TRIALS = 8_000
MIN_DOMAIN_TRIALS, MAX_DOMAIN_TRIALS = 4, 32

MIXING_QUERIES = 1_000
"""The most rows on which `Plane.at_home` is measured. More would cost time, and the page shows whole percents."""

# More vectors or iterations find the first two components more exactly, and take longer.
SUBSPACE_VECTORS = 16
SUBSPACE_ITERATIONS = 8


@plain_torch()
def build_plot_data(
    samples: Mapping[str, PlotSample], trials: Mapping[str, list[TrialScores]], reports: Mapping[str, DomainReport]
) -> PlotData:
    """Project all domains' plot samples onto shared planes, and add each domain's trials. All are keyed by domain."""
    sizes = torch.tensor([sample.frames.shape[1] for sample in samples.values()])
    domain_of_row = torch.repeat_interleave(sizes)
    planes = _planes(torch.cat([sample.frames for sample in samples.values()], 1), domain_of_row)
    centres = torch.tensor([plane.centre for plane in planes])  # (frames, d)
    axes = torch.tensor([plane.axes for plane in planes])  # (frames, 2, d)
    dimensions = _heatmap_dimensions(list(samples.values()))
    num_trials = max(MIN_DOMAIN_TRIALS, min(MAX_DOMAIN_TRIALS, TOTAL_TRIALS // len(reports)))

    domains = {}
    # With more domains than examples, the examples go first to the domains that are not verified.
    for rank, name in enumerate(sorted(samples, key=lambda name: reports[name].verdict == "verified")):
        sample = samples[name]
        points = (sample.frames.float() - centres[:, None]) @ axes.mT  # (frames, rows, 2)
        domains[name] = DomainPlot(
            points=(1_000 * points).round().int().flatten(1).tolist(),
            labels=list(sample.labels.values()),
            means=(100 * sample.means.shape[1] ** 0.5 * sample.means[:, dimensions]).round().int().tolist(),
            examples=sample.examples if rank < TOTAL_EXAMPLES else [],
            tried=trials.get(name, [])[:num_trials],
        )
    others_in_own_domain = float((sizes[domain_of_row] - 1).float().mean())
    return PlotData(
        columns=list(next(iter(samples.values())).labels),
        dimensions=dimensions,
        planes=planes,
        mixed=round(others_in_own_domain / (len(domain_of_row) - 1), 3),
        domains=domains,
    )


def _heatmap_dimensions(samples: Sequence[PlotSample]) -> list[int]:
    """Return the dimensions in which the domains' raw means differ most, in ascending order."""
    count = max(MIN_HEATMAP_DIMENSIONS, min(MAX_HEATMAP_DIMENSIONS, TOTAL_HEATMAP_CELLS // len(samples)))
    variances = torch.stack([sample.means[0] for sample in samples]).var(0)
    return sorted(variances.argsort(descending=True, stable=True)[:count].tolist())


def _planes(frames: Tensor, domain_of_row: Tensor) -> list[Plane]:
    """Return the PCA plane of each of `frames`, which has shape (frames, rows, d).

    Each plane is rotated within itself to match the next frame's (orthogonal Procrustes), so that a point moves
    between frames only when its row does.
    """
    planes, next_points = [], None
    for frame in frames.flip(0):
        centre = frame.float().mean(0)
        rows = frame.float() - centre
        axes = _principal_axes(rows)
        if next_points is not None:
            left, _, right = svd((rows @ axes).T @ next_points)
            axes = axes @ left @ right
        points = rows @ axes
        planes.append(
            Plane(
                centre=centre.double().round(decimals=5).tolist(),
                axes=axes.T.double().round(decimals=5).tolist(),
                variance=round(float(points.square().sum() / rows.square().sum().clamp(min=1e-12)), 3),
                at_home=_same_domain_share(frame.float(), domain_of_row),
            )
        )
        next_points = points
    return planes[::-1]


def _same_domain_share(rows: Tensor, domain_of_row: Tensor) -> float:
    """Return the share of a row's K nearest other rows that are from its own domain, averaged over rows."""
    stride = math.ceil(len(rows) / MIXING_QUERIES)
    neighbours = nearest(rows[::stride], rows, K + 1)[1][:, 1:]  # The nearest is the row itself.
    return round(float((domain_of_row[neighbours] == domain_of_row[::stride, None]).float().mean()), 3)


def _principal_axes(rows: Tensor) -> Tensor:
    """Return the first two principal axes of centred rows, of shape (d, 2), by subspace iteration.

    A full decomposition takes minutes at thousands of dimensions. `torch.pca_lowrank` takes no generator, so it would
    draw from the caller's random state.
    """
    basis = torch.randn(rows.shape[1], SUBSPACE_VECTORS, generator=seeded(0))
    for _ in range(SUBSPACE_ITERATIONS):
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    projected = rows @ basis
    axes = basis @ eigh(projected.T @ projected)[1].flip(1)
    return axes[:, :2]


def list_trials(trials: Sequence[Mapping[str, Any]]) -> dict[str, list[TrialScores]]:
    """Return the page's view of the table of trials, by domain.

    A domain's chosen trial comes first, then the untrained start, and then the trials that trained longest.
    """
    trained = [trial["params"] for trial in trials if math.isfinite(trial["params"]["alpha"])]
    varied = [name for name in SEARCHABLE if name != "alpha" and len({params[name] for params in trained}) > 1]
    listed = defaultdict(list)
    for trial in (trial for trial in trials if trial["rungs"]):
        params = trial["params"]
        if math.isfinite(params["alpha"]):
            alpha, step = params["alpha"], trial["step"]
            others = ", ".join(f"{name} {params[name]:g}" for name in varied)
        else:
            alpha, step, others = None, 0, ""
        scores = (trial.get(name) for name in ("nonlinear_auc", "precision", "transfer", "neighbours"))
        rounded = (None if score is None else round(score, 3) for score in scores)
        listed[trial["domain"]].append(TrialScores(alpha, others, step, trial["chosen"], *rounded))
    return {
        domain: sorted(scored, key=lambda trial: (not trial.chosen, trial.alpha is not None, -trial.step))
        for domain, scored in listed.items()
    }
