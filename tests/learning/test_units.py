"""An outcome's or a confound's zero and unit change nothing but the unit of the results."""

import numpy as np
import pytest

import feddose
from feddose.analyses.adapt.fit import to_labels
from feddose.analyses.evaluate.simulated import evaluate_cohort
from feddose.analyses.validate.task import run_validation
from feddose.cohort.splits import Split
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import find_method
from feddose.learning.scoring.results import Protocol

CHANGES = [(1e9, 1), (0, 1e-9), (0, 1e9)]
METHODS = ("feddose", "combat")
EVERYBODY = Split(seed=0, held_out_sites=("A", "B"))


@pytest.fixture(scope="module")
def in_unit(cohort_of):
    def make(offset=0, unit=1, seed=0):
        # Whole numbers, which an offset of 1e9 leaves exact.
        values, doses = np.random.default_rng(seed).integers(100, size=(2, 60)).tolist()
        rows = [
            {
                "site": "AB"[at % 2],
                "outcome": offset + unit * float(value),
                "coupling": (value + dose / 2) / 40,
                "columns": {"dose": repr(offset + unit * dose)},
            }
            for at, (value, dose) in enumerate(zip(values, doses, strict=True))
        ]
        return lambda *asked: cohort_of(rows, seed, ["training.rounds=1", *asked])

    return make


@pytest.fixture(scope="module")
def evaluated(in_unit):
    def evaluate(*change):
        plain, adjusted = in_unit(*change)("reporting.permutations=19"), in_unit(*change)
        return (
            evaluate_cohort(plain, Protocol(methods=METHODS, folds=2)).results,
            evaluate_cohort(adjusted("analysis.adjust_for=['dose']"), Protocol(folds=2)).results,
        )

    return evaluate, evaluate()


@pytest.mark.parametrize(("offset", "unit"), CHANGES)
def test_an_evaluation_is_the_same_in_its_own_unit(evaluated, offset, unit):
    def plain(metric, estimate, unit):
        """An error is given as a share of the outcome's range."""
        return [value / (100 * unit if metric.endswith("error") else 1) for _, value in estimate]

    evaluate, usual = evaluated
    for ours, theirs in zip(evaluate(offset, unit), usual, strict=True):
        for name, result in theirs.methods.items():
            for metric, estimate in result.metrics.items():
                measured = plain(metric, ours.methods[name].metrics[metric], unit)
                assert measured == pytest.approx(plain(metric, estimate, 1), abs=2e-3)
        for one, other in zip(ours.comparisons, theirs.comparisons, strict=True):
            assert one.p_value == pytest.approx(other.p_value, abs=0.005)
            measured = plain(one.metric, one.difference, unit)
            assert measured == pytest.approx(plain(one.metric, other.difference, 1), abs=2e-3)
        if test := theirs.permutation_test:
            assert ours.permutation_test.shuffled == pytest.approx(test.shuffled, abs=2e-3)


@pytest.mark.parametrize(("offset", "unit"), CHANGES)
def test_training_and_adapting_are_the_same_in_their_own_unit(in_unit, fit_model, offset, unit):
    def adapted(*change):
        cohort, new = in_unit(*change)(), in_unit(*change, seed=1)().people
        method, model = find_method("feddose")(cohort.agreement), fit_model(cohort)
        return method.logits(to_labels(method, model, new, 0)[0], new)

    np.testing.assert_allclose((adapted(offset, unit) - offset) / unit, adapted(), atol=0.1)


@pytest.mark.parametrize(("offset", "unit"), CHANGES)
def test_a_model_of_another_unit_is_refused_in_validation(in_unit, fit_model, offset, unit):
    model = fit_model(in_unit()())
    with (
        simulate_consortium(in_unit(offset, unit)()) as simulation,
        pytest.raises(feddose.InputError, match="Give it in the unit"),
    ):
        run_validation(simulation.federation, model, EVERYBODY, study="")
