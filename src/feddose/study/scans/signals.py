"""Signs, in one scan's own numbers, that its columns are not the signals of brain regions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from feddose.core.wording import some
from feddose.study.records import Scan
from feddose.study.scans.labels import ramps
from feddose.study.scans.orientation import CLEAR_LEAD, SMOOTH_AS_TIME, smoothness
from feddose.study.scans.scan import scan_from_array

SEAMS_FIX = "Windows then cross the seams: give each run its own file, or add a run column."
_REMOVE = "Take what is no region out of the series and the region table."
#: Fewer volumes than this show nothing, and so many rows and columns show enough.
_LEAST_VOLUMES = 20
_ENOUGH = 40
#: A column that stays the same in this share of its steps is a marker.
_MOSTLY = 0.9
#: A column that follows the mean of the others this closely is the global signal.
_GLOBAL = 0.985
#: Six parameters of motion, their derivatives, the squares of both, and some tissues.
MOST_NUISANCE_COLUMNS = 36
#: A run's level differs from the one before by this many of its standard deviations.
_JUMP = 4.0


def parted_at_jumps(scan: Scan) -> Scan:
    """Return a scan with a seam wherever its level jumps, as where runs were joined."""
    kept = np.flatnonzero(scan.kept_volumes)
    if scan.present_regions.sum() < 2:
        return scan
    few = np.flatnonzero(scan.present_regions)[:: max(1, scan.present_regions.sum() // 12)]
    if not (jumps := _jumps(scan.series[np.ix_(kept, few)])):
        return scan
    parted = scan_from_array(scan.series, tr=scan.tr, seams=[*scan.seams, *kept[jumps].tolist()])
    note = "its level jumps as if runs were joined, so each part was centred as a run of its own."
    return replace(parted, notes=(note,))


def signal_notes(scan: Scan, names: Sequence[object], *, labelled: bool = False) -> list[str]:
    """Return what is unlike brain signals in a scan, whose columns have these names.

    Columns that the file itself has ``labelled`` as an atlas's regions are no head motion.
    """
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
    if not labelled and (motion := head_motion_sign(values)):
        notes.append(f"{motion}. Name the file of the regions' signals, without these.")
    if len(present) >= _LEAST_VOLUMES and _is_smoother_across(values[:_ENOUGH, :_ENOUGH]):
        notes.append(
            "it is smoother from region to region than over time, so it may be transposed. "
            "Give volumes x regions."
        )
    return notes


def head_motion_sign(values: NDArray[np.float64]) -> str | None:
    """Say why volumes x columns look like head motion, if they do, whatever their names."""
    if values.shape[1] < 6 or len(values) < _LEAST_VOLUMES:
        return None
    # Regions that were not centred can all look so. Motion differs from the regions beside it.
    if values.shape[1] > MOST_NUISANCE_COLUMNS and _is_motion(values[:, 18:24]):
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


def _jumps(values: NDArray[np.float64]) -> list[int]:
    """Return the volumes at which most regions change their level, as at the seam of two runs."""
    if len(values) < 2 * _LEAST_VOLUMES:
        return []
    steps = np.abs(np.diff(values, axis=0)).sum(axis=1)
    jumps = []
    for at in np.flatnonzero(steps > 3 * steps.mean()) + 1:
        before, later = values[:at][-_ENOUGH:], values[at:][:_ENOUGH]
        is_largest = steps[at - 1] == steps[max(0, at - _LEAST_VOLUMES) :][:_ENOUGH].max()
        if is_largest and min(len(before), len(later)) >= _LEAST_VOLUMES:
            gaps = np.abs(before.mean(axis=0) - later.mean(axis=0))
            if np.mean(gaps > _JUMP * np.maximum(before.std(axis=0), later.std(axis=0))) > 0.5:
                jumps.append(int(at))
    return jumps
