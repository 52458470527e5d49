"""`integrate`, which aligns the batches of an AnnData in the manner of scanpy's tools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import scipy.sparse

from ucan_dist import api
from ucan_dist.config import Align
from ucan_dist.data.arrays import as_name
from ucan_dist.errors import InputError, counted, listing, unknown

if TYPE_CHECKING:
    from anndata import AnnData

DEFAULT_ADJUSTED_BASIS = "X_ucan"
KEY_SEPARATOR = " / "
"""Joins the values of several keys into the name of a batch."""


def integrate(
    adata: AnnData,
    key: str | Sequence[str] = "batch",
    basis: str = "X_pca",
    adjusted_basis: str = DEFAULT_ADJUSTED_BASIS,
    *,
    keep: str | Sequence[str] | None = None,
    weights: str | None = None,
    match: str | None = None,
    copy: bool = False,
    progress: bool = True,
    **settings: Any,
) -> AnnData | None:
    """Align the batches of an AnnData, and store the aligned vectors in `adata.obsm[adjusted_basis]`.

    >>> integrate(adata, key="batch", keep="cell_type")
    >>> scanpy.pp.neighbors(adata, use_rep="X_ucan")

    `key` names the column of `adata.obs` that has each cell's batch. With several, each combination is a batch. `basis`
    names the vectors in `adata.obsm`, or is "X" for `adata.X`. `keep`, `weights` and `match` name columns of
    `adata.obs`, and mean what they do in `fit`, as do `progress` and the `settings`.

    The parameters and each batch's verdict go into `adata.uns["ucan"]`, or into `adata.uns[adjusted_basis]` if that
    is not the default. With `copy`, a changed copy is returned. Otherwise `adata` is changed, and None is returned.
    """
    if not all(hasattr(adata, part) for part in ("obs", "obsm", "uns")):
        raise InputError(f"integrate needs an AnnData. Found a {type(adata).__name__}. For arrays, use fit.")
    if settings.get("target") is not None:
        settings["target"] = as_name(settings["target"])
    keys, kept, given = _as_list(key), _as_list(keep), Align.checked(settings).model_dump(exclude_unset=True)
    batches, vectors = _batches(adata, keys), _vectors(adata, basis)
    alignment = api.fit(
        vectors,
        batches,
        {name: _column(adata, name) for name in kept},
        None if weights is None else _column(adata, weights),
        match=None if match is None else _column(adata, match),
        progress=progress,
        **settings,
    )
    aligned, summary = alignment.transform(vectors, batches), alignment.summary()
    # anndata 0.12 cannot write pandas' own type of text.
    summary = summary.astype(dict.fromkeys(summary.select_dtypes(exclude="number"), object))
    summary.index = pd.Index(summary.index.astype(str), dtype=object)
    named: dict[str, Any] = {
        "key": key if isinstance(key, str) else keys,
        "basis": basis,
        "adjusted_basis": adjusted_basis,
    }
    named |= {"keep": kept or None, "weights": weights, "match": match}
    parameters = named | given | {"target": alignment.target}

    if copy:
        adata = adata.to_memory(copy=True)
    record = "ucan" if adjusted_basis == DEFAULT_ADJUSTED_BASIS else adjusted_basis
    adata.obsm[adjusted_basis] = aligned  # This turns a view into an AnnData of its own, as any change does.
    adata.uns[record] = {
        "params": {name: _storable(value) for name, value in parameters.items() if value is not None},
        "summary": summary,
    }
    api.warn_of_failures(alignment, f'uns["{record}"]["summary"]')
    return adata if copy else None


def _as_list(names: str | Sequence[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def _column(adata: AnnData, name: str) -> pd.Series:
    if name not in adata.obs.columns:
        raise unknown("column of adata.obs", name, map(str, adata.obs.columns))
    return adata.obs[name]


def _batches(adata: AnnData, keys: Sequence[str]) -> pd.Series:
    """Return each cell's batch: its value of the one key, or its values of several keys joined into a name."""
    if not keys:
        raise InputError("key should name a column of adata.obs, or several. Found an empty list.")
    columns = [_column(adata, name) for name in keys]
    for name, column in zip(keys, columns, strict=True):
        if missing := int(column.isna().sum()):
            raise InputError(
                f'adata.obs["{name}"] is missing for {counted(missing, "cell")}, and each cell needs a batch. '
                "Fill it in, or leave those cells out."
            )
    if len(columns) == 1:
        return columns[0]
    codes, combinations = pd.MultiIndex.from_arrays(columns).factorize()
    names = [KEY_SEPARATOR.join(map(as_name, combination)) for combination in combinations]
    if len(set(names)) < len(names):
        raise InputError(
            f'Joining the keys with "{KEY_SEPARATOR}" gives different batches the same name. Join them into one column '
            "yourself, and name that."
        )
    return pd.Series(pd.Categorical.from_codes(codes, names))


def _vectors(adata: AnnData, basis: str) -> Any:
    """Return the vectors that `basis` names. As in scanpy's plots, "pca" stands for "X_pca"."""
    if stored := next((name for name in (basis, f"X_{basis}") if name in adata.obsm), None):
        vectors = adata.obsm[stored]
    elif basis == "X" and adata.X is not None:
        vectors = adata.X[:]  # This reads it, if the AnnData is backed by a file.
    else:
        raise InputError(
            f'adata.obsm has no "{basis}". Found: {listing(adata.obsm)}. Run scanpy.pp.pca first, or name other '
            "vectors in basis."
        )
    if scipy.sparse.issparse(vectors):
        raise InputError(f'"{basis}" is sparse, and dense vectors are needed. Run scanpy.pp.pca, and use "X_pca".')
    return vectors


def _storable(value: Any) -> Any:
    """Return a parameter as `write_h5ad` can store it, which a tuple is not. A single searched value stands alone."""
    if isinstance(value, tuple):
        return value[0] if len(value) == 1 else list(value)
    return value
