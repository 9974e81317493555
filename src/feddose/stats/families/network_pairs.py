"""The mean of each pair of networks' edges, and how it changes through a scan, as responses."""

from collections.abc import Iterator
from itertools import product
from typing import Self

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.lengths import shortest_lengths
from feddose.cohort.networks import Pairs, pairs_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.cache import EntryKind, derived_of_series
from feddose.connectivity.dynamics import drift_and_fluctuation, known_mean
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import Features
from feddose.core.message import Array, Arrays, require
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.stats.families import Connectome, NetworkFamily
from feddose.stats.families.edges import EdgeTable
from feddose.stats.least_squares import ratio
from feddose.stats.rows import Row
from feddose.study.records import Scan

#: The first two are static, and the others dynamic. The first three are also an edge's channels.
MEASURES = ("strength", "windowed strength", "drift", "fluctuation")
STRENGTH, WINDOWED = MEASURES[:2]
DRIFT = MEASURES.index("drift")
#: Among a task's approved values, it allows the windows' measures whatever ``model.dynamic`` is.
WINDOWS = "windows"
UNITS = {"correlation": "Fisher z", "logarithm": "log-Euclidean connectivity"}


def measure_names(agreement: Agreement) -> tuple[str, ...]:
    """The measures that the study's windows give. With one cosine, it follows no change in time."""
    return MEASURES if agreement.settings.connectivity.cosines > 1 else MEASURES[:DRIFT]


class NetworkPairs(NetworkFamily):
    """They run measure by measure, and within each by pair. Only ``strength`` is of ``measure``."""

    about = "each pair of networks"
    name, title, rank = "network_pairs", "Network pairs", 0
    #: Whether the measures that need a series follow ``strength``.
    dynamic: bool

    @classmethod
    def of(cls, connectome: Connectome) -> Self:
        dynamic, networks = connectome.agreement.settings.model.dynamic, connectome.networks
        return cls(measure=connectome.measure, comparable=True, networks=networks, dynamic=dynamic)

    @property
    def pairs(self) -> Pairs:
        return pairs_of(self.networks)

    def measures(self, agreement: Agreement) -> tuple[str, ...]:
        """The windowed strength repeats the strength, and falls with censoring, so has no test."""
        names = measure_names(agreement) if self.dynamic else (STRENGTH,)
        return tuple(name for name in names if not (self.comparable and name == WINDOWED))

    def labels(self, connectome: Connectome) -> dict[str, list[str]]:
        names = connectome.network_names
        responses = list(product(self.measures(connectome.agreement), self.pairs.ends))
        return {
            "network_a": [names[a] for _, (a, _) in responses],
            "network_b": [names[b] for _, (_, b) in responses],
            "measure": [measure for measure, _ in responses],
        }

    def in_words(self, row: Row) -> dict[str, str]:
        a, b = row.network_a, row.network_b
        measure = UNITS[self.measure] if row.measure == STRENGTH else row.measure
        return {"Pair": f"Within {a}" if a == b else f"{a} with {b}", "Measure": measure}

    def leads(self, row: Row) -> bool:
        return bool(row.measure == STRENGTH)

    @property
    def file_prefix(self) -> str:
        return ""

    @property
    def reads_windows(self) -> bool:
        return self.dynamic

    @property
    def kept(self) -> set[EntryKind]:
        more: set[EntryKind] = {"series"} if self.comparable else {"series", "logarithms"}
        return super().kept | more if self.dynamic else super().kept

    def size(self, agreement: Agreement) -> int:
        return len(self.measures(agreement)) * len(self.pairs)

    def corrected_with(self, agreement: Agreement) -> Array:
        """Each measure is a family of its own."""
        return np.arange(self.size(agreement)) // len(self.pairs)

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        has_windows = allowed.agreement.settings.model.dynamic or WINDOWS in allowed.approved
        require(has_windows or not self.dynamic, "measures")

    def _means(self, table: EdgeTable) -> Array:
        """Each pair's mean (people x pairs) over the edges that a person has, else NaN."""
        layout, means = edges_of(len(self.networks)), []
        for span, chunk in table.people.chunks(len(layout)):
            edges = np.full((len(chunk), len(layout)), np.nan, np.float32)
            edges[:, layout.between] = table[span.start + np.arange(len(chunk)), :]
            sums, counts = map(self.pairs.sums, (np.nan_to_num(edges), np.isfinite(edges)))
            means.append(ratio(sums, counts))
        return np.concatenate(means)

    def _changes(self, people: People, window: float) -> Iterator[Array]:
        """Each person's drift and fluctuation (2 * pairs), as means over runs. A matrix has NaN."""
        lengths = shortest_lengths(people) if self.comparable else {}
        for person in people.members:
            runs = [each.result for each in person.scans if each.result.has_windows]
            found = (self._changes_in(run, window, lengths.get(id(run))) for run in runs)
            changes = [each["both"] for each in found if each]
            yield known_mean(np.reshape(changes, (-1, 2 * len(self.pairs))))

    def _changes_in(self, run: Features, window: float, length: int | None) -> Arrays:
        def measured(scan: Scan) -> Arrays:
            networks, width = np.array(self.networks), round(window / scan.tr)
            return {"both": drift_and_fluctuation(scan, networks, width, length)}

        return derived_of_series(run, "changes", (self.networks, window, length), measured)

    def _measured(self, people: People, agreement: Agreement) -> Array:
        measures, window = self.measures(agreement), agreement.settings.connectivity.window
        columns = [self._means(EdgeTable(people, self.measure))]
        if WINDOWED in measures:
            columns.append(self._means(EdgeTable(people, "logarithm", MEASURES.index(WINDOWED))))
        if MEASURES[DRIFT] in measures:
            columns.append(np.array([*self._changes(people, window)]))
        return np.hstack(columns)

    def table(self, site: SiteData, memory: Memory) -> Array:
        """The measures are read from the scans only in the first round that needs them."""
        # A subclass's further fields choose people, and change nobody's measures.
        key = NetworkPairs, self.model_dump_json(include=set(NetworkPairs.model_fields))
        if key not in site.derived:
            site.derived[key] = self._measured(self.people(site), site.agreement)
        return np.asarray(site.derived[key])


FAMILY = NetworkPairs
