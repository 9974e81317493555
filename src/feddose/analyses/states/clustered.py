"""Ratios of totals, with errors clustered by family. A mean is such a ratio, over a count."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from feddose.core.message import Array
from feddose.stats.least_squares import ratio
from feddose.stats.rows import LEVEL, two_sided


class Ratios(NamedTuple):
    """The sums behind F ratios. The squares and products are of each cluster's totals."""

    clusters: Array
    top: Array
    bottom: Array
    top_squares: Array
    products: Array
    bottom_squares: Array

    @classmethod
    def of(cls, top: Array, bottom: Array, clusters: Iterable[Sequence[int]]) -> Self:
        """From one site's values (rows x F), and the rows of each cluster. They add over sites."""
        totals = [[top[rows].sum(axis=0), bottom[rows].sum(axis=0)] for rows in clusters]
        a, b = np.reshape(totals, (-1, 2, top.shape[1])).swapaxes(0, 1)
        return cls(*np.sum([b > 0, a, b, a * a, a * b, b * b], axis=1))

    @property
    def values(self) -> Array:
        return ratio(self.top, self.bottom)

    @property
    def errors(self) -> Array:
        """The standard errors, which are NaN with one cluster."""
        values = self.values
        squares = self.top_squares - 2 * values * self.products + values**2 * self.bottom_squares
        variances = ratio(squares.clip(1e-12) * self.clusters, self.clusters - 1)
        return ratio(np.sqrt(variances), self.bottom)

    @property
    def margins(self) -> Array:
        """Half of each 95% interval."""
        return np.asarray(stdtrit(self.clusters - 1, 1 - LEVEL / 2) * self.errors)

    @property
    def p_values(self) -> Array:
        """Two-sided, of a ratio of zero."""
        return two_sided(self.values / self.errors, self.clusters - 1)
