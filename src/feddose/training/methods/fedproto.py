"""FedProto (Tan et al., 2022): class means of h travel in place of weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from feddose.cohort.disclosure import class_sizes
from feddose.message import Array, Arrays
from feddose.model.baseline import BaselineNetwork
from feddose.model.network import Batch
from feddose.model.prototypes import class_sums
from feddose.training.method import register_method
from feddose.training.methods.fedavg import FedAvg, FedAvgLearner
from feddose.training.rounds import Shapes, TrainEpoch, Training, Update
from feddose.training.tensors import to_array
from feddose.training.trained import Model


class PrototypeLearner(FedAvgLearner):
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
    """Over all sites' people. A class that no site has has zeros."""
    counts = sum(update.extras["class_counts"] for update in updates.values())
    means: Array = sum(u.extras[name] for u in updates.values()) / np.maximum(counts, 1)[:, None]
    return means


@register_method
class FedProto(FedAvg):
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
