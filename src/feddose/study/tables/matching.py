"""Finding each person's scans on disk, where ids are often spelt otherwise than in the table."""

import filecmp
import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from feddose.core.wording import counted, quote, some
from feddose.study.cells import code

#: A column's name in a pattern, such as ``{participant_id}``.
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
#: Splits a pattern at its wildcards and placeholders.
PATTERN_TOKEN = re.compile(r"(\*\*/|\*+|\{[^{}]+\})")
_RUN_ENTITIES = re.compile(r"_(?:run|dir)-[A-Za-z0-9]+")
#: Matches anywhere but within a number or within a word.
WORD_EDGE = r"(?!(?<=\d)\d|(?<=[^\W\d_])[^\W\d_])"


def id_key(text: str) -> str:
    """Return a form in which ``10042`` equals ``sub-0010042``."""
    return code(re.sub(r"^sub[-_]?", "", text.casefold()) or text)


def bids_key(text: str) -> str:
    """Return ``id_key`` without the punctuation that BIDS forbids: ``NDAR_1`` equals ``NDAR1``."""
    return id_key(re.sub(r"[\W_]", "", text) or text)


@dataclass
class Matches:
    """The files of each id that has any, by the table's spelling, and what did not match plainly.

    ``respelt`` maps the table's spelling to the disk's. ``strays`` match no row, ``copies`` repeat
    a person's other file, and ``collisions`` describe ids that cannot be told apart.
    """

    files: dict[str, list[Path]] = field(default_factory=dict)
    respelt: dict[str, str] = field(default_factory=dict)
    strays: list[Path] = field(default_factory=list)
    copies: list[Path] = field(default_factory=list)
    collisions: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        """Word what did not match plainly, apart from the collisions, which are errors."""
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
    """Return the files that match ``pattern``, by the id in their path.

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
    by_id: dict[str, list[Path]] = defaultdict(list)
    # Unlike Path.glob, this takes absolute patterns and passes over hidden files.
    for name in sorted(set(glob.iglob(wildcards, root_dir=folder, recursive=True))):  # noqa: PTH207
        matches = (expression.fullmatch(name.replace("\\", "/")) for expression in expressions)
        if match := next(filter(None, matches), None):
            by_id[match["id"]].append(folder / name)
    return {name: without_combined_runs(paths) for name, paths in by_id.items()}


def _expression(pattern: str, ids: Collection[str] = ()) -> re.Pattern[str]:
    """Return a pattern as a regular expression whose id is one of ``ids``, or else any text."""
    tokens = [token for token in PATTERN_TOKEN.split(pattern) if token]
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


def is_named(file: Path, pattern: str) -> bool:
    """Return whether ``pattern``, in which ``*`` is any text, is a file's name or ends its path."""
    end = glob.escape(pattern.replace("\\", "/").removeprefix("./")).replace("[*]", "*")
    if "/" not in end:
        return fnmatchcase(file.name, end)
    return fnmatchcase(f"/{file.as_posix()}", f"*/{end.removeprefix('/')}")


def are_copies(first: Path, second: Path) -> bool:
    """Return whether two files have the same content, and are not empty."""
    with suppress(OSError):
        return first.stat().st_size > 0 and filecmp.cmp(first, second, shallow=False)
    return False


def without_combined_runs(paths: list[Path]) -> list[Path]:
    """Drop XCP-D's concatenation beside its runs, since its windows would span the seams."""
    runs = defaultdict(list)
    for path in paths:
        if (name := _RUN_ENTITIES.sub("", path.name)) != path.name:
            runs[path.with_name(name)].append(path)
    return [path for path in paths if path not in runs or not _joins(path, runs[path])]


def _joins(whole: Path, runs: list[Path]) -> bool:
    """Return whether a file without a run number is the runs again, and not one more run."""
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
