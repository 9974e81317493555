"""The model from sums, against statsmodels and PyMARE on the pooled people."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pymare import Dataset
from pymare.estimators import DerSimonianLaird
from scipy import stats

from feddose.stats import requests, robust
from feddose.stats.families.network_pairs import NetworkPairs

FORMULA = "diagnosis*sex + age + age^2 + hand + mean_fd"
TERMS = ["diagnosis", "sex", "age", "age^2", "hand[L]", "hand[R]", "mean_fd", "diagnosis:sex"]
ENDS = np.triu_indices(12, 1)
NETWORKS = tuple(np.arange(12) // 3)


@pytest.fixture(scope="module")
def study(draw):
    """With missing values, empty regions, a region that one site lacks, and unequal noise."""
    rng = np.random.default_rng(0)
    table = draw.people([60, 45, 50, 40, 55], rng)
    table["hand"] = rng.choice(["A", "L", "R"], len(table))
    table.loc[rng.choice(len(table), 12), "mean_fd"] = np.nan
    edges = draw.edges(len(table), rng) * (1 + table["diagnosis"].to_numpy())[:, None, None]
    edges[:, 0] += 0.1 * (table["diagnosis"] * (table["site"] == "site0")).to_numpy()[:, None]
    present = (rng.random((len(table), 12)) > 0.04) | (np.arange(12) > 7)
    present[table["site"] == "site3", 0] = False
    z = np.where(present[:, ENDS[0]] & present[:, ENDS[1]], edges[:, 0], np.nan)
    return table, edges, present, z.astype(np.float32).astype(float)


def design_of(table):
    table = table.dropna()
    parts = {name: table[name] for name in ("diagnosis", "age", "mean_fd")}
    parts |= {"sex": table["sex"] == "F", **{f"hand[{h}]": table["hand"] == h for h in "LR"}}
    x = pd.DataFrame(parts, dtype=float)
    x -= x.mean()
    x["age^2"], x["diagnosis:sex"] = x["age"] ** 2, x["diagnosis"] * x["sex"]
    return x[TERMS]


def pooled(table, y, keep=True):
    x = design_of(table)
    x = x[(np.isfinite(y) & keep)[x.index]]
    x = x.join(pd.get_dummies(table.loc[x.index, "site"], dtype=float))
    return sm.OLS(y[x.index], x).fit(cov_type="HC3")


def of_terms(fit, column, at):
    return fit.columns[column][[*map(fit.tests.index, TERMS)], at]


@pytest.fixture(scope="module")
def fit(study, draw, fitted):
    return fitted(draw.cohort(*study[:3]), FORMULA, heterogeneity=True)


def test_estimates_and_errors_are_those_of_hc3_on_each_edges_own_people(study, fit):
    table, *_, z = study
    for edge in range(0, 66, 2):
        expected = pooled(table, z[:, edge])
        assert fit.people[edge] == expected.nobs
        for column, values in {"estimate": expected.params, "standard_error": expected.bse}.items():
            gaps = (of_terms(fit, column, edge) - values[TERMS]) / expected.bse[TERMS]
            assert np.abs(gaps).max() < 1e-4
        d = expected.params["diagnosis"] / np.sqrt(expected.scale)
        assert of_terms(fit, "effect", edge)[0] == pytest.approx(d, abs=1e-6)


def test_the_freedom_is_a_close_lower_bound_on_bell_and_mccaffreys(study, fit):
    x = pooled(study[0], study[3][:, 1]).model.exog
    weights = np.linalg.pinv(x)
    remainder = np.eye(len(x)) - x @ weights
    for own, found in zip(weights, of_terms(fit, "freedom", 1), strict=False):
        g = remainder * own / np.sqrt(remainder.diagonal())
        exact = np.trace(g.T @ g) ** 2 / np.square(g.T @ g).sum()
        assert 0.85 * exact < found <= exact


def test_p_values_and_intervals_are_students(fit):
    estimate, error, freedom = (
        of_terms(fit, k, 3) for k in ("estimate", "standard_error", "freedom")
    )
    p_values = 2 * stats.t.sf(np.abs(estimate / error), freedom)
    np.testing.assert_allclose(of_terms(fit, "p_value", 3), p_values)
    np.testing.assert_allclose(
        of_terms(fit, "high", 3) - estimate, stats.t.isf(0.025, freedom) * error, 1e-4
    )


def test_a_factor_gets_one_wald_test(study, fit):
    wald = pooled(study[0], study[3][:, 65]).wald_test(np.eye(13)[4:6], scalar=True).statistic
    at = fit.tests.index("hand")
    freedom = fit.columns["freedom"][at, 65]
    assert fit.columns["statistic"][at, 65] == pytest.approx(
        wald * (freedom - 1) / (2 * freedom), 1e-4
    )
    assert np.isnan(fit.columns["estimate"][at]).all()


def test_heterogeneity_is_pymares(study, draw, fitted):
    table, *_, z = study
    fit, varying = fitted(draw.cohort(*study[:3]), FORMULA, heterogeneity=True), 0
    for edge in 0, 20, 65:
        sites = table["site"][np.isfinite(z[:, edge])].unique()
        own = [pooled(table, z[:, edge], (table["site"] == site).to_numpy()) for site in sites]
        y, v = (np.array([getattr(each, k)[TERMS] for each in own]) for k in ("params", "bse"))
        for at in range(len(TERMS)):
            meta = DerSimonianLaird(small_sample_correction="wald")
            meta = meta.fit_dataset(Dataset(y[:, at], v[:, at] ** 2)).summary()
            spread, mean = meta.get_heterogeneity_stats(), meta.get_fe_stats()
            expected = {
                "sites": len(sites),
                "cochran_q": spread["Q"].item(),
                "i_squared": spread["I^2"].item() / 100,
                "tau_squared": meta.tau2.item(),
                "random_estimate": mean["est"].item(),
                "random_standard_error": mean["se"].item(),
            }
            varying += expected["i_squared"] > 0
            for name, value in expected.items():
                assert of_terms(fit, name, edge)[at] == pytest.approx(value, rel=2e-3, abs=1e-9)
    assert varying > 3


def test_a_site_states_its_own_fit_and_the_others(study, draw, fitted):
    table, *_, z = study
    rows = fitted(draw.cohort(*study[:3]), FORMULA, site_estimates=True).by_site["site1"]
    here = (table["site"] == "site1").to_numpy()
    own, others = pooled(table, z[:, 7], here), pooled(table, z[:, 7], ~here)
    found = [rows[name][0, 7] for name in ("estimate", "standard_error", "without_site")]
    expected = [each["diagnosis"] for each in (own.params, own.bse, others.params)]
    np.testing.assert_allclose(found, expected, 1e-4)


def test_with_families_the_error_is_the_jackknife_over_them(study, draw, fitted):
    table, edges, present, z = study
    numbers = np.random.default_rng(1).integers(22, size=len(table))
    table = table.assign(family=table["site"] + numbers.astype(str))
    fit = fitted(draw.cohort(table, edges, present), FORMULA)
    for edge in 2, 65:
        whole = pooled(table, z[:, edge])
        x, y = whole.model.exog, whole.model.endog
        family = table.loc[whole.model.data.row_labels, "family"].to_numpy()
        changes = [
            np.linalg.lstsq(x[family != f], y[family != f])[0] - whole.params for f in set(family)
        ]
        expected = np.sqrt(np.square(changes).sum(axis=0))[: len(TERMS)]
        np.testing.assert_allclose(of_terms(fit, "standard_error", edge), expected, 1e-4)


def test_a_pairs_strength_is_the_mean_of_the_edges_that_a_person_has(study, draw, fitted):
    table, *_, z = study
    pairs = NetworkPairs(measure="correlation", networks=NETWORKS, dynamic=True)
    fit = fitted(draw.cohort(*study[:3]), FORMULA, pairs)
    a_with_b = np.nanmean(z[:, (ENDS[0] < 3) & (ENDS[1] // 3 == 1)], axis=1)
    np.testing.assert_allclose(
        of_terms(fit, "estimate", 1), pooled(table, a_with_b).params[TERMS], 1e-4
    )


def test_blocks_chunks_and_batches_change_nothing(study, draw, fitted, monkeypatch):
    cohort = draw.cohort(*study[:3])
    pairs = NetworkPairs(measure="logarithm", networks=NETWORKS, dynamic=True)
    whole = fitted(cohort, FORMULA, pairs, resamples=9, heterogeneity=True)
    monkeypatch.setattr(requests, "_NUMBERS_PER_MESSAGE", 1900)
    monkeypatch.setattr(robust, "_NUMBERS_PER_CHUNK", 300)
    monkeypatch.setattr(robust, "_NUMBERS_PER_TILE", 1)
    for name, values in fitted(
        cohort, FORMULA, pairs, resamples=9, heterogeneity=True
    ).table.items():
        np.testing.assert_allclose(values, whole.table[name], 1e-5, 1e-9, err_msg=name)


@pytest.mark.parametrize(("factor", "shift"), [(1e25, 0), (1e-13, 0), (1, 1e9), (1e-9, 1)])
def test_a_columns_units_change_only_its_estimate(study, draw, fitted, fit, factor, shift):
    table = study[0].assign(size=study[0]["age"] * factor + shift)
    other = fitted(draw.cohort(table, *study[1:3]), FORMULA.replace("age", "size"))
    for name in "p_value", "effect":
        np.testing.assert_allclose(other.columns[name], fit.columns[name], 1e-3)
    np.testing.assert_allclose(
        other.columns["estimate"][2] * factor, fit.columns["estimate"][2], 1e-3
    )


def test_a_term_that_one_person_carries_has_no_estimate_and_spoils_no_other(study, draw, fitted):
    table, edges, *_ = study
    table = table.assign(odd=(table.index == 3).astype(int))
    fit = fitted(draw.cohort(table, edges), "odd + age", resamples=19)
    without = fitted(draw.cohort(table.drop(3), np.delete(edges, 3, 0)), "age")
    assert np.isfinite(fit.columns["estimate"][1]).all()
    for name in "estimate", "standard_error", "p_value", "p_corrected":
        assert np.isnan(fit.table[name][0]).all()
    np.testing.assert_allclose(fit.columns["p_value"][1], without.columns["p_value"][0], 1e-3)


def test_the_terms_that_are_not_tested_are_still_adjusted_for(study, draw, fitted, fit):
    some = fitted(draw.cohort(*study[:3]), FORMULA, tested=("hand", "diagnosis"), resamples=9)
    assert some.tests == ("diagnosis", "hand", "hand[L]", "hand[R]")
    for name in "estimate", "standard_error", "p_value":
        expected = fit.columns[name][[*map(fit.tests.index, some.tests)]]
        np.testing.assert_allclose(some.columns[name], expected)
