"""The Tucker block's start: eigenvectors of federated second moments, and the cores' energy."""

from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Quantities, Reply
from feddose.federation.state import Memory
from feddose.learning.method import registered
from feddose.learning.model.layout import Layout, layout_for
from feddose.learning.model.tucker import TuckerBlock
from feddose.learning.setup import SetupRequest
from feddose.learning.tensors import fits, loaded, to_array, weights_of
from feddose.study.spec.settings import ModelSettings


def layout_of(setup: Setup, settings: ModelSettings) -> Layout:
    return layout_for(setup.modules, settings, len(setup.mean) - 1)


class ModuleMoments(Message):
    by_module: Arrays


class _FactorRequest(SetupRequest[Reply], Generic[Reply]):
    def layout(self, agreement: Agreement) -> Layout:
        return layout_of(self.setup, registered(self.at.method)(agreement).model_settings)


class AskMoments(_FactorRequest[ModuleMoments]):
    """For each module, the sum of ``X X'`` over its rows of the time-averaged channels."""

    reply_type = ModuleMoments
    tells = "sums of products of the connections"

    def quantities(self, agreement: Agreement) -> Quantities:
        sizes = map(len, self.layout(agreement).members)
        return {f"by_module.{m}": Quantity((size, size)) for m, size in enumerate(sizes)}

    def compute(self, people: People, site: SiteData, memory: Memory) -> ModuleMoments:
        layout = self.layout(site.agreement)
        moments = [np.zeros((len(regions), len(regions))) for regions in layout.members]
        for _, values in people.stream(self.setup, 2 if layout.cosines else 1):
            rows = values[:, int(not layout.whole_scan) :].reshape(-1, values.shape[2])
            for (m, n), edges in zip(layout.pairs, layout.block_edges, strict=True):
                block = rows.take(edges, axis=1).reshape(len(rows), len(moments[n]), -1)
                block *= layout.within_weights[m] if m == n else np.float32(np.sqrt(0.5))
                for module, side in {m: block, n: block.mT}.items():
                    flat = side.reshape(-1, len(moments[module]))
                    moments[module] += flat.T @ flat
        return ModuleMoments(by_module={str(m): sums for m, sums in enumerate(moments)})


class CoreEnergy(Message):
    sums: Array


class AskCoreEnergy(_FactorRequest[CoreEnergy]):
    """The sum of squares of every entry of the cores: (components x D)."""

    reply_type = CoreEnergy
    tells = "sums of squares of the compressed scans"
    tucker: Arrays

    def quantities(self, agreement: Agreement) -> Quantities:
        layout = self.layout(agreement)
        return {"sums": Quantity((layout.components, sum(layout.core_sizes)))}

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(fits(TuckerBlock(self.layout(allowed.agreement)), self.tucker), "factors")

    @torch.no_grad()
    def compute(self, people: People, site: SiteData, memory: Memory) -> CoreEnergy:
        block = loaded(TuckerBlock(self.layout(site.agreement)), self.tucker, site.device)
        sums = np.zeros(self.quantities(site.agreement)["sums"].shape, dtype=np.float32)
        for _, mixed in people.mixtures(self.setup, to_array(block.mixing())):
            # A few at a time, whose matrices stay in the processor's cache.
            for few in torch.as_tensor(mixed, device=site.device).split(4):  # type: ignore[no-untyped-call]
                cores = block.lower(few.flatten(0, 1)).view(len(few), *sums.shape)
                sums += to_array(cores.square_().sum(dim=0))
        return CoreEnergy(sums=sums)


@dataclass(frozen=True)
class Start:
    """The block's first weights, and the variance of each entry of the cores under them."""

    tucker: Arrays
    core_variance: Array

    def weights(self, prefix: str = "") -> Arrays:
        """Name the weights for a network that holds ``tucker``, and its scale in ``subspaces``."""
        scale = np.array(1 / np.sqrt(self.core_variance.sum() + 1e-12), dtype=np.float32)
        factors = {f"{prefix}tucker.{name}": value for name, value in self.tucker.items()}
        return factors | {f"{prefix}subspaces.core_scale": scale}


def start_factors(coordinator: Coordinator, setup: Setup, settings: ModelSettings) -> Start:
    """Start each module's factor at its leading eigenvectors, in two rounds."""
    layout = layout_of(setup, settings)
    tucker = weights_of(TuckerBlock(layout))
    moments = coordinator.sum(AskMoments(setup=setup)).by_module
    for module, rank in enumerate(layout.ranks):
        _, vectors = np.linalg.eigh(moments[str(module)])
        leading = vectors[:, ::-1][:, :rank]
        # An eigenvector's sign is arbitrary, and the coupling maps should not be.
        signs = np.sign(leading[np.abs(leading).argmax(axis=0), np.arange(rank)])
        tucker[f"spatial.{module}"] = np.ascontiguousarray(leading * signs, dtype=np.float32)
    energies = coordinator.sum(AskCoreEnergy(setup=setup, tucker=tucker)).sums
    return Start(tucker, (energies / setup.people).astype(np.float32))
