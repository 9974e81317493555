"""The statistics against independent oracles, and their error rates where nothing is planted."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from feddose.analyses.explain.design import EDGES
from feddose.analyses.explain.effects import Comparison, stability
from feddose.analyses.explain.findings import standardised_interval
from feddose.analyses.explain.model import partial_correlations
from feddose.analyses.explain.sites import (
    AskConsistency,
    agreement_of,
    least_marked,
    marks,
    pooled_fields,
    signs,
)
from feddose.cohort.splits import Split
from feddose.connectivity.edges import edges_of
from feddose.core.errors import InputError
from feddose.federation.simulation import simulate_consortium
from feddose.federation.state import Memory, MemoryStore
from feddose.stats.fit import Regression
from feddose.stats.robust import Sample

#: The strength of the pair A with B, among the measures of all pairs.
PLANTED = 1


def aged(site, label, rng):
    return {"age": rng.uniform(7, 24)}


def edges_in(cohort, channel=0):
    return cohort.people.read(3)[0][:, channel, edges_of(cohort.agreement.regions).between] / 2**0.5


def pooled(cohort, values, *covariates, keep=True):
    """Statsmodels' fit of the outcome, these covariates and the sites. The first is the outcome."""
    people = cohort.people
    used = np.isfinite(values) & keep
    sites = [people.sites == site for site in set(people.sites[used])]
    x = np.column_stack([people.truth, *map(people.covariate, covariates), *sites]).astype(float)
    return sm.OLS(values[used].astype(float), x[used]).fit(cov_type="HC3")


def pairs_in(cohort, run):
    """The pairs' measures (people x F), and an empty memory for each site."""
    memories = [Memory(MemoryStore(), run.comparison.coordinator.address) for _ in cohort.sites()]
    return np.vstack([*map(run.tests.pairs.table, cohort.sites(), memories)]), memories


def test_in_equal_classes_the_test_is_nearly_students_and_the_effect_cohens(drawn, tested):
    cohort = drawn([(15, 15)], shift=lambda person: 0.5 * person.label)
    table = {k: v[0] for k, v in tested(cohort, edges=True).edges.strength.table.items()}
    expected = stats.ttest_ind(*np.split(edges_in(cohort), 2))
    d = expected.statistic * np.sqrt(2 / 15)
    np.testing.assert_allclose(table["effect"], d, 1e-4)
    # HC3 makes the variance larger by n / (n - 1) in each class.
    np.testing.assert_allclose(table["statistic"], expected.statistic * np.sqrt(14 / 15), 1e-4)
    half = stats.t.ppf(0.975, 28) * np.sqrt(2 / 14 + d**2 / 60)
    np.testing.assert_allclose(standardised_interval(table)["high"] - d, half, 1e-3)


@pytest.mark.parametrize("is_number", [False, True])
def test_an_effect_is_that_of_least_squares_on_each_measures_own_people(drawn, tested, is_number):
    def facts(site, label, rng):
        return aged(site, label, rng) | ({"outcome": rng.normal(50, 9)} if is_number else {})

    cohort = drawn([(12, 20), (9, 9)], facts=facts, absent=lambda p: [0] * (p.age < 9))
    effects, people = tested(cohort, edges=True).edges.effects, cohort.people
    unit = people.truth.std(ddof=1) if is_number else 1
    for channel, sign in enumerate([1, 1, -1]):
        values = edges_in(cohort, channel)
        values[people.covariate("age") < 9, :8] = np.nan
        fits = [pooled(cohort, edge, "age") for edge in values.T]
        expected = [sign * unit * fit.params[0] / np.sqrt(fit.scale) for fit in fits]
        np.testing.assert_allclose(effects[channel], expected, atol=1e-5)


def test_a_site_that_lacks_a_covariate_keeps_its_people(drawn, tested):
    run = tested(drawn([(10, 10)] * 2, facts=lambda site, *rest: aged(site, *rest) if site else {}))
    assert run.comparison.covariates == ("age",) and run.table["people"][0] == 40
    assert run.consistency.unadjusted_sites() == {"age": 1, "mean_fd": 2}


def test_a_missing_covariate_leaves_its_person_out_and_so_confounds_nothing(drawn, tested):
    ages = {}

    def facts(site, label, rng):
        ages[len(ages)] = age = rng.normal(15 + 4 * label, 2)
        return {"age": age if rng.random() < 0.7 else None}

    cohort = drawn([(80, 80)], facts=facts, shift=lambda p: ages[int(p.participant_id[2:])])
    run, known = tested(cohort), np.isfinite(cohort.people.covariate("age"))
    expected = pooled(cohort, pairs_in(cohort, run)[0][:, PLANTED], "age", keep=known)
    assert run.table["estimate"][PLANTED] == pytest.approx(expected.params[0], 1e-4)
    assert run.table["p_corrected"][PLANTED] > 0.05 and run.consistency.people == known.sum()


def test_an_outcome_that_the_scanners_absorb_is_refused(drawn, tested):
    def facts(site, label, rng):
        return {"scanner_vendor": "GE" if label and site else "Siemens"}

    with pytest.raises(InputError, match="hardly be told from the scanner"):
        tested(drawn([(6, 6), (80, 80)], facts=facts))


def test_a_site_is_compared_with_the_fit_of_the_others(drawn, tested):
    cohort = drawn([(20, 25), (40, 30), (30, 30)], facts=aged, noise=lambda p: 1 + (p.site == "s1"))
    values, memories = pairs_in(cohort, run := tested(cohort))
    asked = AskConsistency(**pooled_fields(run.comparison, run.tests), bands=())
    sides, here = asked.sides(cohort.sites()[0], memories[0]), cohort.people.sites == "s0"
    for slope, keep, tolerance in (sides.site, here, 1e-4), (sides.others, ~here, 0.03):
        fits = [pooled(cohort, response, "age", keep=keep) for response in values.T[:6]]
        np.testing.assert_allclose(slope.estimate[:6], [fit.params[0] for fit in fits], atol=1e-6)
        np.testing.assert_allclose(
            slope.variance[:6] ** 0.5, [fit.bse[0] for fit in fits], tolerance
        )


def test_motion_is_described_among_those_whose_motion_is_known(drawn, tested):
    def facts(site, label, rng):
        return aged(site, label, rng) | {"mean_fd": rng.normal(1 + label) if site else None}

    cohort = drawn([(20, 20)] * 3, facts=facts, shift=lambda person: person.mean_fd or 0)
    run, motion = tested(cohort), cohort.people.covariate("mean_fd")
    fit = pooled(cohort, motion, "age")
    assert run.tests.motion.effect == pytest.approx(fit.params[0] / np.sqrt(fit.scale), 1e-4)
    left = pooled(cohort, pairs_in(cohort, run)[0][:, PLANTED], "age", keep=np.isfinite(motion))
    expected = stats.pearsonr(fit.resid, left.resid).statistic
    assert run.tests.motion.correlations[PLANTED] == pytest.approx(expected, 1e-4)


def test_the_studys_confounds_are_adjusted_for(drawn, tested):
    def facts(site, label, rng):
        return {"columns": {"dose": str(rng.normal(label))}}

    def effect(**settings):
        moved = {"facts": facts, "shift": lambda person: 5 * float(person.columns["dose"])}
        return tested(drawn([(100, 100)], **moved, **settings)).table["effect"][PLANTED]

    assert effect() > 0.8 and abs(effect(analysis={"adjust_for": ["dose"]})) < 0.3


@pytest.mark.parametrize(("effect", "noise"), [(0, 1), (0.8, 1), (0, 3)])
def test_intervals_cover_the_true_effect(drawn, fitted_edges, effect, noise):
    cohort = drawn([(8, 22), (10, 10), (20, 30)], facts=aged)
    rng, cases = np.random.default_rng(0), cohort.people.labels[:, None]
    ends = standardised_interval(
        fitted_edges(cohort, rng.normal(size=(100, 4000)) * noise**cases + effect * cases)
    )
    assert 0.935 < ((ends["low"] < effect) & (effect < ends["high"])).mean() < 0.975


@pytest.fixture
def fitted_edges(monkeypatch):
    """The test of the edges, with these values (people x F) in their place."""

    def fit(cohort, values):
        def table(edges, site, memory):
            return values[cohort.people.sites == site.name]

        monkeypatch.setattr(type(EDGES), "size", lambda *_: values.shape[1])
        monkeypatch.setattr(type(EDGES), "table", table)
        with simulate_consortium(cohort) as simulation:
            coordinator = simulation.federation.coordinator("explain", Split(seed=0))
            return (
                Regression(EDGES, tested=("diagnosis",))
                .fit(coordinator, Comparison.begin(coordinator, 9).centred)
                .table
            )

    return fit


def test_a_pattern_is_a_partial_correlation():
    outcome, age, score, values = np.random.default_rng(3).random((4, 30))
    values[[0, 20]] = np.nan
    sample = Sample(np.column_stack([outcome, age]), values[:, None].__getitem__, 1, [range(30)])
    found = partial_correlations(sample, score)
    age, *known = (each[np.isfinite(values)] for each in (age, score, values))
    left = [each - np.polyval(np.polyfit(age, each, 1), age) for each in known]
    assert found.item() == pytest.approx(stats.pearsonr(*left).statistic, abs=1e-6)


def test_a_pairs_measure_is_the_mean_of_the_edges_that_a_person_has(drawn, tested):
    cohort = drawn([(6, 6)], absent=lambda person: [0] * (person.participant_id == "0-000"))
    matrix = edges_of(9).unpack(cohort.people.read(1)[0][0, 0])
    within_a, a_with_b = pairs_in(cohort, tested(cohort))[0][0, :2]
    assert within_a == pytest.approx(matrix[1, 2], rel=1e-5)
    assert a_with_b == pytest.approx(matrix[1:3, 3:6].mean(), rel=1e-5)


def test_the_highest_mark_is_the_sites_least_p_value_rounded_to_the_safe_side():
    p_values = 10 ** np.random.default_rng(0).uniform(-12, 0, (5, 200))
    growth = least_marked(marks(p_values).sum(axis=0)) / p_values.min(axis=0)
    assert 1 <= growth.min() <= growth.max() < 1.13
    assert np.isnan(least_marked(marks(np.array([np.nan])))).all()
    assert least_marked(marks(np.array([0.0, 1.0]))) == pytest.approx([0, 1])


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
        "facts": lambda site, label, rng: {
            "echo_time": 30.0 - 5 * (rng.random() < 0.3 + 0.4 * label)
        },
        "shift": lambda person: 0.6 * person.echo_time,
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


def test_a_difference_in_motion_alone_is_no_finding(drawn, tested):
    def facts(site, label, rng):
        return {"mean_fd": rng.normal(0.2 + 0.05 * label, 0.05)}

    run = tested(cohort := drawn([(40, 40)] * 2, facts=facts, shift=lambda p: 20 * p.mean_fd))
    unadjusted = pooled(cohort, pairs_in(cohort, run)[0][:, PLANTED])
    assert unadjusted.pvalues[0] < 0.001 and run.p_values["consortium"][0, PLANTED] > 0.05


def test_a_noisy_site_is_not_said_to_differ_from_the_others(drawn, tested):
    design = {"sites": [(15, 15)] * 3, "noise": lambda person: 10 if person.site == "s1" else 1}
    runs = [tested(drawn(seed=seed, **design), 9).p_values for seed in range(COHORTS)]
    assert sum(np.nanmin(run["site difference"]) <= 0.05 for run in runs) <= ALLOWED


def test_a_network_that_one_class_lacks_is_not_tested(drawn, tested):
    found = tested(drawn([(10, 10)], absent=lambda person: [0, 1, 2] * person.label))
    p_values = found.p_values["consortium"].reshape(3, 6)
    assert np.isnan(p_values[0, :3]).all() and np.isfinite(p_values[0, 3:]).all()


def test_the_gap_between_two_age_bands_is_their_interaction_with_the_outcome(drawn, tested):
    cohort = drawn([(25, 30)], facts=lambda site, label, rng: {"age": rng.uniform(7, 17)})
    run, people = tested(cohort), cohort.people
    ages, values = people.covariate("age"), pairs_in(cohort, run)[0][:, :6]
    x = np.column_stack([people.labels * (ages < 12), people.labels, ages < 12, ages, ages**0])
    young, old = (band.gap.table["estimate"][0, :6] for band in run.tests.bands.values())
    np.testing.assert_allclose(young, -old, 1e-4)
    # The column is made of the outcome in standard deviations.
    expected = np.linalg.lstsq(x, values)[0][0] * people.labels.std()
    np.testing.assert_allclose(young, expected, atol=1e-5)


def test_over_small_sites_the_planted_edges_pass_and_the_others_are_uniform(planted, tested):
    table = tested(planted(0, [12, 14, 30], effect=0.4), edges=True).edges.strength.table
    p_values, q_values = table["p_value"][0], table["q_value"][0]
    coupled = np.triu_indices(24, 1)[0] >= 12
    assert (q_values[coupled] <= 0.05).mean() > 0.5 and (q_values >= p_values).all()
    assert stats.kstest(p_values[~coupled], "uniform").pvalue > 0.05


def test_relatives_do_not_count_as_separate_people(drawn, tested):
    runs = [tested(drawn([(15, 15)] * 2, seed, copies=3), 9, edges=True) for seed in range(8)]
    assert 0.01 < np.mean([run.edges.strength.table["p_value"] <= 0.05 for run in runs]) < 0.08
