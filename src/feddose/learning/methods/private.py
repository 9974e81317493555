"""FedDOSE under differential privacy: the whole scan's Tucker core, and a linear head on it."""

from feddose.cohort.people import People
from feddose.core.message import Array
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import RequestTypes
from feddose.learning.catalogue import filter_scores
from feddose.learning.method import Inputs, Method, register_method
from feddose.learning.private.budget import PRIVATE, STEPS
from feddose.learning.private.fit import fit_privately
from feddose.learning.private.motion import (
    AskAdjustedDescent,
    AskMotionDescent,
    AskMotionOverlap,
    AskMotionTrend,
)
from feddose.learning.private.requests import (
    AskCentre,
    AskDescent,
    AskHeadCount,
    AskMean,
    KeepScores,
    guarantee_in,
)
from feddose.learning.trained import Model


@register_method
class PrivateFedDOSE(Method):
    name = PRIVATE
    channels = 1
    adjusts = True
    scoring = KeepScores

    def requests(self) -> RequestTypes:
        first: RequestTypes = [AskHeadCount, AskMean, AskCentre]
        if self.settings.analysis.adjust_for:
            return [*first, AskAdjustedDescent, AskMotionTrend, AskMotionDescent, AskMotionOverlap]
        return [*first, AskDescent]

    def expected_rounds(self, sites: int) -> int:
        return STEPS + 4 + (STEPS + 2) * bool(self.settings.analysis.adjust_for)

    def describe(self, inputs: Inputs) -> list[str]:
        guarantee = guarantee_in(self.agreement)
        return [
            f"{self.name} projected the whole scan's connectivity on the leading eigenvectors of "
            f"its mean, and fitted a {self.outcome.regression} to that in {STEPS} steps of "
            "gradient descent.",
            "Its means and gradients were sums of bounded contributions with discrete Gaussian "
            "noise, which made each model differentially private with epsilon "
            f"{guarantee.epsilon:g} and delta {guarantee.delta:g}.",
        ]

    def describe_adjustment(self, inputs: Inputs) -> str:
        return (
            "To adjust for head motion, a second model learned to read the logarithm of mean FD "
            "from the scans, given the outcome, and was subtracted in proportion to how the scores "
            "followed motion. This was paid for from the same epsilon, and the noise leaves it "
            "approximate."
        )

    def fit(self, coordinator: Coordinator) -> Model:
        return fit_privately(coordinator)

    def scores(self, model: Model, people: People, device: str) -> Array:
        return filter_scores(model, people)
