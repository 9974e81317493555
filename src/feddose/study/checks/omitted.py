"""Warnings about what a formula lacks: motion, age or sex, where the tested column goes with it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from feddose.core.wording import shareable
from feddose.study.cells import number, value_key
from feddose.study.checks.confounds import Confound
from feddose.study.checks.within import indicators, ranks, within_groups
from feddose.study.records import Participant
from feddose.study.tables.columns import cells, own_names

_TITLES = {"mean_fd": "Head motion", "age": "Age", "sex": "Sex"}
#: Numbers with no more different values may be a factor's codes, and are compared as its levels.
_MOST_CODES = 6
_NO_MOTION = (
    "The study has no column of head motion, so an effect may be one of motion. Give each scan's "
    'mean framewise displacement, name it with mean_fd = "COLUMN" under [columns], and add mean_fd '
    "to the formula."
)


def omission_warnings(scans: Sequence[Participant], tested: Sequence[str]) -> Iterator[str]:
    """Warn of each standard column that goes with a ``tested`` one, unless the model has it.

    ``scans`` has the row of each scan. People are compared within their site, as a regression
    compares them, and visits within their person.
    """
    if not (scans and tested):
        return
    if all(row.mean_fd is None for row in scans):
        yield shareable(_NO_MOTION)
    firsts = [*{row.participant_id: row for row in reversed(scans)}.values()]
    comparisons = [(firsts, [row.site for row in firsts])]
    if len(firsts) < len(scans):
        comparisons.append(([*scans], [row.participant_id for row in scans]))
    for name, title in _TITLES.items():
        for column in sorted(own_names(scans, tested) - {name}):
            if any(_goes_with(name, column, *comparison) for comparison in comparisons):
                text = (
                    f"{title} goes with {column}, and the formula lacks it, so an effect of "
                    f"{column} may be one of {title.lower()}. Add {name} to the formula."
                )
                yield shareable(text, lacking=name)


def _goes_with(name: str, column: str, rows: Sequence[Participant], groups: Sequence[str]) -> bool:
    if column == "diagnosis" and any(row.label is not None for row in rows):
        texts = [None if row.label is None else str(row.label) for row in rows]
    else:
        texts = cells(rows, column)
    triples = zip((getattr(row, name) for row in rows), texts, groups, strict=True)
    if not (known := [triple for triple in triples if None not in triple]):
        return False
    values, terms, members = zip(*known, strict=True)
    tested = within_groups(ranks(values), _design(terms), members)
    return tested is not None and Confound(name, "", *tested).notable


def _design(texts: Sequence[str]) -> NDArray[np.float64]:
    """Return the ranks of numbers, or else a column for each level."""
    levels = [value_key(text) for text in texts]
    numbers = [value for value in map(number, texts) if value is not None]
    if len(numbers) == len(texts) and len(set(levels)) > _MOST_CODES:
        return ranks(numbers)
    return indicators(levels)
