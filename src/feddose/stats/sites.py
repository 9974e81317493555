"""Each site's own fit: its estimates, how much the sites differ, and whose may be written."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from feddose.cohort.disclosure import few, shareable_contributions, shareable_summands
from feddose.core.message import Array
from feddose.stats.least_squares import Products, Slopes, ratio, solve
from feddose.stats.robust import LEAST_DF, Sample, sandwich

#: Of the pooled estimate. A smaller remainder is what rounding leaves of nothing.
_LEAST_SHARE = 1e-4


class SiteFit(NamedTuple):
    """The model on one site's people alone. Each array is (P x F), in the design's units."""

    #: Both are zero where the site cannot make an estimate with a standard error.
    estimates: Array
    precisions: Array
    #: One over each estimate's degrees of freedom, or zero where the people fix no estimate.
    inverse_df: Array

    @classmethod
    def of(cls, sample: Sample) -> "SiteFit":
        solution, columns = solve(sample.products), range(sample.x.shape[1])
        each_column = [[at] for at in columns]
        covariances, inverse_df = sandwich(sample, solution.slopes, each_column)
        estimable = solution.estimable & (solution.deviation > 0)
        usable = estimable & (inverse_df < 1 / LEAST_DF)
        variances = np.vstack([each[0] for each in covariances])
        precisions = usable / np.where(variances > 0, variances, np.inf)
        inverse_df = np.where(estimable, inverse_df.clip(0, 1 / LEAST_DF), 0)
        return cls(solution.slopes.estimates * usable, precisions, inverse_df)


def site_shares(products: Products, pooled: Slopes) -> Array:
    """One site's share (P x F) of each pooled estimate's precision. The sites' add up to one."""
    weights = np.einsum("pqf,qrf,prf->pf", pooled.inverse, products.gram, pooled.inverse)
    return np.nan_to_num(ratio(weights, pooled.spread))


def weighted_powers(gaps: Array, precisions: Array, between: Array | None) -> Array:
    """One site's terms of DerSimonian and Laird's sums, for estimates b of weight w.

    They are w and wb. Until the variance ``between`` sites is known, w^2 and wb^2 follow.
    """
    if between is not None:
        weights = precisions / (1 + precisions * between)
        return np.stack([weights, weights * gaps])
    return np.stack([precisions, precisions * gaps, precisions**2, precisions * gaps**2])


class Heterogeneity(NamedTuple):
    """How much the sites' estimates differ, by DerSimonian and Laird (1986). Each is (P x F)."""

    q: Array
    p_value: Array
    #: From 0 to 1.
    i_squared: Array
    tau_squared: Array
    #: Of the random-effects model.
    mean: Array
    standard_error: Array

    @classmethod
    def of(cls, sites: Array, sums: Callable[[Array | None], Array]) -> "Heterogeneity":
        """``sums`` gives the total of ``weighted_powers``. All is NaN where that has no weight."""
        w, wb, ww, wbb = sums(None)
        q = np.maximum(wbb - ratio(wb**2, w), 0)
        excess = np.maximum(q - (sites - 1), 0)
        between = ratio(excess, w - ratio(ww, w))
        w, wb = sums(np.nan_to_num(between))
        i_squared = excess / np.maximum(q, 1e-12)
        error = np.sqrt(ratio(np.ones(1), w))
        return cls(q, chdtrc(sites - 1, q), i_squared, between, ratio(wb, w), error)


def shareable_by_support(supports: Array, total: Array, minimum: int) -> Array:
    """Where (S x P) a site's estimate rests on enough people, and gives no few by subtraction.

    ``supports`` are the sites' ``Observations.support``, and ``total`` is that of all the sites.
    """
    by_column = [
        shareable_summands(supports[:, at], whole, lambda counts: not few(counts, minimum).any())
        for at, whole in enumerate(total)
    ]
    return np.array(by_column).T


def shareable_by_influence(shown: Array, influence: Array, pooled: Array, minimum: int) -> Array:
    """Of the sites' estimates that are ``shown`` (S x ...), those that leave nobody to subtraction.

    The pooled estimate less the given ones is nearly that of the other sites, which one person
    must not dominate either. ``pooled`` is one over its degrees of freedom. ``influence`` is
    (S x 3 x ...): each site's ``site_shares``, its part of ``pooled``, and ``SiteFit.inverse_df``.
    """
    shares, parts, inverse_df = influence.swapaxes(0, 1)
    # Sites that keep their estimates at home are known only by what the others leave.
    silent = np.array([1 - shares.sum(axis=0), pooled - parts.sum(axis=0)])
    silent *= silent[0] > _LEAST_SHARE
    # A site that cannot make an estimate covers for no other.
    shares = shares * (inverse_df > 0)
    squares = np.maximum(parts * (inverse_df > 0), np.minimum(inverse_df, 1) * shares**2)
    return shareable_contributions(shown, shares, squares, silent, minimum)
