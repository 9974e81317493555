"""A site's ledger and company: each way to lose one is noticed, and only an officer mends it."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from feddose.cli import make_app
from feddose.consortium import member
from feddose.consortium.shared.messages import Refusal
from feddose.consortium.site.audit import LogSummary
from feddose.consortium.site.records import Charge, Company, Ledger, LostRecordError, SiteRecords
from feddose.core.errors import InputError
from feddose.core.files import write_checked
from feddose.core.wire import decode, encode
from feddose.federation.noise import rho_of
from feddose.learning.private.budget import MEAN_SHARE
from feddose.learning.private.requests import AskMean

PRIVATE = "[privacy]\nepsilon = 3\n"
RHO = rho_of(3, 1e-5)


def lose(folder, *patterns):
    for path in (path for pattern in patterns for path in folder.root.glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def command(*words):
    return CliRunner().invoke(make_app(), ["consortium", *map(str, words), "--by", "The officer"])


@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_a_damaged_ledger_stops_the_site(direct, harm):
    direct.propose(PRIVATE)
    path = direct.sites["site01"].root / "ledger"
    path.write_bytes(path.read_bytes()[:-1] + b" ") if harm == "flip" else path.unlink()
    assert "damaged privacy ledger" in direct.run().status().reason
    with pytest.raises(InputError, match="ledger is damaged or missing"):
        direct.consent(direct.sites["site01"].root, direct.plan_file)


@pytest.mark.parametrize("withdrawn", ["never", "before", "after"])
@pytest.mark.parametrize("also", [(), ("watermarks.json",)])
def test_a_new_log_does_not_reset_a_lost_ledger(direct, withdrawn, also):
    direct.propose(PRIVATE)
    direct.stop_at(AskMean)
    folder = direct.sites["site01"]
    if withdrawn == "before":
        member.withdraw(folder.root)
    lose(folder, "ledger", "audit.*", *also)
    assert "new-ledger" in command("new-log", folder.root).output
    lose(folder, "audit-until-*", *also)
    if withdrawn == "never":
        assert "damaged privacy ledger" in direct.run().status().reason
    if withdrawn == "after":
        member.withdraw(folder.root)
    with pytest.raises(InputError, match="new-ledger"):
        direct.consent(folder.root, direct.plan_file)
    assert not (folder.root / "ledger").exists()


@pytest.mark.parametrize("gone", ["watermarks.json", "audit.*"])
def test_either_witness_tells_an_older_ledger(direct, gone):
    direct.propose(PRIVATE)
    folder = direct.sites["site01"]
    older = (folder.root / "ledger").read_bytes()
    direct.stop_at(AskMean)
    latest = (folder.root / "ledger").read_bytes()
    (folder.root / "ledger").write_bytes(older)
    lose(folder, gone)
    command("new-log", folder.root)
    assert "site01 has a damaged privacy ledger" in direct.run().status().reason
    assert "older copy" in folder.error_log.read_text()
    with pytest.raises(InputError, match="--spent"):
        member.new_ledger(folder.root, spent=0, by="The officer")
    (folder.root / "ledger").write_bytes(latest)
    assert direct.spent() == pytest.approx(MEAN_SHARE * RHO)


def test_an_officer_states_what_a_lost_ledger_held_and_the_cap_goes_on_from_there(direct):
    direct.propose(PRIVATE)
    direct.run()
    folder = direct.sites["site01"]
    with pytest.raises(InputError, match="is not lost"):
        member.new_ledger(folder.root, spent=3, by="The officer")
    lose(folder, "ledger")
    for wrong, why in (2.9, "epsilon 3 or more"), (-1, "0 or more"), (np.nan, "0 or more"):
        with pytest.raises(InputError, match=why):
            member.new_ledger(folder.root, spent=wrong, by="The officer")
    assert command("new-ledger", folder.root, "--spent", 3).exit_code == 0
    entry = json.loads(folder.audit_log.read_text().splitlines()[-1])
    assert "stated epsilon 3" in entry["outcome"] and entry["by"].startswith("The officer")
    assert direct.spent() == pytest.approx(RHO)
    direct.propose(PRIVATE, approvers=["site02", "site03"])
    assert "site01 has spent what it approved" in direct.run().status().reason
    direct.propose(PRIVATE)
    direct.set_policy("site01", most_epsilon=4)
    assert "past its cap" in direct.run().status().reason
    direct.set_policy("site01", most_epsilon=5)
    assert direct.run().status().state == "complete"
    assert direct.spent() == pytest.approx(2 * RHO)


@pytest.mark.parametrize("provable", [True, False])
def test_a_site_that_never_spent_is_not_stopped_by_a_lost_log(direct, provable):
    direct.propose('[tasks.train]\nmethod = "confounds"')
    folder = direct.sites["site01"]
    lose(folder, "audit.jsonl", *["watermarks.json"] * (not provable))
    member.new_log(folder.root, by="The officer")
    assert direct.run().status().state == "complete"
    if not provable:
        member.new_ledger(folder.root, spent=0, by="The officer")
    direct.propose(PRIVATE)
    assert direct.spent() == 0


@pytest.mark.parametrize("harm", ["older", "lost", "lost and withdrawn", "lost with watermarks"])
def test_a_new_log_does_not_reset_with_whom_the_site_was_summed(direct, harm):
    direct.propose(PRIVATE)
    folder = direct.sites["site01"]
    older = (folder.root / "company").read_bytes()
    direct.stop_at(AskMean)
    before = SiteRecords(folder).read(Company)
    withdrawn = [direct.plan_file] * ("withdrawn" in harm)
    if withdrawn:
        member.withdraw(folder.root)
    lose(folder, "company", "audit.*", *["watermarks.json"] * ("watermarks" in harm))
    if harm == "older":
        (folder.root / "company").write_bytes(older)
    assert "new-company" in command("new-log", folder.root).output
    with pytest.raises(InputError, match=r"company is (damaged or missing|an older copy)"):
        direct.consent(folder.root, direct.plan_file)
    assert command("new-company", folder.root, *withdrawn).exit_code == 0
    assert SiteRecords(folder).read(Company).answered == before.answered != ()
    assert "is not lost" in str(command("new-company", folder.root).exception)


def test_the_ledger_spares_the_cheapest_fold_of_each_repeat():
    paid = {(0, 0): 1, (0, 1): 2, (0, 2): 4, (1, 0): 8}
    charges = {
        str(rho): Charge(study="a", run="b", rho=rho, repeat=repeat, folds=3, fold=fold)
        for (repeat, fold), rho in paid.items()
    }
    # Somebody who is held out of the first fold, and then of a later one, is in all the rest.
    assert Ledger(charges=charges).spent() == 2 + 4 + 8


def test_a_new_log_does_not_forget_that_there_is_a_ledger(direct):
    direct.propose("[privacy]\nepsilon = 3")
    folder = direct.sites["site01"]
    folder.audit_log.unlink()
    member.new_log(folder.root, by="The data officer")
    (folder.root / "ledger").unlink()
    assert "site01 has a damaged privacy ledger" in direct.run().status().reason


@pytest.fixture
def approved(direct):
    """The folder of a site that approved a private, sealed plan and then withdrew from it."""
    direct.propose(PRIVATE, ["site01"])
    member.withdraw(direct.sites["site01"].root)
    return direct.sites["site01"]


def as_format_1(folder):
    """Write the approval's entry again as an earlier release did, in English alone."""
    entry = json.loads(folder.audit_log.read_text().splitlines()[0])
    del entry["event"], entry["records"]
    entry |= {"format_version": 1, "outcome": "approved, code confirmed, with a ledger"}
    line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
    folder.audit_log.write_bytes(line)
    LogSummary().after(line).write(folder.audit_log.with_suffix(".end.json"))


@pytest.mark.parametrize("kind", [Ledger, Company])
@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("log", ["whole", "damaged", "set aside"])
def test_the_log_alone_shows_that_a_record_must_exist(approved, kind, old, log):
    if old:
        as_format_1(approved)
    lose(approved, kind.name, "watermarks.json")
    if log != "whole":
        approved.audit_log.write_bytes(approved.audit_log.read_bytes()[1:])
    if log == "set aside":
        member.new_log(approved.root, by="The officer")
    with pytest.raises(LostRecordError, match=f"{kind.name} is damaged or missing"):
        SiteRecords(approved).read(kind)


@pytest.mark.parametrize("kind", [Ledger, Company])
def test_the_watermarks_alone_show_that_a_record_must_exist(approved, kind):
    lose(approved, kind.name, "audit.*")
    with pytest.raises(LostRecordError, match=f"{kind.name} is damaged or missing"):
        SiteRecords(approved).read(kind)


@pytest.mark.parametrize("kind", [Ledger, Company])
def test_the_approvals_alone_show_that_a_record_must_exist(direct, kind):
    direct.propose(PRIVATE, ["site01"])
    lose(folder := direct.sites["site01"], kind.name, "audit.*", "watermarks.json")
    with pytest.raises(LostRecordError, match=f"{kind.name} is damaged or missing"):
        SiteRecords(folder).read(kind)


@pytest.mark.parametrize("kind", [Ledger, Company])
def test_a_new_log_vouches_for_the_records_that_exist(approved, kind):
    lose(approved, "audit.*")
    member.new_log(approved.root, by="The officer")
    lose(approved, kind.name, "watermarks.json")
    with pytest.raises(LostRecordError):
        SiteRecords(approved).read(kind)


@pytest.mark.parametrize("kind", [Ledger, Company])
def test_a_later_releases_record_is_neither_read_nor_restated(approved, kind):
    write_checked(approved.root / kind.name, b'{"format_version": 2}')
    with pytest.raises(InputError, match="later release"):
        SiteRecords(approved).read(kind)
    assert "later release" in str(
        command(f"new-{kind.name}", approved.root, *["--spent", 9] * (kind is Ledger)).exception
    )


def test_an_open_gate_sees_its_own_replies_in_the_log(direct):
    direct.propose(PRIVATE)
    folder = direct.sites["site01"]
    older = {name: (folder.root / name).read_bytes() for name in ("ledger", "watermarks.json")}
    _, request, _ = direct.stop_at(AskMean)
    for name, content in older.items():
        (folder.root / name).write_bytes(content)
    answer = direct.gates["site01"].answer(encode(request))
    assert decode(answer.body, [Refusal]).reason == "ledger"


def test_open_records_see_what_another_process_logs(direct):
    records = SiteRecords(folder := direct.sites["site01"])
    assert records.read(Company) == Company()
    direct.propose(PRIVATE, ["site01"])
    member.withdraw(folder.root)
    lose(folder, "company", "watermarks.json")
    with pytest.raises(LostRecordError):
        records.read(Company)
