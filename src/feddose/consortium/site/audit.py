"""A site's audit log: a line for each request, reply and act of an officer, chained by hashes.

A second file holds the chain's end, without which a shortened log would still look whole.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from filelock import FileLock
from pydantic import Field, ValidationError, model_validator

from feddose.consortium.shared.records import Record, read_record
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import writing
from feddose.core.migrations import migrate_audit_entry, records_in_old_entry
from feddose.core.options import Table
from feddose.core.wording import in_a_command

#: What happened: to a request or a job, to a plan, or to the site's records.
Event: TypeAlias = Literal[
    "answered", "refused", "received", "approved", "withdrawn", "began_log", "restated"
]
#: The files of the records for whose existence the log vouches.
RecordName: TypeAlias = Literal["ledger", "company"]
#: A file's inode, size and times, which change whenever anybody touches it.
_Stamp: TypeAlias = tuple[int, ...]

_LONGEST_LINE = 100_000
_SET_ASIDE = "audit-until-"


class BrokenLogError(DamagedFileError):
    """The log fails verification, so it takes no entry and the site answers nothing."""


class Parcel(Table):
    """A message or a file, as far as the log describes it."""

    type: str
    size: int
    sha256: str

    @classmethod
    def of(cls, kind: str, content: bytes) -> "Parcel":
        return cls(type=kind, size=len(content), sha256=hashlib.sha256(content).hexdigest())


class LogEntry(Record):
    """One line of the log."""

    format_version: int = 2
    #: The SHA-256 of the line before. The log sets it, and the time.
    previous: str = ""
    time: str = ""
    event: Event
    #: The plan's hash.
    study: str | None = None
    run: str | None = None
    request: Parcel
    reply: Parcel | None = None
    #: What happened, in words for people. No code reads it.
    outcome: str
    #: Of an officer's act: who it was, and the page that they had before them.
    by: str | None = None
    page: Parcel | None = None
    #: The records that must exist from this entry on.
    records: tuple[RecordName, ...] = ()
    #: In the first entry of a new log: how many requests of each plan the old one had answered.
    carried: dict[str, int] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, fields: Any) -> Any:
        return migrate_audit_entry(fields) if isinstance(fields, dict) else fields

    def answered_counts(self) -> Counter[str]:
        """Count the answered requests that this entry stands for, by plan."""
        counts = Counter(self.carried)
        if self.study and self.event == "answered":
            counts[self.study] += 1
        return counts


def _parsed(line: bytes) -> LogEntry | None:
    try:
        return LogEntry.model_validate_json(line)
    except ValidationError:
        return None


class LogSummary(Record):
    """The end of the chain. ``digest`` vouches for every entry so far."""

    checksummed = True
    entries: int = 0
    #: The log's size in bytes.
    length: int = 0
    #: The SHA-256 of the last line.
    digest: str = ""
    bytes_sent: int = 0
    #: How many requests of each plan were answered.
    answered: dict[str, int] = Field(default_factory=dict)

    def after(self, line: bytes) -> "LogSummary | None":
        """Return the summary with one more line, or ``None`` if that line does not follow."""
        entry = _parsed(line)
        if entry is None or entry.previous != self.digest or not line.endswith(b"\n"):
            return None
        answered = Counter(self.answered)
        answered.update(entry.answered_counts())
        return LogSummary(
            entries=self.entries + 1,
            length=self.length + len(line),
            digest=hashlib.sha256(line).hexdigest(),
            bytes_sent=self.bytes_sent + (entry.reply.size if entry.reply else 0),
            answered=answered,
        )


@dataclass
class History:
    """What the log, and all that were set aside, still tell, whether or not they are whole."""

    events: set[Event] = field(default_factory=set)
    #: The records that must exist.
    records: set[str] = field(default_factory=set)
    #: The SHA-256 of each reply that left, by the types of its request and of itself.
    replies: dict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))

    def add(self, line: bytes) -> None:
        if (entry := _parsed(line)) is None:
            # What is left of a damaged line may still vouch for a record.
            text = line.decode(errors="replace")
            self.records.update(name for name in get_args(RecordName) if f'"{name}"' in text)
            self.records.update(records_in_old_entry(text))
            return
        self.events.add(entry.event)
        self.records.update(entry.records)
        if entry.reply and entry.event == "answered":
            self.replies[entry.request.type, entry.reply.type].add(entry.reply.sha256)


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class AuditLog:
    """The log's files. They are read whole at first, and again if anybody else touches them."""

    def __init__(self, path: Path) -> None:
        self._path, self._end_path = path, path.with_suffix(".end.json")
        self._lock = FileLock(path.with_suffix(".lock"))
        #: The log's stamp when it was last known to be whole.
        self._verified: _Stamp | None = None
        self._history = History()
        #: The stamps of the files that the history was read from.
        self._history_stamps: dict[Path, _Stamp] = {}

    def create(self) -> None:
        self._path.touch(0o600, exist_ok=False)
        LogSummary().write_new(self._end_path)

    def append(self, entry: LogEntry) -> None:
        """Add an entry. It is on disk when this returns, and only then may its reply leave."""
        with self._lock:
            summary = self.summary()
            if summary != self._recorded_end():
                summary.write(self._end_path)
            history_is_current = self._history_stamps.get(self._path) == self._verified
            chained = {"previous": summary.digest, "time": datetime.now(UTC).isoformat()}
            line = f"{entry.model_copy(update=chained).model_dump_json()}\n".encode()
            with writing(self._path), self._path.open("ab") as file:
                file.truncate(summary.length)
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
            self._read_on(summary, summary.entries + 1).write(self._end_path)
            self._verified = self._current_stamp()
            if history_is_current:
                self._history.add(line)
                self._history_stamps[self._path] = self._verified

    def summary(self) -> LogSummary:
        """Return the chain's end, or raise ``BrokenLogError``."""
        with self._lock:
            if self._current_stamp() != self._verified:
                return self.verify()
            return self._with_unrecorded_line(self._recorded_end())

    def verify(self) -> LogSummary:
        """Follow the whole chain to its end, or raise ``BrokenLogError``."""
        with self._lock:
            self._verified = None
            stamp, end = self._current_stamp(), self._recorded_end()
            reached = self._read_on(LogSummary(), end.entries)
            if reached.entries < end.entries:
                raise self._broken(f"it has {reached.entries} of its {end.entries} entries")
            if reached != end:
                raise self._broken(f"its last line, or {self._end_path.name}, was changed")
            summary, self._verified = self._with_unrecorded_line(end), stamp
            return summary

    def is_whole(self) -> bool:
        try:
            self.verify()
        except BrokenLogError:
            return False
        return True

    def history(self) -> History:
        """Return what all the logs tell, reading them again only if one has changed."""
        paths = [self._path, *self._path.parent.glob(f"{_SET_ASIDE}*/{self._path.name}")]
        # Stamps come before contents, so without the lock a change meanwhile is seen next time.
        stamps = {path: _stamp(path) for path in paths if path.is_file()}
        if stamps != self._history_stamps:
            history = History()
            for path in stamps:
                for line in path.read_bytes().splitlines():
                    history.add(line)
            self._history, self._history_stamps = history, stamps
        return self._history

    def set_aside(self, by: str, plans: Collection[str], records: Collection[RecordName]) -> Path:
        """Move what is left into a folder, which is returned, and begin a log that names it.

        The new log goes on counting the rounds of ``plans``, and vouches for ``records``.
        """
        with self._lock:
            folder = self._path.with_name(f"{_SET_ASIDE}{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
            folder.mkdir()
            content = self._path.read_bytes() if self._path.exists() else b""
            answered = self._answered_in_broken(content)
            for path in (self._path, self._end_path):
                with suppress(FileNotFoundError):
                    path.rename(folder / path.name)
            self.create()
            entry = LogEntry(
                event="began_log",
                request=Parcel.of("Log", content),
                outcome=f"began a new log, since the one in {folder.name} fails verification",
                by=by,
                records=tuple(records),
                carried={plan: count for plan, count in answered.items() if plan in plans},
            )
            self.append(entry)
            return folder

    def _answered_in_broken(self, content: bytes) -> Counter[str]:
        """Count each plan's answers, by the higher of what a broken log and its end still tell."""
        counts = Counter[str]()
        for entry in filter(None, map(_parsed, content.splitlines())):
            counts.update(entry.answered_counts())
        with suppress(BrokenLogError):
            counts |= Counter(self._recorded_end().answered)
        return counts

    def _current_stamp(self) -> _Stamp:
        if not self._path.is_file():
            raise self._broken("it was shortened or removed")
        return _stamp(self._path)

    def _recorded_end(self) -> LogSummary:
        try:
            return read_record(self._end_path, LogSummary, "the end of an audit log")
        except InputError:
            raise self._broken(f"{self._end_path.name} is damaged or missing") from None

    def _read_on(self, summary: LogSummary, most_entries: int) -> LogSummary:
        """Follow the chain from where ``summary`` ends."""
        if not self._path.is_file() or self._path.stat().st_size < summary.length:
            raise self._broken("it was shortened or removed")
        with self._path.open("rb") as file:
            file.seek(summary.length)
            while summary.entries < most_entries and (line := file.readline(_LONGEST_LINE)):
                longer = summary.after(line)
                if longer is None:
                    number = summary.entries + 1
                    raise self._broken(f"line {number}, or the one before it, was changed")
                summary = longer
        return summary

    def _with_unrecorded_line(self, end: LogSummary) -> LogSummary:
        """Allow for a crash within the last line, or between it and the record of the end."""
        with self._path.open("rb") as file:
            file.seek(end.length)
            rest = file.read(_LONGEST_LINE)
        if b"\n" not in rest and len(rest) < _LONGEST_LINE:
            # An unfinished line is no entry: its reply never left.
            return end
        summary = self._read_on(end, end.entries + 1)
        if summary.length != self._path.stat().st_size:
            raise self._broken("lines were added to it")
        return summary

    def _broken(self, how: str) -> BrokenLogError:
        return BrokenLogError(
            f"{self._path} fails verification: {how}. The site answers nothing until you restore "
            f"it, with {self._end_path.name}, from a backup, or run feddose consortium new-log "
            f"{in_a_command(self._path.parent)} --by NAME."
        )
