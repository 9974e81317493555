"""What a private fit asks, under the rules of ``federation.private``."""

import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import CONTINUOUS, Outcome, Scale
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.private import PRIVATE, PrivateRequest, require_floats
from feddose.federation.request import Allowed, Done
from feddose.federation.state import Memory
from feddose.learning.method import ScoreHeldOut
from feddose.learning.private.budget import (
    CENTRE_SHARE,
    FOLLOWING_SHARE,
    MEAN_SHARE,
    MOST_RANK,
    STEP_SHARES,
    STEPS,
)
from feddose.learning.private.pairs import DynamicBlock, centred_channels
from feddose.learning.private.sites import bounds_in, require_by_site, shrunk, within_site

#: The constant beside a person's core of unit length, which gives the model its intercept.
INTERCEPT = 0.15


# A row of a mean is a direction, then the class and the length, which get these parts of it. For a
# number, the class is a share between 0 and 1.
_CLASS = _LENGTH = math.sqrt(0.05)
_DIRECTION = math.sqrt(0.9)
MEASURES = 3
#: A length is told as its log ratio to a guess, up to this. Guesses are seldom off by a third.
_LOG_RANGE = 1.5


def centred_edges(people: People, mean: Array) -> Iterator[tuple[People, Array]]:
    """Yield people with their whole scans less ``mean``, zero on the diagonal and where empty."""
    edges = edges_of(math.isqrt(2 * len(mean)))
    for chunk, values in centred_channels(people, mean[None]):
        yield chunk, np.where(edges.rows != edges.columns, values[:, 0], np.float32(0))


def project(values: Array, factor: Array) -> Array:
    """Return the cores ``U' X U``, with both X and the cores as edges."""
    regions, rank = factor.shape
    return edges_of(rank).pack(factor.T @ (edges_of(regions).unpack(values) @ factor))


def lift(core: Array, factor: Array) -> Array:
    """Return ``U G U'`` off the diagonal: the adjoint of ``project`` on ``centred_edges``."""
    matrix = factor @ edges_of(factor.shape[1]).unpack(core) @ factor.T
    np.fill_diagonal(matrix, 0)
    return edges_of(len(factor)).pack(matrix)


def _polar(values: Array) -> tuple[Array, Array]:
    """Return directions and lengths. A row of no length has a direction that is not finite."""
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values))[:, None]
    return values / np.where(np.isfinite(lengths), lengths, np.nan), lengths


def mean_rows(values: Array, labels: Array, guess: float) -> Array:
    """Return each person's row of a mean: their direction, their class, and their length."""
    directions, lengths = _polar(values)
    ratios = np.clip(np.log(lengths / guess) / _LOG_RANGE, -1, 1)
    classes = np.stack([1 - labels, labels], axis=1)
    return np.hstack([_DIRECTION * directions, _CLASS * classes, _LENGTH * ratios])


class NoisyMean(NamedTuple):
    """What a noisy sum of ``mean_rows`` tells."""

    values: Array
    #: The deviation of the noise in each of the values.
    noise: float
    #: A person's typical length.
    length: float
    people: float
    case_share: float

    @classmethod
    def of(cls, total: Array, noise: float, guess: float, expected_people: float) -> "NoisyMean":
        """Where the noise drowns a measure, it stays near what was expected."""
        (controls, cases), count_noise = total[-MEASURES:-1] / _CLASS, math.sqrt(2) * noise / _CLASS
        # Head counts are taken before exclusions, so far fewer people may really take part.
        fewer = controls + cases < expected_people - 2 * count_noise
        people = max(controls + cases, count_noise, 1) if fewer else expected_people
        excess = shrunk((cases - controls) / people, count_noise / people)
        ratio = shrunk(total[-1] / _LENGTH / people, noise / _LENGTH / people)
        length = guess * math.exp(_LOG_RANGE * ratio)
        scale = length / people / _DIRECTION
        case_share = min(max((1 + excess) / 2, 0.01), 0.99)
        return cls(total[:-MEASURES] * scale, noise * scale, length, float(people), case_share)


def with_intercept(cores: Array) -> Array:
    """Return what the head reads in training: rows of unit length."""
    constant = np.full((len(cores), 1), INTERCEPT, dtype=cores.dtype)
    return np.hstack([math.sqrt(1 - INTERCEPT**2) * _polar(cores)[0], constant])


def descent_rows(inputs: Array, targets: Array, weights: Array, outcome: Outcome) -> Array:
    """Return each person's descent direction of the loss, over the outcome's ``error_bound``."""
    errors, _ = outcome.derivatives(np.einsum("ij,j->i", inputs, weights), targets)
    rows: Array = np.clip(-errors / outcome.error_bound, -1, 1)[:, None] * inputs
    return rows


def spread_reach(agreement: Agreement) -> float:
    """Return how far a person's distance from a number's mean counts."""
    low, high = bounds_in(agreement)
    return (high - low) / 3


class View(Message):
    """A person's core is ``factor' (X - mean) factor - centre``, with X's diagonal left out."""

    mean: Array
    factor: Array
    centre: Array
    #: What follows the core, if the model reads any dynamics.
    dynamics: DynamicBlock | None = None

    @property
    def size(self) -> int:
        return self.centre.size + (len(self.dynamics.chosen) if self.dynamics else 0)

    def check(self, agreement: Agreement) -> None:
        rank = self.factor.shape[-1] if self.factor.ndim else 0
        require(1 <= rank <= MOST_RANK, "rank")
        require_floats(self.mean, agreement.feature_shape[1])
        require_floats(self.factor, agreement.regions, rank)
        require_floats(self.centre, rank * (rank + 1) // 2)
        if self.dynamics:
            self.dynamics.check(agreement)

    def cores(self, people: People) -> Iterator[tuple[Array, Array]]:
        """Yield a few people's cores at a time, with their outcomes."""
        mean, factor, centre = (a.astype(np.float32) for a in (self.mean, self.factor, self.centre))
        for chunk, values in centred_edges(people, mean):
            cores = project(values, factor) - centre
            yield (
                np.hstack([cores, self.dynamics.of(chunk)]) if self.dynamics else cores,
                chunk.truth,
            )


class AskMean(PrivateRequest):
    """The directions of the whole scans, their lengths, and the classes."""

    tells = "the sum of the people's connections and of their diagnoses, with noise"
    tells_of_a_number = "the sum of the people's connections and of their outcomes, with noise"
    #: A guess at a person's length.
    length: Annotated[float, Field(gt=0)]

    @property
    def share(self) -> float:
        return MEAN_SHARE

    def size(self, agreement: Agreement) -> int:
        return agreement.feature_shape[1] + MEASURES

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        origin = np.zeros(site.agreement.feature_shape[1], dtype=np.float32)
        low, high = bounds_in(site.agreement)
        for people, values in centred_edges(self.training(site), origin):
            places = (people.truth.clip(low, high) - low) / (high - low)
            yield mean_rows(values, places, self.length)


class AskCentre(PrivateRequest):
    """As ``AskMean``, of the cores. A number's distance from ``middle`` stands for the class."""

    tells = "the sum of a summary of each person's connections, with noise"
    tells_of_a_number = (
        "the sum of a summary of each person's connections, and the outcome's spread, with noise"
    )
    view: View
    length: Annotated[float, Field(gt=0)]
    middle: float | None = None

    @property
    def share(self) -> float:
        return CENTRE_SHARE

    def size(self, agreement: Agreement) -> int:
        return self.view.size + MEASURES

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.view.check(allowed.agreement)

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        bounds, reach = bounds_in(site.agreement), spread_reach(site.agreement)
        for values, truth in self.view.cores(self.training(site)):
            if self.middle is not None:
                truth = np.minimum(np.abs(truth.clip(*bounds) - self.middle) / reach, 1)
            yield mean_rows(values, truth, self.length)


class AskDescent(PrivateRequest):
    """The descent direction of the loss at ``weights``, the intercept's last."""

    tells = "the sum of the people's corrections to the model, with noise"
    step: Annotated[int, Field(ge=0, lt=STEPS)]
    weights: Array
    #: Sent with the first step. The site keeps its people's cores for the others.
    view: View | None = None
    scale: Scale = Scale()
    #: The mean target that is set aside at each site.
    site_means: Array

    @property
    def share(self) -> float:
        return STEP_SHARES[self.step]

    def size(self, agreement: Agreement) -> int:
        return self.weights.size

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require_floats(self.weights, self.view.size + 1 if self.view else self.weights.size)
        require_by_site(self.site_means, allowed.agreement)
        if self.view:
            self.view.check(allowed.agreement)

    def state(self, site: SiteData, values: Array) -> Arrays:
        """Return what the site keeps for the later steps, from the training people's cores."""
        truth = self.training(site).truth.clip(*bounds_in(site.agreement))
        return {"inputs": with_intercept(values), "labels": self.scale.standard(truth)}

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        if self.view:
            people, nobody = self.training(site), np.zeros((0, self.view.size), np.float32)
            values = np.vstack([nobody, *(values for values, _ in self.view.cores(people))])
            memory.keep(state := self.state(site, values))
        else:
            state = memory.recall()
        inputs, outcome = _inputs_in(state, self.weights), site.agreement.outcome
        targets, weights = within_site(site, state["labels"], self.site_means)
        yield weights[:, None] * descent_rows(inputs, targets, self.weights, outcome)


def _inputs_in(state: Arrays, weights: Array) -> Array:
    require("inputs" in state and state["inputs"].shape[1:] == weights.shape, "weights")
    return state["inputs"]


class AskFollowing(PrivateRequest):
    """A number's distance from its site's mean, signed by the score, and without a sign.

    A person's own part in the weights is taken from their score, or noise would seem to follow.
    """

    tells = "how the predictions so far follow the outcome within the site, with noise"
    weights: Array
    #: The most by which a person's own rows have moved their score.
    own: float
    site_means: Array

    @property
    def share(self) -> float:
        return FOLLOWING_SHARE

    def size(self, agreement: Agreement) -> int:
        return 2

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require_floats(self.weights, self.weights.size)
        require_by_site(self.site_means, allowed.agreement)

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        inputs = _inputs_in(state := memory.recall(), self.weights)
        targets, _ = within_site(site, state["labels"], self.site_means)
        pulls = descent_rows(np.ones((len(inputs), 1)), targets, np.zeros(1), CONTINUOUS)[:, 0]
        scores = np.einsum("ij,j->i", inputs, self.weights) - self.own * pulls
        distances = targets.clip(-1, 1) / math.sqrt(2)
        yield np.column_stack([distances * np.sign(scores), np.abs(distances)])


class KeepScores(ScoreHeldOut):
    """As ``ScoreHeldOut``, but no logit depends on another person, and none can make it fail."""

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.at.method == PRIVATE, "method", "method")
        linear, setup = self.model.weights.edge_filter, self.model.setup
        require(linear is not None and len(linear), "filter")
        arrays = linear, setup.mean, setup.scale
        require(all(a is not None and a.dtype.kind == "f" for a in arrays), "filter")

    def _logits(self, people: People) -> Array:
        """A private model has no unseen edges."""
        setup, weights, used = self.model.setup, self.model.weights, len(self.model.edge_filter)
        linear = (self.model.edge_filter.astype(np.float64) * setup.scale[:used, None]).ravel()
        scores = [
            np.einsum("ij,j->i", values.reshape(len(values), -1).astype(np.float64), linear)
            for _, values in centred_channels(people, setup.mean[:used])
        ]
        logits: Array = weights.slope * np.concatenate([np.zeros(0), *scores]) + weights.offset
        return logits

    def answer(self, site: SiteData, memory: Memory) -> Done:
        held = self.at.split.held_out(site.people)
        with np.errstate(all="ignore"):
            logits = self._logits(site.people)
            # The site's own model is for its own table. No private tally reads it.
            site_logits = logits + site.agreement.outcome.shift(
                logits[~held], site.people.truth[~held]
            )
        memory.keep(
            {
                "logit": np.where(held, logits, np.nan),
                "trained_logit": np.where(held, np.nan, logits),
                "site_logit": np.where(held & ~held.all(), site_logits, np.nan),
            }
        )
        return Done()
