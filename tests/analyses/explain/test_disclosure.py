"""What a site sends, and which effects may be written."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from feddose.analyses.explain.effects import AskEffects
from feddose.analyses.explain.measures import MOST_NETWORKS, PairSpace
from feddose.analyses.explain.permutation import FIRST_BAND, SITE, AskPermuted
from feddose.analyses.explain.sites import AskSiteFindings
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import arrays_in
from feddose.federation.request import Withheld
from feddose.federation.simulation import Site


def some_ages(site, label, rng):
    return {"age": rng.uniform(7, 24) if rng.random() < 0.95 else None}


def test_a_small_class_is_in_the_total_but_its_site_states_no_effect_of_its_own(
    drawn, space_of, tested
):
    cohort = drawn([(4, 30), (10, 10)])
    assert tested(cohort).people[SITE] == 54
    asked = AskSiteFindings.model_construct(space=space_of(cohort))
    assert Site(cohort.sites()[0]).handle(asked) == Withheld()
    with pytest.raises(TooFewPeopleError, match="withheld"):
        tested(drawn([(4, 30)]))


@pytest.mark.parametrize("young", [(3, 3), (0, 3), (4, 0)])
def test_an_age_band_needs_its_people_over_all_the_sites(drawn, tested, young):
    """Each number is of the cases, and of the controls, under 12 at one site."""
    seen = Counter()

    def facts(site, label, rng):
        seen[site, label] += 1
        return {
            "age": rng.uniform(7, 11) if seen[site, label] <= young[site] else rng.uniform(20, 30)
        }

    found = tested(drawn([(12, 12), (12, 12)], facts=facts))
    is_given = young == (3, 3)
    assert found.withheld_bands == (() if is_given else ("under 12",))
    assert (found.people[FIRST_BAND] == 12) == found.sums[FIRST_BAND].any() == is_given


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
        assert tested(replace(cohort, minimum_group=1)).people[SITE] == len(cohort.people)
    assert tested(adjusted(5)).people[SITE] == 30


def test_the_secret_changes_the_permutations_and_nothing_else(drawn, space_of):
    cohort = drawn([(10, 10)])
    request = AskPermuted(space=space_of(cohort), batch=0, permutations=20)
    first, again, other = (
        Site(replace(cohort.sites()[0], secret=secret)).handle(request).sums[SITE]
        for secret in "aab"
    )
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(first[:5], other[:5], rtol=1e-6)
    assert not np.isclose(first[5::2], other[5::2]).all(axis=1).any()


def test_replies_do_not_grow_with_the_people(drawn, space_of):
    cohort = drawn([(6, 6), (90, 90)], facts=some_ages)
    space = space_of(cohort)
    for request in AskEffects(space=space), AskPermuted(space=space, batch=0, permutations=5):
        small, large = (arrays_in(Site(data).handle(request)) for data in cohort.sites())
        assert [array.shape for _, array in small] == [array.shape for _, array in large]


def test_regions_cannot_be_passed_off_as_networks(drawn, space_of):
    setup = space_of(drawn([(6, 6)])).setup
    with pytest.raises(ValidationError):
        PairSpace(setup=setup, networks=(*range(8), MOST_NETWORKS))
