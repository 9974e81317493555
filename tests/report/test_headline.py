"""A headline gives the AUC or the error with its baseline, and says which is better."""

import numpy as np
import pandas as pd
import pytest

import feddose
from feddose.analyses.scoring import summary_of_results
from feddose.report.headline import headline

SIZE = {"sites": 1, "people_per_site": 60, "regions": 12, "volumes": 80}
QUICK = {"overrides": ["training.rounds=1"], "jobs": 1}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def changed(study, **columns):
    path = study.with_name("participants.tsv")
    pd.read_csv(path, sep="\t").assign(**columns).to_csv(path, sep="\t", index=False)
    return study


def test_confounds_that_do_better_are_said_to_in_every_place(tmp_path):
    study = feddose.simulate(tmp_path / "study", effect=0, phenotype_effect=0, **SIZE)
    changed(study, age=lambda table: table.age / 4 + 20 * (table.diagnosis == "case") + 10)
    results = feddose.evaluate(study, tmp_path / "out", folds=2, **QUICK)
    cited = tmp_path / "out" / "results.json"
    model = feddose.train(study, tmp_path / "model", exact=True, results=cited, **QUICK)
    verdict = "that regression, with no scan, is better."
    assert list(summary_of_results(results))[2].endswith(verdict)
    for path in cited.with_name("report.html"), model / "MODEL_CARD.md":
        text = path.read_text()
        assert text.index("The AUC of feddose") < text.index(verdict) < text.index("classified")
        assert "do better than feddose" in text and "may do as well" not in text


def test_a_validation_sets_its_accuracy_against_guessing(tmp_path):
    study = feddose.simulate(tmp_path / "study", effect=0.5, **SIZE)
    model = feddose.train(study, tmp_path / "model", exact=True, **QUICK)
    new = feddose.simulate(tmp_path / "new", effect=0.5, seed=1, **SIZE)
    assert headline(feddose.validate(model, new, tmp_path / "sound", jobs=1), "feddose")[
        -1
    ].endswith("gives 50.0%: feddose is better.")
    changed(new, diagnosis=np.where(np.arange(60) % 6, "control", "case"))
    first, second = headline(feddose.validate(model, new, tmp_path / "rare", jobs=1), "feddose")
    assert "not clearly better than chance" in first
    assert second.endswith("always guessing control gives 83.3%: guessing is better.")


def test_a_validation_sets_a_numbers_error_against_the_mean(tmp_path):
    study = feddose.simulate(tmp_path / "study", outcome="score", effect=0.6, **SIZE)
    model = feddose.train(study, tmp_path / "model", exact=True, **QUICK)
    new = feddose.simulate(tmp_path / "new", outcome="score", effect=0.6, seed=1, **SIZE)
    for shift, better in (0, "feddose"), (60, "the mean"):
        changed(new, score=lambda table, shift=shift: table.score + shift)
        results = feddose.validate(model, new, tmp_path / str(shift), jobs=1)
        scores = pd.read_csv(new.with_name("participants.tsv"), sep="\t").score
        error = (scores - scores.mean()).abs().mean()
        assert headline(results, "feddose")[1].endswith(f"of {error:.1f}: {better} is better.")
