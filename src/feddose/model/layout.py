"""Where each module pair's block lies, among a scan's edges and in the flat vector of cores."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from feddose.connectivity.arrays import Floats
from feddose.connectivity.edges import edges_of
from feddose.model.packing import Packing
from feddose.study.spec.settings import ModelSettings


@dataclass(frozen=True)
class Layout:
    """The shapes of the Tucker block.

    A scan's cores are (components x D). The components are the whole scan, if it is used, and
    then the temporal ones. D runs over the blocks of ``pairs``, each row by row.
    """

    modules: tuple[int, ...]
    ranks: tuple[int, ...]
    between_modules: bool
    whole_scan: bool
    cosines: int
    temporal_rank: int

    @property
    def components(self) -> int:
        return self.whole_scan + self.temporal_rank

    @cached_property
    def members(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(np.equal(self.modules, module)) for module in range(len(self.ranks))]

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        every = combinations_with_replacement(range(len(self.ranks)), 2)
        return [(m, n) for m, n in every if self.between_modules or m == n]

    @cached_property
    def within_pairs(self) -> list[int]:
        return [pair for pair, (m, n) in enumerate(self.pairs) if m == n]

    @cached_property
    def core_sizes(self) -> list[int]:
        return [self.ranks[m] * self.ranks[n] for m, n in self.pairs]

    @cached_property
    def block_edges(self) -> list[NDArray[np.intp]]:
        """For each pair (m, n), the edges of X[n, m], flat."""
        index = edges_of(len(self.modules)).index
        return [index[np.ix_(self.members[n], self.members[m])].ravel() for m, n in self.pairs]

    @cached_property
    def edges_by_pair(self) -> tuple[NDArray[np.intp], list[int]]:
        """The edges that are modelled, pair by pair, and how many each pair has."""
        own = [np.unique(edges) for edges in self.block_edges]
        return np.concatenate(own), [*map(len, own)]

    def _packing_of(self, chosen: NDArray[np.intp] | slice) -> Packing:
        """Of these edges, in N x N matrices whose regions are sorted by module."""
        position, edges = np.argsort(np.concatenate(self.members)), edges_of(len(self.modules))
        return Packing(position[edges.rows[chosen]], position[edges.columns[chosen]], len(position))

    @cached_property
    def edge_packing(self) -> Packing:
        return self._packing_of(slice(None))

    @cached_property
    def pair_packing(self) -> Packing:
        return self._packing_of(self.edges_by_pair[0])

    @cached_property
    def core_packing(self) -> Packing:
        return Packing(*self.core_axes, sum(self.ranks))

    @cached_property
    def within_weights(self) -> list[Floats]:
        """For each module, what turns its block of edges back into matrix entries."""
        return [
            np.where(np.eye(len(regions), dtype=bool), 1, math.sqrt(0.5)).astype(np.float32)
            for regions in self.members
        ]

    @cached_property
    def core_axes(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For each of the D entries, its two spatial components, numbered across modules."""
        own = np.split(np.arange(sum(self.ranks)), np.cumsum(self.ranks)[:-1])
        rows = [np.repeat(own[m], self.ranks[n]) for m, n in self.pairs]
        columns = [np.tile(own[n], self.ranks[m]) for m, n in self.pairs]
        return np.concatenate(rows), np.concatenate(columns)


@lru_cache(maxsize=16)
def layout_for(modules: tuple[int, ...], settings: ModelSettings, cosines: int) -> Layout:
    """Ranks follow the modules' sizes, so that one setting serves any atlas."""
    sizes = np.bincount(modules).tolist()
    return Layout(
        modules=modules,
        ranks=tuple(min(settings.rank, math.ceil(settings.rank_share * size)) for size in sizes),
        between_modules=settings.between_modules,
        whole_scan=settings.whole_scan or not settings.dynamic,
        cosines=cosines if settings.dynamic else 0,
        temporal_rank=min(settings.temporal_rank, cosines) if settings.dynamic else 0,
    )
