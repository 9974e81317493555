"""A site's sliding windows as network pairs' mean Fisher z, and the time in each state."""

import hashlib
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from feddose.analyses.states.scanners import Centring, mean_of, scanner_mean
from feddose.analyses.states.surrogates import spikes, surrogate, tail_weight
from feddose.cohort.holding import SiteData
from feddose.cohort.networks import pairs_of
from feddose.cohort.people import Person
from feddose.cohort.visits import Visits
from feddose.connectivity.cache import derived_of_series
from feddose.connectivity.edges import CPU
from feddose.connectivity.logarithm import unit_columns
from feddose.core.cache import Spill
from feddose.core.compute import generator
from feddose.core.message import Array, Arrays
from feddose.stats.least_squares import ratio
from feddose.study.records import Scan, UsableScan
from feddose.study.scans.scan import window_starts, window_volumes
from feddose.study.spec.settings import ConnectivitySettings

#: Two copies of one region get a large Fisher z in single precision, and not an infinite one.
_NEARLY_ONE = 1 - 1e-6
#: With more, a product of (1 + r) / (1 - r) could overflow.
_MOST_FACTORS = 48
LEAST_WINDOWS = 3
#: Of its volumes. A window with fewer is noisier, and so leaves its state more often by chance.
WELL_OBSERVED = 0.75


def places(scan: Scan, settings: ConnectivitySettings) -> tuple[int, int, Array]:
    """A scan's windows: their width and stride in volumes, and their first volumes.

    It has none, unless it has several and keeps enough volumes for two that do not overlap.
    """
    width, stride = window_volumes(scan.tr, settings.window, settings.step)
    starts = window_starts(scan.kept_volumes, width, stride, scan.seams)
    several = len(starts) >= LEAST_WINDOWS and scan.kept_volumes.sum() >= 2 * width
    return width, stride, starts if several else starts[:0]


def unit_windows(series: Array, kept: Array, starts: Array, width: int) -> Iterator[Array]:
    """A few windows Z at a time (windows x volumes x regions). Z'Z is a window's correlations."""
    regions = series.shape[1]
    size = max(1, CPU.chunk_numbers // (regions * max(width, regions // 4)))
    for first in range(0, len(starts), size):
        rows = starts[first : first + size, None] + np.arange(width)
        yield unit_columns(series[rows], kept[rows], not kept.all(), np.float32, CPU)


def pair_means(
    series: Array, kept: Array, starts: Array, width: int, networks: Array, count: int
) -> Array:
    """Each window's mean Fisher z in each pair (windows x pairs), or NaN for a pair with no edge.

    ``networks`` gives each column's network, of ``count``. Pairs are in the order of
    ``triu_indices(count)``.
    """
    order = np.argsort(networks, kind="stable")
    members = np.equal.outer(networks[order], np.arange(count)).astype(float)
    sizes = np.bincount(networks, minlength=count)
    sums = []
    for windows in unit_windows(series[:, order], kept, starts, width):
        sums.append(total := np.zeros((len(windows), count, count)))
        for network, (first, size) in enumerate(zip(sizes.cumsum() - sizes, sizes, strict=True)):
            # A network's rows of the upper triangle, which stay in the core's cache.
            r = windows[:, :, first : first + size].mT @ windows[:, :, first:]
            r[:, np.arange(size), np.arange(size)] = 0
            r.clip(-_NEARLY_ONE, _NEARLY_ONE, out=r)
            # Its logarithm is twice Fisher's z, so one logarithm of a product sums many.
            odds = (1 + r) / np.subtract(1, r, out=r)
            for at in range(0, size, _MOST_FACTORS):
                product = odds[:, at : at + _MOST_FACTORS].prod(axis=1, dtype=float)
                total[:, network] += np.log(product) @ members[first:]
    edges = np.outer(sizes, sizes) - np.diag(sizes)
    means = np.concatenate(sums) / np.where(edges, 2 * edges, np.nan)
    return np.asarray(means[:, *np.triu_indices(count)])


def describe_windows(
    scan: Scan, settings: ConnectivitySettings, networks: tuple[int, ...], seed: int
) -> Arrays:
    """All that states need of a scan whose regions are standardised. Empty if it is too short.

    ``pairs`` holds the windows in order, and ``follows`` whether each is one step after the last.
    ``exposure`` is that step in seconds where a window and its next are ``WELL_OBSERVED``, since
    only there can an exit be seen, and else zero. ``excess`` is the logarithm of the windows'
    variance over a surrogate's: with every kept volume, without the spikes, and as it counts in a
    study that has no spikes. Last comes the scan's ``tail_weight`` less the surrogate's.
    """
    width, stride, starts = places(scan, settings)
    if not len(starts):
        return {}
    series, kept = scan.series[:, scan.present_regions], scan.kept_volumes
    present, count = np.array(networks)[scan.present_regions], max(networks) + 1
    rng = generator(seed, "surrogate", zlib.crc32(series.tobytes()))

    pairs = pair_means(series, kept, starts, width, present, count)
    # Windows that overlap by more than half add little to a variance.
    apart = slice(None, None, max(1, width // 2 // stride))

    def excess(kept: Array, copy: Array, real: Array | None = None) -> float:
        if len(spaced := window_starts(kept, width, stride, scan.seams)[apart]) < 2:
            return 0.0
        real = pair_means(series, kept, spaced, width, present, count) if real is None else real
        made = pair_means(copy, kept, spaced, width, present, count)
        variances = np.nansum(np.var([real, made], axis=1), axis=1)
        return float(np.log(variances[0] / variances[1])) if variances.all() else 0.0

    copy, calm = surrogate(series, kept, scan.seams, rng), kept & ~spikes(series, kept)
    plain = without_spikes = excess(kept, copy, pairs[apart])
    if (calm != kept).any():
        without_spikes = excess(calm, surrogate(series, calm, scan.seams, rng))
    # Where filtered volumes are censored, a surrogate varies some 4% too little. The comparison
    # without spikes errs the other way by more, so such a scan always takes that.
    unspiked = plain if kept.all() else without_spikes
    tails = tail_weight(series, kept) - tail_weight(copy, kept)
    runs = np.searchsorted(scan.seams, starts, "right")
    follows = (np.diff(starts) == stride) & (np.diff(runs) == 0)
    is_observed = kept[starts[:, None] + np.arange(width)].mean(axis=1) >= WELL_OBSERVED
    return {
        "pairs": pairs.astype(np.float32),
        "follows": np.append(False, follows),
        "exposure": np.append(follows & is_observed[:-1] & is_observed[1:], 0) * stride * scan.tr,
        "excess": np.array([plain, without_spikes, unspiked, tails]),
    }


#: With more, a site's windows go to a nameless file, so that memory does not grow with the people.
_BYTES_IN_MEMORY = 2**20


def scan_key(scan: UsableScan[Any]) -> int:
    """A number by which a site's state names a scan, in whichever row a model puts it."""
    name = repr((scan.participant.participant_id, scan.session, scan.result.key))
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def too_short(person: Person, settings: ConnectivitySettings) -> list[bool]:
    """Whether each of the person's runs is too short for brain states."""
    scans = (scan for each in person.scans for scan in each.result.series())
    return [not len(places(scan, settings)[2]) for scan in scans]


def long_enough(site: SiteData) -> Array:
    """Which of the site's people have a run that is not too short."""
    if long_enough not in site.derived:
        settings = site.agreement.settings.connectivity
        has_run = [not all(too_short(person, settings)) for person in site.people.members]
        site.derived[long_enough] = np.array(has_run, bool)
    return np.asarray(site.derived[long_enough])


class SiteWindows:
    """All of a site's windows, in the order of the people, their ``scans`` and time.

    A person whose scans are all too short has no window, and is not ``measured``.
    """

    def __init__(
        self, site: SiteData, networks: tuple[int, ...], seed: int, saved: Centring | None = None
    ) -> None:
        self.asked, pairs, people = (networks, saved), len(pairs_of(networks)), len(site.people)
        self._spill = Spill(site.cache, _BYTES_IN_MEMORY)
        size, waiting = max(1, _BYTES_IN_MEMORY // 4 // pairs), np.zeros((0, pairs), np.float32)
        settings, visits = site.agreement.settings.connectivity, Visits.of(site.people)
        describe = partial(describe_windows, settings=settings, networks=networks, seed=seed)
        #: The scans that have windows.
        self.scans: list[UsableScan[Any]] = []
        # A row is one person on one scanner.
        runs, row_of_scan, means = [], [], np.full((len(visits.rows), pairs), np.nan)
        for at, row in enumerate(visits.rows.members):
            of_row = []
            for scan in row.scans:
                if run := derived_of_series(scan.result, "windows", (networks, seed), describe):
                    of_row.append(run.pop("pairs"))
                    self.scans.append(scan)
                    runs.append(run)
                    row_of_scan.append(at)
            # Chunks of one size, since each costs every round a few calls for each fit.
            waiting = np.concatenate([waiting, *of_row])
            while len(waiting) >= size:
                self._spill.append(waiting[:size])
                waiting = waiting[size:]
            if of_row:
                means[at] = mean_of(np.concatenate(of_row))[0]
        if len(waiting):
            self._spill.append(waiting)
        self.follows = np.concatenate([np.zeros(0, bool), *(run["follows"] for run in runs)])
        self.exposure = np.concatenate([np.zeros(0), *(run["exposure"] for run in runs)])
        #: Each window's place among the ``scans``, and among the people.
        self.scan = np.repeat(np.arange(len(runs)), [len(run["follows"]) for run in runs])
        person_of_scan = visits.person[row_of_scan]
        self.person = person_of_scan[self.scan]
        self.counts = np.bincount(self.person, minlength=people)
        self.measured = self.counts > 0
        #: A person's weights add up to one, so that long scans do not decide.
        self.weights = 1 / self.counts[self.person]
        #: Each person's mean of their scans' ``excess``.
        self.excess = _means_by(
            person_of_scan, np.reshape([r["excess"] for r in runs], (-1, 4)), people
        )
        #: Each person's mean window (people x pairs).
        self.means = _means_by(visits.person, means, people)
        batch, has_windows = visits.batch, np.isin(range(len(means)), row_of_scan)
        batches, self._scanner_of_scan = np.unique(batch[row_of_scan], return_inverse=True)
        self.scanners = [
            scanner_mean(site, visits.rows.take(rows), means[rows], saved)
            for rows in (has_windows & (batch == each) for each in batches)
        ]
        self._centres = np.reshape([each.mean for each in self.scanners], (-1, pairs))

    @property
    def scanner(self) -> Array:
        """Each window's place among the ``scanners``."""
        return self._scanner_of_scan[self.scan]

    def chunks(self) -> Iterator[tuple[slice, Array]]:
        """Some windows' places, and their values (windows x pairs) less their scanner's mean.

        A pair that a scan lacks is at that mean.
        """
        first, scanner = 0, self.scanner
        for values in self._spill:
            rows, first = slice(first, first + len(values)), first + len(values)
            centred = values - self._centres[scanner[rows]]
            centred[np.isnan(centred)] = 0
            yield rows, centred

    def nearest(self, fits: Arrays) -> Arrays:
        """For each set of centroids, every window's nearest."""
        nearest = {name: np.empty(len(self.person), np.uint8) for name in fits}
        for rows, values in self.chunks():
            for name, centroids in fits.items():
                halves = np.square(centroids).sum(axis=1) / 2
                nearest[name][rows] = (values @ centroids.T - halves).argmax(axis=1)
        return nearest

    def by_person(self, cells: Array, count: int, values: Array | None = None) -> Array:
        """The sums (people x count) of ``values`` over a person's windows in each of the cells."""
        return _sums_by(self.person, len(self.counts), cells, count, values)

    def time_in(self, states: Array, count: int) -> Arrays:
        """Each person's measures by state, and the ``scan_times`` that a model's rows add up.

        Dwell time is exposure over exits, and NaN without an exit. A window that does not follow
        the last begins a stay, and is no transition.
        """
        after, exposed = np.roll(states, -1).astype(int), self.exposure
        leaves = (exposed > 0) & (states != after)
        begins = ~self.follows | (states != np.roll(states, 1))
        exposure, exits = (self.by_person(states, count, each) for each in (exposed, leaves))
        occupancy = self.by_person(states, count, self.weights)
        transitions = self.by_person(states.astype(int) * count + after, count**2, leaves)
        # The exits that a window would have at its scanner's rate, since noise shortens all stays.
        cell = self.scanner * count + states
        rates = ratio(np.bincount(cell, leaves), np.bincount(cell, exposed))
        expected = exposed * np.nan_to_num(rates)[cell]
        by_scan = partial(_sums_by, self.scan, len(self.scans), states, count)
        return {
            "occupancy": np.where(self.measured[:, None], occupancy, np.nan),
            "dwell_seconds": ratio(exposure, exits),
            "exposure_seconds": exposure,
            "stays": self.by_person(states, count, begins),
            "transitions": transitions.reshape(-1, count, count),
            "scan_keys": np.array([*map(scan_key, self.scans)], np.int64),
            "scan_times": np.stack([*map(by_scan, (None, exposed, leaves, expected))], axis=1),
        }


def _sums_by(groups: Array, size: int, cells: Array, count: int, values: Array | None) -> Array:
    """The sums (``size`` groups x ``count`` cells) of the values, or else the counts."""
    return np.bincount(groups * count + cells, values, size * count).reshape(-1, count)


def _means_by(person: Array, values: Array, people: int) -> Array:
    """Each person's mean (people x F) of their rows that have a value, or NaN."""
    totals = np.zeros((people, 2, values.shape[1]))
    np.add.at(totals, person, np.stack([np.nan_to_num(values), np.isfinite(values)], axis=1))
    return ratio(totals[:, 0], totals[:, 1])


def windows_at(
    site: SiteData, networks: tuple[int, ...], seed: int, saved: Centring | None = None
) -> SiteWindows:
    """The site's windows, which are cut once for all the rounds."""
    if getattr(site.derived.get(SiteWindows), "asked", None) != (networks, saved):
        site.derived[SiteWindows] = SiteWindows(site, networks, seed, saved)
    windows: SiteWindows = site.derived[SiteWindows]
    return windows
