"""The mean of each pair of networks' edges, and how it changes through a scan, as responses."""

from collections.abc import Iterator
from itertools import product
from typing import Self

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.networks import Pairs, pairs_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array, require
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.stats.families import Connectome, NetworkFamily
from feddose.stats.families.edges import EdgeTable
from feddose.stats.least_squares import ratio
from feddose.stats.rows import Row

#: The first three are channels, and so exist for edges too.
MEASURES = ("strength", "windowed strength", "drift", "fluctuation")
DRIFT = MEASURES.index("drift")
#: Among a task's approved values, it allows the windows' measures whatever ``model.dynamic`` is.
WINDOWS = "windows"
_UNITS = {"correlation": "Fisher z", "logarithm": "log-Euclidean connectivity"}


def measure_names(agreement: Agreement) -> tuple[str, ...]:
    """The measures that the study's windows give. The last two need two cosines or more."""
    return MEASURES if agreement.settings.connectivity.cosines > 1 else MEASURES[:DRIFT]


def _pair_measures(people: People, channels: Array, pairs: Pairs) -> Array:
    """The measures (people x measures * pairs), over the edges that each person has, else NaN.

    ``channels`` (people x channels x E) is overwritten. A scan that is a matrix has only the first.
    """
    present = np.array([each.features.present_regions for each in people.members])
    edges = edges_of(present.shape[1])
    seen = edges.among(present) & (edges.rows != edges.columns)
    channels *= seen[:, None]
    means = ratio(pairs.sums(channels), pairs.sums(seen)[:, None])
    means[[not each.features.has_windows for each in people.members], 1:] = np.nan
    if means.shape[1] > DRIFT:
        # A short or noisy scan fluctuates more everywhere, so the unit is its median edge.
        energies = np.einsum("bce,bce->be", channels[:, DRIFT:], channels[:, DRIFT:])
        medians = [_median(row[has]) for row, has in zip(energies, seen, strict=True)]
        fluctuation = ratio(np.linalg.norm(means[:, DRIFT:], axis=1), np.sqrt(medians)[:, None])
        # The first cosine falls with time, and a positive drift should be a rise.
        means = np.stack([means[:, 0], means[:, 1], -means[:, DRIFT], fluctuation], axis=1)
    return means.reshape(len(people), -1)


def _median(values: Array) -> float:
    """The upper median, or zero of no values."""
    return np.partition(values, len(values) // 2)[len(values) // 2] if len(values) else 0


class NetworkPairs(NetworkFamily):
    """They run measure by measure, and within each by pair. Only ``strength`` is of ``measure``."""

    about = "each pair of networks"
    name, title, rank = "network_pairs", "Network pairs", 0
    #: Whether the windows' measures follow ``strength``.
    dynamic: bool

    @classmethod
    def of(cls, connectome: Connectome) -> Self:
        dynamic = connectome.agreement.settings.model.dynamic
        return cls(measure=connectome.measure, networks=connectome.networks, dynamic=dynamic)

    @property
    def pairs(self) -> Pairs:
        return pairs_of(self.networks)

    def measures(self, agreement: Agreement) -> tuple[str, ...]:
        return measure_names(agreement) if self.dynamic else MEASURES[:1]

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
        measure = _UNITS[self.measure] if row.measure == MEASURES[0] else row.measure
        return {"Pair": f"within {a}" if a == b else f"{a} with {b}", "Measure": measure}

    def leads(self, row: Row) -> bool:
        return bool(row.measure == MEASURES[0])

    @property
    def file_prefix(self) -> str:
        return ""

    @property
    def reads_windows(self) -> bool:
        return self.dynamic

    def size(self, agreement: Agreement) -> int:
        return len(self.measures(agreement)) * len(self.pairs)

    def corrected_with(self, agreement: Agreement) -> Array:
        """Each measure is a family of its own."""
        return np.arange(self.size(agreement)) // len(self.pairs)

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        has_windows = allowed.agreement.settings.model.dynamic or WINDOWS in allowed.approved
        require(has_windows or not self.dynamic, "measures")

    def _chunks(self, people: People, agreement: Agreement) -> Iterator[Array]:
        count, edges = (
            agreement.feature_shape[0] if self.dynamic else 1,
            edges_of(agreement.regions),
        )
        for _, chunk in people.chunks(count * len(edges)):
            channels = np.zeros((len(chunk), count, len(edges)), np.float32)
            if self.dynamic:
                np.divide(chunk.read(count)[0], edges.weights, out=channels)
            strengths = EdgeTable(chunk, self.measure)[np.arange(len(chunk)), :]
            channels[:, 0, edges.between] = np.nan_to_num(strengths)
            yield _pair_measures(chunk, channels, self.pairs)

    def table(self, site: SiteData, memory: Memory) -> Array:
        """The measures are read from the scans only in the first round that needs them."""
        # A subclass's further fields choose people, and change nobody's measures.
        key = NetworkPairs, self.model_dump_json(include=set(NetworkPairs.model_fields))
        if key not in site.derived:
            site.derived[key] = np.concatenate(list(self._chunks(site.people, site.agreement)))
        return np.asarray(site.derived[key])


FAMILY = NetworkPairs
