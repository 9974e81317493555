"""Synthetic scans in the forms that users of pandas, nilearn and scikit-learn hold them."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import feddose
from feddose import DynamicConnectivity, FedDOSEClassifier, InputError, window_logs
from feddose.connectivity.edges import edges_of
from feddose.learning.method import METHODS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = ["Insula", "Cuneus", "Thalamus", "Angular", "Putamen", "Lingual"]
LABELS = np.arange(24) % 2
SCANS = np.random.default_rng(0).standard_normal((24, 60, 6))
SCANS[:, :, -1] += LABELS[:, None] * SCANS[:, :, 0]
FRAMES = [pd.DataFrame(scan, columns=NAMES) for scan in SCANS]
ROWS = DynamicConnectivity(tr=2).fit_transform(SCANS)


def saved(folder):
    for at, frame in enumerate(FRAMES):
        frame.to_csv(folder / f"{at}.csv")
    return [folder / f"{at}.csv" for at in range(24)]


FORMS = {
    "lists": lambda folder: SCANS.tolist(),
    "a generator": lambda folder: iter(SCANS),
    "tensors": lambda folder: torch.tensor(SCANS, requires_grad=True),
    "a shuffled index": lambda folder: pd.Series(list(SCANS), index=np.arange(24)[::-1]),
    "files": saved,
    "a column of paths": lambda folder: pd.DataFrame({"file": map(str, saved(folder))}),
    "nullable tables": lambda folder: [frame.astype("Float64") for frame in FRAMES],
    "regions as named rows": lambda folder: [frame.T for frame in FRAMES],
    "some reordered": lambda folder: FRAMES[:20] + [frame[NAMES[::-1]] for frame in FRAMES[20:]],
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name):
    rows = DynamicConnectivity(tr=2).fit_transform(FORMS[name](tmp_path))
    np.testing.assert_allclose(rows, ROWS, atol=1e-5)


def test_masked_values_are_censored_and_not_read():
    censored = np.broadcast_to(np.arange(60)[:, None] == 9, (60, 6))
    masked = np.ma.array(np.where(censored, 1e6, SCANS[0]), mask=censored)
    np.testing.assert_allclose(window_logs(masked, tr=2), window_logs(SCANS[0] * ~censored, tr=2))


@pytest.fixture(scope="module")
def fitted():
    networks = dict(zip(NAMES[::-1], "bbbaaa", strict=True))
    return FedDOSEClassifier(tr=2, networks=networks).fit(FRAMES, pd.DataFrame({"y": LABELS}))


def test_columns_are_matched_by_label_at_prediction(fitted):
    expected = fitted.decision_function(SCANS)
    moved = [frame[sorted(NAMES)] for frame in FRAMES]
    np.testing.assert_allclose(fitted.decision_function(moved), expected, atol=1e-4)
    assert fitted._model.setup.modules == (0, 0, 0, 1, 1, 1)
    with pytest.warns(UserWarning, match="left out: 'global_signal'"):
        extra = fitted.decision_function([f.assign(global_signal=f.mean(axis=1)) for f in moved])
    np.testing.assert_allclose(extra, expected, atol=1e-4)
    with pytest.raises(InputError, match=r"X\[0\]: its regions 'Pons' are not among"):
        fitted.predict([FRAMES[0].rename(columns={"Insula": "Pons"})])


def test_the_coefficients_give_the_log_odds(fitted):
    expected = fitted.decision_function(SCANS)
    np.testing.assert_allclose(ROWS @ fitted.coef_[0] + fitted.intercept_, expected, atol=1e-3)
    strongest = fitted.get_feature_names_out()[fitted.coef_.argmax()]
    assert strongest.endswith(":Insula:Lingual")


def test_features_are_named_and_matched_by_name(fitted):
    table = DynamicConnectivity(tr=2).set_output(transform="pandas").fit_transform(FRAMES)
    mean = window_logs(FRAMES[3], tr=2).mean(axis=0)
    assert table["cosine0:Cuneus:Angular"][3] == pytest.approx(np.sqrt(2) * mean[1, 3], abs=1e-5)
    shuffled = table[table.columns[::-1]]
    np.testing.assert_allclose(
        fitted.predict_proba(shuffled), fitted.predict_proba(SCANS), atol=1e-4
    )
    pipeline = make_pipeline(DynamicConnectivity(tr=2), StandardScaler()).fit(SCANS)
    assert len(set(pipeline.get_feature_names_out())) == 4 * len(edges_of(6))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"X": [SCANS[0][:, :5], *SCANS[1:]]}, r"X\[0\] has 5 regions where 6"),
        ({"X": dict(enumerate(SCANS))}, "X is a dict"),
        ({"X": [np.corrcoef(scan.T) for scan in SCANS]}, "connectivity matrix"),
        ({"X": [nibabel.Nifti1Image(np.ones((2, 2, 2, 9)), np.eye(4))] * 24}, "masker"),
        ({"X": [frame.assign(who="a") for frame in FRAMES]}, "column 'who'"),
        (
            {"X": [scan[: 40 + at].T for at, scan in enumerate(SCANS[:20])], "y": LABELS[:20]},
            "transposed",
        ),
        ({"y": np.where(LABELS, 1, np.nan)}, r"y\[0\] is missing"),
        ({"y": pd.array([*LABELS[1:], None], dtype="Int64")}, r"y\[23\] is missing"),
        ({"y": [1, "1"] * 12}, "mixes text and numbers"),
        ({"sites": ["a", None] * 12}, r"sites\[1\] is missing"),
        ({"age": [-9999, 10] * 12}, r"X\[0\]: age is '-9999"),
        ({"tr": [2, np.nan] * 12}, r"X\[1\]: the TR is nan"),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_cause(given, cause):
    with pytest.raises(InputError, match=cause):
        FedDOSEClassifier(tr=2).fit(**{"X": SCANS, "y": LABELS} | given)


def test_labels_of_another_kind_are_not_scored_as_wrong(fitted):
    with pytest.raises(InputError, match="but the classes are"):
        fitted.score(SCANS, np.array(["control", "case"])[LABELS])


@pytest.mark.parametrize("X", [SCANS, ROWS], ids=["scans", "rows"])
def test_fit_warns_as_check_does(X):
    with pytest.warns(UserWarning) as caught:
        FedDOSEClassifier(tr=2).fit(X, LABELS, sites=np.array(["campus", "clinic"])[LABELS])
    said = "\n".join(str(each.message) for each in caught)
    assert "Site 'clinic' has only cases" in said and "confounded with site" in said
    assert caught[0].filename == __file__


def test_wide_noise_may_be_transposed_but_wide_signals_are_not():
    noise = np.random.default_rng(0).standard_normal((2, 40, 120))
    for call in DynamicConnectivity(tr=2).fit, lambda X: window_logs(X[0], tr=2):
        with pytest.warns(UserWarning, match="far more regions"):
            call(noise)
        call(noise[:, 1:] + noise[:, :-1])


@pytest.mark.parametrize("tr", [None, 2.0])
def test_a_tr_that_only_fit_was_given_is_not_replaced_in_silence(tr):
    routed = sklearn.config_context(enable_metadata_routing=True)
    with routed, pytest.raises(InputError, match="cross_val_predict"):
        params = {"tr": np.tile([2, 2, 1.5, 1.5], 6)}
        cross_val_predict(FedDOSEClassifier(tr=tr), SCANS, LABELS, cv=2, params=params)


def test_an_own_method_travels_with_the_estimator_to_a_worker():
    @feddose.register_method
    class Travelling(feddose.FedAvg):
        name = "travelling"

    state = clone(FedDOSEClassifier(method="travelling")).__getstate__()
    del METHODS["travelling"]
    FedDOSEClassifier().__setstate__(state)
    assert METHODS.pop("travelling") is Travelling
