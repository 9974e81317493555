"""The modularity-guided Tucker block, in closed form on a scan's channels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from feddose.connectivity.edges import edges_of
from feddose.learning.model.layout import Layout, Packing, sandwich


class GatheredEdges(NamedTuple):
    """A batch's modelled edges (B x channels x edges), pair by pair, and its channels' mixing."""

    edges: Tensor
    mixing: Tensor


class TuckerBlock(nn.Module):
    """``X[m, n] ~ G_mn x1 U_m x2 U_n x3 U_t``, with ``U_t = Phi A`` (Girish et al., MGTKD)."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.spatial = nn.ParameterList(
            torch.eye(len(regions), rank)
            for regions, rank in zip(layout.members, layout.ranks, strict=True)
        )
        self.temporal = nn.Parameter(torch.eye(layout.cosines, layout.temporal_rank))

    def temporal_factor(self) -> Tensor:
        """Return A (P x Q), by a QR step that leaves an orthonormal matrix as it is."""
        if not self.layout.temporal_rank:
            return self.temporal
        orthonormal, triangle = torch.linalg.qr(self.temporal)
        factor: Tensor = orthonormal * triangle.diagonal().sign()
        return factor

    def mixing(self) -> Tensor:
        """Return the components as mixtures of the channels: (components x 1 + P)."""
        whole = torch.ones(int(self.layout.whole_scan), 1, device=self.temporal.device)
        mixing: Tensor = torch.block_diag(whole, self.temporal_factor().T)  # type: ignore[no-untyped-call]
        return mixing

    def gather(self, channels: Tensor) -> GatheredEdges:
        """Pick what the block reads of centred channels (B x 1 + P x E)."""
        read = slice(int(not self.layout.whole_scan), 1 + self.layout.cosines)
        order = torch.as_tensor(self.layout.edges_by_pair[0], device=channels.device)
        edges = channels.flatten(0, 1).index_select(1, order).view(*channels.shape[:2], -1)
        return GatheredEdges(edges[:, read].contiguous(), self.mixing()[:, read])

    def _by_pair(self, edges: Tensor) -> Sequence[Tensor]:
        return edges.flatten(0, -2).split_with_sizes(self.layout.edges_by_pair[1], 1)

    def forward(self, scans: GatheredEdges) -> Tensor:
        """Return the cores (B x components x D).

        A between-module core counts for its transpose too, and so is sqrt(2) times ``U_m' X U_n``.
        """
        packings = self.layout.pair_packing, self.layout.core_packing
        # A few at a time, whose matrices stay in the processor's cache.
        mixed = (scans.mixing @ scans.edges).flatten(0, 1).split(12)  # type: ignore[no-untyped-call]
        cores = torch.cat([sandwich(few, *packings, list(self.spatial)) for few in mixed])
        return cores.view(len(scans.edges), len(scans.mixing), -1)

    def diagonal_fibres(self, scans: GatheredEdges) -> Sequence[Tensor]:
        """Return ``S[r, q] = G_m[r, r, q]`` for each module, as (B x R_m x components)."""
        blocks, sums = self._by_pair(scans.edges), []
        for pair, factor in zip(self.layout.within_pairs, self.spatial, strict=True):
            edges = edges_of(len(factor))
            rows, columns, weights = (
                torch.as_tensor(each, device=factor.device)
                for each in (edges.rows, edges.columns, edges.weights)
            )
            squares = factor.index_select(0, rows) * factor.index_select(0, columns)
            sums.append((blocks[pair] * weights) @ squares)
        fibres = torch.cat(sums, dim=1).view(*scans.edges.shape[:2], -1).mT @ scans.mixing.T
        return fibres.split_with_sizes(self.layout.ranks, 1)

    def respond(self, scans: GatheredEdges, filters: Tensor) -> Tensor:
        """Apply filters (parts x components x D) to the cores: (parts x B x components x pairs).

        ``<W, U' X U>`` is taken as ``<U W U', X>``, since there are far fewer filters than scans.
        """
        lifted = self._by_pair(self._lift(filters.flatten(0, 1), self.layout.pair_packing))
        blocks = [block.T for block in self._by_pair(scans.edges)]
        sums = torch.stack([*map(torch.mm, lifted, blocks)])
        by_channel = sums.view(len(sums), *filters.shape[:2], *scans.edges.shape[:2])
        return (by_channel * scans.mixing[:, None]).sum(dim=4).permute(1, 3, 2, 0)

    def reconstruction_error(self, scans: GatheredEdges) -> Tensor:
        """Return the batch's mean ``|X - X_hat|^2``, but for what lies outside the cosines.

        The mixing has orthonormal rows, so with its mixtures Y and ``P = U U'`` that is ``|X|^2 -
        |Y|^2 + |Y - P Y P|^2``, or ``|X|^2 + <P Y P, P Y P - 2 Y>``.
        """
        mixed, packing = (scans.mixing @ scans.edges).flatten(0, 1), self.layout.pair_packing
        projections = [factor @ factor.T for factor in self.spatial]
        rebuilt = sandwich(mixed, packing, packing, projections).flatten()
        energy = scans.edges.flatten() @ scans.edges.flatten()
        return (energy + rebuilt @ rebuilt.sub(mixed.flatten(), alpha=2)) / len(scans.edges)

    def orthonormality_error(self) -> Tensor:
        """Return the sum over modules of ``|U_m'U_m - I|^2``."""
        basis = torch.block_diag(*self.spatial)  # type: ignore[no-untyped-call]
        identity = torch.eye(basis.shape[1], device=basis.device)
        return torch.addmm(identity, basis.T, basis, beta=-1).square().sum()

    def _lift(self, filters: Tensor, target: Packing) -> Tensor:
        return sandwich(
            filters, self.layout.core_packing, target, [factor.T for factor in self.spatial]
        )

    def lift(self, filters: Tensor) -> Tensor:
        """Carry filters on the cores (F x D) back to edges (F x E): the adjoint of ``lower``."""
        return self._lift(filters, self.layout.edge_packing)

    def lower(self, vectors: Tensor) -> Tensor:
        """Project vectors of edges (F x E) on the spatial factors alone (F x D)."""
        layout = self.layout
        return sandwich(vectors, layout.edge_packing, layout.core_packing, list(self.spatial))
