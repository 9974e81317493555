"""ADHD-200 from the Athena release, which users download themselves."""

import gzip
import io
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from feddose.core.errors import InputError
from feddose.core.progress import Progress
from feddose.core.wording import at, counted, quote, reading_as
from feddose.study import limits
from feddose.study.atlases import public_atlas
from feddose.study.cells import code
from feddose.study.fetch.phenotypes import (
    Gathered,
    ListedPerson,
    at_sites,
    number_within,
    read_phenotypes,
    whole_number,
)
from feddose.study.files import list_files, read_bytes, require_file, write_once
from feddose.study.public_data import ADHD200_SEX, ADHD200_SITES, Scanner
from feddose.study.scans.readers import read_series

HOW_TO_GET = (
    "ADHD-200 needs a free NITRC login. Download ADHD200_CC200_TCs_filtfix.tar.gz or "
    "ADHD200_AAL_TCs_filtfix.tar.gz from https://www.nitrc.org/frs/?group_id=383, and name it "
    "with --from."
)
_SERIES = r"sfnwmrda(\d{1,12})_session_\d{1,3}_rest_\d{1,3}_(%s)_TCs\.1D"
_TABLE = r"\w{1,80}_phenotypics?\.[ct]sv"
_COLUMNS = "ScanDir ID", "Site", "DX", "Gender", "Age", "Full4 IQ", "Full2 IQ"
#: 1 to 3 are the combined, hyperactive and inattentive types.
_DIAGNOSES = {"0": "control", "1": "ADHD", "2": "ADHD", "3": "ADHD"}
_UNDIAGNOSED = {"pending", "withheld", ""}


def gather_adhd200(
    origin: Path,
    out: Path,
    *,
    atlas: str | None,
    sites: Sequence[str],
    table: Path | None,
    progress: Progress,
) -> Gathered:
    """Copy the series and tables of an archive or a folder into ``out``, and list their people."""
    series = re.compile(_SERIES % (atlas or "aal|cc200"), re.ASCII)
    wanted = re.compile(f"{series.pattern}|{_TABLE}", re.ASCII)
    scans: dict[int, set[str]] = defaultdict(set)
    tables, atlases = set(), set()
    for name, content in _contents(origin, out, wanted, progress):
        target = f"{'series' if (match := series.fullmatch(name)) else 'phenotypes'}/{name}"
        write_once(out / target, content)
        if match:
            scans[int(match[1])].add(target)
            atlases.add(match[2])
        else:
            tables.add(out / target)
    if not scans:
        raise InputError(f"{origin}: it holds no sfnwmrda*_{atlas or '*'}_TCs.1D. {HOW_TO_GET}")
    if len(atlases) > 1:
        raise InputError(f"{origin}: it holds both aal and cc200. Choose one with --atlas.")
    if not table and not tables:
        raise InputError(f"{origin}: it holds no phenotype table. Give one with --participants.")
    records = {
        whole_number(record["ScanDir ID"], "ScanDir ID"): record
        # The table of the whole collection has the later diagnoses, so it is read last.
        for path in ([table] if table else sorted(tables, key=lambda p: ("adhd200" in p.name, p)))
        for record in read_phenotypes(path, _COLUMNS)
    }
    diagnosed = {key: row for key, row in records.items() if code(row["DX"]) not in _UNDIAGNOSED}
    people = at_sites([_person(key, record) for key, record in diagnosed.items()], sites)
    gathered = Gathered(
        name=f"ADHD-200, {atlases.pop()}, Athena",
        case="ADHD",
        people=[
            replace(person, timeseries=file)
            for person in people
            for file in sorted(scans.get(int(person.participant_id), ()))
        ],
        without_scan=[p.participant_id for p in people if int(p.participant_id) not in scans],
    )
    if undiagnosed := len(scans.keys() - diagnosed.keys()):
        gathered.notes.append(
            f"Left out, having scans but no diagnosis: {counted(undiagnosed, 'person', 'people')}. "
            "The whole collection's table can be given with --participants."
        )
    if gathered.people:
        first = out / gathered.people[0].timeseries
        with at(first):
            gathered.atlas = public_atlas([], first, [read_series(first)])
    return gathered


def _contents(
    origin: Path, out: Path, wanted: re.Pattern[str], progress: Progress
) -> Iterator[tuple[str, bytes]]:
    """Yield the wanted files of an archive, or of a folder and the collection's archives in it."""
    if not origin.is_dir():
        yield from read_members(origin, wanted, progress)
        return
    for path in list_files(origin):
        if wanted.fullmatch(path.name):
            with at(path):
                content = read_bytes(path, limits.SERIES_BYTES)
            yield path.name, content
        elif re.fullmatch(r"ADHD200_\w+_TCs_\w+\.tar(\.gz)?", path.name):
            yield from read_members(path, wanted, progress)


def _person(key: int, record: dict[str, str]) -> ListedPerson:
    for column, known in ("Site", ADHD200_SITES), ("DX", _DIAGNOSES):
        if code(record[column]) not in known:
            raise InputError(f"the phenotype table has {column} {quote(record[column])} for {key}.")
    site, tr = ADHD200_SITES[code(record["Site"])]
    return ListedPerson(
        participant_id=f"{key:07d}",
        site=site,
        diagnosis=_DIAGNOSES[code(record["DX"])],
        timeseries="",
        scanner=Scanner(tr),
        age=number_within(record["Age"]),
        sex=ADHD200_SEX.get(code(record["Gender"])),
        iq=number_within(record["Full4 IQ"], low=10) or number_within(record["Full2 IQ"], low=10),
    )


def read_members(
    path: Path, wanted: re.Pattern[str], progress: Progress
) -> Iterator[tuple[str, bytes]]:
    """Yield the bare name and the content of each ``wanted`` plain file in an archive."""
    with at(path):
        size = require_file(path)
        limit = min(limits.ARCHIVE_BYTES, max(limits.MEGABYTE, limits.ARCHIVE_EXPANSION * size))
        for name, content, position in _members(path, wanted, limit):
            yield name, content
            progress("Unpacking", position, size)


def _members(path: Path, wanted: re.Pattern[str], limit: int) -> Iterator[tuple[str, bytes, int]]:
    with path.open("rb") as file, reading_as("a tar archive"):
        # Browsers often unzip a download and keep its name.
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        stream = _Metered(gzip.GzipFile(fileobj=file) if zipped else file, limit)
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for count, member in enumerate(archive, start=1):
                if count > limits.ARCHIVE_MEMBERS or member.offset_data + member.size > limit:
                    raise _too_large()
                name = member.name.rpartition("/")[2]
                if not member.isfile() or not wanted.fullmatch(name):
                    continue
                if member.size > limits.SERIES_BYTES:
                    raise InputError(f"its {quote(name)} is past {limits.SERIES_BYTES:,} bytes.")
                if content := archive.extractfile(member):
                    yield name, content.read(), file.tell()
        # Only at its very end does gzip check that nothing was lost.
        while stream.read(limits.MEGABYTE):
            pass


class _Metered(io.RawIOBase):
    """A stream that stops at a limit, whatever the archive's headers claim."""

    def __init__(self, stream: IO[bytes] | gzip.GzipFile, limit: int) -> None:
        self._stream = stream
        self._left = limit

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        self._left -= len(chunk)
        if self._left < 0:
            raise _too_large()
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _too_large() -> InputError:
    return InputError(
        f"it unpacks past the limit of {limits.ARCHIVE_EXPANSION} times its size, "
        f"{limits.ARCHIVE_BYTES // limits.MEGABYTE:,} MB or {limits.ARCHIVE_MEMBERS:,} files, "
        "so it is not the collection's archive."
    )
