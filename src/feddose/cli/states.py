"""The command ``states``."""

from pathlib import Path
from typing import Annotated

import typer

from feddose.cli.console import (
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


def states(
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    count: Annotated[
        int | None,
        typer.Option("--states", metavar="K", help="From 2 to 20.", show_default="best of 2 to 8"),
    ] = None,
    formula: Annotated[
        str | None,
        typer.Option(
            metavar="TERMS", help="What to test.", show_default="diagnosis + age + sex + mean_fd"
        ),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Use the states that another run saved.")
    ] = None,
    permutations: Annotated[
        int | None,
        typer.Option(metavar="N", help="Resamples, for corrected p-values.", show_default="1000"),
    ] = None,
    seed: SeedOption = 0,
    only: OnlyOption = None,
    epsilon: RefusedEpsilonOption = None,
    overrides: SetOption = None,
    jobs: JobsOption = None,
) -> None:
    """Find brain states, test the time in each, and compare the windows with stationary noise."""
    from feddose.analyses.states import call as library
    from feddose.core.wording import counted
    from feddose.report.page import REPORT, number, p_value

    with progress_bars() as progress:
        found = library.states(
            study,
            out,
            states=count,
            formula=formula,
            against=against,
            permutations=permutations,
            seed=seed,
            only=only or (),
            epsilon=epsilon,
            overrides=overrides or (),
            jobs=jobs,
            progress=progress,
        )
    whom = f"{counted(found.people, 'person', 'people')} at {counted(len(found.sites), 'site')}"
    say(f"{found.study}: {len(found.states)} states in {whom}, and {found.too_short:,} too short")
    if noise := found.surrogates:
        say(f"{noise.verdict}: {noise.excess}, and without spikes {noise.without_spikes}.")
        if noise.excess.found:
            say("An excess does not show that the brain changes state. Head motion gives one too.")
    say_table(
        [
            "State",
            "Occupancy",
            "Like the saved state (r)" if found.against else "Between halves (r)",
        ],
        (
            [str(at), f"{own.occupancy:.1%}", number(own.repeatability, ".2f")]
            for at, own in enumerate(found.states, 1)
        ),
    )
    for row in found.tests.significant:
        estimate = f"{number(row.estimate, '+.3g')}, corrected p = {p_value(row.p_corrected)}"
        say(f"{row.term}: {row.measure} of state {row.state}, {estimate}")
    if found.tests.rows and not found.tests.significant:
        say(f"No occupancy or dwell time goes significantly with {found.tests.formula}.")
    for warning in found.warnings:
        note(f"Warning: {warning}")
    say(f"Report: {out / REPORT}")


def register(app: typer.Typer) -> None:
    app.command()(states)
