"""FedAvg, on which all baselines build, and four that limit how far a site drifts under it."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.core.compute import generator
from feddose.core.message import Array, Arrays
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import RequestTypes
from feddose.learning.factors import AskCoreEnergy, AskMoments, layout_of, start_factors
from feddose.learning.method import Inputs, register_method
from feddose.learning.model.network import (
    BaselineNetwork,
    Batch,
    BatchNorm,
    StaticEncoder,
    TuckerEncoder,
)
from feddose.learning.rounds import Learner, RoundMethod, Shapes, TrainEpoch, Training, Update
from feddose.learning.setup import measure_setup
from feddose.learning.tensors import loaded, to_array, weights_of
from feddose.learning.trained import Model, Weights
from feddose.learning.trial import (
    AskPrivateWeights,
    AskTrialScores,
    fit_after_trial,
    trial_in_words,
)

#: Small, so that what a filter learns soon outweighs its random start.
_FILTER_DEVIATION = 0.001
_BATCH_NORM = frozenset(BatchNorm(1).state_dict(prefix="norm."))
#: The temperature of MOON's contrastive loss.
_TEMPERATURE = 0.5


class FedAvgLearner(Learner[BaselineNetwork]):
    method: "FedAvg"

    def penalty(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Hook: return what the method adds to the loss, already weighted."""
        return {}

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        hidden = self.network.embed(batch.channels)
        disease = batch.loss(self.network.classify(hidden))
        terms = {"disease": disease} | self.penalty(hidden, batch)
        return torch.stack([*terms.values()]).sum(), terms


@register_method
class FedAvg(RoundMethod[BaselineNetwork]):
    """Subclass it, name it and pass it to ``register_method`` to add a method of your own."""

    name = "fedavg"
    source: ClassVar[str] = "FedAvg (McMahan et al., 2017)"
    learner: ClassVar[type[FedAvgLearner]] = FedAvgLearner
    has_trial = True
    #: What ``[baselines]`` falls back on. ``benchmarks/tuning.py`` chose them.
    default_learning_rate: ClassVar[float] = 0.03
    default_strength: ClassVar[float] = 0.0
    default_rounds: ClassVar[int] = 12
    default_local_epochs: ClassVar[int] = 1

    def __init__(self, agreement: Agreement) -> None:
        super().__init__(agreement)
        chosen = self.settings.baselines
        self.channels = 1 if chosen.encoder == "mlp" else None
        self.local_epochs = chosen.local_epochs or self.default_local_epochs
        self.rate = chosen.learning_rate or self.default_learning_rate
        self.strength = self.default_strength if chosen.strength is None else chosen.strength

    @property
    def rounds(self) -> int:
        return self.settings.baselines.rounds or self.default_rounds

    def requests(self) -> RequestTypes:
        requests: RequestTypes = [*super().requests(), AskTrialScores]
        if self.settings.baselines.encoder == "feddose":
            requests += [AskMoments, AskCoreEnergy]
        if type(self).private is not RoundMethod.private:
            requests.append(AskPrivateWeights)
        return requests

    def expected_rounds(self, sites: int) -> int:
        return 2 * self.rounds + 5

    def describe(self, inputs: Inputs) -> list[str]:
        encoder = "FedDOSE's Tucker decomposition (Girish et al., 2026)"
        if self.settings.baselines.encoder == "mlp":
            width = self.settings.baselines.width
            encoder = f"one hidden layer of {width} units on the whole scan's connectivity"
        return [
            f"{self.name} was {self.source}, with {encoder}, and a learning rate of {self.rate:g}.",
            trial_in_words(self),
        ]

    def learning_rate(self, name: str) -> float:
        return self.rate

    def network(self, setup: Setup) -> BaselineNetwork:
        if self.settings.baselines.encoder == "feddose":
            return BaselineNetwork(TuckerEncoder(layout_of(setup, self.settings.model)))
        return BaselineNetwork(StaticEncoder(setup.mean.shape[1], self.settings.baselines.width))

    def first_weights(self, coordinator: Coordinator, setup: Setup) -> Arrays:
        weights = weights_of(self.network(setup))
        rng = generator(coordinator.address.split.seed, "baseline")
        for name, value in weights.items():
            if name.endswith("filters"):
                value[:] = _FILTER_DEVIATION * rng.standard_normal(value.shape, dtype=np.float32)
        head = weights["head.weight"]
        head[:] = rng.uniform(-1, 1, head.shape) / np.sqrt(head.size)
        if self.settings.baselines.encoder == "feddose":
            weights |= start_factors(coordinator, setup, self.settings.model).weights("encoder.")
        return weights

    def global_model(self, coordinator: Coordinator, training: Training) -> Model:
        """Weights that stay at their sites are averaged by head count, for scoring only."""
        network = dict(training.weights)
        if private := {name: value.shape for name, value in network.items() if self.private(name)}:
            total = coordinator.sum(AskPrivateWeights(named=private))
            network |= {
                k: np.asarray(v / total.people, np.float32) for k, v in total.weights.items()
            }
        weights = Weights(network=network, prototypes=training.shared.get("prototypes"))
        history = {name: tuple(values) for name, values in training.history.items()}
        return Model(method=self.name, setup=training.setup, weights=weights, history=history)

    def fit(self, coordinator: Coordinator) -> Model:
        setup = measure_setup(coordinator)
        first = self.first_weights(coordinator, setup)
        return fit_after_trial(coordinator, self, setup, first, self.global_model)

    def decide(self, network: BaselineNetwork, hidden: Tensor, model: Model) -> Tensor:
        """Hook: return each person's score, from the hidden layer (B x width)."""
        return network.classify(hidden)

    @torch.no_grad()
    def scores(self, model: Model, people: People, device: str) -> Array:
        network = loaded(self.network(model.setup), model.weights.network, device).eval()
        scores = np.empty(len(people))
        for rows, values in people.stream(model.setup, self.channels):
            hidden = network.embed(torch.as_tensor(values, device=device))
            scores[rows] = to_array(self.decide(network, hidden, model))
        return scores

    def own_model(self, model: Model, training: People, state: Arrays, device: str) -> Model:
        network = model.weights.network
        private = {name: state[name] for name in network if self.private(name) and name in state}
        if private:
            # The calibration is the averaged network's, and does not carry over to this one.
            calibrated = self.logits(model, training, device)
            model = model.with_weights(network=network | private)
            scores = self.scores(model, training, device)
            slope = self.outcome.site_slope(calibrated, scores)
            centre = self.outcome.centre(float(training.truth.mean()), len(training))
            model = model.with_weights(slope=slope, offset=centre - slope * float(scores.mean()))
        return super().own_model(model, training, state, device)


@register_method
class FedBN(FedAvg):
    """Batch normalisation stays at the site."""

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
    """A penalty holds each site's weights near the shared ones."""

    name = "fedprox"
    source = "FedProx (Li et al., 2020)"
    learner = FedProxLearner
    default_strength = 0.1
    # The term is zero at a round's first step, which in one epoch is a small site's only step.
    default_local_epochs = 2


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
    """A contrastive loss draws a site's features to the shared model's, and from its own last."""

    name = "moon"
    source = "MOON (Li et al., 2021b)"
    learner = MoonLearner
    default_strength = 1.0


def _variate(name: str) -> str:
    return f"variate:{name}"


class ScaffoldLearner(FedAvgLearner):
    def prepare(self) -> None:
        self.variates = self.tensors(self.state)

    def adjust(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        return gradient - self.variates.get(_variate(name), 0) + self.shared.get(_variate(name), 0)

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
    """Control variates correct each step for the site's drift."""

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
