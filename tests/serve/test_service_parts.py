"""What a running service cannot be made to show on cue: batches, overload, and refusals to start."""

import asyncio
import socket
import sys
import threading
from pathlib import Path

import pytest
from local_front import QUERY, with_front
from served import assert_same, twin

import ucan_dist
from ucan_dist import InputError
from ucan_dist.cli import main
from ucan_dist.cluster.connection import Cluster
from ucan_dist.serve import batching, guard, watcher
from ucan_dist.serve.metrics import exposition
from ucan_dist.serve.proxy_bodies import ProxyBodies
from ucan_dist.serve.routes import MAX_LARGE_WAITING


@pytest.fixture
def gate(monkeypatch):
    """No query is answered until it is set."""
    event, run_batch = threading.Event(), batching._run_batch
    monkeypatch.setattr(batching, "_run_batch", lambda *given: event.wait(60) and run_batch(*given))
    return event


def test_single_queries_go_together_and_a_bad_one_harms_no_other(stored):
    release = ucan_dist.load(stored.folder, stored.old)
    domains = release.domains
    searches = [{"id": f"north-{n}", "within": domains[n % 2], "k": 30} for n in range(100)]
    histories = [{"ids": [f"north-{m}" for m in range(n, 2 * n + 1)], "within": domains[n % 2]} for n in range(40)]
    searches[17]["id"], searches[80]["within"], histories[5]["ids"] = "nobody", "paris", ["north-1", "nobody"]
    requests = [("/search", body) for body in searches] + [("/recommend", body) for body in histories]

    async def all_at_once(front):
        responses = await asyncio.gather(*(front.call(*request) for request in requests))
        return responses, (await front.collect_metrics())[1]

    responses, metrics = with_front(stored.folder, all_at_once, release=stored.old)
    for number, ((path, body), (status, answer)) in enumerate(zip(requests, responses, strict=True)):
        assert status == (400 if number in (17, 80, 105) else 200)
        if status == 200:
            assert_same(answer["hits"], getattr(release, path[1:])(**body))
    page = exposition({0: metrics, 1: metrics}).decode()
    assert 'ucan_batch_requests_count{front="0"} 2.0\n' in page
    assert 'ucan_batch_requests_count{front="1"} 2.0\n' in page


@pytest.mark.parametrize(
    ("path", "body", "room"),
    [("/search", QUERY, 40), ("/search/batch", {"ids": ["south-0"], "within": "north"}, MAX_LARGE_WAITING)],
)
def test_overload_gets_429_at_once_and_probes_their_answer(stored, gate, path, body, room):
    async def flood(front):
        waiting = [asyncio.create_task(front.call(path, body)) for _ in range(room)]
        await asyncio.sleep(0)
        during = [await front.call(path, body), await front.call("/ready")]
        gate.set()
        return [status for status, _ in [*during, *await asyncio.gather(*waiting), await front.call(path, body)]]

    assert with_front(stored.folder, flood, max_waiting=40) == [429] + [200] * (room + 2)


def test_a_request_past_its_deadline_gets_503_and_frees_its_room(stored, gate, monkeypatch):
    async def late_then_prompt(front):
        with monkeypatch.context() as patch:
            patch.setattr(guard, "DEADLINE_SECONDS", 0.01)
            late, _ = await front.search()
        gate.set()
        return late, (await front.search())[0]

    assert with_front(stored.folder, late_then_prompt, max_waiting=1) == (503, 200)


def test_bodies_come_from_a_proxy_in_one_call_and_from_its_replacement_once_it_has_died():
    proxies, calls = [], []

    class Proxy:
        def __init__(self, _name):
            proxies.append(self)
            self.is_dead = False

        async def take_arrived(self, ids):
            if self.is_dead:
                raise ConnectionError
            calls.append(ids)
            return [[{"body": id}] if id.startswith("prompt") else [] for id in ids]

        async def take_next(self, id):
            return [] if self.is_dead or id == "gone" else [{"body": id}]

    async def main():
        bodies, ids = ProxyBodies(Proxy), ["prompt 1", "slow", "gone", "prompt 2"]
        messages = await asyncio.gather(*(bodies.receiver("proxy", id)() for id in ids))
        assert ([message.get("body") for message in messages], calls) == (["prompt 1", "slow", None, "prompt 2"], [ids])
        proxies[0].is_dead = True
        assert await bodies.receiver("proxy", "prompt 3")() == {"body": "prompt 3"}

    asyncio.run(main())


def test_a_new_front_falls_back_on_the_last_whole_release_and_takes_up_a_mended_one(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "FIRST_RETRY_SECONDS", 0)
    stored.output.use(name := twin(stored.folder, stored.new))
    shard = next(Path(stored.output.release(name).root).glob("shards/*"))
    shard.rename(tmp_path / "aside")

    async def test(front):
        assert (await front.search(), (await front.call("/health"))[1]["refused"]) == ((200, stored.new), name)
        (tmp_path / "aside").rename(shard)
        await front._watcher.poll()
        assert await front.status() == (name, [], [])

    with_front(stored.folder, test)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host": "0.0.0.0"}, "anyone"),
        ({"token_required": True}, "this node"),
        ({"listen": True, "proxies": ["one"]}, "proxy_location: Disabled"),
    ],
)
def test_a_front_does_not_start_without_the_token_or_the_port_that_it_needs(monkeypatch, options, cause):
    monkeypatch.setenv("UCAN_TOKEN", " \n")
    with pytest.raises(InputError, match=cause):
        with_front("nowhere", None, **options)


@pytest.fixture
def refused(monkeypatch, capsys):
    """What the command says as it exits with 2, before it has reached for Ray."""
    monkeypatch.delenv("UCAN_TOKEN", raising=False)
    monkeypatch.setattr(Cluster, "ray", property(lambda _: pytest.fail("Ray was reached for.")))

    def message(*arguments):
        assert main(["serve", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    return message


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example.test"])
def test_the_command_refuses_any_other_address_without_a_token(refused, tmp_path, host):
    assert "Set UCAN_TOKEN" in refused(tmp_path, "--host", host)


def test_the_command_names_what_keeps_it_from_starting(refused, stored, tmp_path, monkeypatch):
    assert "There is no release in" in refused(tmp_path)
    assert 'Unknown release "../x"' in refused(stored.folder, "--release=../x")
    assert "--holders: Input should be greater" in refused(tmp_path, "--holders=-1")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "Address already in use" in refused(stored.folder, "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "serve extra" in refused(stored.folder)
