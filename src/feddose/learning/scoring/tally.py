"""A site's held-out results: as histograms that add over sites, and as its own table."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeAlias

import numpy as np

from feddose.cohort.disclosure import has_small_class
from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Outcome, Scale
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Count, Split, resampled_counts
from feddose.core.compute import generator
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Allowed, Quantities, Reply, Request, Withheld
from feddose.federation.simulation import Site
from feddose.federation.state import Address, Memory
from feddose.learning.scoring import histograms, moments
from feddose.learning.scoring.histograms import BINS, RESAMPLED_BINS, bin_of
from feddose.learning.scoring.intervals import null_variance
from feddose.learning.scoring.results import Estimate, GroupMetrics, estimate

DRAWS = 1000
#: The step under whose name the site's mean is tallied, as if it were a method's prediction.
SITE_MEAN = "site-mean"
#: What a fit leaves for each held-out person.
HELD_OUT = ("logit", "site_logit", "corrected_gap")


def _site_means(people: People, split: Split) -> Arrays:
    held = split.held_out(people)
    means = np.where(held, np.nan if held.all() else people.truth[~held].mean(), np.nan)
    return {"logit": means, "site_logit": means}


def held_out_logits(
    site: SiteData, memory: Memory, splits: Sequence[Split], method: str | None = None
) -> Array:
    """(``HELD_OUT`` x repeats x people), with NaN where there is none."""
    logits = np.full((len(HELD_OUT), splits[-1].repeat + 1, len(site.people)), np.nan)
    for split in splits:
        fitted = method != SITE_MEAN
        state = memory.final(split, method) if fitted else _site_means(site.people, split)
        for kind, name in enumerate(HELD_OUT):
            if name in state:
                scored = np.isfinite(state[name])
                logits[kind, split.repeat, scored] = state[name][scored]
    return logits


def _histograms(weights: Array, binned: Array, labels: Array, bins: int) -> Array:
    """For rows of weights on the people, histograms (rows x 2 x bins) summed over the repeats.

    ``binned`` holds each person's bin in each repeat, or -1 where they have no score.
    """
    cells = np.zeros((len(labels), 2, bins), dtype=np.float32)
    for repeat in binned:
        scored = np.flatnonzero(repeat >= 0)
        cells[scored, labels[scored], repeat[scored]] += 1
    counts: Array = weights.astype(np.float32) @ cells.reshape(len(labels), -1)
    return counts.reshape(-1, 2, bins)


def membership(
    site: SiteData, memory: Memory, splits: Sequence[Split], scale: Scale | None = None
) -> Array:
    """(2 x bins): held-out and then training people's logits, signed by their true class.

    A number's predictions are taken from the site's mean, in units of ``scale``.
    """
    found, signs = np.zeros((2, BINS)), 2 * site.people.classes - 1
    for split in splits:
        state = memory.final(split)
        if "trained_logit" in state:
            both = np.array([state["logit"], state["trained_logit"]])
            if scale and np.isfinite(both).any():
                both = (both - np.nanmean(both)) / scale.deviation
            for own, logits in zip(found, both, strict=True):
                own += np.bincount(bin_of((signs * logits)[np.isfinite(logits)], BINS), None, BINS)
    return found


@dataclass(frozen=True)
class Scored:
    """A site's people, each scored once in every repeat, and its bootstrap of them."""

    outcome: Outcome
    truth: Array
    #: (repeats x people): the global model's logits or, without one, the site's own.
    scores: Array
    #: The same of the site's own model, and a number's corrected gaps. NaN where there are none.
    own: Array
    corrected_gaps: Array
    #: (1 + draws x people): everybody once, and then how often each resample holds each.
    weights: Array

    @classmethod
    def of(
        cls, site: SiteData, memory: Memory, splits: Sequence[Split], method: str | None = None
    ) -> "Scored | None":
        """Of the request's own method, unless another is named."""
        people, (shared, own, gaps) = site.people, held_out_logits(site, memory, splits, method)
        logits = shared if np.isfinite(shared).any() else own
        if not site.is_large_enough or not np.isfinite(logits).all():
            return None
        # The draws ignore the method, so that differences between methods are paired.
        rng = generator(splits[0].seed, "resample", site.name, site.secret)
        weights = np.vstack([np.ones(len(people)), resampled_counts(people, DRAWS, rng)])
        return cls(people.outcome, people.truth, logits, own, gaps, weights)

    @cached_property
    def labels(self) -> Array:
        return self.truth.astype(int)

    @cached_property
    def binned(self) -> Array:
        return bin_of(self.scores, BINS)

    def histograms(self, weights: Array, binned: Array, bins: int) -> Array:
        return _histograms(weights, binned, self.labels, bins).astype(np.float64)

    def accuracies(self, *, own: bool) -> Array:
        logits = self.own if own else self.scores
        sides = np.where(np.isfinite(logits), bin_of(np.nan_to_num(logits), 2), -1)
        return histograms.accuracy(self.histograms(self.weights, sides, 2))

    def stated_orderings(self, minimum: int) -> Array:
        """The AUC or r. NaN with a small class, whose size the AUC's decimals would show."""
        if self.outcome.is_number:
            scale = Scale(mean=self.truth.mean(), deviation=self.truth.std() or 1)
            standard = map(scale.standard, (self.truth, self.scores))
            return moments.r(moments.summed(self.weights, *standard))
        return self.aucs() * (np.nan if has_small_class(self.labels, minimum) else 1)

    def aucs(self) -> Array:
        occupied, ranks = np.unique(self.binned, return_inverse=True)
        return histograms.auc(self.histograms(self.weights, ranks, len(occupied)))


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


class Tally(Message):
    people: Count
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
        people, binned, everyone = site.people, scored.binned, scored.weights[:1]
        return Tally(
            people=len(people),
            by_repeat=np.vstack([scored.histograms(everyone, row[None], BINS) for row in binned]),
            membership=membership(site, memory, self.splits),
        )


class Resamples(Message):
    """The middle two hold a weighted metric and its weight: of the sample, then resamples."""

    histograms: Array
    site_accuracy: Array
    within_site_auc: Array
    #: What chance alone gives the site's AUC, times its weight squared.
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
        resampled = counts(DRAWS, 2, RESAMPLED_BINS)
        sums = {"site_accuracy": series, "within_site_auc": series, "null_variance": Quantity()}
        return {"histograms": resampled} | sums

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.merged.shape == (2, BINS) and self.merged.dtype.kind == "i", "bins")
        require(self.merged.min() >= 0 and self.merged.max() < RESAMPLED_BINS, "bins")

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> Resamples:
        merged = self.merged[scored.labels, scored.binned]
        size, cases = len(scored.labels), int(scored.labels.sum())
        return Resamples(
            histograms=scored.histograms(scored.weights[1:], merged, RESAMPLED_BINS),
            site_accuracy=_weighted(scored.accuracies(own=True), 1),
            within_site_auc=_weighted(scored.aucs(), size),
            null_variance=size**2 * null_variance(size - cases, cases),
        )


def stated(series: Array) -> Estimate | None:
    found = estimate(series)
    return found and Estimate(**{name: value and round(value, 4) for name, value in found})


class AskSiteFigures(TallyRequest[GroupMetrics]):
    """The site's own row of the report: ten rounded numbers."""

    reply_type = GroupMetrics
    tells = "the accuracy on its people"
    summed = False
    optional = True

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> GroupMetrics:
        return GroupMetrics(
            people=len(site.people),
            accuracy=stated(scored.accuracies(own=False)),
            auc=stated(scored.stated_orderings(site.minimum_group)),
            site_accuracy=stated(scored.accuracies(own=True)),
        )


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


class NumberPrediction(NamedTuple):
    """The same for a number. The gap is the prediction less the observed value."""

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


AnyPrediction: TypeAlias = Prediction | NumberPrediction


def site_predictions(
    site: Site, at: Address, splits: Sequence[tuple[str, Split]]
) -> Iterator[AnyPrediction]:
    """``at`` names the run and the method."""
    memory, method = Memory(site.store, at), at.method
    people, outcome = site.data.people, site.data.agreement.outcome
    scores = outcome.expected(held_out_logits(site.data, memory, [split for _, split in splits]))
    for fold, split in splits:
        for row in np.flatnonzero(split.held_out(people)):
            (shared, own, gap), true = (
                scores[:, split.repeat, row].tolist(),
                people.truth[row].item(),
            )
            name = people.members[row].participant.participant_id
            place = name, site.data.name, method, split.repeat, fold
            if outcome.is_number:
                yield NumberPrediction(*place, true, shared, own, shared - true, gap)
            else:
                yield Prediction(*place, int(true), shared, own)


def predictions_of(
    sites: Collection[Site],
    at: Address,
    methods: Sequence[str],
    splits: Sequence[tuple[str, Split]],
) -> list[AnyPrediction]:
    places = [at.model_copy(update={"method": method}) for method in methods]
    return [row for own in places for site in sites for row in site_predictions(site, own, splits)]
