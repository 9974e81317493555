"""How often the pair tests find something where nothing was planted. All cohorts are synthetic.

The p-values do not depend on the classifier, so none is fitted.
"""

from collections import Counter

import numpy as np
from common import save

from feddose.analyses.explain.design import MEASURE, ComparedPairs
from feddose.analyses.explain.effects import Comparison
from feddose.analyses.explain.sites import (
    AskConsistency,
    ask_consistency,
    pooled_fields,
)
from feddose.cohort.holding import synthetic_cohort
from feddose.cohort.networks import named_networks
from feddose.cohort.splits import Split
from feddose.core.message import Array
from feddose.federation.simulation import simulate_consortium
from feddose.federation.state import Memory
from feddose.stats.families import Connectome
from feddose.stats.rows import LEVEL
from feddose.study.simulate import Scenario

COHORTS, PERMUTATIONS = 100, 199
SIZE = {"sites": 3, "people_per_site": 60, "regions": 24, "volumes": 90}
DYNAMIC = ("drift", "fluctuation")
DIFFERENCES = ("site difference", "age difference")
#: For each design, what is planted and the families of tests in which any finding is false.
DESIGNS = {
    "no effect, scanner confounded with diagnosis, one noisy site": (
        {"effect": 0.0, "confounding": 0.5, "last_site_noise": 3.0},
        ("consortium", *DYNAMIC, "site", "age", *DIFFERENCES),
    ),
    "one effect, equal at every site and age": (
        {"effect": 0.1, "confounding": 0.3, "scanner_effect": 0.0, "tr": 2.0},
        DIFFERENCES,
    ),
}


def least_p_values(scenario: Scenario) -> dict[str, float]:
    """Each family's least corrected p-value, or NaN where nothing could be tested.

    All are of the static measure, but for the two that are named after another.
    """
    cohort = synthetic_cohort(scenario)
    pairs = ComparedPairs.of(
        Connectome(cohort.agreement, MEASURE, *named_networks(cohort.agreement))
    )
    with simulate_consortium(cohort) as simulation:
        coordinator = simulation.federation.coordinator("explain", Split(seed=scenario.seed))
        comparison = Comparison.begin(coordinator, PERMUTATIONS)
        tests = comparison.test_pairs(pairs)
        sites = ask_consistency(comparison, tests)
    asked = AskConsistency(**pooled_fields(comparison, tests), bands=())
    at_sites = [
        asked.sides(site.data, Memory(site.store, coordinator.address)).site.p_value
        for site in simulation.sites.values()
    ]
    fits = {
        "consortium": [tests.everybody],
        "age": [band.fit for band in tests.bands.values()],
        "age difference": [band.gap for band in tests.bands.values() if band.gap],
    }
    p_values = {name: [fit.table["p_corrected"] for fit in each] for name, each in fits.items()}
    measures = tests.everybody.corrected_with
    p_values["site"] = np.array(at_sites) * sites.tests(measures)
    p_values["site difference"] = sites.least_gap(measures)

    def least(values: Array, measure: int = 0) -> float:
        chosen = np.reshape(values, (-1, len(measures)))[:, measures == measure]
        return float(np.fmin.reduce(chosen, axis=None, initial=np.nan))

    dynamic = {name: least(p_values["consortium"], at) for at, name in enumerate(DYNAMIC, 1)}
    return {name: least(values) for name, values in p_values.items()} | dynamic


if __name__ == "__main__":
    for name, (planted, families) in DESIGNS.items():
        tested, false = Counter[str](), Counter[str]()
        for seed in range(COHORTS):
            least = least_p_values(Scenario.of(**SIZE, **planted, seed=seed))
            tested.update(family for family in families if np.isfinite(least[family]))
            false.update(family for family in families if least[family] <= LEVEL)
        counts = {each: {"cohorts": tested[each], "false": false[each]} for each in families}
        save("biomarker_null", name, counts)
