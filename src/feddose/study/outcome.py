"""A number as the outcome: each scan's value, and who is left out for lack of one."""

from dataclasses import replace
from statistics import mean

from feddose.errors import InputError
from feddose.study.cautions import Caution
from feddose.study.cells import number
from feddose.study.load import Study
from feddose.study.problems import counted, quote
from feddose.study.records import Exclusion
from feddose.study.tables.columns import cell, find_column, require_numbers, require_one_row
from feddose.study.tables.meanings import ColumnMeaning

NO_OUTCOME = "no outcome"
#: With fewer, nothing can be fitted or judged.
LEAST_PEOPLE = 10
#: Sums of squares stay exact between these sizes.
LARGEST, _LEAST_SPREAD = 1e12, 1e-9


def _value(text: str | None) -> float | None:
    value = number(text or "")
    return value if value is not None and abs(value) <= LARGEST else None


def _require_readable(study: Study, meaning: ColumnMeaning) -> None:
    rows = [entry.participant for entry in study.entries]
    texts = [text for row in rows if (text := cell(row, meaning.name)) is not None]
    require_one_row(meaning, rows)
    require_numbers(meaning, texts)
    for text in (text for text in texts if _value(text) is None):
        raise InputError(
            f"The outcome {quote(meaning.heading)} holds {text}, past the limit of {LARGEST:g}. "
            "If that marks a missing value, list it under [gaps]. Otherwise use a larger unit."
        )


def with_outcome(study: Study, *, private: bool = False) -> Study:
    """The study with each scan's value, and without the scans that have none.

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


def require_learnable(column: str, by_site: dict[str, list[float]]) -> None:
    """From the values of all the study's people."""
    values = [value for own in by_site.values() for value in own]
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
    if all(max(own) - min(own) < _LEAST_SPREAD for own in by_site.values()):
        raise InputError(
            f"The outcome {quote(column)} is constant within each site, to {_LEAST_SPREAD:g}, so "
            "a model could only learn the scanner. Choose another column, or a smaller unit."
        )
