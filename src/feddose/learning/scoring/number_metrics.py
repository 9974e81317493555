"""From the sites' sums to a number's metrics, their intervals, and the picture's bands."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feddose.cohort.disclosure import joined_bins
from feddose.cohort.outcome import Scale
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.core.message import Array
from feddose.federation.coordinator import Coordinator
from feddose.learning.scoring import histograms, moments
from feddose.learning.scoring.groups import (
    LEAST_FOR_INTERVALS,
    named_groups,
    shareable_groups,
    withheld_groups,
)
from feddose.learning.scoring.intervals import widened, widening
from feddose.learning.scoring.number_tally import (
    BANDS,
    CONTRASTS,
    FINER,
    OF_A_GROUP,
    AskErrorSums,
    AskGroupErrors,
    AskSiteErrors,
    band_edges,
    metric_of,
)
from feddose.learning.scoring.results import (
    Band,
    Characteristic,
    DiagnosisMetrics,
    Estimate,
    GroupMetrics,
    Leakage,
    MethodResult,
    estimate,
)
from feddose.learning.scoring.tally import SITE_MEAN
from feddose.learning.setup import outcome_scale

_GLOBAL = ("r", "r_squared", "mean_absolute_error", "mean_error")
_WITHIN = ("within_site_r", "within_site_r_squared", "calibration_slope")
#: Those of the predictions that have each site's own intercept.
_OWN = {f"site_{name}": name for name in _GLOBAL[:3]}
NUMBER_METRICS = (*_GLOBAL, *_WITHIN, *_OWN)
_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)


def _widened(metric: str, found: Estimate | None, factor: float) -> Estimate | None:
    """An error varies mostly with the true values, which the resamples show in full."""
    if metric.endswith("error"):
        return found
    limits = (-np.inf, np.inf) if "slope" in metric else (-np.inf if "squared" in metric else -1, 1)
    return widened(found, factor, limits)


@dataclass(frozen=True)
class Estimating:
    """How one method's sums become estimates."""

    scale: Scale
    repeats: int
    #: Whether the models were fitted on parts of these people.
    refitted: bool
    factor: float = 1.0

    def judged_by(self, sums: Array, sites: int = 1) -> "Estimating":
        """With the widening that these people's r calls for."""
        within = moments.within_site_r(sums)
        variance = 1 / max(sums[0, 0] - sites, 1)
        factor = widening(within, variance, refitted=self.refitted, chance=0)
        return Estimating(self.scale, self.repeats, self.refitted, factor)

    def of(self, metric: str, series: Array) -> Estimate | None:
        return _widened(metric, estimate(series), self.factor)

    def metric(self, name: str, sums: Array) -> Estimate | None:
        return self.of(name, metric_of(name, sums, self.scale))

    def described(self, sums: Array) -> Characteristic:
        (mean, deviation), unit = moments.mean_and_deviation(sums), self.scale.deviation
        mean = self.scale.mean + unit * mean
        return Characteristic(people=round(sums[0]), mean=mean, deviation=unit * deviation)

    def group(self, sums: Array) -> GroupMetrics:
        sums = sums if sums[0, 0] >= LEAST_FOR_INTERVALS else sums[:1]
        metrics = {name: self.metric(name, sums) for name in OF_A_GROUP}
        return GroupMetrics(people=round(sums[0, 0]), outcome=self.described(sums[0]), **metrics)

    def _diagnosis(self, groups: Array, contrasts: Array) -> DiagnosisMetrics | None:
        if not groups[:, 0, 0].all():
            return None
        (outcome, *gaps), together = contrasts, groups.sum(axis=0)
        # The slope on a label of zero or one is the difference of the two groups.
        gap, corrected = (self.scale.deviation * moments.calibration_slope(own) for own in gaps)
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
            counted = picture[part].sum(axis=0)
            below = counted.cumsum() / counted.sum()
            at = np.searchsorted(below, _QUANTILES)
            beyond = (below[at] - _QUANTILES) * counted.sum() / counted[at]
            yield Band(
                people=round(sizes[part].sum()),
                # The outer bands stay open, or their ends would show the extreme people's values.
                low=None if part is parts[0] else edges[part[0]],
                high=None if part is parts[-1] else edges[part[-1] + 1],
                middle=np.average((edges[1:] + edges[:-1])[part] / 2, weights=sizes[part]),
                predicted=tuple(finer[at + 1] - beyond * (finer[1] - finer[0])),
            )

    def groups(
        self, agreement: Agreement, sums: Array, picture: Array, minimum: int
    ) -> dict[str, Any]:
        """A method's metrics by group and its picture, from the totals of ``AskGroupErrors``."""
        rows, contrasts = np.split(sums, [-len(CONTRASTS)])
        sizes, people = rows[:, 0, 0].round(), picture.sum() / self.repeats
        shown = shareable_groups(agreement, sizes, people, minimum)
        rows = rows * shown[:, None, None]
        # A model can be far from chance overall, and at chance within a diagnosis.
        readings = [*[self] * (len(rows) - 2), *map(self.judged_by, rows[-2:])]
        measured = (
            r.group(own) if own.any() else None for r, own in zip(readings, rows, strict=True)
        )
        return named_groups(agreement, measured) | {
            "diagnosis": self._diagnosis(rows[-2:], contrasts),
            "withheld": withheld_groups(agreement, (sizes > 0) & ~shown),
            "bands": tuple(self._bands(picture, minimum)),
        }


def number_results(
    coordinator: Coordinator,
    splits: tuple[Split, ...],
    is_global: bool,
    refitted: bool,
    brief: bool,
) -> tuple[dict[str, Any], dict[str, Array]]:
    """A method's fields, and each metric followed by its resamples."""
    scale, agreement = outcome_scale(coordinator), coordinator.agreement
    total = coordinator.sum(AskErrorSums(splits=splits, scale=scale))
    (shared, own), sites = total.sums, coordinator.contributors
    # Within a site, its mean differs only from fold to fold, and that correlation means nothing.
    ranks = coordinator.address.method != SITE_MEAN
    names = _GLOBAL * is_global + _WITHIN * ranks
    series = {name: metric_of(name, shared, scale) for name in names}
    series |= {name: metric_of(plain, own, scale) for name, plain in _OWN.items()}
    reading = Estimating(scale, len(total.by_repeat), refitted)
    reading = reading.judged_by(shared, len(sites)) if ranks else reading
    metrics = dict.fromkeys(NUMBER_METRICS) | {k: reading.of(k, v) for k, v in series.items()}
    if brief:
        return {"metrics": metrics}, series
    rows = coordinator.collect(AskSiteErrors(splits=splits, scale=scale), sites)
    unstated = ("r",) * (not ranks) + _GLOBAL[1:] * (not is_global)
    by_site = {
        site: GroupMetrics(
            people=row.people,
            **{
                name: _widened(name, value, reading.factor)
                for name, value in row
                if isinstance(value, Estimate) and name not in unstated
            },
        )
        for site, row in rows.items()
    }
    found = {
        "people": round(shared[0, 0]),
        "outcome": reading.described(shared[0]),
        "metrics": metrics,
        "widening": reading.factor,
        "by_site": by_site,
    }
    if ranks:
        groups = coordinator.sum(AskGroupErrors(splits=splits, scale=scale))
        leak = float(histograms.auc(total.membership))
        found |= reading.groups(
            agreement, groups.sums, groups.picture, coordinator.minimum_group
        ) | {
            "by_repeat": tuple(reading.group(each[None]) for each in total.by_repeat),
            "leakage": None if np.isnan(leak) else Leakage(membership_auc=leak),
        }
    return found, series


def through_diagnosis(result: MethodResult) -> bool:
    """Whether the predictions follow the outcome, but mostly by telling the diagnoses apart."""
    overall, split = result.metrics.get("within_site_r"), result.diagnosis
    if not (overall and split and split.within_r and split.alone_r) or (overall.low or 0) <= 0:
        return False
    within = split.within_r
    weaker = within.value < overall.value / 2 or (within.high or 1) < overall.value
    return weaker and (split.alone_r.low or 0) * (split.alone_r.high or 0) > 0


def diagnosis_warnings(method: str, result: MethodResult, column: str | None) -> list[str]:
    overall, split = result.metrics.get("within_site_r"), result.diagnosis
    if not (overall and split and split.within_r and through_diagnosis(result)):
        return []
    return [
        f"The prediction of {column} comes {'' if (split.within_r.low or 0) <= 0 else 'largely '}"
        f"through the diagnosis. The r of {method} within sites is {overall.value:.3f}, but among "
        f"people of one diagnosis it is {split.within_r.value:.3f}. To ask about severity, use "
        "--only (in a plan, analysis.only) with one diagnosis."
    ]
