"""Other readings of the paper, which the benchmarks try and the package does not offer."""

import numpy as np
import torch
from scipy.stats import ortho_group
from torch.nn.utils.parametrize import register_parametrization

from feddose.core.compute import generator
from feddose.federation.simulation import simulate_consortium
from feddose.federation.state import Memory
from feddose.learning.catalogue import find_method
from feddose.learning.factors import AskMoments
from feddose.learning.method import register_method
from feddose.learning.methods.feddose import FedDOSE, FedDOSELearner
from feddose.learning.tensors import loaded, to_array


class _Gate(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(shape))

    def forward(self, filters):
        return filters * len(filters) * self.logits.softmax(dim=0)


class EntryGates:
    """A gate for each entry of the cores. The heads are linear, so it multiplies their filters."""

    def network(self, setup):
        network = super().network(setup)
        parts = network.subspaces
        register_parametrization(parts, "filters", _Gate(parts.filters.shape), unsafe=True)
        return network

    def learning_rate(self, name):
        if name.startswith("subspaces.parametrizations"):
            kind = "gate_logits" if name.endswith("logits") else "filters"
            return super().learning_rate(f"subspaces.{kind}")
        return 0 if name == "subspaces.gate_logits" else super().learning_rate(name)


class _WeighingLearner(FedDOSELearner):
    def run(self):
        update = super().run()
        channels = self.people.centred(self.request.setup)[0]
        with torch.no_grad():
            seen = self.network(torch.from_numpy(channels))
            weight = self.network.phenotype_saliency(seen).mean().item()
        change = {name: own * weight for name, own in update.change.items()}
        extras = update.extras | {"saliency": np.float32([weight * update.people])}
        return update.model_copy(update={"change": change, "extras": extras})


class WeightedParameters:
    """``w_k`` also weights the sites' parameters, in place of their head counts."""

    learner = _WeighingLearner
    sums_suffice = True

    def extras(self, request):
        return super().extras(request) | {"saliency": (1,)}

    def mean_change(self, updates):
        (total,) = updates.values()
        return {name: own / total.extras["saliency"][0] for name, own in total.change.items()}


class _ApartLearner(FedDOSELearner):
    def prepare(self):
        super().prepare()
        if self.request.epoch:
            return
        asked = AskMoments(setup=self.request.setup, at=self.request.at)
        moments, tucker = asked.compute(self.people, self.site, None).by_module, self.network.tucker
        # A Tucker fit fixes the span of its temporal factor, and leaves the rotation open.
        turn = ortho_group.rvs(
            tucker.temporal.shape[1], random_state=generator(asked.at.split.seed, self.site.name)
        )
        with torch.no_grad():
            tucker.temporal.copy_(tucker.temporal @ torch.tensor(turn, dtype=torch.float32))
            for factor, own in zip(tucker.spatial, moments.values(), strict=True):
                leading = np.linalg.eigh(own)[1][:, ::-1][:, : factor.shape[1]]
                factor.copy_(torch.tensor(leading.copy()))


class FactorsApart:
    """Each site fits its own Tucker factors and keeps them. Only a site's own model can score."""

    learner = _ApartLearner

    def private(self, name):
        return name.startswith("tucker.")

    def own_model(self, model, training, state, device):
        network = loaded(self.network(model.setup), model.weights.network | state)
        return model.with_weights(edge_filter=to_array(network.edge_filter()))


class WithoutTrial:
    """All the rounds, once, for figures that calibration cannot change."""

    fit = FedDOSE.fit


def read_as(method, readings):
    """The name of ``method`` under these readings, which are mixins of this file."""
    if not readings:
        return method
    name = "+".join([method, *(each.__name__ for each in readings)])
    return register_method(type(name, (*readings, find_method(method)), {"name": name})).name


def held_out_logits(cohort, method, split, jobs=1, kind="logit"):
    """Each site's held-out labels and logits after one fit, without an evaluation's other work."""
    with simulate_consortium(cohort, jobs) as simulation:
        coordinator = simulation.federation.coordinator(method, split)
        find_method(method)(cohort.agreement).fit_and_score(coordinator)
    found = []
    for site in simulation.sites.values():
        held = split.held_out(site.data.people)
        logits = Memory(site.store, coordinator.address).final(split)[kind]
        found.append((site.data.people.labels[held], logits[held]))
    return found
