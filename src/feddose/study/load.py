"""Loading a study: its file, its two tables and its outcome. The scans are read later.

Some faults, such as one id with two diagnoses, count only among the rows that a selection keeps. So
they are sought here, and not while the table is read.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

from feddose.core.errors import InputError
from feddose.core.options import Overrides
from feddose.core.wording import Caution, counted, quote, refuse, some
from feddose.study.cells import number
from feddose.study.records import Atlas, Exclusion
from feddose.study.spec.schema import SiteSchema
from feddose.study.spec.settings import OutcomeSettings, Settings
from feddose.study.spec.study_file import read_study_file
from feddose.study.tables.columns import (
    CHOOSE_A_VISIT,
    cell,
    find_column,
    require_numbers,
    require_one_row,
)
from feddose.study.tables.meanings import ColumnMeaning
from feddose.study.tables.participants import Entry, Need, Roster, beside, read_roster
from feddose.study.tables.regions import read_atlas
from feddose.study.tables.selection import Selection
from feddose.study.tables.visits import may_differ_between_runs

NO_OUTCOME = "no outcome"
#: With fewer, nothing can be fitted or judged.
LEAST_PEOPLE = 10
#: Sums of squares stay exact between these sizes.
LARGEST, _LEAST_SPREAD = 1e12, 1e-9


@dataclass(frozen=True)
class Study:
    """A study whose file and tables have been read.

    ``atlas`` is ``None`` without a region table. ``entries`` is sorted by id and file. ``columns``
    says how each column of the participants table, and each code, was understood.
    """

    path: Path
    name: str
    settings: Settings
    minimum_group: int
    schema: SiteSchema
    atlas: Atlas | None
    entries: tuple[Entry, ...]
    excluded: tuple[Exclusion, ...]
    warnings: tuple[str, ...]
    columns: tuple[ColumnMeaning, ...] = ()
    #: Those of the ``warnings`` that depend on the settings, and on whom they select.
    reviewed: tuple[str, ...] = ()

    def with_column_warnings(self, columns: Sequence[str]) -> "Study":
        """Return the study with the warnings about these columns too."""
        warnings = _column_warnings(self.entries, self.columns, columns)
        return replace(self, warnings=tuple(dict.fromkeys([*self.warnings, *warnings])))

    def review(self, used: Sequence[Entry], selection: Selection) -> "Study":
        """Return the study with the warnings about the visits and columns of the ``used`` scans."""
        named = [
            *(rule[0].meaning.name for rule in selection.rules),
            *self.settings.named_columns(),
        ]
        reviewed = (
            *_merged_visit_warnings(used, self.columns),
            *_column_warnings(used, self.columns, named),
            *selection.warnings([entry.participant for entry in self.entries]),
        )
        kept = (warning for warning in self.warnings if warning not in self.reviewed)
        return replace(self, warnings=(*kept, *reviewed), reviewed=reviewed)


def load_study(
    path: Path,
    *,
    overrides: Overrides = (),
    need_diagnosis: Need = True,
    outcome: OutcomeSettings | None = None,
) -> Study:
    """Load a study, or raise one ``InputError`` that lists what is wrong with its tables.

    ``overrides`` are ``KEY=VALUE`` strings. Without ``need_diagnosis`` the study needs no
    diagnosis or site, and every label is ``None``. If that is "optional", a label is ``None`` only
    where the diagnosis is missing, or the study file declares none. So it is for a study that
    predicts a number. ``outcome`` takes the place of the file's, as a saved model's does.
    """
    study, problems = load_with_problems(
        path, overrides=overrides, need_diagnosis=need_diagnosis, outcome=outcome
    )
    refuse(problems)
    return study


def load_with_problems(
    path: Path,
    *,
    overrides: Overrides = (),
    need_diagnosis: Need = True,
    outcome: OutcomeSettings | None = None,
) -> tuple[Study, list[str]]:
    """Return as much of a study as can be read, and its problems. Only a bad study file raises."""
    path = Path(path)
    schema, settings = read_study_file(path, overrides)
    settings = settings.model_copy(update={"outcome": outcome or settings.outcome})
    if need_diagnosis and settings.outcome.column:
        need_diagnosis = "optional"
    try:
        roster = read_roster(path, schema, need_diagnosis=need_diagnosis)
    except InputError as error:
        roster = Roster(problems=[str(error)])
    atlas = None
    try:
        atlas = read_atlas(beside(path, schema.regions)) if schema.regions else None
    except InputError as error:
        roster.problems.append(str(error))
    study = Study(
        path=path,
        name=schema.name or path.resolve().parent.name,
        settings=settings,
        minimum_group=schema.privacy.minimum_group,
        schema=schema,
        atlas=atlas,
        entries=tuple(roster.entries),
        excluded=tuple(roster.excluded),
        warnings=tuple(roster.warnings),
        columns=roster.columns,
    )
    selection = Selection(())
    if need_diagnosis:  # Prediction selects nobody.
        with suppress(InputError):  # Refused where the selection is made.
            selection = Selection.of(settings.analysis.only, study.columns)
    used = [entry for entry in study.entries if not selection.failure(entry.participant)]
    problems = [*roster.problems, *_conflicts(used, beside(path, schema.participants))]
    return study.review(used, selection), problems


def _conflicts(entries: Iterable[Entry], table: Path) -> list[str]:
    """List the ids that are at two sites, have two diagnoses, or are in two families."""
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


def _merged_visit_warnings(entries: Iterable[Entry], columns: Sequence[ColumnMeaning]) -> list[str]:
    """Warn of people whose scans of several visits are averaged.

    Scans are of two visits if their files say so, or their rows differ as runs' do not.
    """
    telling = [each for each in columns if not may_differ_between_runs(each.name)]
    merged, changed = [], dict[str, None]()
    for scans in _by_person(entries):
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
        f"{merging}, for {counted(len(merged), 'person', 'people')}, such as "
        f"{quote(first[0].participant.participant_id)} with "
        f"{some((entry.file.name for entry in first), 2)}. {fix}"
    )
    return [Caution(text, f"{merging}.")]


def _column_warnings(
    entries: Iterable[Entry], columns: Sequence[ColumnMeaning], named: Iterable[str]
) -> list[str]:
    """Return the warnings about each column that an option names.

    An unknown name is refused elsewhere.
    """
    meanings, used = {each.name: each for each in columns}, {}
    for name in named:
        with suppress(InputError):
            meaning = find_column(name, meanings)
            used[meaning.name] = meaning
    several, warnings = _by_person(entries), list[str]()
    for meaning in used.values():
        column = f"The column {quote(meaning.heading)}"
        general = f"{column} has cells that may be misread. feddose check shows them."
        warnings += [Caution(doubt, general) for doubt in meaning.warnings]
        changed = sum(_changes(scans, meaning) for scans in several)
        if changed and meaning.kind == "number" and meaning.name != "mean_fd":
            changes = f"{column} changes between the visits or runs of"
            averaged = "so its numbers are averaged, as their scans are."
            people = counted(changed, "person", "people")
            text = f"{changes} {people}, {averaged} {CHOOSE_A_VISIT}"
            warnings.append(Caution(text, f"{changes} some people, {averaged}"))
    return warnings


def _by_person(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Return the scans of each person who has several."""
    by_id = defaultdict(list)
    for entry in entries:
        by_id[entry.participant.participant_id].append(entry)
    return [scans for scans in by_id.values() if len(scans) > 1]


def _changes(scans: Sequence[Entry], meaning: ColumnMeaning) -> bool:
    """Return whether a column's value differs between a person's scans."""
    texts = {cell(entry.participant, meaning.name) for entry in scans}
    return len({meaning.form(text) for text in texts if text is not None}) > 1


def with_outcome(study: Study, *, private: bool = False) -> Study:
    """Return the study with each scan's value, and without the scans that have none.

    If ``private``, nothing is refused for what people's values are: one that cannot be read is
    missing.
    """
    if (column := study.settings.outcome.column) is None:
        return study
    meaning = find_column(column, {each.name: each for each in study.columns})
    if meaning.name in ("diagnosis", "sex", "site", "participant_id"):
        raise InputError(
            f"The outcome {quote(column)} is the study's {meaning.name} column, and not a "
            "measure. To tell two groups apart, leave out --outcome and name them in [diagnosis]."
        )
    if not private:
        _require_readable(study, meaning)
    entries, left = [], []
    for entry in study.entries:
        row = entry.participant
        if (value := _value(cell(row, meaning.name))) is None:
            reason = f"{meaning.heading} is missing for {entry.file.name}"
            left.append(Exclusion(row.participant_id, row.site, NO_OUTCOME, reason))
        else:
            row = replace(row, outcome=value, outcome_column=meaning.name)
            entries.append(replace(entry, participant=row))
    lacking = {each.participant_id for each in left}
    lacking -= {entry.participant.participant_id for entry in entries}
    note = f"Left out for a missing {meaning.heading}: {counted(len(lacking), 'person', 'people')}."
    general = f"Those with a missing {meaning.heading} are left out."
    return replace(
        study,
        entries=tuple(entries),
        excluded=(*study.excluded, *left),
        warnings=(*study.warnings, *[Caution(note, general)] * bool(lacking)),
    )


def _require_readable(study: Study, meaning: ColumnMeaning) -> None:
    """Refuse an outcome's column unless each scan has at most one number, of a sane size."""
    rows = [entry.participant for entry in study.entries]
    texts = [text for row in rows if (text := cell(row, meaning.name)) is not None]
    require_one_row(meaning, rows)
    require_numbers(meaning, texts)
    for text in (text for text in texts if _value(text) is None):
        raise InputError(
            f"The outcome {quote(meaning.heading)} holds {text}, past the limit of {LARGEST:g}. "
            "If that marks a missing value, list it under [gaps]. Otherwise use a larger unit."
        )


def _value(text: str | None) -> float | None:
    value = number(text or "")
    return value if value is not None and abs(value) <= LARGEST else None


def require_learnable(column: str, by_site: dict[str, list[float]]) -> None:
    """Refuse an outcome that too few people have, or that does not vary within any site."""
    values = [value for at_site in by_site.values() for value in at_site]
    if len(values) < LEAST_PEOPLE:
        raise InputError(
            f"The outcome {quote(column)} is known for {counted(len(values), 'person', 'people')} "
            f"with a usable scan. That is too few: it needs {LEAST_PEOPLE}. Check the column, and "
            "see who was left out with feddose check."
        )
    if max(values) == min(values):
        raise InputError(
            f"The outcome {quote(column)} is constant: it is {mean(values):g} for everybody, so "
            "there is nothing to predict. Choose another column."
        )
    if all(max(at_site) - min(at_site) < _LEAST_SPREAD for at_site in by_site.values()):
        raise InputError(
            f"The outcome {quote(column)} is constant within each site, to {_LEAST_SPREAD:g}, so "
            "a model could only learn the scanner. Choose another column, or a smaller unit."
        )
