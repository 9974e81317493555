"""Brain states through the sites' gates, sealed."""

import json

import numpy as np
import pandas as pd
import pytest

import feddose
from feddose.analyses.states.requests import MOST_ROUNDS, fit_name
from feddose.consortium import member
from feddose.consortium.shared.messages import Refusal
from feddose.core.wire import decode, encode
from feddose.federation.summing import Summand
from feddose.stats.formula import Formula

PLAN = "[tasks.states]\nstates = 3\npermutations = 50"


@pytest.fixture(scope="module")
def ran(tmp_path_factory, make_direct):
    root = tmp_path_factory.mktemp("states")
    study = feddose.simulate(root / "study", sites=3, people_per_site=24, regions=12, states=3)
    np.save(path := root / "study/series/synthetic-site01-001.npy", np.load(path)[:34])
    direct = make_direct(root, study)
    direct.propose(PLAN)
    run = direct.run("states")
    assert (run.status().reason, run.status().sealed) == ("", True)
    sent = [direct.read(body) for site, body in direct.asked if site == "site02"]
    return direct, run, sent


def first_of(sent, kind):
    return next(each for each in sent if type(each).__name__ == kind)


def refusal(direct, request, **changes):
    body = direct.gates["site02"].answer(encode(request.model_copy(update=changes))).body
    return getattr(decode(body, [Refusal, Summand]), "reason", None)


def test_a_consortium_gives_the_simulations_bits_and_the_rows_stay_at_the_sites(ran, tmp_path):
    direct, run, _ = ran
    simulated = feddose.states(direct.study, out := tmp_path / "out", states=3, jobs=1)
    deployed = json.loads((run.result / "results.json").read_text())
    own = simulated.model_dump(mode="json")
    for key in "states", "curve", "surrogates", "people":
        assert deployed[key] == own[key]
    assert (own["too_short"], deployed["too_short"]) == (1, None)
    assert deployed["saved"]["centroids"] == own["saved"]["centroids"]
    means = [
        [each["mean"] for each in run["saved"]["centring"]["scanners"]] for run in (deployed, own)
    ]
    assert len(means[0]) == 3 and means[0] == means[1]
    assert (run.result / "matrices.npy").read_bytes() == (out / "matrices.npy").read_bytes()
    assert any(row["p_corrected"] for row in deployed["tests"]["rows"])
    for path in run.result.rglob("*.*"):
        assert b"synthetic-site" not in path.read_bytes()
    homes = [folder.results(run.status().run) for folder in direct.sites.values()]
    rows = [line for home in homes for line in (home / "people.tsv").read_text().splitlines()[1:]]
    assert rows == (out / "people.tsv").read_text().splitlines()[1:]
    assert "synthetic-site01-001" in (homes[0] / "excluded.tsv").read_text()


def test_a_site_takes_only_the_plans_networks_starts_rounds_and_formula(ran):
    direct, _, sent = ran
    step, centroids = first_of(sent, "AskStateSums"), np.zeros((3, 21))
    for changes in [
        {"networks": step.networks[::-1]},
        {"centroids": {fit_name("all", 3, 10): centroids}},
        {"centroids": {fit_name("all", 4, 0): np.zeros((4, 21))}},
        {"centroids": {fit_name("all", 3, 0): np.zeros((4, 21))}},
        {"at": step.at.model_copy(update={"round": MOST_ROUNDS})},
    ]:
        assert refusal(direct, step, **changes) == "form"
    assert (
        refusal(direct, first_of(sent, "AskGroupTimes"), formula=Formula.adding(["iq"])) == "form"
    )


def test_a_plan_can_hold_saved_states_and_then_takes_no_others(ran, make_direct, tmp_path):
    direct, run = make_direct(tmp_path, ran[0].study), ran[1]
    direct.propose(
        f"[tasks.states]\nagainst = '{run.result}'\nformula = ''", settings="", regions=False
    )
    assert (
        "those saved from"
        in member.preview(direct.sites["site01"].root, direct.plan_file).page.read_text()
    )
    again = direct.run("states")
    assert again.status().reason == ""
    before, after = (json.loads((own.result / "results.json").read_text()) for own in (run, again))
    assert [own["occupancy"] for own in after["states"]] == [
        own["occupancy"] for own in before["states"]
    ]
    final = first_of((direct.read(body) for _, body in direct.asked), "AskTimeInStates")
    assert refusal(direct, final, centroids=final.centroids * 2) == "form"
    assert refusal(direct, final, centring=None) == "form"


def test_the_default_formula_has_what_the_sites_can_estimate_and_a_site_may_keep_its_mean(
    make_direct, tmp_path
):
    study = feddose.simulate(tmp_path / "study", sites=3, people_per_site=10, regions=12, states=2)
    table = pd.read_table(path := study.with_name("participants.tsv"))
    table.drop(columns="mean_fd").assign(sex="M").to_csv(path, sep="\t", index=False)
    direct = make_direct(tmp_path, study)
    direct.propose("[tasks.states]\nstates = 2\npermutations = 20")
    direct.approve("site02", keep_own_results=True)
    run = direct.run("states")
    assert run.status().reason == ""
    found = json.loads((run.result / "results.json").read_text())
    assert found["tests"]["formula"] == "diagnosis + age"
    assert [each["site"] for each in found["saved"]["centring"]["scanners"]] == ["site01", "site03"]
