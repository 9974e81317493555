"""The wording that many messages share, and which warnings a run shows and a report repeats."""

import difflib
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Literal, NamedTuple, Self, TypeAlias

from feddose.core.errors import InputError

_SHOWN_PROBLEMS = 20
_SHOWN_CHARACTERS = 60


def quote(text: object) -> str:
    """Return a user's text, shortened and with control characters made visible."""
    shown = str(text)
    if len(shown) > _SHOWN_CHARACTERS:
        shown = shown[:_SHOWN_CHARACTERS] + "..."
    return repr(shown)


def in_a_command(path: PathLike[str]) -> str:
    """Return a path as a shell needs it, for a command that a message suggests."""
    return shlex.quote(str(path))


def some(items: Iterable[object], most: int = 8) -> str:
    """Return the first few items, and how many more there are."""
    listed = list(items)
    shown = ", ".join(quote(item) for item in listed[:most])
    return shown + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, such as ``1 scan`` or ``1,200 scans``."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(words: Iterable[str]) -> str:
    """Join words as in ``a, b and c``."""
    *first, last = [*words] or [""]
    return f"{', '.join(first)} and {last}" if first else last


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return `` Did you mean ...?``, or nothing when no known word is close."""
    by_case = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold()[:_SHOWN_CHARACTERS], by_case, n=1)
    return f" Did you mean {quote(by_case[close[0]])}?" if close else ""


def refuse(problems: Sequence[str]) -> None:
    """Raise one error that lists ``problems``, if there are any."""
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        lines = [f"{len(problems):,} problems:", *(f"- {p}" for p in problems[:_SHOWN_PROBLEMS])]
        if len(problems) > _SHOWN_PROBLEMS:
            lines.append("`feddose check` lists them all.")
        raise InputError("\n".join(lines))


@contextmanager
def at(place: PathLike[str] | str) -> Iterator[None]:
    """Put ``place`` before the message of any input error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


@contextmanager
def reading_as(kind: str) -> Iterator[None]:
    """Report a library's failure on a damaged file, whichever exception it chose.

    ``kind`` completes "it cannot be read as".
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = quote(str(error) or type(error).__name__)
        raise InputError(
            f"it cannot be read as {kind} ({reason}). It may be damaged or cut off: "
            "copy or export it again."
        ) from None


#: The runs that show a warning. "prediction" is those that train or score a model, "diagnosis" is
#: those and any formula with the diagnosis, and "check" is none.
BearsOn: TypeAlias = Literal["any run", "prediction", "diagnosis", "check"]


class Caution(str):
    """A warning about a study's data, with who may read it and which runs it bears on.

    It may name a person or a file, or describe a few people. ``for_readers`` takes its place in
    shareable files, and without those words it is only counted.

    ``check`` shows every warning, and a run only those that bear on it. ``bears_on`` gives the
    kind of run. With ``reading``, a formula must also have that column, which a predicting model
    is taken to. With ``lacking``, the model must not allow for that column. Both are a column's
    own name, such as ``mean_fd``. A plain string bears on any run. ``Task.data_warnings`` chooses,
    on one machine and at a site alike.
    """

    for_readers: str
    bears_on: BearsOn
    reading: str
    lacking: str

    def __new__(
        cls,
        text: str,
        for_readers: str = "",
        *,
        bears_on: BearsOn = "any run",
        reading: str = "",
        lacking: str = "",
    ) -> Self:
        caution = super().__new__(cls, text)
        caution.for_readers, caution.bears_on = for_readers, bears_on
        caution.reading, caution.lacking = reading, lacking
        return caution

    def bears(self, *, predicts: bool, modelled: Collection[str]) -> bool:
        """Return whether a run shows it. ``modelled`` are the columns that its model allows for."""
        by_kind = {"any run": True, "prediction": predicts, "check": False}
        return (
            by_kind.get(self.bears_on, predicts or "diagnosis" in modelled)
            and (predicts or not self.reading or self.reading in modelled)
            and self.lacking not in modelled
        )


def shareable(
    text: str, *, bears_on: BearsOn = "any run", reading: str = "", lacking: str = ""
) -> Caution:
    """Mark a warning about the data as one that a report may repeat as it is."""
    return Caution(text, text, bears_on=bears_on, reading=reading, lacking=lacking)


def confidential(warnings: Iterable[str]) -> tuple[Caution, ...]:
    """Keep each warning about a study's files with its owner, unless it has words for others."""
    return tuple(each if isinstance(each, Caution) else Caution(each) for each in warnings)


def for_readers(warnings: Iterable[str]) -> tuple[str, ...]:
    """Return the warnings as a shareable file states them, with a count of those withheld."""
    worded = [each.for_readers if isinstance(each, Caution) else each for each in warnings]
    if unsaid := worded.count(""):
        worded.append(
            f"{counted(unsaid, 'warning')} about the data may name people or files, and can be "
            "read only where the data are: in the command's output, or with feddose check."
        )
    return tuple(dict.fromkeys(filter(None, worded)))


class TextTable(NamedTuple):
    """A table for the terminal."""

    header: Sequence[str]
    rows: Iterable[Sequence[str]]


#: One part of what a command prints.
Line: TypeAlias = str | TextTable
