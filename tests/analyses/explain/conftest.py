"""Synthetic cohorts whose features are drawn directly, so that hundreds cost little."""

import numpy as np
import pytest

from feddose.analyses.explain.permutation import highest, permutation_tests
from feddose.analyses.explain.run import pair_space
from feddose.analyses.explain.sites import AskConsistency
from feddose.cohort.holding import Cohort, atlas_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import Summary
from feddose.federation.simulation import simulate_consortium
from feddose.learning.setup import measure_setup
from feddose.stats.robust import corrected
from feddose.study.records import Participant, UsableScan
from feddose.study.spec.settings import Settings

NETWORKS = "AAABBBCCC"
EDGES = edges_of(len(NETWORKS))
A_WITH_B = (EDGES.rows < 3) & (EDGES.columns >= 3) & (EDGES.columns < 6)


def _drawn(sites, seed=0, *, facts=None, shift=None, noise=None, absent=None, copies=1, **settings):
    """``sites`` holds (cases, controls). ``shift`` moves the strength of the pair A with B."""
    rng, scans = np.random.default_rng(seed), []
    for site, (cases, controls) in enumerate(sites):
        for number in range(cases + controls):
            label, family = int(number < cases), f"{site}-{number:03d}"
            known = facts(site, label, rng) if facts else {}
            person = Participant(family, f"s{site}", label, **known)
            channels = rng.standard_normal((4, len(EDGES))) * (noise(person) if noise else 1)
            channels[0, A_WITH_B] += shift(person) if shift else 0
            present = ~np.isin(np.arange(len(NETWORKS)), absent(person) if absent else [])
            features = Summary((channels * EDGES.among(present)).astype(np.float32), 0.0, present)
            for copy in range(copies):
                twin = Participant(f"{family}-{copy}", person.site, label, **known)
                scans.append(UsableScan(twin, 2.0, family, features))
    agreement = Agreement(settings=Settings.model_validate(settings), atlas=atlas_of(NETWORKS))
    return Cohort(agreement, People.from_scans(scans))


def _space(cohort):
    with simulate_consortium(cohort) as simulation:
        setup = measure_setup(simulation.federation.coordinator("feddose", Split(seed=0)))
    return pair_space(cohort.agreement, setup, 0)[0]


def _tested(cohort, permutations=99, seed=0):
    with simulate_consortium(cohort) as simulation:
        coordinator = simulation.federation.coordinator("feddose", Split(seed=seed))
        space, _ = pair_space(cohort.agreement, measure_setup(coordinator), seed)
        tests = permutation_tests(coordinator, space, permutations)
        everyone, bands = tests.sums[0], tests.sums[2 : len(tests.people)]
        gaps = coordinator.sum(AskConsistency(space=space, everyone=everyone, bands=bands)).gaps
    tests.p_values["site difference"] = corrected(highest(gaps), tests.maxima["site difference"])[
        None
    ]
    return tests


@pytest.fixture
def drawn():
    return _drawn


@pytest.fixture
def space_of():
    return _space


@pytest.fixture
def tested():
    return _tested
