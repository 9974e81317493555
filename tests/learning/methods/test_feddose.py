"""Every part of the default is at work in the model that it ends with."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from feddose import InputError
from feddose.analyses.evaluate.simulated import evaluate_cohort
from feddose.cohort.holding import atlas_of
from feddose.cohort.people import People
from feddose.cohort.splits import Split
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import Summary
from feddose.learning.catalogue import find_method
from feddose.learning.scoring.results import Protocol


def aucs(cohort, *methods):
    results = evaluate_cohort(cohort, Protocol(methods=methods, folds=4)).results
    return [results.methods[name].metrics["auc"].value for name in methods]


@pytest.mark.parametrize(
    "change",
    [
        "model.subspaces=false",
        "model.site_projection=false",
        "model.prototypes=false",
        "model.modules=false",
        "model.dynamic=false",
        "model.whole_scan=false",
        "model.between_modules=false",
        "training.reconstruction_weight=1",
        "training.subspace_weight=1",
        "training.head_rounds=0",
    ],
)
def test_each_part_changes_the_predictions(change, make_cohort, fit_model):
    def logits(overrides):
        cohort = make_cohort(overrides, confounding=0.3)
        return find_method("feddose")(cohort.agreement).logits(fit_model(cohort), cohort.people)

    assert np.abs(logits([change]) - logits([])).max() > 1e-4


def test_the_prediction_is_the_networks_own(make_cohort, fit_model):
    cohort = make_cohort()
    method, model = find_method("feddose")(cohort.agreement), fit_model(cohort)
    channels = torch.tensor(cohort.people.centred(model.setup)[0])
    logits = method.trained_network(model)(channels).logits.detach()
    np.testing.assert_allclose(method.logits(model, cohort.people), logits, atol=1e-3)
    terms = {"disease", "reconstruction", "phenotype", "scanner", "adversary"}
    assert terms <= set(model.history)


def test_the_setup_is_the_training_peoples_mean_and_scale(make_cohort, fit_model):
    cohort = make_cohort(unequal=True)
    training = cohort.people.take(~Split(seed=0, folds=5).held_out(cohort.people))
    values = training.centred(fit_model(cohort, "static-federated").setup)[0]
    np.testing.assert_allclose(values.mean(axis=0), 0, atol=1e-5)
    np.testing.assert_allclose(np.square(values[:, :2]).sum(axis=2).mean(axis=0), 1, rtol=1e-4)


@pytest.mark.parametrize("kind", ["drift", "switching"])
def test_it_sees_dynamics_that_the_whole_scan_misses(kind, make_cohort):
    cohort = make_cohort(effect_kind=kind, effect=0.75, volumes=200, people_per_site=60)
    feddose, static = aucs(cohort, "feddose", "static-pooled")
    assert feddose > 0.85
    assert static < 0.65


def test_a_scanner_confounded_with_diagnosis_is_not_taken_for_disease(make_cohort):
    cohort = make_cohort(effect=0, confounding=0.8, people_per_site=60)
    feddose, static = aucs(cohort, "feddose", "static-pooled")
    assert feddose < 0.65
    assert static > 0.72


def test_shuffled_labels_give_chance(make_cohort):
    cohort, measured = make_cohort(people_per_site=60), []
    for seed in range(3):
        labels = np.random.default_rng(seed).permutation(cohort.people.labels).astype(int)
        members = tuple(
            replace(person, participant=replace(person.participant, label=int(label)))
            for person, label in zip(cohort.people.members, labels, strict=True)
        )
        measured += aucs(replace(cohort, people=People(members)), "feddose")
    assert np.mean(measured) == pytest.approx(0.5, abs=0.08)


def test_without_networks_the_modules_are_found_in_the_data(make_cohort, fit_model):
    cohort = make_cohort(regions=36, scanner_effect=0)
    bare = cohort.agreement.model_copy(update={"atlas": atlas_of([None] * 36)})
    assert fit_model(replace(cohort, agreement=bare)).setup.modules == tuple(np.arange(36) // 6)


def test_too_many_networks_are_refused(make_cohort, fit_model):
    cohort = make_cohort(regions=70, sites=1, people_per_site=10)
    named = cohort.agreement.model_copy(update={"atlas": atlas_of(map(str, range(70)))})
    with pytest.raises(InputError, match="70 networks"):
        fit_model(replace(cohort, agreement=named))


@pytest.mark.parametrize("having", [range(4), [0, 1, 2, 30, 31]])
def test_a_region_is_in_the_model_if_five_people_of_all_the_sites_have_it(
    make_cohort, fit_model, having
):
    cohort, present = make_cohort(), np.arange(24) != 7
    members, shared = list(cohort.people.members), edges_of(24).among(present)
    for at in set(range(90)) - set(having):
        features = Summary(members[at].features.channels * shared, 1.0, present)
        members[at] = replace(members[at], features=features)
    setup = fit_model(replace(cohort, people=People(tuple(members))), split=Split(seed=0)).setup
    assert setup.mean[:, ~shared].any() == (len(having) == 5) == (not len(setup.unseen_edges))


def test_sites_mean_scores_follow_their_shares_of_cases_and_not_their_scanners(
    make_cohort, fit_model
):
    def site_means(*overrides, **planted):
        cohort = make_cohort(overrides, people_per_site=60, **planted)
        model = fit_model(cohort, split=Split(seed=0))
        logits = find_method("feddose")(cohort.agreement).logits(model, cohort.people)
        return [logits[mask].mean() for mask in cohort.people.by_site().values()], logits.std()

    means, spread = site_means()
    assert np.ptp(means) < 0.03 * spread
    means, spread = site_means(confounding=0.5)
    assert means[0] + 0.1 * spread < means[1] < means[2] - 0.1 * spread


def test_a_head_that_has_not_converged_says_so(make_cohort):
    def warned(*overrides):
        results = evaluate_cohort(make_cohort(overrides), Protocol(folds=2)).results
        return [each for each in results.warnings if "Raise training.head_rounds" in each]

    assert warned("training.head_rounds=2")
    assert not warned()
