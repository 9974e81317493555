"""Estimates, intervals and corrected p-values from a private model's last two releases."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc, ndtr, ndtri

from feddose.core.message import Array
from feddose.stats.design import Design
from feddose.stats.fit import Fit
from feddose.stats.formula import Test
from feddose.stats.private.requests import ErrorSums
from feddose.stats.rows import holm, margin, two_sided

#: A slope is given only if its divisor is this many deviations of its noise.
_SURE = 3
DROWNED = (
    "the noise leaves too little of how it varies within scanners, apart from the other terms. "
    "Raise epsilon, add people, or test fewer terms"
)


@dataclass(frozen=True)
class Scores:
    """For T columns of the design, the sums of each one's residuals times the responses'."""

    columns: list[int]
    #: (T x F): the slopes at which the responses' residuals were taken, and the noisy sums.
    start: Array
    sums: Array
    #: What tells the sums' variance and their slope, and the deviation of the noise in that.
    measured: ErrorSums
    errors: ErrorSums
    #: (T x F): the variance that the noise of all the releases adds to the sums.
    added: Array
    #: (T x T), between the columns' sums.
    correlations: Array
    people: float
    parameters: int

    @property
    def sampling(self) -> Array:
        """The variance (T x F) that the sums have from the sample. None is far under the mean."""
        squares = self.measured.squares
        floor = np.maximum(squares.mean(axis=1, keepdims=True), 0) / 10
        inflation = self.people / max(self.people - self.parameters, self.people / 2)
        return np.asarray(inflation * np.maximum(squares, floor))

    @property
    def variance(self) -> Array:
        return np.asarray(self.sampling + self.added)

    @property
    def df(self) -> Array:
        """By Satterthwaite's rule, for a variance that the sample and the noise leave uncertain."""
        measured, total = self.measured, np.maximum(self.measured.squares.sum(axis=1), 1e-150)
        carried = np.clip(2 * measured.fourths / total**2, 3 / self.people, 1)[:, None]
        uncertain = carried * self.sampling**2 + self.errors.squares**2
        return np.asarray(np.maximum(2 * self.variance**2 / uncertain, 2))

    @property
    def mean_correlation(self) -> Array:
        """Between the responses' sums (T), less a deviation of its noise."""
        count, measured = self.sums.shape[1], self.measured
        shared = (measured.mean_squares - self.errors.mean_squares) * count - self.sampling.mean(
            axis=1
        )
        return np.asarray(np.clip(shared / max(count - 1, 1) / self.variance.mean(axis=1), 0, 0.9))


def equicorrelated_max(p_values: Array, correlation: float) -> Array:
    """Step-down p-values by the largest of normal statistics that share one correlation."""
    order = np.argsort(p_values)
    nodes, weights = np.polynomial.hermite_e.hermegauss(64)
    z, shift = -ndtri(p_values[order, None] / 2), np.sqrt(correlation) * nodes
    beyond = sum(ndtr((side * shift - z) / np.sqrt(1 - correlation)) for side in (1, -1))
    left = np.arange(len(order), 0, -1)[:, None]
    exceeded = -np.expm1(left * np.log1p(-np.minimum(beyond, 1 - 1e-16))) @ weights / weights.sum()
    corrected = np.empty_like(p_values)
    corrected[order] = np.maximum.accumulate(np.maximum(exceeded, p_values[order]))
    return corrected.clip(0, 1)


def tests_of_scores(
    scores: Scores, design: Design, tests: Sequence[Test], groups: Sequence[str]
) -> Fit:
    """A slope is a ratio of two noisy sums, so its interval is Fieller's (1954).

    ``groups`` name the study's controls and cases.
    """
    slope, slope_noise = scores.measured.slopes[:, None], scores.errors.slopes[:, None]
    variance, df = scores.variance, scores.df
    quantile = margin(df)
    is_known = slope[:, 0] > np.maximum(_SURE, 1.2 * quantile.max(axis=1)) * slope_noise[:, 0]
    slope = np.where(is_known[:, None], slope, np.nan)
    sure = slope**2 - (quantile * slope_noise) ** 2
    middle = scores.start + scores.sums * slope / sure
    half = quantile * np.sqrt(variance * sure + (scores.sums * slope_noise) ** 2) / sure
    estimate = scores.start + scores.sums / slope
    at_zero = variance + (scores.start * slope_noise) ** 2
    t = estimate * slope / np.sqrt(at_zero)
    sizes = np.maximum(scores.measured.sizes, scores.people / 10)[:, None]
    units, stretch = (each[scores.columns, None] for each in (design.units, design.stretch))
    by_column = {
        "estimate": estimate / units,
        "standard_error": half / quantile / units,
        "low": (middle - half) / units,
        "high": (middle + half) / units,
        "effect": estimate * stretch / np.sqrt(scores.sampling / sizes),
        "statistic": t,
        "freedom": df + 0 * t,
        "p_value": two_sided(t, df),
    }
    names = [*by_column, "p_corrected"]
    columns = {name: np.full((len(tests), t.shape[1]), np.nan) for name in names}
    withheld = {}
    for at, test in enumerate(tests):
        places = [place for place in map(scores.columns.index, test.columns) if is_known[place]]
        if not places:
            withheld[test.name] = DROWNED
        elif test.is_joint:
            shares = np.sqrt(scores.sampling / at_zero)[places].T
            between = scores.correlations[np.ix_(places, places)] - np.eye(len(places))
            correlation = np.eye(len(places)) + between * shares[:, None] * shares[..., None]
            z = t[places].T[..., None]
            f = (z * np.linalg.solve(correlation, z)).sum(axis=(1, 2)) / len(places)
            columns["statistic"][at], columns["freedom"][at] = f, df[places].min(axis=0)
            columns["p_value"][at] = fdtrc(len(places), columns["freedom"][at], f)
            columns["p_corrected"][at] = holm(columns["p_value"][at])
        else:
            for name, values in by_column.items():
                columns[name][at] = values[places[0]]
            correlation = scores.mean_correlation[places[0]]
            columns["p_corrected"][at] = equicorrelated_max(columns["p_value"][at], correlation)
    return Fit(
        tests=tuple(test.name for test in tests),
        contrasts=tuple(design.formula.contrast(test, groups) for test in tests),
        columns=columns,
        people=np.full(t.shape[1], round(scores.people)),
        estimable=np.ones(len(design.units), dtype=bool),
        by_site={},
        withheld=withheld,
        corrected_with=np.zeros(t.shape[1], dtype=np.intp),
        maxima=np.zeros((len(tests), 1, 0)),
    )
