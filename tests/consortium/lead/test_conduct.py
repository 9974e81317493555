"""Whole runs through the gates and the journal, against the simulation, and with faults."""

import json
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from feddose import evaluate, explain, train
from feddose.consortium.lead.conduct import PatientCarrier
from feddose.consortium.shared.messages import Answer
from feddose.core.errors import InputError
from feddose.core.wire import decode, encode, unpack
from feddose.federation.coordinator import Fault
from feddose.federation.summing import Summand
from feddose.learning.catalogue import find_method, method_names
from feddose.learning.scoring.results import read_results
from feddose.learning.trained import read_model

FEDERATED = [name for name in method_names() if not find_method(name).pooled]


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def predictions(folders):
    joined = pd.concat(pd.read_csv(folder / "predictions.tsv", sep="\t") for folder in folders)
    return joined.sort_values(["participant_id", "method", "repeat"], ignore_index=True)


@pytest.fixture(scope="module")
def simulated_model(tmp_path_factory, synthetic_study):
    return train(synthetic_study, tmp_path_factory.mktemp("model") / "model", exact=True, jobs=1)


def test_training_gives_the_simulations_model_and_each_site_its_own(direct, simulated_model):
    plan = direct.propose()
    run = direct.run()
    assert weights(run.result) == weights(simulated_model)
    assert not run.journal.exists()
    for name, folder in direct.sites.items():
        results = folder.results(run.root.name)
        assert weights(results / "model") == weights(simulated_model)
        site_model, shared = (read_model(results / each).model for each in ("site-model", "model"))
        assert site_model.weights.offset != shared.weights.offset
        table = pd.read_csv(results / "predictions.tsv", sep="\t")
        people = pd.read_csv(direct.study.with_name("participants.tsv"), sep="\t")
        assert set(table.participant_id) == set(people.participant_id[people.site == name])
        assert not any(folder.open_runs(plan.digest).iterdir())


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"methods": FEDERATED, "folds": 2}, marks=pytest.mark.long),
        {"methods": ["feddose"], "protocol": "leave-one-site-out", "repeats": 2},
        {"methods": ["static-federated"], "hold_out_by": "scanner_vendor"},
    ],
    ids=["every method", "sites held out", "groups held out"],
)
def test_evaluation_gives_the_simulations_figures_and_predictions(direct, tmp_path, options):
    keys = "\n".join(f"{key} = {json.dumps(value)}" for key, value in options.items())
    direct.propose(f"[tasks.evaluate]\n{keys}")
    run = direct.run("evaluate")
    assert run.status().reason == ""
    deployed = read_results(run.result / "results.json")
    simulated = evaluate(direct.study, tmp_path / "simulated", jobs=1, **options)
    for name, expected in simulated.methods.items():
        scores = deployed.methods[name]
        assert (scores.people, scores.roc) == (expected.people, expected.roc)
        assert [m and m.value for m in scores.metrics.values()] == [
            m and m.value for m in expected.metrics.values()
        ]
    site_results = [folder.results(run.root.name) for folder in direct.sites.values()]
    pd.testing.assert_frame_equal(predictions(site_results), predictions([tmp_path / "simulated"]))


@pytest.mark.parametrize("outcome", [None, "age"])
def test_explanation_gives_the_simulations_effects(direct, tmp_path, outcome):
    table = f'[outcome]\ncolumn = "{outcome}"' if outcome else ""
    direct.propose(f"[tasks.explain]\npermutations = 20\n{table}")
    run = direct.run("explain")
    explain(direct.study, tmp_path / "simulated", outcome=outcome, permutations=20, jobs=1)
    deployed, simulated = (
        sorted(pd.read_csv(folder / "network_pairs.tsv", sep="\t").effect)
        for folder in (run.result, tmp_path / "simulated")
    )
    assert deployed == simulated


def garbled(change):
    def spoil(body, answer):
        reply = decode(answer.body, [Summand])
        spoilt = reply.model_copy(
            update={"words": reply.words | {"losses": change(reply.words["losses"])}}
        )
        return replace(answer, body=encode(spoilt))

    return spoil


GARBAGE = {
    "NaN": garbled(lambda array: np.full(array.shape, np.nan)),
    "wrong shapes": garbled(lambda array: array[None]),
    "bytes, over": garbled(lambda array: np.zeros(1_000_000)),
    "stale": lambda body, answer: replace(answer, request="0" * 64),
    "not a message": lambda body, answer: replace(answer, body=b"junk"),
}


def at_second_epoch(spoil):
    def tamper(site, body, answer):
        due = site == "site02" and unpack(body, None)[1].get("epoch") == 1
        return spoil(body, answer) if due else answer

    return tamper


@pytest.mark.parametrize("kind", GARBAGE)
def test_garbage_is_named_and_the_run_resumes_to_the_same_model(direct, simulated_model, kind):
    direct.propose()
    direct.tamper = at_second_epoch(GARBAGE[kind])
    run = direct.run()
    stopped = run.status()
    assert (stopped.state, stopped.silence) == ("stopped", False)
    assert "site site02" in stopped.reason
    assert kind in stopped.reason
    assert not run.result.exists()

    direct.tamper, direct.asked = None, []
    finished = direct.resume(run).status()
    assert weights(run.result) == weights(simulated_model)
    assert len(direct.asked) == 3 * (finished.rounds - stopped.rounds)


def test_a_model_without_dynamics_is_the_simulations_too(direct, tmp_path):
    direct.propose("[model]\ndynamic = false")
    simulated = train(
        direct.study, tmp_path / "simulated", exact=True, overrides=["model.dynamic=false"]
    )
    assert weights(direct.run().result) == weights(simulated)


def test_a_run_that_stops_at_every_round_ends_at_the_same_model(direct, tmp_path):
    """FedBN keeps state at the sites, which answer each round before the answer is lost."""
    direct.propose('[tasks.train]\nmethod = "fedbn"')
    lost = set()

    def lose_once(site, body, answer):
        if site != "site01" or body in lost:
            return answer
        lost.add(body)
        return replace(answer, body=b"")

    direct.tamper, run = lose_once, direct.new_run()
    for _ in range(50):
        if direct.resume(run).status().state == "complete":
            break
    assert len(lost) == run.status().rounds
    simulated = train(direct.study, tmp_path / "simulated", exact=True, method="fedbn", jobs=1)
    assert weights(run.result) == weights(simulated)


def test_with_a_quorum_a_dropped_site_is_reported_and_stays_dropped(direct):
    direct.propose('[faults]\naction = "continue"\nquorum = 2')
    direct.tamper = at_second_epoch(GARBAGE["NaN"])
    uninterrupted = direct.run()
    assert uninterrupted.status().state == "complete"
    assert list(uninterrupted.status().dropped) == ["site02"]

    def then_lose_another(site, body, answer):
        if site == "site03" and hasattr(direct.read(body), "heads"):
            direct.gone.add(site)
        return at_second_epoch(GARBAGE["NaN"])(site, body, answer)

    direct.tamper = then_lose_another
    run = direct.run()
    assert (run.status().state, run.status().silence) == ("stopped", True)
    assert "site site03 is not connected" in run.status().reason
    direct.tamper, direct.gone = None, set()
    assert list(direct.resume(run).status().dropped) == ["site02"]
    assert weights(run.result) == weights(uninterrupted.result)


def test_a_journal_of_other_requests_is_not_replayed(direct):
    direct.propose()
    direct.tamper = at_second_epoch(GARBAGE["NaN"])
    run = direct.run()
    (run.journal / "4.round").replace(run.journal / "3.round")
    assert "Round 4 is not what it was" in direct.resume(run).status().reason


def test_a_job_that_died_is_not_reported_as_running(direct):
    direct.propose()
    run = direct.new_run()
    run.update(state="running")
    assert run.status().state == "stopped"


def test_a_lost_call_is_made_again_and_a_silent_site_is_named(direct):
    calls, released = [], threading.Event()

    def call(site, body, seconds):
        calls.append(site)
        if site == "silent":
            released.wait()
        return Answer("digest", body) if calls.count(site) > 1 else None

    direct.call = call
    carrier = PatientCarrier(direct, 60, lambda awaited: None)
    assert dict(carrier({"flaky": b"1"})) == {"flaky": Answer("digest", b"1")}
    carrier.timeout = 0.1
    assert dict(carrier({"silent": b"2"})) == {"silent": Fault("did not answer within 0.1 s")}
    released.set()


def test_an_error_in_the_leads_own_call_is_reported_as_it_is(direct):
    def call(site, body, seconds):
        raise KeyError("the lead's own")

    direct.call = call
    with pytest.raises(KeyError, match="the lead's own"):
        dict(PatientCarrier(direct, 5, lambda awaited: None, 5)({"site01": b"1"}))


def test_an_atlas_may_be_given_by_its_number_of_regions(tmp_path, synthetic_study, make_direct):
    study = synthetic_study.with_name("no table.toml")
    study.write_text(synthetic_study.read_text().replace('regions = "regions.tsv"', ""))
    direct = make_direct(tmp_path, study)
    with pytest.raises(InputError, match="13"):
        direct.propose(regions=13)
    direct.propose(regions=12)
    assert weights(direct.run().result) == weights(
        train(study, tmp_path / "simulated", exact=True, jobs=1)
    )
