"""Dates as people write them, read as the number of days by which a spreadsheet holds them."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, TypeAlias

#: Which of the first two numbers of a date such as 01/02/2024 is the day.
DateOrder: TypeAlias = Literal["day first", "month first", "unknown"]

_DAY_ZERO = datetime(1899, 12, 30, tzinfo=UTC)
_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_NAME = rf"(?P<month>(?:{'|'.join(_MONTHS)})[a-z]{{0,6}})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.\d+)?)?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>Z|[+-]\d\d:?\d\d)?)?"
)
_FORMS = [
    re.compile(date + _TIME, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        rf"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[ -]?{_NAME}[ ,-]*{_YEAR}",
        rf"{_NAME} (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}",
        r"(?P<one>\d\d?)([-/])(?P<other>\d\d?)\2(?P<year>\d{4}|(?<=/)\d\d)",
    )
]


def _parts(text: str) -> dict[str, str] | None:
    match = next(filter(None, (form.fullmatch(text[:60]) for form in _FORMS)), None)
    return match and {name: part for name, part in match.groupdict().items() if part}


def date_order(texts: Collection[str]) -> DateOrder | None:
    """Return the order that a column's dates show, or ``None`` if it holds anything else."""
    if not texts or not all(map(_parts, texts)):
        return None
    pairs = [(int(p["one"]), int(p["other"])) for p in map(_parts, texts) if p and "one" in p]
    days_first, months_first = (any(pair[at] > 12 for pair in pairs) for at in (0, 1))
    return "unknown" if days_first == months_first else "day first" if days_first else "month first"


@lru_cache(2**14)
def days(text: str, order: DateOrder) -> float | None:
    """Return a date's number, or ``None`` if it is no date or needs an order that is unknown."""
    if not (parts := _parts(text)):
        return None
    if "one" in parts:
        one, other = sorted([parts["one"], parts["other"]], key=int, reverse=True)
        if int(one) <= 12 and int(one) != int(other):
            if order == "unknown":
                return None
            one, other = (parts["one"], parts["other"])[:: 1 if order == "day first" else -1]
        parts |= {"day": one, "month": other}
    month, year = parts["month"].casefold(), int(parts["year"])
    hour, minute, second = (int(parts.get(name, 0)) for name in ("hour", "minute", "second"))
    hour = hour % 12 + 12 * (parts["half"][0] in "pP") if "half" in parts else hour
    with suppress(ValueError):
        moment = datetime(
            year + (1900 if year > 68 else 2000) * (year < 100),
            int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1,
            *(int(parts["day"]), hour, minute, second),
            tzinfo=datetime.strptime(parts.get("zone", "Z").upper(), "%z").tzinfo,
        )
        return (moment - _DAY_ZERO) / timedelta(days=1)
    return None
