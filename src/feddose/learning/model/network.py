"""FedDOSE's network: the Tucker block, the subspaces and the prototypes, with their losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from feddose.learning.model.layout import Layout
from feddose.learning.model.subspaces import DISEASE, PHENOTYPE, NuisanceHeads, Subspaces
from feddose.learning.model.tucker import GatheredEdges, TuckerBlock
from feddose.study.spec.settings import ModelSettings, TrainingSettings


class CouplingMaps(nn.Module):
    """``F_m = U_m S U_t'``, weighted by attention and put back into the module's own rows.

    ``U_t`` is orthonormal, so a map is kept as its temporal coefficients (N x Q): distances and
    cosines are those of the maps on any time grid.
    """

    def __init__(self, layout: Layout, attended: int) -> None:
        super().__init__()
        self.layout = layout
        self.attended = min(attended, len(layout.ranks))
        self.columns = layout.temporal_rank or 1
        self.query = nn.Parameter(torch.zeros(len(layout.ranks), self.columns))
        self.preference = nn.Parameter(torch.zeros(len(layout.ranks)))

    def attention(self, fibres: Sequence[Tensor]) -> Tensor:
        """(B x M): a softmax over the modules with the highest logits, and zero elsewhere."""
        strengths = torch.stack([fibre.square().mean(dim=1) for fibre in fibres], dim=1)
        strengths = (strengths + 1e-12).sqrt()
        strengths = strengths / strengths.mean(dim=(1, 2), keepdim=True)
        logits = (strengths * (1 / self.columns + self.query)).sum(dim=2) + self.preference
        top = logits.topk(self.attended, dim=1)
        return torch.zeros_like(logits).scatter(1, top.indices, top.values.softmax(dim=1))

    def forward(self, fibres: Sequence[Tensor], factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each person's map (B x N x Q) and attention (B x M)."""
        fibres = [fibre[:, :, -self.columns :] for fibre in fibres]
        attention = self.attention(fibres)
        maps = [
            factor @ (fibre * weight[:, None, None])
            for factor, fibre, weight in zip(factors, fibres, attention.T, strict=True)
        ]
        order = np.argsort(np.concatenate(self.layout.members))
        return torch.cat(maps, dim=1)[:, torch.as_tensor(order, device=attention.device)], attention


def class_sums(values: Tensor, labels: Tensor) -> Tensor:
    """Sums of ``values`` (B x ...) over the controls and over the cases: (2 x ...)."""
    return torch.einsum("cb,b...->c...", torch.stack([1 - labels, labels]), values)


def prototype_loss(maps: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """One minus the cosine to the global prototypes, over the classes that both sides have."""
    local, targets = class_sums(maps, labels).flatten(1), targets.flatten(1)
    shared = local.any(dim=1) & targets.any(dim=1)
    distance = 1 - nn.functional.cosine_similarity(local, targets, dim=1)
    return (distance * shared).sum() / shared.sum().clamp(min=1)


@dataclass(frozen=True)
class Batch:
    """People as a network sees them. A missing value in ``phenotype`` or ``scanner`` is NaN."""

    channels: Tensor
    #: The mean energy outside the cosines. No factor can reach it.
    residual: float
    #: Their classes, zero or one.
    labels: Tensor
    phenotype: Tensor
    scanner: Tensor
    #: The mean loss of their scores.
    loss: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Pass:
    """What one pass through the network gives. The maps are formed only if asked for."""

    network: "FedDOSENetwork"
    scans: GatheredEdges
    responses: Tensor
    logits: Tensor

    @cached_property
    def _coupling(self) -> tuple[Tensor, Tensor]:
        return self.network.couple(self.scans)

    @property
    def maps(self) -> Tensor:
        return self._coupling[0]

    @property
    def attention(self) -> Tensor:
        return self._coupling[1]


class FedDOSENetwork(nn.Module):
    def __init__(
        self, layout: Layout, settings: ModelSettings, phenotypes: int, scanner_facts: int
    ) -> None:
        super().__init__()
        self.layout = layout
        self.tucker = TuckerBlock(layout)
        self.subspaces = Subspaces(layout, parts=3 if settings.subspaces else 1)
        self.bias = nn.Parameter(torch.zeros(()))
        self.coupling = CouplingMaps(layout, settings.attended_modules)
        responses = layout.components * len(layout.pairs)
        self.nuisance = (
            NuisanceHeads(responses, phenotypes, scanner_facts) if settings.subspaces else None
        )

    def forward(self, channels: Tensor) -> Pass:
        scans = self.tucker.gather(channels)
        responses = self.subspaces(self.tucker, scans)
        return Pass(self, scans, responses, responses[DISEASE].sum(dim=1) + self.bias)

    def couple(self, scans: GatheredEdges) -> tuple[Tensor, Tensor]:
        """The disease part's coupling maps, and the attention."""
        gains = self.subspaces.gains()[DISEASE].T[self.layout.within_pairs]
        fibres = self.tucker.diagonal_fibres(scans)
        gated = [fibre * gain for fibre, gain in zip(fibres, gains, strict=True)]
        maps, attention = self.coupling(gated, list(self.tucker.spatial))
        return maps, attention

    def losses(self, seen: Pass, batch: Batch, prototypes: Tensor | None) -> dict[str, Tensor]:
        """Every term, unweighted. ``prototypes`` (2 x N x Q) are the global ones, if any yet."""
        # The channels have unit mean norm, so the error is near a cross-entropy in size. One scan
        # of the shuffled batch has thousands of entries, which is enough to estimate it.
        error = self.tucker.reconstruction_error(seen.scans._replace(edges=seen.scans.edges[:1]))
        losses = {
            "disease": batch.loss(seen.logits),
            "reconstruction": error + batch.residual,
            "orthonormality": self.tucker.orthonormality_error(),
        }
        if self.nuisance is not None:
            losses |= self.nuisance(seen.responses, batch.phenotype, batch.scanner)
        if prototypes is not None:
            losses["prototype"] = prototype_loss(seen.maps, batch.labels, prototypes)
        return losses

    @torch.no_grad()
    def phenotype_saliency(self, seen: Pass) -> Tensor:
        """Per person, ``|gradient x input|`` of the phenotype head over its input's norm."""
        if self.nuisance is None:
            return torch.zeros_like(seen.logits)
        gated = self.tucker(seen.scans) * self.subspaces.entry_gains(PHENOTYPE)
        slopes = self.nuisance.phenotype.weight.abs().sum(dim=0).view(self.layout.components, -1)
        gradient = self.subspaces.by_entry(slopes) * self.subspaces.filters[PHENOTYPE].abs()
        norms = gated.flatten(1).square().sum(dim=1).sqrt().clamp(min=1e-12)
        saliency: Tensor = gated.abs().flatten(1) @ gradient.flatten() / norms
        return saliency

    @torch.no_grad()
    def edge_filter(self) -> Tensor:
        """The disease logit is linear in the channels. This is its filter: (1 + P x E)."""
        on_cores = self.subspaces.filters[DISEASE] * self.subspaces.entry_gains(DISEASE)
        return self.tucker.mixing().T @ self.tucker.lift(on_cores)


def loss_weights(training: TrainingSettings) -> dict[str, float]:
    """The weights of ``L_total``."""
    return {
        "disease": 1.0,
        "reconstruction": training.reconstruction_weight,
        "orthonormality": training.reconstruction_weight,
        "phenotype": training.subspace_weight,
        "scanner": training.subspace_weight,
        "adversary": training.subspace_weight,
        "prototype": training.prototype_weight,
    }
