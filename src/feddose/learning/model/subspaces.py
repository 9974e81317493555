"""The split of the cores into disease, phenotype and scanner parts, and their heads."""

import torch
from torch import Tensor, nn

from feddose.learning.model.layout import Layout
from feddose.learning.model.tucker import GatheredEdges, TuckerBlock

DISEASE, PHENOTYPE, SCANNER = range(3)


def reverse_gradient(values: Tensor) -> Tensor:
    """The identity, with the sign of its gradient flipped (Ganin and Lempitsky, 2015)."""
    return 2 * values.detach() - values


def masked_mse(predicted: Tensor, target: Tensor) -> Tensor:
    """The mean squared error over the targets that are not NaN."""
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
        """(parts x components x pairs), summing to one over the parts."""
        return self.gate_logits.softmax(dim=0)

    def gains(self) -> Tensor:
        """The gates, scaled so that with even gates a part has unit mean norm."""
        return self.gates() * len(self.gate_logits) * self.core_scale

    def by_entry(self, by_pair: Tensor) -> Tensor:
        """From (components x pairs) to (components x D)."""
        sizes = torch.as_tensor(self.layout.core_sizes, device=self.filters.device)
        return by_pair.repeat_interleave(sizes, dim=1, output_size=self.filters.shape[2])

    def entry_gains(self, part: int) -> Tensor:
        """What multiplies the flat cores (components x D) to give a part."""
        return self.by_entry(self.gains()[part])

    def forward(self, tucker: TuckerBlock, scans: GatheredEdges) -> Tensor:
        """Each part's filter response in each block: (parts x B x components * pairs)."""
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
