"""What a model is fitted to, and which of a site's people are in each of its sums."""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Protocol

import numpy as np

from feddose.cohort.columns import column_of
from feddose.cohort.disclosure import few, shareable_summands
from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import families_of, has_relatives
from feddose.core.errors import InputError
from feddose.core.message import Array, Message
from feddose.core.wording import quote, some
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.stats.formula import MOST_PARTS, STANDARD_LEVELS, Design, Formula, rows_of
from feddose.stats.robust import Sample

#: A term's cells come first, and then its numbers.
_CELLS = 2**MOST_PARTS
COUNTS = _CELLS + MOST_PARTS


def _unusual(values: Array) -> int:
    """How many differ from the commonest value."""
    return len(values) - int(np.unique(values, return_counts=True)[1].max())


def support(formula: Formula, values: Array) -> Array:
    """(P x ``COUNTS``), from one site's ``Formula.values``. They add over sites.

    The counts are of the people in each cell that a column compares, and of those who differ in
    each of its numbers. A site whose people share one cell compares nobody, and counts nobody.
    """
    found, parts = np.zeros((len(formula.columns), COUNTS)), formula.parts
    for counts, column in zip(found, formula.columns, strict=True):
        named = [parts[at] for at, _ in column]
        levels = {name: formula.levels[name].index(own) for name, own in named if own is not None}
        cells = values[:, [*map(formula.variables.index, levels)]]
        numbers = [values[:, formula.variables.index(name)] for name, own in named if own is None]
        if numbers or (cells != cells[0]).any():
            for at, cell in enumerate(product(*((0, level) for level in levels.values()))):
                counts[at] = (cells == cell).all(axis=1).sum()
            counts[_CELLS : _CELLS + len(numbers)] = [*map(_unusual, numbers)]
    return found


def rests_on_few(counts: Array, minimum: int) -> Array:
    """(P), from a total of ``support``."""
    return np.asarray(few(counts, minimum).any(axis=1))


def shareable_by_site(supports: Array, total: Array, minimum: int) -> Array:
    """(S x P): where each site's own estimate may be given, from the sites' ``support``."""
    by_column = [
        shareable_summands(supports[:, at], whole, lambda counts: not few(counts, minimum).any())
        for at, whole in enumerate(total)
    ]
    return np.array(by_column).T


#: The work on a family grows with the cube of its size.
LARGEST_FAMILY = 50


class Table(Protocol):
    """(people x responses), with NaN for a missing value. An array is one."""

    def __getitem__(self, rows_and_span: tuple[Array, slice], /) -> Array: ...


class Responses(Message):
    """Some numbers of each person. A subclass's name becomes part of its requests' names."""

    #: For the page to sign, such as "each connection".
    about: ClassVar[str]
    #: On a response's size. Sums resolve a billionth of it.
    bound: ClassVar[float] = 16.0

    @abstractmethod
    def size(self, agreement: Agreement) -> int: ...

    @abstractmethod
    def table(self, site: SiteData, memory: Memory) -> Table:
        """Of all the site's people. It may ``keep`` state, if it keeps what it recalls too."""

    def check(self, allowed: Allowed) -> None:
        """Raise ``UnfitError`` unless an honest run would ask for these."""

    def eligible(self, site: SiteData) -> Array:
        """Whom the model is of."""
        return np.ones(len(site.people), dtype=bool)


def small_families(people: People) -> list[list[int]]:
    families = families_of(people)
    if len(largest := max(families, key=len)) > LARGEST_FAMILY:
        raise InputError(
            f"The family of {quote(people.members[largest[0]].family)} has {len(largest):,} "
            f"people, past the limit of {LARGEST_FAMILY}. If its id stands for no family, list it "
            "as family = [...] under [gaps]."
        )
    return families


@dataclass(frozen=True)
class Included:
    """Whom a site puts into a formula's sums: all who are eligible, and have its columns."""

    site: SiteData
    formula: Formula
    #: ``Formula.values`` of all the site's people.
    values: Array
    people: Array

    @classmethod
    def of(cls, site: SiteData, formula: Formula, responses: Responses) -> "Included":
        values = formula.values(rows_of(site.people))
        return cls(
            site, formula, values, np.isfinite(values).all(axis=1) & responses.eligible(site)
        )

    @property
    def support(self) -> Array:
        return support(self.formula, self.values[self.people])

    def warnings(self) -> list[str]:
        """For the site's own officer."""
        people, formula, found = self.site.people, self.formula, []
        for name, levels in formula.levels.items():
            if tuple(levels) not in STANDARD_LEVELS.values():
                column = column_of(people, name)
                forms = set(map(column.meaning.form, levels))
                if others := [
                    own for own in column.levels() if column.meaning.form(own) not in forms
                ]:
                    found.append(
                        f"The plan lists the levels {some(levels, 20)} of {quote(name)}. This "
                        f"site also has {some(others)}, and those people count as lacking it."
                    )
        if lacking := np.isnan(self.values).any(axis=1).sum():
            found.append(
                f"The formula leaves out {lacking:,} of this site's {len(people):,} people, who "
                "lack one of its columns."
            )
        return found

    def sample(
        self, design: Design, responses: Responses, span: slice, memory: Memory, *, copies: bool
    ) -> Sample:
        """With ``copies``, near-identical scans are a family even where the study names none."""
        site, rows = self.site, np.flatnonzero(self.people)
        table = responses.table(site, memory)

        def read(chosen: Array) -> Array:
            return table[rows[chosen], span]

        related = copies or has_relatives(site.people)
        families = (
            small_families(site.people.take(rows)) if related else [[at] for at in range(len(rows))]
        )
        return Sample(design.matrix(self.values[rows]), read, span.stop - span.start, families)
