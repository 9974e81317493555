"""``feddose evaluate``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feddose.analyses.evaluate.task import Evaluate, EvaluateOptions
from feddose.analyses.running import Call, command_line, question_overrides, run_task
from feddose.core.progress import Progress, silent
from feddose.learning.private.budget import budget_overrides
from feddose.learning.scoring.results import Protocol, Results
from feddose.study.spec.study_file import outcome_overrides


def evaluate(
    study: str | Path,
    out: str | Path,
    *,
    outcome: str | None = None,
    methods: Sequence[str] = ("feddose",),
    protocol: str = "kfold",
    folds: int = 5,
    repeats: int = 1,
    seed: int = 0,
    hold_out_by: str | None = None,
    only: Sequence[str] = (),
    adjust_for: Sequence[str] = (),
    subgroups: Sequence[str] = (),
    permutations: int | None = None,
    learning_curve: bool = False,
    epsilon: float | None = None,
    delta: float | None = None,
    overrides: Sequence[str] = (),
    device: str = "cpu",
    jobs: int | None = None,
    progress: Progress = silent,
) -> Results:
    """Cross-validate methods on a study, write the outputs into ``out``, and return the results.

    ``out`` must be new or empty, or hold an interrupted run of the same evaluation, which then
    goes on from its finished folds. ``overrides`` are ``KEY=VALUE`` strings, as for ``--set``.
    ``outcome`` names a column of numbers to predict in place of the diagnosis.
    With ``epsilon`` each fit is private, and has fresh noise. The results themselves are exact.
    """
    plan = Protocol.of(
        methods=methods,
        protocol=protocol,
        folds=folds,
        repeats=repeats,
        seed=seed,
        hold_out_by=hold_out_by,
    )
    asked: dict[str, Any] = {"adjust_for": adjust_for}
    asked |= {"permutations": permutations, "learning_curve": learning_curve}
    whole = [
        *outcome_overrides(outcome),
        *overrides,
        *question_overrides(**asked, only=only, subgroups=subgroups),
    ]
    whole += budget_overrides(epsilon, delta)
    options = plan.model_dump(exclude={"methods"}) | {"epsilon": epsilon, "delta": delta}
    command = command_line(
        "evaluate",
        "STUDY",
        out="DIR",
        outcome=outcome,
        method=plan.methods,
        **options,
        **asked,
        subgroup=subgroups,
        set=overrides,
    )
    call = Call(study, seed, whole, device, jobs, progress, command)
    return run_task(Evaluate, EvaluateOptions(**plan.model_dump(exclude={"seed"})), call, out)
