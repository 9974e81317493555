"""What a site does about a failure: the cause stays in its own log, and a fixed phrase leaves."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import Refusal, RefusedError
from feddose.consortium.site.audit import BrokenLogError
from feddose.core.errors import DamagedFileError, UnwritableError
from feddose.core.files import write_atomically
from feddose.core.wire import MalformedMessageError
from feddose.study.limits import MEGABYTE

_LONGEST_ERROR_LOG = 10 * MEGABYTE
HALTED = (
    "A request failed on this site's data, and errors.log says how. A lead can provoke such "
    "failures to learn the size of this site's sums, so the site answers no more of the plan. "
    "If the cause was innocent, approve the plan again."
)


def note_error(folder: SiteFolder) -> None:
    """Of the exception that is being handled."""
    entry = {"msg": f"{datetime.now(UTC).isoformat()}\n{traceback.format_exc()}"}
    path, most = folder.error_log, _LONGEST_ERROR_LOG
    # On a full disk, logging prints the entry to the service's output instead.
    with suppress(OSError):
        path.touch(0o600)
        log = RotatingFileHandler(path, "a", most, 1, "utf-8", errors="backslashreplace")
        with closing(log):
            log.emit(logging.makeLogRecord(entry))


def refusal_of(error: Exception) -> Refusal:
    match error:
        case RefusedError():
            return Refusal(reason=error.reason)
        case MalformedMessageError():
            return Refusal(reason="unknown")
        case BrokenLogError():
            return Refusal(reason="log")
        case DamagedFileError():
            return Refusal(reason="records")
        case UnwritableError():
            return Refusal(reason="disk")
    return Refusal(reason="error")


@contextmanager
def halting_on_failure(folder: SiteFolder, study: str) -> Iterator[None]:
    """Around work on the people. Whether it fails tells of them, so it may fail only once."""
    try:
        yield
    except (RefusedError, DamagedFileError, UnwritableError):
        raise
    except Exception as error:
        write_atomically(folder.halt(study), f"{HALTED}\n")
        if isinstance(error, MalformedMessageError):
            raise RefusedError("bound", f"A reply could not leave: {error}.") from error
        raise
