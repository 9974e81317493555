"""``validate`` and ``adapt``, on synthetic studies."""

import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

import feddose
from feddose.analyses.adapt.fit import to_labels
from feddose.cli import main
from feddose.learning.catalogue import find_method

SMALL = {"regions": 12, "volumes": 90, "effect": 0.3}


def table(path):
    return pd.read_csv(path, sep="\t")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and an older site with a quarter of cases."""
    root = tmp_path_factory.mktemp("synthetic")
    study = feddose.simulate(root / "study", sites=2, people_per_site=40, **SMALL)
    feddose.train(study, root / "model", exact=True, overrides=["training.rounds=1"], jobs=1)
    feddose.simulate(root / "new", sites=1, people_per_site=90, seed=1, tr=3, **SMALL)
    people = table(root / "new" / "participants.tsv")[30:].assign(site="far")
    people.assign(age=people.age + 30).to_csv(
        root / "new" / "participants.tsv", sep="\t", index=False
    )
    people.drop(columns="diagnosis").to_csv(root / "new" / "unlabelled.tsv", sep="\t", index=False)
    return root


LABELS = np.arange(60) < 15


def chances(model, folder):
    scores = feddose.predict(model, folder / "new" / "study.toml", jobs=1).scores
    return np.array([each.probability for each in scores])


def test_validate_gives_predict_s_scores_and_says_what_differs(folder, tmp_path):
    out = tmp_path / "out"
    results = feddose.validate(folder / "model", folder / "new" / "study.toml", out, jobs=1)
    rows = table(out / "predictions.tsv")
    assert rows.probability.to_numpy() == pytest.approx(chances(folder / "model", folder), abs=1e-5)
    auc = feddose.read_results(out / "results.json").methods["feddose"].metrics["auc"]
    assert auc.value == pytest.approx(roc_auc_score(LABELS, rows.probability), abs=0.003)
    assert auc.low < auc.value < auc.high
    warned = " ".join(results.warnings)
    assert all(words in warned for words in ("mean age", "mean TR", "share of cases is 25%"))
    assert not any(words in warned for words in ("trained at", "head motion is"))
    assert "Nothing was refitted" in (out / "report.html").read_text()


def test_validating_on_the_training_sites_warns_first(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("feddose.report.evaluation.write_evaluation_report", lambda *_: None)
    study = folder / "study" / "study.toml"
    results = feddose.validate(folder / "model", study, tmp_path / "out", only=["site=site02"])
    assert "trained at 'site02' too" in results.warnings[0]
    assert (results.flow.usable, results.flow.left_out) == (40, {"outside the selection": 40})


def test_a_prevalence_needs_no_diagnoses_and_keeps_the_order(folder, tmp_path):
    study, out = folder / "new" / "study.toml", tmp_path / "adapted"
    feddose.adapt(
        folder / "model", study, out, prevalence=0.25, overrides=["participants=unlabelled.tsv"]
    )
    before, after = chances(folder / "model", folder), chances(out, folder)
    assert after.mean() == pytest.approx(0.25, abs=1e-4)
    assert after.argsort().tolist() == before.argsort().tolist()
    assert brier_score_loss(LABELS, after) < min(brier_score_loss(LABELS, before), 0.25 * 0.75)
    assert "No privacy guarantee covers" in (out / "MODEL_CARD.md").read_text()
    assert (out / "earlier" / "001.md").read_text() == (
        folder / "model" / "MODEL_CARD.md"
    ).read_text()


def test_labels_give_a_measured_gain(folder, tmp_path):
    done = feddose.adapt(folder / "model", folder / "new" / "study.toml", tmp_path / "adapted")
    given = brier_score_loss(LABELS, chances(folder / "model", folder))
    assert done.trials["unchanged"].brier == pytest.approx(given, abs=1e-5)
    assert done.trials[done.step].gain.value > 0
    assert brier_score_loss(LABELS, chances(tmp_path / "adapted", folder)) < given
    assert (
        "60 people of Synthetic study, at far"
        in (tmp_path / "adapted" / "MODEL_CARD.md").read_text()
    )


def test_labels_teach_an_effect_that_the_model_never_saw(planted, fit_model):
    cohort = planted(0, [60], regions=12)
    model, method = (
        fit_model(cohort, "static-federated"),
        find_method("static-federated")(cohort.agreement),
    )
    site, new = (planted(seed, [80], effect=0.4, regions=12).people for seed in (1, 2))
    adapted, step, _ = to_labels(method, model, site, 0)
    assert step == "refitted"
    assert roc_auc_score(new.labels, method.logits(adapted, new)) > 0.9


def test_a_model_that_no_step_betters_comes_back_unchanged(planted, fit_model):
    cohort = planted(0, [40], regions=12)
    model = fit_model(cohort, "static-federated").with_weights(slope=0.0, offset=0.0)
    method = find_method("static-federated")(cohort.agreement)
    adapted, step, _ = to_labels(method, model, planted(1, [22], regions=12).people, 0, refit=False)
    assert (adapted is model, step) == (True, "unchanged")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("adapt model new/study.toml --prevalence 25", "such as 0.25"),
        ("adapt model new/study.toml --set analysis.only=['diagnosis=case']", "--prevalence"),
        ("validate new new/study.toml", "no model.json"),
        ("validate model new/study.toml --subgroup hand", "no column 'hand'"),
        ("train study/study.toml --exact --adjust-for scanner_vendor", "nothing to adjust for"),
        ("explain study/study.toml --only sex=X", "Its values are 'F', 'M'"),
        ("train study/study.toml --adjust-for age --epsilon 4", "--adjust-for has no private"),
        ("evaluate study/study.toml --learning-curve --epsilon 4", "--learning-curve has no"),
        ("evaluate study/study.toml --permutations 9 --epsilon 4", "--permutations has no"),
        ("evaluate study/study.toml --subgroup sex --epsilon 4", "--subgroup has no"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, cause, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["feddose", *arguments.split(), "--out", "out"])
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 2
    assert cause in capsys.readouterr().err
    assert not (folder / "out").exists()
