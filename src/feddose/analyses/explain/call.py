"""``feddose explain``."""

from collections.abc import Sequence
from pathlib import Path

from feddose.analyses.explain.result import Explanation
from feddose.analyses.explain.task import Explain, ExplainOptions
from feddose.analyses.running import Call, command_line, question_overrides, run_task
from feddose.core.progress import Progress, silent
from feddose.study.spec.study_file import outcome_overrides


def explain(
    study: str | Path,
    out: str | Path,
    *,
    outcome: str | None = None,
    permutations: int = 1000,
    seed: int = 0,
    only: Sequence[str] = (),
    adjust_for: Sequence[str] = (),
    overrides: Sequence[str] = (),
    device: str = "cpu",
    jobs: int | None = None,
    progress: Progress = silent,
) -> Explanation:
    """Find the network pairs and edges that differ between classes, into the new folder ``out``.

    ``outcome`` names a column of numbers to take the place of the diagnosis. An effect is then
    for one standard deviation of it.
    """
    asked = {"only": only, "adjust_for": adjust_for}
    given = {"outcome": outcome, "permutations": permutations, "seed": seed}
    command = command_line(
        "explain", "STUDY", out="DIR", **given, adjust_for=adjust_for, set=overrides
    )
    overrides = [*outcome_overrides(outcome), *overrides, *question_overrides(**asked)]
    call = Call(study, seed, overrides, device, jobs, progress, command)
    return run_task(Explain, ExplainOptions(permutations=permutations), call, out)
