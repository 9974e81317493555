"""A private fit gains nothing by the scanner, reads dynamics where they help, and is controlled."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from feddose.analyses.evaluate.run import run_private_evaluation
from feddose.cohort.people import People
from feddose.cohort.splits import Split
from feddose.federation import noise
from feddose.federation.private import PRIVATE
from feddose.federation.simulation import simulate_consortium
from feddose.federation.state import Address, Memory, MemoryStore
from feddose.learning.catalogue import scorer_of
from feddose.learning.private.budget import Recipe, fit_forecast, under_guarantee
from feddose.learning.private.fit import BETWEEN_SITES
from feddose.learning.private.requests import KeepScores
from feddose.learning.scoring.results import Protocol
from feddose.report.headline import headline

SIZE = {"sites": 3, "people_per_site": 150, "regions": 12, "volumes": 100}
SPLIT = Split(seed=0, folds=3, blind=True)
SCORE = ["outcome.column=score", "outcome.range=[0, 100]"]


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(noise, "draw", lambda s, size: np.rint(rng.normal(0, s, size)).astype(int))


def evaluated(cohort):
    with simulate_consortium(under_guarantee(cohort, 20, None)) as simulation:
        protocol = Protocol(methods=(PRIVATE,), folds=3)
        results = run_private_evaluation(simulation.federation, protocol, study="")
    values = [
        {name: each.value for name, each in result.metrics.items() if each}
        for result in (results.methods[PRIVATE], results.confounds)
    ]
    return results, *values


def test_a_scanner_that_goes_with_the_diagnosis_earns_nothing_but_the_control_shows_it(make_cohort):
    results, ours, control = evaluated(make_cohort(**SIZE, effect=0, confounding=0.7))
    assert abs(ours["auc"] - 0.5) < 0.1 and abs(ours["within_site_auc"] - 0.5) < 0.1
    assert control["auc"] > 0.75 and abs(control["within_site_auc"] - 0.5) < 0.1
    opening, beside = headline(results, PRIVATE)[:2]
    assert "within sites, which is not clearly better" in opening
    assert "with no scan, is better" in beside


def test_the_control_finds_a_confound_within_sites(make_cohort):
    cohort = make_cohort(**SIZE, effect=0, confounding=0.7)
    older = (
        replace(each, covariates=each.covariates * (1 + each.participant.label * np.eye(10)[0]))
        for each in cohort.people.members
    )
    assert evaluated(replace(cohort, people=People(tuple(older))))[2]["within_site_auc"] > 0.8


@pytest.mark.parametrize("effect", [0, 0.4])
def test_a_number_follows_the_sites_only_as_far_as_it_is_told_within_them(make_cohort, effect):
    cohort = make_cohort(SCORE, **SIZE, outcome="score", effect=effect, confounding=0.5)
    results, ours, control = evaluated(cohort)
    left = np.mean([fit.facts[BETWEEN_SITES] for fit in results.methods[PRIVATE].fits])
    assert control["r"] > 0.7
    if effect:
        assert left > 0.4 and ours["within_site_r"] > 0.5 and ours["r"] > 0.7
    else:
        assert left < 0.1 and ours["r_squared"] < 0.1


def test_a_drift_is_learnt_unless_some_people_have_only_a_matrix(make_cohort, fit_model):
    cohort = under_guarantee(make_cohort(**SIZE, effect=0.7, effect_kind="drift"), 8, None)
    model, site = fit_model(cohort, PRIVATE, split=SPLIT), cohort.sites()[0]
    held = SPLIT.held_out(site.people)
    logits = scorer_of(PRIVATE, cohort.agreement).logits(model, site.people)
    assert roc_auc_score(site.people.labels[held], logits[held]) > 0.9
    at, store = Address(run="", method=PRIVATE, split=SPLIT), MemoryStore()
    KeepScores(at=at, model=model).answer(site, Memory(store, at))
    kept = Memory(store, at).final(SPLIT)["logit"]
    np.testing.assert_allclose(kept[held], logits[held], atol=1e-3)

    mixed = (
        replace(each, features=replace(each.features, has_windows=bool(place % 5)))
        for place, each in enumerate(cohort.people.members)
    )
    assert len(fit_model(replace(cohort, people=People(tuple(mixed))), PRIVATE).edge_filter) == 1


def test_a_static_effect_gives_a_model_of_the_whole_scan(make_cohort, fit_model):
    cohort = under_guarantee(make_cohort(**SIZE, effect=0.4), 50, None)
    assert len(fit_model(cohort, PRIVATE).edge_filter) == 1


def test_the_rank_and_the_forecast_grow_with_the_budget(make_cohort):
    assert Recipe.of(1200, 200).rank < 72 < Recipe.of(5000, 200).rank
    guarantee = under_guarantee(make_cohort(), 3, None).agreement.guarantee
    assert "too small" in fit_forecast(guarantee, 50)
    assert "about 70%" in fit_forecast(guarantee, 500) and "95%" in fit_forecast(guarantee, 10_000)
