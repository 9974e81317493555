"""What a model predicts. All that training must know of its kind is here.

A model's score is the log odds of being a case, or else the number itself. In training it is
compared with targets: the labels, or the number in standard deviations from its mean.
"""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field
from scipy.special import expit

from feddose.core.message import Array, Message
from feddose.study.spec.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

#: Of the prior on how far a site moves a classifier's intercept.
_SHIFT_PRECISION = 10.0
_SHIFT_STEPS = 50
#: Of a number's loss: the logistic loss's at even odds, so that the same steps and penalties serve.
_CURVATURE = 0.25
#: Inner validation's R squared, times the people, seldom passes this by chance.
_CHANCE_FIT = 16.0


class Scale(Message):
    """A number's mean and standard deviation. Labels keep the defaults, which change nothing."""

    mean: float = 0.0
    deviation: float = Field(1.0, gt=0)

    def standard(self, values: Array) -> Array:
        return (values - self.mean) / self.deviation


class Outcome(ABC):
    """``values`` are the true ones of one site's people."""

    #: What ``expected`` gives, as a table's heading.
    heading: ClassVar[str]
    is_number: ClassVar[bool]
    #: The metric of how well scores order people, its title, and what chance gives it.
    metric: ClassVar[str]
    title: ClassVar[str]
    chance: ClassVar[float]
    #: The regression that its loss gives.
    regression: ClassVar[str]
    #: Of the prior in ``intercept``.
    precision: ClassVar[float]

    # Folds.

    @abstractmethod
    def classes(self, values: Array) -> Array:
        """Zeros and ones, for prototypes and for the rules on inner folds."""

    @abstractmethod
    def strata(self, values: Array, folds: int) -> Array:
        """Ordered groups, each of which is spread evenly over the folds."""

    # The loss.

    @abstractmethod
    def expected(self, scores: Array) -> Array:
        """The prediction that a score stands for."""

    @abstractmethod
    def loss(self, scores: "Tensor", targets: "Tensor", reduction: str = "mean") -> "Tensor": ...

    @abstractmethod
    def errors(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        """The loss's slope in each score."""

    @abstractmethod
    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """``errors`` of arrays, and their slopes in turn."""

    # Intercepts.

    @abstractmethod
    def centre(self, mean: float, people: float, gap: float = 0.0) -> float:
        """The mean calibrated score of people with this mean value. ``gap`` is how much a
        calibrated score rises with a unit of the value."""

    @abstractmethod
    def intercept(self, scores: Array, values: Array) -> float:
        """The best constant to add to these scores."""

    @abstractmethod
    def shift(self, scores: Array, values: Array) -> float:
        """A site's own intercept. It takes the same steps whatever the scores are."""

    # Calibration.

    @abstractmethod
    def slope(self, rise: float, scatter: float, variance: float) -> float:
        """What calibrates a score that has this ``rise`` with a unit of the target, and this
        ``scatter`` (a variance) about that line. ``variance`` is the target's."""

    @abstractmethod
    def between_sites(self, gap: float, people: int) -> float:
        """How much a site's mean score should rise with a unit of its mean target."""


class Binary(Outcome):
    """Cases are ones, and controls zeros."""

    heading = "probability"
    is_number = False
    metric, title, chance = "auc", "AUC", 0.5
    regression = "logistic regression"
    precision = 1.0

    def classes(self, values: Array) -> Array:
        return values

    def strata(self, values: Array, folds: int) -> Array:
        return values

    def expected(self, scores: Array) -> Array:
        return np.asarray(expit(scores))

    def loss(self, scores: "Tensor", targets: "Tensor", reduction: str = "mean") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(scores, targets, reduction=reduction)

    def errors(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        return scores.sigmoid() - targets

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        chance = expit(scores)
        return chance - targets, chance * (1 - chance)

    def centre(self, mean: float, people: float, gap: float = 0.0) -> float:
        # Half a person is added to each class, so that the log odds are finite.
        return math.log((mean * people + 0.5) / ((1 - mean) * people + 0.5)) + gap * (mean - 0.5)

    def intercept(self, scores: Array, values: Array) -> float:
        from scipy.optimize import brentq  # Late, for the commands that train nothing.

        def slope(shift: float) -> float:
            return float((expit(scores + shift) - values).sum() + self.precision * shift)

        reach = len(values) / self.precision + 1
        return brentq(slope, -reach, reach)

    def shift(self, scores: Array, values: Array) -> float:
        shift = 0.0
        for _ in range(_SHIFT_STEPS):
            slope = (expit(scores + shift) - values).sum() + _SHIFT_PRECISION * shift
            shift -= slope / (len(values) / 4 + _SHIFT_PRECISION)
        return shift

    def slope(self, rise: float, scatter: float, variance: float) -> float:
        """Linear discriminant analysis: scores of thousands of edges are close to Gaussian."""
        return rise / scatter

    def between_sites(self, gap: float, people: int) -> float:
        return gap


class Continuous(Outcome):
    """A number, under a squared loss."""

    heading = "prediction"
    is_number = True
    metric, title, chance = "r", "r", 0.0
    regression = "linear regression"
    # Sites' means can lie years apart, and five people already tell a site's well.
    precision = 1e-3

    def classes(self, values: Array) -> Array:
        """The lower and the upper half, with the median's ties on the side that evens them."""
        middle = np.median(values)
        cuts = np.stack([values > middle, values >= middle])
        upper: Array = cuts[np.abs(cuts.mean(axis=1) - 0.5).argmin()]
        return upper.astype(np.float32)

    def strata(self, values: Array, folds: int) -> Array:
        """One of each run of ``folds`` neighbours goes to each fold. Folds whose means differed
        would make a model without a signal seem worse than chance."""
        return np.argsort(np.argsort(values, kind="stable")) // folds

    def expected(self, scores: Array) -> Array:
        return scores

    def loss(self, scores: "Tensor", targets: "Tensor", reduction: str = "mean") -> "Tensor":
        from torch.nn.functional import mse_loss

        return _CURVATURE / 2 * mse_loss(scores, targets, reduction=reduction)

    def errors(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        return _CURVATURE * (scores - targets)

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        return _CURVATURE * (scores - targets), np.full(len(scores), _CURVATURE)

    def centre(self, mean: float, people: float, gap: float = 0.0) -> float:
        return mean

    def intercept(self, scores: Array, values: Array) -> float:
        return float((values - scores).sum() / (len(values) + self.precision / _CURVATURE))

    def shift(self, scores: Array, values: Array) -> float:
        return float((values - scores).sum() / max(len(values), 1))

    def slope(self, rise: float, scatter: float, variance: float) -> float:
        """Least squares, of the target on the score."""
        return rise * variance / (scatter + rise**2 * variance)

    def between_sites(self, gap: float, people: int) -> float:
        """Only what chance cannot explain. Without a signal all the scores are tiny, and even a
        tiny trend between sites would let the scanner pass for a good correlation."""
        return max(gap - _CHANCE_FIT / people, 0)


BINARY, CONTINUOUS = Binary(), Continuous()


def outcome_of(settings: Settings) -> Outcome:
    return CONTINUOUS if settings.outcome.column else BINARY
