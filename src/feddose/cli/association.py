"""The command ``associate``."""

from pathlib import Path
from typing import Annotated, Literal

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
    say_table,
)


def associate(
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    formula: Annotated[
        str | None, typer.Option(metavar="TERMS", help='Such as "diagnosis*sex + age + mean_fd".')
    ] = None,
    measure: Annotated[
        Literal["correlation", "logarithm"] | None,
        typer.Option(help="Fisher's z, or the matrix logarithm.", show_default="correlation"),
    ] = None,
    permutations: Annotated[
        int | None,
        typer.Option(metavar="N", help="Resamples, for the pairs' p-values.", show_default="1000"),
    ] = None,
    seed: SeedOption = 0,
    only: OnlyOption = None,
    epsilon: RefusedEpsilonOption = None,
    overrides: SetOption = None,
    device: DeviceOption = "cpu",
    jobs: JobsOption = None,
) -> None:
    """Fit a linear model to every edge and network pair, with an intercept for each site."""
    from feddose.analyses.associate import call as library
    from feddose.core.wording import counted
    from feddose.report.page import REPORT

    with progress_bars() as progress:
        found = library.associate(
            study,
            out,
            formula=formula,
            measure=measure,
            permutations=permutations,
            seed=seed,
            only=only or (),
            epsilon=epsilon,
            overrides=overrides or (),
            device=device,
            jobs=jobs,
            progress=progress,
        )
    whom = f"{counted(found.people, 'person', 'people')} at {counted(len(found.sites), 'site')}"
    say(f"{found.study}: {whom}, and {found.left_out:,} left out for a missing value")
    say_table(
        ["Term", "Network pairs (corrected p <= 0.05)", "Edges (q <= 0.05)", "Edges (Holm)"],
        (
            [
                each.term,
                *(
                    "withheld" if each.withheld else f"{n:,}"
                    for n in (found.pairs_found(each.term), each.edges_by_q, each.edges_by_holm)
                ),
            ]
            for each in found.terms
        ),
    )
    for warning in found.warnings:
        note(f"Warning: {warning}")
    say(f"Report: {out / REPORT}")


def register(app: typer.Typer) -> None:
    app.command()(associate)
