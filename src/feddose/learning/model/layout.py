"""Symmetric matrices as flat vectors in PyTorch, and where each module pair's block lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from feddose.connectivity.edges import Floats, edges_of
from feddose.study.spec.settings import ModelSettings


class Packing:
    """Entry k of a vector is a matrix's at ``rows[k], columns[k]``. Any other place is zero.

    An entry that also stands for its mirror image is sqrt(2) times the matrix's, so that inner
    products are kept. A stack of F matrices is laid out as (n x F x n): then a block of rows, or of
    columns, is one matrix for the whole stack.
    """

    def __init__(self, rows: NDArray[np.intp], columns: NDArray[np.intp], size: int) -> None:
        listed = np.full((size, size), -1)
        listed[rows, columns] = np.arange(len(rows))
        mirrors, index = listed[columns, rows], np.where(listed < 0, listed.T, listed)
        weights = np.where(mirrors < 0, np.sqrt(np.float32(2)), np.float32(1))
        twins = np.where(mirrors < 0, np.arange(len(rows)), mirrors)
        self._twins = torch.tensor(twins) if (twins != np.arange(len(rows))).any() else None
        self._index = torch.tensor(index.clip(0).ravel())
        self._places = torch.tensor(np.minimum(rows, columns) * size + np.maximum(rows, columns))
        self._to_matrix = torch.tensor((index >= 0) / weights[index])[:, None]
        self._to_vector = torch.tensor(weights)

    def unpack(self, vectors: Tensor) -> Tensor:
        """Take (F x entries) to (n x F x n). Two listed mirror images each get their mean."""
        size, device = len(self._to_matrix), vectors.device
        if self._twins is not None:
            vectors = vectors.index_select(1, self._twins.to(device)).lerp_(vectors, 0.5)
        entries = vectors.index_select(1, self._index.to(device)).view(-1, size, size)
        stack = vectors.new_empty(size, len(vectors), size)
        return torch.mul(entries.transpose(0, 1), self._to_matrix.to(device), out=stack)

    def pack(self, stack: Tensor) -> Tensor:
        """Take (n x F x n) to (F x entries), reading the upper triangles alone."""
        entries = stack.transpose(0, 1).flatten(1).index_select(1, self._places.to(stack.device))
        return entries.mul_(self._to_vector.to(stack.device))


def _strips(matrix: Tensor, blocks: Sequence[Tensor], side: int, dim: int) -> Sequence[Tensor]:
    return matrix.split_with_sizes([block.shape[side] for block in blocks], dim)


def _products(stack: Tensor, blocks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return ``B' X``, and the upper blocks of ``B' X B``."""
    size, count = sum(block.shape[1] for block in blocks), stack.shape[1]
    half, whole = stack.new_empty(size, count, len(stack)), stack.new_empty(size, count, size)
    rows = _strips(stack.flatten(1), blocks, 0, 0), _strips(half.flatten(1), blocks, 1, 0)
    for block, strip, out in zip(blocks, *rows, strict=True):
        torch.mm(block.T, strip, out=out)
    columns = _strips(half.flatten(0, 1), blocks, 0, 1), _strips(whole.flatten(0, 1), blocks, 1, 1)
    end = 0
    for block, strip, out in zip(blocks, *columns, strict=True):
        end += block.shape[1] * count
        torch.mm(strip[:end], block, out=out[:end])
    return half, whole


class _Sandwich(torch.autograd.Function):
    """``sandwich``, with a gradient that uses symmetry. ``benchmarks/speed.md`` has the gain."""

    @staticmethod
    def forward(
        context: Any, vectors: Tensor, source: Packing, target: Packing, *blocks: Tensor
    ) -> Tensor:
        half, whole = _products(source.unpack(vectors), blocks)
        context.save_for_backward(half, *blocks)
        context.packings = source, target
        return target.pack(whole)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        """For a slope G, that of X is ``B G B'``, and that of B is ``2 X B G``."""
        (half, *blocks), (source, target) = context.saved_tensors, context.packings
        stack = target.unpack(slopes)
        of_vectors = source.pack(_products(stack, [block.T for block in blocks])[1])
        ours = _strips(half.flatten(0, 1), blocks, 0, 1)
        theirs = _strips(stack.flatten(0, 1), blocks, 1, 1)
        return of_vectors, None, None, *(2 * (a.T @ b) for a, b in zip(ours, theirs, strict=True))


def sandwich(vectors: Tensor, source: Packing, target: Packing, blocks: Sequence[Tensor]) -> Tensor:
    """Return ``B' X B`` for each row X, where B is block diagonal and has these blocks."""
    result: Tensor = _Sandwich.apply(vectors, source, target, *blocks)  # type: ignore[no-untyped-call]
    return result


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
        """The regions of each module."""
        return [np.flatnonzero(np.equal(self.modules, module)) for module in range(len(self.ranks))]

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The pairs of modules (m <= n) whose blocks are modelled."""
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
        by_pair = [np.unique(edges) for edges in self.block_edges]
        return np.concatenate(by_pair), [*map(len, by_pair)]

    def _packing_of(self, chosen: NDArray[np.intp] | slice) -> Packing:
        """Pack these edges in N x N matrices whose regions are sorted by module."""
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
        axes = np.split(np.arange(sum(self.ranks)), np.cumsum(self.ranks)[:-1])
        rows = [np.repeat(axes[m], self.ranks[n]) for m, n in self.pairs]
        columns = [np.tile(axes[n], self.ranks[m]) for m, n in self.pairs]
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
