"""Which way round a file is, and which of its columns are left to match with an atlas."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import some
from feddose.study.cells import number
from feddose.study.scans.labels import (
    bare_name,
    loose_key,
    names_clock,
    names_runs,
    ramps,
    region_columns,
)
from feddose.study.scans.readers.raw import RawSeries, rows_after
from feddose.study.spec.schema import Rows, Scans, selected_places

ROWS_FIX = 'Set rows = "volumes" or rows = "regions" under [scans] in the study file.'
#: The lead in neighbours' correlation by which one axis is taken to be time.
CLEAR_LEAD = 0.15
#: Neighbouring volumes of filtered fMRI correlate above this, and neighbouring regions seldom do.
SMOOTH_AS_TIME = 0.6
#: A clock has skipped a volume where its step is this many times its usual one.
_SKIP = 1.5
#: No window spans a gap of so many volumes, so a longer one need not be kept whole.
_LONGEST_GAP = 1000


@dataclass(frozen=True)
class Reading:
    """A file taken one way round: ``values`` is volumes x regions, or regions x regions."""

    rows: Rows
    values: NDArray[np.float64]
    labels: tuple[str, ...] | None
    #: Whether the labels are those that pandas gives to columns without any: 0 to N - 1.
    positional: bool = False
    #: The place in the file of each column that is left, and the columns that are no regions.
    columns: tuple[int, ...] = ()
    left_out: tuple[str, ...] = ()
    seams: tuple[int, ...] = ()
    #: Each volume's place in the run, where the file's own clock shows that some were taken out.
    ticks: NDArray[np.intp] | None = None
    notes: tuple[str, ...] = ()

    @property
    def named(self) -> bool:
        """Whether the labels say more than the columns' places."""
        return self.labels is not None and not self.positional and not is_counting(self.labels)

    def only(self, places: Sequence[int]) -> "Reading":
        """Return the reading with only the columns at ``places``."""
        return replace(
            self,
            values=self.values[:, places],
            labels=self.labels and tuple(self.labels[at] for at in places),
            columns=tuple(self.columns[at] for at in places),
        )


def _unknown(label: str) -> bool:
    return False


def readings(
    raw: RawSeries, options: Scans, known: Callable[[str], bool] = _unknown, count: int = 0
) -> list[Reading]:
    """Return the ways round that the format and the study allow, with only the columns of regions.

    ``known`` and ``count`` describe the atlas, if there is one.
    """
    if raw.is_matrix:
        return [_matrix_reading(raw, options, known)]
    sides: list[tuple[Rows, NDArray[np.float64], tuple[str, ...] | None]] = [
        ("volumes", raw.values, raw.column_labels),
        ("regions", raw.values.T, raw.row_labels),
    ]
    allowed = [
        Reading(rows, values, labels, _are_positions(labels), tuple(range(values.shape[1])))
        for rows, values, labels in sides
        if (raw.rows or options.rows) in (None, rows)
    ]
    if allowed[0].rows == "volumes":
        allowed[0] = _with_clock(replace(allowed[0], seams=raw.seams), _numbers(raw.row_labels))
    if options.select:
        allowed = [_selected(_one_way_round(allowed), options.select)]
        if raw.margins[0]:
            note = (
                "its lines begin with a separator, and scans.select counts from the first number."
            )
            allowed = [replace(allowed[0], notes=(*allowed[0].notes, note))]
    candidates = [_regions_only(allowed[0], known, count)]
    with suppress(InputError):  # The rows' labels need not be those of regions.
        candidates += [_regions_only(reading, known, count) for reading in allowed[1:]]
    return candidates


@lru_cache(maxsize=64)
def is_counting(labels: tuple[str, ...]) -> bool:
    """Return whether labels only count, as ``0, 1, 2`` and ``V1, V2, V3`` do."""
    first = re.fullmatch(r"(\D*)0*([01])", labels[0][:100])
    return first is not None and all(
        label.removeprefix(first[1]).lstrip("0") == str(place).lstrip("0")
        for place, label in enumerate(labels, start=int(first[2]))
    )


@lru_cache(maxsize=64)
def _bare_names(labels: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(bare_name, labels))


def _are_positions(labels: tuple[str, ...] | None) -> bool:
    """Return whether labels are 0 to N - 1, apart from any that name a clock."""
    counted = tuple(label for label in _bare_names(labels or ()) if label.isdecimal())
    rest = (label for label in _bare_names(labels or ()) if not label.isdecimal())
    if not counted or counted[0] != "0" or not is_counting(counted):
        return False
    return all(names_clock(label) or names_runs(label) for label in rest)


def _selected(whole: Reading, select: str) -> Reading:
    places, regions = selected_places(select), whole.values.shape[1]
    if places[-1] >= regions:
        raise InputError(f"it has {regions} regions, but scans.select asks for {places[-1] + 1}.")
    return whole.only(places)


def _matrix_reading(raw: RawSeries, options: Scans, known: Callable[[str], bool]) -> Reading:
    """Read a matrix. Its rows and columns are the same regions, so either's labels serve."""
    values, across, down = raw.values, raw.column_labels, raw.row_labels
    if across and down:
        rows = {loose_key(label): at for at, label in enumerate(down)}
        if len(rows) == len(down) and rows.keys() == set(map(loose_key, across)):
            order = [rows[loose_key(label)] for label in across]
            # R alters the header's names, and leaves the rows' as they were.
            values, across = values[order], tuple(down[at] for at in order)
    counted = not across or is_counting(across)
    labels = down if counted and down and not is_counting(down) else across or down
    reading = Reading("volumes", values, labels, _are_positions(labels), tuple(range(len(values))))
    reading = _selected(reading, options.select) if options.select else reading
    reading = _regions_only(reading, known, None)
    return replace(reading, values=reading.values[list(reading.columns)])


def _one_way_round(allowed: list[Reading]) -> Reading:
    """Decide the one way round, before a selection hides the count that would tell it."""
    if len(allowed) == 1 or allowed[0].named:
        return allowed[0]
    if allowed[1].named and _numbers(allowed[1].labels) is None:
        return allowed[1]
    rows, columns = allowed[0].values.shape
    down, across = smoothness(allowed[0].values)
    side, sure = time_side(rows, columns, down, across)
    reading = allowed[side == "regions"]
    volumes, regions = reading.values.shape
    note = f"it was read as {volumes} volumes of {regions} regions. {ROWS_FIX}"
    return reading if sure else replace(reading, notes=(note,))


def time_side(rows: int, columns: int, down: float, across: float) -> tuple[Rows, bool]:
    """Return what the rows hold, by shape and ``smoothness``, and whether that is sure."""
    if down > across + CLEAR_LEAD:
        return "volumes", True
    if across > down + CLEAR_LEAD and (across > SMOOTH_AS_TIME or columns > 2 * rows):
        return "regions", False
    if rows > columns:
        return "volumes", False
    raise InputError(f"of {rows} x {columns} values, either side could be time. {ROWS_FIX}")


def _numbers(labels: tuple[str, ...] | None) -> NDArray[np.float64] | None:
    values = [number(label) for label in labels or ()]
    return np.array(values) if values and None not in values else None


def _with_clock(reading: Reading, clock: NDArray[np.float64] | None) -> Reading:
    """Add the seams and skips that a clock shows.

    A count of volumes or of seconds starts again with a run, and jumps over a gap.
    """
    if clock is None or len(clock) < 2 or not np.isfinite(clock).all():
        return reading
    steps = np.diff(clock)
    usual = np.median(steps)
    if usual <= 0 or np.mean(np.abs(steps / usual - 1) < 0.2) < 0.75:
        return reading
    if np.any(skips := steps > _SKIP * usual):
        strides = np.where(skips, np.rint(steps / usual).clip(2, _LONGEST_GAP), 1)
        reading = replace(reading, ticks=np.cumsum([0, *strides], dtype=np.intp))
    return replace(reading, seams=reading.seams + rows_after(steps < 0))


def _regions_only(reading: Reading, known: Callable[[str], bool], count: int | None) -> Reading:
    """Leave out the columns that are no regions, and learn seams from those that tell the time.

    Without a ``count`` of regions, columns are judged by their names alone.
    """
    values, labels = reading.values, reading.labels
    wanted = np.ones(values.shape[1], dtype=bool)
    if labels:
        wanted = np.isin(np.arange(len(labels)), region_columns(labels, known))
    # A ramp that the atlas counts among its regions stays, and gets a warning.
    ramp = ramps(values) if count not in (None, wanted.sum()) else np.zeros_like(wanted)
    if labels and reading.named:
        ramp[[at for at in np.flatnonzero(ramp) if known(labels[at])]] = False
    if 2 * ramp.sum() < wanted.sum():
        wanted &= ~ramp
    left_out = []
    for at in np.flatnonzero(~wanted):
        label = labels[at] if labels else ""
        if names_runs(label):
            reading = replace(
                reading, seams=reading.seams + rows_after(np.diff(values[:, at]) != 0)
            )
        elif names_clock(label) or ramp[at]:
            reading = _with_clock(reading, values[:, at])
        left_out.append(label or f"column {reading.columns[at] + 1}")
    if left_out:
        note = f"columns other than the regions' means were left out: {some(left_out, 3)}."
        reading = replace(
            reading.only(np.flatnonzero(wanted).tolist()),
            left_out=tuple(left_out),
            notes=(*reading.notes, note),
        )
    return replace(reading, labels=reading.labels and _bare_names(reading.labels))


def smoothness(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return the correlation of neighbouring rows, and of neighbouring columns."""
    centred = np.where(np.abs(values) < 1e100, values, 0)
    if not centred.all():
        centred = centred[np.ix_(centred.any(axis=1), centred.any(axis=0))]
    if centred.size:
        centred -= centred.mean(axis=0)
        centred -= centred.mean(axis=1, keepdims=True)
    power = float(np.sum(centred**2)) or 1.0
    return (
        float(np.sum(centred[1:] * centred[:-1])) / power,
        float(np.sum(centred[:, 1:] * centred[:, :-1])) / power,
    )
