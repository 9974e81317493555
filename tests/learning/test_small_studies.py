"""Few people give no prediction far outside the outcome's range, and no false certainty."""

import numpy as np
import pytest

import feddose
from feddose.analyses.evaluate.run import fit_fold
from feddose.cohort.splits import Split
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import find_method
from feddose.learning.scoring.metrics import scoring_of
from feddose.learning.trained import convergence_warnings

METHODS = ["feddose", "static-federated", "combat", "fedavg", "feddose-paper", "confounds"]


def everybody_scored(cohort, name, split):
    """The scores of held-out and of training people alike, and the model."""
    with simulate_consortium(cohort) as simulation:
        _, model = fit_fold(simulation.federation, name, "", split)
    return find_method(name)(cohort.agreement).logits(model, cohort.people), model


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("sites", "people", "regions", "effect"),
    [(1, 10, 12, 0.25), (3, 10, 24, 0.25), (1, 18, 72, 0.6), (2, 15, 72, 0)],
)
def test_predictions_stay_near_the_range(make_cohort, method, sites, people, regions, effect):
    sizes = {"sites": sites, "people_per_site": people, "regions": regions, "volumes": 80}
    cohort = make_cohort(["outcome.column=age"], outcome="age", effect=effect, **sizes)
    predicted, _ = everybody_scored(cohort, method, Split(seed=0, folds=5))
    ages = cohort.people.truth
    assert np.abs(predicted - predicted.clip(ages.min(), ages.max())).max() < np.ptp(ages) / 3


def test_one_person_who_moved_much_is_not_extrapolated(cohort_of):
    rows = [{"outcome": 10.0 + at, "mean_fd": 0.1 + at / 1000} for at in range(12)]
    cohort = cohort_of([*rows, {"outcome": 15.0, "mean_fd": 2.0, "site": "B"}])
    predicted, _ = everybody_scored(cohort, "confounds", Split(seed=0, held_out_sites=("B",)))
    assert predicted.max() < 27


@pytest.mark.parametrize("method", ["feddose", "static-federated", "fedavg"])
def test_without_inner_validation_the_mean_is_predicted_and_named(cohort_of, method):
    cohort = cohort_of([{"outcome": float(at)} for at in range(10)])
    predicted, model = everybody_scored(cohort, method, Split(seed=0))
    assert predicted == pytest.approx(4.5, abs=0.2)
    assert "Too few people trained" in convergence_warnings(method, model.facts)[0]


@pytest.mark.parametrize("method", ["feddose", "static-federated", "fedavg"])
def test_noise_gives_no_confident_probabilities(cohort_of, method):
    logits = []
    for seed, (sites, people) in enumerate([(1, 10), (2, 6), (3, 7), (2, 10), (1, 20), (3, 10)]):
        rows = [{"label": at % 2, "site": f"s{at // people}"} for at in range(sites * people)]
        cohort, split = cohort_of(rows, seed), Split(seed=seed, folds=5)
        logits += [*everybody_scored(cohort, method, split)[0][split.held_out(cohort.people)]]
    assert np.abs(logits).max() < np.log(9) and np.mean(np.abs(logits)) < 0.4


def test_a_strong_effect_is_still_learned_from_forty_people(cohort_of):
    values = np.random.default_rng(0).normal(size=140)
    rows = [{"outcome": v, "coupling": v, "site": "AB"[at >= 40]} for at, v in enumerate(values)]
    predicted, _ = everybody_scored(
        cohort_of(rows), "feddose", Split(seed=0, held_out_sites=("B",))
    )
    assert np.mean((predicted - values)[40:] ** 2) < 0.5 * values[40:].var()


def test_too_few_people_at_sites_that_may_train_are_refused(cohort_of):
    cohort = cohort_of([{"outcome": float(at), "site": "AAAAABBBCCCD"[at]} for at in range(12)])
    with pytest.raises(feddose.InputError, match=r"too small to train on: it has 5 people"):
        scoring_of(cohort.agreement.outcome).require_trainable(cohort)


def test_the_regressor_stays_near_a_skewed_outcome():
    rng = np.random.default_rng(0)
    scans, y = list(rng.normal(size=(24, 60, 30))), np.exp(rng.normal(size=24))
    for count in (10, 14, 20):
        fitted = feddose.FedDOSERegressor(tr=2.0, n_jobs=1).fit(scans[:count], y[:count])
        predicted, known = fitted.predict(scans), y[:count]
        assert np.abs(predicted - predicted.clip(0, known.max())).max() < np.ptp(known) / 3
