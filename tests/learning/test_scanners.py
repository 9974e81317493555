"""A site's scanners are told apart, so that none of them passes for the outcome."""

import numpy as np
import pytest

from feddose.analyses.adapt.fit import to_labels
from feddose.analyses.evaluate.simulated import evaluate_cohort
from feddose.cohort.splits import Split, assign_folds, permuted_labels
from feddose.learning.catalogue import find_method
from feddose.learning.scoring.results import Protocol
from feddose.report.headline import headline

QUICK = ["training.rounds=1", "reporting.permutations=99"]
VENDORS = ("GE", "Siemens")


def on_two_scanners(people=200, effect=0.0, share=0.8):
    """This share of the cases is on the second scanner, and that of the controls on the first."""
    labels = np.arange(people) % 2
    second = labels == (np.arange(people) < share * people)
    return [
        {"label": label, "scanner_vendor": VENDORS[on], "coupling": 2 * on + effect * label}
        for label, on in zip(labels.tolist(), second.tolist(), strict=True)
    ]


@pytest.fixture(scope="module")
def confounded(cohort_of):
    cohort = cohort_of(on_two_scanners(), overrides=QUICK)
    methods = ("feddose", "combat", "static-federated")
    return evaluate_cohort(cohort, Protocol(methods=methods, folds=3)).results


def test_no_method_is_credited_with_the_scanner_within_sites(confounded):
    assert confounded.methods["static-federated"].metrics["auc"].value > 0.7
    for result in (*confounded.methods.values(), confounded.confounds):
        within = result.metrics["within_site_auc"]
        assert within.low < 0.5 < within.high
        assert result.by_site["A"].auc.value == pytest.approx(within.value, abs=1e-3)
    assert confounded.permutation_test.p_value > 0.05


@pytest.mark.parametrize("method", ["feddose", "combat"])
def test_the_default_and_combat_do_not_learn_the_scanner(confounded, method):
    metrics = confounded.methods[method].metrics
    assert metrics["auc"].value < 0.6 and metrics["site_accuracy"].value < 0.6


def test_the_control_knows_the_scanner_and_the_headline_says_so(confounded):
    assert confounded.confounds.metrics["auc"].value == pytest.approx(0.8, abs=0.05)
    first, second, _ = headline(confounded, "feddose")
    assert "within scanners, which is not clearly better than chance" in first
    assert second.startswith("A regression on scanner alone")
    assert second.endswith("that regression, with no scan, is better.")


def test_a_real_effect_is_still_found(cohort_of):
    cohort = cohort_of(on_two_scanners(effect=1), overrides=QUICK)
    results = evaluate_cohort(cohort, Protocol(folds=3)).results
    assert results.methods["feddose"].metrics["within_site_auc"].value > 0.75
    assert results.permutation_test.p_value == 0.01


def test_where_the_scanner_is_the_diagnosis_nothing_is_claimed(cohort_of):
    cohort = cohort_of(on_two_scanners(60, share=1), overrides=QUICK)
    results = evaluate_cohort(cohort, Protocol(methods=("static-federated",), folds=2)).results
    assert "cannot be judged: no scanner has both" in headline(results, "static-federated")[0]
    assert results.permutation_test is None


def test_a_number_is_not_predicted_through_the_scanner(cohort_of):
    noise = np.random.default_rng(1).normal(size=120)
    rows = [
        {
            "outcome": 3 * (at % 2) + value,
            "scanner_vendor": VENDORS[at % 2],
            "coupling": 2 * (at % 2),
        }
        for at, value in enumerate(noise)
    ]
    protocol = Protocol(methods=("feddose", "static-federated"), folds=3)
    results = evaluate_cohort(cohort_of(rows, overrides=QUICK), protocol).results
    assert results.methods["static-federated"].metrics["r"].value > 0.6
    for result in results.methods.values():
        within = result.metrics["within_site_r"]
        assert within.low < 0 < within.high
        assert result.by_site["A"].r.value == pytest.approx(within.value, abs=1e-3)
    assert results.methods["feddose"].metrics["r"].value < 0.4
    assert results.permutation_test.p_value > 0.05


def test_adapting_measures_the_auc_within_scanners(cohort_of, fit_model):
    cohort, name = cohort_of(on_two_scanners()), "static-federated"
    model = fit_model(cohort, name, split=Split(seed=0))
    new = cohort_of(on_two_scanners(), seed=1).people
    trials = to_labels(find_method(name)(cohort.agreement), model, new, 0, refit=False)[2]
    assert trials["unchanged"].auc == pytest.approx(0.5, abs=0.12)


def test_somebody_on_two_scanners_is_like_those_with_the_same_mixture(cohort_of):
    scans = [(0,), (0, 0), (1,), (0, 1), (1, 0), (0, 0, 1)]
    rows = [
        {"id": person, "label": 0, "scanner_vendor": VENDORS[on]}
        for person, own in enumerate(scans)
        for on in own
    ]
    groups = [np.flatnonzero(on).tolist() for on in cohort_of(rows).people.by_scanner()]
    assert sorted(groups) == [[0, 1], [2], [3, 4], [5]]


@pytest.mark.parametrize("related", [False, True])
def test_folds_and_permutations_keep_each_scanners_share_of_cases(cohort_of, related):
    rows = on_two_scanners(100)
    for at, row in enumerate(rows if related else ()):
        row["family"] = f"{at // 2:05d}"
    people, rng = cohort_of(rows).people, np.random.default_rng(0)
    folds, shuffled = assign_folds(people, 5, rng), permuted_labels(people, 50, rng)
    for on in people.by_scanner():
        assert np.ptp(np.bincount(folds[on], people.labels[on])) == 0
        assert (shuffled[:, on].sum(axis=1) == people.labels[on].sum()).all()
    assert (shuffled != people.labels).any(axis=1).mean() > 0.9
