"""The dry run's estimates of time and memory."""

import pytest

from ucan_dist.config import MAX_DIMENSION, Config
from ucan_dist.pipeline import cost
from ucan_dist.pipeline.cost import Workload


def workload(dimension=128, rows=20_000, sources=("b", "c"), **settings):
    config = Config.model_validate({"output": "out", "keep": ["category"], **settings})
    return Workload(config, dict.fromkeys("abc", rows), "a", sources, dimension)


def test_a_default_shard_of_the_widest_vectors_takes_no_more_memory_than_one_of_1024_dimensions():
    widest, usual = (workload(width, 10**7, align={"sample_rows": 100}) for width in (MAX_DIMENSION, 1_024))
    assert widest.shard_rows * MAX_DIMENSION == usual.shard_rows * 1_024
    assert workload(64).shard_rows == usual.shard_rows == usual.config.index.shard_rows
    assert workload(MAX_DIMENSION, index={"shard_rows": 10**6}).shard_rows == 10**6


def test_the_time_follows_the_work_that_the_settings_ask_for(monkeypatch):
    monkeypatch.setattr(cost, "_reading_seconds", lambda plan: 0)
    monkeypatch.setattr(cost, "_slowness", lambda: 1)
    plan = type("Plan", (), {"parts": [None]})

    def seconds(cores=2, **options):
        return workload(3_072, **options).seconds(plan, cores)

    assert seconds(sources=())[0] < seconds(align={"steps": 0})[0] < seconds()[0] < seconds(align={"steps": 900})[0]
    assert seconds(cores=64)[0] == pytest.approx(seconds()[0], rel=0.5)  # Two sources cannot keep more cores busy.
    assert seconds()[1] == seconds(keep=[], match="id")[1] == 0 < seconds(keep=[])[1]
