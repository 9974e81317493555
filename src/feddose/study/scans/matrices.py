"""From a square table to a scan's correlations, or to the reason that it holds none.

Correlations of real signals have no negative eigenvalue, which tells most other matrices apart.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import quote, some
from feddose.study.records import Scan
from feddose.study.scans import shrinkage
from feddose.study.scans.readers.raw import RawSeries
from feddose.study.scans.scan import UnusableValuesError
from feddose.study.spec.schema import Kind

Square: TypeAlias = NDArray[np.float64]

PEARSON = "Give Pearson's correlations of every pair of regions, or their Fisher z."
_WORDS = {"correlation": "correlations", "fisher-z": "Fisher's z"}
#: What a word in a file's name says that it holds.
_NOT_PEARSON = {"partial": "partial correlations", "tangent": "a tangent matrix"}
_NAMED_PEARSON = re.compile(r"^(?!.*cov).*(pearson|correlation)", re.IGNORECASE)
#: A matrix that lacks a greater share of its pairs was thresholded, and is not merely damaged.
_MOST_HOLES = 0.05
#: No value is trusted beyond this, which half precision or three digits leave.
_ROUNDING = 1e-3
#: Fisher's z of a one that was clipped to 0.99 or more, and of one that was only rounded.
_CLIPPED_ONE, _ROUNDED_ONE = 2.6, (7.0, 19.1)
#: Fewer regions have too few eigenvalues to show a pattern.
_LEAST_REGIONS = 10


class _WrongKindError(InputError):
    """The matrix is sound, but of the other kind."""


def evident_kind(raw: RawSeries) -> Kind | None:
    """Return what a matrix shows itself to be.

    Small values around an empty diagonal could be either.
    """
    diagonal = _diagonal(raw.values)
    above_one = np.any(np.abs(_pairs(_whole(raw.values))) > 1 + _ROUNDING)
    if raw.is_fisher_z or above_one or diagonal.max() > _CLIPPED_ONE:
        return "fisher-z"
    return "correlation" if diagonal.any() else None


def require_pearson(name: str, values: Square) -> None:
    """Refuse a file's matrix that is of neither kind."""
    numbers = [str(number) for number in range(1, len(values) + 1)]
    try:
        scan_from_matrix(values, "correlation", numbers, math.nan, name)
    except _WrongKindError:
        scan_from_matrix(values, "fisher-z", numbers, math.nan, name)


def scan_from_matrix(
    values: Square, kind: Kind, names: Sequence[str], tr: float, file_name: str = ""
) -> Scan:
    """Return a scan of regions x regions. A region whose row is all zero or NaN is empty.

    The file's name tells what the values of few regions hide.
    """
    for word, content in _NOT_PEARSON.items():
        if word in file_name.casefold():
            raise InputError(f"by its name, it holds {content}. {PEARSON}")
    values = _whole(values)
    between = np.nan_to_num(values) != 0
    np.fill_diagonal(between, False)
    present = between.any(axis=0) | between.any(axis=1)
    correlations = np.zeros_like(values)
    scan = matrix_scan(correlations, present, tr)
    if not present.any():
        return scan
    among, names = np.ix_(present, present), list(compress(names, present))
    table = _Table.of(values[among], kind, names, file_name)
    table.require_kind()
    table.require_signals()
    unshrunk = table.unshrunk()
    correlations[among] = (table.correlations if unshrunk is None else unshrunk).clip(-1, 1)
    notes, hints = [*table.notes(names)], [*table.hints()]
    if unshrunk is not None:
        notes.append(shrinkage.UNDONE)
    elif table.is_regular and shrinkage.is_named_shrunk(file_name):
        hints.append(shrinkage.BY_NAME)
    elif table.is_regular and shrinkage.seems_shrunk(table.eigenvalues):
        hints.append(shrinkage.BY_VALUES)
    return replace(scan, notes=tuple(notes), hints=tuple(hints))


def matrix_scan(correlations: Square, present: NDArray[np.bool_], tr: float) -> Scan:
    """Return the scan that has these correlations, and no volumes."""
    no_volumes = np.zeros((0, len(correlations)))
    return Scan(no_volumes, tr, np.zeros(0, dtype=bool), present, matrix=correlations)


@dataclass(frozen=True)
class _Table:
    """A symmetric table of present regions, read as its stated ``kind``."""

    kind: Kind
    correlations: Square
    diagonal: Square
    largest: float
    #: In rising order: those of ``correlations``, and those that the other kind would give.
    eigenvalues: Square
    other_eigenvalues: Square
    #: How far rounding may have moved an eigenvalue.
    tolerance: float

    @classmethod
    def of(cls, values: Square, kind: Kind, names: Sequence[str], file_name: str) -> "_Table":
        """Read a table as ``kind``, and refuse what is asymmetric, thresholded or a covariance."""
        diagonal, values = _diagonal(values), values.clip(-1e100, 1e100)
        np.fill_diagonal(values, 0)
        step = _last_digit(_pairs(values))
        _require_symmetry(values, step, names)
        values, identity = (values + values.T) / 2, np.eye(len(values))
        tolerance = 0.8 * math.sqrt(len(values)) * step
        if not _is_usual(diagonal):
            _require_no_variances(values, diagonal, tolerance, file_name)
            diagonal = np.zeros_like(diagonal)
        _require_every_pair(_pairs(values), step)
        both = np.stack([values, np.tanh(values)][:: 1 if kind == "correlation" else -1]) + identity
        eigenvalues, other_eigenvalues = np.linalg.eigvalsh(both)
        return cls(
            kind,
            both[0],
            diagonal,
            float(np.abs(values).max()),
            eigenvalues,
            other_eigenvalues,
            tolerance,
        )

    @property
    def _is_plainly_z(self) -> bool:
        return self.largest > 1 + _ROUNDING or self.diagonal.max() > _CLIPPED_ONE

    def _is_unsound(self, eigenvalues: Square) -> bool:
        """Return whether an eigenvalue is too negative for a correlation matrix.

        A mean of runs' Fisher z is a little unsound, the more so the more regions it has.
        """
        return bool(eigenvalues[0] < -self.tolerance - np.clip(len(eigenvalues) / 200, 0.1, 0.5))

    def require_kind(self) -> None:
        """Refuse a table that is plainly of the other kind."""
        if self._is_plainly_z:
            if self.kind == "fisher-z":
                return
            if self._is_unsound(self.other_eigenvalues):
                raise UnusableValuesError(
                    f"it has values up to {self.largest:.3g}, beyond 1. {PEARSON}"
                )
            sign = "it has values above 1"
        elif self.kind == "fisher-z" and np.allclose(self.diagonal, 1, atol=_ROUNDING):
            sign = "its diagonal is 1, and no value is larger"
        elif self._other_kind_fits():
            sign = "by its eigenvalues"
        else:
            return
        other = "fisher-z" if self.kind == "correlation" else "correlation"
        raise _WrongKindError(
            f"it holds {_WORDS[other]}, not {_WORDS[self.kind]} ({sign}). "
            f'Set kind = "{other}" under [scans], or --kind {other}.'
        )

    def _other_kind_fits(self) -> bool:
        """Return whether only the other kind gives the zero eigenvalues that real series do.

        Short or filtered series have such eigenvalues.
        """
        stated, other = (
            np.sum(np.abs(e) <= self.tolerance) for e in (self.eigenvalues, self.other_eigenvalues)
        )
        if self.other_eigenvalues[0] < -self.tolerance:
            return False
        unsound = self._is_unsound(self.eigenvalues) and not self.diagonal.any()
        return bool(other >= 3 + 2 * stated or (unsound and not self._may_be_partial))

    @property
    def _may_be_partial(self) -> bool:
        """Whether the largest eigenvalue is near 2, which partial correlations never exceed."""
        return bool(1.6 < self.eigenvalues[-1] <= 2 + self.tolerance)

    @property
    def _sums_near_one(self) -> bool:
        """Whether a region's values sum to near 1, as partial correlations of one signal do."""
        return bool(self.correlations.sum(axis=0).mean() - 1 > 0.6)

    def require_signals(self) -> None:
        """Refuse partial correlations, and values that no signals could have."""
        least, many = self.eigenvalues[0], len(self.eigenvalues) >= 3 * _LEAST_REGIONS
        negative = least < -self.tolerance - _ROUNDING
        if self._may_be_partial and (negative or (many and self._sums_near_one)):
            raise InputError(f"by its eigenvalues, it holds partial correlations. {PEARSON}")
        if self._is_unsound(self.eigenvalues):
            raise UnusableValuesError(
                f"no signals could have these correlations, whose least eigenvalue is {least:.2g}. "
                f"They may be absolute, harmonised or z-scored. {PEARSON}"
            )

    @property
    def is_regular(self) -> bool:
        """Whether no eigenvalue is zero. A matrix with one that is was not shrunk."""
        return bool(self.eigenvalues[0] > max(self.tolerance, _ROUNDING))

    def unshrunk(self) -> Square | None:
        """Return the correlations before shrinkage, where the eigenvalues show its weight."""
        weight = self.is_regular and shrinkage.evident_shrinkage(self.eigenvalues, self.tolerance)
        if not weight:
            return None
        before = (self.correlations - weight * np.eye(len(self.correlations))) / (1 - weight)
        # Regions that would become copies were made alike, as in a matrix of blocks.
        return before if np.mean(np.tril(before > 1 - _ROUNDING, -1).any(axis=1)) < 0.25 else None

    def notes(self, names: Sequence[str]) -> Iterator[str]:
        """Yield what is worth a warning in this one matrix."""
        if copies := list(compress(names, np.tril(self.correlations > 1 - 1e-6, -1).sum(axis=1))):
            yield (
                f"it has what looks like a copy of another region under {some(copies, 3)}. Take "
                "it out of the matrix and the region table."
            )

    def hints(self) -> Iterator[tuple[str, float]]:
        """Yield what is worth a warning only if the given share of a site's matrices show it."""
        if self.kind == "fisher-z" and not self._is_plainly_z:
            yield "no value is above 1, so they may hold correlations and not Fisher's z.", 1
        if self._may_be_partial and self._sums_near_one:
            yield f"by their eigenvalues, they may hold partial correlations. {PEARSON}", 1


def _whole(values: Square) -> Square:
    """Return both triangles, where the file has one."""
    for turned in values, values.T:
        if not np.tril(np.nan_to_num(turned), -1).any():
            return np.where(np.tri(len(values), dtype=bool), turned.T, turned)
    return values


def _diagonal(values: Square) -> Square:
    """Return the diagonal, with zero where it is missing or is what subtracting I leaves."""
    trace = 1e-5 * min(1, np.abs(np.nan_to_num(values)).max())
    return np.where(np.abs(values.diagonal()) > trace, values.diagonal(), 0)


def _pairs(values: Square) -> NDArray[np.float64]:
    return np.asarray(values[np.triu_indices(len(values), 1)])


def _is_usual(diagonal: NDArray[np.float64]) -> bool:
    """Return whether a diagonal holds ones, zeros, nothing, or Fisher's z of a one."""
    odd = diagonal[(diagonal != 0) & (np.abs(diagonal - 1) > _ROUNDING) & (diagonal != np.inf)]
    rounded = (odd > _ROUNDED_ONE[0]) & (odd < _ROUNDED_ONE[1])
    return bool(rounded.all() or (odd.min() > _CLIPPED_ONE and np.ptp(odd) < _ROUNDING))


def _require_no_variances(
    between: Square, diagonal: NDArray[np.float64], tolerance: float, file_name: str
) -> None:
    """Refuse an unusual diagonal, unless it is a filler or each region's correlation within itself.

    The latter lie between about 0 and 1, where a tangent matrix's have either sign. As variances
    they would be too small for the values ``between`` the regions.
    """
    # Standardised series have variances of nearly 1, by whether one divides by T or T - 1.
    if np.all(np.abs(diagonal - diagonal[0]) < _ROUNDING) and abs(diagonal[0] - 1) > 0.1:
        return
    if np.all((diagonal > -0.1) & (diagonal < _CLIPPED_ONE)) and 0.05 < np.median(diagonal) < 0.95:
        least = np.linalg.eigvalsh(between + np.diag(diagonal))[0]
        if least < -tolerance - 0.05 * diagonal.mean() or _NAMED_PEARSON.match(file_name):
            return
    raise InputError(
        f"its diagonal runs from {diagonal.min():.3g} to {diagonal.max():.3g}, so it is a "
        f"covariance, precision or tangent matrix, not a correlation matrix. {PEARSON}"
    )


def _last_digit(values: NDArray[np.float64]) -> float:
    """Return the step to which values were rounded.

    The largest show it also for significant digits.
    """
    sizes = np.sort(np.abs(values[np.abs(values) < _ROUNDED_ONE[0]]))[-100:]
    for step in 10.0 ** -np.arange(1, 6):
        if np.all(np.abs(sizes - step * np.round(sizes / step)) < 2e-7):
            return float(step)
    return _ROUNDING / 2 if np.all(sizes == sizes.astype(np.float16)) else 1e-6


def _require_symmetry(values: Square, step: float, names: Sequence[str]) -> None:
    if len(holes := np.argwhere(np.isnan(values))):
        row, column = holes[0]
        is_damage = len(holes) <= max(2, _MOST_HOLES * values.size)
        raise (UnusableValuesError if is_damage else InputError)(
            f"it has no value for {quote(names[row])} with {quote(names[column])}, though both "
            f"regions have others, as if it was thresholded. {PEARSON}"
        )
    gaps = np.abs(values - values.T) / np.maximum(1, np.abs(values))
    if gaps.max() > max(1.5 * step, _ROUNDING):
        row, column = divmod(int(gaps.argmax()), len(gaps))
        raise InputError(
            f"it is not symmetric: {quote(names[row])} with {quote(names[column])} is "
            f"{values[row, column]:.3g} one way and {values[column, row]:.3g} the other, as with "
            f"regression weights or a time series. {PEARSON}"
        )


def _require_every_pair(pairs: NDArray[np.float64], step: float) -> None:
    """Refuse a thresholded, binary or absolute matrix.

    Rounding makes no more zeros than it makes of each value beside zero.
    """
    zeros, sizes = int(np.count_nonzero(pairs == 0)), np.abs(pairs)
    beside = np.count_nonzero((sizes > 0) & (sizes < 2.5 * step)) / 4
    binary = len(pairs) > 3 and np.all(np.isin(pairs, (-1, 0, 1)))
    if binary or zeros > 3 * beside + 2 + 0.5 * math.sqrt(step * len(pairs) * 100):
        raise InputError(
            f"it was thresholded: {zeros / len(pairs):.0%} of its pairs of regions are exactly "
            f"zero. {PEARSON}"
        )
    if pairs.min() >= 0 and np.count_nonzero((sizes > 0) & (sizes < 0.02)) >= 25:
        raise InputError(
            "it has many values near zero but none below, so they are absolute or squared. "
            + PEARSON
        )
