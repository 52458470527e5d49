"""The search over hyperparameters, by synchronous successive halving. Each domain drops its own poor trials.

A *trial* is one candidate set of hyperparameters, and a *rung* is a training step at which trials are compared. A
domain decides only once all its trials have reached a rung, so the result does not depend on the order in which they
finish. This module trains nothing. `fit` asks it what is due in a loop, and the pipeline in a Ray Tune scheduler.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ucan_dist.align.training.hyperparams import Hyperparams, candidates_to_search
from ucan_dist.align.training.objective import RungResult
from ucan_dist.align.training.searchers import Proposals, Searcher
from ucan_dist.config import Align
from ucan_dist.errors import counted

SEARCH_SHARE = 0.4
"""The share of the training steps after which the winner is picked. More would pick better, and cost every trial."""
REDUCTION_FACTOR = 3
"""Each rung keeps a third of the trials and trains them three times as long, as is usual in successive halving."""
PILOT_DOMAINS = 3
"""This many of the largest sources go first, and the rest skip the slow work that was in vain for them all."""
FINALISTS = 4
"""This many trials or fewer go to the last rung together, so a short list of alphas needs one rung."""


@dataclass(frozen=True)
class Schedule:
    """The size of each domain's search, which follows from the settings alone."""

    trials: int
    rung_sizes: list[int]
    """How many trials are scored at each rung. A single trial needs no rung."""
    rung_steps: list[int]

    @classmethod
    def of(cls, align: Align) -> "Schedule":
        candidates = candidates_to_search(align)
        sizes = [len(candidates)] if len(candidates) > 1 else []
        while align.scheduler == "halving" and sizes and sizes[-1] > FINALISTS:
            sizes.append(math.ceil(sizes[-1] / REDUCTION_FACTOR))
        last_step = SEARCH_SHARE * max(candidate.steps for candidate in candidates)
        steps = [max(1, int(last_step / REDUCTION_FACTOR**later)) for later in reversed(range(len(sizes)))]
        return cls(len(candidates), sizes, steps)

    def describe(self, domain_count: int) -> str:
        """Return the counts in the words that both the dry run and the run use."""
        domains = "1 domain" if domain_count == 1 else f"each of {domain_count:,} domains"
        rungs = f"in {counted(len(self.rung_steps), 'rung')}" if self.rung_steps else "so nothing to search"
        return f"{counted(self.trials, 'trial')} for {domains}, {rungs}"


class SuccessiveHalving:
    """The state of a search. A trial is named by its position in `candidates`.

    With an adaptive `searcher`, the first rung takes its trials in waves, and the later rungs are as without one.

    The `skipped` domains keep their start without a trial. In each list in `piloted`, the first PILOT_DOMAINS are the
    pilots, and the rest wait for them. Those are skipped too if every pilot keeps its start.
    """

    def __init__(
        self,
        align: Align,
        domains: Sequence[str],
        searcher: Searcher | None = None,
        skipped: Collection[str] = (),
        piloted: Sequence[Sequence[str]] = (),
    ) -> None:
        self.schedule, self.domains = Schedule.of(align), list(domains)
        self._proposals = Proposals(align, searcher)
        self._results: dict[str, dict[int, list[RungResult]]] = {domain: defaultdict(list) for domain in domains}
        self._surviving = {domain: set(range(self.schedule.trials)) for domain in domains}
        self._rungs = dict.fromkeys(domains, 0)
        """The rung that each domain is at. It is past the last one once the domain has its winner."""
        self._due: list[set[str]] = [set() for _ in range(self.schedule.trials)]
        """For each trial, the domains that wait for its next result."""
        self._waiting = {tuple(alike[:PILOT_DOMAINS]): alike[PILOT_DOMAINS:] for alike in piloted}
        self.skipped: set[str] = set()
        self._skip(skipped)
        waiting = [domain for followers in self._waiting.values() for domain in followers]
        not_first = {*skipped, *waiting}
        self.rounds = [[domain for domain in domains if domain not in not_first], waiting]
        """The domains that are searched from the beginning, and those that wait for their pilots."""
        self._begin(self.rounds[0])

    @property
    def candidates(self) -> Sequence[Hyperparams]:
        """The hyperparameters of the trials that have been proposed so far."""
        return self._proposals.candidates

    @property
    def is_finished(self) -> bool:
        return not any(self._due)

    def due(self, trial: int, domains: Collection[str]) -> tuple[int, list[str]] | None:
        """Return the rung that a trial should reach next, and for which of `domains`. None means that none waits."""
        if self._due[trial].isdisjoint(domains):
            return None
        waiting = [domain for domain in domains if domain in self._due[trial]]
        rung = min(self._rungs[domain] for domain in waiting)
        return rung, [domain for domain in waiting if self._rungs[domain] == rung]

    def first_due(self, domains: Collection[str]) -> tuple[int, int, list[str]] | None:
        """Return the first trial for which any of `domains` waits, followed by what `due` gives for it."""
        return next(((trial, *due) for trial in range(len(self.candidates)) if (due := self.due(trial, domains))), None)

    def record(self, trial: int, results: Mapping[str, RungResult]) -> None:
        """Take a trial's results for domains that were due, and make every decision that they complete."""
        for domain, result in results.items():
            self._due[trial].remove(domain)
            self._results[domain][trial].append(result)
            if not any(domain in self._due[other] for other in self._surviving[domain]):
                self._promote(domain)
        self._follow_pilots()
        proposed = range(len(self.candidates))
        if len(proposed) < self.schedule.trials and not any(self._due[trial] for trial in proposed):
            first_rung = [[self._results[domain][trial][0] for domain in self.rounds[0]] for trial in proposed]
            self._proposals.add_wave([statistics.fmean(result.objective for result in row) for row in first_rung])

    def survives(self, trial: int, domain: str) -> bool:
        """Return whether the trial is the domain's winner, or may yet become it."""
        return trial in self._surviving[domain]

    def may_go_on(self, trial: int, domain: str) -> bool:
        """Return whether the search may yet ask for another of the trial's results for the domain."""
        reached = len(self._results[domain][trial])
        return domain not in self.skipped and self.survives(trial, domain) and reached < len(self.schedule.rung_steps)

    def results(self, trial: int, domain: str) -> Sequence[RungResult]:
        """Return the trial's result for the domain at each rung that it has reached."""
        return self._results[domain][trial]

    def winner(self, domain: str) -> int | None:
        """Return the domain's best trial once its search has ended, or None if no trial may be used."""
        return next(iter(self._surviving[domain]), None)

    def all_diverged(self, domain: str) -> bool:
        """Return whether there are trials that train, and all of them have diverged for the domain."""
        trained = [self.results(trial, domain) for trial, candidate in enumerate(self.candidates) if candidate.trains]
        return bool(trained) and all(results and results[-1].fault == "diverged" for results in trained)

    def describe(self) -> str:
        """Return the size of the search, and why any domains were spared it."""
        counts = self.schedule.describe(len(self.domains))
        by_pilots = len(self.skipped.intersection(self.rounds[1]))
        if unlabelled := len(self.skipped) - by_pilots:
            which = "" if unlabelled == len(self.domains) else f" for {unlabelled:,}"
            counts += f"; skipped{which}, since no labels could show a gain from training"
        return counts + f"; skipped for {by_pilots:,}, since training did not help their pilots" * bool(by_pilots)

    def _begin(self, domains: Collection[str]) -> None:
        for due in self._due if self.schedule.rung_steps else ():
            due.update(domains)

    def _skip(self, domains: Collection[str]) -> None:
        untrained = {trial for trial, candidate in enumerate(self.candidates) if not candidate.trains}
        self._surviving |= dict.fromkeys(domains, untrained)
        self.skipped.update(domains)

    def _follow_pilots(self) -> None:
        """Begin or skip the search of the domains whose pilots have all finished theirs."""
        for pilots in [pilots for pilots in self._waiting if all(due.isdisjoint(pilots) for due in self._due)]:
            trains = any(trial is not None and self.candidates[trial].trains for trial in map(self.winner, pilots))
            (self._begin if trains else self._skip)(self._waiting.pop(pilots))

    def _promote(self, domain: str) -> None:
        """Keep the trials with the highest objective for the next rung. Of equal ones, the earlier goes first."""
        latest = {trial: self._results[domain][trial][-1] for trial in sorted(self._surviving[domain])}
        usable = [trial for trial, result in latest.items() if not result.fault]
        ranked = sorted(usable, key=lambda trial: -latest[trial].objective)
        rung = self._rungs[domain] = self._rungs[domain] + 1
        is_over = rung == len(self.schedule.rung_sizes)
        self._surviving[domain] = set(ranked[: 1 if is_over else self.schedule.rung_sizes[rung]])
        if not is_over:
            for trial in self._surviving[domain]:
                self._due[trial].add(domain)
