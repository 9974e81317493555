"""``feddose states``."""

from collections.abc import Sequence
from pathlib import Path

from feddose.analyses.running import Call, command_line, options_of, question_overrides, run_task
from feddose.analyses.states.result import BrainStates
from feddose.analyses.states.task import States
from feddose.core.progress import Progress, silent
from feddose.learning.private.budget import budget_overrides


def states(
    study: str | Path,
    out: str | Path,
    *,
    states: int | None = None,
    formula: str | None = None,
    against: str | Path | None = None,
    permutations: int | None = None,
    seed: int = 0,
    only: Sequence[str] = (),
    epsilon: float | None = None,
    overrides: Sequence[str] = (),
    jobs: int | None = None,
    progress: Progress = silent,
) -> BrainStates:
    """Find brain states, and measure and test the time in each, into the new folder ``out``.

    ``against`` is an earlier run's folder, or its ``states.json``, whose states are then used.
    An option that is left out comes from ``[tasks.states]`` of the study file. Failing that, 2 to 8
    ``states`` are tried, ``permutations`` is 1,000, and ``formula`` has those of diagnosis, age,
    sex and mean_fd that the study has. ``formula=""`` tests nothing.
    There is no private form, so ``epsilon`` is refused.
    """
    given = {"states": states, "formula": formula, "permutations": permutations}
    command = command_line(
        "states",
        "STUDY",
        out="DIR",
        **given,
        against=against and "STATES",
        seed=seed,
        set=overrides,
    )
    overrides = [*overrides, *question_overrides(only=only), *budget_overrides(epsilon, None)]
    call = Call(study, seed, overrides, jobs=jobs, progress=progress, command=command)
    saved = None if against is None else str(Path(against).absolute())
    return run_task(States, options_of(States, call, **given, against=saved), call, out)
