"""The outcome's effect as sums that add over sites, and the statistics made of them.

Each site fits its own linear model, and divides each measure by its residual deviation without
the outcome, so that a noisy site gains no weight. With b the outcome's slope and H one over its
variance for errors of unit size, it adds ``U = H b``, the variance V that U has under random
signs, and S, which is H times the residual variance.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from feddose.analyses.explain.correlation import Slope
from feddose.analyses.explain.groups import Group
from feddose.core.message import Array
from feddose.stats.fit import margin
from feddose.stats.least_squares import ratio, solve
from feddose.stats.responses import small_families
from feddose.stats.robust import Sample, resampled

#: H, the degrees of freedom and V come first, and then U and S of each resample in turn.
_FIXED = 3
#: Of the variance. A resample of a few people may leave less, or none.
_LEAST_LEFT = 1e-4


def rows_for(resamples: int) -> int:
    return _FIXED + 2 * (1 + resamples)


def normal_scale(t: Array, freedom: Array) -> Array:
    """Nearly the z of a t (Wallace, 1959), so that small groups' tails do not rule a maximum."""
    size = np.sqrt(freedom * np.log1p(ratio(t**2, freedom)))
    z: Array = np.sign(t) * size * (8 * freedom + 1) / (8 * freedom + 3)
    return z


@dataclass(frozen=True)
class Contrast:
    """``sums`` is (rows x F). The first resample is the data as they are."""

    sums: Array

    @classmethod
    def of(cls, weight: Array, freedom: Array, variance: Array, u: Array, s: Array) -> "Contrast":
        """A measure that lacks any of them gets zeros."""
        drawn = np.stack(np.broadcast_arrays(u, s), axis=1).reshape(-1, len(weight))
        sums = np.vstack([weight, freedom, variance, drawn])
        return cls(np.where(np.isfinite(sums).all(axis=0), sums, 0))

    def __add__(self, other: "Contrast") -> "Contrast":
        return Contrast(self.sums + other.sums)

    def __sub__(self, other: "Contrast") -> "Contrast":
        rest = self.sums - other.sums
        return Contrast(rest * (rest[1] > 1e-6))

    @property
    def observed(self) -> "Contrast":
        return Contrast(self.sums[: rows_for(0)])

    @property
    def effects(self) -> Array:
        """(resamples x F): for one unit of the outcome, in residual standard deviations."""
        u, s = self.sums[_FIXED::2], self.sums[_FIXED + 1 :: 2]
        return ratio(u, np.sqrt(np.abs(s * self.sums[0])))

    @property
    def scores(self) -> Array:
        """(resamples x F): the effects as z, in the same order.

        Resamples carry each measure's own variance, so one mean allowance for it serves all.
        """
        weight, freedom, variance = self.sums[:_FIXED]
        precisions = weight * ratio(weight.sum(), variance.sum())
        return normal_scale(self.effects * np.sqrt(np.abs(precisions)), freedom)

    @property
    def effect(self) -> Array:
        return np.asarray(self.observed.effects[0])

    @property
    def z(self) -> Array:
        return np.asarray(self.observed.scores[0])

    @property
    def p_value(self) -> Array:
        """Uncorrected. For unrelated people in equal classes at one site, it is Student's."""
        freedom, z = self.sums[1], ratio(self.sums[_FIXED], np.sqrt(np.abs(self.sums[2])))
        t = z * np.sqrt(freedom / np.maximum(freedom + 1 - z**2, _LEAST_LEFT))
        return np.asarray(2 * stdtr(freedom, -np.abs(t)))

    def _variance(self, effect: Array) -> Array:
        """Of an effect of this size, whose unit is estimated too."""
        weight, freedom, variance = self.sums[:_FIXED]
        return np.asarray(ratio(variance, weight**2) + ratio(effect**2, 2 * freedom))

    @property
    def interval(self) -> dict[str, Array]:
        half = margin(self.sums[1]) * np.sqrt(self._variance(self.effect))
        return {"low": self.effect - half, "high": self.effect + half}

    def gap_to(self, other: "Contrast") -> "Contrast":
        """A test that two effects are equal, weighted by its precision. Hedges's correction keeps
        a small group's effect from seeming larger."""
        shared, sides = (self + other).effects, (self, other)
        own, others = (s.effects * (1 - 3 / (4 * np.maximum(s.sums[1], 1) - 1)) for s in sides)
        t = (own - others) / np.sqrt(self._variance(shared) + other._variance(shared))
        freedom, zero = np.minimum(self.sums[1], other.sums[1]), np.zeros(1)
        precision = ratio(np.ones(1), self._variance(zero) + other._variance(zero))
        return Contrast.of(precision, freedom, precision, t * np.sqrt(precision), precision)

    def against_rest_of(self, whole: "Contrast") -> "Contrast":
        return self.gap_to(whole - self)


def contrast_of(
    group: Group,
    read: Callable[[Array], Array],
    width: int,
    resamples: int = 0,
    rng: np.random.Generator | None = None,
) -> Contrast:
    """``read`` gives some of the site's rows of the measures. Relatives share their signs."""
    rows, families = np.flatnonzero(group.members), small_families(group.people)
    counts = np.zeros((2, width))

    def counted(own: Array) -> Array:
        values = read(rows[own])
        counts[:] += group.class_counts(own, np.isfinite(values))
        return values

    sample = Sample(group.design(group.target), counted, width, families)
    solution = solve(sample.products)
    slope = Slope.of(solution, group.has_both(counts))
    (draws,), (variance,) = resampled(
        sample, solution.slopes, [slice(0, 1)], resamples, rng or np.random.default_rng(0)
    )
    weight, freedom = slope.weight, slope.freedom
    unit = np.sqrt(slope.null_squares / (freedom + 1))
    u = weight * np.vstack([slope.estimate, draws[:, 0]]) / unit
    s = np.maximum((weight * (freedom + 1) - u**2) / freedom, _LEAST_LEFT * weight)
    return Contrast.of(weight, freedom, variance[0, 0] * (weight / unit) ** 2, u, s)


def group_contrast(
    group: Group | None,
    measures: Array,
    resamples: int = 0,
    rng: np.random.Generator | None = None,
) -> Contrast:
    """Of the site's ``measures`` (people x F). Zero without a group."""
    if group is None:
        return Contrast(np.zeros((rows_for(resamples), measures.shape[1])))
    return contrast_of(group, measures.__getitem__, measures.shape[1], resamples, rng)
