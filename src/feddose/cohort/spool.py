"""A file from which a head's later rounds read the mixtures of channels that its first one formed.

That halves a round's work, and memory still does not grow with the site.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import numpy as np

from feddose.cohort.people import People
from feddose.cohort.setup import Setup
from feddose.connectivity.edges import Floats
from feddose.core.spill import Spill

#: Some systems allow a process only 256 open files. Any further site forms its mixtures afresh.
_MOST_OPEN = 128
_open: WeakSet["Spool"] = WeakSet()


class Spool:
    """The last mixtures asked of some people. Without a folder, or room in it, none is kept."""

    def __init__(self, people: People, folder: Path | None) -> None:
        self._people, self._folder = people, folder
        self._spill: Spill | None = None
        #: All that the spilled mixtures depend on.
        self._asked: list[Floats] = []

    def mixtures(self, setup: Setup, mixing: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield the same bits as ``People.mixtures``."""
        asked = [setup.mean, setup.scale, setup.unseen_edges, mixing]
        if not self._asked or not all(map(np.array_equal, asked, self._asked)):
            self._fill(setup, mixing)
            self._asked = asked
        if self._spill is None:
            yield from self._people.mixtures(setup, mixing)
            return
        first = 0
        for values in self._spill:
            yield slice(first, first + len(values)), values
            first += len(values)

    def _fill(self, setup: Setup, mixing: Floats) -> None:
        self.close()
        if self._folder is None or len(_open) >= _MOST_OPEN:
            return
        self._spill = Spill(self._folder)
        _open.add(self)
        try:
            for _, values in self._people.mixtures(setup, mixing):
                self._spill.append(values)
        except OSError:
            self.close()

    def close(self) -> None:
        if self._spill is not None:
            # On a full disk, closing fails once more on what could not be written.
            with suppress(OSError):
                self._spill.close()
        self._spill, self._asked = None, []
        _open.discard(self)
