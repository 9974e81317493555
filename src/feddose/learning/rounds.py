"""Methods that train a network in rounds: local epochs at each site, then a weighted mean."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeAlias

import numpy as np
import torch
from torch import Tensor

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.cohort.splits import Count
from feddose.core.errors import InputError
from feddose.core.message import Arrays, Message, UnfitError, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Allowed, Quantities, Request, RequestTypes
from feddose.federation.state import Address, Memory
from feddose.learning.method import Method, registered
from feddose.learning.model.network import Batch
from feddose.learning.setup import SetupRequest
from feddose.learning.tensors import Network, batch_of, fits, loaded, weights_of

#: In a site's state, beside the weights that it keeps to itself.
PEOPLE_TRAINED = "people trained"
_MOST_LOSS_TERMS = 32
Shapes: TypeAlias = dict[str, tuple[int, ...]]


class Update(Message):
    """A site's reply to a round. ``change`` and ``losses`` are times ``people``, ready to sum."""

    people: Count
    change: Arrays
    losses: dict[str, float]
    extras: Arrays

    def in_single_precision(self) -> "Update":
        def single(arrays: Arrays) -> Arrays:
            return {name: value.astype(np.float32) for name, value in arrays.items()}

        return self.model_copy(
            update={"change": single(self.change), "extras": single(self.extras)}
        )


def validating(people: People, site: SiteData, at: Address) -> np.ndarray[Any, Any]:
    """Return a mask of the training people whom a trial run keeps back."""
    folds = site.agreement.settings.training.inner_folds
    return at.split.kept_back(people, folds, site.minimum_group)


class TrainEpoch(SetupRequest[Update]):
    """One round at a site. ``shared`` is whatever else the method sends down, like prototypes."""

    reply_type = Update
    tells = "corrections to the model, with the mean features of cases and of controls"
    tells_of_a_number = (
        "corrections to the model, with the mean features of the halves of the people that have "
        "the lower and the higher outcome"
    )
    weights: Arrays
    shared: Arrays
    epoch: Count
    trial: bool = False

    def _arrays(self, agreement: Agreement) -> Quantities:
        method = round_method(self.at.method, agreement)
        shapes = {f"change.{name}": self.weights[name].shape for name in method.sent(self.weights)}
        shapes |= {f"extras.{name}": tuple(shape) for name, shape in method.extras(self).items()}
        return {place: Quantity(shape) for place, shape in shapes.items()}

    def quantities(self, agreement: Agreement) -> Quantities:
        numbers = {"people": counts(), "losses": Quantity((_MOST_LOSS_TERMS,))}
        return self._arrays(agreement) | (numbers if self.summed else {})

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        method = registered(self.at.method)(allowed.agreement)
        if not isinstance(method, RoundMethod):
            raise UnfitError("form", "method, which does not train in rounds")
        require(self.summed != bool(method.apart()), "type")
        require(self.epoch < method.rounds, "epoch")
        require(method.has_trial or not self.trial, "trial run", "split")
        require(fits(method.network(self.setup), self.weights), "weights")
        # An array of another shape could broadcast to any size.
        extras = method.shared_shapes(self)
        shapes = {*(value.shape for value in self.weights.values()), *map(tuple, extras.values())}
        require(all(value.shape in shapes for value in self.shared.values()), "arrays")

    def compute(self, people: People, site: SiteData, memory: Memory) -> Update:
        if self.trial:
            people = people.take(~validating(people, site, self.at))
        method = round_method(self.at.method, site.agreement)
        state = memory.recall() if self.epoch else {}
        learner = method.learner(method, self, site, people, state)
        update = learner.run()
        if learner.kept:
            memory.keep(learner.kept | {PEOPLE_TRAINED: np.array(len(people))})
        return update


class TrainEpochApart(TrainEpoch):
    """The same round, for a method whose coordinator needs each site's update."""

    summed = False
    tells = (
        "its own corrections to the model in every round, with the mean features of its cases "
        "and of its controls"
    )
    tells_of_a_number = "its own corrections to the model in every round"


class Learner(Generic[Network]):
    """A site's side of one round. A method overrides the hooks that set it apart."""

    def __init__(
        self,
        method: "RoundMethod[Network]",
        request: TrainEpoch,
        site: SiteData,
        people: People,
        state: Arrays,
    ) -> None:
        self.method, self.request, self.site, self.people = method, request, site, people
        #: What the site kept last round, and what it keeps of this one.
        self.state = state
        self.kept: Arrays = {}
        private = {name: state[name] for name in request.weights if name in state}
        self.network = self.network_with(request.weights | private)
        self.shared = self.tensors(request.shared)
        self.steps = 0
        #: Whether this is the round's last epoch. Sum over people only then, to count each once.
        self.last_epoch = True
        self.prepare()

    def network_with(self, weights: Arrays) -> Network:
        return loaded(self.method.network(self.request.setup), weights, self.site.device)

    def tensors(self, arrays: Arrays) -> dict[str, Tensor]:
        """Put arrays on the device. On the CPU they are not copied, so do not change them."""
        return {k: torch.as_tensor(v, device=self.site.device) for k, v in arrays.items()}

    def prepare(self) -> None:
        """Hook: set up before the first step."""

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what to minimise, and its terms by name."""

    def adjust(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Hook: return the direction of a parameter's step."""
        return gradient

    def finish(self) -> Arrays:
        """Hook: after the last step, return the arrays that ``RoundMethod.extras`` announces."""
        return {}

    def _batches(self) -> Iterator[Batch]:
        rng, setup, channels = self.request.rng(self.site), self.request.setup, self.method.channels
        count = -(-len(self.people) // self.method.settings.training.batch_size)
        for left in reversed(range(self.method.local_epochs)):
            self.last_epoch = not left
            for rows in np.array_split(rng.permutation(len(self.people)), count):
                yield batch_of(self.people, setup, channels, self.site.device, rows)

    def run(self) -> Update:
        """Take the round's steps of stochastic gradient descent, and return what they changed."""
        parameters = dict(self.network.named_parameters())
        losses: dict[str, float] = defaultdict(float)
        for batch in self._batches():
            loss, terms = self.loss(batch)
            if not loss.isfinite():
                raise InputError(f"{self.method.name} diverged. Lower its learning_rate.")
            gradients = torch.autograd.grad(loss, [*parameters.values()], allow_unused=True)
            with torch.no_grad():
                for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
                    if gradient is not None:
                        direction = self.adjust(name, parameter, gradient)
                        parameter.sub_(direction, alpha=self.method.learning_rate(name))
                for name, term in terms.items():
                    losses[name] += float(term) * len(batch.labels) / self.method.local_epochs
            self.steps += 1
        extras, change = self.finish(), {}
        for name, value in weights_of(self.network).items():
            if self.method.private(name):
                self.kept[name] = value
            else:
                change[name] = np.asarray(value - self.request.weights[name])
                change[name] *= len(self.people)
        return Update(people=len(self.people), change=change, losses=dict(losses), extras=extras)


@dataclass
class Training:
    """The coordinator's state between rounds."""

    setup: Setup
    weights: Arrays
    trial: bool = False
    epoch: int = 0
    shared: Arrays = field(default_factory=dict)
    #: What one site is sent in place of the same entries of ``shared``, where sites are apart.
    shared_by_site: dict[str, Arrays] = field(default_factory=dict)
    velocity: Arrays = field(default_factory=dict)
    #: What a method keeps at the coordinator, and sends to no site.
    kept: Arrays = field(default_factory=dict)
    history: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class RoundMethod(Method, Generic[Network]):
    """The coordinator's side of the rounds."""

    learner: ClassVar[type[Learner[Any]]]
    server_momentum: ClassVar[float] = 0.0
    #: A site's passes over its people in each round.
    local_epochs: int = 1
    has_trial: ClassVar[bool] = False
    #: Set it beside a ``combine`` or ``mean_change`` that needs only the sites' total, which then
    #: arrives as their one update. Without it, overriding either hook shows each site apart.
    sums_suffice: ClassVar[bool] = True

    @classmethod
    def apart(cls) -> tuple[type[Request[Any]], ...]:
        deciding = {"sums_suffice", "combine", "mean_change"}
        latest = next(vars(each) for each in cls.__mro__ if deciding & vars(each).keys())
        return () if latest.get("sums_suffice") else (TrainEpochApart,)

    def requests(self) -> RequestTypes:
        return [*super().requests(), *(self.apart() or [TrainEpoch])]

    @property
    @abstractmethod
    def rounds(self) -> int:
        """The most rounds of a fit."""

    @abstractmethod
    def network(self, setup: Setup) -> Network:
        """Build the network. Its weights are loaded afterwards."""

    @abstractmethod
    def learning_rate(self, name: str) -> float:
        """Return the step size of the weight with this name."""

    def private(self, name: str) -> bool:
        """Hook: say whether a weight stays at its site."""
        return False

    def sent(self, weights: Arrays) -> list[str]:
        """Name the weights whose changes are in an update."""
        return [name for name in weights if not self.private(name)]

    def extras(self, request: TrainEpoch) -> Shapes:
        """Hook: declare the shapes of what ``Learner.finish`` returns."""
        return {}

    def shared_shapes(self, request: TrainEpoch) -> Shapes:
        """Declare the shapes that may be sent down, beside those of the weights."""
        return self.extras(request.model_copy(update={"epoch": self.rounds - 1}))

    def combine(self, training: Training, updates: Mapping[str, Update]) -> None:
        """Hook: use the round's extras to set what is shared next round."""

    def mean_change(self, updates: Mapping[str, Update]) -> Arrays:
        """Hook: average the sites' changes, by default by head count."""
        people = np.float32(sum(update.people for update in updates.values()))
        names = next(iter(updates.values())).change
        return {k: np.sum([u.change[k] for u in updates.values()], axis=0) / people for k in names}

    def updates(self, coordinator: Coordinator, training: Training) -> Mapping[str, Update]:
        """Ask the sites for a round.

        Unless they are seen site by site, the one update is their total.
        """

        def asking(kind: type[TrainEpoch], shared: Arrays) -> TrainEpoch:
            setup, weights = training.setup, training.weights
            step = {"epoch": training.epoch, "trial": training.trial}
            return kind(setup=setup, weights=weights, shared=training.shared | shared, **step)

        if not self.apart():
            return {"total": coordinator.sum(asking(TrainEpoch, {})).in_single_precision()}
        by_site = training.shared_by_site
        return coordinator.collect_each(
            {site: asking(TrainEpochApart, by_site.get(site, {})) for site in coordinator.sites}
        )

    def run_round(self, coordinator: Coordinator, training: Training) -> None:
        updates = self.updates(coordinator, training)
        self.combine(training, updates)
        self._step(training, updates)
        training.epoch += 1

    def _step(self, training: Training, updates: Mapping[str, Update]) -> None:
        moved = {}
        for name, change in self.mean_change(updates).items():
            if self.server_momentum:
                change = change + self.server_momentum * training.velocity.get(name, 0)
                training.velocity[name] = change
            moved[name] = np.asarray(training.weights[name] + change, dtype=np.float32)
        training.weights = training.weights | moved
        people = sum(update.people for update in updates.values())
        for name in sorted({name for update in updates.values() for name in update.losses}):
            summed = sum(update.losses.get(name, 0) for update in updates.values())
            training.history[name].append(summed / people)


def round_method(name: str, agreement: Agreement) -> RoundMethod[Any]:
    method = registered(name)(agreement)
    if not isinstance(method, RoundMethod):
        raise InputError(f"The method {name} does not train in local epochs.")
    return method
