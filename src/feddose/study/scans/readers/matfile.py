"""The variables of a MATLAB file, alike from SciPy (up to version 7) and h5py (version 7.3).

A variable comes back as an array of floats, a string, a list for a cell array, a dictionary for
a structure, or ``None`` for anything else.
"""

import io
import struct
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from feddose.core.errors import InputError
from feddose.core.wording import reading_as
from feddose.study import limits
from feddose.study.files import ignoring_library_warnings

_HEADER_BYTES = 128
# Codes of version 5, from MathWorks's "MAT-File Format".
_ARRAY, _COMPRESSED = 14, 15
_VALUE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_SPARSE = 5
_PLAIN_CLASSES = {4, *range(6, 16)}
_COMPLEX = 0x800

_DEEPEST = 4
_TOO_LARGE = (
    f"it unpacks to more than the limit of {limits.SERIES_VALUES:,} values. Save the series alone."
)


def read_variables(content: bytes, fields: Collection[str] | None = None) -> dict[str, Any]:
    """Every variable, or only the variables and structure fields named in ``fields``."""
    with reading_as("a MATLAB file"), ignoring_library_warnings():
        if content[512:516] == b"\x89HDF":
            return _Hdf5Reader(content, fields).read()
        from scipy.io import loadmat

        _require_sound(content)
        stream: Any = io.BytesIO(content)  # SciPy's stubs allow only a path.
        loaded = loadmat(stream, variable_names=list(fields) if fields else None)
        return {name: _from_scipy(item) for name, item in loaded.items() if name[:2] != "__"}


def _require_sound(content: bytes) -> None:
    """Bound the unpacked size and check each tag, since SciPy crashes outright on a wrong one."""
    order = "<" if content[126:128] == b"IM" else ">"
    room = 8 * limits.SERIES_VALUES
    for kind, body in _elements(memoryview(content)[_HEADER_BYTES:], order):
        if kind == _COMPRESSED:
            unpacked = zlib.decompressobj().decompress(body, room + 1)
            if (room := room - len(unpacked)) < 0:
                raise InputError(_TOO_LARGE)
            kind, body = next(_elements(memoryview(unpacked), order))
        _require_sound_array(body, order)


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """The type and the body of each element. A body of up to four bytes sits inside its tag."""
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


def _from_scipy(item: Any, depth: int = 0) -> Any:
    if not isinstance(item, np.ndarray) or depth > _DEEPEST:
        return None
    if item.dtype.names and item.size == 1:
        return {name: _from_scipy(item[name].item(), depth + 1) for name in item.dtype.names}
    if item.dtype.kind == "O":
        return [_from_scipy(cell, depth + 1) for cell in item.ravel(order="F")]
    if item.dtype.kind == "U":
        return "".join(item.ravel())
    if item.size > limits.SERIES_VALUES:
        raise InputError(_TOO_LARGE)
    return item.astype(np.float64) if item.dtype.kind in "fiu" else None


class _Hdf5Reader:
    def __init__(self, content: bytes, fields: Collection[str] | None) -> None:
        import h5py

        self._h5py = h5py
        self._file = h5py.File(io.BytesIO(content), "r")
        self._fields = fields
        self._values = 0

    def read(self) -> dict[str, Any]:
        with self._file:
            variables: dict[str, Any] = self._convert(self._file, 0)
        return variables

    def _convert(self, node: Any, depth: int) -> Any:
        if depth > _DEEPEST:
            return None
        # Each node counts for something, so that references in a circle also reach the limit.
        self._values += 200 + getattr(node, "size", 0)
        if self._values > limits.SERIES_VALUES:
            raise InputError(_TOO_LARGE)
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
            return [self._convert(self._file[cell], depth + 1) for cell in node[()].ravel()]
        if node.dtype.kind not in "fiu":
            return None
        if node.attrs.get("MATLAB_class") in (b"char", "char"):
            return "".join(map(chr, node[()].ravel()))
        # HDF5 lists MATLAB's dimensions backwards.
        return np.asarray(node[()], dtype=np.float64).T
