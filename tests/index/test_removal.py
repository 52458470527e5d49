"""Taking rows out of each kind of FAISS index."""

import faiss
import numpy as np
import pytest
from built_shards import clustered

from ucan_dist.index.library import max_effort, new_index, search_parameters
from ucan_dist.index.readback import read_back
from ucan_dist.index.removal import without_rows
from ucan_dist.index.searcher import Searcher

ROWS = np.array([0, 7, 8, 333, 699])


def built(factory, vectors):
    index = new_index(vectors.shape[1], factory)
    index.train(vectors)
    index.add(vectors)
    return index


def erased(index, rows, vectors, tmp_path):
    (path := tmp_path / "index.faiss").write_bytes(without_rows(faiss.serialize_index(index), rows))
    return read_back(path, np.delete(vectors, rows, 0))


def stored_vectors(index):
    return Searcher(index, 0, 0, None).vectors(np.arange(index.ntotal))


@pytest.mark.parametrize(
    "factory",
    [
        *("Flat", "SQ8", "IVF8,SQ8", "IVF8,Flat", "IVF8,PQ4x4np", "PCA8,IVF8,SQfp16"),
        *("PQ8x4fs", "IVF8,PQ8x4fs,RFlat", "HNSW8", "HNSW8,SQ8"),
    ],
)
def test_the_other_rows_keep_their_codes_and_their_hits(factory, tmp_path):
    vectors = clustered(np.random.default_rng(0), 700)
    (path := tmp_path / "whole.faiss").write_bytes(faiss.serialize_index(built(factory, vectors)))
    index = read_back(path, vectors)
    smaller = erased(faiss.read_index(str(path)), ROWS, vectors, tmp_path)
    np.testing.assert_array_equal(stored_vectors(smaller), np.delete(stored_vectors(index), ROWS, 0))
    assert not any(row.tobytes() in (tmp_path / "index.faiss").read_bytes() for row in vectors[ROWS])

    effort = max_effort(index) if "HNSW" in factory else min(2, max_effort(index))
    before, after = (each.search(vectors, 3, params=search_parameters(each, effort)) for each in (index, smaller))
    untouched = ~np.isin(before[1], ROWS).any(1)
    # A graph search scores a node's neighbours four at a time and the rest singly, which can round differently.
    is_same = np.isclose(after[0], before[0], rtol=0, atol=1e-6 if "HNSW" in factory else 0).all(1)
    assert is_same[untouched].mean() >= (0.99 if "RFlat" in factory else 1)


def test_a_graph_that_loses_its_entry_point_is_still_searched(tmp_path):
    vectors = clustered(np.random.default_rng(0), 300)
    index = built("HNSW8", vectors)
    rows = np.array([index.hnsw.entry_point])
    left = np.delete(vectors, rows, 0)
    assert (erased(index, rows, vectors, tmp_path).search(left, 1)[1][:, 0] == np.arange(299)).mean() > 0.95


@pytest.mark.parametrize("codec", ["SQ8", "SQfp16", "Flat"])
@pytest.mark.parametrize("alone", [True, False], ids=["alone", "with-others"])
def test_a_centroid_that_is_the_row_is_replaced_and_the_other_rows_stay_where_they_were(codec, alone, tmp_path):
    vectors = clustered(np.random.default_rng(0), 400)
    vectors[0] = -vectors[1:].mean(0) / np.linalg.norm(vectors[1:].mean(0)) if alone else vectors[0]
    index = new_index(16, f"IVF400,{codec}" if alone else f"IVF4,{codec}")
    index.quantizer.add(vectors[: index.nlist])
    index.cp.min_points_per_centroid = 1
    index.train(vectors)
    index.add(vectors)
    smaller = erased(index, np.array([0]), vectors, tmp_path)
    assert np.linalg.norm(smaller.quantizer.reconstruct_n() - vectors[0], axis=1).min() > 0.1
    np.testing.assert_allclose(stored_vectors(smaller), stored_vectors(index)[1:], atol=1e-3 if "fp" in codec else 1e-6)
