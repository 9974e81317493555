"""The people of a site, and their features read in batches."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feddose.cohort.outcome import BINARY, CONTINUOUS, Outcome
from feddose.cohort.setup import COVARIATES, VENDORS, Setup
from feddose.connectivity.edges import Floats, edges_of
from feddose.connectivity.summary import Features, MeanOfRuns
from feddose.study.records import Participant, UsableScan
from feddose.study.scanners import facts_of, scanners_of

_NUMBERS_PER_CHUNK = 2**21


@dataclass(frozen=True)
class Person:
    """A person with all their runs. ``covariates`` follow ``COVARIATES``: NaN if missing."""

    participant: Participant
    family: str
    features: Features
    covariates: NDArray[np.float64]
    #: The runs, whose results are ``Features``. The first one's row is ``participant``.
    scans: tuple[UsableScan[Any], ...]
    #: Where the study predicts a number: its mean over the runs.
    outcome: float | None = None
    #: Equal for those of a site whose scans are from the same scanners, in the same shares.
    scanner: str = ""

    @classmethod
    def of(cls, runs: Sequence[UsableScan[Any]]) -> "Person":
        """Join one person's runs, by the mean of their features, covariates and outcome."""
        first, results = runs[0], tuple(run.result for run in runs)
        table = np.array([_covariates(run) for run in runs], dtype=np.float64)
        known = np.isfinite(table).sum(axis=0)
        covariates = np.nansum(table, axis=0) / np.where(known, known, np.nan)
        numbers = [run.participant.outcome for run in runs if run.participant.outcome is not None]
        outcome = statistics.mean(numbers) if numbers else None
        features = first.result if len(runs) == 1 else MeanOfRuns(results)
        return cls(first.participant, first.family, features, covariates, tuple(runs), outcome)

    @property
    def later_runs(self) -> tuple[Participant, ...]:
        """The rows of the runs after the first."""
        return tuple(scan.participant for scan in self.scans[1:])

    def runs(self) -> list["Person"]:
        """Return each scan as a person of its own."""
        return [Person.of([scan]) for scan in self.scans] if self.scans[1:] else [self]

    @cached_property
    def empty_edges(self) -> NDArray[np.intp]:
        """The edges with an end in an empty region. Some are listed twice."""
        present = self.features.present_regions
        return edges_of(len(present)).index[~present].ravel()


def _covariates(scan: UsableScan[Any]) -> list[float | None]:
    """Return a scan's values of ``COVARIATES``, with ``None`` where missing."""
    row = scan.participant
    words = (row.scanner_vendor or "").casefold().replace("general electric", "ge").split()
    values: dict[str, float | None] = {
        "tr": scan.tr,
        "sex": None if row.sex is None else float(row.sex == "F"),
        **{vendor: float(vendor in words) if words else None for vendor in VENDORS},
        # The outcome is never also a phenotype, a covariate or part of the confounds control.
        str(row.outcome_column): None,
    }
    return [values[name] if name in values else getattr(row, name) for name in COVARIATES]


def _with_scanners(site: Sequence[Person]) -> Iterator[Person]:
    """Name the scanner of each of one site's people.

    The mean of scans from two scanners holds a part of each one's effect. So such a person is like
    nobody of either scanner, but only like those who have the same mixture.
    """
    scans = [scan for person in site for scan in person.scans]
    predicted = {scan.participant.outcome_column or "" for scan in scans}
    names = iter(scanners_of([facts_of(scan.participant, scan.tr) for scan in scans], predicted))
    for person in site:
        runs = len(person.scans)
        counts = sorted(Counter(islice(names, runs)).items())
        mixture = " + ".join(f"{count / runs:.0%} {name}" for name, count in counts)
        yield replace(person, scanner=mixture if counts[1:] else counts[0][0])


@dataclass(frozen=True)
class People:
    """People in a fixed order, which every array about them follows.

    In shapes, B is the people and E the edges. The channels are the whole scan and then the
    cosines.
    """

    members: tuple[Person, ...]

    @classmethod
    def from_scans(cls, scans: Iterable[UsableScan[Any]]) -> "People":
        """Join each person's runs, whose results are ``Features``. Sort by site, then id."""
        runs = defaultdict(list)
        for scan in scans:
            runs[scan.participant.site, scan.participant.participant_id].append(scan)
        people = (Person.of(runs[key]) for key in sorted(runs))
        sites = groupby(people, key=lambda person: person.participant.site)
        return cls(tuple(person for _, site in sites for person in _with_scanners([*site])))

    def __len__(self) -> int:
        return len(self.members)

    def take(self, chosen: NDArray[Any] | slice) -> "People":
        """Return the people at these positions, or where this mask is true."""
        return replace(self, members=tuple(self.members[at] for at in np.arange(len(self))[chosen]))

    def edge_counts(self) -> Floats:
        """Count, for each edge, the people who have both its regions."""
        present = np.array([each.features.present_regions for each in self.members], np.float32)
        edges = edges_of(present.shape[1])
        return np.asarray((present.T @ present)[edges.rows, edges.columns])

    @cached_property
    def labels(self) -> Floats:
        """One for a case, zero for a control, and NaN without a diagnosis."""
        return np.array([each.participant.label for each in self.members], dtype=np.float32)

    @property
    def outcome(self) -> Outcome:
        return CONTINUOUS if self.members and self.members[0].outcome is not None else BINARY

    @cached_property
    def truth(self) -> NDArray[Any]:
        """Each person's value of the outcome."""
        is_number = self.outcome.is_number
        return np.array([each.outcome for each in self.members]) if is_number else self.labels

    @cached_property
    def classes(self) -> Floats:
        """Each person's ``Outcome.classes``, worked out site by site."""
        classes = np.empty(len(self), dtype=np.float32)
        for members in self.by_site().values():
            classes[members] = self.outcome.classes(self.truth[members])
        return classes

    @cached_property
    def sites(self) -> NDArray[np.object_]:
        """Each person's site. Only a pooled control sees more than one."""
        return np.array([each.participant.site for each in self.members], dtype=object)

    @cached_property
    def covariates(self) -> NDArray[np.float64]:
        return np.array([each.covariates for each in self.members]).reshape(-1, len(COVARIATES))

    def covariate(self, name: str) -> NDArray[np.float64]:
        return self.covariates[:, COVARIATES.index(name)]

    def age_bands(self, cuts: Sequence[float]) -> NDArray[np.intp]:
        """Return each person's band, or -1 without an age. A band starts at each cut, in years."""
        ages = self.covariate("age")
        return np.where(np.isfinite(ages), np.searchsorted(cuts, ages, side="right"), -1)

    def by_site(self) -> dict[str, NDArray[np.bool_]]:
        """Return a mask of each site's people, in the order of the sites' names."""
        return {site: self.sites == site for site in sorted(set(self.sites))}

    @cached_property
    def scanners(self) -> NDArray[np.intp]:
        """Each person's place among these people's scanners. No two sites share one."""
        names = [(each.participant.site, each.scanner) for each in self.members]
        places = {name: place for place, name in enumerate(sorted(set(names)))}
        return np.array([places[name] for name in names], dtype=np.intp)

    @property
    def further_scanners(self) -> int:
        """How many scanners there are beyond one to a site."""
        return len(set(self.scanners)) - len(set(self.sites))

    def by_scanner(self) -> list[NDArray[np.bool_]]:
        """Return a mask of each scanner's people. Most sites have one scanner."""
        return [self.scanners == place for place in np.unique(self.scanners)]

    def read(self, channels: int) -> tuple[Floats, Floats]:
        """Return the first channels as stored (B x channels x E), and the residual energies."""
        read = (person.features.read(channels) for person in self.members)
        values, residuals = zip(*read, strict=True)
        return np.stack(values), np.array(residuals, dtype=np.float32)

    def centred(self, setup: Setup, channels: int | None = None) -> tuple[Floats, Floats]:
        """Return the same as ``read``, centred and scaled by a set-up."""
        mean, scale = setup.mean[:channels], setup.scale[:channels, None]
        values, residuals = np.empty((len(self), *mean.shape), np.float32), []
        for person, row in zip(self.members, values, strict=True):
            # One scan at a time, since it is then in the core's cache.
            stored, residual = person.features.read(len(mean))
            residuals.append(residual)
            np.subtract(stored, mean, out=row)
            row *= scale
            if not person.features.has_windows:
                row[1:] = 0
        return self._masked(values, setup), np.array(residuals, np.float32) * setup.scale[-1] ** 2

    def mixtures(self, setup: Setup, mixing: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield ``mixing @ channels`` for each chunk of ``stream``, without forming channels."""
        mean = setup.mean[: mixing.shape[1]]
        weights = (mixing * setup.scale[: len(mean)]).astype(np.float32)
        centre = weights @ mean
        for rows, chunk in self.chunks(centre.size):
            values = np.empty((len(chunk), *centre.shape), np.float32)
            for person, row in zip(chunk.members, values, strict=True):
                np.dot(weights, person.features.read(len(mean))[0], out=row)
            values -= centre
            yield rows, chunk._masked(values, setup)

    def _masked(self, values: Floats, setup: Setup) -> Floats:
        for person, row in zip(self.members, values, strict=True):
            if len(empty := person.empty_edges):
                row[:, empty] = 0
        values[:, :, setup.unseen_edges] = 0
        return values

    def chunks(self, numbers_each: int) -> Iterator[tuple[slice, "People"]]:
        """Yield a few people at a time, so that memory does not grow with the site."""
        size = max(2, _NUMBERS_PER_CHUNK // numbers_each)
        for first in range(0, len(self), size):
            rows = slice(first, first + size)
            yield rows, replace(self, members=self.members[rows])

    def stream(self, setup: Setup, channels: int | None = None) -> Iterator[tuple[slice, Floats]]:
        """Yield everyone's centred channels (B x channels x E), a chunk at a time."""
        for rows, chunk in self.chunks(setup.mean[:channels].size):
            yield rows, chunk.centred(setup, channels)[0]
