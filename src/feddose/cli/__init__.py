"""The command line: parse, call the library, print. Commands import the library late."""

import atexit
import gc
import sys
from contextlib import suppress
from typing import Annotated

import typer

import feddose
from feddose.analyses.catalogue import OUR_ANALYSES, find_analysis, line_of, plugin_names
from feddose.cli import consortium, data, models
from feddose.cli.console import note, plain_output
from feddose.core.errors import FederationError, InputError
from feddose.core.signals import Terminated, terminations_as_exits

_GOING_ON = {
    "evaluate": "Run it again, on any host, and it goes on from its last finished fold.",
    "consortium": "The lead's feddose consortium resume goes on with any unfinished run.",
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"feddose {feddose.__version__}")
        raise typer.Exit


def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    pass


def make_app(asked: str | None = None) -> typer.Typer:
    """All of our commands or, with ``asked``, as much as a command line with that first word needs.

    An analysis that is not asked for is then only listed, and a plug-in is not even imported.
    """
    app = typer.Typer(
        help="Analyse resting-state fMRI across sites while the scans stay home. "
        "For research only.",
        callback=_before_any_command,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    data.register(app)
    plugins = [name for name in plugin_names() if asked in (name, "", "--help")]
    for name in (*OUR_ANALYSES, *plugins):
        if asked in (name, None) or name in plugins:
            from feddose.cli.analyses import add_command

            add_command(app, find_analysis(name))
        else:
            app.command(name, help=line_of(name))(lambda: None)
    models.register(app)
    consortium.register(app)
    return app


def main() -> None:
    """Run a command. A user's mistake exits 2, and a run that could not finish exits 1."""
    # The libraries make a million objects as they load. They are not worth searching for cycles,
    # least of all at the end, where that takes a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    first = next((word for word in sys.argv[1:] if word != "--"), "")
    try:
        with terminations_as_exits(), plain_output():
            make_app(first)(prog_name="feddose")
    except (InputError, OSError) as error:
        note(f"Error: {error}")
        sys.exit(2)
    except (FederationError, MemoryError) as error:
        note(f"Error: {str(error) or 'The memory ran out. Run it again with more.'}")
        sys.exit(1)
    except Terminated as ending:
        # After SIGHUP there may be no terminal to write to.
        with suppress(OSError):
            note(f"Stopped by {ending.signal}. {_GOING_ON.get(first, 'Run it again to finish.')}")
        raise
