"""NumPy's ``.npy`` and ``.npz``, whose sizes are checked before their values are loaded."""

import io
import math
import threading
import zipfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import reading_as
from feddose.study.files import ignoring_library_warnings

#: NumPy parses headers with ``ast``, which some Pythons fail at in two threads (CPython 106905).
_PARSING = threading.Lock()


def read_array(stream: IO[bytes], most: int, *, text: bool = False) -> NDArray[Any]:
    """Return an array of up to ``most`` numbers as floats. With ``text``, it may hold words."""
    with reading_as("a NumPy array"), ignoring_library_warnings(), _PARSING:
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        shape, _, dtype = (
            np.lib.format.read_array_header_1_0(stream)
            if first_version
            else np.lib.format.read_array_header_2_0(stream)
        )
        if dtype.kind not in "fiu" + "USb" * text:
            raise InputError(
                f"it holds {dtype} values. Save an array of real numbers, or scans of several "
                "lengths with numpy.savez(file, *scans)."
            )
        if math.prod(shape) * max(8, dtype.itemsize) > 8 * most:
            raise InputError(f"it holds more than the limit of {most:,} values.")
        stream.seek(0)
        values = np.lib.format.read_array(stream, allow_pickle=False)
        if dtype.kind in "US":
            return values.astype(str)
    with np.errstate(invalid="ignore", over="ignore"):
        return values.astype(np.float64, copy=False)


def read_archive(content: bytes, most: int) -> dict[str, NDArray[Any]]:
    """Return the arrays of an ``.npz`` by name, which together hold up to ``most`` values."""
    arrays = {}
    with reading_as("a NumPy archive"), zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = array = read_array(member, most, text=True)
            most -= array.nbytes // 8
    return arrays
