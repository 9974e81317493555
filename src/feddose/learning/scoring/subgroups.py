"""The groups of people that get metrics of their own: by sex, by age band, and by named columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from feddose.cohort.disclosure import shareable_parts
from feddose.cohort.people import People
from feddose.cohort.variables import group_of
from feddose.core.message import Array
from feddose.learning.scoring.results import GroupMetrics
from feddose.study.spec.settings import ReportingSettings

SEXES = ("M", "F")
DIAGNOSES = ("controls", "cases")
#: A group with fewer people, or fewer in a class, has no intervals.
LEAST_FOR_INTERVALS = 10


@dataclass(frozen=True)
class Breakdown:
    """Several partitions of the people. An array over groups lists theirs one after another."""

    reporting: ReportingSettings
    #: Whether the diagnosis is the last partition, as it is where the outcome is a number.
    by_diagnosis: bool = False

    @property
    def names(self) -> list[Sequence[str]]:
        """The names of each partition's groups."""
        of_columns = (column.names() for column in self.reporting.subgroups)
        return [SEXES, self.reporting.band_names(), *of_columns, *[DIAGNOSES] * self.by_diagnosis]

    def __len__(self) -> int:
        return sum(map(len, self.names))

    def members(self, people: People) -> Array:
        """Return a mask (groups x people). A missing value is in none of a partition's groups."""
        places = [
            people.covariate("sex"),
            people.age_bands(self.reporting.age_bands),
            *(group_of(people, column) for column in self.reporting.subgroups),
            *[people.labels] * self.by_diagnosis,
        ]
        partitions = zip(places, self.names, strict=True)
        return np.vstack([np.arange(len(names))[:, None] == place for place, names in partitions])

    def shareable(self, sizes: Array, people: float, minimum: int) -> Array:
        """Return which groups may be written, from their sizes over all the sites."""
        partitions = np.split(sizes, np.cumsum([*map(len, self.names)])[:-1])
        return np.concatenate([shareable_parts(part, minimum, people) for part in partitions])

    def fields(self, metrics: Iterable[GroupMetrics | None], withheld: Array) -> dict[str, Any]:
        """Sort each group's metrics into the fields of a ``MethodResult``.

        ``withheld`` marks the groups that have people, but too few to be written.
        """
        remaining = iter(metrics)
        by_sex, by_age, *others = (
            {name: group for name, group in zip(names, remaining, strict=False) if group}
            for names in self.names
        )
        columns = [each.column for each in self.reporting.subgroups]
        titled = zip(["Sex", "Age", *columns, "Diagnosis"], self.names, strict=False)
        full_names = (f"{title}: {name}" for title, names in titled for name in names)
        return {
            "by_sex": by_sex,
            "by_age": by_age,
            "by_diagnosis": others.pop() if self.by_diagnosis else {},
            "by_column": dict(zip(columns, others, strict=True)),
            "withheld": tuple(compress(full_names, withheld)),
        }
