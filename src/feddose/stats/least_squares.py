"""A site's products, and the least squares that any total of them gives. Arrays in, arrays out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from feddose.core.message import Array, Message


class Heterogeneity(NamedTuple):
    q: Array
    p_value: Array
    #: From 0 to 1.
    i_squared: Array
    tau_squared: Array
    #: Of the random-effects model.
    mean: Array
    standard_error: Array


def heterogeneity(sites: Array, sums: Callable[[Array | None], Array]) -> Heterogeneity:
    """``sums`` gives the total of ``weighted_powers``. All is NaN where that has no weight."""
    w, wb, ww, wbb = sums(None)
    q = np.maximum(wbb - ratio(wb**2, w), 0)
    excess = np.maximum(q - (sites - 1), 0)
    between = ratio(excess, w - ratio(ww, w))
    w, wb = sums(np.nan_to_num(between))
    i_squared = excess / np.maximum(q, 1e-12)
    error = np.sqrt(ratio(np.ones(1), w))
    return Heterogeneity(q, chdtrc(sites - 1, q), i_squared, between, ratio(wb, w), error)


#: In people, for columns of unit scale. It is far above what fixed point rounds a total by.
_LEAST_PIVOT = 1e-5
_ROUNDING = 1e-11


def ratio(top: Array, bottom: Array) -> Array:
    """NaN where there is nothing to divide by."""
    quotient: Array = top / np.where(bottom > 1e-12, bottom, np.nan)
    return quotient


def inverses(matrices: Array, least: float = 0.0) -> Array:
    """Of symmetric matrices (N x N x ...), all at once by the sweep operator.

    A column of which the earlier ones leave ``least`` or less gets zeros: a generalised inverse.
    """
    swept = np.array(matrices, dtype=np.float64)
    for at in range(len(swept)):
        column = swept[at].copy()
        kept = column[at] > least + _ROUNDING * matrices[at, at]
        inverse = kept / np.where(kept, column[at], 1)
        row = column * inverse
        swept -= column[:, None] * row
        swept[at] = swept[:, at] = row
        swept[at, at] = -inverse
    return -swept


class Products(Message):
    """Over the people who have each response. They add over sites."""

    people: Array
    #: How many intercepts were taken out.
    sites: Array
    #: The plain sums of the columns (P x F), and of the responses.
    x: Array
    y: Array
    #: X'X, X'Y and Y'Y, about each site's own means.
    gram: Array
    cross: Array
    squares: Array


class Adder:
    """Takes one site's people a few at a time."""

    def __init__(self) -> None:
        self._design = self._lacking = self._cross = self._squares = np.zeros(1)

    def add(self, x: Array, y: Array) -> None:
        """(people x P) and (people x F), the second with NaN for a missing value."""
        z, y = np.column_stack([np.ones(len(x)), x]), np.array(y, dtype=np.float64)
        self._design = self._design + (z.T @ z)[..., None]
        if (some := np.isnan(y.sum(axis=1))).any():
            missing = np.isnan(y[some])
            y[some] = np.where(missing, 0, y[some])
            outer = z[some, :, None] * z[some, None]
            self._lacking = self._lacking + np.tensordot(outer, missing, (0, 0))
        self._cross = self._cross + z.T @ y
        self._squares = self._squares + np.einsum("nf,nf->f", y, y)

    def products(self) -> Products:
        design, y = self._design - self._lacking, self._cross[0]
        people, x = design[0, 0], design[0, 1:]
        means = x / np.maximum(people, 1)
        return Products(
            people=people,
            sites=np.minimum(people, 1),
            x=x,
            y=y,
            gram=design[1:, 1:] - means[:, None] * x,
            cross=self._cross[1:] - means * y,
            squares=self._squares - y**2 / np.maximum(people, 1),
        )


def products_of(chunks: Iterable[tuple[Array, Array]]) -> Products:
    """Of one site, from one or more chunks of (X, Y)."""
    adder = Adder()
    for x, y in chunks:
        adder.add(x, y)
    return adder.products()


class Slopes(Message):
    #: (P x F). Where a column is not estimable they are one of the many best fits.
    estimates: Array
    #: Of X'X.
    inverse: Array

    @property
    def spread(self) -> Array:
        """(P x F): each estimate's variance, if the errors had a variance of one."""
        diagonal: Array = np.einsum("ppf->pf", self.inverse)
        return diagonal


@dataclass(frozen=True)
class Solution:
    slopes: Slopes
    #: (P x F): whether the data fix an estimate.
    estimable: Array
    residual_squares: Array
    freedom: Array

    @property
    def estimates(self) -> Array:
        """NaN where not estimable."""
        return np.where(self.estimable, self.slopes.estimates, np.nan)

    @property
    def deviation(self) -> Array:
        """The residuals' standard deviation. NaN for a response that leaves none."""
        variance = ratio(self.residual_squares, self.freedom)
        return np.sqrt(np.where(variance > 0, variance, np.nan))


def solve(products: Products) -> Solution:
    gram, squares = products.gram, products.squares
    if (gram == gram[..., :1]).all():
        gram = gram[..., :1]
    inverse = inverses(gram, _LEAST_PIVOT)
    estimates = np.einsum("pqf,qf->pf", inverse, products.cross)
    recovered = np.einsum("pqf,qrf->prf", inverse, gram) - np.eye(len(gram))[..., None]
    left = squares - np.einsum("pf,pf->f", estimates, products.cross)
    level = products.y**2 / np.maximum(products.people, 1)
    return Solution(
        Slopes(estimates=estimates, inverse=inverse),
        np.broadcast_to((np.abs(recovered) < 1e-4).all(axis=1), estimates.shape),
        np.where(left > 1e-9 * squares + _ROUNDING * level, left, 0),
        products.people - products.sites - (np.einsum("ppf->pf", inverse) > 0).sum(axis=0),
    )
