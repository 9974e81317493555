"""What ``fit`` takes beside the scans, checked as a table is: ``y``, sites, groups, age and sex."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from feddose.cohort.people import People, Person
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.core.wording import at, quote, some
from feddose.estimators.scans import per_scan
from feddose.study.cells import parse_number
from feddose.study.load import LARGEST
from feddose.study.records import Atlas, Participant

_SEXES: dict[str, Any] = {"f": "F", "female": "F", "m": "M", "male": "M"}
_GROUPS_ARE = (
    "groups marks one person's or one family's scans. To hold out sites, give them to the splitter "
    "alone, with set_fit_request(groups=False), and pass them to fit as sites."
)


def _without_missing(values: Any, count: int, name: str) -> list[Any]:
    listed = per_scan(values, count, name)
    if gaps := [place for place, value in enumerate(listed) if pd.isna(value)]:
        raise InputError(f"{name}[{gaps[0]}] is missing (NaN). Fill it in, or leave that scan out.")
    return listed


def two_classes(y: Any, count: int) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the sorted labels, and each scan's place among them."""
    if y is None:
        raise InputError("The classifier requires y to be passed, but the target y is None.")
    labels = _without_missing(y, count, "y")
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError(f"y mixes text and numbers: {some(dict.fromkeys(labels))}. Use one kind.")
    classes, places = np.unique(labels, return_inverse=True)
    if len(classes) != 2:
        raise InputError(
            f"y has {len(classes)} class{'es' * (len(classes) > 1)}: {some(classes, 5)}. "
            "Only binary classification is supported, and no continuous target. To predict a "
            "number, use FedDOSERegressor."
        )
    return classes, places


def numbers_of(y: Any, count: int) -> list[float]:
    if y is None:
        raise InputError("The regressor requires y to be passed, but the target y is None.")
    values = _without_missing(y, count, "y")
    if unusable := [
        v for v in values if not (isinstance(v, Real | np.bool_) and abs(float(v)) <= LARGEST)
    ]:
        raise InputError(
            f"y holds {some(dict.fromkeys(unusable), 5)}. Give numbers within {LARGEST:g} of "
            "zero, or use FedDOSEClassifier for classes."
        )
    return [*map(float, values)]


def names_of(values: Any, count: int, name: str) -> list[str]:
    """Return sites or groups as text, with ``1`` and ``1.0`` the same."""
    firsts: dict[Any, str] = {}
    return [firsts.setdefault(value, str(value)) for value in _without_missing(values, count, name)]


def _age(value: Any) -> float | None:
    if pd.isna(value):
        return None
    return parse_number("age", repr(float(value)) if isinstance(value, Real) else str(value))


def _sex(value: Any) -> Any:
    if pd.isna(value):
        return None
    if (word := str(value).strip().casefold()) not in _SEXES:
        raise InputError(f"sex holds {value!r}. Use F and M: number codes differ between studies.")
    return _SEXES[word]


def people_of(count: int, sites: Any, age: Any, sex: Any) -> list[Participant]:
    names = [str(None)] * count if sites is None else names_of(sites, count, "sites")
    ages, sexes, people = per_scan(age, count, "age"), per_scan(sex, count, "sex"), []
    for place in range(count):
        with at(f"For X[{place}]"):
            years, letter = _age(ages[place]), _sex(sexes[place])
        columns = {"age": None if years is None else str(years), "sex": letter}
        people.append(
            Participant(f"X[{place}]", names[place], None, years, letter, columns=columns)
        )
    return people


def networks_of(networks: Any, atlas: Atlas) -> list[str | None]:
    """Return each region's network, from a list in the regions' order or by their labels."""
    ids = [region.id for region in atlas.regions]
    indexed = isinstance(networks, pd.Series) and set(ids) <= set(map(str, networks.index))
    named_index = isinstance(networks, pd.Series) and networks.index.inferred_type == "string"
    if isinstance(networks, Mapping) or (atlas.identified and (indexed or named_index)):
        by_label = {str(label): network for label, network in networks.items()}
        if lacking := [label for label in ids if label not in by_label]:
            raise InputError(
                f"networks has no entry for {quote(lacking[0])}. Give it one, or None."
            )
        networks = [by_label[label] for label in ids]
    if networks is not None and len(networks) != len(ids):
        raise InputError(f"networks has {len(networks)} entries for {len(ids)} regions.")
    return [None if pd.isna(n) else str(n) for n in per_scan(networks, len(ids), "networks")]


def _singly(people: People) -> People:
    """Make each scan a unit of its own."""
    rows = ((each, replace(each.participant, family=None)) for each in people.members)
    return People(tuple(replace(p, participant=row, family=row.participant_id) for p, row in rows))


def _as_relatives(people: People) -> People:
    """Groups that hold different outcomes are families, and no one person's runs."""
    classes = {(each.family, each.participant.label, each.outcome) for each in people.members}
    if len(classes) == len({each.family for each in people.members}):
        return people
    rows = ((each, replace(each.participant, family=each.family)) for each in people.members)
    return People(tuple(replace(person, participant=row) for person, row in rows))


def with_usable_groups(
    people: People, split: Split, folds: int, minimum: int
) -> tuple[People, list[str]]:
    """Return the people without any group that is a whole site, and the warnings.

    The inner folds calibrate the model. With one fold, its head has nobody to train on.
    """

    def filled(group: People) -> int:
        return len(set(split.inner_folds(group, folds, minimum)))

    members, whole, few, usable = list[Person](), [], [], False
    for site, chosen in people.by_site().items():
        group = _as_relatives(people.take(chosen))
        units, singly = len({each.family for each in group.members}), _singly(group)
        if units == 1 and len(group) >= max(minimum, 2):
            group = singly
            whole.append(site)
        elif filled(group) < filled(singly) and (units < folds or filled(group) == 1):
            few.append(site)
        usable |= filled(group) > 1
        members += group.members

    def where(sites: list[str]) -> str:
        return f" at {some(sites)}" if len(people.by_site()) > 1 else ""

    if few and not usable:
        raise InputError(
            f"groups leaves too few units{where(few)} for two inner folds, so the "
            f"model could not be calibrated. {_GROUPS_ARE}"
        )
    warnings = {
        f"groups puts all the scans{where(whole)} in one group, which leaves no inner folds. So it "
        f"is ignored there, and each scan is its own unit. {_GROUPS_ARE}": whole,
        f"groups leaves too few units{where(few)} to fill {folds} inner folds, so the predictions "
        f"are poorly calibrated. {_GROUPS_ARE}": few,
    }
    return People(tuple(members)), [text for text, sites in warnings.items() if sites]
