"""A nameless file, from which a head's later rounds read the mixtures that its first one formed.

That halves a round's work, and memory still does not grow with the site. The system deletes the
file when it is closed, also after a crash.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO
from weakref import WeakSet, finalize

import numpy as np

from feddose.cohort.people import People
from feddose.cohort.setup import Setup
from feddose.connectivity.edges import Floats

#: Some systems allow a process only 256 open files. Any further site forms its mixtures afresh.
_MOST_OPEN = 128
_open: WeakSet["Spool"] = WeakSet()


class Spool:
    """For one set of people. Without a folder, or without room in it, nothing is kept."""

    def __init__(self, people: People, folder: Path | None) -> None:
        self._people, self._folder = people, folder
        self._file: IO[bytes] | None = None
        self._asked: list[Floats] = []
        self._chunks: list[tuple[slice, tuple[int, ...]]] = []

    def mixtures(self, setup: Setup, mixing: Floats) -> Iterator[tuple[slice, Floats]]:
        """The same bits as ``People.mixtures``."""
        asked = [setup.mean, setup.scale, setup.unseen_edges, mixing]
        if not self._asked or not all(map(np.array_equal, asked, self._asked)):
            self.close()
            self._asked = asked
            with suppress(OSError):
                self._fill(setup, mixing)
        if self._file is None:
            yield from self._people.mixtures(setup, mixing)
            return
        self._file.seek(0)
        for rows, shape in self._chunks:
            values = np.empty(shape, np.float32)
            self._file.readinto(values.data)  # type: ignore[attr-defined]
            yield rows, values

    def _fill(self, setup: Setup, mixing: Floats) -> None:
        if self._folder is None or len(_open) >= _MOST_OPEN:
            return
        with ExitStack() as unless_filled:
            file = unless_filled.enter_context(tempfile.TemporaryFile(dir=self._folder))
            for rows, values in self._people.mixtures(setup, mixing):
                file.write(values.data)
                self._chunks.append((rows, values.shape))
            file.flush()
            self._close = finalize(self, unless_filled.pop_all().close)
        self._file = file
        _open.add(self)

    def close(self) -> None:
        if self._file is not None:
            self._close()
        self._file, self._asked, self._chunks = None, [], []
        _open.discard(self)
