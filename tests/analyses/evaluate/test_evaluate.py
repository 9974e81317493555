"""``evaluate`` on one machine: its files, its workers, and resuming it."""

import shutil
import sys

import pandas as pd
import pytest

import feddose
from feddose.analyses.evaluate import simulated as folds
from feddose.cli import main
from feddose.core.workers import Workers


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")
    return feddose.simulate(folder, sites=4, people_per_site=20, regions=12, volumes=90)


@pytest.fixture(autouse=True)
def without_figures(monkeypatch):
    """Drawing takes longer than these evaluations, and has its own tests."""
    monkeypatch.setattr("feddose.report.evaluation.write_evaluation_report", lambda *_: None)


def table(path):
    return pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)


def edited(study, folder, change):
    shutil.copytree(study.parent, folder)
    people = change(table(folder / "participants.tsv"))
    people.to_csv(folder / "participants.tsv", sep="\t", index=False)
    return folder / "study.toml"


def predictions(study, out, **options):
    feddose.evaluate(study, out, **{"folds": 3} | options)
    return table(out / "predictions.tsv")


def test_row_order_and_cores_change_nothing_but_the_seed_does(study, tmp_path):
    shuffled = edited(study, tmp_path / "study", lambda rows: rows.sample(frac=1, random_state=0))
    first = predictions(study, tmp_path / "a", jobs=1)
    assert first.equals(predictions(shuffled, tmp_path / "b", jobs=2))
    assert not first.fold.equals(predictions(study, tmp_path / "c", seed=1).fold)


def test_worker_processes_give_the_bits_of_one_thread(study, tmp_path, monkeypatch):
    alone, started = predictions(study, tmp_path / "alone", jobs=1), []
    monkeypatch.setenv("FEDDOSE_CACHE", str(tmp_path / "empty cache"))
    for module in ("feddose.core.workers", "feddose.analyses.evaluate.simulated"):
        monkeypatch.setattr(f"{module}._PROCESSES_FROM", 0)
    honest = Workers.submit
    monkeypatch.setattr(Workers, "submit", lambda *given: started.append(given) or honest(*given))
    assert alone.equals(predictions(study, tmp_path / "shared", jobs=2))
    assert {type(items[0]).__name__ for _, items in started} == {"Source", "Job"}


def test_a_persons_runs_give_one_row_and_short_scans_are_listed(study, tmp_path):
    def change(rows):
        rows.loc[1, "participant_id"] = rows.participant_id[0]
        rows.loc[5, "tr"] = "0.5"
        return rows

    rows = predictions(edited(study, tmp_path / "study", change), tmp_path / "out")
    assert rows.participant_id.is_unique
    assert len(rows) == 78
    assert table(tmp_path / "out" / "excluded.tsv").participant_id.tolist() == [
        "synthetic-site01-006"
    ]


def test_sites_are_held_out_alone_or_by_a_column(study, tmp_path):
    rows = predictions(
        study, tmp_path / "a", protocol="leave-one-site-out", methods=["fedbn", "local"]
    )
    assert rows.fold.equals(rows.site)
    assert set(rows.site_probability) == set(rows.probability[rows.method == "local"]) == {"n/a"}
    rows = predictions(study, tmp_path / "b", hold_out_by="scanner_vendor")
    assert set(rows.site[rows.fold == "Siemens"]) == {"site01", "site04"}
    fits = feddose.read_results(tmp_path / "b" / "results.json").methods["feddose"].fits
    assert [fit.fold for fit in fits] == ["GE", "Philips", "Siemens"]


def test_an_interrupted_evaluation_resumes_from_its_finished_folds(study, tmp_path, monkeypatch):
    whole, fitted, fit_fold = predictions(study, tmp_path / "whole"), [], folds.fit_fold

    def counted(federation, method, fold, split):
        fitted.append((method, fold))
        if (method, fold) == ("feddose", "2") and fitted.count((method, fold)) == 1:
            raise KeyboardInterrupt
        return fit_fold(federation, method, fold, split)

    monkeypatch.setattr(folds, "fit_fold", counted)
    with pytest.raises(KeyboardInterrupt):
        predictions(study, tmp_path / "out")
    with pytest.raises(feddose.InputError, match="other data or settings"):
        predictions(study, tmp_path / "out", seed=1)
    assert predictions(study, tmp_path / "out").equals(whole)
    assert sorted(fold for method, fold in fitted if method == "feddose") == ["0", "1", "2", "2"]
    with pytest.raises(feddose.InputError, match="already exists"):
        predictions(study, tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--method fedavgg", "Did you mean fedavg"),
        ("--protocol loso", "leave-one-site-out"),
        ("--folds 1", "folds"),
        ("--set training.round=3", "rounds"),
        ("--device tpu", "cpu, cuda"),
        ("--hold-out-by hospital", "no column 'hospital'"),
        ("--hold-out-by age", "one value"),
        ("--set privacy.minimum_group=50", "minimum_group"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, cause, study, tmp_path, monkeypatch, capsys):
    words = ["feddose", "evaluate", str(study), "--out", str(tmp_path / "out"), *arguments.split()]
    monkeypatch.setattr(sys, "argv", words)
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 2
    assert cause in capsys.readouterr().err
