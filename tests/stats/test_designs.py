"""Scanners, visits, splines, rare levels and weights, against statsmodels on the pooled rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf

from feddose.cohort.splits import Split
from feddose.federation.simulation import simulate_consortium
from feddose.stats.centring import centre
from feddose.stats.estimability import BY_RANGES, BY_SCANNERS
from feddose.stats.families.edges import Edges
from feddose.stats.families.network_pairs import NetworkPairs
from feddose.stats.fit import DOMINATED
from feddose.stats.formula import Formula
from feddose.stats.least_squares import solve
from feddose.stats.robust import Sample, sandwich

ENDS = np.triu_indices(12, 1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def number(fit, column, term, edge=0):
    return fit.table[column][fit.tests.index(term), edge]


def jackknife(formula, table, clusters):
    """statsmodels' estimates, and their errors from leaving out each cluster in turn (CRV3)."""
    whole = smf.ols(formula, table).fit()
    x, y, cluster = whole.model.exog, whole.model.endog, table.loc[whole.resid.index, clusters]
    changes = [
        np.linalg.lstsq(x[cluster != c], y[cluster != c])[0] - whole.params for c in set(cluster)
    ]
    return whole.params, pd.Series(np.sqrt(np.square(changes).sum(axis=0)), whole.params.index)


def assert_equal(fit, terms, estimates, errors, edge=0):
    for ours, theirs in terms.items():
        found = [number(fit, column, ours, edge) for column in ("estimate", "standard_error")]
        np.testing.assert_allclose(
            found, [estimates[theirs], errors[theirs]], 0, 1e-3 * errors[theirs]
        )


def design_of(cohort, formula):
    with simulate_consortium(cohort) as simulation:
        coordinator = simulation.federation.coordinator("model", Split(seed=0))
        return centre(coordinator, Formula.parse(formula), Edges(measure="correlation")).design


@pytest.mark.parametrize(
    ("column", "values"), [("scanner_vendor", ["GE", "Philips"]), ("field_strength", [1.5, 3])]
)
def test_each_scanner_of_a_site_has_its_own_intercept(draw, fitted, rng, column, values):
    table = draw.people([40, 40, 30], rng)
    second = (rng.random(110) < 0.2 + 0.6 * table["diagnosis"]) & (table["site"] != "site2")
    table[column] = np.where(second, *values)
    edges = draw.edges(110, rng) + second.to_numpy()[:, None, None]
    present = (rng.random((110, 12)) > 0.1) | (np.arange(12) > 0)
    fit = fitted(draw.cohort(table, edges, present), "diagnosis + age")
    table = table.assign(y=edges[:, 0, 0], batch=table["site"] + second.astype(str))[present[:, 0]]
    pooled = smf.ols("y ~ diagnosis + age + batch", table).fit(cov_type="HC3")
    assert_equal(fit, {"diagnosis": "diagnosis", "age": "age"}, pooled.params, pooled.bse)
    assert not (fit.table["p_corrected"] <= 0.05).any()


def test_a_term_that_the_scanners_absorb_is_withheld_unless_it_is_the_scanner(draw, fitted, rng):
    table = draw.people([30, 30], rng)
    table["scanner_vendor"] = np.where(table["diagnosis"], "GE", "Siemens")
    table["field_strength"] = np.where(table["diagnosis"], 1.5, 3)
    cohort = draw.cohort(table, draw.edges(60, rng))
    fit = fitted(cohort, "diagnosis + age")
    assert fit.withheld == {"diagnosis": BY_SCANNERS}
    assert np.isnan(fit.table["p_value"][0]).all() and np.isfinite(fit.table["p_value"][1]).all()
    assert np.isfinite(fitted(cohort, "scanner_vendor").table["p_value"]).all()


@pytest.fixture
def visits(draw, rng):
    """Some people change scanners, some are relatives, and some visits lack a region or a score."""
    table = draw.visits(draw.people([30, 35], rng), rng)
    table["scanner_vendor"] = rng.choice(["GE", "Siemens"], len(table))
    table["family"] = table["site"] + (table["family"].astype(int) // 2).astype(str)
    table["score"] = np.where(rng.random(len(table)) < 0.1, np.nan, rng.normal(size=len(table)))
    person = pd.factorize(table["participant_id"])[0]
    edges = draw.edges(len(table), rng) + draw.edges(65, rng)[person]
    present = (rng.random((len(table), 12)) > 0.2) | (np.arange(12) > 0)
    cohort = draw.cohort(table, edges, present)
    table["y"] = np.where(present[:, 0], edges[:, 0, 0], np.nan)
    return table.assign(batch=table["site"] + table["scanner_vendor"]), cohort


def test_each_visit_is_a_row_and_errors_are_clustered(visits, fitted):
    table, cohort = visits
    fit = fitted(cohort, "age + diagnosis + C(visit)")
    expected = jackknife("y ~ age + diagnosis + C(visit) + batch", table, "family")
    terms = {"age": "age", "diagnosis": "diagnosis", "visit[2]": "C(visit)[T.2]"}
    assert_equal(fit, terms, *expected)
    assert (
        fit.people[0] == table.dropna(subset="y")["participant_id"].nunique() < fit.people[-1] == 65
    )


def test_within_and_between_are_a_persons_changes_and_their_mean(visits, fitted):
    table, cohort = visits
    fit = fitted(cohort, "within(log(age)) + between(log(age)) + score")
    table = table.dropna(subset="score").assign(x=np.log(table["age"]))
    table["mean"] = table.groupby("participant_id")["x"].transform("mean")
    expected = jackknife("y ~ I(x - mean) + mean + score + batch", table, "family")
    assert_equal(fit, {"within(log(age))": "I(x - mean)", "between(log(age))": "mean"}, *expected)


def test_visits_are_rows_at_every_site_once_a_column_changes_at_any(draw, fitted, rng):
    table = draw.visits(draw.people([30, 30], rng), rng)
    table["dose"] = table["family"].astype(int) % 7 + table["visit"] * (table["site"] == "site0")
    table["y"] = (edges := draw.edges(len(table), rng))[:, 0, 0]
    cohort = draw.cohort(table, edges)
    assert_equal(
        fitted(cohort, "dose"), {"dose": "dose"}, *jackknife("y ~ dose + site", table, "family")
    )
    means = table.groupby(["site", "family"], as_index=False)[["y", "diagnosis"]].mean()
    pooled = smf.ols("y ~ diagnosis + site", means).fit(cov_type="HC3")
    assert_equal(fitted(cohort, "diagnosis"), {"diagnosis": "diagnosis"}, pooled.params, pooled.bse)


def test_a_change_that_goes_with_a_new_scanner_is_withheld(draw, fitted, rng):
    table = draw.visits(draw.people([60], rng), rng, most=2)
    table["scanner_vendor"] = np.where(table["visit"], "GE", "Siemens")
    fit = fitted(draw.cohort(table, draw.edges(len(table), rng)), "within(age) + between(age)")
    assert "between(age)" not in fit.withheld
    table["months"] = table["visit"] * rng.normal(12, 1, len(table))
    fit = fitted(draw.cohort(table, draw.edges(len(table), rng)), "months + sex")
    assert fit.withheld == {"months": BY_SCANNERS}


def test_a_few_people_are_few_however_many_visits_they_have(draw, fitted, rng):
    table = draw.people([40], rng).assign(
        marked=np.arange(40) < 3, participant_id=lambda t: t["family"]
    )
    table = pd.concat([table.assign(age=table["age"] + years) for years in range(3)])
    assert set(fitted(draw.cohort(table, draw.edges(120, rng)), "marked + age").withheld) == {
        "marked"
    }


@pytest.mark.parametrize("spline", ["spline(age)", "spline(age, 10, 15, 20, 25, 35)"])
def test_a_spline_is_natural_and_cubic_with_one_test(draw, fitted, rng, spline):
    table, edges = draw.people([70, 60], rng), draw.edges(130, rng)
    cohort = draw.cohort(table, edges)
    fit = fitted(cohort, f"{spline} + diagnosis")
    low, *inner, high = design_of(cohort, spline).formula.knots_of("spline(age)")
    basis = patsy.cr(table["age"], knots=inner, lower_bound=low, upper_bound=high)
    table = table.join(basis.iloc[:, 1:].add_prefix("b")).assign(y=edges[:, 0, 0])
    curve = [name for name in table if name.startswith("b")]
    pooled = smf.ols(f"y ~ {' + '.join(curve)} + diagnosis + site", table).fit(cov_type="HC3")
    assert fit.tests == ("spline(age)", "diagnosis") and len(curve) == len(inner) + 1
    assert_equal(fit, {"diagnosis": "diagnosis"}, pooled.params, pooled.bse)
    df, wald = number(fit, "freedom", "spline(age)"), pooled.f_test(curve).statistic
    assert number(fit, "statistic", "spline(age)") == pytest.approx(
        wald * (df - len(inner)) / df, 1e-3
    )


def test_knots_follow_a_skewed_column_and_are_nobodys_value(draw, rng):
    table = draw.people([300, 300], rng).assign(age=6 + rng.gamma(2, 5, 600))
    knots = design_of(draw.cohort(table, draw.edges(600, rng)), "spline(age)").formula.knots
    shares = [(table["age"] < knot).mean() for knot in knots["spline(age)"]]
    np.testing.assert_allclose(shares, [0.05, 0.35, 0.65, 0.95], atol=0.04)


@pytest.mark.parametrize(
    ("ranges", "withheld"),
    [
        ([(6, 17), (25, 40), (60, 80)], {"spline(age)": BY_RANGES}),
        ([(6, 25), (20, 55), (50, 85)], {}),
    ],
)
def test_a_spline_needs_sites_that_overlap(draw, fitted, rng, ranges, withheld):
    table = draw.people([50] * 3, rng)
    table["age"] = np.concatenate([rng.uniform(*ends, 50) for ends in ranges])
    assert (
        fitted(draw.cohort(table, draw.edges(150, rng)), "spline(age) + sex").withheld == withheld
    )


@pytest.mark.parametrize("rare", [1, 2, 6])
@pytest.mark.parametrize("levels", [None, {"stage": ["Advanced", "Early", "Mild", "Absent"]}])
def test_a_rare_level_is_no_reference_and_spoils_no_joint_test(draw, fitted, rng, rare, levels):
    table = draw.people([60, 60], rng)
    table["stage"] = rng.permutation(["Advanced"] * rare + ["Early"] * 70 + ["Mild"] * (50 - rare))
    edges = draw.edges(120, rng) + 0.6 * (table["stage"] != "Early").to_numpy()[:, None, None]
    fit = fitted(draw.cohort(table, edges), "stage + age", levels=levels, resamples=99)
    contrasts = dict(zip(fit.tests, fit.contrasts, strict=True))
    assert contrasts["stage"] == contrasts["stage[Mild]"] == "Mild - Early"
    assert number(fit, "p_value", "stage") < 1e-20 and number(fit, "p_corrected", "stage") == 0.01
    assert ("stage[Advanced]" in fit.withheld) == (rare < 5)


def test_a_number_has_one_effect_however_its_two_values_are_coded(draw, fitted, rng):
    table, edges = draw.people([30, 30], rng), draw.edges(60, rng)
    marked = rng.random(60) < 0.3
    fits = [
        fitted(draw.cohort(table.assign(x=low + gap * marked), edges), "x")
        for low, gap in [(0, 1), (5, 1), (-0.1, 0.3)]
    ]
    for other in fits[1:]:
        np.testing.assert_allclose(other.table["effect"], fits[0].table["effect"], 1e-5)
    np.testing.assert_allclose(0.3 * fits[2].table["estimate"], fits[0].table["estimate"], 1e-5)


def test_each_sites_offset_changes_no_slope(draw, fitted, rng):
    table, edges = draw.people([20] * 3, rng).assign(x=rng.normal(size=60)), draw.edges(60, rng)
    plain = fitted(draw.cohort(table, edges), "x + age")
    table["x"] += np.repeat([0, 1e4, 2e5], 20)
    shifted = fitted(draw.cohort(table, edges), "x + age")
    for name in "estimate", "standard_error", "p_value":
        np.testing.assert_allclose(shifted.table[name], plain.table[name], 1e-4)


def test_a_slope_that_an_outlier_carries_has_no_p_value(draw, fitted, rng):
    table = draw.people([100, 100], rng)
    table.loc[5, "mean_fd"] = 1.1
    fit = fitted(draw.cohort(table, draw.edges(200, rng)), "mean_fd + age", resamples=19)
    assert fit.withheld == {"mean_fd": DOMINATED} and 2 < number(fit, "freedom", "mean_fd") < 5
    assert np.isfinite(fit.table["low"]).all() and np.isfinite(fit.table["p_corrected"][1]).all()
    for name in "p_value", "p_corrected", "q_value":
        assert np.isnan(fit.table[name][0]).all()


def test_each_measure_is_corrected_as_a_family_of_its_own(draw, fitted, rng):
    cohort = draw.cohort(draw.people([40, 40], rng), draw.edges(80, rng))
    pairs = NetworkPairs(measure="correlation", networks=tuple(np.arange(12) // 3), dynamic=True)
    both = fitted(cohort, "diagnosis", pairs, resamples=199).table
    alone = fitted(cohort, "diagnosis", pairs.model_copy(update={"dynamic": False}), resamples=199)
    for name in "p_corrected", "q_value":
        np.testing.assert_allclose(both[name][:, :10], alone.table[name], 1e-6)


def test_near_identical_scans_are_one_cluster_though_no_family_is_named(draw, fitted, rng):
    table, edges = draw.people([30], rng), draw.edges(30, rng)
    once = fitted(draw.cohort(table, edges), "age")
    twice = draw.cohort(pd.concat([table, table]), np.vstack([edges, edges]))
    unnamed = (
        replace(p, participant=replace(p.participant, family=None)) for p in twice.people.members
    )
    twice = replace(twice, people=replace(twice.people, members=tuple(unnamed)))
    errors = fitted(twice, "age").table["standard_error"]
    np.testing.assert_allclose(errors, once.table["standard_error"], 1e-4)


def test_weights_give_weighted_least_squares(rng):
    x, y, weights = rng.normal(size=(40, 2)), rng.normal(size=(40, 2)), rng.gamma(2, 0.5, (40, 2))
    y[:4, 1], batch = np.nan, np.arange(40) % 3
    sample = Sample(x, y.__getitem__, 2, [[at] for at in range(40)], batch, weights=weights)
    slopes = solve(sample.products).slopes
    (variances,), _ = sandwich(sample, slopes, [[0]])
    for at in range(2):
        table = pd.DataFrame({"y": y[:, at], "a": x[:, 0], "b": x[:, 1], "batch": batch})
        table = table.assign(w=weights[:, at]).dropna()
        pooled = smf.wls("y ~ a + b + C(batch)", table, weights=table["w"]).fit(cov_type="HC3")
        found = slopes.estimates[0, at], variances[0, 0, at] ** 0.5
        np.testing.assert_allclose(found, [pooled.params["a"], pooled.bse["a"]], 1e-4)
    assert sample.people.tolist() == [40, 36]
