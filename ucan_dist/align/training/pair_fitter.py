"""The steps of fitting one group of sources to the target: starts, trials, the final training, and the report.

A source's result does not depend on which other sources share its group.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ucan_dist.align import baselines
from ucan_dist.align.model import DomainMap
from ucan_dist.align.starts.closed_form import WeightedPair
from ucan_dist.align.starts.matched import choose_with_pairs
from ucan_dist.align.starts.start import Start
from ucan_dist.align.starts.weighted_target import WeightedTarget
from ucan_dist.align.training.adversarial import AdversarialTrainer, PairSpec, TrainingState, trained_map
from ucan_dist.align.training.hyperparams import PAIRWISE_BASELINES, START_ALONE, Hyperparams, asks_for_training
from ucan_dist.align.training.recentring import recentre
from ucan_dist.align.training.validation import Validator
from ucan_dist.config import Align
from ucan_dist.data.split import Sample
from ucan_dist.device import fast_dtype, to_device, to_host
from ucan_dist.evaluate.judging import judge_maps
from ucan_dist.evaluate.overlap import Overlap
from ucan_dist.evaluate.pair import Scores
from ucan_dist.evaluate.selection import choose
from ucan_dist.records import SNAPSHOTS, DomainBound, DomainReport

LEAST_ROWS_TO_TRAIN = 50
"""A smaller source keeps its start, since a discriminator would only memorise its rows."""
DIVERGED = "Training diverged, so the map fell back to {}; a smaller align.learning_rate or align.beta may help."


@dataclass(frozen=True)
class FittedStarts:
    """The target's own map, and the start of each source."""

    target_map: DomainMap
    sources: dict[str, Start]

    @classmethod
    def merged(cls, groups: Sequence["FittedStarts"]) -> "FittedStarts":
        """Return the starts of several groups as one. They share the target's map."""
        return cls(groups[0].target_map, {name: start for group in groups for name, start in group.sources.items()})


@dataclass(frozen=True)
class Trial:
    """How far one source has been trained with one set of hyperparameters."""

    hyperparams: Hyperparams
    state: TrainingState | None = None
    """None until some training has been done."""
    scores: Scores | None = None
    """The validation scores from the search."""
    snapshots: tuple[Tensor, ...] = ()
    """For the report's pictures: the source's first rows, mapped at each of SNAPSHOTS that training has passed."""
    probe_curve: dict[int, float] = field(default_factory=dict)
    """For the report's curves: the linear probe's AUC on test rows, by step."""
    diverged: bool = False

    def map_from(self, start: Start, final: bool) -> DomainMap:
        """Return the start's `final` or trial fit, followed by this trial's generator if it has one."""
        start = start if self.state else start.untrained
        return trained_map(start.final if final else start.trial, self.hyperparams, self.state)


@dataclass(frozen=True)
class FittedSource:
    """A source's finished map, and its figures on test rows."""

    map: DomainMap
    report: DomainReport


def training_can_win(start: Start, align: Align) -> bool:
    """Return whether to train from this start. Where labels cannot show a gain, training only costs neighbours."""
    return asks_for_training(align) or not start.guarded


class PairFitter:
    """Fits a group of sources. Call `fit_starts`, `run_trial` any number of times, `train`, and then `finalise`.

    The steps may run in different processes, so each is handed what the earlier ones returned. For a report,
    training takes snapshots of the first `snapshot_rows` rows of each source, and runs the linear probe at each.
    """

    def __init__(self, sources: Sequence[Sample], target: Sample, align: Align, snapshot_rows: int = 0) -> None:
        self.align, self.device, self.snapshot_rows = align, target.rows.device, snapshot_rows
        # The report always uses the labels. Fitting sees them only with method auto, and if the user allows it.
        self.labelled_sources, self.labelled_target = {source.domain: source for source in sources}, target
        uses_labels = align.use_labels and align.method == "auto"
        self.target = target if uses_labels else target.without_labels()
        self.sources = {source.domain: source if uses_labels else source.without_labels() for source in sources}
        self._validator: Validator | None = None

    @torch.no_grad()
    def fit_starts(self, search_rotations: bool = True) -> FittedStarts:
        """Fit the target's map, and choose and fit each source's start."""
        sources = list(self.sources.values())
        if self.align.method == "auto":
            weighted = WeightedTarget(self.target, self.align)
            target_map = weighted.target_map
            starts = choose_with_pairs(sources, self.target, weighted, self.align, search_rotations)
        else:  # A baseline's maps take the place of the starts.
            name = "none" if self.align.method in PAIRWISE_BASELINES else self.align.method
            *source_maps, target_map = baselines.fit_maps(sources, self.target, self.align)
            starts = [
                Start(name, source_map, source_map, Overlap.uniform(source, self.target))
                for source, source_map in zip(sources, source_maps, strict=True)
            ]
        return FittedStarts(target_map, dict(zip(self.sources, starts, strict=True)))

    def run_trial(self, starts: FittedStarts, trials: Mapping[str, Trial], until_step: int) -> dict[str, Trial]:
        """Train each source's trial up to `until_step` without the validation rows, and score it on them."""
        trained = self._train(starts, trials, until_step, final=False)
        maps = {name: trial.map_from(starts.sources[name], final=False) for name, trial in trained.items()}
        scores = self._validation(starts).score(maps, final=False)
        return {name: replace(trial, scores=scores[name], diverged=not scores[name]) for name, trial in trained.items()}

    def train(self, starts: FittedStarts, winners: Mapping[str, Trial], until_step: int) -> dict[str, Trial]:
        """Go on training the winners up to `until_step`, now with the validation rows too."""
        return self._train(starts, winners, until_step, final=True)

    @torch.no_grad()
    def finalise(
        self, starts: FittedStarts, winners: Mapping[str, Trial], trained: Mapping[str, Trial]
    ) -> dict[str, FittedSource]:
        """Return each source's map and report, from its trial as it won the search and as training left it."""
        maps, diverged = self._final_maps(starts, winners, trained)
        used = {name: starts.sources[name] if maps[name].layers else starts.sources[name].untrained for name in maps}
        reports = self._judge(maps, used, starts.target_map)
        bounds = self._bounds(starts, [name for name in maps if maps[name].layers], reports)
        winners = {name: winner if maps[name].layers else Trial(START_ALONE) for name, winner in winners.items()}
        csls_gains = self._validation(starts).csls_gains(
            {name: winner.map_from(starts.sources[name], final=False) for name, winner in winners.items()}
        )
        fitted, maps = {}, to_host(maps)
        for name, report in reports.items():
            start, winner, was_trained = used[name], winners[name], bool(maps[name].layers)
            sentences = [start.note, report.reason]
            if name in diverged:
                sentences.insert(1, DIVERGED.format("an earlier step" if was_trained else "its start"))
            about_training = {
                "reason": " ".join(filter(None, sentences)),
                "alpha": winner.hyperparams.alpha if winner.hyperparams.trains else None,
                "setting": winner.hyperparams.for_report() if winner.hyperparams.trains else {},
                "pull": start.pull,
                "label_weight": start.label_weight or None,
                "bound": bounds.get(name),
                "paired": start.paired,
                "csls_gain": csls_gains.get(name),
            }
            fitted[name] = FittedSource(maps[name], report.model_copy(update=about_training))
        return fitted

    def _judge(
        self, maps: Mapping[str, DomainMap], starts: Mapping[str, Start], target_map: DomainMap
    ) -> dict[str, DomainReport]:
        return judge_maps(
            [self.labelled_sources[name] for name in maps],
            self.labelled_target,
            to_device({**maps, self.target.domain: target_map}, self.device),
            {name: starts[name].name for name in maps},
        )

    def _bounds(
        self, starts: FittedStarts, trained: Sequence[str], reports: Mapping[str, DomainReport]
    ) -> dict[str, DomainBound]:
        """Return what each source's figures would be without `align.max_domain_auc`, if that is set."""
        if self.align.max_domain_auc is None:
            return {}
        untrained = {name: starts.sources[name].untrained for name in trained}
        maps = {name: start.final for name, start in untrained.items()}
        unbounded = dict(reports) | (self._judge(maps, untrained, starts.target_map) if maps else {})
        return {
            name: DomainBound(max_domain_auc=self.align.max_domain_auc, without=report.after)
            for name, report in unbounded.items()
        }

    def _train(
        self, starts: FittedStarts, trials: Mapping[str, Trial], until_step: int, final: bool
    ) -> dict[str, Trial]:
        """Return all the trials at `until_step`. Those that need no training stay as they are."""
        reached = dict(trials)
        for names, trainer in self._trainers(starts, trials, final):
            snapshots = {name: trials[name].snapshots for name in names}
            shares_left = SNAPSHOTS[len(snapshots[names[0]]) :] if self.snapshot_rows else ()
            snapshot_steps = [int(share * trainer.hyperparams.steps) for share in shares_left]
            probe_curves = {name: dict(trials[name].probe_curve) for name in names}
            pauses = {0, *snapshot_steps, until_step} if self.snapshot_rows else {until_step}
            for step in sorted(step for step in pauses if trainer.step <= step <= until_step):
                trainer.train(step)
                for _ in range(snapshot_steps.count(step)):
                    for name, rows in zip(names, trainer.snapshot(self.snapshot_rows), strict=True):
                        snapshots[name] += (rows,)
                if self.snapshot_rows:
                    maps = dict(zip(names, trainer.maps(), strict=True))
                    for name, auc in self._validation(starts).linear_aucs(maps).items():
                        probe_curves[name][step] = auc
            for name, state in zip(names, trainer.states(), strict=True):
                hyperparams = trials[name].hyperparams
                reached[name] = Trial(hyperparams, state, snapshots=snapshots[name], probe_curve=probe_curves[name])
        return reached

    def _trainers(
        self, starts: FittedStarts, trials: Mapping[str, Trial], final: bool
    ) -> list[tuple[list[str], AdversarialTrainer]]:
        """Return a trainer, with the names of its sources, for each set of trials that can be stacked."""
        stacks: dict[Hyperparams, dict[str, PairSpec]] = defaultdict(dict)
        for name, trial in trials.items():
            source, start, hyperparams = self.sources[name], starts.sources[name], trial.hyperparams
            has_enough_rows = len(source.rows) >= LEAST_ROWS_TO_TRAIN or hyperparams.as_in_paper
            if hyperparams.trains and has_enough_rows and training_can_win(start, self.align) and not trial.diverged:
                pair = WeightedPair.from_overlap(
                    source, self.target, start.overlap, None if final else source.validation
                )
                start_map, part = (start.final, source.fitting) if final else (start.trial, source.training)
                known = source.pairs_with(self.target, part) if start.paired else None
                stacks[hyperparams.stacking_key][name] = PairSpec(pair, start_map, hyperparams, trial.state, known)
        dtype = fast_dtype(self.device) if self.align.precision == "auto" else torch.float32
        return [
            (list(specs), AdversarialTrainer(list(specs.values()), starts.target_map, self.align.seed, dtype))
            for specs in stacks.values()
        ]

    def _final_maps(
        self, starts: FittedStarts, winners: Mapping[str, Trial], trained: Mapping[str, Trial]
    ) -> tuple[dict[str, DomainMap], set[str]]:
        """Return each source's map, and the sources whose training diverged.

        In order of preference, the map is the trained one recentred, the trained one, the one that won the search, or
        the start alone. So a map that collapsed late, or that may do harm, gives way to what it was before.
        """
        finished = {
            name: trial.map_from(starts.sources[name], final=True)
            for name, trial in trained.items()
            if trial.state and not trial.diverged
        }
        finished, recentred = to_device(finished, self.device), {}
        for name, finished_map in finished.items():
            if finished_map.residual:
                pair = WeightedPair.from_overlap(self.sources[name], self.target, starts.sources[name].overlap)
                recentred[name] = recentre(finished_map, pair, starts.target_map)
        finished_scores = self._validation(starts).score(finished, final=True)
        recentred_scores = self._validation(starts).score(recentred, final=True)

        maps, diverged = {}, set()
        for name, winner in winners.items():
            start = starts.sources[name]
            candidates = [recentred.get(name), finished.get(name), winner.map_from(start, final=False)]
            scores = [recentred_scores.get(name), finished_scores.get(name), winner.scores if winner.state else None]
            best = choose(scores, self.align.max_domain_auc)
            maps[name] = (None if best is None else candidates[best]) or start.untrained.final
            if winner.diverged or (name in finished and not finished_scores[name]):
                diverged.add(name)
        return maps, diverged

    def _validation(self, starts: FittedStarts) -> Validator:
        if self._validator is None:  # It maps the target and fits its label classifiers, so it is made only once.
            self._validator = Validator(self.sources, self.target, starts.target_map, starts.sources, self.align)
        return self._validator
