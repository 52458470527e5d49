"""Recall against exact search, for the queries and filters that a fixed number of lists serves badly."""

import math

import faiss
import numpy as np
import pytest
from built_shards import open_shard, recall

from ucan_dist.data.arrays import unit_rows
from ucan_dist.index import scans, searcher
from ucan_dist.index.blended import search_blended
from ucan_dist.index.search import OpenShard
from ucan_dist.index.shard import Shard

ROWS, DIMENSION, KINDS, TARGET = 24_000, 32, 40, 0.95
CENTRES = np.random.default_rng(0).normal(size=(KINDS, DIMENSION))


def rows_of(kinds, seed, spread=0.8):
    noise = spread * np.random.default_rng(seed).normal(size=(len(kinds), DIMENSION))
    return unit_rows((CENTRES[kinds] + noise).astype(np.float32))


KIND = np.arange(ROWS) * KINDS // ROWS
VECTORS = rows_of(KIND, 1)
OTHER_DOMAINS = rows_of(np.arange(1000) % KINDS, 2)
QUERIES = rows_of(np.arange(300) % (KINDS // 2), 3)  # These are all of the first half of the kinds.
FILTERS = {
    "the other kinds": KIND >= KINDS // 2,
    "a few other kinds": KIND >= KINDS - 5,
    "other kinds, and strays everywhere": (KIND >= KINDS - 4) | (np.arange(ROWS) % 50 == 0),
    "the far side": (toward := VECTORS @ QUERIES.mean(0)) < np.quantile(toward, 0.25),
    "outliers": (cosines := (VECTORS * unit_rows(CENTRES)[KIND]).sum(1)) < np.quantile(cosines, 0.12),
    "scattered": np.arange(ROWS) % 7 == 0,
    "every other row": np.arange(ROWS) % 2 == 0,
    "a cut through every kind": VECTORS[:, 0]
    > np.array([np.median(VECTORS[kind == KIND, 0]) for kind in range(KINDS)])[KIND],
}
WEIGHTS = np.random.default_rng(4).uniform(1, 1.2, ROWS)


@pytest.fixture(scope="module", params=["cosine", "csls", "stored without tuning"])
def shard(request, tmp_path_factory):
    folder, columns = tmp_path_factory.mktemp("shard"), FILTERS | {"weight": WEIGHTS}
    shard = open_shard(folder, "s", VECTORS, OTHER_DOMAINS, columns, csls=request.param == "csls")
    assert shard.shard.factory.startswith("IVF")
    if request.param.startswith("stored"):  # The effort is as a few rows of another domain once set it.
        record = Shard(name="s", rows=ROWS, factory=shard.shard.factory, effort=1, recall=1)
        return OpenShard(record, shard.locate)
    return shard


def ranked(shard, queries, penalised=True):
    """Return the queries as the shard takes them, and the exact score of every row for each."""
    extra = shard.searcher.index.d - DIMENSION
    padded, scores = np.pad(queries, [(0, 0), (0, extra)]), queries @ VECTORS.T
    if extra and penalised:
        padded[:, DIMENSION] = -1
        scores -= shard.vectors(np.arange(ROWS))[:, DIMENSION]
    return padded, scores


@pytest.mark.parametrize("name", FILTERS)
def test_recall_holds_under_any_filter(shard, name):
    queries, scores = ranked(shard, QUERIES)
    found = shard.search(queries, 10, {name: True})[1]
    assert FILTERS[name].sum() > 2048  # Fewer rows would all be scored.
    assert FILTERS[name][found].all()
    assert recall(found, np.where(FILTERS[name], scores, -9)) >= TARGET


def test_recall_holds_when_the_rows_near_the_queries_are_deleted(shard):
    masked = OpenShard(shard.shard.model_copy(update={"gone": [(0, ROWS // 5)]}), shard.locate)
    queries, scores = ranked(shard, rows_of(np.arange(300) % (KINDS // 5), 5))
    scores[:, : ROWS // 5] = -9
    assert recall(masked.search(queries, 10, {})[1], scores) >= TARGET


@pytest.mark.parametrize("every", [100, 5])
def test_scattered_deletions_keep_the_recall_and_leave_most_queries_unwidened(shard, every, monkeypatch):
    gone = [(row, row + 1) for row in range(0, ROWS, every)]
    masked = OpenShard(shard.shard.model_copy(update={"gone": gone}), shard.locate)
    widened, widen = [], masked.searcher._search_widening
    monkeypatch.setattr(
        masked.searcher, "_search_widening", lambda asked, *rest: (widened.extend(asked), widen(asked, *rest))[1]
    )
    queries, scores = ranked(shard, QUERIES)
    scores[:, ::every] = -9
    found = masked.search(queries, 10, {})[1]
    assert (found % every).all()
    assert recall(found, scores) >= TARGET
    assert (len(widened) < len(queries) / 2) == (shard.shard.usual_score is not None)


@pytest.mark.parametrize(("k", "count"), [(1, 1000), (10, 300), (40, 100), (1500, 20)])
def test_recall_holds_for_any_k(shard, k, count):
    queries, scores = ranked(shard, rows_of(np.arange(count) % KINDS, 6))
    assert recall(shard.search(queries, k, {})[1], scores) >= TARGET


def test_recall_holds_for_a_domain_unlike_those_that_were_measured(shard):
    queries, scores = ranked(shard, rows_of(np.zeros(300, int), 7, spread=5))
    assert recall(shard.search(queries, 10, {})[1], scores) >= TARGET


def test_recall_holds_for_mixed_histories_by_taste_alone_and_blended(shard):
    queries, scores = ranked(shard, unit_rows(QUERIES[:-2] + QUERIES[1:-1] + QUERIES[2:]), penalised=False)
    assert recall(shard.search(queries, 10, {}, widen=True)[1], scores) >= TARGET
    found = search_blended(shard, 3 * queries, 15, {"the other kinds": True}, "weight")[1]
    assert recall(found, np.where(FILTERS["the other kinds"], 3 * scores + np.log(WEIGHTS), -9)) >= TARGET


@pytest.mark.parametrize(
    ("k", "where"), [(10, {}), (50, {}), (10, {"the other kinds": True}), (10, {"every other row": True})]
)
def test_a_query_gets_the_same_hits_alone_as_in_a_batch(shard, k, where):
    queries, _ = ranked(shard, np.vstack([QUERIES[:60], rows_of(np.zeros(40, int), 8, spread=5)]))
    alone = [shard.search(query[None], k, where)[1][0] for query in queries]
    np.testing.assert_array_equal(shard.search(queries, k, where)[1], alone)


@pytest.mark.parametrize("csls", [False, True])
@pytest.mark.parametrize("outside", ["none", "one", "narrow"])
def test_own_rows_reach_the_target_whatever_the_other_domains_are_and_the_record_is_no_higher(tmp_path, outside, csls):
    vectors, narrow = rows_of(KIND[::3], 9, spread=1.5), rows_of(np.zeros(400, int), 10, spread=0.3)
    vectors[:100] = narrow[300:]
    others = narrow[: {"none": 0, "one": 1, "narrow": 300}[outside]]
    shard = open_shard(tmp_path, "s", vectors, others, {}, csls=csls, exact_rows=1000)
    own = np.arange(0, len(vectors), 20)
    queries, scores = shard.vectors(own), vectors[own] @ vectors.T
    queries[:, DIMENSION:], scores[np.arange(len(own)), own] = 0, -9
    measured = recall(shard.search(queries, 11, {})[1][:, 1:], scores)
    assert measured >= TARGET
    assert TARGET <= shard.shard.recall <= measured + 0.015  # The margin is sampling error.


@pytest.mark.parametrize(("settings", "target"), [({}, 0.995), ({}, 1), ({"factory": "HNSW8"}, TARGET)])
def test_other_settings_reach_their_target_under_a_far_filter(tmp_path, settings, target):
    vectors, passing = VECTORS[::4].copy(), FILTERS["the other kinds"][::4]
    shard = open_shard(
        tmp_path, "s", vectors, OTHER_DOMAINS, {"far": passing}, exact_rows=100, recall=target, **settings
    )
    assert recall(shard.search(QUERIES, 10, {"far": True})[1], np.where(passing, QUERIES @ vectors.T, -9)) >= target


def test_the_reach_scans_fewer_lists_than_the_fixed_effort_that_gives_the_same_recall(tmp_path, monkeypatch):
    rng = np.random.default_rng(11)
    centres = rng.normal(size=(150, 16))
    vectors = unit_rows(centres[rng.integers(150, size=13_000)] + 0.6 * rng.normal(size=(13_000, 16))).astype("f4")
    rows, queries = vectors[:12_000], vectors[12_500:]
    shard, scanned = open_shard(tmp_path, "s", rows, vectors[12_000:12_500], {}, exact_rows=1000), []
    monkeypatch.setattr(
        searcher, "scan_lists", lambda *call: (scanned.append(call[4] >= 0), scans.scan_lists(*call))[1]
    )
    found = recall(shard.search(queries, 10, {})[1], queries @ rows.T)
    assert found >= TARGET
    fixed = faiss.SearchParametersIVF(nprobe=math.ceil(sum(map(np.sum, scanned)) / len(queries)))
    assert recall(shard.searcher.index.search(queries, 10, params=fixed)[1], queries @ rows.T) < found
