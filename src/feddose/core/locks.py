"""Locks between commands, also on a file system that has none, as a cluster's may not."""

import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from uuid import uuid4

from filelock import FileLock, Timeout

from feddose.core.errors import InputError

#: Lustre mounted without flock gives the first, and NFS without its lock service the second.
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP
#: In seconds: how often a lease is renewed, and for how long it may not be before it is taken.
_RENEW_EVERY = 0.5
_ABANDONED_AFTER = 15.0


def has_locks(folder: Path) -> bool:
    """Return whether files in ``folder`` can be locked. Any other fault is left to its writers."""
    if sys.platform != "win32":
        import fcntl

        try:
            with TemporaryFile(dir=folder) as trial:
                fcntl.flock(trial.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_LOCKS
    return True


def require_locks(folder: Path) -> None:
    """Refuse a consortium's folder without locks. A lease can be lost, so it guards no ledger."""
    if not has_locks(next(each for each in (folder, *folder.absolute().parents) if each.exists())):
        raise InputError(
            f"{folder} is on a file system without locks, so two commands could change its records "
            "at once. Keep this folder on a local disk, or mount it with flock. Scans and results "
            "may stay where they are."
        )


@contextmanager
def holding(path: Path) -> Iterator[Callable[[], bool]]:
    """Hold the file ``path`` through the block, or raise ``Timeout`` if another command does.

    It yields a test of whether the file is still held, which only a lease can fail.
    """
    if not has_locks(path.parent):
        with _lease(path) as is_held:
            yield is_held
        return
    lock = FileLock(path, timeout=0)
    lock.acquire()
    try:
        yield lambda: True
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink()


def _content(path: Path) -> bytes | None:
    """Opening a file makes NFS fetch it afresh, which looking at its time does not."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _is_abandoned(path: Path) -> bool:
    """Watch a lease for a renewal, so that neither its host nor that host's clock matters."""
    first, deadline = _content(path), time.monotonic() + _ABANDONED_AFTER
    while first is not None and _content(path) == first:
        if time.monotonic() > deadline:
            return True
        time.sleep(_RENEW_EVERY / 4)
    return False


@contextmanager
def _lease(path: Path) -> Iterator[Callable[[], bool]]:
    """Make a file that only one command can, and rewrite it for as long as that command lives."""
    token, ended = uuid4().bytes, threading.Event()

    def is_held() -> bool:
        return (_content(path) or b"").startswith(token)

    def renew() -> None:
        while not ended.wait(_RENEW_EVERY):
            with suppress(OSError), path.open("r+b", buffering=0) as file:
                if file.read(len(token)) == token:
                    file.write(os.urandom(8))

    if _is_abandoned(path):
        path.unlink(missing_ok=True)
    try:
        with path.open("xb") as file:
            file.write(token)
    except (FileExistsError, FileNotFoundError):
        raise Timeout(str(path)) from None
    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield is_held
    finally:
        ended.set()
        renewing.join()
        with suppress(OSError):
            if is_held():
                path.unlink()
