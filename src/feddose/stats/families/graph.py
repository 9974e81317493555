"""Measures of the connectome as a weighted graph, for the whole brain and for each region.

A weight is an edge's value as it is exported, or zero if that is negative. Nothing is thresholded
or rescaled, and the modules are the networks. The definitions are those of Rubinov and Sporns
(2010), and of Chan et al. (2014) for system segregation.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.cache import derived_of_each
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array, Arrays
from feddose.federation.state import Memory
from feddose.stats.families import Connectome, NetworkFamily
from feddose.stats.families.edges import EdgeTable
from feddose.stats.least_squares import ratio
from feddose.stats.rows import Row

MEAN = "mean connectivity"
WHOLE_BRAIN = (MEAN, "system segregation", "modularity", "global efficiency")
REGIONAL = ("strength", "participation")
#: The edges of the graphs that are searched side by side. More would not stay in a core's cache.
_EDGES_AT_ONCE = 200_000


def shortest_paths(lengths: Array) -> Array:
    """The distances in several undirected graphs (graphs x N x N), by Floyd and Warshall's method.

    It is five times as quick as SciPy's. Only half of each matrix is kept, as its wrapped
    diagonals, and the graphs lie side by side, so that each step is two passes over long rows.
    """
    graphs, regions = lengths.shape[:2]
    starts, diagonals = np.arange(regions), regions // 2 + 1
    ends = (starts + np.arange(diagonals)[:, None]) % regions
    place = np.empty((regions, regions), np.intp)
    place[starts, ends] = place[ends, starts] = np.arange(ends.size).reshape(ends.shape)
    half = np.ascontiguousarray(lengths.transpose(1, 2, 0)[starts, ends], np.float32)
    # The distances to one region are laid out twice, so that a window of them can wrap round.
    twice, detours = np.empty((2, regions, graphs), np.float32), np.empty_like(half)
    from_ends = sliding_window_view(twice.ravel(), (regions * graphs,))[::graphs][:diagonals]
    with np.errstate():
        # NumPy would first copy short rows into its buffer. The block restores that setting.
        np.setbufsize(16)
        for via in place:
            twice[:] = half.reshape(-1, graphs)[via]
            np.add(from_ends, from_ends[0], out=detours.reshape(from_ends.shape))
            np.minimum(half, detours, out=half)
    return np.asarray(half.reshape(-1, graphs).T[:, place])


def graph_measures(edges: Array, networks: tuple[int, ...]) -> Iterator[Array]:
    """Each person's responses, from their ``edges`` (people x E), which are NaN at an empty region.

    A person's graph is of the regions that they have. Their strengths are scaled up to the whole
    atlas, so that a missing region does not seem to weaken all the others.
    """
    step = max(_EDGES_AT_ONCE // edges.shape[1], 1)
    for first in range(0, len(edges), step):
        yield from _side_by_side(edges[first : first + step], networks)


def _side_by_side(edges: Array, networks: tuple[int, ...]) -> Iterator[Array]:
    regions, layout = len(networks), edges_of(len(networks))
    members = np.eye(max(networks) + 1)[list(networks)]
    packed = np.zeros((len(edges), len(layout)), np.float32)
    packed[:, layout.between] = np.fmax(edges, 0)
    with np.errstate(divide="ignore", over="ignore"):
        lengths = (1 / np.abs(packed)).take(layout.index, axis=1)
        inverse_distances = 1 / shortest_paths(lengths)
    first, second = layout.rows[layout.between], layout.columns[layout.between]
    for signed, weights, closeness in zip(edges, packed, inverse_distances, strict=True):
        present, is_known = np.zeros(regions, bool), ~np.isnan(signed)
        present[first[is_known]] = present[second[is_known]] = True
        sizes = present @ members
        pairs, pairs_within = sizes.sum() * (sizes.sum() - 1), sizes @ (sizes - 1)
        to_networks = weights.take(layout.index) @ members
        strength, blocks = to_networks.sum(axis=1), members.T @ to_networks
        total, within = blocks.sum(), blocks.trace()
        mean_between = ratio(total - within, pairs - pairs_within)
        segregation = 1 - ratio(mean_between, ratio(within, pairs_within))
        modularity = ratio(within * total - np.square(blocks.sum(axis=0)).sum(), total**2)
        participation = np.nan_to_num(1 - ratio(np.square(to_networks).sum(axis=1), strength**2))
        if np.count_nonzero(sizes) < 2:
            modularity, participation = modularity * np.nan, participation * np.nan
        efficiency = ratio(closeness.sum(dtype=float) - closeness.trace(dtype=float), pairs)
        mean = ratio(2 * np.nansum(signed, dtype=float), pairs)
        strength *= ratio(np.array(regions - 1), sizes.sum() - 1)
        regional = np.where(present, [strength, participation], np.nan)
        yield np.append([mean, segregation, modularity, efficiency], regional)


class Graph(NetworkFamily):
    """The ``WHOLE_BRAIN`` measures come first, and then each ``REGIONAL`` one, region by region."""

    about = "graph measures of the whole brain and of each region"
    name, title = "graph", "Whole brain"
    definition = (
        "Mean connectivity was the mean of all the edges. With negative edges set to zero and no "
        "other threshold, the edges also weighted a graph, whose modules were the networks. It "
        "gave system segregation (Chan et al., 2014), and modularity, global efficiency and each "
        "region's strength and participation (Rubinov and Sporns, 2010)."
    )
    # A strength is a sum over all the regions.
    bound = 256.0

    def labels(self, connectome: Connectome) -> dict[str, list[str]]:
        regions, blank = connectome.agreement.atlas.regions, [""] * len(WHOLE_BRAIN)
        return {
            "measure": [*WHOLE_BRAIN, *(measure for measure in REGIONAL for _ in regions)],
            "region": blank + [region.id for region in regions] * len(REGIONAL),
            "name": blank + [region.name or region.id for region in regions] * len(REGIONAL),
        }

    def leads(self, row: Row) -> bool:
        return not row.region

    def in_words(self, row: Row) -> dict[str, str]:
        return {**({"Region": row.name} if row.region else {}), "Measure": row.measure}

    def size(self, agreement: Agreement) -> int:
        return len(WHOLE_BRAIN) + len(REGIONAL) * agreement.regions

    def corrected_with(self, agreement: Agreement) -> Array:
        """Each measure is a family of its own."""
        sizes = [1] * len(WHOLE_BRAIN) + [agreement.regions] * len(REGIONAL)
        return np.repeat(range(len(sizes)), sizes)

    def table(self, site: SiteData, memory: Memory) -> Array:
        """The measures are read from the scans only in the first round that needs them."""
        # A subclass's further fields choose people, and change nobody's measures.
        key = Graph, self.measure, self.comparable, self.networks
        if key not in site.derived:
            chunks = self.people(site).chunks(site.agreement.regions**2)
            rows = [row for _, chunk in chunks for row in self._rows(chunk)]
            site.derived[key] = np.reshape(rows, (-1, self.size(site.agreement)))
        return np.asarray(site.derived[key])

    def _rows(self, people: People) -> list[Array]:
        def measured(at: Array) -> Iterator[Arrays]:
            edges = EdgeTable(people, self.measure)[at, :]
            return ({"row": row} for row in graph_measures(edges, self.networks))

        features = [each.features for each in people.members]
        found = derived_of_each(features, "graph", (self.measure, self.networks), measured)
        return [each["row"] for each in found]


FAMILY = Graph
