"""ComBat (Johnson et al. 2007) from sums, after the distributed form of Chen et al. (2022).

At site k a response is ``x . slopes + deviation (shift_k + spread_k noise)``. The slopes and the
deviation come from one total. Each site shrinks its own shifts and spreads by empirical Bayes, and
keeps them. Each response has its own people, so a missing value stays one and costs nothing else.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from feddose.core.message import Array, Message
from feddose.stats.least_squares import Products, ratio, solve

#: A site's spread needs two people, and a prior two responses.
LEAST_FITTED = 2
_STEPS = 30
_LEAST_DEVIATION = 1e-5
_TINY = 1e-12


@dataclass(frozen=True)
class Harmoniser:
    """One site's map. It gives NaN for a response that it cannot harmonise."""

    slopes: Array
    shift: Array
    scale: Array

    def __call__(self, values: Array, x: Array) -> Array:
        expected = x.astype(np.float32) @ self.slopes
        harmonised: Array = self.scale * (values - expected - self.shift) + expected
        return harmonised


def _shrunk(people: Array, mean: Array, scatter: Array) -> tuple[Array, Array]:
    """The posterior shifts and variances. A response that nobody has gets the priors'."""
    variance = ratio(scatter, people - 1)
    if (known := people >= LEAST_FITTED).sum() < LEAST_FITTED:
        return mean, variance
    # The priors, by moments over the responses: normal for shifts, inverse gamma for variances.
    centre, width = mean[known].mean(), people * mean[known].var(ddof=1)
    typical = variance[known].mean()
    shape = 2 + typical**2 / max(variance[known].var(ddof=1), _TINY)
    rate = max(typical, _TINY) * (shape - 1)
    variance = np.where(known, variance, typical)
    for _ in range(_STEPS):
        shift = (width * mean + variance * centre) / np.maximum(width + variance, _TINY)
        squares = scatter + people * (mean - shift) ** 2
        variance = (squares / 2 + rate) / (people / 2 + shape - 1)
    return shift, variance


class CombatModel(Message):
    """The part of ComBat that all the sites share."""

    #: (P x F).
    slopes: Array
    #: (F): the residuals' standard deviation.
    deviation: Array

    @classmethod
    def of(cls, total: Products, *, intercept: bool = True) -> Self:
        """Fit it to a total. With an ``intercept`` the first slope is the grand mean."""
        solution, people = solve(total), np.maximum(total.people, 1)
        slopes, variance = solution.slopes.estimates, solution.residual_squares / people
        if intercept:
            slopes = np.vstack([(total.y - (total.x * slopes).sum(axis=0)) / people, slopes])
        return cls(slopes=slopes.astype(np.float32), deviation=np.sqrt(variance).astype(np.float32))

    @property
    def varies(self) -> Array:
        """Whether each response (F) has a deviation, and so can be harmonised."""
        return self.deviation > _LEAST_DEVIATION

    def harmoniser(self, chunks: Iterable[tuple[Array, Array]]) -> Harmoniser:
        """One site's parametric estimates, from its people's (X, Y)."""
        deviation = np.where(self.varies, self.deviation, np.nan)
        people, sums, squares = np.zeros((3, len(deviation)))
        for x, values in chunks:
            z = (values - x @ self.slopes) / deviation
            people += np.isfinite(z).sum(axis=0)
            sums += np.nansum(z, axis=0)
            squares += np.nansum(np.square(z), axis=0)
        mean = sums / np.maximum(people, 1)
        shift, variance = _shrunk(people, mean, np.maximum(squares - people * mean**2, 0))
        scale = np.where(self.varies & (variance > 0), variance, np.nan) ** -0.5
        return Harmoniser(self.slopes, *np.array([shift * deviation, scale], np.float32))
