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
from feddose.study.records import UsableScan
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


def switching_cohort(scenario, folder, change=lambda series, tr: series, minimum=5):
    """The cohort, with its cache in ``folder``, and each person's true occupancy."""
    cache, scans, truth = (
        FeatureCache(Settings().connectivity, folder=folder, kept={"series"}),
        [],
        [],
    )
    for each in synthetic_scans(scenario):
        row, scan = each.participant, scan_from_array(change(each.series, each.tr), tr=each.tr)
        cells = {"age": str(row.age), "sex": row.sex, "mean_fd": str(row.mean_fd)}
        row = replace(row, columns=cells)
        scans.append(UsableScan(row, each.tr, row.participant_id, cache.add(scan)))
        truth.append(np.bincount(each.course, minlength=scenario.states) / len(each.course))
    agreement = Agreement(settings=Settings(), atlas=atlas_of(scenario.networks))
    return Cohort(agreement, People.from_scans(scans), minimum, cache=folder), np.array(truth)


def find_states(cohort, seed=0, **options):
    """The results, and each person's occupancy."""
    sites = tuple(site.name for site in cohort.sites())
    task = States(StatesToUse(**options), Scope("Synthetic", cohort.agreement, sites, seed))
    with simulate_consortium(cohort) as simulation:
        result = task.run(simulation.federation, silent)
    at = simulation.federation.coordinator(STATES, Split(seed=seed)).address
    states = (Memory(site.store, at).final(at.split) for site in simulation.sites.values())
    return result, np.concatenate([state["occupancy"] for state in states])


def recovered(truth, occupancy):
    """For each planted state, the found one that matches it, and their occupancies' correlation."""
    count = truth.shape[1]
    correlations = np.corrcoef(truth.T, occupancy.T)[:count, count:]
    planted, matches = linear_sum_assignment(-correlations)
    return matches, correlations[planted, matches]
