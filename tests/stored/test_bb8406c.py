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
from feddose.cohort.splits import Split
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.messages import Greet, Refusal
from feddose.consortium.shared.plan import open_plan
from feddose.consortium.shared.runs import new_run
from feddose.consortium.site.approval import approved_plan
from feddose.consortium.site.gate import Gate
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.records import Company, Ledger, SiteRecords
from feddose.core.files import read_checked, read_json, write_checked
from feddose.core.wire import decode, encode
from feddose.federation.noise import rho_of
from feddose.federation.state import Address
from feddose.learning.trained import read_model

pytest.importorskip("nvflare")

from feddose.consortium import lead, member

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "bb8406c" / "expected.json").read_text())
SITE, RHO = SiteFolder(Path("site01")), rho_of(3, 1e-5)


@pytest.fixture(autouse=True)
def own_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "bb8406c", tmp_path / "copy"))
    shutil.copytree(HERE / "v1" / "consortium" / "study", "study")


@pytest.fixture
def run(carried_out):
    def run(plan, task):
        out = Path(secrets.token_hex(4))
        return carried_out(new_run(LeadFolder(Path("lead")), plan, task, out))

    return run


@pytest.mark.parametrize("name", ["private", "exact", "validate"])
def test_a_plan_keeps_its_hash(name):
    plan = open_plan(Path(f"{name}.json"))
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


def test_a_model_whose_checksum_was_taken_out_is_refused():
    stored = json.loads((path := Path("exact-model/model.json")).read_text())
    del stored["sha256"]
    path.write_text(json.dumps(stored))
    with pytest.raises(feddose.InputError, match="has no checksum"):
        read_model(path.parent)


def test_a_sites_records_open_whole(holds):
    policy = tomllib.loads(SITE.policy.read_text())
    # That rule is now always in force, and so is a cap.
    del policy["require_code"]
    assert holds(read_policy(SITE).model_dump(mode="json"), policy | {"most_epsilon": 10})
    for kind in Ledger, Company:
        stored = json.loads(read_checked(SITE.root / kind.name))
        assert holds(SiteRecords(SITE).read(kind).model_dump(mode="json"), stored)
    assert SiteRecords(SITE).read(Ledger).spent() == pytest.approx(RHO)
    assert member.verify_log(SITE.root).entries == len(SITE.audit_log.read_text().splitlines())


def test_a_plan_is_copied_as_it_was_stored_and_a_changed_one_has_its_own_hash():
    plan = open_plan(Path("exact.json"))
    plan.write(Path("copy.json"))
    assert Path("copy.json").read_bytes() == Path("exact.json").read_bytes()
    changed = plan.model_copy(update={"seed": 1})
    changed.write(Path("changed.json"))
    assert open_plan(Path("changed.json")).digest == changed.digest != plan.digest


def test_an_approved_plan_is_listed_and_withdrawn_but_does_not_run(run):
    plan = open_plan(Path("private.json"))
    assert {(each.name, each.state) for each in member.status(SITE.root)} == {("lead", "approved")}
    assert "propose the plan again" in run(plan, "train").reason
    for named in "private.json", plan.digest:
        with pytest.raises(feddose.InputError, match="propose the plan again"):
            member.approve(SITE.root, named, code=plan.code)
    at = Address(run=f"{plan.digest}/train-1", method="greet", split=Split(seed=0))
    answer = Gate(SITE).answer(encode(Greet(at=at)))
    assert decode(answer.body, [Refusal]).reason == "outdated"
    assert member.withdraw(SITE.root, plan.digest) == [plan.digest]
    assert SiteRecords(SITE).read(Ledger).spent() == pytest.approx(RHO)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("exact", "train"),
        ("exact", "evaluate"),
        pytest.param("exact", "explain", marks=pytest.mark.long),
        ("validate", "validate"),
    ],
)
def test_an_exact_task_runs_once_it_is_proposed_again(run, proposed_again, name, task):
    status = run(proposed_again(f"{name}.json", exact=True), task)
    assert (status.state, status.sealed, status.reason) == ("complete", True, "")


def test_what_its_ledger_spent_still_counts(run, proposed_again):
    plan = proposed_again("private.json")
    for task in "evaluate", "train":
        assert run(plan, task).state == "complete"
        assert "must approve it again" in run(plan, task).reason
    assert SiteRecords(SITE).read(Ledger).spent() == pytest.approx((1 + 1.5 + 1) * RHO)


def test_what_its_ledger_spent_still_counts_under_new_keys(new_keys):
    new_keys("site01")
    Path("lead.toml").write_text("regions = 'study/regions.tsv'\n[privacy]\nepsilon = 9.5")
    plan = lead.propose("lead", "lead.toml", "new.json")
    assert member.assess(SITE, plan)[1].spent == pytest.approx(3, abs=1e-4)
    with pytest.raises(feddose.InputError, match="past its cap of 10"):
        member.approve(SITE.root, "new.json")


def test_its_log_tells_an_older_ledger(proposed_again):
    stored = json.loads(read_checked(SITE.root / "ledger"))["charges"]
    older = Ledger(charges=dict(list(stored.items())[:-1]))
    write_checked((SITE.root / "ledger"), older.model_dump_json().encode())
    with pytest.raises(feddose.InputError, match="is an older copy"):
        proposed_again("private.json")


@pytest.mark.parametrize("withdrawn", [False, True])
def test_a_new_log_does_not_reset_its_ledger(withdrawn, proposed_again):
    if withdrawn:
        # As that commit withdrew, leaving no watermarks.
        read_policy(SITE).model_copy(update={"studies": {}}).write(SITE.policy)
        for path in list(SITE.study("").iterdir()):
            shutil.rmtree(path)
    (SITE.root / "ledger").unlink()
    SITE.audit_log.unlink()
    member.new_log(SITE.root, by="The officer")
    with pytest.raises(feddose.InputError, match="new-ledger"):
        proposed_again("private.json")
