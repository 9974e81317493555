"""What a pipeline writes beside a scan: its TR, scanner, motion and censored volumes."""

import json
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import at, quote, refuse
from feddose.study import limits
from feddose.study.cells import NUMBERS, is_missing, number, tidy
from feddose.study.files import decode, read_bytes
from feddose.study.scans.labels import without_hash
from feddose.study.scans.readers.raw import rows_after
from feddose.study.tables.sheets import Sheet, read_sheet

#: The BIDS entities that tell one acquisition from another. The rest describe processing.
ACQUISITION = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run", "echo")
_ENTITY = re.compile(r"(?:^|_)([a-z]+)-([^_.]+)")
_COMPANIONS = ("_timeseries.json", "_bold.json", "_outliers.tsv", "_motion.tsv")
_FACTS = {
    "FDMean": "mean_fd",
    "MeanFramewiseDisplacement": "mean_fd",
    "MagneticFieldStrength": "field_strength",
    "EchoTime": "echo_time",
    "FlipAngle": "flip_angle",
}
#: The further columns that tell two scanners of one make apart.
SCANNER_NAMES = {"ManufacturersModelName": "scanner_model", "DeviceSerialNumber": "scanner_serial"}
_FD = "framewise_displacement"


@dataclass
class Companions:
    """What the files beside a scan say of it.

    ``trs`` pairs a TR in seconds with its source, and ``facts`` is keyed by the participants
    table's column names.
    """

    trs: list[tuple[float, str]] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    outliers: Path | None = None
    #: How many volumes were taken out of the series for motion.
    scrubbed: int = 0
    joins_runs: bool = False


def entities(name: str) -> dict[str, str]:
    """Return the BIDS entities in a file's name, such as ``{"sub": "01", "run": "2"}``."""
    return dict(_ENTITY.findall(name))


def acquisition(name: str) -> set[tuple[str, str]]:
    """Return the entities in a file's name that tell one acquisition from another."""
    return {pair for pair in entities(name).items() if pair[0] in ACQUISITION}


def _sidecar_of(scan: Path) -> Path:
    return scan.with_name(re.sub(r"(\.ptseries|\.pconn)?\.\w+(\.gz)?$", "", scan.name) + ".json")


class Sidecars:
    """Finds scans' companions, listing each folder once however many scans it holds."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str | None, list[str]]] = {}

    def files(self, scan: Path) -> list[Path]:
        """Return all that ``read`` and ``run_lengths`` may open."""
        sidecar = _sidecar_of(scan)
        return [sidecar] * os.path.lexists(sidecar) + [
            *map(scan.with_name, sorted(self._same_person(scan)))
        ]

    def read(self, scan: Path) -> Companions:
        """Read a scan's sidecars, and find its outliers.

        The most alike file outranks the others.
        """
        companions = Companions()
        sidecar = _sidecar_of(scan)
        related = self._related(scan)
        described = [path for path in related if path.suffix == ".json" and path != sidecar]
        for path in [sidecar] * os.path.lexists(sidecar) + described:
            fields = read_json(path)
            if not companions.trs and (tr := _tr(fields, scan)):
                companions.trs.append((tr, path.name))
            companions.facts = _facts(fields) | companions.facts
            if path == sidecar or entities(path.name).items() <= entities(scan.name).items():
                _add_timing(companions, fields)
        for path in related:
            if acquisition(path.name) != acquisition(scan.name):
                continue
            if path.name.endswith("_outliers.tsv"):
                companions.outliers = companions.outliers or path
            elif path.name.endswith("_motion.tsv") and (fd := mean_displacement(path)) is not None:
                companions.facts.setdefault("mean_fd", fd)
        return companions

    def run_lengths(self, scan: Path) -> list[int]:
        """Return the lengths of the runs beside a scan without a run number, which joins them."""
        acquired = acquisition(scan.name)
        runs = {
            frozenset(acquisition(name)): name
            for name in self._same_person(scan)
            if name.endswith(("_outliers.tsv", "_motion.tsv"))
            and acquired < acquisition(name)
            and {key for key, _ in acquisition(name) - acquired} <= {"run", "dir"}
        }
        names = sorted(runs.values(), key=_joining_order) if len(runs) > 1 else []
        return [len(_motion_table(scan.with_name(name))[0].rows) for name in names]

    def _related(self, scan: Path) -> list[Path]:
        """Return files of the same acquisition in the scan's folder, the most alike first."""
        in_name = entities(scan.name)
        names = self._same_person(scan)
        related = [name for name in names if acquisition(name) <= acquisition(scan.name)]
        related.sort(key=lambda name: (-len(entities(name).items() & in_name.items()), name))
        return [scan.with_name(name) for name in related]

    def _same_person(self, scan: Path) -> list[str]:
        """Return the companions in the scan's folder, without those of XCP-D's other settings."""
        in_name = entities(scan.name)
        if "sub" not in in_name:
            return []
        if scan.parent not in self._listings:
            listing = defaultdict(list)
            for path in scan.parent.iterdir():
                if path.name.endswith(_COMPANIONS) and not path.name.startswith("."):
                    listing[entities(path.name).get("sub")].append(path.name)
            self._listings[scan.parent] = listing
        names = self._listings[scan.parent].get(in_name["sub"], [])
        if "hash" not in in_name:
            return names
        return [name for name in names if entities(name).get("hash") in (None, in_name["hash"])]


def _joining_order(name: str) -> tuple[float, str]:
    """Return the key by which XCP-D joins runs: their number, and then their direction."""
    in_name = entities(name)
    return number(in_name.get("run", "")) or 0, in_name.get("dir", "none")


def _add_timing(companions: Companions, fields: dict[str, Any]) -> None:
    """Note whether a sidecar says that volumes were scrubbed, or that runs were joined."""
    if _real(scrubbed := fields.get("NumberOfVolumesDiscardedByMotionScrubbing")):
        companions.scrubbed = companions.scrubbed or int(scrubbed)
    if isinstance(sources := fields.get("Sources"), list):
        runs = {entities(str(source)).get("run") for source in sources} - {None}
        companions.joins_runs |= len(runs) > 1


def _real(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e9


def _facts(fields: dict[str, Any]) -> dict[str, Any]:
    """Return what a sidecar says of motion and the scanner, where it is in BIDS's units."""
    facts: dict[str, Any] = {
        key: float(value)
        for name, key in _FACTS.items()
        if _real(value := fields.get(name)) and NUMBERS[key][0] <= value <= NUMBERS[key][1]
    }
    if isinstance(vendor := fields.get("Manufacturer"), str) and vendor.strip():
        # Scanners write "SIEMENS", "Siemens Healthineers" and "GE MEDICAL SYSTEMS".
        maker = re.split(r"[\s_]", vendor.strip())[0]
        facts["scanner_vendor"] = maker.upper() if len(maker) < 4 else maker.capitalize()
    for name, column in SCANNER_NAMES.items():
        if isinstance(given := fields.get(name), str | int) and not is_missing(str(given)):
            facts[column] = tidy(str(given))[:100]
    return facts


def read_json(path: Path) -> dict[str, Any]:
    """Return a sidecar's fields, or none if it holds no JSON object."""
    with at(f"its sidecar {path.name}"):
        text = decode(read_bytes(path, limits.SETTINGS_BYTES))
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON ({error}). Copy it again.") from None
    return fields if isinstance(fields, dict) else {}


def _tr(fields: dict[str, Any], scan: Path) -> float | None:
    """Return the TR in seconds, under any of the names that pipelines give it."""
    if _real(stated := fields.get("RepetitionTime")):
        return float(stated)
    if isinstance(stated, str):
        return number(stated)
    frequency = fields.get("SamplingFrequency")
    if not frequency or not _real(frequency):
        return None  # XCP-D writes the text "TR" here.
    # HALFpipe, which alone has the feature entity, writes seconds under this name.
    return float(frequency if "feature" in entities(scan.name) else 1 / frequency)


def _motion_table(path: Path, *others: str) -> tuple[Sheet, int | None]:
    """Read a table of volumes, and find its column of displacement or of ``others``."""
    sheet = read_sheet(path, [_FD, f"{_FD}_hash-{entities(path.name).get('hash')}", *others])
    refuse(sheet.problems[:1])
    hashed = [name for name in sheet.header if without_hash(name) == _FD]
    return sheet, sheet.find(_FD, *hashed, *others)


def mean_displacement(path: Path) -> float | None:
    """Return the mean framewise displacement in a table of motion or confounds, in millimetres."""
    sheet, place = _motion_table(path)
    values = [] if place is None else [v for v in map(number, sheet.column(place)) if v is not None]
    return math.fsum(values) / len(values) if values else None


def read_outliers(path: Path) -> tuple[NDArray[np.bool_], tuple[int, ...]]:
    """Read a column with 1 at each censored volume, as XCP-D writes, and a run column's seams."""
    sheet, place = _motion_table(path, "outlier")
    if place is None and len(sheet.header) != 1:
        raise InputError(f"{path}: it has several columns. Name the one of 0s and 1s outlier.")
    flags = []
    for row in sheet.rows:
        cell = row.cells[place or 0]
        if (flag := {"true": 1, "false": 0}.get(cell.casefold(), number(cell))) not in (0, 1):
            raise InputError(
                f"{path}, row {row.line}: {quote(cell)} is not a flag. Write 1 for a censored "
                "volume and 0 for a kept one."
            )
        flags.append(flag == 1)
    if place is None and 2 * sum(flags) > len(flags):
        raise InputError(
            f"{path}: most of its flags are 1, which here means censored, but in AFNI means kept. "
            "Swap the 0s and 1s, or confirm them with the header outlier."
        )
    runs = np.array([] if (column := sheet.find("run")) is None else sheet.column(column))
    return np.array(flags, dtype=bool), rows_after(runs[1:] != runs[:-1])
