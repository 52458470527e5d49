"""Nights in one output: the aligned vectors stay in one space, or the release is held back."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from made_up import rotation
from paths import FORMAT1
from pipeline_support import (
    ALIGN,
    DIMENSION,
    aligned,
    aligned_vectors,
    cities,
    config,
    only,
    stage_lines,
    training_arguments,
    with_vectors,
    write_file,
    write_input,
)

import ucan_dist
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.data.keys import row_keys
from ucan_dist.data.lineage import Lineage, short_hashes
from ucan_dist.demo import made_up_cities
from ucan_dist.release.anchors import AnchorFile
from ucan_dist.release.manifest import ANCHORS, LINEAGE


def night(table, output, fresh=False, **align):
    source = output.parent / f"in-{len(list(output.parent.glob('in-*')))}"
    return ucan_dist.run(config(write_input(source, table, 1), output, align=align), fresh=fresh)


def cosines(before, after):
    """The mean cosine of each domain's ids between two releases, read from their Parquet files."""
    old, new = (aligned(release).to_pandas().set_index("id") for release in (before, after))
    shared = new.index.intersection(old.index)
    products = (np.stack(old.vector[shared]) * np.stack(new.vector[shared])).sum(1)
    return {name: products[new.domain[shared] == name].mean() for name in new.domain[shared].unique()}


def turned(table, noise=0.05):
    rng, rows = np.random.default_rng(1), vector_matrix(table["vector"])
    return with_vectors(table, (rows + noise * rows.std() * rng.normal(size=rows.shape)) @ rotation(rng, rows.shape[1]))


def widened(table, width):
    """Random features, which fill every one of the new dimensions."""
    rows = vector_matrix(table["vector"])
    weights = np.random.default_rng(1).normal(size=(rows.shape[1], width)) / rows.std() / rows.shape[1] ** 0.5
    return with_vectors(table, np.sin(1.5 * rows @ weights))


def origins(release):
    return {name: domain.origin for name, domain in release.report.domains.items()}


def test_a_retrained_model_and_a_renamed_target_stay_in_the_space(cluster, trained, output, ucan):
    first, table = trained.release, turned(cities())
    table = table.set_column(1, "domain", pc.replace_substring(table["domain"], "north", "polar"))
    second = night(table.slice(5), output, **ALIGN)
    report, change = second.report, second.report.space_change

    assert (report.target, change.renamed, sorted(change.retrained)) == (
        "polar",
        {"polar": "north"},
        ["east", "polar", "south"],
    )
    assert set(origins(second).values()) == {"carried"}
    assert "train" not in report.seconds
    measured = cosines(first, second)
    assert min(measured.values()) > 0.99
    for name, domain in report.domains.items():
        assert domain.checks.movement.cosine == pytest.approx(measured[name], abs=0.002)
    assert 0.8 < change.movement.hits_kept < 1
    assert report.domains["south"].verdict == "verified"
    assert json.loads(ucan("report", output, "--json").out)["space"] == second.space == first.space
    assert pq.read_table(report.aligned).schema.metadata[b"ucan_dist.space"].decode() == first.space

    # The deleted rows have left the anchors, and the rows that were fitted on are known under the new name.
    anchors = AnchorFile.from_bytes(second.manifest.read(second.folder, ANCHORS)).domains["polar"]
    keys = row_keys(*(only(table, "polar")[column].combine_chunks() for column in ("id", "domain")))
    assert sorted(anchors.ids) == sorted(keys[5:] >> np.uint64(32))
    fitted = Lineage.from_bytes(second.manifest.read(second.folder, LINEAGE)).domains["polar"]
    assert (~np.isin(short_hashes(keys), fitted.hashes)).sum() == fitted.test_rows

    # A raw vector of the first model finds its own row only if it names its release.
    row = only(cities(), "north").slice(7, 1).to_pylist()[0]
    assert second.search_vector(row["vector"], "polar", "polar", 1)[0].id != row["id"]
    for name in ("north", "polar"):
        assert second.search_vector(row["vector"], name, "polar", 1, vector_release=first.name)[0].id == row["id"]
    query = ("--vector", json.dumps(row["vector"]), "--domain", "polar", "--within", "polar", "--json")
    assert json.loads(ucan("search", output, *query, "--vector-release", first.name).out)[0]["id"] == row["id"]
    assert "does not have" in ucan("search", output, *query, "--vector-release", "gone").err


def test_an_ordinary_night_keeps_its_maps_and_reads_only_the_new_file(cluster, small_parts, trained, tmp_path, ucan):
    output, source, table = shutil.copytree(trained.output, tmp_path / "out"), tmp_path / "in", cities()
    command = training_arguments(write_input(source, table.slice(10), 2), output)
    assert list(stage_lines(ucan(*command).err)) == ["scan", "sample", "compare", "apply", "check", "index", "publish"]
    write_file(source, "new.parquet", table.slice(0, 10))
    lines, release = stage_lines(ucan(*command).err), ucan_dist.load(output)
    assert ("sample" in lines, lines["apply"].endswith("4 of 5 parts were unchanged")) == (False, True)
    np.testing.assert_allclose(aligned_vectors(release), aligned_vectors(trained.release), atol=1e-6)
    assert (release.report.space_change.movement.hits_kept, set(origins(release).values())) == (1, {"kept"})
    assert ucan(*command).err.startswith("Nothing has changed")


def test_only_a_map_that_has_clearly_fallen_behind_is_replaced(cluster, tmp_path):
    table, output = cities(), tmp_path / "out"
    labels, is_east = np.array(table["category"].to_pylist()), np.array(table["domain"].to_pylist()) == "east"
    labels[is_east] = np.random.default_rng(0).permutation(labels[is_east])
    first = night(table.set_column(3, "category", pa.array(labels)), output, steps=0, start="anchored")
    assert first.report.domains["east"].verdict != "verified"

    second = night(table.take(np.flatnonzero(np.arange(len(table)) % 7)), output, steps=0, start="anchored")
    assert origins(second) == {"north": "kept", "east": "fitted", "south": "kept"}
    assert [second.report.domains[name].verdict for name in ("east", "south")] == ["verified", "verified"]
    assert cosines(first, second)["south"] == pytest.approx(1, abs=1e-5)
    assert second.report.domains["south"].test_rows < first.report.domains["south"].test_rows


@pytest.mark.parametrize(("width", "fresh"), [(DIMENSION + 8, False), (DIMENSION - 4, False), (DIMENSION + 8, True)])
def test_a_model_of_a_like_width_stays_in_the_space(cluster, trained, output, width, fresh):
    rows = vector_matrix(cities()["vector"])
    turn = rotation(np.random.default_rng(1), max(width, DIMENSION))[:DIMENSION, :width]
    second = night(with_vectors(cities(), rows @ turn), output, fresh, **ALIGN)
    assert (second.space, second.report.dimension) == (trained.release.space, DIMENSION)
    assert min(cosines(trained.release, second).values()) > 0.8
    reviewed = night(with_vectors(cities(), rows @ turn).filter(np.arange(len(rows)) % 7 > 0), output, **ALIGN)
    assert (reviewed.space, "compare" in reviewed.report.seconds) == (second.space, True)


def test_much_wider_vectors_are_held_back_until_a_new_space_is_asked_for(cluster, trained, output):
    first, table = trained.release, widened(cities(), 6 * DIMENSION)
    with pytest.raises(ucan_dist.NotPublished, match=r"288 dimensions and the space has 48.*align\.space: new"):
        night(table, output, steps=0, start="anchored")
    second = night(table, output, steps=0, start="anchored", space="new")
    assert (second.space != first.space, second.report.dimension) == (True, 6 * DIMENSION)
    with pytest.raises(ucan_dist.InputError, match=f"is in space {first.space}"):
        second.search_vector(np.ones(DIMENSION), "south", "north", vector_release=first.name)


def test_a_release_of_format_1_is_the_first_night(cluster, tmp_path):
    output = shutil.copytree(FORMAT1 / "out", tmp_path / "out")
    first = ucan_dist.load(output)
    second = night(turned(made_up_cities({"north": 400, "south": 200}, 8)), output, steps=0, start="anchored")
    assert (second.space, set(origins(second).values())) == (first.space, {"fitted"})
    assert min(cosines(first, second).values()) > 0.9
