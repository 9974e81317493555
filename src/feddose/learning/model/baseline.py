"""The baselines' classifier: an encoder with batch norm, then a linear head."""

import torch
from torch import Tensor, nn

from feddose.learning.model.layout import Layout
from feddose.learning.model.network import DISEASE, Affine, Subspaces
from feddose.learning.model.tucker import TuckerBlock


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
