"""Stored releases: one in format 1 with none of its optional files, and one in each later format.

Beside each, `answers.json` has what it gave when it was written.
"""

import json
import shutil

import numpy as np
import pytest
from paths import FORMAT1, FORMAT2, FORMAT3
from pipeline_support import assert_whole, config, names, write_input

import ucan_dist
from ucan_dist.demo import made_up_cities
from ucan_dist.release.cleanup import remove
from ucan_dist.release.output import Output


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FORMAT1 / "out", tmp_path / "out")


@pytest.mark.parametrize(
    ("folder", "verdict"),
    [(FORMAT1, "1 verified"), (FORMAT2, "1 unverified"), (FORMAT3, "1 unverified")],
    ids=["1", "2", "3"],
)
def test_it_gives_the_answers_that_it_gave(folder, verdict, tmp_path, ucan):
    stored = shutil.copytree(folder / "out", tmp_path / "out")
    release, answers = ucan_dist.load(stored), json.loads((folder / "answers.json").read_text())
    for id, within in (("south-0", "north"), ("north-0", "south")):
        hits = release.search(id, within, 5)
        assert [hit.id for hit in hits] == [hit[0] for hit in answers[id]]
        np.testing.assert_allclose([hit.score for hit in hits], [hit[2] for hit in answers[id]], atol=1e-4)
    np.testing.assert_allclose(release.alignment.transform([answers["raw"]], "south")[0], answers["aligned"], atol=1e-4)
    np.testing.assert_allclose(release.align_vectors([answers["raw"]], "south")[0], answers["aligned"], atol=1e-4)
    assert len(release.recommend(["south-0", "south-1"], "north")) == 15
    assert verdict in ucan("report", stored).out


def test_a_query_can_expect_a_release_or_a_space(stored, ucan):
    release = ucan_dist.load(stored)
    for kind, actual in (("release", release.name), ("space", release.space)):
        assert ucan_dist.load(stored, **{f"expect_{kind}": actual}).name == release.name
        with pytest.raises(ucan_dist.ReleaseConflict) as conflict:
            ucan_dist.load(stored, **{f"expect_{kind}": "other"})
        assert (conflict.value.release, conflict.value.space) == (release.name, release.space)
        for verb in ("search", "recommend"):
            query = (verb, stored, "south-0", "--within", "north", f"--expect-{kind}")
            assert ucan(*query, actual).code == 0
            refused = ucan(*query, "other")
            assert (refused.code, refused.out, str(conflict.value) in refused.err) == (2, "", True)


def test_its_alignment_is_reused_and_it_is_removed_whole(cluster, stored, tmp_path):
    table = made_up_cities({"north": 400, "south": 200}, 8)
    release = ucan_dist.run(config(write_input(tmp_path / "in", table, 1), stored, align={"reuse": stored}))
    assert_whole(release, table)
    assert remove(Output(str(stored)), names(stored)[0])
    assert names(stored) == [release.name]


@pytest.mark.parametrize("reuse", [True, False])
def test_it_is_the_baseline_of_the_next_release(cluster, stored, tmp_path, reuse):
    table = made_up_cities({"north": 400, "south": 200}, 8)
    scrambled = table.set_column(2, "vector", table["vector"].take([*range(400), *range(599, 399, -1)]))
    align = {"reuse": stored} if reuse else {"steps": 0}
    with pytest.raises(ucan_dist.NotPublished, match=r'In "south".*joined to the right ids'):
        ucan_dist.run(config(write_input(tmp_path / "in", scrambled, 1), stored, align=align))
