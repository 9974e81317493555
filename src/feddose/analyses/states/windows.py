"""A site's sliding windows as network pairs' mean Fisher z, and those of stationary surrogates."""

import zlib
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from feddose.cohort.holding import SiteData
from feddose.cohort.networks import pairs_of
from feddose.cohort.people import Person
from feddose.connectivity.cache import CachedSeries, CachedSummary
from feddose.connectivity.edges import CPU
from feddose.connectivity.logarithm import unit_columns
from feddose.connectivity.summary import MeanOfRuns
from feddose.core.cache import Spill
from feddose.core.compute import generator
from feddose.core.message import Array, Arrays
from feddose.study.records import Scan
from feddose.study.scans.scan import window_starts, window_volumes
from feddose.study.spec.settings import ConnectivitySettings

#: Two copies of one region get a large Fisher z in single precision, and not an infinite one.
_NEARLY_ONE = 1 - 1e-6
#: With more, a product of (1 + r) / (1 - r) could overflow.
_MOST_FACTORS = 48
LEAST_WINDOWS = 3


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
            ratio = (1 + r) / np.subtract(1, r, out=r)
            for at in range(0, size, _MOST_FACTORS):
                product = ratio[:, at : at + _MOST_FACTORS].prod(axis=1, dtype=float)
                total[:, network] += np.log(product) @ members[first:]
    edges = np.outer(sizes, sizes) - np.diag(sizes)
    means = np.concatenate(sums) / np.where(edges, 2 * edges, np.nan)
    return np.asarray(means[:, *np.triu_indices(count)])


def describe_windows(
    scan: Scan, settings: ConnectivitySettings, networks: tuple[int, ...], seed: int
) -> Arrays:
    """All that states need of a scan whose regions are standardised. Empty if it is too short.

    ``pairs`` holds the windows in order, ``follows`` whether each is one step after the last, and
    ``seconds`` that step. ``excess`` is the logarithm of their variance over a surrogate's, with
    every kept volume and then without the spikes.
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

    def excess(kept: Array, real: Array | None = None) -> float:
        if len(spaced := window_starts(kept, width, stride, scan.seams)[apart]) < 2:
            return 0.0
        real = pair_means(series, kept, spaced, width, present, count) if real is None else real
        made = pair_means(
            surrogate(series, kept, scan.seams, rng), kept, spaced, width, present, count
        )
        variances = np.nansum(np.var([real, made], axis=1), axis=1)
        return float(np.log(variances[0] / variances[1])) if variances.all() else 0.0

    plain, struck = excess(kept, pairs[apart]), kept & spikes(series, kept)
    runs = np.searchsorted(scan.seams, starts, "right")
    return {
        "pairs": pairs.astype(np.float32),
        "follows": np.append(False, (np.diff(starts) == stride) & (np.diff(runs) == 0)),
        "seconds": np.full(len(starts), stride * scan.tr),
        "excess": np.array([plain, excess(kept & ~struck) if struck.any() else plain]),
    }


#: Volumes that join a run's end to its beginning.
_BRIDGE = 12
_REFINEMENTS = 3
_SMOOTHED_BINS = 5
#: Of the mean power. A filter's stop band has next to none, which cannot be inverted.
_LEAST_POWER = 1e-4


def _completed(run: Array, kept: Array) -> Array:
    """The run as a circle, whose unseen volumes are those most likely under its mean spectrum.

    Zeros there, or a jump from the end to the beginning, would whiten the surrogate. Its windows
    would then vary too little, and any smooth noise would show an excess.
    """
    length = fft.next_fast_len(len(run) + _BRIDGE, real=True)
    circle = np.zeros((length, run.shape[1]), np.float32)
    circle[np.flatnonzero(kept)] = (seen := run[kept]) - seen.mean(axis=0)
    unseen = np.append(np.flatnonzero(~kept), np.arange(len(run), length))
    for _ in range(_REFINEMENTS):
        spectra = fft.rfft(circle, axis=0)
        power = np.vecdot(spectra, spectra).real
        power = uniform_filter1d(power, _SMOOTHED_BINS) + _LEAST_POWER * power.mean() + 1e-30
        precision = fft.irfft(1 / power, length)[unseen[:, None] - np.arange(length)]
        circle[unseen] -= np.linalg.solve(precision[:, unseen], precision @ circle)
    return circle


def surrogate(
    series: Array, kept: Array, seams: tuple[int, ...], rng: np.random.Generator
) -> Array:
    """Each run with random phases. All regions get the same, which keeps the cross-spectra."""
    made = np.zeros(series.shape)
    for first, last in pairwise([0, *seams, len(series)]):
        if kept[first:last].any():
            circle = _completed(series[first:last], kept[first:last])
            # White noise has uniform phases, and real ones where a real series must.
            turns = np.exp(1j * np.angle(fft.rfft(rng.standard_normal(len(circle)))))
            turned = fft.irfft(
                fft.rfft(circle, axis=0) * turns.astype(np.complex64)[:, None], len(circle), axis=0
            )
            made[first:last] = turned[: last - first]
    return made


def spikes(series: Array, kept: Array) -> Array:
    """The volumes whose root mean square lies above the upper fence of a box plot."""
    sizes = np.sqrt(np.square(series).mean(axis=1))
    lower, upper = np.percentile(sizes[kept], [25, 75])
    return np.asarray(sizes > upper + 1.5 * (upper - lower))


#: With more, a site's windows go to a nameless file, so that memory does not grow with the people.
_BYTES_IN_MEMORY = 2**20


def runs_of(person: Person) -> list[CachedSeries]:
    runs = person.features.runs if isinstance(person.features, MeanOfRuns) else [person.features]
    return [CachedSeries(cast(CachedSummary, run).path) for run in runs]


def too_short(person: Person, settings: ConnectivitySettings) -> list[bool]:
    """Whether each of the person's runs is too short for brain states."""
    return [not len(places(run.scan(), settings)[2]) for run in runs_of(person)]


def long_enough(site: SiteData) -> Array:
    """Which of the site's people have a run that is not too short."""
    if long_enough not in site.derived:
        settings = site.agreement.settings.connectivity
        has_run = [not all(too_short(person, settings)) for person in site.people.members]
        site.derived[long_enough] = np.array(has_run, bool)
    return np.asarray(site.derived[long_enough])


class SiteWindows:
    """All of a site's windows, in the order of the people, their runs and time.

    A person whose scans are all too short has no window, and is not ``measured``.
    """

    def __init__(self, site: SiteData, networks: tuple[int, ...], seed: int) -> None:
        self.networks, pairs, people = networks, len(pairs_of(networks)), len(site.people)
        self._spill, size = (
            Spill(site.cache, _BYTES_IN_MEMORY),
            max(1, _BYTES_IN_MEMORY // 4 // pairs),
        )
        waiting = np.zeros((0, pairs), np.float32)
        settings = site.agreement.settings.connectivity
        describe = partial(describe_windows, settings=settings, networks=networks, seed=seed)
        self.counts, self.excess = np.zeros(people, int), np.zeros((people, 2))
        follows, seconds = [np.zeros(0, bool)], [np.zeros(0)]
        total, having = np.zeros(pairs), np.zeros(pairs)
        for at, person in enumerate(site.people.members):
            described = (run.windows(describe, (networks, seed)) for run in runs_of(person))
            if runs := [run for run in described if run]:
                values = np.concatenate([run["pairs"] for run in runs])
                # Chunks of one size, since each costs every round a few calls for each fit.
                waiting = np.concatenate([waiting, values])
                while len(waiting) >= size:
                    self._spill.append(waiting[:size])
                    waiting = waiting[size:]
                known = np.isfinite(values).sum(axis=0)
                total += np.nansum(values, axis=0, dtype=float) / np.maximum(known, 1)
                having += known > 0
                self.counts[at] = len(values)
                self.excess[at] = np.mean([run["excess"] for run in runs], axis=0)
                follows += [run["follows"] for run in runs]
                seconds += [run["seconds"] for run in runs]
        if len(waiting):
            self._spill.append(waiting)
        self.follows, self.seconds = np.concatenate(follows), np.concatenate(seconds)
        self.measured = self.counts > 0
        self.person = np.repeat(np.arange(people), self.counts)
        #: A person's weights add up to one, so that long scans do not decide.
        self.weights = 1 / self.counts[self.person]
        #: For each pair, the people who have it, and their mean.
        self.having, self.mean = having, total / np.where(having, having, np.nan)

    def chunks(self) -> Iterator[tuple[slice, Array]]:
        """Some windows' places, and their values (windows x pairs) less the site's mean.

        A pair that a scan lacks is at that mean.
        """
        first = 0
        for values in self._spill:
            centred = values - self.mean
            centred[np.isnan(centred)] = 0
            yield slice(first, first + len(values)), centred
            first += len(values)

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
        people = len(self.counts)
        return np.bincount(self.person * count + cells, values, people * count).reshape(-1, count)

    def time_in(self, states: Array, count: int) -> Arrays:
        """Each person's measures, by state. NaN for the unmeasured, and for a stay never made.

        A window that does not follow the last begins a stay, and is no transition.
        """
        before = np.roll(states, 1).astype(int)
        moved = self.follows & (states != before)
        stays = self.by_person(states, count, moved | ~self.follows)
        occupancy = self.by_person(states, count, self.weights)
        transitions = self.by_person(before * count + states, count**2, moved)
        return {
            "occupancy": np.where(self.measured[:, None], occupancy, np.nan),
            "dwell_seconds": self.by_person(states, count, self.seconds)
            / np.where(stays, stays, np.nan),
            "stays": stays,
            "transitions": transitions.reshape(-1, count, count),
            "minutes": np.bincount(self.person, self.seconds * self.follows, len(stays)) / 60,
        }


def windows_at(site: SiteData, networks: tuple[int, ...], seed: int) -> SiteWindows:
    """The site's windows, which are cut once for all the rounds."""
    if getattr(site.derived.get(SiteWindows), "networks", None) != networks:
        site.derived[SiteWindows] = SiteWindows(site, networks, seed)
    windows: SiteWindows = site.derived[SiteWindows]
    return windows
