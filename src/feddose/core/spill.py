"""Arrays that are read again and again in one order, kept on disk so that memory stays flat."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile
from weakref import finalize

import numpy as np
from numpy.typing import NDArray


class Spill:
    """A nameless file in ``folder``, which the system deletes on closing, also after a crash.

    The first ``bytes_in_memory`` need no file. A full disk raises ``OSError``.
    """

    def __init__(self, folder: Path | None, bytes_in_memory: int = 1) -> None:
        place = None if folder is None else str(folder)
        self._file = SpooledTemporaryFile(bytes_in_memory, dir=place)  # noqa: SIM115
        self._shapes: list[tuple[int, ...]] = []
        self.close = finalize(self, self._file.close)

    def append(self, values: NDArray[np.float32]) -> None:
        self._file.write(np.ascontiguousarray(values, np.float32).data)
        self._file.flush()
        self._shapes.append(values.shape)

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        """Each array as it was appended. Read one pass at a time, and append nothing after it."""
        self._file.seek(0)
        for shape in self._shapes:
            values = np.empty(shape, np.float32)
            self._file.readinto(values.data)
            yield values
