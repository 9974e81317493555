"""Finding each person's scans on disk, and each visit's, where ids are often spelt otherwise."""

import filecmp
import glob
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from feddose.core.wording import counted, quote, some
from feddose.study.cells import code, column_key

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_RUN_ENTITIES = re.compile(r"_(?:run|dir)-[A-Za-z0-9]+")
WORD_EDGE = r"(?!(?<=\d)\d|(?<=[^\W\d_])[^\W\d_])"


def id_key(text: str) -> str:
    """A form in which ``10042`` equals ``sub-0010042``."""
    return code(re.sub(r"^sub[-_]?", "", text.casefold()) or text)


def bids_key(text: str) -> str:
    """As ``id_key``, without the punctuation that BIDS forbids: ``NDAR_1`` equals ``NDAR1``."""
    return id_key(re.sub(r"[\W_]", "", text) or text)


@dataclass
class Matches:
    """``files`` is keyed by the table's spelling of each id that has any."""

    files: dict[str, list[Path]] = field(default_factory=dict)
    respelt: dict[str, str] = field(default_factory=dict)
    strays: list[Path] = field(default_factory=list)
    copies: list[Path] = field(default_factory=list)
    collisions: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        notes = []
        if self.respelt:
            table, disk = min(self.respelt.items())
            notes.append(
                f"{len(self.respelt):,} ids are spelt otherwise on disk and have one match each, "
                f"such as {quote(table)} and {quote(disk)}."
            )
        if self.strays:
            names = some((path.name for path in self.strays), 3)
            notes.append(f"{len(self.strays):,} scans match no row of the table: {names}.")
        if self.copies:
            notes.append(
                f"Identical copies of a person's scan are used once, which passes over "
                f"{counted(len(self.copies), 'file')}, such as {self.copies[0]}."
            )
        return notes


def find_scans(folder: Path, pattern: str, ids: Collection[str] = ()) -> dict[str, list[Path]]:
    """The files that match ``pattern``, by the id in their path.

    ``*`` is any text within a name, ``**`` any folders, and ``{column}`` the id. Where a
    wildcard leaves open where the id starts or ends, the longest of the table's ``ids`` is taken.
    """
    pattern = pattern.replace("\\", "/")
    wildcards = re.sub(r"\*+(?!/)|(?<=[^/*])\*+", "*", PLACEHOLDER.sub("*", pattern))
    wildcards = "*".join(glob.escape(part) for part in wildcards.split("*"))
    expressions = [_expression(pattern)]
    worded = sorted({re.sub("^sub-", "", name) for name in ids if not id_key(name).isdigit()})
    if worded and re.search(r"\*[^/]*\{|\}[^/]*\*", pattern):
        expressions.insert(0, _expression(pattern, sorted(worded, key=len, reverse=True)))
    found: dict[str, list[Path]] = defaultdict(list)
    # Unlike Path.glob, this takes absolute patterns and passes over hidden files.
    for name in sorted(set(glob.iglob(wildcards, root_dir=folder, recursive=True))):  # noqa: PTH207
        matches = (expression.fullmatch(name.replace("\\", "/")) for expression in expressions)
        if match := next(filter(None, matches), None):
            found[match["id"]].append(folder / name)
    return {name: without_combined_runs(paths) for name, paths in found.items()}


def _expression(pattern: str, ids: Collection[str] = ()) -> re.Pattern[str]:
    """A pattern as a regular expression whose id is one of ``ids``, or else any text."""
    tokens = [token for token in re.split(r"(\*\*/|\*+|\{[^{}]+\})", pattern) if token]
    wild = [token.endswith("*") for token in ["", *tokens, ""]]
    any_id = f"(?i:{'|'.join(map(re.escape, ids))})" if ids else "[^/]+?"
    parts, seen = [], False
    for token, wild_before, wild_after in zip(tokens, wild, wild[2:], strict=False):
        if PLACEHOLDER.fullmatch(token):
            # A wildcard beside the id must not take a part of its number or word.
            parts.append(WORD_EDGE * wild_before)
            parts.append("(?P=id)" if seen else f"(?P<id>{any_id})")
            parts.append(WORD_EDGE * wild_after)
            seen = True
        elif token == "**/":
            parts.append("(?:[^/]+/)*")
        else:
            parts.append(("[^/]*?" if ids else "[^/]*") if token[0] == "*" else re.escape(token))
    return re.compile("".join(parts))


def are_copies(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.stat().st_size > 0 and filecmp.cmp(first, second, shallow=False)
    return False


def without_combined_runs(paths: list[Path]) -> list[Path]:
    """XCP-D writes each run and also their concatenation, whose windows would span the seams."""
    runs = defaultdict(list)
    for path in paths:
        if (name := _RUN_ENTITIES.sub("", path.name)) != path.name:
            runs[path.with_name(name)].append(path)
    return [path for path in paths if path not in runs or not _joins(path, runs[path])]


def _joins(whole: Path, runs: list[Path]) -> bool:
    """Whether a file without a run number is the runs again, and not one more run."""
    if re.search(r"[-_](stat-mean|pearsoncorrelation)_", whole.name) or are_copies(whole, runs[0]):
        return True
    with suppress(OSError):
        # Each run repeats the header, so the whole is somewhat smaller than their sum.
        total = sum(run.stat().st_size for run in runs)
        return len(runs) > 1 and 0.6 * total < whole.stat().st_size < 1.1 * total
    return False


def match_ids(table_ids: Iterable[str], on_disk: dict[str, list[Path]]) -> Matches:
    """Pair ids that differ by no more than ``sub-``, case or zeros, and then by punctuation."""
    matches = Matches()
    listed_ids, file_ids = set(table_ids), set(on_disk)
    for form in id_key, bids_key:
        in_table, spellings = defaultdict(list), defaultdict(list)
        for name in sorted(listed_ids):
            in_table[form(name)].append(name)
        for name in sorted(file_ids):
            # "1-12" is no spelling of "11-2", though "112" may be of either.
            if form is id_key or not re.search(r"\d[\W_]+\d", name):
                spellings[form(name)].append(name)
        for key, on_file in spellings.items():
            if listed := in_table.get(key):
                _pair(listed, on_file, on_disk, matches)
                listed_ids.difference_update(listed)
                file_ids.difference_update(on_file)
    matches.strays = [path for name in sorted(file_ids) for path in on_disk[name]]
    for name, paths in matches.files.items():
        kept: list[Path] = []
        matches.files[name] = kept
        for path in paths:
            copied = any(are_copies(path, other) for other in kept if other.parent != path.parent)
            (matches.copies if copied else kept).append(path)
    return matches


def _pair(
    listed: list[str], on_file: list[str], on_disk: dict[str, list[Path]], matches: Matches
) -> None:
    bare = [name.removeprefix("sub-") for name in listed]
    if len(listed) == len(on_file) == 1:
        matches.files[listed[0]] = on_disk[on_file[0]]
        if on_file[0] not in (listed[0], bare[0]):
            matches.respelt[listed[0]] = on_file[0]
    elif sorted(bare) == on_file:
        matches.files.update({n: on_disk[b] for n, b in zip(listed, bare, strict=True)})
    else:
        matches.collisions.append(
            f"{some(listed)} in the table and {some(on_file)} on disk differ only in zeros, case, "
            "punctuation or sub-, so whose scan is whose is unclear. Spell the ids alike in both."
        )


_VISIT = "session|sess|ses|visit|wave|timepoint|tp"
_HEADING = re.compile(
    rf"(?:redcap|study|mri|scan|imaging)?(?:{_VISIT}|event)(?:id|name|label|no|nr|num|number|code)?"
)
_IN_PATH = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?<![a-z\d])ses-([a-z\d]+)",
        rf"(?<![a-z])(?:{_VISIT})[ _-]?(\d+)",
        r"(?<=[/_])[vt](\d)(?=[/.])",
    )
]
_BEFORE_A_NUMBER = re.compile(rf"^(?:{_VISIT}|v|t)(?=\d+$)")
_RUN = re.compile(r"_?(?:(?:dir|acq|echo)-[a-z\d]+|(?:run|rest|scan)[_-]?\d+)", re.IGNORECASE)
#: A column with more values names no visit, and is not sought in every path.
_MOST_VISITS = 50


def visit_key(text: str) -> str:
    """A form in which ``ses-01`` equals ``1`` and ``V1``, and ``year_2`` equals ``ses-Year2``."""
    bare = re.sub(r"^ses-", "", code(text))
    return code(_BEFORE_A_NUMBER.sub("", re.sub(r"[\W_]", "", code(bare))))


def session_of(path: str) -> str | None:
    """The session that a path names, as in ``ses-year2`` or ``visit_2``."""
    found = next(filter(None, (expression.findall(path) for expression in _IN_PATH)), None)
    return visit_key(found[-1]) if found else None


def _spelling(text: str) -> str:
    """An expression for a value, in any punctuation and with any zeros before its numbers."""
    words = re.findall(r"\d+|[^\W\d_]+", code(re.sub(r"^ses-", "", code(text)))[:200])
    parts = (f"0*{int(word)}" if word.isdecimal() else re.escape(word) for word in words)
    return WORD_EDGE + "(?:ses-)?" + f"{WORD_EDGE}[ ._-]*".join(parts) + WORD_EDGE


def _finder(values: Collection[str], around: Callable[[str], str]) -> Callable[[str], str | None]:
    """Finds the longest of ``values`` in a path, so that ``year`` does not take ``year_2``."""
    ranked = sorted(values, key=lambda value: (-len(visit_key(value)), value))
    sought = [(visit_key(v), re.compile(around(_spelling(v)), re.IGNORECASE)) for v in ranked]
    return lambda path: next((key for key, own in sought if key and own.search(path)), None)


@dataclass(frozen=True)
class Visits:
    """For each row of a table, its person, and all that person's files."""

    ids: Sequence[str]
    files: Sequence[Sequence[Path]]
    #: Each file's path from the study's folder.
    paths: Mapping[Path, str]

    def by_pattern(
        self, pattern: str, column: str, texts: Sequence[str | None]
    ) -> list[list[Path]]:
        """Each row's files, where ``{column}`` marks the place of its value in the pattern."""
        tokens = re.split(r"(\*\*/|\*+|\{[^{}]+\})", Path(pattern.replace("\\", "/")).as_posix())

        def around(value: str) -> str:
            special = {f"{{{column}}}": value, "**/": "(?:[^/]+/)*"}
            wild = (
                "[^/]*" if t[:1] == "*" or PLACEHOLDER.match(t) else re.escape(t) for t in tokens
            )
            return "".join(special.get(t, own) for t, own in zip(tokens, wild, strict=True)) + "$"

        find = _finder(set(filter(None, texts)), around)
        labels = {file: find(path) or "" for file, path in self.paths.items()}
        keys = [text and visit_key(text) for text in texts]
        return [[f for f in own if labels[f] == k] for own, k in zip(self.files, keys, strict=True)]

    def by_column(
        self, columns: Mapping[str, Sequence[str | None]], chosen: Collection[str]
    ) -> tuple[str, list[list[Path]]] | None:
        """The first column whose values name the files' sessions, and each row's files by it.

        ``chosen`` are the columns of ``scans.visit``.
        """
        sessions = {file: session_of(path) for file, path in self.paths.items()}
        likely = [name for name in columns if _HEADING.fullmatch(column_key(name))]
        for name in dict.fromkeys([*chosen, *likely, *columns]):
            texts, is_likely = columns[name], name in chosen or name in likely
            values = set(filter(None, texts))
            if len(values) > _MOST_VISITS:
                continue
            keys = [text and visit_key(text) for text in texts]
            varies = any(len(own) > 1 for own in self._by_person(keys).values())
            words = {value for value in values if re.search(r"[^\W\d_]", value)}
            if not (is_likely or (varies and words == values)):
                continue
            for labels in self._labellings(sessions, words):
                on_disk, in_table = set(labels.values()) - {None, ""}, set(keys) - {None}
                numbered = all(str(key).isdigit() for key in on_disk)
                if numbered and not (on_disk <= in_table or in_table <= on_disk):
                    continue  # Visits 0 and 1 may be sessions 1 and 2.
                if len(on_disk) == 1 and (not varies or (numbered and chosen)):
                    continue  # The one session may be any visit.
                if self._mostly_match(keys, labels):
                    return name, self._paired(keys, labels)
        return None

    def _labellings(
        self, sessions: dict[Path, str | None], words: set[str]
    ) -> Iterator[Mapping[Path, str | None]]:
        """Each file's visit. It is ``None`` where a file names no session, and so may be any."""
        yield sessions
        find = _finder(words, str)
        yield {file: find(path) or "" for file, path in self.paths.items()}

    def _by_person(self, keys: Sequence[str | None]) -> dict[str, set[str]]:
        found = defaultdict(set)
        for person, key in zip(self.ids, keys, strict=True):
            if key:
                found[person].add(key)
        return found

    def _mostly_match(self, keys: Sequence[str | None], labels: Mapping[Path, str | None]) -> bool:
        visits = self._by_person(keys)
        on_disk = {
            person: {labels[file] for file in files} - {None}
            for person, files in zip(self.ids, self.files, strict=True)
        }
        matched = [bool(own & visits[person]) for person, own in on_disk.items() if own]
        return 2 * sum(matched) > len(matched)

    def _paired(
        self, keys: Sequence[str | None], labels: Mapping[Path, str | None]
    ) -> list[list[Path]]:
        """A person whose rows or files name no visit keeps all their files."""
        visits = self._by_person(keys)
        return [
            [file for file in files if labels[file] == key and key]
            if visits[person] and any(labels[file] is not None for file in files)
            else list(files)
            for person, key, files in zip(self.ids, keys, self.files, strict=True)
        ]

    def unclaimed_warnings(self, column: str, paired: Sequence[Sequence[Path]]) -> list[str]:
        left = sorted(self.paths.keys() - {file for files in paired for file in files})
        return [
            f"No row's {quote(column)} names the visit of {counted(len(left), 'scan')}, such as "
            f"{self.paths[file]}. Such scans are not used."
            for file in left[:1]
        ]

    def unpaired_warnings(self) -> list[str]:
        """Where a visit was chosen, for the files that differ by more than their run."""
        several = {
            person: files
            for person, files in zip(self.ids, self.files, strict=True)
            if len({_RUN.sub("", self.paths[file]) for file in files}) > 1
        }
        return [
            f"scans.visit chooses rows, but no file's path names its visit as the table does. So "
            f"all the files of {counted(len(several), 'person', 'people')} are used, such as "
            f"{some((self.paths[file] for file in files), 2)}. If these are of several visits "
            "(sessions), narrow scans.files, or mark the visit's place in it with {COLUMN}."
            for files in list(several.values())[:1]
        ]
