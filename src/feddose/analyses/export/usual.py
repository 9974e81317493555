"""What ComBat keeps by default: the diagnosis, age and sex, as far as the sites have them."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Self

import numpy as np

from feddose.analyses.export.fitting import LEAST_PEOPLE, NO_TERMS
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.variables import column_of
from feddose.core.errors import InputError
from feddose.core.message import Array, Message
from feddose.core.wording import quote
from feddose.federation.fixed_point import counts
from feddose.federation.request import Quantities
from feddose.federation.state import Memory
from feddose.stats.estimability import scan_by_scan
from feddose.stats.formula import STANDARD_LEVELS, Formula
from feddose.stats.requests import FormulaRequest
from feddose.stats.responses import Responses
from feddose.stats.syntax import Parsed, parse
from feddose.stats.values import rows_of
from feddose.study.cells import column_key
from feddose.study.spec.settings import MOST_GROUPS
from feddose.study.tables.columns import Column, own_names

USUAL = "diagnosis", "sex", "age"
_STANDARD_NAMES = {name: name for name in USUAL}
_OF_AGE = "spline(age)", "age", "within(age)"
_USUAL_TERMS = " + ".join([*_OF_AGE, "sex"])
#: Where the study file names no diagnosis, a column of such a heading is kept as one.
_DIAGNOSIS_HEADINGS = "diagnosis", "dx", "dx_group", "diagnostic_group", "research_group", "group"
#: Age is kept as a curve only with this many people, and this many different ages at some site.
_LEAST_FOR_A_CURVE, _LEAST_AGES = 30, 5
#: In years. Visits that are closer are taken to repeat one measurement on another scanner.
_LEAST_INTERVAL = 0.25


def usual_formula(levels: Mapping[str, Sequence[str]], *, diagnosis: bool) -> Formula:
    """All the terms that the default chooses from. A factor whose levels are listed is one."""
    listed = {_STANDARD_NAMES.get(column_key(name), name): given for name, given in levels.items()}
    factors = [n for n, given in listed.items() if tuple(given) != STANDARD_LEVELS.get(n)]
    first = dict.fromkeys([*["diagnosis"] * diagnosis, *factors])
    parts = Parsed([((name, 1),) for name in first], factors, {}), parse(_USUAL_TERMS)
    return Formula.joining(parts, listed)


def usual_parts(whole: Formula) -> list[Formula]:
    """Every formula that the default may come to. The first has all the columns."""
    unchosen = product(["age", "spline(age)"], ["within(age)", ""], ["", "diagnosis"], ["", "sex"])
    ageless = product(*([term] for term in _OF_AGE), ["", "diagnosis"], ["", "sex"])
    return [whole.without(terms) for terms in (*unchosen, *ageless)]


def diagnostic_groups(people: People) -> dict[str, tuple[str, ...]]:
    """The column of diagnoses with its groups, if these are more than cases and controls.

    A group of a few people is not listed, and counts as missing.
    """
    scans = scan_by_scan(rows_of(people))
    named = (own_names([row for (row,) in scans], [heading]) for heading in _DIAGNOSIS_HEADINGS)
    if not (name := next((name for names in named for name in names), None)):
        return {}
    column = Column.of(scans, name)
    places, groups, labels = column.places(levels := column.levels()), [], set()
    for at, level in enumerate(levels):
        rows = [scans[row][0] for row in np.flatnonzero(places == at).tolist()]
        if len({(row.site, row.participant_id) for row in rows}) >= LEAST_PEOPLE:
            groups.append(level)
            labels.add(rows[0].label)
    are_more = max(len(labels - {None}), 1) < len(groups) <= MOST_GROUPS
    return {name: tuple(groups)} if are_more else {}


def groups_to_keep(cohort: Cohort) -> dict[str, tuple[str, ...]]:
    """A whole study's ``diagnostic_groups``, unless they are only each site's own words."""
    groups, sites = diagnostic_groups(cohort.people), [site.people for site in cohort.sites()]
    if not groups or any(map(diagnostic_groups, sites)):
        return groups
    if "diagnosis" not in groups:
        return {}  # A column that only looks like one, and names the sites' cohorts.
    controls = column_of(cohort.people.take(cohort.people.labels == 0), "diagnosis").levels()
    return {} if len(controls) > 1 and all(0 in each.labels for each in sites) else groups


class Usual(Message):
    """Counts from which the default formula follows. Arrays run over ``USUAL``."""

    people: float
    #: (2 x 2): the people with each of the standard levels of the diagnosis, and of sex.
    levels: Array
    #: The sites at which enough people have each column, too few do, and people differ in it.
    having: Array
    lacking: Array
    varying: Array
    #: The sites with enough different ages for a curve.
    many_ages: float
    #: The people who changed scanner as they aged.
    moved: float

    @classmethod
    def of(cls, site: SiteData, responses: Responses) -> Self:
        observed = responses.observe(site, NO_TERMS)
        rows, used = observed.site.people, observed.used
        values = np.array([rows.labels, rows.covariate("sex"), rows.covariate("age")])
        known = np.isfinite(values) & used
        distinct = np.array([len(set(v[has])) for v, has in zip(values, known, strict=True)])
        having = np.array([observed.count(has) >= LEAST_PEOPLE for has in known])
        person, batch = observed.visits.person, observed.visits.batch
        aged = (known[-1] & (person == each) for each in np.flatnonzero(np.bincount(person) > 1))
        moved = (
            len(set(batch[has])) > 1 and np.ptp(values[-1, has]) >= _LEAST_INTERVAL for has in aged
        )
        levels = [[observed.count(used & (v == at)) for at in (0, 1)] for v in values[:2]]
        return cls(
            people=observed.count(used),
            levels=np.array(levels, dtype=float),
            having=having * 1.0,
            lacking=~having * float(used.any()),
            varying=(distinct > 1) * 1.0,
            many_ages=float(distinct[-1] >= _LEAST_AGES),
            moved=float(sum(moved)),
        )

    def people_by_level(self) -> dict[str, Array]:
        """The people of each level of the standard factors that anybody has."""
        return {name: each for name, each in zip(USUAL, self.levels, strict=False) if each.any()}

    def formula(self, whole: Formula) -> tuple[Formula, list[str]]:
        """As much of the ``whole`` default as can be kept, and a warning for each column less."""
        is_curve = self.many_ages and self.people >= _LEAST_FOR_A_CURVE
        unchosen, warnings = ["age" if is_curve else "spline(age)"], []
        unchosen += ["within(age)"] * (self.moved < LEAST_PEOPLE)
        for at, name in enumerate(USUAL):
            if name not in whole.names or whole.levels.get(name) != STANDARD_LEVELS.get(name):
                continue
            if not self.having[at] or (name != "age" and not self.levels[at].all()):
                pass  # Nobody differs in it, so there is nothing to say.
            elif name != "diagnosis" and not self.varying[at]:
                warnings.append(not_kept(name, "it varies within no site"))
            elif not self.lacking[at]:
                continue
            elif name == "sex":
                warnings.append(not_kept(name, "a site lacks it"))
            else:
                raise _lacked(name, "One of the sites")
            unchosen += _OF_AGE if name == "age" else [name]
        return whole.without(unchosen), warnings


class AskUsual(FormulaRequest[Usual]):
    reply_type = Usual
    tells = (
        "how many people have each diagnosis and sex, how many changed scanner, and whether "
        "people differ in age"
    )

    def quantities(self, agreement: Agreement) -> Quantities:
        of_sites = dict.fromkeys(("having", "lacking", "varying"), counts(len(USUAL)))
        single = dict.fromkeys(("people", "many_ages", "moved"), counts())
        return single | of_sites | {"levels": counts(2, 2)}

    def answer(self, site: SiteData, memory: Memory) -> Usual:
        return Usual.of(site, self.responses)


def not_kept(column: str, reason: str) -> str:
    return (
        f"ComBat does not keep {quote(column)}, since {reason}. The sites' differences in it are "
        "removed with their others, so test it only within sites."
    )


def require_at_every_site(counts: Mapping[str, Usual]) -> None:
    """On one machine: name the site of which a run would only learn that it lacks a column."""
    for name in "diagnosis", "age":
        at = USUAL.index(name)
        if any(usual.varying[at] for usual in counts.values()):
            for site in (site for site, usual in counts.items() if usual.lacking[at]):
                raise _lacked(name, f"Site {quote(site)}")


def _lacked(column: str, who: str) -> InputError:
    return InputError(
        f"{who} has {quote(column)} for fewer than {LEAST_PEOPLE} people, so ComBat would take its "
        "effect for that site's. Fill it in, leave the site out, or name the other columns with "
        "--keep."
    )
