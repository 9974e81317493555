"""Reading a file of time series or a matrix, in the format that its content shows.

CIFTI-2 needs only a library's call, and is read here.
"""

import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from feddose.core.errors import InputError
from feddose.core.wording import reading_as
from feddose.study import limits
from feddose.study.files import decode, ignoring_library_warnings, read_bytes
from feddose.study.scans.readers.arrays import read_array
from feddose.study.scans.readers.delimited import read_delimited, read_square
from feddose.study.scans.readers.raw import (
    STACK_FIX,
    RawSeries,
    is_connectivity,
    require_series_shape,
)
from feddose.study.spec.schema import Kind

#: Workbench's step when it is told none. A true TR of 1 s has to be stated elsewhere.
_PLACEHOLDER_STEP = 1.0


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
        values = read_array(io.BytesIO(content), limits.SERIES_VALUES).squeeze()
        require_series_shape(values.shape)
        return RawSeries(values)
    if content.startswith(b"MATLAB"):
        from feddose.study.scans.readers.matlab import read_matlab

        return read_matlab(path, content, variable, square)
    if content[4:7] == b"n+2" or content[344:348] == b"n+1\0":
        return _read_cifti(content)
    if content.startswith((b"PK\x03\x04", b"\x80")):
        raise InputError(
            f"it is a workbook, archive or pickle. Save the series as text or .npy. {STACK_FIX}"
        )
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
