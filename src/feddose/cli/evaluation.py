"""The commands ``demo``, ``simulate`` and ``evaluate``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feddose.cli.console import (
    AdjustOption,
    DeltaOption,
    DeviceOption,
    EpsilonOption,
    JobsOption,
    OnlyOption,
    OutcomeOption,
    SeedOption,
    SetOption,
    StudyArgument,
    SubgroupOption,
    note,
    progress_bars,
    say,
    say_table,
)
from feddose.core.errors import InputError

if TYPE_CHECKING:
    from feddose.learning.scoring.results import Estimate, Results

_COLUMNS = {
    "accuracy": ("Accuracy", ".1%", True),
    "auc": ("AUC", ".3f", True),
    "within_site_auc": ("Within-site\nAUC", ".3f", False),
    "site_accuracy": ("Site\naccuracy", ".1%", False),
}
_COLUMNS_OF_A_NUMBER = {
    "within_site_r": ("Within-site r", ".3f", True),
    "r": ("r", ".3f", False),
    "r_squared": ("R²", ".3f", False),
    "mean_absolute_error": ("Mean absolute\nerror", "unit", False),
    "site_mean_absolute_error": ("With site's\nintercept", "unit", False),
}


def _cell(estimate: "Estimate | None", style: str, with_interval: bool) -> str:
    from feddose.report.page import number

    if estimate is None or not with_interval or estimate.low is None:
        return number(estimate.value if estimate else None, style)
    to = " to " if estimate.low < 0 else "-"
    return f"{estimate.value:{style}} ({estimate.low:{style}}{to}{estimate.high:{style}})"


def print_results(results: "Results", out: Path) -> None:
    from feddose.core.wording import counted
    from feddose.report.leak import guarantee_in_words
    from feddose.report.page import p_value, taking_part
    from feddose.report.shown import shown_metrics

    plan = results.protocol
    split = f"{plan.folds} folds" if plan.protocol == "kfold" else "whole sites held out"
    split = "scored by a saved model" if results.validation else split
    people = max(each.people for each in (results.confounds, *results.methods.values()))
    sites = counted(len(taking_part(results.sites) or results.sites), "site")
    say(f"{results.study}: {people} people at {sites}, {split}")
    columns = _COLUMNS_OF_A_NUMBER if results.outcome.is_number else _COLUMNS
    columns = {key: columns[key] for key in shown_metrics(results, columns)}
    first = next(iter(columns), None)
    methods = results.methods | ({"site-mean": results.site_mean} if results.site_mean else {})
    say_table(
        ["Method", *(title for title, _, _ in columns.values()), "Leak"],
        (
            [
                name,
                *(
                    _cell(result.metrics[key], style, wide or key == first)
                    for key, (_, style, wide) in columns.items()
                ),
                f"{result.leakage.membership_auc:.2f}" if result.leakage else "n/a",
            ]
            for name, result in methods.items()
        ),
    )
    say("All metrics are on held-out people. Brackets hold 95% intervals.")
    if test := results.permutation_test:
        against = counted(test.permutations, "permutation")
        say(f"A ridge regression on network pairs, against {against}: p = {p_value(test.p_value)}")
    if not results.validation:
        say("Leak is the AUC with which a model's scores tell who trained it: 0.5 is chance.")
    if results.guarantee:
        say(f"Each fit was {guarantee_in_words(results.guarantee)}. These exact results are not.")
    if results.flow and results.flow.scans_left_out:
        say(f"Scans left out: {results.flow.scans_left_out}, listed in {out / 'excluded.tsv'}")
    for warning in results.warnings:
        note(f"Warning: {warning}")
    say(f"Report: {out / 'report.html'}")


def demo(
    out: Annotated[
        Path | None, typer.Option(help="A new folder.", show_default="feddose-demo")
    ] = None,
) -> None:
    """Simulate a small synthetic study, evaluate it, and print the result."""
    from feddose.analyses.evaluate import demo as library

    out = out or library.free_demo_folder()
    with progress_bars() as progress:
        results = library.demo(out, progress=progress)
    print_results(results, out / "results")


def _scenario_entry(assignment: str) -> tuple[str, object]:
    from feddose.study.spec.study_file import parse_toml

    key, equals, value = assignment.partition("=")
    if not equals or key.strip() in ("folder", "progress"):
        raise InputError(f"--set {assignment} is not a scenario's KEY=VALUE, such as effect=0.3.")
    try:
        return key.strip(), parse_toml(f"value = {value}")["value"]
    except InputError:
        return key.strip(), value.split(",") if "," in value else value


def simulate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
    outcome: OutcomeOption = None,
    seed: SeedOption = 0,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change the scenario, as in sites=6. May repeat."
        ),
    ] = None,
) -> None:
    """Write a synthetic multi-site study with a known effect."""
    from feddose.study import simulate as library

    scenario = {"seed": seed, "outcome": outcome} | dict(map(_scenario_entry, assignments or ()))
    with progress_bars() as progress:
        study = library.simulate(folder, progress=progress, **scenario)
    say(f"Synthetic study: {study}")


def evaluate(
    study: StudyArgument,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="A new folder, or an interrupted run's, to resume it."),
    ],
    outcome: OutcomeOption = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A method to evaluate. May repeat.", show_default="feddose"
        ),
    ] = None,
    protocol: Annotated[
        str, typer.Option(help="kfold, stratified by site and class, or leave-one-site-out.")
    ] = "kfold",
    folds: Annotated[int, typer.Option(help="The number of folds, from 2 to 100.")] = 5,
    repeats: Annotated[
        int, typer.Option(help="Repeats with other folds, up to 100. The metrics pool them.")
    ] = 1,
    seed: SeedOption = 0,
    hold_out_by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Hold out sites in groups, by a column that has one value at each site.",
        ),
    ] = None,
    only: OnlyOption = None,
    adjust_for: AdjustOption = None,
    subgroup: SubgroupOption = None,
    permutations: Annotated[
        int | None,
        typer.Option(metavar="N", help="Test against chance, with up to 10,000 permutations."),
    ] = None,
    learning_curve: Annotated[
        bool,
        typer.Option("--learning-curve", help="Also train on a quarter and a half of the people."),
    ] = False,
    epsilon: EpsilonOption = None,
    delta: DeltaOption = None,
    overrides: SetOption = None,
    device: DeviceOption = "cpu",
    jobs: JobsOption = None,
) -> None:
    """Cross-validate one or more methods on a study."""
    from feddose.analyses.evaluate import call as library

    with progress_bars() as progress:
        results = library.evaluate(
            study,
            out,
            outcome=outcome,
            methods=method or ("feddose",),
            protocol=protocol,
            folds=folds,
            repeats=repeats,
            seed=seed,
            hold_out_by=hold_out_by,
            only=only or (),
            adjust_for=adjust_for or (),
            subgroups=subgroup or (),
            permutations=permutations,
            learning_curve=learning_curve,
            epsilon=epsilon,
            delta=delta,
            overrides=overrides or (),
            device=device,
            jobs=jobs,
            progress=progress,
        )
    print_results(results, out)


def register(app: typer.Typer) -> None:
    for command in (demo, simulate, evaluate):
        app.command()(command)
