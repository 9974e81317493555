"""What a model is fitted to, and which of a site's people are in each of its sums.

A model is fitted to ``Observations``: rows of the design, in batches that each have an intercept,
and in clusters whose errors go together. Only this file knows that a row is a person or a visit, a
batch a scanner, and a cluster a person with their relatives. ``requests`` and ``fit`` see a
``Sample``.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, Protocol

import numpy as np

from feddose.cohort.disclosure import few
from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import families_of
from feddose.cohort.variables import column_of
from feddose.cohort.visits import Visits
from feddose.core.errors import InputError
from feddose.core.message import Array, Message, require
from feddose.core.wording import quote, some
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.stats.design import Design
from feddose.stats.formula import MOST_PARTS, STANDARD_LEVELS, Formula
from feddose.stats.robust import Sample
from feddose.stats.values import changing_people, rows_of, values_of

#: In a column's support, its cells come first, and then its numbers.
CELLS = 2**MOST_PARTS
SUPPORT_WIDTH = CELLS + MOST_PARTS
#: The work on a cluster grows with the cube of its size.
MOST_RELATIVES, MOST_CLUSTERED_ROWS = 50, 200


class Table(Protocol):
    """Values (rows x F), with NaN for a missing one, which may be read as they are indexed."""

    def __getitem__(self, rows_and_span: tuple[Array, slice], /) -> Array: ...


def _of_table(formula: Formula, rows: People) -> Array:
    return values_of(formula, rows_of(rows))


@dataclass(frozen=True)
class Observations:
    """One site's rows of a model."""

    #: The site as its responses see it: with a member of ``people`` for each row.
    site: SiteData
    visits: Visits
    formula: Formula
    #: (rows x the formula's variables), as ``values_of`` gives them.
    values: Array
    #: Which rows are in the sums: those that are eligible, and have every value.
    used: Array

    @classmethod
    def of(
        cls, site: SiteData, formula: Formula, read: Callable[[Formula, People], Array] = _of_table
    ) -> "Observations":
        """Everybody's rows. Where a variable changes within people, each visit is one.

        ``read`` gives the ``values`` of some rows.
        """
        key = cls, read, formula.planned.model_dump_json(), formula.by_visit
        if key not in site.derived:
            rows, visits = rows_at(site, formula.table_columns, apart=True)
            values = read(formula, visits.rows)
            are_apart = formula.by_visit or any(each.is_split for each in formula.derived.values())
            if rows is not site and not (are_apart or changing_people(values, visits.person).any()):
                rows, visits = rows_at(site, formula.table_columns, apart=False)
                values = read(formula, visits.rows)
            site.derived[key] = rows, visits, values
        rows, visits, values = site.derived[key]
        return cls(rows, visits, formula, values, np.isfinite(values).all(axis=1))

    def count(self, rows: Array) -> int:
        """How many people have any of these rows."""
        return len(np.unique(self.visits.person[rows]))

    @property
    def support(self) -> Array:
        """The counts of people (P x ``SUPPORT_WIDTH``) behind each column. They add over sites.

        They count the people in each cell that a column compares, and those who differ in each of
        its numbers. A batch whose rows share one cell compares nobody, and counts nobody.
        """
        formula, parts, batch = self.formula, self.formula.parts, self.visits.batch
        batches = [self.used & (batch == each) for each in np.unique(batch[self.used])]
        support = np.zeros((len(formula.columns), SUPPORT_WIDTH))
        for counts, column in zip(support, formula.columns, strict=True):
            named = [parts[at] for at, _ in column]
            compared = {
                name: [*map(formula.levels[name].index, (formula.reference(name), level))]
                for name, level, _ in named
                if level
            }
            cells = self.values[:, [*map(formula.variables.index, compared)]]
            numbers = [formula.variables.index(part.name) for part in named if not part.level]
            behind = np.zeros((SUPPORT_WIDTH, len(cells)), dtype=bool)
            for rows in batches:
                if numbers or (cells[rows] != cells[rows][0]).any():
                    for at, cell in enumerate(product(*compared.values())):
                        behind[at, rows] = (cells[rows] == cell).all(axis=1)
                    for at, number in enumerate(numbers, CELLS):
                        behind[at, rows] = _unusual(self.values[rows, number])
            counts[:] = [self.count(rows) if rows.any() else 0 for rows in behind]
        return support

    def clusters(self) -> list[list[int]]:
        """The places of each cluster's rows, among those that are used.

        A cluster is a person's rows, with those of any relatives and near-identical scans.
        """
        rows = self.site.people.take(self.used)
        clusters = families_of(rows)
        for cluster in (each for each in clusters if len(each) > MOST_RELATIVES):
            family, people = rows.members[cluster[0]].family, self.visits.person[self.used][cluster]
            if len(set(people)) > MOST_RELATIVES:
                raise InputError(
                    f"The family of {quote(family)} has {len(set(people)):,} people, past the "
                    f"limit of {MOST_RELATIVES}. If its id stands for no family, list it as "
                    "family = [...] under [gaps]."
                )
            if len(cluster) > MOST_CLUSTERED_ROWS:
                raise InputError(
                    f"{quote(family)}, with any relatives, has {len(cluster):,} visits, past the "
                    f"limit of {MOST_CLUSTERED_ROWS}. Choose some with --only."
                )
        return clusters

    def warnings(self) -> list[str]:
        """What the site's officer should know of the people who are left out."""
        warnings = []
        for name, levels in self.formula.levels.items():
            if tuple(levels) not in STANDARD_LEVELS.values():
                column = column_of(self.site.people, name)
                form, listed = column.meaning.form, set(map(column.meaning.form, levels))
                if others := [level for level in column.levels() if form(level) not in listed]:
                    warnings.append(
                        f"The plan lists the levels {some(levels, 20)} of {quote(name)}. This "
                        f"site also has {some(others)}, and those people count as lacking it."
                    )
        people = len(set(self.visits.person))
        if lacking := people - self.count(~np.isnan(self.values.sum(axis=1))):
            warnings.append(
                f"The formula leaves out {lacking:,} of this site's {people:,} people, who "
                "lack one of its columns."
            )
        return warnings


def rows_at(site: SiteData, columns: list[str], *, apart: bool) -> tuple[SiteData, Visits]:
    """The ``Visits`` of a site, and the site with a member for each. Both are made once."""
    if (key := (Visits, frozenset(columns), apart)) not in site.derived:
        visits = Visits.of(site.people, columns, apart=apart)
        is_split = len(visits.rows) > len(site.people)
        site.derived[key] = replace(site, people=visits.rows) if is_split else site, visits
    made: tuple[SiteData, Visits] = site.derived[key]
    return made


def _unusual(values: Array) -> Array:
    """Which values differ from the commonest."""
    distinct, counts = np.unique(values, return_counts=True)
    return np.asarray(values != distinct[counts.argmax()])


def varies_within_sites(support: Array) -> Array:
    """Whether each column (P) of one variable compares anybody, from a total of ``support``."""
    # The first count is of the reference, which for a number is everybody.
    return np.asarray(support[:, 1:].any(axis=1))


def rests_on_few(support: Array, minimum: int) -> Array:
    """Whether each column (P) compares too few people, from a total of ``Observations.support``."""
    return np.asarray(few(support, minimum).any(axis=1))


class Responses(Message):
    """F numbers of each row, and the people whom they are fitted on.

    They travel in each request. A subclass's name becomes part of its requests' names.
    """

    #: For the page to sign, such as "each connection".
    about: ClassVar[str]
    #: On a response's size. Sums resolve a billionth of it.
    bound: ClassVar[float] = 16.0

    @abstractmethod
    def size(self, agreement: Agreement) -> int:
        """F, the number of responses."""

    @abstractmethod
    def table(self, site: SiteData, memory: Memory) -> Table:
        """The values of each member of ``site.people``, which may be a person's one visit."""

    def weights(self, site: SiteData, memory: Memory) -> Array | None:
        """For weighted least squares: (rows x F), positive wherever the table has a value.

        Over all the sites they should average about one.
        """
        return None

    def corrected_with(self, agreement: Agreement) -> Array:
        """For each response (F), a number from zero. Those that share one are corrected as one."""
        return np.zeros(self.size(agreement), dtype=np.intp)

    def check(self, allowed: Allowed) -> None:
        """Raise ``UnfitError`` unless an honest run would ask for these responses."""

    def check_formula(self, formula: Formula, allowed: Allowed) -> None:
        """Raise ``UnfitError`` unless an honest run would fit this ``planned`` formula to them."""
        require(formula in allowed.approved, "formula")

    @property
    def is_subgroup(self) -> bool:
        """Whether they are of a part of a study's people, which some sites may lack.

        Such a site adds zeros, so that a sealed sum is over the same sites as the whole study's.
        """
        return False

    def eligible(self, site: SiteData) -> Array:
        """Which members of ``site.people`` the model is of."""
        return np.ones(len(site.people), dtype=bool)

    def observe(self, site: SiteData, formula: Formula) -> Observations:
        """The site's rows, with their cells of the participants table."""
        everybody = Observations.of(site, formula)
        return replace(everybody, used=everybody.used & self.eligible(everybody.site))

    def sample(
        self, site: SiteData, memory: Memory, design: Design, span: slice = slice(None)
    ) -> Sample | None:
        """The numbers that the site fits, for a span of the responses. ``None`` without anybody."""
        observed = self.observe(site, design.formula)
        if not len(rows := np.flatnonzero(observed.used)):
            return None
        table, weights = self.table(observed.site, memory), self.weights(observed.site, memory)
        return Sample(
            design.matrix(observed.values[rows]),
            lambda chosen: table[rows[chosen], span],
            len(range(self.size(site.agreement))[span]),
            observed.clusters(),
            batches=observed.visits.batch[rows],
            persons=observed.visits.person[rows],
            weights=None if weights is None else weights[rows, span],
        )
