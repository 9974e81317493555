import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from feddose.study.simulate import Scenario


@pytest.fixture(scope="package")
def switching():
    """The benchmarks' cohorts, and their way to run the task in memory."""
    path = Path(__file__).parents[3] / "benchmarks" / "switching.py"
    return SimpleNamespace(**runpy.run_path(path))


@pytest.fixture
def found_in(switching, tmp_path_factory):
    """Run on rows of ``switching.scan_row``. It gives the results and each person's measures."""

    def run(rows, minimum=5, **options):
        folder = tmp_path_factory.mktemp("cache")
        cohort = switching.cohort_of(rows, folder, switching.FOUR_NETWORKS, minimum)
        return switching.measure_states(cohort, **{"states": 2, "permutations": 99} | options)

    return run


@pytest.fixture(scope="package")
def small(switching, tmp_path_factory):
    """Three sites of twelve, whose TRs and so numbers of windows differ."""
    scenario = Scenario(sites=3, people_per_site=12, regions=18, states=3, volumes=200)
    return switching.switching_cohort(scenario, tmp_path_factory.mktemp("small"))[0]
