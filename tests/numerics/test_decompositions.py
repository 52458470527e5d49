"""Decompositions of matrices on which LAPACK's float32 routines give up."""

import pytest
import torch

from ucan_dist.device import seeded
from ucan_dist.numerics.decompositions import eigh, pseudo_inverse, svd


@pytest.mark.parametrize("seed", range(12))
def test_the_gram_matrix_of_rows_that_are_mostly_zero_is_decomposed(seed):
    rng = seeded(seed)
    rows = torch.randn(300, 64, generator=rng) * (torch.randperm(300, generator=rng) < 12 + 10 * seed)[:, None]
    values, vectors = eigh(gram := rows @ rows.T)
    torch.testing.assert_close(vectors * values @ vectors.T, gram, atol=1e-3, rtol=0)
    torch.testing.assert_close(vectors.T @ vectors, torch.eye(300), atol=1e-4, rtol=0)


def test_what_does_not_converge_in_float32_is_done_again_in_float64(monkeypatch):
    def only_in_float64(decompose):
        def attempt(matrices, **options):
            if matrices.dtype == torch.float32:
                raise torch.linalg.LinAlgError("The algorithm failed to converge.")
            return decompose(matrices, **options)

        return attempt

    matrices = torch.randn(2, 9, 3, generator=seeded(0)) @ torch.randn(3, 6, generator=seeded(1))
    inverse = torch.linalg.pinv(matrices)
    for name in ("svd", "pinv"):
        monkeypatch.setattr(torch.linalg, name, only_in_float64(getattr(torch.linalg, name)))
    left, values, right = svd(matrices)
    torch.testing.assert_close(left * values[:, None] @ right, matrices)
    torch.testing.assert_close(pseudo_inverse(matrices), inverse)
