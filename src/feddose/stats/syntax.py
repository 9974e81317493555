"""A formula's text as sums of products of columns. It is read word by word, and never run."""

import re
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from feddose.core.errors import InputError
from feddose.core.wording import quote
from feddose.study.cells import column_key, tidy

#: Columns, each with its power.
Term: TypeAlias = tuple[tuple[str, int], ...]

MOST_COLUMNS = 40
MOST_POWER = 4
_LONGEST, _DEEPEST = 2000, 10
_WORD = re.compile(r"""\s*(?:([\w.]+)|[`"'\u2018\u201c](.+?)[`"'\u2019\u201d]|(\*\*|\S))""")
_GRAMMAR = (
    "Join columns with + (both), : (their product) or * (both, and their product), as in "
    '"diagnosis*sex + age + age^2". Put a name that has spaces or signs in `backticks`.'
)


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
        self.text, self.factors = text, list[str]()
        tokens = _WORD.findall(text.removeprefix("~"))
        self.words = [_Word(bare or quoted or sign, not sign) for bare, quoted, sign in tokens][
            ::-1
        ]
        self.spellings: dict[str, str] = {}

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

    def power(self, name: str) -> list[Term]:
        powers = {str(power): power for power in range(1, MOST_POWER + 1)}
        if not self.takes("^", "**"):
            return [((self.column(name), 1),)]
        if not self.words or self.words[-1].text not in powers:
            self.refuse(f"has a power that is not a whole number from 1 to {MOST_POWER}")
        return [((self.column(name), powers[self.words.pop().text]),)]

    def atom(self, depth: int) -> list[Term]:
        if self.takes("("):
            terms = self.sum(depth + 1)
        elif (name := self.name()) and not self.takes("("):
            return self.power(name)
        elif name == "I":
            terms = self.power(self.name())
        elif name in ("C", "factor", "as.factor"):
            self.factors.append(self.column(self.name()))
            terms = [((self.factors[-1], 1),)]
        else:
            self.refuse(f"calls {quote(name)}", "No function is run: add a column of its values.")
        self.close()
        return terms


def parse(text: str) -> tuple[list[Term], list[str]]:
    """The terms, with products after their parts, and the columns that ``C()`` makes factors."""
    if len(text) > _LONGEST:
        raise InputError(f"The formula is past the limit of {_LONGEST:,} characters.")
    parser = _Parser(tidy(text).replace("\N{SUPERSCRIPT TWO}", "^2"))
    terms = parser.sum(0)
    if parser.words:
        parser.unexpected()
    return sorted(terms, key=len), parser.factors
