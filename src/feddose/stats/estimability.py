"""Which terms of a formula can be estimated, and what to say of those that cannot."""

from collections import defaultdict

import numpy as np

from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.core.wording import counted, quote
from feddose.stats.formula import Design, Formula, Rows, inestimable
from feddose.stats.least_squares import Products, products_of, solve
from feddose.study.cells import column_key
from feddose.study.load import Study

#: A scan's sidecars may fill these in, so the table alone does not show who has them.
_OF_SCANS = ("meanfd", "echotime", "flipangle", "fieldstrength")


def lost_terms(formula: Formula, estimable: Array) -> list[str]:
    """The names of the terms of which no column is ``estimable`` (P)."""
    terms = zip(formula.names, formula.spans, strict=True)
    return [name for name, span in terms if not estimable[span].any()]


def require_estimable(formula: Formula, rows: Rows) -> None:
    """On one machine: refuse a formula that these people's cells cannot fit, and say why."""
    values = formula.values(rows)
    known = np.isfinite(values)
    for name in np.array(formula.variables)[~known.any(axis=0)].tolist():
        raise inestimable(name, "nobody has a value of it")
    if not (used := known.all(axis=1)).any():
        counts = zip(formula.variables, known.sum(axis=0), strict=True)
        raise InputError(
            "Nobody has a value in every column of the formula. Use fewer. The people with a "
            f"value are: {', '.join(f'{count:,} in {quote(name)}' for name, count in counts)}."
        )
    sites, parts = (
        np.array([first.site for first, *_ in rows])[used],
        formula.expanded(values[used]),
    )
    design = Design.of(formula, len(parts), parts.sum(axis=0), np.square(parts).sum(axis=0))
    x = design.matrix(values[used])
    by_site = [products_of([(part, part[:, :1])]) for part in (x[sites == s] for s in set(sites))]
    total = Products(
        **{k: sum(getattr(part, k) for part in by_site) for k in Products.model_fields}
    )
    solution, whom = solve(total), counted(len(x), "person", "people")
    if not (lost := lost_terms(formula, solution.estimable[:, 0])):
        if solution.df[0] < 1:
            raise InputError(f"The formula fits its {whom} exactly. Use fewer terms.")
        return
    constant = lost_terms(formula, total.gram.diagonal()[0] > 1e-6)
    if constant:
        raise inestimable(
            constant[0],
            f"among the {whom} with all the columns, it varies within no site, and each site has "
            "its own intercept",
        )
    raise inestimable(
        lost[-1],
        f"among the {whom} with all the columns, it follows from the other terms and the site",
    )


def estimable_formula(formula: Formula, rows: Rows) -> Formula:
    """The formula with these people's levels, once it has passed ``require_estimable``."""
    if (formula := formula.with_levels(rows)).terms:
        require_estimable(formula, rows)
    return formula


def check_table(formula: Formula, study: Study) -> None:
    """Check as much of ``require_estimable`` as can be known before any scan is read."""
    by_person = defaultdict(list)
    for entry in study.entries:
        by_person[entry.participant.site, entry.participant.participant_id].append(
            entry.participant
        )
    filled = {column_key(each.name) for each in study.columns if not each.gaps}
    unknown = {name for name in formula.variables if column_key(name) in {*_OF_SCANS} - filled}
    named = zip(formula.names, formula.terms, strict=True)
    known = formula.without([name for name, term in named if unknown & dict(term).keys()])
    if known.terms and (rows := list(by_person.values())):
        estimable_formula(known, rows)
