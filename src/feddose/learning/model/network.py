"""FedDOSE's network, with its subspaces and prototypes, and the baselines' classifier.

Gates split the Tucker block's cores into a disease, a phenotype and a scanner part, each with its
head. The disease part also gives the coupling maps, whose class means are the prototypes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from feddose.learning.model.layout import Layout
from feddose.learning.model.tucker import GatheredEdges, TuckerBlock
from feddose.study.spec.settings import ModelSettings, TrainingSettings

DISEASE, PHENOTYPE, SCANNER = range(3)


def reverse_gradient(values: Tensor) -> Tensor:
    """Return the values, with their gradient's sign flipped (Ganin and Lempitsky, 2015)."""
    return 2 * values.detach() - values


def masked_mse(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the mean squared error over the targets that are not NaN."""
    known = ~target.isnan()
    return ((predicted - target.nan_to_num()) * known).square().sum() / known.sum().clamp(min=1)


class Subspaces(nn.Module):
    """Softmax gates share each block of the cores among the parts: ``z_part = gate * G``.

    Each part has a linear filter, summed within blocks. The disease logit is the total of the
    disease part's sums; the other heads are linear in theirs.
    """

    core_scale: Tensor

    def __init__(self, layout: Layout, parts: int) -> None:
        super().__init__()
        self.layout = layout
        self.gate_logits = nn.Parameter(torch.zeros(parts, layout.components, len(layout.pairs)))
        self.filters = nn.Parameter(torch.zeros(parts, layout.components, sum(layout.core_sizes)))
        self.register_buffer("core_scale", torch.ones(()))

    def gates(self) -> Tensor:
        """Return the gates (parts x components x pairs), which sum to one over the parts."""
        return self.gate_logits.softmax(dim=0)

    def gains(self) -> Tensor:
        """Return the gates, scaled so that with even gates a part has unit mean norm."""
        return self.gates() * len(self.gate_logits) * self.core_scale

    def by_entry(self, by_pair: Tensor) -> Tensor:
        """Spread (components x pairs) over the blocks' entries: (components x D)."""
        sizes = torch.as_tensor(self.layout.core_sizes, device=self.filters.device)
        return by_pair.repeat_interleave(sizes, dim=1, output_size=self.filters.shape[2])

    def entry_gains(self, part: int) -> Tensor:
        """Return what multiplies the flat cores (components x D) to give a part."""
        return self.by_entry(self.gains()[part])

    def forward(self, tucker: TuckerBlock, scans: GatheredEdges) -> Tensor:
        """Return each part's response in each block: (parts x B x components * pairs)."""
        return (tucker.respond(scans, self.filters) * self.gains()[:, None]).flatten(2)


class Affine(nn.Module):
    """A linear layer that starts at zero, and so draws on no global random state."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.linear(values, self.weight, self.bias)


class NuisanceHeads(nn.Module):
    """The phenotype and scanner heads, and the two adversaries. All are shared between sites."""

    def __init__(self, responses: int, phenotypes: int, scanner_facts: int) -> None:
        super().__init__()
        self.phenotype = Affine(responses, phenotypes)
        self.scanner = Affine(responses, scanner_facts)
        self.disease_adversary = Affine(responses, scanner_facts)
        self.phenotype_adversary = Affine(responses, scanner_facts)

    def forward(self, responses: Tensor, phenotype: Tensor, scanner: Tensor) -> dict[str, Tensor]:
        # Maximising a squared error has no bound, so the adversaries read through a tanh.
        exposed = reverse_gradient(responses[:SCANNER]).tanh()
        return {
            "phenotype": masked_mse(self.phenotype(responses[PHENOTYPE]), phenotype),
            "scanner": masked_mse(self.scanner(responses[SCANNER]), scanner),
            "adversary": masked_mse(self.disease_adversary(exposed[DISEASE]), scanner)
            + masked_mse(self.phenotype_adversary(exposed[PHENOTYPE]), scanner),
        }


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
        """Return (B x M): a softmax over the modules with the highest logits, and else zero."""
        strengths = torch.stack([fibre.square().mean(dim=1) for fibre in fibres], dim=1)
        strengths = (strengths + 1e-12).sqrt()
        strengths = strengths / strengths.mean(dim=(1, 2), keepdim=True)
        logits = (strengths * (1 / self.columns + self.query)).sum(dim=2) + self.preference
        top = logits.topk(self.attended, dim=1)
        return torch.zeros_like(logits).scatter(1, top.indices, top.values.softmax(dim=1))

    def forward(self, fibres: Sequence[Tensor], factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each person's map (B x N x Q) and attention (B x M)."""
        fibres = [fibre[:, :, -self.columns :] for fibre in fibres]
        attention = self.attention(fibres)
        maps = [
            factor @ (fibre * weight[:, None, None])
            for factor, fibre, weight in zip(factors, fibres, attention.T, strict=True)
        ]
        order = np.argsort(np.concatenate(self.layout.members))
        return torch.cat(maps, dim=1)[:, torch.as_tensor(order, device=attention.device)], attention


def class_sums(values: Tensor, labels: Tensor) -> Tensor:
    """Sum ``values`` (B x ...) over the controls and over the cases: (2 x ...)."""
    return torch.einsum("cb,b...->c...", torch.stack([1 - labels, labels]), values)


def prototype_loss(maps: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return one minus the cosine to the global prototypes, over the classes that both have."""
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
        """Return the disease part's coupling maps, and the attention."""
        gains = self.subspaces.gains()[DISEASE].T[self.layout.within_pairs]
        fibres = self.tucker.diagonal_fibres(scans)
        gated = [fibre * gain for fibre, gain in zip(fibres, gains, strict=True)]
        maps, attention = self.coupling(gated, list(self.tucker.spatial))
        return maps, attention

    def losses(self, seen: Pass, batch: Batch, prototypes: Tensor | None) -> dict[str, Tensor]:
        """Return every term, unweighted. ``prototypes`` (2 x N x Q) are the global ones, if any."""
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
        """Return each person's ``|gradient x input|`` of the phenotype head, over its norm."""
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
        """Return the filter (1 + P x E) by which the disease logit is linear in the channels."""
        on_cores = self.subspaces.filters[DISEASE] * self.subspaces.entry_gains(DISEASE)
        return self.tucker.mixing().T @ self.tucker.lift(on_cores)


def loss_weights(training: TrainingSettings) -> dict[str, float]:
    """Return the weight of each term in ``L_total``."""
    return {
        "disease": 1.0,
        "reconstruction": training.reconstruction_weight,
        "orthonormality": training.reconstruction_weight,
        "phenotype": training.subspace_weight,
        "scanner": training.subspace_weight,
        "adversary": training.subspace_weight,
        "prototype": training.prototype_weight,
    }


class StaticEncoder(nn.Module):
    """One hidden layer on the whole scan's connectivity."""

    def __init__(self, edges: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.filters = nn.Parameter(torch.empty(width, edges))

    def forward(self, channels: Tensor) -> Tensor:
        return channels[:, 0] @ self.filters.T


class TuckerEncoder(nn.Module):
    """FedDOSE's cores, filtered and summed within each block."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.width = layout.components * len(layout.pairs)
        self.tucker = TuckerBlock(layout)
        self.subspaces = Subspaces(layout, parts=1)

    def forward(self, channels: Tensor) -> Tensor:
        responses: Tensor = self.subspaces(self.tucker, self.tucker.gather(channels))
        return responses[DISEASE]


class BatchNorm(nn.Module):
    """Batch norm without PyTorch's integer step counter, so that all its state can be averaged."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        training = self.training and len(values) > 1
        # A site takes one or two steps a round, so the running statistics must follow quickly.
        return nn.functional.batch_norm(
            values, self.mean, self.variance, self.weight, self.bias, training, 0.5, 1e-8
        )


class BaselineNetwork(nn.Module):
    def __init__(self, encoder: StaticEncoder | TuckerEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.norm = BatchNorm(encoder.width)
        self.head = Affine(encoder.width, 1)

    def embed(self, channels: Tensor) -> Tensor:
        """Return the hidden layer (B x width)."""
        return torch.relu(self.norm(self.encoder(channels)))

    def classify(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(hidden)
        return logits[:, 0]
