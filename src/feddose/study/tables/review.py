"""What to refuse, and what to warn of, once it is known which of a person's rows are used."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from feddose.core.errors import InputError
from feddose.core.wording import Caution, counted, quote, some
from feddose.study.cells import column_key
from feddose.study.tables.columns import CHOOSE_A_VISIT, cell, find_column
from feddose.study.tables.meanings import ColumnMeaning
from feddose.study.tables.participants import Entry

#: The headings of what may differ between the runs of one visit.
_OF_A_RUN = re.compile(
    r"^(tr|dir|task|acq|scan|rest|series)(id|no|nr|num|number|name)?$|timeseries|outlier|run|echo"
    r"|flip|file|path|fd|motion|dvars|volume|censor|snr|qc|quality|direction|encoding|note|comment"
)


def _by_person(entries: Iterable[Entry]) -> list[list[Entry]]:
    """The scans of those who have several."""
    found = defaultdict(list)
    for entry in entries:
        found[entry.participant.participant_id].append(entry)
    return [own for own in found.values() if len(own) > 1]


def conflicts(entries: Iterable[Entry], table: Path) -> list[str]:
    """One id is one person: at one site, with one diagnosis, in one family."""
    problems = []
    for first, *later in _by_person(entries):
        for entry in later:
            one, other = first.participant, entry.participant
            if one.site != other.site:
                fault = (
                    f"is at two sites, {some([one.site, other.site])}. If these are two people, "
                    "put the site before each id; if one, keep one site's scans."
                )
            elif {one.label, other.label} == {0, 1}:
                fault = (
                    "is both a case and a control. Correct one row, give each its own id, or "
                    "choose one visit with scans.visit."
                )
            elif one.family != other.family:
                fault = f"is in two families, {some([one.family, other.family])}. Correct one row."
            else:
                continue
            lines = sorted([first.line, entry.line])
            problems.append(
                f"{table}, rows {lines[0]} and {lines[1]}: {quote(one.participant_id)} {fault}"
            )
    return problems


def _changes(scans: Sequence[Entry], meaning: ColumnMeaning) -> bool:
    texts = {cell(entry.participant, meaning.name) for entry in scans}
    return len({meaning.form(text) for text in texts if text is not None}) > 1


def merged_visit_warnings(entries: Iterable[Entry], columns: Sequence[ColumnMeaning]) -> list[str]:
    """Scans are of two visits if their files say so, or their rows differ as runs' do not."""
    telling = [each for each in columns if not _OF_A_RUN.search(column_key(each.name))]
    merged, changed = [], dict[str, None]()
    for scans in _by_person(entries):
        own = [each.heading for each in telling if _changes(scans, each)]
        changed |= dict.fromkeys(own)
        if own or len({entry.session for entry in scans} - {None}) > 1:
            merged.append(scans)
    if not merged:
        return []
    first = merged[0]
    fix = (
        f"Their rows differ in {some(changed, 5)}. {CHOOSE_A_VISIT}"
        if changed
        else "No column of the table tells those sessions apart, so scans.visit and --only cannot "
        "choose one. To choose, name the session in scans.files, or mark its place with {COLUMN}."
    )
    merging = "The scans of several visits (sessions) are averaged as runs of one"
    text = (
        f"{merging}, for {counted(len(merged), 'person', 'people')}, such as "
        f"{quote(first[0].participant.participant_id)} with "
        f"{some((entry.file.name for entry in first), 2)}. {fix}"
    )
    return [Caution(text, f"{merging}.")]


def column_warnings(
    entries: Iterable[Entry], columns: Sequence[ColumnMeaning], named: Iterable[str]
) -> list[str]:
    """The doubts about each column that an option names. An unknown name is refused elsewhere."""
    meanings, used = {each.name: each for each in columns}, {}
    for name in named:
        with suppress(InputError):
            meaning = find_column(name, meanings)
            used[meaning.name] = meaning
    several, warnings = _by_person(entries), list[str]()
    for meaning in used.values():
        column = f"The column {quote(meaning.heading)}"
        general = f"{column} has cells that may be misread. feddose check shows them."
        warnings += [Caution(doubt, general) for doubt in meaning.doubts]
        changed = sum(_changes(scans, meaning) for scans in several)
        if changed and meaning.kind == "number" and meaning.name != "mean_fd":
            changes = f"{column} changes between the visits or runs of"
            averaged = "so its numbers are averaged, as their scans are."
            people = counted(changed, "person", "people")
            text = f"{changes} {people}, {averaged} {CHOOSE_A_VISIT}"
            warnings.append(Caution(text, f"{changes} some people, {averaged}"))
    return warnings
