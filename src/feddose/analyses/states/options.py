"""The options of ``states``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from feddose.analyses.calls import IS_PATH, MAY_REPEAT, Analysis, ExactCall, Levels, Permutations
from feddose.core.flags import Option
from feddose.core.options import Table

if TYPE_CHECKING:
    from feddose.analyses.states.task import States


MOST_STATES = 20


class StatesOptions(Table):
    states: Annotated[
        int | None,
        Field(ge=2, le=MOST_STATES, strict=True),
        Option("How many states to find, from 2 to 20.", "K", default_words="best of 2 to 8"),
    ] = None
    formula: Annotated[
        str | None,
        Option(
            'What to test, as for associate. "" tests nothing.',
            "TERMS",
            default_words="diagnosis + age + sex + mean_fd",
        ),
    ] = None
    test: Annotated[
        Sequence[str],
        MAY_REPEAT,
        Option("A term that the question is about; repeat it. The default is the first.", "TERM"),
    ] = ()
    levels: Levels = {}  # noqa: RUF012
    against: Annotated[
        str | Path | None,
        IS_PATH,
        Option("An earlier run's folder, or its states.json, whose states are used.", "STATES"),
    ] = None
    permutations: Permutations = 1000


class StatesCall(StatesOptions, ExactCall):
    """Find brain states, and test the time in each if stationary noise does not explain them.

    The default formula has those of its terms that the study has.
    """


def _task() -> "type[States]":
    from feddose.analyses.states.task import States

    return States


STATES = Analysis("states", StatesCall, _task)
states = STATES.python_call()
