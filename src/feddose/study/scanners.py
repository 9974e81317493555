"""Which of a site's scans come from one scanner, by what the table and the sidecars say of them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from feddose.study.cells import code
from feddose.study.records import Participant

#: What is known of a scan's scanner and protocol, by the columns' names.
Facts: TypeAlias = Mapping[str, str | float]

#: The role of any further column that names the scanner, such as its model or serial number.
SCANNER = "scanner"
_NUMBERS = {
    "field_strength": "{:g} T",
    "tr": "TR {:g} s",
    "echo_time": "TE {:g} s",
    "flip_angle": "{:g} degrees",
}
#: Numbers that differ by less are one setting, rounded. A "3 T" scanner may even report 2.89.
_TOLERANCE, _FIELD_TOLERANCE = 0.01, 0.05
_FEW_SCANNERS = 4


def facts_of(row: Participant, tr: float) -> Facts:
    """The facts that are known of one scan. ``tr`` is in seconds, or NaN."""
    maker = code(row.scanner_vendor or "").replace("general electric", "ge")
    for usual in {"siemens", "philips", "ge"} & {*maker.replace("_", " ").split()[:1]}:
        maker = usual
    named = (name for name, meaning in row.meanings.items() if meaning.role == SCANNER)
    facts = {
        "scanner_vendor": maker,
        **{name: code(row.columns.get(name) or "") for name in named},
        **{name: getattr(row, name) for name in _NUMBERS if name != "tr"},
        "tr": None if math.isnan(tr) else tr,
    }
    return {name: value for name, value in facts.items() if value}


def _alike(name: str, one: str | float, other: str | float) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    tolerance = _FIELD_TOLERANCE if name == "field_strength" else _TOLERANCE
    return math.isclose(one, other, rel_tol=tolerance)


def may_be_one_scanner(one: Facts, other: Facts) -> bool:
    """Whether they agree in all that both know."""
    return all(_alike(name, one[name], other[name]) for name in one.keys() & other.keys())


def _settings(scans: Sequence[Facts], name: str) -> list[str | None]:
    """Each scan's value of one fact, in words that values which are alike share."""
    words, last = dict[str | float, str](), None
    for value in sorted({scan[name] for scan in scans if name in scan}):
        is_new = last is None or not _alike(name, last, value)
        words[value] = _NUMBERS.get(name, "{}").format(value) if is_new else words[last or ""]
        last = value
    return [words[scan[name]] if name in scan else None for scan in scans]


def scanners_of(scans: Sequence[Facts], modelled: Collection[str] = ()) -> list[str]:
    """Name the scanner of each of one site's scans, by the facts in which the site's scans differ.

    A site with one scanner has only the name "". A scan that lacks a fact joins the one scanner
    that it can be from, if there is just one. The ``modelled`` facts, and any that follow from
    them, are a formula's terms and tell no scanners apart.
    """
    names = dict.fromkeys(name for scan in scans for name in scan)
    settings = {name: _settings(scans, name) for name in sorted(names, key=lambda n: n in _NUMBERS)}
    cells = [tuple(settings[n][at] for n in names if n in modelled) for at in range(len(scans))]

    def tells_apart(values: Sequence[str | None]) -> bool:
        known = {(cell, value) for cell, value in zip(cells, values, strict=True) if value}
        # A serial number that was anonymised anew for each person names no scanner.
        is_personal = len(set(values)) > max(_FEW_SCANNERS, len(values) / 2)
        return len(known) > len(dict(known)) and not is_personal

    telling = [values for values in settings.values() if tells_apart(values)]
    keys = [tuple(values[at] for values in telling) for at in range(len(scans))]
    whole, worded = {key for key in keys if None not in key}, {}
    for key in set(keys):
        fitting = [key] if key in whole else [each for each in whole if _completes(each, key)]
        worded[key] = ", ".join(v or "unstated" for v in (fitting[0] if len(fitting) == 1 else key))
    return [worded[key] for key in keys]


def _completes(whole: Sequence[str | None], partial: Sequence[str | None]) -> bool:
    return all(value in (None, known) for known, value in zip(whole, partial, strict=True))
