"""A person's edges, and the measures of their network pairs, as a model's responses."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from feddose.cohort.holding import SiteData
from feddose.cohort.networks import UNASSIGNED, Pairs, find_networks, pairs_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.cache import Kept
from feddose.connectivity.edges import edges_of
from feddose.core.errors import InputError
from feddose.core.message import Array, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.stats.fit import summed_products
from feddose.stats.formula import Design
from feddose.stats.least_squares import ratio
from feddose.stats.responses import Responses
from feddose.study.limits import MOST_NETWORKS
from feddose.study.records import Atlas

#: Fisher's z of Pearson's r, or the entries of the whole scan's matrix logarithm.
Measure: TypeAlias = Literal["correlation", "logarithm"]
#: The first three are channels, and so exist for edges too.
MEASURES = ("strength", "windowed strength", "drift", "fluctuation")
DRIFT = 2


def kept_for(measure: Measure, *, dynamic: bool) -> set[Kept]:
    kept: set[Kept] = {"logarithms"} if dynamic else set()
    return kept | {"correlations" if measure == "correlation" else "logarithms"}


def measure_names(agreement: Agreement) -> tuple[str, ...]:
    return MEASURES if agreement.settings.connectivity.cosines > 1 else MEASURES[:DRIFT]


def require_few_networks(atlas: Atlas, found: int = 0) -> None:
    networks = found or len({region.network or UNASSIGNED for region in atlas.regions})
    if networks > MOST_NETWORKS:
        raise InputError(
            f"The regions fall into {networks} networks, past the limit of {MOST_NETWORKS}. "
            "Give the region table a network column with coarser networks."
        )


@dataclass(frozen=True)
class EdgeTable:
    """(people x edges), in the order of ``triu_indices(N, 1)``, read as it is indexed."""

    people: People
    measure: Measure

    def __getitem__(self, rows_and_span: tuple[Array, slice], /) -> Array:
        rows, span = rows_and_span
        features = [self.people.members[at].features for at in rows]
        if self.measure == "correlation":
            return np.stack([each.fisher_z(span) for each in features])
        present = np.array([each.present_regions for each in features])
        edges = edges_of(present.shape[1])
        wanted = edges.between[span]
        values = np.stack([each.read(1)[0][0, wanted] for each in features]) / edges.weights[wanted]
        values[~(present[:, edges.rows[wanted]] & present[:, edges.columns[wanted]])] = np.nan
        return np.asarray(values)


class _OfConnectome(Responses):
    measure: Measure

    def check(self, allowed: Allowed) -> None:
        require(self.measure in allowed.approved, "measure")


class Edges(_OfConnectome):
    about = "each connection"

    def size(self, agreement: Agreement) -> int:
        return agreement.regions * (agreement.regions - 1) // 2

    def table(self, site: SiteData, memory: Memory) -> EdgeTable:
        return EdgeTable(site.people, self.measure)


def seen_edges(people: People) -> Array:
    """(people x E): the edges between two regions that a person has."""
    present = np.array([each.features.present_regions for each in people.members])
    edges = edges_of(present.shape[1])
    seen: Array = edges.among(present) & (edges.rows != edges.columns)
    return seen


def pair_measures(people: People, channels: Array, seen: Array, pairs: Pairs) -> Array:
    """(people x measures * pairs): means over the edges that are ``seen``, else NaN.

    ``channels`` (people x channels x E) is used up. A scan that is a matrix has only the first.
    """
    channels *= seen[:, None]
    means = ratio(pairs.sums(channels), pairs.sums(seen)[:, None])
    means[[not each.features.has_windows for each in people.members], 1:] = np.nan
    if means.shape[1] > DRIFT:
        # A short or noisy scan fluctuates more everywhere, so the unit is its own median edge.
        sizes = np.einsum("bce,bce->be", channels[:, DRIFT:], channels[:, DRIFT:])
        known = (own[has] for own, has in zip(sizes, seen, strict=True))
        typical = [
            np.partition(own, len(own) // 2)[len(own) // 2] if len(own) else 0 for own in known
        ]
        size = ratio(np.linalg.norm(means[:, DRIFT:], axis=1), np.sqrt(typical)[:, None])
        # The first cosine falls with time, and a positive drift should be a rise.
        means = np.stack([means[:, 0], means[:, 1], -means[:, DRIFT], size], axis=1)
    return means.reshape(len(people), -1)


class NetworkPairs(_OfConnectome):
    """Measure by measure, and within each the pairs. Only ``strength`` is of ``measure``."""

    about = "each pair of networks"
    #: Each region's network.
    networks: tuple[Annotated[int, Field(ge=0, lt=MOST_NETWORKS)], ...]
    #: Whether the windows' measures follow ``strength``.
    dynamic: bool

    @cached_property
    def pairs(self) -> Pairs:
        return pairs_of(self.networks)

    def names(self, agreement: Agreement) -> tuple[str, ...]:
        return measure_names(agreement) if self.dynamic else MEASURES[:1]

    def size(self, agreement: Agreement) -> int:
        return len(self.names(agreement)) * len(self.pairs)

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        agreement = allowed.agreement
        require(len(self.networks) == agreement.regions, "networks")
        require(self.networks == (named_networks(agreement) or [self.networks])[0], "networks")
        require(agreement.settings.model.dynamic or not self.dynamic, "measures")

    def chunks(self, people: People, agreement: Agreement) -> Iterator[Array]:
        """(people x measures * pairs), a few people at a time."""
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
            yield pair_measures(chunk, channels, seen_edges(chunk), self.pairs)

    def table(self, site: SiteData, memory: Memory) -> Array:
        """Read from the scans only in the first round that needs it."""
        state, name = memory.recall(), np.frombuffer(self.model_dump_json().encode(), np.uint8)
        if not np.array_equal(state.get("pairs_of", ()), name):
            measures = np.concatenate(list(self.chunks(site.people, site.agreement)))
            memory.keep(state := state | {"pairs_of": name, "pairs": measures})
        return state["pairs"]


def named_networks(agreement: Agreement) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """Each region's network and the networks' names, if the atlas has any."""
    named = any(region.network for region in agreement.atlas.regions)
    return find_networks(agreement, np.zeros(0, np.float32), 0) if named else None


def networks_of(
    coordinator: Coordinator, design: Design, edges: Edges
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The atlas's, or else communities of the mean edges, which takes their ``AskProducts``."""
    agreement = coordinator.agreement
    if named := named_networks(agreement):
        return named
    totals, layout = summed_products(coordinator, design, edges), edges_of(agreement.regions)
    mean = np.zeros(len(layout), np.float32)
    mean[layout.between] = np.concatenate([each.y / np.maximum(each.people, 1) for each in totals])
    found = find_networks(agreement, mean, coordinator.address.split.seed)
    require_few_networks(agreement.atlas, len(found[1]))
    return found
