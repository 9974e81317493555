"""``feddose train``."""

from collections.abc import Sequence
from pathlib import Path

from feddose.analyses.running import Call, question_overrides, run_task
from feddose.analyses.train.task import Train, TrainOptions
from feddose.core.errors import warn
from feddose.core.progress import Progress, silent
from feddose.learning.private.budget import budget_overrides
from feddose.learning.scoring.results import read_results
from feddose.study.spec.study_file import outcome_overrides


def train(
    study: str | Path,
    out: str | Path,
    *,
    outcome: str | None = None,
    method: str = "feddose",
    seed: int = 0,
    only: Sequence[str] = (),
    adjust_for: Sequence[str] = (),
    epsilon: float | None = None,
    delta: float | None = None,
    exact: bool = False,
    results: str | Path | None = None,
    overrides: Sequence[str] = (),
    device: str = "cpu",
    jobs: int | None = None,
    progress: Progress = silent,
) -> Path:
    """Train one model on all of a study's people, and save it in the new folder ``out``.

    ``outcome`` names a column of numbers to predict in place of the diagnosis.
    ``results`` names the ``results.json`` of the same study, method and settings, whose metrics
    then go on the model card.

    It needs ``epsilon`` or ``exact``, here or under ``[privacy]`` in the study file. With
    ``epsilon`` the whole folder is differentially private, and no seed repeats it. An ``exact``
    model is as sensitive as the data.
    """
    if results is not None:
        read_results(results)  # A wrong file is refused before the scans are read.
    asked = question_overrides(only=only, adjust_for=adjust_for)
    overrides = [
        *outcome_overrides(outcome),
        *overrides,
        *asked,
        *budget_overrides(epsilon, delta, exact),
    ]
    call = Call(study, seed, overrides, device, jobs, progress)
    warn(run_task(Train, TrainOptions(method=method), call, out, results).warnings)
    return Path(out)
