"""How many people each column of a design rests on, for the rule on small groups."""

from itertools import product

import numpy as np

from feddose.cohort.disclosure import few, shareable_summands
from feddose.linear.formula import MOST_PARTS, Formula
from feddose.message import Array

#: A term's cells come first, and then its numbers.
_CELLS = 2**MOST_PARTS
COUNTS = _CELLS + MOST_PARTS


def _unusual(values: Array) -> int:
    """How many differ from the commonest value."""
    return len(values) - int(np.unique(values, return_counts=True)[1].max())


def support(formula: Formula, values: Array) -> Array:
    """(P x ``COUNTS``), from one site's ``Formula.values``. They add over sites.

    The counts are of the people in each cell that a column compares, and of those who differ in
    each of its numbers. A site whose people share one cell compares nobody, and counts nobody.
    """
    found, parts = np.zeros((len(formula.columns), COUNTS)), formula.parts
    for counts, column in zip(found, formula.columns, strict=True):
        named = [parts[at] for at, _ in column]
        levels = {name: formula.levels[name].index(own) for name, own in named if own is not None}
        cells = values[:, [*map(formula.variables.index, levels)]]
        numbers = [values[:, formula.variables.index(name)] for name, own in named if own is None]
        if numbers or (cells != cells[0]).any():
            for at, cell in enumerate(product(*((0, level) for level in levels.values()))):
                counts[at] = (cells == cell).all(axis=1).sum()
            counts[_CELLS : _CELLS + len(numbers)] = [*map(_unusual, numbers)]
    return found


def rests_on_few(counts: Array, minimum: int) -> Array:
    """(P), from a total of ``support``."""
    return np.asarray(few(counts, minimum).any(axis=1))


def shareable_by_site(supports: Array, total: Array, minimum: int) -> Array:
    """(S x P): where each site's own estimate may be given, from the sites' ``support``."""
    by_column = [
        shareable_summands(supports[:, at], whole, lambda counts: not few(counts, minimum).any())
        for at, whole in enumerate(total)
    ]
    return np.array(by_column).T
