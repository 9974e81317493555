"""A site's record of every request and reply: a line each, chained by hashes.

A second file holds the chain's end, without which a shortened log would still look whole.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import Field, ValidationError

from feddose.consortium.shared.records import Record, read_record
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import writing
from feddose.core.message import added
from feddose.core.options import Table
from feddose.core.wording import in_a_command

ANSWERED = "answered"
_LONGEST_LINE = 100_000
_ASIDE = "audit-until-"
_BEGAN = "began a new log"


class BrokenLogError(DamagedFileError):
    """The log fails verification, so it takes no entry and the site answers nothing."""


class Parcel(Table):
    """A message, as far as the log describes it."""

    type: str
    size: int
    sha256: str

    @classmethod
    def of(cls, kind: str, content: bytes) -> "Parcel":
        return cls(type=kind, size=len(content), sha256=hashlib.sha256(content).hexdigest())


class LogEntry(Record):
    previous: str = ""
    time: str = ""
    study: str | None = None
    run: str | None = None
    request: Parcel
    reply: Parcel | None = None
    outcome: str
    #: Of an officer's act: who it was, and the page that they had before them.
    by: str | None = added(None)
    page: Parcel | None = added(None)
    #: In the first entry of a new log: how many requests of each study the old one had answered.
    carried: dict[str, int] = added({})


class LogSummary(Record):
    """The end of the chain. ``digest`` vouches for every entry so far."""

    checksummed = True
    entries: int = 0
    length: int = 0
    digest: str = ""
    bytes_sent: int = 0
    #: How many requests of each study were answered.
    answered: dict[str, int] = Field(default_factory=dict)

    def after(self, line: bytes) -> "LogSummary | None":
        """The summary with one more line, or ``None`` if that line does not follow."""
        try:
            entry = LogEntry.model_validate_json(line)
        except ValidationError:
            return None
        if entry.previous != self.digest or not line.endswith(b"\n"):
            return None
        answered = self.answered | entry.carried
        if entry.study and entry.outcome == ANSWERED:
            answered[entry.study] = answered.get(entry.study, 0) + 1
        return LogSummary(
            entries=self.entries + 1,
            length=self.length + len(line),
            digest=hashlib.sha256(line).hexdigest(),
            bytes_sent=self.bytes_sent + (entry.reply.size if entry.reply else 0),
            answered=answered,
        )


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._path, self._end = path, path.with_suffix(".end.json")
        self._lock = FileLock(path.with_suffix(".lock"))
        #: The file's marks when it was last known to be whole.
        self._trusted: tuple[int, ...] | None = None

    def create(self) -> None:
        self._path.touch(0o600, exist_ok=False)
        LogSummary().write_new(self._end)

    def _marks(self) -> tuple[int, ...]:
        if not self._path.is_file():
            raise self._altered("it was shortened or removed")
        found = self._path.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def _recorded_end(self) -> LogSummary:
        try:
            return read_record(self._end, LogSummary, "the end of an audit log")
        except InputError:
            raise self._altered(f"{self._end.name} is damaged or missing") from None

    def _altered(self, how: str) -> BrokenLogError:
        return BrokenLogError(
            f"{self._path} fails verification: {how}. The site answers nothing until you restore "
            f"it, with {self._end.name}, from a backup, or run feddose consortium new-log "
            f"{in_a_command(self._path.parent)} --by NAME."
        )

    def _follow(self, summary: LogSummary, most_entries: int) -> LogSummary:
        """Read on from where ``summary`` ends."""
        if not self._path.is_file() or self._path.stat().st_size < summary.length:
            raise self._altered("it was shortened or removed")
        with self._path.open("rb") as file:
            file.seek(summary.length)
            while summary.entries < most_entries and (line := file.readline(_LONGEST_LINE)):
                longer = summary.after(line)
                if longer is None:
                    number = summary.entries + 1
                    raise self._altered(f"line {number}, or the one before it, was changed")
                summary = longer
        return summary

    def _past(self, end: LogSummary) -> LogSummary:
        """A crash may have come within the last line, or between it and the record of it."""
        with self._path.open("rb") as file:
            file.seek(end.length)
            rest = file.read(_LONGEST_LINE)
        if b"\n" not in rest and len(rest) < _LONGEST_LINE:
            # An unfinished line is no entry: its reply never left.
            return end
        summary = self._follow(end, end.entries + 1)
        if summary.length != self._path.stat().st_size:
            raise self._altered("lines were added to it")
        return summary

    def summary(self) -> LogSummary:
        """The whole log is verified at first, and whenever anybody else has touched it."""
        with self._lock:
            if self._marks() != self._trusted:
                return self.verify()
            return self._past(self._recorded_end())

    def append(self, entry: LogEntry) -> None:
        """The entry is on disk when this returns, and only then may its reply leave."""
        with self._lock:
            summary = self.summary()
            if summary != self._recorded_end():
                summary.write(self._end)
            stamp = {"previous": summary.digest, "time": datetime.now(UTC).isoformat()}
            line = f"{entry.model_copy(update=stamp).model_dump_json()}\n".encode()
            with writing(self._path), self._path.open("ab") as file:
                file.truncate(summary.length)
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
            self._follow(summary, summary.entries + 1).write(self._end)
            self._trusted = self._marks()

    def verify(self) -> LogSummary:
        with self._lock:
            self._trusted = None
            marks, end = self._marks(), self._recorded_end()
            found = self._follow(LogSummary(), end.entries)
            if found.entries < end.entries:
                raise self._altered(f"it has {found.entries} of its {end.entries} entries")
            if found != end:
                raise self._altered(f"its last line, or {self._end.name}, was changed")
            summary, self._trusted = self._past(end), marks
            return summary

    def _contents(self) -> Iterator[bytes]:
        """Of this log, and of those that were set aside."""
        paths = [self._path, *self._path.parent.glob(f"{_ASIDE}*/{self._path.name}")]
        return (path.read_bytes() for path in paths if path.is_file())

    def mentions(self, words: str) -> bool:
        return any(words.encode() in content for content in self._contents())

    def is_complete(self) -> bool:
        """Whether it is whole, and goes back to the site's first day."""
        try:
            self.verify()
        except BrokenLogError:
            return False
        return not self.mentions(f'"{_BEGAN}')

    def answers_to(self, kinds: Collection[str]) -> Iterator[Parcel]:
        """The replies to these types of request, as far as any log still tells."""
        wanted = re.compile("|".join(f'"{re.escape(kind)}"' for kind in kinds).encode())
        for content in filter(wanted.search, self._contents()):
            for line in filter(wanted.search, content.splitlines()):
                with suppress(ValidationError):
                    entry = LogEntry.model_validate_json(line)
                    if entry.reply and entry.outcome == ANSWERED and entry.request.type in kinds:
                        yield entry.reply

    def _answered(self, content: bytes) -> dict[str, int]:
        """As far as a broken log and its end still tell, so that caps on rounds go on counting."""
        found = Counter[str]()
        for line in content.splitlines():
            with suppress(ValidationError):
                entry = LogEntry.model_validate_json(line)
                found.update(entry.carried)
                if entry.study and entry.outcome == ANSWERED:
                    found[entry.study] += 1
        with suppress(BrokenLogError):
            found |= Counter(self._recorded_end().answered)
        return dict(found)

    def set_aside(self, by: str, studies: Collection[str], remarks: str = "") -> Path:
        """Keep what is left in a folder of its own, and begin a log whose first entry names it."""
        with self._lock:
            kept = self._path.with_name(f"{_ASIDE}{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
            kept.mkdir()
            content = self._path.read_bytes() if self._path.exists() else b""
            carried = {k: count for k, count in self._answered(content).items() if k in studies}
            for path in (self._path, self._end):
                with suppress(FileNotFoundError):
                    path.rename(kept / path.name)
            self.create()
            outcome = f"{_BEGAN}, since the one in {kept.name} fails verification{remarks}"
            left = Parcel.of("Log", content)
            self.append(LogEntry(request=left, outcome=outcome, by=by, carried=carried))
            return kept
