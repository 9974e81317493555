"""The coordinator's side of an evaluation, the same in simulation and in deployment."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from feddose.analyses.evaluate.chance import permutation_test
from feddose.cohort.disclosure import require_both_classes
from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Outcome
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.core.compute import versions
from feddose.core.errors import TooFewPeopleError
from feddose.core.progress import Progress, silent
from feddose.federation.coordinator import Federation
from feddose.federation.describe import Description, describe_sites
from feddose.federation.state import Memory
from feddose.learning.catalogue import find_method
from feddose.learning.method import Account, Inputs, Method
from feddose.learning.scoring.characteristics import described
from feddose.learning.scoring.dependence import motion_warnings
from feddose.learning.scoring.intervals import (
    require_judgeable,
    scored_reversals,
    smallness_warnings,
)
from feddose.learning.scoring.metrics import MethodMetrics, compare, tally_metrics
from feddose.learning.scoring.number_metrics import diagnosis_warnings
from feddose.learning.scoring.results import (
    Comparison,
    CurvePoint,
    FitRecord,
    MethodResult,
    Protocol,
    Results,
    SiteGain,
)
from feddose.learning.scoring.tally import SITE_MEAN, Scored, TallyRequest, stated
from feddose.learning.setup import AskTrainingCount
from feddose.learning.trained import Model, convergence_warnings
from feddose.study.cells import column_key

ALONE = "local"
#: Of the training people. The evaluation itself is the curve's last point.
QUARTERS = (1, 2)


class AskSiteGain(TallyRequest[SiteGain]):
    """The site's own row: the method's AUC or r there less that of the site alone, rounded."""

    reply_type = SiteGain
    tells = "how much it gains by joining"
    summed = False
    optional = True

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> SiteGain:
        # Both have the same resamples, so the difference is paired.
        alone = Scored.of(site, memory, self.splits, ALONE)
        if alone is None:
            return SiteGain(people=len(site.people))
        joined, apart = (each.stated_orderings(site.minimum_group) for each in (scored, alone))
        return SiteGain(
            people=len(site.people),
            joined=stated(joined[:1]),
            alone=stated(apart[:1]),
            gain=stated(joined - apart),
        )


def thinned(splits: Sequence[Split], quarters: int) -> tuple[Split, ...]:
    return tuple(split.model_copy(update={"quarters": quarters}) for split in splits)


def learning_curve(
    federation: Federation, method: str, splits: Sequence[Split]
) -> list[CurvePoint]:
    """The same held-out people, scored by models of part of each site's training people.

    A share that leaves nobody to train has no point.
    """
    points, chosen = [], find_method(method)(federation.agreement)
    for quarters in (*QUARTERS, 4):
        own = thinned(splits, quarters)
        try:
            sizes = [
                federation.coordinator(method, each).sum(AskTrainingCount()).people for each in own
            ]
            for split in own if quarters in QUARTERS else ():
                chosen.fit_and_score(federation.coordinator(method, split))
        except TooFewPeopleError:
            continue
        coordinator = federation.coordinator(method, Split(seed=splits[0].seed))
        metrics = tally_metrics(
            coordinator, own, (), chosen.has_global_model, brief=True
        ).result.metrics
        metric = federation.agreement.outcome.metric
        shown = {name: metrics[name] for name in (metric, f"within_site_{metric}")}
        points.append(CurvePoint(share=quarters / 4, training_people=np.mean(sizes), **shown))
    return points


CONFOUNDS = "confounds"

#: Fits a method, by name, on each named split, and leaves the held-out logits at the sites.
FitFolds = Callable[[Federation, str, Sequence[tuple[str, Split]]], Iterator[FitRecord]]


def leading(methods: Collection[str]) -> str:
    """The method that the others are compared with, and that a report is about."""
    return "feddose" if "feddose" in methods else next(iter(methods))


def fit_fold(
    federation: Federation, method: str, fold: str, split: Split
) -> tuple[FitRecord, Model | None]:
    started, rounds_before = time.perf_counter(), federation.rounds
    coordinator = federation.coordinator(method, split)
    try:
        model = find_method(method)(federation.agreement).fit_and_score(coordinator)
    except TooFewPeopleError:
        # Private fits keep no minimum group, so they can run where their exact control cannot.
        if method != CONFOUNDS or federation.agreement.guarantee is None:
            raise
        model = None
    record = FitRecord(
        fold=fold,
        repeat=split.repeat,
        seconds=round(time.perf_counter() - started, 3),
        rounds=federation.rounds - rounds_before,
        bytes_sent=dict(coordinator.bytes_sent),
        history=model.history if model else {},
        facts=model.facts if model else {},
        inputs=Inputs.of(model, split) if model else Inputs(),
    )
    return record, model


def with_account(result: MethodResult, method: Method) -> MethodResult:
    """There is none if a fold came from the checkpoint of a release that recorded no inputs."""
    known = [fit.inputs for fit in result.fits if fit.inputs]
    account = method.account(Inputs.of_any(known)) if len(known) == len(result.fits) else None
    return result.model_copy(update={"account": account})


def _in_turn(
    federation: Federation, method: str, splits: Sequence[tuple[str, Split]]
) -> Iterator[FitRecord]:
    return (fit_fold(federation, method, *each)[0] for each in splits)


def site_warnings(sites: Mapping[str, Description], dropped: Mapping[str, str]) -> list[str]:
    warnings = [f"Site {site} {reason}, and was dropped." for site, reason in dropped.items()]
    if small := [name for name, site in sites.items() if site.people is None]:
        warnings.append(
            f"Under their minimum group size, and so in no result and no model: {', '.join(small)}."
        )
    return warnings


def _confound_warnings(
    comparisons: Sequence[Comparison], outcome: Outcome, control: Account | None
) -> list[str]:
    if control and not control.columns:
        return []
    title, named = outcome.title, f" ({control.named_columns})" if control else ""
    advice = f" Judge the imaging by the within-site {title}."
    return [
        f"The confounds alone{named} may do as well as {each.method}: "
        f"its {title} less theirs is {each.difference.value:+.3f}, and the interval reaches "
        f"{each.difference.low:+.3f}.{advice if control and 'site' in control.columns else ''}"
        for each in comparisons
        if each.against == CONFOUNDS
        and each.metric == outcome.metric
        and each.difference.low is not None
        and each.difference.low <= 0
    ]


def method_warnings(
    method: str, result: MethodResult, agreement: Agreement, *, adjustable: bool
) -> list[str]:
    """What else than the outcome the scores follow."""
    adjusted = map(column_key, agreement.settings.analysis.adjust_for)
    adjustable &= column_key("mean_fd") not in adjusted
    return [
        *diagnosis_warnings(method, result, agreement.settings.outcome.column),
        *motion_warnings(method, result.dependence, agreement.outcome, adjustable=adjustable),
    ]


def _answers(
    federation: Federation, protocol: Protocol, sites: Mapping[str, Description], progress: Progress
) -> dict[str, object]:
    """The parts of the results that follow the metrics, for the leading method."""
    reporting, lead = federation.agreement.settings.reporting, leading(protocol.methods)
    whole = federation.coordinator(lead, Split(seed=protocol.seed))
    splits = tuple(split for _, split in protocol.splits(sites))
    found: dict[str, object] = {}
    if ALONE in protocol.methods and lead != ALONE:
        found["gains"] = whole.collect(AskSiteGain(splits=splits))
    if reporting.learning_curve:
        rounds = 2 * len(splits) * find_method(lead)(federation.agreement).expected_rounds(1)
        with federation.reporting(progress, "Fitting the learning curve", rounds):
            found["learning_curve"] = tuple(learning_curve(federation, lead, splits))
    if reporting.permutations:
        found["permutation_test"] = permutation_test(federation, lead, splits, progress)
    return found | {"characteristics": described(whole)}


def run_evaluation(
    federation: Federation,
    protocol: Protocol,
    *,
    study: str,
    command: str = "",
    progress: Progress = silent,
    fit: FitFolds = _in_turn,
) -> Results:
    """Fit every method on every split, then collect the sites' tallies."""
    agreement = federation.agreement
    sites = describe_sites(federation, protocol.seed, protocol.hold_out_by)
    splits = protocol.splits(sites)
    held_out, lead = tuple(split for _, split in splits), leading(protocol.methods)
    methods = {name: find_method(name)(agreement) for name in (*protocol.methods, CONFOUNDS)}
    measured: dict[str, MethodMetrics] = {}
    unconverged: list[str] = []
    for name, method in methods.items():
        fits, coming = [], fit(federation, name, splits)
        shown = progress if name in protocol.methods else silent
        for done in range(len(splits)):
            rounds = method.expected_rounds(len(sites))
            with federation.reporting(shown, f"Evaluating {name}", rounds, done, len(splits)):
                fits.append(next(coming))
        coordinator = federation.coordinator(name, Split(seed=protocol.seed))
        tallied = tally_metrics(coordinator, held_out, fits, method.has_global_model)
        measured[name] = replace(tallied, result=with_account(tallied.result, method))
        unconverged += convergence_warnings(name, *(each.facts for each in fits))

    everybody = max((each.result for each in measured.values()), key=lambda each: each.people)
    outcome = agreement.outcome
    classes = everybody.people, None if outcome.is_number else everybody.cases or 0
    require_judgeable(*classes)
    require_both_classes(everybody.people, everybody.cases or 0, federation.minimum_group)
    site_mean = None
    if outcome.is_number and protocol.protocol == "kfold":
        coordinator = federation.coordinator(SITE_MEAN, Split(seed=protocol.seed))
        site_mean = tally_metrics(coordinator, held_out, (), is_global=True)
    pairs = [(lead, other) for other in measured if other != lead]
    pairs += [(name, CONFOUNDS) for name in measured if name not in (lead, CONFOUNDS)]
    if site_mean:
        measured[SITE_MEAN] = site_mean
        pairs.append((lead, SITE_MEAN))
    comparisons = [each for first, second in pairs for each in compare(first, second, measured)]
    warnings = [
        *site_warnings(sites, federation.dropped),
        *scored_reversals(measured[lead].result, sites, outcome, refitted=True) * (len(sites) > 1),
        *_confound_warnings(comparisons, outcome, measured[CONFOUNDS].result.account),
        *smallness_warnings(*classes, agreement.settings.reporting.groups),
    ]
    if lead != CONFOUNDS:
        adjustable = all(method.adjusts for method in methods.values())
        warnings += method_warnings(lead, measured[lead].result, agreement, adjustable=adjustable)
    results = Results(
        study=study,
        protocol=protocol,
        settings=agreement.settings,
        regions=agreement.regions,
        sites=sites,
        methods={name: measured[name].result for name in protocol.methods},
        confounds=measured[CONFOUNDS].result,
        site_mean=site_mean.result if site_mean else None,
        comparisons=tuple(comparisons),
        warnings=(*warnings, *unconverged),
        dropped_sites=dict(federation.dropped),
        versions=versions(),
        command=command,
        guarantee=agreement.guarantee,
    )
    return results.model_copy(update=_answers(federation, protocol, sites, progress))
