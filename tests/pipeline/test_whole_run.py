"""Whole runs on a two-node cluster, from input to search."""

import json
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from pipeline_support import (
    ALIGN,
    SIZES,
    UCAN,
    aligned,
    aligned_vectors,
    arguments,
    assert_whole,
    cities,
    config,
    read_folder,
    stage_lines,
    tree,
    write_input,
)

import ucan_dist
from ucan_dist.pipeline import export
from ucan_dist.storage.folder import Folder

STAGES = ["scan", "sample", "start", "tune", "train", "baselines", "apply", "check", "index", "publish"]


def test_a_run_searches_alpha_trains_and_publishes(trained):
    release, lines = trained.release, stage_lines(trained.stderr)
    assert_whole(release, cities())
    assert list(lines) == STAGES
    assert lines["tune"].startswith("2 trials for each of 2 domains, in 1 rung; chose alpha")
    assert release.report.target == "north"
    for name in ("south", "east"):
        report = release.report.domains[name]
        assert report.verdict == "verified"
        assert report.alpha in ALIGN["alpha"]
        assert report.after.precision > 3 * report.before.precision
        assert report.after.precision > 3 * report.baselines["centre"].precision
        assert report.gain.outcome == "better"
    assert [search.gain.outcome for search in release.report.between_sources.searches] == ["better"] * 2


def test_samples_do_not_depend_on_file_order_or_worker_count(cluster, tmp_path, small_parts):
    def run(name, table, files, workers):
        align, source = {"method": "centre", "sample_rows": 300}, write_input(tmp_path / name, table, files)
        return ucan_dist.run(
            config(source, tmp_path / f"{name}-out", align=align, resources={"train_workers": workers})
        )

    table = cities()
    first, other = run("a", table, 1, 1), run("b", table.take(np.random.default_rng(0).permutation(len(table))), 5, 4)
    assert 30 < first.report.domains["south"].test_rows < 60  # 15% of a sample, not of the domain
    assert first.report.domains["south"].before == other.report.domains["south"].before
    for name in SIZES:
        assert (first.alignment.maps[name].bias == other.alignment.maps[name].bias).all()


@pytest.mark.parametrize(
    "setting",
    [
        {"align__method": "centre"},
        {"align__start": "anchored", "align__steps": 0},
        {"align__start": "centre", "align__use_labels": "false"},
    ],
)
def test_nothing_to_train_needs_neither_tune_nor_train(cluster, tmp_path, ucan, monkeypatch, setting):
    monkeypatch.setattr("ucan_dist.pipeline.tuner.run_tuner", lambda *_: pytest.fail("Tune was started."))
    monkeypatch.setattr("ucan_dist.pipeline.trainer.run_trainer", lambda *_: pytest.fail("Train was started."))
    done = ucan(*arguments(write_input(tmp_path / "in", cities()), tmp_path / "out", **setting))
    assert done.code == 0, done.err
    assert stage_lines(done.err)["tune"].endswith("; chose the start alone for 2 domains")
    assert stage_lines(done.err)["train"].startswith("nothing to train")
    release = ucan_dist.load(tmp_path / "out")
    assert_whole(release, cities())
    assert not release.alignment.maps["south"].layers


def test_float16(trained, tmp_path):
    release = ucan_dist.run(config(trained.config.input, tmp_path, dtype="float16", align={"reuse": trained.output}))
    assert aligned(release)["vector"].type.value_type == pa.float16()
    assert_whole(release, cities(), tolerance=1e-3)


def test_the_command_runs_on_the_cluster_at_an_address(cluster, trained, store):
    source, output = write_input(f"{store.uri}/in", cities()), f"{store.uri}/out"
    command = [*UCAN, *arguments(source, output, align__reuse=trained.output), "--address", cluster.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert list(stage_lines(done.stderr)) == ["scan", "apply", "check", "index", "publish"]
    assert all(" s  " in line or " running for " in line for line in done.stderr.splitlines()), done.stderr
    release = ucan_dist.load(output)
    assert done.stdout.startswith(f"Release {release.name}")
    assert release.report.aligned.startswith(output)
    assert release.report.traffic["apply"].read > 0 < release.report.traffic["apply"].written
    np.testing.assert_allclose(aligned_vectors(release), aligned_vectors(trained.release), atol=1e-5)


def test_json_has_the_promised_shapes(trained, ucan):
    hits = json.loads(ucan("search", trained.output, "south-3", "--within", "east", "-k", 4, "--json").out)
    assert hits == [hit._asdict() for hit in trained.release.search("south-3", "east", 4)]
    assert [{name: type(value) for name, value in hit.items()} for hit in hits] == 4 * [
        {"id": str, "domain": str, "score": float}
    ]
    report = json.loads(ucan("report", trained.output, "--json").out)
    assert report["release"] == trained.release.name
    assert report["rows"] == {"read": 3_000, "indexed": 3_000, "rejected": 0}
    assert {name: domain["rows"] for name, domain in report["domains"].items()} == SIZES
    assert report["domains"]["north"]["verdict"] == "target"
    assert list(report["seconds"]) == STAGES[:-1]
    assert read_folder(Folder.at(report["aligned"])).column_names == ["id", "domain", "vector", "category"]


def test_the_report_shows_every_domain_and_baseline(trained, ucan):
    text = ucan("report", trained.output).out
    assert "3,000 rows in 3 domains, mapped into north. 2 verified." in text
    assert all(word in text for word in (*SIZES, "centre", "kept AUC"))


@pytest.mark.parametrize(("within", "where"), [("east", {}), ("south", {"category": ["bar", "gym"]})])
def test_export_equals_search(trained, ucan, tmp_path, within, where):
    filters = [f"--where={name}={value}" for name, values in where.items() for value in values]
    done = ucan("export", trained.output, "--from", "south", "--within", within, "-k", 3, "--to", tmp_path, *filters)
    assert done.code == 0, done.err
    (tmp_path / "_SUCCESS").unlink()
    exported = read_folder(Folder.at(str(tmp_path))).sort_by([("query", "ascending"), ("rank", "ascending")])
    ids = sorted(f"south-{number}" for number in range(SIZES["south"]))
    searched = trained.release.search_many(ids, within, 3, where)
    assert exported["query"].to_pylist() == np.repeat(ids, 3).tolist()
    assert exported["id"].to_pylist() == searched["id"].to_pylist()
    np.testing.assert_allclose(exported["score"], searched["score"], atol=1e-5)


def test_an_export_to_all_domains_names_each_hits_domain_and_gives_its_fields(trained, ucan, tmp_path):
    flags = "--fields", "category", "--exclude", "south-1", "--where", "category!=bar", "-k", 2
    assert ucan("export", trained.output, "--from", "east", "--to", tmp_path, *flags).code == 0
    (tmp_path / "_SUCCESS").unlink()
    exported = read_folder(Folder.at(str(tmp_path))).sort_by([("query", "ascending"), ("rank", "ascending")])
    options = {"k": 2, "where": {"category": {"!=": "bar"}}, "fields": ["category"], "exclude": ["south-1"]}
    searched = trained.release.search_many(exported["query"][::2], **options)
    assert exported.select(["id", "domain", "fields"]) == searched.select(["id", "domain", "fields"])


def test_an_export_goes_on_from_its_files_and_refuses_others(trained, ucan, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "TASK_QUERIES", 400)
    command = ["export", trained.output, "--from", "south", "--within", "east", "--to", tmp_path]
    assert ucan(*command).code == 0
    lost, *others = sorted(tmp_path.glob("*.parquet"))
    content, written = lost.read_bytes(), [file.stat().st_ino for file in others]
    lost.unlink()
    assert ucan(*command).code == 0
    assert (lost.read_bytes(), [file.stat().st_ino for file in others]) == (content, written)

    before, refused = tree(tmp_path), ucan(*command, "-k", 3)
    assert (refused.code, tree(tmp_path)) == (2, before)
    assert "holds other files" in refused.err
