"""The top k by log weight plus inner product, against scoring every row."""

import numpy as np
import pyarrow as pa
import pytest
from built_shards import clustered, open_shard

from ucan_dist.index import popularity
from ucan_dist.index.blended import search_blended

ROWS = 12_000
WEIGHTS = {
    "long tail": lambda rng: rng.pareto(1, ROWS),
    "equal": lambda rng: np.ones(ROWS),
    "counts": lambda rng: rng.poisson(2, ROWS).astype(float),
}


def weighted_shard(folder, vectors, weights, exact, gone=()):
    rows = np.arange(ROWS)
    columns = {"zip": rows % 1000, "odd": rows % 2, "n": pa.array(weights, mask=weights == 0)}
    return open_shard(folder, "s", vectors, vectors[:256], columns, gone, exact_rows=ROWS * exact)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_an_exact_shard_gives_the_exact_top_k(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(popularity, "HEAD_ROWS", ROWS // 8)
    rng = np.random.default_rng(1)
    vectors, weights, numbers = clustered(rng, ROWS), WEIGHTS[kind](rng), np.arange(ROWS)
    shard = weighted_shard(tmp_path, vectors, weights, exact=True, gone=[(100, 900)])
    queries = (clustered(rng, 12) * np.repeat([0, 0.5, 3, 30], 3)[:, None]).astype(np.float32)
    every = queries @ vectors.T + np.log(weights + np.exp(-30))
    for where, passing in (({}, True), ({"odd": 1}, numbers % 2 == 1), ({"zip": 7}, numbers % 1000 == 7)):
        allowed = passing & ((numbers < 100) | (numbers >= 900))
        for k in (1, 15, 700):
            scores, rows = search_blended(shard, queries, k, where, "n")
            np.testing.assert_allclose(scores, -np.sort(-every[:, allowed])[:, :k], atol=1e-4)
            np.testing.assert_allclose(scores, np.take_along_axis(every, rows, 1), atol=1e-4)
            assert allowed[rows].all()
            assert all(len(set(hits)) == len(hits) for hits in rows)
    assert search_blended(shard, queries, 5, {"zip": -1}, "n")[1].shape == (12, 0)


@pytest.mark.parametrize("kind", ["long tail", "equal"])
def test_a_large_shard_keeps_its_recall_and_scores_few_rows(tmp_path, kind):
    rng = np.random.default_rng(2)
    vectors, weights = clustered(rng, ROWS), WEIGHTS[kind](rng)
    shard, queries = weighted_shard(tmp_path, vectors, weights, exact=False), 2 * clustered(rng, 50)
    read, decode = [], shard.vectors
    shard.vectors = lambda rows: (read.append(len(rows)), decode(rows))[1]
    rows = search_blended(shard, queries, 15, {}, "n")[1]
    truth = np.argsort(-(queries @ vectors.T + np.log(weights)), axis=1)[:, :15]
    assert (rows[:, :, None] == truth[:, None]).any(2).mean() > 0.95
    assert sum(read) < ROWS / 5
