"""Giving each row of a table the scans of its own visit, by the session that a path names."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from feddose.core.wording import counted, quote, some
from feddose.study.cells import code, column_key
from feddose.study.tables.matching import PATTERN_TOKEN, PLACEHOLDER, WORD_EDGE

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
#: The headings of what may differ between the runs of one visit.
_OF_A_RUN = re.compile(
    r"^(tr|dir|task|acq|scan|rest|series)(id|no|nr|num|number|name)?$|timeseries|outlier|run|echo"
    r"|flip|file|path|fd|motion|dvars|volume|censor|snr|qc|quality|direction|encoding|note|comment"
)
#: A column with more values names no visit, and is not sought in every path.
_MOST_VISITS = 50


def visit_key(text: str) -> str:
    """Return a form in which ``ses-01`` is ``1`` and ``V1``, and ``year_2`` is ``ses-Year2``."""
    bare = re.sub(r"^ses-", "", code(text))
    return code(_BEFORE_A_NUMBER.sub("", re.sub(r"[\W_]", "", code(bare))))


def may_differ_between_runs(column: str) -> bool:
    """Return whether a column, by its name, describes a run and not a visit."""
    return bool(_OF_A_RUN.search(column_key(column)))


def session_of(path: str) -> str | None:
    """Return the session that a path names, as in ``ses-year2`` or ``visit_2``."""
    labels = next(filter(None, (expression.findall(path) for expression in _IN_PATH)), None)
    return visit_key(labels[-1]) if labels else None


def _spelling(text: str) -> str:
    """Return an expression for a value, in any punctuation and with any leading zeros."""
    words = re.findall(r"\d+|[^\W\d_]+", code(re.sub(r"^ses-", "", code(text)))[:200])
    parts = (f"0*{int(word)}" if word.isdecimal() else re.escape(word) for word in words)
    return WORD_EDGE + "(?:ses-)?" + f"{WORD_EDGE}[ ._-]*".join(parts) + WORD_EDGE


def _finder(values: Collection[str], around: Callable[[str], str]) -> Callable[[str], str | None]:
    """Return a search for the longest of ``values``, so that ``year`` does not take ``year_2``."""
    ranked = sorted(values, key=lambda value: (-len(visit_key(value)), value))
    sought = [(visit_key(v), re.compile(around(_spelling(v)), re.IGNORECASE)) for v in ranked]
    return lambda path: next(
        (key for key, expression in sought if key and expression.search(path)), None
    )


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
        """Return each row's files, where ``{column}`` marks its value's place in the pattern."""
        tokens = PATTERN_TOKEN.split(Path(pattern.replace("\\", "/")).as_posix())

        def around(value: str) -> str:
            special = {f"{{{column}}}": value, "**/": "(?:[^/]+/)*"}
            wild = (
                "[^/]*" if t[:1] == "*" or PLACEHOLDER.match(t) else re.escape(t) for t in tokens
            )
            return (
                "".join(special.get(t, plain) for t, plain in zip(tokens, wild, strict=True)) + "$"
            )

        find = _finder(set(filter(None, texts)), around)
        labels = {file: find(path) or "" for file, path in self.paths.items()}
        keys = [text and visit_key(text) for text in texts]
        return [
            [f for f in files if labels[f] == k] for files, k in zip(self.files, keys, strict=True)
        ]

    def by_column(
        self, columns: Mapping[str, Sequence[str | None]], chosen: Collection[str]
    ) -> tuple[str, list[list[Path]]] | None:
        """Return the first column that names the files' sessions, and each row's files by it.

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
            varies = any(len(visits) > 1 for visits in self._by_person(keys).values())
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
        """Yield each file's visit.

        It is ``None`` where a file names no session, and so may be any.
        """
        yield sessions
        find = _finder(words, str)
        yield {file: find(path) or "" for file, path in self.paths.items()}

    def _by_person(self, keys: Sequence[str | None]) -> dict[str, set[str]]:
        visits = defaultdict(set)
        for person, key in zip(self.ids, keys, strict=True):
            if key:
                visits[person].add(key)
        return visits

    def _mostly_match(self, keys: Sequence[str | None], labels: Mapping[Path, str | None]) -> bool:
        """Return whether most people have a file of one of their rows' visits."""
        visits = self._by_person(keys)
        on_disk = {
            person: {labels[file] for file in files} - {None}
            for person, files in zip(self.ids, self.files, strict=True)
        }
        matched = [bool(named & visits[person]) for person, named in on_disk.items() if named]
        return 2 * sum(matched) > len(matched)

    def _paired(
        self, keys: Sequence[str | None], labels: Mapping[Path, str | None]
    ) -> list[list[Path]]:
        """Return each row's files.

        A person whose rows or files name no visit gets all their files.
        """
        visits = self._by_person(keys)
        return [
            [file for file in files if labels[file] == key and key]
            if visits[person] and any(labels[file] is not None for file in files)
            else list(files)
            for person, key, files in zip(self.ids, keys, self.files, strict=True)
        ]

    def unclaimed_warnings(self, column: str, paired: Sequence[Sequence[Path]]) -> list[str]:
        """Warn of the scans whose visit no row names."""
        left = sorted(self.paths.keys() - {file for files in paired for file in files})
        return [
            f"No row's {quote(column)} names the visit of {counted(len(left), 'scan')}, such as "
            f"{self.paths[file]}. Such scans are not used."
            for file in left[:1]
        ]

    def unpaired_warnings(self) -> list[str]:
        """Warn where a visit was chosen, yet a person's files differ by more than their run."""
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
