"""A run that reuses an alignment which was fitted in memory, or taken from a release, and then saved."""

import numpy as np
import pytest
from made_up import rotation
from pipeline_support import DIMENSION, aligned_vectors, cities, config, in_order, with_vectors, write_input

import ucan_dist
from ucan_dist import InputError
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.pipeline.request import Request


@pytest.fixture(scope="module")
def fitted():
    table = in_order(cities())
    vectors, keep = vector_matrix(table["vector"]), {"category": table["category"]}
    return table, ucan_dist.fit(vectors, table["domain"], keep, start="anchored", steps=0, seed=3)


def test_a_run_applies_a_saved_alignment_and_refuses_another_models_vectors(cluster, fitted, tmp_path):
    (table, alignment), align = fitted, {"reuse": tmp_path / "cities.ucan"}
    alignment.save(align["reuse"])
    vectors = vector_matrix(table["vector"])
    turned = with_vectors(table, vectors @ rotation(np.random.default_rng(0), DIMENSION))
    with pytest.raises(InputError, match="another embedding model"):
        ucan_dist.run(config(write_input(tmp_path / "turned", turned, 1), tmp_path / "refused", align=align))

    release = ucan_dist.run(config(write_input(tmp_path / "in", table, 1), tmp_path / "out", align=align))
    np.testing.assert_allclose(aligned_vectors(release), alignment.transform(vectors, table["domain"]), atol=1e-5)
    assert "train" not in release.report.seconds
    for name in ("south", "east"):
        # The run knows the fitted rows by their vectors, so it can only test on the rows that `fit` tested on.
        retested, first = release.report.domains[name], alignment.domains[name]
        assert retested.verdict == "verified"
        assert retested.after.precision == pytest.approx(first.after.precision, abs=0.005)
        assert retested.before.transfer == pytest.approx(first.before.transfer, abs=0.02)

    release.alignment.save(tmp_path / "again.ucan")
    assert b"examples" in release.folder.read("alignment/exhibits.json")
    assert b"examples" not in (tmp_path / "again.ucan").read_bytes()
    assert "data:image/png" in ucan_dist.Alignment.load(tmp_path / "again.ucan")._repr_html_()
    again = Request.of(config(tmp_path / "in", tmp_path / "other", align={"reuse": tmp_path / "again.ucan"})).reused
    assert (again.space, again.seed) == (release.space, 3)


def test_a_saved_alignment_that_does_not_suit_the_settings_is_refused_at_once(fitted, tmp_path, no_ray):
    (table, alignment), source = fitted, write_input(tmp_path / "in", fitted[0], 1)
    alignment.save(tmp_path / "cities")
    ucan_dist.fit(vector_matrix(table["vector"])[::20], table["domain"][::20], method="centre", normalise=False).save(
        tmp_path / "lengths"
    )
    for align, message in [
        ({"reuse": tmp_path / "cities", "target": "east"}, 'maps into "north"'),
        ({"reuse": tmp_path / "cities", "freeze_target": True}, "was built without it"),
        ({"reuse": tmp_path / "lengths"}, "normalise=False"),
        ({"reuse": source / "0.parquet"}, "nothing to reuse"),
    ]:
        with pytest.raises(InputError, match=message):
            ucan_dist.run(config(source, tmp_path / "out", align=align))
