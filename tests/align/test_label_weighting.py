"""Weighting the label directions, and the bound on the domain's AUC that gives part of it up."""

import numpy as np
import pytest
import torch
from made_up import cities, precision, samples, tensor

import ucan_dist
from ucan_dist.align.training.pair_fitter import PairFitter
from ucan_dist.config import Align
from ucan_dist.numerics.ridge import Ridge, fewest_rows
from ucan_dist.report.bound import describe_sources

pytestmark = pytest.mark.usefixtures("quick_probes", "quick_rotation_search")


def faint_labels(classes, sizes, seed=0):
    """Return vectors whose labels lie in 8 quiet directions beside 8 loud ones, with their domains and labels."""
    rng = np.random.default_rng(seed)
    labels, domains = rng.integers(classes, size=sum(sizes.values())), np.repeat(list(sizes), list(sizes.values()))
    quiet = 0.4 * rng.normal(size=(classes, 8))[labels] + 0.2 * rng.normal(size=(len(labels), 8))
    vectors = np.hstack([quiet, 1.5 * rng.normal(size=(len(labels), 8))])
    for name in sizes:
        vectors[domains == name] += rng.normal(size=16)
    return vectors, domains, labels


@pytest.mark.parametrize(("classes", "labelled"), [(8, 1), (8, 0.1), (150, 1)])
def test_weighting_finds_faint_labels_in_rows_that_the_fit_never_saw(classes, labelled):
    vectors, domains, labels = faint_labels(classes, {"t": 4_000, "s": 2_400})
    given = np.where(np.random.default_rng(1).random(len(labels)) < labelled, labels, None)

    def unseen_precision(**settings):
        alignment = ucan_dist.fit(vectors[::2], domains[::2], {"c": given[::2]}, steps=0, **settings)
        return precision(alignment.transform(vectors[1::2], domains[1::2]), domains[1::2], labels[1::2], "s", "t")

    assert unseen_precision() > 1.25 * unseen_precision(label_weight=0)


def test_the_target_is_weighted_too_unless_that_is_turned_off():
    vectors, domains, labels = faint_labels(8, {"t": 900, "s": 300})
    target, source = samples(vectors, domains, {"c": labels})

    def target_precision(**settings):
        aligned = PairFitter([source], target, Align(**settings)).fit_starts().target_map(target.rows).cpu().numpy()
        halves = np.resize(["a", "b"], len(aligned))
        return precision(aligned, halves, target.host_labels[:, 0], "a", "b")

    plain = target_precision(label_weight=0)
    assert target_precision() > plain + 0.05
    assert target_precision(start="centre") == plain


def test_a_sources_start_and_the_targets_map_do_not_depend_on_the_other_sources():
    vectors, domains, labels = faint_labels(8, {"t": 900, "a": 500, "b": 300})
    target, *sources = samples(vectors, domains, {"c": labels})
    together, alone = (PairFitter(group, target, Align()).fit_starts() for group in (sources, sources[1:]))
    assert alone.sources["b"].label_weight
    torch.testing.assert_close(together.target_map(target.rows), alone.target_map(target.rows))
    mapped = [starts.sources["b"].final(sources[1].rows) for starts in (together, alone)]
    torch.testing.assert_close(*mapped, atol=1e-4, rtol=0)


def test_labels_that_search_already_finds_are_not_weighted():
    rng = np.random.default_rng(0)
    labels, domains = rng.integers(3, size=1_200), np.repeat(["t", "s"], [700, 500])
    vectors = 6 * np.eye(12)[labels] + rng.normal(size=(1_200, 12)) * 0.5
    report = ucan_dist.fit(vectors, domains, {"c": labels}, steps=0).domains["s"]
    assert report.label_weight is None
    assert report.after.neighbours > 0.85


@pytest.mark.parametrize("rows", [5, 40])
def test_ridge_in_the_span_of_the_rows_equals_the_plain_solution(rows):
    rng = np.random.default_rng(0)
    matrix, right_sides = rng.normal(size=(rows, 12)), rng.normal(size=(12, 3))
    gram = matrix.T @ matrix
    wanted = np.linalg.solve(gram / gram.diagonal().mean() + 0.3 * np.eye(12), right_sides)
    found = Ridge(fewest_rows(tensor(matrix))).solve(tensor(right_sides), 0.3)
    np.testing.assert_allclose(found.cpu(), wanted, atol=1e-3)


def test_a_bound_hides_the_domain_and_the_report_says_what_that_cost(monkeypatch):
    monkeypatch.setattr("ucan_dist.evaluate.probes.STEPS", 150)
    vectors, domains, labels = cities({"t": 1_500, "s": 1_200}, 24)

    def fit(**settings):
        return ucan_dist.fit(vectors, domains, {"c": labels}, hidden=64, batch=128, **settings).domains["s"]

    free, bounded, lax = fit(steps=0), fit(max_domain_auc=0.7, steps=250), fit(max_domain_auc=1, steps=5)
    assert bounded.after.nonlinear_auc < 0.8 < 0.9 < free.after.nonlinear_auc
    assert (free.bound, bounded.bound.without) == (None, free.after)
    said = " ".join(describe_sources({"s": bounded}))
    assert f"neighbours kept from {free.after.neighbours:.3f} to {bounded.after.neighbours:.3f}" in said
    assert ("not met for" in said) == (bounded.after.nonlinear_auc > 0.7)
    assert lax.after == free.after
    assert "cost nothing" in describe_sources({"s": lax})[-1]
