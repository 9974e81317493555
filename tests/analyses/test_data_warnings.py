"""A run shows the warnings that bear on it, and ``check`` all. The study is synthetic."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import feddose
from feddose.analyses.catalogue import find_analysis
from feddose.analyses.running import open_task
from feddose.core.wording import Caution
from feddose.study.checks.omitted import omission_warnings
from feddose.study.records import Participant


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Cases move more and alone have a score, and two people have one scan."""
    folder = tmp_path_factory.mktemp("warnings") / "study"
    study = feddose.simulate(folder, sites=2, people_per_site=30, regions=12, volumes=60)
    table, rng = pd.read_table(folder / "participants.tsv"), np.random.default_rng(0)
    is_case = table.diagnosis != "control"
    table["mean_fd"] = 0.1 + 0.1 * is_case + 0.05 * rng.random(60)
    table["age"], table["sex"] = 20 + 5 * rng.random(60), rng.choice(["F", "M"], 60)
    table["score"] = np.where(is_case, rng.random(60), np.nan)
    shutil.copy(*(folder / scan for scan in table.timeseries[:2]))
    table.to_csv(folder / "participants.tsv", sep="\t", index=False)
    table.drop(columns="mean_fd").to_csv(folder / "still.tsv", sep="\t", index=False)
    (folder / "still.toml").write_text(study.read_text().replace("participants.tsv", "still.tsv"))
    return study


def shown(name, study, **options):
    analysis = find_analysis(name)
    call = analysis.called_with({"study": study, "out": "unused", "jobs": 1, **options})
    return open_task(analysis, call)[1].warnings


def test_a_regression_that_allows_for_motion_has_no_warning(study):
    assert shown("associate", study, formula="diagnosis + age + sex + mean_fd") == ()
    assert shown("export", study, harmonise=True) == ()


def test_a_formula_is_told_to_add_motion_only_where_the_tested_column_goes_with_it(study):
    (warning,) = shown("associate", study, formula="diagnosis + age + sex")
    assert "goes with diagnosis" in warning and "Add mean_fd" in warning
    assert shown("associate", study, formula="age + diagnosis") == ()


def test_a_regression_says_once_that_the_study_has_no_motion(study):
    (warning,) = shown("associate", study.with_name("still.toml"), formula="diagnosis + age")
    assert "no column of head motion" in warning
    assert shown("export", study.with_name("still.toml")) == ()


def test_a_prediction_shows_its_own_and_check_all(study):
    said = " ".join(shown("evaluate", study))
    assert "share a fold" in said and "confounded with motion" in said and "'score'" not in said
    assert "with motion" not in " ".join(shown("evaluate", study, adjust_for="mean_fd"))
    assert "'score'" in " ".join(feddose.check_study(study, jobs=1).warnings)


@pytest.mark.parametrize(
    ("scope", "runs"),
    [
        ({}, [True, True, True]),
        ({"bears_on": "prediction"}, [True, False, False]),
        ({"bears_on": "diagnosis"}, [True, True, False]),
        ({"bears_on": "check"}, [False, False, False]),
        ({"reading": "age"}, [True, False, True]),
        ({"lacking": "age"}, [True, True, False]),
    ],
)
def test_each_scope_chooses_its_runs_also_after_a_worker(scope, runs):
    caution = pickle.loads(pickle.dumps(Caution("text", **scope)))
    models = (True, ()), (False, ["diagnosis"]), (False, ["age"])
    assert [caution.bears(predicts=p, modelled=columns) for p, columns in models] == runs


def rows_of(ids, sites, doses, motion):
    return [
        Participant(str(name), str(site), None, mean_fd=fd, columns={"dose": str(dose)})
        for name, site, dose, fd in zip(ids, sites, doses, motion, strict=True)
    ]


def test_motion_that_follows_a_column_only_between_sites_needs_no_term():
    rng, sites = np.random.default_rng(0), np.arange(200) % 2
    doses, motion = rng.random((2, 200)) + 2 * sites
    assert not [*omission_warnings(rows_of(range(200), sites, doses, motion), ["dose"])]
    assert [*omission_warnings(rows_of(range(200), 0 * sites, doses, motion), ["dose"])]


def test_motion_that_changes_with_visits_is_found_within_people():
    visits, people = np.tile([1, 2], 30), np.repeat(np.arange(30), 2)
    motion = np.random.default_rng(0).random(60) + 0.5 * visits
    (warning,) = omission_warnings(rows_of(people, 0 * people, visits, motion), ["dose"])
    assert warning.lacking == "mean_fd"
