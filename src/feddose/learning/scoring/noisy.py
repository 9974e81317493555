"""The main tally of a private evaluation, and the metrics that can be read from it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Scale
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Guarantee
from feddose.cohort.splits import Split
from feddose.core.compute import generator
from feddose.core.message import Array, require
from feddose.federation.private import PrivateRequest
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.learning.private.budget import TALLY_SHARE, fit_strength
from feddose.learning.private.sites import bounds_in
from feddose.learning.scoring import histograms, moments
from feddose.learning.scoring.results import (
    Estimate,
)

#: Few bins of the log odds, since each gets noise. Zero is an edge.
_EDGES = np.array([-1.8, -1.1, -0.7, -0.4, -0.18, 0, 0.18, 0.4, 0.7, 1.1, 1.8])
BINS = len(_EDGES) + 1
#: The parts of a row's length for a person's held-out scores, and for those in training.
_HELD, _TRAINED = math.sqrt(0.7), math.sqrt(0.3)
#: Somebody with a family's id gives this part of a row, out of ``_TRAINED``, to say so.
_RELATED = _TRAINED / math.sqrt(2)
#: Their count is believed from this many deviations of its noise. Under that, they add far less to
#: a metric's variance than the noise does.
_SURELY_RELATED = 4
POWERS = 7
_EACH_POWER = _HELD / math.sqrt(POWERS)
_DRAWS = 1000
#: The people of a simulated sample. A larger study's error is scaled from theirs.
_MOST_SIMULATED = 200
_METRICS = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "auc")
_NUMBER_METRICS = {"r": (-1, 1), "r_squared": (-np.inf, 1), "mean_absolute_error": (0, np.inf)}


class NoisyMetrics(NamedTuple):
    metrics: dict[str, Estimate | None]
    #: (2 x bins): the held-out and the training people's signed scores, for membership inference.
    membership: Array
    has_families: bool

    def stated(self, metrics: dict[str, Estimate | None]) -> dict[str, Estimate | None]:
        """Withhold the intervals of a study with families, as no row may tell who are relatives."""
        values = {name: each and Estimate(value=each.value) for name, each in metrics.items()}
        return values if self.has_families else metrics

    @property
    def warnings(self) -> list[str]:
        return [
            "The metrics have no intervals. The study has families, whom a private evaluation "
            "cannot resample together, and intervals that took them for strangers would be too "
            "narrow. For intervals, keep one person of each family and name no family column."
        ] * self.has_families


def _shares_of_bins(logits: Array) -> Array:
    """Return each person's share of scores in each bin, from logits (fits x people) or NaN."""
    bins = (logits[..., None] >= _EDGES).sum(axis=-1, keepdims=True)
    counts = ((bins == np.arange(BINS)) & np.isfinite(logits)[..., None]).sum(axis=0)
    shares: Array = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return shares


def class_bins(labels: Array, logits: Array) -> Array:
    """Return ``_shares_of_bins`` in the controls' half of a row, or in the cases'."""
    by_bin = _shares_of_bins(logits)
    return np.hstack([by_bin * (1 - labels[:, None]), by_bin * labels[:, None]])


def _with_families(people: People, membership: Array) -> Array:
    """Add a last column to the rows' parts for membership inference, and keep their length."""
    related = np.array([each.participant.family is not None for each in people.members])[:, None]
    return np.hstack([membership * np.where(related, 1 / math.sqrt(2), 1), _RELATED * related])


def _measured(
    metrics: dict[str, Estimate | None], membership: Array, related: float, noise: float
) -> NoisyMetrics:
    return NoisyMetrics(metrics, membership, has_families=bool(related >= _SURELY_RELATED * noise))


class EvaluationRequest(PrivateRequest):
    """A sum over everybody, once all of an evaluation's fits have scored their people."""

    splits: tuple[Split, ...]

    def check(self, allowed: Allowed) -> None:
        require(self.at.split == Split(seed=allowed.seed), "split", "split")
        require(allowed.are_all_splits(self.splits), "splits", "split")
        self.check_noise(allowed)

    def logits(self, site: SiteData, memory: Memory) -> Array:
        """Return (2 x fits x people): as held out and as trained on, with NaN where missing."""
        states, unscored = [*map(memory.final, self.splits)], np.full(len(site.people), np.nan)
        names = "logit", "trained_logit"
        return np.array([[state.get(name, unscored) for state in states] for name in names])


class AskNoisyTally(EvaluationRequest):
    """The controls' held-out scores, the cases', and training scores signed by the true class.

    The last entry counts the people who have a family's id.
    """

    tells = "counts of cases and of controls by their score, and of people in families, with noise"

    @property
    def share(self) -> float:
        return TALLY_SHARE

    def size(self, agreement: Agreement) -> int:
        return 3 * BINS + 1

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        labels, (held, trained) = site.people.labels, self.logits(site, memory)
        signed = _TRAINED * _shares_of_bins(trained * (2 * labels - 1))
        yield np.hstack([_HELD * class_bins(labels, held), _with_families(site.people, signed)])


def _powers(true: Array, predicted: Array) -> Array:
    """Return what a person adds to a number's tally (... x 7), from values between -1 and 1."""
    error = np.minimum(np.abs(predicted - true), 1)
    # Stretched to the same range, these get less of the noise.
    stretched = [2 * each - 1 for each in (error, true**2, predicted**2, error**2)]
    return np.stack([np.ones_like(true), true, predicted, *stretched], axis=-1)


def mean_powers(true: Array, predicted: Array) -> Array:
    """Return each person's mean ``_powers``, from predictions (fits x people) or NaN."""
    scored = np.isfinite(predicted)[..., None]
    powers = _powers(*np.broadcast_arrays(true.clip(-1, 1), predicted.clip(-1, 1)))
    means: Array = np.where(scored, powers, 0).sum(axis=0) / np.maximum(scored.sum(axis=0), 1)
    return means


def _moments(powers: Array) -> Array:
    """Return the sums that ``moments`` reads, from sums of ``_powers``."""
    errors, true, predicted, squares = np.moveaxis((powers[..., 3:] + powers[..., :1]) / 2, -1, 0)
    rest = np.stack([errors, true, predicted, (true + predicted - squares) / 2], axis=-1)
    return np.concatenate([powers[..., :3], rest], axis=-1)


class AskNoisyErrors(AskNoisyTally):
    """The sums of a number's ``_powers``, within its public range.

    After them come the held-out and the training predictions, measured from the mean of ``scale``
    towards the true value.
    """

    tells = "sums of the outcome, its predictions, their errors and people in families, with noise"
    scale: Scale

    def size(self, agreement: Agreement) -> int:
        return POWERS + 2 * BINS + 1

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        (low, high), truth = bounds_in(site.agreement), site.people.truth
        held, trained = self.logits(site, memory)
        powers = mean_powers(*((2 * each - low - high) / (high - low) for each in (truth, held)))
        signs = np.where(truth > self.scale.mean, 1, -1)
        by_bin = (_shares_of_bins(signs * self.scale.standard(each)) for each in (held, trained))
        membership = _TRAINED / math.sqrt(2) * np.hstack([*by_bin])
        yield np.hstack([_EACH_POWER * powers, _with_families(site.people, membership)])


def noise_in_auc(guarantee: Guarantee, head_count: int) -> float:
    """Return about how far the noise widens an AUC's interval each way, for equal classes."""
    sure = (
        fit_strength(guarantee, max(head_count, 1), Split(seed=0)) * math.sqrt(TALLY_SHARE) * _HELD
    )
    # A count moves the AUC by its rank less the mean rank, over the people of its class.
    return 1.96 * 2 * math.sqrt(2 * BINS / 12) / sure


def _estimate(metric: str, counts: Array, resampled: Array) -> Estimate | None:
    """Noisy counts may be negative. They are used as they are, since clipping them would bias."""
    measure = getattr(histograms, metric)
    value, draws = float(measure(counts)), measure(resampled)
    if math.isnan(value) or not np.isfinite(draws).any():
        return None
    low, middle, high = np.nanquantile(draws, [0.025, 0.5, 0.975])
    value, low, high = np.clip([value, value + low - middle, value + high - middle], 0, 1).tolist()
    return Estimate(value=value, low=low, high=high)


def classification(counts: Array, noise: float, people: int) -> dict[str, Estimate | None]:
    """Measure a noisy sum of ``class_bins``. The intervals allow for the sample and the noise."""
    rng, likely = generator(0, "noisy tally"), np.maximum(counts, 1e-9)
    tallied = int(np.clip(counts.sum(), 1, max(people, 1)))
    resampled = rng.multinomial(tallied, likely / likely.sum(), _DRAWS).reshape(-1, 2, BINS)
    noisy = resampled + rng.normal(0, noise, resampled.shape)
    return {metric: _estimate(metric, counts.reshape(2, -1), noisy) for metric in _METRICS}


def diagnosis_metrics(total: Array, noise: float, people: int) -> NoisyMetrics:
    """Measure a noisy ``AskNoisyTally``."""
    counts, trained = total[: 2 * BINS] / _HELD, total[2 * BINS : -1]
    metrics, signed = (
        classification(counts, noise / _HELD, people),
        counts[:BINS][::-1] + counts[BINS:],
    )
    return _measured(metrics, np.stack([signed, trained]), total[-1], noise)


def number_metrics(total: Array, noise: float, unit: float) -> NoisyMetrics:
    """Measure a noisy ``AskNoisyErrors``. ``unit`` is half the width of the outcome's range."""
    metrics = regression(total[:POWERS] / _EACH_POWER, noise / _EACH_POWER, unit)
    return _measured(metrics, total[POWERS:-1].reshape(2, -1), total[-1], noise)


def regression(powers: Array, noise: float, unit: float) -> dict[str, Estimate | None]:
    """Measure a noisy sum of ``mean_powers``, of values that were divided by ``unit``.

    The intervals allow for the noise, and for samples drawn from the normal distribution that has
    the tally's moments.
    """
    rng = generator(0, "noisy tally")
    people, sums = max(powers[0], 1), _moments(powers)
    means, size = sums[1:3] / people, min(math.ceil(people), _MOST_SIMULATED)
    variances, axes = np.linalg.eigh(sums[[[4, 6], [6, 5]]] / people - np.outer(means, means))
    samples = means + rng.normal(size=(_DRAWS, size, 2)) * np.sqrt(variances.clip(0)) @ axes.T
    drawn = _powers(*np.moveaxis(samples.clip(-1, 1), -1, 0)).mean(axis=1)
    errors = (drawn - drawn.mean(axis=0)) * math.sqrt(size * people)
    draws = _moments(powers + errors + rng.normal(0, noise, errors.shape))
    metrics: dict[str, Estimate | None] = {}
    for name, limits in _NUMBER_METRICS.items():
        value, resampled = (getattr(moments, name)(each) for each in (sums, draws))
        # Where the noise can make a variance negative, the tally does not tell this metric.
        if np.isfinite(value) and np.isfinite(resampled).mean() >= 0.975:
            ends = np.clip([value, *np.nanquantile(resampled, [0.025, 0.975])], *limits)
            value, low, high = ends * (unit if name.endswith("error") else 1)
            metrics[name] = Estimate(value=value, low=low, high=high)
    return metrics
