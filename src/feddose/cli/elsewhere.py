"""The commands ``validate`` and ``adapt``, which take a model to another study."""

from pathlib import Path
from typing import Annotated

import typer

from feddose.cli.console import (
    DeviceOption,
    JobsOption,
    OnlyOption,
    SeedOption,
    SetOption,
    StudyArgument,
    SubgroupOption,
    note,
    progress_bars,
    say,
    say_table,
)
from feddose.cli.evaluation import print_results

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model's folder.")]
RenamedOption = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="This study's name for the model's number.")
]


def validate(
    model: ModelArgument,
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    outcome: RenamedOption = None,
    only: OnlyOption = None,
    subgroup: SubgroupOption = None,
    seed: SeedOption = 0,
    overrides: SetOption = None,
    device: DeviceOption = "cpu",
    jobs: JobsOption = None,
) -> None:
    """Score a saved model, unchanged, on another study."""
    from feddose.analyses.validate import call as library

    with progress_bars() as progress:
        results = library.validate(
            model,
            study,
            out,
            outcome=outcome,
            only=only or (),
            subgroups=subgroup or (),
            seed=seed,
            overrides=overrides or (),
            device=device,
            jobs=jobs,
            progress=progress,
        )
    print_results(results, out)


def adapt(
    model: ModelArgument,
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="NEW_MODEL", help="A new folder.")],
    outcome: RenamedOption = None,
    prevalence: Annotated[
        float | None,
        typer.Option(metavar="P", help="The study's share of cases, in place of its diagnoses."),
    ] = None,
    allow_reversal: Annotated[
        bool,
        typer.Option("--allow-reversal", help="Adapt even a model that is far worse than chance."),
    ] = False,
    exact: Annotated[
        bool,
        typer.Option(
            "--exact", help="Refit the weights too. They can then tell who these people are."
        ),
    ] = False,
    seed: SeedOption = 0,
    overrides: SetOption = None,
    device: DeviceOption = "cpu",
    jobs: JobsOption = None,
) -> None:
    """Fit a saved model to a new site, from labelled people or from a prevalence."""
    from feddose.analyses.adapt import call as library
    from feddose.report.card import CARD
    from feddose.report.page import number, with_interval

    with progress_bars() as progress:
        done = library.adapt(
            model,
            study,
            out,
            outcome=outcome,
            prevalence=prevalence,
            allow_reversal=allow_reversal,
            exact=exact,
            seed=seed,
            overrides=overrides or (),
            device=device,
            jobs=jobs,
            progress=progress,
        )
    whom = f"a known {done.outcome}" if done.outcome else f"{done.prevalence:.0%} cases"
    say(f"{done.study}: {done.people} people, {whom}. Model {done.step}.")
    if done.trials:
        error, style = ("mean absolute error", "unit") if done.outcome else ("Brier score", ".3f")
        say_table(
            ["Step", error[0].upper() + error[1:], "Gain", "r" if done.outcome else "AUC"],
            (
                [
                    step,
                    number(t.error, style),
                    with_interval(t.gain, f"+{style}"),
                    f"{t.ordering:.3f}",
                ]
                for step, t in done.trials.items()
            ),
        )
        say(f"These are cross-validated. A lower {error} is better.")
    else:
        say("People keep their order. Without diagnoses, no gain could be measured.")
    for warning in done.warnings:
        note(f"Warning: {warning}")
    how = (
        "the model is as sensitive as their data"
        if done.step == "refitted"
        else "no weight was refitted"
    )
    say(f"No privacy guarantee covers these people: {how}.")
    say(f"Model: {out}\nModel card: {out / CARD}")


def register(app: typer.Typer) -> None:
    for command in (validate, adapt):
        app.command()(command)
