"""One column's slope for many measures, within groups, in one pass over a site's people."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feddose.analyses.explain.groups import Group
from feddose.core.message import Array
from feddose.stats.least_squares import Adder, Solution, ratio, solve


class Slope(NamedTuple):
    """Of a design's first column. All is NaN for a measure that has none."""

    estimate: Array
    #: One over its variance, for errors of unit size.
    weight: Array
    residual_squares: Array
    freedom: Array

    @classmethod
    def of(cls, solution: Solution, allowed: Array) -> "Slope":
        known = np.where(allowed & solution.estimable[0] & (solution.deviation > 0), 1, np.nan)
        weight = ratio(known, solution.slopes.spread[0])
        own = solution.slopes.estimates[0], solution.residual_squares, solution.freedom
        estimate, squares, freedom = (each * known for each in own)
        return cls(estimate, weight, squares, freedom)

    @property
    def null_squares(self) -> Array:
        """What the other columns leave."""
        return np.asarray(self.residual_squares + self.weight * self.estimate**2)

    @property
    def effect(self) -> Array:
        return np.nan_to_num(ratio(self.estimate, np.sqrt(self.residual_squares / self.freedom)))

    @property
    def correlation(self) -> Array:
        return np.nan_to_num(ratio(self.estimate, np.sqrt(self.null_squares / self.weight)))


def slopes(designs: Sequence[tuple[Group, Array]], chunks: Iterable[Array]) -> Iterator[Slope]:
    """``chunks`` are the site's measures (people x F), with NaN for a missing value."""
    adders, counts, first = [Adder() for _ in designs], [np.zeros(1)] * len(designs), 0
    for chunk in chunks:
        known = np.isfinite(chunk)
        for at, (group, design) in enumerate(designs):
            if (inside := group.members[first : first + len(chunk)]).any():
                own = group.members[:first].sum() + np.arange(inside.sum())
                adders[at].add(design[own], chunk[inside])
                counts[at] = counts[at] + group.class_counts(own, known[inside])
        first += len(chunk)
    for (group, _), count in zip(designs, counts, strict=True):
        yield Slope.of(solve(adders.pop(0).products()), group.has_both(count))


def correlations(group: Group, target: Array, chunks: Iterable[Array], *others: Array) -> Array:
    """Partial, given the group's covariates and ``others``. Zero where there is none."""
    design = group.design(np.nan_to_num(ratio(target - target.mean(), target.std())), *others)
    return next(slopes([(group, design)], chunks)).correlation


def outcome_effects(groups: Sequence[Group | None], chunks: Iterable[Array]) -> Array:
    """(groups x F): for a diagnosis, Cohen's d. Zero where there is none."""
    kept = {at: group for at, group in enumerate(groups) if group}
    designs = [(group, group.design(group.target)) for group in kept.values()]
    found = [slope.effect for slope in slopes(designs, chunks)]
    effects = np.zeros((len(groups), len(found[0])), dtype=np.float32)
    effects[list(kept)] = found
    return effects


def weighted(values: Array, weights: Array | float) -> Array:
    """A site's terms (2 x ... x F) of a weighted mean, which leaves out its values of zero."""
    counted = np.asarray(weights)[..., None] * (values != 0)
    return np.stack([counted * values, counted])


def pooled(totals: Array) -> Array:
    """That mean, from the total of ``weighted``. NaN where no site has a value."""
    return ratio(*totals)
