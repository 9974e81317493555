"""The task ``validate``: a finished model, scored unchanged on other people.

The model stays with the lead until the run, and the plan holds its digest.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from feddose.analyses.scoring import (
    require_listed_groups,
    rounds_of_methods,
    summary_of_results,
    write_predictions,
    write_results,
)
from feddose.analyses.task import Home, Mandate, Needs, Resolved, Task
from feddose.analyses.validate.options import ValidateOptions
from feddose.cohort.disclosure import as_printed, require_both_classes
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.outcome import Scale
from feddose.cohort.setup import COVARIATES, Agreement, Setup
from feddose.cohort.splits import Split
from feddose.cohort.variables import with_groups_spelled_out
from feddose.core.compute import versions
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.message import arrays_in, require
from feddose.core.progress import Progress
from feddose.core.wording import Caution, Line
from feddose.federation.coordinator import Federation
from feddose.federation.describe import DESCRIBING, Describe, describe_sites
from feddose.federation.request import Allowed, Done, Request, RequestTypes
from feddose.federation.simulation import Simulation
from feddose.federation.state import Memory
from feddose.learning.catalogue import find_method, scorer_of
from feddose.learning.method import Account, Inputs, finite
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
from feddose.learning.trained import FOLLOWING, Model, frozen_agreement, read_model
from feddose.study.cells import column_key
from feddose.study.spec.settings import Settings

#: In place of a fold's name, in the table of predictions.
FOLD = "all"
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


def model_digest(model: Model) -> str:
    """Hash all that a model holds, however it was stored or sent."""
    digest = hashlib.sha256()
    # Plans hold digests in which the set-up is named "frame".
    arrays = arrays_in({"frame": model.setup, "weights": model.weights})
    for place, array in sorted(arrays, key=lambda item: repr(item[0])):
        digest.update(repr((place, array.shape)).encode() + array.astype("<f8").tobytes())
    setup, weights = model.setup, model.weights
    digest.update(repr((model.method, setup.modules, weights.slope, weights.offset)).encode())
    if setup.outcome != Scale():
        digest.update(repr((setup.outcome, model.facts.get(FOLLOWING))).encode())
    return digest.hexdigest()


class ScoreFrozen(Request[Done]):
    """The site keeps the logits of all its people. It checks the model against its plan's."""

    reply_type = Done
    tells = "nothing: the scores stay here"
    summed = False
    model: Model

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.model.check(replace(allowed, sites=self.model.setup.sites), self.at.method)

    def answer(self, site: SiteData, memory: Memory) -> Done:
        method = scorer_of(self.at.method, site.agreement)
        logits = finite(method.logits(self.model, site.people, site.device))
        gaps = self.model.corrected_gaps(logits, site.people.truth)
        memory.keep({"logit": logits, "corrected_gap": gaps})
        return Done()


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


def _account(model: Model, agreement: Agreement) -> Account:
    """Say what the scoring read. The model's card has its training."""
    if model.method == CONFOUNDS:
        return find_method(CONFOUNDS)(agreement).account(Inputs.of(model))
    windows, linear = scorer_of(model.method, agreement).reads_windows, model.weights.edge_filter
    whole_scan = agreement.settings.model.whole_scan if linear is None else linear[0].any()
    return Account(whole_scan=bool(whole_scan) or not windows, windows=windows)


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
    result = measured.result.model_copy(update={"account": _account(model, agreement)})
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
    if overlap := model.trained_at(sites):
        warnings.append(
            f"{overlap} A model keeps no list of people, so make sure that none of these trained "
            "it: their scores would be far too good."
        )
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


class ModelToValidate(ValidateOptions):
    """The options, with what a site must know of a model that it gets only when asked to score."""

    method: str
    digest: str


class Validate(Task[ModelToValidate, Results]):
    name = "validate"

    @classmethod
    def resolve(cls, options: ValidateOptions, asked: Settings) -> Resolved[ModelToValidate]:
        saved = read_model(folder := Path(options.model).resolve())
        digest = model_digest(saved.model)
        resolved = ModelToValidate(model=folder, method=saved.model.method, digest=digest)
        return Resolved(resolved, frozen_agreement(saved.agreement, asked), {"model": digest})

    def check(self) -> None:
        """Nothing is trained, so a pooled control's model will do in a consortium too."""
        if self.scope.planned:
            find_method(self.options.method)
            require_listed_groups(self.settings)
        if len(self.scope.planned) > 1:
            raise InputError("validate takes its settings from its model. Give it its own plan.")

    def needs(self) -> Needs:
        return Needs(windows=scorer_of(self.options.method, self.agreement).reads_windows)

    @property
    def _split(self) -> Split:
        """Hold out everybody."""
        return Split(seed=self.scope.seed, held_out_sites=tuple(sorted(self.scope.sites)))

    def mandate(self) -> Mandate:
        method, splits = self.options.method, [self._split]
        outcome = self.agreement.outcome
        scoring: RequestTypes = [ScoreFrozen, *tallies(outcome), AskCharacteristics]
        baseline = {SITE_MEAN: tallies(outcome)} if scoring_of(outcome).has_site_mean else {}
        return Mandate(
            purpose="measure how well a finished model scores these people",
            requests={DESCRIBING: [Describe], method: scoring, **baseline},
            allowed=self.scope.allowing(splits, are_all_splits=lambda asked: list(asked) == splits),
            also_check=self._require_approved_model,
            rounds=rounds_of_methods([method], self.agreement, 1),
            methods=(method,),
            details={"Model to validate": self.options.digest},
        )

    def _require_approved_model(self, request: Request[Any]) -> None:
        if isinstance(request, ScoreFrozen):
            require(model_digest(request.model) == self.options.digest, "model", "method")

    def _model(self) -> Model:
        model = read_model(folder := self.scope.path_of(self.options.model)).model
        if model_digest(model) != self.options.digest:
            raise InputError(
                f"{folder} is no longer the model that the sites approved. Put that "
                "one back, or propose a new plan."
            )
        return model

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
        if home:
            write_predictions(folder, result, home, [self.options.method], [(FOLD, self._split)])
        write_results(folder, result)

    @staticmethod
    def summary(result: Results, out: Path) -> Iterator[Line]:
        return summary_of_results(result)
