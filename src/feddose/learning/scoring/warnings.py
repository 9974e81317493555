"""The warnings of an evaluation or a validation: what else than a good model explains a metric."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtri

from feddose.cohort.outcome import Outcome
from feddose.cohort.setup import Agreement
from feddose.core.wording import quote
from feddose.federation.describe import Description
from feddose.learning.method import Account
from feddose.learning.scoring.metrics import scoring_of
from feddose.learning.scoring.results import (
    CONFOUNDS,
    Comparison,
    Dependence,
    Estimate,
    MethodResult,
)
from feddose.study.cells import column_key

#: Far worse than chance is an AUC under 0.4 or an r under -0.2, which chance gives this seldom.
_REVERSED, _SELDOM = -0.2, 0.025
#: A rank correlation with head motion of this size is worth a warning.
_STRONG_RHO = 0.2
_ADJUST = "To see what is left, use --adjust-for mean_fd (in a plan, analysis.adjust_for)."
_SELECT = (
    "To see what is left without head motion, keep those who lie still, as with --only "
    "'mean_fd<0.2' (in a plan, analysis.only)."
)


def site_warnings(sites: Mapping[str, Description], dropped: Mapping[str, str]) -> list[str]:
    """Name the sites that are in no result. ``dropped`` gives the reason for each that failed."""
    warnings = [f"Site {site} {reason}, and was dropped." for site, reason in dropped.items()]
    if small := [name for name, site in sites.items() if site.people is None]:
        warnings.append(
            f"Under their minimum group size, and so in no result and no model: {', '.join(small)}."
        )
    return warnings


def smallness_warnings(result: MethodResult, agreement: Agreement) -> list[str]:
    outcome, groups = agreement.outcome, agreement.settings.reporting.groups
    if not (whom := scoring_of(outcome).if_small(result.people, result.cases or 0, groups)):
        return []
    return [
        f"With {whom}, chance alone often gives a high or a low {outcome.title}. "
        "Judge by the intervals, not by the estimates."
    ]


def confound_warnings(
    comparisons: Sequence[Comparison], outcome: Outcome, control: Account | None
) -> list[str]:
    """Warn of each method that is not clearly better than the confounds ``control``."""
    if control and not control.columns:
        return []
    title, named = outcome.title, f" ({control.named_columns})" if control else ""
    advice = f" Judge the imaging by the within-site {title}."
    return [
        f"The confounds alone{named} {'do better than' if gap.high < 0 else 'may do as well as'} "
        f"{each.method}: its {title} less theirs is {gap.value:+.3f} ({gap.low:+.3f} to "
        f"{gap.high:+.3f}).{advice if control and {'site', 'scanner'} & {*control.columns} else ''}"
        for each in comparisons
        if each.against == CONFOUNDS
        and each.metric == outcome.metric
        and (gap := each.difference).low is not None
        and gap.high is not None
        and gap.low <= 0
    ]


def motion_warnings(
    method: str, dependence: Mapping[str, Dependence], outcome: Outcome, *, adjustable: bool
) -> list[str]:
    """Warn if the scores clearly follow head motion, with the remedy that the user has."""
    if (motion := dependence.get("mean_fd")) is None:
        return []
    rho, scoring = motion.rho, scoring_of(outcome)
    sign, nearer_end = (-1, rho.high or 0) if rho.value < 0 else (1, rho.low or 0)
    is_clear = sign * rho.value >= _STRONG_RHO and sign * nearer_end > _STRONG_RHO / 2
    if not (is_clear and sign in scoring.motion_signs):
        return []
    return [
        f"The scores of {method} {'fall' if sign < 0 else 'rise'} with head motion among people of "
        f"the same site and {scoring.stratum_words} (rank correlation {rho.value:+.2f}). "
        + (_ADJUST if adjustable else _SELECT)
    ]


def method_warnings(
    method: str, result: MethodResult, agreement: Agreement, *, adjustable: bool
) -> list[str]:
    """Say what else than the outcome a method's scores follow."""
    adjusted = map(column_key, agreement.settings.analysis.adjust_for)
    adjustable &= column_key("mean_fd") not in adjusted
    return [
        *scoring_of(agreement.outcome).warnings(method, result, agreement.settings),
        *motion_warnings(method, result.dependence, agreement.outcome, adjustable=adjustable),
    ]


def reversal_warnings(
    orderings: Mapping[str | None, tuple[float, float]], outcome: Outcome
) -> list[str]:
    """Warn of a model that is far worse than chance, as one with swapped labels is.

    ``orderings`` holds each site's AUC or r, and the variance that chance gives it. The key
    ``None`` is the whole study.
    """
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
        f"points to a mistake. Check that {scoring_of(outcome).not_reversed_words}, here or in "
        "training, and that each scan is its person's."
    ]


def _with_variance(ordering: Estimate, of_strangers: float) -> tuple[float, float]:
    """Relatives vary more by chance than strangers would, which the interval shows."""
    width = (ordering.high or 0) - (ordering.low or 0)
    return ordering.value, max(of_strangers, (width / 2 / ndtri(_SELDOM)) ** 2)


def scored_reversals(
    result: MethodResult, sites: Mapping[str, Description], outcome: Outcome, *, refitted: bool
) -> list[str]:
    """Return the ``reversal_warnings`` of a frozen model, or of a cross-validation's sites."""
    orderings: dict[str | None, tuple[float, float]] = {}
    chance_variance = scoring_of(outcome).chance_variance
    # Within sites, as their shares of cases can differ in any way from those in training.
    whole = result.metrics[f"within_site_{outcome.metric}"] or result.metrics[outcome.metric]
    if whole and not refitted:
        orderings[None] = _with_variance(whole, chance_variance(result.people, result.cases or 0))
    for site, row in result.by_site.items():
        ordering = getattr(row, outcome.metric)
        if ordering and (variance := chance_variance(row.people, sites[site].cases or 0)):
            orderings[site] = _with_variance(ordering, (1 + refitted) * variance)
    return reversal_warnings(orderings, outcome)
