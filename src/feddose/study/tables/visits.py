"""Giving each row of a table the scans of its own visit, by the session that a path names."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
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
_WORDS = re.compile(r"\d+|[^\W\d_]+")


def visit_key(text: str) -> str:
    """Return a form in which ``ses-01`` is ``1`` and ``V1``, and ``year_2`` is ``ses-Year2``."""
    bare = re.sub(r"^ses-", "", code(text))
    return code(_BEFORE_A_NUMBER.sub("", re.sub(r"[\W_]", "", code(bare))))


def names_a_visit(column: str) -> bool:
    """Return whether a column, by its name, holds the visits' labels."""
    return bool(_HEADING.fullmatch(column_key(column)))


def may_differ_between_runs(column: str) -> bool:
    """Return whether a column, by its name, describes a run and not a visit."""
    return bool(_OF_A_RUN.search(column_key(column)))


def session_of(path: str) -> str | None:
    """Return the session that a path names, as in ``ses-year2`` or ``visit_2``."""
    labels = next(filter(None, (expression.findall(path) for expression in _IN_PATH)), None)
    return visit_key(labels[-1]) if labels else None


def _words(text: str) -> tuple[str, ...]:
    """Return a text's words and numbers, without leading zeros."""
    return tuple(word.lstrip("0") or "0" for word in _WORDS.findall(text.casefold()))


def _finder(values: Collection[str], around: Callable[[str], str]) -> Callable[[str], str | None]:
    """Return a search for the longest of ``values``, so that ``year`` does not take ``year_2``.

    A value may have any punctuation and leading zeros in a path. Only the values whose words the
    path has are tried, so the time does not grow with their number.
    """
    keys = {_words(code(re.sub(r"^ses-", "", code(v)))[:200]): visit_key(v) for v in sorted(values)}
    lengths = set(map(len, keys)) - {0}

    @cache
    def expression(words: tuple[str, ...]) -> re.Pattern[str]:
        parts = (f"0*{word}" if word.isdecimal() else re.escape(word) for word in words)
        spelling = f"{WORD_EDGE}(?:ses-)?{f'{WORD_EDGE}[ ._-]*'.join(parts)}{WORD_EDGE}"
        return re.compile(around(spelling), re.IGNORECASE)

    def find(path: str) -> str | None:
        words = _words(path)
        spans = {words[at : at + length] for length in lengths for at in range(len(words))}
        ranked = sorted(filter(keys.__contains__, spans), key=lambda w: (-len(keys[w]), w))
        return next((keys[each] for each in ranked if expression(each).search(path)), None)

    return find


def _may_be_shifted(on_disk: set[str], in_table: set[str]) -> bool:
    """Return whether the sessions are counted, and the table may count them from another start."""
    if not on_disk or not all(key.isdecimal() and len(key) < 4 for key in on_disk):
        return False
    numbers = set(map(int, on_disk))
    is_count = max(numbers) - min(numbers) < len(numbers)
    return is_count and not (on_disk <= in_table or in_table <= on_disk)


@dataclass(frozen=True)
class Visits:
    """For each row of a table, its person, and all that person's files."""

    ids: Sequence[str]
    files: Sequence[Sequence[Path]]
    #: Each file's path from the study's folder.
    paths: Mapping[Path, str]
    #: The places of the rows that take the files which their person's other rows do not.
    take_the_rest: Collection[int] = ()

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
        return self._by_label(keys, labels)

    def by_column(
        self, columns: Mapping[str, Sequence[str | None]], chosen: Collection[str]
    ) -> tuple[str, list[list[Path]]] | None:
        """Return the first column that names the files' sessions, and each row's files by it.

        ``chosen`` are the columns of ``scans.visit``.
        """
        sessions = {file: session_of(path) for file, path in self.paths.items()}
        distinct = {name: set(filter(None, texts)) for name, texts in columns.items()}
        # BIDS's own labels are those of the paths, and need no other evidence.
        labelled = {n for n, v in distinct.items() if v and all(t[:4] == "ses-" for t in v)}
        likely = [name for name in columns if names_a_visit(name) or name in labelled]
        for name in dict.fromkeys([*chosen, *likely, *columns]):
            values, is_likely = distinct[name], name in chosen or name in likely
            words = {value for value in values if re.search(r"[^\W\d_]", value)}
            if not (is_likely or (words == values and self._varies(columns[name]))):
                continue
            keys = [text and visit_key(text) for text in columns[name]]
            if self.take_the_rest and column_key(name) == "sessionid" and any(sessions.values()):
                return name, self._paired(keys, sessions)  # No file is then left without a row.
            varies = self._varies(keys)
            for labels in self._labellings(sessions, words):
                on_disk = set(filter(None, labels.values()))
                numbered = name not in labelled and all(map(str.isdigit, on_disk))
                if numbered and _may_be_shifted(on_disk, set(filter(None, keys))):
                    continue  # Visits 0 and 1 may be sessions 1 and 2.
                if len(on_disk) == 1 and (not varies or (numbered and chosen)):
                    continue  # The one session may be any visit.
                if self._share_matched(keys, labels) > (0 if name in labelled else 0.5):
                    return name, self._paired(keys, labels)
        return None

    def _varies(self, keys: Sequence[str | None]) -> bool:
        return any(len(visits) > 1 for visits in self._by_person(keys).values())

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

    def _share_matched(
        self, keys: Sequence[str | None], labels: Mapping[Path, str | None]
    ) -> float:
        """Return the share of the people who have a file of one of their rows' visits."""
        visits = self._by_person(keys)
        on_disk = {
            person: {labels[file] for file in files} - {None}
            for person, files in zip(self.ids, self.files, strict=True)
        }
        matched = [bool(named & visits[person]) for person, named in on_disk.items() if named]
        return sum(matched) / max(len(matched), 1)

    def _paired(
        self, keys: Sequence[str | None], labels: Mapping[Path, str | None]
    ) -> list[list[Path]]:
        """Return each row's files.

        A person whose rows or files name no visit gets all their files.
        """
        visits = self._by_person(keys)
        return [
            own if visits[person] and any(labels[f] is not None for f in files) else list(files)
            for person, own, files in zip(
                self.ids, self._by_label(keys, labels), self.files, strict=True
            )
        ]

    def _by_label(
        self, keys: Sequence[str | None], labels: Mapping[Path, str | None]
    ) -> list[list[Path]]:
        visits = self._by_person(keys)
        return [
            [file for file in files if labels[file] not in visits[person]]
            if place in self.take_the_rest
            else [file for file in files if key and labels[file] == key]
            for place, (person, key, files) in enumerate(
                zip(self.ids, keys, self.files, strict=True)
            )
        ]

    def unclaimed_warnings(self, column: str, paired: Sequence[Sequence[Path]]) -> list[str]:
        """Warn of the scans whose visit no row names."""
        left = sorted(self.paths.keys() - {file for files in paired for file in files})
        return [
            f"No row's {quote(column)} names the visit of {counted(len(left), 'scan')}, such as "
            f"{self.paths[file]}. Such scans are not used."
            for file in left[:1]
        ]

    def unpaired(self) -> tuple[str, bool] | None:
        """Word it if a visit was chosen, yet a person's files differ by more than their run.

        The second value is whether the files name different sessions.
        """
        by_person = dict(zip(self.ids, self.files, strict=True)).values()
        several = [[self.paths[file] for file in files] for files in by_person]
        several = [paths for paths in several if len({_RUN.sub("", path) for path in paths}) > 1]
        of_sessions = [paths for paths in several if len(set(map(session_of, paths))) > 1]
        if not several:
            return None
        text = (
            f"scans.visit chooses rows, but no file's path names its visit as the table does. That "
            f"leaves all the files of {counted(len(several), 'person', 'people')} to be averaged, "
            f"such as {some((of_sessions or several)[0], 2)}. To tell visits apart, narrow "
            "scans.files, mark the visit's place in it with {COLUMN}, or name each row's files in "
            "a timeseries column."
        )
        return text, bool(of_sessions)
