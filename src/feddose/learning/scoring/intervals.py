"""What chance gives: when a study is too small or too bad to be true, and how wide an interval is.

Resamples hold the models fixed. But in cross-validation a chance likeness of two people counts
twice, once as each is scored by a model of the other, so without a signal the AUC's variance is
twice the resamples'. A few people who rank well by luck also leave the resamples too little to
vary. Both matter near chance, so the widening fades as the metric leaves chance behind.
A frozen model was fitted to none of the people whom it scores, and its intervals stay as they are.
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import ndtri

from feddose.cohort.outcome import BINARY, Outcome
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array
from feddose.core.wording import counted, quote
from feddose.federation.describe import Description
from feddose.learning.scoring.results import Estimate, MethodResult
from feddose.study.load import LEAST_PEOPLE
from feddose.study.spec.settings import Groups

#: With fewer in a class a study is refused, and under ``_ROUGH_CLASS`` it gets a warning.
LEAST_CLASS = 5
_ROUGH_CLASS = 20
#: In standard errors from chance: the widening is whole up to the first, and gone at the second.
_FADING = (4.0, 8.0)
_WIDEST = 3.0
#: Far worse than chance is an AUC under 0.4 or an r under -0.2, which chance gives this seldom.
_REVERSED, _SELDOM = -0.2, 0.025


def require_judgeable(people: float, cases: float | None) -> None:
    """``cases`` is ``None`` for a number."""
    if cases is None and people < LEAST_PEOPLE:
        raise TooFewPeopleError(
            f"The study is too small to judge: it has {counted(round(people), 'person', 'people')} "
            f"to score, and needs {LEAST_PEOPLE}. Add people, or lower [privacy] minimum_group."
        )
    if cases is not None and min(people - cases, cases) < LEAST_CLASS:
        raise TooFewPeopleError(
            f"The study is too small to judge: it has {Groups().counted(people - cases, cases)} "
            f"to score, and needs {LEAST_CLASS} of each. With fewer, noise often gives a high AUC. "
            "Add people."
        )


def smallness_warnings(people: float, cases: float | None, groups: Groups) -> list[str]:
    if not 0 < (people / 2 if cases is None else min(people - cases, cases)) < _ROUGH_CLASS:
        return []
    whom = f"{people} people" if cases is None else groups.counted(people - cases, cases)
    return [
        f"With {whom}, chance alone often gives a high or a low {'r' if cases is None else 'AUC'}. "
        "Judge by the intervals, not by the estimates."
    ]


def null_variance(controls: float, cases: float) -> float:
    """Of the AUC of scores that have nothing to do with the labels (Mann and Whitney)."""
    return (controls + cases + 1) / (12 * controls * cases) if controls and cases else 0.0


def chance_variance(people: float, cases: float | None) -> float:
    """``null_variance`` or, without ``cases``, that of a number's r."""
    return 1 / max(people - 1, 1) if cases is None else null_variance(people - cases, cases)


def reversal_warnings(
    orderings: Mapping[str | None, tuple[float, float]], outcome: Outcome = BINARY
) -> list[str]:
    """From each site's AUC or r, and the variance that chance gives it. The key ``None`` is the
    whole study."""
    sites, chance = max(len(orderings.keys() - {None}), 1), outcome.chance
    low = {
        site: value
        for site, (value, variance) in orderings.items()
        if value - chance < _REVERSED * (1 - chance)
        and variance
        and value - chance < ndtri(_SELDOM / (1 if site is None else sites)) * np.sqrt(variance)
    }
    if not low:
        return []
    where = [f"{value:.3f} at {quote(site)}" for site, value in low.items() if site is not None]
    measured = f"{low[None]:.3f}" if None in low else ", ".join(where)
    return [
        f"The model is far worse than chance here, with an {outcome.title} of "
        f"{measured}. A model that fails to carry over usually scores about {chance:g}, so this "
        f"points to a mistake. Check that {not_reversed(outcome)}, here or in training, and that "
        "each scan is its person's."
    ]


def not_reversed(outcome: Outcome) -> str:
    if outcome.is_number:
        return "the outcome's scale is not reversed"
    return "case and control are not swapped under [diagnosis]"


def scored_reversals(
    result: MethodResult, sites: Mapping[str, Description], outcome: Outcome, *, refitted: bool
) -> list[str]:
    """``reversal_warnings`` of a frozen model, or of the sites of a cross-validation."""
    found: dict[str | None, tuple[float, float]] = {}
    # Within sites, as their shares of cases can differ in any way from those in training.
    whole = result.metrics[f"within_site_{outcome.metric}"] or result.metrics[outcome.metric]
    if whole and not refitted:
        found[None] = whole.value, chance_variance(result.people, result.cases)
    for site, row in result.by_site.items():
        own, cases = getattr(row, outcome.metric), None if outcome.is_number else sites[site].cases
        if own and (cases or outcome.is_number):
            found[site] = own.value, (1 + refitted) * chance_variance(row.people, cases)
    return reversal_warnings(found, outcome)


def widening(series: Array, variance: float, *, refitted: bool, chance: float = 0.5) -> float:
    """The factor for a method's intervals, from its AUC or r with resamples, and the variance that
    chance gives it."""
    draws = series[1:][np.isfinite(series[1:])]
    if not (refitted and variance and len(draws)):
        return 1.0
    error = np.sqrt(variance)
    whole = np.sqrt(2) * max(error / max(draws.std(), 1e-9), 1)
    return float(np.interp(abs(series[0] - chance) / error, _FADING, [min(whole, _WIDEST), 1]))


def widened(
    found: Estimate | None, factor: float, limits: tuple[float, float] = (0, 1)
) -> Estimate | None:
    if found is None or found.low is None or found.high is None or factor == 1:
        return found
    ends = found.value + factor * (np.array([found.low, found.high]) - found.value)
    low, high = ends.clip(*limits).tolist()
    return Estimate(value=found.value, low=low, high=high)
