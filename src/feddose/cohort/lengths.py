"""What makes scans of unequal lengths comparable: each is measured as its scanner's shortest is.

The logarithm of fewer volumes lies nearer to zero, so a group with shorter or more censored scans
would seem to differ. A longer scan is therefore cut into stretches that each tell as much as its
scanner's shortest scan, and their logarithms are averaged.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People, Person
from feddose.connectivity.cache import CachedSummary, derived_of_series
from feddose.connectivity.edges import Floats
from feddose.connectivity.summary import NEARLY_ALL, Features, MeanOfRuns, logarithm_of_stretches
from feddose.core.message import Array, Arrays
from feddose.study.records import Scan
from feddose.study.scanners import facts_of, scanners_of
from feddose.study.spec.settings import ConnectivitySettings

#: The autocorrelation is followed for this share of a window, which is usually 12 s.
_LONGEST_LAG = 0.2


@dataclass(frozen=True)
class _InStretches(MeanOfRuns):
    """One run, whose first channel is the mean logarithm of its stretches."""

    logarithm: Callable[[], Arrays]

    def read(self, channels: int) -> tuple[Floats, float]:
        values, residual = self.runs[0].read(channels)
        return np.vstack([self.logarithm()["edges"], values[1:]]), residual


def _by_scanner(people: People) -> list[list[Features]]:
    """Each scanner's runs. Scanners may differ in length, since each has its own intercept."""
    scans, runs = [scan for person in people.members for scan in person.scans], defaultdict(list)
    scanners = scanners_of([facts_of(scan.participant, scan.tr) for scan in scans])
    for scan, scanner in zip(scans, scanners, strict=True):
        runs[scanner].append(scan.result)
    return list(runs.values())


def shortest_lengths(people: People) -> dict[int, int]:
    """By each run's identity: the volumes of its scanner's shortest series, censored or not."""
    lengths: dict[int, int] = {}
    for runs in _by_scanner(people):
        shortest = min((len(scan.series) for run in runs for scan in run.series()), default=0)
        lengths |= dict.fromkeys(map(id, runs), shortest)
    return lengths


def at_equal_lengths(site: SiteData) -> People:
    """The site's people, with logarithms that do not depend on how long their own scans are."""
    if at_equal_lengths not in site.derived:
        cut = dict[int, Features]()
        for runs in _by_scanner(site.people):
            cut |= _cut_alike(runs, site.agreement.settings.connectivity)

        def equalised(person: Person) -> Person:
            if not any(id(scan.result) in cut for scan in person.scans):
                return person
            runs = tuple(cut.get(id(scan.result), scan.result) for scan in person.scans)
            return replace(person, features=MeanOfRuns(runs) if runs[1:] else runs[0])

        site.derived[at_equal_lengths] = People(tuple(map(equalised, site.people.members)))
    people: People = site.derived[at_equal_lengths]
    return people


def _cut_alike(runs: Sequence[Features], settings: ConnectivitySettings) -> dict[int, Features]:
    """One scanner's runs that are longer than its shortest, in stretches, by their identities."""
    series = ((run, scan) for run in runs for scan in run.series())
    timed = [(run, scan.kept_volumes, scan.tr) for run, scan in series]
    if len({kept.tobytes() for _, kept, _ in timed}) < 2:
        return {}
    lags = np.arange(1, 1 + int(_LONGEST_LAG * settings.window / timed[0][2]))
    pairs = np.array([_lagged_products(kept[:, None] * 1.0, lags) for _, kept, _ in timed])
    products = sum(_autocovariances(scan, lags) for run, *_ in timed for scan in run.series())
    autocorrelation = products / np.maximum(pairs.sum(axis=0), 1)
    volumes = np.array([kept.sum() for _, kept, _ in timed])
    # By Bartlett's formula, since a volume that is censored between two kept ones is a small loss.
    independent = volumes**2 / (volumes + 2 * pairs @ autocorrelation**2)
    shares = independent.min() / independent
    return {
        id(run): _in_stretches(run, round(share * count), settings.whole_scan_shrinkage)
        for (run, *_), share, count in zip(timed, shares.tolist(), volumes.tolist(), strict=True)
        if share < NEARLY_ALL
    }


def _lagged_products(values: Array, lags: Array) -> Array:
    """For each lag, the sum over volumes of the products that far apart, as a mean of columns."""
    return np.array([np.vdot(values[lag:], values[:-lag]) / values.shape[1] for lag in lags])


def _autocovariances(scan: Scan, lags: Array) -> Array:
    """The ``_lagged_products`` of the standardised regions, with zero in censored volumes."""
    values = scan.series[:, scan.present_regions]
    kept = values[scan.kept_volumes]
    standard = (values - kept.mean(axis=0)) / kept.std(axis=0) * scan.kept_volumes[:, None]
    return _lagged_products(standard, lags)


def _in_stretches(run: Features, volumes: int, shrinkage: float) -> _InStretches:
    """The logarithm is kept where the run is, so that memory does not grow with a site."""

    def describe(scan: Scan) -> Arrays:
        return {"edges": logarithm_of_stretches(scan, volumes, shrinkage)}

    logarithm = partial(derived_of_series, run, "stretches", volumes, describe)
    return _InStretches((run,), logarithm if isinstance(run, CachedSummary) else cache(logarithm))
