"""A refusal and the time of a reply are replies too."""

import json
import shutil
import threading

import numpy as np
import pandas as pd
import pytest

from feddose import evaluate, simulate
from feddose.analyses.running import open_task
from feddose.analyses.task import Close
from feddose.analyses.train.options import TRAIN, TrainCall
from feddose.analyses.train.task import Train
from feddose.consortium import member
from feddose.consortium.shared.messages import Refusal
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.records import Ledger, SiteRecords
from feddose.consortium.site.runs import deliver_leftovers
from feddose.core.errors import InputError
from feddose.core.wire import decode, encode
from feddose.federation.request import Done
from feddose.federation.summing import Summand
from feddose.learning.setup import AskSpread
from feddose.learning.trained import read_model

PRIVATE = "[privacy]\nepsilon = 3\n"
CONFOUNDS = '[tasks.train]\nmethod = "confounds"'


def held_back(direct, kind, task="train"):
    """The first request of this kind to site01, in a run that stops before it arrives."""
    honest, kept = direct.call, []

    def call(site, body, seconds):
        if site == "site01" and isinstance(request := direct.read(body), kind):
            kept.append(request)
            body = b""
        return honest(site, body, seconds)

    direct.call = call
    run = direct.run(task)
    direct.call = honest
    return run, kept[0]


def ask(direct, request):
    reply = decode(direct.gates["site01"].answer(encode(request)).body, [Refusal, Summand, Done])
    return getattr(reply, "reason", "answered")


def test_a_lead_cannot_find_a_sum_by_bisecting_on_its_bound(direct):
    plan, folder = direct.propose(CONFOUNDS), direct.sites["site01"]
    _, request = held_back(direct, AskSpread)

    def scaled(factor):
        setup = request.setup.model_copy(update={"scale": factor * request.setup.scale})
        return request.model_copy(update={"setup": setup})

    assert [ask(direct, scaled(by)) for by in (1.0, 1e9)] == ["answered", "bound"]
    direct.restart()
    assert {ask(direct, scaled(by)) for by in (1.0, 2.0, 1e4, 1e9)} == {"halted"}
    assert "site01 has halted this plan" in direct.run().status().reason
    assert "approve the plan again" in folder.halt(plan.digest).read_text()
    direct.consent(folder.root, direct.plan_file)
    assert direct.run().status().state == "complete"


def test_any_failure_on_the_data_halts_and_a_refusal_of_form_does_not(direct, monkeypatch):
    direct.propose(CONFOUNDS)
    _, request = held_back(direct, AskSpread)
    setup = request.setup.model_copy(update={"mean": np.zeros(3)})
    assert ask(direct, request.model_copy(update={"setup": setup})) == "form"
    with monkeypatch.context() as patch:
        patch.setattr(AskSpread, "compute", lambda *_: 1 / 0)
        assert ask(direct, request) == "error"
    assert ask(direct, request) == "halted"


def test_the_last_reply_of_a_private_run_does_not_wait_for_the_sites_results(direct, monkeypatch):
    direct.propose(PRIVATE)
    run, close = held_back(direct, Close)
    results, replied, write = (
        direct.sites["site01"].results(run.root.name),
        threading.Event(),
        Train.write,
    )

    def only_after_the_reply(*arguments):
        assert replied.wait(60)
        write(*arguments)

    monkeypatch.setattr(Train, "write", only_after_the_reply)
    assert [ask(direct, close), ask(direct, close)] == ["answered"] * 2
    assert not results.exists()
    replied.set()
    direct.gates["site01"].wait()
    assert len(pd.read_table(results / "predictions.tsv")) == 24


def test_results_that_a_stop_cut_short_are_written_at_the_next_start(direct, monkeypatch):
    direct.propose(CONFOUNDS)
    with monkeypatch.context() as patch:
        patch.setattr("feddose.consortium.site.gate.deliver", lambda *_: None)
        results = direct.sites["site01"].results(direct.run().root.name)
    assert not results.exists()
    deliver_leftovers(direct.sites["site01"])
    assert (results / "site-model" / "model.json").is_file()
    assert not any(direct.sites["site01"].closed_runs(direct.plan.digest).iterdir())


@pytest.fixture
def own_copy(tmp_path, synthetic_study, make_direct):
    shutil.copytree(synthetic_study.parent, tmp_path / "data")
    return make_direct(tmp_path, tmp_path / "data" / "study.toml")


def with_column(study, name, values):
    table = pd.read_table(path := study.with_name("participants.tsv"), dtype=str)
    table.assign(**{name: values}).to_csv(path, sep="\t", index=False)


@pytest.mark.parametrize("marked", [1, 24], ids=["one person", "the whole site"])
def test_no_person_decides_whether_a_private_selection_is_refused(own_copy, marked):
    with_column(own_copy.study, "arm", ["b"] * marked + ["a"] * (72 - marked))
    own_copy.propose(f'[analysis]\nonly = ["arm=a"]\n{PRIVATE}')
    assert own_copy.run().status().state == "complete"


def test_an_exact_selection_may_leave_out_one_person(own_copy):
    with_column(own_copy.study, "arm", ["b"] + ["a"] * 71)
    own_copy.propose(f'{CONFOUNDS}\n[analysis]\nonly = ["arm=a"]')
    assert read_model(own_copy.run().result).model.setup.people == 71


@pytest.mark.parametrize(
    ("column", "value"), [("sex", "M"), ("diagnosis", "control"), ("scanner", "old")]
)
def test_a_site_where_a_column_is_constant_can_preview_every_task(own_copy, column, value):
    with_column(own_copy.study, "scanner", ["old", "new", "new"] * 24)
    table = pd.read_table(own_copy.study.with_name("participants.tsv"), dtype=str)
    with_column(own_copy.study, column, table[column].where(table.site != "site01", value))
    formula = 'formula = "diagnosis + age + sex + scanner"\npermutations = 9'
    levels = 'levels = { scanner = ["old", "new"] }'
    own_copy.propose(
        f"[tasks.associate]\n{formula}\n{levels}\n[tasks.states]\nstates = 2\n{formula}\n{levels}\n"
        f'[tasks.export]\nharmonise = true\nkeep = ["diagnosis", "sex", "scanner"]\n{levels}\n'
        "[tasks.train]\n[tasks.evaluate]\nfolds = 2\n[tasks.explain]\npermutations = 9"
    )
    preview = member.preview(own_copy.sites["site01"].root, own_copy.plan_file)
    assert {"associate", "states", "export", "feddose"} <= {each.step for each in preview.replies}
    assert own_copy.run("associate").status().reason == ""


def test_a_sites_own_epsilon_is_at_the_default_delta(own_copy):
    own_copy.study.write_text(own_copy.study.read_text() + PRIVATE)
    own_copy.propose(PRIVATE, ["site01"])
    with pytest.raises(InputError, match="epsilon 3 at delta 1e-05"):
        own_copy.propose(f"{PRIVATE}delta = 0.5")


@pytest.mark.parametrize(
    ("task", "table"),
    [
        ("train", ""),
        ("evaluate", "[tasks.evaluate]\nfolds = 2\n"),
        ("evaluate", '[tasks.evaluate]\nprotocol = "leave-one-site-out"\n'),
    ],
)
def test_a_private_run_that_could_not_finish_is_refused_before_it_spends(direct, task, table):
    plan, folder = direct.propose(table + PRIVATE), direct.sites["site02"]
    cap, text = read_policy(folder).studies[plan.digest].most_rounds, folder.policy.read_text()

    def run_with(rounds):
        folder.policy.write_text(text.replace(f"most_rounds = {cap}", f"most_rounds = {rounds}"))
        return direct.run(task).status()

    assert "could not finish under most_rounds" in run_with(plan.rounds(task) - 1).reason
    assert not any(SiteRecords(each).read(Ledger).spent() for each in direct.sites.values())
    assert run_with(plan.rounds(task)).state == "complete"
    assert member.verify_log(folder.root).answered[plan.digest] == plan.rounds(task)


def test_a_private_evaluation_runs_on_sites_of_six(tmp_path):
    study = simulate(tmp_path / "study", sites=4, people_per_site=6, regions=12, volumes=80)
    results = evaluate(study, tmp_path / "out", epsilon=3, folds=2, jobs=1)
    assert results.methods["feddose-private"].metrics["auc"] is not None


def test_a_rehearsal_lists_the_sites_that_training_lists(own_copy):
    """``rehearse`` takes its plan's sites from this scope."""
    with_column(own_copy.study, "arm", ["b"] * 24 + ["a"] * 48)
    call = TrainCall(study=own_copy.study, out="unused", only=["arm=a"], epsilon=3)
    assert open_task(TRAIN, call)[0].scope.sites == own_copy.names


def test_a_withheld_count_does_not_follow_from_the_published_ones(own_copy):
    labels = [3 * ["case"] + 21 * ["control"], *2 * [12 * ["case"] + 12 * ["control"]]]
    with_column(own_copy.study, "diagnosis", np.concatenate(labels))
    own_copy.propose(f'{CONFOUNDS}\n[tasks.evaluate]\nfolds = 2\nmethods = ["confounds"]')
    results = json.loads((own_copy.run("evaluate").result / "results.json").read_text())
    stated = [site["cases"] for site in results["sites"].values()]
    assert stated == [None, None, 12]
    # The total less the stated count is of two sites.
    setup = read_model(own_copy.run().result).model.setup
    assert setup.case_share * setup.people == pytest.approx(27)
