"""A consortium fits everybody, and withholds the estimates that rest on a few of them."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.formula.api as smf

from feddose.federation.request import Withheld
from feddose.stats import requests
from feddose.stats.fit import DOMINATED
from feddose.stats.requests import AskSiteEstimates

PLACE = np.arange(60)


@pytest.fixture
def fit(draw, fitted):
    """Of two sites of 30 people, with these columns. It returns the table and the edges too."""

    def of(formula, *, minimum=5, present=None, asked=None, **columns):
        rng = np.random.default_rng(0)
        table, edges = draw.people([30, 30], rng).assign(**columns), draw.edges(60, rng)
        cohort = replace(draw.cohort(table, edges, present), minimum_group=minimum)
        return fitted(cohort, formula, deployed=True, **asked or {}), table, edges

    return of


def estimated(found):
    known = np.isfinite([*found.columns.values()]).any(axis=(0, 2))
    return {name for name, has_any in zip(found.tests, known, strict=True) if has_any}


def test_a_missing_value_and_a_level_of_one_cost_no_other_person(fit):
    hand = np.where(PLACE == 0, "X", np.where(PLACE % 3, "A", "L"))
    found, table, edges = fit("age + hand", age=np.where(PLACE == 7, np.nan, PLACE % 17), hand=hand)
    pooled = smf.ols("y ~ age + hand + site", table.assign(y=edges[:, 0, 0])).fit().params
    ours = dict(zip(found.tests, found.columns["estimate"][:, 0], strict=True))
    assert [ours["age"], ours["hand[L]"]] == pytest.approx(pooled[["age", "hand[T.L]"]], rel=1e-4)
    assert (found.people == 59).all() and set(found.withheld) == {"hand[X]"}


@pytest.mark.parametrize(
    ("formula", "columns", "left"),
    [
        (
            "hand",
            {"hand": np.where(PLACE < 4, "X", np.where(PLACE % 2, "L", "R"))},
            {"hand", "hand[R]"},
        ),
        (
            "hand",
            {"hand": np.where(PLACE < 4, "A", np.where(PLACE % 2, "L", "R"))},
            {"hand", "hand[R]"},
        ),
        ("dose + age", {"dose": np.where(PLACE < 4, 5 + PLACE / 10, 0)}, {"age"}),
        # Within sites, only four women are compared with any man.
        ("sex + age", {"sex": np.where((PLACE < 4) | (PLACE >= 30), "F", "M")}, {"age"}),
        (
            "diagnosis*sex",
            {"diagnosis": PLACE % 2, "sex": np.where((PLACE < 8) | (PLACE % 4 == 1), "F", "M")},
            {"diagnosis", "sex"},
        ),
        ("mean_fd + age", {"mean_fd": np.where(PLACE == 0, 9, 0.1 + PLACE / 1000)}, {"age"}),
        (
            "diagnosis + ill + age",
            {"diagnosis": PLACE % 2, "ill": np.where(PLACE < 3, 1, PLACE % 2)},
            {"age"},
        ),
    ],
)
def test_an_estimate_of_a_few_people_is_withheld_with_a_reason(fit, formula, columns, left):
    found, unprotected = fit(formula, **columns)[0], fit(formula, minimum=1, **columns)[0]
    assert estimated(found) == left and set(found.withheld) == set(found.tests) - left
    assert estimated(unprotected) == set(found.tests)
    assert set(unprotected.withheld.values()) <= {DOMINATED}


def test_five_people_over_two_sites_are_enough(fit):
    assert not fit("hand", hand=np.where(np.isin(PLACE, [0, 1, 2, 30, 31]), "X", "R"))[0].withheld


def test_an_edge_is_fitted_on_all_who_have_it_unless_they_are_few(fit):
    present = np.ones((60, 12), bool)
    present[3, 0] = present[4:, 11] = False
    found, last = fit("age", present=present)[0], np.triu_indices(12, 1)[1] == 11
    assert found.people[~last].tolist() == [59] * 10 + [60] * 45
    assert not found.people[last].any() and np.isnan(found.columns["estimate"][0, last]).all()


def test_a_sites_few_women_follow_neither_from_its_row_nor_from_the_others(fit):
    sex = np.where((PLACE < 3) | (PLACE > 45), "F", "M")
    found = fit("sex + age", asked={"site_estimates": True}, sex=sex)[0]
    assert not found.withheld and len(found.by_site) == 2
    for values in (values for own in found.by_site.values() for values in own.values()):
        assert np.isnan(values[0]).all() and np.isfinite(values[1]).all()


def test_a_site_without_the_level_does_not_cover_for_one_with_a_few(draw, fitted):
    rng, place = np.random.default_rng(0), np.arange(90)
    hand = np.where((place < 12) | (place > 86), "X", np.where(place % 3, "A", "L"))
    table = draw.people([30, 30, 30], rng).assign(hand=hand)
    table.loc[30:59, "hand"] = np.resize(["A"] * 6 + ["L"] * 24, 30)
    cohort = replace(draw.cohort(table, draw.edges(90, rng)), minimum_group=5)
    found = fitted(cohort, "hand + age", deployed=True, site_estimates=True)
    assert not found.withheld and len(found.by_site) == 3
    for own in found.by_site.values():
        assert np.isnan(own["estimate"][found.tests.index("hand[X]")]).all()
        assert np.isfinite(own["estimate"][found.tests.index("age")]).all()


def test_a_site_that_keeps_its_own_results_does_not_follow_from_the_others(fit, monkeypatch):
    answer = AskSiteEstimates.answer

    def of_the_second_site(request, site, memory):
        return answer(request, site, memory) if site.name == second else Withheld()

    sex = np.where((PLACE < 3) | (PLACE > 45), "F", "M")
    second = fit("age")[1].site.iloc[-1]
    monkeypatch.setattr(AskSiteEstimates, "answer", of_the_second_site)
    (own,) = fit("sex + age", asked={"site_estimates": True}, sex=sex)[0].by_site.values()
    for values in own.values():
        assert np.isnan(values[0]).all() and np.isfinite(values[1]).all()


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_site_that_one_person_dominates_does_not_follow_from_the_others(
    draw, fitted, monkeypatch, is_silent
):
    """The first site's doses are alike but for one. It states its estimates, or keeps them."""
    answer, rng = AskSiteEstimates.answer, np.random.default_rng(0)
    table = draw.people([30, 30, 40, 50], rng).assign(dose=rng.normal(size=150))
    table.loc[:29, "dose"] = [3, *rng.normal(0, 0.3, 29)]
    cohort = draw.cohort(table, draw.edges(150, rng))

    def unless_silent(request, site, memory):
        return Withheld() if is_silent and site.name == "site0" else answer(request, site, memory)

    def given(minimum, term, column="estimate"):
        fit = fitted(replace(cohort, minimum_group=minimum), "dose + age", site_estimates=True)
        assert not fit.withheld
        at = fit.tests.index(term)
        return {
            site for site, stated in fit.by_site.items() if np.isfinite(stated[column][at]).any()
        }

    monkeypatch.setattr(AskSiteEstimates, "answer", unless_silent)
    stating = {f"site{at}" for at in range(is_silent, 4)}
    assert given(5, "dose") == given(5, "dose", "without_site") == {"site2", "site3"}
    assert given(5, "age") == given(1, "dose") == stating


def test_a_site_counts_its_people_once_for_all_the_blocks(fit, monkeypatch):
    answer, sizes = AskSiteEstimates.answer, []

    def counted(request, site, memory):
        sizes.append((reply := answer(request, site, memory)).support.size)
        return reply

    asked = {
        "asked": {"site_estimates": True},
        "sex": np.where((PLACE < 3) | (PLACE > 45), "F", "M"),
    }
    whole = fit("sex + age", **asked)[0].by_site
    monkeypatch.setattr(AskSiteEstimates, "answer", counted)
    monkeypatch.setattr(requests, "_NUMBERS_PER_MESSAGE", 400)
    for site, stated in fit("sex + age", **asked)[0].by_site.items():
        np.testing.assert_allclose(stated["estimate"], whole[site]["estimate"], 1e-6)
    assert len(sizes) == 6 and np.count_nonzero(sizes) == 2
