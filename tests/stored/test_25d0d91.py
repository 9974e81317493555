"""Files that commit 25d0d91 wrote, from a synthetic study. ``make_25d0d91.py`` tells how.

Three sites have signed the page of one sealed plan, of ``associate`` and ``export``.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import feddose
from feddose.analyses.associate.result import Association
from feddose.analyses.states.result import read_states
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.plan import open_plan
from feddose.consortium.shared.runs import new_run
from feddose.core.files import read_json
from feddose.core.migrations import migrate_plan
from feddose.stats.formula import Formula

pytest.importorskip("nvflare")

from feddose.consortium import member

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "25d0d91" / "expected.json").read_text())
STUDY = "study/study.toml"


@pytest.fixture(autouse=True)
def own_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "25d0d91", tmp_path / "copy"))
    shutil.copytree(HERE / "v1" / "consortium" / "study", "study")


@pytest.mark.parametrize(
    ("path", "read"),
    [
        ("results/results.json", feddose.read_results),
        ("association/association.json", lambda path: read_json(path, Association, "one")),
        ("states/states.json", read_states),
    ],
)
def test_results_open_whole(path, read, holds):
    stored = json.loads(Path(path).read_text())
    del stored["sha256"]
    assert holds(read(Path(path)).model_dump(mode="json"), stored)


def test_a_model_of_a_number_predicts_what_it_did():
    scores = feddose.predict("model", STUDY, jobs=1).scores[::14]
    assert [each.prediction for each in scores] == pytest.approx(EXPECTED["ages"], abs=1e-4)


def test_a_harmonisation_gives_the_values_that_it_did():
    feddose.export(STUDY, "joined", join="export", jobs=1)
    assert np.load("joined/edges.npy")[::14, 0] == pytest.approx(EXPECTED["edges"], abs=1e-5)


def test_its_plan_keeps_its_hash_and_its_formula():
    plan = open_plan(Path("plan.json"))
    assert plan.digest == EXPECTED["plan"]
    assert plan.tasks.names() == ["associate", "export"]
    assert plan.tasks.root["associate"].formula == "diagnosis + age"


def test_a_formula_of_terms_becomes_text_that_means_the_same():
    formula = Formula.parse("`full-scale IQ`^2 + sex*C(arm) + `2` + C", {"arm": ["a", "b", "c"]})
    saved = json.loads(Path("states/states.json").read_text())
    stored = {"formula": formula.model_dump(mode="json"), "against": saved}
    states = migrate_plan({"format_version": 2, "tasks": {"states": stored}})["tasks"]["states"]
    assert Formula.parse(states["formula"], states["levels"]) == formula
    assert (states["against"], states["saved"]) == (None, saved)


@pytest.mark.long
def test_its_plan_runs_once_it_is_proposed_again(carried_out, proposed_again):
    plan, lead = proposed_again("plan.json", exact=True), LeadFolder(Path("lead"))
    for task in plan.tasks.names():
        assert carried_out(new_run(lead, plan, task, Path(f"out-{task}"))).reason == ""
    log = SiteFolder(Path("site01")).audit_log
    assert member.verify_log("site01").entries == len(log.read_text().splitlines())
