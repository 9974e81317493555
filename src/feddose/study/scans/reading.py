"""Reading one scan file with its companions, and judging whether the scan can be used."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import at, quote
from feddose.study import limits
from feddose.study.records import Atlas, Participant, Scan
from feddose.study.scanners import SCANNER
from feddose.study.scans import shrinkage
from feddose.study.scans.align import Aligner
from feddose.study.scans.matrices import matrix_scan, scan_from_matrix
from feddose.study.scans.orientation import Reading
from feddose.study.scans.readers import as_kind, read_series
from feddose.study.scans.readers.raw import RawSeries, require_series_shape
from feddose.study.scans.scan import (
    require_fitting_mask,
    scan_from_array,
    window_starts,
    window_volumes,
)
from feddose.study.scans.sidecars import SCANNER_NAMES, Sidecars, entities, read_outliers
from feddose.study.scans.signals import SEAMS_FIX, parted_at_jumps, signal_notes
from feddose.study.spec.schema import Exclude, Kind, Scans
from feddose.study.spec.settings import ConnectivitySettings
from feddose.study.tables.meanings import ColumnMeaning

#: Two sources agree on a TR when they differ by no more than rounding would.
_TR_TOLERANCE = 0.005
#: Statistics of a region's voxels that do not follow its signal.
_NO_SIGNALS = {
    "std",
    "stdev",
    "sd",
    "sigma",
    "var",
    "variance",
    "count",
    "coverage",
    "alff",
    "reho",
}
_UNEVEN = (
    "volumes were scrubbed from it without a mask, so the rest are not evenly spaced and windows "
    "span the gaps. Name a mask in the outliers column, fill those rows with n/a, or denoise "
    "without scrubbing."
)


class ScanReader:
    """Reads files in the order of ``atlas``, and hands them on in that of ``target``."""

    def __init__(self, atlas: Atlas, options: Scans, target: Atlas | None = None) -> None:
        self._aligner = Aligner(atlas)
        self._options = options
        self._sidecars = Sidecars()
        self._target = Aligner(target or atlas)
        self._names = [region.name or region.id for region in self._target.atlas.regions]
        self._places = self._target.places_of(atlas) if target else None

    def sources(self, path: Path, outliers: Path | None) -> tuple[list[Path], object]:
        """Return the other files that ``read`` may open, and what it takes from a CONN project."""
        named = filter(None, [outliers, shrinkage.series_beside(path)])
        files, trs_of_project = [*self._sidecars.files(path), *named], None
        if "Subject" in path.name:
            from feddose.study.scans.readers.matlab import project_tr

            with suppress(InputError):
                trs_of_project = [project_tr(path)]
        return files, trs_of_project

    def read(
        self,
        path: Path,
        stated_trs: Sequence[tuple[float, str]],
        outliers: Path | None = None,
        kind: Kind = "series",
        layer: RawSeries | None = None,
    ) -> tuple[Scan, dict[str, Any]]:
        """Return a file's scan, and what its sidecars say of motion and the scanner.

        ``stated_trs`` pairs each TR that the study gives, in seconds, with its source. ``layer``
        is the scan's own part of a file that is a stack.
        """
        raw = read_content(path, self._options, kind, layer)
        reading, places = self.match(raw)
        if len(reading.values) > limits.VOLUMES:
            raise InputError(f"it has more than the limit of {limits.VOLUMES:,} volumes.")
        companions = self._sidecars.read(path)
        # As in BIDS, a sidecar outranks the file's header, which tools often leave unset.
        in_file = [(raw.tr, "the file's header or its CONN project")] if raw.tr else []
        trs = [*stated_trs, *(companions.trs or in_file)]
        if kind != "series":
            series = shrinkage.series_beside(path)
            scan = self._correlated(series, trs) if series else None
            return scan or self._matrix(reading, places, trs, kind, path.name), companions.facts
        statistic = entities(path.name).get("stat", "mean")
        if statistic.casefold() in _NO_SIGNALS:
            raise InputError(
                f"its name says that it holds the {quote(statistic)}, not the regions' signals. "
                "Name the file of their means."
            )
        tr = agreed_tr(trs)
        mask = outliers or companions.outliers
        flags, marked = read_outliers(mask) if mask else (None, ())
        if mask and flags is not None:
            require_fitting_mask(len(reading.values), flags, mask.name)
        flags, seams = _censoring(reading, flags)
        lengths = self._sidecars.run_lengths(path)
        if sum(lengths) == len(reading.values if flags is None else flags):
            seams += tuple(accumulate(lengths[:-1]))
        scan = self._scan(reading, places, tr, flags, seams + marked)
        notes = []
        if scan.kept_volumes.all() and flags is None and companions.scrubbed:
            notes.append(_UNEVEN)
        if companions.joins_runs and not scan.seams:
            notes.append(f"its sidecar says that it joins several runs. {SEAMS_FIX}")
        if statistic.casefold() != "mean":
            notes.append(f"its name says that it holds the {quote(statistic)}, not the mean.")
        return replace(scan, notes=(*scan.notes, *notes)), companions.facts

    def take(self, raw: RawSeries, tr: float) -> Scan:
        """Return the scan of a series that is in memory, and so has no sidecar."""
        reading, places = self.match(raw)
        return self._scan(reading, places, tr, *_censoring(reading, None))

    def take_kind(self, raw: RawSeries, trs: Sequence[tuple[float, str]], kind: Kind) -> Scan:
        """Return the scan of a series or a matrix that is in memory."""
        if kind == "series":
            return self.take(raw, agreed_tr(trs))
        return self._matrix(*self.match(raw), trs, kind)

    def match(self, raw: RawSeries) -> tuple[Reading, list[int]]:
        """Return how a series is read, and the place in the target of each of its columns."""
        reading, places = self._aligner.match(raw, self._options)
        return reading, [self._places[at] for at in places] if self._places else places

    def _scan(
        self,
        reading: Reading,
        places: list[int],
        tr: float,
        flags: NDArray[np.bool_] | None,
        seams: Sequence[int],
    ) -> Scan:
        values = self._target.spread(reading.values, places)
        scan = parted_at_jumps(scan_from_array(values, tr=tr, outliers=flags, seams=seams))
        notes = signal_notes(scan, self._names, labelled=reading.named)
        return self._noted(scan, reading, places, [*scan.notes, *notes])

    def _matrix(
        self,
        reading: Reading,
        places: list[int],
        trs: Sequence[tuple[float, str]],
        kind: Kind,
        file_name: str = "",
    ) -> Scan:
        values = self._target.spread(self._target.spread(reading.values, places).T, places).T
        scan = scan_from_matrix(values, kind, self._names, _any_tr(trs), file_name)
        return self._noted(scan, reading, places, scan.notes)

    def _correlated(self, series: Path, trs: Sequence[tuple[float, str]]) -> Scan:
        """Return the scan of a matrix, computed afresh from the series that it was made from."""
        with at(f"its time series {series.name}"):
            # Correlations are the same at any TR.
            scan = self.take(replace(read_series(series), rows="volumes"), 1.0)
        matrix = matrix_scan(np.nan_to_num(scan.correlations()), scan.present_regions, _any_tr(trs))
        return replace(matrix, notes=(*scan.notes, shrinkage.FROM_SERIES))

    def _noted(
        self, scan: Scan, reading: Reading, places: list[int], scan_notes: Sequence[str]
    ) -> Scan:
        """Return the scan with its own notes, and those on how the file was read."""
        notes = [*reading.notes, *scan_notes]
        if reading.named and not self._aligner.atlas.identified and places == sorted(places):
            notes.append(
                "it names its regions, but the training scans did not, so they are taken in the "
                "order given."
            )
        return replace(scan, notes=tuple(notes))


def read_content(path: Path, options: Scans, kind: Kind, layer: RawSeries | None) -> RawSeries:
    """Return the numbers and labels of a file, or of its ``layer`` if it is a stack."""
    if layer is None:
        return read_series(path, options.variable, kind)
    require_series_shape(layer.values.shape)
    return as_kind(layer, kind)


def _censoring(
    reading: Reading, flags: NDArray[np.bool_] | None
) -> tuple[NDArray[np.bool_] | None, tuple[int, ...]]:
    """Return the censored volumes, by ``flags`` or else by the clock, and the seams among all."""
    if flags is None and reading.ticks is not None:
        if reading.ticks[-1] >= limits.VOLUMES:
            raise InputError(f"its clock spans more than the limit of {limits.VOLUMES:,} volumes.")
        flags = ~np.isin(np.arange(reading.ticks[-1] + 1), reading.ticks)
    if flags is None or len(reading.values) != (~flags).sum():
        return flags, reading.seams
    return flags, tuple(np.flatnonzero(~flags)[list(reading.seams)].tolist())


def _any_tr(sources: Sequence[tuple[float, str]]) -> float:
    """Return a matrix's TR. It needs none, but a known one describes the scanner."""
    return agreed_tr(sources) if sources else math.nan


def agreed_tr(sources: Sequence[tuple[float, str]]) -> float:
    """Return the TR that every source gives.

    There is no default: a wrong TR gives wrong windows.
    """
    if not sources:
        raise InputError(
            "no TR is given for it, and no sidecar has one. Give it in seconds: in a tr column, "
            "as tr under [scans] in the study file, or with --tr."
        )
    shown = "; ".join(f"{tr:g} in {source}" for tr, source in sources)
    first = sources[0][0]
    if not all(0 < tr <= limits.LONGEST_TR for tr, _ in sources):
        raise InputError(
            f"its TR is {shown}. Give seconds, above 0 and up to {limits.LONGEST_TR:g}, "
            "not milliseconds: 1.5 rather than 1500."
        )
    if not all(math.isclose(tr, first, rel_tol=_TR_TOLERANCE) for tr, _ in sources):
        raise InputError(f"its TRs disagree: {shown}. Correct the one that is wrong.")
    return first


def with_facts(participant: Participant, facts: dict[str, Any]) -> Participant:
    """Fill the table's missing values from the sidecars.

    Their names for the scanner are used only where no column of the table has one.
    """
    names = {key: facts[key] for key in SCANNER_NAMES.values() if key in facts}
    new = {k: v for k, v in facts.items() if k not in names and getattr(participant, k) is None}
    meanings = participant.meanings
    if names.keys() & meanings.keys() or any(each.role == SCANNER for each in meanings.values()):
        names = {}
    if names:
        meanings = {**meanings, **{key: ColumnMeaning(key, key, SCANNER) for key in names}}
    columns = participant.columns | {key: str(value) for key, value in (new | names).items()}
    return replace(participant, **new, columns=columns, meanings=meanings)


def unusable_scan(
    scan: Scan, settings: ConnectivitySettings, rules: Exclude
) -> tuple[str, str] | None:
    """Return the kind of exclusion and its reason, if the scan cannot be used."""
    count, empty = len(scan.present_regions), int((~scan.present_regions).sum())
    if empty > rules.empty_share_above * count or count - empty < 2:
        return "too many empty regions", (
            f"{empty} of {count} regions are empty, and exclude.empty_share_above is "
            f"{rules.empty_share_above:g}"
        )
    if scan.matrix is not None:
        return None
    kept = int(scan.kept_volumes.sum())
    length = f"it has {kept} usable volumes ({kept * scan.tr:g} s)"
    width, stride = window_volumes(scan.tr, settings.window, settings.step)
    starts = window_starts(scan.kept_volumes, min(width, len(scan.series) + 1), stride, scan.seams)
    if not len(starts):
        runs = f" in {len(scan.seams) + 1} runs" if scan.seams else ""
        return "too short", f"{length}{runs}, too few for a window of {settings.window:g} s"
    if rules.seconds_below and kept * scan.tr < rules.seconds_below:
        return "too short", f"{length}, and exclude.seconds_below is {rules.seconds_below:g}"
    return None


def unusable_person(person: Participant, rules: Exclude) -> tuple[str, str] | None:
    """Return the kind of exclusion and its reason, if a rule on motion or age is broken.

    A missing value breaks no rule.
    """
    if rules.mean_fd_above and (person.mean_fd or 0) > rules.mean_fd_above:
        return "too much motion", f"mean FD is {person.mean_fd:g} mm, over {rules.mean_fd_above:g}"
    youngest, oldest = rules.age_below or 0, rules.age_above or math.inf
    if person.age is not None and not youngest <= person.age <= oldest:
        side = f"below {youngest:g}" if person.age < youngest else f"above {oldest:g}"
        return "outside the age range", f"the age is {person.age:g}, {side}"
    return None


def read_scan_file(
    path: Path,
    *,
    tr: float | None,
    atlas: Atlas,
    settings: ConnectivitySettings,
    kind: Kind = "series",
) -> Scan:
    """Read one scan outside any study, aligned to ``atlas``. An unusable scan is an error."""
    with at(path):
        trs = [] if tr is None else [(tr, "--tr")]
        scan, _ = ScanReader(atlas, Scans()).read(Path(path), trs, kind=kind)
        if unusable := unusable_scan(scan, settings, Exclude()):
            raise InputError(f"{unusable[0]}: {unusable[1]}.")
    return replace(
        scan, notes=(*scan.notes, *[shrinkage.ONE_BY_NAME] * (shrinkage.BY_NAME in scan.hints))
    )
