import numpy as np
import pandas as pd
import pytest
import torch
from two_models import embed_twice, partners_found

import ucan_dist
from ucan_dist.align.model import Alignment, DomainMap
from ucan_dist.align.starts.from_pairs import PairedFit, PrincipalRows
from ucan_dist.config import Align
from ucan_dist.data.sampling import SampledRows
from ucan_dist.data.split import make_sample
from ucan_dist.device import CPU
from ucan_dist.errors import InputError

VECTORS, KINDS = embed_twice(2_000)
UNSEEN = slice(1_600, None)


def known(pair_count):
    """Return the things that each model has embedded: `pair_count` that both have, and then different ones."""
    return {"old": np.r_[:pair_count, 400:1_000], "new": np.r_[:pair_count, 1_000:1_600]}


def fit(things, match=None, **arguments):
    vectors = {name: VECTORS[name][rows] for name, rows in things.items()}
    return ucan_dist.fit(vectors, match=match or things, **{"target": "old", "steps": 0} | arguments)


def samples(vectors, name):
    rows = SampledRows(np.arange(len(vectors), dtype=np.uint64), vectors, {}, None)
    return make_sample(name, rows, rows, Align(), CPU)


def recall(alignment):
    return partners_found(*(alignment.transform(VECTORS[name][UNSEEN], name) for name in ("new", "old")))


@pytest.mark.parametrize("target", ["old", "new"])
def test_a_few_pairs_map_between_widths_in_either_direction(target):
    alignment = fit(known(30), target=target)
    (source,) = (report for name, report in alignment.domains.items() if name != target)
    assert (source.start, source.verdict, source.pairs) == ("matched", "verified", 30)
    assert alignment.widths == {"old": 16, "new": 24}
    assert alignment.transform(VECTORS["new"], "new").shape == (2_000, VECTORS[target].shape[1])
    assert recall(alignment) > 0.95
    assert recall(Alignment.from_files(*alignment.to_files())) == recall(alignment)


def test_unmatched_rows_make_up_for_fewer_pairs_than_dimensions():
    with_others, alone = fit(known(9)), fit({"old": np.arange(9), "new": np.arange(9)})
    assert recall(with_others) > max(0.85, recall(alone) + 0.1)


def test_a_tenth_of_wrong_pairs_costs_nothing():
    things = known(100)
    wrong = things["new"].copy()
    wrong[:10] = np.roll(wrong[:10], 1)
    alignment = fit(things, match=things | {"new": wrong})
    assert alignment.domains["new"].verdict == "verified"
    assert recall(alignment) > recall(fit(things)) - 0.01


def test_pairs_that_are_all_wrong_are_not_used_and_fail_the_domain():
    things = {"old": np.arange(1_500), "new": np.arange(230)}  # They are too few for the slow search for a rotation.
    report = fit(things, match=things | {"new": np.random.default_rng(0).permutation(230)}).domains["new"]
    assert report.verdict == "failed"
    assert report.start != "matched"
    assert "The pairs were not used" in report.reason


def test_rows_that_share_one_value_count_as_one_test():
    things = known(0)
    report = fit(things, match={name: KINDS[rows] for name, rows in things.items()}).domains["new"]
    assert (report.verdict, report.gain.queries) == ("unverified", 1)


def test_without_a_shared_value_nothing_is_verified():
    report = fit({"old": np.r_[:90], "new": np.r_[90:180]}).domains["new"]
    assert (report.verdict, report.pairs) == ("unverified", 0)
    assert "No row has a known partner" in report.reason


def test_with_no_pair_at_all_the_principal_axes_can_orient_a_map():
    things = known(0)
    target, source = (samples(VECTORS[name][rows], name) for name, rows in things.items())
    fitter = PairedFit(PrincipalRows(source), PrincipalRows(target), source.fitting, use_pairs=False)
    found = DomainMap(*fitter.affine_map(fitter.self_learn_without_pairs(seed=0), sharpen=False))
    assert partners_found(found(torch.from_numpy(VECTORS["new"][UNSEEN])).numpy(), VECTORS["old"][UNSEEN]) > 0.9


def test_the_paired_term_learns_what_no_linear_map_can():
    bent = VECTORS["new"] + 1.5 * np.abs(VECTORS["new"][:, ::-1])
    arguments = {"match": dict.fromkeys(VECTORS, np.arange(1_600)), "target": "old", "alpha": 1, "steps": 150}

    def top_hits(**settings):
        alignment = ucan_dist.fit({"old": VECTORS["old"][:1_600], "new": bent[:1_600]}, **arguments | settings)
        mapped = alignment.transform(bent[UNSEEN], "new"), alignment.transform(VECTORS["old"][UNSEEN], "old")
        return partners_found(*mapped, k=1)

    assert top_hits(batch=128) > max(top_hits(batch=128, pair_pull=0), top_hits(steps=0)) + 0.05


def test_labels_alone_map_between_widths():
    things = known(0)
    alignment = fit(things, keep={"kind": {name: KINDS[rows] for name, rows in things.items()}})
    assert (alignment.domains["new"].start, alignment.domains["new"].verdict) == ("anchored", "verified")
    assert recall(alignment) > 0.5


def test_pairs_beside_labels_find_the_very_row_and_its_kind():
    things = known(200)
    alignment = fit(things, keep={"kind": {name: KINDS[rows] for name, rows in things.items()}})
    report = alignment.domains["new"]
    assert (report.start, report.verdict, report.gain.measure) == ("matched", "verified", "recall")
    assert report.after.precision > 3 * report.after.chance
    assert recall(alignment) > 0.95


def test_a_few_pairs_do_not_spoil_domains_that_already_share_a_space():
    things, rng = known(12), np.random.default_rng(0)
    shifted = VECTORS["old"] + 0.2 * rng.normal(size=16) + 0.03 * rng.normal(size=(2_000, 16))
    vectors = {"old": VECTORS["old"][things["old"]], "new": shifted[things["new"]]}
    alignment = ucan_dist.fit(vectors, match=things, target="old", steps=0)
    mapped = alignment.transform(shifted[UNSEEN], "new"), alignment.transform(VECTORS["old"][UNSEEN], "old")
    assert partners_found(*mapped, k=1) > 0.9


def test_a_frozen_target_comes_out_as_it_went_in():
    things = known(60)
    labels = {"kind": {name: KINDS[rows] for name, rows in things.items()}}
    alignment = fit(things, keep=labels, freeze_target=True)
    np.testing.assert_allclose(alignment.transform(VECTORS["old"], "old"), VECTORS["old"], atol=1e-6)
    assert partners_found(alignment.transform(VECTORS["new"][UNSEEN], "new"), VECTORS["old"][UNSEEN]) > 0.95


def test_one_table_of_rows_gives_the_same_maps_as_a_dict_and_a_pairs_table_as_good():
    things = known(60)
    frame = pd.DataFrame(
        [(name, f"{name}-{row}", row, VECTORS[name][row]) for name, rows in things.items() for row in rows],
        columns=["model", "id", "thing", "vector"],
    ).sample(frac=1, random_state=0)
    by_column = ucan_dist.fit(frame.vector, frame.model, match=frame.thing, target="old", steps=0)
    aligned = by_column.transform(frame.vector, frame.model)
    np.testing.assert_allclose(aligned, fit(things).transform(frame.vector, frame.model), atol=1e-5)

    # The table has the target on its source side, and pairs whose ids are not in the input.
    pairs = pd.DataFrame(
        [(f"old-{row}", "old", f"new-{row}", "new") for row in range(300)],
        columns=["source_id", "source_domain", "target_id", "target_domain"],
    )
    by_table = ucan_dist.fit(frame.vector, frame.model, pairs=pairs, ids=frame.id, target="old", steps=0)
    assert (by_table.domains["new"].verdict, by_table.domains["new"].pairs) == ("verified", 60)
    assert recall(by_table) > 0.95


ONE_PAIR = {"source_id": ["x"], "source_domain": ["new"], "target_id": ["y"], "target_domain": ["old"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"match": np.arange(20)}, "should be a dict by domain too"),
        ({"match": "id"}, "the column itself, and not its name"),
        ({"match": {"olde": np.arange(10)}}, "Did you mean old"),
        ({"match": {"old": np.arange(9)}}, '10 vectors and 9 values in `match` for "old"'),
        ({"domains": "old"}, "leave `domains` out"),
        ({"pairs": [("x", "y")]}, "should be a table or a path"),
        ({"pairs": {"source": ["x"]}}, 'Column "source_id" is not in `pairs`'),
        ({"pairs": ONE_PAIR}, "has both of its ids in the input.*Without `ids`"),
        ({"pairs": ONE_PAIR | {"source_domain": ["NEW"]}}, "The pairs name NEW, old"),
        ({"method": "muse"}, "needs vectors of one width, and new has 24, old has 16"),
        ({"method": "centre", "freeze_target": True}, "freeze_target needs method auto"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ucan_dist.fit({name: rows[:10] for name, rows in VECTORS.items()}, target="old", **arguments)


def test_a_row_of_the_wrong_width_is_refused():
    ragged = [*VECTORS["old"][:5], *VECTORS["new"][:4], VECTORS["old"][0]]
    with pytest.raises(InputError, match=r'In domain "new".* one length'):
        ucan_dist.fit(ragged, ["old"] * 5 + ["new"] * 5)
    with pytest.raises(InputError, match='16 dimensions, and the alignment 24 for "new"'):
        fit({"old": np.arange(20), "new": np.arange(20)}).transform(VECTORS["old"], "new")


@pytest.mark.parametrize("seed", range(3))
def test_matched_domains_of_two_distinct_vectors_are_fitted_and_not_verified(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.integers(2, size=600)
    vectors = {name: rng.normal(size=(2, 8))[kinds] for name in ("old", "new")}
    alignment = ucan_dist.fit(vectors, match=dict.fromkeys(vectors, np.arange(600)), target="old")
    assert alignment.domains["new"].verdict != "verified"
    assert np.isfinite(alignment.transform(vectors["new"], "new")).all()
