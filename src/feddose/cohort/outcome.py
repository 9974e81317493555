"""What a model predicts: all that training must know of a diagnosis, or of a number.

A model's score is the log odds of being a case, or else the number itself. In training it is
compared with targets: the labels, or the number in standard deviations from its mean.
``learning.scoring.base.Scoring`` is the other half, which measures the scores.
"""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field
from scipy.special import expit

from feddose.core.message import Array, Message
from feddose.study.spec.settings import Groups, Settings

if TYPE_CHECKING:
    from torch import Tensor

#: The precision of the prior on how far a site moves a classifier's intercept.
_SHIFT_PRECISION = 10.0
_SHIFT_STEPS = 50
#: A number's loss has the logistic loss's curvature at even odds, so the same penalties serve.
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
    """A kind of outcome. In its methods, ``values`` are the true ones of one site's people."""

    #: What ``expected`` gives, as a table's heading.
    heading: ClassVar[str]
    #: Whether it has a unit, and so a ``Scale`` that each fit must measure.
    is_number: ClassVar[bool]
    #: The metric of how well scores order people, its title, and what chance gives it.
    metric: ClassVar[str]
    title: ClassVar[str]
    chance: ClassVar[float]
    #: For a methods paragraph: the regression that its loss gives, and what ``classes`` are.
    regression: ClassVar[str]
    classes_in_words: ClassVar[str]
    #: The precision of the prior in ``intercept``.
    precision: ClassVar[float]
    #: In a private fit, a person's ``errors`` count up to this.
    error_bound: ClassVar[float]
    #: Multiplies a private fit's steps. Errors that are clipped harder bring less noise.
    private_reach: ClassVar[int]
    #: The most that the scores of a few training people may deviate, in the targets' unit.
    widest: ClassVar[float]

    @abstractmethod
    def mean_in_words(self, groups: Groups) -> str:
        """Name a site's mean target, for a methods paragraph."""

    @abstractmethod
    def bounds(self, settings: Settings) -> tuple[float, float] | None:
        """Return the public range of the values, if there is one."""

    # Folds.

    @abstractmethod
    def cases(self, values: Array) -> float:
        """Count the cases. A number has none."""

    @abstractmethod
    def classes(self, values: Array) -> Array:
        """Return zeros and ones, for prototypes and for the rules on inner folds."""

    @abstractmethod
    def strata(self, values: Array, folds: int) -> Array:
        """Return ordered groups, each of which is spread evenly over the folds."""

    # The loss.

    @abstractmethod
    def expected(self, scores: Array) -> Array:
        """Return the prediction that each score stands for."""

    @abstractmethod
    def loss(self, scores: "Tensor", targets: "Tensor", reduction: str = "mean") -> "Tensor": ...

    @abstractmethod
    def errors(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the loss's derivative in each score."""

    @abstractmethod
    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """Return the loss's first and second derivative in each score, for arrays."""

    # Intercepts.

    @abstractmethod
    def centre(self, mean: float, people: float, gap: float = 0.0) -> float:
        """Return the mean calibrated score of people with this mean value.

        ``gap`` is how much a calibrated score rises with a unit of the value.
        """

    @abstractmethod
    def intercept(self, scores: Array, values: Array) -> float:
        """Return the best constant to add to these scores."""

    @abstractmethod
    def shift(self, scores: Array, values: Array) -> float:
        """Return a site's own intercept. It takes the same steps whatever the scores are."""

    # Calibration.

    @abstractmethod
    def slope(self, rise: float, scatter: float, variance: float) -> float:
        """Return the slope that calibrates a score.

        The score has this ``rise`` with a unit of the target, and this ``scatter`` (a variance)
        about that line. ``variance`` is the target's.
        """

    @abstractmethod
    def between_sites(self, gap: float, people: int) -> float:
        """Return how much a site's mean score should rise with a unit of its mean target."""

    @abstractmethod
    def site_slope(self, calibrated: Array, scores: Array) -> float:
        """Return a slope for the scores of a site's own network, given the global model's."""


class Binary(Outcome):
    """A diagnosis, under a logistic loss. Cases are ones, and controls zeros."""

    heading = "probability"
    is_number = False
    metric, title, chance = "auc", "AUC", 0.5
    regression = "logistic regression"
    classes_in_words = "each group"
    precision = 1.0
    # It is everybody's error before a classifier's first step.
    error_bound, private_reach = 0.5, 1
    # These are the log odds of 98%.
    widest = 4.0

    def mean_in_words(self, groups: Groups) -> str:
        return f"share of {groups.cases}"

    def bounds(self, settings: Settings) -> tuple[float, float]:
        return 0, 1

    def cases(self, values: Array) -> float:
        return float(values.sum())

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

    def site_slope(self, calibrated: Array, scores: Array) -> float:
        return 1.0


class Continuous(Outcome):
    """A number, under a squared loss."""

    heading = "prediction"
    is_number = True
    metric, title, chance = "r", "r", 0.0
    regression = "linear regression"
    classes_in_words = "the outcome's lower and upper half"
    # Sites' means can lie years apart, and five people already tell a site's well.
    precision = 1e-3
    # It is the error that half a standard deviation gives.
    error_bound, private_reach = 0.125, 2
    widest = 1.1

    def mean_in_words(self, groups: Groups) -> str:
        return "mean outcome"

    def bounds(self, settings: Settings) -> tuple[float, float] | None:
        return settings.outcome.range

    def cases(self, values: Array) -> float:
        return 0

    def classes(self, values: Array) -> Array:
        """Split into a lower and an upper half. The median's ties go where they even them."""
        middle = np.median(values)
        cuts = np.stack([values > middle, values >= middle])
        upper: Array = cuts[np.abs(cuts.mean(axis=1) - 0.5).argmin()]
        return upper.astype(np.float32)

    def strata(self, values: Array, folds: int) -> Array:
        """Send one of each run of ``folds`` neighbours to each fold.

        Folds whose means differed would make a model without a signal seem worse than chance.
        """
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
        """This is least squares, of the target on the score."""
        return rise * variance / (scatter + rise**2 * variance)

    def between_sites(self, gap: float, people: int) -> float:
        """Count only what chance cannot explain.

        Without a signal all the scores are tiny, and even a tiny trend between sites would let the
        scanner pass for a good correlation.
        """
        return max(gap - _CHANCE_FIT / people, 0)

    def site_slope(self, calibrated: Array, scores: Array) -> float:
        """A number has no bounds to saturate at, so it keeps the calibrated spread."""
        return float(calibrated.std() / (scores.std() or 1))


BINARY, CONTINUOUS = Binary(), Continuous()


def outcome_of(settings: Settings) -> Outcome:
    return CONTINUOUS if settings.outcome.column else BINARY
