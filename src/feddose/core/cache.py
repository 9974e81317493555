"""What is kept on disk only to save time or memory: the cache's entries, and spill files.

An entry is a file that is named by a digest of what it was computed from, and that ends in a
checksum. It holds either bare numbers, which can be read in part, or named fields. Any entry may
be deleted between runs, and is then computed again.
"""

import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import finalize

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from feddose.core.files import write_atomically
from feddose.core.wire import MalformedMessageError, decode_fields, encode_fields

#: The mode of the cache's folder, since a scan can identify a person.
OWNER_ONLY = 0o700
_CHECKSUM_BYTES = 4


def cache_folder() -> Path:
    """Return the folder of the entries: within ``FEDDOSE_CACHE``, or else the user's cache."""
    return Path(os.environ.get("FEDDOSE_CACHE") or user_cache_path("feddose")) / "features"


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    """Checksum the name too, so that one scan's entry cannot stand in for another's."""
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(_CHECKSUM_BYTES)


def write_entry(path: Path, content: bytes) -> None:
    """Store ``content`` from the start of a file that only its owner can read."""
    path.parent.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
    path.parent.chmod(OWNER_ONLY)
    # No wait for the disk: the checksum shows what a power cut did.
    write_atomically(path, content + _checksum(path, content), private=True, durable=False)


def read_entry(path: Path) -> memoryview | None:
    """Return an entry's content, or ``None`` if it is missing or damaged."""
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    content = stored[:-_CHECKSUM_BYTES]
    if stored[-_CHECKSUM_BYTES:] == _checksum(path, content):
        return content
    logging.getLogger(__name__).warning("%s was damaged, and is computed again.", path)
    return None


def write_fields(path: Path, fields: dict[str, Any], stamp: str = "") -> None:
    """Store arrays, and values that JSON can hold, by name.

    ``stamp`` stands for whatever else they depend on, such as the version of the code. It is kept
    inside the entry and not in its name, so that a newer entry replaces the older one.
    """
    write_entry(path, encode_fields({"stamp": stamp, "fields": fields}))


def read_fields(path: Path, stamp: str = "") -> dict[str, Any] | None:
    """Return the fields that were stored with this ``stamp``, or ``None``.

    A sequence comes back as a tuple.
    """
    if (content := read_entry(path)) is None:
        return None
    try:
        entry = decode_fields(bytes(content))
    except MalformedMessageError:  # It has another version's layout.
        return None
    if entry.get("stamp") != stamp:
        return None
    return {name: _as_tuples(value) for name, value in entry["fields"].items()}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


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
