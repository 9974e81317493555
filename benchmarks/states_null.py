"""How often ``states`` finds a difference where the groups switch alike, or do not switch at all.

All cohorts are synthetic: 15 cases and 15 controls at one site, with eight regions.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from common import load, save, table
from switching import FOUR_NETWORKS, cohort_of, find_states, scan_row, two_states

STUDIES, RESAMPLES, PEOPLE, VOLUMES = 200, 199, 30, 240
COUNTED = {
    "tested": "Dwell time is tested",
    "occupancy": "A false finding in occupancy",
    "dwell_seconds": "In dwell time",
    "either": "In either",
}


def unequal_censoring(rng, number, is_case):
    series = two_states(rng, VOLUMES)
    for start in rng.integers(VOLUMES - 20, size=rng.poisson(3.5 if is_case else 0.35)):
        series[start : start + 20] = 0
    yield scan_row(number, is_case, series)


def scattered_censoring(rng, number, is_case):
    """The states are weaker, so that the noise of a window with fewer volumes matters."""
    series = two_states(rng, VOLUMES, coupling=0.65)
    series[rng.random(VOLUMES) < rng.uniform(0, 0.4 if is_case else 0.05)] = 0
    yield scan_row(number, is_case, series)


def unequal_lengths(rng, number, is_case):
    yield scan_row(number, is_case, two_states(rng, 120 if is_case else 360))


def stationary(rng, number, is_case, volumes=VOLUMES):
    yield scan_row(
        number, is_case, two_states(rng, volumes, coupling=0, steady=0.5 + 0.5 * is_case)
    )


def stationary_and_unequal_lengths(rng, number, is_case):
    return stationary(rng, number, is_case, 120 if is_case else 360)


def two_scanners(rng, number, is_case):
    """The second has three in four cases and one in four controls, more noise, and an artefact."""
    is_second = rng.random() < (0.75 if is_case else 0.25)
    series = two_states(rng, VOLUMES, noise=0.5 + 0.5 * is_second)
    series[:, :4] += 0.7 * is_second * rng.standard_normal((VOLUMES, 1))
    yield scan_row(number, is_case, series, scanner_vendor="GE" if is_second else "Siemens")


def visits(rng, number, is_case):
    """Each person has stays of their own length, at one to three visits a year apart."""
    stays, age = 50 * rng.lognormal(0, 0.5, 2), rng.uniform(20, 30)
    for year in range(rng.integers(1, 4)):
        yield scan_row(number, is_case, two_states(rng, 150, stays), age=age + year)


DESIGNS = {
    "Cases lose about a quarter of their volumes, in stretches of 40 s": unequal_censoring,
    "Cases lose up to 40% of their volumes, one by one": scattered_censoring,
    "Cases have 4 minutes, and controls 12": unequal_lengths,
    "Stationary scans, whose static connectivity differs": stationary,
    "The same, with 4 and 12 minutes": stationary_and_unequal_lengths,
    "Two scanners in the site, which go with the diagnosis": two_scanners,
    "One to three visits": visits,
}


def false_findings(design, seeds=range(STUDIES)):
    """For each family of tests and each term, the studies that have any finding."""
    counters = {name: Counter() for name in COUNTED}
    formula = "diagnosis + age" if design is visits else "diagnosis"
    for seed in seeds:
        rng = np.random.default_rng(seed)
        rows = [row for number in range(PEOPLE) for row in design(rng, number, number % 2)]
        with tempfile.TemporaryDirectory() as folder:
            cohort = cohort_of(rows, Path(folder), FOUR_NETWORKS)
            run, _ = find_states(cohort, seed, states=2, formula=formula, permutations=RESAMPLES)
        tested = {row.term for row in run.tests.rows if row.log_estimate is not None}
        counters["tested"].update(tested & {"diagnosis"})
        for term in formula.split(" + "):
            found = {row.measure for row in run.tests.significant if row.term == term}
            for family in found | ({"either"} if found else set()):
                counters[family][term] += 1
    return {"studies": len(seeds), **counters}


def null_table():
    """The studies with a false finding, for the term that has the most."""
    saved = load("states_null")
    rows = (
        [name, *(f"{max(saved[name][key].values(), default=0)} of {STUDIES}" for key in COUNTED)]
        for name in DESIGNS
    )
    return table(["Synthetic design", *COUNTED.values()], rows)


if __name__ == "__main__":
    for name, design in DESIGNS.items():
        if not sys.argv[1:] or design.__name__ in sys.argv[1:]:
            save("states_null", name, false_findings(design))
