"""Reading and judging one scan of a study, through the cache, in whichever process is free."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Generic, TypeAlias

from feddose.core.cache import cache_folder, read_fields, write_fields
from feddose.core.compute import code_version
from feddose.core.errors import InputError
from feddose.study import limits
from feddose.study.checks.findings import Traits, traits_of
from feddose.study.checks.resemblance import Matrix
from feddose.study.records import Result, Scan
from feddose.study.scans.align import UnknownRegionsError
from feddose.study.scans.discovery import Outline, outline
from feddose.study.scans.readers.raw import RawSeries
from feddose.study.scans.reading import (
    ScanReader,
    read_content,
    unusable_person,
    unusable_scan,
    with_facts,
)
from feddose.study.scans.scan import UnusableValuesError
from feddose.study.scans.sidecars import SCANNER_NAMES
from feddose.study.spec.schema import Kind, Scans, SiteSchema
from feddose.study.spec.settings import ConnectivitySettings
from feddose.study.tables.participants import Entry

Fields: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Source:
    """A scan to read. In a stack, ``layer`` is its own part, unless that is empty."""

    entry: Entry
    layer: RawSeries | None = None

    def content(self) -> tuple[list[Path], object]:
        """Return what stands for its numbers in the cache: its file, or its layer's digest."""
        if self.layer is None:
            return [self.entry.file], None
        digest = hashlib.sha256(self.layer.values.tobytes()).hexdigest()
        described = vars(self.layer) | {"values": (self.layer.values.shape, digest)}
        return [], (self.entry.file.name, described)


class ReadingCache:
    """Caches what is read from a scan's files, under their content and the study's ``settings``.

    No date or size of a file is trusted, so a changed file is never taken for the old one.
    """

    def __init__(self, *settings: str) -> None:
        self._folder = cache_folder().absolute()
        self._settings = hashlib.sha256(repr(settings).encode()).hexdigest()
        self._stamp = code_version()

    def get(
        self, files: Sequence[Path], details: object, read: Callable[[], Fields]
    ) -> tuple[Fields, Path]:
        """Return what ``read`` gives, and its entry in the cache.

        ``read`` must depend on the settings, the ``files`` and the ``details`` alone.
        """
        path = self._path(files, details)
        if (reading := read_fields(path, self._stamp)) is None:
            reading = read()
            # Reading needs no cache, so one without room costs only time.
            with suppress(OSError):
                # A file may have changed while it was read.
                if self._path(files, details) == path:
                    write_fields(path, reading, self._stamp)
        return reading, path

    def _path(self, files: Sequence[Path], details: object) -> Path:
        key = self._settings, details, [(path.name, _digest(path)) for path in files]
        return self._folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()}.scan"


def _digest(path: Path) -> str | None:
    """Hash a file, or return ``None`` if it cannot be read, of which the reader will say more."""
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= limits.SERIES_BYTES:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


@dataclass(frozen=True)
class Usable(Generic[Result]):
    """A scan that passed every check. ``cached`` is the entry of its reading in the cache."""

    cached: Path
    #: What its sidecars say of the person.
    facts: dict[str, Any]
    tr: float
    result: Result
    traits: Traits
    correlations: Matrix


@dataclass(frozen=True)
class Unusable:
    """A scan that the study's rules leave out, with the kind and reason of its ``Exclusion``."""

    cached: Path | None
    kind: str
    reason: str


@dataclass(frozen=True)
class Unreadable:
    """A scan's error, without the traceback, which would keep the file's content in memory."""

    message: str
    unknown_labels: Sequence[str]
    #: Whether only its values are at fault, so that a study may go on without it.
    may_be_left_out: bool


@dataclass(frozen=True)
class Examiner(Generic[Result]):
    """Reads an entry's scan, applies the rules of exclusion, and calls ``compute`` if it passes."""

    reader: ScanReader
    cache: ReadingCache
    schema: SiteSchema
    settings: ConnectivitySettings
    compute: Callable[[Scan], Result]

    def __call__(self, source: Source) -> Usable[Result] | Unusable | Unreadable:
        entry = source.entry
        person, rules = entry.participant, self.schema.exclude
        if unusable := unusable_person(person, rules):
            return Unusable(None, *unusable)
        if entry.layer and source.layer is None:
            return Unusable(None, "no scan", "its cell of the stack is empty")
        kind = self.schema.scans.kind_at(person.site)
        try:
            own, layer = source.content()
            files, project_tr = self.reader.sources(entry.file, entry.outliers)
            trs = [tr for tr, _ in entry.stated_trs]
            details = kind, trs, bool(entry.outliers), project_tr, layer
            reading, cached = self.cache.get(own + files, details, lambda: self._read(source, kind))
            scan, facts = _record(Scan, reading), reading["facts"]
            if self.schema.columns.scanner == "":
                facts = {k: v for k, v in facts.items() if k not in SCANNER_NAMES.values()}
            unusable = unusable_person(with_facts(person, facts), rules)
            unusable = unusable or unusable_scan(scan, self.settings, rules)
        except InputError as error:
            labels = error.labels if isinstance(error, UnknownRegionsError) else ()
            return Unreadable(str(error), labels, isinstance(error, UnusableValuesError))
        if unusable:
            return Unusable(cached, *unusable)
        traits = _record(Traits, reading)
        return Usable(cached, facts, scan.tr, self.compute(scan), traits, reading["correlations"])

    def _read(self, source: Source, kind: Kind) -> Fields:
        entry = source.entry
        scan, facts = self.reader.read(
            entry.file, entry.stated_trs, entry.outliers, kind, source.layer
        )
        reading = vars(scan) | {"facts": facts}
        if scan.present_regions.sum() > 1:
            traits, correlations = traits_of(scan)
            reading |= vars(traits) | {"correlations": correlations}
        return reading


def _record(kind: Any, reading: Fields) -> Any:
    """Make a dataclass of the fields that it names."""
    return kind(**{field.name: reading[field.name] for field in fields(kind)})


def cached_outline(
    cache: ReadingCache, options: Scans, source: Source
) -> tuple[Outline, Path] | None:
    """Return what a scan says of the regions and its entry in the cache, if it can be read."""
    entry, (files, layer) = source.entry, source.content()
    kind = options.kind_at(entry.participant.site)
    if entry.layer and source.layer is None:
        return None

    def read() -> Fields:
        return vars(outline(read_content(entry.file, options, kind, source.layer), options))

    try:
        reading, cached = cache.get(files, (kind, layer), read)
    except InputError:
        return None  # Reported when the scan is read for use.
    return Outline(**reading), cached
