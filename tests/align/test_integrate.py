"""`integrate`: an AnnData is changed as scanpy's tools change it, with the maps that `fit` gives."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from made_up import cities

import ucan_dist
from ucan_dist import InputError, integrate

pytestmark = pytest.mark.usefixtures("quick_probes")


def cells(sizes):
    vectors, batches, types = cities(sizes)
    obs = pd.DataFrame(index=pd.Index([f"cell{row}" for row in range(len(vectors))], dtype=object))
    obs["batch"] = pd.Categorical(batches, pd.Index(["unused", *sizes], dtype=object))
    obs["type"] = pd.Categorical(np.where(np.arange(len(types)) % 10, types, None), pd.Index(set(types), dtype=object))
    obs["day"] = np.arange(len(obs)) % 2
    return anndata.AnnData(obs=obs, var=pd.DataFrame(index=pd.Index([], dtype=object)), obsm={"X_pca": vectors})


@pytest.fixture
def adata():
    return cells({"first": 30, "second": 20})


def test_it_stores_what_fit_gives_and_a_record_that_survives_the_file(tmp_path):
    adata, settings = cells({"first": 300, "second": 200}), {"start": "anchored", "steps": 0, "alpha": [1, 2]}
    raw = adata.obsm["X_pca"].copy()
    assert integrate(adata, keep="type", **settings) is None
    alignment = ucan_dist.fit(raw, adata.obs["batch"], {"type": adata.obs["type"]}, **settings)
    np.testing.assert_array_equal(adata.obsm["X_pca"], raw)

    adata.write_h5ad(tmp_path / "cells.h5ad")
    again = anndata.read_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_array_equal(again.obsm["X_ucan"], alignment.transform(raw, adata.obs["batch"]))
    assert {name: np.asarray(value).tolist() for name, value in again.uns["ucan"]["params"].items()} == settings | {
        "key": "batch",
        "basis": "X_pca",
        "adjusted_basis": "X_ucan",
        "keep": ["type"],
        "target": "first",
    }
    summary = again.uns["ucan"]["summary"].reset_index(drop=True)
    pd.testing.assert_frame_equal(summary, alignment.summary(), check_dtype=False, check_column_type=False)


def test_a_copy_or_a_view_leaves_the_original_as_it_was(adata):
    copied = integrate(adata, ["batch", "day"], "pca", "X_days", method="centre", copy=True)
    assert set(copied.uns["X_days"]["summary"]["domain"]) == {"first / 0", "first / 1", "second / 0", "second / 1"}
    view = adata[5:]
    with pytest.warns(anndata.ImplicitModificationWarning):
        integrate(view, method="centre")
    assert (view.obsm["X_ucan"].shape, list(view.uns)) == ((45, 16), ["ucan"])
    assert (list(adata.obsm), list(adata.uns)) == (["X_pca"], [])


def test_bad_arguments_are_named_and_change_nothing(adata):
    adata.obsm["counts"] = scipy.sparse.csr_matrix(adata.obsm["X_pca"])
    adata.obs["left"], adata.obs["right"] = np.tile([["a", "b / c"], ["a / b", "c"]], (25, 1)).T
    for arguments, message in [
        ({"key": "Batch"}, "Did you mean batch"),
        ({"key": "type"}, r'obs\["type"\] is missing for 5 cells'),
        ({"key": ["left", "right"]}, "same name"),
        ({"keep": ["type", "kind"]}, 'obs "kind"'),
        ({"basis": "X_scvi"}, "Found: X_pca, counts"),
        ({"basis": "counts"}, "is sparse"),
        ({"target": "unused"}, "Unknown target"),
    ]:
        with pytest.raises(InputError, match=message):
            integrate(adata, **arguments)
    assert (list(adata.obsm), list(adata.uns)) == (["X_pca", "counts"], [])
    with pytest.raises(InputError, match="needs an AnnData"):
        integrate(adata.obs)
