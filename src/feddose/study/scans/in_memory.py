"""Series as Python users hold them: arrays, masked arrays, tensors, and tables with labels."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from feddose.core.errors import InputError
from feddose.core.paths import expanded
from feddose.core.wording import quote, some
from feddose.study.cells import tidy
from feddose.study.records import Scan
from feddose.study.scans.labels import is_nuisance
from feddose.study.scans.matrices import evident_kind
from feddose.study.scans.orientation import CLEAR_LEAD, smoothness
from feddose.study.scans.readers import as_kind, read_any_kind
from feddose.study.scans.readers.raw import RawSeries, is_connectivity
from feddose.study.scans.scan import as_matrix, scan_from_array
from feddose.study.scans.signals import parted_at_jumps, signal_notes
from feddose.study.spec.schema import Kind

#: More columns than this for each row are a reason to ask which side is time.
_WIDE = 2


def is_path(given: object) -> bool:
    """Return whether a scan was given as a path, rather than as numbers."""
    return isinstance(given, str | os.PathLike)


def series_of(given: Any) -> RawSeries:
    """Return an array or a table as a series. A connectivity matrix is refused."""
    return as_kind(table_of(given), "series")


def read_given(scan: Any, stated: Kind | None, *, windows: bool) -> tuple[RawSeries, Kind]:
    """Read a file or a table outside any study, and return it with its kind.

    The kind is the ``stated`` one, or else the one that it shows. ``windows`` says whether the
    model reads dynamics.
    """
    if stated not in (None, *get_args(Kind)):
        raise InputError(f"the kind is {quote(stated)}. Give one of {some(get_args(Kind))}.")
    raw = read_any_kind(Path(expanded(scan))) if is_path(scan) else table_of(scan)
    is_matrix = raw.is_matrix or is_connectivity(raw.values)
    if is_matrix and windows:
        raise InputError(
            "it is a connectivity matrix, not a time series, and the dynamics are needed here. "
            "Give the series, or train a model with the setting model.dynamic = false."
        )
    if (kind := stated or (evident_kind(raw) if is_matrix else "series")) is None:
        raise InputError(
            "it is a matrix of either correlations or Fisher's z. Say which, with --kind "
            "correlation or --kind fisher-z, which for an estimator is the setting scans.kind."
        )
    return as_kind(raw, kind), kind


def table_of(given: Any) -> RawSeries:
    """Return the numbers and labels of an array, a tensor or a data frame.

    Rows are volumes, unless a table has names for its rows and none for its columns.
    """
    if is_path(given):
        raise InputError(f"{quote(given)} is a path. Load the file, and pass its numbers.")
    if hasattr(given, "affine") or hasattr(given, "dataobj"):
        raise InputError(
            "it is an image, not a table of regions. Pass the output of a masker's transform, "
            "such as nilearn's NiftiLabelsMasker."
        )
    if isinstance(given, Mapping) or hasattr(given, "toarray"):
        raise InputError(f"it is a {type(given).__name__}. Give an array of volumes x regions.")
    if hasattr(given, "detach"):
        given = given.detach().cpu().double().numpy()
    if not hasattr(given, "columns"):
        return RawSeries(as_matrix(given), rows="volumes")
    import pandas as pd

    table = given if isinstance(given, pd.DataFrame) else pd.DataFrame(given.to_dict())
    return _from_table(table)


def _from_table(table: Any) -> RawSeries:
    labels = _labels(table.columns)
    if any(dtype.kind not in "fiub" for dtype in table.dtypes):
        table = table.copy()
        for at, label in enumerate(labels):
            column = table.iloc[:, at]
            try:
                table.isetitem(at, column.astype("Float64"))
            except (TypeError, ValueError):
                raise InputError(
                    f"its column {quote(label)} holds {column.dtype} values, not real numbers. "
                    "Drop it, or make it the index."
                ) from None
    values = as_matrix(table.to_numpy(dtype=np.float64, na_value=np.nan))
    index = table.index
    turned = index.inferred_type == "string" and table.columns.dtype.kind in "iuf"
    if turned:
        return RawSeries(values, row_labels=_labels(index), rows="regions")
    # The index is a series' clock, or a matrix's regions.
    telling = index.dtype.kind in "iuf" or len(values) == len(labels)
    return RawSeries(values, labels, _labels(index) if telling else None, rows="volumes")


def _labels(index: Any) -> tuple[str, ...]:
    """Return an index's labels as they would stand in a file. Several levels are joined."""
    parts = (label if isinstance(label, tuple) else (label,) for label in index)
    return tuple(
        "_".join(f"{part:.10g}" if isinstance(part, float) else tidy(str(part)) for part in label)
        for label in parts
    )


def transposed_note(raw: RawSeries) -> str | None:
    """Return a note if a series may be transposed, for use where no atlas or label tells."""
    volumes, regions = raw.values.shape
    if regions <= _WIDE * volumes or raw.rows != "volumes":
        return None
    down, across = smoothness(raw.values[:, : _WIDE * volumes])
    if down > across + CLEAR_LEAD:
        return None
    return (
        f"there are far more regions ({regions}) than volumes ({volumes}), and the rows are no "
        "smoother than the columns, so it may be transposed. Give volumes x regions."
    )


def scan_as_given(series: object, tr: float) -> Scan:
    """Return a scan with every column in its place, and notes on any that seem no region."""
    raw = series_of(series)
    if raw.rows == "regions":
        raise InputError("its rows have names and its columns none. Give volumes x regions.")
    scan = parted_at_jumps(scan_from_array(raw.values, tr=tr))
    notes = [*scan.notes, *signal_notes(scan, raw.column_labels or range(raw.values.shape[1]))]
    if strange := list(filter(is_nuisance, raw.column_labels or ())):
        notes.append(f"by name, it holds more than regions: {some(strange, 3)}. Drop those.")
    if hint := transposed_note(raw):
        notes.append(hint)
    return replace(scan, notes=tuple(notes))
