"""From an array of numbers to a scan: its censored volumes, its empty regions and its windows."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feddose.core.errors import InputError
from feddose.study import limits
from feddose.study.records import Scan

#: A region is constant when its range is below this share of its size: rounding, not signal.
_FLAT = 1e-12
#: Squares of larger values would overflow when they are summed.
_LARGEST_VALUE = 1e100

LEAST_WINDOW_VOLUMES = 3
#: A window is dropped when censoring leaves less than this share of its volumes.
LEAST_KEPT_SHARE = 0.5


class UnusableValuesError(InputError):
    """A file is whole and of the right kind, but its values are those of no scan.

    A study leaves out a few such scans.
    """


def scan_from_array(
    series: ArrayLike,
    *,
    tr: float,
    outliers: NDArray[np.bool_] | None = None,
    seams: Sequence[int] = (),
) -> Scan:
    """Make a scan of volumes x regions, with ``tr`` in seconds.

    A volume that is all zero or NaN is censored, and so is one that ``outliers`` marks, whether
    ``series`` still holds it or not. Censored volumes at the end are padding, and are dropped.
    A region that is constant or all NaN is empty. ``seams`` count the volumes that
    ``outliers`` covers; each run is then centred, since a change of level is no connectivity.
    """
    tr = seconds(tr)
    values = as_matrix(series)
    if outliers is not None:
        values = _zeroed_at(outliers, values)
    gaps = np.isnan(values)
    values[gaps] = 0
    if max(values.max(), -values.min()) > _LARGEST_VALUE:
        volume, region = np.argwhere(np.abs(values) > _LARGEST_VALUE)[0] + 1
        raise UnusableValuesError(
            f"volume {volume}, region {region} is infinite or nearly so. Extract the series again."
        )
    kept = np.any(values != 0, axis=1)
    if not kept.any():
        return Scan(values, tr, kept, np.zeros(values.shape[1], dtype=bool))
    gaps = gaps[kept]
    if gaps.any() and len(holes := np.argwhere(gaps & ~gaps.all(axis=0))):
        raise UnusableValuesError(
            f"volume {np.flatnonzero(kept)[holes[0, 0]] + 1}, region {holes[0, 1] + 1} has no "
            "value, though that volume and that region have others. Extract the series again, or "
            "blank the whole volume or region."
        )
    end = np.flatnonzero(kept)[-1] + 1
    seams = sorted({seam for seam in seams if 0 < seam < end})
    present = np.ones(values.shape[1], dtype=bool)
    for run, run_kept in zip(np.split(values, seams), np.split(kept, seams), strict=True):
        if len(observed := run[run_kept]) > 1 or not seams:
            lowest, highest = observed.min(axis=0), observed.max(axis=0)
            present &= highest - lowest > _FLAT * np.maximum(highest, -lowest)
        if seams and run_kept.any():
            run[run_kept] -= observed.mean(axis=0)
    values[:, ~present] = 0
    return Scan(values[:end], tr, kept[:end], present, tuple(seams))


def seconds(tr: object) -> float:
    """Return the TR that a Python call gave, or refuse what is no positive number."""
    try:
        value = float(np.asarray(tr).item())
    except (TypeError, ValueError):
        value = math.nan
    if not (math.isfinite(value) and value > 0):
        raise InputError(f"the TR is {tr}. Give the time between volumes, in seconds.")
    return value


def as_matrix(series: ArrayLike) -> NDArray[np.float64]:
    """Return a copy of a series in double precision, with NaN where it is masked."""
    try:
        if np.iscomplexobj(series):
            raise TypeError
        values = np.array(series, dtype=np.float64, order="C")
        if isinstance(series, np.ma.MaskedArray):
            values[np.ma.getmaskarray(series)] = np.nan
    except (TypeError, ValueError):
        raise InputError("the series is not an array of real numbers.") from None
    if values.ndim != 2 or values.size == 0:
        raise InputError(f"the series has the shape {values.shape}. Give volumes x regions.")
    if values.shape[1] > limits.REGIONS:
        raise InputError(
            f"the series has {values.shape[1]:,} regions, past the limit of {limits.REGIONS:,}. "
            "Give volumes x regions, with regions rather than voxels."
        )
    return values


def require_fitting_mask(volumes: int, outliers: NDArray[np.bool_], name: str = "this one") -> None:
    """Refuse a mask that fits a series neither with its outliers nor without them."""
    kept = int((~outliers).sum())
    if volumes not in (len(outliers), kept):
        raise InputError(
            f"it has {volumes} volumes, but its outlier mask covers {len(outliers)} and keeps "
            f"{kept}. Give the mask of this run in place of {name}."
        )


def _zeroed_at(outliers: NDArray[np.bool_], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the series with a row of zeros at each outlier, whether it had that row or not."""
    require_fitting_mask(len(values), outliers)
    restored = np.zeros((len(outliers), values.shape[1]))
    restored[~outliers] = values[~outliers] if len(values) == len(outliers) else values
    return restored


def window_volumes(tr: float, window: float, step: float) -> tuple[int, int]:
    """Return the window and the step in volumes, from seconds."""
    width = round(window / tr)
    if width < LEAST_WINDOW_VOLUMES:
        raise InputError(
            f"A window of {window:g} s holds {width} volumes at a TR of {tr:g} s, and a "
            f"correlation needs {LEAST_WINDOW_VOLUMES}. Give the TR in seconds, or a longer window."
        )
    return width, max(1, round(step / tr))


def window_starts(
    kept_volumes: NDArray[np.bool_], width: int, stride: int, seams: Sequence[int] = ()
) -> NDArray[np.int64]:
    """Return the first volume of each window that lies within a run and keeps enough volumes."""
    runs = pairwise([0, *seams, len(kept_volumes)])
    starts = np.concatenate([np.arange(a, b - width + 1, stride, dtype=np.int64) for a, b in runs])
    running = np.concatenate([[0], np.cumsum(kept_volumes)])
    kept = running[starts + width] - running[starts]
    enough: NDArray[np.bool_] = kept >= max(LEAST_WINDOW_VOLUMES, LEAST_KEPT_SHARE * width)
    return starts[enough]
