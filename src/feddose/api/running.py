"""Any task on one machine: read the study, simulate its consortium, and write the results."""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from filelock import FileLock, Timeout

from feddose.api.opening import check_seed
from feddose.cohort.columns import selected
from feddose.cohort.holding import Cohort, read_cohort
from feddose.cohort.questions import require_adjustable
from feddose.cohort.setup import Agreement
from feddose.compute import check_device, job_count, one_thread_each
from feddose.errors import InputError
from feddose.federation.simulation import simulate_consortium
from feddose.files import claiming, new_folder, require_free, require_writable, write_atomically
from feddose.progress import Progress, silent
from feddose.study.load import load_study
from feddose.study.records import Atlas
from feddose.study.spec.settings import Settings
from feddose.study.spec.study_file import parse_table, read_study_file
from feddose.study.tables.participants import Need
from feddose.study.tables.selection import without_names
from feddose.tasks.task import Options, Result, Scope, Task
from feddose.training.private.budget import NO_CHOICE, guarantee_of

_UNFINISHED = "feddose-checkpoints"


@dataclass(frozen=True)
class Call:
    """What every command is given, beside its task's own options."""

    study: str | Path
    seed: int = 0
    #: ``KEY=VALUE`` strings, as for ``--set``.
    overrides: Sequence[str] = ()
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
