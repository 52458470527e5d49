"""NumPy's threads during a query, and after it."""

import json
import shutil

import faiss
from paths import FORMAT1
from threadpoolctl import ThreadpoolController

import ucan_dist
from ucan_dist.index.blas import numpy_on_one_thread
from ucan_dist.index.searcher import Searcher


def numpy_threads():
    return next(pool["num_threads"] for pool in ThreadpoolController().info() if "numpy" in pool["filepath"])


def test_the_callers_setting_returns_after_blocks_that_overlap():
    with ThreadpoolController().limit(limits=2):
        first, second = numpy_on_one_thread(), numpy_on_one_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert (numpy_threads(), faiss.omp_get_max_threads()) == (1, 2)
        second.__exit__(None, None, None)
        assert numpy_threads() == 2


def test_queries_that_multiply_in_numpy_do_so_on_one_thread(tmp_path, monkeypatch):
    release, seen = ucan_dist.load(shutil.copytree(FORMAT1 / "out", tmp_path / "out")), []
    raw, search = json.loads((FORMAT1 / "answers.json").read_text())["raw"], Searcher.search
    monkeypatch.setattr(Searcher, "search", lambda *args, **kw: seen.append(numpy_threads()) or search(*args, **kw))
    with ThreadpoolController().limit(limits=2):
        release.search_vector(raw, "south", "north")
        release.recommend(["south-0"], "north", taste=float("inf"))
        assert (set(seen), len(seen) >= 2, numpy_threads()) == ({1}, True, 2)
