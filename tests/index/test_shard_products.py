"""The shortcuts in a shard's large matrix products, against the plain computation."""

import numpy as np
import pytest
import torch
from built_shards import clustered

from ucan_dist.index import hubs
from ucan_dist.index.exact import ExactSearch, search_exactly
from ucan_dist.index.products import partition_rows, run_here
from ucan_dist.numerics.ordering import argmax


@pytest.mark.parametrize("spread", [0.5, 0.003])
def test_exact_search_is_exact_even_where_rough_scores_cannot_tell_the_rows_apart(spread):
    rng = np.random.default_rng(0)
    rows, mask = clustered(rng, 20_005, spread=spread), rng.random(20_005) < 0.6
    queries = np.concatenate([clustered(rng, 40, spread=0.3), rows[-3:]])
    searches = [ExactSearch(queries, None), ExactSearch(-queries[:5], None), ExactSearch(queries, mask)]
    for (asked, allowed), (scores, found) in zip(searches, search_exactly(rows, searches, 5, run_here), strict=True):
        every_score = np.where(True if allowed is None else allowed, asked @ rows.T, -2)
        np.testing.assert_allclose(scores, -np.sort(-every_score)[:, :5], atol=1e-6)
        np.testing.assert_allclose(scores, np.take_along_axis(every_score, found.numpy(), 1), atol=1e-6)


@pytest.mark.parametrize(("spread", "uses_shortlists"), [(0.4, True), (100, False)])
def test_hub_penalties_come_from_shortlists_only_where_those_are_accurate(monkeypatch, spread, uses_shortlists):
    rng = np.random.default_rng(0)
    rows, queries = clustered(rng, 3000, 64, spread), clustered(rng, 1000, 64, spread)
    monkeypatch.delattr(hubs, "_against_all" if uses_shortlists else "_against_shortlists")
    penalties = hubs.hub_penalties(rows, queries, partition_rows(rows, 48, run_here), run_here)
    exact = np.sort(rows @ queries.T)[:, -10:].mean(1) / 2
    assert np.abs(penalties - exact).max() < 0.003


@pytest.mark.parametrize("shift", [0, -10])
def test_the_argmax_of_bfloat16_scores_is_torchs_whatever_their_signs(shift):
    scores = (torch.randn(200, 7, generator=torch.Generator().manual_seed(0)) + shift).bfloat16()
    assert torch.equal(argmax(scores), scores.argmax(1))
