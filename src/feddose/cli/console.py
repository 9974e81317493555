"""What every command shares: its options, its progress bar and its way of printing."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, cast

import typer

from feddose.core import flags
from feddose.core.errors import StudyWarning
from feddose.core.flags import Option
from feddose.core.progress import EXCLUSIONS_LOG, Progress
from feddose.core.wording import Line

if TYPE_CHECKING:
    # Rich is imported late, since --help does not need it.
    from rich.console import Console


def typer_option(
    option: Option, name: str, *, repeats: bool = False, default: object = None
) -> Any:
    """Typer's form of an option. ``default`` is the value to show in the help."""
    shown = ", ".join(default) if isinstance(default, tuple) else default
    is_shown = isinstance(shown, str | int | float) and shown is not False
    return typer.Option(
        *option.flags_for(name),
        help=option.help + " May repeat." * repeats,
        metavar=option.metavar,
        show_default=option.default_words or (is_shown and str(shown)) or False,
        hidden=option.hidden,
    )


# For the commands that are no task, and so are written by hand.
StudyArgument = Annotated[Path, typer.Argument(help=flags.STUDY.help, metavar="STUDY")]
ModelArgument = Annotated[Path, typer.Argument(help=flags.MODEL.help, metavar="MODEL")]
SeedOption = Annotated[int, typer_option(flags.SEED, "seed", default=0)]
SetOption = Annotated[list[str] | None, typer_option(flags.OVERRIDES, "overrides", repeats=True)]
EpsilonOption = Annotated[float | None, typer_option(flags.EPSILON, "epsilon")]
DeltaOption = Annotated[float | None, typer_option(flags.DELTA, "delta")]
ExactOption = Annotated[bool, typer_option(flags.EXACT, "exact")]
OutcomeOption = Annotated[str | None, typer_option(flags.OUTCOME, "outcome")]
DeviceOption = Annotated[str, typer_option(flags.DEVICE, "device", default="cpu")]
JobsOption = Annotated[int | None, typer_option(flags.JOBS, "jobs")]

_LOGGED_STEPS = 10
#: What a terminal obeys rather than shows: controls but tab and line feed, and reordering marks.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _printable(text: str) -> str:
    """With each control written as Python's escape."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class _PlainText(io.TextIOBase):
    """A stream that obeys no control, whoever wrote it: a lead's text reaches a site's log."""

    encoding = "utf-8"  # It takes any letter, or Typer would go round it.

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        self.unfiltered.write(_printable(text))
        return len(text)

    def flush(self) -> None:
        self.unfiltered.flush()

    def close(self) -> None:
        """The stream is not ours to close."""

    def fileno(self) -> int:
        return self.unfiltered.fileno()


@contextmanager
def plain_output() -> Iterator[None]:
    """Make printable whatever anything prints: tables of results, usage errors and warnings."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    out, errors = (cast(TextIO, _PlainText(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(errors):
        yield


def _console(*, stderr: bool) -> "Console":
    """Rich draws with controls of its own, so callers make its text printable."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    # Markup is off so that a name such as "[red]" is printed as it is.
    return Console(
        file=getattr(stream, "unfiltered", stream), markup=False, emoji=False, highlight=False
    )


def _print(text: str, console: "Console") -> None:
    console.print(_printable(text), soft_wrap=True)


def say(text: str) -> None:
    """Print a result to standard output."""
    _print(text, _console(stderr=False))


def note(text: str) -> None:
    """Print a remark or a warning to standard error."""
    _print(text, _console(stderr=True))


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.table import Table

    console = _console(stderr=False)
    header, *rows = ([_printable(c) for c in row] for row in (header, *rows))
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    if not console.is_terminal:
        console.width = 240
    console.print(table)


def show_result(summary: Iterable[Line], warnings: Iterable[str], out: Path) -> None:
    for warning in warnings:
        note(f"Warning: {warning}")
    for line in summary:
        say(line) if isinstance(line, str) else say_table(*line)
    if (report := out / "report.html").exists():
        say(f"Report: {report}")


@contextmanager
def noting_warnings() -> Iterator[None]:
    """Print each warning at once, so that one on a budget comes before it is spent."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", StudyWarning)
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        yield


@contextmanager
def noting_exclusions() -> Iterator[list[str]]:
    """Yield a list that, after the block, has the line on the scans left out, if any were."""
    lines, handler = list[str](), BufferingHandler(sys.maxsize)
    logger = logging.getLogger(EXCLUSIONS_LOG)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    lines += [record.getMessage() for record in handler.buffer[-1:]]


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Show each task and its time left: as bars on a terminal, as a few lines in a log."""
    from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
    from rich.progress import Progress as Bars

    console = _console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bars = Bars(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
        speed_estimate_period=3600,
    )
    tasks: dict[str, TaskID] = {}
    logged: dict[str, int] = {}

    def report(task: str, done: float, total: float) -> None:
        if task not in tasks:
            tasks[task] = bars.add_task(_printable(task), total=total)
        bars.update(tasks[task], completed=done, total=total)
        step = int(_LOGGED_STEPS * done / total) if total else 0
        if not console.is_terminal and step > logged.get(task, 0):
            logged[task] = step
            left = bars.tasks[tasks[task]].time_remaining
            note(f"{task}: {done / total:.0%}" + (f", about {left:.0f} s left" if left else ""))

    with bars:
        yield report
