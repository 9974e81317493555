"""The command line: parse, call the library, print. Commands import the library late."""

import gc
import sys

import typer

from feddose.cli import association, consortium, data, elsewhere, evaluation, export, models, states
from feddose.cli.console import note, plain_output
from feddose.core.errors import FederationError, InputError
from feddose.core.paths import expanding

app = typer.Typer(
    help="Analyse resting-state fMRI across sites while the scans stay home. For research only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
evaluation.register(app)
models.register(app)
association.register(app)
states.register(app)
elsewhere.register(app)
export.register(app)
data.register(app)
consortium.register(app)
# A shell leaves the ~ of --out=~/results alone.
for _typer in app, *(group.typer_instance for group in app.registered_groups):
    for _command in _typer.registered_commands if _typer else ():
        _command.callback = _command.callback and expanding(_command.callback, __name__)


def main() -> None:
    """Run a command. A user's mistake exits 2, and a run that could not finish exits 1."""
    # The libraries make a million objects as they load, which are not worth searching for cycles.
    gc.set_threshold(50_000)
    try:
        with plain_output():
            app(prog_name="feddose")
    except (InputError, OSError) as error:
        note(f"Error: {error}")
        sys.exit(2)
    except FederationError as error:
        note(f"Error: {error}")
        sys.exit(1)
