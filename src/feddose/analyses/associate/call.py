"""``feddose associate``."""

from collections.abc import Sequence
from pathlib import Path

from feddose.analyses.associate.result import Association
from feddose.analyses.associate.task import Associate
from feddose.analyses.running import Call, command_line, options_of, question_overrides, run_task
from feddose.core.progress import Progress, silent
from feddose.learning.private.budget import budget_overrides
from feddose.stats.connectome import Measure


def associate(
    study: str | Path,
    out: str | Path,
    *,
    formula: str | None = None,
    measure: Measure | None = None,
    permutations: int | None = None,
    seed: int = 0,
    only: Sequence[str] = (),
    epsilon: float | None = None,
    overrides: Sequence[str] = (),
    device: str = "cpu",
    jobs: int | None = None,
    progress: Progress = silent,
) -> Association:
    """Fit a linear model to every edge and network pair, into the new folder ``out``.

    ``formula`` is such as ``"diagnosis*sex + age + mean_fd"``, and each site gets an intercept.
    An option that is left out comes from ``[tasks.associate]`` of the study file. Failing that,
    ``measure`` is ``"correlation"``, which is Fisher's z, and ``permutations`` 1,000.
    There is no private form, so ``epsilon`` is refused.
    """
    given = {"formula": formula, "measure": measure, "permutations": permutations}
    command = command_line("associate", "STUDY", out="DIR", **given, seed=seed, set=overrides)
    overrides = [*overrides, *question_overrides(only=only), *budget_overrides(epsilon, None)]
    call = Call(study, seed, overrides, device, jobs, progress, command)
    return run_task(Associate, options_of(Associate, call, **given), call, out)
