"""The scoring of a diagnosis, from histograms of the controls' and the cases' log odds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import expit

from feddose.cohort.disclosure import few, joined_bins, require_both_classes
from feddose.cohort.holding import Cohort
from feddose.cohort.outcome import BINARY, Scale
from feddose.cohort.people import People
from feddose.cohort.setup import Setup
from feddose.cohort.splits import Split, design_effect
from feddose.cohort.variables import centred_ranks, ranks_of
from feddose.core.compute import generator
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.message import Array
from feddose.federation.coordinator import Coordinator
from feddose.federation.private import release
from feddose.learning.scoring import histograms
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
from feddose.learning.scoring.histograms import BINS, null_variance
from feddose.learning.scoring.noisy import AskNoisyTally, NoisyMetrics, diagnosis_metrics
from feddose.learning.scoring.results import (
    CalibrationBin,
    Estimate,
    GroupMetrics,
    Leakage,
    MethodResult,
    estimate,
)
from feddose.learning.scoring.subgroups import LEAST_FOR_INTERVALS
from feddose.learning.scoring.tally import (
    DRAWS,
    AskGroups,
    AskResamples,
    AskSiteFigures,
    AskTally,
    Resamples,
    Scored,
)
from feddose.study.spec.settings import Groups, Settings

#: A model is surer than it should be away from home, so adapting first scales its logits by this.
CAUTION = 0.75
_GLOBAL_METRICS = {
    "accuracy": histograms.accuracy,
    "balanced_accuracy": histograms.balanced_accuracy,
    "sensitivity": histograms.sensitivity,
    "specificity": histograms.specificity,
    "auc": histograms.auc,
    "brier": histograms.brier,
    "calibration_error": histograms.calibration_error,
}
#: These are no shares, so their intervals have no ends to stop at.
_LINE = ("calibration_slope", "calibration_intercept")
#: Resampling biases an absolute value, so percentiles would mislead.
_WITHOUT_INTERVAL = ("calibration_error",)


class Prediction(NamedTuple):
    """A row of ``predictions.tsv``. A probability that does not apply is NaN."""

    participant_id: str
    site: str
    method: str
    repeat: int
    fold: str
    label: int
    probability: float
    site_probability: float


class DiagnosisScoring(Scoring):
    outcome = BINARY

    # Metrics.

    requests = (AskTally, AskResamples, AskSiteFigures, AskGroups)
    noisy_request = AskNoisyTally
    metrics = (*_GLOBAL_METRICS, *_LINE, "site_accuracy", "worst_site_accuracy", "within_site_auc")
    compared = ("accuracy", "auc", "site_accuracy", "within_site_auc")
    has_site_mean = False

    def measure(
        self,
        coordinator: Coordinator,
        splits: tuple[Split, ...],
        *,
        is_global: bool,
        refitted: bool,
        brief: bool,
    ) -> Measured:
        tally = coordinator.sum(AskTally(splits=splits))
        sites, repeats = coordinator.contributors, len(tally.by_repeat)
        counts = tally.by_repeat.sum(axis=0)
        classes, merged = counts.sum(axis=1) / repeats, histograms.merged_bins(counts)
        resamples = coordinator.sum(AskResamples(splits=splits, merged=merged))
        series = _series(counts, resamples, is_global)
        factor = _widening(series, resamples, classes, refitted)
        metrics: dict[str, Estimate | None] = dict.fromkeys(self.metrics)
        for name, values in series.items():
            narrow = estimate(values[:1] if name in _WITHOUT_INTERVAL else values)
            metrics[name] = widened(narrow, factor, (-np.inf, np.inf) if name in _LINE else (0, 1))
        if brief:
            return Measured({"metrics": metrics}, series)
        rows = coordinator.collect(AskSiteFigures(splits=splits), sites)
        by_site = {name: _site_row(row, factor, is_global) for name, row in rows.items()}
        if len(by_site) == len(sites):
            metrics["worst_site_accuracy"] = _worst_accuracy(by_site)
        fields = {
            "people": tally.people,
            "cases": round(classes[1]),
            "metrics": metrics,
            "widening": factor,
            "by_repeat": tuple(_group_metrics(histogram, 1) for histogram in tally.by_repeat),
            "by_site": by_site,
            **_by_group(coordinator, splits, tally.people, repeats, factor),
            "roc": tuple(map(tuple, histograms.roc(counts).round(4).tolist())),
            "calibration": tuple(_calibration(counts, repeats, coordinator.minimum_group)),
            "leakage": Leakage.of(histograms.auc(tally.membership)),
        }
        return Measured(fields, series)

    def measure_privately(
        self, coordinator: Coordinator, splits: tuple[Split, ...], people: int, scale: Scale
    ) -> NoisyMetrics:
        return diagnosis_metrics(*release(coordinator, AskNoisyTally(splits=splits)), people)

    def site_series(self, scored: Scored, minimum: int) -> Array:
        return scored.shareable_aucs(minimum)

    def rank_pairs(self, scored: Scored, column: Array) -> Iterator[RankPairs]:
        """Spearman's correlation is taken within each class."""
        for members in (np.isfinite(column) & (scored.labels == label) for label in (0, 1)):
            if (ranks := centred_ranks(column[members])).any():
                score_ranks = ranks_of(scored.binned[:, members]) - (len(ranks) + 1) / 2
                yield RankPairs(members, score_ranks, ranks, df=len(ranks) - 1)

    def halves(self, scored: Scored, column: Array) -> Array:
        members = np.isfinite(column) & (scored.labels == 0)
        ranks, called = centred_ranks(column[members]), scored.binned[:, members] >= BINS // 2
        sides = np.stack([ranks <= 0, ranks > 0]) & ranks.any()
        return np.array([sides.sum(axis=1), sides @ called.mean(axis=0)])

    def concordance(self, truths: Array, scores: Array) -> tuple[float, Array]:
        """The weight is the pairs of a case and a control, over the people."""
        people, cases = truths.shape[1], truths.sum(axis=1)
        ranked_rightly = np.vecdot(ranks_of(scores), truths) - cases * (cases + 1) / 2
        # Whole families swap labels, so a labelling's number of cases is the true one's.
        return cases[0] * (people - cases[0]) / people, ranked_rightly / people

    def trained_on(self, setup: Setup) -> dict[str, Any]:
        return {"case_share": setup.case_share}

    # Refusals and warnings.

    def require_trainable(self, cohort: Cohort) -> None:
        people = cohort.people
        require_both_classes(len(people), int(people.labels.sum()), cohort.minimum_group)

    def require_scorable(self, cohort: Cohort) -> None:
        """The classes are counted later, where the refusal can give their sizes."""

    def require_judgeable(self, people: float, cases: float) -> None:
        if min(people - cases, cases) < LEAST_CLASS:
            classes = Groups().counted(people - cases, cases)
            raise TooFewPeopleError(
                f"The study is too small to judge: it has {classes} to score, and needs "
                f"{LEAST_CLASS} of each. With fewer, noise often gives a high AUC. Add people."
            )

    def chance_variance(self, people: float, cases: float) -> float:
        return null_variance(people - cases, cases)

    def if_small(self, people: int, cases: int, groups: Groups) -> str | None:
        is_small = 0 < min(people - cases, cases) < ROUGH_CLASS
        return groups.counted(people - cases, cases) if is_small else None

    def warnings(self, method: str, result: MethodResult, settings: Settings) -> list[str]:
        return []

    # Cases move more, so only scores that rise with motion can gain by it.
    motion_signs = (1,)

    # Tables and words.

    prediction_columns = Prediction._fields
    truth_column, truth_type = "label", int
    template = "evaluation.html.j2"
    printed: ClassVar[Mapping[str, PrintedMetric]] = {
        "auc": PrintedMetric("AUC", ".3f", with_interval=True),
        "within_site_auc": PrintedMetric("Within-site\nAUC", ".3f"),
        "accuracy": PrintedMetric("Accuracy", ".1%", with_interval=True),
        "site_accuracy": PrintedMetric("Site\naccuracy", ".1%"),
    }
    plain_metric = "accuracy"
    loss_words = part_words = "disease"
    stratum_words = "group"
    not_reversed_words = "case and control are not swapped under [diagnosis]"
    attack_words = "their log odds, signed with their true diagnosis"

    def prediction(
        self, place: Place, truth: float, predicted: float, by_site: float, corrected_gap: float
    ) -> Prediction:
        return Prediction(*place, int(truth), predicted, by_site)

    # Adapting a model to a new site.

    error_metric, error_words = "brier", "Brier score"
    recalibration_keeps_order = True

    def require_adaptable(self, people: People) -> None:
        cases, families = int(people.labels.sum()), {person.family for person in people.members}
        if min(cases, len(people) - cases, len(families)) < LEAST_CLASS:
            raise InputError(
                f"Adapting to labels needs {LEAST_CLASS} cases and {LEAST_CLASS} controls, and the "
                f"study has {cases} and {len(people) - cases}. Give --prevalence to do without."
            )

    def recalibration(self, scores: Array, truth: Array) -> tuple[float, float]:
        from scipy.optimize import minimize_scalar  # Late, for the commands that adapt nothing.

        def loss(log_ratio: float) -> float:
            scaled = CAUTION * np.exp(log_ratio) * scores
            signed = (scaled + shift_to_prevalence(scaled, truth.mean())) * (1 - 2 * truth)
            return float(np.logaddexp(0, signed).sum() + (log_ratio / SLOPE_PRIOR) ** 2 / 2)

        best = minimize_scalar(loss, bounds=(-4, 3), options={"xatol": 1e-3})
        slope = CAUTION * float(np.exp(best.x))
        return slope, shift_to_prevalence(slope * scores, truth.mean())

    def errors(self, scores: Array, truth: Array) -> Array:
        return np.asarray((expit(scores) - truth) ** 2)

    def ordering_sums(self, scores: Array, truth: Array) -> Array:
        cases = truth.sum()
        pairs = cases * (len(truth) - cases)
        return np.array([ranks_of(scores) @ truth - cases * (cases + 1) / 2, pairs, pairs])

    def following(self, ordering_sums: Array) -> None:
        return None


def shift_to_prevalence(logits: Array, prevalence: float) -> float:
    """Return the constant that makes the logits' probabilities average ``prevalence``."""
    from scipy.optimize import brentq

    reach = float(np.abs(logits).max()) + 50
    return brentq(lambda shift: expit(logits + shift).mean() - prevalence, -reach, reach)


def _series(counts: Array, resamples: Resamples, is_global: bool) -> dict[str, Array]:
    """Return each metric, followed by its resamples."""
    series = {}
    if is_global:
        resampled = np.zeros((DRAWS, 2, BINS))
        resampled[..., counts.any(axis=0)] = histograms.unmerged(resamples.histograms, counts)
        for name, metric in _GLOBAL_METRICS.items():
            series[name] = np.append(metric(counts), metric(resampled))
        series |= histograms.calibration_line(np.concatenate([counts[None], resampled]))
    for name in ("site_accuracy", "within_site_auc"):
        weighted, weights = getattr(resamples, name)
        series[name] = weighted / np.where(weights > 0, weights, np.nan)
    return series


def _widening(
    series: Mapping[str, Array], resamples: Resamples, classes: Array, refitted: bool
) -> float:
    """Judge by the within-site AUC, if there is one: sites' shares of cases can lift the other."""
    if weight := resamples.within_site_auc[1, 0]:
        variance = resamples.null_variance / weight**2
        return widening(series["within_site_auc"], variance, refitted=refitted)
    aucs = series.get("auc", np.zeros(1))
    return widening(aucs, null_variance(*classes), refitted=refitted)


def _site_row(row: GroupMetrics, factor: float, is_global: bool) -> GroupMetrics:
    return GroupMetrics(
        people=row.people,
        accuracy=widened(row.accuracy, factor) if is_global else None,
        auc=widened(row.auc, factor),
        site_accuracy=widened(row.site_accuracy, factor),
    )


def _worst_accuracy(rows: Mapping[str, GroupMetrics]) -> Estimate | None:
    """A held-out site has no model of its own, so there the worst site is the global model's."""
    values = [each.value for row in rows.values() if (each := row.site_accuracy or row.accuracy)]
    return Estimate(value=min(values)) if values else None


def _calibration(counts: Array, repeats: int, minimum: int) -> Iterator[CalibrationBin]:
    bins = np.array(histograms.calibration(counts))
    for run in joined_bins(bins[0] / repeats, minimum):
        people, expected, cases = bins[:, run].sum(axis=1)
        yield CalibrationBin(
            people=people / repeats, predicted=expected / people, observed=cases / people
        )


def _group_metrics(
    counts: Array, repeats: int, products: Array | None = None, factor: float = 1
) -> GroupMetrics:
    """Measure one histogram. With its ``GroupTally.products``, resampling it gives intervals.

    A resample holds as many strangers as would tell as much as the group's people do.
    """
    people, (controls, cases) = round(float(counts.sum()) / repeats), counts.sum(axis=1)

    def series(cells: Array, weights: Sequence[float]) -> Array:
        if products is None or min(controls, cases) < LEAST_FOR_INTERVALS * repeats:
            return cells[None]
        strangers = round(people / design_effect(products, weights))
        draws = generator(0, "group").multinomial(strangers, cells.ravel() / cells.sum(), DRAWS)
        return np.vstack([cells[None], draws.reshape(-1, *cells.shape)])

    accuracy = histograms.accuracy(series(counts.reshape(2, 2, -1).sum(axis=2), (0, 0, 1)))
    auc = histograms.auc(series(counts[:, counts.any(axis=0)], (-cases, controls, 0)))
    return GroupMetrics(
        people=people,
        accuracy=widened(estimate(accuracy), factor),
        auc=widened(estimate(auc), factor),
    )


def _by_group(
    coordinator: Coordinator, splits: tuple[Split, ...], people: int, repeats: int, factor: float
) -> dict[str, Any]:
    """Ask for each subgroup's histogram, and return the fields of their metrics."""
    total, minimum = coordinator.sum(AskGroups(splits=splits)), coordinator.minimum_group
    counts = total.counts
    breakdown, classes = AskGroups.breakdown(coordinator.agreement), counts.sum(axis=2) / repeats
    sizes = classes.sum(axis=1)
    shown = breakdown.shareable(sizes, people, minimum)

    def measured(group: int) -> GroupMetrics:
        metrics = _group_metrics(counts[group], repeats, total.products[:, group], factor)
        # The AUC of a few cases is their ranks, and its decimals show their number.
        has_small_class = few(classes[group], minimum).any()
        return metrics.model_copy(update={"auc": None}) if has_small_class else metrics

    metrics = (measured(group) if shown[group] else None for group in range(len(shown)))
    return breakdown.fields(metrics, withheld=(sizes > 0) & ~shown)
