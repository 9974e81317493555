"""What the consortium's commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from feddose.cli.console import note, progress_bars
from feddose.core.errors import InputError
from feddose.core.progress import Progress

LeadArgument = Annotated[Path, typer.Argument(metavar="FOLDER", help="The lead's folder.")]
SiteArgument = Annotated[Path, typer.Argument(metavar="FOLDER", help="The site's folder.")]
NewArgument = Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder.")]
PlanArgument = Annotated[
    str, typer.Argument(metavar="PLAN", help="The start of its hash, or the file from propose.")
]
ByOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who decided, for the audit log.")
]


def require_engine() -> None:
    """Refuse at once on a machine where NVIDIA FLARE cannot run."""
    if sys.platform != "linux":
        raise InputError("A consortium runs on Linux only. The other commands work here.")
    if not (find_spec("nvflare") and find_spec("psutil")):
        raise InputError(
            "A consortium needs NVIDIA FLARE. In FedDOSE's source folder, run: "
            "pip install '.[consortium]'"
        )


@contextmanager
def run_progress() -> Iterator[Progress]:
    """Show a run's progress as bars. A wait has no length, so it gets a line instead."""
    noted = set()
    with progress_bars() as bars:

        def report(task: str, done: float, total: float) -> None:
            if not task.startswith(("Waiting", "Starting", "Greeting")):
                bars(task, done, total)
            elif task not in noted:
                noted.add(task)
                note(task)

        yield report


def in_bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"
