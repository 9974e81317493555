"""A formula's text as sums of products of columns. It is read word by word, and never run."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple, NoReturn, Self, TypeAlias, get_args

from pydantic import Field, model_validator

from feddose.core.errors import InputError
from feddose.core.message import Message
from feddose.core.options import Word
from feddose.core.wording import quote
from feddose.study.cells import column_key, number, tidy

#: Variables, each with its power. A variable is a column of the table, or one ``Derived`` from it.
Term: TypeAlias = tuple[tuple[str, int], ...]
Function: TypeAlias = Literal["log", "within", "between", "spline"]

MOST_COLUMNS = 40
MOST_POWER = 4
LEAST_KNOTS, MOST_KNOTS = 3, 10
_LONGEST, _DEEPEST = 2000, 10
_WORD = re.compile(r"""\s*(?:([\w.]+)|[`"'\u2018\u201c](.+?)[`"'\u2019\u201d]|(\*\*|\S))""")
_GRAMMAR = (
    "Join columns with + (both), : (their product) or * (both, and their product), as in "
    '"diagnosis*sex + age + age^2". Put a name that has spaces or signs in `backticks`.'
)


_FUNCTIONS = "Use log(), spline(), within(), between() or C(), or add a column of its values."
#: A function applies only to those of a lower rank.
_RANKS = {"log": 0, "within": 1, "between": 1, "spline": 2}
Knots: TypeAlias = Annotated[tuple[float, ...], Field(max_length=MOST_KNOTS)]


def are_knots(values: tuple[float, ...]) -> bool:
    return LEAST_KNOTS <= len(values) <= MOST_KNOTS and all(a < b for a, b in pairwise(values))


class Derived(Message):
    """A column under some functions, the innermost first."""

    column: Word
    functions: tuple[Function, ...] = ()
    #: Of a spline, where the formula states them.
    knots: Knots = ()

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if not all(_RANKS[a] < _RANKS[b] for a, b in pairwise(self.functions)):
            raise ValueError("its functions nest only as in spline(within(log(x)))")
        if self.knots and not (self.is_spline and are_knots(self.knots)):
            raise ValueError("a spline's knots must rise")
        return self

    def under(self, function: Function, knots: tuple[float, ...] = ()) -> "Derived":
        return Derived(column=self.column, functions=(*self.functions, function), knots=knots)

    @property
    def name(self) -> str:
        opened = "".join(f"{function}(" for function in reversed(self.functions))
        return opened + self.column + ")" * len(self.functions)

    @property
    def is_spline(self) -> bool:
        return "spline" in self.functions

    @property
    def is_split(self) -> bool:
        """Whether it is a person's changes in the column, or their mean."""
        return "within" in self.functions or "between" in self.functions


class Parsed(NamedTuple):
    #: In the order in which they were written.
    terms: list[Term]
    #: The columns that ``C()`` makes factors.
    factors: list[str]
    derived: dict[str, Derived]


@dataclass(frozen=True)
class _Word:
    text: str
    is_name: bool


def _distinct(terms: list[Term]) -> list[Term]:
    first: dict[frozenset[tuple[str, int]], Term] = {}
    for term in terms:
        first.setdefault(frozenset(term), term)
    if len(first) > MOST_COLUMNS:
        raise InputError(f"The formula has more than the limit of {MOST_COLUMNS} terms.")
    return list(first.values())


class _Parser:
    """A recursive descent: a sum of crossings (*) of products (:) of atoms."""

    def __init__(self, text: str) -> None:
        tokens = _WORD.findall(text.removeprefix("~"))[::-1]
        self.text = text
        self.words = [_Word(bare or quoted or sign, not sign) for bare, quoted, sign in tokens]
        self.spellings: dict[str, str] = {}
        #: The columns that stand inside ``C()``, and those that stand anywhere else.
        self.factors, self.others = list[str](), set[str]()
        self.derived: dict[str, Derived] = {}
        if _Word("|", False) in self.words:
            self.refuse(
                "has a bar, and random effects are not fitted",
                "Each site has its own intercept already, and errors are clustered by person. "
                'For relatives, name their column as family = "..." under [columns].',
            )

    def refuse(self, fault: str, advice: str = _GRAMMAR) -> NoReturn:
        raise InputError(f"The formula {quote(self.text)} {fault}. {advice}")

    def unexpected(self) -> NoReturn:
        if not self.words:
            self.refuse("ends too soon")
        if (text := self.words[-1].text) == "~":
            self.refuse("has a left side", "The scans are the response: give what follows the ~.")
        self.refuse(f"has {quote(text)} where it cannot stand")

    def takes(self, *signs: str) -> bool:
        """Whether one of these signs comes next, in which case it is consumed."""
        if is_next := bool(self.words) and self.words[-1] in [_Word(each, False) for each in signs]:
            self.words.pop()
        return is_next

    def close(self) -> None:
        if not self.takes(")"):
            self.unexpected()

    def sum(self, depth: int) -> list[Term]:
        if depth > _DEEPEST:
            self.refuse(f"nests brackets past the limit of {_DEEPEST}")
        terms = self.crossing(depth)
        while self.takes("+"):
            terms = _distinct(terms + self.crossing(depth))
        return terms

    def crossing(self, depth: int) -> list[Term]:
        terms = self.product(depth)
        while self.takes("*", "\N{MULTIPLICATION SIGN}"):
            others = self.product(depth)
            terms = _distinct(terms + others + self.times(terms, others))
        return terms

    def product(self, depth: int) -> list[Term]:
        terms = self.atom(depth)
        while self.takes(":"):
            terms = self.times(terms, self.atom(depth))
        return terms

    def times(self, terms: list[Term], others: list[Term]) -> list[Term]:
        products = [tuple(dict.fromkeys(one + other)) for one in terms for other in others]
        if any(len(dict(term)) < len(term) for term in products):
            self.refuse("multiplies a column by its own power", "Write the power that you mean.")
        return _distinct(products)

    def name(self) -> str:
        if not (self.words and self.words[-1].is_name):
            self.unexpected()
        name = tidy(self.words.pop().text)
        if name in ("0", "1") or column_key(name) == "site":
            self.refuse(
                f"has {quote(name)}, which cannot be estimated",
                "Each site has its own intercept already, so leave it out.",
            )
        return name

    def column(self, name: str) -> str:
        """A column's name, in the spelling that the formula first used."""
        return self.spellings.setdefault(name.casefold(), name)

    def power(self, variable: Derived) -> list[Term]:
        name, powers = variable.name, {str(power): power for power in range(1, MOST_POWER + 1)}
        if variable.functions and self.derived.setdefault(name, variable) != variable:
            self.refuse(f"gives {quote(name)} two sets of knots", "Write the same each time.")
        if not self.takes("^", "**"):
            return [((name, 1),)]
        if not self.words or self.words[-1].text not in powers:
            self.refuse(f"has a power that is not a whole number from 1 to {MOST_POWER}")
        return [((name, powers[self.words.pop().text]),)]

    def variable(self, name: str, rank: int = len(_RANKS)) -> Derived:
        """The column that ``name`` is, or the call that it begins, of a function under ``rank``."""
        if not self.takes("("):
            self.others.add(column := self.column(name))
            return Derived(column=column)
        if (function := next((f for f in get_args(Function) if f == name.lower()), None)) is None:
            self.refuse(f"calls {quote(name)}", f"No function is run as code. {_FUNCTIONS}")
        if _RANKS[function] >= rank:
            self.refuse(f"nests {function}() wrongly", "Nest as in spline(within(log(x))).")
        inner = self.variable(self.name(), _RANKS[function])
        variable = inner.under(function, self.knots() if function == "spline" else ())
        self.close()
        return variable

    def knots(self) -> tuple[float, ...]:
        knots = []
        while self.takes(","):
            sign = -1 if self.takes("-") else 1
            value = number(self.words.pop().text) if self.words else None
            knots.append(math.nan if value is None else sign * value)
        if knots and not are_knots(tuple(knots)):
            self.refuse(
                "has a spline with unusable knots",
                f"Write spline(age), or list {LEAST_KNOTS} to {MOST_KNOTS} rising knots, as in "
                "spline(age, 8, 15, 30, 60).",
            )
        return tuple(knots)

    def atom(self, depth: int) -> list[Term]:
        if self.takes("("):
            terms = self.sum(depth + 1)
        elif (name := self.name()) == "I" and self.takes("("):
            terms = self.power(self.variable(self.name()))
        elif name in ("C", "factor", "as.factor") and self.takes("("):
            self.factors.append(self.column(self.name()))
            terms = [((self.factors[-1], 1),)]
        else:
            return self.power(self.variable(name))
        self.close()
        return terms


def parse(text: str) -> Parsed:
    if len(text) > _LONGEST:
        raise InputError(f"The formula is past the limit of {_LONGEST:,} characters.")
    parser = _Parser(tidy(text).replace("\N{SUPERSCRIPT TWO}", "^2"))
    terms = parser.sum(0)
    if parser.words:
        parser.unexpected()
    for name in parser.others.intersection(parser.factors):
        parser.refuse(
            f"has {quote(name)} both inside and outside C()",
            "A column is a factor or a number throughout. Write C() each time, or copy the column.",
        )
    return Parsed(terms, parser.factors, parser.derived)
