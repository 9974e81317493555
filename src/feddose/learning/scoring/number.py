"""The scoring of a number, from sums of the true values, the predictions and their products."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from feddose.cohort.disclosure import joined_bins
from feddose.cohort.holding import Cohort
from feddose.cohort.outcome import CONTINUOUS, Scale
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.cohort.splits import Split
from feddose.cohort.variables import centred_ranks, ranks_of, unexplained
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.message import Array
from feddose.core.wording import counted
from feddose.federation.coordinator import Coordinator
from feddose.federation.private import release
from feddose.learning.private.sites import bounds_in
from feddose.learning.scoring import histograms, moments
from feddose.learning.scoring.base import (
    LEAST_CLASS,
    ROUGH_CLASS,
    SLOPE_PRIOR,
    Measured,
    Place,
    PrintedMetric,
    RankPairs,
    Scoring,
    widened,
    widening,
)
from feddose.learning.scoring.gap import AskGap, adjusted_gap
from feddose.learning.scoring.noisy import AskNoisyErrors, NoisyMetrics, number_metrics
from feddose.learning.scoring.results import (
    SITE_MEAN,
    Band,
    Characteristic,
    DiagnosisMetrics,
    Estimate,
    GroupMetrics,
    Leakage,
    MethodResult,
    estimate,
)
from feddose.learning.scoring.subgroups import LEAST_FOR_INTERVALS
from feddose.learning.scoring.tally import (
    BANDS,
    CONTRASTS,
    FINER,
    GROUP_METRICS,
    AskErrorSums,
    AskGroupErrors,
    AskSiteErrors,
    GroupErrors,
    Scored,
    band_edges,
)
from feddose.learning.setup import AskOutcome, outcome_scale
from feddose.study.load import LEAST_PEOPLE
from feddose.study.spec.settings import Groups, Settings

_GLOBAL = ("r", "r_squared", "mean_absolute_error", "mean_error")
_WITHIN = ("within_site_r", "within_site_r_squared", "calibration_slope")
#: The metrics of the predictions that have each site's own intercept, with their plain names.
_OF_SITE_MODELS = {f"site_{name}": name for name in _GLOBAL[:3]}
_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
_LEAST_SLOPE = 0.02


class NumberPrediction(NamedTuple):
    """A row of ``predictions.tsv``. The gap is the prediction less the observed value."""

    participant_id: str
    site: str
    method: str
    repeat: int
    fold: str
    observed: float
    prediction: float
    site_prediction: float
    gap: float
    corrected_gap: float


class NumberScoring(Scoring):
    outcome = CONTINUOUS

    # Metrics.

    requests = (AskOutcome, AskErrorSums, AskSiteErrors, AskGroupErrors, AskGap)
    noisy_request = AskNoisyErrors
    metrics = (*_GLOBAL, *_WITHIN, *_OF_SITE_MODELS)
    compared = ("r", "within_site_r", "mean_absolute_error", "site_mean_absolute_error")
    has_site_mean = True

    def measure(
        self,
        coordinator: Coordinator,
        splits: tuple[Split, ...],
        *,
        is_global: bool,
        refitted: bool,
        brief: bool,
    ) -> Measured:
        scale = outcome_scale(coordinator)
        total = coordinator.sum(AskErrorSums(splits=splits, scale=scale))
        (global_sums, site_sums), sites = total.sums, coordinator.contributors
        # A site's mean differs only from fold to fold, and that correlation means nothing.
        orders_people = coordinator.address.method != SITE_MEAN
        names = _GLOBAL * is_global + _WITHIN * orders_people
        series = {name: moments.metric(name, global_sums, scale.deviation) for name in names}
        for name, plain in _OF_SITE_MODELS.items():
            series[name] = moments.metric(plain, site_sums, scale.deviation)
        estimator = _Estimator(scale, len(total.by_repeat), refitted)
        if orders_people:
            estimator = estimator.judged_by(global_sums, len(sites))
        metrics: dict[str, Estimate | None] = dict.fromkeys(self.metrics)
        for name, values in series.items():
            metrics[name] = estimator.widened(name, estimate(values))
        if brief:
            return Measured({"metrics": metrics}, series)
        rows = coordinator.collect(AskSiteErrors(splits=splits, scale=scale), sites)
        left_out = ("r",) * (not orders_people) + _GLOBAL[1:] * (not is_global)
        fields: dict[str, Any] = {
            "people": round(global_sums[0, 0]),
            "outcome": estimator.described(global_sums[0]),
            "metrics": metrics,
            "widening": estimator.factor,
            "by_site": {site: estimator.site_row(row, left_out) for site, row in rows.items()},
        }
        if orders_people:
            groups = coordinator.sum(AskGroupErrors(splits=splits, scale=scale))
            fields |= estimator.by_group(coordinator.agreement, groups, coordinator.minimum_group)
            gap = adjusted_gap(coordinator, splits, scale)
            if diagnosis := fields["diagnosis"]:
                fields["diagnosis"] = diagnosis.model_copy(update={"adjusted_gap": gap})
            fields["by_repeat"] = tuple(estimator.group(sums[None]) for sums in total.by_repeat)
            fields["leakage"] = Leakage.of(histograms.auc(total.membership))
        return Measured(fields, series)

    def measure_privately(
        self, coordinator: Coordinator, splits: tuple[Split, ...], people: int, scale: Scale
    ) -> NoisyMetrics:
        total, noise = release(coordinator, AskNoisyErrors(splits=splits, scale=scale))
        return number_metrics(total, noise, bounds_in(coordinator.agreement))

    def site_series(self, scored: Scored, minimum: int) -> Array:
        scale = Scale(mean=scored.truth.mean(), deviation=scored.truth.std() or 1)
        return moments.within_site_r(scored.sums(scale, scored.weights, scored.scores))

    def rank_pairs(self, scored: Scored, column: Array) -> Iterator[RankPairs]:
        """Spearman's correlation is partial, given the true value."""
        members = np.isfinite(column)
        if (ranks := centred_ranks(column[members])).any():
            true_ranks = ranks_of(scored.truth[members])
            score_ranks = ranks_of(scored.scores[:, members]) - (len(ranks) + 1) / 2
            score_ranks = unexplained(score_ranks.T, true_ranks).T
            yield RankPairs(members, score_ranks, unexplained(ranks, true_ranks), len(ranks) - 2)

    def concordance(self, truths: Array, scores: Array) -> tuple[float, Array]:
        """The weight is the people less one, or zero if they all have the same value."""
        true, predicted = (each - each.mean(axis=1, keepdims=True) for each in (truths, scores))
        norms = np.linalg.norm(true, axis=1) * np.linalg.norm(predicted, axis=1)
        df = (truths.shape[1] - 1) * bool(np.ptp(truths[0]))
        return df, df * (np.vecdot(true, predicted) / np.where(norms > 0, norms, 1))

    def trained_on(self, setup: Setup) -> dict[str, Any]:
        outcome = Characteristic(people=setup.people, **dict(setup.outcome))
        return {"case_share": None, "outcome": outcome}

    # Refusals and warnings.

    def require_trainable(self, cohort: Cohort) -> None:
        cohort.require_learnable()
        people = sum(len(site.people) for site in cohort.sites() if site.is_large_enough)
        if people < LEAST_PEOPLE:
            raise TooFewPeopleError(
                f"The study is too small to train on: it has {counted(people, 'person', 'people')} "
                f"at sites of {cohort.minimum_group} or more, and needs {LEAST_PEOPLE}. Add "
                "people, or lower [privacy] minimum_group."
            )

    def require_scorable(self, cohort: Cohort) -> None:
        cohort.require_learnable()

    def require_judgeable(self, people: float, cases: float) -> None:
        if people < LEAST_PEOPLE:
            whom = counted(round(people), "person", "people")
            raise TooFewPeopleError(
                f"The study is too small to judge: it has {whom} to score, and needs "
                f"{LEAST_PEOPLE}. Add people, or lower [privacy] minimum_group."
            )

    def chance_variance(self, people: float, cases: float) -> float:
        return 1 / max(people - 1, 1)

    def if_small(self, people: int, cases: int, groups: Groups) -> str | None:
        return f"{people} people" if 0 < people / 2 < ROUGH_CLASS else None

    def warnings(self, method: str, result: MethodResult, settings: Settings) -> list[str]:
        overall, diagnosis = result.metrics.get("within_site_r"), result.diagnosis
        if not (overall and diagnosis and diagnosis.within_r and through_diagnosis(result)):
            return []
        within = diagnosis.within_r
        how = "" if (within.low or 0) <= 0 else "largely "
        return [
            f"The prediction of {settings.outcome.column} comes {how}through the diagnosis. The r "
            f"of {method} within sites is {overall.value:.3f}, but among people of one diagnosis "
            f"it is {within.value:.3f}. To ask about severity, use --only (in a plan, "
            "analysis.only) with one diagnosis."
        ]

    # A number, such as age, may as well fall with motion.
    motion_signs = (1, -1)

    # Tables and words.

    prediction_columns = NumberPrediction._fields
    truth_column, truth_type = "observed", float
    template = "number.html.j2"
    printed: ClassVar[Mapping[str, PrintedMetric]] = {
        "within_site_r": PrintedMetric("Within-site r", ".3f", with_interval=True),
        "r": PrintedMetric("r", ".3f"),
        "r_squared": PrintedMetric("R²", ".3f"),
        "mean_absolute_error": PrintedMetric("Mean absolute\nerror", "unit"),
        "site_mean_absolute_error": PrintedMetric("With site's\nintercept", "unit"),
    }
    plain_metric = "mean_absolute_error"
    loss_words, part_words = "outcome", "outcome's"
    stratum_words = "true value"
    not_reversed_words = "the outcome's scale is not reversed"
    attack_words = "how far their prediction lies from the mean, on the side of their true value"

    def prediction(
        self, place: Place, truth: float, predicted: float, by_site: float, corrected_gap: float
    ) -> NumberPrediction:
        return NumberPrediction(*place, truth, predicted, by_site, predicted - truth, corrected_gap)

    # Adapting a model to a new site.

    error_metric, error_words = "mean_absolute_error", "mean absolute error"
    # Each fold has its own slope, which alone can move an r that is pooled over them.
    recalibration_keeps_order = False

    def require_adaptable(self, people: People) -> None:
        if (families := len({person.family for person in people.members})) < LEAST_CLASS:
            raise InputError(
                f"Adapting needs {LEAST_CLASS} families, and the study has {families}."
            )

    def recalibration(self, scores: Array, truth: Array) -> tuple[float, float]:
        centred, prior = scores - scores.mean(), truth.var() / SLOPE_PRIOR**2
        slope = (centred @ (truth - truth.mean()) + prior) / (centred @ centred + prior or 1)
        # Scores that spread far wider than the outcome must shrink all the more.
        slope = max(slope, _LEAST_SLOPE * truth.std() / (max(scores.std(), truth.std()) or 1))
        return slope, self.outcome.shift(slope * scores, truth)

    def errors(self, scores: Array, truth: Array) -> Array:
        return np.asarray(np.abs(scores - truth))

    def ordering_sums(self, scores: Array, truth: Array) -> Array:
        true, predicted = truth - truth.mean(), scores - scores.mean()
        return np.array([true @ predicted, true @ true, predicted @ predicted])

    def following(self, ordering_sums: Array) -> float:
        return float(ordering_sums[0] / (ordering_sums[1] or 1))


def through_diagnosis(result: MethodResult) -> bool:
    """Say whether predictions follow the outcome, but mostly by telling the diagnoses apart."""
    overall, diagnosis = result.metrics.get("within_site_r"), result.diagnosis
    if not (overall and diagnosis and diagnosis.within_r and diagnosis.alone_r):
        return False
    within, alone = diagnosis.within_r, diagnosis.alone_r
    weaker = within.value < overall.value / 2 or (within.high or 1) < overall.value
    return (overall.low or 0) > 0 and weaker and (alone.low or 0) * (alone.high or 0) > 0


@dataclass(frozen=True)
class _Estimator:
    """How one method's sums become estimates. Sums are (1 + draws x ``moments.SIZE``)."""

    scale: Scale
    repeats: int
    #: Whether the models were fitted on parts of these people.
    refitted: bool
    #: The widening of the intervals.
    factor: float = 1.0

    def judged_by(self, sums: Array, sites: int = 1) -> "_Estimator":
        """Return this estimator with the widening that these people's r calls for."""
        variance = 1 / max(sums[0, 0] - sites, 1)
        factor = widening(moments.within_site_r(sums), variance, refitted=self.refitted, chance=0)
        return replace(self, factor=factor)

    def widened(self, metric: str, narrow: Estimate | None) -> Estimate | None:
        """An error varies mostly with the true values, which the resamples show in full."""
        if metric.endswith("error"):
            return narrow
        if "slope" in metric:
            return widened(narrow, self.factor, (-np.inf, np.inf))
        return widened(narrow, self.factor, (-np.inf if "squared" in metric else -1, 1))

    def metric(self, name: str, sums: Array) -> Estimate | None:
        return self.widened(name, estimate(moments.metric(name, sums, self.scale.deviation)))

    def described(self, sums: Array) -> Characteristic:
        """Describe the true values in their own unit, from one row of sums."""
        (mean, deviation), unit = moments.mean_and_deviation(sums), self.scale.deviation
        mean = self.scale.mean + unit * mean
        return Characteristic(people=round(sums[0]), mean=mean, deviation=unit * deviation)

    def site_row(self, row: GroupMetrics, left_out: tuple[str, ...]) -> GroupMetrics:
        metrics = {
            name: self.widened(name, value)
            for name, value in row
            if isinstance(value, Estimate) and name not in left_out
        }
        return GroupMetrics(people=row.people, **metrics)

    def group(self, sums: Array) -> GroupMetrics:
        sums = sums if sums[0, 0] >= LEAST_FOR_INTERVALS else sums[:1]
        metrics = {name: self.metric(name, sums) for name in GROUP_METRICS}
        return GroupMetrics(people=round(sums[0, 0]), outcome=self.described(sums[0]), **metrics)

    def by_group(self, agreement: Agreement, total: GroupErrors, minimum: int) -> dict[str, Any]:
        """Return the fields of a method's metrics by group, and of its picture."""
        breakdown = AskGroupErrors.breakdown(agreement)
        groups, contrasts = np.split(total.sums, [-len(CONTRASTS)])
        sizes, people = groups[:, 0, 0].round(), total.picture.sum() / self.repeats
        shown = breakdown.shareable(sizes, people, minimum)
        groups = groups * shown[:, None, None]
        # A model can be far from chance overall, and at chance within a diagnosis.
        estimators = [*[self] * (len(groups) - 2), *map(self.judged_by, groups[-2:])]
        metrics = (
            estimator.group(sums) if sums.any() else None
            for estimator, sums in zip(estimators, groups, strict=True)
        )
        return breakdown.fields(metrics, withheld=(sizes > 0) & ~shown) | {
            "diagnosis": self._diagnosis(groups[-2:], contrasts),
            "bands": tuple(self._bands(total.picture, minimum)),
        }

    def _diagnosis(self, diagnoses: Array, contrasts: Array) -> DiagnosisMetrics | None:
        if not diagnoses[:, 0, 0].all():
            return None
        (outcome, *gaps), together = contrasts, diagnoses.sum(axis=0)
        # The slope on a label of zero or one is the difference of the two groups.
        gap, corrected = (self.scale.deviation * moments.calibration_slope(sums) for sums in gaps)
        return DiagnosisMetrics(
            within_r=self.judged_by(together).metric("within_site_r", together),
            alone_r=estimate(moments.within_site_r(outcome)),
            gap=estimate(gap),
            corrected_gap=estimate(corrected),
        )

    def _bands(self, picture: Array, minimum: int) -> Iterator[Band]:
        edges = band_edges(self.scale.mean, self.scale.deviation)
        sizes = picture.sum(axis=1) / self.repeats
        finer = np.linspace(edges[0], edges[-1], BANDS * FINER + 1)
        parts = joined_bins(sizes, minimum) if sizes.any() else []
        for part in parts:
            counts = picture[part].sum(axis=0)
            below = counts.cumsum() / counts.sum()
            at = np.searchsorted(below, _QUANTILES)
            beyond = (below[at] - _QUANTILES) * counts.sum() / counts[at]
            yield Band(
                people=round(sizes[part].sum()),
                # The outer bands stay open, or their ends would show the extreme people's values.
                low=None if part is parts[0] else edges[part[0]],
                high=None if part is parts[-1] else edges[part[-1] + 1],
                middle=np.average((edges[1:] + edges[:-1])[part] / 2, weights=sizes[part]),
                predicted=tuple(finer[at + 1] - beyond * (finer[1] - finer[0])),
            )
