"""`Aligner`: scikit-learn's contract, skada's conventions, and the same maps as `fit`."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from made_up import cities
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import ucan_dist
from ucan_dist import Aligner, InputError

pytestmark = pytest.mark.usefixtures("quick_probes", "quick_rotation_search")
QUICK = {"start": "anchored", "steps": 0}


@pytest.fixture(scope="module")
def data():
    vectors, domains, labels = cities({"t": 300, "a": 240})
    return vectors, domains, np.unique(labels, return_inverse=True)[1]


@pytest.fixture
def fits(monkeypatch):
    """The arguments of each call of `fit`, which then only centres the domains."""
    calls, fit = [], ucan_dist.api.fit

    def recorded(vectors, domains, keep, weights, **settings):
        calls.append({"keep": {name: labels.to_pylist() for name, labels in keep.items()}, **settings})
        return fit(vectors, domains, method="centre", target=settings["target"], progress=False)

    monkeypatch.setattr(ucan_dist.api, "fit", recorded)
    return calls


def few_rows(count=8):
    return np.random.default_rng(0).normal(size=(count, 3))


@pytest.mark.filterwarnings("ignore:Aligner.fit got no sample_domain", "ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_all_of_scikit_learns_checks():
    estimator_checks.check_estimator(Aligner())
    for check in (
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
    ):
        check("Aligner", Aligner())


class TwoDomains(Aligner):
    """scikit-learn's checks pass no `sample_domain`, so here each row's own values decide its domain."""

    def fit(self, X, y=None, sample_domain=None):
        self.median_ = np.median(np.asarray(X)[:, 0])
        return super().fit(X, y, np.asarray(X)[:, 0] > self.median_)

    def transform(self, X, sample_domain=None):
        return super().transform(X, np.asarray(X)[:, 0] > self.median_)


@pytest.mark.parametrize(
    "check",
    [
        "check_dont_overwrite_parameters",
        "check_estimators_overwrite_params",
        "check_estimators_pickle",
        "check_fit_idempotent",
        "check_methods_sample_order_invariance",
        "check_readonly_memmap_input",
    ],
)
def test_the_checks_on_fitted_state_hold_with_real_maps(check):
    getattr(estimator_checks, check)("Aligner", TwoDomains(method="centre"))


def test_it_gives_what_fit_gives_as_a_data_frame(data, capsys):
    vectors, domains, labels = data
    frame = pd.DataFrame(vectors, index=np.arange(len(vectors))[::-1]).add_prefix("x")
    aligner = clone(Aligner(seed=np.int64(2))).set_params(**QUICK).set_output(transform="pandas")
    aligned = aligner.fit_transform(frame, pd.Series(labels), sample_domain=pd.Series(domains, dtype="category"))
    assert capsys.readouterr() == ("", "")
    alignment = ucan_dist.fit(vectors, domains, {"y": labels}, seed=2, **QUICK)
    np.testing.assert_array_equal(aligned, alignment.transform(vectors, domains))
    assert aligner.alignment_.domains == alignment.domains
    assert aligned.index.equals(frame.index)
    assert list(aligned.columns[:2]) == ["aligner0", "aligner1"]
    np.testing.assert_allclose(aligner.transform(frame[-1:], sample_domain="a"), aligned[-1:], atol=1e-6)


def test_a_grid_search_over_a_pipeline_routes_the_domains_with_no_request(data):
    vectors, domains, labels = data
    pipeline = make_pipeline(Aligner(steps=0, label_weight=0), NearestCentroid())
    search = GridSearchCV(pipeline, {"aligner__start": ["none", "anchored"]}, cv=KFold(2, shuffle=True, random_state=0))
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(vectors, labels, sample_domain=domains)
        predicted = search.best_estimator_.predict(vectors, sample_domain=domains)
        assert search.score(vectors, labels, sample_domain=domains) == (predicted == labels).mean() > 0.8
    assert search.best_params_ == {"aligner__start": "anchored"}
    with pytest.raises(InputError, match=r"needs sample_domain.*enable_metadata_routing"):
        search.predict(vectors)


def test_a_negative_domain_is_the_target_and_the_default_of_transform(fits):
    rows, domains = few_rows(), np.array([1, 1, 1, 1, 2, 2, -3, -3.0])
    aligner = Aligner().fit(rows, sample_domain=domains)
    assert aligner.alignment_.target == "-3"
    np.testing.assert_array_equal(aligner.transform(rows), aligner.transform(rows, sample_domain=-3))
    assert Aligner(target=2).fit(rows, sample_domain=domains).alignment_.target == "2"
    with pytest.raises(InputError, match='Unknown domain "7"'):
        aligner.transform(rows, sample_domain=7)

    aligner.fit(rows, sample_domain=[1, 1, 1, -1, -1, -2, -2, -2])
    assert aligner.alignment_.target == "-2"
    with pytest.raises(InputError, match="needs sample_domain"):
        aligner.transform(rows)


@pytest.mark.parametrize(
    ("y", "kept"),
    [
        ([0, 1, -1, 2], [0, 1, None, 2]),
        ([0.0, -1.0, np.nan, 2.0], [0, None, None, 2]),
        ([0.5, -1.0, np.nan, 2.0], [0.5, -1, None, 2]),
        (["bar", None, -1, "shop"], ["bar", None, None, "shop"]),
        ([-1, 1, 1, -1], [-1, 1, 1, -1]),
        ([1, 1, -1, -1], [1, 1, None, None]),
    ],
)
def test_masked_labels_are_unknown(fits, y, kept):
    Aligner().fit(few_rows(4), y, sample_domain=["a", "a", "b", "b"])
    assert fits[0]["keep"] == {"y": kept}


def test_without_domains_the_unlabelled_rows_are_the_target_or_else_nothing_is_aligned(fits):
    rows, y = few_rows(), np.array([0, 1, 2, 0, 1, -1, -1, -1])
    aligned = Aligner().fit_transform(rows, y)
    np.testing.assert_array_equal(aligned, Aligner().fit_transform(rows, y, sample_domain=np.where(y < 0, -2, 1)))

    with pytest.warns(UserWarning, match="nothing is aligned"):
        aligner = Aligner().fit(rows, y + 2)
    with pytest.raises(InputError, match="no maps"):
        aligner.transform(rows, sample_domain=y)


def test_bad_settings_are_named():
    with pytest.raises(InputError, match="Did you mean alpha"):
        Aligner(alpah=1)
    aligner = Aligner(steps=-1)
    for domains in (None, np.arange(8) % 2):
        with pytest.raises(InputError, match="Bad setting steps"):
            aligner.fit(few_rows(), sample_domain=domains)
    with pytest.raises(NotFittedError):
        aligner.transform(few_rows())
    with pytest.raises(InputError, match="8 vectors and 2 values in sample_domain"):
        Aligner().fit(few_rows(), sample_domain=[1, 2])


def test_a_failed_domain_is_warned_of():
    labels, domains = np.arange(600) % 6, np.repeat(["t", "a"], 300)
    vectors = 5 * np.eye(6)[(labels + (domains == "a")) % 6] + np.random.default_rng(0).normal(size=(600, 6))
    with pytest.warns(ucan_dist.FailedAlignmentWarning, match=r"of a failed.*alignment_\.summary"):
        Aligner(method="centre", target="t").fit(vectors, labels, sample_domain=domains)
