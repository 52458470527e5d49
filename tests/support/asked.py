"""Every kind of request, against the Python call that it stands for."""

import math

import numpy as np
from served import assert_same
from served_releases import cities

from ucan_dist.data.arrow_vectors import vector_matrix

VECTORS = vector_matrix(cities(1)["vector"])[[0, 5, 6001]].tolist()
SEARCHES = [
    {"id": "chicago-5", "within": "big"},
    {"id": "big-5999", "within": "big", "k": 40},
    {"id": "big-7", "within": "chicago", "k": 3, "domain": "big"},
    {"id": "tiny-0", "within": "big", "k": 300, "where": {"zip": [7, 8]}},
    {"id": "tiny-0", "within": "big", "where": {"zip": "7", "visits": [3, 4, 5]}},
    {"id": "tiny-0", "within": "big", "where": {"zip": 999}},
    {"id": "tiny-1", "within": "tiny", "k": 10_000},
    {"id": "big-7", "k": 30, "fields": ["note", "zip"], "exclude": ["big-8", "nobody"]},
    {"id": "tiny-0", "within": ["tiny", "big"], "where": {"zip": {">=": 10, "<": 20}, "visits": {"!=": [3, 4]}}},
]
HISTORIES = [
    {"ids": ["big-1", "big-4000", "chicago-2"], "within": "big"},
    {"ids": ["big-1", "big-4000"], "within": "chicago", "k": 4, "weights": [3, 1], "where": {"zip": [1, 2, 3]}},
    {"ids": ["big-1", "nobody"], "within": "big", "taste": 20, "skip_unknown": True},
    {"ids": ["big-1", "tiny-1"], "fields": ["note"], "exclude": ["chicago-3"]},
]


def assert_answers_as_python(service, release):
    def hits(path, body):
        answer = service.json(path, body)
        assert (answer["release"], answer["space"]) == (release.name, release.space)
        return answer["hits"]

    for query in SEARCHES:
        assert_same(hits("/search", query), release.search(**query))
    for query in HISTORIES:
        assert_same(hits("/recommend", query), release.recommend(**query))
    query = HISTORIES[0]
    assert_same(hits("/recommend", query | {"taste": "inf"}), release.recommend(**query, taste=math.inf))

    ids, histories, rest = (
        ["big-7", "chicago-1", "big-7", "tiny-2"],
        [["big-1"], ["big-2", "tiny-1"]],
        {"within": "big"},
    )
    for served, id in zip(hits("/search/batch", {"ids": ids, **rest}), ids, strict=True):
        assert_same(served, release.search(id, **rest))
    for served, history in zip(hits("/recommend/batch", {"histories": histories, **rest}), histories, strict=True):
        assert_same(served, release.recommend(history, **rest))

    rows = release.get(ids, fields=["note"]).to_pylist()
    assert service.json("/get", {"ids": ["nobody", *ids], "fields": ["note"], "skip_unknown": True})["rows"] == rows

    rest |= {"domain": "big"}
    assert_same(hits("/search", {"vector": VECTORS[0], **rest}), release.search_vector(VECTORS[0], **rest))
    for served, vector in zip(hits("/search/batch", {"vectors": VECTORS, **rest}), VECTORS, strict=True):
        assert_same(served, release.search_vector(vector, **rest))
    query = {"vectors": VECTORS, "domains": ["big", "big", "chicago"]}
    np.testing.assert_allclose(service.json("/transform", query)["vectors"], release.align_vectors(**query), 0, 1e-6)
