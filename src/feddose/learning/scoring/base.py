"""All that scoring must know of the kind of outcome, and the widening of intervals near chance.

Resamples hold the models fixed. But in cross-validation a chance likeness of two people counts
twice, once as each is scored by a model of the other, so without a signal the AUC's variance is
twice the resamples'. A few people who rank well by luck also leave the resamples too little to
vary. Both matter near chance, so the widening fades as the metric leaves chance behind.
A frozen model was fitted to none of the people whom it scores, and its intervals stay as they are.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from feddose.cohort.holding import Cohort
from feddose.cohort.outcome import Outcome, Scale
from feddose.cohort.people import People
from feddose.cohort.setup import Setup
from feddose.cohort.splits import Split
from feddose.core.message import Array
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import Request
from feddose.learning.scoring.noisy import AskNoisyTally, NoisyMetrics
from feddose.learning.scoring.results import Estimate, MethodResult
from feddose.learning.scoring.tally import Scored
from feddose.study.spec.settings import Groups, Settings

#: A study needs this many cases and controls, and an adaptation this many families too.
LEAST_CLASS = 5
#: With fewer in a class, or in half of a number's people, a study gets a warning.
ROUGH_CLASS = 20
#: The prior's deviation of a recalibration's slope, or for log odds of the slope's logarithm.
SLOPE_PRIOR = 0.5
#: In standard errors from chance: the widening is whole up to the first, and gone at the second.
_FADING = (4.0, 8.0)
_WIDEST = 3.0

#: A prediction's participant_id, site, method, repeat and fold.
Place: TypeAlias = tuple[str, str, str, int, str]


class Measured(NamedTuple):
    #: Those of a ``MethodResult``'s fields that were measured.
    fields: dict[str, Any]
    #: Each metric, followed by its resamples.
    series: dict[str, Array]


class RankPairs(NamedTuple):
    """The centred ranks of some people's scores (repeats x members), and of a column's values."""

    members: Array
    scores: Array
    column: Array
    df: int

    def terms(self) -> Array:
        """Return each member's part of ``df`` times Spearman's rho, averaged over the repeats."""
        norms = np.maximum(np.linalg.norm(self.scores, axis=1) * np.linalg.norm(self.column), 1e-12)
        return np.asarray(self.df * (self.scores / norms[:, None]).mean(axis=0) * self.column)


class PrintedMetric(NamedTuple):
    title: str
    style: str
    with_interval: bool = False


class Scoring(ABC):
    """How the scores of one kind of outcome are tallied, measured, worded and recalibrated.

    A number has no cases, so its methods ignore any argument ``cases``.
    """

    outcome: ClassVar[Outcome]

    # Metrics.

    #: What ``measure`` asks of the sites.
    requests: ClassVar[tuple[type[Request[Any]], ...]]
    #: The one request of a private evaluation, which ``measure_privately`` asks.
    noisy_request: ClassVar[type[AskNoisyTally]]
    #: The keys of a result's ``metrics``, and those by which two methods are compared.
    metrics: ClassVar[tuple[str, ...]]
    compared: ClassVar[tuple[str, ...]]
    #: Whether k folds, and a validation, also measure each site's mean as if it were a method.
    has_site_mean: ClassVar[bool]

    @abstractmethod
    def measure(
        self,
        coordinator: Coordinator,
        splits: tuple[Split, ...],
        *,
        is_global: bool,
        refitted: bool,
        brief: bool,
    ) -> Measured:
        """Ask for the sites' tallies, and measure a method. The keywords are ``tally_metrics``'."""

    @abstractmethod
    def measure_privately(
        self, coordinator: Coordinator, splits: tuple[Split, ...], people: int, scale: Scale
    ) -> NoisyMetrics:
        """Measure a private method from one noisy sum. ``people`` is the public head count."""

    @abstractmethod
    def site_series(self, scored: Scored, minimum: int) -> Array:
        """Return a site's AUC or r with its resamples, or NaN if it may not leave the site."""

    @abstractmethod
    def rank_pairs(self, scored: Scored, column: Array) -> Iterator[RankPairs]:
        """Yield the groups in which scores are set against a column, among those who have it."""

    def halves(self, scored: Scored, column: Array) -> Array:
        """Count the controls in a column's lower and upper half, and those called cases (2 x 2)."""
        return np.zeros((2, 2))

    @abstractmethod
    def concordance(self, truths: Array, scores: Array) -> tuple[float, Array]:
        """Return a scanner's weight, and that times each row's AUC or r (labellings x people)."""

    @abstractmethod
    def trained_on(self, setup: Setup) -> dict[str, Any]:
        """Return the fields of a ``Validation`` that describe the training people's outcome."""

    # Refusals and warnings.

    @abstractmethod
    def require_trainable(self, cohort: Cohort) -> None:
        """Refuse people on whom no exact model should be trained."""

    @abstractmethod
    def require_scorable(self, cohort: Cohort) -> None:
        """Refuse people against whose true values a saved model cannot be judged."""

    @abstractmethod
    def require_judgeable(self, people: float, cases: float) -> None:
        """Refuse a study so small that noise would often give a high metric."""

    @abstractmethod
    def chance_variance(self, people: float, cases: float) -> float:
        """Return the variance of the AUC or r of scores unrelated to the outcome."""

    @abstractmethod
    def if_small(self, people: int, cases: int, groups: Groups) -> str | None:
        """Return the people in words, if they are so few that the estimates are rough."""

    @abstractmethod
    def warnings(self, method: str, result: MethodResult, settings: Settings) -> list[str]:
        """Return the warnings that only this kind of outcome has."""

    #: The signs of a correlation with head motion that are worth a warning.
    motion_signs: ClassVar[tuple[int, ...]]

    # Tables and words.

    #: The columns of ``predictions.tsv``, and among them that of the true value, with its type.
    prediction_columns: ClassVar[tuple[str, ...]]
    truth_column: ClassVar[str]
    truth_type: ClassVar[type]
    #: The template of an evaluation's report, and the metrics that a command prints.
    template: ClassVar[str]
    printed: ClassVar[Mapping[str, PrintedMetric]]
    #: The metric that stands beside the AUC or r in the figure of the sites.
    plain_metric: ClassVar[str]
    #: What figures call the loss of the outcome, and the part of the features that predicts it.
    loss_words: ClassVar[str]
    part_words: ClassVar[str]
    #: These complete "people of the same site and ...", "Check that ..." and "ranks people by ...".
    stratum_words: ClassVar[str]
    not_reversed_words: ClassVar[str]
    attack_words: ClassVar[str]

    @abstractmethod
    def prediction(
        self, place: Place, truth: float, predicted: float, by_site: float, corrected_gap: float
    ) -> tuple[Any, ...]:
        """Return a row of ``predictions.tsv``. ``by_site`` is from the site's own model."""

    # Adapting a model to a new site.

    #: The metric by which a step is chosen, and its name in a sentence.
    error_metric: ClassVar[str]
    error_words: ClassVar[str]
    #: Whether a recalibration leaves the AUC or r of ``ordering_sums`` exactly as it was.
    recalibration_keeps_order: ClassVar[bool]

    @abstractmethod
    def require_adaptable(self, people: People) -> None:
        """Refuse people who are too few to cross-validate an adaptation."""

    @abstractmethod
    def recalibration(self, scores: Array, truth: Array) -> tuple[float, float]:
        """Return the most probable positive slope of the scores, and its shift."""

    @abstractmethod
    def errors(self, scores: Array, truth: Array) -> Array:
        """Return each person's part of the ``error_metric``."""

    @abstractmethod
    def ordering_sums(self, scores: Array, truth: Array) -> Array:
        """Return three sums (a, b, c) that add over folds. The AUC or r is ``a / sqrt(b c)``."""

    @abstractmethod
    def following(self, ordering_sums: Array) -> float | None:
        """Return the slope of predicted on true, where that is what corrects a gap."""


def widening(series: Array, variance: float, *, refitted: bool, chance: float = 0.5) -> float:
    """Return the factor for a method's intervals.

    ``series`` is its AUC or r followed by the resamples, and ``variance`` is what chance gives it.
    """
    draws = series[1:][np.isfinite(series[1:])]
    if not (refitted and variance and len(draws)):
        return 1.0
    error = np.sqrt(variance)
    whole = np.sqrt(2) * max(error / max(draws.std(), 1e-9), 1)
    return float(np.interp(abs(series[0] - chance) / error, _FADING, [min(whole, _WIDEST), 1]))


def widened(
    narrow: Estimate | None, factor: float, limits: tuple[float, float] = (0, 1)
) -> Estimate | None:
    """Stretch an interval about its estimate, as far as the metric's ``limits``."""
    if narrow is None or narrow.low is None or narrow.high is None or factor == 1:
        return narrow
    ends = narrow.value + factor * (np.array([narrow.low, narrow.high]) - narrow.value)
    low, high = ends.clip(*limits).tolist()
    return Estimate(value=narrow.value, low=low, high=high)
