"""A reader for each format of time series or matrix, chosen by the file's content."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from feddose.core.errors import InputError
from feddose.study import limits
from feddose.study.files import decode, read_bytes
from feddose.study.scans.readers.binary import read_npy
from feddose.study.scans.readers.delimited import read_delimited, read_square
from feddose.study.scans.readers.raw import RawSeries, is_connectivity
from feddose.study.spec.schema import Kind


def read_series(path: Path, variable: str | None = None, kind: Kind = "series") -> RawSeries:
    """Read any supported file. ``variable`` chooses among the matrices of a MATLAB file."""
    raw = _read(path, variable, square=kind != "series")
    return as_kind(raw, kind)


def read_any_kind(path: Path) -> RawSeries:
    """A matrix or a series, whichever the file holds."""
    with suppress(InputError):
        raw = _read(path, None, square=True)
        if raw.is_matrix or is_connectivity(raw.values):
            return replace(raw, is_matrix=True)
    return read_series(path)


def as_kind(raw: RawSeries, kind: Kind) -> RawSeries:
    """Refuse what is plainly of another kind."""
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
        return read_npy(content)
    if content.startswith(b"MATLAB"):
        from feddose.study.scans.readers.matlab import read_matlab

        return read_matlab(path, content, variable, square)
    if content[4:7] == b"n+2" or content[344:348] == b"n+1\0":
        from feddose.study.scans.readers.binary import read_cifti

        return read_cifti(content)
    if content.startswith((b"PK\x03\x04", b"\x80")):
        raise InputError("it is a workbook, archive or pickle. Save the series as text or .npy.")
    return (read_square if square else read_delimited)(decode(content))
