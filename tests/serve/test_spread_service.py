"""The service on two nodes, with its shards spread over them. The last test ends it."""

import contextlib
import os
import select
import signal
import socket
from pathlib import Path

import pytest
from asked import assert_answers_as_python
from served import ROOM, TOKEN, assert_on_loopback, assert_same, is_alive, mapped, shard_files, titled
from waiting import wait_until

import ucan_dist
from ucan_dist.serve.schemas import MAX_BODY_BYTES

GOOD = {"id": "big-1", "within": "chicago"}
DOWN = ("503 Slow Down", b"<Error><Code>ServiceUnavailable</Code><Message>Try later</Message></Error>")


def local(releases, name):
    return ucan_dist.load(releases.folder, name)


def test_no_node_has_the_whole_release_in_memory_or_in_its_cache(spread, nodes, releases):
    spread.json("/search", GOOD)
    whole, (front,) = shard_files(local(releases, releases.new)), titled(nodes.process, "ucan:Front")
    in_memory = [mapped(holder) & whole for holder in titled(nodes.process, "ucan:Holder")]
    in_caches = [set(os.listdir(nodes.folder / f"cache-{number}")) & whole for number in range(2)]
    for first, second in (in_memory, in_caches):
        assert first | second == whole
        assert not first & second
        assert min(len(first), len(second)) >= len(whole) / 3
    assert not mapped(front) & whole


def test_answers_equal_pythons(spread, releases):
    assert_answers_as_python(spread, local(releases, releases.new))
    response = spread.send("/search", GOOD | {"where": {"zip": "abc"}})  # which only a holder can find wrong
    assert (response.status, "int64" in response.text) == (400, True)
    assert spread.send("/search", iter([b" " * MAX_BODY_BYTES, b" "])).status == 413


def test_more_stalled_bodies_than_the_proxy_lets_through_keep_no_search_waiting(spread):
    start = f"POST /search HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n\r\n{{".encode()
    with contextlib.ExitStack() as exits:
        stalled = [exits.enter_context(socket.create_connection(("127.0.0.1", spread.port))) for _ in range(5 * ROOM)]
        for client in stalled:
            client.sendall(start)
        wait_until(lambda: len(select.select(stalled, [], [], 0)[0]) >= 4 * ROOM)
        assert spread.json("/search", GOOD)["hits"]
        answers = [client.recv(12) for client in select.select(stalled, [], [], 0)[0]]
    assert b"HTTP/1.1 429" in answers
    assert b"HTTP/1.1 408" not in answers


@pytest.mark.parametrize(
    "given", ["", "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"]
)
def test_only_the_probes_and_the_openapi_page_go_without_the_token(spread, given):
    for path, body in [("/search", GOOD), ("/transform", {}), ("/domains", None), ("/metrics", None), ("/other", None)]:
        response = spread.send(path, body, Authorization=given)
        assert (response.status, response.getheader("WWW-Authenticate")) == (401, "Bearer")
    for path in ("/health", "/ready", "/docs", "/openapi.json"):
        response = spread.send(path, Authorization=given, Host="ucan.example.test")
        assert response.status == 200
        assert not any(word in response.text for word in ("tiny", "served/out"))


def test_a_switch_is_whole_on_all_holders_which_keep_the_old_release_only_for_a_pin(spread, nodes, releases):
    holders = titled(nodes.process, "ucan:Holder")
    dropped = shard_files(local(releases, releases.new)) - shard_files(local(releases, releases.old))
    with spread.under_load(releases.folder) as seen:
        spread.switch(releases.old)
    assert seen == {releases.old, releases.new}
    answer = spread.json("/search", GOOD | {"release": releases.new})
    assert answer["release"] == releases.new
    assert_same(answer["hits"], local(releases, releases.new).search(**GOOD))
    wait_until(lambda: not any(mapped(holder) & dropped for holder in holders))


def test_damage_that_one_holder_finds_is_refused_and_a_holder_that_dies_comes_back(spread, nodes, releases):
    spread.switch(releases.old)
    folder, manifest = spread.output.open(releases.new)
    name = manifest.shards["tiny"][0].index_file
    folder.write(name, folder.read(name)[::-1])
    for path in nodes.folder.glob(f"cache-*/{manifest.files[name].checksum}.ucan"):
        path.unlink()
    with spread.under_load(releases.folder) as seen:
        spread.output.use(releases.new)
        wait_until(lambda: spread.json("/health")["refused"] == releases.new)
        (holder,) = titled(nodes.process, "ucan:Holder1")
        holder.kill()
        wait_until(lambda: spread.send("/ready").status == 503)
        wait_until(lambda: spread.send("/ready").status == 200)
    assert seen == {releases.old}
    assert f"{name} does not match its checksum" in spread.log.read_text()
    spread.output.use(releases.old)


def test_it_serves_on_while_the_store_is_down(spread, nodes, releases):
    with spread.under_load(releases.folder):
        nodes.store.before = lambda *_: DOWN
        try:
            wait_until(lambda: not spread.json("/ready")["store_reachable"])
            assert spread.metric("ucan_store_reachable") == 0
        finally:
            nodes.store.before = None
    wait_until(lambda: spread.json("/ready")["store_reachable"])


def test_ctrl_c_leaves_the_cluster_as_it_was_and_the_token_is_in_no_log(spread, nodes):
    assert_on_loopback(nodes.process)
    actors = titled(nodes.process, "ray::Serve") + titled(nodes.process, "ray::Proxy")
    os.killpg(spread.process.pid, signal.SIGINT)
    assert spread.process.wait(120) == 0
    wait_until(lambda: not any(map(is_alive, actors)))
    logs = [spread.log, *(path for path in Path(nodes.variables["RAY_TMPDIR"]).rglob("*") if path.is_file())]
    assert any(b"Holder1" in log.read_bytes() for log in logs[1:])  # so the service's own logs are among them
    assert [log for log in logs if TOKEN.encode() in log.read_bytes()] == []
