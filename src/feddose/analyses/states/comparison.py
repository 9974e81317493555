"""Occupancy and dwell time as the responses of a linear model, and their means by group."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import stdtrit

from feddose.analyses.states.options import MOST_STATES
from feddose.analyses.states.requests import STATES
from feddose.analyses.states.result import MEASURES, GroupTime, Tests
from feddose.analyses.states.windows import long_enough
from feddose.cohort.disclosure import shareable_parts
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.core.message import Array, Message, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Quantities, Withheld
from feddose.federation.state import Memory
from feddose.stats.centring import centre
from feddose.stats.estimability import estimable_formula
from feddose.stats.fit import Fit, Regression
from feddose.stats.formula import STANDARD_LEVELS, Formula
from feddose.stats.requests import FormulaRequest
from feddose.stats.responses import Responses
from feddose.stats.rows import LEVEL, Row, finite
from feddose.stats.values import Rows, values_of
from feddose.study.cells import column_key

#: The step under whose name these are sent.
TESTING = "tests"
DEFAULT_TERMS = ("diagnosis", "age", "sex", "mean_fd")
#: Of each measure in a sum, so that both are near one.
_UNITS = dict(zip(MEASURES, (1, 1024), strict=True))


def default_terms(rows: Rows) -> list[str]:
    """The default terms that over half of the people have, and that can be estimated together."""
    terms: list[str] = []
    for name in DEFAULT_TERMS:
        formula = Formula.adding([*terms, name])
        with suppress(InputError):
            estimable_formula(formula, rows)
            if np.isfinite(values_of(formula, rows)[:, -1]).mean() > 0.5:
                terms.append(name)
    return terms


class StateTimes(Responses):
    """The time in each state, measure by measure, as ``AskTimeInStates`` left it at the site.

    The logarithms of the dwell times come last. They are what is tested, since dwell times are
    skewed, and a noisier scanner shortens them by a factor.
    """

    about = "the people's time in each brain state"
    states: Annotated[int, Field(ge=2, le=MOST_STATES)]
    seed: int

    def check(self, allowed: Allowed) -> None:
        require(self.seed == allowed.seed, "seed")

    def size(self, agreement: Agreement) -> int:
        return (len(MEASURES) + 1) * self.states

    def eligible(self, site: SiteData) -> Array:
        return long_enough(site)

    def table(self, site: SiteData, memory: Memory) -> Array:
        measures, shape = (
            memory.final(Split(seed=self.seed), STATES),
            (len(site.people), self.states),
        )
        if any(name not in measures or measures[name].shape != shape for name in MEASURES):
            return np.full((len(site.people), self.size(site.agreement)), np.nan)
        occupancy, dwell = (measures[name] / unit for name, unit in _UNITS.items())
        return np.hstack([occupancy, dwell, np.log(dwell)])

    def places(self) -> Iterator[tuple[int, int, str]]:
        """Each response's place, state and measure, state by state."""
        for state in range(self.states):
            for at, measure in enumerate(MEASURES):
                yield at * self.states + state, state + 1, measure


def grouping(formula: Formula) -> str | None:
    """The column by which people are grouped: the diagnosis, or else the formula's first factor."""
    factors = [name for name in formula.variables if name in formula.levels]
    return min(factors, key=lambda name: column_key(name) != "diagnosis", default=None)


class GroupTimes(Message):
    #: (3 x groups x responses): the people, and the sums of their values and of the squares.
    powers: Array


class AskGroupTimes(FormulaRequest[GroupTimes]):
    """The sums behind each group's plain means, over the very people of the formula's sums."""

    reply_type = GroupTimes
    tells = "sums of the people's time in each brain state, for each group that the report draws"
    responses: StateTimes

    @property
    def groups(self) -> tuple[str, ...]:
        return self.formula.levels[name] if (name := grouping(self.formula)) else ("everyone",)

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"powers": Quantity((3, len(self.groups), self.responses.size(agreement)))}

    def answer(self, site: SiteData, memory: Memory) -> GroupTimes | Withheld:
        observations = self.responses.observe(site, self.formula)
        if not observations.used.any():
            return Withheld()
        table = self.responses.table(site, memory)
        used = observations.used[:, None] & np.isfinite(table)
        name, group = grouping(self.formula), np.zeros(len(table))
        if name:
            group = observations.values[:, self.formula.variables.index(name)]
        members = group == np.arange(len(self.groups))[:, None]
        powers = [members @ np.where(used, table**power, 0) for power in range(3)]
        return GroupTimes(powers=np.array(powers))


def _level_names(formula: Formula, agreement: Agreement) -> dict[str, tuple[str, ...]]:
    """Each factor's levels, in the study's own words."""
    words: dict[tuple[str, ...], tuple[str, ...]] = {
        STANDARD_LEVELS["diagnosis"]: tuple(agreement.settings.reporting.groups),
        STANDARD_LEVELS["sex"]: ("male", "female"),
    }
    return {name: words.get(levels, levels) for name, levels in formula.levels.items()}


def _group_times(
    coordinator: Coordinator, asked: AskGroupTimes, groups: Sequence[str]
) -> Iterator[GroupTime]:
    powers = coordinator.sum(asked).powers
    for at, state, measure in asked.responses.places():
        shown = shareable_parts(powers[0, :, at], coordinator.minimum_group)
        for group, (people, total, squares) in compress(
            zip(groups, powers[..., at].T, strict=True), shown
        ):
            mean, unit, margin = total / people, _UNITS[measure], np.nan
            if people > 1:
                error = np.sqrt(max(squares / people - mean**2, 0) / (people - 1))
                margin = stdtrit(people - 1, 1 - LEVEL / 2) * error
            yield GroupTime(
                state=state,
                measure=measure,
                group=group,
                people=people,
                mean=unit * mean,
                low=finite(unit * (mean - margin)),
                high=finite(unit * (mean + margin)),
            )


def _rows(fit: Fit, times: StateTimes) -> Iterator[Row]:
    """State by state. A dwell time has its estimate in seconds, and the tests of its logarithm."""
    for at, state, measure in times.places():
        tested = at if measure == "occupancy" else at + times.states
        for test in range(len(fit.tests)):
            row = fit.row(test, tested, state=state, measure=measure)
            in_units = {
                name: finite(fit.table[name][test, at] * _UNITS[measure])
                for name in ("estimate", "standard_error", "low", "high")
            }
            # A q-value would count each dwell time twice.
            rest = {"log_estimate": None if tested == at else row.estimate, "q_value": None}
            yield row.model_copy(update=in_units | rest)


def compare(coordinator: Coordinator, formula: Formula, states: int, permutations: int) -> Tests:
    """Regress the time in each state. A term's p-values are corrected over states and measures."""
    times = StateTimes(states=states, seed=coordinator.address.split.seed)
    asked, factor = AskGroupTimes(responses=times, formula=formula), grouping(formula)
    levels = _level_names(formula, coordinator.agreement)
    groups = tuple(_group_times(coordinator, asked, levels[factor] if factor else asked.groups))
    if not formula.terms:
        return Tests(groups=groups)
    centred = centre(coordinator, formula, times)
    fit = Regression(times, permutations).fit(coordinator, centred)
    return Tests(
        formula=str(formula),
        people=centred.people,
        permutations=permutations,
        rows=tuple(_rows(fit, times)),
        levels=levels,
        grouped_by=factor,
        groups=groups,
        withheld=fit.withheld,
    )
