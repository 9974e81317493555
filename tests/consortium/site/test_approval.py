"""A plan's purpose and end, the page that is signed, and what the audit log keeps of both."""

import hashlib
import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest

pytest.importorskip("nvflare")

from feddose.consortium import member
from feddose.consortium.shared import plan as plans
from feddose.core.errors import InputError

CONFOUNDS = '[tasks.train]\nmethod = "confounds"\n'
STATEMENTS = (
    'purpose = "To compare scanners"\nresponsible = "The study office"\nends = 2999-12-31\n'
)
HOSTILE = "<script>alert(1)</script><img src=x>"


def last_entry(folder):
    return json.loads(folder.audit_log.read_text().splitlines()[-1])


def set_clock(monkeypatch, now):
    clock = type("Clock", (), {"now": staticmethod(lambda zone: now)})
    monkeypatch.setattr(plans, "datetime", clock)


def test_sites_answer_on_the_last_day_and_refuse_from_the_next(direct, monkeypatch):
    direct.propose(STATEMENTS + CONFOUNDS)
    end, folder = datetime(2999, 12, 31, 23, 59, 59, tzinfo=UTC), direct.sites["site01"]
    set_clock(monkeypatch, end)
    assert direct.run().status().state == "complete"
    set_clock(monkeypatch, end + timedelta(seconds=1))
    assert "site site01 refused a plan whose end date has passed" in direct.run().status().reason
    assert "ended on 2999-12-31" in member.assess(folder, direct.plan)[0][0]
    with pytest.raises(InputError, match="ended on 2999-12-31"):
        direct.consent(folder.root, direct.plan_file)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ends = 2020-01-01", "has passed"),
        ("ends = 86400", "year, month and day"),
        ('ends = "01/02/2999"', "year, month and day"),
        ("ends = 2999-01-01T12:00:00", "year, month and day"),
        (f'purpose = "{"x" * 2001}"', "at most 2000"),
        (".".join("a" * 5000) + " = 1", "dotted key"),
        ('format_version = "1"', "bare number"),
    ],
    ids=range(7),
)
def test_a_lead_is_told_of_statements_that_cannot_stand(direct, line, message):
    with pytest.raises(InputError, match=message):
        direct.propose(line)


@pytest.mark.parametrize(
    ("rule", "key"),
    [
        ("require_purpose", "purpose"),
        ("require_responsible", "responsible"),
        ("require_end", "ends"),
    ],
)
def test_a_policy_may_demand_each_statement_even_of_a_plan_that_was_approved(direct, rule, key):
    others = "".join(line for line in STATEMENTS.splitlines(True) if not line.startswith(key))
    direct.propose(others + CONFOUNDS, approvers=["site01"])
    folder = direct.sites["site01"]
    folder.policy.write_text(folder.policy.read_text().replace(f"{rule} = false", f"{rule} = true"))
    assert "site01 refused a plan without the purpose" in direct.run().status().reason
    with pytest.raises(InputError, match=f"{rule}.* gives {key}"):
        direct.consent(folder.root, direct.plan_file)
    assert (
        direct.propose(STATEMENTS + CONFOUNDS, approvers=["site01"]).digest
        in folder.policy.read_text()
    )


def test_the_page_says_what_an_officer_must_know_and_keeps_the_leads_words_as_text(direct):
    statements = STATEMENTS.replace("scanners", HOSTILE).replace("office", HOSTILE)
    cut = '[analysis]\nonly = ["site=site01", "site=site02"]'
    plan = direct.propose(f'name = "{HOSTILE}"\n{statements}{CONFOUNDS}{cut}', approvers=[])
    copy = direct.root / "page.html"
    page = member.preview(direct.sites["site01"].root, direct.plan_file, out=copy).page
    text = page.read_text()
    said = "2999-12-31", "24 people", "head motion", "site=site01", "could rebuild", "withdraw"
    assert [each for each in (*said, plan.sealing.code, plan.digest) if each not in text] == []
    assert (text.count("&lt;script&gt;"), "<script" in text, "<img" in text) == (4, False, False)
    assert "synthetic-site01" not in text
    assert (copy.read_text(), page.stat().st_mode & 0o077) == (text, 0)


def test_the_page_of_a_private_plan_has_its_cost_and_says_what_the_lead_left_out(direct):
    direct.propose("[privacy]\nepsilon = 3", approvers=[])
    text = member.preview(direct.sites["site01"].root, direct.plan_file).page.read_text()
    assert "<b>epsilon 3</b>" in text
    assert text.count("<b>not stated.</b>") == 3 and "has no end date" in text
    assert "could rebuild" not in text and "head motion" not in text


def test_an_approval_records_who_signed_which_page(tmp_path, synthetic_study, make_direct):
    study = shutil.copytree(synthetic_study.parent, tmp_path / "study") / "study.toml"
    direct = make_direct(tmp_path, study)
    direct.propose("sealing = false\n[privacy]\nepsilon = 3", approvers=[])
    folder = direct.sites["site01"]
    member.approve(folder.root, direct.plan_file)
    assert last_entry(folder)["by"].startswith("account ") and not last_entry(folder)["page"]

    def is_signed():
        try:
            return bool(member.approve(folder.root, direct.plan_file, by="The data officer"))
        except InputError as error:
            assert "feddose consortium preview" in str(error)
            return False

    assert not is_signed()
    page = member.preview(folder.root, direct.plan_file).page
    assert is_signed()
    assert last_entry(folder)["by"].startswith("The data officer (account ")
    assert last_entry(folder)["page"]["sha256"] == hashlib.sha256(page.read_bytes()).hexdigest()

    signed = page.read_text()
    page.write_text(signed.replace("24 people", "4 people"))
    assert not is_signed()
    page.write_text(signed)
    table = study.with_name("participants.tsv")
    header, _, *rest = table.read_text().splitlines(keepends=True)
    table.write_text("".join([header, *rest]))
    assert not is_signed()
    assert member.preview(folder.root, direct.plan_file).page != page
    assert is_signed() and page.read_text() == signed


def test_a_broken_log_stops_the_site_until_its_officer_begins_a_new_one(direct):
    digest, folder = direct.propose(CONFOUNDS).digest, direct.sites["site01"]
    rounds = direct.run().status().rounds
    with pytest.raises(InputError, match="is whole"):
        member.new_log(folder.root, by="The data officer")
    folder.audit_log.write_bytes(broken := folder.audit_log.read_bytes()[:-300])
    assert "site01 has an audit log that fails verification" in direct.run().status().reason
    assert "feddose consortium new-log" in folder.error_log.read_text()
    assert not any(folder.open_runs(digest).iterdir())

    kept = member.new_log(folder.root, by="The data officer")
    assert (kept / "audit.jsonl").read_bytes() == broken
    assert last_entry(folder)["request"]["sha256"] == hashlib.sha256(broken).hexdigest()
    assert direct.run().status().state == "complete"
    assert member.verify_log(folder.root).answered == {digest: 2 * rounds}


def test_check_knows_the_people_of_a_plan_that_names_columns(direct):
    direct.propose('[analysis]\nadjust_for = ["age"]', approvers=["site01"])
    study = member.check(direct.sites["site01"].root)[-1]
    assert (study.subject, study.state) == (f"Study {direct.plan.digest[:8]}", "ok")


def test_a_number_of_regions_in_quotes_is_explained(direct):
    with pytest.raises(InputError, match="Remove the quotes"):
        direct.propose(regions="'12'")


def test_another_atlas_is_refused_by_its_first_difference(direct):
    header, *rows = direct.study.with_name("regions.tsv").read_text().splitlines(keepends=True)
    region, tab, rest = rows[4].partition("\t")
    (direct.root / "other.tsv").write_text("".join([header, *rows[:4], "99", tab, rest, *rows[5:]]))
    with pytest.raises(InputError, match=f"region '{region}' is not in the plan; .* region '99'"):
        direct.propose(regions="'other.tsv'")
