"""The default formula, which has those of its terms that the study can estimate."""

from contextlib import suppress
from itertools import combinations

import numpy as np

from feddose.analyses.states.windows import long_enough
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.message import Array, Arrays, Message
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import counts
from feddose.federation.request import Quantities, Request, Withheld
from feddose.federation.state import Memory
from feddose.stats.centring import Centred, centre
from feddose.stats.estimability import lost_terms, scan_by_scan
from feddose.stats.formula import Formula
from feddose.stats.least_squares import inverse_of
from feddose.stats.responses import Responses
from feddose.stats.values import persons_of, rows_of, values_of

DEFAULT_TERMS = ("diagnosis", "age", "sex", "mean_fd")
#: A masked sum needs this many sites that add somebody.
_LEAST_MASKED = 3


def default_formulas(whole: Formula) -> list[Formula]:
    """All that a run may make of the ``whole`` default formula."""
    lengths = range(len(DEFAULT_TERMS) + 1)
    return [whole.without(lost) for n in lengths for lost in combinations(DEFAULT_TERMS, n)]


def default_columns(site: SiteData) -> Arrays:
    """For each default term, which of the site's people have a value and a long enough scan."""
    if default_columns not in site.derived:
        person = persons_of(rows := scan_by_scan(rows_of(site.people)))
        having = site.derived[default_columns] = {}
        for name in DEFAULT_TERMS:
            having[name] = np.zeros(len(site.people), bool)
            with suppress(InputError):
                known = np.isfinite(values_of(Formula.adding([name]), rows)[:, 0])
                having[name][person[known]] = True
            having[name] &= long_enough(site)
    found: Arrays = site.derived[default_columns]
    return found


class DefaultColumns(Message):
    measured: int
    #: For each default term, the people who have it, and the sites at which anybody does.
    people: Array
    sites: Array


class AskDefaultColumns(Request[DefaultColumns]):
    reply_type = DefaultColumns
    tells = "how many people have a diagnosis, an age, a sex and a measure of head motion"

    def quantities(self, agreement: Agreement) -> Quantities:
        each = counts(len(DEFAULT_TERMS))
        return {"measured": counts(), "people": each, "sites": each}

    def answer(self, site: SiteData, memory: Memory) -> DefaultColumns | Withheld:
        if not (measured := long_enough(site).sum()):
            return Withheld()
        people = np.array([having.sum() for having in default_columns(site).values()])
        return DefaultColumns(measured=measured, people=people, sites=(people > 0) * 1.0)


def common_terms(coordinator: Coordinator, whole: Formula, *, sealed: bool) -> Formula:
    """The terms that over half of the people have, at enough sites for a ``sealed`` sum."""
    total = coordinator.sum(AskDefaultColumns())
    least_sites = min(_LEAST_MASKED, len(coordinator.contributors)) * sealed
    is_rare = (2 * total.people <= total.measured) | (total.sites < least_sites)
    return whole.without([name for name, rare in zip(DEFAULT_TERMS, is_rare, strict=True) if rare])


def estimable_design(
    coordinator: Coordinator, formula: Formula, responses: Responses
) -> Centred | None:
    """The design without the last terms that cannot be estimated, unless none is left."""
    while lost := formula.names:
        with suppress(TooFewPeopleError):
            centred = centre(coordinator, formula, responses)
            estimable = inverse_of(centred.gram)[1]
            estimable[list(centred.absorbed)] = True
            if not (lost := lost_terms(formula, estimable)):
                return centred
        formula = formula.without(lost[-1:])
    return None
