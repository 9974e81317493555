"""``feddose validate``."""

from collections.abc import Sequence
from pathlib import Path

from feddose.analyses.running import (
    Call,
    command_line,
    question_overrides,
    renamed_outcome,
    run_task,
)
from feddose.analyses.validate.task import Validate, ValidateOptions
from feddose.core.progress import Progress, silent
from feddose.learning.scoring.results import Results
from feddose.learning.trained import read_model


def validate(
    model: str | Path,
    study: str | Path,
    out: str | Path,
    *,
    outcome: str | None = None,
    only: Sequence[str] = (),
    subgroups: Sequence[str] = (),
    seed: int = 0,
    overrides: Sequence[str] = (),
    device: str = "cpu",
    jobs: int | None = None,
    progress: Progress = silent,
) -> Results:
    """Score a saved model, unchanged, on another study, and write ``evaluate``'s outputs.

    The results warn where the study differs from the one that trained the model. For a
    model of a number, ``outcome`` names this study's column if it has another name.
    """
    options = {
        "outcome": outcome,
        "subgroup": subgroups,
        "seed": seed,
        "set": overrides,
    }
    command = command_line("validate", "MODEL", "STUDY", out="DIR", **options)
    overrides = [*overrides, *question_overrides(only=only, subgroups=subgroups)]
    overrides += renamed_outcome(read_model(Path(model)), outcome)
    call = Call(study, seed, overrides, device, jobs, progress, command)
    return run_task(Validate, ValidateOptions.of(Path(model)), call, out)
