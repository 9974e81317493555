"""What the tasks that fit or score a model share: their methods' demands, and their results."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from feddose.analyses.task import OTHER_ROUNDS, Home, Needs
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.core.files import format_table, write_atomically, write_json
from feddose.core.wording import Line, TextTable, counted
from feddose.learning.catalogue import find_method
from feddose.learning.scoring.metrics import predictions_of, scoring_of
from feddose.learning.scoring.results import SITE_MEAN, Estimate, Results, leading
from feddose.study.spec.settings import Settings


def needs_of_methods(methods: Sequence[str], agreement: Agreement) -> Needs:
    """A method that cannot keep the settings refuses them here, as it is made."""
    made = [find_method(name)(agreement) for name in methods]
    return Needs(windows=any(method.reads_windows for method in made))


def rounds_of_methods(methods: Sequence[str], agreement: Agreement, fits: int) -> int:
    """Count about how many requests a site answers when each method is fitted ``fits`` times."""
    each = (find_method(name)(agreement).expected_rounds(1) for name in methods)
    return sum(OTHER_ROUNDS + fits * rounds for rounds in each)


def notices_of_methods(methods: Sequence[str]) -> list[str]:
    """Tell a site's officer of each method in which the lead sees one site's numbers."""
    return [
        f"In {method.name} the lead sees each site apart: "
        + ("all its sums." if method.alone else "its update of every round.")
        for method in map(find_method, methods)
        if method.alone or method.apart()
    ]


def require_federated(methods: Sequence[str]) -> None:
    for method in map(find_method, methods):
        if method.pooled:
            raise InputError(
                f"{method.name} needs everyone's data in one place, which a consortium does "
                "not have. Run it in a simulation, with feddose evaluate."
            )


def require_listed_groups(settings: Settings) -> None:
    for groups in settings.reporting.subgroups:
        if not groups.names():
            raise InputError(
                "sites approve each cut, so a plan lists the groups. Write subgroups = "
                f'[{{column = "{groups.column}", values = ["A", "B"]}}], or cuts = [85, 115].'
            )


def write_predictions(
    folder: Path,
    results: Results,
    home: Home,
    methods: Sequence[str],
    splits: Sequence[tuple[str, Split]],
) -> None:
    """Write each held-out person's score, by each method in each of the named ``splits``."""
    rows = predictions_of(home.sites, home.at, methods, splits)
    header = scoring_of(results.outcome).prediction_columns
    write_atomically(folder / "predictions.tsv", format_table(header, rows), private=True)


def write_results(folder: Path, results: Results) -> None:
    from feddose.report.evaluation import write_evaluation_report

    write_evaluation_report(folder, results)
    write_json(folder / "results.json", results, private=True)


def _cell(estimate: Estimate | None, style: str, with_interval: bool) -> str:
    from feddose.report.page import number, settled

    if estimate is None or not with_interval or estimate.low is None:
        return number(estimate.value if estimate else None, style)
    style, to = settled(style, estimate), " to " if estimate.low < 0 else "-"
    return f"{estimate.value:{style}} ({estimate.low:{style}}{to}{estimate.high:{style}})"


def summary_of_results(results: Results) -> Iterator[Line]:
    """Yield the lines and the table that ``evaluate`` and ``validate`` print."""
    from feddose.cohort.setup import guarantee_in_words
    from feddose.report.headline import headline
    from feddose.report.page import p_value, taking_part
    from feddose.report.shown import shown_metrics

    plan = results.protocol
    split = f"{plan.folds} folds" if plan.protocol == "kfold" else "whole sites held out"
    split = "scored by a saved model" if results.validation else split
    people = max(each.people for each in (results.confounds, *results.methods.values()))
    sites = counted(len(taking_part(results.sites) or results.sites), "site")
    yield f"{results.study}: {people} people at {sites}, {split}"
    yield from headline(results, leading(results.methods))
    printed = scoring_of(results.outcome).printed
    columns = {key: printed[key] for key in shown_metrics(results, printed)}
    first = next(iter(columns), None)
    methods = results.methods | ({SITE_MEAN: results.site_mean} if results.site_mean else {})
    yield TextTable(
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
    yield "All metrics are on held-out people. Brackets hold 95% intervals."
    if test := results.permutation_test:
        against = counted(test.permutations, "permutation")
        yield (
            f"A ridge regression on network pairs, against {against}: p = {p_value(test.p_value)}"
        )
    if not results.validation:
        yield "Leak is the AUC with which a model's scores tell who trained it: 0.5 is chance."
    if results.guarantee and results.validation:
        yield f"The whole folder is {guarantee_in_words(results.guarantee)}."
    elif results.guarantee:
        yield (
            f"Each fit was {guarantee_in_words(results.guarantee)}. These exact results are not."
        )
