"""The commands ``predict`` and ``adapt``, which use a saved model at one site."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from feddose.cli.console import (
    DeviceOption,
    JobsOption,
    ModelArgument,
    SeedOption,
    SetOption,
    StudyArgument,
    note,
    noting_exclusions,
    progress_bars,
    say,
    say_table,
    typer_option,
)
from feddose.core.flags import RENAMED_OUTCOME


def predict(
    model: ModelArgument,
    inputs: Annotated[
        list[Path], typer.Argument(metavar="STUDY | SCAN...", help="A study file, or scans.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file.", show_default="print")
    ] = None,
    tr: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="The scans' repetition time, unless a header or sidecar gives it.",
        ),
    ] = None,
    kind: Annotated[
        Literal["series", "correlation", "fisher-z"] | None,
        typer.Option(help="What the files hold, where they do not show it."),
    ] = None,
    shares: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write each network pair's share of each score."),
    ] = None,
    device: DeviceOption = "cpu",
    jobs: JobsOption = None,
) -> None:
    """Give each person's probability of being a case, or predicted number. For research only."""
    from feddose.analyses.predict import scores

    loaded = scores.load_model(model, device=device)
    with progress_bars() as progress:
        predictions = scores.predict(
            loaded, inputs, out, tr=tr, kind=kind, shares=shares, jobs=jobs, progress=progress
        )
    for warning in predictions.warnings:
        note(f"Warning: {warning}")
    if out is None:
        # The console would turn the tabs into spaces.
        print(predictions.table(), end="")
    else:
        say(f"Predictions: {out}")


def adapt(
    model: ModelArgument,
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="NEW_MODEL", help="A new folder.")],
    outcome: Annotated[str | None, typer_option(RENAMED_OUTCOME, "outcome")] = None,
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
    from feddose.analyses.adapt import run
    from feddose.learning.trained import CARD
    from feddose.report.page import METRICS, number, with_interval

    with progress_bars() as progress, noting_exclusions() as left_out:
        done = run.adapt(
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
        title, style = METRICS[done.scoring.error_metric]
        rows = (
            [
                step,
                number(trial.error, style),
                with_interval(trial.gain, f"+{style}"),
                f"{trial.ordering:.3f}",
            ]
            for step, trial in done.trials.items()
        )
        say_table(["Step", title, "Gain", done.scoring.outcome.title], rows)
        say(f"These are cross-validated. A lower {done.scoring.error_words} is better.")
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
    say("\n".join([*left_out, f"Model: {out}", f"Model card: {out / CARD}"]))


def register(app: typer.Typer) -> None:
    for command in (predict, adapt):
        app.command()(command)
