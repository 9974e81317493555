"""From the sites' tallies to metrics, intervals and paired comparisons."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feddose.cohort.disclosure import joined_bins
from feddose.cohort.outcome import Outcome
from feddose.cohort.splits import Split
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import RequestTypes
from feddose.learning.scoring import histograms
from feddose.learning.scoring.dependence import AskDependence
from feddose.learning.scoring.groups import AskGroups, group_metrics, metrics_of
from feddose.learning.scoring.histograms import calibration_line
from feddose.learning.scoring.intervals import null_variance, widened, widening
from feddose.learning.scoring.number_metrics import NUMBER_METRICS, number_results
from feddose.learning.scoring.number_tally import NUMBER_TALLIES
from feddose.learning.scoring.results import (
    CalibrationBin,
    Comparison,
    Estimate,
    FitRecord,
    GroupMetrics,
    Leakage,
    MethodResult,
    estimate,
)
from feddose.learning.scoring.tally import (
    DRAWS,
    SITE_MEAN,
    AskResamples,
    AskSiteFigures,
    AskTally,
    Resamples,
)
from feddose.learning.setup import AskOutcome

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
METRICS = (*_GLOBAL_METRICS, *_LINE, "site_accuracy", "worst_site_accuracy", "within_site_auc")
_COMPARED = ("accuracy", "auc", "site_accuracy", "within_site_auc")
_COMPARED_FOR_A_NUMBER = ("r", "within_site_r", "mean_absolute_error", "site_mean_absolute_error")
#: Resampling biases an absolute value, so percentiles would mislead.
_WITHOUT_INTERVAL = ("calibration_error",)


def tallies(outcome: Outcome) -> RequestTypes:
    """What ``tally_metrics`` asks."""
    if outcome.is_number:
        return [AskOutcome, *NUMBER_TALLIES, AskDependence]
    return [AskTally, AskResamples, AskSiteFigures, AskGroups, AskDependence]


def _series(counts: Array, resamples: Resamples, is_global: bool) -> dict[str, Array]:
    """Each metric, followed by its resamples."""
    resampled = np.zeros((DRAWS, 2, histograms.BINS))
    resampled[..., counts.any(axis=0)] = histograms.unmerged(resamples.histograms, counts)
    series = {
        name: np.append(metric(counts), metric(resampled))
        for name, metric in _GLOBAL_METRICS.items()
        if is_global
    }
    if is_global:
        series |= calibration_line(np.concatenate([counts[None], resampled]))
    for name in ("site_accuracy", "within_site_auc"):
        weighted, weights = getattr(resamples, name)
        series[name] = weighted / np.where(weights > 0, weights, np.nan)
    return series


def _worst_accuracy(rows: Mapping[str, GroupMetrics]) -> Estimate | None:
    """A held-out site has no model of its own, so there the worst site is the global model's."""
    found = [metric.value for row in rows.values() if (metric := row.site_accuracy or row.accuracy)]
    return Estimate(value=min(found)) if found else None


def _widening(
    series: Mapping[str, Array], resamples: Resamples, classes: Array, refitted: bool
) -> float:
    """By the within-site AUC, where there is one: sites' shares of cases can lift the other."""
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


@dataclass(frozen=True)
class MethodMetrics:
    """A method's result, with each metric followed by its resamples for comparisons."""

    result: MethodResult
    series: dict[str, Array]
    #: The sites whose people are in the metrics.
    sites: tuple[str, ...] = ()


def no_metrics(fits: Sequence[FitRecord], outcome: Outcome) -> MethodMetrics:
    result = MethodResult(
        people=0,
        metrics=dict.fromkeys(NUMBER_METRICS if outcome.is_number else METRICS),
        by_repeat=(),
        by_site={},
        by_sex={},
        by_age={},
        roc=(),
        calibration=(),
        bytes_sent_per_site={},
        fits=tuple(fits),
    )
    return MethodMetrics(result, {})


def _mean_bytes(fits: Sequence[FitRecord]) -> dict[str, int]:
    sites = sorted({site for fit in fits for site, size in fit.bytes_sent.items() if size})
    sent = {
        site: [fit.bytes_sent[site] for fit in fits if fit.bytes_sent.get(site)] for site in sites
    }
    return {site: sum(sizes) // len(sizes) for site, sizes in sent.items()}


def _calibration(counts: Array, repeats: int, minimum: int) -> Iterator[CalibrationBin]:
    bins = np.array(histograms.calibration(counts))
    for run in joined_bins(bins[0] / repeats, minimum):
        people, expected, cases = bins[:, run].sum(axis=1)
        yield CalibrationBin(
            people=people / repeats, predicted=expected / people, observed=cases / people
        )


def _class_results(
    coordinator: Coordinator,
    splits: tuple[Split, ...],
    is_global: bool,
    refitted: bool,
    brief: bool,
) -> tuple[dict[str, Any], dict[str, Array]]:
    """A method's fields, and each metric followed by its resamples."""
    tally = coordinator.sum(AskTally(splits=splits))
    sites, by_repeat = coordinator.contributors, tally.by_repeat
    counts, repeats = by_repeat.sum(axis=0), len(by_repeat)
    classes = counts.sum(axis=1) / repeats
    resamples = coordinator.sum(AskResamples(splits=splits, merged=histograms.merged_bins(counts)))
    series = _series(counts, resamples, is_global)
    factor = _widening(series, resamples, classes, refitted)
    metrics: dict[str, Estimate | None] = dict.fromkeys(METRICS)
    for name, values in series.items():
        found = estimate(values[:1] if name in _WITHOUT_INTERVAL else values)
        metrics[name] = widened(found, factor, (-np.inf, np.inf) if name in _LINE else (0, 1))
    if brief:
        return {"metrics": metrics}, series
    rows = coordinator.collect(AskSiteFigures(splits=splits), sites)
    by_site = {name: _site_row(row, factor, is_global) for name, row in rows.items()}
    if len(by_site) == len(sites):
        metrics["worst_site_accuracy"] = _worst_accuracy(by_site)
    groups = coordinator.sum(AskGroups(splits=splits)).counts
    membership, minimum = float(histograms.auc(tally.membership)), coordinator.minimum_group
    return {
        "people": tally.people,
        "cases": round(classes[1]),
        "metrics": metrics,
        "widening": factor,
        "by_repeat": tuple(metrics_of(each, 1) for each in by_repeat),
        "by_site": by_site,
        **group_metrics(coordinator.agreement, groups, tally.people, repeats, factor, minimum),
        "roc": tuple(map(tuple, histograms.roc(counts).round(4).tolist())),
        "calibration": tuple(_calibration(counts, repeats, minimum)),
        "leakage": None if np.isnan(membership) else Leakage(membership_auc=membership),
    }, series


def tally_metrics(
    coordinator: Coordinator,
    splits: tuple[Split, ...],
    fits: Sequence[FitRecord],
    is_global: bool,
    *,
    refitted: bool = True,
    brief: bool = False,
) -> MethodMetrics:
    """From four sums, and the rows of those sites that agree to state theirs.

    The models were ``refitted`` on parts of these people. ``brief`` asks for the metrics alone.
    """
    agreement = coordinator.agreement
    blank = no_metrics(fits, agreement.outcome)
    measure = number_results if agreement.outcome.is_number else _class_results
    try:
        found, series = measure(coordinator, splits, is_global, refitted, brief)
    except TooFewPeopleError:
        return blank
    if not brief and coordinator.address.method != SITE_MEAN:
        sums = coordinator.sum(AskDependence(splits=splits))
        found["dependence"] = sums.dependence(agreement, coordinator.minimum_group)
        found["bytes_sent_per_site"] = _mean_bytes(fits)
    return MethodMetrics(
        MethodResult(**dict(blank.result) | found), series, coordinator.contributors
    )


def compare(method: str, against: str, measured: Mapping[str, MethodMetrics]) -> list[Comparison]:
    first, second = measured[method], measured[against]
    if first.sites != second.sites:
        return []
    comparisons = []
    for metric in (*_COMPARED, *_COMPARED_FOR_A_NUMBER):
        if metric not in first.series or metric not in second.series:
            continue
        # Rounding error must not break ties, which count towards both tails.
        gaps = first.series[metric] - second.series[metric]
        gaps = (gaps[0] + first.result.widening * (gaps - gaps[0])).round(9)
        if difference := estimate(gaps):
            draws = gaps[1:][np.isfinite(gaps[1:])]
            tail = min((draws <= 0).sum(), (draws >= 0).sum())
            p_value = min(1.0, 2 * (1 + tail) / (1 + len(draws)))
            names = {"method": method, "against": against, "metric": metric}
            comparisons.append(Comparison(**names, difference=difference, p_value=p_value))
    return comparisons
