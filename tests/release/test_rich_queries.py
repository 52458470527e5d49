"""Fields, exclusions, searches of several domains, skipped ids and ties, against exact search and across interfaces."""

import json
import math
import pickle
import shutil
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from built_release import built_release
from built_shards import clustered
from paths import FORMAT1

import ucan_dist
from ucan_dist import FailedAlignmentWarning, InputError
from ucan_dist.data.arrays import unit_rows
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.index import shard_set
from ucan_dist.index.shard_set import LocalShards, RankRequest, RankResult
from ucan_dist.release.query import ranking
from ucan_dist.serve import handlers, schemas

SIZES = {"big": 6000, "copies": 700, "small": 400}
DOMAINS = np.repeat(list(SIZES), list(SIZES.values()))
NUMBERS = np.concatenate([np.random.default_rng(0).permutation(rows) for rows in SIZES.values()])
IDS = np.char.add(np.char.add(DOMAINS, "-"), NUMBERS.astype(str))
VECTORS = clustered(np.random.default_rng(1), len(IDS), 24, spread=1.5)
COPIES = [*range(0, 6000, 20), *range(6000, 6700, 2)]
VECTORS[COPIES] = unit_rows(VECTORS[-1:] + 0.3 * VECTORS[-3])
IDS[-2] = IDS[1]  # This id is in two domains.
ROW = {(id, domain): row for row, (id, domain) in enumerate(zip(IDS.tolist(), DOMAINS.tolist(), strict=True))}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """It ranks by CSLS, and the domain `big` has two IVF shards."""
    columns = {"kind": NUMBERS % 7, "visits": 1 + NUMBERS % 2, "name": np.char.add("The ", IDS)}
    table = pa.table({"id": IDS, "domain": DOMAINS} | columns)
    settings = {"keep": ["kind"], "display": ["name"], "weight": "visits", "shard_rows": 3000, "exact_rows": 1000}
    return built_release(tmp_path_factory.mktemp("rich"), table, VECTORS, ranking="csls", **settings)


def rows_of(hits):
    return [ROW[hit.id, hit.domain] for hit in hits]


def served(release, handler, request_model, *bodies):
    return [json.loads(body) for body in handler(release, [request_model.parse(json.dumps(body)) for body in bodies])]


@pytest.mark.parametrize("within", [None, ["small", "big"], {"big", "copies"}])
def test_several_domains_are_all_ranked_by_the_cosine(release, within):
    found = []
    for query in range(6700, 6760):
        hits, cosines = release.search(IDS[query], within), VECTORS @ VECTORS[query]
        np.testing.assert_allclose([hit.score for hit in hits], cosines[rows_of(hits)], atol=0.01)
        cosines[query], cosines[~np.isin(DOMAINS, list(within or SIZES))] = -2, -2
        found += [cosines[row] >= np.sort(cosines)[-10] for row in rows_of(hits)]
    assert len(found) == 600
    assert np.mean(found) >= 0.95
    assert release.search(IDS[6700], ["big"]) == release.search(IDS[6700], "big")


def test_only_the_querys_own_row_is_left_out_but_an_excluded_id_is_in_every_domain(release):
    def domains_with_the_id(**options):
        return [hit.domain for hit in release.search(IDS[1], k=8000, domain="big", **options) if hit.id == IDS[1]]

    assert domains_with_the_id() == ["small"]
    assert domains_with_the_id(exclude=[IDS[1]]) == []


def test_a_recommendation_compares_domains_by_popularity_and_taste(release):
    hits = release.recommend(IDS[[6701, 6702]], ["copies", "small"], 20, taste=3)
    taste = VECTORS[[6701, 6702]].sum(0)
    scores = np.log(1 + NUMBERS % 2) + 3 * VECTORS @ taste / np.linalg.norm(taste)
    scores[[*range(6000), 6701, 6702]] = -9
    np.testing.assert_allclose([hit.score for hit in hits], np.sort(scores)[:-21:-1], atol=1e-5)
    np.testing.assert_allclose([hit.score for hit in hits], scores[rows_of(hits)], atol=1e-5)


@pytest.mark.parametrize("num_excluded", [3, 10, 200])
def test_excluding_the_nearest_rows_gives_the_next_at_the_recall_target(release, num_excluded, monkeypatch):
    monkeypatch.setattr(ranking, "ROUND_HITS", 2000)
    queries = np.setdiff1d(np.arange(2, 100), COPIES)
    stored = vector_matrix(release.get(IDS[:6000], "big")["vector"])
    vectors = VECTORS[:6000] if num_excluded <= 10 else stored  # Further out, rows lie closer than 8 bits can tell.
    cosines = vectors[queries] @ vectors.T
    cosines[np.arange(len(queries)), queries] = -2
    nearest = np.argsort(-cosines, axis=1)[:, : num_excluded + 10]
    exclude = IDS[nearest[:, :num_excluded]].tolist()
    hits = np.reshape(release.search_many(IDS[queries], "big", exclude=exclude)["id"].to_pylist(), (-1, 10))
    assert not any(set(found) & set(listed) for found, listed in zip(hits.tolist(), exclude, strict=True))
    found = np.take_along_axis(cosines, np.array([[ROW[id, "big"] for id in row] for row in hits.tolist()]), 1)
    assert (found >= np.take_along_axis(cosines, nearest[:, -1:], 1) - 1e-6).mean() >= 0.95
    assert [hit.id for hit in release.search(IDS[queries[5]], "big", exclude=exclude[5])] == hits[5].tolist()


def test_excluding_nearly_every_row_leaves_the_rest(release):
    table = release.search_many(IDS[2:4], "small", exclude={*IDS[6700:-3].tolist(), "nobody"})
    assert sorted(table["id"].to_pylist()) == sorted(2 * IDS[-3:].tolist())


@pytest.mark.parametrize("where", [None, {"kind": {"<": 6}}, {"kind": 3}])
@pytest.mark.parametrize("within", ["big", "copies", None])
@pytest.mark.parametrize("call", ["search", "recommend"])
def test_ties_go_by_id_whatever_k_is_alone_or_in_a_batch(release, call, within, where):
    query = [IDS[-1]] if call == "recommend" else IDS[-1]
    every = getattr(release, call)(query, within, 1000, where)
    tied = [hit.id for hit in every if hit.score == every[0].score]
    assert len(tied) > 5
    assert tied == sorted(tied)
    for k in (1, 4, 10, len(tied)):
        assert getattr(release, call)(query, within, k, where)[: len(tied)] == every[: min(k, len(tied))]
    others = [[id] if call == "recommend" else id for id in IDS[6700:6900]]
    batch = getattr(release, f"{call}_many")([*others, query, query], within, 5, where)
    assert batch["id"].to_pylist()[-10:] == 2 * tied[:5]


def test_hits_are_the_same_from_several_holders_and_when_merged_early(release, monkeypatch):
    shards, locate = release.manifest.shards, release.folder.path
    request = RankRequest(list(SIZES), np.pad(VECTORS[-20:], [(0, 0), (0, 8)]), 400, {}, fields=["name"])
    (whole,) = LocalShards(shards, locate).rank([request])
    monkeypatch.setattr(shard_set, "MERGED_HITS", 1)
    parts = [{"big": shards["big"][:1]}, {}, shards | {"big": shards["big"][1:]}]
    results = pickle.loads(pickle.dumps([LocalShards(part, locate).rank([request])[0] for part in parts]))
    merged = RankResult.merge(results, 400)
    assert [np.asarray(column).tolist() for column in merged] == [np.asarray(column).tolist() for column in whole]


def test_common_slips_in_a_query_are_named(release, ucan):
    assert "before --fields" in ucan("search", release.output, "--fields", "name", "small-1").err
    assert "Choose domains with within" in ucan("search", release.output, "small-1", "--where", "domain=big").err
    with pytest.raises(InputError, match="one id or domain here"):
        release.search(["small-1", "big-2"])


def test_a_batch_skips_unknown_ids_in_python_the_command_and_http(release, ucan):
    ids, expected = ["nobody", "small-1", "gone", "big-2"], [[], release.search("small-1", k=2), []]
    expected = [[hit.id for hit in hits] for hits in (*expected, release.search("big-2", k=2))]
    table = release.search_many(ids, k=2, skip_unknown=True).to_pydict()
    assert (table["query"], table["id"]) == ([1, 1, 3, 3], expected[1] + expected[3])
    assert table["domain"] == [id.partition("-")[0] for id in table["id"]]
    done = ucan("search", release.output, *ids, "-k", 2, "--skip-unknown", "--json")
    assert [(hit["query"], hit["id"]) for hit in json.loads(done.out)] == [
        (ids[q], id) for q in (1, 3) for id in expected[q]
    ]
    assert done.err == "Skipped 2 unknown ids: nobody, gone.\n"
    (body,) = served(
        release, handlers.search_batch, schemas.SearchBatchRequest, {"ids": ids, "k": 2, "skip_unknown": True}
    )
    assert ([[hit["id"] for hit in hits] for hits in body["hits"]], body["skipped"]) == (expected, [0, 2])

    assert ucan("recommend", release.output, *ids, "--skip-unknown").err == done.err
    histories = [["nobody"], ["gone", "small-1"]]
    assert release.recommend_many(histories, k=2, skip_unknown=True)["query"].to_pylist() == [1, 1]
    nothing = release.search_many(["nobody"], fields="name", skip_unknown=True)
    assert (len(nothing), nothing["fields"].type) == (0, pa.struct({"name": pa.string()}))


def test_requests_that_are_answered_together_keep_their_own_domains_and_exclusions(release):
    first = release.search("small-1", "big")[0].id
    bodies = [{"within": "big"}, {"within": "big", "exclude": [first]}, {"within": ["small", "copies"]}, {}]
    bodies = [body | {"id": "small-1", "fields": ["name"]} for body in bodies]
    for body, response in zip(bodies, served(release, handlers.search, schemas.SearchRequest, *bodies), strict=True):
        assert response["hits"] == [hit._asdict() | {"fields": hit.fields} for hit in release.search(**body)]


def test_rows_are_fetched_in_the_order_of_their_ids(release, ucan):
    rows = [7000, 5, 6001, 5, 4001]
    table = release.get(["nobody", *IDS[rows]], fields=["name", "kind"], skip_unknown=True)
    assert table["domain"].to_pylist() == DOMAINS[rows].tolist()
    assert table["fields"].to_pylist() == [{"name": f"The {IDS[row]}", "kind": NUMBERS[row] % 7} for row in rows]
    np.testing.assert_allclose(vector_matrix(table["vector"]), VECTORS[rows], atol=0.005)
    printed = ucan("get", release.output, *IDS[rows], "--fields", "name", "kind", "--json").out
    assert json.loads(printed) == table.to_pylist()
    assert len(release.get(["nobody"], fields=["name"], skip_unknown=True)) == 0


def test_a_display_column_is_read_only_when_it_is_asked_for(release, tmp_path, ucan):
    assert ucan("search", release.output, "small-1").out.split()[:5] == ["id", "domain", "score", "name", "kind"]
    for path in shutil.copytree(release.output, tmp_path / "out").glob("releases/*/shards/display-*"):
        path.unlink()
    without = ucan_dist.load(tmp_path / "out")
    assert [hit.fields for hit in without.search("small-1", k=2, where={"kind": 3}, fields="kind")] == 2 * [{"kind": 3}]
    with pytest.raises(ucan_dist.UcanError, match="is missing"):
        without.search("small-1", fields="name")


def test_awkward_values_come_out_as_standard_json_and_cannot_control_a_terminal(tmp_path, ucan):
    columns = {
        "text": ["", "a\x1b[2J\n\x7f\x9b\u202e", None],
        "count": pa.array([0, 2**64 - 1, None], pa.uint64()),
        "ratio": [0, -math.inf, math.nan],
        "rating": pa.array([0, 4.1, None], pa.float32()).cast(pa.float64()),
        "at": pa.array([0, 1_500_000, 2**58], pa.timestamp("us", "UTC")),
        "day": pa.array([0, 31, None], pa.date32()),
        "took": pa.array([0, -1_500, 60_000], pa.duration("ms")),
    }
    vectors = np.float32([[1, 0], [0.8, 0.6], [0, 1]])
    release = built_release(tmp_path, pa.table({"id": list("abc"), "domain": list("ddd")} | columns), vectors)
    first = [columns["text"][1], 2**64 - 1, "-Infinity", 4.1, "1970-01-01T00:00:01.500000Z"]
    expected = [[*first, "1970-02-01", "-PT1.5S"], [*[None] * 4, "11103-08-29T17:22:31.711744Z", None, "PT60S"]]
    printed = ucan("search", tmp_path, "a", "--fields", *columns, "--json").out
    hits = json.loads(printed, parse_constant=pytest.fail)
    assert [list(hit["fields"].values()) for hit in hits] == expected
    assert served(release, handlers.search, schemas.SearchRequest, {"id": "a", "fields": [*columns]})[0]["hits"] == hits
    lines = ucan("search", tmp_path, "a", "--fields", *columns).out.split("\n")
    assert len(lines) == 4
    assert all(line.isprintable() for line in (*lines, printed.strip()))
    assert lines[1].split()[4:7] == [str(2**64 - 1), "-Infinity", "4.1"]
    near, far = release.search("a", fields=["at", "ratio"])
    assert near.fields == {"at": datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC), "ratio": -math.inf}
    assert pickle.loads(pickle.dumps(far)).fields == {"at": expected[1][4], "ratio": None}


def test_a_search_of_all_domains_is_warned_only_of_failed_ones_that_gave_it_a_hit(tmp_path):
    table = pa.table({"id": list("abcd"), "domain": ["home", "home", "near", "remote"]})
    vectors = np.float32([[1, 0], [0.8, 0.6], [0.6, 0.8], [0, 1]])
    release = built_release(tmp_path, table, vectors, failed=["near", "remote"])
    for within, k, warned in [(None, 2, ["near"]), (["home", "remote"], 1, ["remote"])]:
        with pytest.warns(FailedAlignmentWarning) as caught:
            release.search("a", within, k)
        assert [warning.message.domain for warning in caught] == warned


def test_a_release_of_the_first_format_answers_these_queries_too(ucan):
    release, where = ucan_dist.load(FORMAT1 / "out"), {"n": {">=": 3}, "category": {"!=": "bar"}}
    every = release.search("south-0", k=600, fields=["category", "n"])
    passing = [hit.id for hit in every if hit.fields["n"] >= 3 and hit.fields["category"] != "bar"]
    assert 20 < len(passing) < len(every) == 599
    assert [hit.id for hit in release.search("south-0", k=5, where=where, exclude=passing[:2])] == passing[2:7]
    flags = "--within", "north", "--within", "south", "--where", "n>=3", "--where", "category!=bar"
    lines = ucan("search", release.output, "south-0", *flags, "--exclude", *passing[:2]).out.splitlines()
    assert [line.split()[0] for line in lines] == ["id", *passing[2:12]]
    assert lines[0].endswith("category")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"within": ["big", "small", "copies"]}, "give a set"),
        ({"within": set()}, "names no domain"),
        ({"within": {"big", "smal"}}, "Did you mean small"),
        ({"fields": ["nme"]}, "Did you mean name"),
        ({"where": {"name": "x"}}, "display alone"),
        ({"where": {"kind": {"gt": 1}}}, 'Unknown operator "gt"'),
        ({"where": "kind>1"}, "should be a dict"),
        ({"exclude": "big-1"}, "should be a list"),
        ({"exclude": [["big-1"]]}, "2 queries and 1 lists"),
        ({"exclude": range(10_001)}, "10,000 ids at most"),
    ],
)
def test_a_bad_argument_is_named(release, options, message):
    with pytest.raises(InputError, match=message):
        release.search_many(["small-1", "small-2"], **options)
