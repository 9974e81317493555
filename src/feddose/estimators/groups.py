"""Whether the ``groups`` of a fit leave enough units for its inner folds."""

from dataclasses import replace

from feddose.cohort.people import People, Person
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.core.wording import some

_MEANING = (
    "groups marks one person's or one family's scans. To hold out sites, give them to the splitter "
    "alone, with set_fit_request(groups=False), and pass them to fit as sites."
)


def _singly(people: People) -> People:
    rows = ((each, replace(each.participant, family=None)) for each in people.members)
    return People(tuple(replace(p, participant=row, family=row.participant_id) for p, row in rows))


def _as_relatives(people: People) -> People:
    """Groups that hold different outcomes are families, and no one person's runs."""
    classes = {(each.family, each.participant.label, each.outcome) for each in people.members}
    if len(classes) == len({each.family for each in people.members}):
        return people
    rows = ((each, replace(each.participant, family=each.family)) for each in people.members)
    return People(tuple(replace(person, participant=row) for person, row in rows))


def fit_for_inner_folds(
    people: People, split: Split, folds: int, minimum: int
) -> tuple[People, list[str]]:
    """The people, without any group that is a whole site, and the warnings.

    The inner folds calibrate the model. With one fold, its head has nobody to train on.
    """

    def filled(own: People) -> int:
        return len(set(split.inner_folds(own, folds, minimum)))

    members, whole, few, usable = list[Person](), [], [], False
    for site, chosen in people.by_site().items():
        own = _as_relatives(people.take(chosen))
        units, singly = len({each.family for each in own.members}), _singly(own)
        if units == 1 and len(own) >= max(minimum, 2):
            own = singly
            whole.append(site)
        elif filled(own) < filled(singly) and (units < folds or filled(own) == 1):
            few.append(site)
        usable |= filled(own) > 1
        members += own.members

    def at(sites: list[str]) -> str:
        return f" at {some(sites)}" if len(people.by_site()) > 1 else ""

    if few and not usable:
        raise InputError(
            f"groups leaves too few units{at(few)} for two inner folds, so the "
            f"model could not be calibrated. {_MEANING}"
        )
    warnings = {
        f"groups puts all the scans{at(whole)} in one group, which leaves no inner folds. So it is "
        f"ignored there, and each scan is its own unit. {_MEANING}": whole,
        f"groups leaves too few units{at(few)} to fill {folds} inner folds, so the predictions "
        f"are poorly calibrated. {_MEANING}": few,
    }
    return People(tuple(members)), [text for text, sites in warnings.items() if sites]
