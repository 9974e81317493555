"""Reading a study's people for work that is no task, such as scoring them with a saved model."""

from dataclasses import replace
from pathlib import Path

from feddose.cohort.columns import selected
from feddose.cohort.holding import Cohort, read_cohort
from feddose.cohort.questions import require_adjustable
from feddose.core.compute import check_device, one_thread_each
from feddose.core.options import Overrides
from feddose.core.progress import Progress
from feddose.learning.catalogue import scorer_of
from feddose.learning.trained import SavedModel, frozen_agreement
from feddose.study.load import Study, load_study
from feddose.study.spec.study_file import read_study_file


def open_study(
    path: str | Path, overrides: Overrides, device: str, jobs: int, progress: Progress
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
    overrides: Overrides,
    device: str,
    jobs: int,
    progress: Progress,
    *,
    need_diagnosis: bool = True,
) -> tuple[Study, Cohort]:
    """A study read with a model's own windows and atlas, whatever its file says."""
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
