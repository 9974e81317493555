"""``train``, its model card, and ``predict``, on a small synthetic study."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from typer.testing import CliRunner

from feddose import evaluate, train
from feddose.analyses.predict.scores import BASELINE, load_model, predict
from feddose.cli import make_app
from feddose.cohort.holding import read_cohort
from feddose.core.errors import InputError
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import find_method, train_on_everyone
from feddose.learning.trained import CARD
from feddose.study.load import load_study
from feddose.study.simulate import simulate

QUICK = ["training.rounds=1", "training.head_rounds=4", "connectivity.window=40"]
SIZE = {"sites": 2, "people_per_site": 24, "regions": 24, "volumes": 120, "tr": 2.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prediction")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDDOSE_CACHE", str(folder / "cache"))
        study = simulate(folder / "study", effect=0.4, **SIZE)
        evaluate(study, folder / "results", folds=2, overrides=QUICK, jobs=1)
        results = folder / "results" / "results.json"
        train(study, folder / "model", exact=True, results=results, overrides=QUICK, jobs=1)
        yield folder


@pytest.fixture
def study(folder):
    return folder / "study" / "study.toml"


@pytest.fixture
def model(folder):
    return load_model(folder / "model")


@pytest.fixture
def scans(folder):
    return sorted((folder / "study" / "series").iterdir())


def edited(study, destination, change):
    shutil.copytree(study.parent, destination)
    table = destination / "participants.tsv"
    change(pd.read_csv(table, sep="\t")).to_csv(table, sep="\t", index=False)
    return destination / study.name


def test_a_saved_model_predicts_what_it_did_before_saving(study, model):
    cohort = read_cohort(load_study(study, overrides=QUICK))
    with simulate_consortium(cohort) as simulation:
        trained, _ = train_on_everyone(simulation.federation, "feddose", 0)
    expected = find_method("feddose")(cohort.agreement).logits(trained, cohort.people)
    predicted = [each.probability for each in predict(model, study, jobs=1).scores]
    np.testing.assert_allclose(logit(predicted), expected, atol=1e-4)


def test_tables_are_matched_by_label_and_scored_in_a_list(model, scans):
    frame = pd.DataFrame(np.load(scans[0]), columns=range(1, 25))
    given = [frame.to_numpy(), frame.iloc[:, ::-1], frame.assign(csf=frame[1] ** 2), scans[0]]
    predicted = predict(model, iter(given), tr=np.float32(2))
    expected = model.score(scans[0], tr=2).probability
    assert [each.probability for each in predicted.scores] == pytest.approx(
        [expected] * 4, abs=1e-5
    )
    assert "'scans[2]'" in predicted.warnings[0] and "'csf'" in predicted.warnings[0]
    with pytest.raises(InputError, match="'x' are not among"):
        model.score(frame.rename(columns={3: "x"}), tr=2)


def test_a_study_a_file_and_an_array_give_the_same_score(study, model, scans):
    expected = predict(model, study, jobs=1).scores[0].probability
    for scan in scans[0], np.load(scans[0]):
        assert model.score(scan, tr=2).probability == pytest.approx(expected, abs=1e-5)


def test_a_row_for_each_person_without_diagnosis_and_with_runs_joined(study, model, tmp_path):
    def change(table):
        table.loc[1, "participant_id"] = table.participant_id[0]
        table.loc[2, "participant_id"] = "=1+1"
        return table[["participant_id", "timeseries", "tr"]]

    copy = edited(study, tmp_path / "new", change)
    short = copy.parent / "series" / "synthetic-site02-024.npy"
    np.save(short, np.load(short)[:10])
    predicted = predict(model, copy, tmp_path / "scores.tsv", jobs=1)
    table = pd.read_csv(tmp_path / "scores.tsv", sep="\t", index_col="participant_id")
    assert len(table) == 47
    assert "'=1+1" in table.index
    assert list(table.index[table.probability.isna()]) == [short.stem]
    assert any("too short" in warning for warning in predicted.warnings)


def test_the_shares_add_up_and_the_planted_pair_carries_the_most(study, model, tmp_path):
    scores = predict(model, study, shares=tmp_path / "shares.tsv", jobs=1).scores
    shares = pd.read_csv(tmp_path / "shares.tsv", sep="\t")
    totals = shares.groupby("participant_id").share.sum()
    np.testing.assert_allclose(totals, logit([each.probability for each in scores]), atol=1e-4)
    spread = shares.groupby(["network_a", "network_b"]).share.std()
    assert spread.idxmax() == ("DorsalAttention", "Somatomotor")
    assert spread[BASELINE] == 0


def test_new_people_are_not_called_unlike_the_training_scans(model, tmp_path):
    new = simulate(tmp_path / "new", effect=0.4, **SIZE | {"people_per_site": 48})
    assert sum(bool(each.note) for each in predict(model, new, jobs=1).scores) <= 2


@pytest.mark.parametrize("fault", ["noise", "shuffled regions", "one global signal", "tr"])
def test_a_scan_unlike_the_training_scans_is_noted(model, scans, fault):
    series, rng = np.load(scans[0]), np.random.default_rng(0)
    changed = {
        "noise": rng.normal(size=series.shape),
        "shuffled regions": series[:, rng.permutation(24)],
        "one global signal": series + 5 * rng.normal(size=(len(series), 1)),
    }
    score = model.score(changed.get(fault, series), tr=0.7 if fault == "tr" else 2)
    assert "unlike the training scans" in score.note


def test_another_atlas_is_refused(model, tmp_path):
    other = simulate(tmp_path / "other", **SIZE | {"regions": 36, "people_per_site": 2})
    scan = next((other.parent / "series").iterdir())
    for attempt in (
        lambda: predict(model, other),
        lambda: predict(model, scan, tr=2),
        lambda: model.score(np.load(scan), tr=2),
    ):
        with pytest.raises(InputError, match="atlas"):
            attempt()


def test_mistaken_arguments_are_refused_and_nothing_is_overwritten(study, model, scans, tmp_path):
    (tmp_path / "kept.tsv").write_text("kept")
    for message, inputs, options in [
        ("already exists", study, {"out": tmp_path / "kept.tsv"}),
        ("is a folder", study, {"out": tmp_path}),
        ("its own file", study, {"out": tmp_path / "a", "shares": tmp_path / "a"}),
        ("no TR", scans[0], {}),
        ("milliseconds", scans[0], {"tr": 2000}),
        ("--tr is for scan files", study, {"tr": 2}),
        ("either one study", [study, scans[0]], {}),
        ("absent.npy", tmp_path / "absent.npy", {"tr": 2}),
    ]:
        with pytest.raises(InputError, match=message):
            predict(model, inputs, **options)
    assert (tmp_path / "kept.tsv").read_text() == "kept"
    with pytest.raises(InputError, match="seed"):
        train(study, tmp_path / "model", exact=True, seed=-1)


def test_a_baseline_predicts_but_has_no_shares_and_no_figures(study, scans, tmp_path):
    saved = train(
        study, tmp_path / "m", exact=True, method="fedavg", overrides=["baselines.rounds=2"], jobs=1
    )
    assert 0 < load_model(saved).score(scans[0], tr=2).probability < 1
    assert "has not been measured" in (saved / CARD).read_text(encoding="utf-8")
    with pytest.raises(InputError, match="not a sum over network pairs"):
        predict(saved, study, shares=tmp_path / "shares.tsv")


def test_the_card_has_the_cohort_the_settings_and_the_measured_figures(folder):
    card = (folder / "model" / CARD).read_text(encoding="utf-8")
    table = pd.read_csv(folder / "results" / "predictions.tsv", sep="\t")
    accuracy = ((table.probability > 0.5) == table.label).mean()
    assert f"| Accuracy | {accuracy:.1%} (" in card
    assert "48 people at 2 sites" in card
    assert "| `connectivity.window` | 40.0 |" in card


def test_figures_of_another_run_stay_off_the_card(folder, study, tmp_path):
    fewer = edited(study, tmp_path / "fewer", lambda table: table[1:])
    results = folder / "results" / "results.json"
    for message, source, options in [
        ("not fedavg", study, {"method": "fedavg", "overrides": QUICK}),
        ("connectivity.window = 40", study, {}),
        ("other sites, people", fewer, {"overrides": QUICK}),
    ]:
        with pytest.raises(InputError, match=message):
            train(source, tmp_path / "model", exact=True, results=results, jobs=1, **options)
    assert not (tmp_path / "model").exists()


def test_the_commands_train_and_print_a_table(study, scans, tmp_path):
    runner, model = CliRunner(), str(tmp_path / "model")
    settings = [word for each in QUICK for word in ("--set", each)]
    trained = runner.invoke(
        make_app(), ["train", str(study), "--exact", "--out", model, "--jobs", "1", *settings]
    )
    assert trained.exit_code == 0
    printed = runner.invoke(
        make_app(), ["predict", model, str(scans[0]), str(scans[-1]), "--tr", "2"]
    )
    case, control = pd.read_csv(io.StringIO(printed.stdout), sep="\t").probability
    assert case > 0.5 > control
