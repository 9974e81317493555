"""Which terms of a formula can be estimated, and what to say of those that cannot."""

from typing import NamedTuple, Self

import numpy as np

from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.core.wording import counted, quote
from feddose.stats.design import Design, Moments, power_sums
from feddose.stats.formula import Formula, inestimable
from feddose.stats.least_squares import inverse_of, inverses
from feddose.stats.robust import centred_within
from feddose.stats.values import Rows, persons_of, values_of, with_levels
from feddose.study.cells import column_key
from feddose.study.load import Study
from feddose.study.spec.settings import MOST_GROUPS

#: A scan's sidecars may fill these in, so the table alone does not show who has them.
_OF_SCANS = ("meanfd", "echotime", "flipangle", "fieldstrength")
#: Variances within batches, of a column of unit scale. Under the first it is stretched, and under
#: the second it counts as constant.
_SLIGHT, _NEGLIGIBLE = 1e-4, 1e-14
#: A term is absorbed if the scanners leave under this share of what the sites alone tell of it,
#: and a spline if the batches leave under this share of some curve's variance.
_LEAST_WITHIN_SCANNERS, _LEAST_OF_A_CURVE = 0.1, 0.04

BY_SCANNERS = (
    "it can hardly be told from the scanner, which has an intercept of its own. It needs people "
    "who differ in it on one scanner. To ignore a column that tells scanners apart, set it to "
    '"" under [columns]'
)
BY_RANGES = (
    "the sites' or scanners' ranges hardly overlap, so their intercepts absorb the curve. Fit the "
    "column as a line, or choose sites that overlap"
)


class Grams(NamedTuple):
    """X'X (P x P): as it is, about each site's means, and about each batch's. They add."""

    whole: Array
    within_sites: Array
    within_batches: Array

    @classmethod
    def of(cls, x: Array, sites: Array, batches: Array) -> Self:
        return cls(*(z.T @ z for z in (x, centred_within(x, sites), centred_within(x, batches))))

    def about_mean(self, sums: Array, rows: int) -> Self:
        return self._replace(whole=self.whole - np.outer(sums, sums) / rows)

    def stretches(self, rows: int) -> Array:
        """See ``Design.stretches``."""
        variances = self.within_batches.diagonal() / rows
        return np.where((variances > _NEGLIGIBLE) & (variances < _SLIGHT), variances, 1) ** -0.5

    def stretched(self, stretches: Array) -> "Grams":
        return Grams(*(gram * np.outer(stretches, stretches) for gram in self))


def absorbed_terms(formula: Formula, grams: Grams) -> dict[int, str]:
    """The columns that the batches' intercepts absorb, by their places, each with the reason.

    What the sites alone leave inestimable is not among them, since that is refused.
    """
    (by_sites, at_sites), (by_batches, at_batches) = map(inverse_of, grams[1:])
    is_lost = ~at_batches | (by_sites.diagonal() < _LEAST_WITHIN_SCANNERS * by_batches.diagonal())
    absorbed = dict.fromkeys(np.flatnonzero(at_sites & is_lost).tolist(), BY_SCANNERS)
    for term, span in zip(formula.terms, formula.spans, strict=True):
        is_spline = len(term) == 1 and formula.source(term[0][0]).is_spline
        if is_spline and at_sites[span].any():
            shares = inverses(grams.whole[span, span]) @ grams.within_batches[span, span]
            if np.linalg.eigvals(shares).real.min() < _LEAST_OF_A_CURVE:
                absorbed |= dict.fromkeys(range(span.start, span.stop), BY_RANGES)
    return absorbed


def level_rows(formula: Formula, values: Array, person: Array) -> Array:
    """How many rows, and how many people, have each level: (2 x variables x ``MOST_GROUPS``)."""
    counts = np.zeros((2, len(formula.variables), MOST_GROUPS))
    for at, name in enumerate(formula.variables):
        for level in range(len(formula.levels.get(name, ()))):
            rows = values[:, at] == level
            counts[:, at, level] = rows.sum(), len(np.unique(person[rows]))
    return counts


def lost_terms(formula: Formula, estimable: Array) -> list[str]:
    """The names of the terms of which no column is ``estimable`` (P)."""
    terms = zip(formula.names, formula.spans, strict=True)
    return [name for name, span in terms if not estimable[span].any()]


def scan_by_scan(rows: Rows) -> Rows:
    """A row for each scan, so that a column may change within people."""
    return [[scan] for scans in rows for scan in scans]


def require_estimable(formula: Formula, rows: Rows) -> None:
    """On one machine: refuse a formula that these people's cells cannot fit, and say why."""
    values, person = values_of(formula, rows := scan_by_scan(rows)), persons_of(rows)
    known = np.isfinite(values)
    for name in np.array(formula.variables)[~known.any(axis=0)].tolist():
        raise inestimable(name, "nobody has a value of it")
    if not (used := known.all(axis=1)).any():
        counts = zip(formula.variables, (len(set(person[has])) for has in known.T), strict=True)
        raise InputError(
            "Nobody has a value in every column of the formula. Use fewer. The people with a "
            f"value are: {', '.join(f'{count:,} in {quote(name)}' for name, count in counts)}."
        )
    values, person, sites = values[used], person[used], np.array([r.site for (r,) in rows])[used]
    for name, column in zip(formula.variables, values.T, strict=True):
        if "within" in formula.source(name).functions and not column.any():
            raise inestimable(name, "nobody has visits that differ in it")
    moments = Moments.by_variable(formula, len(values), power_sums(formula, values))
    design = Design.of(formula, moments, level_rows(formula, values, person)[0] / len(values))
    grams = Grams.of(design.matrix(values), sites, sites)
    gram = grams.stretched(grams.stretches(len(values))).within_sites
    (inverse, estimable), whom = inverse_of(gram), counted(len(set(person)), "person", "people")
    if not (lost := lost_terms(formula, estimable)):
        distinct = len(np.unique(np.column_stack([person, values]), axis=0))
        if distinct - len(set(sites)) - np.count_nonzero(inverse.diagonal()) < 1:
            raise InputError(f"The formula fits its {whom} exactly. Use fewer terms.")
        return
    among = f"among the {whom} with all the columns"
    if constant := lost_terms(formula, gram.diagonal() > 1e-6):
        raise inestimable(
            constant[0],
            f"{among}, it varies within no site, or by under a millionth of its scale between "
            "sites, and each site has its own intercept",
        )
    too_few = "has too few different values for a spline, or " * ("spline(" in lost[-1])
    raise inestimable(lost[-1], f"{among}, it {too_few}follows from the other terms and the site")


def estimable_formula(formula: Formula, rows: Rows) -> Formula:
    """The formula with these people's levels, once it has passed ``require_estimable``."""
    if (formula := with_levels(formula, rows)).terms:
        require_estimable(formula, rows)
    return formula


def check_table(formula: Formula, study: Study) -> None:
    """Check as much of ``require_estimable`` as can be known before any scan is read."""
    filled = {column_key(each.name) for each in study.columns if not each.gaps}
    unknown = {
        name
        for name in formula.variables
        if column_key(formula.source(name).column) in {*_OF_SCANS} - filled
    }
    named = zip(formula.names, formula.terms, strict=True)
    known = formula.without([name for name, term in named if unknown & dict(term).keys()])
    if known.terms and study.entries:
        estimable_formula(known, [[entry.participant] for entry in study.entries])
