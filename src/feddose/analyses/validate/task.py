"""The task ``validate``: a finished model, scored unchanged on other people."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from feddose.analyses.scoring import (
    rounds_of_methods,
    summary_of_results,
    write_results,
)
from feddose.analyses.task import Home, Mandate
from feddose.analyses.validate.frozen import (
    FrozenTask,
    ModelToValidate,
    ScoreFrozen,
    account_of,
    model_digest,
    overlap_warnings,
)
from feddose.analyses.validate.private import PrivateValidate
from feddose.cohort.disclosure import as_printed, require_both_classes
from feddose.cohort.holding import Cohort
from feddose.cohort.outcome import Scale
from feddose.cohort.setup import COVARIATES, Setup
from feddose.cohort.splits import Split
from feddose.cohort.variables import with_groups_spelled_out
from feddose.core.compute import versions
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.progress import Progress
from feddose.core.wording import Caution, Line
from feddose.federation.coordinator import Federation
from feddose.federation.describe import DESCRIBING, Describe, describe_sites
from feddose.federation.request import RequestTypes
from feddose.federation.simulation import Simulation
from feddose.learning.catalogue import find_method
from feddose.learning.misfits import misfits, unlike_warnings
from feddose.learning.scoring.characteristics import NAMES, AskCharacteristics, described, flow_of
from feddose.learning.scoring.metrics import (
    blank_result,
    compare,
    scoring_of,
    tallies,
    tally_metrics,
)
from feddose.learning.scoring.results import (
    CONFOUNDS,
    SITE_MEAN,
    Characteristic,
    MethodResult,
    Protocol,
    Results,
    Validation,
)
from feddose.learning.scoring.warnings import (
    method_warnings,
    scored_reversals,
    site_warnings,
    smallness_warnings,
)
from feddose.learning.setup import outcome_scale
from feddose.learning.trained import Model
from feddose.study.cells import column_key
from feddose.study.spec.settings import Settings

#: For each characteristic: its name in words, its format, and the least gap worth a warning.
_SHIFTS = {
    "age": ("The mean age", "{:.1f} years", 2.0),
    "sex": ("The share of females", "{:.0%}", 0.2),
    "mean_fd": ("The mean head motion", "{:.2f} mm", 0.05),
    "tr": ("The mean TR", "{:.2f} s", 0.25),
}
#: A gap must also reach this many of the training people's standard deviations.
_LEAST_SHIFT = 0.5
_LEAST_SHARE_GAP = 0.1
#: A number's means or deviations that are so many deviations apart are not in one unit.
_OTHER_UNIT = 1000


def _training_people(setup: Setup) -> dict[str, Characteristic]:
    """Describe the training people, as far as a set-up does. A private model's does not."""
    places = {name: COVARIATES.index(name) for name in NAMES}
    return {
        name: Characteristic(
            people=setup.people,
            mean=setup.covariate_mean[at],
            deviation=1 / setup.covariate_scale[at] if setup.covariate_scale[at] else 0,
        )
        for name, at in places.items()
        if setup.covariate_mean[at] or setup.covariate_scale[at]
    }


def _differences(
    trained: Validation,
    new: Mapping[str, Mapping[str, Characteristic]],
    result: MethodResult,
    settings: Settings,
) -> Iterator[str]:
    """Warn of each way in which the new people clearly differ from the training people."""
    column = settings.outcome.column
    for name, (title, style, least) in _SHIFTS.items():
        before, now = trained.characteristics.get(name), new.get(name, {}).get("all")
        if before and now:
            gap = abs(now.mean - before.mean)
            if gap >= max(least, _LEAST_SHIFT * before.deviation):
                here, there = style.format(now.mean), style.format(before.mean)
                yield f"{title} is {here} here, and was {there} in training."
    if unknown := [
        name
        for name in NAMES
        if (name not in new or name not in trained.characteristics)
        and column_key(name) != column_key(column or "")
    ]:
        yield f"Not compared, as this study or the model has no record of it: {', '.join(unknown)}."
    before, now = trained.outcome, result.outcome
    if before and now and abs(now.mean - before.mean) >= _LEAST_SHIFT * before.deviation:
        yield (
            f"The mean of {column} is {as_printed(now.mean):.12g} here, and was "
            f"{as_printed(before.mean):.12g} in training. Check that its unit is the same. "
            "Predictions shrink to the training mean, so the errors may be large even where r "
            "holds. feddose adapt moves them."
        )
    share = (result.cases or 0) / result.people
    if trained.case_share is not None and abs(share - trained.case_share) >= _LEAST_SHARE_GAP:
        yield (
            f"The share of {settings.reporting.groups.cases} is {share:.0%} here, and was "
            f"{trained.case_share:.0%} in training, so the probabilities and the accuracy may not "
            "carry over. feddose adapt recalibrates them."
        )


def _require_same_unit(trained: Scale, here: Scale, settings: Settings) -> None:
    """Refuse a number that is plainly not the one that the model predicts."""
    reach = max(abs(trained.mean - here.mean), trained.deviation, here.deviation)
    if reach > _OTHER_UNIT * min(trained.deviation, here.deviation):
        now, before = (f"{as_printed(s.mean):.12g} (SD {s.deviation:.3g})" for s in (here, trained))
        raise InputError(
            f"The mean of {settings.outcome.column} is {now} here, and was {before} in training. "
            "Give it in the unit, and from the zero, that the model was trained with."
        )


def run_validation(
    federation: Federation, model: Model, split: Split, *, study: str, command: str = ""
) -> Results:
    """Score a frozen model at every site, and measure it. ``split`` holds out every site."""
    agreement, setup, outcome = federation.agreement, model.setup, federation.agreement.outcome
    sites = describe_sites(federation, split.seed)
    federation.coordinator(model.method, split).collect(ScoreFrozen(model=model), federation.sites)
    coordinator = federation.coordinator(model.method, Split(seed=split.seed))
    with suppress(TooFewPeopleError):  # That is refused below.
        _require_same_unit(setup.outcome, outcome_scale(coordinator), agreement.settings)
    measured = tally_metrics(coordinator, (split,), (), is_global=True, refitted=False)
    if not measured.result.people:
        raise InputError(
            "No site has its minimum of people, or their outcome is constant. Add people, or lower "
            "[privacy] minimum_group."
        )
    result = measured.result.model_copy(update={"account": account_of(model, agreement)})
    scoring = scoring_of(outcome)
    scoring.require_judgeable(result.people, result.cases or 0)
    require_both_classes(result.people, result.cases or 0, federation.minimum_group)
    people, site_mean, comparisons = described(coordinator), None, []
    if scoring.has_site_mean:
        asking = federation.coordinator(SITE_MEAN, Split(seed=split.seed))
        baseline = tally_metrics(asking, (split,), (), is_global=True, refitted=False)
        both = {model.method: measured, SITE_MEAN: baseline}
        site_mean, comparisons = baseline.result, compare(model.method, SITE_MEAN, both, outcome)
    trained = Validation(
        model=model_digest(model),
        people=setup.people,
        **scoring.trained_on(setup),
        sites=setup.sites,
        characteristics=_training_people(setup),
    )
    warnings = scored_reversals(result, sites, outcome, refitted=False)
    warnings += overlap_warnings(model, sites)
    warnings += _differences(trained, people, result, agreement.settings)
    warnings += site_warnings(sites, federation.dropped)
    warnings += smallness_warnings(result, agreement)
    warnings += method_warnings(model.method, result, agreement, adjustable=False)
    return Results(
        study=study,
        protocol=Protocol(methods=(model.method,), seed=split.seed),
        settings=agreement.settings,
        regions=agreement.regions,
        sites=sites,
        methods={model.method: result},
        confounds=blank_result((), outcome),
        site_mean=site_mean,
        comparisons=tuple(comparisons),
        warnings=tuple(warnings),
        dropped_sites=dict(federation.dropped),
        versions=versions(),
        command=command,
        characteristics=people,
        validation=trained,
    )


class Validate(FrozenTask):
    private_form = PrivateValidate

    def mandate(self) -> Mandate:
        method, splits = self.options.method, [self._split]
        outcome = self.agreement.outcome
        scoring: RequestTypes = [ScoreFrozen, *tallies(outcome), AskCharacteristics]
        baseline = {SITE_MEAN: tallies(outcome)} if scoring_of(outcome).has_site_mean else {}
        return self._mandate(
            requests={DESCRIBING: [Describe], method: scoring, **baseline},
            allowed=self.scope.allowing(splits, are_all_splits=lambda asked: list(asked) == splits),
            rounds=rounds_of_methods([method], self.agreement, 1),
        )

    def run(self, federation: Federation, progress: Progress) -> Results:
        split, study, command = self._split, self.scope.study, self.scope.command
        return run_validation(federation, self._model(), split, study=study, command=command)

    def preview(self, federation: Federation, progress: Progress) -> None:
        """The replies have the same form whichever model scored, and a site has none yet."""
        fit = federation.coordinator(CONFOUNDS, Split(seed=self.scope.seed))
        model = find_method(CONFOUNDS)(self.agreement).fit(fit)
        run_validation(federation, model, self._split, study=self.scope.study)

    def prepare(self, cohort: Cohort) -> tuple[ModelToValidate, Cohort]:
        scoring_of(cohort.agreement.outcome).require_scorable(cohort)
        return self.options, with_groups_spelled_out(cohort)

    def simulate(self, simulation: Simulation, progress: Progress) -> Results:
        results = self.run(simulation.federation, progress)
        results = results.model_copy(update={"flow": flow_of(simulation.cohort)})
        setup, people = self._model().setup, simulation.cohort.people
        unlike = [
            person.participant.participant_id
            for at, person in enumerate(people.members)
            if misfits(setup, people.take(slice(at, at + 1)))
        ]
        general = (
            "Some scans are unlike the training scans. The note of feddose predict says which."
        )
        warnings = (Caution(text, general) for text in unlike_warnings(unlike, "feddose predict's"))
        return results.with_warnings(*warnings, *simulation.cohort.warnings)

    def write(self, folder: Path, result: Results, home: Home | None) -> None:
        self._write_predictions(folder, result, home)
        write_results(folder, result)

    @staticmethod
    def summary(result: Results, out: Path) -> Iterator[Line]:
        return summary_of_results(result)
