"""A private plan at the sites' gates: what leaves, what it costs, and what is refused."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from feddose import predict, train
from feddose.analyses.task import Close
from feddose.analyses.validate.tallies import ScoreEachAlone
from feddose.cli import make_app
from feddose.cohort.splits import Split
from feddose.consortium import member
from feddose.consortium.shared.messages import Refusal
from feddose.consortium.shared.plan import read_plan
from feddose.consortium.site.records import Ledger, SiteRecords
from feddose.core.errors import InputError
from feddose.core.wire import decode, encode
from feddose.federation.describe import Describe
from feddose.federation.noise import UNIT, epsilon_of, rho_of
from feddose.federation.request import Among, Done
from feddose.federation.summing import Summand
from feddose.learning.private.budget import MEAN_SHARE
from feddose.learning.private.requests import AskMean, KeepScores
from feddose.learning.scoring.results import read_results
from feddose.learning.scoring.tally import AskTally
from feddose.learning.setup import AskTotals

PRIVATE = "[privacy]\nepsilon = 3\n"
RHO = rho_of(3, 1e-5)


def propose(direct, text=PRIVATE, **options):
    return direct.propose(text, **options)


def reply_to(direct, request, site="site01"):
    return decode(direct.gates[site].answer(encode(request)).body, [Refusal, Summand, Done])


def test_adjusting_for_motion_is_on_the_page_and_costs_nothing_more(direct):
    propose(direct, f'[analysis]\nadjust_for = ["mean_fd"]\n{PRIVATE}')
    page = member.preview(direct.sites["site01"].root, direct.plan_file).page.read_text()
    assert "a model of head motion, with noise" in page
    run = direct.run()
    assert run.status().state == "complete", run.status().reason
    assert direct.spent() == pytest.approx(RHO, rel=1e-12)
    assert "To adjust for head motion" in (run.result / "MODEL_CARD.md").read_text()


def test_a_run_pays_its_epsilon_once_and_the_ledger_outlasts_plans(direct):
    plan = propose(direct)
    assert plan.site_by_site_requests() == () and plan.agreement.guarantee.colluding == 1
    run = direct.run()
    assert run.status().state == "complete", run.status().reason
    assert direct.spent() == pytest.approx(RHO, rel=1e-12)
    assert {each.wire_name for each in direct.sent(object)} == {
        *("Greet", "Introduce", "AskHeadCount", "AskMean", "AskCentre", "AskDescent", "Close"),
        *("AskSiteOutcomes", "AskPairMean", "AskPairSigns"),
    }
    assert "differentially private" in (run.result / "MODEL_CARD.md").read_text()
    assert len(predict(run.result, direct.study, jobs=1).scores) == 72
    assert (direct.sites["site01"].results(run.root.name) / "site-model").is_dir()

    assert "must approve it again" in direct.run().status().reason
    folder = direct.sites["site01"]
    member.withdraw(folder.root)
    direct.set_policy("site01", most_epsilon=4)
    propose(direct, f"seed = 1\n{PRIVATE}", approvers=["site02", "site03"])
    preview = member.preview(folder.root, direct.plan_file)
    assert preview.spending.spent == pytest.approx(3, abs=1e-4) and preview.spending.left == 0
    assert preview.spending.after == pytest.approx(epsilon_of(2 * RHO, 1e-5))
    assert any("past its cap of 4" in each for each in preview.warnings)
    with pytest.raises(InputError, match=r"--most-epsilon 4\.5"):
        direct.approve("site01")
    direct.approve("site01", most_epsilon=4.5)
    direct.set_policy("site01", most_epsilon=4)
    assert "past its cap" in direct.run().status().reason
    assert [direct.spent(site) for site in direct.sites] == pytest.approx([RHO] * 3)


def test_a_killed_site_repeats_its_noise_and_pays_once(direct):
    propose(direct)
    run, request, lost = direct.stop_at(AskMean)
    direct.restart()
    assert direct.gates["site01"].answer(encode(request)).body == lost
    assert direct.spent() == pytest.approx(MEAN_SHARE * RHO)
    assert direct.resume(run).status().state == "complete"
    assert direct.spent() == pytest.approx(RHO)


def test_a_reply_that_was_stored_but_never_charged_is_charged_before_it_leaves(direct, monkeypatch):
    def fail_for_a_ledger(records, record, write=SiteRecords.write):
        return 1 / 0 if isinstance(record, Ledger) else write(records, record)

    propose(direct)
    with monkeypatch.context() as patch:
        patch.setattr(SiteRecords, "write", fail_for_a_ledger)
        _, request, lost = direct.stop_at(AskMean)
    assert decode(lost, [Refusal]) and direct.spent() == 0
    assert any(direct.sites["site01"].root.rglob("replies/*"))
    assert isinstance(reply_to(direct, request), Summand)
    assert direct.spent() == pytest.approx(MEAN_SHARE * RHO)


def test_fresh_noise_is_paid_for_until_the_plan_or_the_cap_is_used_up(direct):
    propose(direct)
    _, request, _ = direct.stop_at(AskMean)
    again = [request.model_copy(update={"length": 2.0 + each}) for each in range(5)]
    direct.set_policy("site02", most_epsilon=epsilon_of(0.5 * RHO, 1e-5))
    for site, answered, reason in ("site01", 4, "spent"), ("site02", 1, "budget"):
        replies = [reply_to(direct, each, site) for each in again]
        assert all(isinstance(each, Summand) for each in replies[:answered])
        assert {each.reason for each in replies[answered:]} == {reason}
        assert direct.spent(site) == pytest.approx((1 + answered) * MEAN_SHARE * RHO)


def test_no_task_can_use_the_part_of_another(direct):
    plan = propose(direct, f"{PRIVATE}[tasks.train]\n[tasks.evaluate]\nfolds = 2\n")
    _, request, _ = direct.stop_at(AskMean)
    again = [request.model_copy(update={"length": 2.0 + each}) for each in range(5)]
    assert [type(reply_to(direct, each)) for each in again] == [Summand] * 4 + [Refusal]
    assert "must approve it again" in direct.run().status().reason
    propose(direct, f"{PRIVATE}[tasks.train]\n[tasks.evaluate]\nfolds = 2\n")
    assert direct.run().status().state == "complete"
    assert "must approve it again" in direct.run().status().reason
    assert direct.run("evaluate").status().state == "complete"
    assert direct.spent() == pytest.approx(RHO + plan.total_rho())


def test_a_private_task_answers_nothing_exact_and_no_sum_with_too_little_noise(direct):
    evaluate = '[tasks.train]\n[tasks.evaluate]\nprotocol = "leave-one-site-out"\n'
    propose(direct, PRIVATE + evaluate)
    _, request, _ = direct.stop_at(AskMean)
    address = {"at": request.at, "among": request.among}
    two = {site: request.among.nonces[site] for site in ("site01", "site02")}
    fewer = request.model_copy(update={"among": Among(sites=tuple(two), nonces=two)})
    refused = AskTotals(**address), Describe(at=request.at), fewer
    assert [reply_to(direct, each).reason for each in refused] == ["type", "type", "form"]


def test_no_model_from_the_lead_makes_a_site_fail_on_its_data(direct):
    propose(direct, f"{PRIVATE}[tasks.evaluate]\nfolds = 2\n")
    _, request, _ = direct.stop_at(KeepScores, "evaluate")
    huge = np.full_like(request.model.edge_filter, 3e38)
    model = request.model.with_weights(edge_filter=huge, slope=1e300)
    assert reply_to(direct, request.model_copy(update={"model": model})) == Done()
    whole = request.at.model_copy(update={"split": Split(seed=0)})
    splits = tuple(dict.fromkeys(each.at.split for each in direct.sent(AskMean)))
    exact = AskTally(at=whole, among=direct.sent(AskMean)[0].among, splits=splits)
    assert reply_to(direct, exact) == Refusal(reason="type")
    close = Close.enclosing(Done(), whole)
    assert reply_to(direct, close) == reply_to(direct, close) == Done()
    direct.gates["site01"].wait()
    assert any(direct.sites["site01"].root.glob("results/*/FAILED.txt"))


@pytest.mark.parametrize(("sealing", "shares"), [("true", 2), ("false", 1)])
def test_the_total_has_the_declared_noise(make_direct, tmp_path, synthetic_study, sealing, shares):
    direct = make_direct(tmp_path, synthetic_study)
    plan = propose(direct, f"sealing = {sealing}\n{PRIVATE}")
    _, request, _ = direct.stop_at(AskMean)
    quantity = request.quantities(plan.agreement)["total"]
    totals = []
    for turn in range(1, 5):
        again = request.model_copy(update={"at": request.at.model_copy(update={"round": 9 + turn})})
        words = sum(reply_to(direct, again, site).words["total"] for site in direct.sites)
        totals.append(quantity.from_words(words, 3) / UNIT)
    declared = 3 / shares / (2 * MEAN_SHARE * RHO)
    assert request.deviation(plan.agreement) ** 2 == pytest.approx(declared)
    # 243 degrees of freedom, unseeded. The tight test of the variance is on the simulation.
    assert 0.5 < np.var(totals, axis=0, ddof=1).mean() / declared < 1.7


def test_a_private_evaluation_pays_for_its_folds_and_its_tally(direct, tmp_path):
    plan = propose(direct, "[privacy]\nepsilon = 2000\n[tasks.evaluate]\nfolds = 2\n", approvers=[])
    with pytest.raises(InputError, match=r"past its cap of 10\b"):
        direct.approve("site01")
    for wrong in 0, np.inf, np.nan:
        with pytest.raises(InputError, match="--most-epsilon: epsilon is"):
            direct.approve("site01", most_epsilon=wrong)
    for site in direct.names:
        direct.approve(site, most_epsilon=5000)
    assert "cap of epsilon 5000" in direct.sites["site01"].audit_log.read_text()
    run = direct.run("evaluate")
    assert run.status().state == "complete", run.status().reason
    cost = 1.5 * rho_of(2000, 1e-5)
    assert direct.spent() == pytest.approx(cost) == plan.rho("evaluate")
    assert all(each.at.split.blind for each in direct.sent(AskMean))
    results = read_results(run.result / "results.json")
    assert results.epsilon_of_results == pytest.approx(epsilon_of(cost, 1e-5))
    assert results.confounds.metrics["auc"] and not any(s.people for s in results.sites.values())
    tables = [each.results(run.root.name) / "predictions.tsv" for each in direct.sites.values()]
    table = pd.concat(pd.read_csv(each, sep="\t") for each in tables)
    scores = results.methods["feddose-private"]
    right = ((table.probability >= 0.5) == table.label).mean()
    assert len(table) == 72 and scores.metrics["accuracy"].value == pytest.approx(right, abs=0.01)
    assert scores.metrics["auc"].low < scores.metrics["auc"].value and scores.leakage
    assert "cost each person" in (run.result / "report.html").read_text()

    with pytest.warns(match="too large"):
        out = train(direct.study, tmp_path / "m", epsilon=2000, results=run.result / "results.json")
    assert "With them, epsilon for this folder" in (out / "MODEL_CARD.md").read_text()


def test_a_site_can_forbid_tasks_without_a_guarantee(direct):
    folder = direct.sites["site01"]
    direct.set_policy("site01", require_guarantee=True, most_epsilon=9)
    with pytest.raises(InputError, match="require_guarantee"):
        propose(direct, "")
    assert "will refuse the plan" in member.assess(folder, direct.plan)[0][0]
    propose(direct, f"{PRIVATE}[tasks.train]\n[tasks.evaluate]\n")
    shown = CliRunner().invoke(
        make_app(), ["consortium", "preview", str(folder.root), str(direct.plan_file)]
    )
    assert f"The whole plan: epsilon {epsilon_of(5.5 * RHO, 1e-5):.3g}" in shown.output
    assert "would spend" in shown.output and "Left under the cap of 9" in shown.output
    assert direct.spent() == 0
    direct.set_policy("site01", least_colluding=2)
    assert "without the privacy guarantee" in direct.run().status().reason
    assert propose(direct, f"{PRIVATE}colluding = 2").agreement.guarantee.shares(Split(seed=0)) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tasks.train]\nmethod = "fedavg"', "no private form of 'fedavg'"),
        ('[tasks.evaluate]\nhold_out_by = "vendor"', "hold_out_by has no private form"),
        ('[faults]\naction = "continue"\nquorum = 2', "continue. has no private form"),
        ("[tasks.explain]", "explain has no private form"),
        ("delta = 1.0", "delta is 1.0"),
    ],
)
def test_a_plan_refuses_by_name_what_has_no_private_form(direct, text, message):
    with pytest.raises(InputError, match=message):
        propose(direct, PRIVATE + text, approvers=())


def test_an_unsealed_plan_cannot_share_its_noise(direct):
    propose(direct, approvers=())
    tables = json.loads(direct.plan_file.read_text())
    del tables["sealing"]
    direct.plan_file.write_text(json.dumps(tables))
    with pytest.raises(InputError, match="noise is not shared"):
        read_plan(direct.plan_file)


def test_an_epsilon_in_a_sites_own_file_is_not_passed_over(make_direct, tmp_path, synthetic_study):
    study = shutil.copytree(synthetic_study.parent, tmp_path / "study") / "study.toml"
    study.write_text(study.read_text() + "[privacy]\nepsilon = 2\n")
    direct = make_direct(tmp_path, study)
    for text in "", PRIVATE:
        with pytest.raises(InputError, match="asks for epsilon 2"):
            direct.propose(text)


@pytest.mark.parametrize("model", [{"exact": True, "method": "confounds"}, {"epsilon": 8}])
def test_a_private_validation_pays_the_plans_epsilon_whatever_the_models_was(direct, model):
    train(direct.study, direct.root / "model", jobs=1, **model)
    text = f'[tasks.validate]\nmodel = "model"\n{PRIVATE}'
    plan = propose(direct, text, settings="", regions=False)
    assert plan.total_rho() == RHO and plan.agreement.guarantee.epsilon == 3
    preview = member.preview(direct.sites["site01"].root, direct.plan_file)
    assert ("<bdi>age</bdi>" in preview.page.read_text()) == ("exact" in model)
    assert "validate: " in preview.page.read_text() and not preview.warnings
    run, scoring, _ = direct.stop_at(ScoreEachAlone, "validate")
    other = scoring.model_copy(update={"model": scoring.model.with_weights(offset=9.0)})
    assert reply_to(direct, other) == Refusal(reason="method")
    assert direct.resume(run).status().state == "complete", run.status().reason
    assert run.status().rounds == plan.rounds("validate") and direct.spent() == pytest.approx(RHO)
    assert read_results(run.result / "results.json").epsilon_of_results == 3
    own = direct.sites["site01"].results(run.root.name)
    assert len(pd.read_table(own / "predictions.tsv")) == 24
    assert "must approve it again" in direct.run("validate").status().reason
