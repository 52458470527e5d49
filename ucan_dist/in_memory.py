"""Fitting an alignment to arrays in memory, which is what `ucan_dist.fit` does."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ucan_dist.align.model import Alignment
from ucan_dist.align.provenance import Provenance
from ucan_dist.align.search_tests import ArrayQueries, with_between_sources
from ucan_dist.align.space.review import fitted_rows
from ucan_dist.align.training.local import fit_samples, score_baseline
from ucan_dist.config import Align, Baseline
from ucan_dist.data.domain_arrays import DomainArrays, RowIds
from ucan_dist.data.domains import check_widths, order_domains
from ucan_dist.data.lineage import Lineage
from ucan_dist.data.links import LinkFinder, Links, SplitLinks, sample_links, split_links
from ucan_dist.data.pairs import as_pairs, no_pair_found, unused_pair_notes
from ucan_dist.data.reference_rows import ReferenceRows
from ucan_dist.data.sampling import SampledRows, as_weights, has_label, is_sampled, most_linked_rows, priorities, tally
from ucan_dist.data.split import Sample, make_sample
from ucan_dist.device import CPU, plain_torch
from ucan_dist.errors import listing
from ucan_dist.evaluate.vector_checks import reference_size
from ucan_dist.progress import Progress
from ucan_dist.report.plot_samples import MEAN_ROWS, take_plot_samples
from ucan_dist.report.projection import build_plot_data


@plain_torch()
def fit_arrays(
    vectors: Any,
    domains: Any,
    keep: Mapping[str, Any],
    weights: Any,
    align: Align,
    baselines: Sequence[Baseline],
    progress: Progress,
    *,
    match: Any = None,
    pairs: Any = None,
    queries: Any = None,
    ids: Any = None,
) -> Alignment:
    """Check the arrays, sample each domain, and fit. The arguments are those of `ucan_dist.fit`.

    Rows need no ids here, so each is sampled and split by a hash of its vector.
    """
    arrays = DomainArrays(vectors, domains, allow_zero=not align.normalise)
    row_counts = {name: len(rows) for name, rows in arrays.rows.items()}
    target_name, *source_names = order_domains(row_counts, align.target, "`domains`")
    check_widths(arrays.widths, [align.method, *baselines])
    kept = {name: arrays.column(labels, f'labels in "{name}"') for name, labels in keep.items()}
    weight_columns = {} if weights is None else arrays.column(weights, "weights")
    keys = arrays.keys()
    pairs_table = None if pairs is None else as_pairs(pairs)
    named = RowIds(arrays, ids)
    links = _find_links(arrays, keys, match, pairs_table, named, target_name, align)
    own_test = None if queries is None else ArrayQueries(queries, arrays, named, pairs_table)

    with progress.stage("sample"):
        sampled = {}
        for name in arrays.rows:
            labels = {column: values[name] for column, values in kept.items()}
            row_weights = as_weights(weight_columns[name], "weights") if weight_columns else None
            rows = _sampled_positions(keys[name], labels, row_weights, links.get(name), align)
            sampled[name] = SampledRows(
                keys[name][rows],
                arrays.vectors(name, rows),
                {column: values.take(rows) for column, values in labels.items()},
                None if row_weights is None else row_weights[rows],
                links=links.get(name),
            )
        target, *sources = samples = [
            make_sample(name, sampled[name], sampled[target_name], align, CPU) for name in (target_name, *source_names)
        ]
        progress.summary = f"{sum(len(sample.rows) for sample in samples):,} rows to fit and score on"
    result, baseline_figures = fit_samples(sources, target, align, progress), {}
    if baselines:
        with progress.stage("baselines"):
            baseline_figures = {str(method): score_baseline(method, sources, target, align) for method in baselines}
            progress.summary = listing(baselines)
    with progress.stage("check"):
        alignment = with_between_sources(
            result.alignment(align.method, target_name, row_counts, baseline_figures), sources
        )
        alignment = own_test.score(alignment) if own_test else alignment
        progress.summary = ", ".join(f"{count:,} {verdict}" for verdict, count in alignment.verdicts.items())
        return replace(alignment, provenance=_provenance(alignment, samples, align))


def _provenance(alignment: Alignment, samples: Sequence[Sample], align: Align) -> Provenance:
    """Record what the fit was given. The target's sample is the first."""
    target, *sources = samples
    target = replace(target, rows=target.rows[:MEAN_ROWS])  # Further rows would only serve the example searches.
    plot_samples = take_plot_samples(sources, target, alignment.maps, alignment.maps, {}, len(samples))
    # A notebook shows neither the frames of training nor the example searches, whose rows have no ids here.
    ends = {name: replace(sample, frames=sample.frames[[0, -1]], examples=[]) for name, sample in plot_samples.items()}
    size = reference_size(len(samples), alignment.dimension)
    return Provenance(
        seed=align.seed,
        freeze_target=align.freeze_target,
        # No run has the empty recipe, so one without `align.reuse` fits these maps again.
        lineage=Lineage("", {sample.domain: fitted_rows(sample) for sample in samples}),
        reference={sample.domain: _reference_rows(sample, size) for sample in samples if align.normalise},
        plot_data=build_plot_data(ends, {}, alignment.domains).model_dump_json().encode(),
    )


def _reference_rows(sample: Sample, size: int) -> ReferenceRows:
    """Return the sample's first rows, which are in random order. The map's fingerprint is added when they are read."""
    keys, rows = sample.keys[:size].numpy().view(np.uint64).copy(), sample.rows[:size].numpy()
    return ReferenceRows.of(keys, rows, sample.rows.mean(0).numpy(), len(rows), map_fingerprint="")


def _find_links(
    arrays: DomainArrays,
    keys: Mapping[str, np.ndarray],
    match: Any,
    table: pa.Table | None,
    ids: RowIds,
    target: str,
    align: Align,
) -> dict[str, SplitLinks]:
    """Return each domain's links, which may be none. Without `match` or a `table` of pairs, return an empty dict."""
    if match is None and table is None:
        return {}
    finder = LinkFinder.of(table, target)
    match_columns = {} if match is None else arrays.column(match, "values in `match`")
    entries = {}
    for name, rows in arrays.rows.items():
        positions, links = finder.find(ids.of(name), pa.repeat(name, len(rows)), match_columns.get(name))
        entries[name] = Links.joined([Links(keys[name][positions], links)])
    chosen = sample_links(entries, target, most_linked_rows(align.sample_rows), align.seed)
    if table is not None and not chosen:
        raise no_pair_found(table, list(arrays.rows), target, "`pairs`", ids.advice)
    for note in [] if table is None else unused_pair_notes(table, list(arrays.rows), target, "`pairs`"):
        logging.getLogger(__name__).warning(note)
    return split_links(chosen, list(arrays.rows), target, align.seed)


def _sampled_positions(
    keys: np.ndarray, labels: Mapping[str, pa.Array], weights: np.ndarray | None, links: SplitLinks | None, align: Align
) -> np.ndarray:
    """Return about `align.sample_rows` rows of a domain, and its linked rows, by the rule that a run samples by."""
    labelled, priority = has_label(labels.values(), len(keys)), priorities(weights, len(keys))
    (totals,) = tally({"": np.arange(len(keys))}, labelled, priority).values()
    chosen = is_sampled(keys, labelled, priority, totals, align.sample_rows, align.seed)
    return np.flatnonzero(chosen if links is None else chosen | np.isin(keys, links.keys))
