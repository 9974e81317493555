"""What a model is fitted to, and which of a site's people are in each of its sums."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from feddose.cohort.columns import column_of
from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.resampling import families_of, has_relatives
from feddose.cohort.setup import Agreement
from feddose.errors import InputError
from feddose.federation.request import Terms
from feddose.federation.state import Memory
from feddose.linear.formula import STANDARD_LEVELS, Design, Formula, rows_of
from feddose.linear.robust import Sample
from feddose.linear.support import support
from feddose.message import Array, Message
from feddose.study.problems import quote, some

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

    def check(self, terms: Terms) -> None:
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
