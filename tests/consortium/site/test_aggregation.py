"""What sites do about a dishonest lead. Each case has the sites' real gates, without the engine."""

import json

import numpy as np
import pytest

from feddose.cohort.splits import Split
from feddose.consortium import member
from feddose.consortium.shared.messages import (
    Greet,
    Greeting,
    Introduce,
    Mislisted,
    Refusal,
    RunName,
)
from feddose.consortium.shared.notices import notices
from feddose.consortium.site import runs
from feddose.consortium.site.policy import read_policy
from feddose.core.errors import InputError
from feddose.core.wire import PROTOCOL_VERSION, decode, encode
from feddose.federation.masks import new_private_key, public_key
from feddose.federation.request import Among, Done, Withheld
from feddose.federation.state import Address
from feddose.federation.summing import Summand
from feddose.learning.scoring.results import read_results
from feddose.learning.setup import AskTotals
from feddose.study.simulate import simulate

FOUR = ("site01", "site02", "site03", "site04")
CONFOUNDS = '[tasks.train]\nmethod = "confounds"\n'
UNSEEN = '[tasks.evaluate]\nmethods = ["confounds"]\nprotocol = "leave-one-site-out"\n'


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four") / "study"
    return simulate(folder, sites=4, people_per_site=12, regions=12, volumes=50)


@pytest.fixture
def four(tmp_path, study, make_direct):
    return make_direct(tmp_path, study, FOUR)


class Lead:
    """Sends whatever it likes in one run of the consortium's latest plan."""

    def __init__(self, direct, greeted=FOUR):
        self.direct, self.plan = direct, direct.plan
        task = self.plan.tasks.names()[0]
        run = str(RunName(self.plan.digest, f"{task}-1", task))
        self.at = Address(run=run, method="confounds", split=Split(seed=self.plan.seed))
        self.greetings = {site: self.ask(site, Greet(at=self.at)) for site in greeted}

    def ask(self, site, request):
        body = self.direct.gates[site].answer(encode(request)).body
        reply = decode(body, [Greeting, Summand, Mislisted, Refusal, Done, Withheld])
        return reply.reason if isinstance(reply, Refusal) else reply

    def count(self, sites=FOUR, idle=(), **address):
        nonces = {site: self.greetings[site].nonce for site in sites}
        at = self.at.model_copy(update=address)
        return AskTotals(at=at, among=Among(sites=sites, idle=idle, nonces=nonces))

    def people(self, request):
        words = [self.ask(site, request).words["people"] for site in request.among.sites]
        quantity = request.quantities(self.plan.agreement)["people"]
        return quantity.from_words(np.sum(words, axis=0, dtype=words[0].dtype), len(words))


def edit_policy(folder, **changes):
    read_policy(folder).model_copy(update=changes).write(folder.policy)


def test_a_set_outside_the_plan_is_refused(four):
    four.propose(CONFOUNDS)
    lead = Lead(four)
    assert lead.people(lead.count()) == 48
    for sites in (FOUR[:3], FOUR[:1], FOUR[1:], (*FOUR, FOUR[0])):
        assert lead.ask("site01", lead.count(sites)) == "set"


def test_sites_that_are_sent_different_requests_give_noise_and_the_run_stops(four):
    four.propose(CONFOUNDS)
    honest = four.call

    def shift_one(site, body, seconds):
        if site != "site02" or b"AskSpread" not in body:
            return honest(site, body, seconds)
        other = body.replace(b'"people": 48', b'"people": 47')
        answer = honest(site, other, seconds)
        return type(answer)(honest(site, body, seconds).request, answer.body)

    four.call = shift_one
    status = four.run().status()
    assert status.state == "stopped"
    assert "did not cancel, so its total is noise" in status.reason


def test_a_lead_cannot_list_a_site_as_idle_or_count_one_that_is(four):
    four.propose(CONFOUNDS)
    edit_policy(four.sites["site04"], minimum_group=13)
    lead = Lead(four)
    assert lead.ask("site04", lead.count()) == Mislisted(idle=True)
    assert lead.ask("site01", lead.count(idle=("site01",))) == Mislisted(idle=False)
    assert lead.ask("site01", lead.count(idle=FOUR[2:])) == "unsealed"
    assert lead.people(lead.count(idle=("site04",))) == 36


def test_a_run_goes_on_with_three_that_contribute_and_stops_with_two(four):
    four.propose(CONFOUNDS)
    edit_policy(four.sites["site04"], minimum_group=13)
    run = four.run()
    assert json.loads((run.result / "model.json").read_text())["model"]["frame"]["people"] == 36
    edit_policy(four.sites["site03"], minimum_group=13)
    assert "a sealed sum needs 3 sites" in four.run().status().reason


def test_no_site_is_left_out_of_a_sum_unless_it_approved_the_plan(four):
    four.propose(CONFOUNDS)
    earlier = Lead(four)
    assert earlier.people(earlier.count()) == 48
    plan = four.propose(UNSEEN, approvers=FOUR[:3])
    assert "leave out a site" in notices(plan)[0]
    lead, without = Lead(four, FOUR[:3]), Split(seed=0, held_out_sites=("site04",))
    request = lead.count(FOUR[:3], split=without)
    assert lead.ask("site01", request) == "consent"
    old_proof = {"site04": earlier.greetings["site04"].consents["site01"]}
    assert lead.ask("site01", Introduce(at=lead.at, consents=old_proof)) == "key"

    four.consent(four.sites["site04"].root, four.plan_file)
    proofs = lead.ask("site04", Greet(at=lead.at)).consents
    for site in FOUR[:3]:
        assert lead.ask(site, Introduce(at=lead.at, consents={"site04": proofs[site]})) == Done()
    assert lead.people(request) == 36


def test_preview_warns_what_the_difference_between_two_plans_would_show(four):
    four.propose(CONFOUNDS, approvers=FOUR[:1])
    folder = four.sites["site01"].root
    assert member.preview(folder, four.plan_file).warnings == ()
    member.withdraw(folder)
    four.propose(f"sites = {list(FOUR[:3])}\n{CONFOUNDS}", approvers=[])
    (warning,) = member.preview(folder, four.plan_file).warnings
    assert "the sums of 'site04'" in warning


def swap_key(direct, site):
    direct.keys[site] = public_key(new_private_key()).hex()


def test_a_swapped_key_is_refused_by_its_site_and_by_the_others_code(four):
    code = four.propose(CONFOUNDS, approvers=[]).sealing.code
    swap_key(four, "site02")
    four.propose(CONFOUNDS, approvers=[])
    with pytest.raises(InputError, match="not this site's own"):
        four.consent(four.sites["site02"].root, four.plan_file)
    with pytest.raises(InputError, match="sites hold different keys"):
        member.approve(four.sites["site01"].root, four.plan_file, code=code, exact=True)
    assert not any(read_policy(folder).studies for folder in four.sites.values())


def test_a_sealed_plan_needs_its_preview_and_its_code_even_from_a_file(four):
    plan, folder = four.propose("[privacy]\nepsilon = 3", FOUR[1:]), four.sites["site01"]
    with pytest.raises(InputError, match="Run feddose consortium preview"):
        member.approve(folder.root, four.plan_file, code=plan.code)
    with pytest.raises(InputError, match="give --code"):
        four.approve("site01", code=None)
    four.approve("site01", code=plan.code.upper().replace("-", " "))
    assert "approved, code confirmed" in folder.audit_log.read_text()
    assert isinstance(Lead(four).greetings["site01"], Greeting)

    # As an earlier release could leave it.
    older = folder.policy.read_text().replace("code_checked = true", "code_checked = false")
    folder.policy.write_text(f"require_code = false\n{older}")
    assert Lead(four).greetings["site01"] == "code"


def test_a_policy_may_demand_sealing(four):
    four.propose(f'{CONFOUNDS}[faults]\naction = "continue"\nquorum = 2')
    edit_policy(four.sites["site01"], require_sealing=True)
    lead = Lead(four)
    assert lead.ask("site01", lead.count(FOUR[:2])) == "unsealed"
    assert isinstance(lead.ask("site02", lead.count(FOUR[:2])), Summand)
    with pytest.raises(InputError, match="require_sealing"):
        four.propose(f"sealing = false\n{CONFOUNDS}")


def test_one_mask_never_covers_two_values(four):
    four.propose(CONFOUNDS)
    lead, folder = Lead(four), four.sites["site01"]
    request = lead.count()
    first = encode(lead.ask("site01", request))
    # A new minimum would make the answer another.
    edit_policy(folder, minimum_group=13)
    four.restart()
    assert encode(lead.ask("site01", request)) == first

    member.withdraw(folder.root)
    edit_policy(folder, minimum_group=5)
    four.consent(folder.root, four.plan_file)
    assert lead.ask("site01", request) == "run"
    assert isinstance(lead.ask("site01", Greet(at=lead.at)), Greeting)
    assert lead.ask("site01", request) == "nonce"


def test_a_run_of_the_same_name_has_new_masks_once_any_nonce_is_new(four):
    four.propose(CONFOUNDS)
    seen = []
    for renewed in None, "site01", "site02":
        if renewed:
            member.withdraw(four.sites[renewed].root)
            four.consent(four.sites[renewed].root, four.plan_file)
        lead = Lead(four)
        assert lead.people(lead.count()) == 48
        seen.append(lead.ask("site01", lead.count()).words["people"].item())
    # The count is the same each time, so only the masks can differ.
    assert len(set(seen)) == 3


@pytest.mark.parametrize("pattern", ["replies/*", "run"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda p: p.write_bytes(b"x" * 99)])
def test_a_damaged_reply_is_never_computed_again(four, pattern, damage):
    plan = four.propose(CONFOUNDS)
    lead = Lead(four)
    lead.ask("site01", lead.count())
    damage(next(four.sites["site01"].open_runs(plan.digest).glob(f"*/{pattern}")))
    assert lead.ask("site01", lead.count()) in ("damaged", "run")
    lead.ask("site01", Greet(at=lead.at))
    assert lead.ask("site01", lead.count()) in ("damaged", "run")


def test_a_site_does_not_go_on_with_a_run_under_other_code(four, monkeypatch):
    four.propose(CONFOUNDS)
    lead = Lead(four)
    monkeypatch.setattr(runs, "code_version", lambda: "another")
    assert lead.ask("site01", lead.count()) == "version"


def test_a_site_may_keep_its_own_row_but_not_what_a_method_needs_apart(four):
    plan = four.propose('[tasks.evaluate]\nmethods = ["confounds"]\nfolds = 2')
    folder = four.sites["site02"]
    narrowed = read_policy(folder).studies[plan.digest].model_copy(update={"apart": ("Describe",)})
    edit_policy(folder, studies={plan.digest: narrowed})
    confounds = read_results(four.run("evaluate").result / "results.json").confounds
    assert (confounds.people, list(confounds.by_site)) == (48, ["site01", "site03", "site04"])

    plan = four.propose('[tasks.train]\nmethod = "fedtgp"')
    assert notices(plan) == ["In fedtgp the lead sees each site apart: its update of every round."]
    narrowed = read_policy(folder).studies[plan.digest].model_copy(update={"apart": ("Describe",)})
    edit_policy(folder, studies={plan.digest: narrowed})
    assert "site site02 does not let the lead see this reply apart" in four.run().status().reason


def test_after_a_dropout_an_evaluation_is_that_of_the_others_and_keeps_its_warning(four):
    task = '[tasks.evaluate]\nmethods = ["static-federated"]\nfolds = 2\n'
    four.propose(f'{task}[faults]\naction = "continue"\nquorum = 3')

    def leave_late(site, body, answer):
        if b"AskNewtonTerms" in body:
            four.gone.add("site04")
        return answer

    four.tamper = leave_late
    dropped = read_results(four.run("evaluate").result / "results.json")
    assert (list(dropped.dropped_sites), list(dropped.sites)) == (["site04"], list(FOUR[:3]))
    assert dropped.methods["static-federated"].people == dropped.confounds.people == 36
    assert any("confounds alone" in each for each in dropped.warnings)


def test_a_site_on_another_protocol_is_named_before_round_one(four):
    four.propose(CONFOUNDS)
    old = encode(Refusal(reason="unknown"), protocol=1)
    four.tamper = lambda site, body, answer: type(answer)(answer.request, old)
    status = four.run().status()
    assert status.rounds == 0
    assert f"site site01 speaks protocol 1 and the lead {PROTOCOL_VERSION}" in status.reason
