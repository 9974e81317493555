"""What a private fit asks in order to adjust for head motion. The rules of ``requests`` hold.

Ranks within a site would make one person's row follow another's, so motion has a public scale.
"""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import CONTINUOUS, Scale
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.private import PrivateRequest, require_floats
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.learning.private.budget import (
    MOTION_PART,
    MOTION_SUM_SHARE,
    OUTCOME_PART,
    STEP_SHARES,
    STEPS,
)
from feddose.learning.private.requests import AskDescent, descent_rows

#: Mean FD in mm, and the deviation of its logarithm, as they usually are.
_USUAL, _SPREAD = 0.1, 0.7
#: Motion is clipped at this many of those deviations.
_REACH = 2
#: What the rows of the two small sums are divided by, so that few are shortened.
_TREND_UNIT, _OVERLAP_UNIT = 3, 4


def motion_of(people: People) -> Array:
    """Return head motion on its public scale, with NaN where it is not known."""
    return np.log(people.covariate("mean_fd") / _USUAL) / _SPREAD


class AskAdjustedDescent(AskDescent):
    """As ``AskDescent``, on less of the budget. The site also keeps what motion's requests read."""

    @property
    def share(self) -> float:
        return OUTCOME_PART * super().share

    def state(self, site: SiteData, values: Array) -> Arrays:
        motion = motion_of(self.training(site))
        linear = np.hstack([values, np.ones((len(values), 1), values.dtype)])
        return super().state(site, values) | {
            "linear": linear,
            "motion": motion.clip(-_REACH, _REACH),
        }


def _recalled(memory: Memory, size: int | None = None) -> Arrays:
    state = memory.recall()
    require("motion" in state and size in (None, state["inputs"].shape[1]), "weights")
    return state


class Trend(Message):
    """The motion that goes with the outcome, which is no confound within a class."""

    #: The mean and deviation of the targets of ``AskAdjustedDescent``.
    scale: Scale
    level: float = 0.0
    slope: float = 0.0

    def residuals(self, state: Arrays) -> Array:
        """Return each person's motion less the trend, or zero where it is not known."""
        residuals = state["motion"] - self.level - self.slope * self.scale.standard(state["labels"])
        return np.where(np.isfinite(residuals), residuals, 0)


class AskMotionTrend(PrivateRequest):
    """Whether each person's motion is known, that motion, and its product with the outcome."""

    tells = "the sum of the people's head motion, and how it goes with the outcome, with noise"
    scale: Scale

    @property
    def share(self) -> float:
        return MOTION_SUM_SHARE

    def size(self, agreement: Agreement) -> int:
        return 3

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        state = _recalled(memory)
        motion, targets = state["motion"], self.scale.standard(state["labels"])
        yield np.column_stack([np.ones(len(motion)), motion, motion * targets]) / _TREND_UNIT


class AskMotionDescent(PrivateRequest):
    """As ``AskDescent``, for a head that predicts motion."""

    tells = "the sum of the people's corrections to a model of head motion, with noise"
    step: Annotated[int, Field(ge=0, lt=STEPS)]
    weights: Array
    trend: Trend

    @property
    def share(self) -> float:
        return MOTION_PART * STEP_SHARES[self.step]

    def size(self, agreement: Agreement) -> int:
        return self.weights.size

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require_floats(self.weights, self.weights.size)

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        state = _recalled(memory, self.weights.size)
        yield descent_rows(state["inputs"], self.trend.residuals(state), self.weights, CONTINUOUS)


class AskMotionOverlap(PrivateRequest):
    """The scores of the two heads, each times the motion."""

    tells = "how the model's scores go with head motion, with noise"
    #: (2 x size): the weights of a core as it is, and the intercepts.
    heads: Array
    trend: Trend

    @property
    def share(self) -> float:
        return MOTION_SUM_SHARE

    def size(self, agreement: Agreement) -> int:
        return 2

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require_floats(self.heads, 2, self.heads.size // 2)

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        state = _recalled(memory, self.heads.shape[1])
        scores = [np.einsum("ij,j->i", state["linear"], head) for head in self.heads]
        yield np.column_stack(scores) * self.trend.residuals(state)[:, None] / _OVERLAP_UNIT
