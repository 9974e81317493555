"""A synthetic consortium's folders as version 1 left them: one plan approved, one run stopped.

Only the sites' lists of cached files were emptied, since those named the writer's own folders.
"""

import shutil
from pathlib import Path

import pytest

import feddose
from feddose.consortium.shared.folders import LeadFolder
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


def test_old_site_folders_leave_a_new_plan_unsealed_until_their_keys_are_added(trained):
    Path("lead.toml").write_text(
        "regions = 'study/regions.tsv'\n"
        "[training]\nrounds = 2\nhead_rounds = 3\n[privacy]\nexact = true"
    )
    lead.propose("lead", "lead.toml", "unsealed.json")
    warning = member.preview("site01", "unsealed.json").warnings[0]
    assert "no sealing key of 'site01', 'site02'" in warning
    for site in SITES:
        lead.add_key("lead", member.seal(site))
    plan = lead.propose("lead", "lead.toml", "sealed.json")
    for site in SITES:
        member.preview(site, "sealed.json")
        member.approve(site, "sealed.json", code=plan.sealing.code, exact=True)
    status = trained(plan)
    assert (status.state, status.sealed) == ("complete", True)


def test_the_stopped_run_says_why_it_cannot_go_on_and_deletes_nothing(carried_out):
    (run,) = runs_of(LeadFolder(Path("lead")))
    before = {path: path.read_bytes() for path in run.journal.iterdir()}
    with pytest.raises(feddose.InputError, match="another version of FedDOSE"):
        lead.resume("lead")
    assert "another version of FedDOSE" in carried_out(run).reason
    assert {path: path.read_bytes() for path in run.journal.iterdir()} == before != {}


def test_the_unfinished_evaluation_goes_on_and_says_that_its_folds_differ_in_code():
    results = feddose.evaluate("study/study.toml", "unfinished", folds=2, jobs=1)
    assert results.methods["feddose"].people == 42
    assert any("1 fold came from another version" in each for each in results.warnings)


def test_a_confounds_model_still_adds_its_sites_intercepts():
    scores = feddose.predict("confounds", "study/study.toml", jobs=1).scores[::14]
    expected = [0.816879, 0.709575, 0.198421]
    assert [each.probability for each in scores] == pytest.approx(expected, abs=1e-5)
