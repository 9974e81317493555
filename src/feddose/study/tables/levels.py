"""A factor's levels: which spellings are one level, and the order in which levels come."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

from feddose.study.cells import code, narrow, number, value_key

#: Between two digits, or at either end, such a mark has a meaning: 1-2, A-.
_JOINT = re.compile(r"(?<=[^\W\d_])[ _.-]+(?=[^\W_])|(?<=\d)[ _.-]+(?=[^\W\d_])")
_ACCENT = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")
_CONTROL = re.compile(
    r"(healthy|normal|typical)?(control|ctrl|ctl|volunteer)s?(group)?|healthy|normal|unaffected"
    r"|hcs?|hv|td|tdc|tc|cn|nc|nt|con|cntl|neurotypical|typicallydeveloping"
    r"|cognitively(normal|unimpaired)|placebo|sham"
)
_EDGE = r"\d+(?:[.,]\d+)?"
_BELOW = rf"(?:<=?|≤|under|below|less than|younger than|up to) ?{_EDGE}"
_BAND = re.compile(
    rf"(?:{_EDGE} ?(?:[-\u2010-\u2014\u2212]|to) ?<?{_EDGE}|[\[(]{_EDGE}[,;] ?(?:{_EDGE}|inf)[])]"
    rf"|{_BELOW}|(?:>=?|≥|over|above|more than|older than) ?{_EDGE}|\d0'?s"
    rf"|{_EDGE}(?: years)? (?:and|or) (?:over|above|older|more|under|below|younger|less))"
    r"(?: ?[a-z]+){0,2}"
)


def is_band(text: str) -> bool:
    """Return whether a cell is a range of numbers, such as ``22-25``, ``<18`` or ``[20, 30)``."""
    return len(text) < 100 and bool(_BAND.fullmatch(code(text)))


def _unaccented(folded: str) -> str:
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFD", folded)))


@lru_cache(2**12)
def word_key(text: str) -> str:
    """Return a form like ``code``'s, in which ``Non-smoker`` also equals ``non smoker``."""
    form = code(narrow(text))
    form = form.rstrip(".,;") or form
    # In a code of a letter or two, an accent may be all the difference.
    return _JOINT.sub("", _unaccented(form) if len(form) > 3 else form)


def level_order(text: str, controls: Collection[str] = ()) -> tuple[object, ...]:
    """Return a level's key for sorting.

    The ``controls``, which are ``code``s, come first, then any other plain word for controls, then
    numbers and bands by value, and then words, with any digits in them by value.
    """
    form = code(text)
    value = number(form)
    if value is None and (is_band(form) or re.fullmatch(rf"{_EDGE} ?\+", form)):
        edge = re.findall(_EDGE, form)[0]
        is_below = re.match(_BELOW, form) or re.search("under|below|younger|less", form)
        value = float("-inf") if is_below else number(edge)
    parts = re.split(r"(\d{1,18}(?:\.\d{1,18})?)", _unaccented(word_key(form)))
    return (
        form not in controls,
        not _CONTROL.fullmatch(word_key(form)),
        value is None,
        value or 0,
        [float(part) if place % 2 else part for place, part in enumerate(parts)],
        value_key(text),
    )
