"""Plans that come over the connection. The engine's part is in ``flare/test_consortium.py``."""

import pytest

from feddose.consortium import member
from feddose.consortium.shared.outbox import (
    LARGEST_PLAN,
    MOST_WAITING,
    Outbox,
    plan_statuses,
    store_plan,
)
from feddose.consortium.site.inbox import receive, report_of
from feddose.consortium.site.policy import read_policy
from feddose.core.errors import InputError
from feddose.study.tables.regions import read_atlas

CONFOUNDS = '[tasks.train]\nmethod = "confounds"'


def sent(direct, text=CONFOUNDS, send=True):
    store_plan(direct.lead, plan := direct.propose(text, approvers=[]), send=send)
    return plan


def deliver(direct):
    """As each site's service does. Returns how the last plan then stands, by the lead's status."""
    outbox = Outbox(direct.lead)
    for site, folder in direct.sites.items():
        while (plan := outbox.next_plan(site, report_of(folder))) and receive(folder, plan):
            pass
    return {each.digest: each for each in plan_statuses(direct.lead)}[direct.plan.digest].sites


def test_arriving_approves_nothing_and_reads_no_data(direct, monkeypatch):
    plan, folder = sent(direct), direct.sites["site01"]
    assert set(plan_statuses(direct.lead)[0].sites.values()) == {"not heard from"}
    with monkeypatch.context() as patch:
        patch.setattr(type(folder), "membership", lambda _: 1 / 0)
        assert set(deliver(direct).values()) == {"waiting"}
    assert member.status(folder.root) == [(plan.digest, "lead", "waiting")]
    assert not read_policy(folder).studies and not folder.study(plan.digest).exists()
    assert member.verify_log(folder.root).entries == 1
    assert "site01 has not approved this study" in direct.run().status().reason


@pytest.mark.parametrize("sealing", ["true", "false"])
def test_approval_needs_the_previewed_hash_and_the_code(direct, sealing):
    plan, folder = sent(direct, f"sealing = {sealing}\n{CONFOUNDS}"), direct.sites["site01"]
    deliver(direct)
    with pytest.raises(InputError, match="Run feddose consortium preview"):
        member.approve(folder.root, plan.digest[:8], code=plan.code, exact=True)
    assert plan.code in member.preview(folder.root).page.read_text()
    assert read_atlas(next(folder.pages.glob("regions-*.tsv"))) == plan.agreement.atlas
    for named in (plan.digest, direct.plan_file):
        with pytest.raises(InputError, match="give --code"):
            member.approve(folder.root, named, exact=True)
    with pytest.raises(InputError, match="not the one given"):
        member.approve(folder.root, plan.digest, code="0" * 32, exact=True)
    with pytest.raises(InputError, match="first 8 or more"):
        member.approve(folder.root, plan.digest[:7], code=plan.code, exact=True)
    assert not read_policy(folder).studies

    member.approve(folder.root, plan.digest[:8].upper(), code=plan.code, exact=True)
    member.withdraw(direct.sites["site02"].root, plan.digest[:8])
    assert deliver(direct) == {"site01": "approved", "site02": "withdrawn", "site03": "waiting"}


def test_a_plan_goes_only_to_its_sites_and_only_if_it_is_sent(direct):
    sent(direct, send=False)
    assert set(deliver(direct).values()) == {"not approved"}
    sent(direct, f'sites = ["site01", "site02"]\n{CONFOUNDS}')
    assert deliver(direct) == {"site01": "waiting", "site02": "waiting"}
    assert not member.status(direct.sites["site03"].root)


def test_a_lead_cannot_fill_a_sites_disk_or_log(direct):
    folder = direct.sites["site01"]
    assert receive(folder, bytes(LARGEST_PLAN + 1)) is None
    taken = [receive(folder, b"junk %d" % (number // 2)) for number in range(4 * MOST_WAITING)]
    taken = list(filter(None, taken))
    assert len(taken) == member.verify_log(folder.root).entries == MOST_WAITING
    assert all("unreadable" in each.name for each in member.status(folder.root))
    with pytest.raises(InputError, match="is not a plan"):
        member.preview(folder.root, taken[0])

    sent(direct)
    assert deliver(direct)["site01"] == "not arrived, as its inbox is full"
    member.withdraw(folder.root, taken[0])
    assert deliver(direct)["site01"] == "waiting"


def test_a_plan_that_was_damaged_in_the_inbox_is_not_shown_and_comes_again(direct):
    plan, folder = sent(direct), direct.sites["site01"]
    deliver(direct)
    plan.model_copy(update={"seed": 1}).write(next(folder.inbox.iterdir()))
    with pytest.raises(InputError, match="This site has: none"):
        member.preview(folder.root, plan.digest)
    assert deliver(direct)["site01"] == "waiting"
    assert member.preview(folder.root).plan == plan


def test_a_plan_that_was_damaged_at_the_lead_is_not_sent(direct):
    plan = sent(direct)
    plan.model_copy(update={"seed": 1}).write(direct.lead.plan(plan.digest))
    assert Outbox(direct.lead).next_plan("site01", report_of(direct.sites["site01"])) is None
    assert "propose it again" in plan_statuses(direct.lead)[0].name
