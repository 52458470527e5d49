"""Wide vectors: the maps that are fitted in a span against the dense ones, and how they are stored and kept."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from made_up import found_counterparts, precision, rotation, samples, tensor
from narrow_limits import lower_the_limits
from torch.nn.functional import normalize
from torch.overrides import TorchFunctionMode
from two_models import embed_twice, partners_found

import ucan_dist
from ucan_dist.align.model import Alignment, DomainMap
from ucan_dist.align.space.carrying import follow_raw_vectors
from ucan_dist.align.space.folding import rotated
from ucan_dist.align.space.joining import Matched, into_kept_space
from ucan_dist.align.space.rotation import mean_cosine
from ucan_dist.align.starts.closed_form import StartFitter, WeightedPair, fit_target_map
from ucan_dist.align.starts.denoising import denoising_matrix
from ucan_dist.evaluate import probes
from ucan_dist.evaluate.overlap import Overlap
from ucan_dist.numerics.low_rank import LowRank, dense
from ucan_dist.pipeline.artifacts import pack, unpack
from ucan_dist.release.manifest import format_for

WIDTH = 293
"""A prime, so that no number of rows happens to equal it."""


def two_domains(rows, width=WIDTH):
    """The same things, which two models lay out in unrelated directions. Returns vectors, domains and kinds."""
    vectors, kinds = embed_twice(rows, widths={"a": width, "b": width}, noise=0.01)
    return np.concatenate(list(vectors.values())), np.repeat(["a", "b"], rows), np.tile(kinds % 6, 2)


class NoSquares(TorchFunctionMode):
    """Fails on any tensor whose last two sizes are both WIDTH."""

    def __torch_function__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        assert not isinstance(result, torch.Tensor) or result.shape[-2:] != (WIDTH, WIDTH), function
        return result


@pytest.fixture
def wide(monkeypatch, quick_probes, quick_rotation_search):
    lower_the_limits(monkeypatch)
    monkeypatch.setattr(probes, "FOLD_ROWS", 64)


@pytest.mark.parametrize("start", ["centre", "transport", "anchored", "reshaped", "from_matches", "denoised"])
def test_a_start_fitted_in_the_span_of_few_rows_is_the_dense_one(monkeypatch, start):
    vectors, domains, kinds = two_domains(30)
    target, source = samples(vectors + 0.03, domains, {"kind": kinds})
    overlap = Overlap.uniform(source, target)
    pairs = [WeightedPair.from_overlap(source, target, overlap, held_out) for held_out in (None, source.validation)]

    def fit():
        if start == "denoised":
            return [DomainMap(denoising_matrix(source.rows), source.rows[0])]
        fitter = StartFitter(pairs, fit_target_map(target))
        arguments = {"anchored": [(0.3, 1.5)], "reshaped": [2], "from_matches": [fitter.anchor_cross_covariance()]}
        return getattr(fitter, start)(*arguments.get(start, []))

    lower_the_limits(monkeypatch, MOST_DENSE_WIDTH=WIDTH, LOW_RANK_SHARE=0)
    expected = fit()
    lower_the_limits(monkeypatch)
    found = fit()
    for in_span, whole in zip(found, expected, strict=True):
        assert start == "reshaped" or isinstance(in_span.matrix, LowRank)
        assert (dense(in_span.matrix) - whole.matrix).norm() < 0.02 * whole.matrix.norm()  # The rest is rounding.
        assert mean_cosine(in_span(source.rows), whole(source.rows)) > 0.9999


def test_labels_align_wide_vectors_without_a_square_matrix(wide):
    vectors, domains, kinds = two_domains(400)
    with NoSquares():
        alignment = ucan_dist.fit(vectors, domains, {"kind": kinds}, target="a", steps=5, progress=False)
        aligned = alignment.transform(vectors, domains)
    assert alignment.domains["b"].verdict == "verified"
    assert precision(aligned, domains, kinds, "b", "a") > 0.8 > 0.4 > precision(vectors, domains, kinds, "b", "a")


def test_the_rotation_between_wide_vectors_is_found_without_labels_or_a_square_matrix(wide):
    vectors, domains, _ = two_domains(600)
    with NoSquares():
        alignment = ucan_dist.fit(vectors, domains, target="a", progress=False)
    assert alignment.domains["b"].start == "searched"
    assert found_counterparts(alignment.transform(vectors, domains)) > 0.9


@pytest.mark.parametrize("width", [100, WIDTH, 400])
def test_matched_rows_align_wide_vectors_of_any_widths_without_a_square_matrix(wide, width):
    vectors, kinds = embed_twice(300, widths={"a": WIDTH, "b": width}, noise=0.004)
    keep, match = {"kind": dict.fromkeys("ab", kinds)}, dict.fromkeys("ab", np.arange(300))
    with NoSquares():
        alignment = ucan_dist.fit(vectors, keep=keep, match=match, target="a", steps=0, progress=False)
    assert partners_found(*(alignment.transform(vectors[name], name) for name in "ba"), k=1) > 0.95


def test_pairs_that_agree_beyond_the_leading_axes_get_a_map_of_all_axes(wide):
    rng = np.random.default_rng(0)
    first = rng.normal(size=(700, 100))
    vectors, match = {"a": first, "b": first @ rotation(rng, 100)}, dict.fromkeys("ab", np.arange(700))
    alignment = ucan_dist.fit(vectors, match=match, target="a", steps=0, progress=False)
    assert mean_cosine(*(tensor(alignment.transform(vectors[name], name)) for name in "ab")) > 0.98


def test_a_low_rank_map_is_stored_in_a_format_that_older_readers_refuse(wide):
    vectors, domains, kinds = two_domains(100)
    alignment = ucan_dist.fit(vectors, domains, {"kind": kinds}, target="a", steps=0, progress=False)
    description, weights = alignment.to_files()
    assert format_for(description) == 3
    tensors = safetensors.numpy.load(weights)
    assert tensors["1.left"].shape == (WIDTH, json.loads(description)["domains"]["b"]["rank"])
    stored = tensors["1.scale"] * np.eye(WIDTH) + tensors["1.left"] @ tensors["1.right"]
    np.testing.assert_allclose(stored, dense(alignment.maps["b"].matrix).cpu(), atol=1e-5)
    for framework in ("torch", "numpy"):
        opened = Alignment.from_files(description, weights, framework)
        np.testing.assert_allclose(opened.transform(vectors, domains), alignment.transform(vectors, domains), atol=1e-5)
        assert opened.to_files() == (description, weights)


def test_a_low_rank_map_passes_between_the_workers_of_a_run():
    rows = normalize(torch.randn(3, 600, generator=torch.Generator().manual_seed(0)), dim=1)
    domain_map = DomainMap.shift(rows[0] / 2)
    assert isinstance(domain_map.matrix, LowRank)
    assert unpack(pack(domain_map))(rows).equal(domain_map(rows))


def test_new_wide_maps_join_a_kept_space_without_a_square_matrix(wide):
    vectors = embed_twice(600, widths={"a": WIDTH, "b": WIDTH}, noise=0.002)[0]
    earlier, tonight = map(tensor, vectors.values())
    with NoSquares():
        kept, new = (DomainMap.shift(-rows.mean(0)) for rows in (earlier, tonight))
        joined = into_kept_space({"a": new}, "a", {"a": Matched(tonight[:400], kept(earlier[:400]))}, kept, False)
        moved = rotated(new, joined.rotation)(tonight[400:])
    assert mean_cosine(moved, kept(earlier[400:])) > 0.98


def test_a_wide_map_is_carried_over_a_rotation_of_every_direction(wide):
    rng = np.random.default_rng(0)
    before = normalize(tensor(rng.normal(size=(600, 100))), dim=1)
    tonight = before @ tensor(rotation(rng, 100))
    carried = follow_raw_vectors(
        {name: (tonight[rows], before[rows]) for name, rows in [("a", slice(400)), ("b", slice(400, 420))]}
    )
    domain_map = DomainMap.shift(before[0] / 2)
    for transform in (carried.moved["a"], carried.moved["b"]):
        assert mean_cosine(transform.before(domain_map)(tonight[420:]), domain_map(before[420:])) > 0.99
