"""Numbers as people write them: in groups of digits, with either decimal mark, and with a unit.

Only a number such as ``1,250`` or ``1.250`` cannot be read by itself. Its column decides.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Literal, TypeAlias

from feddose.study.cells import narrow, number

Mark: TypeAlias = Literal[".", ","]

_OTHER: dict[Mark, Mark] = {".": ",", ",": "."}
#: The decimal mark that goes with a separator of cells.
_USUAL: dict[str, Mark] = {",": ".", ";": ","}
_BLANKS = " '\u2019\u202f\u2009"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+\u2212]?)(?P<before>[$€£¥]?) ?(?P<late_sign>-?)"
    rf"(?P<digits>\d(?:[\d.,{_BLANKS}]*\d)?)\s?(?P<after>\D*)",
    re.ASCII,
)
#: In threes, or in India's way.
_GROUPED = re.compile(
    rf"[+-]?(?:[1-9]\d{{0,2}}(?P<group>[.,{_BLANKS}])\d{{3}}(?:(?P=group)\d{{3}})*"
    r"|[1-9]\d?(?:,\d\d)+,\d{3})(?:(?!(?P=group))(?P<mark>[.,])(?P<decimals>\d+))?"
)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL = re.compile(r"[+-]?\d+([.,])\d+")
#: Whole numbers that say nothing of the size of a column's values.
_NO_SIZE = re.compile(r"-\d+|0|(\d)\1+[6-9]?")
#: The units that make a column numbers though nothing declares them.
_PLAIN_UNITS = re.compile(
    r"[$€£¥%]|[mkµu]?g|[cm]m[²³]?|ml|ms|sec|min|kg/m²|mg/(d|day|kg|dl|l)|mmhg|bpm|lbs?"
    r"|(year|month|week|day|hour|minute|second)s?|yrs?|eur|usd|gbp|chf",
    re.IGNORECASE,
)


def split_unit(cell: str) -> tuple[str, str]:
    """Return the number in a cell as it is written, and its unit. Other text is all unit."""
    amount = _AMOUNT.fullmatch(narrow(cell)) if len(cell) < 100 else None
    if not amount or (amount["before"] and amount["after"]):
        return "", cell
    sign = (amount["sign"] or amount["late_sign"]).replace("\N{MINUS SIGN}", "-")
    return sign + amount["digits"], amount["before"] or amount["after"].strip()


def shared_unit(texts: Iterable[str]) -> str | None:
    """Return a usual unit, such as mg or %, if all texts are numbers and no other is typed."""
    units = {split_unit(text)[1].casefold() for text in texts if number(text) is None} - {""}
    return unit if len(units) == 1 and _PLAIN_UNITS.fullmatch(unit := units.pop()) else None


def decimal_marks(numerals: Iterable[str]) -> set[Mark]:
    """Return the marks that stand before decimals in numbers that can be read by themselves."""
    written = (each for each in numerals if not _EITHER.fullmatch(each))
    matches = ((_GROUPED.fullmatch(each), _DECIMAL.fullmatch(each)) for each in written)
    marks = {grouped["mark"] if grouped else plain and plain[1] for grouped, plain in matches}
    return {mark for mark in _OTHER if mark in marks}


def needs_mark(numeral: str) -> bool:
    """Return whether a number's one mark may stand before thousands or before decimals."""
    return bool(_EITHER.fullmatch(numeral))


def ungrouped(numeral: str, decimal: Mark | None) -> str | None:
    """Return a number without its groups, or ``None`` if its ``decimal`` mark is in doubt."""
    if _EITHER.fullmatch(numeral) and decimal in (None, numeral[-4]):
        return decimal and numeral
    if not (grouped := _GROUPED.fullmatch(numeral)):
        return numeral
    whole = re.sub(r"[^\d-]", "", numeral[: grouped.start("mark")] if grouped["mark"] else numeral)
    return f"{whole}.{grouped['decimals']}" if grouped["mark"] else whole


def mark_by_separator(mark: Mark, separator: str) -> Mark | None:
    """Return the decimal mark of a number with one ``mark``, by the file's separator alone."""
    return _USUAL.get(separator) or (mark if mark == "." else None)


@dataclass(frozen=True)
class Numerals:
    """A column's different numbers as they are written.

    ``separator`` is the file's, or empty for a workbook, and ``in_table`` are the decimal marks
    that all its columns show.
    """

    written: Collection[str]
    separator: str
    in_table: Collection[Mark]

    @cached_property
    def decimal(self) -> dict[Mark, Mark | None]:
        """The decimal mark, or ``None``, of the numbers whose one mark is a point or a comma."""
        return {mark: self._decimal_mark(mark) for mark in _OTHER}

    def _decimal_mark(self, mark: Mark) -> Mark | None:
        other, shown = _OTHER[mark], decimal_marks(self.written)
        either = [each for each in self.written if _EITHER.fullmatch(each) and each[-4] == mark]
        clear = [each for each in self.written if not _EITHER.fullmatch(each)]
        groups = {m["group"] or "," for m in map(_GROUPED.fullmatch, clear) if m}
        if mark in groups:
            return None if mark in shown else other
        if not either or groups or mark in shown:
            return mark
        # A workbook holds its numbers with a point, as does a file whose cells commas separate.
        if mark == "." and self.separator in ("", ",") and not shown:
            return mark
        sizes = [abs(number(each) or 0) for each in clear if not _NO_SIZE.fullmatch(each)]
        small = [abs(number(each) or 0) for each in either]
        if shown and sizes and max(sizes) < 100:
            return mark if max(small) < 3 * max(sizes) else None  # Two people typed the column.
        # Whoever writes 500 without decimals does not write one and a half as 1,500.
        rounded = bool(clear) and 2 * sum(each[-1] == "0" for each in either) > len(either)
        large = bool(sizes) and max(sizes) >= max(100, 10 * median(small))
        signs = bool(shown) + rounded + large
        if signs > (mark == "." and set(self.in_table) != {","}):
            return other
        return None if signs else self._by_convention(mark)

    def _by_convention(self, mark: Mark) -> Mark | None:
        usual, shown = _USUAL.get(self.separator), set(self.in_table)
        if shown == {mark} or (mark == "." and mark in shown):
            return mark
        if not shown:
            return None if (mark, usual) == (".", ",") else mark_by_separator(mark, self.separator)
        return usual if shown == {usual} else None
