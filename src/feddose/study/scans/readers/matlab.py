"""Series in MATLAB files: DPABI's ``ROISignals``, CONN's cells, or any one matrix.

SciPy reads versions up to 7, and h5py version 7.3. From either, a variable comes back as an array
of floats, a string, ``Cells`` for a cell array, a dictionary for a structure, or ``None``.
"""

import io
import re
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from feddose.core.errors import InputError
from feddose.core.wording import at, quote, reading_as, some
from feddose.study import limits
from feddose.study.files import ignoring_library_warnings, read_bytes
from feddose.study.scans.readers.raw import STACK_FIX, RawSeries, require_series_shape, rows_after

_NOT_A_REGION = re.compile(
    r"(gr[ea]y ?matter|white ?matter|csf|realignment|scrubbing)$|effect of |qc_", re.IGNORECASE
)

_DPABI = "ROISignals"

_HEADER_BYTES = 128
# Codes of version 5, from MathWorks's "MAT-File Format".
_ARRAY, _COMPRESSED = 14, 15
_VALUE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_SPARSE = 5
_PLAIN_CLASSES = {4, *range(6, 16)}
_COMPLEX = 0x800

#: What is nested deeper in structures and cells is not read.
_DEEPEST = 4


class Cells(list[Any]):
    """The cells of a cell array of this ``shape``, column by column."""

    def __init__(self, cells: Iterable[Any], shape: tuple[int, ...]) -> None:
        super().__init__(cells)
        self.shape = shape


def _too_large(most: int) -> InputError:
    return InputError(f"it unpacks to more than the limit of {most:,} values. Save the scan alone.")


def read_matlab(path: Path, content: bytes, variable: str | None, square: bool) -> RawSeries:
    """Read a file's series or matrix. With ``square``, its one square matrix is taken, if any."""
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
            + f" {STACK_FIX}" * bool(cells)
        )
    require_series_shape(matrices[variable].shape)
    return RawSeries(matrices[variable], rows="volumes" if variable == _DPABI else None)


def _matrices(variables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the variables and structure fields that are more than a vector."""
    matrices: dict[str, Any] = {}
    for name, item in variables.items():
        if isinstance(item, dict):
            matrices |= _matrices(item, f"{prefix}{name}.")
        elif isinstance(item, np.ndarray) and item.squeeze().ndim > 1:
            matrices[prefix + name] = item.squeeze()
    return matrices


def read_conn(path: Path, variables: dict[str, Any]) -> RawSeries:
    """Read the series in CONN's ``ROI_Subject001_Condition000.mat``."""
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
    seams = rows_after(sessions[1:] != sessions[:-1])
    return RawSeries(values, names, rows="volumes", tr=project_tr(path), seams=seams)


def read_conn_matrix(path: Path, variables: dict[str, Any]) -> RawSeries:
    """Read the matrix of sources in CONN's ``resultsROI_Subject001_Condition001.mat``."""
    values = variables["Z"]
    sources, targets = (list(map(str, variables[key])) for key in ("names", "names2"))
    if values.ndim > 2:
        raise InputError(
            f"it holds several matrices. Name the resultsROI_Subject files. {STACK_FIX}"
        )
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
    """Return the TR in CONN's project ``NAME.mat``, for a file under ``NAME/results``."""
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
    """Return one TR for the project, or one for each subject.

    ``modified`` keeps the cache fresh.
    """
    fields = "CONN_x", "Setup", "RT"
    with at(f"its project {project.name}"):
        node: Any = read_variables(read_bytes(project, limits.SERIES_BYTES), fields)
    for name in fields:
        node = node.get(name) if isinstance(node, dict) else None
    return [float(tr) for tr in node.ravel()] if isinstance(node, np.ndarray) else []


def read_variables(
    content: bytes, fields: Collection[str] | None = None, most: int = limits.SERIES_VALUES
) -> dict[str, Any]:
    """Return every variable, or only the variables and structure fields named in ``fields``.

    A file that unpacks to more than ``most`` values is refused.
    """
    with reading_as("a MATLAB file"), ignoring_library_warnings():
        if content[512:516] == b"\x89HDF":
            return _Hdf5Reader(content, fields, most).read()
        from scipy.io import loadmat

        _require_sound(content, most)
        stream: Any = io.BytesIO(content)  # SciPy's stubs allow only a path.
        loaded = loadmat(stream, variable_names=list(fields) if fields else None)
        return {name: _from_scipy(item, most) for name, item in loaded.items() if name[:2] != "__"}


def _require_sound(content: bytes, most: int) -> None:
    """Bound the unpacked size and check each tag, since SciPy crashes outright on a wrong one."""
    order = "<" if content[126:128] == b"IM" else ">"
    room = 8 * most
    for kind, body in _elements(memoryview(content)[_HEADER_BYTES:], order):
        if kind == _COMPRESSED:
            unpacked = zlib.decompressobj().decompress(body, room + 1)
            if (room := room - len(unpacked)) < 0:
                raise _too_large(most)
            kind, body = next(_elements(memoryview(unpacked), order))
        _require_sound_array(body, order)


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield the type and the body of each element.

    A body of up to four bytes sits inside its tag.
    """
    place = 0
    while place < len(data):
        kind, size = struct.unpack_from(f"{order}II", data, place)
        start, after = place + 8, place + 8 + size + (0 if kind == _COMPRESSED else -size % 8)
        if kind >> 16:
            kind, size, start, after = kind & 0xFFFF, kind >> 16, place + 4, place + 8
        if start + size > len(data):
            raise EOFError("it ends inside a variable")
        yield kind, data[start : start + size]
        place = after


def _require_sound_array(body: memoryview, order: str) -> None:
    parts = list(_elements(body, order))
    if not parts:
        return
    (flags,) = struct.unpack_from(f"{order}I", parts[0][1])
    plain = flags & 0xFF in _PLAIN_CLASSES
    # Flags, dimensions, name and values, and then a complex array's imaginary values.
    if len(parts[0][1]) != 8 or (plain and len(parts) != 4 + bool(flags & _COMPLEX)):
        raise ValueError("an array has the wrong parts")
    if flags & 0xFF == _SPARSE and len(parts) != 6 + bool(flags & _COMPLEX):
        raise ValueError("a sparse array has the wrong parts")
    for kind, part in parts:
        if kind == _ARRAY and not plain:
            _require_sound_array(part, order)
        elif kind not in _VALUE_TYPES:
            raise ValueError(f"an array has a part of the unknown type {kind}")


def _from_scipy(item: Any, most: int, depth: int = 0) -> Any:
    if not isinstance(item, np.ndarray) or depth > _DEEPEST:
        return None
    if names := item.dtype.names:
        # An array of structures becomes one structure, with a cell array for each field.
        fields = {name: item[name].item() if item.size == 1 else item[name] for name in names}
        return {name: _from_scipy(field, most, depth + 1) for name, field in fields.items()}
    if item.dtype.kind == "O":
        return Cells((_from_scipy(c, most, depth + 1) for c in item.ravel(order="F")), item.shape)
    if item.dtype.kind == "U":
        return Cells(map(str, item.ravel()), item.shape) if item.size > 1 else "".join(item.ravel())
    if item.size > most:
        raise _too_large(most)
    return item.astype(np.float64, copy=False) if item.dtype.kind in "fiu" else None


class _Hdf5Reader:
    """Reads a file of version 7.3, and counts its values against the limit as it goes."""

    def __init__(self, content: bytes, fields: Collection[str] | None, most: int) -> None:
        import h5py

        self._h5py = h5py
        self._file = h5py.File(io.BytesIO(content), "r")
        self._fields = fields
        self._values, self._most = 0, most

    def read(self) -> dict[str, Any]:
        with self._file:
            variables: dict[str, Any] = self._convert(self._file, 0)
        return variables

    def _convert(self, node: Any, depth: int) -> Any:
        if depth > _DEEPEST:
            return None
        # Each node counts for something, so that references in a circle also reach the limit.
        self._values += 200 + getattr(node, "size", 0)
        if self._values > self._most:
            raise _too_large(self._most)
        if isinstance(node, self._h5py.Group):
            return {
                name: self._convert(node[name], depth + 1)
                for name in node
                if name[0] != "#"
                and (self._fields is None or name in self._fields)
                and isinstance(node.get(name, getlink=True), self._h5py.HardLink)
            }
        if node.attrs.get("MATLAB_empty") or node.external or node.is_virtual:
            return None
        if node.dtype == self._h5py.ref_dtype:
            cells = (self._convert(self._file[cell], depth + 1) for cell in node[()].ravel())
            return Cells(cells, node.shape[::-1])
        if node.dtype.kind not in "fiu":
            return None
        if node.attrs.get("MATLAB_class") in (b"char", "char"):
            return "".join(map(chr, node[()].ravel()))
        # HDF5 lists MATLAB's dimensions backwards.
        return np.asarray(node[()], dtype=np.float64).T
