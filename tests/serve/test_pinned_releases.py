"""Which release answers: pins, expectations, and the bounds on the releases that a front keeps open."""

import asyncio
import threading
import weakref
from pathlib import Path

import pytest
from local_front import QUERY, with_front
from served import assert_same, twin

import ucan_dist
from ucan_dist.release.cleanup import remove
from ucan_dist.release.output import Output
from ucan_dist.serve import pins, routes


def published_twin(stored):
    stored.output.use(name := twin(stored.folder, stored.new))
    stored.output.use(stored.new)
    return name


def test_every_route_can_pin_and_expect_and_names_what_holds(stored):
    old, new = (ucan_dist.load(stored.folder, name) for name in (stored.old, stored.new))
    bodies = {
        "/search": QUERY,
        "/search/batch": {"ids": ["south-0"], "within": "north"},
        "/recommend": {"ids": ["south-0"], "within": "north"},
        "/recommend/batch": {"histories": [["south-0"]], "within": "north"},
        "/get": {"ids": ["south-0"]},
        "/transform": {"domains": "north"},
        "/domains": None,
    }
    assert bodies.keys() > {endpoint.path for endpoint in routes._QUERY_ENDPOINTS}
    cases = [
        ({}, 200, new),
        ({"release": old.name}, 200, old),
        ({"expect_release": new.name, "expect_space": new.space}, 200, new),
        ({"release": old.name, "expect_space": old.space}, 200, old),
        ({"expect_release": old.name}, 409, new),
        ({"expect_space": old.space}, 409, new),
        ({"release": old.name, "expect_space": new.space}, 409, old),
        ({"release": stored.output.new_name()}, 409, new),
    ]

    async def test(front):
        for path, body in bodies.items():
            for choice, status, release in cases:
                if body is None:
                    got = await front.call(f"{path}?{'&'.join(map('='.join, choice.items()))}")
                else:
                    vectors = (
                        {"vectors": [[1] * release.report.widths.get("north", release.report.dimension)]}
                        if "domains" in body
                        else {}
                    )
                    got = await front.call(path, body | vectors | choice)
                assert (got[0], got[1]["release"], got[1]["space"]) == (status, release.name, release.space), got
        assert await front.search(id="nobody", release=old.name) == (400, old.name)
        assert (await front.call(f"/search?release={old.name}", QUERY))[0] == 400  # and not silently ignored
        assert front.opened == [new.name, old.name]

    with_front(stored.folder, test)


def test_queries_that_wait_together_through_switches_each_get_what_they_asked_for(stored):
    releases = {name: ucan_dist.load(stored.folder, name) for name in (stored.old, stored.new)}
    choices = [{}, *({field: name} for field in ("release", "expect_release") for name in releases)] * 4
    choices += [{"expect_space": release.space} for release in releases.values()] * 4
    statuses = set()

    async def client(front, choice, over):
        while not over.is_set():
            status, body = await front.call("/search", QUERY | choice)
            holds = set(choice.values()) <= {body["release"], body["space"]}
            assert status == (200 if holds else 409)
            assert holds or "release" not in choice
            if holds:
                assert_same(body["hits"], releases[body["release"]].search(**QUERY))
            statuses.add((status, body["release"]))
            await asyncio.sleep(0.005)

    async def test(front):
        over = asyncio.Event()
        clients = asyncio.gather(*(client(front, choice, over) for choice in choices))
        for name in (stored.old, stored.new, stored.old):
            await asyncio.sleep(0.01)
            await front.switch(name)
        await asyncio.sleep(0.01)
        over.set()
        await clients

    with_front(stored.folder, test)
    assert statuses == {(status, name) for status in (200, 409) for name in releases}


def test_a_pinned_release_stays_open_across_a_switch_and_is_freed_when_idle(stored):
    async def test(front):
        assert await front.search(release=stored.new) == (200, stored.new)
        release = weakref.ref(front._watcher.release)
        release().cycle = release()  # as the traceback of a failed query can make
        await front.switch(stored.old)
        assert await front.search(release=stored.new) == (200, stored.new)
        assert (front.opened, await front.metric("ucan_releases_pinned")) == ([stored.new, stored.old], 1)
        front._pins._pins[stored.new].last_used -= 600
        while release():
            await asyncio.sleep(0.01)
        assert await front.search(release=stored.new) == (200, stored.new)
        assert remove(stored.output, stored.new)
        while await front.search(release=stored.new) != (409, stored.old):
            await asyncio.sleep(0.01)

    with_front(stored.folder, test, poll_seconds=0.05)


def test_at_the_limit_a_pin_takes_the_place_of_a_quiet_release_and_not_of_a_busy_one(stored):
    third = published_twin(stored)

    async def test(front):
        assert await front.search(release=stored.old) == (200, stored.old)
        status, body = await front.call("/search", QUERY | {"release": third})
        assert (status, "max_pinned=1" in body["detail"]) == (409, True)
        front._pins._pins[stored.old].last_used -= pins.BUSY_SECONDS
        assert await front.search(release=third) == (200, third)
        assert await front.search(release=stored.new) == (200, stored.new)
        await front.switch(stored.old)
        front._pins.close_surplus()
        assert front._pins.names() == [stored.new]

    with_front(stored.folder, test, max_pinned=1)


def test_the_maps_of_an_unpublished_release_are_out_of_reach(stored):
    unpublished, published = twin(stored.folder, stored.new), published_twin(stored)
    body = {"vectors": [[1] * ucan_dist.load(stored.folder).report.dimension], "domains": "north"}

    async def test(front):
        for name, status in [(published, 200), (unpublished, 409)] * 2:
            assert (await front.call("/transform", body | {"vector_release": name}))[0] == status
        assert (await front.call("/domains?expect_spce=x"))[0] == 400

    with_front(stored.folder, test)


def test_a_release_that_is_unpublished_or_damaged_cannot_be_pinned_and_is_not_looked_at_again(stored):
    unpublished, damaged = twin(stored.folder, stored.new), published_twin(stored)
    next(Path(stored.output.release(damaged).root).glob("shards/*")).write_bytes(b"")

    async def test(front):
        for name, cause in [(unpublished, "never been published"), (damaged, "is damaged")] * 2:
            status, body = await front.call("/search", QUERY | {"release": name})
            assert (status, body["release"], cause in body["detail"]) == (409, stored.new, True)
            assert str(stored.folder) not in body["detail"]
        assert front.opened == [stored.new, damaged]

    with_front(stored.folder, test)


def test_a_name_from_a_request_never_becomes_a_path_unless_it_is_a_releases(stored, monkeypatch):
    names = ["..", f"../releases/{stored.old}", f"{stored.old}/", f"{stored.old}\n", "/", "*", "s3://b/k", "a\0b"]

    async def test(front):
        monkeypatch.setattr(Output, "release", lambda _, name: looked_at.append(name))
        assert [await front.search(release=name) for name in names] == [(409, stored.new)] * len(names)

    looked_at = []
    with_front(stored.folder, test)
    assert not set(looked_at) & set(names)


def test_callers_who_wait_for_a_slow_store_leave_room_for_the_others(stored, monkeypatch):
    store_is_back, is_finished = threading.Event(), Output.is_finished

    async def test(front):
        monkeypatch.setattr(Output, "is_finished", lambda *given: store_is_back.wait() and is_finished(*given))
        waiting = [asyncio.create_task(front.search(release=stored.old)) for _ in range(6)]
        try:
            await asyncio.wait(waiting[2:])
            assert await front.search() == (200, stored.new)
        finally:
            store_is_back.set()
        assert [status for status, _ in await asyncio.gather(*waiting)] == [200] * 2 + [503] * 4

    with_front(stored.folder, test, max_waiting=4)


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_service_that_is_given_a_release_answers_from_no_other(stored, is_sound):
    name = twin(stored.folder, stored.old)
    if not is_sound:
        next(Path(stored.output.release(name).root).glob("shards/*")).unlink()

    async def test(front):
        await front.switch(stored.old)
        return await front.search()

    assert with_front(stored.folder, test, release=name) == ((200, name) if is_sound else (503, None))
