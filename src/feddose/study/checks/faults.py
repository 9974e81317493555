"""Which faults of single scans stop a study, and which only leave the scan out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from feddose.core.errors import InputError
from feddose.core.wording import Caution, counted, quote
from feddose.study.checks.together import FEW, are_few, shrunk_problem
from feddose.study.load import Study
from feddose.study.records import Exclusion
from feddose.study.scans import shrinkage
from feddose.study.scans.align import BLANK_FIRST, BLANK_LAST
from feddose.study.scans.readers import read_series
from feddose.study.tables.participants import Entry


def scan_problem(entry: Entry, message: str) -> str:
    """Put a scan's file, person and row before what is wrong with it."""
    return f"{entry.file} ({quote(entry.participant.participant_id)}, row {entry.line}): {message}"


def scan_exclusion(entry: Entry, kind: str, reason: str) -> Exclusion:
    """Return the exclusion of one scan, whose reason names its file."""
    name = entry.file.name + f" (row {entry.line})" * bool(entry.layer)
    row = entry.participant
    return Exclusion(row.participant_id, row.site, kind, f"{name}: {reason}")


def too_many(study: Study, odd: Sequence[tuple[Entry, str]]) -> list[str]:
    """Return the faults of the scans with unusable values, at each site that has many."""
    scans, by_site = Counter(entry.participant.site for entry in study.entries), defaultdict(list)
    for entry, why in odd:
        by_site[entry.participant.site].append(scan_problem(entry, why))
    problems = []
    for site, (first, *others) in by_site.items():
        if not are_few(1 + len(others), scans[site]):
            rule = (
                f" That is {1 + len(others):,} of {counted(scans[site], 'scan')} at {quote(site)}, "
                f"and only a few are left out unasked: {FEW}. Mend them, or list them in "
                "exclude.scans or exclude.participants."
            )
            problems += [first + rule * bool(others), *others]
    return problems


def left_out_warnings(odd: Sequence[tuple[Entry, str]]) -> list[str]:
    """Return one warning about the scans with unusable values, if there are any."""
    return [
        Caution(
            f"Left out for values that no scan could have: {counted(len(odd), 'scan')}, such as "
            + scan_problem(entry, why),
            "Scans with values that no scan could have are left out.",
        )
        for entry, why in odd[:1]
    ]


def stray_blanks(
    study: Study, entries: Sequence[Entry], notes: Sequence[Sequence[str]]
) -> list[str]:
    """Return a problem for each file whose "empty region" is a separator that its site's all have.

    Such a file lacks a region, and nothing says which.
    """
    problems = []
    for side, note in enumerate((BLANK_FIRST, BLANK_LAST)):
        doubtful, others = defaultdict(list), dict[str, Path]()
        for entry, its_notes in zip(entries, notes, strict=True):
            if note in its_notes:
                doubtful[entry.participant.site].append(entry)
            else:
                others.setdefault(entry.participant.site, entry.file)
        for site, lacking in doubtful.items():
            # Many tools end each line with a separator, and few begin it with one.
            is_stray = note is BLANK_LAST
            with suppress(KeyError, InputError):
                is_stray = read_series(others[site], study.schema.scans.variable).margins[side] > 0
            why = (
                "it has numbers for fewer regions than the atlas has, beside a separator that its "
                "site's files all have. Give a file of this atlas, with n/a in an empty region."
            )
            problems += [scan_problem(entry, why) for entry in lacking if is_stray]
    return problems


def shrunk_by_name(study: Study) -> list[str]:
    """Return the problem of matrices that their names call shrunk, and that have no series."""
    options = study.schema.scans
    files = (e.file for e in study.entries if options.kind_at(e.participant.site) != "series")
    named = (file for file in files if shrinkage.is_named_shrunk(file.name))
    if options.shrunk or all(map(shrinkage.series_beside, named)):
        return []
    return [f"{study.path}: In the matrices: {shrunk_problem(shrinkage.BY_NAME)}"]
