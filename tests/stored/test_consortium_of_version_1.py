"""A synthetic consortium's folders as version 1 left them: one plan approved, one run stopped.

Only the sites' lists of cached files were emptied, since those named the writer's own folders.
"""

import json
import shutil
from pathlib import Path

import pytest

import feddose
from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.membership import identity_of
from feddose.consortium.shared.plan import open_plan
from feddose.consortium.shared.runs import new_run, runs_of

pytest.importorskip("nvflare")

from feddose.consortium import lead, member

HASH = "784be189ef69bb54f7c043973e80df538ba13537d6e6b00138356e405ee5b5e8"
SITES = ("site01", "site02", "site03")


@pytest.fixture(autouse=True)
def own_copy(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "v1" / "consortium", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")


@pytest.fixture
def trained(carried_out):
    return lambda plan: carried_out(new_run(LeadFolder(Path("lead")), plan, "train", Path("out")))


def test_the_plan_keeps_its_hash_and_must_be_proposed_again(trained):
    plan = open_plan(Path("plan.json"))
    assert plan.digest == HASH
    assert member.status("site01") == [(HASH, "Synthetic", "approved")]
    assert member.verify_log("site01").answered == {HASH: 2}
    assert "propose the plan again" in trained(plan).reason
    with pytest.raises(feddose.InputError, match="propose the plan again"):
        lead.run("lead", "plan.json", "train", "out")
    with pytest.raises(feddose.InputError, match="propose the plan again"):
        member.preview("site01", HASH)


def test_new_keys_take_its_sites_to_a_sealed_plan_that_runs(trained, new_keys):
    Path("lead.toml").write_text(
        "regions = 'study/regions.tsv'\n"
        "[training]\nrounds = 2\nhead_rounds = 3\n[privacy]\nexact = true"
    )
    with pytest.raises(feddose.InputError, match=r"no sealing key of 'site01', .*--new-keys"):
        lead.propose("lead", "lead.toml", "sealed.json")
    before = LeadFolder(Path("lead")).consortium().identities()
    assert before == {site: identity_of(site) for site in SITES}
    for site in SITES:
        new_keys(site)
    after = LeadFolder(Path("lead")).consortium()
    assert [each.identity for each in after.revoked] == list(before.values())
    plan = lead.propose("lead", "lead.toml", "sealed.json")
    for site in SITES:
        member.preview(site, "sealed.json")
        member.approve(site, "sealed.json", code=plan.code, exact=True)
    status = trained(plan)
    assert (status.state, status.sealed) == ("complete", True)
    assert member.verify_log("site01").answered == {HASH: 2, plan.digest: status.rounds}


def test_a_plan_that_names_sites_without_keys_opens():
    stored = json.loads(Path("plan.json").read_text()) | {"without_keys": ["site01"]}
    Path("keyless.json").write_text(json.dumps(stored))
    assert b'"without_keys":["site01"]' in open_plan(Path("keyless.json")).stored_json


def test_the_stopped_run_says_why_it_cannot_go_on_and_deletes_nothing(carried_out):
    (run,) = runs_of(LeadFolder(Path("lead")))
    before = {path: path.read_bytes() for path in run.journal.iterdir()}
    with pytest.raises(feddose.InputError, match="another version of FedDOSE"):
        lead.resume("lead")
    assert "another version of FedDOSE" in carried_out(run).reason
    assert {path: path.read_bytes() for path in run.journal.iterdir()} == before != {}


def test_the_unfinished_evaluation_says_why_it_cannot_go_on_and_deletes_nothing():
    before = sorted(Path("unfinished/feddose-checkpoints").iterdir())
    with pytest.raises(feddose.InputError, match="cannot resume"):
        feddose.evaluate("study/study.toml", "unfinished", folds=2, jobs=1)
    assert sorted(Path("unfinished/feddose-checkpoints").iterdir()) == before


def test_a_confounds_model_still_adds_its_sites_intercepts():
    scores = feddose.predict("confounds", "study/study.toml", jobs=1).scores[::14]
    expected = [0.816879, 0.709575, 0.198421]
    assert [each.probability for each in scores] == pytest.approx(expected, abs=1e-5)
