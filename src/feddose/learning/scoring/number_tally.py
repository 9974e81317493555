"""What a site tells of its held-out predictions of a number: sums, and counts for the picture."""

import math
from typing import Generic

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Scale
from feddose.cohort.setup import Agreement
from feddose.core.message import Array, Message
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Quantities, Reply
from feddose.federation.state import Memory
from feddose.learning.scoring import moments
from feddose.learning.scoring.groups import group_members, group_names
from feddose.learning.scoring.histograms import BINS
from feddose.learning.scoring.results import Estimate, GroupMetrics, estimate
from feddose.learning.scoring.tally import DRAWS, Scored, TallyRequest, membership

#: Of the true values, in the picture of predicted against true.
BANDS = 24
#: Each band of true values is cut into this many for the predictions.
FINER = 8
#: The metrics of a group, of which the errors are in the outcome's unit.
OF_A_GROUP = ("r", "within_site_r", "r_squared", "mean_absolute_error", "mean_error")
#: What is set against the diagnosis, after the groups' own sums.
CONTRASTS = ("outcome", "gap", "corrected_gap")


def _sums(*shape: int) -> Quantity:
    return Quantity((*shape, moments.SIZE), bound=2.0**42)


def metric_of(name: str, sums: Array, scale: Scale) -> Array:
    values: Array = getattr(moments, name)(sums)
    return values * (scale.deviation if name.endswith("error") else 1)


def sums_of(scored: Scored, scale: Scale, weights: Array, predicted: Array | None = None) -> Array:
    """Of the scored predictions, or of others. Zeros, unless there is one for everybody."""
    predicted = scale.standard(scored.scores if predicted is None else predicted)
    weights = weights * np.isfinite(predicted).all()
    return moments.summed(weights, scale.standard(scored.truth), np.nan_to_num(predicted))


def band_edges(mean: float, deviation: float) -> Array:
    """Round edges of ``BANDS`` bands, about half a deviation wide. The outer two are open."""
    power = 10.0 ** math.floor(math.log10(deviation / 2))
    width = power * min((1, 2, 5, 10), key=lambda step: abs(math.log(2 * step * power / deviation)))
    return width * (round(mean / width) + np.arange(BANDS + 1) - BANDS // 2)


def picture_counts(scored: Scored, scale: Scale) -> Array:
    """(bands of the true value x finer bands of the prediction), summed over the repeats."""
    edges = band_edges(scale.mean, scale.deviation)
    finer = np.linspace(edges[0], edges[-1], BANDS * FINER + 1)
    members = np.arange(BANDS)[:, None] == np.searchsorted(edges[1:-1], scored.truth, "right")
    cells = np.eye(BANDS * FINER)[np.searchsorted(finer[1:-1], scored.scores, "right")]
    counted: Array = members @ cells.sum(axis=0)
    return counted


def group_sums(scored: Scored, site: SiteData, scale: Scale) -> Array:
    """For each group, and then for each of ``CONTRASTS``. The last two groups are the diagnoses."""
    members, labels = group_members(site), np.nan_to_num(site.people.labels)
    found = [sums_of(scored, scale, scored.weights * own) for own in members]
    diagnosed = scored.weights * members[-2:].any(axis=0)
    gaps = scored.scores - scored.truth, scored.corrected_gaps
    for values in (scored.truth - scale.mean, *(each.mean(axis=0) for each in gaps)):
        weights = diagnosed * np.isfinite(values).all()
        found.append(moments.summed(weights, np.nan_to_num(values) / scale.deviation, labels))
    return np.array(found)


class _NumberRequest(TallyRequest[Reply], Generic[Reply]):
    scale: Scale


class ErrorSums(Message):
    #: Of the model of the whole study and of the site's own: for the sample, and then resamples.
    sums: Array
    by_repeat: Array
    membership: Array


class AskErrorSums(_NumberRequest[ErrorSums]):
    reply_type = ErrorSums
    tells = (
        "sums of the outcome, its predictions, their products and their errors, also in resamples "
        "of the people, and counts of people by their score"
    )

    def quantities(self, agreement: Agreement) -> Quantities:
        by_repeat = _sums(self.splits[-1].repeat + 1)
        return {"sums": _sums(2, 1 + DRAWS), "by_repeat": by_repeat, "membership": counts(2, BINS)}

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> ErrorSums:
        models, everyone = (scored.scores, scored.own), scored.weights[0]
        return ErrorSums(
            sums=np.array([sums_of(scored, self.scale, scored.weights, own) for own in models]),
            by_repeat=np.array([sums_of(scored, self.scale, everyone, r) for r in scored.scores]),
            membership=membership(site, memory, self.splits, self.scale),
        )


class GroupErrors(Message):
    sums: Array
    picture: Array


class AskGroupErrors(_NumberRequest[GroupErrors]):
    reply_type = GroupErrors
    tells = (
        "those sums for each sex, age band, subgroup and diagnosis, and counts of people by their "
        "prediction, for each band of the outcome"
    )

    def quantities(self, agreement: Agreement) -> Quantities:
        rows = sum(map(len, group_names(agreement))) + len(CONTRASTS)
        return {"sums": _sums(rows, 1 + DRAWS), "picture": counts(BANDS, BANDS * FINER)}

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> GroupErrors:
        return GroupErrors(
            sums=group_sums(scored, site, self.scale),
            picture=picture_counts(scored, self.scale),
        )


def _rounded(series: Array) -> Estimate | None:
    found = estimate(series)
    return found and Estimate(**{name: value and float(f"{value:.4g}") for name, value in found})


class AskSiteErrors(_NumberRequest[GroupMetrics]):
    """The site's own row of the report: sixteen rounded numbers."""

    reply_type = GroupMetrics
    tells = "how near the predictions come for its people"
    summed = False
    optional = True

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> GroupMetrics:
        models, scale = (scored.scores, scored.own), self.scale
        shared, own = (sums_of(scored, scale, scored.weights, each) for each in models)
        names = (name for name in OF_A_GROUP if name != "within_site_r")
        return GroupMetrics(
            people=len(site.people),
            site_mean_absolute_error=_rounded(metric_of("mean_absolute_error", own, scale)),
            **{name: _rounded(metric_of(name, shared, scale)) for name in names},
        )


NUMBER_TALLIES = (AskErrorSums, AskSiteErrors, AskGroupErrors)
