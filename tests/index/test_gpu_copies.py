"""The use of faiss-gpu, through a stand-in that searches on the CPU and notes any two calls that overlap."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pytest
from built_shards import clustered, open_shards

from ucan_dist.gpu_access import without_gpus
from ucan_dist.index import gpu
from ucan_dist.index.search import OpenShard


class StandIn:
    def __init__(self):
        self.calls, self.overlaps, self._busy = [], [], threading.Lock()

    @contextlib.contextmanager
    def using(self, call):
        self.calls.append(call)
        if not self._busy.acquire(blocking=False):
            self.overlaps.append(call)
            self._busy.acquire()
        time.sleep(0.002)  # This gives other threads their turn.
        yield
        self._busy.release()

    def resources(self):
        with self.using("resources"):
            return self

    def copy(self, resources, device, index):
        with self.using("copy"):
            return Copy(self, index)

    def set_index_parameter(self, copy, name, value):
        copy.parameters = faiss.SearchParametersIVF(**{name: value})


class Copy:
    def __init__(self, stand_in, index):
        self.stand_in, self.index, self.parameters = stand_in, index, None

    def search(self, queries, k):
        with self.stand_in.using("search"):
            return self.index.search(queries, k, params=self.parameters)

    def __del__(self):
        with self.stand_in.using("free"):
            pass


@pytest.fixture
def stand_in(monkeypatch):
    stand_in = StandIn()
    parts = {
        "get_num_gpus": lambda: 1,
        "StandardGpuResources": stand_in.resources,
        "index_cpu_to_gpu": stand_in.copy,
        "GpuParameterSpace": lambda: stand_in,
    }
    for name, part in parts.items():
        monkeypatch.setattr(faiss, name, part, raising=False)
    gpu._resources.cache_clear()
    yield stand_in
    gpu._resources.cache_clear()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """An exact shard and an IVF shard, and queries of which some lie far from every row."""
    rng = np.random.default_rng(0)
    shards = open_shards(
        tmp_path_factory.mktemp("gpu"), clustered(rng, 6000), clustered(rng, 300), [500], exact_rows=1000
    )
    return shards, np.vstack([clustered(rng, 80), clustered(rng, 80, spread=5)])


def test_threads_take_turns_on_the_gpu_and_get_the_hits_of_single_queries(built, stand_in):
    shards, queries = built
    shared, together = [OpenShard(shard.shard, shard.locate) for shard in shards], threading.Barrier(6)

    def first_batch(number):
        shard = shared[number % 2] if number < 4 else OpenShard(shards[1].shard, shards[1].locate)
        shard.open(None)
        together.wait()
        k = 10 if number < 3 else 30
        alone = [shard.search(query[None], k, {})[0][0] for query in queries[::8]]
        np.testing.assert_allclose(shard.search(queries, k, {})[0][::8], alone, atol=1e-5)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(first_batch, range(6)))
    assert not stand_in.overlaps
    assert [stand_in.calls.count(call) for call in ("resources", "copy", "free")] == [1, 4, 2]


def test_an_index_that_cannot_be_copied_is_searched_on_the_cpu_and_tried_once(built, stand_in, monkeypatch):
    def refuse(*arguments):
        stand_in.calls.append("copy")
        raise RuntimeError("out of memory")

    monkeypatch.setattr(faiss, "index_cpu_to_gpu", refuse)
    shards, queries = built
    shard = OpenShard(shards[1].shard, shards[1].locate)
    assert shard.search(queries, 10, {})[1].min() >= 0 <= shard.search(queries, 30, {})[1].min()
    assert stand_in.calls == ["resources", "copy"]


@pytest.mark.parametrize("gone", [[], [(row, row + 1) for row in range(0, 5_500, 9)]])
@pytest.mark.parametrize("k", [1, 11, 12, 100, 1_500, gpu.MAX_SELECTED, gpu.MAX_SELECTED + 1])
def test_every_k_that_faiss_allows_is_searched_on_the_gpu_with_the_hits_of_the_cpu(built, stand_in, k, gone):
    shards, queries = built
    shard = OpenShard(shards[1].shard.model_copy(update={"gone": gone}), shards[1].locate)
    scores, rows = shard.search(queries[:80], k, {})
    assert ("search" in stand_in.calls) == (k <= (1_500 if gone else gpu.MAX_SELECTED - 1))  # One more shows a tie.
    np.testing.assert_allclose(scores[:20], shard.search(queries[:20], k, {})[0], atol=1e-5)
    assert not gone or (rows % 9).all()


def test_a_batch_for_which_the_gpu_has_no_memory_is_searched_on_the_cpu(built, stand_in, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("cudaMalloc error out of memory")

    shards, queries = built
    expected = OpenShard(shards[1].shard, shards[1].locate).search(queries, 30, {})[0]
    monkeypatch.setattr(Copy, "search", refuse)
    np.testing.assert_allclose(OpenShard(shards[1].shard, shards[1].locate).search(queries, 30, {})[0], expected)


def test_a_process_that_was_given_no_gpu_makes_no_copy(built, stand_in):
    shards, queries = built
    with without_gpus():
        OpenShard(shards[1].shard, shards[1].locate).search(queries, 10, {})
    assert not stand_in.calls
