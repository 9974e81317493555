"""The mean on which each scanner's windows are centred, and what saved states keep of it.

A study that finds its own states centres a scanner on all its people. With saved states, a scanner
that they know keeps its mean, and a new one is centred on people like those of the fit.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.variables import UNSELECTED
from feddose.core.errors import InputError
from feddose.core.message import Array, Message
from feddose.core.wording import listed, quote
from feddose.study.cells import column_key
from feddose.study.records import Participant
from feddose.study.scanners import facts_of, may_be_one_scanner
from feddose.study.spec.settings import comparison
from feddose.study.tables.selection import Selection, names_somebody

#: A scanner with fewer people is centred on whomever it has, since one odd scan must stop no run.
_LEAST_PEOPLE = 5
#: Any other new scanner needs this many who are like those of the fit.
LEAST_ALIKE = 3
ScannerFacts = Annotated[dict[str, str | float], Field(max_length=50)]


class SavedScanner(Message):
    """One scanner's mean Fisher z in each pair, or ``None`` where too few people have the pair."""

    study: str
    site: str
    facts: ScannerFacts
    mean: tuple[float | None, ...]


class Centring(Message):
    """How the windows of saved states were centred."""

    scanners: tuple[SavedScanner, ...] = ()
    #: The conditions by which the fit's people were selected.
    only: tuple[str, ...] = ()
    #: The group on which a new scanner is centred: the controls, unless the fit had only cases.
    group: Literal["control", "case"] | None = None
    #: How far that group lay from its scanners' means in each pair. Empty stands for zeros.
    offset: tuple[float, ...] = ()


class ScannerMean(NamedTuple):
    """What one of a site's scanners is centred on."""

    facts: dict[str, str | float]
    #: For each pair. It is NaN where nobody has the pair.
    mean: Array
    #: For each pair, the people behind the mean. A saved one has none here.
    people: Array
    #: Whether it is that of a few people, whose differences from others it takes away.
    is_of_few: bool = False


def mean_of(values: Array) -> tuple[Array, Array]:
    """Each column's mean over the rows that have it, and their number."""
    known = np.isfinite(values).sum(axis=0)
    return np.nansum(values, axis=0, dtype=float) / np.where(known, known, np.nan), known


def scanner_mean(
    site: SiteData, people: People, means: Array, saved: Centring | None
) -> ScannerMean:
    """The centre of one scanner, from its people and their mean windows (people x pairs)."""
    scans = [scan for person in people.members for scan in person.scans]
    facts = {k: v for scan in scans for k, v in facts_of(scan.participant, scan.tr).items()}
    is_small = len(people) < _LEAST_PEOPLE
    if saved is None:
        return ScannerMean(facts, *mean_of(means), is_small)
    known = [
        s for s in saved.scanners if s.site == site.name and may_be_one_scanner(s.facts, facts)
    ]
    if len(known) > 1:
        known = [each for each in known if each.facts.keys() == facts.keys()]
    if len(known) == 1:
        return ScannerMean(facts, np.array(known[0].mean, float), np.zeros(means.shape[1]))
    group = saved.group if np.isfinite(site.people.labels).any() else None
    conditions = _about_people(saved.only, by_diagnosis=not group)
    alike = _meet(conditions, [person.participant for person in people.members])
    if group:
        alike &= people.labels == (group == "case")
    if not is_small:
        whom = listed([f"a {group}"] * bool(group) + conditions)
        _require_alike(site, saved, whom, is_lacking=alike.sum() < LEAST_ALIKE)
    if not alike.any():
        return ScannerMean(facts, *mean_of(means), is_of_few=True)
    mean, behind = mean_of(means[alike])
    return ScannerMean(facts, mean - ((group and saved.offset) or 0), behind, is_small)


def _about_people(conditions: Sequence[str], *, by_diagnosis: bool) -> list[str]:
    """The conditions that choose a kind of people, and not a site or somebody by name."""
    skipped = ("site",) if by_diagnosis else ("site", "diagnosis")
    return [
        text
        for text in conditions
        if not names_somebody(text) and column_key(comparison(text).column) not in skipped
    ]


def _meet(conditions: Sequence[str], rows: Sequence[Participant]) -> Array:
    """Which rows meet those of the conditions whose columns their table has."""
    columns, usable = list(rows[0].meanings.values()), []
    for text in conditions:
        with suppress(InputError):
            Selection.of([text], columns)
            usable.append(text)
    selection = Selection.of(usable, columns)
    return np.array([selection.failure(row) is None for row in rows])


def _require_alike(site: SiteData, saved: Centring, whom: str, *, is_lacking: bool) -> None:
    """Refuse a new scanner's mean that would take away what sets the selected people apart."""
    new = f"The saved states have no mean for a scanner of the site {quote(site.name)}"
    only = site.agreement.settings.analysis.only if site.excluded.get(UNSELECTED) else ()
    further = [text for text in only if text not in saved.only]
    by_diagnosis = is_lacking or not saved.group or np.isnan(site.people.labels).all()
    if selecting := _about_people(further, by_diagnosis=bool(by_diagnosis)):
        raise InputError(
            f"{new}, and the mean of those with {listed(selecting)} would erase what sets them "
            "apart. Run this once without --only, and then give that run's folder as --against."
        )
    if is_lacking:
        raise InputError(
            f"{new}, and fewer than {LEAST_ALIKE} of its people are like those of the fit: {whom}. "
            "The others' mean would erase what sets them apart. Add such people, or list the site "
            "under [exclude]. If it was in the fit, give it the name that it had there."
        )
