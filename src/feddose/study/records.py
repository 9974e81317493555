"""What the rest of the program knows of a study, once its files have been read and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BaseModel, ConfigDict

Result = TypeVar("Result")

#: Two copies of one region get a large Fisher z, and not an infinite one.
_NEARLY_ONE = 1 - 1e-7


class Region(BaseModel):
    """One row of the region table. ``position`` is in MNI millimetres."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    name: str | None = None
    network: str | None = None
    position: tuple[float, float, float] | None = None


class Atlas(BaseModel):
    """The regions, in the order of every array.

    ``identified`` is false when neither a table nor a header names the regions, and the ids
    are only the columns' numbers from 1.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    regions: tuple[Region, ...]
    identified: bool = True

    @classmethod
    def numbered(cls, count: int) -> "Atlas":
        """Return an atlas whose regions are known only as columns 1 to ``count``."""
        regions = tuple(Region(id=str(number)) for number in range(1, count + 1))
        return cls(regions=regions, identified=False)


@dataclass(frozen=True)
class Participant:
    """One row of the participants table. A missing value is ``None``; ``label`` is 1 for a case."""

    participant_id: str
    site: str
    label: int | None
    age: float | None = None
    sex: Literal["F", "M"] | None = None
    iq: float | None = None
    mean_fd: float | None = None
    scanner_vendor: str | None = None
    field_strength: float | None = None
    echo_time: float | None = None
    flip_angle: float | None = None
    #: Every cell of the row as text, by standard column name where it has one, else its own.
    columns: dict[str, str | None] = field(default_factory=dict)
    #: The same for relatives, where the study names a column for it.
    family: str | None = None
    #: The columns in which the rows that share this scan disagree, with what they say.
    differing: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The table's ``ColumnMeaning``s, by the names in ``columns``.
    meanings: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    #: Where the study predicts a number: the row's, and the name of its column.
    outcome: float | None = None
    outcome_column: str | None = None
    #: By column, what is wrong with a cell. It stops only a run that uses the column and the row.
    faults: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Scan:
    """A time series on the scan's own clock, its columns in the atlas's order.

    ``series`` (volumes x regions) is finite, and zero in censored volumes and empty regions.
    ``seams`` are the volumes at which a later run starts, where runs were joined.
    ``notes`` say what is doubtful in how it was read, in words that name no person.

    A scan that was given as connectivity has no volumes, and a TR of NaN unless one was stated.
    Its ``matrix`` holds Pearson's correlations, with zero in empty regions.
    """

    series: NDArray[np.float64]
    tr: float
    kept_volumes: NDArray[np.bool_]
    present_regions: NDArray[np.bool_]
    seams: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    matrix: NDArray[np.float64] | None = None
    #: Notes that mean something only where this share of a site's scans raise them.
    hints: tuple[tuple[str, float], ...] = ()

    def correlations(self, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        """Return Pearson's r over the whole scan (N x N), with NaN in empty regions."""
        if self.matrix is not None:
            present = self.present_regions
            return np.where(np.outer(present, present), self.matrix, np.nan).astype(dtype)
        values = self.series[self.kept_volumes]
        values -= values.mean(axis=0)
        lengths = np.sqrt(np.einsum("tn,tn->n", values, values))
        columns = (values / np.where(lengths > 0, lengths, np.nan)).astype(dtype)
        return np.asarray(columns.T @ columns)

    def fisher_z(self) -> NDArray[np.float64]:
        """Return Fisher's z of each pair of regions, in the order of ``triu_indices(N, 1)``.

        It is NaN where either region is empty.
        """
        pairs = self.correlations()[np.triu_indices(len(self.present_regions), 1)]
        return np.asarray(np.arctanh(pairs.clip(-_NEARLY_ONE, _NEARLY_ONE)))


@dataclass(frozen=True)
class Exclusion:
    """A scan that was left out. ``kind`` is one of a few fixed phrases, and names no person."""

    participant_id: str
    site: str
    kind: str
    reason: str


@dataclass(frozen=True)
class UsableScan(Generic[Result]):
    """A scan that passed every check, with what was computed from it.

    Scans of one site share a ``family`` when they are one person's runs, relatives' or
    near-identical copies. It is the least participant id among them.
    """

    participant: Participant
    tr: float
    family: str
    result: Result
    #: The session that the file's path names.
    session: str | None = None


@dataclass(frozen=True)
class Screening(Generic[Result]):
    """Every scan of a study, read. ``scans`` is in an order that ignores the table's."""

    atlas: Atlas
    scans: tuple[UsableScan[Result], ...]
    excluded: tuple[Exclusion, ...]
    warnings: tuple[str, ...]
    #: The cache's entries that reading them made or used.
    cached: tuple[Path, ...] = ()
