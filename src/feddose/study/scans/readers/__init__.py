"""Reading a file of time series or a matrix, in the format that its content shows.

CIFTI-2 and NumPy's ``.npy`` need only a library's call, and are read here.
"""

import io
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from feddose.core.errors import InputError
from feddose.core.wording import reading_as
from feddose.study import limits
from feddose.study.files import decode, ignoring_library_warnings, read_bytes
from feddose.study.scans.readers.delimited import read_delimited, read_square
from feddose.study.scans.readers.raw import RawSeries, is_connectivity, require_series_shape
from feddose.study.spec.schema import Kind

#: Workbench's step when it is told none. A true TR of 1 s has to be stated elsewhere.
_PLACEHOLDER_STEP = 1.0

#: NumPy parses headers with ``ast``, which some Pythons fail at in two threads (CPython 106905).
_PARSING = threading.Lock()


def read_series(path: Path, variable: str | None = None, kind: Kind = "series") -> RawSeries:
    """Read any supported file. ``variable`` chooses among the matrices of a MATLAB file."""
    raw = _read(path, variable, square=kind != "series")
    return as_kind(raw, kind)


def read_any_kind(path: Path) -> RawSeries:
    """Read a matrix or a series, whichever the file holds."""
    with suppress(InputError):
        raw = _read(path, None, square=True)
        if raw.is_matrix or is_connectivity(raw.values):
            return replace(raw, is_matrix=True)
    return read_series(path)


def as_kind(raw: RawSeries, kind: Kind) -> RawSeries:
    """Return a file's content as ``kind``, and refuse what is plainly of another."""
    rows, columns = raw.values.shape
    if kind == "series":
        if raw.is_matrix or is_connectivity(raw.values):
            raise InputError(
                "it is a connectivity matrix, not a time series. Name the pipeline's time series "
                'file. A study file takes matrices with kind = "correlation" or "fisher-z" under '
                "[scans], for a model without dynamics."
            )
        return raw
    if rows != columns:
        raise InputError(
            f'it holds {rows} x {columns} values, but the kind "{kind}" means a square matrix of '
            'regions x regions. If it is a time series, set kind = "series" under [scans].'
        )
    if raw.is_fisher_z and kind != "fisher-z":
        raise InputError('CONN writes Fisher\'s z. Set kind = "fisher-z" under [scans], or --kind.')
    return replace(raw, is_matrix=True)


def _read(path: Path, variable: str | None, *, square: bool) -> RawSeries:
    if path.name.endswith((".nii", ".nii.gz")) and not {".ptseries", ".pconn"} & {*path.suffixes}:
        raise InputError(
            "it is an image, not a table of regions. `feddose extract` averages fMRIPrep's images "
            "within regions, and `wb_command -cifti-parcellate` makes a .ptseries.nii."
        )
    content = read_bytes(path, limits.SERIES_BYTES)
    if content.startswith(b"\x93NUMPY"):
        return _read_npy(content)
    if content.startswith(b"MATLAB"):
        from feddose.study.scans.readers.matlab import read_matlab

        return read_matlab(path, content, variable, square)
    if content[4:7] == b"n+2" or content[344:348] == b"n+1\0":
        return _read_cifti(content)
    if content.startswith((b"PK\x03\x04", b"\x80")):
        raise InputError("it is a workbook, archive or pickle. Save the series as text or .npy.")
    return (read_square if square else read_delimited)(decode(content))


def _read_cifti(content: bytes) -> RawSeries:
    from nibabel.cifti2.cifti2 import Cifti2Image
    from nibabel.cifti2.cifti2_axes import ParcelsAxis, SeriesAxis

    with reading_as("CIFTI-2"), ignoring_library_warnings():
        image = Cifti2Image.from_bytes(content)
        require_series_shape(image.shape)
        axes = list(map(image.header.get_axis, (0, 1)))
        times = [axis for axis in axes if isinstance(axis, SeriesAxis)]
        parcels = [axis for axis in axes if isinstance(axis, ParcelsAxis)]
        if not parcels or len(times + parcels) < 2:
            raise InputError(
                "it lacks a series axis or a parcel axis, so it is a map or is not parcellated. "
                "Name the .ptseries.nii or .pconn.nii of the BOLD run."
            )
        values = np.asarray(image.dataobj, dtype=np.float64)
        if values.shape != tuple(map(len, axes)):
            raise ValueError("its axes do not match its data")
    if not times:
        rows, columns = (tuple(map(str, axis.name)) for axis in parcels)
        return RawSeries(values, columns, rows, is_matrix=True)
    time = times[0]
    stated = time.unit == "SECOND" and time.step not in (0, _PLACEHOLDER_STEP)
    return RawSeries(
        values if axes[0] is time else values.T,
        column_labels=tuple(map(str, parcels[0].name)),
        rows="volumes",
        tr=float(time.step) if stated else None,
    )


def _read_npy(content: bytes) -> RawSeries:
    with reading_as("a NumPy array"), ignoring_library_warnings(), _PARSING:
        stream = io.BytesIO(content)
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        shape, _, dtype = (
            np.lib.format.read_array_header_1_0(stream)
            if first_version
            else np.lib.format.read_array_header_2_0(stream)
        )
        if dtype.kind not in "fiu":
            raise InputError(f"it holds {dtype} values. Save an array of real numbers.")
        require_series_shape(tuple(side for side in shape if side != 1))
        values = np.load(io.BytesIO(content), allow_pickle=False)
    with np.errstate(invalid="ignore", over="ignore"):
        return RawSeries(values.squeeze().astype(np.float64))
