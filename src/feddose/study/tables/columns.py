"""Any column of the participants table, as numbers or as levels. Every option reads it here."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import counted, quote, some, suggestion
from feddose.study.cells import column_key, is_missing, usual_spellings, value_key
from feddose.study.records import Participant
from feddose.study.tables.levels import level_order
from feddose.study.tables.meanings import ColumnMeaning, kind_of

#: Columns that the study's codes and units have already been applied to.
_UNDERSTOOD = ("age", "sex", "iq", "mean_fd", "field_strength", "echo_time", "flip_angle")
CHOOSE_A_VISIT = 'Choose a visit with --only, or with visit = { COLUMN = "VALUE" } under [scans].'


def find_column(asked: str, meanings: Mapping[str, ColumnMeaning]) -> ColumnMeaning:
    """Find a column by its standard name or its heading, in any letter case and punctuation."""
    columns, key = meanings.values(), column_key(asked)
    for fitting in (
        [each for each in columns if each.name == asked],
        [each for each in columns if column_key(each.name) == key],
        [each for each in columns if column_key(each.heading) == key][:1],
    ):
        if len(fitting) == 1:
            meaning = fitting[0]
            if meaning.converted and key != column_key(meaning.name):
                raise InputError(
                    f"The column {quote(asked)} is converted to {meaning.unit}. Call it "
                    f"{meaning.name}, and give any number in {meaning.unit}."
                )
            return meaning
    raise InputError(
        f"The participants table has no column {quote(asked)}.{suggestion(asked, meanings)} "
        f"It has {some(meanings, 40)}."
    )


def _meaning(rows: Sequence[Participant], asked: str) -> ColumnMeaning:
    meanings = dict(rows[0].meanings if rows else {asked: ColumnMeaning(asked, asked)})
    if asked in meanings:
        return meanings[asked]
    # Sidecars add columns, and people in memory have no table.
    for name in dict.fromkeys(name for row in rows for name in row.columns.keys() - meanings):
        meanings[name] = ColumnMeaning(name, name, kind=kind_of({*_filled(rows, name)}))
    return find_column(asked, meanings)


def cell(row: Participant, name: str) -> str | None:
    """Return a row's text under a column's own ``name``, or ``None`` for a missing value."""
    if name in _UNDERSTOOD:
        if (value := getattr(row, name)) is not None:
            return str(value)
        if name not in row.meanings or not row.meanings[name].has_bands:
            return None
    text = row.columns.get(name)
    return None if text is None or (name not in row.meanings and is_missing(text)) else text


def cells(rows: Sequence[Participant], column: str) -> list[str | None]:
    """Return each row's text in a column, or ``None`` for a missing value."""
    name = _meaning(rows, column).name
    return [cell(row, name) for row in rows]


def own_names(rows: Sequence[Participant], asked: Iterable[str]) -> set[str]:
    """Return the columns' own names, however they were ``asked`` for. Unknown ones are skipped."""
    names = set()
    for column in asked:
        with suppress(InputError):
            names.add(_meaning(rows, column).name)
    return names


def changing_columns(rows: Sequence[Participant]) -> dict[str, list[str | None]]:
    """Return the columns in which one person's rows differ, with each row's value in one form."""
    changing = {}
    for name in dict.fromkeys([*_UNDERSTOOD, *(name for row in rows for name in row.columns)]):
        form = rows[0].meanings[name].form if name in rows[0].meanings else value_key
        forms = [text and form(text) for text in (cell(row, name) for row in rows)]
        if len(set(forms) - {None}) > 1:
            changing[name] = forms
    return changing


def _filled(rows: Iterable[Participant], name: str) -> list[str]:
    return [text for row in rows if (text := cell(row, name)) is not None]


def require_one_row(meaning: ColumnMeaning, rows: Iterable[Participant]) -> None:
    """Refuse a column in which the rows that share a scan disagree."""
    said = {
        row.participant_id: values for row in rows if (values := row.differing.get(meaning.name))
    }
    if said:
        person, texts = min(said.items())
        raise InputError(
            f"The column {quote(meaning.heading)} changes between the rows that share a scan, for "
            f"{counted(len(said), 'person', 'people')}: {quote(person)} has {some(texts, 3)}. Say "
            'which row a scan belongs to, with visit = { COLUMN = "VALUE" } under [scans], or '
            "mark the visit's place in scans.files with {COLUMN}."
        )


def require_numbers(meaning: ColumnMeaning, texts: Iterable[str]) -> None:
    """Refuse a column that is a declared factor, or whose ``texts`` are not all numbers."""
    if meaning.declared_factor:
        raise InputError(
            f"The study file makes {quote(meaning.heading)} a factor, and numbers are needed here."
        )
    if words := sorted({text for text in texts if meaning.number(text) is None}):
        if meaning.has_bands:
            raise InputError(
                f"Numbers are needed here, and the column {quote(meaning.heading)} holds bands: "
                f"{some(words, 4)}. Give exact numbers, or list the bands under [gaps]."
            )
        raise InputError(
            f"Numbers are needed here, and the column {quote(meaning.heading)} holds words: "
            f"{some(words, 4)}. If they mark missing values, list them under [gaps]. If they carry "
            "a unit, give the column's under [units]."
        )


@dataclass(frozen=True)
class Column:
    """Some people's values. ``meaning.kind`` says whether they are numbers or a factor's levels."""

    meaning: ColumnMeaning
    ids: tuple[str, ...]
    #: For each person, the text of each of their scans that has a value.
    texts: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, people: Sequence[Sequence[Participant]], asked: str) -> "Column":
        """Return the column that is ``asked`` for, from the rows of each person's scans."""
        rows = [row for person_rows in people for row in person_rows]
        meaning = _meaning(rows, asked)
        require_one_row(meaning, rows)
        ids = tuple(person_rows[0].participant_id for person_rows in people)
        return cls(
            meaning, ids, tuple(tuple(_filled(person_rows, meaning.name)) for person_rows in people)
        )

    def numbers(self) -> NDArray[np.float64]:
        """Return each person's number, or NaN.

        Their scans are averaged, and so are their numbers.
        """
        require_numbers(self.meaning, (text for texts in self.texts for text in texts))
        read = self.meaning.number
        values = ([read(text) or 0.0 for text in texts] or [np.nan] for texts in self.texts)
        # An exact mean, so that equal runs leave a person tied with their equals.
        means = [runs[0] if len(runs) == 1 else statistics.mean(runs) for runs in values]
        return np.array(means, dtype=np.float64)

    def levels(self) -> list[str]:
        """Return each level once: in the order of ``[levels]``, and else by ``level_order``.

        A level is spelt as it is listed, or else in its commonest way.
        """
        meaning = self.meaning
        usual = usual_spellings((text for texts in self.texts for text in texts), meaning.form)
        spelt = {meaning.form(text): text for text in usual.values()}
        declared = [level for level in meaning.levels if spelt.pop(meaning.form(level), None)]
        controls = {each for each, group in meaning.groups.items() if group == "control"}
        ranked = sorted(
            spelt, key=lambda at: level_order(at if meaning.dates else spelt[at], controls)
        )
        return declared + [spelt[form] for form in ranked]

    def places(self, levels: Sequence[str]) -> NDArray[np.intp]:
        """Return each person's place among ``levels``, or -1. Nobody may have two."""
        form = self.meaning.form
        forms = [{form(text) for text in texts} for texts in self.texts]
        if changed := [at for at, distinct in enumerate(forms) if len(distinct) > 1]:
            raise InputError(
                f"The column {quote(self.meaning.heading)} changes between the visits of "
                f"{counted(len(changed), 'person', 'people')}: {quote(self.ids[changed[0]])} has "
                f"{some(dict.fromkeys(self.texts[changed[0]]), 3)}. {CHOOSE_A_VISIT}"
            )
        place = {form(level): at for at, level in enumerate(levels)}
        return np.array(
            [place.get(distinct.pop(), -1) if distinct else -1 for distinct in forms], dtype=np.intp
        )
