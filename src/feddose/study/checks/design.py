"""Warnings about who is in a study: sites that lack a class, and columns that reveal the label."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from feddose.study.cautions import Caution, shareable
from feddose.study.cells import number
from feddose.study.problems import counted, quote, some
from feddose.study.records import Participant
from feddose.study.spec.groups import Groups

#: The columns that the model can see, besides the scan.
PHENOTYPES = ("age", "sex", "iq", "mean_fd")
_LEAST_CLASS = 5
#: A column gives the label away when its values, or their absence, separate the classes this well.
_REVEALING_GAP = 0.5
_REVEALING_AUC = 0.95


def people(rows: Iterable[Participant]) -> list[Participant]:
    """One row for each person with a label, however many runs they have."""
    firsts: dict[str, Participant] = {}
    for row in rows:
        if row.label is not None:
            firsts.setdefault(row.participant_id, row)
    return list(firsts.values())


def design_warnings(rows: Sequence[Participant], minimum_group: int, groups: Groups) -> list[str]:
    everyone = people(rows)
    sites: dict[str, Counter[int | None]] = defaultdict(Counter)
    for person in everyone:
        sites[person.site][person.label] += 1
    warnings: list[str] = []
    for site, counts in sorted(sites.items()):
        is_small = counts.total() < 2 * minimum_group
        if len(counts) == 1:
            text = (
                f"Site {quote(site)} has only {groups.cases if counts[1] else groups.controls}, so "
                "the groups cannot be compared there."
                + " Its scanner is confounded with diagnosis."
                * (len(sites) > 1)
            )
            warnings.append(Caution(text) if is_small else shareable(text))
        if is_small:
            usable = counted(counts.total(), "usable person", "usable people")
            risk = "chance alone can confound so small a site with diagnosis."
            text = (
                f"Site {quote(site)} has only {usable}. Groups under {minimum_group} "
                f"(privacy.minimum_group) are withheld, and {risk}"
            )
            warnings.append(Caution(text, f"Site {quote(site)} has few people, and {risk}"))
    for name, how in revealing_columns(everyone, PHENOTYPES).items():
        found = f"The column {quote(name)} gives the diagnosis away"
        fix = f'so fill it in for everyone, or drop it with {name} = "" under [columns].'
        text = f"{found}: {how}. A model may see it, {fix}"
        warnings.append(Caution(text, f"{found}, and a model may see it."))
    return warnings


def unused_column_warnings(everyone: Sequence[Participant]) -> list[str]:
    names = dict.fromkeys(name for person in everyone for name in person.columns)
    standard = {"participant_id", "diagnosis", *PHENOTYPES}
    revealing = revealing_columns(everyone, [name for name in names if name not in standard])
    if not revealing:
        return []
    name, how = next(iter(revealing.items()))
    found = f"These columns give the diagnosis away: {some(revealing, 30)}."
    fix = "The model does not see them; do not map one to a phenotype under [columns]."
    return [Caution(f"{found} For {quote(name)}, {how}. {fix}", f"{found} {fix}")]


def revealing_columns(everyone: Sequence[Participant], names: Iterable[str]) -> dict[str, str]:
    """The columns that all but state the diagnosis, each with how it does."""
    groups = [[person for person in everyone if person.label == label] for label in (1, 0)]
    if min(map(len, groups)) < _LEAST_CLASS:
        return {}
    found = {}
    for name in names:
        cells = [[text for p in group if (text := p.columns.get(name))] for group in groups]
        cases, controls = (len(c) / len(group) for c, group in zip(cells, groups, strict=True))
        values = [[value for value in map(number, texts) if value is not None] for texts in cells]
        if abs(cases - controls) >= _REVEALING_GAP:
            found[name] = f"it exists for {cases:.0%} of cases and {controls:.0%} of controls"
        elif min(map(len, values)) >= 2 * _LEAST_CLASS:
            separation = 0.5 + abs(auc(*values) - 0.5)
            if separation >= _REVEALING_AUC:
                found[name] = f"its value alone has an AUC of {separation:.2f}"
    return found


def auc(cases: Sequence[float], controls: Sequence[float]) -> float:
    """The chance that a case's value exceeds a control's, ties counting half."""
    ordered = np.sort(controls)
    below = np.searchsorted(ordered, cases, "left") + np.searchsorted(ordered, cases, "right")
    return float(below.mean() / (2 * len(controls)))
