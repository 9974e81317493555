"""A number's metrics, from sums that add over sites: (... x ``SIZE``), as ``summed`` gives them.

The values are in standard deviations from a common mean, so any unit has the same precision.
"""

import numpy as np

from feddose.core.message import Array

SIZE = 10
#: A sum of squares under this is the rounding of secure aggregation.
_NO_SPREAD = 1e-3


def summed(weights: Array, truth: Array, predicted: Array) -> Array:
    """Return one scanner's sums for each row of ``weights``. ``predicted`` is (repeats x people).

    They are the people; the sums of the true, the predicted and the absolute error; and the sums of
    true squared, predicted squared and their product, about zero and about the scanner's means.
    """
    powers = [np.ones(len(truth)), truth, predicted, np.abs(predicted - truth)]
    powers += [truth**2, predicted**2, truth * predicted]
    sums = weights @ np.array([np.atleast_2d(each).mean(axis=0) for each in powers]).T
    return np.concatenate([sums, np.moveaxis(_overall(sums), 0, -1)], axis=-1)


def _overall(sums: Array) -> Array:
    """Return the centred sums of true squared, predicted squared, and their product."""
    people, true, predicted, _, *products = np.moveaxis(sums[..., :7], -1, 0)
    means = np.array([true**2, predicted**2, true * predicted]) / np.maximum(people, 1)
    centred: Array = np.array(products) - means
    return centred


def _within(sums: Array) -> Array:
    return np.moveaxis(sums[..., 7:], -1, 0)


def _spread(squares: Array) -> Array:
    return np.where(squares > _NO_SPREAD, squares, np.nan)


def _per_person(sums: Array, total: Array) -> Array:
    return np.asarray(total / np.where(sums[..., 0] > 0.5, sums[..., 0], np.nan))


def _correlation(true: Array, predicted: Array, product: Array) -> Array:
    return np.asarray(product / np.sqrt(_spread(true) * _spread(predicted))).clip(-1, 1)


def r(sums: Array) -> Array:
    return _correlation(*_overall(sums))


def within_site_r(sums: Array) -> Array:
    """Return Pearson's r, once each scanner's mean is taken from the true and predicted values."""
    return _correlation(*_within(sums))


def r_squared(sums: Array) -> Array:
    """Return one less the squared errors, over those of the mean. It can be negative."""
    errors = sums[..., 4] + sums[..., 5] - 2 * sums[..., 6]
    return np.asarray(1 - errors / _spread(_overall(sums)[0]))


def within_site_r_squared(sums: Array) -> Array:
    true, predicted, product = _within(sums)
    return np.asarray((2 * product - predicted) / _spread(true))


def mean_absolute_error(sums: Array) -> Array:
    return _per_person(sums, sums[..., 3])


def mean_error(sums: Array) -> Array:
    """Return the mean of predicted less true."""
    return _per_person(sums, sums[..., 2] - sums[..., 1])


def calibration_slope(sums: Array) -> Array:
    """Return the slope of true on predicted, within sites. It is ideally 1."""
    _, predicted, product = _within(sums)
    return np.asarray(product / _spread(predicted))


def mean_and_deviation(sums: Array) -> tuple[float, float]:
    """Return the true values' mean and standard deviation."""
    return sums[1] / sums[0], float(np.sqrt(max(_overall(sums)[0], 0) / max(sums[0] - 1, 1)))


def metric(name: str, sums: Array, unit: float) -> Array:
    """Return a metric by its name. An error is multiplied by ``unit``, the outcome's deviation."""
    values: Array = _METRICS[name](sums)
    return values * (unit if name.endswith("error") else 1)


_METRICS = {
    "r": r,
    "within_site_r": within_site_r,
    "r_squared": r_squared,
    "within_site_r_squared": within_site_r_squared,
    "mean_absolute_error": mean_absolute_error,
    "mean_error": mean_error,
    "calibration_slope": calibration_slope,
}
