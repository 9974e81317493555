"""A method's metrics, its comparisons and its table of predictions, for either kind of outcome."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feddose.cohort.disclosure import enough
from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Binary, Continuous, Outcome
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Count, Split, design_effect, family_products
from feddose.cohort.variables import confound
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Message
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Quantities, RequestTypes
from feddose.federation.simulation import Site
from feddose.federation.state import Address, Memory
from feddose.learning.scoring.base import Scoring
from feddose.learning.scoring.diagnosis import DiagnosisScoring
from feddose.learning.scoring.number import NumberScoring
from feddose.learning.scoring.results import (
    SITE_MEAN,
    Comparison,
    Dependence,
    Estimate,
    FitRecord,
    MethodResult,
    estimate,
)
from feddose.learning.scoring.tally import Scored, TallyRequest, held_out_logits
from feddose.study.cells import column_key

_SCORINGS: dict[type[Outcome], Scoring] = {Binary: DiagnosisScoring(), Continuous: NumberScoring()}
#: Scores are set against these in every study, and against any other that it adjusts for.
_USUAL_CONFOUNDS = ("mean_fd", "age", "sex")


def scoring_of(outcome: Outcome) -> Scoring:
    return _SCORINGS[type(outcome)]


def _confounds(agreement: Agreement) -> list[str]:
    usual, asked = [*map(column_key, _USUAL_CONFOUNDS)], agreement.settings.analysis.adjust_for
    return [*_USUAL_CONFOUNDS, *(name for name in asked if column_key(name) not in usual)]


class DependenceSums(Message):
    #: (columns x 3): the people, their degrees of freedom, and Spearman's rho times those.
    correlations: Array
    #: (columns x 2 x 2): the controls in its lower and upper half, and those called cases.
    halves: Array
    #: (2 x columns x 1 x 1): the ``family_products`` of each person's part of that rho.
    products: Array
    further_scanners: Count

    def by_column(self, agreement: Agreement, minimum: int) -> dict[str, Dependence]:
        """Estimate the dependence on each column that enough people have."""
        dependence = {}
        rows = zip(_confounds(agreement), self.correlations, self.halves, strict=True)
        for at, (name, (people, df, total), (controls, called)) in enumerate(rows):
            if df and enough(people, minimum):
                rho = float(np.clip(total / df, -0.9999, 0.9999))
                precision = np.sqrt(df / design_effect(self.products[:, at]))
                low, high = np.tanh(np.arctanh(rho) + np.array([-1.96, 1.96]) / precision)
                rates = tuple(called / controls) if enough(controls, minimum).all() else None
                dependence[name] = Dependence(
                    people=round(people),
                    rho=Estimate(value=rho, low=low, high=high),
                    false_positives=rates,
                )
        return dependence


class AskDependence(TallyRequest[DependenceSums]):
    """How held-out scores follow the confounds, among people of one scanner and true value."""

    reply_type = DependenceSums
    tells = "how the scores go with head motion, age and sex, and the number of scanners"

    def quantities(self, agreement: Agreement) -> Quantities:
        columns = len(_confounds(agreement))
        return {
            "correlations": Quantity((columns, 3)),
            "halves": Quantity((columns, 2, 2)),
            "products": Quantity((2, columns, 1, 1)),
            "further_scanners": counts(),
        }

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> DependenceSums:
        people, scoring = site.people, scoring_of(site.agreement.outcome)
        names, scanners = _confounds(site.agreement), people.by_scanner()
        correlations, halves = np.zeros((len(names), 3)), np.zeros((len(names), 2, 2))
        influences = np.zeros((len(names), 1, len(people)))
        for at, name in enumerate(names):
            values = people.covariate(name) if name in _USUAL_CONFOUNDS else confound(people, name)
            for column in (np.where(on, values, np.nan) for on in scanners):
                halves[at] += scoring.halves(scored, column)
                for pairs in scoring.rank_pairs(scored, column):
                    terms = pairs.terms()
                    correlations[at] += len(terms), pairs.df, terms.sum()
                    influences[at, 0, pairs.members] = terms - terms.mean()
        return DependenceSums(
            correlations=correlations,
            halves=halves,
            products=family_products(people, influences),
            further_scanners=people.further_scanners,
        )


def tallies(outcome: Outcome) -> RequestTypes:
    """List what ``tally_metrics`` asks of the sites."""
    return [*scoring_of(outcome).requests, AskDependence]


@dataclass(frozen=True)
class MethodMetrics:
    """A method's result, with each metric followed by its resamples for comparisons."""

    result: MethodResult
    series: dict[str, Array]
    #: The sites whose people are in the metrics.
    sites: tuple[str, ...] = ()


def blank_result(fits: Sequence[FitRecord], outcome: Outcome) -> MethodResult:
    """Return the result of a method that scored nobody."""
    return MethodResult(
        people=0,
        metrics=dict.fromkeys(scoring_of(outcome).metrics),
        by_repeat=(),
        by_site={},
        by_sex={},
        by_age={},
        roc=(),
        calibration=(),
        bytes_sent_per_site={},
        fits=tuple(fits),
    )


def _mean_bytes(fits: Sequence[FitRecord]) -> dict[str, int]:
    """Average what each site sent over the fits in which it sent anything."""
    sites = sorted({site for fit in fits for site, size in fit.bytes_sent.items() if size})
    sent = {
        site: [fit.bytes_sent[site] for fit in fits if fit.bytes_sent.get(site)] for site in sites
    }
    return {site: sum(sizes) // len(sizes) for site, sizes in sent.items()}


def tally_metrics(
    coordinator: Coordinator,
    splits: tuple[Split, ...],
    fits: Sequence[FitRecord],
    is_global: bool,
    *,
    refitted: bool = True,
    brief: bool = False,
) -> MethodMetrics:
    """Measure a method from four sums, and the rows of those sites that agree to state theirs.

    ``is_global`` says whether it has a model for all sites, and ``refitted`` whether its models
    were fitted on parts of these people. ``brief`` asks for the metrics alone.
    """
    agreement, blank = coordinator.agreement, blank_result(fits, coordinator.agreement.outcome)
    try:
        fields, series = scoring_of(agreement.outcome).measure(
            coordinator, splits, is_global=is_global, refitted=refitted, brief=brief
        )
    except TooFewPeopleError:
        return MethodMetrics(blank, {})
    if not brief and coordinator.address.method != SITE_MEAN:
        sums = coordinator.sum(AskDependence(splits=splits))
        fields["dependence"] = sums.by_column(agreement, coordinator.minimum_group)
        fields["further_scanners"] = sums.further_scanners
        fields["bytes_sent_per_site"] = _mean_bytes(fits)
    return MethodMetrics(MethodResult(**dict(blank) | fields), series, coordinator.contributors)


def compare(
    method: str, against: str, measured: Mapping[str, MethodMetrics], outcome: Outcome
) -> list[Comparison]:
    """Compare two methods on paired resamples, if they scored the same sites."""
    first, second = measured[method], measured[against]
    if first.sites != second.sites:
        return []
    comparisons = []
    for metric in scoring_of(outcome).compared:
        if metric not in first.series or metric not in second.series:
            continue
        # Rounding error must not break ties, which count towards both tails. An error may be tiny.
        gaps = first.series[metric] - second.series[metric]
        size = abs(np.nan_to_num(first.series[metric][0])) or 1
        digits = max(9, 6 - math.floor(math.log10(size)))
        gaps = (gaps[0] + first.result.widening * (gaps - gaps[0])).round(digits)
        if difference := estimate(gaps):
            draws = gaps[1:][np.isfinite(gaps[1:])]
            tail = min((draws <= 0).sum(), (draws >= 0).sum())
            p_value = min(1.0, 2 * (1 + tail) / (1 + len(draws)))
            names = {"method": method, "against": against, "metric": metric}
            comparisons.append(Comparison(**names, difference=difference, p_value=p_value))
    return comparisons


def _site_predictions(
    site: Site, at: Address, splits: Sequence[tuple[str, Split]]
) -> Iterator[tuple[Any, ...]]:
    people, scoring = site.data.people, scoring_of(site.data.agreement.outcome)
    logits = held_out_logits(site.data, Memory(site.store, at), [split for _, split in splits])
    predicted = scoring.outcome.expected(logits)
    for fold, split in splits:
        for row in np.flatnonzero(split.held_out(people)):
            name = people.members[row].participant.participant_id
            place = name, site.data.name, at.method, split.repeat, fold
            values = predicted[:, split.repeat, row].tolist()
            yield scoring.prediction(place, people.truth[row].item(), *values)


def predictions_of(
    sites: Collection[Site],
    at: Address,
    methods: Sequence[str],
    splits: Sequence[tuple[str, Split]],
) -> list[tuple[Any, ...]]:
    """Return the rows of ``predictions.tsv``. ``at`` names the run, and a split has its name."""
    addresses = [at.model_copy(update={"method": method}) for method in methods]
    return [
        row
        for address in addresses
        for site in sites
        for row in _site_predictions(site, address, splits)
    ]
