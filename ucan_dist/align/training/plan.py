"""The plan of a fit: choose each source's start, search the hyperparameters, then train the winners.

`fit` runs this plan in one process, and the pipeline runs it on Ray. Each supplies a `FitExecutor`, which decides
where the work happens and keeps the results between the steps.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ucan_dist.align.model import Alignment, DomainMap
from ucan_dist.align.starts.start import Start
from ucan_dist.align.training.hyperparams import START_ALONE, is_default_search
from ucan_dist.align.training.pair_fitter import FittedSource, Trial, training_can_win
from ucan_dist.align.training.search import PILOT_DOMAINS, SuccessiveHalving
from ucan_dist.align.training.searchers import Searcher
from ucan_dist.config import Align
from ucan_dist.evaluate.estimate import SIGNIFICANT_Z
from ucan_dist.records import DomainReport, Figures, Ranking

LEAST_CSLS_GAIN = 0.01
"""A smaller mean gain in precision is not worth the wider index that CSLS needs."""

Winner = int | Trial
"""The number of the trial whose training goes on, or else a `Trial` that takes no state from the search."""


class StartSummary(NamedTuple):
    """What the plan needs to know of a source's start."""

    searched_in_vain: bool
    """Whether a rotation was searched for and not found."""
    is_worth_training: bool
    name: str
    sample_rows: int

    @classmethod
    def of(cls, start: Start, align: Align) -> "StartSummary":
        return cls(start.searched_in_vain, training_can_win(start, align), start.name, len(start.overlap.source))


class FitExecutor(Protocol):
    """Carries out the steps of the plan."""

    def stage(self, name: str) -> AbstractContextManager[object]:
        """Return the context in which the stage "start", "tune" or "train" runs."""

    def fit_starts(self, sources: Sequence[str], search_rotations: bool) -> dict[str, StartSummary]:
        """Fit these sources' starts."""

    def run_search(self, search: SuccessiveHalving) -> None:
        """Train and score whatever the search has due, in any order, until it is finished."""

    def train_winners(self, winners: Mapping[str, Winner]) -> tuple[DomainMap, dict[str, FittedSource]]:
        """Train each source's winner to the end. Return the target's map, and each source's map and report."""


@dataclass(frozen=True)
class FitResult:
    """The maps that a fit has made."""

    target_map: DomainMap
    sources: dict[str, FittedSource]
    search: SuccessiveHalving
    """The search that chose each source's hyperparameters."""

    def alignment(
        self, method: str, target: str, row_counts: Mapping[str, int], baselines: Mapping[str, Mapping[str, Figures]]
    ) -> Alignment:
        """Return the maps as an `Alignment`. `baselines` has other methods' figures, by method and then by source."""
        maps = {target: self.target_map}
        reports = {
            target: DomainReport(rows=row_counts[target], verdict="target", reason="The others map into it.", start="")
        }
        for name, source in sorted(self.sources.items()):
            baseline_figures = {baseline: figures[name] for baseline, figures in baselines.items()}
            maps[name] = source.map
            reports[name] = source.report.model_copy(update={"rows": row_counts[name], "baselines": baseline_figures})
        ranking = _choose_ranking([source.report for source in self.sources.values()])
        return Alignment(method, target, maps, reports, ranking)


def run_fit_plan(executor: FitExecutor, sources: Sequence[str], align: Align, searcher: Searcher | None) -> FitResult:
    """Fit a map for each of `sources`, which come largest first. `searcher` picks the candidates, if it is given."""
    with executor.stage("start"):
        pilots = pilot_count(len(sources), align)
        starts = executor.fit_starts(sources[:pilots], search_rotations=True)
        pilots_failed = all(start.searched_in_vain for start in starts.values())
        starts |= executor.fit_starts(sources[pilots:], search_rotations=not pilots_failed)
    with executor.stage("tune"):
        search = _plan_search({name: starts[name] for name in sources}, align, searcher)
        executor.run_search(search)
    with executor.stage("train"):
        target_map, fitted = executor.train_winners({name: _winner(search, name) for name in sources})
    return FitResult(target_map, fitted, search)


def _plan_search(starts: Mapping[str, StartSummary], align: Align, searcher: Searcher | None) -> SuccessiveHalving:
    """Return the search for these sources, which come largest first.

    What training adds depends on the kind of start, and grows as the rows get fewer. So in the default search, sources
    are alike if they have the same start and the same order of magnitude of rows, and the largest of each such set are
    pilots for the rest. A search that the user has set up runs in full for every source.
    """
    alike: dict[tuple[str, int], list[str]] = {}
    for source, start in starts.items():
        if start.is_worth_training and searcher is None and is_default_search(align):
            alike.setdefault((start.name, int(math.log10(start.sample_rows))), []).append(source)
    piloted = [sources for sources in alike.values() if pilot_count(len(sources), align) < len(sources)]
    skipped = [source for source, start in starts.items() if not start.is_worth_training]
    return SuccessiveHalving(align, list(starts), searcher if len(skipped) < len(starts) else None, skipped, piloted)


def _winner(search: SuccessiveHalving, source: str) -> Winner:
    """Return what the final training goes on from. It notes divergence, so that the source's report can say so."""
    trial = search.winner(source)
    if trial is None or not search.candidates[trial].trains:
        return Trial(START_ALONE, diverged=search.all_diverged(source))
    return trial if search.results(trial, source) else Trial(search.candidates[trial])


def pilot_count(source_count: int, align: Align) -> int:
    """Return how many of the largest sources go first. With few sources there is little to save, so all do."""
    return PILOT_DOMAINS if align.method == "auto" and source_count > 2 * PILOT_DOMAINS else source_count


def _choose_ranking(reports: Sequence[DomainReport]) -> Ranking:
    """Return the ranking that labels clearly favour.

    If they favour neither, CSLS is for rows that have counterparts in the target, since hubs would crowd those out.
    """
    gains = [report.csls_gain for report in reports if report.csls_gain]
    total_gain = sum(gain for gain, _ in gains)
    total_error = math.hypot(*(error for _, error in gains))
    if abs(total_gain) > max(SIGNIFICANT_Z * total_error, LEAST_CSLS_GAIN * len(gains)):
        return "csls" if total_gain > 0 else "cosine"
    return "csls" if all(report.paired for report in reports) else "cosine"
