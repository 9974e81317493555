"""How far diagnosis goes with site, sex, age, motion and empty regions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from feddose.study.cautions import Caution
from feddose.study.checks.design import auc
from feddose.study.records import Participant
from feddose.study.spec.groups import Groups

#: A confound is worth a warning when it is unlikely by chance, and not negligible.
_NOTABLE_P = 0.01
_NOTABLE_STRENGTH = 0.1
#: Every command shows these warnings, so they name no option.
MAY_REFLECT = "A result that does not allow for it may reflect that."


@dataclass(frozen=True)
class Confound:
    """``strength`` runs from 0 to 1: Cramér's V for a category, else ``|2 AUC - 1|``."""

    variable: str
    comparison: str
    strength: float
    p_value: float

    @property
    def notable(self) -> bool:
        return self.p_value < _NOTABLE_P and self.strength >= _NOTABLE_STRENGTH

    def caution(self, subject: str, advice: str = MAY_REFLECT) -> Caution:
        """The comparison may be of a small group, so readers get the finding without it."""
        found = f"{subject} is confounded with {self.variable}"
        return Caution(f"{found}: {self.comparison}. {advice}", f"{found}. {advice}")


def confounds(
    everyone: Sequence[Participant], empty_regions: Mapping[str, int], groups: Groups
) -> list[Confound]:
    """A row for each variable that varies and is known in both classes."""
    labels = [person.label for person in everyone]
    found = [
        _of_category("site", [person.site for person in everyone], labels, groups),
        _of_category("sex", [person.sex for person in everyone], labels, groups),
        _of_number("age", [person.age for person in everyone], labels, groups),
        _of_number("motion", [person.mean_fd for person in everyone], labels, groups),
        _of_number(
            "empty regions", [empty_regions[p.participant_id] for p in everyone], labels, groups
        ),
    ]
    return [confound for confound in found if confound]


def _of_category(
    variable: str, values: Sequence[str | None], labels: Sequence[int | None], groups: Groups
) -> Confound | None:
    known = [(value, label) for value, label in zip(values, labels, strict=True) if value]
    levels, places = np.unique([value for value, _ in known], return_inverse=True)
    if len(levels) < 2 or len({label for _, label in known}) < 2:
        return None
    # scipy.stats takes a second to import, which is half of a check from the cache.
    from scipy.special import chdtrc

    table = np.zeros((len(levels), 2))
    np.add.at(table, (places, np.array([label for _, label in known])), 1)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(known)
    statistic = ((table - expected) ** 2 / expected).sum()
    shares = table[:, 1] / table.sum(axis=1)
    low, high = shares.argmin(), shares.argmax()
    return Confound(
        variable,
        f"the share of {groups.cases} is from {shares[low]:.0%} ({levels[low]}) to "
        f"{shares[high]:.0%} ({levels[high]})",
        float(np.sqrt(statistic / len(known))),
        float(chdtrc(len(levels) - 1, statistic)),
    )


def _of_number(
    variable: str, values: Sequence[float | None], labels: Sequence[int | None], groups: Groups
) -> Confound | None:
    cases, controls = (
        [v for v, label in zip(values, labels, strict=True) if label == wanted and v is not None]
        for wanted in (1, 0)
    )
    if not cases or not controls or len({*cases, *controls}) < 2:
        return None
    strength = abs(2 * auc(cases, controls) - 1)
    return Confound(
        variable,
        f"the mean is {np.mean(cases):.3g} in {groups.cases} and {np.mean(controls):.3g} in "
        f"{groups.controls}",
        strength,
        _mann_whitney(strength, cases, controls),
    )


def _mann_whitney(strength: float, cases: Sequence[float], controls: Sequence[float]) -> float:
    """The two-sided p-value, by the normal approximation with ties and continuity allowed for."""
    pairs, people = len(cases) * len(controls), len(cases) + len(controls)
    ties = np.unique([*cases, *controls], return_counts=True)[1].astype(float)
    variance = pairs / 12 * (people + 1 - (ties**3 - ties).sum() / (people * (people - 1)))
    return min(math.erfc((strength * pairs - 1) / 2 / math.sqrt(2 * variance)), 1)
