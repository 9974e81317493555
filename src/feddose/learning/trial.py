"""A trial run, which chooses a method's rounds and calibrates it, and any fit's last step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.cohort.splits import Count
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Arrays, Message
from feddose.core.wording import counted
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Allowed, Quantities, TrainingRequest, Withheld
from feddose.federation.state import Memory
from feddose.learning.head.separation import ENOUGH_PEOPLE, LEAST_SLOPE, ScoreMoments, Separation
from feddose.learning.method import registered
from feddose.learning.rounds import PEOPLE_TRAINED, RoundMethod, Training, round_method, validating
from feddose.learning.trained import UNVALIDATED, Model

_CANDIDATES = 3
#: Up to this many training people, their scores' spread is held to ``Outcome.widest``, times their
#: correlation with the target, or at least this share.
_FEW_PEOPLE, _LEAST_ROOM = 40, 0.5


class PrivateWeights(Message):
    """The weights that a site kept, multiplied by ``people`` so that they only need summing."""

    people: Count
    weights: Arrays


class AskPrivateWeights(TrainingRequest[PrivateWeights]):
    """The weights that a site kept to itself during the rounds."""

    reply_type = PrivateWeights
    tells = "the parts of the model that the site trained for itself"
    named: dict[str, tuple[int, ...]]

    def quantities(self, agreement: Agreement) -> Quantities:
        weights = {f"weights.{name}": Quantity(shape) for name, shape in self.named.items()}
        return weights | {"people": counts()}

    def compute(self, people: People, site: SiteData, memory: Memory) -> PrivateWeights | Withheld:
        method, state = round_method(self.at.method, site.agreement), memory.recall()
        # Only a round's state has the count, so this cannot fetch anything else that a site keeps.
        if PEOPLE_TRAINED not in state or not all(map(method.private, self.named)):
            return Withheld()
        count = int(state[PEOPLE_TRAINED])
        weights = {name: np.asarray(state[name] * count) for name in self.named}
        return PrivateWeights(people=count, weights=weights)


class AskTrialScores(TrainingRequest[ScoreMoments]):
    """The moments of a model's scores on the people whom the trial run keeps back, or on all."""

    reply_type = ScoreMoments
    tells = "sums of the scores of cases and of controls"
    tells_of_a_number = "sums of the predictions, and of their products with the outcome"
    model: Model
    everyone: bool = False

    def quantities(self, agreement: Agreement) -> Quantities:
        return ScoreMoments.quantities(1)

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.model.check(allowed, self.at.method)

    def compute(self, people: People, site: SiteData, memory: Memory) -> ScoreMoments | Withheld:
        if not self.everyone:
            people = people.take(validating(people, site, self.at))
        if not len(people):
            return Withheld()
        method = registered(self.at.method)(site.agreement)
        everybody = np.ones(len(people), dtype=bool)
        scores, _ = method.logits_at_site(self.model, people, everybody, site.device)
        return ScoreMoments.of(self.model.setup.targets(people.truth), scores)


def _covariance(gram: Array) -> Array:
    """Return the covariance of the target and a score (2 x 2), from their ``ScoreMoments``."""
    means = gram[0, 1:] / gram[0, 0]
    covariance: Array = gram[1:, 1:] / gram[0, 0] - np.outer(means, means)
    np.fill_diagonal(covariance, covariance.diagonal().clip(0))
    return covariance


def finished(coordinator: Coordinator, model: Model, gap: float | None) -> Model:
    """Return ``Model.in_units`` of a calibrated model, with its slope held back if few trained it.

    Validation measures heads of fewer people, on strangers. But in many dimensions the final model
    scores its own few people several times as widely, and so would put them, and anybody like them,
    far outside the outcome's range. The limit fades as the people become enough.
    """
    setup, outcome, weights = model.setup, coordinator.agreement.outcome, model.weights
    if setup.people >= ENOUGH_PEOPLE:
        return model.in_units(gap)
    covariance = _covariance(coordinator.sum(AskTrialScores(model=model, everyone=True)).gram)
    targets, spread = np.sqrt(covariance.diagonal())
    # Scores that follow their own targets loosely have outliers, and get less room.
    room = outcome.widest * max(covariance[0, 1] / (targets * spread or 1), _LEAST_ROOM)
    least = room / max(spread, room)
    kept = float(np.interp(setup.people, (_FEW_PEOPLE, ENOUGH_PEOPLE), (least, 1)))
    centre = outcome.centre(setup.case_share, setup.people)
    offset = centre + kept * (weights.offset - centre)
    return model.with_weights(slope=kept * weights.slope, offset=offset).in_units(
        gap and kept * gap
    )


@dataclass(frozen=True)
class Choice:
    """The number of rounds that validates best, its slope, and its scores' rise with the target."""

    epochs: int
    #: There is none without a sign that the scores follow the target.
    slope: float | None = None
    gap: float = 0.0
    is_validated: bool = True

    def calibrate(self, coordinator: Coordinator, model: Model) -> Model:
        """Set the slope, and the offset by which the mean logit follows the share of cases."""
        gram = coordinator.sum(AskTrialScores(model=model, everyone=True)).gram
        (people, _, summed), deviation = gram[0], math.sqrt(_covariance(gram)[1, 1])
        slope = self.slope or LEAST_SLOPE / max(deviation, LEAST_SLOPE)
        centre = coordinator.agreement.outcome.centre(model.setup.case_share, people, self.gap)
        model = model.with_weights(slope=slope, offset=centre - slope * summed / people)
        facts = {"rounds": float(self.epochs)} | ({} if self.is_validated else {UNVALIDATED: 1.0})
        return finished(coordinator, model.model_copy(update={"facts": facts}), self.gap)


def choose_epochs(
    coordinator: Coordinator,
    method: RoundMethod[Any],
    trial: Training,
    global_model: Callable[[Coordinator, Training], Model],
) -> Choice:
    """Run a trial, and validate it after a third, two thirds and all of the rounds."""
    most = method.rounds
    best_size, best = 0.0, Choice(most)
    for epochs in sorted({-(-most * part // _CANDIDATES) for part in range(1, _CANDIDATES + 1)}):
        while trial.epoch < epochs:
            method.run_round(coordinator, trial)
        try:
            moments = coordinator.sum(AskTrialScores(model=global_model(coordinator, trial)))
        except TooFewPeopleError:
            return Choice(most, is_validated=False)
        separation = Separation.from_gram(moments.gram, method.outcome, trial.setup.people)
        if separation.effect_sizes[0] > best_size:
            best_size, slope = separation.effect_sizes[0], float(separation.best()[0])
            best = Choice(epochs, slope, slope * float(separation.difference[0]))
    return best


def trial_in_words(method: RoundMethod[Any]) -> str:
    return (
        f"It was trained for at most {counted(method.rounds, 'round')} of "
        f"{counted(method.local_epochs, 'epoch')}. Where a trial run found a signal among training "
        "people whom it kept back, that run chose the number of rounds and calibrated the scores."
    )


def fit_after_trial(
    coordinator: Coordinator,
    method: RoundMethod[Any],
    setup: Setup,
    first: Arrays,
    global_model: Callable[[Coordinator, Training], Model],
) -> Model:
    """Train twice from ``first``: in trial, and then on everybody for the rounds that it chose."""
    choice = choose_epochs(coordinator, method, Training(setup, first, trial=True), global_model)
    training = Training(setup, first)
    for _ in range(choice.epochs):
        method.run_round(coordinator, training)
    return choice.calibrate(coordinator, global_model(coordinator, training))
