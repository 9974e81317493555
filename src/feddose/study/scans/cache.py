"""The cache of all that reading and checking a scan yields.

An entry is named by the content of the scan's files and by the settings. No date or size of a file
is trusted, so a changed file is never taken for the old one.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy

from feddose.core.cache import cache_folder, read_entry, write_entry
from feddose.core.compute import code_version
from feddose.study.limits import SERIES_BYTES

#: Arrays, and values that JSON can hold. Its lists come back as tuples.
Fields: TypeAlias = dict[str, Any]


def _digest(path: Path) -> str | None:
    """``None`` for what cannot be read, of which the reader will say more."""
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= SERIES_BYTES:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _encode(fields: Fields) -> bytes:
    arrays = {k: np.ascontiguousarray(v) for k, v in fields.items() if isinstance(v, np.ndarray)}
    plain = json.dumps({key: value for key, value in fields.items() if key not in arrays})
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(plain.encode(), np.uint8)})


def _decode(content: memoryview) -> Fields:
    arrays = safetensors.numpy.load(bytes(content))
    plain = json.loads(arrays.pop("json").tobytes())
    return arrays | {key: _as_tuples(value) for key, value in plain.items()}


class ReadingCache:
    def __init__(self, *settings: str) -> None:
        self._folder = cache_folder().absolute()
        self._settings = hashlib.sha256(repr(settings).encode()).hexdigest()
        # Inside each entry and not in its name, so that an upgrade replaces the old ones.
        self._code = code_version().encode()

    def _path(self, files: Sequence[Path], details: object) -> Path:
        key = self._settings, details, [(path.name, _digest(path)) for path in files]
        return self._folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()}.scan"

    def get(
        self, files: Sequence[Path], details: object, read: Callable[[], Fields]
    ) -> tuple[Fields, Path]:
        """What ``read`` gives, which depends on these files and details alone, and its entry."""
        path = self._path(files, details)
        if (content := read_entry(path)) and content[: len(self._code)] == self._code:
            return _decode(content[len(self._code) :]), path
        fields = read()
        # Reading needs no cache, so one without room costs only time.
        with suppress(OSError):
            # A file may have changed while it was read.
            if self._path(files, details) == path:
                write_entry(path, self._code + _encode(fields))
        return fields, path
