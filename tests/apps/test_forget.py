"""`ucan forget` on stored releases, with no Ray. tests/pipeline/test_forgetting.py has the runs around it."""

import contextlib
import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from paths import FORMAT1, FORMAT2
from pipeline_support import aligned, copy_folder
from traces import traces
from waiting import wait_until

import ucan_dist
from ucan_dist.apps.forget.api import add_tombstones
from ucan_dist.apps.release_scan import ReleaseScan
from ucan_dist.release import live, lock
from ucan_dist.release.output import Output
from ucan_dist.release.query.opened import Release
from ucan_dist.release.repair import verify
from ucan_dist.storage.folder import Folder

pytestmark = pytest.mark.filterwarnings("ignore::ucan_dist.FailedAlignmentWarning")
LATER = "20280101T000000000Z-000000"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("UCAN_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def stored(tmp_path):
    """North has 400 rows in an IVF index, and south 200 in an exact one."""
    return shutil.copytree(FORMAT1 / "out", tmp_path / "out")


def rows_of(release):
    return {(row["domain"], row["id"]): row for row in aligned(release).to_pylist()}


def ids_in(release, within, query="south-0"):
    return [hit.id for hit in release.search(query, within, 1_000)]


def add_linked_release(output):
    """Give the output a second release, which shares every file but its manifest with the first."""
    folder, manifest = Output(str(output)).open()
    shutil.copytree(folder.root, output / "releases" / LATER, copy_function=os.link)
    Output(str(output)).release(LATER).write("manifest.json", manifest.model_copy(update={"name": LATER}).to_bytes())


@pytest.mark.parametrize(("fixture", "place"), [(FORMAT1, "disk"), (FORMAT2, "s3")], ids=["1", "2"], indirect=["place"])
def test_no_byte_of_a_row_is_left_and_the_other_answers_are_exactly_as_they_were(fixture, place):
    copy_folder(fixture / "out", place)
    release, places = ucan_dist.load(place), [place, os.environ["UCAN_CACHE"]]
    rows = rows_of(release)
    gone = [key for key in rows if len(key[1]) == len("north-100")][::9]
    others = [id for domain, id in rows if domain == "south" and (domain, id) not in gone][::3]
    before = [release.search(id, "north", 5, domain="south") for id in others]
    assert all(traces(places, id, domain, [rows[domain, id]["vector"]]) for domain, id in gone[:1])

    result = ucan_dist.forget(place, [id for _, id in gone], [domain for domain, _ in gone])

    assert sum(result.rows.values()) == len(gone)
    assert not result.not_found
    for domain, id in gone[:: 2 if fixture == FORMAT1 else len(gone)]:
        vectors = [rows[domain, id]["vector"]] if fixture == FORMAT1 else []  # With 4 dimensions, others are as near.
        assert traces(places, id, domain, vectors) == {}
    assert verify(Output(place)) == {}
    for opened in (release, ucan_dist.load(place)):
        assert rows_of(opened) == {key: row for key, row in rows.items() if key not in gone}
        assert opened.report.rows.forgotten == len(gone) == opened.report.rows.read - opened.report.rows.indexed
        for id, hits in zip(others, before, strict=True):
            left = [hit for hit in hits if (hit.domain, hit.id) not in gone]
            assert opened.search(id, "north", 5, domain="south")[: len(left)] == left


@pytest.mark.parametrize("resident", [False, True], ids=["python", "service"])
def test_an_open_release_hides_a_row_before_anything_is_erased_and_then_follows_the_erasure(
    stored, resident, monkeypatch
):
    monkeypatch.setattr(live, "POLL_SECONDS", 0.02)
    monkeypatch.setattr("ucan_dist.apps.forget.api.poll_soon", lambda: None)  # As if another process forgot the rows.
    place = str(stored)
    release, unused = Release(place, resident=resident), Release(place)
    best = ids_in(release, "north")[0]

    add_tombstones(Output(place), [best, "south-1"], None)
    wait_until(lambda: best not in ids_in(release, "north"))
    for opened in (release, Release(place)):
        assert len(ids_in(opened, "north")) == 399
        assert best not in [hit.id for hit in opened.recommend(["south-0"], "north", 400)]
        with pytest.raises(ucan_dist.InputError, match="Unknown id"):
            opened.search("south-1", "north")
    scan = ReleaseScan(release.folder, release.manifest)
    assert scan.num_rows == 598 == sum(scan.map(len, ["vector"]))

    ucan_dist.forget(place, best)
    assert ids_in(unused, "north") == ids_in(Release(place), "north")
    wait_until(lambda: release.report.rows.indexed == 598)
    assert ids_in(release, "north") == ids_in(unused, "north")
    wait_until(lambda: not traces([os.environ["UCAN_CACHE"]], best, "north", []))
    assert not Output(place).folder.has("_damage")


def test_shared_files_stay_shared_and_a_copy_made_with_hard_links_stays_valid(stored, tmp_path):
    add_linked_release(stored)
    backup = shutil.copytree(stored, tmp_path / "backup", copy_function=os.link)
    assert len(ucan_dist.forget(stored, "north-399").releases) == 2
    assert verify(Output(str(stored))) == verify(Output(str(backup))) == {}
    assert "north-399" in ids_in(ucan_dist.load(backup), "north")
    assert traces([stored], "north-399", "north", []) == {}
    assert all(path.stat().st_nlink > 1 for path in (stored / "releases" / LATER).glob("*/*"))


class Killed(BaseException):
    pass


def die_after(allowed, patch):
    """Let only this many files be created, replaced or removed."""
    changes = itertools.count()

    def or_die(change):
        def change_or_die(*arguments):
            if next(changes) >= allowed:
                raise Killed
            return change(*arguments)

        return change_or_die

    patch.setattr(Path, "rename", or_die(Path.rename))
    patch.setattr(Folder, "_remove_file", or_die(Folder._remove_file))


def test_a_kill_at_any_write_leaves_whole_releases_and_the_same_command_finishes(stored, tmp_path, monkeypatch):
    add_linked_release(stored)
    ucan_dist.forget(undisturbed := shutil.copytree(stored, tmp_path / "undisturbed"), "north-399")
    expected = ids_in(ucan_dist.load(undisturbed), "north")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for allowed in itertools.count(1, 4):  # Each step of the rewrite has several writes, so this hits them all.
        output = shutil.copytree(stored, tmp_path / str(allowed), copy_function=os.link)
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            die_after(allowed, patch)
            ucan_dist.forget(output, "north-399")
            break
        assert verify(Output(str(output))) == {}
        for release in (ucan_dist.load(output), ucan_dist.load(output, LATER)):
            assert sorted(ids_in(release, "north")) == sorted(expected)
            assert sum(ReleaseScan(release.folder, release.manifest).map(len, ["vector"])) == 599
            assert len(aligned(release)) in (599, 600)  # What other programs read.
        assert ucan_dist.forget(output, "north-399").already_forgotten == ["north-399"]
        assert traces([output], "north-399", "north", []) == {}
        assert set((Folder.at(str(output)) / "releases").files()) == set(
            (Folder.at(str(undisturbed)) / "releases").files()
        )
        assert all(path.stat().st_nlink > 1 for path in (output / "releases" / LATER).glob("*/*"))
    assert allowed > 20


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)], indirect=True)
def test_two_at_once_both_take_effect_and_no_query_fails_meanwhile(place, monkeypatch):
    monkeypatch.setattr(lock, "POLL_SECONDS", 0.1)
    copy_folder(FORMAT1 / "out", place)
    release = Release(place)
    ids, done = [f"north-{number}" for number in (100, 200)], threading.Event()

    def keep_querying():
        while not done.wait(0.1):
            assert len(ids_in(release, "north")) >= 398

    with ThreadPoolExecutor() as pool:
        querying = pool.submit(keep_querying)
        try:
            results = list(pool.map(lambda id: ucan_dist.forget(place, id), ids))
        finally:
            done.set()
        querying.result()
    assert not any(result.not_found for result in results)
    assert len(ids_in(release, "north")) == 398
    assert verify(Output(place)) == {}
    assert ucan_dist.load(place).report.rows.indexed == len(aligned(ucan_dist.load(place))) == 598


def test_the_lock_in_a_bucket_passes_on_once_its_holder_is_silent_and_the_holder_finds_out(store, monkeypatch):
    monkeypatch.setattr(lock, "DEAD_AFTER_SECONDS", 0.1)
    folder, waits = Folder.at(store.uri), []
    with lock.exclusive(folder, pytest.fail) as first, lock.exclusive(folder, lambda: waits.append(1)) as second:
        second()
        with pytest.raises(ucan_dist.UcanError, match="taken over"):
            first()
    assert waits == [1]


def test_a_domain_and_then_the_release_can_lose_its_last_row(stored, ucan):
    release = ucan_dist.load(stored)
    assert ucan_dist.forget(stored, ids_in(release, "south", "north-0")).rows == {"south": 200}
    assert ids_in(release, "south", "north-0") == []
    assert ucan_dist.load(stored).domains == ["north"]
    assert len(ids_in(ucan_dist.load(stored), "north", "north-0")) == 399
    ucan_dist.forget(stored, [f"north-{number}" for number in range(400)])
    assert traces([stored], "north-399", "north", []) == {}
    assert ucan("releases", stored, "--verify").code == ucan("report", stored).code == 0
    for command in (["search", "north-0"], ["get", "north-0"], ["measure", "--feature", "category"]):
        assert "all of them have been forgotten" in ucan(command[0], stored, *command[1:]).err


def test_the_command_reports_typos_and_takes_them_back(stored, ucan):
    said = ucan("forget", stored, "north-399", "nort-5")
    assert (said.code, said.out) == (0, "Forgot 2 ids. The current release has lost 1 row (1 in north).\n")
    assert "no release has nort-5." in said.err
    assert "--undo" in said.err
    assert json.loads(ucan("forget", stored, "nort-5", "other", "--undo", "--json").out) == {"restored": ["nort-5"]}
    assert json.loads(ucan("forget", stored, "nort-5", "--json").out)["not_found"] == ["nort-5"]
    assert "in every domain" in ucan("forget", stored, "nort-5", "--undo", "--domain", "north").err


def test_a_domain_limits_it_and_must_exist(stored, ucan):
    assert 'no release has north-7 in "south"' in ucan("forget", stored, "north-7", "--domain", "south").err
    assert "north-7" in ids_in(ucan_dist.load(stored), "north")
    refused = ucan("forget", stored, "north-7", "--domain", "North")
    assert refused.code == 2
    assert "Did you mean north" in refused.err
    assert ucan_dist.forget(stored, "north-7", "north").rows == {"north": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids.txt", "north-1\n\nsouth-2\n"),
        ("ids.csv", '\ufeffid\r\n"north-1"\r\nsouth-2\r\n'),
        ("ids.csv", "domain,id\nnorth,north-1\n,south-2\nsouth,north-3\n"),
        ("ids.jsonl", '{"id": "north-1"}\n{"id": "south-2"}\n'),
    ],
)
def test_ids_come_from_a_file(stored, ucan, tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    result = json.loads(ucan("forget", stored, "--ids-from", tmp_path / name, "--json").out)
    assert result["rows"] == {"north": 1, "south": 1}


def test_bad_arguments_change_nothing(stored, ucan, tmp_path):
    (tmp_path / "names.csv").write_text("name,city\na,b\n")
    for arguments in ([], [""], ["--ids-from", tmp_path / "none.txt"], ["--ids-from", tmp_path / "names.csv"]):
        assert ucan("forget", stored, *arguments).code == 2
    assert "There is no release" in ucan("forget", tmp_path / "elsewhere", "north-1").err
    assert not (stored / "_tombstones").exists()
    assert not (tmp_path / "elsewhere").exists()


def test_a_damaged_release_is_named_and_the_others_are_erased(stored, ucan):
    add_linked_release(stored)
    damaged = Output(str(stored)).open()[0]
    damaged.write(file := next(name for name in damaged.files() if name.startswith("aligned/")), b"noise")
    said = ucan("forget", stored, "north-399")
    assert said.code == 1
    assert f"{file} does not match its checksum" in said.err
    assert ucan_dist.load(stored, LATER).report.rows.forgotten == 1
    assert "north-399" not in ids_in(ucan_dist.load(stored), "north")


def test_a_damaged_tombstone_is_an_error_and_not_a_row_that_comes_back(stored):
    add_tombstones(Output(str(stored)), "north-399", None)
    entry = next((stored / "_tombstones").glob("*/entry.json"))
    entry.write_text(entry.read_text().replace('["', '["0'))
    with pytest.raises(ucan_dist.UcanError, match="could come back"):
        ucan_dist.load(stored)
