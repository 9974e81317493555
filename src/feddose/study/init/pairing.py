"""Pairing a table's rows with a folder's files, and accounting for every file passed over."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from feddose.core.errors import InputError
from feddose.core.wording import counted, quote, refuse, some
from feddose.study.cells import is_missing
from feddose.study.init.choice import Candidate, Doubt, rank, require_clear_lead, undecided
from feddose.study.init.layouts import PLAIN, Pipeline, find_layouts
from feddose.study.tables.matching import (
    PLACEHOLDER,
    Matches,
    bids_key,
    find_scans,
    id_key,
    match_ids,
)
from feddose.study.tables.sheets import Row, Sheet

_NOTED_SETS = 5


@dataclass
class Pairing:
    """``pattern`` and ``passed_over`` are relative to the folder."""

    scans: list[tuple[Row, Path]]
    pipeline: Pipeline | None = None
    pattern: str | None = None
    passed_over: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    to_do: list[str] = field(default_factory=list)


class NoMatchError(InputError):
    """No file is named for an id in the column. Another column may do."""


def pair(
    folder: Path,
    files: Sequence[Path],
    sheet: Sheet,
    naming: int,
    column: str,
    match: str | None,
    *,
    numbers_given: bool,
) -> Pairing:
    """``naming`` is the place of the ids in ``sheet``, and ``column`` their name in a pattern."""
    ids = {text for text in sheet.column(naming) if not is_missing(text)}
    keys = {*map(id_key, ids), *map(bids_key, ids)}
    names = [file.relative_to(folder).as_posix() for file in files if file != sheet.path]
    whole_pattern = match and PLACEHOLDER.search(match)
    part = "" if whole_pattern else (match or "").casefold()
    wanted = [name for name in names if part in name.casefold()]
    candidates = rank(folder, find_layouts(folder, wanted, keys, part), keys)
    if match and whole_pattern:
        best, pattern = None, PLACEHOLDER.sub(lambda _: f"{{{column}}}", match)
    else:
        _require_series(folder, wanted, candidates, column, numbers_given=numbers_given)
        best = next((c for c in candidates[:1] if c.people), None)
        pattern = best.layout.pattern(column) if best else ""
    matches = match_ids(ids, find_scans(folder, pattern, ids)) if pattern else Matches()
    refuse([f"{sheet.path}: {collision}" for collision in matches.collisions])
    if not matches.files:
        examples = sorted(candidates[0].layout.people) if candidates else wanted
        raise NoMatchError(
            f"{folder}: no time series{f' that fits {quote(match)}' if match else ''} is named "
            f"for an id in the column {quote(sheet.header[naming])} ({some(sorted(ids), 3)}). The "
            f"files are {some((Path(name).name for name in examples), 3) or 'none'}. Name the "
            "pipeline's output folder, or the right column with --id-column."
        )
    owners = {_name(file, folder): name for name, own in matches.files.items() for file in own}
    if best:
        require_clear_lead(folder, candidates, column)
        _require_exact(folder, candidates, owners, column)
    pairing = Pairing(
        [(row, file) for row in sheet.rows for file in matches.files.get(row.cells[naming], [])],
        next((c.layout.pipeline for c in candidates if min(owners) in c.layout.people), PLAIN),
        pattern,
    )
    example = sorted(owners)[len(owners) // 2]
    pairing.notes += [
        f"Found {(pairing.pipeline or PLAIN).name}: {pattern}",
        f"Matched {counted(len(owners), 'scan')} to {len(matches.files):,} of {len(ids):,} people.",
        f"For example, {quote(owners[example])} has {example}.",
        *matches.notes(),
    ]
    if best and best.doubt is Doubt.NUISANCE:
        pairing.to_do.append(
            "Under [scans], make sure that the files are regions' series: their names or values "
            "are like nuisance signals'."
        )
    if best and best.doubt is Doubt.PART:
        pairing.to_do.append(
            "Under [scans], the files hold one hemisphere, or the subcortex, alone. Name the set "
            "with all regions, unless you mean to study this part."
        )
    taken = {name: {id_key(owner), bids_key(owner)} for name, owner in owners.items()}
    matched = set().union(*taken.values())
    taken |= {_name(file, folder): keys for file in [*matches.strays, *matches.copies]}
    if best:  # A matched person's other files in the set are their runs joined.
        taken |= {n: {p} for n, p in best.layout.people.items() if p in matched and n not in taken}
    placed = set(taken).union(*(candidate.layout.people for candidate in candidates))
    _account(pairing, candidates, taken, sorted(ids - matches.files.keys()), column)
    unnamed = [n for n in wanted if n not in placed and re.fullmatch(PLAIN.file_name, n, re.I)]
    if unnamed:
        pairing.notes.append(
            f"Passed over, naming no id: {counted(len(unnamed), 'file')}, {some(unnamed, 3)}."
        )
    return pairing


def _name(file: Path, folder: Path) -> str:
    return (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()


def _require_series(
    folder: Path,
    names: Sequence[str],
    candidates: Sequence[Candidate],
    column: str,
    *,
    numbers_given: bool,
) -> None:
    series = [candidate.layout for candidate in candidates if candidate.doubt < Doubt.NO_SERIES]
    if not series and any("desc-preproc_bold.nii" in name for name in names):
        raise InputError(
            f"{folder}: it holds fMRIPrep's images, not regions' time series. "
            "`feddose extract` makes a study from them."
        )
    if candidates and not series:
        raise undecided(
            folder, "no set of files looks like regions' series or correlations", candidates, column
        )
    if series and series[0].pipeline.numbered and not numbers_given:
        raise InputError(
            f"{folder}: {series[0].pipeline.name} numbers its files in the order that it was "
            f"given them, as in {min(series[0].people)}, and does not name them by id. Add those "
            "numbers to the table, and name their column with --id-column."
        )


def _require_exact(
    folder: Path, candidates: Sequence[Candidate], owners: dict[str, str], column: str
) -> None:
    """The pattern, read as loading the study will read it, must mean the chosen set alone."""
    best = candidates[0]
    for name, owner in owners.items():
        if best.layout.people.get(name) not in (id_key(owner), bids_key(owner)):
            fault = f"the pattern of the likeliest set would also give {name} to {quote(owner)}"
            touched = [other for other in candidates[1:] if name in other.layout.people]
            raise undecided(folder, fault, [best, *touched], column)


def _account(
    pairing: Pairing,
    candidates: Sequence[Candidate],
    taken: dict[str, set[str]],
    unmatched: Sequence[str],
    column: str,
) -> None:
    """Report the other sets, and tell people without a scan from those with one elsewhere.

    ``taken`` has the files that are accounted for, with the ids that they may be read as.
    """
    seen, elsewhere = dict(taken), set[str]()
    for candidate in candidates:
        files = candidate.layout.people
        new = {name: {person} for name, person in files.items() if name not in seen}
        # A set that gives the same files to other people is only a wrong place for the id.
        if new and all(person in seen.get(name, {person}) for name, person in files.items()):
            pairing.passed_over.append(candidate.describe(column))
            seen |= new
            if candidate.doubt < Doubt.NO_SERIES:
                elsewhere.update(*new.values())
    pairing.notes += [f"Passed over: {other}" for other in pairing.passed_over[:_NOTED_SETS]]
    if pairing.passed_over:
        pairing.notes.append(
            f"The study file lists {counted(len(pairing.passed_over), 'other set')} of files. To "
            "use one, run again with --match and its pattern, or a part of its name."
        )
    seen_elsewhere = [n for n in unmatched if not elsewhere.isdisjoint({id_key(n), bids_key(n)})]
    if seen_elsewhere:
        pairing.to_do.append(
            f"Under [scans], the pattern leaves out {some(seen_elsewhere, 5)}, whose files are in "
            "a set that was passed over. If those are the same kind of series, widen the pattern."
        )
    if without := sorted(set(unmatched) - set(seen_elsewhere)):
        pairing.notes.append(f"Left out, having no scan: {some(without, 5)}.")
