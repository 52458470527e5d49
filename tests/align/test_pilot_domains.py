"""With seven or more sources, the others are spared a search that was in vain for all of the three largest.

The decisions are the fit plan's, which `fit` and the pipeline share. The searches take seconds for each source, so here
their outcomes are given.
"""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

import ucan_dist
from ucan_dist.align.training.objective import RungResult
from ucan_dist.align.training.pair_fitter import FittedStarts, PairFitter
from ucan_dist.align.training.plan import StartSummary, run_fit_plan
from ucan_dist.config import Align

pytestmark = pytest.mark.usefixtures("quick_probes")


@pytest.mark.parametrize(
    ("source_count", "failing", "searched_count"),
    [(7, {"s1", "s2", "s3"}, 3), (7, {"s1", "s3"}, 7), (6, {"s1", "s2", "s3"}, 6)],
    ids=["the search fails on every pilot", "it succeeds on one pilot", "there are too few sources for pilots"],
)
def test_the_pilots_decide_whether_the_other_sources_are_searched(monkeypatch, source_count, failing, searched_count):
    searched, fit_starts = [], PairFitter.fit_starts

    def fit_starts_with_given_outcomes(fitter, search_rotations):
        searched.extend(fitter.sources if search_rotations else ())
        starts = fit_starts(fitter, search_rotations=False)
        outcomes = {name: replace(start, searched_in_vain=name in failing) for name, start in starts.sources.items()}
        return FittedStarts(starts.target_map, outcomes)

    monkeypatch.setattr(PairFitter, "fit_starts", fit_starts_with_given_outcomes)
    names = [f"s{number}" for number in range(source_count + 1)]  # The first is the largest, and so the target.
    domains = np.repeat(names, range(60, 60 - len(names), -1))
    alignment = ucan_dist.fit(np.random.default_rng(0).normal(size=(len(domains), 8)), domains, steps=0)
    assert sorted(alignment.domains) == names
    assert sorted(searched) == names[1 : 1 + searched_count]


class GivenTrials:
    """An executor under which training beats the start for the sources in `helped`. Only "b" has another start."""

    def __init__(self, helped):
        self.helped, self.searched = helped, set()

    def stage(self, name):
        return contextlib.nullcontext()

    def fit_starts(self, sources, search_rotations):
        return {
            name: StartSummary(
                False, name != "unlabelled", "centre" if name == "b" else "anchored", 900 if name == "small" else 2_000
            )
            for name in sources
        }

    def run_search(self, search):
        while due := search.first_due(search.domains[::-1]):  # The pilots get no priority from this order.
            trial, _, (name, *_) = due
            self.searched.add(name)
            objective = float(search.candidates[trial].trains == (name in self.helped))
            search.record(trial, {name: RungResult(step=1, objective=objective)})

    def train_winners(self, winners):
        self.trained = {name for name, winner in winners.items() if isinstance(winner, int)}
        return None, {}


ALIKE = [f"a{number}" for number in range(7)]


@pytest.mark.parametrize(
    ("settings", "helped", "searched"),
    [
        ({}, {"b", "small"}, {*ALIKE[:3], "b", "small"}),
        ({}, {"a2", "a6"}, {*ALIKE, "b", "small"}),
        ({"beta": 0.5}, {"a6"}, {*ALIKE, "b", "small"}),
        ({"max_domain_auc": 0.7}, {"a6"}, {*ALIKE, "b", "small"}),
    ],
    ids=["every pilot keeps its start", "one pilot trains", "the user sets a value", "the user sets a bound"],
)
def test_the_pilots_decide_whether_training_is_tried_for_sources_like_them(settings, helped, searched):
    executor = GivenTrials(helped)
    search = run_fit_plan(executor, [*ALIKE, "b", "unlabelled", "small"], Align(**settings), None).search
    assert search.is_finished
    assert (executor.searched, executor.trained) == (searched, helped)
    assert search.skipped == set(search.domains) - searched
    assert ("skipped for 4, since training did not help their pilots" in search.describe()) == ("a6" not in searched)
