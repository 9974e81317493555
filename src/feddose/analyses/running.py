"""Any task on one machine: read the study, simulate its consortium, and write the results."""

import json
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from filelock import FileLock, Timeout

from feddose.analyses.task import Options, Result, Scope, Task
from feddose.cohort.columns import selected
from feddose.cohort.holding import Cohort, read_cohort
from feddose.cohort.questions import require_adjustable
from feddose.cohort.setup import Agreement
from feddose.core.compute import check_device, job_count, one_thread_each
from feddose.core.errors import InputError
from feddose.core.files import (
    claiming,
    new_folder,
    require_free,
    require_writable,
    write_atomically,
)
from feddose.core.progress import Progress, silent
from feddose.federation.simulation import simulate_consortium
from feddose.learning.catalogue import scorer_of
from feddose.learning.private.budget import NO_CHOICE, guarantee_of
from feddose.learning.trained import SavedModel
from feddose.study.load import Study, load_study
from feddose.study.records import Atlas
from feddose.study.spec.settings import Settings
from feddose.study.spec.study_file import Overrides, outcome_overrides, parse_table, read_study_file
from feddose.study.tables.participants import Need
from feddose.study.tables.selection import without_names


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
    from feddose.analyses.validate.task import frozen_agreement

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


def renamed_outcome(saved: SavedModel, outcome: str | None) -> Overrides:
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


_UNFINISHED = "feddose-checkpoints"


@dataclass(frozen=True)
class Call:
    """What every command is given, beside its task's own options."""

    study: str | Path
    seed: int = 0
    #: ``KEY=VALUE`` strings, as for ``--set``.
    overrides: Overrides = ()
    device: str = "cpu"
    jobs: int | None = None
    progress: Progress = silent
    #: The command that repeats the call, without its paths and its selection.
    command: str = ""


def options_of(kind: type[Task[Options, Any]], call: Call, **given: object) -> Options:
    """Those that are ``given`` and not ``None``, and else the study file's ``[tasks.NAME]``."""
    tables: dict[Any, Any] = read_study_file(path := Path(call.study), call.overrides)[0].tasks
    table = tables.get(kind.name, {}) | {key: own for key, own in given.items() if own is not None}
    source = f"The options, with [tasks.{kind.name}] of {path}"
    return cast(Options, parse_table(kind.options_type, kind.proposed(table, path), source=source))


def _stating(cohort: Cohort, only: tuple[str, ...]) -> Cohort:
    """With the selection in the words that results and models may repeat."""
    settings = cohort.agreement.settings
    if only == settings.analysis.only:
        return cohort
    analysis = settings.analysis.model_copy(update={"only": only})
    stated = {"settings": settings.model_copy(update={"analysis": analysis})}
    return replace(cohort, agreement=cohort.agreement.model_copy(update=stated))


def open_task(
    kind: type[Task[Options, Result]], options: Options, call: Call
) -> tuple[Task[Options, Result], Cohort]:
    """What can be refused without the scans is refused before any is read."""
    check_seed(call.seed)
    check_device(call.device)
    jobs, path = job_count(call.jobs), Path(call.study)
    schema, asked = read_study_file(path, call.overrides)
    if kind.is_handed_on and schema.privacy.epsilon is None and not schema.privacy.exact:
        raise InputError(NO_CHOICE)
    fixed = kind.fixed_agreement(options, asked)
    # A task that predicts nothing must not lose the people who lack the file's outcome.
    outcome = (fixed.settings if fixed else asked if kind.needs_diagnosis else Settings()).outcome
    need: Need = kind.needs_diagnosis or "optional"
    study = load_study(path, overrides=call.overrides, need_diagnosis=need, outcome=outcome)
    if kind.refuses_epsilon and study.schema.privacy.epsilon is not None:
        raise InputError(
            f"{kind.name} has no private form, so --epsilon cannot apply. Leave epsilon out, in "
            "the command and under [privacy] in the study file."
        )
    guarantee = guarantee_of(study.schema.privacy.epsilon, study.schema.privacy.delta, ["any"])
    agreed = fixed or Agreement(settings=study.settings, atlas=study.atlas or Atlas.numbered(0))
    scope = Scope(study.name, agreed, (), call.seed, exact=schema.privacy.exact)
    draft = kind(options, scope.under(guarantee))
    draft.check()
    rows = [entry.participant for entry in study.entries]
    study = selected(replace(study, settings=agreed.settings)).doubting(draft.summed_columns())
    draft.check_table(study)
    with one_thread_each():
        cohort = read_cohort(
            study,
            jobs=jobs,
            device=call.device,
            progress=call.progress,
            atlas=fixed.atlas if fixed else None,
            windows=draft.reads_windows(),
            kept=draft.keeps(),
        )
    require_adjustable(cohort)
    only = without_names(study.settings.analysis.only, study.columns, rows)
    cohort = draft.prepare(_stating(cohort, only))
    selection = (f"--only {shlex.quote(each)}" for each in only)
    command = call.command and " ".join([call.command, *selection])
    sites = tuple(site.name for site in cohort.sites())
    scope = replace(scope, agreement=cohort.agreement, sites=sites, command=command)
    return kind(draft.settled(cohort), scope), cohort


def _require_destination(kind: type[Task[Any, Any]], out: Path) -> None:
    # results.json is written last, so a folder that has it is finished.
    unfinished = (out / _UNFINISHED).is_dir() and not (out / "results.json").exists()
    (require_writable if kind.resumable and unfinished else require_free)(out)


@contextmanager
def _checkpoints(out: Path) -> Iterator[Path]:
    for folder in out, out / _UNFINISHED:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=0):
            yield folder
    except Timeout:
        raise InputError(f"Another evaluation is writing {out}. Choose another --out.") from None
    shutil.rmtree(folder)


def run_task(
    kind: type[Task[Options, Result]],
    options: Options,
    call: Call,
    out: str | Path,
    results: str | Path | None = None,
) -> Result:
    """Write the results into ``out``, for their owner alone. ``results`` is for ``Task.citing``.

    What is returned keeps the warnings and small counts that the files leave out.
    """
    with claiming(out := Path(out), partial(_require_destination, kind)):
        task, cohort = open_task(kind, options, call)
        if results is not None:
            task.citing(Path(results))
        with _checkpoints(out) if kind.resumable else nullcontext() as checkpoints:
            with simulate_consortium(cohort, job_count(call.jobs), checkpoints) as simulation:
                result = task.simulate(simulation, call.progress)
            destination = new_folder(out, private=True)
            with nullcontext(out) if kind.resumable else destination as folder:
                if not kind.is_handed_on:
                    sites, federation = list(simulation.sites.values()), simulation.federation
                    task.at_site(folder, sites, result, task.last_address(federation))
                    write_atomically(folder / "excluded.tsv", cohort.excluded_table(), private=True)
                task.write(folder, task.for_readers(result, cohort.minimum_group))
    return result
