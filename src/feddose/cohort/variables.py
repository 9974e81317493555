"""Any column of the participants table as a variable, and whether a cohort has those named."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feddose.cohort.holding import Cohort
from feddose.cohort.people import People
from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.core.wording import counted, quote, some
from feddose.study.cells import code, column_key, number
from feddose.study.load import Study, with_outcome
from feddose.study.records import Exclusion
from feddose.study.spec.settings import MOST_GROUPS, Subgroups
from feddose.study.tables.columns import Column
from feddose.study.tables.meanings import MOST_CODES
from feddose.study.tables.selection import Selection

UNSELECTED = "outside the selection"


def column_of(people: People, name: str) -> Column:
    """Return the people's values, over all the scans of each, to be read as numbers or levels."""
    return Column.of([(each.participant, *each.later_runs) for each in people.members], name)


def selected(study: Study, *, whole: bool = True, private: bool = False) -> Study:
    """Drop the rows that ``analysis.only`` leaves out, and those that lack the outcome.

    In one site's part, which is not the ``whole`` study, it is enough that one of a column's
    alternatives exists. If ``private``, nothing is refused for what people's values are: a row that
    cannot be compared is left out, and nobody may be left.
    """
    selection = Selection.of(study.settings.analysis.only, study.columns)
    kept = replace(study, is_private=private or study.is_private).among(selection)
    if not private:
        selection.require_sense([entry.participant for entry in study.entries], whole=whole)
    judged = [(entry, selection.failure(entry.participant)) for entry in study.entries]
    used = {entry.participant.participant_id for entry in kept.entries}
    excluded, partly_used = [], set()
    for entry, reason in judged:
        row = entry.participant
        if reason and row.participant_id in used:
            partly_used.add(row.participant_id)
            reason = f"only the scan {entry.file.name}: {reason}; the person's others are used"
        if reason:
            excluded.append(Exclusion(row.participant_id, row.site, UNSELECTED, reason))
    whom = counted(len(partly_used), "person", "people")
    note = f"The selection keeps only some visits or runs of {whom}: those whose own row meets it."
    warnings = (*kept.warnings, note) if partly_used else kept.warnings
    study = replace(kept, excluded=(*study.excluded, *excluded), warnings=warnings)
    return with_outcome(study, private=private)


def spelled_out(groups: Subgroups, people: People) -> Subgroups:
    """Fill in the column's values, or its thirds, where only the column was named."""
    column = column_of(people, groups.column)
    meaning, values = column.meaning, column.levels()
    forms = set(map(meaning.form, values))
    if absent := [each for each in groups.values if meaning.form(each) not in forms]:
        raise InputError(
            f"Nobody's {groups.column} is {some(absent)}. Its values are {some(values, 30)}."
        )
    if not groups.names():
        numeric = not meaning.declared_factor and None not in map(number, values)
        if (meaning.kind == "number" or numeric) and len(values) > MOST_CODES:
            numbers = column.numbers()
            cuts = np.nanquantile(numbers, [1 / 3, 2 / 3])
            # A column far from zero needs more digits than four to tell its thirds apart.
            far = np.abs(cuts).max() / np.nanstd(numbers)
            digits = 5 + int(np.log10(far)) if far >= 100 else 4
            thirds = {float(f"{cut:.{digits}g}") for cut in cuts}
            groups = Subgroups(column=groups.column, cuts=tuple(sorted(thirds)))
        elif 0 < len(values) <= MOST_GROUPS:
            groups = Subgroups(column=groups.column, values=tuple(values))
        else:
            raise InputError(
                f"The column {quote(groups.column)} has {len(values):,} different values, and "
                f"subgroups need 1 to {MOST_GROUPS}. Choose another, or list the values to report."
            )
    group_of(people, groups)  # Refused now, and not after the training.
    return groups


def group_of(people: People, groups: Subgroups) -> Array:
    """Return each person's place among the groups' names, or -1."""
    column = column_of(people, groups.column)
    if not groups.cuts:
        return column.places(groups.values)
    numbers = column.numbers()
    return np.where(np.isfinite(numbers), np.searchsorted(groups.cuts, numbers, "right"), -1)


def confound(people: People, name: str) -> Array:
    """Return a column as numbers, with NaN where missing. Two levels count as 0 and 1."""
    column = None if column_key(name) == "diagnosis" else column_of(people, name)
    predicted = {each.participant.outcome_column or "diagnosis" for each in people.members}
    if (canonical := column.meaning.name if column else "diagnosis") in predicted:
        raise InputError(f"The {canonical} is what the model predicts. Adjust for another column.")
    if column is None or canonical == "diagnosis":
        return people.labels.astype(np.float64)
    meaning, levels = column.meaning, column.levels()
    words = [level for level in levels if meaning.number(level) is None]
    if not words and not meaning.declared_factor:
        return column.numbers()
    if len(levels) > 2:
        raise InputError(
            f"A column to adjust for holds numbers or two levels, and {quote(name)} has "
            f"{len(levels):,} values, with {some(words or levels, 4)}. List marks for a missing "
            "value under [gaps], or make a column of 0 and 1 for each value."
        )
    order = ["M", "F"] if meaning.name == "sex" else meaning.levels or sorted(levels, key=code)
    places = column.places(order)
    return np.where(places < 0, np.nan, places)


def varies(values: Array) -> bool:
    """Say whether the values that are not missing differ."""
    return len(np.unique(values[np.isfinite(values)])) > 1


def ranks_of(values: Array) -> Array:
    """Rank along the last axis, from 1. Ties share their mean rank."""
    from scipy.stats import rankdata  # Late, since it takes a second to import.

    return np.asarray(rankdata(values, axis=-1))


def centred_ranks(values: Array) -> Array:
    """Return ranks between -1/2 and 1/2: zero where missing, and for all if none differ."""
    ranks, known = np.zeros(len(values)), np.isfinite(values)
    if varies(values):
        ranks[known] = (ranks_of(values[known]) - 0.5) / known.sum() - 0.5
    return ranks


def confound_ranks(people: People, columns: Sequence[str]) -> Array:
    """Return the ``centred_ranks`` within each site: (people x columns)."""
    ranks = np.zeros((len(people), len(columns)))
    for at, column in enumerate(columns):
        values = confound(people, column)
        for members in people.by_site().values():
            ranks[members, at] = centred_ranks(values[members])
    return ranks


def unexplained(values: Array, by: Array) -> Array:
    """Return the residuals of ``values`` (people x ...) about their line on ``by``."""
    design = np.column_stack([np.ones(len(by)), by - by.mean()])
    residuals: Array = values - design @ np.linalg.lstsq(design, values)[0]
    return residuals


def require_adjustable(cohort: Cohort) -> None:
    """Refuse a confound in which no site's people differ, or a bad covariate of the gap."""
    for column in cohort.agreement.settings.gap_columns():
        confound(cohort.people, column)
    columns = cohort.agreement.settings.analysis.adjust_for
    ranks = confound_ranks(cohort.people, columns)
    for column in np.array(columns)[~ranks.any(axis=0)]:
        raise InputError(
            f"There is nothing to adjust for in {quote(column)}: at no site do people differ "
            "in it. Confounds are taken out within sites, and the default method removes the "
            "differences between sites already."
        )


def with_groups_spelled_out(cohort: Cohort) -> Cohort:
    """Return the cohort with every subgroup's values or cuts listed in its settings."""
    settings = cohort.agreement.settings
    groups = tuple(spelled_out(each, cohort.people) for each in settings.reporting.subgroups)
    reporting = settings.reporting.model_copy(update={"subgroups": groups})
    spelled = {"settings": settings.model_copy(update={"reporting": reporting})}
    return replace(cohort, agreement=cohort.agreement.model_copy(update=spelled))


def require_answerable_at_site(cohort: Cohort) -> None:
    """Refuse a site's table if it cannot give the columns that the settings name."""
    settings = cohort.agreement.settings
    for column in (*settings.analysis.adjust_for, *settings.gap_columns()):
        confound(cohort.people, column)
    for groups in settings.reporting.subgroups:
        group_of(cohort.people, groups)
