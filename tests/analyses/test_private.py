"""Epsilon in the calls, on the command line, in the study file and in the estimator."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from feddose import FedDOSEClassifier, evaluate, predict, train
from feddose.cli import make_app
from feddose.core.errors import InputError, StudyWarning
from feddose.federation import private
from feddose.learning.trained import read_model
from feddose.study.simulate import Scenario, simulate, synthetic_scans

SMALL = {"sites": 3, "people_per_site": 40, "regions": 12, "volumes": 80, "effect": 0.5}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("synthetic") / "study", **SMALL)


@pytest.fixture(scope="module")
def model(study, tmp_path_factory):
    with warnings.catch_warnings(action="error", category=StudyWarning):
        return train(study, tmp_path_factory.mktemp("private") / "model", epsilon=8, jobs=1)


def test_a_private_model_predicts_and_shows_the_planted_networks(study, model, tmp_path):
    scores = predict(model, study, shares=tmp_path / "shares.tsv", jobs=1).scores
    cases = pd.read_csv(study.with_name("participants.tsv"), sep="\t").diagnosis == "case"
    assert roc_auc_score(cases, [each.probability for each in scores]) > 0.85
    assert sum(bool(each.note) for each in scores) < 12
    pairs = pd.read_csv(model / "figures" / "networks.tsv", sep="\t").set_index("weight")
    assert set(pairs.loc[pairs.index.max()][:2]) == {"Somatomotor", "DorsalAttention"}
    assert "epsilon 8 and delta 1e-05" in (model / "MODEL_CARD.md").read_text()


def test_one_seed_gives_different_models(study, model, tmp_path):
    again = train(study, tmp_path / "again", overrides=["privacy.epsilon=8"], jobs=1)
    first, second = (read_model(each) for each in (model, again))
    assert first.agreement == second.agreement
    assert not np.array_equal(first.model.edge_filter, second.model.edge_filter)


def test_the_folder_depends_on_people_only_through_the_noisy_sums(study, tmp_path, monkeypatch):
    """With each sum replaced by a fixed one, other scans, classes and exclusions change no byte."""

    def fixed(request, site, memory):
        rng = np.random.default_rng(request.at.round)
        return private.NoisySum(total=rng.integers(-(2**21), 2**21, request.size(site.agreement)))

    monkeypatch.setattr(private.PrivateRequest, "answer", fixed)
    other = simulate(tmp_path / "other", **SMALL, seed=1, confounding=0.9, tr=1.5)
    lost = [f"synthetic-site03-{number:03d}" for number in range(1, 41)]
    folders = [
        train(study, tmp_path / "a", epsilon=8, jobs=1),
        train(other, tmp_path / "b", epsilon=8, overrides=[f"exclude.participants={lost}"], jobs=1),
    ]
    first, second = (
        {path.name: path.read_bytes() for path in folder.rglob("*.*")} for folder in folders
    )
    assert first == second and len(first) == 5


def test_evaluate_fits_privately_and_says_that_its_figures_are_exact(study, tmp_path):
    results = evaluate(study, tmp_path / "out", epsilon=8, folds=2, jobs=1)
    result = results.methods["feddose-private"]
    assert result.metrics["auc"].value > 0.7 and result.leakage.membership_auc < 0.75
    assert "--epsilon 8" in results.command
    report = (tmp_path / "out" / "report.html").read_text()
    assert "tells its training people" in report and "files beside it are not" in report
    assert json.loads((tmp_path / "out" / "results.json").read_text())["guarantee"]["epsilon"] == 8
    with pytest.raises(InputError, match="would void"):
        train(study, tmp_path / "model", epsilon=8, results=tmp_path / "out" / "results.json")


@pytest.mark.parametrize("call", [train, evaluate])
@pytest.mark.parametrize(
    "budget",
    [{"epsilon": each} for each in (0, -1, float("nan"), float("inf"), True, "3")]
    + [{"epsilon": 1, "delta": each} for each in (0, 1, -0.1, float("nan"))]
    + [{"delta": 1e-5}, {"overrides": ["privacy.epsilon=0"]}, {"epsilon": 1e-9, "delta": 1e-30}],
)
def test_a_budget_that_means_nothing_is_refused(call, budget, study, tmp_path):
    with pytest.raises(InputError, match=r"epsilon|delta"):
        call(study, tmp_path / "out", **budget)
    assert not (tmp_path / "out").exists()


def test_a_method_is_private_with_epsilon_or_refused(study, tmp_path):
    with pytest.raises(InputError, match="no private form of 'fedavg'"):
        evaluate(study, tmp_path / "out", methods=["feddose", "fedavg"], epsilon=3)
    with pytest.raises(InputError, match="needs a budget"):
        train(study, tmp_path / "out", method="feddose-private", exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 1e6}, "epsilon 1e.06 is too large"),
        ({"epsilon": 8, "delta": 0.1}, "delta 0.1 is too large"),
        ({"epsilon": 0.01}, "too small"),
        ({"epsilon": 8, "overrides": ["model.rank=3"]}, "ignores 'model.rank'"),
    ],
)
def test_warnings_come_before_any_budget_is_spent(options, message, study, tmp_path, monkeypatch):
    monkeypatch.setattr(private.PrivateRequest, "answer", None)
    with warnings.catch_warnings(action="error"), pytest.raises(StudyWarning, match=message):
        train(study, tmp_path / "out", **options)


def test_train_says_in_one_line_whether_the_model_can_be_shared(study, tmp_path):
    def run(*options):
        out = tmp_path / str(len(options))
        done = CliRunner().invoke(make_app(), ["train", str(study), "--out", str(out), *options])
        return done.output, (out / "MODEL_CARD.md").read_text()

    assert all(
        "as sensitive as the data" in text
        for text in run("--exact", "--method", "static-federated")
    )
    for text in run("--epsilon", "1e-4", "--delta", "1e-6"):
        assert "epsilon 0.0001 and delta 1e-06" in text and "too small" in text


def test_the_estimator_takes_epsilon_and_protects_a_group_as_one_person(monkeypatch):
    scans = list(synthetic_scans(Scenario(**SMALL)))
    series, y = [each.series for each in scans], [each.participant.label for each in scans]
    estimator, seen = clone(FedDOSEClassifier(tr=2, epsilon=8)), []
    assert estimator.fit(series, y).score(series, y) > 0.75
    assert not np.array_equal(estimator.coef_, clone(estimator).fit(series, y).coef_)
    summed = private.bounded_sum
    monkeypatch.setattr(private, "bounded_sum", lambda rows: seen.append(len(rows)) or summed(rows))
    estimator.fit(series, y, groups=np.arange(len(y)) // 2)
    assert set(seen) == {len(y) // 2}
    with pytest.raises(InputError, match="a group is one person"):
        estimator.fit(series, y, groups=np.arange(len(y)) // 3)
