"""Who a study's people are, by diagnosis, and how many were left out."""

from collections import Counter

import numpy as np

from feddose.cohort.disclosure import few
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.core.message import Array, Message
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Quantities, Request, Withheld
from feddose.federation.state import Memory
from feddose.learning.scoring.results import Characteristic, Flow

NAMES = ("age", "sex", "mean_fd", "tr")
GROUPS = ("controls", "cases", "all")


def moments(people: People) -> Array:
    """Return (groups x names x 3): how many people have each, its sum, and its sum of squares."""
    members = np.stack([people.labels == 0, people.labels == 1, np.ones(len(people), bool)])
    values = np.column_stack([people.covariate(name) for name in NAMES])
    powers = [np.where(np.isfinite(values), values**power, 0) for power in range(3)]
    return np.stack([members @ each for each in powers], axis=-1)


def _shareable(total: Array, minimum: int) -> Array:
    """The classes are given together or not at all, since either is everybody less the other."""
    people, sex = total[..., 0], NAMES.index("sex")
    small, females = few(people, minimum), total[:, sex, 1]
    small[:, sex] |= few(females, minimum) | few(people[:, sex] - females, minimum)
    small[:2] = small.any(axis=0) | few(people[2] - people[0] - people[1], minimum)
    shown: Array = total * ~small[..., None]
    return shown


def characteristics(total: Array) -> dict[str, dict[str, Characteristic]]:
    """Describe by name, and then by group. The mean of ``sex`` is the share of females."""
    return {
        name: {
            group: Characteristic(
                people=round(count),
                mean=sums / count,
                deviation=np.sqrt(max(squares - sums**2 / count, 0) / max(count - 1, 1)),
            )
            for group, (count, sums, squares) in zip(GROUPS, rows, strict=True)
            if count
        }
        for name, rows in zip(NAMES, total.swapaxes(0, 1), strict=True)
        if rows.any()
    }


class Moments(Message):
    sums: Array


class AskCharacteristics(Request[Moments]):
    reply_type = Moments
    tells = "sums of the age, sex, head motion and repetition time of cases and of controls"

    def check(self, allowed: Allowed) -> None:
        """It is about all of a site's people, whatever the split."""

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"sums": Quantity((len(GROUPS), len(NAMES), 3))}

    def answer(self, site: SiteData, memory: Memory) -> Moments | Withheld:
        if not site.is_large_enough:
            return Withheld()
        return Moments(sums=moments(site.people))


def described(coordinator: Coordinator) -> dict[str, dict[str, Characteristic]]:
    """Ask for the sites' sums, and describe those groups that are large enough."""
    total = coordinator.sum(AskCharacteristics()).sums
    return characteristics(_shareable(total, coordinator.minimum_group))


def flow_of(cohort: Cohort) -> Flow:
    """Count each person who has no usable scan once, under the first rule that met them."""
    usable = {(p.participant.site, p.participant.participant_id) for p in cohort.people.members}
    first: dict[tuple[str, str], str] = {}
    for each in cohort.excluded:
        if (each.site, each.participant_id) not in usable:
            first.setdefault((each.site, each.participant_id), each.kind)
    return Flow(
        usable=len(usable),
        left_out=dict(Counter(first.values()).most_common()),
        scans_left_out=len(cohort.excluded),
    )
