"""What a site tells of its held-out scores: counts for a diagnosis, and sums for a number.

Counts and sums add over sites. A site's own row of the report does not, and is rounded instead.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

import numpy as np

from feddose.cohort.disclosure import class_sizes, has_small_class
from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Scale
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Count, Split, family_products, resampled_counts
from feddose.cohort.variables import centred_ranks
from feddose.core.compute import generator
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Allowed, Quantities, Reply, Request, Withheld
from feddose.federation.state import Memory
from feddose.learning.scoring import histograms, moments
from feddose.learning.scoring.histograms import BINS, RESAMPLED_BINS, bin_of, null_variance
from feddose.learning.scoring.results import SITE_MEAN, Estimate, GroupMetrics, estimate
from feddose.learning.scoring.subgroups import Breakdown

#: The number of bootstrap resamples.
DRAWS = 1000
#: What a fit leaves in a site's state for each held-out person.
HELD_OUT = ("logit", "site_logit", "corrected_gap")


def _site_means(people: People, split: Split) -> Arrays:
    """Predict the training people's mean for each held-out person, as a fit's state would.

    A site that is held out whole, as in a validation, has only its own people's mean.
    """
    if split.held_out_sites:
        return {"logit": np.full(len(people), people.truth.mean())}
    held = split.held_out(people)
    means = np.where(held, np.nan if held.all() else people.truth[~held].mean(), np.nan)
    return {"logit": means, "site_logit": means}


def held_out_logits(
    site: SiteData, memory: Memory, splits: Sequence[Split], method: str | None = None
) -> Array:
    """Gather what the fits left: (``HELD_OUT`` x repeats x people), NaN where there is none."""
    logits = np.full((len(HELD_OUT), splits[-1].repeat + 1, len(site.people)), np.nan)
    for split in splits:
        fitted = method != SITE_MEAN
        state = memory.final(split, method) if fitted else _site_means(site.people, split)
        for kind, name in enumerate(HELD_OUT):
            if name in state:
                scored = np.isfinite(state[name])
                logits[kind, split.repeat, scored] = state[name][scored]
    return logits


def membership(
    site: SiteData, memory: Memory, splits: Sequence[Split], scale: Scale | None = None
) -> Array:
    """Count the logits, signed by the true class, for the membership inference attack.

    The rows of the result (2 x bins) are the held-out and the training people. A number's
    predictions are taken from the site's mean, in units of ``scale``.
    """
    tally, signs = np.zeros((2, BINS)), 2 * site.people.classes - 1
    for split in splits:
        state = memory.final(split)
        if "trained_logit" in state:
            both = np.array([state["logit"], state["trained_logit"]])
            if scale and np.isfinite(both).any():
                both = (both - np.nanmean(both)) / scale.deviation
            for row, logits in zip(tally, both, strict=True):
                row += np.bincount(bin_of((signs * logits)[np.isfinite(logits)], BINS), None, BINS)
    return tally


def _bootstrap(site: SiteData, seed: int) -> Array:
    """Every method has the same draws, so that differences between methods are paired."""
    if (key := (_bootstrap, seed)) not in site.derived:
        rng = generator(seed, "resample", site.name, site.secret)
        draws = resampled_counts(site.people, DRAWS, rng)
        site.derived[key] = np.vstack([np.ones(len(site.people)), draws])
    return np.asarray(site.derived[key])


@dataclass(frozen=True)
class Scored:
    """A site's people, each scored once in every repeat, and the site's bootstrap of them."""

    people: People
    #: (repeats x people): the global model's logits or, without one, the site's own model's.
    scores: Array
    #: The same of the site's own model, and a number's corrected gaps. NaN where there are none.
    site_scores: Array
    corrected_gaps: Array
    #: (1 + draws x people): everybody once, and then how often each resample holds each.
    weights: Array

    @classmethod
    def of(
        cls, site: SiteData, memory: Memory, splits: Sequence[Split], method: str | None = None
    ) -> "Scored | None":
        """Return a method's scores, or ``None`` if the site is too small or anyone lacks one."""
        global_scores, site_scores, gaps = held_out_logits(site, memory, splits, method)
        scores = global_scores if np.isfinite(global_scores).any() else site_scores
        if not site.is_large_enough or not np.isfinite(scores).all():
            return None
        return cls(site.people, scores, site_scores, gaps, _bootstrap(site, splits[0].seed))

    @property
    def truth(self) -> Array:
        return self.people.truth

    # For a diagnosis. A series is a metric of the sample, followed by those of its resamples.

    @cached_property
    def labels(self) -> Array:
        return self.truth.astype(int)

    @cached_property
    def binned(self) -> Array:
        return bin_of(self.scores, BINS)

    def histograms(self, weights: Array, binned: Array, bins: int) -> Array:
        return histograms.weighted(weights, binned, self.labels, bins)

    def accuracies(self, logits: Array) -> Array:
        sides = np.where(np.isfinite(logits), bin_of(np.nan_to_num(logits), 2), -1)
        return histograms.accuracy(self.histograms(self.weights, sides, 2))

    def weighted_aucs(self) -> Array:
        """Return the scanners' AUCs times their people, and those people (2 x 1 + draws)."""
        occupied, ranks = np.unique(self.binned, return_inverse=True)
        total = np.zeros((2, len(self.weights)))
        for on in self.people.by_scanner():
            counted = self.histograms(self.weights * on, ranks, len(occupied))
            total += _weighted(histograms.auc(counted), on.sum())
        return total

    def shareable_aucs(self, minimum: int) -> Array:
        """Return the site's AUC, or NaN where a class is small, as its decimals would show that."""
        mixed = [on for on in self.people.by_scanner() if np.ptp(self.labels[on])]
        weighted, people = self.weighted_aucs()
        is_shown = mixed and not has_small_class(self.labels[np.any(mixed, axis=0)], minimum)
        return np.asarray(weighted / np.where((people > 0) & bool(is_shown), people, np.nan))

    def influences(self, group: Array) -> Array:
        """Return about how far each person moves a group's metrics (3 x people).

        The rows are the ranks among its controls and among its cases, on which the AUC rests, and
        whether a person is classified rightly.
        """
        scores = self.scores.mean(axis=0)
        ranks = [
            centred_ranks(np.where(group & (self.labels == k), scores, np.nan)) for k in (0, 1)
        ]
        right = ((self.scores >= 0) == self.labels).mean(axis=0)
        return np.array([*ranks, group * (right - right @ group / max(group.sum(), 1))])

    # For a number.

    def sums(self, scale: Scale, weights: Array, predicted: Array) -> Array:
        """Return ``moments.summed`` of predictions, or zeros unless everybody has one."""
        predicted = scale.standard(predicted)
        weights = weights * np.isfinite(predicted).all()
        return self.summed(weights, scale.standard(self.truth), np.nan_to_num(predicted))

    def summed(self, weights: Array, truth: Array, predicted: Array) -> Array:
        """Add up ``moments.summed`` over the site's scanners."""
        each = [moments.summed(weights * on, truth, predicted) for on in self.people.by_scanner()]
        total: Array = np.sum(each, axis=0)
        return total


class TallyRequest(Request[Reply], Generic[Reply]):
    """A request about the logits that a method's fits left at the site."""

    splits: tuple[Split, ...]

    def check(self, allowed: Allowed) -> None:
        require(self.at.split == Split(seed=allowed.seed), "split", "split")
        # All of them, or a tally could be of one fold's few people.
        require(allowed.are_all_splits(self.splits), "splits", "split")

    def answer(self, site: SiteData, memory: Memory) -> Reply | Withheld:
        scored = Scored.of(site, memory, self.splits, self.at.method)
        return self.compute(scored, site, memory) if scored else Withheld()

    @abstractmethod
    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> Reply: ...


def rounded_estimate(series: Array, style: str = ".4f") -> Estimate | None:
    """Return the estimate of a site's own row, rounded by a number format."""
    exact = estimate(series)
    return exact and Estimate(**{key: value and float(f"{value:{style}}") for key, value in exact})


# A diagnosis.


class Tally(Message):
    people: Count
    #: (repeats x 2 x bins): the controls' and the cases' scores.
    by_repeat: Array
    membership: Array


class AskTally(TallyRequest[Tally]):
    reply_type = Tally
    tells = "counts of cases and of controls by their score"

    def quantities(self, agreement: Agreement) -> Quantities:
        return {
            "people": counts(),
            "by_repeat": counts(self.splits[-1].repeat + 1, 2, BINS),
            "membership": counts(2, BINS),
        }

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> Tally:
        by_repeat = [
            scored.histograms(scored.weights[:1], row[None], BINS) for row in scored.binned
        ]
        return Tally(
            people=len(site.people),
            by_repeat=np.vstack(by_repeat),
            membership=membership(site, memory, self.splits),
        )


class Resamples(Message):
    #: (draws x 2 x merged bins).
    histograms: Array
    #: These two are (2 x 1 + draws): a metric's series times its weight, and that weight.
    site_accuracy: Array
    within_site_auc: Array
    #: The variance that chance alone gives each scanner's AUC, times its weight squared.
    null_variance: float


def _weighted(series: Array, weight: float) -> Array:
    return np.stack([weight * np.nan_to_num(series), weight * np.isfinite(series)])


class AskResamples(TallyRequest[Resamples]):
    reply_type = Resamples
    tells = "the same counts in resamples of the people"
    #: (2 x bins): the merged bin of each bin, from the consortium's histogram.
    merged: Array

    def quantities(self, agreement: Agreement) -> Quantities:
        series = Quantity((2, 1 + DRAWS), bound=2.0**23)
        return {
            "histograms": counts(DRAWS, 2, RESAMPLED_BINS),
            "site_accuracy": series,
            "within_site_auc": series,
            "null_variance": Quantity(),
        }

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.merged.shape == (2, BINS) and self.merged.dtype.kind == "i", "bins")
        require(self.merged.min() >= 0 and self.merged.max() < RESAMPLED_BINS, "bins")

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> Resamples:
        merged = self.merged[scored.labels, scored.binned]
        classes = (class_sizes(scored.labels[on]).tolist() for on in site.people.by_scanner())
        return Resamples(
            histograms=scored.histograms(scored.weights[1:], merged, RESAMPLED_BINS),
            site_accuracy=_weighted(scored.accuracies(scored.site_scores), 1),
            within_site_auc=scored.weighted_aucs(),
            null_variance=sum(sum(sizes) ** 2 * null_variance(*sizes) for sizes in classes),
        )


class AskSiteFigures(TallyRequest[GroupMetrics]):
    """The site's own row of the report: ten rounded numbers."""

    reply_type = GroupMetrics
    tells = "the accuracy on its people"
    summed = False
    optional = True

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> GroupMetrics:
        return GroupMetrics(
            people=len(site.people),
            accuracy=rounded_estimate(scored.accuracies(scored.scores)),
            auc=rounded_estimate(scored.shareable_aucs(site.minimum_group)),
            site_accuracy=rounded_estimate(scored.accuracies(scored.site_scores)),
        )


class GroupTally(Message):
    #: (groups x 2 x bins), summed over the repeats.
    counts: Array
    #: (2 x groups x 3 x 3): the ``family_products`` of ``Scored.influences``.
    products: Array


class AskGroups(TallyRequest[GroupTally]):
    reply_type = GroupTally
    tells = (
        "counts of cases and of controls by their score, and how alike relatives score, for each "
        "sex, age band and subgroup"
    )

    @staticmethod
    def breakdown(agreement: Agreement) -> Breakdown:
        return Breakdown(agreement.settings.reporting)

    def quantities(self, agreement: Agreement) -> Quantities:
        groups = len(self.breakdown(agreement))
        return {"counts": counts(groups, 2, BINS), "products": Quantity((2, groups, 3, 3))}

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> GroupTally:
        members = self.breakdown(site.agreement).members(site.people)
        return GroupTally(
            counts=scored.histograms(members, scored.binned, BINS),
            products=family_products(site.people, np.array([*map(scored.influences, members)])),
        )


# A number.

#: The bands of the true values, in the picture of predicted against true.
BANDS = 24
#: Each band of true values is cut into this many for the predictions.
FINER = 8
#: The metrics of a group, of which the errors are in the outcome's unit.
GROUP_METRICS = ("r", "within_site_r", "r_squared", "mean_absolute_error", "mean_error")
#: What is set against the diagnosis, after the groups' own sums.
CONTRASTS = ("outcome", "gap", "corrected_gap")


def band_edges(mean: float, deviation: float) -> Array:
    """Return round edges of ``BANDS`` bands, about half a deviation wide. The outer are open."""
    power = 10.0 ** math.floor(math.log10(deviation / 2))
    width = power * min((1, 2, 5, 10), key=lambda step: abs(math.log(2 * step * power / deviation)))
    return width * (round(mean / width) + np.arange(BANDS + 1) - BANDS // 2)


def _sums(*shape: int) -> Quantity:
    return Quantity((*shape, moments.SIZE), bound=2.0**42)


class _NumberRequest(TallyRequest[Reply], Generic[Reply]):
    #: Of the outcome, over all the sites.
    scale: Scale


class ErrorSums(Message):
    #: (2 x 1 + draws x ``moments.SIZE``): of the global model, and of the site's own.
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
        models, everyone = (scored.scores, scored.site_scores), scored.weights[0]
        return ErrorSums(
            sums=np.array([scored.sums(self.scale, scored.weights, scores) for scores in models]),
            by_repeat=np.array([scored.sums(self.scale, everyone, row) for row in scored.scores]),
            membership=membership(site, memory, self.splits, self.scale),
        )


class AskSiteErrors(_NumberRequest[GroupMetrics]):
    """The site's own row of the report: sixteen rounded numbers."""

    reply_type = GroupMetrics
    tells = "how near the predictions come for its people"
    summed = False
    optional = True

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> GroupMetrics:
        def rounded(name: str, sums: Array) -> Estimate | None:
            return rounded_estimate(moments.metric(name, sums, self.scale.deviation), ".4g")

        global_sums = scored.sums(self.scale, scored.weights, scored.scores)
        site_sums = scored.sums(self.scale, scored.weights, scored.site_scores)
        return GroupMetrics(
            people=len(site.people),
            site_mean_absolute_error=rounded("mean_absolute_error", site_sums),
            r=rounded("within_site_r", global_sums),
            **{key: rounded(key, global_sums) for key in GROUP_METRICS[2:]},
        )


class GroupErrors(Message):
    #: (groups + ``CONTRASTS`` x 1 + draws x ``moments.SIZE``).
    sums: Array
    #: (bands of the true value x finer bands of the prediction), summed over the repeats.
    picture: Array


class AskGroupErrors(_NumberRequest[GroupErrors]):
    reply_type = GroupErrors
    tells = (
        "those sums for each sex, age band, subgroup and diagnosis, and counts of people by their "
        "prediction, for each band of the outcome"
    )

    @staticmethod
    def breakdown(agreement: Agreement) -> Breakdown:
        return Breakdown(agreement.settings.reporting, by_diagnosis=True)

    def quantities(self, agreement: Agreement) -> Quantities:
        rows = len(self.breakdown(agreement)) + len(CONTRASTS)
        return {"sums": _sums(rows, 1 + DRAWS), "picture": counts(BANDS, BANDS * FINER)}

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> GroupErrors:
        scale, members = self.scale, self.breakdown(site.agreement).members(site.people)
        sums = [scored.sums(scale, scored.weights * group, scored.scores) for group in members]
        # The last two groups are the diagnoses.
        diagnosed = scored.weights * members[-2:].any(axis=0)
        labels = np.nan_to_num(site.people.labels)
        gaps = scored.scores - scored.truth, scored.corrected_gaps
        for values in (scored.truth - scale.mean, *(gap.mean(axis=0) for gap in gaps)):
            weights = diagnosed * np.isfinite(values).all()
            sums.append(scored.summed(weights, np.nan_to_num(values) / scale.deviation, labels))
        return GroupErrors(sums=np.array(sums), picture=self._picture(scored))

    def _picture(self, scored: Scored) -> Array:
        edges = band_edges(self.scale.mean, self.scale.deviation)
        finer = np.linspace(edges[0], edges[-1], BANDS * FINER + 1)
        members = np.arange(BANDS)[:, None] == np.searchsorted(edges[1:-1], scored.truth, "right")
        cells = np.eye(BANDS * FINER)[np.searchsorted(finer[1:-1], scored.scores, "right")]
        picture: Array = members @ cells.sum(axis=0)
        return picture
