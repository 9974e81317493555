"""A model that is far worse than chance on synthetic people, whose labels were swapped."""

import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import feddose
from feddose.analyses.adapt import fit as adaptation
from feddose.cli import main
from feddose.cohort.outcome import BINARY
from feddose.learning.scoring.histograms import null_variance
from feddose.learning.scoring.warnings import reversal_warnings

SMALL = {"regions": 12, "volumes": 90, "effect": 0.4}
SWAPPED = ["diagnosis.case=['control']", "diagnosis.control=['case']"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("synthetic")
    study = feddose.simulate(root / "study", sites=2, people_per_site=30, **SMALL)
    feddose.train(study, root / "model", exact=True, overrides=["training.rounds=1"], jobs=1)
    feddose.simulate(root / "new", sites=3, people_per_site=24, seed=1, **SMALL)
    people = pd.read_csv(root / "new" / "participants.tsv", sep="\t")
    other = people.diagnosis.map({"case": "control", "control": "case"})
    people.assign(diagnosis=people.diagnosis.where(people.site != "site02", other)).to_csv(
        root / "new" / "one_swapped.tsv", sep="\t", index=False
    )
    return root


CASES = [(SWAPPED, "AUC of 0.0"), (["participants=one_swapped.tsv"], "at 'site02'")]


@pytest.mark.parametrize(("overrides", "cause"), CASES)
def test_adapt_refuses_swapped_labels(folder, tmp_path, overrides, cause):
    with pytest.raises(feddose.InputError, match=f"far worse than chance.*{cause}"):
        feddose.adapt(
            folder / "model", folder / "new" / "study.toml", tmp_path / "out", overrides=overrides
        )
    assert not (tmp_path / "out").exists()


def test_a_refit_against_the_given_order_is_refused_whatever_the_auc(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptation, "reversals", lambda *_: [])
    with pytest.raises(feddose.InputError, match="against the given one's order"):
        feddose.adapt(
            folder / "model",
            folder / "new" / "study.toml",
            tmp_path / "out",
            exact=True,
            overrides=SWAPPED,
        )


def test_adapt_turns_a_model_round_when_asked_and_says_so(folder, tmp_path, monkeypatch):
    study, out = folder / "new" / "study.toml", tmp_path / "out"
    options = [
        "--allow-reversal",
        "--exact",
        "--out",
        out,
        "--set",
        SWAPPED[0],
        "--set",
        SWAPPED[1],
    ]
    monkeypatch.setattr(
        sys, "argv", [*map(str, ["feddose", "adapt", folder / "model", study, *options])]
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    given, turned = (
        np.array([each.probability for each in feddose.predict(model, study, jobs=1).scores])
        for model in (folder / "model", out)
    )
    assert roc_auc_score(given > np.median(given), turned) < 0.2
    assert "far worse than chance" in (out / "MODEL_CARD.md").read_text()


@pytest.mark.parametrize(("overrides", "cause"), [*CASES, ([], None)])
def test_a_validation_shows_it(folder, tmp_path, overrides, cause):
    results = feddose.validate(
        folder / "model", folder / "new" / "study.toml", tmp_path / "out", overrides=overrides
    )
    reversals = [each for each in results.warnings if "far worse than chance" in each]
    assert cause in reversals[0] if cause else not reversals


def test_an_evaluation_names_the_site(folder, tmp_path):
    overrides = ["participants=one_swapped.tsv", "training.rounds=1"]
    results = feddose.evaluate(
        folder / "new" / "study.toml",
        tmp_path / "out",
        protocol="leave-one-site-out",
        overrides=overrides,
        jobs=1,
    )
    assert any("far worse than chance" in w and "at 'site02'" in w for w in results.warnings)


def test_noise_is_seldom_called_a_mistake():
    rng, variance = np.random.default_rng(0), null_variance(10, 10)
    aucs = (rng.random((2000, 4, 10, 1)) > rng.random((2000, 4, 1, 10))).mean(axis=(2, 3))
    warned = [
        bool(
            reversal_warnings(
                {None: (by_site.mean(), variance / 4)}
                | {site: (auc, variance) for site, auc in zip("ABCD", by_site, strict=True)},
                BINARY,
            )
        )
        for by_site in aucs
    ]
    assert 0 < np.mean(warned) < 0.05
