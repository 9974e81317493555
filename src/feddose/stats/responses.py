"""What a model is fitted to, and which of a site's people are in each of its sums.

A model is fitted to ``Observations``: rows of the design, in clusters whose errors go together.
Only this file knows that a row is a person and a cluster their relatives. ``requests`` and ``fit``
see a ``Sample``, so responses with other rows, such as visits, need only their own ``observe``.
Responses travel in each request, so one that depends on a pooled figure, as the working response
of a rate does, carries that figure as a field and is fitted by the same rounds.
"""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Protocol

import numpy as np

from feddose.cohort.disclosure import few
from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import families_of, has_relatives
from feddose.cohort.variables import column_of
from feddose.core.errors import InputError
from feddose.core.message import Array, Message, require
from feddose.core.wording import quote, some
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.stats.formula import MOST_PARTS, STANDARD_LEVELS, Design, Formula, rows_of
from feddose.stats.robust import Sample

#: In a column's support, its cells come first, and then its numbers.
_CELLS = 2**MOST_PARTS
SUPPORT_WIDTH = _CELLS + MOST_PARTS
#: The work on a cluster grows with the cube of its size.
MOST_RELATIVES = 50


class Table(Protocol):
    """Values (rows x F), with NaN for a missing one, which may be read as they are indexed."""

    def __getitem__(self, rows_and_span: tuple[Array, slice], /) -> Array: ...


@dataclass(frozen=True)
class Observations:
    """One site's rows of a model."""

    #: Each row's person.
    people: People
    formula: Formula
    #: (rows x the formula's variables), as ``Formula.values`` gives them.
    values: Array
    #: Which rows are in the sums: those that are eligible, and have every value.
    used: Array

    @property
    def support(self) -> Array:
        """The counts of people (P x ``SUPPORT_WIDTH``) behind each column. They add over sites.

        They count the people in each cell that a column compares, and those who differ in each of
        its numbers. A site whose people share one cell compares nobody, and counts nobody.
        """
        formula, values, parts = self.formula, self.values[self.used], self.formula.parts
        support = np.zeros((len(formula.columns), SUPPORT_WIDTH))
        for counts, column in zip(support, formula.columns, strict=True):
            named = [parts[at] for at, _ in column]
            levels = {name: formula.levels[name].index(level) for name, level in named if level}
            cells = values[:, [*map(formula.variables.index, levels)]]
            numbers = [values[:, formula.variables.index(n)] for n, level in named if not level]
            if numbers or (cells != cells[0]).any():
                for at, cell in enumerate(product(*((0, level) for level in levels.values()))):
                    counts[at] = (cells == cell).all(axis=1).sum()
                counts[_CELLS : _CELLS + len(numbers)] = [*map(_unusual, numbers)]
        return support

    def clusters(self, *, joins_copies: bool) -> list[list[int]]:
        """The places of each cluster's rows, among those that are used.

        With ``joins_copies``, near-identical scans are one even where the study names no relatives.
        """
        people = self.people.take(self.used)
        if not (joins_copies or has_relatives(self.people)):
            return [[at] for at in range(len(people))]
        relatives = families_of(people)
        if len(largest := max(relatives, key=len)) > MOST_RELATIVES:
            raise InputError(
                f"The family of {quote(people.members[largest[0]].family)} has {len(largest):,} "
                f"people, past the limit of {MOST_RELATIVES}. If its id stands for no family, list "
                "it as family = [...] under [gaps]."
            )
        return relatives

    def warnings(self) -> list[str]:
        """What the site's officer should know of the people who are left out."""
        people, warnings = self.people, []
        for name, levels in self.formula.levels.items():
            if tuple(levels) not in STANDARD_LEVELS.values():
                column = column_of(people, name)
                form, listed = column.meaning.form, set(map(column.meaning.form, levels))
                if others := [level for level in column.levels() if form(level) not in listed]:
                    warnings.append(
                        f"The plan lists the levels {some(levels, 20)} of {quote(name)}. This "
                        f"site also has {some(others)}, and those people count as lacking it."
                    )
        if lacking := np.isnan(self.values).any(axis=1).sum():
            warnings.append(
                f"The formula leaves out {lacking:,} of this site's {len(people):,} people, who "
                "lack one of its columns."
            )
        return warnings


def _unusual(values: Array) -> int:
    """How many values differ from the commonest."""
    return len(values) - int(np.unique(values, return_counts=True)[1].max())


def varies_within_sites(support: Array) -> Array:
    """Whether each column (P) of one variable compares anybody, from a total of ``support``."""
    # The first count is of the reference, which for a number is everybody.
    return np.asarray(support[:, 1:].any(axis=1))


def rests_on_few(support: Array, minimum: int) -> Array:
    """Whether each column (P) compares too few people, from a total of ``Observations.support``."""
    return np.asarray(few(support, minimum).any(axis=1))


class Responses(Message):
    """F numbers of each person, and the people whom they are fitted on.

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
        """The values of all the site's rows. If it keeps state, it keeps what it recalls too."""

    def check(self, allowed: Allowed) -> None:
        """Raise ``UnfitError`` unless an honest run would ask for these responses."""

    def check_formula(self, formula: Formula, allowed: Allowed) -> None:
        """Raise ``UnfitError`` unless an honest run would fit this formula to them."""
        require(formula in allowed.approved, "formula")

    @property
    def is_subgroup(self) -> bool:
        """Whether they are of a part of a study's people, which some sites may lack.

        Such a site adds zeros, so that a sealed sum is over the same sites as the whole study's.
        """
        return False

    def eligible(self, site: SiteData) -> Array:
        """Which of the site's people the model is of."""
        return np.ones(len(site.people), dtype=bool)

    def observe(self, site: SiteData, formula: Formula) -> Observations:
        """The site's rows: one for each person, with their cells of the participants table."""
        values = formula.values(rows_of(site.people))
        used = np.isfinite(values).all(axis=1) & self.eligible(site)
        return Observations(site.people, formula, values, used)

    def sample(
        self,
        site: SiteData,
        memory: Memory,
        design: Design,
        span: slice = slice(None),
        *,
        joins_copies: bool = False,
    ) -> Sample | None:
        """The numbers that the site fits, for a span of the responses. ``None`` without anybody."""
        observations = self.observe(site, design.formula)
        if not len(rows := np.flatnonzero(observations.used)):
            return None
        table = self.table(site, memory)
        return Sample(
            design.matrix(observations.values[rows]),
            lambda chosen: table[rows[chosen], span],
            len(range(self.size(site.agreement))[span]),
            observations.clusters(joins_copies=joins_copies),
        )
