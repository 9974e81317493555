"""Files that commit bb8406c wrote, from a synthetic study. ``make_bb8406c.py`` tells how.

Three sites have approved three sealed plans. They ran the private one's ``train``, and then
approved it again.
"""

import json
import secrets
import shutil
import tomllib
from pathlib import Path

import pytest

import feddose
from feddose.analyses.adapt.fit import Adaptation
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.plan import read_plan
from feddose.consortium.shared.runs import new_run
from feddose.consortium.site.approval import approved_plan
from feddose.consortium.site.ledger import Ledger, ledger_path, read_ledger
from feddose.consortium.site.partners import read_partners
from feddose.consortium.site.policy import read_policy
from feddose.core.files import read_checked, read_json, write_checked
from feddose.federation.noise import rho_of
from feddose.learning.trained import read_model

pytest.importorskip("nvflare")

from feddose.consortium import member

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "bb8406c" / "expected.json").read_text())
SITE, RHO = SiteFolder(Path("site01")), rho_of(3, 1e-5)


@pytest.fixture(autouse=True)
def own_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "bb8406c", tmp_path / "copy"))
    shutil.copytree(HERE / "v1" / "consortium" / "study", "study")


@pytest.fixture
def run(carried_out):
    def run(name, task):
        plan, out = read_plan(Path(f"{name}.json")), Path(secrets.token_hex(4))
        return carried_out(new_run(LeadFolder(Path("lead")), plan, task, out))

    return run


@pytest.mark.parametrize("name", ["private", "exact", "validate"])
def test_a_plan_keeps_its_hash(name):
    plan = read_plan(Path(f"{name}.json"))
    assert plan.digest == EXPECTED[name] and plan.sealing
    assert approved_plan(SITE, EXPECTED[name]) == plan


@pytest.mark.parametrize(
    ("path", "read"),
    [
        ("results/results.json", feddose.read_results),
        ("explanation/explanation.json", feddose.read_explanation),
        ("adapted-model/adaptation.json", lambda path: read_json(path, Adaptation, "one")),
    ],
)
def test_results_open_whole(path, read, holds):
    stored = json.loads(Path(path).read_text())
    del stored["sha256"]
    assert holds(read(Path(path)).model_dump(mode="json"), stored)


@pytest.mark.parametrize("name", ["exact-model", "private-model", "adapted-model"])
def test_a_model_predicts_what_it_did(name):
    scores = feddose.predict(name, "study/study.toml", jobs=1).scores[::14]
    assert [each.probability for each in scores] == pytest.approx(EXPECTED[name], abs=1e-5)
    guarantee = read_model(Path(name)).agreement.guarantee
    assert (guarantee and guarantee.epsilon) == (3 if name == "private-model" else None)


def test_a_sites_records_open_whole(holds):
    policy = tomllib.loads(SITE.policy.read_text())
    # That rule is now always in force, and so is a cap.
    del policy["require_code"]
    assert holds(read_policy(SITE).model_dump(mode="json"), policy | {"most_epsilon": 10})
    for path, read in (ledger_path(SITE), read_ledger), (SITE.partners, read_partners):
        assert holds(read(SITE).model_dump(mode="json"), json.loads(read_checked(path)))
    assert read_ledger(SITE).spent() == pytest.approx(RHO)
    assert member.verify_log(SITE.root).entries == len(SITE.audit_log.read_text().splitlines())


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("exact", "train"),
        ("exact", "evaluate"),
        pytest.param("exact", "explain", marks=pytest.mark.long),
        pytest.param("private", "explain", marks=pytest.mark.long),
        ("validate", "validate"),
    ],
)
def test_an_exact_task_runs_only_once_each_site_has_consented(run, name, task):
    assert run(name, task).reason.count("has not consented to exact results") == 3
    for site in "site01", "site02", "site03":
        plan = member.preview(site, f"{name}.json").plan
        member.approve(site, f"{name}.json", code=plan.code, exact=True)
    status = run(name, task)
    assert (status.state, status.sealed, status.reason) == ("complete", True, "")


def test_a_private_approval_pays_for_one_run_of_each_task(run):
    for task in "evaluate", "train":
        assert run("private", task).state == "complete"
        assert "must approve it again" in run("private", task).reason
    assert read_ledger(SITE).spent() == pytest.approx((1 + 1.5 + 1) * RHO)


def test_its_log_tells_an_older_ledger(run):
    stored = json.loads(read_checked(ledger_path(SITE)))["charges"]
    older = Ledger(charges=dict(list(stored.items())[:-1]))
    write_checked(ledger_path(SITE), older.model_dump_json().encode())
    assert "damaged privacy ledger" in run("private", "train").reason


@pytest.mark.parametrize("withdrawn", [False, True])
def test_a_new_log_does_not_reset_its_ledger(withdrawn):
    if withdrawn:
        # As that commit withdrew, leaving no watermarks.
        read_policy(SITE).model_copy(update={"studies": {}}).write(SITE.policy)
        for path in list(SITE.study("").iterdir()):
            shutil.rmtree(path)
    ledger_path(SITE).unlink()
    SITE.audit_log.unlink()
    member.new_log(SITE.root, by="The officer")
    with pytest.raises(feddose.InputError, match="new-ledger"):
        member.approve(
            SITE.root, "private.json", code=read_plan(Path("private.json")).code, exact=True
        )
