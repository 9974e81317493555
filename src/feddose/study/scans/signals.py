"""Signs, in one scan's own numbers, that its columns are not the signals of brain regions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feddose.core.wording import some
from feddose.study.records import Scan
from feddose.study.scans.labels import ramps
from feddose.study.scans.orientation import CLEAR_LEAD, SMOOTH_AS_TIME, smoothness

SEAMS_FIX = "Windows then cross the seams: give each run its own file, or add a run column."
_REMOVE = "Take what is no region out of the series and the region table."
#: Fewer volumes than this show nothing, and so many rows and columns show enough.
_LEAST_VOLUMES = 20
_ENOUGH = 40
#: A column that stays the same in this share of its steps is a marker.
_MOSTLY = 0.9
#: A column that follows the mean of the others this closely is the global signal.
_GLOBAL = 0.985
#: A run's level differs from the one before by this many of its standard deviations.
_JUMP = 4.0


def signal_notes(scan: Scan, names: Sequence[object]) -> list[str]:
    """Return what is unlike brain signals in a scan, whose columns have these names."""
    values = scan.series if scan.kept_volumes.all() else scan.series[scan.kept_volumes]
    present = np.flatnonzero(scan.present_regions)
    if len(values) < _LEAST_VOLUMES or len(present) < 2:
        return []
    values = values if len(present) == len(names) else values[:, present]
    thinned = values[:: max(1, len(values) // _ENOUGH)]
    still = np.count_nonzero(thinned[1:] == thinned[:-1], axis=0) >= _MOSTLY * (len(thinned) - 1)
    signs = {
        "a count, a clock or a marker": ramps(values) | still,
        "the global signal": _global_signal(thinned),
        "a copy of another column": _copies(thinned) & ~still,
    }
    notes = [
        f"it has what looks like {what} under {some((names[at] for at in present[marked]), 3)}. "
        + _REMOVE
        for what, marked in signs.items()
        if marked.any()
    ]
    if motion := head_motion_sign(values):
        notes.append(f"{motion}. Name the file of the regions' signals, without these.")
    if len(present) >= _LEAST_VOLUMES and _is_smoother_across(values[:_ENOUGH, :_ENOUGH]):
        notes.append(
            "it is smoother from region to region than over time, so it may be transposed. "
            "Give volumes x regions."
        )
    if not scan.seams and _jumps(values):
        notes.append(f"its level jumps as if two runs were joined. {SEAMS_FIX}")
    return notes


def head_motion_sign(values: NDArray[np.float64]) -> str | None:
    """Say why volumes x columns look like head motion, if they do, whatever their names."""
    if values.shape[1] < 6 or len(values) < _LEAST_VOLUMES:
        return None
    for end, six in ("first", values[:, :6]), ("last", values[:, -6:]):
        if _is_motion(six):
            which = f"its {end} six" if values.shape[1] > 6 else "its six"
            return f"{which} columns look like head motion parameters, not regions"
    return None


def _is_motion(six: NDArray[np.float64]) -> bool:
    """Return whether six columns look like three shifts and three turns.

    Those are small, and either in two units or wandering from a start.
    """
    if not np.abs(six).max() < 20:
        return False
    spread = six.std(axis=0)
    if not spread.all() or np.count_nonzero(spread > 0.5) > 3:
        return False
    low, high = sorted((spread[:3], spread[3:]), key=np.max)
    in_radians = high.min() > 3 * low.max() and np.median(high) > 10 * np.median(low)
    roughness = np.median(np.diff(six, axis=0).std(axis=0) / spread)
    # A denoised signal is centred, and a raw one is far from zero.
    off_centre = 0.5 < np.median(np.abs(six.mean(axis=0)) / spread) < 10
    return bool((in_radians and roughness < 1.2) or (off_centre and roughness < 0.6))


def _global_signal(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Mark the columns that follow the sum of the others far more closely than most do."""
    centred = values - values.mean(axis=0)
    centred /= np.abs(centred).max()
    total = centred.sum(axis=1)
    power, shared = np.einsum("tn,tn->n", centred, centred), total @ centred
    others = (total @ total - 2 * shared + power).clip(0)
    likeness = (shared - power) / (np.sqrt(power * others) + 1e-30)
    stands_out = len(power) >= 5 and likeness.mean() < 0.85
    return np.asarray((likeness > _GLOBAL) & stands_out)


def _copies(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Mark each column that repeats an earlier one, as when one hemisphere stands in for both."""
    if len(np.unique(values.sum(axis=0))) == values.shape[1]:
        return np.zeros(values.shape[1], dtype=bool)
    firsts: dict[bytes, int] = {}
    columns = enumerate(values.T)
    return np.array([firsts.setdefault(column.tobytes(), at) != at for at, column in columns])


def _is_smoother_across(values: NDArray[np.float64]) -> bool:
    down, across = smoothness(values)
    return across > max(SMOOTH_AS_TIME, down + 2 * CLEAR_LEAD)


def _jumps(values: NDArray[np.float64]) -> bool:
    """Return whether most regions change their level at one volume, as at the seam of two runs."""
    few = values[:, :: max(1, values.shape[1] // 12)]
    steps = np.abs(few[1:] - few[:-1]).sum(axis=1)
    at = int(steps.argmax()) + 1
    before, later = few[:at][-_ENOUGH:], few[at:][:_ENOUGH]
    if steps.max() < 3 * steps.mean() or min(len(before), len(later)) < _LEAST_VOLUMES:
        return False
    gaps = np.abs(before.mean(axis=0) - later.mean(axis=0))
    return bool(np.mean(gaps > _JUMP * np.maximum(before.std(axis=0), later.std(axis=0))) > 0.5)
