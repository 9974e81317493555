"""A private ``associate`` at the sites' gates: what they refuse, and what never stops them."""

import shutil

import numpy as np
import pandas as pd
import pytest

from feddose.consortium import member
from feddose.consortium.shared.messages import Refusal
from feddose.consortium.site.approval import grant
from feddose.consortium.site.holdings import read_site_cohort
from feddose.core.wire import decode, encode
from feddose.federation.noise import rho_of
from feddose.federation.summing import Summand
from feddose.stats.families.network_pairs import NetworkPairs
from feddose.stats.private.requests import AskNoisyBatches, AskNoisyColumns, AskNoisyProducts

RHO = rho_of(3, 1e-5)
PLAN = """
[privacy]
epsilon = 3
[levels]
sex = ["M", "F"]
[bounds]
age = [5, 70]
[tasks.associate]
formula = "diagnosis + age + sex"
"""


def reply_to(direct, request, **changes):
    body = encode(request.model_copy(update=changes))
    return decode(direct.gates["site01"].answer(body).body, [Refusal, Summand])


def test_a_leads_file_states_levels_and_bounds_for_its_tasks(direct):
    options = direct.propose(PLAN, approvers=[]).tasks.root["associate"]
    assert (list(options.levels["sex"]), options.bounds) == (["M", "F"], {"age": (5, 70)})
    page = member.preview(direct.sites["site01"].root, direct.plan_file).page.read_text()
    assert "Levels of sex: M, F" in page


def test_the_default_cap_allows_five_folds_a_model_and_a_regression_at_epsilon_3(direct):
    plan = direct.propose(f"{PLAN}[tasks.evaluate]\n[tasks.train]", approvers=["site01"])
    assert plan.total_rho() == pytest.approx(6.5 * RHO) and plan.total_epsilon() < 10


def test_a_site_refuses_another_formula_other_bounds_and_other_responses(direct):
    other = direct.propose(PLAN.replace("age + sex", "sex + age"), []).task("associate").bounded
    direct.propose(PLAN)
    direct.stop_at(AskNoisyProducts, "associate")
    columns, batches = direct.sent(AskNoisyColumns)[0], direct.sent(AskNoisyBatches)[0]
    bounds = tuple((low, high + 1) for low, high in columns.bounded.bounds)
    wider, (pairs, _) = (
        columns.bounded.model_copy(update={"bounds": bounds}),
        direct.plan.task("associate").families,
    )

    def working(responses=None, **changes):
        if responses:
            width = responses.size(direct.plan.agreement)
            rows = {"intercepts": len(batches.working.means), "slopes": len(other.formula.columns)}
            changes = {name: np.zeros((count, width)) for name, count in rows.items()}
        return batches.working.model_copy(update={"responses": responses, **changes})

    regrouped = NetworkPairs(**dict(pairs) | {"networks": pairs.networks[::-1]})
    design = batches.working.design.model_copy(update={"formula": other.formula})
    spent = direct.spent()
    refused = [
        reply_to(direct, columns, bounded=other),
        reply_to(direct, columns, bounded=wider),
        reply_to(direct, batches, bounded=wider),
        reply_to(direct, batches, working=working(design=design)),
        reply_to(direct, batches, working=working(regrouped)),
        reply_to(direct, batches, working=working(pairs.model_copy(update={"dynamic": True}))),
        reply_to(
            direct, batches, working=working(pairs.model_copy(update={"measure": "logarithm"}))
        ),
    ]
    assert refused == [Refusal(reason="form")] * 7 and direct.spent() == spent
    assert isinstance(reply_to(direct, batches, working=working(pairs)), Summand)


def test_a_site_refuses_more_than_its_budget_however_the_lead_divides_it(direct):
    direct.propose(PLAN)
    _, first, _ = direct.stop_at(AskNoisyColumns, "associate")
    assert reply_to(direct, first, part=1.0) == Refusal(reason="spent")
    assert isinstance(reply_to(direct, first, part=1 - first.part), Summand)
    assert reply_to(direct, first, part=1e-4) == Refusal(reason="spent")
    assert direct.spent() == pytest.approx(RHO)


def test_no_cell_makes_a_site_refuse_or_halt_once_it_has_approved(
    make_direct, synthetic_study, tmp_path
):
    study = shutil.copytree(synthetic_study.parent, tmp_path / "study") / "study.toml"
    table = pd.read_table(path := study.with_name("participants.tsv"), dtype=str)
    table.loc[[0, 1], "age"] = "a word", "1e300"
    table.loc[2, "sex"], table.loc[3, "diagnosis"] = "X", "n/a"
    table.loc[table.site == "site02", "diagnosis"] = "n/a"
    table.loc[table.site == "site03", "mean_fd"] = "1.9"
    table.to_csv(path, sep="\t", index=False)
    direct = make_direct(tmp_path, study)
    plan = direct.propose(f'{PLAN}[analysis]\nonly = ["mean_fd<1.5"]', approvers=[])
    for site in direct.sites.values():
        # Without the preview, which tells the officer of such cells.
        grant(site, plan, read_site_cohort(site.membership(), plan).people)
    run = direct.run("associate")
    assert run.status().state == "complete", run.status().reason
    for name, site in direct.sites.items():
        assert direct.spent(name) == pytest.approx(RHO) and not site.halt(plan.digest).exists()
        assert (site.results(run.root.name) / "network_pairs.tsv").is_file()
    # The dry run of a site with nobody shows its officer the same replies.
    assert member.preview(direct.sites["site03"].root, direct.plan_file).people == 0
