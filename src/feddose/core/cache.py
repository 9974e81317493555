"""The cache's folder and its entries. Any entry may be deleted between runs, and is made again."""

import logging
import os
import zlib
from pathlib import Path

from platformdirs import user_cache_path

from feddose.core.files import write_atomically

CHECKSUM_BYTES = 4
OWNER_ONLY = 0o700


def cache_folder() -> Path:
    return Path(os.environ.get("FEDDOSE_CACHE") or user_cache_path("feddose")) / "features"


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    """Of the name too, so that one scan's entry cannot stand in for another's."""
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(CHECKSUM_BYTES)


def write_entry(path: Path, content: bytes) -> None:
    # For its owner alone, since a scan can identify a person.
    path.parent.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
    path.parent.chmod(OWNER_ONLY)
    # No wait for the disk: the checksum shows what a power cut did.
    write_atomically(path, content + _checksum(path, content), private=True, durable=False)


def read_entry(path: Path, size: int | None = None) -> memoryview | None:
    """Its content, if it is there and whole. ``size`` is that which it must have."""
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    content = stored[:-CHECKSUM_BYTES]
    if stored[-CHECKSUM_BYTES:] == _checksum(path, content) and size in (None, len(content)):
        return content
    if len(stored) != size:  # An entry without any checksum is only old.
        logging.getLogger(__name__).warning("%s was damaged, and is computed again.", path)
    return None
