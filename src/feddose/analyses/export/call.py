"""``feddose export``."""

from collections.abc import Sequence
from pathlib import Path

from feddose.analyses.export.task import Export, Exported
from feddose.analyses.running import Call, options_of, question_overrides, run_task
from feddose.core.progress import Progress, silent
from feddose.learning.private.budget import budget_overrides


def export(
    study: str | Path,
    out: str | Path,
    *,
    measure: str | None = None,
    harmonise: bool | None = None,
    keep: Sequence[str] | None = None,
    fit_on: str | None = None,
    join: str | Path | None = None,
    exact: bool = False,
    seed: int = 0,
    only: Sequence[str] = (),
    epsilon: float | None = None,
    overrides: Sequence[str] = (),
    device: str = "cpu",
    jobs: int | None = None,
    progress: Progress = silent,
) -> Exported:
    """Write each person's edges and network measures into the new folder ``out``.

    ``measure`` is ``"correlation"`` (Fisher's z) or ``"logarithm"``. ``harmonise`` removes site
    effects by ComBat, which keeps the effects of the columns in ``keep`` and is fitted on
    ``"everybody"`` or on ``"controls"``. ``join`` names an earlier export's harmonisation to apply
    instead. What is ``None`` follows ``[tasks.export]`` in the study file. ``epsilon`` is refused.
    Only with ``exact`` is the harmonisation saved for later sites: it can tell who took part.

    The result has the number of ``people``, the ``network_names`` and the ``warnings``.
    """
    overrides = [
        *overrides,
        *question_overrides(only=only),
        *budget_overrides(epsilon, None, exact),
    ]
    call = Call(study, seed, overrides, device, jobs, progress)
    options = options_of(
        Export,
        call,
        measure=measure,
        harmonise=harmonise,
        keep=None if keep is None else [keep] if isinstance(keep, str) else list(keep),
        fit_on=fit_on,
        join=None if join is None else str(Path(join).absolute()),
    )
    return run_task(Export, options, call, out)
