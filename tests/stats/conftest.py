import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from feddose.cohort.splits import Split
from feddose.federation.simulation import Site, simulate_consortium
from feddose.stats.centring import centre
from feddose.stats.families.edges import Edges
from feddose.stats.fit import Regression
from feddose.stats.formula import Formula
from feddose.stats.values import rows_of, with_levels


@pytest.fixture(scope="session")
def draw():
    names = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "drawn.py")
    return SimpleNamespace(
        **{k: names[f"drawn_{k}"] for k in ("people", "visits", "edges", "cohort")}
    )


@pytest.fixture(scope="session")
def fitted():
    """With ``deployed``, the sites are a consortium's, and no simulation's."""

    def fit(cohort, formula, responses=None, *, deployed=False, levels=None, **asked):
        responses = responses or Edges(measure="correlation")
        with simulate_consortium(cohort) as simulation:
            if deployed:
                simulation.sites.update({data.name: Site(replace(data)) for data in cohort.sites()})
            coordinator = simulation.federation.coordinator("model", Split(seed=0))
            parsed = with_levels(Formula.parse(formula, levels or {}), rows_of(cohort.people))
            centred = centre(coordinator, parsed, responses)
            return Regression(responses, **asked).fit(coordinator, centred)

    return fit
