"""The commands ``train``, ``predict`` and ``explain``."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from feddose.cli.console import (
    AdjustOption,
    DeltaOption,
    DeviceOption,
    EpsilonOption,
    ExactOption,
    JobsOption,
    OnlyOption,
    OutcomeOption,
    SeedOption,
    SetOption,
    StudyArgument,
    note,
    noting_warnings,
    progress_bars,
    say,
    say_table,
)

_SHOWN_PAIRS = 8


def train(
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="A new folder.")],
    outcome: OutcomeOption = None,
    method: Annotated[str, typer.Option(metavar="NAME", help="The method to train.")] = "feddose",
    seed: SeedOption = 0,
    only: OnlyOption = None,
    adjust_for: AdjustOption = None,
    epsilon: EpsilonOption = None,
    delta: DeltaOption = None,
    exact: ExactOption = False,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="An evaluation's results.json, whose metrics go on the model card. It must be of "
            "the same method, settings, sites, head counts and atlas size.",
        ),
    ] = None,
    overrides: SetOption = None,
    device: DeviceOption = "cpu",
    jobs: JobsOption = None,
) -> None:
    """Train one model on all of a study, and save it with its card. Give --epsilon or --exact."""
    from feddose.analyses.train import call as library
    from feddose.learning.trained import read_model
    from feddose.report.card import CARD
    from feddose.report.leak import sharing_in_words

    with progress_bars() as progress, noting_warnings():
        library.train(
            study,
            out,
            outcome=outcome,
            method=method,
            seed=seed,
            only=only or (),
            adjust_for=adjust_for or (),
            epsilon=epsilon,
            delta=delta,
            exact=exact,
            results=results,
            overrides=overrides or (),
            device=device,
            jobs=jobs,
            progress=progress,
        )
    say(sharing_in_words(read_model(out).agreement.guarantee))
    say(f"Model: {out}")
    say(f"Model card: {out / CARD}")


def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model's folder.")],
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
    from feddose.analyses.predict import call as library

    loaded = library.load_model(model, device=device)
    with progress_bars() as progress:
        predictions = library.predict(
            loaded, inputs, out, tr=tr, kind=kind, shares=shares, jobs=jobs, progress=progress
        )
    for warning in predictions.warnings:
        note(f"Warning: {warning}")
    if out is None:
        # The console would turn the tabs into spaces.
        print(predictions.table(), end="")
    else:
        say(f"Predictions: {out}")


def explain(
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    outcome: OutcomeOption = None,
    permutations: Annotated[
        int, typer.Option(metavar="N", help="The resamples behind the p-values, up to 100,000.")
    ] = 1000,
    seed: SeedOption = 0,
    only: OnlyOption = None,
    adjust_for: AdjustOption = None,
    overrides: SetOption = None,
    device: DeviceOption = "cpu",
    jobs: JobsOption = None,
) -> None:
    """Find the brain networks that go with the diagnosis, or with a number, and test them."""
    from feddose.analyses.explain import call as library
    from feddose.report.page import REPORT, measure_words, number, p_value, scope_words

    with progress_bars() as progress:
        found = library.explain(
            study,
            out,
            outcome=outcome,
            permutations=permutations,
            only=only or (),
            adjust_for=adjust_for or (),
            seed=seed,
            overrides=overrides or (),
            device=device,
            jobs=jobs,
            progress=progress,
        )
    pairs = found.network_pairs
    what = f"go with {column}" if (column := found.settings.outcome.column) else "differ"
    say(f"{found.study}: {len(found.significant)} of {len(pairs)} network pairs {what}")
    say_table(
        ["Network pair", "Measure", "Effect", "Stability", "p", "Scope"],
        (
            [
                f"{each.network_a} - {each.network_b}",
                measure_words(each.measure),
                number(each.effect, "+.2f"),
                number(each.stability, ".0%"),
                p_value(each.p_value),
                scope_words(each.scope),
            ]
            for each in pairs[:_SHOWN_PAIRS]
        ),
    )
    groups = found.settings.reporting.groups
    effect = f"for one SD more of {column}" if column else f"{groups.cases} minus {groups.controls}"
    say(f"An effect is {effect}, in standard deviations. The p-values are corrected.")
    for warning in found.warnings:
        note(f"Warning: {warning}")
    say(f"Report: {out / REPORT}")


def register(app: typer.Typer) -> None:
    for command in (train, predict, explain):
        app.command()(command)
