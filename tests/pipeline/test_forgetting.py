"""`ucan forget` on the output of real runs, and the runs that come after it or beside it."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pipeline_support import (
    aligned,
    assert_whole,
    config,
    names,
    stage_lines,
    with_vectors,
    write_file,
    write_input,
)
from traces import traces

import ucan_dist
from ucan_dist.apps.forget.api import add_tombstones
from ucan_dist.data import plan
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.demo import made_up_cities
from ucan_dist.pipeline import build
from ucan_dist.release.output import Output
from ucan_dist.release.repair import verify

pytestmark = pytest.mark.filterwarnings("ignore::ucan_dist.FailedAlignmentWarning")
FILES = 2
INDEX = {"exact_rows": 200, "shard_rows": 400, "ranking": "csls"}


def without(table, ids):
    return table.filter(pc.invert(pc.is_in(table["id"], pa.array(ids))))


@pytest.fixture(scope="module")
def nights(cluster, tmp_path_factory):
    """Two nights. One file's rows are gone on the second, and another file has a repeat and a reject."""
    folder, table = tmp_path_factory.mktemp("nights"), made_up_cities({"north": 720, "south": 300}, 32)
    ids = pa.array([f"id{number:04d}x" for number in range(len(table))])
    table = table.set_column(0, "id", ids).append_column("name", pc.binary_join_element_wise("Shop", ids, " "))
    is_leaving = np.arange(len(table)) % 16 == 5
    present = table.filter(~is_leaving)
    write_file(write_input(folder / "in", present, FILES), "leaving.parquet", table.filter(is_leaving))
    broken = with_vectors(table.slice(1, 1).set_column(0, "id", pa.array(["broken-id"])), np.zeros((1, 32)))
    write_file(folder / "in", "odd.parquet", pa.concat_tables([table.slice(0, 1), broken]))
    ends = {"source": table.slice(720), "target": table.slice(0, 300)}
    queries = {f"{end}_{name}": rows[name] for end, rows in ends.items() for name in ("id", "domain")}
    write_file(folder, "queries.parquet", pa.table(queries))

    def run(output, queries=None, **align):
        settings = {"index": INDEX, "display": ["name"], "queries": queries and str(folder / "queries.parquet")}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(plan, "PART_BYTES", plan.FILE_COST)
            return ucan_dist.run(
                config(folder / "in", output, align={"steps": 0, "start": "anchored"} | align, **settings)
            )

    first = run(folder / "out")
    (folder / "in" / "leaving.parquet").unlink()
    assert any(shard.gone for shard in run(folder / "out", queries=True).manifest.shards["north"])
    return SimpleNamespace(folder=folder, run=run, table=table, present=present, first=first)


@pytest.fixture
def output(nights, tmp_path):
    return shutil.copytree(nights.folder / "out", tmp_path / "out")


@pytest.fixture
def new_rows(nights):
    """One more input file, which makes the next run a new night."""
    added = nights.table.slice(10, 3).set_column(0, "id", pa.array(["new-1x", "new-2x", "new-3x"]))
    added = with_vectors(added, vector_matrix(added["vector"]) + np.random.default_rng(0).normal(0, 0.05, (3, 32)))
    write_file(nights.folder / "in", "new.parquet", added.set_column(added.num_columns - 1, "name", added["id"]))
    yield added
    (nights.folder / "in" / "new.parquet").unlink()


def traces_of(nights, output, ids):
    raw = {row["id"]: row for row in nights.table.to_pylist()}
    mapped = {row["id"]: row["vector"] for row in aligned(nights.first).to_pylist()}
    return {
        (id, file): kinds
        for id in ids
        for file, kinds in traces([output], id, raw[id]["domain"], [raw[id]["vector"], mapped[id]]).items()
    }


def test_nothing_of_a_row_is_left_in_any_file_of_any_release(nights, output):
    release = ucan_dist.load(output)
    plots = json.loads(release.manifest.read(release.folder, "alignment/exhibits.json"))
    query, _, hits = plots["domains"]["south"]["examples"][0]
    named = re.search(r'lacks "(\w+)"', release.report.queries.notes[0])[1]
    repeated, gone = "id0000x", "id0005x"
    ids = [query[0], hits[0][0], repeated, gone, named]
    dead_run = output / "releases" / "20200101T000000000Z-000000" / "work"
    shutil.copytree(release.folder.path("samples"), dead_run / "samples")
    kinds = {file.split("/releases/")[1].split("/")[1] for _, file in traces_of(nights, output, ids)}
    assert kinds >= {"aligned", "shards", "lookup", "keys", "samples", "rejects", "alignment", "work"}
    assert kinds >= {"report.html", "report.json", "receipts.json", "anchors.safetensors", "reference.safetensors"}
    others = without(nights.present, ids)["id"].to_pylist()
    before = release.search_many(others, "north", 5).to_pylist()

    result = ucan_dist.forget(output, [*ids, "broken-id"])

    assert (len(result.releases), len(result.removed), result.not_found) == (2, 1, [])
    assert traces_of(nights, output, ids) == traces([output], "broken-id", "north", []) == {}
    assert verify(Output(str(output))) == {}
    assert_whole(release, without(nights.present, ids))
    assert_whole(ucan_dist.load(output, nights.first.name), without(nights.table, ids))
    touched = {hit["query"] for hit in before if hit["id"] in ids}
    after = release.search_many(others, "north", 5).to_pylist()
    assert [hit for hit in after if hit["query"] not in touched] == [
        hit for hit in before if hit["query"] not in touched
    ]
    assert release.report.has_page


def test_the_next_night_keeps_the_work_and_the_gate_sees_no_loss(nights, output, capsys, request):
    ids = nights.table["id"].to_pylist()[2::3]  # A third of the rows is more than the gate lets an input lose.
    ucan_dist.forget(output, [*ids, "new-2x"])
    assert nights.run(output, queries=True).name == names(output)[-1]
    assert len(names(output)) == 2

    added = request.getfixturevalue("new_rows")
    capsys.readouterr()
    release = nights.run(output, queries=True)
    lines = stage_lines(capsys.readouterr().err)
    assert f"{FILES + 1} of {FILES + 2} parts were unchanged" in lines["apply"]
    assert "3 were kept" in lines["index"]
    assert_whole(release, without(pa.concat_tables([nights.present, added]), [*ids, "new-2x"]))
    assert release.report.rows.forgotten == 1 + len(nights.present) - len(without(nights.present, ids))
    assert not release.report.warnings
    assert "rows" not in [loss.figure for loss in release.report.comparison.losses]
    assert traces_of(nights, output, [ids[0], ids[240]]) == traces([output], "new-2x", "north", []) == {}


def test_a_run_in_flight_erases_its_release_before_it_publishes(nights, output, new_rows, monkeypatch):
    ids, results, original = ["id0002x", "id0901x"], [], build.apply

    def forget_first(*arguments):
        results.append(results or ucan_dist.forget(output, ids))
        return original(*arguments)

    monkeypatch.setattr(build, "apply", forget_first)
    release = nights.run(output, reuse=output)
    assert results[0].building == [release.name]
    assert_whole(release, without(pa.concat_tables([nights.present, new_rows]), ids))
    assert traces_of(nights, output, ids) == verify(Output(str(output))) == {}


def test_an_export_leaves_out_rows_that_are_not_erased_yet(nights, output, ucan, tmp_path):
    arguments = ("export", output, "--from", "south", "--within", "north", "--to")
    assert ucan(*arguments, tmp_path / "before").code == 0
    first = pq.read_table(tmp_path / "before").to_pylist()[0]
    add_tombstones(Output(str(output)), [first["query"], first["id"]], None)
    assert "holds other files" in ucan(*arguments, tmp_path / "before").err
    assert ucan(*arguments, tmp_path / "after").code == 0
    hits = pq.read_table(tmp_path / "after").to_pydict()
    assert first["query"] not in hits["query"]
    assert first["id"] not in hits["id"]
    assert len(set(hits["query"])) == pc.sum(pc.equal(nights.present["domain"], "south")).as_py() - 1


def test_tombstones_follow_a_reused_alignment_and_can_be_taken_back(nights, output, tmp_path):
    ucan_dist.forget(output, ["id0002x", "id0003x"])
    assert ucan_dist.unforget(output, "id0002x") == ["id0002x"]
    for release in (nights.run(tmp_path / "other", reuse=output), nights.run(output, reuse=output)):
        assert_whole(release, without(nights.present, ["id0003x"]))
