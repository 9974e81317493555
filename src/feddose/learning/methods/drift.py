"""Baselines that limit how far a site drifts under FedAvg: FedBN, FedProx, MOON and SCAFFOLD."""

from collections.abc import Mapping

import torch
from torch import Tensor

from feddose.core.message import Arrays
from feddose.learning.method import register_method
from feddose.learning.methods.fedavg import FedAvg, FedAvgLearner
from feddose.learning.model.baseline import BatchNorm
from feddose.learning.model.network import Batch
from feddose.learning.rounds import Shapes, TrainEpoch, Training, Update
from feddose.learning.tensors import to_array, weights_of

_BATCH_NORM = frozenset(BatchNorm(1).state_dict(prefix="norm."))


@register_method
class FedBN(FedAvg):
    name = "fedbn"
    source = "FedBN (Li et al., 2021a)"
    default_learning_rate = 0.1

    def private(self, name: str) -> bool:
        return name in _BATCH_NORM


class FedProxLearner(FedAvgLearner):
    def prepare(self) -> None:
        self.anchor = self.tensors(self.request.weights)

    def adjust(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        return gradient.add(parameter - self.anchor[name], alpha=self.method.strength)


@register_method
class FedProx(FedAvg):
    name = "fedprox"
    source = "FedProx (Li et al., 2020)"
    learner = FedProxLearner
    default_strength = 0.1
    # The term is zero at a round's first step, which in one epoch is a small site's only step.
    default_local_epochs = 2


_TEMPERATURE = 0.5


def contrastive_loss(hidden: Tensor, toward: Tensor, away: Tensor) -> Tensor:
    similarity = torch.cosine_similarity(hidden, torch.stack([toward, away]), dim=2)
    return -(similarity / _TEMPERATURE).log_softmax(dim=0)[0].mean()


class MoonLearner(FedAvgLearner):
    def prepare(self) -> None:
        weights = self.request.weights
        previous = {name: self.state.get(f"previous:{name}", weights[name]) for name in weights}
        self.references = [self.network_with(weights), self.network_with(previous)]

    def penalty(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            toward, away = (network.embed(batch.channels) for network in self.references)
        return {"contrastive": self.method.strength * contrastive_loss(hidden, toward, away)}

    def finish(self) -> Arrays:
        self.kept |= {f"previous:{k}": value for k, value in weights_of(self.network).items()}
        return {}


@register_method
class Moon(FedAvg):
    name = "moon"
    source = "MOON (Li et al., 2021b)"
    learner = MoonLearner
    default_strength = 1.0


def _variate(name: str) -> str:
    return f"variate:{name}"


class ScaffoldLearner(FedAvgLearner):
    def prepare(self) -> None:
        self.own = self.tensors(self.state)

    def adjust(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        return gradient - self.own.get(_variate(name), 0) + self.shared.get(_variate(name), 0)

    def finish(self) -> Arrays:
        """After S steps from x to y, ``c_k`` gains ``(x - y) / (S lr) - c``."""
        gains = {}
        for name, parameter in self.network.named_parameters():
            moved = self.request.weights[name] - to_array(parameter)
            key = _variate(name)
            gain = moved / (self.steps * self.method.rate) - self.request.shared.get(key, 0)
            self.kept[key] = self.state.get(key, 0) + gain
            gains[key] = gain * len(self.people)
        return gains


@register_method
class Scaffold(FedAvg):
    name = "scaffold"
    source = "SCAFFOLD (Karimireddy et al., 2020)"
    learner = ScaffoldLearner
    default_rounds = 6
    default_local_epochs = 2
    sums_suffice = True

    def extras(self, request: TrainEpoch) -> Shapes:
        parameters = self.network(request.setup).named_parameters()
        return {_variate(name): tuple(parameter.shape) for name, parameter in parameters}

    def combine(self, training: Training, updates: Mapping[str, Update]) -> None:
        (total,) = updates.values()
        training.shared = {
            key: training.shared.get(key, 0) + gain / total.people
            for key, gain in total.extras.items()
        }
