"""Series in MATLAB files: DPABI's ``ROISignals``, CONN's cells, or any one matrix."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from feddose.core.errors import InputError
from feddose.core.wording import at, quote, some
from feddose.study import limits
from feddose.study.files import read_bytes
from feddose.study.scans.readers.matfile import read_variables
from feddose.study.scans.readers.raw import RawSeries, after, require_series_shape

_NOT_A_REGION = re.compile(
    r"(gr[ea]y ?matter|white ?matter|csf|realignment|scrubbing)$|effect of |qc_", re.IGNORECASE
)


def read_conn(path: Path, variables: dict[str, Any]) -> RawSeries:
    """``ROI_Subject001_Condition000.mat``."""
    if re.search(r"_Session\d+", path.name):
        raise InputError(
            "CONN's Session files hold the signals before denoising. Name the same subject's "
            "Condition000 file, in results/preprocessing."
        )
    if len(variables["names"]) != len(variables["data"]):
        raise InputError("its names and data differ in length. Run CONN's denoising again.")
    regions = [
        (name, np.atleast_2d(cell))
        for name, cell in zip(variables["names"], variables["data"], strict=True)
        if isinstance(name, str) and isinstance(cell, np.ndarray) and not _NOT_A_REGION.match(name)
    ]
    # Where CONN kept several components of a region, the first is its mean signal.
    signals = [cell[0] if len(cell) == 1 else cell[:, 0] for _, cell in regions if cell.size]
    if len({signal.shape for signal in signals}) != 1:
        raise InputError("it has no regions, or they differ in length. Run CONN's denoising again.")
    values = np.stack(signals, axis=1)
    require_series_shape(values.shape)
    names = tuple(name for name, cell in regions if cell.size)
    sessions = np.ravel(variables.get("data_sessions", np.ones(len(values))))
    if len(sessions) != len(values):
        raise InputError("its data and data_sessions differ in length. Run CONN's denoising again.")
    seams = after(sessions[1:] != sessions[:-1])
    return RawSeries(values, names, rows="volumes", tr=project_tr(path), seams=seams)


def read_conn_matrix(path: Path, variables: dict[str, Any]) -> RawSeries:
    """``resultsROI_Subject001_Condition001.mat``: its sources, against those and other targets."""
    values = variables["Z"]
    sources, targets = (list(map(str, variables[key])) for key in ("names", "names2"))
    if values.ndim > 2:
        raise InputError("it holds all subjects' matrices. Name the resultsROI_Subject files.")
    if values.shape != (len(sources), len(targets)):
        raise InputError("its Z and its names differ in size. Run CONN's analysis again.")
    columns = {name: at for at, name in enumerate(targets)}
    rows = [
        n for n, name in enumerate(sources) if name in columns and not _NOT_A_REGION.match(name)
    ]
    require_series_shape((len(rows), len(rows)))
    names = tuple(sources[at] for at in rows)
    values = values[np.ix_(rows, [columns[name] for name in names])]
    return RawSeries(values, names, tr=project_tr(path), is_matrix=True, is_fisher_z=True)


def project_tr(path: Path) -> float | None:
    """The TR in ``NAME.mat``, for a file in ``NAME/results/preprocessing`` or in an analysis."""
    folder = path.absolute().parent.parent
    folder = folder.parent.parent if folder.name == "firstlevel" else folder.parent
    project = folder.parent / f"{folder.name}.mat"
    subject = re.search(r"Subject(\d{1,6})", path.name)
    if not subject or not project.is_file():
        return None
    trs = _project_trs(project, project.stat().st_mtime_ns)
    place = 0 if len(trs) == 1 else int(subject[1]) - 1
    return trs[place] if 0 <= place < len(trs) and trs[place] > 0 else None


@lru_cache(maxsize=4)
def _project_trs(project: Path, modified: int) -> list[float]:
    """One TR for the project, or one for each subject. ``modified`` keeps the cache fresh."""
    fields = "CONN_x", "Setup", "RT"
    with at(f"its project {project.name}"):
        found: Any = read_variables(read_bytes(project, limits.SERIES_BYTES), fields)
    for name in fields:
        found = found.get(name) if isinstance(found, dict) else None
    return [float(tr) for tr in found.ravel()] if isinstance(found, np.ndarray) else []


_DPABI = "ROISignals"


def read_matlab(path: Path, content: bytes, variable: str | None, square: bool) -> RawSeries:
    """With ``square``, the file's one square matrix is taken, if it has just one."""
    variables = read_variables(content)
    cells = {name for name, item in variables.items() if isinstance(item, list)}
    if variable is None and cells >= {"data", "names"}:
        return read_conn(path, variables)
    matrices = _matrices(variables)
    if variable in (None, "Z") and cells >= {"names", "names2"} and "Z" in matrices:
        return read_conn_matrix(path, variables)
    squares = [name for name, values in matrices.items() if len(set(values.shape)) == 1]
    if variable is None and square and len(squares) == 1:
        variable = squares[0]
    if variable is None and (_DPABI in matrices or len(matrices) == 1):
        variable = _DPABI if _DPABI in matrices else next(iter(matrices))
    if variable not in matrices:
        asked = f" but not {quote(variable)}" if variable else ""
        raise InputError(
            f"it holds the matrices {some(matrices)}{asked}. Name the right one with variable = "
            '"..." under [scans] in the study file.'
            if matrices
            else "it holds no matrix of real numbers. Save the series as volumes x regions."
        )
    require_series_shape(matrices[variable].shape)
    return RawSeries(matrices[variable], rows="volumes" if variable == _DPABI else None)


def _matrices(variables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The variables and structure fields that are more than a vector."""
    found: dict[str, Any] = {}
    for name, item in variables.items():
        if isinstance(item, dict):
            found |= _matrices(item, f"{prefix}{name}.")
        elif isinstance(item, np.ndarray) and item.squeeze().ndim > 1:
            found[prefix + name] = item.squeeze()
    return found
