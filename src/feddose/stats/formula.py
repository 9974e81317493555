"""A formula as a plan holds it: its terms, the design's columns that they make, and their tests."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Annotated, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from feddose.core.errors import InputError
from feddose.core.message import Message
from feddose.core.options import Word
from feddose.core.wording import quote, some
from feddose.stats.syntax import (
    MOST_COLUMNS,
    MOST_POWER,
    Derived,
    Function,
    Knots,
    Parsed,
    Term,
    are_knots,
    parse,
)
from feddose.study.cells import code, column_key
from feddose.study.spec.settings import MOST_GROUPS

#: The levels of the standard factors. The first is the reference.
STANDARD_LEVELS: Mapping[str, tuple[str, ...]] = {
    "diagnosis": ("control", "case"),
    "sex": ("M", "F"),
}
#: The most variables that one term multiplies.
MOST_PARTS = 5
#: Of a spline that states none.
USUAL_KNOTS = 4
_Power = Annotated[int, Field(ge=1, le=MOST_POWER)]
_Term = Annotated[tuple[tuple[Word, _Power], ...], Field(min_length=1, max_length=MOST_PARTS)]


class Part(NamedTuple):
    """What the design's columns are products of: a number, a factor's level, or a spline's knot."""

    name: str
    level: str | None = None
    #: From one. The part is the curve's height there, above the first knot.
    knot: int = 0


@dataclass(frozen=True)
class Test:
    """One column of the design, or the joint test of a term that has several."""

    name: str
    #: The name of its term.
    term: str
    columns: list[int]
    is_joint: bool = False

    @property
    def size(self) -> int:
        return len(self.columns)


class Formula(Message):
    """Sums of products of variables. One with ``levels`` is a factor, and any other a number."""

    terms: Annotated[tuple[_Term, ...], Field(max_length=MOST_COLUMNS)]
    #: By column. A factor has none until ``with_levels`` finds them.
    levels: dict[Word, Annotated[tuple[Word, ...], Field(max_length=MOST_GROUPS)]] = {}  # noqa: RUF012
    #: The variables that are no plain columns, by their names.
    derived: dict[Word, Derived] = {}  # noqa: RUF012

    # The rest is what a run finds in its first rounds, and so no plan has it.

    #: Whether a variable changes within anybody, so that each visit is a row at every site.
    by_visit: bool = False
    #: The reference of each factor whose first level is too rare to be it.
    references: dict[Word, Word] = {}  # noqa: RUF012
    #: Of each spline that states none.
    knots: dict[Word, Knots] = {}  # noqa: RUF012
    #: The design's columns that no joint test takes in, since too little is known of them.
    sparse: Annotated[tuple[int, ...], Field(max_length=MOST_COLUMNS)] = ()

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        for name, levels in self.levels.items():
            if name not in self.table_columns:
                raise ValueError(f"it gives levels for {quote(name)}, which is not in the formula")
            if len(levels) == 1 or len(set(map(code, levels))) < len(levels):
                raise ValueError(f"the factor {quote(name)} needs two or more different levels")
        for name, power in (each for term in self.terms for each in term):
            if power > 1 and (name in self.levels or self.source(name).is_spline):
                raise ValueError(f"{quote(name)} is a factor or a spline, which has no power")
        for name, source in self.derived.items():
            levels = self.levels.get(source.column, ())
            if len(levels) > 2 or (levels and (not source.is_split or len(source.functions) > 1)):
                raise ValueError(f"{name} needs numbers, and {quote(source.column)} is a factor")
        if any(level not in self.levels.get(name, ()) for name, level in self.references.items()):
            raise ValueError("a reference is none of its factor's levels")
        if not all(len(each) == USUAL_KNOTS and are_knots(each) for each in self.knots.values()):
            raise ValueError("a spline's knots must rise")
        if (width := sum(map(self._width, self.terms))) > MOST_COLUMNS:
            raise ValueError(f"it has {width:,} columns, past the limit of {MOST_COLUMNS}")
        return self

    # Making one.

    @classmethod
    def of(
        cls,
        terms: Sequence[Term],
        levels: Mapping[str, Sequence[str]],
        derived: Mapping[str, Derived] = {},
    ) -> "Formula":
        used = {name: derived[name] for term in terms for name, _ in term if name in derived}
        try:
            return cls.model_validate({"terms": terms, "levels": levels, "derived": used})
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"The formula cannot be used: {reason}.") from None

    @classmethod
    def parse(cls, text: str, levels: Mapping[str, Sequence[str]] = {}) -> "Formula":
        """The formula of a text, with products after their parts."""
        return cls.joining([parse(text)], levels)

    @classmethod
    def joining(cls, parts: Sequence[Parsed], levels: Mapping[str, Sequence[str]]) -> "Formula":
        """The formula that has the terms of all these parts, with products after their parts."""
        terms = {frozenset(term): term for part in parts for term in part.terms}.values()
        derived = {name: each for part in parts for name, each in part.derived.items()}
        factors = [name for part in parts for name in part.factors]
        return cls.of(sorted(terms, key=len), {}, derived)._with_stated_levels(levels, factors)

    @classmethod
    def adding(cls, columns: Sequence[str], levels: Mapping[str, Sequence[str]] = {}) -> "Formula":
        """The formula that has each of ``columns`` as a term. There may be none."""
        terms = [((name, 1),) for name in dict.fromkeys(columns)]
        return cls.of(terms, {})._with_stated_levels(levels)

    def _with_stated_levels(
        self, levels: Mapping[str, Sequence[str]], factors: Sequence[str] = ()
    ) -> "Formula":
        """Inside ``C()`` the diagnosis is a column like any other, with its own values."""
        names = {column_key(name): name for name in self.table_columns}
        listed = {names.get(column_key(name), name): given for name, given in levels.items()}
        standard = {
            names[key]: given
            for key, given in STANDARD_LEVELS.items()
            if key in names and (key == "sex" or names[key] not in factors)
        }
        for name, always in standard.items():
            if tuple(listed.get(name, always)) != always:
                raise InputError(
                    f"The levels of {name} are always {some(always)}. List none."
                    + f" For the column's own values, write C({name})." * (always[0] == "control")
                )
        return self.of(self.terms, dict.fromkeys(factors, ()) | listed | standard, self.derived)

    def without(self, names: Sequence[str]) -> "Formula":
        """The formula less the terms of these names."""
        terms = [term for term in self.terms if _name(term) not in names]
        named = {self.source(name).column for term in terms for name, _ in term}
        levels = {name: levels for name, levels in self.levels.items() if name in named}
        return self.of(terms, levels, self.derived)

    def columns_of(self, terms: Sequence[str]) -> list[str]:
        """The ``table_columns`` of the terms of these names."""
        return self.without([name for name in self.names if name not in terms]).table_columns

    def applying(self, variable: str, *functions: Function) -> "Formula":
        """The formula with each of these functions of a variable in its place, in every term."""
        made = {new.name: new for new in map(self.source(variable).under, functions)}
        terms = (
            tuple((new if name == variable else name, power) for name, power in term)
            for term in self.terms
            for new in made
        )
        return self.of(list(dict.fromkeys(terms)), self.levels, self.derived | made)

    @property
    def planned(self) -> "Formula":
        """The formula without what a run has found."""
        return self.of(self.terms, self.levels, self.derived)

    # Its terms and variables.

    def __str__(self) -> str:
        return " + ".join(self.names)

    @property
    def names(self) -> list[str]:
        return [*map(_name, self.terms)]

    def names_of(self, text: str) -> list[str]:
        """The names of the terms that a text means, in its order, however it spells them."""

        def form(term: Term) -> frozenset[tuple[str, int]]:
            return frozenset((column_key(name), power) for name, power in term)

        names, terms = {form(term): _name(term) for term in self.terms}, parse(text).terms
        if lacking := [_name(term) for term in terms if form(term) not in names]:
            raise InputError(f"{quote(lacking[0])} is none of the terms {some(self.names, 40)}.")
        return [names[form(term)] for term in terms]

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.terms for name, _ in term))

    def source(self, variable: str) -> Derived:
        return self.derived.get(variable) or Derived(column=variable)

    @property
    def table_columns(self) -> list[str]:
        """The columns of the participants table from which the variables are made."""
        return list(dict.fromkeys(self.source(name).column for name in self.variables))

    @property
    def names_diagnosis(self) -> bool:
        return "diagnosis" in map(column_key, self.table_columns)

    def reference(self, factor: str) -> str:
        return self.references.get(factor) or self.levels[factor][0]

    def knots_of(self, spline: str) -> tuple[float, ...]:
        """A spline's knots. It has none until the first round, unless it states them."""
        return self.derived[spline].knots or self.knots.get(spline, ())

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

    # The design's columns.

    def _parts_of(self, name: str) -> list[Part]:
        if levels := self.levels.get(name):
            return [Part(name, level) for level in levels if level != self.reference(name)]
        if name in self.derived and self.derived[name].is_spline:
            return [
                Part(name, None, at) for at in range(1, len(self.knots_of(name)) or USUAL_KNOTS)
            ]
        return [Part(name)]

    @property
    def parts(self) -> list[Part]:
        """Each number, each level but a factor's reference, and each knot but a spline's first."""
        return [part for name in self.variables for part in self._parts_of(name)]

    def _width(self, term: Term) -> int:
        return math.prod(len(self._parts_of(name)) for name, _ in term)

    @property
    def columns(self) -> list[tuple[tuple[int, int], ...]]:
        """The design's P columns, each as its parts' places and powers."""
        parts = list(enumerate(self.parts))

        def of_term(term: Term) -> Iterator[tuple[tuple[int, int], ...]]:
            return product(*([(at, n) for at, p in parts if p.name == name] for name, n in term))

        return [column for term in self.terms for column in of_term(term)]

    @property
    def spans(self) -> list[slice]:
        """The places of each term's columns in the design."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(map(self._width, self.terms))])]

    @property
    def tests(self) -> list[Test]:
        """Each term's joint test, if it has several columns, and then the test of each column.

        A spline has only its joint test.
        """
        parts, columns, tests = self.parts, self.columns, list[Test]()
        labels = [
            name if len(self.levels.get(name, ())) < 3 else f"{name}[{level}]"
            for name, level, _ in parts
        ]
        for term, span in zip(self.names, self.spans, strict=True):
            places = list(range(span.start, span.stop))
            if len(places) > 1:
                known = [at for at in places if at not in self.sparse]
                tests.append(Test(term, term, known or places, is_joint=True))
            for at in places:
                if not any(parts[part].knot for part, _ in columns[at]):
                    name = _name(tuple((labels[part], power) for part, power in columns[at]))
                    tests.append(Test(name, term, [at]))
        return tests

    def tests_of(self, terms: Sequence[str] | None) -> list[Test]:
        """The tests of the terms that have these names. ``None`` stands for all."""
        return [test for test in self.tests if terms is None or test.term in terms]

    def level_name(self, factor: str, level: str, groups: Sequence[str]) -> str:
        """A level in the study's own words. ``groups`` name its controls and its cases."""
        levels = self.levels[factor]
        words = dict(zip(STANDARD_LEVELS.values(), [groups, ("male", "female")], strict=True))
        return words.get(levels, levels)[levels.index(level)]

    def contrast(self, test: Test, groups: Sequence[str]) -> str:
        """What a test compares, such as ``SZ - HC``. ``groups`` are as for ``level_name``."""
        parts, columns, said = self.parts, self.columns, []
        for places in zip(*(columns[at] for at in test.columns), strict=True):
            (name, level, knot), power = parts[places[0][0]], places[0][1]
            if level is None:
                said.append(
                    f"{'any curve in' if knot else 'per unit of'} {_name(((name, power),))}"
                )
                continue
            compared = [*dict.fromkeys(str(parts[at].level) for at, _ in places)]
            *others, reference = (
                self.level_name(name, each, groups) for each in [*compared, self.reference(name)]
            )
            said.append(f"{'any of ' * (len(others) > 1)}{', '.join(others)} - {reference}")
        return said[0] if len(said) == 1 else " x ".join(f"({each})" for each in said)


def _name(term: Term) -> str:
    return ":".join(name if power == 1 else f"{name}^{power}" for name, power in term)


def inestimable(name: str, reason: str) -> InputError:
    return InputError(
        f"The term {quote(name)} cannot be estimated: {reason}. Take it out of the formula."
    )
