"""A diagnosis's metrics, from histograms (... x 2 x bins) of controls' and cases' logits."""

import numpy as np
from scipy.special import expit

from feddose.core.message import Array

BINS = 2048
#: Resampled histograms merge neighbouring bins, since there are a thousand of them.
RESAMPLED_BINS = 128
CALIBRATION_BINS = 10
# Bins are even in asinh(logit / _KNEE): fine near zero, and still apart for saturated scores.
_KNEE = 0.05
_REACH = float(np.arcsinh(40 / _KNEE))
_NEWTON_STEPS = 25
_NEWTON_TOLERANCE = 1e-3


def bin_of(logits: Array, bins: int) -> Array:
    """Return each logit's bin. Zero or more, which predicts a case, falls in the upper half."""
    position = np.floor(np.arcsinh(logits / _KNEE) / _REACH * (bins // 2)) + bins // 2
    index: Array = position.clip(0, bins - 1).astype(np.intp)
    return index


def weighted(weights: Array, binned: Array, labels: Array, bins: int) -> Array:
    """Return a histogram (2 x bins) for each row of weights on the people, over all repeats.

    ``binned`` holds each person's bin in each repeat, or -1 where they have no score.
    """
    cells = np.zeros((len(labels), 2, bins), dtype=np.float32)
    for repeat in binned:
        scored = np.flatnonzero(repeat >= 0)
        cells[scored, labels[scored], repeat[scored]] += 1
    counts: Array = weights.astype(np.float32) @ cells.reshape(len(labels), -1)
    return counts.reshape(-1, 2, bins).astype(np.float64)


def merged_bins(counts: Array) -> Array:
    """Return where each bin of a histogram (2 x bins) goes in its resamples.

    Merging by the histogram's own quantiles keeps scores apart however narrowly they are spread. No
    merged bin spans zero, so resampled accuracies are exact.
    """
    halves, per_half = counts.astype(np.float64).reshape(2, 2, -1), RESAMPLED_BINS // 2
    below = halves.cumsum(axis=-1) - halves
    quantile = below * per_half // np.maximum(halves.sum(axis=-1, keepdims=True), 1)
    merged: Array = quantile.clip(0, per_half - 1).astype(np.intp) + np.array([[0], [per_half]])
    return merged.reshape(2, -1)


def unmerged(resampled: Array, counts: Array) -> Array:
    """Spread resamples over the occupied bins of ``counts``, splitting bins as the sample does."""
    occupied, classes = counts.any(axis=0), np.arange(2)[:, None]
    merged, sample = merged_bins(counts)[:, occupied], counts[:, occupied]
    totals = np.zeros((2, RESAMPLED_BINS))
    np.add.at(totals, (classes, merged), sample)
    spread: Array = resampled[:, classes, merged] * sample / np.maximum(totals[classes, merged], 1)
    return spread


def centres(bins: int) -> Array:
    """Return the logit at the middle of each bin."""
    logits: Array = _KNEE * np.sinh(((np.arange(bins) + 0.5) * 2 / bins - 1) * _REACH)
    return logits


def _ratio(part: Array, whole: Array) -> Array:
    ratio: Array = part / np.where(whole > 0, whole, np.nan)
    return ratio


def _recalls(counts: Array) -> tuple[Array, Array]:
    """Count the controls and the cases who are classified rightly."""
    half = counts.shape[-1] // 2
    return counts[..., 0, :half].sum(axis=-1), counts[..., 1, half:].sum(axis=-1)


def accuracy(counts: Array) -> Array:
    return _ratio(np.add(*_recalls(counts)), counts.sum(axis=(-1, -2)))


def sensitivity(counts: Array) -> Array:
    return _ratio(_recalls(counts)[1], counts[..., 1, :].sum(axis=-1))


def specificity(counts: Array) -> Array:
    return _ratio(_recalls(counts)[0], counts[..., 0, :].sum(axis=-1))


def balanced_accuracy(counts: Array) -> Array:
    return np.asarray((sensitivity(counts) + specificity(counts)) / 2)


def auc(counts: Array) -> Array:
    """People in one bin count as tied. The AUC is NaN without both classes."""
    controls, cases = counts[..., 0, :], counts[..., 1, :]
    below = controls.cumsum(axis=-1) - controls / 2
    return _ratio((cases * below).sum(axis=-1), controls.sum(axis=-1) * cases.sum(axis=-1))


def null_variance(controls: float, cases: float) -> float:
    """Return the variance of the AUC of scores unrelated to the labels (Mann and Whitney)."""
    return (controls + cases + 1) / (12 * controls * cases) if controls and cases else 0.0


def brier(counts: Array) -> Array:
    chance = expit(centres(counts.shape[-1]))
    errors = counts[..., 0, :] @ chance**2 + counts[..., 1, :] @ (1 - chance) ** 2
    return _ratio(errors, counts.sum(axis=(-1, -2)))


def calibration(counts: Array) -> tuple[Array, Array, Array]:
    """Return the people, their summed probability and the cases, in ten bins of probability."""
    chance = expit(centres(counts.shape[-1]))
    decile = np.minimum(chance * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    members, people = np.eye(CALIBRATION_BINS)[decile], counts.sum(axis=-2)
    return people @ members, (people * chance) @ members, counts[..., 1, :] @ members


def calibration_error(counts: Array) -> Array:
    people, expected, cases = calibration(counts)
    return _ratio(np.abs(expected - cases).sum(axis=-1), people.sum(axis=-1))


def roc(counts: Array) -> Array:
    """Return the false and the true positive rate (points x 2), from (0, 0) to (1, 1)."""
    coarse = counts.reshape(2, 2 * RESAMPLED_BINS, -1).sum(axis=2)[:, ::-1]
    rates = (
        coarse.cumsum(axis=1)[:, coarse.any(axis=0)] / np.maximum(coarse.sum(axis=1), 1)[:, None]
    )
    return np.vstack([[0, 0], rates.T])


def _logistic(counts: Array, design: Array, offset: Array) -> Array:
    """Fit a logistic regression to each histogram, by Newton's method.

    The coefficients are NaN where the likelihood has no maximum, as when scores separate the
    classes.
    """
    people, cases = counts.sum(axis=1), counts[:, 1]
    size = design.shape[1]
    products = (design[:, :, None] * design[:, None]).reshape(len(design), -1)
    coefficients, moving = np.zeros((len(counts), size)), np.arange(len(counts))
    for _ in range(_NEWTON_STEPS):
        chance = expit(offset + coefficients[moving] @ design.T)
        expected = people[moving] * chance
        hessian = ((expected * (1 - chance)) @ products).reshape(-1, size, size)
        gradient = (cases[moving] - expected) @ design
        step = np.linalg.solve(hessian + 1e-9 * np.eye(size), gradient[..., None])[..., 0]
        coefficients[moving] += step.clip(-1, 1)
        moving = moving[np.abs(step).max(axis=1) > _NEWTON_TOLERANCE]
    coefficients[moving] = np.nan
    return coefficients


def calibration_line(counts: Array) -> dict[str, Array]:
    """Return the calibration slope and intercept of each histogram in a stack.

    The slope is that of the label on the logit, and ideally 1. The intercept is fitted with the
    slope held at 1, and is ideally 0.
    """
    occupied = counts.any(axis=(0, 1))
    logits, counts = centres(counts.shape[-1])[occupied], counts[..., occupied]
    ones, spread = np.ones((len(logits), 1)), logits.std() or np.nan
    standard = np.nan_to_num((logits - logits.mean()) / spread)
    line = _logistic(counts, np.column_stack([ones, standard]), np.zeros(1))
    return {
        "calibration_slope": line[:, 1] / spread,
        "calibration_intercept": _logistic(counts, ones, logits)[:, 0],
    }
