"""The command ``export``."""

from pathlib import Path
from typing import Annotated

import typer

from feddose.cli.console import (
    DeviceOption,
    JobsOption,
    OnlyOption,
    RefusedEpsilonOption,
    SeedOption,
    SetOption,
    StudyArgument,
    note,
    progress_bars,
    say,
)


def export(
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    measure: Annotated[
        str | None,
        typer.Option(help="correlation (Fisher's z) or logarithm.", show_default="correlation"),
    ] = None,
    harmonise: Annotated[
        bool, typer.Option("--harmonise", "--harmonize", help="Remove site effects by ComBat.")
    ] = False,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Keep its effect, or say none. May repeat.",
            show_default="diagnosis, age, sex",
        ),
    ] = None,
    fit_on: Annotated[
        str | None, typer.Option(help="everybody or controls.", show_default="everybody")
    ] = None,
    join: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Apply an earlier export's harmonisation.")
    ] = None,
    exact: Annotated[
        bool,
        typer.Option(
            "--exact", help="Save the harmonisation for later sites. It can tell who took part."
        ),
    ] = False,
    only: OnlyOption = None,
    seed: SeedOption = 0,
    epsilon: RefusedEpsilonOption = None,
    overrides: SetOption = None,
    device: DeviceOption = "cpu",
    jobs: JobsOption = None,
) -> None:
    """Write each person's edges and network measures, for R, MATLAB or Python."""
    from feddose.analyses.export import call as library
    from feddose.core.wording import counted

    with progress_bars() as progress:
        done = library.export(
            study,
            out,
            measure=measure,
            harmonise=harmonise or None,
            keep=[] if keep == ["none"] else keep or None,
            fit_on=fit_on,
            join=join,
            exact=exact,
            only=only or (),
            seed=seed,
            epsilon=epsilon,
            overrides=overrides or (),
            device=device,
            jobs=jobs,
            progress=progress,
        )
    regions, networks = len(done.networks), counted(len(done.network_names), "network")
    people = counted(done.people or 0, "person", "people")
    say(f"{people}, {counted(regions * (regions - 1) // 2, 'edge')} and {networks}.")
    if shared := done.harmonisation:
        kept = ", ".join(shared.design.formula.names) or "no covariate"
        sites = counted(len(shared.sites), "site")
        say(f"Harmonised by ComBat, fitted on {shared.fit_on} at {sites}, keeping {kept}.")
        say("Do not cross-validate a predictor on these values: harmonising first leaks.")
    for warning in done.warnings:
        note(f"Warning: {warning}")
    say(f"Files: {out}\nHow to read them: {out / 'README.md'}")


def register(app: typer.Typer) -> None:
    app.command()(export)
