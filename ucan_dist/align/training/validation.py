"""Scoring candidate maps on validation rows, so that the search and the last step of a fit can choose between them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts.cross_validation import STRUCTURE_ROWS
from ucan_dist.align.starts.label_free import MUCH_CLOSER, MappedRows
from ucan_dist.align.starts.start import Start
from ucan_dist.align.starts.target_geometry import MOST_ROWS
from ucan_dist.align.training.hyperparams import may_skip_training
from ucan_dist.config import Align
from ucan_dist.data.split import Sample
from ucan_dist.device import to_device, to_host
from ucan_dist.evaluate.estimate import Estimate, average_estimates
from ucan_dist.evaluate.pair import LEAST_ROWS, MappedTarget, PairEvaluator, Scores, with_domain_aucs
from ucan_dist.evaluate.probes import probe_domains
from ucan_dist.evaluate.selection import does_harm


class Validator:
    """Scores maps of `sources` against the target.

    Unless the user insists on training, a trained map must do no harm. If labels cannot vouch for it, it must pass the
    label-free test for reshaping. A bound on the domain's AUC lifts that test, since hiding is reshaping.
    """

    def __init__(
        self,
        sources: Mapping[str, Sample],
        target: Sample,
        target_map: DomainMap,
        starts: Mapping[str, Start],
        align: Align,
    ) -> None:
        self._sources, self._target, self._starts = sources, target, starts
        self._may_refuse = may_skip_training(align)
        self._guard = self._may_refuse and align.max_domain_auc is None
        self._raw_target = MappedTarget(target, lambda rows: rows)
        self._mapped_target = MappedTarget(target, target_map)
        self._evaluators: dict[tuple[str, bool], PairEvaluator] = {}

    @torch.no_grad()
    def score(self, maps: Mapping[str, DomainMap], final: bool) -> dict[str, Scores | None]:
        """Return the scores of each source's map, or None for a map that has diverged.

        `final` says which fit of its start each map was built on: that on all fitting rows, or that for the search.
        """
        maps = to_device(dict(maps), self._target.rows.device)
        mapped_rows = {name: domain_map(self._evaluator(name).rows) for name, domain_map in maps.items()}
        is_finite = to_host({name: _all_finite(mapped_rows[name], *maps[name].layers) for name in maps})
        names = [name for name in maps if is_finite[name]]
        scores = [self._queue_scores(name, maps[name], mapped_rows[name], final) for name in names]
        probe_inputs = (self._evaluator(name).probe_inputs(mapped_rows[name], maps[name]) for name in names)
        results = with_domain_aucs(scores, probe_inputs)
        unaligned = to_host([self._unaligned_precision(name) if maps[name].layers else None for name in names])
        return dict.fromkeys(maps) | {
            name: replace(result, may_harm=result.may_harm or (self._may_refuse and does_harm(result, precision)))
            for name, result, precision in zip(names, results, unaligned, strict=True)
        }

    def _queue_scores(self, name: str, domain_map: DomainMap, mapped: Tensor, final: bool) -> Scores:
        evaluator, start = self._evaluator(name), self._starts[name]
        started = untrained = mapped  # A map without a generator is the untrained start itself.
        if domain_map.layers:
            started, untrained = (
                (fit.final if final else fit.trial)(evaluator.rows) for fit in (start, start.untrained)
            )
        compared = mapped[:STRUCTURE_ROWS]
        needs_evidence = start.guarded and self._guard and bool(domain_map.layers)
        return replace(
            evaluator.label_scores(mapped),
            neighbours=evaluator.neighbours(mapped),
            stability=evaluator.stability(untrained[:STRUCTURE_ROWS] if domain_map.layers else compared, compared),
            counterparts=evaluator.counterparts(started, mapped) if start.paired and not evaluator.has_pairs else None,
            pair_mrr=evaluator.pair_mrr(domain_map),
            may_harm=needs_evidence and not self._reshapes_safely(started, mapped),
        )

    def _unaligned_precision(self, name: str) -> Estimate | None:
        """Return the precision of the raw vectors, if they have labels and the target's width."""
        evaluator = self._evaluator(name).against(self._raw_target)
        if evaluator.rows.shape[1] != self._target.rows.shape[1]:
            return None
        return average_estimates([retrieval.precision for retrieval in evaluator.retrievals(evaluator.rows)])

    @torch.no_grad()
    def linear_aucs(self, maps: Mapping[str, DomainMap]) -> dict[str, float]:
        """Return the linear probe's AUC for each source that has enough rows, which is far cheaper than `score`.

        It is for the report's curves, and no choice may depend on it. It is measured on test rows, since the final
        training sees the validation rows, and the curve would seem to fall where that begins.
        """
        evaluators = {name: self._evaluator(name, on_test_rows=True) for name in maps}
        mapped_rows = {name: domain_map(evaluators[name].rows) for name, domain_map in maps.items()}
        is_finite = to_host({name: _all_finite(rows) for name, rows in mapped_rows.items()})
        names = [name for name in maps if is_finite[name]]
        aucs = probe_domains(evaluators[name].probe_inputs(mapped_rows[name]) for name in names)
        return {name: auc.linear for name, auc in zip(names, aucs, strict=True) if auc}

    def csls_gains(self, maps: Mapping[str, DomainMap]) -> dict[str, tuple[float, float]]:
        """Return what ranking by CSLS adds to precision, and its standard error, for each source that has labels."""
        precisions = {}
        for name, domain_map in to_device(dict(maps), self._target.rows.device).items():
            evaluator = self._evaluator(name)
            mapped = domain_map(evaluator.rows)
            precisions[name] = [
                average_estimates([retrieval.precision for retrieval in evaluator.retrievals(mapped, csls)])
                for csls in (False, True)
            ]
        gains = {name: csls - cosine for name, (cosine, csls) in to_host(precisions).items() if cosine and csls}
        return {name: (round(gain.mean, 5), round(gain.error, 5)) for name, gain in gains.items()}

    def _evaluator(self, name: str, on_test_rows: bool = False) -> PairEvaluator:
        if (name, on_test_rows) not in self._evaluators:
            source, overlap = self._sources[name], self._starts[name].overlap
            held_out = (sample.test if on_test_rows else sample.validation for sample in (source, self._target))
            self._evaluators[name, on_test_rows] = PairEvaluator(source, self._mapped_target, overlap, *held_out)
        return self._evaluators[name, on_test_rows]

    def _reshapes_safely(self, started: Tensor, mapped: Tensor) -> bool:
        target_rows = self._mapped_target.rows[self._target.fitting][:MOST_ROWS]
        before, after = MappedRows(started, target_rows), MappedRows(mapped, target_rows)
        return len(mapped) >= LEAST_ROWS and after.safely_reshapes(before, MUCH_CLOSER)


def _all_finite(*tensors: Tensor) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
