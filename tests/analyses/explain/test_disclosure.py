"""What a site sends, and which effects may be written."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from feddose.analyses.explain.design import EDGES, GAP, ComparedPairs, Subgroup, formula_of
from feddose.analyses.explain.options import ExplainOptions
from feddose.analyses.explain.sites import AskConsistency, AskSiteFindings, SiteRow, pooled_fields
from feddose.analyses.explain.task import Explain
from feddose.analyses.task import Scope
from feddose.cohort.splits import Split
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import UnfitError, arrays_in
from feddose.federation.request import Withheld
from feddose.federation.simulation import Site, simulate_consortium
from feddose.federation.state import Address, Memory, MemoryStore
from feddose.stats.centring import AskMeans
from feddose.stats.formula import Formula
from feddose.stats.requests import AskProducts, about
from feddose.study.limits import MEGABYTE, MOST_NETWORKS

AT = Address(run="", method="explain", split=Split(seed=0))


def some_ages(site, label, rng):
    return {"age": rng.uniform(7, 24) if rng.random() < 0.95 else None}


def asking(kind, run, **fields):
    """It has no model, so a site that does not withhold its findings fails."""
    return kind.model_construct(**pooled_fields(run.comparison, run.tests), **fields)


def test_a_small_class_is_in_the_total_but_its_site_states_no_effect_of_its_own(drawn, tested):
    cohort = drawn([(4, 30), (10, 10)])
    assert (run := tested(cohort)).table["people"][0] == 54
    assert Site(cohort.sites()[0]).handle(asking(AskSiteFindings, run)) == Withheld()
    with pytest.raises(TooFewPeopleError, match="withheld"):
        tested(drawn([(4, 30)]))


@pytest.mark.parametrize(
    "first",
    [[50, *range(19)], [*range(8)], [0] * 8 + [1] * 4 + [2] * 8],
    ids=["one dominates", "four on each side", "stated"],
)
def test_a_site_states_no_effect_of_a_number_that_rests_on_a_few(drawn, tested, first):
    values = iter([*first, *range(0, 120, 2)])
    cohort = drawn([(len(first), 0), (60, 0)], facts=lambda *_: {"outcome": float(next(values))})
    site, asked = Site(cohort.sites()[0]), asking(AskSiteFindings, tested(cohort))
    if first[-1] == 2:
        with pytest.raises(AttributeError, match="model"):
            site.handle(asked)
    else:
        assert site.handle(asked) == Withheld()


def test_a_site_gives_no_effect_of_a_pair_or_an_edge_that_a_few_of_its_cases_have(drawn, tested):
    def absent(person):
        return [0, 1, 2] * (person.site == "s0" and person.participant_id < "0-008")

    cohort = drawn([(10, 10)] * 2, absent=absent)
    asked = asking(AskSiteFindings, tested(cohort))
    for site, lacks in zip(cohort.sites(), (True, False), strict=True):
        memory = Memory(MemoryStore(), AT)
        assert np.isnan(asked.edge_effects(site, memory)).sum() == 21 * lacks
        assert np.isnan(asked.sides(site, memory).effects[:6]).tolist() == [lacks] * 3 + [False] * 3


def test_an_edge_that_a_few_people_have_gets_no_effect(drawn, tested):
    having = "0-000", "0-001", "0-010", "0-011"
    cohort = drawn([(10, 10)], absent=lambda person: [0] * (person.participant_id not in having))
    for minimum in 1, 5:
        effects = tested(replace(cohort, minimum_group=minimum), edges=True).edges.effects
        assert (np.isnan(effects[:, :8]) == (minimum == 5)).all() and np.isfinite(
            effects[:, 8:]
        ).all()


def test_a_site_states_no_row_that_one_person_dominates_and_then_no_edge(drawn, tested):
    def asked_at_the_first_site(values, absent):
        values = iter([*values, *range(60)])
        cohort = drawn(
            [(20, 0), (60, 0)], facts=lambda *_: {"outcome": next(values)}, absent=absent
        )
        site, memory = cohort.sites()[0], Memory(MemoryStore(), AT)
        asked = asking(AskSiteFindings, tested(cohort))
        return (
            site,
            asked,
            {row.at % 6 for row in asked.rows(site, memory, asked.sides(site, memory))},
        )

    # The outlier lacks the first network, so its pairs' rows are of the others alone.
    outlier = [50, *range(19)], lambda person: [0, 1, 2] * (person.participant_id == "0-000")
    site, asked, pairs = asked_at_the_first_site(*outlier)
    assert pairs == {0, 1, 2} and Site(site).handle(asked) == Withheld()
    # Of the eight who have the first network, one stands far from the rest.
    values = [40, *np.linspace(19, 21, 7), *np.resize([0, 40], 12)]
    lacks = [f"0-{at:03d}" for at in range(8, 20)]
    few = values, lambda person: [0, 1, 2] * (person.participant_id in lacks)
    assert asked_at_the_first_site(*few)[2] == {3, 4, 5}


@pytest.mark.parametrize(
    "values",
    [[0.1, 0.3, *[0.2] * 8, 0.4, 0.6, *[0.2] * 8], [2, *np.linspace(0.1, 0.4, 19)]],
    ids=["few", "one dominates"],
)
def test_the_motion_of_a_few_people_is_not_described(drawn, tested, values):
    motion = iter(values)
    found = tested(drawn([(10, 10)], facts=lambda *_: {"mean_fd": next(motion)})).tests.motion
    assert found.effect is None and np.isnan(found.correlations).all()


def young_at(young):
    """Each number is of the cases, and of the controls, under 12 at one site."""
    seen = Counter()

    def facts(site, label, rng):
        seen[site, label] += 1
        is_young = seen[site, label] <= young[site]
        return {"age": rng.uniform(7, 11) if is_young else rng.uniform(20, 30)}

    return facts


@pytest.mark.parametrize("young", [(3, 3), (0, 3), (4, 0)])
def test_an_age_band_needs_its_people_over_all_the_sites(drawn, tested, young):
    run = tested(drawn([(12, 12), (12, 12)], facts=young_at(young)), edges=True)
    is_given = young == (3, 3)
    assert run.tests.withheld_bands == (() if is_given else ("under 12", "18 and over"))
    assert (0 in run.tests.bands) == (0 in run.edges.bands) == is_given
    assert run.tests.bands[0].people == 12 if is_given else not run.consistency.bands[0].any()


def test_a_withheld_age_band_does_not_follow_from_the_others(drawn, tested):
    def withheld(ages, scores=None):
        ages, scores = iter(ages), iter(scores or [None] * len(ages))
        facts = {"facts": lambda *_: {"age": next(ages), "outcome": next(scores)}}
        return tested(drawn([(30, 30)], **facts)).tests.withheld_bands

    assert withheld(([9] * 3 + [15] * 9 + [30] * 18) * 2) == ("under 12", "12 to under 18")
    # Two young cases are in no band, though they are in everybody's effect.
    assert withheld([9] * 2 + [15] * 10 + [30] * 18 + [15] * 10 + [30] * 20) == ("12 to under 18",)
    ages, scores = [9] * 12 + [15] * 16 + [30] * 32, np.resize([0.0, 10, 1, 9], 60).tolist()
    assert withheld(ages, scores) == ()
    scores[:12] = 20.0, *np.resize([4.4, 5.6, 4.5, 5.5], 11).tolist()
    assert withheld(ages, scores) == ("under 12", "12 to under 18")


def test_an_age_band_of_all_but_a_few_who_are_compared_is_withheld(drawn, tested):
    """The site of controls is in the fit, and hides nobody."""
    cohort = drawn([(12, 12), (0, 20)], facts=young_at((11, 0)))
    assert tested(cohort).tests.withheld_bands == ("under 12",)
    assert tested(replace(cohort, minimum_group=1)).tests.bands[0].people == 22


def test_an_effect_is_never_that_of_one_person(drawn, tested):
    def adjusted(unmedicated):
        cases = iter(range(15))

        def facts(site, label, rng):
            return {"columns": {"medicated": str(int(label and next(cases) >= unmedicated))}}

        return drawn([(15, 15)], facts=facts, analysis={"adjust_for": ["medicated"]})

    values = iter([500.0, *range(19)])
    for cohort in adjusted(1), drawn([(10, 10)], facts=lambda *_: {"outcome": next(values)}):
        with pytest.raises(TooFewPeopleError, match="one person would dominate"):
            tested(cohort)
    assert tested(replace(adjusted(1), minimum_group=1)).table["people"][0] == 30
    assert tested(adjusted(5)).table["people"][0] == 30


def test_the_secret_changes_the_resamples_and_nothing_else(drawn, compared):
    def fit(secret):
        with simulate_consortium(drawn([(10, 10)])) as simulation:
            simulation.sites["s0"] = Site(replace(simulation.sites["s0"].data, secret=secret))
            return compared(simulation.federation, 20).tests.everybody

    first, again, other = map(fit, "aab")
    np.testing.assert_array_equal(first.maxima, again.maxima)
    np.testing.assert_array_equal(first.columns["p_value"], other.columns["p_value"])
    assert not np.isclose(first.maxima[0, 0], other.maxima[0, 0]).any()


def test_replies_do_not_grow_with_the_people(drawn, tested):
    run = tested(cohort := drawn([(6, 6), (90, 90)], facts=some_ages))
    products = AskProducts(responses=EDGES, design=run.comparison.centred.design, block=0)
    for request in products, asking(AskConsistency, run, bands=(None,) * 3):
        small, large = (arrays_in(Site(data).handle(request)) for data in cohort.sites())
        assert [array.shape for _, array in small] == [array.shape for _, array in large]


def test_a_site_that_lacks_an_age_band_adds_zeros_and_so_is_not_told_apart(drawn, tested):
    run = tested(cohort := drawn([(12, 12), (12, 12)], facts=young_at((6, 0))))
    young = {"responses": EDGES.among(Subgroup(band=0)), "design": run.comparison.centred.design}
    replies = [Site(data).handle(AskProducts(**young, block=0)) for data in cohort.sites()]
    assert [any(array.any() for _, array in each) for each in replies] == [True, False]
    assert type(replies[0]) is type(replies[1])


def test_a_sites_rows_of_the_most_networks_leave_room_in_a_reply_of_a_megabyte():
    row = SiteRow(**dict.fromkeys(SiteRow.model_fields, -0.0001234) | {"at": 3279, "people": 9999})
    rows = 3 * MOST_NETWORKS * (MOST_NETWORKS + 1) // 2
    assert rows * len(json.dumps(row.model_dump())) < 0.75 * MEGABYTE


def test_regions_cannot_be_passed_off_as_networks():
    with pytest.raises(ValidationError):
        ComparedPairs(measure="logarithm", networks=(*range(8), MOST_NETWORKS), dynamic=True)


def test_a_site_fits_only_the_outcome_and_its_covariates_in_the_plans_subgroups(drawn):
    agreement = drawn([(6, 6)]).agreement
    mandate = Explain(ExplainOptions(), Scope("Synthetic", agreement, ("s0",))).mandate()

    def admit(formula=None, **subgroup):
        formula, edges = (
            formula or formula_of(agreement, ["age"]),
            EDGES.among(Subgroup(**subgroup)),
        )
        mandate.admit(about(AskMeans, type(edges))(responses=edges, formula=formula, at=AT))

    admit(formula_of(agreement, [GAP, "sex", "mean_fd"]), band=2)
    admit(fold=Split(seed=0, folds=5, fold=4))
    for refused in (
        {"formula": Formula.parse("diagnosis + iq")},
        {"formula": Formula.parse("diagnosis + diagnosis:age")},
        {"formula": formula_of(agreement, [GAP])},
        {"band": 3},
        {"band": 0, "with_motion": True},
        {"fold": Split(seed=0, folds=12)},
    ):
        with pytest.raises(UnfitError):
            admit(**refused)
