"""How strongly features are embedded."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.svm import LinearSVC

import ucan_dist
from ucan_dist import InputError, cli
from ucan_dist.apps.measure import mlp_probe, strength, svm
from ucan_dist.apps.measure.sample import ROWS_PER_CLASS, FeatureSample
from ucan_dist.apps.measure.settings import MeasureSettings
from ucan_dist.apps.measure.splits import held_out_masks
from ucan_dist.numerics.mlp import FusedAdamW
from ucan_dist.storage.hashing import hash_vectors


def linear(vectors, values, **settings):
    return ucan_dist.measure(vectors, {"f": values}, nonlinear=False, **settings).features["f"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def frame():
    """The domain is plain to see, the kind shows through noise, and the price follows one coordinate."""
    rng, vectors = np.random.default_rng(0), normal(600, 6)
    domain, kind = rng.integers(2, size=600), rng.choice(4, 600, p=[0.6, 0.25, 0.1, 0.05])
    vectors[:, 0] += 8 * domain
    vectors[:, 1:3] += normal(4, 2, seed=5)[kind]
    price = np.exp(vectors[:, 3].astype(float) + 3).round(2)
    columns = {"domain": np.array(["NA", "01"])[domain], "kind": kind, "price": price}
    return pd.DataFrame({"id": range(600), "vector": list(vectors), **columns})


@pytest.mark.parametrize(("rows", "dimension", "gap"), [(500, 8, 0.0), (500, 8, 2.0), (400, 5, 30.0), (60, 100, 1.0)])
def test_the_stacked_svms_are_those_of_scikit_learn(rows, dimension, gap):
    rng = np.random.default_rng(0)
    codes, train = rng.choice(3, rows, p=[0.7, 0.25, 0.05]), np.arange(rows) % 5 > 0
    vectors = (normal(rows, dimension) @ normal(dimension, dimension, seed=1)) / dimension
    vectors += gap * normal(3, dimension, seed=2)[codes] / dimension
    signs = np.where(codes == np.arange(3)[:, None], 1, -1)
    stacked = svm.StackedLinearSVC(vectors, 3.0).fit_scores((signs * train).astype(np.float32))
    expected = LinearSVC(C=3.0, tol=1e-8, dual=False).fit(vectors[train], codes[train]).decision_function(vectors).T
    assert np.abs(stacked - expected).max() < 0.02


def test_the_figures_are_those_of_scikit_learn_on_the_same_splits(frame):
    vectors, codes = np.stack(frame.vector), frame.kind.to_numpy()
    measured = strength.measure_strength("kind", vectors, codes, len(codes), MeasureSettings(nonlinear=False))
    rows, aucs, right = strength.standardise(vectors) / 6**0.5, [], []
    for out in held_out_masks(codes, np.arange(len(codes)), 0):
        assert np.abs(np.bincount(codes[out]) - np.bincount(codes) / 5).max() < 1
        scores = LinearSVC(C=svm.C, tol=1e-8).fit(rows[~out], codes[~out]).decision_function(rows[out])
        aucs.append(np.mean([roc_auc_score(codes[out] == code, scores[:, code]) for code in range(4)]))
        right += list(scores.argmax(1) == codes[out])
    expected = np.mean(aucs), np.std(aucs, ddof=1), np.mean(right)
    assert (measured.auc, measured.auc_std, measured.accuracy) == pytest.approx(expected, abs=2e-3)


def test_the_networks_steps_are_those_of_torchs_own_gradients_and_adamw():
    inputs, codes = normal(2, 32, 5), np.arange(64).reshape(2, 32) % 3
    stack = mlp_probe.StackedMLP(2, 3, inputs[0], np.random.default_rng(0))
    first, first_bias, second, second_bias = layers = [
        torch.tensor(layer, requires_grad=True) for layer in stack.layers
    ]
    optimiser = FusedAdamW(layers, weight_decay=mlp_probe.WEIGHT_DECAY)
    for _ in range(5):
        stack.backpropagate(inputs, np.eye(3, dtype=np.float32)[codes])
        stack.update(0.01)
        logits = (torch.tensor(inputs) @ first + first_bias).relu() @ second + second_bias
        optimiser.step(2 * torch.nn.functional.cross_entropy(logits.mT, torch.tensor(codes)), 0.01)
    for ours, theirs in zip(stack.layers, layers, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=2e-4)


def test_a_small_file_loads_neither_torch_nor_scikit_learn_and_torch_gives_the_same(frame, tmp_path, monkeypatch):
    frame.to_parquet(path := tmp_path / "a.parquet")
    script = "import sys, ucan_dist.cli as cli; cli.main(); assert not {'torch', 'scipy'} & set(sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, "measure", path, "--feature", "kind", "--json"])
    small = json.loads(printed)["features"]["kind"]
    monkeypatch.setattr(strength, "TORCH_WORK", 0)
    large = ucan_dist.measure(path, "kind").features["kind"]
    for figure in ("auc", "nonlinear_auc", "accuracy", "balanced_accuracy"):
        assert getattr(large, figure) == pytest.approx(small[figure], abs=0.005)


def test_tied_scores_count_as_in_scikit_learn():
    scores, codes = normal(3, 100).round(), np.arange(100) % 2
    expected = [roc_auc_score(codes == code, scores[code]) for code in range(2)]
    assert strength.class_aucs(scores, codes) == pytest.approx(expected)


def test_the_splits_hold_out_each_row_twice_with_its_copies_and_warn_of_no_tiny_class(recwarn):
    codes, groups = np.r_[np.arange(200) % 2, 2], np.r_[np.arange(200) // 4, 200]
    masks = held_out_masks(codes, groups, 0)
    assert (masks[:5].sum(0) == 1).all()
    assert (masks[5:].sum(0) == 1).all()
    assert np.array_equal(masks[:, :200], masks[:, :200:4].repeat(4, 1))
    assert not recwarn


def test_ratings_tell_plain_faint_bent_and_absent_features_apart():
    vectors, noise = normal(1_000, 6), normal(2, 1_000, seed=1)
    features = {
        "major": vectors[:, 0] + 0.2 * noise[0] > 0,
        "minor": vectors[:, 0] + 2 * noise[0] > 0,
        "non-linear": vectors[:, 0] * vectors[:, 1] > 0,
        "none": noise[1] > 1.3,
    }
    result = ucan_dist.measure(vectors, features).features
    assert [feature.rating for feature in result.values()] == list(features)
    assert result["non-linear"].nonlinear_auc > 0.95
    assert result["none"].accuracy > 0.85 > 0.6 > result["none"].balanced_accuracy


def test_the_command_prints_the_fixed_shape_and_a_table(frame, tmp_path, capsys):
    frame[:200].rename(columns={"kind": "ki\x1bnd"}).to_parquet(path := tmp_path / "vectors.parquet")
    assert cli.main(["measure", str(path), "--feature", "domain", "--feature", "ki\x1bnd", "price", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["rows"], result["dim"], list(result["features"])) == (200, 6, ["domain", "ki\x1bnd", "price"])
    assert (result["features"]["domain"]["auc"], result["features"]["domain"]["classes"]) == (1, 2)
    settings = ["--set", "thresholds.price=[30, 10]", "--set", "nonlinear=false"]
    assert cli.main(["measure", str(path), "--feature", "ki\x1bnd", "price", *settings]) == 0
    text = capsys.readouterr().out
    assert "price was cut into classes at 10, 30." in text
    assert "\x1b" not in text


def test_arrays_and_every_layout_of_files_agree(frame, tmp_path):
    names, vectors = ["domain", "kind", "price"], np.stack(frame.vector)
    frame = frame.assign(kind=frame.kind.where(frame.id > 2), price=frame.price.where(frame.id > 4))
    expected = ucan_dist.measure(vectors, frame[names], nonlinear=False)
    assert [(feature.classes, feature.nulls) for feature in expected.features.values()] == [(2, 0), (4, 3), (2, 5)]

    printed = frame.assign(vector=[str(row.round(6).tolist()) for row in vectors.astype(float)])
    printed[::-1].rename(columns=str.upper).to_csv(tmp_path / "whole.csv", sep=";", decimal=",")
    for name, rows in frame.drop(columns=["id", "domain"]).groupby(frame.domain):
        for path in (tmp_path / "hive" / f"city={name}" / "part-0.parquet", tmp_path / "named" / f"{name}.parquet"):
            path.parent.mkdir(parents=True, exist_ok=True)
            rows.to_parquet(path, index=False)
    (tmp_path / "npy").mkdir()
    np.save(tmp_path / "npy" / "a.npy", vectors)
    frame[names].to_csv(tmp_path / "npy" / "a.csv", index=False)
    for layout in ("whole.csv", "hive", "named", "npy"):
        result = ucan_dist.measure(tmp_path / layout, names, nonlinear=False).features
        for name, feature in expected.features.items():
            assert result[name].auc == pytest.approx(feature.auc, abs=1e-4)
            assert (result[name].nulls, result[name].thresholds) == (feature.nulls, feature.thresholds)


def test_a_file_needs_no_id_or_domain_and_bad_vectors_are_counted(frame, tmp_path):
    broken = frame[["vector", "kind"]].assign(vector=[None, np.full(6, np.nan, np.float32), *frame.vector[2:]])
    broken.to_parquet(path := tmp_path / "part-0.parquet")
    result = ucan_dist.measure(path, "kind", nonlinear=False)
    assert (result.rows, sum(result.rejected.values())) == (598, 2)
    assert result.features["kind"] == linear(np.stack(frame.vector[2:]), frame.kind[2:])
    broken.assign(kind=[0, 0, *[1] * 598]).to_parquet(path)
    with pytest.raises(InputError, match=r"one class\. Skipped 2 rows"):
        ucan_dist.measure(path, "kind")


def test_numbers_are_cut_unless_they_are_a_few_codes(frame):
    vectors, integers = np.stack(frame.vector), np.arange(600) % 60
    assert linear(vectors, frame.price).thresholds == [frame.price.quantile(interpolation="lower")]
    assert linear(vectors, frame.price, thresholds={"f": 20}) == replace(
        linear(vectors, frame.price > 20), thresholds=[20]
    )
    assert (linear(vectors, frame.kind).classes, linear(vectors, integers).classes) == (4, 2)
    assert linear(vectors, integers, classes="f").classes == linear(vectors, integers.astype(str)).classes == 60
    assert linear(vectors, frame.kind, thresholds={"f": "median"}).thresholds == [0]
    assert linear(vectors, np.minimum(frame.price, 10)).auc > 0.95  # most are at the top
    assert linear(vectors, pd.to_datetime(frame.price, unit="D")).auc == linear(vectors, frame.price).auc
    assert linear(vectors, pd.to_timedelta(integers, unit="min")).thresholds == [29 * 60]


def test_rare_classes_are_counted_and_not_scored(frame):
    kinds = frame.kind.astype(str).where(frame.id >= 40, "one of " + frame.id.astype(str))
    result, fewer = (linear(np.stack(frame.vector), kinds, most_classes=most) for most in (500, 3))
    assert (result.classes, result.unscored_classes, fewer.classes, fewer.unscored_classes) == (4, 40, 3, 41)
    assert result.auc == pytest.approx(linear(np.stack(frame.vector), frame.kind).auc, abs=0.03)


def test_copies_of_a_vector_do_not_leak_across_the_split():
    """The labels are noise, so only a probe that has seen a row's copy can know its label."""
    originals, labels = np.repeat(normal(200, 120), 8, 0), np.repeat(np.arange(200) % 2, 8)
    exact, rounded, apart = (linear(originals + size * normal(1_600, 120, seed=1), labels) for size in (0, 1e-4, 0.1))
    assert max(exact.auc, rounded.auc) < 0.65 < 0.95 < apart.auc


def test_neither_scale_nor_one_huge_row_matters(frame):
    vectors = np.stack(frame.vector)
    expected, spoilt = linear(vectors, frame.kind).auc, vectors.copy()
    spoilt[0] *= 1e6
    for changed in (vectors * 1e-20, vectors * 1e30, vectors + 1_000, spoilt, np.c_[vectors, np.ones(600)]):
        assert linear(changed, frame.kind).auc == pytest.approx(expected, abs=0.015)
    lengths = np.abs(vectors[:, 4:]) * np.where(frame.kind == 0, 1, 20)[:, None]
    assert linear(lengths, frame.kind == 0).auc > 0.95 > 0.6 > linear(lengths, frame.kind == 0, normalise=True).auc


@pytest.mark.parametrize("most_classes", [2, 500])
def test_a_sample_is_bounded_and_the_same_in_any_order(most_classes):
    vectors, rng, samples = normal(20_000, 2), np.random.default_rng(0), []
    values = pa.array(np.r_[[2] * 30, rng.integers(2, size=19_970)], mask=np.arange(20_000) >= 15_000)
    for batches in ([np.arange(20_000)], np.split(rng.permutation(20_000), 40), np.split(np.arange(20_000)[::-1], 8)):
        samples.append(sample := FeatureSample(300, most_classes, 0))
        for rows in batches:
            sample.add(values.take(rows), vectors[rows], hash_vectors(vectors[rows]))
            assert len(sample.vectors) <= 300 + 3 * ROWS_PER_CLASS
        assert np.array_equal(sample.vectors, samples[0].vectors)
    truth = dict(zip(map(bytes, vectors), values.to_pylist(), strict=True))
    assert [truth[bytes(row)] for row in sample.vectors] == sample.values.to_pylist()
    assert (sample.values.to_pylist().count(2) == 30) == (most_classes == 500)


def test_a_rare_flag_in_a_large_input_is_measured():
    vectors = normal(100_000, 4)
    result = linear(vectors, vectors[:, 0], thresholds={"f": 3.4}, sample_rows=500)
    assert (result.rating, result.sampled < 560, result.accuracy > 0.99) == ("major", True, True)


@pytest.mark.parametrize(
    ("features", "settings", "message"),
    [
        ("town", {}, r'"town" is not in .*Found: id, vector, domain, kind, price, same, empty, name. Name one'),
        ("same", {}, "it has one class"),
        ("name", {}, "600 classes, and the second largest has 1"),
        ("empty", {}, "no value in any of the 600 rows"),
        ("vector", {}, "one value a row"),
        ("name", {"thresholds": {"name": 3}}, "should hold plain numbers"),
        ("price", {"thresholds": {"price": 1e9}}, "it has one class"),
        ("price", {"thresholds": {"prize": 3}}, "not among the features"),
        ([], {}, "no features"),
        ({"kind": [1]}, {}, "Give a URI with the names"),
    ],
)
def test_what_cannot_be_measured_is_explained(frame, tmp_path, features, settings, message):
    frame.assign(same="x", empty=None, name="n" + frame.id.astype(str)).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match=message):
        ucan_dist.measure(tmp_path, features, **settings)
