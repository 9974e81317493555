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
from feddose.consortium.shared.plan import read_plan
from feddose.consortium.shared.runs import new_run
from feddose.core.files import read_json

pytest.importorskip("nvflare")

from feddose.consortium import member

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "25d0d91" / "expected.json").read_text())
STUDY, SITES = "study/study.toml", ("site01", "site02", "site03")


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


@pytest.mark.long
def test_a_signed_page_is_no_consent_and_the_plan_runs_once_there_is_one(carried_out):
    def run(task):
        return carried_out(new_run(LeadFolder(Path("lead")), plan, task, Path(f"out-{task}")))

    plan = read_plan(Path("plan.json"))
    assert plan.digest == EXPECTED["plan"]
    assert run("associate").reason.count("has not consented to exact results") == 3
    for site in SITES:
        with pytest.raises(feddose.InputError, match="preview"):
            member.approve(site, "plan.json", code=plan.code, exact=True)
        member.preview(site, "plan.json")
        member.approve(site, "plan.json", code=plan.code, exact=True)
    assert [run(task).reason for task in plan.tasks.names()] == ["", ""]
    log = SiteFolder(Path("site01")).audit_log
    assert member.verify_log("site01").entries == len(log.read_text().splitlines())
