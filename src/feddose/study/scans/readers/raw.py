"""What every reader returns: a file's numbers and labels, before they meet the atlas."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.study import limits
from feddose.study.spec.schema import Rows

STACK_FIX = 'If it holds everybody\'s scans, name it with stack = "..." under [scans].'


@dataclass(frozen=True)
class RawSeries:
    """A file's numbers and labels, the way round that it has them.

    ``rows`` is set when the format itself says which way round ``values`` is, and ``tr`` when it
    states one, in seconds. ``seams`` are the rows at which the file says that a later run starts.
    ``is_matrix`` marks regions x regions, and ``is_fisher_z`` a format that holds nothing else.
    ``margins`` counts the blank columns that were dropped before and after ``values``, where no
    header said whether they are stray separators or empty regions.
    """

    values: NDArray[np.float64]
    column_labels: tuple[str, ...] | None = None
    row_labels: tuple[str, ...] | None = None
    rows: Rows | None = None
    tr: float | None = None
    seams: tuple[int, ...] = ()
    is_matrix: bool = False
    is_fisher_z: bool = False
    margins: tuple[int, int] = (0, 0)


def empty_regions_in(margins: tuple[int, int], lacking: int) -> tuple[int, int] | None:
    """Return how many blank columns at each end make up ``lacking``, if there is just one way."""
    before, after = margins
    least, most = max(0, lacking - after), min(before, lacking)
    return (least, lacking - least) if least == most else None


def with_empty_regions(values: NDArray[np.float64], ends: tuple[int, int]) -> NDArray[np.float64]:
    """Return the values with so many columns of NaN before and after them."""
    return np.pad(values, ((0, 0), ends), constant_values=np.nan) if any(ends) else values


def is_connectivity(values: NDArray[np.float64]) -> bool:
    """Return whether a table is square, and either symmetric or one triangle."""
    if len(values) != values.shape[1]:
        return False
    # A series that happens to be square shows it in one pair, at a hundredth of the cost.
    one, other = (values[0, 1], values[1, 0]) if len(values) > 1 else (0, 0)
    if (
        np.isfinite([one, other]).all()
        and one
        and other
        and abs(one / 2 - other / 2) > np.abs(values).max() / 200
    ):
        return False
    finite = np.nan_to_num(values, posinf=0, neginf=0).clip(-1e100, 1e100)
    mirrored = np.allclose(finite, finite.T, rtol=1e-3, atol=1e-6 * np.abs(finite).max())
    triangle = not np.tril(finite, -1).any() or not np.triu(finite, 1).any()
    return bool(finite.any() and (mirrored or triangle))


def rows_after(marks: NDArray[np.bool_]) -> tuple[int, ...]:
    """Return the rows that follow the marked steps from one row to the next."""
    return tuple((np.flatnonzero(marks) + 1).tolist())


def require_series_shape(shape: tuple[int, ...]) -> None:
    """Refuse, before the values are loaded, a shape that is no series either way round."""
    size = " x ".join(f"{side:,}" for side in shape) or "1"
    if len(shape) != 2 or min(shape) < 2:
        raise InputError(
            f"it holds {size} values. Give one scan, as a table of volumes x regions or, for a "
            "matrix, of regions x regions." + f" {STACK_FIX}" * (len(shape) == 3)
        )
    if (
        min(shape) > limits.REGIONS
        or max(shape) > limits.VOLUMES
        or shape[0] * shape[1] > limits.SERIES_VALUES
    ):
        raise InputError(
            f"it holds {size} values, past the limit of {limits.REGIONS:,} regions, "
            f"{limits.VOLUMES:,} volumes or {limits.SERIES_VALUES:,} values. Give one run, "
            "averaged within regions."
        )
