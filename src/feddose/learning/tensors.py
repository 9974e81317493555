"""Between PyTorch networks and the arrays that messages carry."""

from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, PHENOTYPES, SCANNER_FACTS, Setup
from feddose.core.message import Array, Arrays
from feddose.learning.model.network import Batch

Network = TypeVar("Network", bound=nn.Module)


def to_array(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().numpy()


def weights_of(network: nn.Module) -> Arrays:
    """Return the network's weights. On the CPU they share its memory."""
    return {name: to_array(value) for name, value in network.state_dict().items()}


def fits(network: nn.Module, weights: Arrays) -> bool:
    """Say whether ``weights`` are all the network's and no others, in its shapes."""
    shapes = {name: tuple(value.shape) for name, value in network.state_dict().items()}
    return shapes == {name: value.shape for name, value in weights.items()}


def loaded(network: Network, weights: Arrays, device: str = "cpu") -> Network:
    """Load a copy of those of ``weights`` that the network has, and return the network."""
    copies = {name: torch.from_numpy(np.array(weights[name])) for name in network.state_dict()}
    network.load_state_dict(copies, assign=True)
    return network.to(device)


def batch_of(
    among: People, setup: Setup, channels: int | None, device: str, rows: Array | None = None
) -> Batch:
    """Gather the people at ``rows`` as a network sees them.

    The scanner's target has no one-hot of the site, whose head would have a row for each site.
    """
    rows = np.arange(len(among)) if rows is None else rows
    people = among.take(rows)
    values, residuals = people.centred(setup, channels)
    covariates = setup.standardise(people.covariates)
    phenotype = covariates[:, [COVARIATES.index(name) for name in PHENOTYPES]]
    facts = covariates[:, [COVARIATES.index(name) for name in SCANNER_FACTS]]

    def put(array: Array) -> torch.Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=device)

    loss = partial(people.outcome.loss, targets=put(setup.targets(people.truth)))
    labels = put(among.classes[rows])
    return Batch(put(values), float(residuals.mean()), labels, put(phenotype), put(facts), loss)
