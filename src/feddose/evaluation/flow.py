"""The flow of a study's people, which only a machine that holds them all can give."""

from collections import Counter

from feddose.cohort.holding import Cohort
from feddose.evaluation.results import Flow


def flow_of(cohort: Cohort) -> Flow:
    """Each person who has no usable scan counts once, under the first rule that met them."""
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
