"""The estimators, by scikit-learn's own checks and in its pipelines."""

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from feddose import (
    DynamicConnectivity,
    FedDOSEClassifier,
    FedDOSERegressor,
    InputError,
    window_logs,
)
from feddose.connectivity.edges import edges_of
from feddose.study.simulate import Scenario, synthetic_scans

MADE = list(synthetic_scans(Scenario(sites=2, people_per_site=30, regions=12, effect=0.5)))
SCANS, TRS = [each.series for each in MADE], np.array([each.tr for each in MADE])
LABELS = np.array(["typical", "autistic"])[[each.participant.label for each in MADE]]
SITES = np.array([each.participant.site for each in MADE])


def as_scans(X):
    """A scan for each row of scikit-learn's own test data, whose first number sets a connection."""
    noise = np.random.default_rng(0).standard_normal((40, 4))
    firsts = np.asarray(X, dtype=float)[:, 0]
    return [noise + np.outer(noise[:, 0], [0, np.tanh(first), 0, 0]) for first in firsts]


class OnScans:
    """scikit-learn's checks pass matrices, so these subclasses turn them into scans."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.allow_nan = True, False
        return tags


class Transformer(OnScans, DynamicConnectivity):
    def fit(self, X, y=None, tr=None):
        return super().fit(as_scans(X), y, tr)

    def transform(self, X, tr=None):
        return super().transform(as_scans(X), tr)


class Classifier(OnScans, FedDOSEClassifier):
    def fit(self, X, y):
        return super().fit(as_scans(X), y)

    def decision_function(self, X, tr=None):
        return super().decision_function(as_scans(X), tr)


class Regressor(OnScans, FedDOSERegressor):
    def fit(self, X, y):
        return super().fit(as_scans(X), y)

    def predict(self, X, tr=None):
        return super().predict(as_scans(X), tr)


CHECKS = [
    "no_attributes_set_in_init",
    "do_not_raise_errors_in_init_or_set_params",
    "get_params_invariance",
    "set_params",
    "estimator_repr",
    "valid_tag_types",
    "mixin_order",
    "estimators_unfitted",
    "estimators_overwrite_params",
    "dont_overwrite_parameters",
    "estimators_fit_returns_self",
    "fit_check_is_fitted",
    "fit_idempotent",
    "estimators_pickle",
    "methods_subset_invariance",
    "methods_sample_order_invariance",
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        Transformer(tr=2),
        Classifier(tr=2, method="static-federated"),
        Regressor(tr=2, method="static-federated"),
    ],
    ids=["transformer", "classifier", "regressor"],
)
@pytest.mark.parametrize("check", CHECKS)
def test_scikit_learns_own_checks(estimator, check):
    getattr(estimator_checks, f"check_{check}")(type(estimator).__name__, clone(estimator))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "check",
    [
        "regressors_int",
        "regressors_no_decision_function",
        "regressor_data_not_an_array",
        "supervised_y_no_nan",
        "requires_y_none",
    ],
)
def test_scikit_learns_own_checks_of_a_regressor(check):
    getattr(estimator_checks, f"check_{check}")(
        "Regressor", Regressor(tr=2, method="static-federated")
    )


def test_a_row_holds_the_mean_of_the_window_logs():
    rows = DynamicConnectivity(tr=2).fit_transform(SCANS[:2])
    mean = edges_of(12).unpack(rows.reshape(2, 4, -1)[1, 1])
    np.testing.assert_allclose(mean, window_logs(SCANS[1], tr=2).mean(axis=0), atol=1e-5)


def test_a_pipeline_of_both_predicts_as_the_classifier_alone():
    alone = FedDOSEClassifier(tr=2).fit(SCANS, LABELS, sites=SITES)
    piped = make_pipeline(DynamicConnectivity(tr=2), FedDOSEClassifier())
    piped.fit(SCANS, LABELS, feddoseclassifier__sites=SITES)
    np.testing.assert_allclose(piped.predict_proba(SCANS), alone.predict_proba(SCANS), atol=1e-4)
    assert alone.classes_.tolist() == ["autistic", "typical"]
    assert alone.score(SCANS, LABELS) > 0.9


def test_sites_and_trs_are_routed():
    with sklearn.config_context(enable_metadata_routing=True):
        metadata, folds = (
            {"sites": SITES, "tr": TRS},
            StratifiedKFold(2, shuffle=True, random_state=0),
        )
        scores = cross_validate(
            FedDOSEClassifier(), SCANS, LABELS, cv=folds, params=metadata, return_estimator=True
        )
        grid = {"window": np.array([40, 60]), "settings": [{"training.rounds": 2}]}
        search = GridSearchCV(FedDOSEClassifier(), grid, cv=folds).fit(SCANS, LABELS, **metadata)
    assert scores["estimator"][0]._model.setup.sites == ("site01", "site02")
    assert scores["test_score"].mean() > 0.7
    assert search.best_score_ > 0.7


@pytest.mark.parametrize(
    ("options", "scans", "cause"),
    [
        ({}, SCANS, "TR is not known"),
        ({"tr": 2}, [*SCANS[:-1], SCANS[-1][:, :9]], r"X\[59\] has 9 regions"),
        ({"tr": 2}, [*SCANS[:-1], SCANS[-1].T], r"X\[59\].*volumes x regions"),
        ({"tr": 2}, SCANS[:-1], "one value for each of 59"),
        ({"tr": 2, "networks": ["a"]}, SCANS, "1 entries for 12"),
        ({"tr": 2, "settings": {"training.round": 2}}, SCANS, "rounds"),
    ],
)
def test_mistakes_name_their_cause(options, scans, cause):
    with pytest.raises(InputError, match=cause):
        FedDOSEClassifier(**options).fit(scans, LABELS)


def test_predicting_before_fitting_is_refused():
    with pytest.raises(NotFittedError):
        FedDOSEClassifier(tr=2).predict(SCANS)


AGES = np.array([each.participant.age for each in MADE])


def test_the_regressor_is_linear_in_the_features_and_takes_routed_metadata():
    rows = DynamicConnectivity().fit_transform(SCANS, tr=TRS)
    regressor = FedDOSERegressor(settings={"training.rounds": 1})
    with sklearn.config_context(enable_metadata_routing=True):
        params = {"sites": SITES, "age": AGES}
        validated = cross_validate(
            regressor, rows, AGES, cv=3, params=params, return_estimator=True
        )
    fitted = validated["estimator"][0]
    assert sklearn.base.is_regressor(fitted) and validated["test_score"].mean() > 0.1
    assert fitted.predict(rows) == pytest.approx(rows @ fitted.coef_ + fitted.intercept_, abs=1e-3)
    blind = clone(regressor).fit(rows[20:], AGES[20:], sites=SITES[20:])
    assert np.array_equal(blind.coef_, fitted.coef_), "an age that is y must be no phenotype"


@pytest.mark.parametrize(
    ("y", "epsilon", "said"),
    [
        (LABELS, None, "Give numbers"),
        (np.where(AGES > 20, np.nan, AGES), None, "is missing"),
        (np.ones(60), None, "is constant"),
        (AGES, 3, "needs public bounds"),
    ],
)
def test_the_regressor_refuses_what_it_cannot_learn(y, epsilon, said):
    with pytest.raises(InputError, match=said):
        FedDOSERegressor(tr=2, epsilon=epsilon).fit(SCANS, y)
