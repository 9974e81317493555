"""Brain networks: the atlas's, or communities of the mean connectivity, and each pair's edges."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement

import numpy as np
from scipy.sparse import csr_array

from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import Floats, edges_of
from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.study.limits import MOST_NETWORKS
from feddose.study.records import Atlas


@dataclass(frozen=True)
class Pairs:
    """Every unordered pair of networks, each network with itself included."""

    #: Each region's network.
    modules: tuple[int, ...]

    @cached_property
    def ends(self) -> list[tuple[int, int]]:
        """Each pair's two networks, in the order of ``triu_indices``."""
        return list(combinations_with_replacement(range(max(self.modules) + 1), 2))

    def __len__(self) -> int:
        return len(self.ends)

    @cached_property
    def of_edge(self) -> Array:
        """The pair that each of the E edges lies in."""
        edges, modules = edges_of(len(self.modules)), np.array(self.modules)
        pair: Array = edges_of(max(self.modules) + 1).index[
            modules[edges.rows], modules[edges.columns]
        ]
        return pair

    @cached_property
    def _members(self) -> csr_array:
        count = len(self.of_edge)
        entries = np.ones(count), (self.of_edge, np.arange(count))
        return csr_array(entries, shape=(len(self), count))

    def sums(self, values: Array) -> Array:
        """The sums (... x pairs) of values (... x E) over each pair's edges."""
        # Row by row, which spares a transposed copy of them all.
        summed = [self._members @ row for row in values.reshape(-1, values.shape[-1])]
        return np.reshape(summed, (*values.shape[:-1], len(self)))


@lru_cache(maxsize=8)
def pairs_of(modules: tuple[int, ...]) -> Pairs:
    return Pairs(modules)


UNASSIGNED = "Unassigned"
#: Every pair of modules is a block of its own, so the work grows with their square.
_MOST_MODULES = 64
_LEAST_NEIGHBOURS = 5
_LEAST_COMMUNITY = 2


def _communities(connectivity: Floats, seed: int) -> list[str | None]:
    """Louvain communities of the graph that joins each region to its strongest tenth."""
    import networkx

    regions = len(connectivity)
    np.fill_diagonal(connectivity, 0)
    nearest = np.argsort(-connectivity, axis=1, kind="stable")
    graph = networkx.empty_graph(regions)
    graph.add_weighted_edges_from(
        (region, other, float(connectivity[region, other]))
        for region in range(regions)
        for other in nearest[region, : max(_LEAST_NEIGHBOURS, regions // 10)].tolist()
        if connectivity[region, other] > 0
    )
    communities = sorted(networkx.community.louvain_communities(graph, seed=seed), key=min)
    large = [community for community in communities if len(community) >= _LEAST_COMMUNITY]
    names = {region: f"Module {at}" for at, members in enumerate(large, 1) for region in members}
    return [names.get(region) for region in range(regions)]


def networks_in_words(agreement: Agreement) -> str:
    """Where ``find_networks`` takes the networks from, for a report."""
    if any(region.network for region in agreement.atlas.regions):
        return "the atlas's networks"
    return "Louvain communities of the training people's mean connectivity"


def whole_brain(agreement: Agreement) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """All the regions as one network, in the form that ``find_networks`` gives."""
    return (0,) * agreement.regions, ("Whole brain",)


def find_modules(
    agreement: Agreement, mean_edges: Floats, seed: int
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The networks or, for a model that is told to use none, the whole brain."""
    if not agreement.settings.model.modules:
        return whole_brain(agreement)
    return find_networks(agreement, mean_edges, seed)


def find_networks(
    agreement: Agreement, mean_edges: Floats, seed: int
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Each region's network, and the networks' names. Regions without one share the last."""
    networks = [region.network for region in agreement.atlas.regions]
    if not any(networks):
        networks = _communities(edges_of(agreement.regions).unpack(mean_edges), seed)
    named = [network or UNASSIGNED for network in networks]
    names = sorted(set(named), key=lambda name: (name == UNASSIGNED, name))
    if len(names) > _MOST_MODULES:
        raise InputError(
            f"The regions fall into {len(names)} networks, past the limit of {_MOST_MODULES}. "
            "Give the region table a network column with fewer, such as Yeo's 7 or 17."
        )
    return tuple(names.index(name) for name in named), tuple(names)


def named_networks(agreement: Agreement) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """Each region's network and the networks' names, if the atlas has any."""
    named = any(region.network for region in agreement.atlas.regions)
    return find_networks(agreement, np.zeros(0, np.float32), 0) if named else None


def require_few_networks(atlas: Atlas, communities: int = 0) -> None:
    """Refuse more networks than a regression takes: the atlas's, or the ``communities`` found."""
    networks = communities or len({region.network or UNASSIGNED for region in atlas.regions})
    if networks > MOST_NETWORKS:
        raise InputError(
            f"The regions fall into {networks} networks, past the limit of {MOST_NETWORKS}. "
            "Give the region table a network column with coarser networks."
        )
