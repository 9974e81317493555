"""The time in each state as the responses of a linear model, and its sums by group."""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from feddose.analyses.states.clustered import Ratios
from feddose.analyses.states.default_formula import default_columns
from feddose.analyses.states.options import MOST_STATES
from feddose.analyses.states.requests import STATES
from feddose.analyses.states.result import MEASURES
from feddose.analyses.states.windows import long_enough, scan_key
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.cohort.visits import Visits
from feddose.core.message import Array, Message, require
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Allowed, Quantities, Withheld
from feddose.federation.state import Memory
from feddose.stats.formula import Formula
from feddose.stats.least_squares import ratio
from feddose.stats.requests import FormulaRequest
from feddose.stats.responses import Observations, Responses
from feddose.study.cells import column_key

#: The seconds in one unit of a sum of exposure, so that its square stays within the bound.
EXPOSURE_UNIT = 1024


class _Times(NamedTuple):
    """Each is (rows x states), summed over a row's scans. See ``SiteWindows.time_in``."""

    windows: Array
    exposure: Array
    exits: Array
    #: The exits that the exposure would have at its scanner's rate.
    expected: Array

    @property
    def occupancy(self) -> Array:
        return ratio(self.windows, self.windows.sum(axis=1, keepdims=True))


class StateTimes(Responses):
    """Each state's occupancy, and then each state's exits over those that were expected.

    The second are weighted by the expected exits. Their test is so the score test of a Poisson
    model with a rate for each scanner, and a scan counts by its exposure.
    """

    about = "the people's time in each brain state"
    states: Annotated[int, Field(ge=2, le=MOST_STATES)]
    seed: int
    #: Whether nobody chose the formula. A site that lacks one of its columns then adds nobody.
    is_default: bool = False

    def check(self, allowed: Allowed) -> None:
        require(self.seed == allowed.seed, "seed")

    def size(self, agreement: Agreement) -> int:
        return len(MEASURES) * self.states

    def eligible(self, site: SiteData) -> Array:
        return long_enough(site)

    def observe(self, site: SiteData, formula: Formula) -> Observations:
        if not self.is_default or all(default_columns(site)[n].any() for n in formula.variables):
            return super().observe(site, formula)
        visits = Visits.of(site.people)
        values = np.full((len(visits.rows), len(formula.variables)), np.nan)
        return Observations(site, visits, formula, values, np.zeros(len(values), bool))

    def times(self, site: SiteData, memory: Memory) -> _Times:
        """From what ``AskTimeInStates`` left of each scan."""
        state = memory.final(Split(seed=self.seed), STATES)
        times = np.zeros((len(site.people), len(_Times._fields), self.states))
        if "scan_times" in state and state["scan_times"].shape[1:] == times.shape[1:]:
            of_scan = dict(zip(state["scan_keys"].tolist(), state["scan_times"], strict=True))
            for row, member in zip(times, site.people.members, strict=True):
                row += sum(of_scan.get(scan_key(scan), 0) for scan in member.scans)
        return _Times(*times.swapaxes(0, 1))

    def table(self, site: SiteData, memory: Memory) -> Array:
        times = self.times(site, memory)
        return np.hstack([times.occupancy, ratio(times.exits, times.expected)])

    def weights(self, site: SiteData, memory: Memory) -> Array:
        expected = self.times(site, memory).expected
        return np.hstack([np.ones_like(expected), expected])

    def places(self) -> list[tuple[int, int, str]]:
        """Each response's place, state and measure, state by state."""
        return [
            (at * self.states + state, state + 1, measure)
            for state in range(self.states)
            for at, measure in enumerate(MEASURES)
        ]


def grouping(formula: Formula) -> str | None:
    """The column by which people are grouped: the diagnosis, or else the formula's first factor."""
    factors = [name for name in formula.variables if name in formula.levels]
    return min(factors, key=lambda name: column_key(name) != "diagnosis", default=None)


class GroupTimes(Message):
    #: For each group, the ``Ratios`` of the responses: mean occupancies, and exits over exposure.
    ratios: Array
    #: (groups x responses).
    people: Array


class AskGroupTimes(FormulaRequest[GroupTimes]):
    """The sums behind each group's plain means, over the very people of the formula's sums."""

    reply_type = GroupTimes
    tells = "sums of the people's time in each brain state, for each group that the report draws"
    responses: StateTimes

    @property
    def groups(self) -> int:
        return len(self.formula.levels[name]) if (name := grouping(self.formula)) else 1

    def quantities(self, agreement: Agreement) -> Quantities:
        size = self.responses.size(agreement)
        ratios = Quantity((self.groups, len(Ratios._fields), size))
        return {"ratios": ratios, "people": counts(self.groups, size)}

    def answer(self, site: SiteData, memory: Memory) -> GroupTimes | Withheld:
        observed = self.responses.observe(site, self.formula)
        if not (used := observed.used).any():
            return Withheld()
        times, clusters = self.responses.times(observed.site, memory), observed.clusters()
        top = np.hstack([np.nan_to_num(times.occupancy), times.exits])
        bottom = np.hstack([np.isfinite(times.occupancy), times.exposure / EXPOSURE_UNIT])
        name, group = grouping(self.formula), np.zeros(len(used))
        if name:
            group = observed.values[:, self.formula.variables.index(name)]
        ratios, people = [], []
        for members in (used & (group == each) for each in range(self.groups)):
            inside = members[used, None]
            ratios.append(Ratios.of(top[used] * inside, bottom[used] * inside, clusters))
            people.append([observed.count(members & (column > 0)) for column in bottom.T])
        return GroupTimes(ratios=np.array(ratios), people=np.array(people))
