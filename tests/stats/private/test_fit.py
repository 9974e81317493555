"""The private linear model: what one person can move, what it spends, and whether it is right."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from feddose.cohort.people import People, Person
from feddose.connectivity.summary import Summary
from feddose.core.message import UnfitError
from feddose.federation.noise import UNIT, rho_of
from feddose.federation.request import Allowed
from feddose.federation.simulation import Site
from feddose.federation.state import Memory, MemoryStore
from feddose.learning.private.budget import under_guarantee
from feddose.stats.formula import Formula
from feddose.stats.private import requests
from feddose.stats.private.inference import DROWNED, equicorrelated_max
from feddose.stats.private.rows import BoundedFormula

WIDE = "diagnosis*sex + spline(age) + log(mean_fd) + within(age)"


def study(studies, sizes, epsilon, seed=0, **design):
    cohort = studies.confounded(sizes, np.random.default_rng(seed), **design)
    return under_guarantee(cohort, epsilon, None) if epsilon else cohort


def sent(studies, monkeypatch, cohort, formula):
    """The noisy requests of an honest run."""
    asked, handle = {}, Site.handle

    def noting(site, request):
        asked[request.at.round] = request
        return handle(site, request)

    monkeypatch.setattr(Site, "handle", noting)
    (run,) = studies.runs(cohort, formula=formula)
    return run, [each for each in asked.values() if isinstance(each, requests.NoisyModelRequest)]


@pytest.mark.parametrize(("epsilon", "has_edges"), [(2, False), (300, True)])
def test_a_run_spends_its_budget_and_no_more(studies, monkeypatch, epsilon, has_edges):
    cohort = study(studies, [60] * 3, epsilon)
    run, asked = sent(studies, monkeypatch, cohort, studies.FORMULA)
    spent = sum(each.noise(cohort.agreement).rho for each in asked)
    assert spent == pytest.approx(rho_of(epsilon, 1e-5), rel=1e-9) and bool(run.edges) == has_edges


@pytest.mark.parametrize("value", [0.3, 1e30, np.nan, np.inf])
@pytest.mark.parametrize("visits", [1, 12])
def test_one_person_moves_no_sum_past_its_bound(studies, monkeypatch, value, visits):
    cohort = study(studies, [25] * 3, 500, complicated=True)
    asked, site = sent(studies, monkeypatch, cohort, WIDE)[1], cohort.sites()[1]
    (scan, *_), rng = site.people.members[0].scans, np.random.default_rng(0)
    edges = (value * rng.choice([-1, 1], 66)).astype(np.float32)
    features = Summary(np.zeros((4, 78), np.float32), 0, np.ones(12, bool), correlations=edges)
    rows = (
        replace(
            scan.participant, participant_id="extreme", age=119.0 - at, field_strength=1 + at % 3
        )
        for at in range(visits)
    )
    extreme = Person.of([replace(scan, participant=row, result=features) for row in rows])
    # A lead may also send a unit that magnifies every row.
    asked += [each.model_copy(update={"unit": 1e-30}) for each in asked if hasattr(each, "unit")]
    rest = site.people.members[:9]
    holdings = [replace(site, people=People(each)) for each in ((extreme, *rest), rest, (extreme,))]
    for request in asked:
        both, without, alone = (
            request.exact(d, Memory(MemoryStore(), request.at)) for d in holdings
        )
        assert np.linalg.norm(both - without) <= UNIT
        assert np.array_equal(both - without, alone), "the others' rows must not move"
        assert alone.any() or value != 0.3 or getattr(request, "unit", 1) == 1e-30
    kinds = (each for each in vars(requests).values() if isinstance(each, type))
    assert {*map(type, asked)} == {k for k in kinds if k.__name__.startswith("AskNoisy")}


def test_no_cell_and_no_lack_of_people_makes_a_site_fail(studies, monkeypatch):
    cohort = study(studies, [25] * 3, 500)
    formula = "diagnosis + log(mean_fd) + age"
    asked, site = sent(studies, monkeypatch, cohort, formula)[1], cohort.sites()[0]
    scan = site.people.members[0].scans[0]
    faults = {"label": None}, {"mean_fd": 0.0}, {"age": None}, {"differing": {"age": ("1", "2")}}
    faulty = [
        Person.of([replace(scan, participant=replace(scan.participant, **f))]) for f in faults
    ]
    for request in asked:
        for people in faulty, []:
            data = replace(site, people=People(tuple(people)))
            assert not request.exact(data, Memory(MemoryStore(), request.at)).any()


def test_a_site_answers_only_about_the_approved_formula_and_responses(studies, monkeypatch):
    cohort = study(studies, [25] * 3, 8)
    request = sent(studies, monkeypatch, cohort, studies.FORMULA)[1][-1]
    working, sites = request.working, cohort.agreement.guarantee.sites
    approved = request.bounded, "correlation", working.responses
    allowed = Allowed(cohort.agreement, sites, 0, lambda split: True, approved=approved)
    request.check(allowed)
    for change in (
        {"bounded": BoundedFormula.of(request.bounded.formula, {"age": (0, 5)})},
        {"bounded": BoundedFormula.of(Formula.parse("iq"), {})},
        # Those would be cut to a length that follows the other people's.
        {
            "working": working.model_copy(
                update={"responses": working.responses.model_copy(update={"comparable": True})}
            )
        },
        {"working": working.model_copy(update={"batches": working.batches + 1})},
        {"working": working.model_copy(update={"slopes": working.slopes[1:]})},
        {"mixtures": request.mixtures[1:]},
    ):
        with pytest.raises(UnfitError):
            request.model_copy(update=change).check(allowed)


@pytest.mark.parametrize("complicated", [False, True])
def test_with_little_noise_it_is_near_least_squares(studies, complicated):
    private, exact = (
        studies.pairs_of(*studies.runs(study(studies, [150] * 3, each, complicated=complicated)))
        for each in (2000, None)
    )
    assert (((private.estimate - exact.estimate) / exact.standard_error) ** 2).mean() < 0.8**2
    assert (private.standard_error / exact.standard_error).mean() == pytest.approx(0.97, abs=0.1)


def test_intervals_cover_and_tests_keep_their_level_in_confounded_studies(studies):
    """The benchmark has the long form of this."""
    runs = [studies.runs(study(studies, [80] * 3, 12, seed))[0] for seed in range(1000, 1030)]
    pairs = [*map(studies.pairs_of, runs)]
    null = [each.drop(("A", "B")) for each in pairs]
    assert 0.4 < np.mean([each.statistic**2 for each in null]) < 1.25
    assert sum((each.p_corrected <= 0.05).any() for each in null) <= 4
    assert sum(each.low["A", "B"] <= 0.05 <= each.high["A", "B"] for each in pairs) >= 26


def test_a_spline_has_one_joint_test_that_finds_what_is_there(studies):
    (run,) = studies.runs(study(studies, [200] * 3, 30), formula="spline(age) + diagnosis")
    assert [each.term for each in run.terms] == ["spline(age)"] and len(run.significant) > 3


def test_a_term_that_varies_within_no_site_is_withheld(studies):
    cohort = study(studies, [100] * 3, 8)
    scans = (person.scans[0] for person in cohort.people.members)
    rows = ((s, replace(s.participant, label=int(s.participant.site == "site0"))) for s in scans)
    people = People.from_scans(replace(scan, participant=row) for scan, row in rows)
    (run,) = studies.runs(replace(cohort, people=people))
    assert run.terms[0].withheld == DROWNED and run.headline == "There is no test of diagnosis"


@pytest.mark.parametrize("correlation", [0, 0.6])
def test_the_corrected_p_value_is_that_of_the_largest_of_correlated_normals(correlation):
    rng = np.random.default_rng(0)
    z = correlation**0.5 * rng.normal(size=(100_000, 1)) + (1 - correlation) ** 0.5 * rng.normal(
        size=(100_000, 20)
    )
    p_values = np.append(2 * stats.norm.sf(2.8), np.full(19, 0.5))
    expected = (np.abs(z).max(axis=1) >= 2.8).mean()
    assert equicorrelated_max(p_values, correlation)[0] == pytest.approx(expected, abs=0.003)
