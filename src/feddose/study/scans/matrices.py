"""From a square table to a scan's correlations, or to the reason that it holds none.

Correlations of real signals have no negative eigenvalue, which tells most other matrices apart.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import quote, some
from feddose.study.records import Scan
from feddose.study.scans.readers.raw import RawSeries
from feddose.study.spec.schema import Kind

Square: TypeAlias = NDArray[np.float64]

_PEARSON = "Give Pearson's correlations of every pair of regions, or their Fisher z."
_SHRUNK = (
    "shrunk towards the identity, as nilearn's matrices are by default. Such a matrix differs from "
    "its series and from other sites'. Compute it with cov_estimator=EmpiricalCovariance()."
)
_WORDS = {"correlation": "correlations", "fisher-z": "Fisher's z"}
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


def require_pearson_name(name: str) -> None:
    """Refuse a file that is named as partial correlations, which few regions' values hide."""
    if "partial" in name.casefold():
        raise InputError(f"by its name, it holds partial correlations. {_PEARSON}")


def require_pearson(name: str, values: Square) -> None:
    """Refuse a file's matrix that is of neither kind."""
    require_pearson_name(name)
    numbers = [str(number) for number in range(1, len(values) + 1)]
    try:
        scan_from_matrix(values, "correlation", numbers, math.nan)
    except _WrongKindError:
        scan_from_matrix(values, "fisher-z", numbers, math.nan)


def scan_from_matrix(values: Square, kind: Kind, names: Sequence[str], tr: float) -> Scan:
    """Return a scan of regions x regions. A region whose row is all zero or NaN is empty."""
    values = _whole(values)
    between = np.nan_to_num(values) != 0
    np.fill_diagonal(between, False)
    present = between.any(axis=0) | between.any(axis=1)
    correlations, no_volumes = np.zeros_like(values), np.zeros((0, len(values)))
    scan = Scan(no_volumes, tr, np.zeros(0, dtype=bool), present, matrix=correlations)
    if not present.any():
        return scan
    among, names = np.ix_(present, present), list(compress(names, present))
    table = _Table.of(values[among], kind, names)
    table.require_kind()
    table.require_signals()
    correlations[among] = table.correlations.clip(-1, 1)
    return replace(scan, notes=tuple(table.notes(names)), hints=tuple(table.hints()))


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
    def of(cls, values: Square, kind: Kind, names: Sequence[str]) -> "_Table":
        """Read a table as ``kind``, and refuse what is asymmetric, thresholded or a covariance."""
        diagonal, values = _diagonal(values), values.clip(-1e100, 1e100)
        np.fill_diagonal(values, 0)
        step = _last_digit(_pairs(values))
        _require_symmetry(values, step, names)
        _require_no_variances(diagonal)
        values, identity = (values + values.T) / 2, np.eye(len(values))
        _require_every_pair(_pairs(values), step)
        both = np.stack([values, np.tanh(values)][:: 1 if kind == "correlation" else -1]) + identity
        eigenvalues, other_eigenvalues = np.linalg.eigvalsh(both)
        tolerance = 0.8 * math.sqrt(len(values)) * step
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
                raise InputError(f"it has values up to {self.largest:.3g}, beyond 1. {_PEARSON}")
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
            raise InputError(f"by its eigenvalues, it holds partial correlations. {_PEARSON}")
        if self._is_unsound(self.eigenvalues):
            raise InputError(
                f"no signals could have these correlations, whose least eigenvalue is {least:.2g}. "
                f"They may be absolute, harmonised or z-scored. {_PEARSON}"
            )

    def _is_shrunk(self) -> bool:
        """Return whether the least eigenvalues lie at one level, to which shrinkage lifts them."""
        least, count = self.eigenvalues[0], len(self.eigenvalues)
        if count < _LEAST_REGIONS or least <= max(self.tolerance, _ROUNDING):
            return False
        rise, middle = self.eigenvalues[[max(4, count // 8), count // 2]] - least
        level = rise < 0.08 * least + min(self.tolerance, least / 2)
        steep = count >= 4 * _LEAST_REGIONS and rise < min(0.4 * least, 0.12 * middle)
        return bool(level or steep)

    def _may_be_shrunk(self) -> bool:
        """Return whether the lower eigenvalues are narrower than their skew would have them.

        Sampling skews them as it widens them, and shrinkage narrows them alone. The bound lies
        above what simulated series give. One matrix says little, and a site's say more.
        """
        count = len(self.eigenvalues)
        if count < 3 * _LEAST_REGIONS or self.eigenvalues[0] <= self.tolerance or self._is_shrunk():
            return False
        low, middle, high = map(np.mean, np.array_split(self.eigenvalues[: 2 * count // 3], 3))
        width = high / low - 1
        skew = 0.95 + 0.5 * math.log1p(width) + 5 / count
        return bool(width < 4 and high - middle > skew * (middle - low))

    def notes(self, names: Sequence[str]) -> Iterator[str]:
        """Yield what is worth a warning in this one matrix."""
        if self._is_shrunk():
            yield f"it was {_SHRUNK}"
        if self.eigenvalues[0] < -self.tolerance - _ROUNDING * math.sqrt(len(names)):
            yield (
                "no one run has quite these correlations, so it may be a mean of runs, or altered. "
                "Give each run's own matrix."
            )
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
            yield f"by their eigenvalues, they may hold partial correlations. {_PEARSON}", 1
        if self._may_be_shrunk():
            yield f"by their eigenvalues, they may have been {_SHRUNK}", 2 / 3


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


def _require_no_variances(diagonal: NDArray[np.float64]) -> None:
    """Refuse a diagonal that is not a one, a zero, nothing, or Fisher's z of a one."""
    odd = diagonal[(diagonal != 0) & (np.abs(diagonal - 1) > _ROUNDING) & (diagonal != np.inf)]
    rounded = (odd > _ROUNDED_ONE[0]) & (odd < _ROUNDED_ONE[1])
    if rounded.all() or (odd.min() > _CLIPPED_ONE and np.ptp(odd) < _ROUNDING):
        return
    raise InputError(
        f"its diagonal runs from {diagonal.min():.3g} to {diagonal.max():.3g}, so it is a "
        f"covariance, precision or tangent matrix, not a correlation matrix. {_PEARSON}"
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
        raise InputError(
            f"it has no value for {quote(names[row])} with {quote(names[column])}, though both "
            f"regions have others, as if it was thresholded. {_PEARSON}"
        )
    gaps = np.abs(values - values.T) / np.maximum(1, np.abs(values))
    if gaps.max() > max(1.5 * step, _ROUNDING):
        row, column = divmod(int(gaps.argmax()), len(gaps))
        raise InputError(
            f"it is not symmetric: {quote(names[row])} with {quote(names[column])} is "
            f"{values[row, column]:.3g} one way and {values[column, row]:.3g} the other, as with "
            f"regression weights or a time series. {_PEARSON}"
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
            f"zero. {_PEARSON}"
        )
    if pairs.min() >= 0 and np.count_nonzero((sizes > 0) & (sizes < 0.02)) >= 25:
        raise InputError(
            "it has many values near zero but none below, so they are absolute or squared. "
            + _PEARSON
        )
