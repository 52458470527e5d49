"""`ucan serve OUTPUT` as it comes: an embedded Ray, one front, and no token. The last test ends it."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from asked import assert_answers_as_python
from served import assert_on_loopback, assert_same, is_alive, mapped, shard_files, titled, twin
from waiting import wait_until

import ucan_dist
from ucan_dist.release.cleanup import remove
from ucan_dist.serve.schemas import MAX_BODY_BYTES

GOOD = {"id": "big-1", "within": "chicago"}
RAW = {"domain": "big", "within": "big"}


def test_answers_equal_pythons_and_need_no_torch(laptop, releases):
    (front,) = titled(laptop.process, "ucan:Front")
    laptop.switch(name := twin(laptop.uri, releases.new))
    assert_answers_as_python(laptop, ucan_dist.load(laptop.uri, name))
    assert not any("libtorch" in region.path for region in front.memory_maps())


def test_domains_and_the_openapi_page_describe_it(laptop):
    report, served = ucan_dist.load(laptop.uri).report, laptop.json("/domains")
    assert served["domains"] == {
        name: domain.model_dump(include={"rows", "verdict", "reason"}) for name, domain in report.domains.items()
    }
    assert (served["release"], served["dimension"], served["filters"]) == (report.release, 24, ["zip", "visits"])
    schemas = laptop.json("/openapi.json")["components"]["schemas"]
    assert set(schemas["Search"]["properties"]) >= {"id", "vector", "within", "k", "where", "domain", "vector_release"}
    assert all("warnings" in schemas[response]["properties"] for response in ("Hits", "BatchHits", "Aligned"))
    assert "/openapi.json" in laptop.send("/docs").text


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/search", '{"id": "big-1", ', 400, "Invalid JSON"),
        ("/search", b"\xff\xfe", 400, "Invalid JSON"),
        ("/search", '{"id": "\\ud800", "within": "big"}', 400, "Invalid JSON"),
        ("/search", "[" * 5000, 400, "Invalid JSON"),
        ("/search", "[]", 400, "should be an object"),
        ("/search", GOOD | {"within": []}, 400, "within names no domain"),
        ("/search", {"id": "big-1", "withn": "big"}, 400, 'Unknown field "withn". Did you mean within?'),
        ("/search", GOOD | {"id": "nobody"}, 400, 'Unknown id "nobody"'),
        ("/search", GOOD | {"id": 10**30}, 400, f'Unknown id "{10**30}"'),
        ("/search", GOOD | {"id": 1.5}, 400, "id: Input should be a whole number, or text"),
        ("/search", GOOD | {"id": "x" * 5000}, 400, "4,096 characters"),
        ("/search", GOOD | {"within": "Chicgo"}, 400, "Did you mean chicago"),
        ("/search", GOOD | {"domain": "paris"}, 400, 'Unknown domain "paris"'),
        ("/search", GOOD | {"k": 0}, 400, "k: Input should be greater"),
        ("/search", GOOD | {"k": True}, 400, "k: Input should be a valid integer"),
        ("/search", GOOD | {"k": 10_001}, 400, "10000"),
        ("/search", GOOD | {"where": {"town": 1}}, 400, "only on: zip, visits"),
        ("/search", GOOD | {"where": {"zip": "abc"}}, 400, "int64"),
        ("/search", GOOD | {"where": {"zip": [1, "a", 10**30]}}, 400, "int64"),
        ("/search", GOOD | {"where": {"zip": {"above": 1}}}, 400, 'Unknown operator "above"'),
        ("/search", GOOD | {"where": {"zip": float("nan")}}, 400, "finite"),
        ("/search", GOOD | {"vector": [1] * 24}, 400, "either id or vector"),
        ("/search", {"vector": [1] * 24, "within": "big"}, 400, "domain of the vector"),
        ("/search", RAW | {"vector": [1, float("nan")]}, 400, "vector.1: Input should be a finite number"),
        ("/search", RAW | {"vector": [1e300] * 24}, 400, "infinite"),
        ("/search", RAW | {"vector": [0] * 24}, 400, "all-zero"),
        ("/search", RAW | {"vector": [1] * 23}, 400, "23 dimensions"),
        ("/search", RAW | {"vector": []}, 400, "0 dimensions"),
        ("/search", RAW | {"vector": [1] * 24, "vector_release": "../.."}, 400, "which the output does not have"),
        ("/search", GOOD | {"vector_release": "r"}, 400, "vector_release goes with vector"),
        ("/search/batch", RAW | {"vectors": [[1] * 24, [1] * 23]}, 400, "one length"),
        ("/search/batch", RAW | {"ids": ["big-1"] * 1001}, 400, "at most 1000"),
        ("/search/batch", RAW | {"ids": ["big-1"] * 1000, "k": 101}, 400, "at most 100,000"),
        ("/recommend", RAW | {"ids": []}, 400, "ids: List should have at least 1"),
        ("/recommend", RAW | {"ids": "big-1"}, 400, "ids: Input should be a valid array"),
        ("/recommend", RAW | {"ids": ["big-1"], "weights": []}, 400, "one weight for each id"),
        ("/recommend", RAW | {"ids": ["big-1"], "weights": [-1]}, 400, "from 0 up"),
        ("/recommend", RAW | {"ids": ["big-1"], "taste": float("nan")}, 400, "taste: Input should be a number"),
        ("/recommend/batch", RAW | {"histories": [["big-1"] * 10_000] * 11}, 400, "100,000 ids in all"),
        ("/transform", {"vectors": [[1] * 24], "domains": ["big", "big"]}, 400, "one for each vector"),
        ("/transform", {"vectors": [[1] * 24], "domains": "paris"}, 400, "Unknown domain"),
        ("/search", None, 405, "Method Not Allowed"),
        ("/nothing", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_named(laptop, path, body, status, cause):
    response = laptop.send(path, body)
    assert (response.status, cause in json.loads(response.text)["detail"]) == (status, True), response.text


def test_a_raw_vector_of_a_release_in_another_space_is_refused(laptop, releases):
    laptop.switch(releases.new)
    response = laptop.send("/transform", {"vectors": [[1] * 24], "domains": "big", "vector_release": releases.old})
    assert (response.status, laptop.json("/health")["space"] in response.text) == (409, True)


def test_a_body_may_reach_the_limit_but_not_pass_it_whole_or_in_chunks(laptop):
    body = json.dumps(GOOD).encode().ljust(MAX_BODY_BYTES)
    assert laptop.send("/search", body).status == laptop.send("/search", iter([body[:9], body[9:]])).status == 200
    for more in (body + b" ", iter([body, b" "])):
        response = laptop.send("/search", more)
        assert (response.status, "8,388,608 bytes" in response.text) == (413, True)


def test_a_web_page_cannot_ask_through_the_users_browser(laptop):
    own = f"localhost:{laptop.port}"
    assert laptop.send("/search", GOOD, Host=own, Origin=f"http://{own}").status == 200
    assert laptop.send("/domains", Host=f"[::1]:{laptop.port}").status == 200
    for origin in ("https://example.test", "null", "http://localhost:1"):
        assert laptop.send("/search", GOOD, Origin=origin).status == 403
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80", "[oops"):
        assert laptop.send("/domains", Host=host).status == 403


def test_metrics_count_requests_under_a_few_labels(laptop):
    labels = [{"route": "/search", "status": "200"}, {"route": "other", "status": "404"}]
    before = [laptop.metric("ucan_requests_total", **series) for series in labels]
    for path in ("/search", "/made-up-1", "/made-up-2"):
        laptop.send(path, GOOD)
    assert [laptop.metric("ucan_requests_total", **series) for series in labels] == [before[0] + 1, before[1] + 2]
    wait_until(lambda: "an unknown path from 127.0.0.1: status 404" in laptop.log.read_text())
    assert "made-up" not in laptop.send("/metrics").text + laptop.log.read_text()


def test_a_switch_and_a_rollback_fail_no_request_and_the_old_release_is_dropped(laptop, releases):
    (front,) = titled(laptop.process, "ucan:Front")
    old, new = (shard_files(ucan_dist.load(laptop.uri, name)) for name in (releases.old, releases.new))
    laptop.switch(releases.old)
    with laptop.under_load(laptop.uri) as seen:
        laptop.switch(releases.new)
        wait_until(lambda: releases.new in seen and mapped(front) & (old | new) == new)
        laptop.switch(releases.old)
    assert seen == {releases.old, releases.new}


@pytest.mark.parametrize("cut_short", [False, True])
@pytest.mark.parametrize(
    "pattern", ["shards/*.faiss", "shards/*.arrow", "lookup/*", "*/alignment.s*", "blend*", "man*"]
)
def test_a_damaged_release_is_refused_and_the_old_one_serves_on(laptop, releases, pattern, cut_short):
    laptop.switch(releases.old)
    name = twin(laptop.uri, releases.new)
    path = max(Path(laptop.output.release(name).root).glob(pattern))
    data = path.read_bytes()
    path.write_bytes(data[:-9] if cut_short else data[:-1] + bytes([data[-1] ^ 1]))
    laptop.output.move_pointer(laptop.output.pointer(), name)
    wait_until(lambda: laptop.json("/ready")["refused"] == name)
    assert laptop.json("/search", GOOD)["release"] == releases.old
    assert laptop.metric("ucan_release_refused") == laptop.metric("ucan_release_info", release=releases.old) == 1
    laptop.output.use(releases.old)
    wait_until(lambda: laptop.json("/ready")["refused"] is None)
    shutil.rmtree(laptop.output.release(name).root)


def test_the_files_of_the_release_in_use_may_be_cut_short_and_removed(laptop, releases):
    laptop.switch(name := twin(laptop.uri, releases.new))
    broken = twin(laptop.uri, name, copy=os.link)  # as a refresh shares the shards that have not changed
    for path in Path(laptop.output.release(broken).root).glob("shards/*"):
        os.truncate(path, 0)
    laptop.output.move_pointer(laptop.output.pointer(), broken)
    assert remove(laptop.output, name)
    wait_until(lambda: f"Release {broken} is refused" in laptop.log.read_text())
    answer = laptop.json("/search", GOOD)
    assert answer["release"] == name
    assert_same(answer["hits"], ucan_dist.load(laptop.uri, releases.new).search(**GOOD))


def test_sigterm_lets_a_request_finish_and_leaves_no_process(laptop):
    assert_on_loopback(laptop.process)
    assert titled(laptop.process, "ucan:Front")[0].environ()["HOME"] == os.environ["HOME"]  # with the credentials
    family, body = titled(laptop.process, ""), json.dumps(GOOD).encode()

    def is_listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", laptop.port))

    with socket.create_connection(("127.0.0.1", laptop.port)) as client:
        client.sendall(b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
        laptop.json("/health")
        laptop.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening())
        client.sendall(body)
        assert client.recv(12) == b"HTTP/1.1 200"
    assert laptop.process.wait(120) == 0
    wait_until(lambda: not any(map(is_alive, family)))
    lines = laptop.log.read_text().splitlines()
    assert all(line.startswith(("Serving release", "Release ", "Refused ")) for line in lines)
