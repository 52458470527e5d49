"""Running the fit plan in this process, on samples that are in memory."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from ucan_dist.align.model import DomainMap
from ucan_dist.align.training.groups import group_size, split_sources, working_memory
from ucan_dist.align.training.hyperparams import SEARCHABLE, candidates_to_search
from ucan_dist.align.training.objective import Objective
from ucan_dist.align.training.pair_fitter import FittedSource, FittedStarts, PairFitter, Trial
from ucan_dist.align.training.plan import FitResult, StartSummary, Winner, run_fit_plan
from ucan_dist.align.training.search import SuccessiveHalving
from ucan_dist.align.training.searchers import built_in_searcher
from ucan_dist.config import Align, Baseline
from ucan_dist.data.split import Sample
from ucan_dist.device import CPU, best_device, retry_out_of_memory, to_device
from ucan_dist.errors import counted
from ucan_dist.progress import Progress
from ucan_dist.records import Figures


@retry_out_of_memory
def fit_samples(sources: Sequence[Sample], target: Sample, align: Align, progress: Progress | None = None) -> FitResult:
    """Fit a map from each of `sources`, which come largest first, into the target's space."""
    names = [source.domain for source in sources]
    executor = LocalExecutor(sources, target, align, progress or Progress(shown=False))
    return run_fit_plan(executor, names, align, built_in_searcher(align))


def score_baseline(method: Baseline, sources: Sequence[Sample], target: Sample, align: Align) -> dict[str, Figures]:
    """Return another method's figures on the same test rows. It keeps its own defaults, except for `align.steps`."""
    defaults = dict.fromkeys((*SEARCHABLE, "objective", "max_domain_auc")) | {"start": "auto", "searcher": "random"}
    fitted = fit_samples(sources, target, align.model_copy(update=defaults | {"method": method})).sources
    return {name: source.report.after for name, source in fitted.items()}


class LocalExecutor:
    """A `FitExecutor` that takes one group of sources at a time, and keeps only the trials that may still win.

    If there are several groups, their samples and starts wait on the host, so a GPU needs room for one group only.
    """

    def __init__(self, sources: Sequence[Sample], target: Sample, align: Align, progress: Progress) -> None:
        self._device, self._progress = best_device(), progress
        self._target, self._align, self._objective = target.to(self._device), align, Objective(align)
        largest_sample = max(len(source.rows) for source in sources)
        self._group_size = group_size(target.rows.shape[1], largest_sample, working_memory(self._device))
        self._home = self._device if len(sources) <= self._group_size else CPU
        self._sources = {source.domain: source.to(self._home) for source in sources}
        self._groups = split_sources(list(self._sources), align, self._group_size)
        self._group_starts: list[FittedStarts] = []
        self._trials: dict[tuple[int, str], Trial] = {}
        """The latest state of each surviving trial, by its number and its source."""
        self._loaded: tuple[Sequence[str], PairFitter, FittedStarts] | None = None

    def stage(self, name: str) -> AbstractContextManager[None]:
        return self._progress.stage(name)

    def fit_starts(self, sources: Sequence[str], search_rotations: bool) -> dict[str, StartSummary]:
        for group in split_sources(sources, self._align, self._group_size):
            self._count(sum(len(starts.sources) for starts in self._group_starts))
            self._group_starts.append(to_device(self._fitter(group).fit_starts(search_rotations), self._home))
        self._starts = FittedStarts.merged(self._group_starts)
        self._progress.summary = counted(len(self._starts.sources), "source domain")
        return {name: StartSummary.of(self._starts.sources[name], self._align) for name in sources}

    def run_search(self, search: SuccessiveHalving) -> None:
        while not search.is_finished:  # An adaptive searcher needs one pass over the groups for each wave.
            for number, group in enumerate(self._groups):
                self._count(sum(map(len, self._groups[:number])))
                while due := search.first_due(group):
                    self._run_trial(search, group, *due)
        self._progress.summary = search.describe()

    def train_winners(self, winners: Mapping[str, Winner]) -> tuple[DomainMap, dict[str, FittedSource]]:
        fitted: dict[str, FittedSource] = {}
        for group in self._groups:
            self._count(len(fitted))
            fitter, starts = self._load(group)
            trials = {name: self._winning_trial(winners[name], name) for name in group}
            trained = fitter.train(starts, trials, candidates_to_search(self._align)[0].steps)
            fitted |= fitter.finalise(starts, trials, trained)
        trained_count = sum(bool(source.map.layers) for source in fitted.values())
        self._progress.summary = f"{trained_count:,} of {counted(len(fitted), 'map')} with a trained generator"
        return self._starts.target_map.to("cpu"), fitted

    def _count(self, done: int) -> None:
        """Report how many sources the stage has finished. Those of one group all finish at once."""
        if len(self._groups) > 1:
            self._progress.count(done, len(self._sources))

    def _run_trial(
        self, search: SuccessiveHalving, group: Sequence[str], number: int, rung: int, sources: Sequence[str]
    ) -> None:
        fitter, starts = self._load(group)
        step, untrained = search.schedule.rung_steps[rung], Trial(search.candidates[number])
        trials = fitter.run_trial(starts, {name: self._trials.get((number, name), untrained) for name in sources}, step)
        self._trials |= {(number, name): trial for name, trial in trials.items()}
        search.record(number, {name: self._objective(name, trial, step) for name, trial in trials.items()})
        self._trials = {key: trial for key, trial in self._trials.items() if search.survives(*key)}

    def _winning_trial(self, winner: Winner, source: str) -> Trial:
        return winner if isinstance(winner, Trial) else self._trials.pop((winner, source))

    def _load(self, group: Sequence[str]) -> tuple[PairFitter, FittedStarts]:
        """Return a group's fitter and starts on the device. The last group's are kept, since it is often the next."""
        if self._loaded is None or self._loaded[0] != group:
            starts = FittedStarts(self._starts.target_map, {name: self._starts.sources[name] for name in group})
            self._loaded = group, self._fitter(group), to_device(starts, self._device)
        return self._loaded[1:]

    def _fitter(self, group: Sequence[str]) -> PairFitter:
        return PairFitter([self._sources[name].to(self._device) for name in group], self._target, self._align)
