"""How often the pair tests find something where nothing was planted. All cohorts are synthetic.

The p-values do not depend on the classifier, so none is fitted.
"""

from collections import Counter

import numpy as np
from common import save

from feddose.analyses.explain.contrast import group_contrast
from feddose.analyses.explain.groups import SiteGroups, shareable
from feddose.analyses.explain.permutation import FIRST_BAND, SITE, highest, permutation_tests
from feddose.analyses.explain.result import LEVEL
from feddose.analyses.explain.run import pair_space
from feddose.analyses.explain.sites import AskConsistency
from feddose.cohort.holding import synthetic_cohort
from feddose.cohort.splits import Split
from feddose.federation.simulation import simulate_consortium
from feddose.learning.setup import measure_setup
from feddose.stats.robust import corrected
from feddose.study.simulate import Scenario

COHORTS, PERMUTATIONS = 100, 199
SIZE = {"sites": 3, "people_per_site": 60, "regions": 24, "volumes": 90}
DIFFERENCES = ("site difference", "age difference")
#: For each design, what is planted and the families of tests in which any finding is false.
DESIGNS = {
    "no effect, scanner confounded with diagnosis, one noisy site": (
        {"effect": 0.0, "confounding": 0.5, "last_site_noise": 3.0},
        ("consortium", "motion", "site", "age", *DIFFERENCES),
    ),
    "one effect, equal at every site and age": (
        {"effect": 0.1, "confounding": 0.3, "scanner_effect": 0.0, "tr": 2.0},
        DIFFERENCES,
    ),
}


def site_z(site, space):
    """Of the site's own effects, as ``explain`` would give them."""
    group = SiteGroups(site, space.setup.outcome).everyone()
    if group is None or not shareable(group.support, site.minimum_group):
        return []
    z = group_contrast(group, space.measures(site.people)).z
    return z[np.isfinite(z)]


def least_p_values(scenario: Scenario) -> dict[str, float]:
    """NaN for a family in which nothing could be tested."""
    cohort = synthetic_cohort(scenario)
    with simulate_consortium(cohort) as simulation:
        coordinator = simulation.federation.coordinator("feddose", Split(seed=scenario.seed))
        space, _ = pair_space(cohort.agreement, measure_setup(coordinator), scenario.seed)
        tests = permutation_tests(coordinator, space, PERMUTATIONS)
        everyone, bands = tests.sums[SITE], tests.sums[FIRST_BAND : len(tests.people)]
        gaps = coordinator.sum(AskConsistency(space=space, everyone=everyone, bands=bands)).gaps
    at_sites = {
        "site": np.concatenate([site_z(site, space) for site in cohort.sites()]),
        "site difference": highest(gaps),
    }
    p_values = tests.p_values | {k: corrected(z, tests.maxima[k]) for k, z in at_sites.items()}
    return {name: float(np.fmin.reduce(p, axis=None)) for name, p in p_values.items()}


if __name__ == "__main__":
    for name, (planted, families) in DESIGNS.items():
        tested, false = Counter[str](), Counter[str]()
        for seed in range(COHORTS):
            least = least_p_values(Scenario.of(**SIZE, **planted, seed=seed))
            tested.update(family for family in families if np.isfinite(least[family]))
            false.update(family for family in families if least[family] <= LEVEL)
        counts = {each: {"cohorts": tested[each], "false": false[each]} for each in families}
        save("biomarker_null", name, counts)
