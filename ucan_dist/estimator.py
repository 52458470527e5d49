"""`Aligner`, the scikit-learn transformer around `fit`. It follows skada's conventions for domains and labels."""

import inspect
import warnings
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from ucan_dist import api
from ucan_dist.align.model import Alignment
from ucan_dist.config import Align
from ucan_dist.data.arrays import as_column, as_name, as_text, unit_rows
from ucan_dist.data.sampling import has_label
from ucan_dist.data.vectors import is_number
from ucan_dist.errors import InputError, listing, unknown

SOURCE, TARGET = 1, -2
"""The domains that skada gives to labelled and to unlabelled rows when there is no `sample_domain`."""
MASKED = "-1"
"""The class, as text, that skada and scikit-learn give to a row whose label is unknown."""

_DEFAULTS = {name: field.default for name, field in Align.model_fields.items() if name not in ("reuse", "space")}
_DEFAULTS["progress"] = False  # A grid search fits many times.
_ROUTING_ADVICE = (
    "In a Pipeline or a search, call sklearn.set_config(enable_metadata_routing=True) first, "
    "and give sample_domain to fit, predict and score. Leave out `scoring`, whose named scorers do not pass it on."
)


class Aligner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Map the rows of several domains, such as cities or batches, into one space.

    >>> aligned = Aligner().fit(X, y, sample_domain=cities).transform(X, sample_domain=cities)

    Parameters
    ----------
    **settings
        Those of `ucan_dist.fit`, such as `target`, `alpha`, `steps` and `seed`. See docs/settings.md. Here `progress`
        is false by default.

    Attributes
    ----------
    alignment_ : Alignment or None
        The maps and each domain's verdict. It is None if `fit` could not tell any domains apart.
    default_domain_ : str or None
        The domain that rows are taken to be from if `transform` gets no `sample_domain`. As in skada, that is the
        negative one. It is None unless there was exactly one.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        It is only set if `X` has column names.
    """

    __metadata_request__fit = {"sample_domain": True, "weights": True, "match": True}
    __metadata_request__transform = {"sample_domain": True}

    def __init__(self, **settings: Any) -> None:
        for name in settings.keys() - _DEFAULTS.keys():
            raise unknown("setting", name, _DEFAULTS)
        for name, value in (_DEFAULTS | settings).items():
            setattr(self, name, value)

    # scikit-learn finds an estimator's parameters in this signature. Building it keeps the settings in one place.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in _DEFAULTS.items()]
    )

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_domain: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        match: ArrayLike | None = None,
    ) -> Self:
        """Fit a map for each domain.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_labels), optional
            The labels whose meaning should survive. An unknown one is None or NaN, or -1 among classes.
        sample_domain : array-like of shape (n_samples,), optional
            Each row's domain, as a name or a number. Unless `target` is set, the target is the largest domain with a
            negative number, or else the largest of all. Without it, the rows with unknown labels are the target.
        weights, match : array-like of shape (n_samples,), optional
            As in `ucan_dist.fit`.
        """
        vectors = validate_data(self, X, dtype=np.float32)
        settings = {name: _from_numpy(value) for name, value in self.get_params(deep=False).items()}
        given = None if sample_domain is None else _domain_column(sample_domain, len(vectors))
        keep = _label_columns(y, len(vectors), given)
        domains = _domains_from_masks(keep) if given is None else given
        alignment, targets = None, [] if domains is None else _negative_domains(domains)
        if targets and settings["target"] is None:
            settings["target"] = targets[0]
        if domains is None:
            Align.checked({name: value for name, value in settings.items() if name != "progress"})
            message = "Aligner.fit got no sample_domain, so all rows are one domain and nothing is aligned."
            warnings.warn(f"{message} {_ROUTING_ADVICE}", stacklevel=2)
        else:
            alignment = api.fit(vectors, domains, keep, weights, match=match, **settings)
            api.warn_of_failures(alignment, "alignment_.summary()")
        self.alignment_: Alignment | None = alignment
        self.default_domain_, self._n_features_out = targets[0] if len(targets) == 1 else None, vectors.shape[1]
        return self

    def transform(self, X: ArrayLike, sample_domain: ArrayLike | None = None) -> np.ndarray:
        """Return the aligned rows, as float32 of length 1. Each row's result depends on that row and its domain alone.

        `sample_domain` has a domain that `fit` has seen for each row, or is one such domain for all.
        """
        check_is_fitted(self, "alignment_")
        vectors = validate_data(self, X, dtype=np.float32, reset=False)
        if self.alignment_ is None:
            if sample_domain is not None:
                raise InputError(f"Aligner.fit got no sample_domain, so there are no maps. {_ROUTING_ADVICE}")
            return unit_rows(vectors) if self.normalise else vectors.copy()
        domains = self.default_domain_ if sample_domain is None else sample_domain
        if domains is None:
            raise InputError(
                f"Aligner.transform needs sample_domain, to know which of {listing(self.alignment_.maps)} each row is "
                f"from. {_ROUTING_ADVICE}"
            )
        return self.alignment_.transform(vectors, domains)

    def fit_transform(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_domain: ArrayLike | None = None, **params: Any
    ) -> np.ndarray:
        """Fit the maps as `fit` does, and return the aligned rows."""
        self.fit(X, y, sample_domain, **params)
        if sample_domain is None and self.alignment_ is not None:
            sample_domain = _domains_from_masks(_label_columns(y, np.shape(X)[0], None))
        return self.transform(X, sample_domain)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "alignment_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _from_numpy(value: Any) -> Any:
    """Return a NumPy value as a Python one. The values of a parameter grid often come from NumPy."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _domain_column(sample_domain: Any, rows: int) -> pa.Array:
    column = [sample_domain] * rows if np.isscalar(sample_domain) else sample_domain
    return as_column(column, rows, "values in sample_domain")


def _label_columns(y: Any, rows: int, domains: pa.Array | None) -> dict[str, pa.Array]:
    """Return each column of `y` by name, with null for the masked labels."""
    if y is None:
        return {}
    if hasattr(y, "columns"):
        columns = {str(name): y[name] for name in y.columns}
    else:
        array = y if hasattr(y, "name") else np.asarray(y, object if isinstance(y, list | tuple) else None)
        columns = {f"y{number}": column for number, column in enumerate(array.T)} if array.ndim == 2 else {"y": array}
    return {name: _unmasked(as_column(column, rows, "labels in y"), domains) for name, column in columns.items()}


def _unmasked(labels: pa.Array, domains: pa.Array | None) -> pa.Array:
    """Return the labels with null for -1, except where that is a value of its own.

    It is one among numbers with fractions, and where the classes are -1 and 1, unless some domain has only -1.
    """
    if pa.types.is_floating(labels.type) and pc.any(pc.not_equal(pc.floor(labels), labels)).as_py():
        return labels
    text = as_text(labels, "labels in y")
    is_masked = pc.equal(text, MASKED).fill_null(False)
    if set(text.drop_null().unique().to_pylist()) == {MASKED, "1"} and (
        domains is None or len(domains.filter(pc.invert(is_masked)).unique()) == len(domains.unique())
    ):
        return labels
    return pc.if_else(is_masked, None, labels)


def _domains_from_masks(keep: dict[str, pa.Array]) -> pa.Array | None:
    """Return the domains as skada infers them from the labels, or None unless some rows have one and some have none."""
    labelled = has_label(keep.values(), max(map(len, keep.values()), default=0))
    return pa.array(np.where(labelled, SOURCE, TARGET)) if labelled.any() and not labelled.all() else None


def _negative_domains(domains: pa.Array) -> list[str]:
    """Return the domains that skada takes for targets, the largest first."""
    if not is_number(domains.type):
        return []
    numbers = domains.drop_null().to_numpy()
    negative, counts = np.unique(numbers[numbers < 0], return_counts=True)
    return [as_name(number) for number in negative[np.argsort(-counts, kind="stable")]]
