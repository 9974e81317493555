"""A formula as a plan holds it, and the design matrix that it makes of people."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Annotated, Self, TypeAlias

import numpy as np
from pydantic import Field, ValidationError, model_validator

from feddose.cohort.people import People
from feddose.core.errors import InputError
from feddose.core.message import Array, Message
from feddose.core.options import Word
from feddose.core.wording import quote, some
from feddose.stats.syntax import MOST_COLUMNS, MOST_POWER, Term, parse
from feddose.study.cells import code, column_key, number
from feddose.study.records import Participant
from feddose.study.spec.settings import MOST_GROUPS
from feddose.study.tables.columns import Column

#: The rows of each person's scans.
Rows: TypeAlias = Sequence[Sequence[Participant]]
#: The levels of the standard factors. The first is the reference.
STANDARD_LEVELS = {"diagnosis": ("control", "case"), "sex": ("M", "F")}
#: The most columns of the table that one term multiplies.
MOST_PARTS = 5
_Power = Annotated[int, Field(ge=1, le=MOST_POWER)]
_Term = Annotated[tuple[tuple[Word, _Power], ...], Field(min_length=1, max_length=MOST_PARTS)]


def rows_of(people: People) -> Rows:
    """The rows of the participants table that belong to each person's scans."""
    return [(each.participant, *each.later_runs) for each in people.members]


def _is_diagnosis(rows: Rows, name: str) -> bool:
    """Whether a name, standard or the table's heading, means the study's cases and controls."""
    if all(first.label is None for first, *_ in rows):
        return False
    return column_key(name) == "diagnosis" or Column.of(rows, name).meaning.name == "diagnosis"


@dataclass(frozen=True)
class Test:
    """One column of the design, or all those of a term that has several."""

    name: str
    columns: slice

    @property
    def size(self) -> int:
        return int(self.columns.stop - self.columns.start)


class Formula(Message):
    """Sums of products of columns. A column with ``levels`` is a factor, and any other a number."""

    terms: Annotated[tuple[_Term, ...], Field(max_length=MOST_COLUMNS)]
    #: The first is the reference. A factor has none until ``with_levels`` finds them.
    levels: dict[Word, Annotated[tuple[Word, ...], Field(max_length=MOST_GROUPS)]] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        for name, levels in self.levels.items():
            if name not in self.variables:
                raise ValueError(f"it gives levels for {quote(name)}, which is not in the formula")
            if len(levels) == 1 or len(set(map(code, levels))) < len(levels):
                raise ValueError(f"the factor {quote(name)} needs two or more different levels")
        for name, power in (each for term in self.terms for each in term):
            if power > 1 and name in self.levels:
                raise ValueError(f"{quote(name)} is a factor, which has no power")
        if (width := sum(map(self._width, self.terms))) > MOST_COLUMNS:
            raise ValueError(f"it has {width:,} columns, past the limit of {MOST_COLUMNS}")
        return self

    @classmethod
    def of(cls, terms: Sequence[Term], levels: Mapping[str, Sequence[str]]) -> "Formula":
        try:
            return cls.model_validate({"terms": terms, "levels": levels})
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"The formula cannot be used: {reason}.") from None

    @classmethod
    def parse(cls, text: str, levels: Mapping[str, Sequence[str]] = {}) -> "Formula":
        terms, factors = parse(text)
        return cls._with_standard_levels(terms, dict.fromkeys(factors, ()), levels)

    @classmethod
    def adding(cls, columns: Sequence[str], levels: Mapping[str, Sequence[str]] = {}) -> "Formula":
        """The formula that has each of ``columns`` as a term. There may be none."""
        terms = [((name, 1),) for name in dict.fromkeys(columns)]
        return cls._with_standard_levels(terms, {}, levels)

    @classmethod
    def _with_standard_levels(
        cls,
        terms: Sequence[Term],
        factors: Mapping[str, Sequence[str]],
        levels: Mapping[str, Sequence[str]],
    ) -> "Formula":
        names = {column_key(name): name for term in terms for name, _ in term}
        listed = {names.get(column_key(name), name): given for name, given in levels.items()}
        standard = {names[key]: given for key, given in STANDARD_LEVELS.items() if key in names}
        for name, always in standard.items():
            if tuple(listed.get(name, always)) != always:
                raise InputError(f"The levels of {name} are always {some(always)}. List none.")
        return cls.of(terms, {**factors, **listed, **standard})

    def with_levels(self, rows: Rows) -> "Formula":
        """The formula with each factor's levels, as these people have them."""
        levels = dict(self.levels)
        for name in (name for name in self.variables if not levels.get(name)):
            column = Column.of(rows, name)
            meaning, present = column.meaning, column.levels()
            if _is_diagnosis(rows, name) or meaning.name == "sex":
                levels[name] = STANDARD_LEVELS[meaning.name]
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
            elif (coded := tuple(map(code, present))) in (("0", "1"), ("1", "2")):
                levels[name] = coded
        return self.of(self.terms, levels)

    def without(self, names: Sequence[str]) -> "Formula":
        """The formula less the terms of these names."""
        terms = [term for term in self.terms if _name(term) not in names]
        named = {name for term in terms for name, _ in term}
        return self.of(
            terms, {name: levels for name, levels in self.levels.items() if name in named}
        )

    def __str__(self) -> str:
        return " + ".join(self.names)

    @property
    def names(self) -> list[str]:
        return [*map(_name, self.terms)]

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.terms for name, _ in term))

    @property
    def names_diagnosis(self) -> bool:
        return "diagnosis" in map(column_key, self.variables)

    def _width(self, term: Term) -> int:
        return math.prod(max(len(self.levels.get(name, ())) - 1, 1) for name, _ in term)

    @property
    def parts(self) -> list[tuple[str, str | None]]:
        """What the columns are products of: each number, and each level but a factor's first."""
        return [
            (name, level)
            for name in self.variables
            for level in self.levels.get(name, ())[1:] or (None,)
        ]

    def _columns_of(self, term: Term) -> Iterator[tuple[tuple[int, int], ...]]:
        """A term's columns, each as its parts' places and powers."""
        choices = [
            [(at, power) for at, (of, _) in enumerate(self.parts) if of == name]
            for name, power in term
        ]
        return product(*choices)

    @property
    def columns(self) -> list[tuple[tuple[int, int], ...]]:
        """The design's P columns, each as its parts' places and powers."""
        return [column for term in self.terms for column in self._columns_of(term)]

    @property
    def spans(self) -> list[slice]:
        """The places of each term's columns in the design."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(map(self._width, self.terms))])]

    @property
    def tests(self) -> list[Test]:
        """Each term's joint test, if it has several columns, and then the test of each column."""
        parts, columns, tests = self.parts, self.columns, list[Test]()
        labels = [n if len(self.levels.get(n, ())) < 3 else f"{n}[{level}]" for n, level in parts]
        for term, span in zip(self.terms, self.spans, strict=True):
            tests += [Test(_name(term), span)] * (span.stop - span.start > 1)
            for at in range(span.start, span.stop):
                name = _name(tuple((labels[part], power) for part, power in columns[at]))
                tests.append(Test(name, slice(at, at + 1)))
        return tests

    def tests_of(self, terms: Sequence[str] | None) -> list[Test]:
        """The tests of the terms that have these names. ``None`` stands for all."""
        if terms is None:
            return self.tests
        spans = [span for name, span in zip(self.names, self.spans, strict=True) if name in terms]
        return [t for t in self.tests if any(s.start <= t.columns.start < s.stop for s in spans)]

    @property
    def lower_names(self) -> list[str]:
        """The names of the terms that divide one of the formula's, and are not among them."""
        have, lacking = {frozenset(term) for term in self.terms}, {}
        for term in self.terms:
            for powers in product(*(range(power + 1) for _, power in term)):
                lower = tuple(
                    (n, power) for (n, _), power in zip(term, powers, strict=True) if power
                )
                if lower and frozenset(lower) not in have:
                    lacking[frozenset(lower)] = lower
        return [*map(_name, lacking.values())]

    def values(self, rows: Rows) -> Array:
        """People's values (people x variables): numbers, places among levels, or NaN if missing."""
        values = np.empty((len(rows), len(self.variables)))
        for column, name in zip(values.T, self.variables, strict=True):
            levels = self.levels.get(name)
            if levels == STANDARD_LEVELS["diagnosis"] and _is_diagnosis(rows, name):
                column[:] = [first.label for first, *_ in rows]
            elif rows and column_key(name) == "diagnosis":
                raise InputError(
                    "The formula has the diagnosis. Say in the study file which codes mean a case "
                    "and which a control, as case = [...] and control = [...] under [diagnosis]. "
                    f"The table has {some(Column.of(rows, name).levels()) or 'no value'}."
                )
            elif levels:
                places = Column.of(rows, name).places(levels)
                column[:] = np.where(places < 0, np.nan, places)
            else:
                column[:] = Column.of(rows, name).numbers()
        return values

    def expanded(self, values: Array) -> Array:
        """The parts (people x parts) of these ``values``, a level being one or zero."""
        parts = np.empty((len(values), len(self.parts)))
        for part, (name, level) in zip(parts.T, self.parts, strict=True):
            given = values[:, self.variables.index(name)]
            part[:] = given if level is None else given == self.levels[name].index(level)
            part[np.isnan(given)] = np.nan
        return parts

    def multiplied(self, parts: Array, terms: Sequence[Term]) -> Array:
        """The columns of ``terms`` (people x columns), as products of these parts."""
        columns = [column for term in terms for column in self._columns_of(term)]
        matrix = np.ones((len(parts), len(columns)))
        for values, column in zip(matrix.T, columns, strict=True):
            for at, power in column:
                values *= parts[:, at] ** power
        return matrix


def _name(term: Term) -> str:
    return ":".join(name if power == 1 else f"{name}^{power}" for name, power in term)


def _refuse_mistyped_numbers(name: str, levels: Sequence[str]) -> None:
    words = [level for level in levels if number(level) is None]
    if words and len(levels) - len(words) > max(len(words), 2):
        raise InputError(
            f"The column {quote(name)} holds numbers, and also {some(words)}. Correct those, or "
            "list them under [gaps]. If it is a factor, put C() around its name in the formula."
        )


def inestimable(name: str, reason: str) -> InputError:
    return InputError(
        f"The term {quote(name)} cannot be estimated: {reason}. Take it out of the formula."
    )


class Design(Message):
    """A formula, with each part centred on its mean over all the sites.

    A term's estimate is so the people's average. Numbers are also scaled, which ``units`` undoes.
    """

    formula: Formula
    centres: tuple[float, ...]
    scales: tuple[Annotated[float, Field(gt=0)], ...]

    @model_validator(mode="after")
    def _one_for_each_part(self) -> Self:
        if not len(self.centres) == len(self.scales) == len(self.formula.parts):
            raise ValueError("each part needs a centre and a scale")
        return self

    @classmethod
    def of(cls, formula: Formula, people: float, sums: Array, squares: Array) -> "Design":
        """The design for ``people`` whose parts have these sums, and sums of squares."""
        centres = sums / people
        variances = (squares - people * centres**2) / max(people - 1, 1)
        numbers = np.array([level is None for _, level in formula.parts], dtype=bool)
        scales = np.sqrt(np.where(numbers & (variances > 1e-13 * centres**2), variances, 1))
        return cls(formula=formula, centres=centres.tolist(), scales=scales.tolist())

    def matrix(self, values: Array) -> Array:
        """X (people x P) from ``Formula.values``, with NaN where somebody lacks a part."""
        parts = (self.formula.expanded(values) - self.centres) / self.scales
        return self.formula.multiplied(parts, self.formula.terms)

    @property
    def units(self) -> Array:
        """What each column's estimate is divided by, to be in the table's own units."""
        units: Array = self.formula.multiplied(np.array([self.scales]), self.formula.terms)[0]
        return units
