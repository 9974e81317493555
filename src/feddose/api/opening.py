"""What the calls share: opening a study, and spelling the command that repeats a call."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from feddose.cohort.columns import selected
from feddose.cohort.holding import Cohort, read_cohort
from feddose.cohort.questions import require_adjustable
from feddose.compute import check_device, one_thread_each
from feddose.errors import InputError
from feddose.progress import Progress
from feddose.study.load import Study, load_study
from feddose.study.spec.settings import Settings
from feddose.study.spec.study_file import outcome_overrides, read_study_file
from feddose.training.saved import SavedModel
from feddose.training.scoring import scorer_of


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"The seed is {seed}. Give a whole number from 0 to {2**32 - 1}.")


def open_study(
    path: str | Path, overrides: Sequence[str], device: str, jobs: int, progress: Progress
) -> tuple[Study, Cohort]:
    check_device(device)
    study = selected(load_study(Path(path), overrides=overrides))
    with one_thread_each():
        cohort = read_cohort(study, jobs=jobs, device=device, progress=progress)
    require_adjustable(cohort)
    return study, cohort


def open_for_model(
    path: str | Path,
    saved: SavedModel,
    overrides: Sequence[str],
    device: str,
    jobs: int,
    progress: Progress,
    *,
    need_diagnosis: bool = True,
) -> tuple[Study, Cohort]:
    """A study read with a model's own windows and atlas, whatever its file says."""
    # Late, since it brings scipy.stats, which takes a second to import.
    from feddose.evaluation.validation import frozen_agreement

    agreement = frozen_agreement(saved.agreement, read_study_file(Path(path), overrides)[1])
    study = load_study(
        Path(path),
        overrides=overrides,
        need_diagnosis=need_diagnosis,
        outcome=agreement.settings.outcome,
    )
    study = selected(replace(study, settings=agreement.settings))
    with one_thread_each():
        cohort = read_cohort(
            study,
            jobs=jobs,
            device=device,
            progress=progress,
            atlas=agreement.atlas,
            windows=scorer_of(saved.model.method, saved.agreement).reads_windows,
        )
    return study, cohort


def renamed_outcome(saved: SavedModel, outcome: str | None) -> list[str]:
    """For a study that has a saved model's number in the column ``outcome``."""
    if outcome is not None and not saved.agreement.outcome.is_number:
        raise InputError("This model tells cases from controls. Leave out --outcome.")
    return outcome_overrides(outcome)


def question_overrides(**options: Sequence[str] | int | None) -> list[str]:
    """The options that were given, as ``--set`` strings. Each replaces the study file's key."""
    tables = {"only": "analysis", "adjust_for": "analysis"}
    listed = {key: [own] if isinstance(own, str) else own for key, own in options.items()}
    return [
        f"{tables.get(key, 'reporting')}.{key}={json.dumps(own, ensure_ascii=False, default=list)}"
        for key, own in listed.items()
        if own is not None and own is not False and (isinstance(own, int) or len(own))
    ]


def _without_names(override: str) -> str:
    """A ``--set`` string, without a value that could be an id or a path."""
    key = override.partition("=")[0].strip().split(".")
    plain = key[0] in (*Settings.model_fields, "privacy", "exclude") and len(key) == 2
    named = key[-1] in ("only", "participants")
    return override if plain and not named else f"{'.'.join(key[:2])}=..."


def command_line(*start: str, **options: Any) -> str:
    """For a report. An option that is a sequence is repeated, and one that is ``None`` is left out,
    as is a flag that is false."""
    words = ["feddose", *start]
    options["set"] = [*map(_without_names, options.get("set", ()))]
    for option, given in options.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                words += [f"--{option.replace('_', '-')}", *[str(value)] * (value is not True)]
    return shlex.join(words)
