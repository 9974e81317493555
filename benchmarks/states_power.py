"""How often `states` finds what was planted, and what was not. All cohorts are synthetic."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import load, save, table
from switching import band_passed, find_states, recovered, switching_cohort

from feddose.study.simulate import Scenario

SIZE = {"sites": 3, "people_per_site": 30, "regions": 24}
PLANTED = 3
#: So many of a design's cohorts also choose their number of states, which takes longest.
CHOOSING = 10
LONG, SHORT = ({"states": PLANTED, "seconds": seconds} for seconds in (1200, 360))
HALF = {"state_coupling": 0.425}
#: For each design, its number of cohorts and what is planted.
DESIGNS = {
    "Switching, 20 minutes": (20, LONG),
    "Switching, 6 minutes": (100, SHORT),
    "Half the coupling, 20 minutes": (10, LONG | HALF),
    "Half the coupling, 6 minutes": (10, SHORT | HALF),
    "Stationary": (100, {"states": 1, "seconds": 360}),
    "Stationary, band-passed and censored": (30, {"states": 1, "seconds": 560}),
    "Stationary, with spikes": (10, {"states": 1, "seconds": 360, "spikes": 0.02}),
}
COUNTED = {
    "excess": "An excess",
    "excess without spikes": "Also without spikes",
    "any difference": "Any difference by diagnosis",
    "dwell": "The planted one in dwell time",
    "chose": "Chose three states",
}


def one(name, seed):
    scenario = Scenario(**SIZE, **DESIGNS[name][1], seed=seed)
    change = {"change": band_passed(seed)} if "band-passed" in name else {}
    with tempfile.TemporaryDirectory() as folder:
        cohort, truth = switching_cohort(scenario, Path(folder), **change)
        choosing = scenario.states > 1 and seed < CHOOSING
        result, occupancy = find_states(cohort, seed, states=None if choosing else PLANTED)
        row = {"chose": len(result.states) == PLANTED} if choosing else {}
        if len(result.states) != PLANTED:
            result, occupancy = find_states(cohort, seed, states=PLANTED)
    noise = result.surrogates
    differing = [each for each in result.tests.significant if each.term == "diagnosis"]
    row |= {
        "excess": noise.excess.is_significant,
        "excess without spikes": noise.show_states,
        "any difference": bool(differing),
    }
    if scenario.states > 1:
        states, correlations = recovered(truth, occupancy)
        longer = [(each.state - 1, each.measure) for each in differing if (each.estimate or 0) > 0]
        row |= {"dwell": (states[0], "dwell_seconds") in longer, "r": float(correlations.min())}
    return row


def power_table():
    """r is that of the true and the found occupancy, in a cohort's worst state."""
    rows = (
        [
            name,
            *("{} of {}".format(*values[key]) if key in values else "" for key in COUNTED),
            "{:.2f} ({:.2f})".format(*values["r"]) if values["r"] else "",
        ]
        for name, values in load("states_power").items()
    )
    return table(["Cohorts", *COUNTED.values(), "Occupancy's r: median (least)"], rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or DESIGNS:
        rows = [one(name, seed) for seed in range(DESIGNS[name][0])]
        columns = {key: [row[key] for row in rows if key in row] for key in rows[0]}
        least = columns.pop("r", None)
        summary = {key: [int(sum(values)), len(values)] for key, values in columns.items()}
        save("states_power", name, summary | {"r": least and [np.median(least), min(least)]})
