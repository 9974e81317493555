"""The participants table, turned into a list of scans to read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

from feddose.core.errors import InputError
from feddose.core.paths import expanded
from feddose.core.wording import at, counted, quote, some, suggestion
from feddose.study.cells import NUMBERS, code, is_missing, number
from feddose.study.records import Exclusion, Participant
from feddose.study.scanners import SCANNER
from feddose.study.spec.schema import Columns, SiteSchema
from feddose.study.tables.codebook import read_codebook
from feddose.study.tables.families import family_warnings, unused_family_warnings
from feddose.study.tables.matching import PLACEHOLDER, find_scans, id_key, is_named, match_ids
from feddose.study.tables.meanings import FEMALE, MALE, ColumnMeaning, Meanings
from feddose.study.tables.sheets import Row, Sheet, read_sheet
from feddose.study.tables.visits import Visits, session_of

Value = TypeVar("Value")

#: The site of people whose table names none, which only prediction allows.
NO_SITE = "unknown"
#: What holds for a person, so that one run's row can complete another's.
_PERSONAL = "participant_id", "site", "diagnosis", "sex", "age", "iq", "family"
#: Of those, what another row fills even if it changes between some people's visits.
_IDENTITY = "participant_id", "site", "diagnosis", "sex", "family"
#: What a table of people to predict may lack, though the study file names it.
_TO_TRAIN = "diagnosis", "family", SCANNER
#: The standard columns that are not sought under their own name.
_IF_NAMED = "family", SCANNER
#: Whether a diagnosis is needed. If "optional", it is read where the study file declares one.
Need: TypeAlias = bool | Literal["optional"]
_LABELS = {"case": 1, "control": 0}
_LETTERS: dict[str | None, Literal["F", "M"]] = {FEMALE: "F", MALE: "M"}
_SUGGESTED_NAMES = 20


@dataclass(frozen=True)
class Entry:
    """A scan to read. ``stated_trs`` pairs each TR that the study gives with its source."""

    participant: Participant
    line: int
    file: Path
    stated_trs: tuple[tuple[float, str], ...]
    outliers: Path | None
    #: The session that the file's path names.
    session: str | None = None
    #: Where ``file`` is a stack: the row's place from 0, and the number of the table's rows.
    layer: tuple[int, int] | None = None


@dataclass
class Roster:
    """What a participants table came to.

    Somebody is in both ``entries`` and ``excluded`` only where ``exclude.scans`` names their scan.
    """

    entries: list[Entry] = field(default_factory=list)
    excluded: list[Exclusion] = field(default_factory=list)
    columns: tuple[ColumnMeaning, ...] = ()
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Record:
    """A row. ``cells`` has its standard columns, and ``others`` the rest, where present."""

    row: Row
    cells: dict[str, str]
    others: dict[str, str]
    files: tuple[Path, ...]
    layer: tuple[int, int] | None

    @property
    def scans(self) -> tuple[object, ...]:
        """What the rows that share their scans have in common. It is empty without a scan."""
        return (*self.files, self.layer) if self.files else ()


def read_roster(study_path: Path, schema: SiteSchema, *, need_diagnosis: Need) -> Roster:
    """Read the table, noting every mistake in its rows rather than stopping at the first."""
    names = {key: heading or key for key, heading in schema.columns}
    sheet = read_sheet(beside(study_path, schema.participants), names.values())
    return _RosterReader(study_path, schema, sheet, need_diagnosis).read()


def beside(file: Path, name: str) -> Path:
    """Return the path that ``file`` means by ``name``, which may have been typed on Windows."""
    return file.parent / expanded(name.replace("\\", "/").replace("\0", ""))


class _RosterReader:
    """Turns rows into scans.

    It groups them by person, merges those that share a scan, and fills missing values from the
    person's other rows.
    """

    def __init__(
        self, study_path: Path, schema: SiteSchema, sheet: Sheet, need_diagnosis: Need
    ) -> None:
        self.study_path = study_path
        self.schema = schema
        self.need_diagnosis = need_diagnosis
        declared = schema.diagnosis.case or schema.diagnosis.control
        self.reads_diagnosis = need_diagnosis is True or bool(need_diagnosis and declared)
        self.places = self._find_columns(sheet)
        self.sheet, codebook = read_codebook(sheet, self.places["participant_id"])
        with at(sheet.path):
            self.meanings = Meanings(self.sheet, self.places, schema, codebook)
        self.columns = {name: self.meanings.describe(name) for name in self.meanings.places}
        self.roster = Roster(warnings=list(self.meanings.warnings), problems=list(sheet.problems))
        if need_diagnosis:  # A table of people to predict may have fewer columns.
            self.roster.problems += [f"{study_path}: {text}" for text in self.meanings.problems]
        #: The column by which rows were given the files of their own visit.
        self.visit_column: str | None = None
        #: The columns in which some person's rows differ.
        self.changing: set[str] = set()
        #: By column, the people with no value in their scan's row, and a value in another row.
        self.only_in_other_rows: dict[str, set[str]] = defaultdict(set)
        self.excluded_sites = set(map(code, schema.exclude.sites))
        self.excluded_ids = set(map(id_key, schema.exclude.participants))
        # One wrong code often fills hundreds of rows, and is worth one message.
        self.lines_by_mistake: dict[str, list[int]] = defaultdict(list)

    def read(self) -> Roster:
        if not self.sheet.rows and not self.sheet.problems:
            raise InputError(f"{self.sheet.path}: it has a header but no rows. Export it again.")
        records = self._records()
        people = list(self._people(records))
        for rows in (rows for rows in people if len(rows) > 1):
            said = self._distinct(rows) | self._other_cells(rows)
            self.changing.update(name for name, values in said.items() if len(values) > 1)
        for rows in people:
            self._add_person(rows)
        self._note_other_rows()
        self.roster.columns = tuple(self.columns.values())
        for mistake, lines in self.lines_by_mistake.items():
            lines = sorted(set(lines))
            place = f"row{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}"
            more = f" and {len(lines) - 5:,} more" if len(lines) > 5 else ""
            self.roster.problems.append(f"{self.sheet.path}, {place}{more}: {mistake}")
        self.roster.entries.sort(key=lambda e: (e.participant.participant_id, e.file, e.layer))
        self._drop_partial_exclusions()
        self._exclude_scans()
        self._check_names_in_study_file(records)
        self._note_shared_rows(records)
        if self.need_diagnosis:
            self.roster.warnings += family_warnings([e.participant for e in self.roster.entries])
            if self.schema.columns.family is None:
                id_place = self.places["participant_id"]
                self.roster.warnings += unused_family_warnings(self.sheet, id_place)
        return self.roster

    def _find_columns(self, sheet: Sheet) -> dict[str, int]:
        """Return the place of each standard column, and refuse a table that lacks a needed one."""
        required = {"participant_id"}
        if self.reads_diagnosis:
            required.add("diagnosis")
        if self.need_diagnosis and not self.schema.site:
            required.add("site")
        if not (self.schema.scans.files or self.schema.scans.stack):
            required.add("timeseries")
        places, lacking = {}, []
        for key in Columns.model_fields:
            heading = getattr(self.schema.columns, key)
            if (heading == "" and key not in required) or (key in _IF_NAMED and not heading):
                continue
            if (place := sheet.find(heading or key)) is not None:
                places |= {} if key == SCANNER else {key: place}
            elif key in required or (heading and (self.need_diagnosis or key not in _TO_TRAIN)):
                hint = suggestion(heading or key, sheet.header)
                lacking.append(f"no column is named {quote(heading or key)}.{hint}")
        if lacking:
            raise InputError(
                f"{sheet.path}: {' Also, '.join(lacking)} Its columns are "
                f"{some(sheet.header, 20)}. Rename them, or give their names under [columns] "
                f"in {self.study_path.name}."
            )
        return places

    def _records(self) -> list[_Record]:
        def filled(row: Row, places: dict[str, int]) -> dict[str, str]:
            texts = ((key, self.meanings.text(key, row.cells[at])) for key, at in places.items())
            return {key: text for key, text in texts if text is not None}

        cells = [filled(row, self.places) for row in self.sheet.rows]
        layers = self._layers() if self.schema.scans.stack else {}
        return [
            _Record(
                row,
                row_cells,
                filled(row, self.meanings.others),
                tuple(files) * at_visit,
                layers.get(row.line),
            )
            for row, row_cells, files, at_visit in zip(
                self.sheet.rows, cells, self._files(cells), self._at_visit(), strict=True
            )
        ]

    def _layers(self) -> dict[int, tuple[int, int]]:
        """Return each row's place in the stack and the number of rows, by the row's line."""
        rows = {row.line: row for row in self.sheet.rows}
        for above, below in pairwise(rows.values()):
            line = above.line + 1 + sum(cell.count("\n") for cell in above.cells)
            if below.line > line and not self.sheet.problems:
                raise InputError(
                    f"{self.sheet.path}, row {line}: it names nobody, so it is unclear which scans "
                    "of scans.stack belong to the rows below. Fill it in, or delete it."
                )
        return {line: (place, len(rows)) for place, line in enumerate(rows)}

    def _name(self, key: str, column: str) -> str:
        """Return the name of the ``column`` that the study file's ``key`` refers to."""
        if (name := self.meanings.name_of(column)) is None:
            raise InputError(
                f"{self.study_path}: {key} names the column {quote(column)}, which "
                f"{self.sheet.path.name} lacks.{suggestion(column, self.sheet.header)}"
            )
        return name

    def _column(self, name: str) -> list[str]:
        return self.sheet.column(self.meanings.places[name])

    def _texts(self, name: str) -> list[str | None]:
        return [self.meanings.text(name, cell) for cell in self._column(name)]

    def _at_visit(self) -> list[bool]:
        """Return which rows ``scans.visit`` lets have a scan."""
        chosen = [True] * len(self.sheet.rows)
        for column, codes in self.schema.scans.visit.items():
            cells, wanted = self._column(self._name("scans.visit", column)), set(map(code, codes))
            if unknown := sorted(wanted - set(map(code, cells))):
                raise InputError(
                    f"{self.study_path}: scans.visit lists {some(unknown)}, but the column "
                    f"{quote(column)} holds {some(sorted(set(cells)))}."
                )
            chosen = [old and code(c) in wanted for old, c in zip(chosen, cells, strict=True)]
        return chosen

    def _files(self, rows: Sequence[dict[str, str]]) -> Sequence[Sequence[Path]]:
        """Return each row's scans."""
        if stack := self.schema.scans.stack:
            return [[beside(self.study_path, stack)]] * len(rows)
        if self.schema.scans.files is None:
            return [[file] if (file := self._path(cells, "timeseries")) else [] for cells in rows]
        pattern = expanded(self.schema.scans.files)
        names = {
            column: self._name("scans.files", column) for column in PLACEHOLDER.findall(pattern)
        }
        # Of two columns in the pattern, the visit's has fewer values, unless the other is the id.
        of_id, *of_visit = sorted(
            names, key=lambda c: (names[c] != "participant_id", -len(set(self._column(names[c]))))
        )
        ids = self._column(names[of_id])
        if ids == self._column("participant_id"):
            ids = [cells.get("participant_id", "") for cells in rows]
        named = {name for name in ids if not is_missing(name)}
        any_visit = pattern.replace(f"{{{of_visit[0]}}}", "*") if of_visit else pattern
        on_disk = find_scans(self.study_path.parent, any_visit, named)
        if not on_disk:
            raise InputError(
                f"{self.study_path}: no file matches scans.files = {pattern!r}. "
                "The pattern is relative to the study file."
            )
        matches = match_ids(named, on_disk)
        self.roster.warnings += matches.notes()
        self.roster.problems += [f"{self.sheet.path}: {text}" for text in matches.collisions]
        files = [matches.files.get(name, []) for name in ids]
        visits = Visits(
            ids, files, {file: self._shown(file) for row_files in files for file in row_files}
        )
        if of_visit:
            name = names[of_visit[0]]
            paired = visits.by_pattern(pattern, of_visit[0], self._texts(name))
        else:
            chosen = [self._name("scans.visit", column) for column in self.schema.scans.visit]
            columns = {name: self._texts(name) for name in [*chosen, *self.meanings.others]}
            if not (by_visit := visits.by_column(columns, chosen)):
                self.roster.warnings += visits.unpaired_warnings() if chosen else []
                return files
            name, paired = by_visit
        self.visit_column, meaning = name, self.columns[name]
        self.columns[name] = replace(meaning, reading=f"{meaning.reading}, naming each row's files")
        self.roster.warnings += visits.unclaimed_warnings(meaning.heading, paired)
        return paired

    def _shown(self, file: Path) -> str:
        """Return a path without the folders above the study's, which name nobody's visit."""
        return file.as_posix().removeprefix(f"{self.study_path.parent.as_posix()}/")

    def _path(self, cells: dict[str, str], key: str) -> Path | None:
        return beside(self.sheet.path, cells[key]) if key in cells else None

    def _people(self, records: Sequence[_Record]) -> Iterator[list[_Record]]:
        """Yield the rows of each id, apart for each site where they name several."""
        by_id = defaultdict(list)
        for record in records:
            if "participant_id" in record.cells:
                by_id[record.cells["participant_id"]].append(record)
            else:
                self._mistake(record, "participant_id is empty. Fill it in, or delete the row.")
        for rows in by_id.values():
            by_site = defaultdict(list)
            for record in rows:
                by_site[record.cells.get("site")].append(record)
            yield from by_site.values() if len(by_site.keys() - {None}) > 1 else [rows]

    def _add_person(self, rows: list[_Record]) -> None:
        """Add one person's scans to the roster, or note why the person is left out."""
        participant_id = rows[0].cells["participant_id"]
        site = next((row.cells["site"] for row in rows if "site" in row.cells), self.schema.site)
        if site is None and self.need_diagnosis:
            self._mistake(rows[0], "site is empty. Fill it in, or delete the row.")
            return
        site = site or NO_SITE

        def leave_out(kind: str, reason: str) -> None:
            self.roster.excluded.append(Exclusion(participant_id, site, kind, reason))

        by_scans = defaultdict(list)
        for record in rows:
            by_scans[record.scans].append(record)
        scanless = by_scans.pop((), [])
        if code(site) in self.excluded_sites:
            leave_out("excluded site", "the site is under exclude.sites")
        elif id_key(participant_id) in self.excluded_ids:
            leave_out("excluded by name", "the id is under exclude.participants")
        elif not by_scans:
            diagnosis = next((r.cells["diagnosis"] for r in rows if "diagnosis" in r.cells), None)
            reason = f"row {rows[0].row.line} of {self.sheet.path.name} has no scan"
            leave_out(*self._unwanted(diagnosis) or ("no scan", reason))
        else:
            in_any_row, in_scanless_rows = self._distinct(rows), self._distinct(scanless)
            fallback = in_scanless_rows | {
                key: in_any_row[key] for key in _PERSONAL if key in in_any_row
            }
            lent = self._other_cells(rows if self.visit_column else scanless)
            for scan_rows in by_scans.values():
                stated, others = self._distinct(scan_rows), self._other_cells(scan_rows)
                for name in (fallback.keys() - stated) | (lent.keys() - others):
                    self.only_in_other_rows[name].add(participant_id)
                if (sources := self._merge(scan_rows, stated, self._steady(fallback))) is None:
                    continue
                cells = {key: source.cells[key] for key, source in sources.items()}
                if unwanted := self._unwanted(cells.get("diagnosis")):
                    leave_out(*unwanted)
                else:
                    self._add_scans(scan_rows[0], sources, site, self._steady(lent) | others)

    def _steady(self, lent: dict[str, Value]) -> dict[str, Value]:
        """Drop what changes between visits, which is never taken from another visit's row."""
        return {k: value for k, value in lent.items() if k in _IDENTITY or k not in self.changing}

    def _note_other_rows(self) -> None:
        """Warn where a scan's row lacks a value that another of the person's rows has."""
        for name, ids in sorted(self.only_in_other_rows.items()):
            meaning = self.columns[name]
            gap = (
                f"For {counted(len(ids), 'person', 'people')}, such as {quote(min(ids))}, "
                f"{quote(meaning.heading)} is empty in the scan's row"
            )
            if name not in self.changing:
                warning = f"{gap}, and is taken from another row of theirs."
            else:
                outcome = "is taken from" if name in _IDENTITY else "stays missing, despite"
                warning = f"{gap}. It changes between visits, and {outcome} another visit's row."
            if name in self.places and name in self.changing and name != "timeseries":
                self.roster.warnings.append(warning)
            elif name not in self.places:
                self.columns[name] = replace(meaning, warnings=(*meaning.warnings, warning))

    def _unwanted(self, diagnosis: str | None) -> tuple[str, str] | None:
        """Return the kind of exclusion and its reason, if the diagnosis is one to leave out."""
        if self.need_diagnosis and self.meanings.group(diagnosis) == "exclude":
            return "excluded diagnosis", f"{quote(diagnosis or 'n/a')} is under diagnosis.exclude"
        return None

    def _distinct(self, rows: Sequence[_Record]) -> dict[str, list[_Record]]:
        """Return, for each standard column that the rows fill, one row for each different value."""
        if len(rows) == 1:
            return {key: [rows[0]] for key in rows[0].cells}
        said: dict[str, dict[object, _Record]] = defaultdict(dict)
        for record in sorted(rows, key=lambda record: record.row.cells):
            for key, text in record.cells.items():
                said[key].setdefault(self.meanings.value(key, text), record)
        return {key: list(records.values()) for key, records in said.items()}

    def _merge(
        self,
        scan_rows: Sequence[_Record],
        stated: dict[str, list[_Record]],
        fallback: dict[str, list[_Record]],
    ) -> dict[str, _Record] | None:
        """Return the row that gives each of a scan's cells: its own, or else the person's."""
        sources = {}
        for key, (first, *rivals) in (fallback | stated).items():
            if not rivals or key == "timeseries":
                sources[key] = first
            elif key == "diagnosis" and not self.reads_diagnosis:
                continue
            elif key in stated or key == "diagnosis" or not all(r.files for r in (first, *rivals)):
                lines = sorted(record.row.line for record in (first, rivals[0]))
                self.roster.problems.append(
                    f"{self.sheet.path}, rows {lines[0]} and {lines[1]}: "
                    f"{quote(first.cells['participant_id'])} has several rows, which give {key} "
                    f"as {quote(first.cells[key])} and {quote(rivals[0].cells[key])} for the scan "
                    f"{scan_rows[0].files[0].name}. Correct one, choose the scan's rows with "
                    'visit = { COLUMN = "VALUE" } under [scans], mark the visit\'s place in '
                    "scans.files with {COLUMN}, or name each row's own file in a timeseries "
                    "column."
                )
                return None
        return sources

    def _other_cells(self, rows: Sequence[_Record]) -> dict[str, list[str]]:
        """Return, for each other column that the rows fill, one text for each different value."""
        if len(rows) == 1:
            return {name: [text] for name, text in rows[0].others.items()}
        said: dict[str, dict[object, str]] = defaultdict(dict)
        for record in sorted(rows, key=lambda record: record.row.cells):
            for name, text in record.others.items():
                said[name].setdefault(self.meanings.value(name, text), text)
        return {name: list(texts.values()) for name, texts in said.items()}

    def _add_scans(
        self, first: _Record, sources: dict[str, _Record], site: str, others: dict[str, list[str]]
    ) -> None:
        """Add an entry for each file of ``first``, with each cell from its row in ``sources``."""
        for name, text in ((name, text) for name, texts in others.items() for text in texts):
            if mistake := self.meanings.mistake(name, text):
                self._mistake(first, mistake)
        cells = {key: source.cells[key] for key, source in sources.items()}
        numbers = {key: self._number(sources[key], key) for key in NUMBERS if key in cells}
        converted = {
            key: f"{n:g}"
            for key, n in numbers.items()
            if n and (self.meanings.converted(key) or number(cells[key]) is None)
        }
        texts = (
            {name: values[0] for name, values in others.items() if len(values) == 1}
            | cells
            | converted
        )
        tr = numbers.pop("tr", None)
        participant = Participant(
            participant_id=cells["participant_id"],
            site=site,
            label=self._label(sources.get("diagnosis", first)),
            age=numbers.get("age"),
            sex=self._sex(sources["sex"]) if "sex" in sources else None,
            iq=numbers.get("iq"),
            mean_fd=numbers.get("mean_fd"),
            scanner_vendor=cells.get("scanner_vendor"),
            field_strength=numbers.get("field_strength"),
            echo_time=numbers.get("echo_time"),
            flip_angle=numbers.get("flip_angle"),
            columns={name: texts.get(name) for name in self.columns} | {"site": site},
            family=cells.get("family"),
            differing={name: tuple(values) for name, values in others.items() if len(values) > 1},
            meanings=self.columns,
        )
        in_table = [(tr, f"{self.sheet.path.name}, row {sources['tr'].row.line}")] if tr else []
        for file in first.files:
            trs = (*in_table, *self._trs_in_study_file(site, file))
            outliers, session = self._path(cells, "outliers"), session_of(self._shown(file))
            entry = Entry(participant, first.row.line, file, trs, outliers, session, first.layer)
            self.roster.entries.append(entry)

    def _mistake(self, record: _Record, mistake: str) -> None:
        self.lines_by_mistake[mistake].append(record.row.line)

    def _number(self, record: _Record, key: str) -> float | None:
        try:
            return self.meanings.number(key, record.cells[key])
        except InputError as error:
            self._mistake(record, str(error))
            return None

    def _label(self, record: _Record) -> int | None:
        declared = self.schema.diagnosis.case and self.schema.diagnosis.control
        if not self.need_diagnosis or not declared:
            return None
        text = record.cells.get("diagnosis")
        group = self.meanings.group(text)
        if group is None and (text is not None or self.need_diagnosis is True):
            self._mistake(
                record,
                f"the diagnosis {quote(text or 'n/a')} is not in {self.study_path.name}. Correct "
                "it, or list it under [diagnosis] as case, control or exclude.",
            )
        return _LABELS.get(group or "")

    def _sex(self, record: _Record) -> Literal["F", "M"] | None:
        if (sex := self.meanings.sex(record.cells["sex"])) is None:
            self._mistake(
                record,
                f"sex is {quote(record.cells['sex'])}, and collections differ on what that means. "
                f"List it under [sex] in {self.study_path.name} as female, male or unknown.",
            )
        return _LETTERS.get(sex)

    def _trs_in_study_file(self, site: str, file: Path) -> list[tuple[float, str]]:
        return [
            (tr, f"{self.study_path.name}, scans.tr")
            for key, tr in self.schema.scans.tr.items()
            if (fnmatchcase(file.name, key) if "*" in key else code(key) == code(site))
        ]

    def _drop_partial_exclusions(self) -> None:
        """Count a person with any used scan as used, and not as left out too."""
        used = {entry.participant.participant_id for entry in self.roster.entries}
        excluded = dict.fromkeys(self.roster.excluded)
        self.roster.excluded = [e for e in excluded if e.participant_id not in used]
        if partly := [e for e in excluded if e.participant_id in used]:
            self.roster.warnings.append(
                f"Only some rows of {some(sorted({e.participant_id for e in partly}), 5)} are "
                f"used. Of another, {partly[0].reason}."
            )

    def _exclude_scans(self) -> None:
        """Leave out the scans that ``exclude.scans`` names."""
        entries, patterns = self.roster.entries, self.schema.exclude.scans
        named = {e.file for e in entries if any(is_named(e.file, each) for each in patterns)}
        self.roster.entries = [entry for entry in entries if entry.file not in named]
        used = {entry.participant.participant_id for entry in self.roster.entries}
        for entry in (entry for entry in entries if entry.file in named):
            row, reason = entry.participant, f"{entry.file.name} is under exclude.scans"
            if row.participant_id in used:
                reason = f"only the scan {reason}; the person's others are used"
            exclusion = Exclusion(row.participant_id, row.site, "excluded scan", reason)
            self.roster.excluded.append(exclusion)

    def _note_shared_rows(self, records: Sequence[_Record]) -> None:
        """Warn of repeated rows, and of rows that were merged."""
        distinct = {(record.row.cells, record.layer): record for record in records}
        if repeats := len(records) - len(distinct):
            self.roster.warnings.append(
                f"{self.sheet.path.name} has {counted(repeats, 'duplicate row')}, used once."
            )
        scans = defaultdict(list)
        for record in distinct.values():
            if record.files or not self.visit_column:
                scans[record.cells.get("participant_id")].append(record.scans)
        used = {entry.participant.participant_id for entry in self.roster.entries}
        if merged := sum(len(set(filter(None, scans[name]))) < len(scans[name]) for name in used):
            self.roster.warnings.append(
                f"{self.sheet.path.name} has several rows for a scan of "
                f"{counted(merged, 'person', 'people')}. They were merged."
            )

    def _check_names_in_study_file(self, records: Sequence[_Record]) -> None:
        """Check the study file's codes and names: a misspelt exclusion excludes nobody."""
        diagnosis = self.schema.diagnosis
        if self.reads_diagnosis and not (diagnosis.case and diagnosis.control):
            held = sorted(set(self.sheet.column(self.places["diagnosis"])))
            self.roster.problems.append(
                f"{self.study_path}: say which codes mean a case and which a control, as case = "
                f"[...] and control = [...] under [diagnosis]. The table has {some(held)}."
            )
        files = {file for record in records for file in record.files}
        for place, name in enumerate(self.schema.exclude.scans):
            if not any(is_named(file, name) for file in files):
                hint = suggestion(name, (f.name for f in files)) if place < _SUGGESTED_NAMES else ""
                self.roster.problems.append(
                    f"{self.study_path}: exclude.scans lists {quote(name)}, which matches no scan "
                    f"of the study.{hint or ' Remove it.'}"
                )
        for key, column, form in (
            ("sites", "site", code),
            ("participants", "participant_id", id_key),
        ):
            present = {record.cells[column] for record in records if column in record.cells}
            known = set(map(form, present))
            strange = [n for n in getattr(self.schema.exclude, key) if form(n) not in known]
            for place, name in enumerate(strange if present else ()):
                hint = suggestion(name, present) if place < _SUGGESTED_NAMES else ""
                self.roster.problems.append(
                    f"{self.study_path}: exclude.{key} lists {quote(name)}, which is not in "
                    f"{self.sheet.path.name}.{hint or ' Remove it.'}"
                )
