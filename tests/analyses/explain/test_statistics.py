"""The statistics against independent oracles, and their error rates where nothing is planted."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from feddose.analyses.explain.contrast import Contrast, group_contrast, normal_scale
from feddose.analyses.explain.correlation import correlations, outcome_effects
from feddose.analyses.explain.effects import agreement_of, signs, stability
from feddose.analyses.explain.groups import SiteGroups
from feddose.analyses.explain.permutation import SITE, highest, marks
from feddose.cohort.outcome import Scale
from feddose.connectivity.edges import edges_of
from feddose.stats.robust import corrected

#: The strength of the pair A with B, among the measures of all pairs.
PLANTED = 1


def aged(site, label, rng):
    return {"age": rng.uniform(7, 24)}


def whole_site(site):
    return SiteGroups(site, Scale()).everyone()


def test_in_equal_classes_the_test_is_students_and_the_effect_cohens(drawn):
    group = whole_site(drawn([(15, 15)]).sites()[0])
    values = np.random.default_rng(0).normal(size=(30, 6)) + 0.5 * group.target[:, None]
    found, expected = group_contrast(group, values), stats.ttest_ind(values[:15], values[15:])
    d = expected.statistic * np.sqrt(2 / 15)
    np.testing.assert_allclose(found.p_value, expected.pvalue, 1e-4)
    np.testing.assert_allclose(found.effect, d)
    half = stats.t.ppf(0.975, 28) * np.sqrt(2 / 15 + d**2 / 56)
    np.testing.assert_allclose(found.interval["high"] - d, half, 1e-3)


@pytest.mark.parametrize("is_number", [False, True])
def test_an_effect_is_that_of_least_squares_on_each_measures_own_people(drawn, is_number):
    def facts(site, label, rng):
        return aged(site, label, rng) | ({"outcome": rng.normal()} if is_number else {})

    group = whole_site(drawn([(12, 20)], facts=facts).sites()[0])
    values = np.random.default_rng(1).normal(size=(32, 3)) + group.target[:, None]
    values[[0, 20], 1] = np.nan
    design = np.column_stack([group.target, np.ones(32), group.people.covariate("age")])
    fits = [sm.OLS(own, design, missing="drop").fit() for own in values.T]
    expected = [fit.params[0] / np.sqrt(fit.scale) for fit in fits]
    np.testing.assert_allclose(group_contrast(group, values).effect, expected)
    for chunks in ([values], np.array_split(values, 7)):
        np.testing.assert_allclose(outcome_effects([group], chunks)[0], expected, rtol=1e-5)


@pytest.mark.parametrize(("effect", "noise"), [(0, 1), (0.8, 1), (0, 3)])
def test_intervals_cover_the_true_effect(drawn, effect, noise):
    rng, total = np.random.default_rng(0), Contrast(np.zeros((5, 4000)))
    for group in map(whole_site, drawn([(8, 22), (10, 10), (20, 30)], facts=aged).sites()):
        cases = group.target[:, None]
        values = rng.normal(size=(len(cases), 4000)) * noise**cases + effect * cases
        total += group_contrast(group, values)
    covered = (total.interval["low"] < effect) & (effect < total.interval["high"])
    assert 0.935 < covered.mean() < 0.975


def test_a_pattern_is_a_partial_correlation(drawn):
    group = whole_site(drawn([(15, 15)], facts=aged).sites()[0])
    age, (score, values) = group.people.covariate("age"), np.random.default_rng(3).random((2, 30))
    values[[0, 20]] = np.nan
    age, *known = (each[np.isfinite(values)] for each in (age, score, values))
    left = [each - np.polyval(np.polyfit(age, each, 1), age) for each in known]
    found = correlations(group, score, [values[:, None]])
    assert found.item() == pytest.approx(stats.pearsonr(*left).statistic, abs=1e-6)


def test_a_pairs_measure_is_the_mean_of_the_edges_that_a_person_has(drawn, space_of):
    cohort = drawn([(6, 6)], absent=lambda person: [0] * (person.participant_id == "0-000"))
    space = space_of(cohort)
    matrix = edges_of(9).unpack(cohort.people.centred(space.setup)[0][0, 0]) * np.sqrt(2)
    within_a, a_with_b = space.measures(cohort.people)[0, :2]
    assert within_a == pytest.approx(matrix[1, 2], rel=1e-5)
    assert a_with_b == pytest.approx(matrix[1:3, 3:6].mean(), rel=1e-5)


@pytest.mark.parametrize("freedom", [5.0, 20.0, 500.0])
def test_t_goes_to_the_z_of_the_same_tail(freedom):
    t = np.linspace(-6, 6, 13)
    exact = np.sign(t) * stats.norm.isf(stats.t.sf(np.abs(t), freedom))
    np.testing.assert_allclose(normal_scale(t, np.array(freedom)), exact, atol=0.06)


def test_a_p_value_counts_ties_and_the_true_labels():
    found = corrected(np.array([-3.0, 9.0, 0.0, np.nan]), np.array([1.0, 3.0, 4.0, 2.0]))
    np.testing.assert_allclose(found, [3 / 5, 1 / 5, 1, np.nan])


def test_the_highest_mark_is_the_sites_maximum_rounded_to_the_safe_side():
    sizes = np.random.default_rng(0).uniform(0, 7, (5, 200))
    up, down = (highest(marks(sizes, up=way).sum(axis=0)) - sizes.max(axis=0) for way in (1, 0))
    assert -0.016 < down.min() <= down.max() <= 0 <= up.min() <= up.max() < 0.016
    assert np.isnan(highest(marks(np.array([np.nan]), up=False))).all()


def test_stability_needs_both_the_sign_and_the_rank():
    effect = np.array([[3.0, 1, 1, 1]])
    replicates = np.array([effect, effect, -effect, effect[:, ::-1]])
    np.testing.assert_array_equal(stability(effect, replicates, 0.25), [[0.5, 0, 0, 0.25]])


def test_agreement_counts_only_sites_that_have_an_effect():
    sites = [np.array([1.0, 1]), np.array([-1.0, 0]), np.array([2.0, np.nan]), np.zeros(2)]
    np.testing.assert_allclose(agreement_of(np.ones(2), sum(map(signs, sites))), [2 / 3, np.nan])


NULLS = {
    "scanner confounded with diagnosis": {
        "sites": [(24, 6), (6, 24), (0, 15), (2, 2)],
        "shift": lambda person: 5.0 * (person.site == "s0"),
        "noise": lambda person: 10 if person.site == "s1" else 1,
    },
    "few and noisy cases": {"sites": [(10, 40)] * 3, "noise": lambda person: 1 + person.label},
    "age confounded with diagnosis": {
        "sites": [(20, 20)] * 2,
        "facts": lambda site, label, rng: {"age": rng.normal(15 + 2 * label, 2)},
        "shift": lambda person: person.age,
    },
    "two scanners within a site": {
        "sites": [(30, 30)],
        "facts": lambda site, label, rng: {"echo_time": 30.0 - (rng.random() < 0.3 + 0.4 * label)},
        "shift": lambda person: 3 * person.echo_time,
    },
    "a covariate that only cases have": {
        "sites": [(18, 12)] * 3,
        "facts": lambda site, label, rng: {"columns": {"drug": str(label * (rng.random() < 0.8))}},
        "analysis": {"adjust_for": ["drug"]},
    },
    "a skewed number that goes with age": {
        "sites": [(15, 15)] * 3,
        "facts": lambda site, label, rng: {"age": (a := rng.lognormal()), "outcome": a + label},
        "shift": lambda person: person.age,
    },
    "every scan listed three times": {"sites": [(10, 10)] * 2, "copies": 3},
}
COHORTS = 60
#: A test of level 0.05 goes past this once in 500 tries.
ALLOWED = stats.binom.ppf(0.998, COHORTS, 0.05)


@pytest.mark.parametrize("design", NULLS)
def test_false_findings_keep_to_the_level(drawn, tested, design):
    least = [
        np.nanmin(tested(drawn(seed=seed, **NULLS[design]), seed=seed).p_values["consortium"])
        for seed in range(COHORTS)
    ]
    assert (np.array(least) <= 0.05).sum() <= ALLOWED
    assert 0.35 < np.mean(least) < 0.65


def test_a_shared_effect_is_not_called_particular_to_a_site_or_an_age(drawn, tested):
    design = {"sites": [(60, 60), (10, 30), (25, 25)], "facts": aged}
    runs = [
        tested(drawn(seed=seed, shift=lambda person: 0.4 * person.label, **design), seed=seed)
        for seed in range(COHORTS)
    ]
    assert all(run.p_values["consortium"][0, PLANTED] <= 0.05 for run in runs)
    for family in ("site difference", "age difference"):
        assert sum(np.nanmin(run.p_values[family]) <= 0.05 for run in runs) <= ALLOWED


def test_a_site_of_children_does_not_pass_for_an_effect_of_age(drawn, tested):
    def facts(site, label, rng):
        return {"age": rng.uniform(7, 11) if site == 0 else rng.uniform(7, 24)}

    cohort = drawn([(80, 80)] * 2, facts=facts, shift=lambda p: p.label * (p.site == "s0"))
    found = tested(cohort).p_values
    assert found["site difference"][0, PLANTED] <= 0.05
    assert found["age difference"][:, PLANTED].min() > 0.05


def test_a_difference_in_motion_alone_goes_once_motion_is_adjusted_for(drawn, tested):
    def facts(site, label, rng):
        return {"mean_fd": rng.normal(0.2 + 0.05 * label, 0.05)}

    found = tested(drawn([(40, 40)] * 2, facts=facts, shift=lambda p: 20 * p.mean_fd)).p_values
    assert found["consortium"][0, PLANTED] <= 0.05 < found["motion"][0, PLANTED]


def test_a_sites_units_do_not_change_the_result(drawn, tested):
    plain = tested(drawn([(10, 10)] * 2))
    scaled = tested(drawn([(10, 10)] * 2, noise=lambda person: 50 if person.site == "s1" else 1))
    linear = slice(18)
    np.testing.assert_allclose(
        scaled.contrast(SITE).z[linear], plain.contrast(SITE).z[linear], atol=1e-3
    )


def test_a_network_that_one_class_lacks_is_not_tested(drawn, tested):
    found = tested(drawn([(10, 10)], absent=lambda person: [0, 1, 2] * person.label))
    p_values = found.p_values["consortium"].reshape(4, 6)
    assert np.isnan(p_values[:, :3]).all()
    assert np.isfinite(p_values[:, 3:]).all()


def test_the_gap_between_two_effects_changes_sign_with_their_order():
    first, second = Contrast(np.array([[10.0], [38], [11], [8], [9]])), Contrast(np.full((5, 1), 5))
    assert first.gap_to(second).z == pytest.approx(-second.gap_to(first).z)
