"""The rule on small groups in states. Each test also shows what is written without it."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from feddose.analyses.states import requests as ask
from feddose.analyses.states.search import Clustering, Search
from feddose.analyses.states.windows import windows_at
from feddose.cohort.splits import Split
from feddose.core.errors import TooFewPeopleError
from feddose.federation.request import Withheld
from feddose.federation.simulation import Site, simulate_consortium
from feddose.federation.state import Address
from feddose.study.simulate import Scenario

NETWORKS = tuple(at // 3 for at in range(18))


@contextmanager
def searching(cohort, minimum):
    with simulate_consortium(replace(cohort, minimum_group=minimum)) as simulation:
        coordinator = simulation.federation.coordinator(ask.STATES, Split(seed=0))
        yield Search.begin(coordinator, NETWORKS)


def one_site(switching, folder, change):
    scenario = Scenario(sites=1, people_per_site=12, regions=18, states=2)
    return switching.switching_cohort(scenario, folder, change)[0]


@pytest.mark.parametrize("minimum", [1, 5])
def test_a_saved_state_that_one_person_is_in_gives_no_matrix(small, minimum):
    values = np.vstack([own for _, own in windows_at(small.sites()[0], NETWORKS, 0).chunks()])
    every = [own for site in small.sites() for _, own in windows_at(site, NETWORKS, 0).chunks()]
    furthest = (every := np.vstack(every))[np.linalg.norm(every, axis=1).argmax()]
    lengths = np.sort(every @ furthest)[-2:] / (furthest @ furthest)
    with searching(small, minimum) as search:
        found = search.given(
            np.array([1e-6 * values[0], -1e-6 * values[0], lengths.sum() * furthest])
        )
        known = np.isfinite(search.matrices(found)).all(axis=(1, 2))
    assert known.tolist() == np.isfinite(found.repeatability).tolist() == [True, True, minimum == 1]


def test_a_scan_that_makes_a_state_alone_stops_the_search(switching, tmp_path):
    seen = []

    def change(series, tr):
        seen.append(tr)
        return series + 100 * (len(seen) == 1) * series[:, :1]

    cohort = one_site(switching, tmp_path, change)
    with searching(cohort, 1) as search:
        assert search.find(2).fit.weights.min() == pytest.approx(1)
    with searching(cohort, 5) as search, pytest.raises(TooFewPeopleError, match="are withheld"):
        search.find(2)


@pytest.mark.parametrize("minimum", [1, 5])
def test_a_pair_or_an_edge_that_one_person_has_is_not_written(switching, tmp_path, minimum):
    seen = []

    def change(series, tr):
        seen.append(tr)
        series[:, :3] *= len(seen) == 1
        return series

    with searching(one_site(switching, tmp_path, change), minimum) as search:
        found = search.find(2)
        matrices, (mean, (scanner,)) = search.matrices(found), search.means("Synthetic")
    assert (scanner.mean[0] is not None) == (minimum == 1)
    assert mean[:6].any() == found.centroids[:, :6].any() == (minimum == 1)
    assert np.isfinite(matrices[:, 0, 1:]).any() == (minimum == 1)
    assert mean[-1] and np.isfinite(matrices[:, 3:, 3:]).all()


def test_a_few_people_with_long_scans_give_no_states(switching, tmp_path):
    seen = []

    def change(series, tr):
        seen.append(tr)
        return series if len(seen) <= 4 else series[: int(100 / tr)]

    cohort = one_site(switching, tmp_path, change)
    with searching(cohort, 4) as search:
        assert search.moments.people == 4
    with pytest.raises(TooFewPeopleError, match="Fewer people than"), searching(cohort, 5):
        pass


@pytest.mark.parametrize(("largest", "is_given"), [(0.9, False), (0.1, True)])
def test_a_state_that_six_people_visit_is_withheld_if_one_fills_it(largest, is_given):
    shares = np.array([largest, *[0.1] * 5])
    total = np.array([[1, 1, shares.sum(), len(shares), shares @ shares]])
    assert Clustering.of(total, np.zeros((1, 1)), 5).shareable.tolist() == [is_given]


def test_a_small_site_sends_nothing(small):
    data = small.sites()[0]
    site = Site(replace(data, people=data.people.take(slice(4))))
    at = Address(run="run", method=ask.STATES, split=Split(seed=0))
    for kind in ask.AskWindowMoments, ask.AskExcess:
        assert site.handle(kind(at=at, networks=NETWORKS)) == Withheld()
