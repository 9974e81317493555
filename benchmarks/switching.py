"""Synthetic cohorts for brain states, without a study file. The tests use them too."""

from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.signal import butter, sosfiltfilt

from feddose.analyses.states.requests import STATES
from feddose.analyses.states.task import States, StatesToUse
from feddose.analyses.task import Scope
from feddose.cohort.holding import Cohort, atlas_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.connectivity.cache import FeatureCache
from feddose.core.progress import silent
from feddose.federation.simulation import simulate_consortium
from feddose.federation.state import Memory
from feddose.study.records import Participant, UsableScan
from feddose.study.scans.scan import scan_from_array
from feddose.study.simulate import synthetic_scans
from feddose.study.spec.settings import Settings


def band_passed(seed):
    """As a pipeline leaves a scan: 0.01 to 0.1 Hz, with six censored stretches. It loses 100 s at
    each end, where a filter's output is not stationary."""
    rng = np.random.default_rng(seed)

    def change(series, tr):
        band, edge = butter(2, [0.01, 0.1], "band", fs=1 / tr, output="sos"), round(100 / tr)
        filtered = sosfiltfilt(band, series, axis=0)[edge:-edge]
        filtered[rng.integers(len(filtered) - 4, size=(6, 1)) + np.arange(4)] = 0
        return filtered

    return change


def cohort_of(rows, folder, networks, minimum=5):
    """A cohort from each scan's ``Participant``, series and TR, with its cache in ``folder``."""
    cache = FeatureCache(Settings().connectivity, folder=folder, kept={"series"})
    scans = [
        UsableScan(row, tr, row.family or row.participant_id, cache.add(scan_from_array(x, tr=tr)))
        for row, x, tr in rows
    ]
    agreement = Agreement(settings=Settings(), atlas=atlas_of(networks))
    return Cohort(agreement, People.from_scans(scans), minimum, cache=folder)


def switching_cohort(scenario, folder, change=lambda series, tr: series, minimum=5):
    """The cohort, with its cache in ``folder``, and each person's true occupancy."""
    rows, truth = [], []
    for each in synthetic_scans(scenario):
        row = each.participant
        cells = {"age": str(row.age), "sex": row.sex, "mean_fd": str(row.mean_fd)}
        rows.append((replace(row, columns=cells), change(each.series, each.tr), each.tr))
        truth.append(np.bincount(each.course, minlength=scenario.states) / len(each.course))
    return cohort_of(rows, folder, scenario.networks, minimum), np.array(truth)


#: Of ``two_states``. The first state couples A with B, and the second C with D.
FOUR_NETWORKS = "AABBCCDD"


def two_states(rng, volumes, stays=(50, 50), coupling=0.85, steady=0.0, noise=0.5):
    """A series that switches, with these mean ``stays`` in volumes. ``steady`` couples A with C."""
    first = int(rng.random() < stays[1] / sum(stays))
    visited = (first + np.arange(volumes)) % 2
    ends = rng.geometric(1 / np.array(stays)[visited]).cumsum()
    course = visited[np.searchsorted(ends, np.arange(volumes), "right")]
    signals = rng.standard_normal((volumes, 4)) + steady * rng.standard_normal((volumes, 1)) * [
        1,
        0,
        1,
        0,
    ]
    for state in 0, 1:
        leading, following = signals[course == state, 2 * state : 2 * state + 2].T
        signals[course == state, 2 * state + 1] = (
            coupling * leading + (1 - coupling**2) ** 0.5 * following
        )
    return signals.repeat(2, axis=1) + noise * rng.standard_normal((volumes, 8))


def scan_row(number, is_case, series, site="A", **cells):
    """One of the rows that ``cohort_of`` takes, at a TR of 2 s."""
    standard = {name: value for name, value in cells.items() if hasattr(Participant, name)}
    row = Participant(f"{site}{number:03d}", site, int(is_case), **standard)
    return replace(row, columns={name: str(value) for name, value in cells.items()}), series, 2.0


def measure_states(cohort, seed=0, **options):
    """The results, and the people's measures (people x states) by name."""
    sites = tuple(site.name for site in cohort.sites())
    task = States(StatesToUse(**options), Scope("Synthetic", cohort.agreement, sites, seed))
    with simulate_consortium(cohort) as simulation:
        result = task.run(simulation.federation, silent)
    at = simulation.federation.coordinator(STATES, Split(seed=seed)).address
    states = [Memory(site.store, at).final(at.split) for site in simulation.sites.values()]
    names = "occupancy", "exposure_seconds", "transitions"
    return result, {name: np.concatenate([state[name] for state in states]) for name in names}


def find_states(cohort, seed=0, **options):
    """The results, and each person's occupancy."""
    result, measures = measure_states(cohort, seed, **options)
    return result, measures["occupancy"]


def recovered(truth, occupancy):
    """For each planted state, the found one that matches it, and their occupancies' correlation."""
    count = truth.shape[1]
    correlations = np.corrcoef(truth.T, occupancy.T)[:count, count:]
    planted, matches = linear_sum_assignment(-correlations)
    return matches, correlations[planted, matches]
