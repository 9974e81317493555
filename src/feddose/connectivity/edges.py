"""Symmetric matrices as vectors of edges, and the array library that computes them.

Edges are scaled so that the inner product of two vectors is the Frobenius one of their matrices.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
#: An array of either library. The kernel uses only what both spell alike.
AnyArray: TypeAlias = Any


@dataclass(frozen=True)
class Backend:
    """An array library, a device, and how many numbers to work on at once."""

    library: Any
    device: str
    chunk_numbers: int

    def put(self, array: NDArray[Any]) -> AnyArray:
        """Move a NumPy array to the device."""
        return self.library.asarray(array, device=self.device)

    def get(self, array: AnyArray) -> Floats:
        """Fetch an array from the device, in single precision."""
        return np.asarray(array if self.library is np else array.cpu(), dtype=np.float32)

    def empty(self, shape: tuple[int, ...], dtype: object) -> AnyArray:
        return self.library.empty(shape, dtype=dtype, device=self.device)


#: Chunks that stay in a core's cache.
CPU = Backend(np, "cpu", 2**18)


def torch_backend(device: str) -> Backend:
    """Return PyTorch on ``device``, with chunks that are large enough to fill a GPU."""
    import torch

    return Backend(torch, device, 2**25)


@dataclass(frozen=True)
class UpperTriangle:
    """The upper triangle, row by row. Off the diagonal an edge is the entry times sqrt(2)."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    weights: Floats
    #: N x N: the edge that holds each entry.
    index: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def between(self) -> NDArray[np.intp]:
        """The edges off the diagonal, which are in the order of ``triu_indices(N, 1)``."""
        return np.flatnonzero(self.rows != self.columns)

    def pack(self, matrices: Floats) -> Floats:
        """Turn symmetric matrices (... x N x N) into vectors of edges (... x E)."""
        flat = matrices.reshape(*matrices.shape[:-2], -1)
        return flat.take(self.rows * len(self.index) + self.columns, axis=-1) * self.weights

    def unpack(self, vectors: Floats) -> Floats:
        """Turn vectors of edges (... x E) into symmetric matrices (... x N x N)."""
        return (vectors / self.weights).take(self.index, axis=-1)

    def among(self, regions: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Mark the edges (... x E) that have both ends among the marked ``regions`` (... x N)."""
        both: NDArray[np.bool_] = regions[..., self.rows] & regions[..., self.columns]
        return both


@lru_cache(maxsize=8)
def edges_of(regions: int) -> UpperTriangle:
    """Return the edges of an atlas of so many regions, the diagonal included."""
    rows, columns = np.triu_indices(regions)
    index = np.empty((regions, regions), dtype=np.intp)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    weights = np.where(rows == columns, 1, np.sqrt(2)).astype(np.float32)
    return UpperTriangle(rows, columns, weights, index)
