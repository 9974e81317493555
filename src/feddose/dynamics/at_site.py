"""A site's windows, centred on the site's own mean, and each person's time in each state."""

import weakref
from collections.abc import Iterator
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import cast

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.pairs import pairs_of
from feddose.cohort.people import Person
from feddose.connectivity.cache import CachedSummary
from feddose.connectivity.series import CachedSeries
from feddose.connectivity.summary import MeanOfRuns
from feddose.dynamics.windows import describe_windows, places
from feddose.message import Array, Arrays
from feddose.study.spec.settings import ConnectivitySettings

#: With more, a site's windows go to a nameless file, so that memory does not grow with the people.
_BYTES_IN_MEMORY = 2**20


def runs_of(person: Person) -> list[CachedSeries]:
    runs = person.features.runs if isinstance(person.features, MeanOfRuns) else [person.features]
    return [CachedSeries(cast(CachedSummary, run).path) for run in runs]


def too_short(person: Person, settings: ConnectivitySettings) -> list[bool]:
    """For each of the person's runs."""
    return [not len(places(run.scan(), settings)[2]) for run in runs_of(person)]


def long_enough(site: SiteData) -> Array:
    """Who has a run that is not too short."""
    if long_enough not in site.derived:
        settings = site.agreement.settings.connectivity
        found = [not all(too_short(person, settings)) for person in site.people.members]
        site.derived[long_enough] = np.array(found, bool)
    return np.asarray(site.derived[long_enough])


class SiteWindows:
    """Every array of windows is in the order of the people, their runs and time.

    A person whose scans are all too short has no window, and is not ``measured``.
    """

    def __init__(self, site: SiteData, networks: tuple[int, ...], seed: int) -> None:
        self.networks, pairs, people = networks, len(pairs_of(networks)), len(site.people)
        folder = str(site.cache) if site.cache else None
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        settings = site.agreement.settings.connectivity
        describe = partial(describe_windows, settings=settings, networks=networks, seed=seed)
        self.counts, self.excess = np.zeros(people, int), np.zeros((people, 2))
        follows, seconds = [np.zeros(0, bool)], [np.zeros(0)]
        total, having = np.zeros(pairs), np.zeros(pairs)
        for at, person in enumerate(site.people.members):
            described = (run.windows(describe, (networks, seed)) for run in runs_of(person))
            if runs := [run for run in described if run]:
                values = np.concatenate([run["pairs"] for run in runs])
                self._file.write(values.tobytes())
                known = np.isfinite(values).sum(axis=0)
                total += np.nansum(values, axis=0, dtype=float) / np.maximum(known, 1)
                having += known > 0
                self.counts[at] = len(values)
                self.excess[at] = np.mean([run["excess"] for run in runs], axis=0)
                follows += [run["follows"] for run in runs]
                seconds += [run["seconds"] for run in runs]
        self.follows, self.seconds = np.concatenate(follows), np.concatenate(seconds)
        self.measured = self.counts > 0
        self.person = np.repeat(np.arange(people), self.counts)
        #: A person's weights add up to one, so that long scans do not decide.
        self.weights = 1 / self.counts[self.person]
        #: For each pair, the people who have it, and their mean.
        self.having, self.mean = having, total / np.where(having, having, np.nan)

    def chunks(self) -> Iterator[tuple[slice, Array]]:
        """The centred windows. A pair that a scan lacks is at the site's mean."""
        pairs = len(self.mean)
        size = max(1, _BYTES_IN_MEMORY // (4 * pairs))
        self._file.seek(0)
        for first in range(0, len(self.person), size):
            values = np.frombuffer(self._file.read(4 * pairs * size), np.float32)
            centred = values.reshape(-1, pairs) - self.mean
            centred[np.isnan(centred)] = 0
            yield slice(first, first + size), centred

    def nearest(self, fits: Arrays) -> Arrays:
        """For each set of centroids, every window's nearest."""
        found = {name: np.empty(len(self.person), np.uint8) for name in fits}
        for rows, values in self.chunks():
            for name, centroids in fits.items():
                halves = np.square(centroids).sum(axis=1) / 2
                found[name][rows] = (values @ centroids.T - halves).argmax(axis=1)
        return found

    def by_person(self, cells: Array, count: int, values: Array | None = None) -> Array:
        """(people x count): the sum of ``values`` over a person's windows in each cell."""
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
    """Every round asks for the same."""
    if getattr(site.derived.get(SiteWindows), "networks", None) != networks:
        site.derived[SiteWindows] = SiteWindows(site, networks, seed)
    windows: SiteWindows = site.derived[SiteWindows]
    return windows
