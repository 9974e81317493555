"""Getting many files, and turning those that came into a study."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from feddose.core.errors import InputError
from feddose.core.progress import Progress
from feddose.core.wording import quote, refuse, some, suggestion
from feddose.study.cells import code, is_missing, number
from feddose.study.fetch.sources import Source, Verify
from feddose.study.public_data import Scanner
from feddose.study.records import Atlas
from feddose.study.tables.sheets import Sheet, read_sheet

Outcome = TypeVar("Outcome")

_AT_ONCE = 4
#: After this many files have failed, the network is at fault, and the rest are not tried.
_MOST_FAILURES = 8
#: Some of ADHD-200's tables head the id otherwise.
_OTHER_HEADINGS = {"ScanDir ID": "ID"}


@dataclass(frozen=True)
class ListedPerson:
    """A row of the participants table to be written. ``timeseries`` is relative to the study."""

    participant_id: str
    site: str
    diagnosis: str
    timeseries: str
    scanner: Scanner
    age: float | None
    sex: str | None
    iq: float | None
    mean_fd: float | None = None


@dataclass
class Gathered:
    """A collection's people with scans, the ids of those without, and its regions if known."""

    name: str
    case: str
    people: list[ListedPerson]
    without_scan: list[str]
    atlas: Atlas | None = None
    notes: list[str] = field(default_factory=list)


def obtain(source: Source, names: Sequence[str], target: Path, verify: Verify) -> bool:
    """Whether a whole file is now at ``target``. One that already is, is not fetched again."""
    with suppress(InputError):
        verify(target)
        return True
    return source.get(names, target, verify)


def for_each_scan(
    get: Callable[[ListedPerson], Outcome], wanted: Sequence[ListedPerson], progress: Progress
) -> list[Outcome | None]:
    """What ``get`` gives for each person. Failures are listed in one error, after the others."""
    failures: list[str] = []

    def attempt(person: ListedPerson) -> Outcome | None:
        try:
            return get(person) if len(failures) < _MOST_FAILURES else None
        except InputError as error:
            failures.append(str(error))
            return None

    pool = ThreadPoolExecutor(_AT_ONCE)
    present = []
    try:
        for there in pool.map(attempt, wanted):
            present.append(there)
            progress("Fetching scans", len(present), len(wanted))
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        raise InputError(
            "\n".join(["Some scans could not be fetched:", *(f"- {f}" for f in sorted(failures))])
            + "\nMend the cause and run the same command again: complete files are kept."
        )
    return present


def phenotypes(path: Path, columns: Sequence[str]) -> list[dict[str, str]]:
    """The named columns of a collection's own table. The first three must be there."""
    sheet = read_sheet(path, [*columns, *_OTHER_HEADINGS.values()])
    refuse(sheet.problems)
    places = {name: sheet.find(name, _OTHER_HEADINGS.get(name, name)) for name in columns}
    if lacking := [name for name in columns[:3] if places[name] is None]:
        raise InputError(f"{path}: it lacks {some(lacking)}, so it is not the collection's table.")
    return [_record(sheet, places, row) for row in range(len(sheet.rows))]


def _record(sheet: Sheet, places: dict[str, int | None], row: int) -> dict[str, str]:
    cells = {name: "" if at is None else sheet.rows[row].cells[at] for name, at in places.items()}
    return {name: "" if is_missing(text) else text for name, text in cells.items()}


def obtain_phenotypes(
    source: Source, name: str, out: Path, columns: Sequence[str], own: Path | None
) -> list[dict[str, str]]:
    if own is None and not obtain(source, [name], out / name, lambda p: phenotypes(p, columns)):
        raise InputError(f"{name} was not found. Give your copy of it with --participants.")
    return phenotypes(own or out / name, columns)


def measure(text: str, low: float = 0, high: float = math.inf) -> float | None:
    """A number of the collection's table, with its missing-value codes as ``None``."""
    value = number(text)
    return value if value is not None and low <= value <= high else None


def whole_number(text: str, what: str) -> int:
    """An id, which becomes part of a path and so must be nothing but digits."""
    if not code(text).isdecimal() or len(text) > 20:
        raise InputError(f"the phenotype table has the {what} {quote(text)}, which is no number.")
    return int(code(text))


def at_sites(people: Sequence[ListedPerson], sites: Sequence[str]) -> list[ListedPerson]:
    known = {person.site for person in people}
    for site in sites:
        if code(site) not in map(code, known):
            raise InputError(
                f"--site {quote(site)}: there is no such site.{suggestion(site, known)} "
                f"The sites are {some(sorted(known), 30)}."
            )
    wanted = set(map(code, sites))
    return [person for person in people if not wanted or code(person.site) in wanted]
