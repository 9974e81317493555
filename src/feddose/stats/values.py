"""A formula's variables, read from the cells of the participants table."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from feddose.cohort.people import People
from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.core.wording import quote, some
from feddose.stats.formula import STANDARD_LEVELS, Formula, inestimable
from feddose.study.cells import code, column_key, number
from feddose.study.records import Participant
from feddose.study.spec.settings import MOST_GROUPS
from feddose.study.tables.columns import Column

#: For each row of a model, the participants table's rows of the scans that it averages.
Rows: TypeAlias = Sequence[Sequence[Participant]]
#: Numbers that are taken for two levels.
_CODED = ("0", "1"), ("1", "2")


def rows_of(people: People) -> Rows:
    """The rows of the participants table that belong to each member's scans."""
    return [(each.participant, *each.later_runs) for each in people.members]


def persons_of(rows: Rows) -> Array:
    """For each row, a number that it shares with its person's other rows."""
    places: dict[tuple[str, str], int] = {}
    keys = ((first.site, first.participant_id) for first, *_ in rows)
    return np.array([places.setdefault(key, len(places)) for key in keys], dtype=np.intp)


def with_levels(formula: Formula, rows: Rows) -> Formula:
    """The formula with each factor's levels, as these people have them."""
    levels = dict(formula.levels)
    for variable in formula.variables:
        source = formula.source(variable)
        if levels.get(name := source.column) or {"log", "spline"} & {*source.functions}:
            continue
        column = Column.of(rows, name)
        meaning, present = column.meaning, column.levels()
        if meaning.name == "sex":
            levels[name] = STANDARD_LEVELS["sex"]
        elif name in levels or meaning.kind == "factor":
            if name not in levels and not meaning.declared_factor:
                _refuse_mistyped_numbers(name, present)
            if len(present) < 2:
                raise inestimable(name, f"it has only {some(present) or 'missing values'}")
            if len(present) > MOST_GROUPS:
                raise InputError(
                    f"The column {quote(name)} has {len(present):,} different values, such as "
                    f"{some(present, 3)}, and a factor has at most {MOST_GROUPS} levels."
                )
            levels[name] = tuple(present)
        elif _is_bare(formula, name) and (coded := tuple(map(code, present))) in _CODED:
            levels[name] = coded
    return formula.of(formula.terms, levels, formula.derived)


def _is_bare(formula: Formula, column: str) -> bool:
    """Whether a column stands in the formula under no function."""
    return all(source.column != column for source in formula.derived.values())


def _refuse_mistyped_numbers(name: str, levels: Sequence[str]) -> None:
    words = [level for level in levels if number(level) is None]
    if words and len(levels) - len(words) > max(len(words), 2):
        raise InputError(
            f"The column {quote(name)} holds numbers, and also {some(words)}. Correct those, or "
            "list them under [gaps]. If it is a factor, put C() around its name in the formula."
        )


def values_of(formula: Formula, rows: Rows) -> Array:
    """The values (rows x variables): numbers, places among levels, or NaN where missing.

    A spline has the number that it is a curve of. A person's mean is over their complete rows.
    """
    values = np.empty((len(rows), len(formula.variables)))
    sources = [*map(formula.source, formula.variables)]
    for column, source in zip(values.T, sources, strict=True):
        column[:] = _read(rows, source.column, formula.levels.get(source.column, ()))
        if "log" in source.functions:
            if (column <= 0).any():
                raise InputError(
                    f"The column {quote(source.column)} has values of zero or less, which have no "
                    "logarithm. Use it without log(), or list codes for missing under [gaps]."
                )
            column[:] = np.log(column)
    if any(source.is_split for source in sources):
        complete = np.isfinite(values).all(axis=1)
        _, first, person = np.unique(
            persons_of(rows)[complete], return_index=True, return_inverse=True
        )
        for column, source in zip(values.T, sources, strict=True):
            if source.is_split:
                # From the first visit, so that equal values leave changes of exactly zero.
                start = column[complete][first][person]
                changes = column[complete] - start
                mean = (np.bincount(person, changes) / np.bincount(person))[person]
                column[complete] = changes - mean if "within" in source.functions else start + mean
    return values


def _read(rows: Rows, name: str, levels: Sequence[str]) -> Array:
    if levels == STANDARD_LEVELS["diagnosis"] and rows:
        labels = np.array([first.label for first, *_ in rows], dtype=np.float64)
        is_named = column_key(name) == "diagnosis"
        if np.isfinite(labels).any():
            if is_named or Column.of(rows, name).meaning.name == "diagnosis":
                return labels
        elif is_named and {*map(code, held := Column.of(rows, name).levels())} - {*levels}:
            raise InputError(
                "The formula has the diagnosis. Say in the study file which codes mean a case "
                "and which a control, as case = [...] and control = [...] under [diagnosis]. "
                f"The table has {some(held)}. To compare those, write C({name})."
            )
    if not levels:
        return Column.of(rows, name).numbers()
    places = Column.of(rows, name).places(levels)
    return np.where(places < 0, np.nan, places)


def changing_people(values: Array, person: Array) -> Array:
    """How many people's rows differ in each variable. ``person`` is as ``persons_of`` gives it."""
    lowest, highest = np.full((2, person.max(initial=-1) + 1, values.shape[1]), np.nan)
    np.fmin.at(lowest, person, values)
    np.fmax.at(highest, person, values)
    return np.asarray((highest > lowest).sum(axis=0))
