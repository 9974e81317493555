"""A method's result in a few sentences, each with a baseline and a word on which is better.

The terminal, the report and the model card all open with these.
"""

from collections.abc import Iterator

from feddose.core.wording import counted, listed
from feddose.learning.scoring.results import CONFOUNDS, SITE_MEAN, Estimate, Results
from feddose.report.page import number, with_interval
from feddose.report.shown import has_several_sites

_ERROR, _SITE_ERROR = "mean_absolute_error", "site_mean_absolute_error"


def headline(results: Results, method: str) -> list[str]:
    """Return the sentences. The first is of the AUC or r that no scanner can raise."""
    if not results.methods[method].people:
        return [f"{method} gave no results: no site could score enough held-out people with it."]
    rest = _errors if results.outcome.is_number else _classification
    return [_ordering(results, method), *rest(results, method)]


def _side(estimate: Estimate, baseline: float) -> int:
    """Return 1 or -1 if the whole interval is above or below a baseline, and else 0."""
    if estimate.low is None or estimate.high is None:
        return 0
    return (estimate.low > baseline) - (estimate.high < baseline)


def _verdict(side: int, method: str, baseline: str) -> str:
    if not side:
        return "it is not clear which is better."
    return f"{method if side > 0 else baseline} is better."


def _difference(results: Results, method: str, against: str, metric: str) -> Estimate | None:
    compared = {(each.method, each.against, each.metric): each for each in results.comparisons}
    comparison = compared.get((method, against, metric))
    return comparison.difference if comparison else None


def _ordering(results: Results, method: str) -> str:
    result, outcome, settings = results.methods[method], results.outcome, results.settings
    places = ["sites"] * has_several_sites(results) + ["scanners"] * bool(result.further_scanners)
    where = f" within {listed(places)}" * bool(places)
    within, groups = result.metrics.get(f"within_site_{outcome.metric}"), settings.reporting.groups
    ordering = within if where else result.metrics.get(outcome.metric) or within
    if ordering is None:
        cause = f"no scanner has both {groups.cases} and {groups.controls}. Add both on one scanner"
        if results.epsilon_of_results is not None:
            cause = "it is lost in the noise"
        elif outcome.is_number:
            cause = "its predictions, or the true values, do not vary there"
        lacking = f"{outcome.title} for {settings.outcome.column or groups.case}{where}"
        return f"{method} has no {lacking}, and cannot be judged: {cause}."
    stated, side = with_interval(ordering, ".3f"), _side(ordering, outcome.chance)
    claim = f"The AUC of {method} for {groups.cases} against {groups.controls} is {stated}"
    if outcome.is_number:
        claim = f"{method} predicted {settings.outcome.column} with r = {stated}"
    how = ("not clearly better", "better", "worse")[side]
    return f"{claim}{where}, which is {how} than chance ({outcome.chance:g})."


def _control(results: Results) -> str:
    account = results.confounds.account
    if account and not account.columns:
        return "Predicting the training mean"
    return f"A regression on {account.named_columns if account else 'the confounds'} alone"


def _classification(results: Results, method: str) -> Iterator[str]:
    result, account = results.methods[method], results.confounds.account
    metric = "auc" if result.metrics.get("auc") else "within_site_auc"
    ours, theirs = result.metrics.get(metric), results.confounds.metrics.get(metric)
    difference = _difference(results, method, CONFOUNDS, metric)
    if ours and theirs and difference and (account is None or account.columns):
        where = "over everybody" if metric == "auc" else "among the same people"
        yield (
            f"{_control(results)} has an AUC of {with_interval(theirs, '.3f')} {where}, and "
            f"{method} {with_interval(ours, '.3f')}: "
            + _verdict(_side(difference, 0), method, "that regression, with no scan,")
        )
    if (accuracy := result.metrics.get("accuracy")) and result.cases:
        groups, share = results.settings.reporting.groups, result.cases / result.people
        guessed, guess = max((share, groups.case), (1 - share, groups.control))
        yield (
            f"{method} classified {accuracy.value:.1%} of "
            f"{counted(result.people, 'person', 'people')} correctly as {groups.case} or "
            f"{groups.control}, and always guessing {guess} gives {guessed:.1%}: "
            + _verdict(_side(accuracy, guessed), method, "guessing")
        )


def _errors(results: Results, method: str) -> Iterator[str]:
    """The baselines know each site's mean, so the method is given it too where it can be."""
    metrics, several = results.methods[method].metrics, has_several_sites(results)
    scans_alone, by_site = metrics.get(_ERROR), metrics.get(_SITE_ERROR)
    metric = _SITE_ERROR if by_site and (several or not scans_alone) else _ERROR
    if not (error := metrics.get(metric)):
        return
    stated = f"Its mean absolute error is {with_interval(error, 'unit')}"
    if metric == _SITE_ERROR and scans_alone:
        stated += f" with each site's intercept, and {number(scans_alone.value, 'unit')} without"
    whose = "each site's" if several else "the"
    baselines = {
        SITE_MEAN: (results.site_mean, f"Predicting {whose} mean", "the mean"),
        CONFOUNDS: (results.confounds, _control(results), "that baseline, with no scan,"),
    }
    verdicts = [
        f"{words} gives an error of {number(theirs.value, 'unit')}: "
        + _verdict(-_side(difference, 0), method, name)
        for against, (baseline, words, name) in baselines.items()
        if baseline
        and (theirs := baseline.metrics.get(metric))
        and (difference := _difference(results, method, against, metric))
    ]
    if not verdicts and (explained := metrics.get("r_squared")):
        verdicts.append(
            f"Its R² is {with_interval(explained, '.3f')}, where predicting the mean gives 0: "
            + _verdict(_side(explained, 0), method, "the mean")
        )
    yield " ".join([f"{stated}.", *verdicts])
