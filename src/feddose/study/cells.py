"""What a cell of a table means: a missing value, a number in some unit, a code or a name."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from feddose.core.errors import InputError
from feddose.core.wording import quote

MISSING_WORDS = frozenset({"", "n/a", "na", "nan", "#n/a", "n.a.", "null", ".", "-", "--"})
_MISSING_CODES = MISSING_WORDS.union(
    ("-999", "-9999", "no_filename", "<na>"),
    # Excel's errors. SPSS writes the first for a missing value.
    ("#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!"),
    # The lettered missing values of Stata and SAS.
    (f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz_"),
)
#: SPSS holds a missing value as the lowest double, which some exports print.
_LOWEST_DOUBLE = re.compile(r"-1[.,]79769\d*e\+?308")
#: Thousands to some, and three decimals to others.
GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_WHOLE_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,]0*)?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?0?\d{1,2})?", re.ASCII | re.IGNORECASE)

_WIDE = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
_NUMBER_AND_UNIT = re.compile(r"(.*?\d\.?)\+? ?(\D*)")

#: The plausible range of each number, and its standard unit.
NUMBERS = {
    "age": (0.0, 120.0, "years"),
    "iq": (10.0, 250.0, "IQ points"),
    "mean_fd": (0.0, 50.0, "millimetres"),
    "field_strength": (0.01, 25.0, "tesla"),
    "echo_time": (0.0001, 1.0, "seconds"),
    "flip_angle": (1.0, 180.0, "degrees"),
    "tr": (1e-6, 1e6, "seconds"),
}


def tidy(text: str) -> str:
    """Remove the padding and the invisible characters that typing and pasting leave."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", text))
        text = text.replace("\xa0", " ")
    return text.strip()


def narrow(text: str) -> str:
    """Return a text with plain letters and digits for the wide ones of East Asian keyboards."""
    return text if text.isascii() else text.translate(_WIDE)


def code(text: str) -> str:
    """Return a form in which ``ASD`` equals ``asd``, and ``1`` equals ``01`` and ``1.0``."""
    folded = " ".join(tidy(text).casefold().split())
    whole = _WHOLE_NUMBER.fullmatch(folded[:100])
    return whole[1] + whole[2] if whole and len(folded) <= 100 else folded


def is_missing(text: str) -> bool:
    """Return whether a cell is one of the usual marks of a missing value."""
    form = code(text)
    return form in _MISSING_CODES or bool(_LOWEST_DOUBLE.fullmatch(form))


def column_key(name: str) -> str:
    """Return a form in which ``Participant ID`` equals ``participant_id``."""
    return re.sub(r"[\W_]+", "", name.casefold())


def number(text: str) -> float | None:
    """Return the number in ``text``, with a decimal point or comma, or else ``None``."""
    plain = text.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    return float(plain) if len(plain) < 100 and _NUMBER.fullmatch(plain) else None


@lru_cache(2**16)
def value_key(text: str) -> str:
    """Return a form like ``code``'s, in which ``0.50`` also equals ``0,5``."""
    form = code(text)
    value = None if form.lstrip("-").isdigit() else number(form)
    return form if value is None else code(repr(value))


def usual_spellings(names: Iterable[str], form: Callable[[str], str] = code) -> dict[str, str]:
    """Map each name to the commonest of those that have its ``form``."""
    counts = Counter(names)
    usual: dict[str, str] = {}
    return {
        name: usual.setdefault(form(name), name)
        for name in sorted(counts, key=lambda name: (-counts[name], name))
    }


class Unit(NamedTuple):
    """A unit's size in the standard unit, and its other spellings, with spaces between them."""

    size: float
    spellings: str


_TIME = {
    "seconds": Unit(1, "second s sec secs"),
    "milliseconds": Unit(1e-3, "millisecond ms msec"),
}
UNITS = {
    "age": {
        "years": Unit(1, "year y yr yrs"),
        "months": Unit(1 / 12, "month mo mos mth mths"),
        "weeks": Unit(7 / 365.25, "week wk wks"),
        "days": Unit(1 / 365.25, "day"),
    },
    "mean_fd": {
        "millimetres": Unit(1, "millimetre millimeter millimeters mm"),
        "centimetres": Unit(10, "centimetre centimeter centimeters cm"),
        "micrometres": Unit(1e-3, "micrometre micrometer micrometers micron microns um \u03bcm"),
        "metres": Unit(1000, "metre meter meters"),
    },
    "field_strength": {"tesla": Unit(1, "t"), "millitesla": Unit(1e-3, "mt")},
    "echo_time": _TIME,
    "flip_angle": {
        "degrees": Unit(1, "degree deg °"),
        "radians": Unit(180 / math.pi, "radian rad"),
    },
    "tr": _TIME,
}


def unit_named(column: str, word: str) -> str | None:
    """Return the unit of a standard column that ``word`` spells."""
    for name, unit in UNITS.get(column, {}).items():
        if word.casefold() in (name, *unit.spellings.split()):
            return name
    return None


def quantity(text: str, unit: str | None) -> float | None:
    """Return the number in ``text``, converted to ``unit`` if another is typed after it."""
    typed = _NUMBER_AND_UNIT.fullmatch(text[:100])
    if (plain := number(text)) is not None or not (typed and unit):
        return plain
    if (value := number(typed[1])) is None or typed[2].casefold() == unit.casefold():
        return value
    for column, units in UNITS.items():
        if (given := unit_named(column, typed[2])) and (wanted := unit_named(column, unit)):
            return float(f"{value * units[given].size / units[wanted].size:.10g}")
    return None


def parse_number(column: str, text: str, unit: str | None = None) -> float:
    """Return a number in the standard unit.

    A unit typed after it outranks the column's ``unit``.
    """
    low, high, usual = NUMBERS[column]
    value, unit = number(text), unit or usual
    if value is None and (typed := _NUMBER_AND_UNIT.fullmatch(text[:100])):
        named = unit_named(column, typed[2]) if typed[2] else unit
        value, unit = (number(typed[1]), named) if named else (None, unit)
    size = UNITS[column][unit].size if column in UNITS else 1
    if value is None or not low <= value * size <= high:
        span = "" if column == "tr" else f", from {low / size:g} to {high / size:g}"
        raise InputError(f"{column} is {quote(text)}. Give a number in {unit}{span}, or n/a.")
    return value if size == 1 else float(f"{value * size:.10g}")
