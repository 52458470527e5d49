"""The check stage's work on one group of domains. It runs in a worker, on samples, and needs no Ray itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from ucan_dist.align.model import Alignment
from ucan_dist.config import Align
from ucan_dist.data.anchor_rows import Anchors, DrawnAnchors
from ucan_dist.data.split import MOST_HELD_OUT, Sample, make_sample
from ucan_dist.device import best_device
from ucan_dist.evaluate.between import held_out_rows
from ucan_dist.evaluate.continuity import renew_anchors
from ucan_dist.evaluate.judging import judge_maps
from ucan_dist.evaluate.movement import BeforeAndAfter, measure_movement
from ucan_dist.evaluate.retrieval_checks import TargetSearch
from ucan_dist.evaluate.vector_checks import SampledVectors, check_vectors, reference_size
from ucan_dist.numerics.sphere import unit
from ucan_dist.pipeline.between import compared_sources
from ucan_dist.pipeline.check_records import CheckedDomain, CheckPlan, EarlierRows
from ucan_dist.pipeline.part_sample import DomainSample, SamplePlan
from ucan_dist.pipeline.stored import CALIBRATION_QUERIES
from ucan_dist.records import DomainReport
from ucan_dist.report.plot_samples import PlotSample, take_plot_samples

NO_TARGET = "The target is not in the input, so there is nothing to test against. Run without align.reuse."


@torch.no_grad()
def check_domains(
    samples: Mapping[str, DomainSample],
    earlier: Mapping[str, EarlierRows],
    alignment: Alignment,
    check_plan: CheckPlan,
) -> tuple[dict[str, CheckedDomain], dict[str, PlotSample]]:
    """Check the domains named in `earlier`. `samples` has the target too, if the input does."""
    plan = check_plan.sampling
    device, count, search, target_moves = best_device(), len(plan.tallies), None, None

    def unit_rows(name: str) -> torch.Tensor:
        return unit(torch.from_numpy(samples[name].drawn.vectors).to(device))

    if target := samples.get(plan.target):
        search = TargetSearch(target.random, unit_rows(plan.target), alignment.maps[plan.target])
        target_moves = _anchors(plan.target, target, check_plan.target, alignment, check_plan)[1]
    domains = {}
    for name in sorted(earlier.keys() & samples.keys()):
        sample, known, rows = samples[name], earlier[name], unit_rows(name)
        drawn, domain_map = sample.random, alignment.maps[name]
        vectors = SampledVectors(sample.drawn.keys, rows.cpu().numpy(), sample.pieces, sample.random_rows)
        size = reference_size(count, alignment.dimension)
        precision = {}
        if search:
            precision = search.own_precision() if sample is target else search.precision(drawn, rows, domain_map)
        # The best estimated rows are the likeliest queries.
        best = np.arange(sample.random_rows) if drawn.weights is None else np.argsort(-drawn.weights, kind="stable")
        lent = torch.from_numpy(best[: max(16, CALIBRATION_QUERIES // max(1, count - 1))]).to(device)
        anchors, moves = _anchors(name, sample, known, alignment, check_plan)
        domains[name] = CheckedDomain(
            check_vectors(vectors, known.current, known.reused, size, known.map_fingerprint),
            precision,
            domain_map(rows[lent]).half().cpu().numpy(),
            anchors,
            moves and measure_movement(moves, moves if sample is target else target_moves),
        )
    fitted = {name: known.fitted for name, known in {**earlier, plan.target: check_plan.target}.items() if known}
    to_split = [plan.target, *domains] if check_plan.retest else domains.keys() & compared_sources(plan)
    split = {name: _split_again(samples, name, plan, fitted[name]) for name in dict.fromkeys(to_split) if target}
    for name in split.keys() & compared_sources(plan):
        domains[name] = replace(domains[name], held_out=held_out_rows(split[name], alignment.maps[name]))
    if not check_plan.retest:
        return domains, {}
    sources = [name for name in domains if name != plan.target]
    untested = dict.fromkeys(sources, DomainReport(rows=0, verdict="unverified", reason=NO_TARGET, start=""))
    reports, plot_samples = _test_again(split, sources, alignment, plan) if target else (untested, {})
    return {name: replace(domain, retested=reports.get(name)) for name, domain in domains.items()}, plot_samples


def _anchors(
    name: str, sample: DomainSample, known: EarlierRows | None, alignment: Alignment, check_plan: CheckPlan
) -> tuple[Anchors, BeforeAndAfter | None]:
    """Return a domain's anchors for the new release, and the vectors of those that the current release has too."""
    assert known
    plan, device = check_plan.sampling, best_device()
    drawn = DrawnAnchors.of(sample.drawn, plan.is_anchor(name, sample.drawn.keys))
    unlabelled, labelled, *_ = plan.tallies[name]
    aligned = alignment.maps[name](torch.from_numpy(drawn.raw).to(device)).cpu().numpy()
    continued, counts = known.anchors if check_plan.same_space else None, (unlabelled + labelled, labelled)
    anchors = renew_anchors(continued, drawn, aligned, plan.anchor_count(name), known.map_fingerprint, counts)
    return anchors, BeforeAndAfter.of(known.anchors, anchors, device) if known.anchors else None


def _test_again(
    split: Mapping[str, Sample], names: Sequence[str], alignment: Alignment, plan: SamplePlan
) -> tuple[dict[str, DomainReport], dict[str, PlotSample]]:
    """Return the figures and pictures of earlier maps on those of this run's rows that were never fitted on."""
    device = best_device()
    target, *sources = (split[name] for name in (plan.target, *names))
    maps = {name: alignment.maps[name].to(device) for name in (plan.target, *names)}
    reports = judge_maps(sources, target, maps, {name: alignment.domains[name].start for name in names})
    starts = {name: replace(maps[name], layers=()) for name in names}
    return reports, take_plot_samples(sources, target, maps, starts, {}, len(plan.tallies))


def _split_again(samples: Mapping[str, DomainSample], name: str, plan: SamplePlan, fitted: np.ndarray | None) -> Sample:
    """Return a domain's sample, split so that its test rows are ones that no fit has used."""
    # A fit held out at most MOST_HELD_OUT rows of a larger sample, so a smaller one may hold out as large a share.
    fitted_rows = min(plan.sample_rows, sum(plan.tallies[name][:2]))
    held_out = round(MOST_HELD_OUT * min(1, plan.most_rows(name) / fitted_rows))
    rows = replace(samples[name].random, links=plan.links.get(name), fitted=fitted)
    target_rows = samples[plan.target].random
    return make_sample(name, rows, target_rows, Align(seed=plan.seed), best_device(), held_out)
