"""Values that can be read, and are likely not what they seem: missing-value codes and wrong units.

A run stops for what is nearly certain in a column that it uses, and warns of the rest.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple

from feddose.core.wording import quote, some
from feddose.study.cells import NUMBERS, code, number, value_key
from feddose.study.tables.meanings import LIKELY_CODES, MOST_CODES, ColumnMeaning

#: As in 9, 77, 98, 555, 997, 9999 and 999.9.
_HIGH = re.compile(r"9|77|88|9+[6-9](\.9+)?|([5-8])\2{2,}")
#: As in -1, -77, -98, -999.9 and -1000.
_LOW = re.compile(r"-([1-9]|([5-9])\2+|9+[5-9](\.9+)?|10{2,})")
_NINES = re.compile(r"-?9+(\.9+)?")
_NO_ANSWER = re.compile(
    r"\?+|unk(nown)?|missing|refused?( to answer)?|decline[d]?( to answer)?|do(n.?t| not) know|dk"
    r"|no (answer|response|data)|prefer not to (say|answer)|pending|n\.?d\.?"
    r"|not (available|applicable|assessed|collected|done|known|recorded|reported)"
)
_NO_FAMILY = re.compile(r"0|-\d|-?9{2,}|no|none|single(ton)?|unrelated|unknown")
#: As accountants write a negative number, and as others mark an estimate or a grade.
_MAY_BE_NEGATIVE = re.compile(r"\(\d[\d.,]*\)|\d[\d.,]*-")
#: A value is huge if it lies so many times further from the median than all the ordinary ones.
_HUGE = 1000


class Doubt(NamedTuple):
    """What is likely wrong in a column, and the fix. ``texts`` are the cells that show it."""

    message: str
    texts: tuple[str, ...] = ()
    is_certain: bool = False


def doubts(meaning: ColumnMeaning, counts: Mapping[str, int]) -> Iterator[Doubt]:
    """Yield the doubts about a column, in which ``counts`` gives each text's people."""
    yield from (Doubt(text, is_certain=True) for text in meaning.unsettled if counts)
    column, key = f"The column {quote(meaning.heading)}", quote(meaning.name)
    settled = {*meaning.true_values, *map(value_key, meaning.levels)}

    if meaning.dates:
        if unread := sorted(text for text in counts if meaning.number(text) is None):
            message = (
                f"{column} has {some(unread, 3)}, in which the day and the month cannot be told. "
                "Write dates as 2024-01-31, or make the column a factor under [types]."
            )
            yield Doubt(message, tuple(unread), is_certain=True)
        return

    def listing(table: str, texts: list[str]) -> str:
        marks = (code(t) if code(t).lstrip("-").isdigit() else quote(t) for t in texts)
        return f"{key} = [{', '.join(marks)}] under [{table}]"

    def either(texts: list[str]) -> str:
        return f"write {listing('gaps', texts)}, or else the same under [true_values]"

    codes = {
        text: is_certain and not meaning.declared_factor
        for text, is_certain in _codes_in(meaning, counts).items()
        if value_key(text) not in settled and not meaning.has_no_codes
    }
    if marks := [*codes]:
        message = f"{column} has {some(marks)}. {LIKELY_CODES}. If they are, {either(marks)}."
        yield Doubt(message, tuple(marks), any(codes.values()))
    values = {t: v for t in counts if t not in codes and (v := number(t)) is not None}
    if meaning.kind == "number" and meaning.name not in NUMBERS:
        huge = [text for text in _huge(values) if value_key(text) not in settled]
        if huge:
            rest = [value for text, value in values.items() if text not in huge]
            yield Doubt(
                f"{column} has {some(huge)}, where the other values are from {min(rest):.12g} to "
                f"{max(rest):.12g}. That would decide any fit. Correct it, or {either(huge)}.",
                tuple(huge),
                is_certain=True,
            )
    words = sorted(text for text in counts if text not in values and text not in codes)
    if meaning.kind_is_open and (signed := [*filter(_MAY_BE_NEGATIVE.fullmatch, words)]):
        yield Doubt(
            f"{column} has {some(signed, 4)} among its numbers. Write a negative number with a "
            "minus before it, or make the column a factor under [types].",
            tuple(signed),
            is_certain=True,
        )
        return
    in_words = sum(counts[word] for word in words)
    if words and meaning.kind_is_open and 2 * in_words < sum(counts.values()):
        yield Doubt(
            f"{column} holds words among its numbers: {some(words, 4)}. List marks for a "
            "missing value under [gaps], or make it a factor under [types].",
            tuple(words),
        )


def _codes_in(meaning: ColumnMeaning, counts: Mapping[str, int]) -> dict[str, bool]:
    """Return a column's likely codes, with what is known of the standard columns."""
    if meaning.role == "family":
        return {
            t: True for t, n in counts.items() if n > MOST_CODES and _NO_FAMILY.fullmatch(code(t))
        }
    if not meaning.is_measured or meaning.name in ("iq", "flip_angle", "tr"):
        return {}  # Within their ranges, 99 and 77 are ordinary.
    if meaning.name != "age" or meaning.converted:
        codes = likely_codes(counts, meaning.labels)
        return {t: sure and (meaning.kind == "number") for t, sure in codes.items()}
    ages = {text: age for text in counts if (age := number(text)) is not None}
    others = [age for age in ages.values() if age not in (0, 99)]
    codes = {}
    for text, age in ages.items() if others else ():
        if age == 99 and max(others) < (90 if counts[text] >= 3 else 75):
            codes[text] = max(others) < (80 if counts[text] >= 3 else 70) or min(others) < 50
        elif age == 0 and min(others) >= 5:
            codes[text] = True
    return codes


def likely_codes(counts: Mapping[str, int], labels: Mapping[str, str]) -> dict[str, bool]:
    """Return the texts that look like codes for a missing value, and whether each nearly must be.

    ``counts`` gives each text's people, and ``labels`` a sidecar's description of each ``code``.
    """
    values = {text: value for text in counts if (value := number(text)) is not None}
    people = Counter[float]()
    for text, value in values.items():
        people[value] += counts[text]
    shaped = {v for v in people if (_LOW if v < 0 else _HIGH).fullmatch(f"{v:.12g}")}
    # Codes are sought from the outside in, since 9 and 77 are ordinary among larger scores.
    ordinary = sorted(people)
    while len(ordinary) > 1 and ordinary[-1] in shaped:
        ordinary.pop()
    # Small negative numbers that lead up to the others are a scale that goes below zero.
    small = [value for value in ordinary if -7 < value < 0]
    least = next((value for value in ordinary if value >= 0), 0)
    is_signed = bool(small) and small not in ([-1], [-2, -1]) and least <= ordinary[-1] / 3
    while len(ordinary) > 1 and ordinary[0] in shaped and not (is_signed and ordinary[0] > -7):
        ordinary.pop(0)
    scale = _Scale({value: people[value] for value in ordinary}, people)
    graded = {value: scale.grade(value) for value in shaped}
    codes = {text: graded[v] == _CERTAIN for text, v in values.items() if graded.get(v)}
    for text in counts:
        if _NO_ANSWER.fullmatch(code(labels.get(code(text), text))[:100]):
            codes[text] = text in values
    return dict(sorted(codes.items(), key=lambda item: (values.get(item[0], 0), item[0])))


_ORDINARY, _LIKELY, _CERTAIN = range(3)


class _Scale:
    """A column's ordinary values, against which one that is shaped like a code is judged."""

    def __init__(self, ordinary: Mapping[float, int], people: Counter[float]) -> None:
        self.ordinary, self.people = ordinary, people
        self.low, self.high = min(ordinary, default=0), max(ordinary, default=0)
        self.range = self.high - self.low
        self.usual_count = median(people.values()) if people else 0

    def grade(self, value: float) -> int:
        """Return how surely a value is a code."""
        if value < self.low:
            return self._negative(value) if value < 0 else self._below(value)
        count = self.people[value]
        is_spike = abs(value) > 100 and count >= max(3, 5 * self.usual_count)
        if is_spike and len(self.ordinary) > MOST_CODES:
            return _CERTAIN if count >= 5 and _NINES.fullmatch(f"{value:.12g}") else _LIKELY
        gap = value - self.high
        if gap <= max(self.range / 2 / count**0.5, value / 5, 2):
            return _LIKELY if gap > 0 and value > 100 and count >= 3 else _ORDINARY
        if value == 9:
            is_far = gap > 3 * self.range and len(self.ordinary) > MOST_CODES
            return (
                _CERTAIN if is_far or (self._is_short_scale() and count > 1) else self._apart(gap)
            )
        # A true outlier is seldom just 99, and several are hardly ever the same.
        ranges = (0.75 if _NINES.fullmatch(f"{value:.12g}") else 1.5) / min(count, 4) ** 0.5
        is_varied = len(self.ordinary) > 1 or value > 100
        return _CERTAIN if gap > ranges * self.range and is_varied else self._apart(gap)

    def _apart(self, gap: float) -> int:
        return _LIKELY if gap > self.range / 2 else _ORDINARY

    def _is_short_scale(self) -> bool:
        """Return whether the values are a few steps of one, and do not thin out as counts do."""
        total = sum(self.ordinary.values())
        is_stepped = len(self.ordinary) == self.range + 1 > 1 and self.high <= 5
        return is_stepped and self.people[9] < total / 3 and self.people[self.high] >= total / 10

    def _below(self, value: float) -> int:
        """Judge 99 or 999 among far larger values."""
        if value < 99 or value >= self.low / 2:
            return _ORDINARY
        is_narrow = self.high < 20 * self.low and len(self.ordinary) > MOST_CODES
        return _CERTAIN if is_narrow and value < self.low / 4 else _LIKELY

    def _negative(self, value: float) -> int:
        gap, count = self.low - value, self.people[value]
        if self.low < 0:
            return _CERTAIN * (gap > self.range + 1 and value < 3 * self.low)
        if value < -9:
            return _CERTAIN if gap > self.range / 10 or count > 1 else _LIKELY
        # A change in a score may be -1 or -9 too, but then it does not stand out from the rest.
        is_apart = self.low > self.range / (2 if value == -1 else 1) or gap > max(2 * self.range, 2)
        if value > -7:
            if self.high <= 4 and (self.low == 0 or self.high == 1):
                return _ORDINARY  # A scale from -2 to 2 has no codes.
            return _CERTAIN if is_apart or count >= 3 * self.people[self.low] else _LIKELY
        is_floored = not self.people[-1] and self.people.total() >= 20 and value == -9
        return _CERTAIN if is_apart or is_floored or count > 1 else _LIKELY


def _huge(values: Mapping[str, float]) -> list[str]:
    """Return the few texts whose values dwarf all the others."""
    centre = median(values.values()) if values else 0
    texts = sorted(values, key=lambda text: abs(values[text] - centre))
    distances = [abs(values[text] - centre) for text in texts]
    for place in range(max(5, 4 * len(texts) // 5), len(texts)):
        if distances[place] > _HUGE * distances[place - 1] > 0:
            return texts[place:]
    return []


def unit_doubt(meaning: ColumnMeaning, counts: Mapping[str, int]) -> Doubt | None:
    """Return a doubt if a standard column's unit is not stated, and cannot be the standard one."""
    values = {text: value for text in counts if (value := number(text)) is not None}
    ranked = sorted(value for text, value in values.items() for _ in range(counts[text]))
    if meaning.unit_is_stated or not ranked:
        return None
    low, middle, high = ranked[0], median(ranked), ranked[-1]
    # Centenarians are studied, but not among the young, and hardly anybody is older than 110.
    oldest = sum(value > 105 for value in ranked)
    too_old = high > 110 or (oldest >= max(2, len(ranked) / 25) and low < 90)
    likely = {
        "age": "months" * too_old,
        "mean_fd": "micrometres" * (middle > 5) or "metres" * (0 < middle < 0.003),
        "flip_angle": "radians" * (high < 3.2),
    }.get(meaning.name)
    if not likely:
        return None
    return Doubt(
        f"The column {quote(meaning.heading)} goes from {low:g} to {high:g}, which is hardly in "
        f'{meaning.unit}, and nothing states its unit. Write {meaning.name} = "{likely}" under '
        f'[units], or "{meaning.unit}" if that is right.',
        (max(values, key=values.__getitem__),),
        is_certain=True,
    )
