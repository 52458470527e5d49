"""`POST /forget`, and a running front beside `ucan forget`."""

import asyncio
import threading

import pytest
from local_front import QUERY, stored_output, with_front
from traces import traces

import ucan_dist
from ucan_dist.apps.forget import api
from ucan_dist.release import live
from ucan_dist.release.output import Output
from ucan_dist.serve import forgetting
from ucan_dist.serve.holder import partition_shards

ROW = {"ids": ["north-129"]}


def bearer(token):
    return [(b"authorization", f"Bearer {token}".encode())]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "POLL_SECONDS", 0.02)
    monkeypatch.setenv("UCAN_CACHE", str(tmp_path / "cache"))
    return stored_output(tmp_path / "out")


async def until_hidden(front, **options):
    for release in Output(front._output).names():
        while "north-129" in str(await front.call("/search", QUERY | {"k": 500, "release": release}, **options)):
            await asyncio.sleep(0.01)


def test_without_its_own_token_there_is_no_such_route(stored, monkeypatch):
    assert with_front(stored.folder, lambda front: front.call("/forget", ROW))[0] == 404
    monkeypatch.setenv("UCAN_TOKEN", "same")
    assert with_front(stored.folder, lambda front: front.call("/forget", ROW, headers=bearer("same")))[0] == 404
    monkeypatch.setenv("UCAN_FORGET_TOKEN", "same")
    with pytest.raises(ucan_dist.InputError, match="should differ"):
        with_front(stored.folder, None)
    assert not (stored.folder / "_tombstones").exists()


def test_only_its_token_forgets_and_the_row_leaves_pinned_releases_and_the_cache_too(stored, monkeypatch, tmp_path):
    monkeypatch.setenv("UCAN_TOKEN", "query")
    monkeypatch.setenv("UCAN_FORGET_TOKEN", "forget")

    async def test(front):
        for release in (stored.old, stored.new):
            hits = await front.call("/search", QUERY | {"k": 500, "release": release}, headers=bearer("query"))
            assert "north-129" in str(hits)
        for headers in ([], bearer("query")):
            assert (await front.call("/forget", ROW, headers=headers))[0] == 401
        assert (await front.call("/search", QUERY, headers=bearer("forget")))[0] == 401
        for body in ({"ids": []}, ROW | {"domain": "nort"}, ROW | {"release": stored.old}):
            assert (await front.call("/forget", body, headers=bearer("forget")))[0] == 400
        status, body = await front.call("/forget", ROW, headers=bearer("forget"))
        assert (status, body["erased"], body["result"]["rows"]) == (200, True, {"north": 1})
        await until_hidden(front, headers=bearer("query"))
        while (await front.call("/domains", headers=bearer("query")))[1]["domains"]["north"]["rows"] != 129:
            await asyncio.sleep(0.01)
        assert "/forget" in (await front.call("/openapi.json"))[1]["paths"]

    with_front(stored.folder, test)
    assert traces([stored.folder, tmp_path / "cache"], "north-129", "north", []) == {}


def test_the_answer_comes_only_once_the_row_is_hidden(stored, monkeypatch):
    monkeypatch.setenv("UCAN_FORGET_TOKEN", "forget")
    monkeypatch.setattr(live, "POLL_SECONDS", 1.0)

    async def test(front):
        assert (await front.call("/get", ROW))[0] == 200
        assert (await front.call("/forget", ROW, headers=bearer("forget")))[0] == 200
        assert (await front.call("/get", ROW))[0] == 400

    with_front(stored.folder, test)


def test_a_long_erasure_gives_202_with_the_row_already_hidden(stored, monkeypatch):
    monkeypatch.setenv("UCAN_FORGET_TOKEN", "forget")
    monkeypatch.setattr(forgetting, "WAIT_SECONDS", 0)
    may_end = threading.Event()
    monkeypatch.setattr(api, "erase_added", lambda *_: may_end.wait(60))

    async def test(front):
        assert await front.call("/forget", ROW, headers=bearer("forget")) == (202, {"erased": False, "result": None})
        await until_hidden(front)
        may_end.set()

    with_front(stored.folder, test)


def test_holders_split_the_shards_alike_before_and_after_an_erasure(stored):
    before = partition_shards(stored.output.open(stored.old)[1], 2)
    ucan_dist.forget(stored.folder, [f"north-{number}" for number in range(400)])
    assert before[1].keys() == {"south"}
    assert partition_shards(stored.output.open(stored.old)[1], 2) == [{}, before[1]]
