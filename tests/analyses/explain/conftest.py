"""Synthetic cohorts whose features are drawn directly, so that hundreds cost little."""

from types import SimpleNamespace

import numpy as np
import pytest

from feddose.analyses.explain.design import MEASURE, ComparedPairs
from feddose.analyses.explain.effects import Comparison
from feddose.analyses.explain.sites import ask_consistency
from feddose.cohort.holding import Cohort, atlas_of
from feddose.cohort.networks import named_networks
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import Summary
from feddose.federation.simulation import simulate_consortium
from feddose.stats.families import Connectome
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
                twin = Participant(f"{family}-{copy}", person.site, label, family=family, **known)
                scans.append(UsableScan(twin, 2.0, family, features))
    if person.outcome is not None:
        settings["outcome"] = {"column": "score"}
    agreement = Agreement(settings=Settings.model_validate(settings), atlas=atlas_of(NETWORKS))
    return Cohort(agreement, People.from_scans(scans))


def _compared(federation, permutations=99, seed=0, *, edges=False):
    """All the tests of ``explain``, which need no model, and the corrected p-values by family."""
    comparison = Comparison.begin(federation.coordinator("explain", Split(seed=seed)), permutations)
    connectome = Connectome(federation.agreement, MEASURE, *named_networks(federation.agreement))
    tests = comparison.test_pairs(ComparedPairs.of(connectome))
    sites, bands = ask_consistency(comparison, tests), tests.bands.values()
    fits = {
        "consortium": [tests.everybody],
        "age difference": [band.gap for band in bands if band.gap],
    }
    p_values = {k: np.array([fit.table["p_corrected"][0] for fit in v]) for k, v in fits.items()}
    p_values["site difference"] = sites.least_gap(tests.everybody.corrected_with)[None]
    return SimpleNamespace(
        comparison=comparison,
        tests=tests,
        sites=comparison.coordinator.contributors,
        consistency=sites,
        table={name: values[0] for name, values in tests.everybody.table.items()},
        p_values=p_values,
        edges=comparison.test_edges(tests) if edges else None,
    )


def _tested(cohort, *arguments, **keywords):
    with simulate_consortium(cohort) as simulation:
        return _compared(simulation.federation, *arguments, **keywords)


@pytest.fixture
def compared():
    return _compared


@pytest.fixture
def drawn():
    return _drawn


@pytest.fixture
def tested():
    return _tested
