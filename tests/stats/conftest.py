import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from feddose.cohort.splits import Split
from feddose.federation.simulation import Site, simulate_consortium
from feddose.stats.families.edges import Edges
from feddose.stats.fit import Regression, centre
from feddose.stats.formula import Formula, rows_of


@pytest.fixture(scope="session")
def draw():
    names = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "drawn.py")
    return SimpleNamespace(**{k: names[f"drawn_{k}"] for k in ("people", "edges", "cohort")})


@pytest.fixture(scope="session")
def fitted():
    """With ``deployed``, the sites are a consortium's, and no simulation's."""

    def fit(cohort, formula, responses=None, *, deployed=False, **asked):
        responses = responses or Edges(measure="correlation")
        with simulate_consortium(cohort) as simulation:
            if deployed:
                simulation.sites.update({data.name: Site(replace(data)) for data in cohort.sites()})
            coordinator = simulation.federation.coordinator("model", Split(seed=0))
            parsed = Formula.parse(formula).with_levels(rows_of(cohort.people))
            centred = centre(coordinator, parsed, responses)
            return Regression(responses, **asked).fit(coordinator, centred)

    return fit
