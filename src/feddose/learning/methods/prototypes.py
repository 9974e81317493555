"""Baselines that exchange class prototypes: FedProto, FedTGP and FedGMKD."""

from collections.abc import Mapping

import numpy as np
import torch
from pydantic import Field
from scipy.special import rel_entr
from torch import Tensor

from feddose.cohort.disclosure import class_sizes
from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.core.compute import generator
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Quantities, RequestTypes, Withheld
from feddose.federation.state import Memory
from feddose.learning.method import register_method
from feddose.learning.methods.fedavg import FedAvg, FedAvgLearner
from feddose.learning.model.network import BaselineNetwork, Batch, class_sums
from feddose.learning.rounds import (
    PEOPLE_TRAINED,
    Shapes,
    TrainEpoch,
    Training,
    Update,
    round_method,
)
from feddose.learning.setup import SetupRequest
from feddose.learning.tensors import to_array, weights_of
from feddose.learning.trained import Model

_TGP_MARGIN_CAP = 100.0
_TGP_STEPS = 100
_GMKD_TEMPERATURE = 0.6


class PrototypeLearner(FedAvgLearner):
    """A site's round, which draws each person's features to their class's prototype."""

    def prepare(self) -> None:
        self.sums: list[Array] = []

    def penalty(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self.last_epoch:
            self.sums.append(to_array(class_sums(hidden, batch.labels)))
        if "prototypes" not in self.shared:
            return {}
        targets = self.shared["prototypes"][batch.labels.long()]
        errors = (hidden - targets).square().mean(dim=1) * targets.any(dim=1)
        return {"prototype": self.method.strength * errors.mean()}

    def finish(self) -> Arrays:
        counts = class_sizes(self.people.labels).astype(np.float32)
        return {"class_counts": counts, "class_sums": np.sum(self.sums, axis=0)}


def prototype_shapes(request: TrainEpoch) -> Shapes:
    return {"class_counts": (2,), "class_sums": (2, request.weights["head.weight"].size)}


def class_means(updates: Mapping[str, Update], name: str = "class_sums") -> Array:
    """Average over all sites' people, by class. A class that no site has gets zeros."""
    counts = sum(update.extras["class_counts"] for update in updates.values())
    means: Array = sum(u.extras[name] for u in updates.values()) / np.maximum(counts, 1)[:, None]
    return means


@register_method
class FedProto(FedAvg):
    """The sites exchange class means in place of weights."""

    name = "fedproto"
    source = "FedProto (Tan et al., 2022)"
    needs_classes = True
    learner = PrototypeLearner
    default_learning_rate = 0.3
    default_strength = 1.0
    default_rounds = 6
    default_local_epochs = 2
    sums_suffice = True

    def private(self, name: str) -> bool:
        return True

    def extras(self, request: TrainEpoch) -> Shapes:
        return prototype_shapes(request)

    def combine(self, training: Training, updates: Mapping[str, Update]) -> None:
        training.shared = {"prototypes": class_means(updates)}

    def decide(self, network: BaselineNetwork, hidden: Tensor, model: Model) -> Tensor:
        """The nearer prototype wins. Without both prototypes, the head decides."""
        prototypes = model.weights.prototypes
        if prototypes is None or not prototypes.any(axis=1).all():
            return network.classify(hidden)
        control, case = torch.as_tensor(prototypes, device=hidden.device)
        return torch.mean((hidden - control).square() - (hidden - case).square(), dim=1)


def first_generator(width: int, rng: np.random.Generator) -> Arrays:
    """Draw a vector for each class, and two layers that both share, as PyTorch would."""
    matrix, vector = [width, width], [width]
    shapes = {"inner": matrix, "inner bias": vector, "outer": matrix, "bias": vector}
    layers = {name: rng.uniform(-1, 1, shape) / np.sqrt(width) for name, shape in shapes.items()}
    drawn = layers | {"classes": rng.standard_normal((2, width))}
    return {name: value.astype(np.float32) for name, value in drawn.items()}


def _prototypes(weights: Mapping[str, Tensor]) -> Tensor:
    hidden = torch.relu(weights["classes"] @ weights["inner"] + weights["inner bias"])
    return hidden @ weights["outer"] + weights["bias"]


def train_generator(
    weights: Arrays, means: Array, labels: Array, rate: float
) -> tuple[Arrays, Array]:
    """Train FedTGP's generator of prototypes for a round, and return it with its prototypes.

    ``means`` are the sites', of both classes. The loss is a cross-entropy on negative distances,
    with a margin added to the own class's. The margin is the distance between the classes, in which
    each site counts once.
    """
    gap = np.linalg.norm(means[labels == 1].mean(axis=0) - means[labels == 0].mean(axis=0))
    trained = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    points, classes = torch.tensor(means, dtype=torch.float32), torch.tensor(labels)
    margins = min(float(gap), _TGP_MARGIN_CAP) * torch.nn.functional.one_hot(classes, 2)
    for _ in range(_TGP_STEPS):
        distances = torch.linalg.vector_norm(points[:, None] - _prototypes(trained), dim=2)
        loss = torch.nn.functional.cross_entropy(-(distances + margins), classes)
        gradients = torch.autograd.grad(loss, [*trained.values()])
        with torch.no_grad():
            for value, gradient in zip(trained.values(), gradients, strict=True):
                value.sub_(gradient, alpha=rate)
    return {name: to_array(value) for name, value in trained.items()}, to_array(
        _prototypes(trained)
    )


@register_method
class FedTGP(FedProto):
    """The coordinator trains the prototypes on each site's class means, and so sees each site's."""

    name = "fedtgp"
    source = "FedTGP (Zhang et al., 2024a)"
    default_learning_rate = 0.03
    default_strength = 10.0
    default_rounds = 12
    default_local_epochs = 1

    def run_round(self, coordinator: Coordinator, training: Training) -> None:
        if not training.epoch:
            rng = generator(coordinator.address.split.seed, "prototype maker")
            training.kept = first_generator(training.weights["head.weight"].size, rng)
        super().run_round(coordinator, training)

    def combine(self, training: Training, updates: Mapping[str, Update]) -> None:
        counts = np.array([update.extras["class_counts"] for update in updates.values()])
        sums = np.array([update.extras["class_sums"] for update in updates.values()])
        prototypes = class_means(updates)
        if counts.any(axis=0).all():
            sites, labels = np.nonzero(counts)
            means = sums[sites, labels] / counts[sites, labels, None]
            training.kept, prototypes = train_generator(training.kept, means, labels, self.rate)
        training.shared = {"prototypes": prototypes}


def _soft(logits: Tensor) -> Tensor:
    return torch.sigmoid(torch.stack([-logits, logits], dim=1) / _GMKD_TEMPERATURE)


class FedGMKDLearner(PrototypeLearner):
    def prepare(self) -> None:
        super().prepare()
        self.soft_sums: list[Array] = []

    def penalty(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self.last_epoch:
            soft = _soft(self.network.classify(hidden))
            self.soft_sums.append(to_array(class_sums(soft, batch.labels)))
        terms = super().penalty(hidden, batch)
        if "soft" in self.shared:
            guessed = _soft(self.network.classify(self.shared["prototypes"]))
            gap = (guessed - self.shared["soft"]).square().sum(dim=1).mean()
            terms["distillation"] = self.method.strength * gap
        return terms

    def run(self) -> Update:
        """The site keeps its update until it can weight it."""
        update = super().run()
        counts = update.extras["class_counts"]
        soft = np.sum(self.soft_sums, axis=0) * (counts > 0)[:, None]
        sums = {"prototypes": update.extras["class_sums"], "soft": soft}
        self.kept |= {name: total / np.maximum(counts, 1)[:, None] for name, total in sums.items()}
        self.kept |= {_change(k): change / update.people for k, change in update.change.items()}
        self.kept["classes"] = (counts > 0).astype(np.float32)
        extras = {"class_counts": counts, "soft_sums": soft}
        return Update(people=update.people, change={}, losses=update.losses, extras=extras)


def _change(name: str) -> str:
    return f"change:{name}"


def site_weight(share: float, soft: Array, overall: Array) -> float:
    """Return ``ReLU(share - 0.2 d + 0.2)``, where d is the KL from the global soft predictions."""
    return max(share - 0.2 * float(rel_entr(soft, np.maximum(overall, 1e-12)).sum()) + 0.2, 0)


class WeightedUpdate(Message):
    """A site's update, all times its weight. ``classes`` marks those that it has a mean of."""

    weight: float
    change: Arrays
    classes: Array
    means: Arrays


class AskWeightedUpdate(SetupRequest[WeightedUpdate]):
    """The last epoch's update. Without ``overall``, a site's weight is its share of the people."""

    reply_type = WeightedUpdate
    tells = "the change that its people make to the model, and the mean features of each class"
    people: int = Field(gt=0)
    overall: Array | None

    def _weights(self, agreement: Agreement) -> Arrays:
        return weights_of(round_method(self.at.method, agreement).network(self.setup))

    def quantities(self, agreement: Agreement) -> Quantities:
        weights = self._weights(agreement)
        changes = {f"change.{k}": Quantity(value.shape, 2.0**20) for k, value in weights.items()}
        return changes | {
            "weight": Quantity(),
            "classes": Quantity((2,)),
            "means.prototypes": Quantity((2, weights["head.weight"].size)),
            "means.soft": Quantity((2, 2)),
        }

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.at.method == FedGMKD.name, "method")
        require(self.overall is None or self.overall.shape == (2, 2), "soft predictions")

    def compute(self, people: People, site: SiteData, memory: Memory) -> WeightedUpdate | Withheld:
        state = memory.recall()
        if PEOPLE_TRAINED not in state:
            return Withheld()
        weight = int(state[PEOPLE_TRAINED]) / self.people
        if self.overall is not None:
            weight = site_weight(weight, state["soft"], self.overall)
        return WeightedUpdate(
            weight=weight,
            change={name: weight * state[_change(name)] for name in self._weights(site.agreement)},
            classes=weight * state["classes"],
            means={name: weight * state[name] for name in ("prototypes", "soft")},
        )


@register_method
class FedGMKD(FedAvg):
    """Sites are weighted by how far their soft predictions diverge from the global ones.

    The method fuses a class's Gaussian mixture into its weighted mean. That is the plain class mean
    whatever the mixture, so we compute the mean. A site's weight needs the round's global soft
    predictions, so a round is two sums: those first, and then the weighted updates.
    """

    name = "fedgmkd"
    source = "FedGMKD (Zhang et al., 2024b)"
    needs_classes = True
    learner = FedGMKDLearner
    default_strength = 0.06

    def requests(self) -> RequestTypes:
        return [*super().requests(), AskWeightedUpdate]

    def expected_rounds(self, sites: int) -> int:
        return super().expected_rounds(sites) + 2 * self.rounds

    def sent(self, weights: Arrays) -> list[str]:
        return []

    def extras(self, request: TrainEpoch) -> Shapes:
        return {"class_counts": (2,), "soft_sums": (2, 2)}

    def shared_shapes(self, request: TrainEpoch) -> Shapes:
        return prototype_shapes(request) | self.extras(request)

    def updates(self, coordinator: Coordinator, training: Training) -> Mapping[str, Update]:
        first = super().updates(coordinator, training)
        (epoch,) = first.values()
        for overall in (class_means(first, "soft_sums"), None):
            asked = AskWeightedUpdate(setup=training.setup, people=epoch.people, overall=overall)
            total = coordinator.sum(asked)
            if total.weight > 0:
                break
        classes = np.maximum(total.classes, 1e-12)[:, None]
        training.shared = {k: (v / classes).astype(np.float32) for k, v in total.means.items()}
        change = {
            name: value * (epoch.people / total.weight) for name, value in total.change.items()
        }
        return {"total": epoch.model_copy(update={"change": change}).in_single_precision()}
