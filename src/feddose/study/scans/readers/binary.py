"""Binary files that a library reads whole: CIFTI-2 and NumPy's ``.npy``."""

import io
import threading

import numpy as np
from nibabel.cifti2.cifti2 import Cifti2Image
from nibabel.cifti2.cifti2_axes import ParcelsAxis, SeriesAxis

from feddose.core.errors import InputError
from feddose.core.wording import reading_as
from feddose.study.files import ignoring_library_warnings
from feddose.study.scans.readers.raw import RawSeries, require_series_shape

#: Workbench's step when it is told none. A true TR of 1 s has to be stated elsewhere.
_PLACEHOLDER_STEP = 1.0


def read_cifti(content: bytes) -> RawSeries:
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


#: NumPy parses headers with ``ast``, which some Pythons fail at in two threads (CPython 106905).
_PARSING = threading.Lock()


def read_npy(content: bytes) -> RawSeries:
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
