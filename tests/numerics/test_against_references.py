"""Nearest neighbours, k-means and linear algebra, against plain NumPy and SciPy."""

import numpy as np
import pytest
import torch
from made_up import tensor, unit
from scipy.linalg import polar

from ucan_dist.numerics.kmeans import assign
from ucan_dist.numerics.linalg import Spectrum, gaussian_transport, nearest_rotation
from ucan_dist.numerics.neighbours import hub_penalty, nearest, nearest_scores


@pytest.mark.parametrize(("rows", "k"), [(5, 10), (200, 1), (1003, 10), (4099, 3)])
def test_nearest_equals_a_full_sort(rows, k):
    rng = np.random.default_rng(rows)
    queries, gallery, penalty = rng.normal(size=(700, 6)), rng.normal(size=(rows, 6)), rng.normal(size=rows)
    scores, _ = nearest(tensor(queries), tensor(gallery), k, tensor(penalty))
    np.testing.assert_allclose(scores.cpu(), -np.sort(penalty - queries @ gallery.T)[:, :k], atol=1e-5)


@pytest.mark.parametrize("k", [1, 10, 250])
def test_nearest_finds_distinct_rows_among_ties_and_beside_a_query_that_is_nan(k):
    """Small whole numbers make many ties and exact products. The product is large enough for oneDNN."""
    rng = np.random.default_rng(k)
    queries, gallery = rng.integers(-2, 3, (600, 64)).astype(float), rng.integers(-2, 3, (1_000, 64))
    queries[0], queries[1] = np.nan, 0
    scores, indices = (result.cpu().numpy() for result in nearest(tensor(queries), tensor(gallery), k))
    np.testing.assert_array_equal(scores, -np.sort(-queries @ gallery.T)[:, :k])
    np.testing.assert_array_equal(scores, np.take_along_axis(queries @ gallery.T, indices, 1))
    assert np.diff(np.sort(indices)).all()


def test_nearest_scores_are_the_maxima_along_both_axes():
    first, second = (tensor(np.random.default_rng(rows).normal(size=(rows, 6))) for rows in (700, 4_000))
    torch.testing.assert_close(nearest_scores(first, second), ((first @ second.T).amax(1), (first @ second.T).amax(0)))


def test_assign_finds_the_nearest_centre():
    rng = np.random.default_rng(0)
    rows, centres = unit(rng.normal(size=(3000, 24))), unit(rng.normal(size=(300, 24)))
    cosines = rows @ centres.T
    assert (cosines.max(1) - cosines[np.arange(3000), assign(tensor(rows), tensor(centres)).cpu()]).max() < 0.01


def test_nearest_rotation_is_the_same_by_svd_as_by_iteration_even_in_weak_directions(monkeypatch):
    matrices = tensor(np.random.default_rng(0).normal(size=(2, 40, 40)) * np.logspace(0, -5, 40))
    iterated = nearest_rotation(matrices)
    monkeypatch.setattr("ucan_dist.numerics.linalg._MOST_ITERATED_SIZE", 0)
    np.testing.assert_allclose(nearest_rotation(matrices).cpu(), iterated.cpu(), atol=0.01)


def test_nearest_rotation_equals_the_polar_factor():
    matrices = np.random.default_rng(0).normal(size=(5, 32, 32))
    np.testing.assert_allclose(nearest_rotation(tensor(matrices), 14).cpu(), [polar(m)[0] for m in matrices], atol=2e-3)


def test_transport_gives_one_covariance_the_other():
    source, target = (tensor(np.cov(rows)) for rows in np.random.default_rng(0).normal(size=(2, 6, 20)))
    matrix = gaussian_transport(Spectrum(source), Spectrum(target))
    torch.testing.assert_close(matrix.T @ source @ matrix, target, atol=1e-4, rtol=0)
    torch.testing.assert_close(matrix, matrix.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("num_queries", [3, 12, 500])
def test_hub_penalties_in_bfloat16_are_half_the_mean_of_the_ten_best_scores(num_queries):
    rows, queries = (
        torch.randn(300 + num_queries, 8, generator=torch.Generator().manual_seed(0)).bfloat16().tensor_split([300])
    )
    best = (rows @ queries.T).topk(min(10, num_queries)).values
    torch.testing.assert_close(hub_penalty(rows, queries), best.float().mean(1) / 2)
