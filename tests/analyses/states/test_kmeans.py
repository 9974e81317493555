"""The states, against scikit-learn and against what was planted."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.cluster import KMeans

from feddose.analyses.states.report import write_states
from feddose.analyses.states.requests import EVERYONE, STATES
from feddose.analyses.states.search import Search, draw_starts, elbows, lloyd
from feddose.cohort.splits import Split
from feddose.federation.simulation import simulate_consortium
from feddose.study.simulate import Scenario

#: In the order of their names.
NETWORKS = np.repeat([5, 4, 2, 3, 0, 1], 3)


def pooled(cohort):
    """By plain NumPy: every window's correlations, its centred pairs, and its weight."""
    matrices, weights, sites = [], [], []
    for person in cohort.people.members:
        scan = person.features.series()[0]
        width = round(60 / scan.tr)
        starts = range(0, len(scan.series) - width + 1, round(10 / scan.tr))
        matrices += [np.corrcoef(scan.series[at : at + width].T) for at in starts]
        weights += [1 / len(starts)] * len(starts)
        sites += [person.participant.site] * len(starts)
    matrices, weights, sites = map(np.array, (matrices, weights, sites))
    rows, columns = np.triu_indices(18, 1)
    first, second = np.sort([NETWORKS[rows], NETWORKS[columns]], axis=0)
    z, pair = np.arctanh(matrices[:, rows, columns]), 6 * first + second
    values = np.column_stack([z[:, pair == each].mean(axis=1) for each in np.unique(pair)])
    for own in (sites == site for site in set(sites)):
        values[own] -= np.average(values[own], axis=0, weights=weights[own])
    return matrices, values, weights


def test_from_the_same_start_the_centroids_are_scikit_learns(small):
    _, values, weights = pooled(small)
    with simulate_consortium(replace(small, minimum_group=1)) as simulation:
        coordinator = simulation.federation.coordinator(STATES, Split(seed=0))
        search = Search.begin(coordinator, tuple(NETWORKS.tolist()))
        covariance = search.moments.scatter / search.moments.people
        starts = draw_starts(covariance, EVERYONE, 3, 0) | draw_starts(covariance, EVERYONE, 5, 0)
        fits = lloyd(coordinator, search.networks, starts)
    np.testing.assert_allclose(covariance, np.cov(values.T, aweights=weights, ddof=0), atol=1e-6)
    for name, start in starts.items():
        oracle = KMeans(len(start), init=start, n_init=1, tol=0).fit(values, sample_weight=weights)
        np.testing.assert_allclose(fits[name].centroids, oracle.cluster_centers_, atol=1e-4)
        within = oracle.inertia_ / (weights @ np.square(values).sum(axis=1))
        assert fits[name].explained(covariance.trace()) == pytest.approx(1 - within, abs=1e-5)


def test_the_matrices_tests_and_groups_are_those_of_the_pooled_windows(small, switching):
    found, occupancy = switching.find_states(replace(small, minimum_group=1), states=3)
    matrices, values, weights = pooled(small)
    states = np.square(values[:, None] - found.saved.centroids).sum(axis=2).argmin(axis=1)
    for at, matrix in enumerate(found.matrices):
        expected = np.average(matrices, axis=0, weights=weights * (states == at))
        np.testing.assert_allclose(matrix, expected, atol=1e-5)
        assert found.states[at].occupancy == pytest.approx(weights[states == at].sum() / 36)
    people = small.people
    table = {name: people.covariate(name) for name in ("age", "sex", "mean_fd")}
    table |= {"y": occupancy[:, 1], "diagnosis": people.labels, "site": people.sites}
    table = pd.DataFrame(table)
    oracle = smf.ols("y ~ diagnosis + age + sex + mean_fd + site", table).fit(cov_type="HC3")
    rows = [row for row in found.tests.rows if (row.state, row.measure) == (2, "occupancy")]
    assert len(rows) == 4
    for row in rows:
        expected = oracle.params[row.term], oracle.bse[row.term]
        assert (row.estimate, row.standard_error) == pytest.approx(expected, rel=1e-4)
    assert found.states[1].between_sites == pytest.approx(
        smf.ols("y ~ site", table).fit().rsquared, abs=1e-6
    )
    cases = smf.ols("y ~ 1", table[table.diagnosis == 1]).fit()
    (own,) = (
        g for g in found.tests.groups if (g.state, g.measure, g.group) == (2, "occupancy", "case")
    )
    assert (own.low, own.high) == pytest.approx(tuple(cases.conf_int().iloc[0]))


def test_three_planted_states_and_a_longer_stay_in_cases_are_found(switching, tmp_path):
    scenario = Scenario(sites=3, people_per_site=30, regions=12, states=3, seconds=1200, seed=1)
    cohort, truth = switching.switching_cohort(scenario, tmp_path)
    found, occupancy = switching.find_states(cohort)
    assert [each.states for each in found.curve] == list(range(2, 10))
    assert len(found.states) == 3
    states, correlations = switching.recovered(truth, occupancy)
    assert correlations.min() > 0.85
    differing = {(r.state - 1, r.measure, r.term): r.estimate for r in found.tests.significant}
    assert 30 < differing[states[0], "dwell_seconds", "diagnosis"] < 150
    assert all(each.repeatability > 0.9 and each.between_sites < 0.1 for each in found.states)
    assert found.surrogates.excess.is_significant and found.surrogates.without_spikes.is_significant
    assert not found.warnings


@pytest.mark.parametrize("spikes", [0, 0.02])
def test_stationary_noise_is_not_called_dynamics_of_the_brain(switching, tmp_path, spikes):
    scenario = Scenario(sites=3, people_per_site=24, regions=12, states=1, spikes=spikes)
    found, _ = switching.find_states(switching.switching_cohort(scenario, tmp_path)[0], states=2)
    assert found.surrogates.excess.is_significant == bool(spikes)
    assert not found.surrogates.without_spikes.is_significant and not found.has_states
    write_states(tmp_path, found)
    top = (tmp_path / "report.html").read_text().split("</section>")[0]
    assert "show no brain states beyond stationary noise, so the tests" in top
    if spikes:
        assert "spikes may account for it" in top and "larger in people who moved more" in top
        assert "does not show that the brain changes state" in top
    else:
        assert "do not vary significantly more than stationary noise" in top


def test_a_state_of_one_scanner_is_named(switching, tmp_path):
    def change(series, tr):
        """At one site, every region follows one signal for a third of the scan."""
        series[: 70 * (tr == 2)] += 4 * np.random.default_rng(0).standard_normal(
            (70 * (tr == 2), 1)
        )
        return series

    scenario = Scenario(sites=3, people_per_site=12, regions=12, states=1)
    cohort, _ = switching.switching_cohort(scenario, tmp_path, change)
    found, _ = switching.find_states(cohort, states=2, permutations=20)
    assert found.states[1].sites == 1 and found.states[1].between_sites > 0.9
    assert any("State 2 may belong to a scanner" in each for each in found.warnings)


def test_the_elbow_is_not_where_a_later_fit_merely_fails_to_gain():
    assert np.argmax(elbows([0.15, 0.27, 0.29, 0.31, 0.31, 0.33, 0.35, 0.35])) == 1


def test_the_elbow_is_not_at_a_step_among_small_gains():
    gains = [0.074, 0.051, 0.044, 0.019, 0.015, 0.005, 0.005, 0.005]
    assert np.argmax(elbows(np.cumsum(gains))) == 2
