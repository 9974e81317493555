"""What is wrong or doubtful in the columns that a run uses, among the rows that it keeps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from feddose.core.errors import InputError
from feddose.core.wording import Caution, counted, quote, some
from feddose.study.cells import NUMBERS, code, number
from feddose.study.scanners import SCANNER
from feddose.study.spec.schema import Exclude
from feddose.study.tables.columns import CHOOSE_A_VISIT, cell, find_column
from feddose.study.tables.meanings import ColumnMeaning
from feddose.study.tables.participants import Entry, rows_named
from feddose.study.tables.plausibility import Doubt, doubts, unit_doubt
from feddose.study.tables.selection import Selection
from feddose.study.tables.visits import may_differ_between_runs

_SHOWN_FAULTS = 10
#: The standard columns that place a scan, say how to read it, and tell a site's scanners apart.
_OF_EVERY_RUN = (
    *("participant_id", "site", "family", "timeseries", "outliers", "tr"),
    *("scanner_vendor", SCANNER, "field_strength", "echo_time", "flip_angle"),
)
#: Those that a model which predicts reads too.
_COVARIATES = "age", "sex", "mean_fd"


class Finding(NamedTuple):
    """What was found in a column. ``stops`` says whether a run that uses it must stop."""

    text: str
    stops: bool


@dataclass(frozen=True)
class Usage:
    """A study's columns, and what decides which of them a run reads though no option names them."""

    table: Path
    columns: Mapping[str, ColumnMeaning]
    exclude: Exclude
    predicts: bool
    needs_labels: bool

    def named(self, names: Iterable[str]) -> list[ColumnMeaning]:
        """Return each named column once. An unknown name is refused elsewhere."""
        meanings = {}
        for name in names:
            with suppress(InputError):
                meaning = find_column(name, self.columns)
                meanings[meaning.name] = meaning
        return list(meanings.values())

    def _bounded(self) -> list[str]:
        """Return the columns by which ``[exclude]`` leaves people out."""
        rules = self.exclude
        bounds = {"age": rules.age_below or rules.age_above, "mean_fd": rules.mean_fd_above}
        return [name for name, bound in bounds.items() if bound]

    def _standard(self) -> list[str]:
        roles = {*_OF_EVERY_RUN, *self._bounded(), *_COVARIATES * self.predicts}
        roles |= {"diagnosis"} if self.needs_labels else set()
        return [name for name, meaning in self.columns.items() if meaning.role in roles]

    def standard_faults(self, entries: Iterable[Entry], selection: Selection) -> list[str]:
        """Word the cells that cannot be read in the standard columns that the run reads."""
        rows = [entry for entry in entries if selection.may_keep(entry.participant)]
        return [fault for name in self._standard() for fault in self._faults(name, rows)]

    def review(
        self, entries: Sequence[Entry], selection: Selection, names: Iterable[str]
    ) -> list[Finding]:
        """Return all that is found in the selected rows, for settings that name these columns."""
        used = [entry for entry in entries if not selection.failure(entry.participant)]
        # A cell that cannot be read may be why its row was left out.
        open_rows = [entry for entry in entries if selection.may_keep(entry.participant)]
        named, compared = self.named(names), (rule[0].meaning.name for rule in selection.rules)
        read = {*self._standard(), *compared, *(each.name for each in named)}
        findings, warnings = self._bands_under_bounds(used), list[str]()
        for name, meaning in self.columns.items():
            if name in read:
                findings += self.findings(meaning, used, open_rows)
            elif meaning.role:
                general = f"Some cells of {name} cannot be read, and count as missing."
                warnings += [Caution(fault, general) for fault in self._faults(name, used)[:1]]
                doubted = self._doubts(meaning, used)
                warnings += [Caution(doubt.text, bears_on="check") for doubt in doubted]
        warnings += [
            *_unlisted_diagnoses(used, self.columns),
            *merged_visit_warnings(used, self.columns.values()),
            *(warning for each in named for warning in _averaged_number_warnings(used, each)),
            *selection.warnings([entry.participant for entry in entries]),
        ]
        return [*findings, *(Finding(warning, stops=False) for warning in warnings)]

    def findings(
        self, meaning: ColumnMeaning, used: Sequence[Entry], open_rows: Sequence[Entry] = ()
    ) -> list[Finding]:
        """Return what a run that uses a column must be told of the ``used`` rows."""
        general = (
            f"The column {quote(meaning.heading)} has cells that may be misread. feddose check "
            "shows them."
        )
        findings = [
            *(Finding(text, stops=True) for text in self._faults(meaning.name, open_rows or used)),
            *self._doubts(meaning, used),
        ]
        notes = (Finding(note, stops=False) for note in meaning.notes)
        return [*(Finding(Caution(text, general), stops) for text, stops in findings), *notes]

    def _place(self, entry: Entry, name: str) -> tuple[Path, int]:
        return entry.origins.get(name, (self.table, entry.line))

    def _faults(self, name: str, entries: Iterable[Entry]) -> list[str]:
        """Word what cannot be read in a column. One wrong code in many rows gets one message."""
        lines = defaultdict(set)
        for entry in entries:
            if fault := entry.participant.faults.get(name):
                file, line = self._place(entry, name)
                lines[file, fault].add(line)
        worded = [f"{file}, {rows_named(at)}: {fault}" for (file, fault), at in lines.items()]
        more = f"{self.table}: {name} has {len(worded) - _SHOWN_FAULTS:,} more such faults."
        return worded[:_SHOWN_FAULTS] + [more] * (len(worded) > _SHOWN_FAULTS)

    def _doubts(self, meaning: ColumnMeaning, entries: Iterable[Entry]) -> list[Finding]:
        """Return what is likely misread in a column, with the rows that show it."""
        texts = [(entry, text) for entry in entries if (text := _as_given(entry, meaning))]
        findings = []
        for doubt in _doubts_among(texts, meaning):
            places = sorted({self._place(e, meaning.name) for e, t in texts if t in doubt.texts})
            file = places[0][0] if places else self.table
            rows = f", {rows_named(line for at, line in places if at == file)}" if places else ""
            findings.append(Finding(f"{file}{rows}: {doubt.message}", doubt.is_certain))
        return findings

    def _bands_under_bounds(self, entries: Sequence[Entry]) -> list[Finding]:
        """Find each rule of ``[exclude]`` that would pass over people whose value is a band."""
        findings = []
        for name in self._bounded():
            texts = filter(None, (cell(entry.participant, name) for entry in entries))
            if bands := sorted({text for text in texts if number(text) is None}):
                text = (
                    f"{self.table}: {name} holds bands, {some(bands, 3)}, to which no bound under "
                    "[exclude] applies. Remove the bound, and choose the bands with --only."
                )
                findings.append(Finding(Caution(text), stops=True))
        return findings


def _as_given(entry: Entry, meaning: ColumnMeaning) -> str | None:
    """Return a row's text, with a standard column's number in the table's own unit."""
    text = cell(entry.participant, meaning.name)
    value = number(text) if text and meaning.name in NUMBERS else None
    return text if value is None else f"{value / meaning.unit_size:.8g}"


def _doubts_among(texts: Sequence[tuple[Entry, str]], meaning: ColumnMeaning) -> Iterator[Doubt]:
    # A person's runs repeat a value, and do not make it commoner.
    stated = {(e.participant.site, e.participant.participant_id, text) for e, text in texts}
    counts = Counter(text for _, _, text in stated)
    yield from doubts(meaning, counts)
    if not meaning.unit_is_stated:
        by_site = defaultdict[str, Counter[str]](Counter)
        for site, _, text in sorted(stated):
            by_site[site][text] += 1
        # One site of several may have used another unit.
        each = (unit_doubt(meaning, at_site) for at_site in (counts, *by_site.values()))
        yield from [*filter(None, each)][:1]


def _unlisted_diagnoses(
    entries: Iterable[Entry], columns: Mapping[str, ColumnMeaning]
) -> list[str]:
    """Warn of the people who lack a label because their code is in no list of ``[diagnosis]``."""
    if not (meaning := columns.get("diagnosis")) or not meaning.groups:
        return []
    rows = (entry.participant for entry in entries if "diagnosis" not in entry.participant.faults)
    texts = {row.participant_id: text for row in rows if (text := cell(row, "diagnosis"))}
    unlisted = [text for text in texts.values() if code(text) not in meaning.groups]
    general = "People whose diagnosis is in no list count as neither cases nor controls."
    text = (
        f"The diagnosis of {counted(len(unlisted), 'person', 'people')} is in no list under "
        f"[diagnosis], so they are neither cases nor controls: {some(sorted(set(unlisted)))}."
    )
    return [Caution(text, general, bears_on="diagnosis")] * bool(unlisted)


def merged_visit_warnings(
    entries: Iterable[Entry], columns: Iterable[ColumnMeaning]
) -> list[Caution]:
    """Warn of people whose scans of several visits are averaged.

    Scans are of two visits if their files say so, or their rows differ as runs' do not.
    """
    telling = [each for each in columns if not may_differ_between_runs(each.name)]
    merged, changed = [], dict[str, None]()
    for scans in several_scans(entries):
        differing = [each.heading for each in telling if _changes(scans, each)]
        changed |= dict.fromkeys(differing)
        if differing or len({entry.session for entry in scans} - {None}) > 1:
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
        f"{merging}. That holds for {counted(len(merged), 'person', 'people')}, such as "
        f"{quote(first[0].participant.participant_id)} with "
        f"{some((entry.file.name for entry in first), 2)}. {fix}"
    )
    return [Caution(text, f"{merging}.", bears_on="prediction")]


def changes_within_people(entries: Iterable[Entry], meaning: ColumnMeaning) -> int:
    """Count the people whose scans differ in a column. Head motion is anew in every run."""
    several = several_scans(entries) if meaning.name != "mean_fd" else ()
    return sum(_changes(scans, meaning) for scans in several)


def _averaged_number_warnings(entries: Iterable[Entry], meaning: ColumnMeaning) -> list[str]:
    """Warn of a column whose numbers a model that predicts gets as each person's mean."""
    if meaning.kind != "number" or not (changed := changes_within_people(entries, meaning)):
        return []
    changes = f"The column {quote(meaning.heading)} changes between the visits or runs of"
    averaged = "so its numbers are averaged, as their scans are."
    text = f"{changes} {counted(changed, 'person', 'people')}, {averaged} {CHOOSE_A_VISIT}"
    return [Caution(text, f"{changes} some people, {averaged}", bears_on="prediction")]


def several_scans(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Return the scans of each person who has several."""
    by_id = defaultdict(list)
    for entry in entries:
        by_id[entry.participant.participant_id].append(entry)
    return [scans for scans in by_id.values() if len(scans) > 1]


def _changes(scans: Sequence[Entry], meaning: ColumnMeaning) -> bool:
    """Return whether a column's value differs between a person's scans."""
    texts = {cell(entry.participant, meaning.name) for entry in scans}
    return len({meaning.form(text) for text in texts if text is not None}) > 1
