"""Every command on synthetic matrices, against the series that they were made from."""

import numpy as np
import pandas as pd
import pytest

import feddose
from feddose import FedDOSEClassifier, InputError
from feddose.study.scans.readers import read_series

pytestmark = pytest.mark.filterwarnings("ignore::feddose.core.errors.StudyWarning")

QUICK = {"jobs": 1, "overrides": ["model.dynamic=false", "training.rounds=2"]}
KINDS = {"site01": "correlation", "site02": "fisher-z", "site03": "correlation"}


@pytest.fixture(scope="module")
def studies(tmp_path_factory, as_matrices):
    root = tmp_path_factory.mktemp("synthetic")
    series = feddose.simulate(root / "study", sites=3, people_per_site=20, regions=12, effect=0.4)
    mixed = as_matrices(series, "mixed", {"site02": "fisher-z"})
    return {"series": series, "matrices": as_matrices(series, "matrices", KINDS), "mixed": mixed}


@pytest.fixture(scope="module")
def model(studies):
    return feddose.train(studies["series"], studies["series"].parent / "model", exact=True, **QUICK)


def chances(model, scans, **options):
    scores = feddose.predict(model, scans, jobs=1, **options).scores
    assert not any(each.note for each in scores)
    return np.array([each.probability for each in scores])


def test_a_matrix_gets_the_probability_of_its_series(studies, model):
    expected = chances(model, studies["series"])
    assert np.ptp(expected) > 0.5
    for name in "matrices", "mixed":
        assert chances(model, studies[name]) == pytest.approx(expected, abs=1e-3)
    files = sorted(studies["series"].with_name("matrices").iterdir())
    arrays = [np.loadtxt(file, delimiter=",") for file in files]
    for given in files, arrays:
        assert chances(model, given[:20]) == pytest.approx(expected[:20], abs=1e-3)
        assert chances(model, given[20:40], kind="fisher-z") == pytest.approx(
            expected[20:40], abs=1e-3
        )
    with pytest.raises(InputError, match="either correlations or Fisher's z"):
        chances(model, [(arrays[0] - np.eye(12)) / 2])


@pytest.mark.parametrize("name", ["matrices", "mixed"])
def test_a_model_of_matrices_is_that_of_their_series(studies, model, tmp_path, name):
    of_matrices = feddose.train(
        studies[name], tmp_path / "own", exact=True, jobs=1, overrides=["training.rounds=2"]
    )
    expected = chances(model, studies["series"])
    assert chances(of_matrices, studies["series"]) == pytest.approx(expected, abs=0.02)


def test_matrices_are_evaluated_validated_and_adapted_to_as_their_series(studies, model, tmp_path):
    by_kind = {}
    for name in "series", "matrices":
        study, out = studies[name], tmp_path / name
        methods = ["feddose", "static-pooled"]
        feddose.evaluate(study, out / "folds", methods=methods, folds=2, **QUICK)
        feddose.validate(model, study, out / "frozen", jobs=1)
        feddose.adapt(model, study, out / "adapted", jobs=1)
        tables = (pd.read_csv(out / n / "predictions.tsv", sep="\t") for n in ("folds", "frozen"))
        by_kind[name] = [table[table.method != "confounds"].probability for table in tables]
        by_kind[name].append(chances(out / "adapted", study))
    for series, matrices in zip(*by_kind.values(), strict=True):
        assert list(matrices) == pytest.approx(list(series), abs=0.02)


def test_explain_finds_the_planted_pair_and_says_what_it_could_not_test(studies, tmp_path):
    explanation = feddose.explain(studies["matrices"], tmp_path / "out", permutations=99, **QUICK)
    pairs = pd.read_csv(tmp_path / "out" / "network_pairs.tsv", sep="\t").dropna(subset="effect")
    assert set(pairs.measure) == {"strength"}
    best = pairs.loc[pairs.effect.abs().idxmax()]
    assert {best.network_a, best.network_b} == {"Somatomotor", "DorsalAttention"}
    assert any("whole scan" in text for text in explanation.warnings)


def test_matrices_train_a_private_model(studies, tmp_path):
    model = feddose.train(studies["mixed"], tmp_path / "model", epsilon=1000, jobs=1)
    one, other = (
        [each.probability for each in feddose.predict(model, studies[name], jobs=1).scores]
        for name in ("series", "matrices")
    )
    assert np.ptp(one) > 0.01
    assert one == pytest.approx(other, abs=1e-3)


def test_what_needs_dynamics_says_why_not(studies, tmp_path):
    dynamic = feddose.train(
        studies["series"], tmp_path / "m", exact=True, overrides=["training.rounds=1"]
    )
    matrices, out = studies["mixed"], tmp_path / "out"
    for call in (
        lambda: feddose.train(matrices, out, exact=True, overrides=["model.dynamic=true"]),
        lambda: feddose.predict(dynamic, matrices),
        lambda: feddose.validate(dynamic, matrices, out),
        lambda: feddose.adapt(dynamic, matrices, out),
    ):
        with pytest.raises(InputError, match=r"'site02' are connectivity matrices.*no dynamics"):
            call()
    with pytest.raises(InputError, match="dynamics are needed"):
        feddose.predict(dynamic, next(matrices.with_name("mixed").iterdir()), kind="fisher-z")
    assert not out.exists()


def test_the_classifier_takes_a_stack_of_matrices_without_a_tr(studies):
    people = pd.read_csv(studies["series"].with_name("participants.tsv"), sep="\t")
    series = [read_series(studies["series"].parent / name).values for name in people.timeseries]
    stack = np.array([np.corrcoef(scan.T) for scan in series]).round(4)
    settings = {"model.dynamic": False, "training.rounds": 2}
    fitted = FedDOSEClassifier(settings=settings).fit(stack, people.diagnosis)
    expected = fitted.predict_proba(series, tr=2)
    assert np.ptp(expected[:, 0]) > 0.5
    assert fitted.predict_proba(stack) == pytest.approx(expected, abs=1e-3)
    z = np.arctanh(stack * (1 - np.eye(12)))
    other = FedDOSEClassifier(settings={"scans.kind": "fisher-z", "training.rounds": 2})
    assert other.fit(z, people.diagnosis).predict_proba(z) == pytest.approx(expected, abs=0.01)
