"""What is compared between classes: a person's edges, and a few measures of each network pair."""

from collections.abc import Iterator
from typing import Annotated, Generic, Self

import numpy as np
from pydantic import Field, model_validator

from feddose.analyses.explain.groups import SiteGroups
from feddose.cohort.holding import SiteData
from feddose.cohort.networks import pairs_of
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array, Message
from feddose.federation.request import Allowed, Reply, Request
from feddose.federation.state import Memory
from feddose.stats.connectome import DRIFT, measure_names, pair_measures, seen_edges
from feddose.study.limits import MOST_NETWORKS


def edge_measure_names(agreement: Agreement) -> tuple[str, ...]:
    return measure_names(agreement)[: DRIFT + 1]


def edge_measures(people: People, setup: Setup, count: int = DRIFT + 1) -> Iterator[Array]:
    """Chunks of the first channels, centred (people x channels * E), with NaN for an edge that a
    person lacks. The edges that are compared in nobody are zero."""
    edges = edges_of(len(setup.modules))
    for rows, values in people.stream(setup, min(len(setup.mean), count)):
        # The first cosine falls with time, and a positive drift should be a rise.
        values[:, DRIFT:] *= -1
        for person, own in zip(people.members[rows], values, strict=True):
            own[:, person.empty_edges] = np.nan
            if not person.features.has_windows:
                own[1:] = np.nan
        values[..., edges.rows == edges.columns] = values[..., setup.unseen_edges] = 0
        yield values.reshape(len(values), -1)


class PairSpace(Message):
    """The set-up that centres the edges, and each region's network."""

    setup: Setup
    networks: tuple[Annotated[int, Field(ge=0, lt=MOST_NETWORKS)], ...]

    @model_validator(mode="after")
    def _one_network_each(self) -> Self:
        if len(self.networks) != len(self.setup.modules):
            raise ValueError("each region needs one network")
        return self

    def size(self, agreement: Agreement) -> int:
        return len(measure_names(agreement)) * len(pairs_of(self.networks))

    def measures(self, people: People) -> Array:
        """(people x measures * pairs): means over the edges that each person has, else NaN."""
        pairs, chunks = pairs_of(self.networks), []
        for rows, values in people.stream(self.setup):
            seen = seen_edges(chunk := people.take(rows))
            seen[:, self.setup.unseen_edges] = False
            chunks.append(pair_measures(chunk, values, seen, pairs))
        return np.concatenate(chunks)

    def recalled(self, people: People, memory: Memory) -> Array:
        """``measures``, read from the scans only in the first round that needs them."""
        state = memory.recall()
        if not np.array_equal(state.get("pair_networks", ()), self.networks):
            state = {"pair_networks": np.array(self.networks), "pairs": self.measures(people)}
            memory.keep(state)
        return state["pairs"]


class PairRequest(Request[Reply], Generic[Reply]):
    """A request about all of a site's people, in a space of network pairs."""

    space: PairSpace

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.space.setup.check(allowed.agreement, allowed.sites)

    def groups(self, site: SiteData) -> SiteGroups:
        return SiteGroups(site, self.space.setup.outcome)
