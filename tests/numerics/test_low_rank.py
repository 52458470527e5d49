"""Matrices held as a scale plus a low-rank term, and the routines that work in their span, against dense ones."""

import itertools

import numpy as np
import pytest
import torch
from made_up import tensor
from narrow_limits import lower_the_limits

from ucan_dist.numerics.linalg import Spectrum, nearest_rotation
from ucan_dist.numerics.low_rank import LowRank, dense, identity, inner_product, is_identity
from ucan_dist.numerics.principal import gram_matrix, principal_axes, spectrum_of
from ucan_dist.numerics.procrustes import polar_factor
from ucan_dist.numerics.ridge import Ridge
from ucan_dist.numerics.span import cross_product, in_span, stack, unstack


def drawn(*shape, seed=0):
    return tensor(np.random.default_rng([seed, *shape]).normal(size=shape))


def low_rank(rows, columns, scale, rank=3):
    return LowRank(scale and tensor([scale]), drawn(rows, rank) / 3, drawn(rank, columns) / 3)


def assert_same(found, expected, tolerance=1e-4):
    torch.testing.assert_close(dense(found), dense(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("widths", [(20, 20, 20), (12, 20, 16), (20, 12, 16)])
def test_the_operators_give_what_those_of_tensors_give(widths):
    for first_scale, second_scale in itertools.product([None, 0.7], [None, -2.0]):
        first, second = low_rank(*widths[:2], first_scale), low_rank(*widths[1:], second_scale, rank=2)
        other, rows = low_rank(*widths[:2], second_scale, rank=5), drawn(7, widths[0])
        assert_same(first @ second, dense(first) @ dense(second))
        assert_same(first @ dense(second), dense(first) @ dense(second))
        assert_same(rows @ first, rows @ dense(first))
        assert_same(rows[0] @ first, rows[0] @ dense(first))
        assert_same((2 * first + other).mT, (2 * dense(first) + dense(other)).mT)
        assert_same(inner_product(first, other), (dense(first) * dense(other)).sum())
        stacked = stack([first, other])
        assert_same(rows @ stacked, rows @ torch.stack([dense(first), dense(other)]))
        assert_same(unstack(stacked)[0], first)


def test_a_rotation_found_in_the_span_is_that_of_the_whole_matrix():
    matrices = stack([low_rank(40, 40, 0.3), low_rank(40, 40, 1.5, rank=6)])
    found = in_span(nearest_rotation, matrices)
    assert found.rank == 12
    assert_same(found, nearest_rotation(dense(matrices)))
    assert_same(polar_factor(low_rank(40, 40, 0.3)), polar_factor(dense(low_rank(40, 40, 0.3))))


@pytest.mark.parametrize("shape", [(40, 40), (30, 40), (40, 30)])
def test_a_polar_factor_is_orthonormal_even_where_the_matrix_is_singular(shape):
    singular_values = torch.linalg.svdvals(dense(polar_factor(low_rank(*shape, None))))
    assert_same(singular_values, torch.ones_like(singular_values))


def test_the_powers_of_a_covariance_of_few_rows_are_exact(monkeypatch):
    lower_the_limits(monkeypatch)
    rows = drawn(30, 100).repeat(2, 1)  # Half of the axes have no variance.
    found, expected = spectrum_of(gram_matrix(rows), 0.1), Spectrum(rows.T @ rows, 0.1)
    assert isinstance(found.power(1), LowRank)
    assert_same(found.trace[0], expected.trace)
    for exponent in (0.5, -0.5):
        assert_same(found.power(exponent), expected.power(exponent))


def test_leading_directions_stand_in_for_all_where_the_rest_is_noise(monkeypatch):
    lower_the_limits(monkeypatch)
    rows = drawn(256, 10) @ drawn(10, 100) + 0.1 * drawn(256, 100)
    squares, axes = principal_axes(rows)
    assert axes.shape == (100, 32)
    assert_same(squares[:10], torch.linalg.svdvals(rows)[:10].square(), 1e-3)
    gram, right_sides = rows.T @ rows, drawn(100, 4)
    expected = torch.linalg.solve(gram / gram.diagonal().mean() + 0.1 * dense(identity(100, rows.device)), right_sides)
    assert (Ridge(rows).solve(right_sides, 0.1) - expected).norm() < 0.02 * expected.norm()
    product = cross_product(rows, rows.flip(1))
    assert product.rank == 32
    assert (dense(product) - gram.flip(1)).norm() < 0.01 * gram.norm()


@pytest.mark.parametrize("width", [8, 600])
def test_only_the_identity_is_taken_for_it(width):
    device = tensor([]).device
    assert is_identity(identity(width, device))
    assert not is_identity(identity(width, device) * 2)
    assert not is_identity(identity(width, device, width + 1))
