"""The task ``evaluate``: cross-validation, by folds or by whole sites."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from feddose.analyses.evaluate.chance import BATCH, PERMUTING, SHUFFLED
from feddose.analyses.evaluate.checkpoints import Checkpoints
from feddose.analyses.evaluate.options import EvaluateOptions
from feddose.analyses.evaluate.run import (
    ALONE,
    QUARTERS,
    AskSiteGain,
    run_evaluation,
    run_private_evaluation,
    thinned,
)
from feddose.analyses.evaluate.simulated import evaluate_simulation
from feddose.analyses.scoring import (
    needs_of_methods,
    notices_of_methods,
    require_federated,
    require_listed_groups,
    rounds_of_methods,
    summary_of_results,
    write_predictions,
    write_results,
)
from feddose.analyses.task import OTHER_ROUNDS, Home, Mandate, Needs, Requests, Task
from feddose.cohort.holding import Cohort
from feddose.cohort.splits import Split
from feddose.cohort.variables import with_groups_spelled_out
from feddose.core.errors import InputError
from feddose.core.progress import Progress
from feddose.core.wording import Line, counted
from feddose.federation.coordinator import Federation
from feddose.federation.describe import DESCRIBING, Describe
from feddose.federation.private import fit_rho, guarantee_in
from feddose.federation.request import RequestTypes
from feddose.federation.simulation import Simulation
from feddose.learning.catalogue import find_method
from feddose.learning.private.budget import (
    cohort_warnings,
    fit_forecast,
    private_forms,
    require_private_forms,
    under_guarantee,
)
from feddose.learning.scoring.characteristics import AskCharacteristics
from feddose.learning.scoring.metrics import scoring_of, tallies
from feddose.learning.scoring.noisy import noise_in_auc
from feddose.learning.scoring.noisy_controls import CONFOUND_COLUMNS, CONTROL_REQUESTS
from feddose.learning.scoring.results import CONFOUNDS, SITE_MEAN, Protocol, Results, leading
from feddose.learning.setup import AskSpread, AskTrainingCount


class Evaluate(Task[EvaluateOptions, Results]):
    name = "evaluate"
    resumable = True

    @cached_property
    def protocol(self) -> Protocol:
        asked = Protocol.of(**dict(self.options), seed=self.scope.seed)
        methods = private_forms(asked.methods, private=bool(self.agreement.guarantee))
        return asked.model_copy(update={"methods": methods})

    @property
    def by_folds(self) -> bool:
        return self.protocol.protocol == "kfold"

    def check(self) -> None:
        guarantee = self.agreement.guarantee
        if guarantee:
            require_private_forms(self.settings, evaluating=True)
        self.needs()
        if not self.scope.planned:
            return
        require_federated(self._methods())
        require_listed_groups(self.settings)
        if guarantee and self.options.hold_out_by:
            raise InputError("hold_out_by has no private form. Use kfold or leave-one-site-out.")
        if guarantee and not self.by_folds and len(self.scope.sites) < 2:
            raise InputError("leave-one-site-out needs two sites. Use kfold.")

    def needs(self) -> Needs:
        return needs_of_methods(self._methods(), self.agreement)

    def mandate(self) -> Mandate:
        methods, sites, column = self._methods(), len(self.scope.sites), self.options.hold_out_by
        how = f"{self.protocol.folds} folds" if self.by_folds else "whole sites are held out"
        notices, guarantee = notices_of_methods(methods), self.agreement.guarantee
        if column:
            notices.append(
                f"This site's value in the column {column} leaves under the site's name, so that "
                "the lead can hold out the sites that share one."
            )
        return Mandate(
            purpose=f"measure by cross-validation how well a model {self.settings.aim}",
            requests=self._requests(),
            allowed=self.scope.allowing(
                has_split=self._has_split, are_all_splits=self._are_all_splits, group_column=column
            ),
            rounds=self._rounds(),
            rho=self.protocol.cost_in_fits(sites) * fit_rho(guarantee) if guarantee else None,
            methods=methods,
            fits=self._fits(),
            most_held_out=self._most_held_out(),
            # Each fit has a record, with its losses and the bytes that each site sent.
            result_numbers=len(methods) * self._fits() * (1000 + 30 * sites),
            details={"Cross-validation": f"{how}, {counted(self.protocol.repeats, 'repeat')}"},
            covariates=CONFOUND_COLUMNS if guarantee else (),
            forecast=self._forecast if guarantee else None,
            notices=notices,
        )

    def _forecast(self, head_count: int) -> str:
        guarantee = guarantee_in(self.agreement)
        parts = self.protocol.folds if self.by_folds else max(len(self.scope.sites), 2)
        forecast = fit_forecast(guarantee, head_count, 1 - 1 / parts)
        if self.agreement.outcome.is_number:
            return forecast
        noise = min(max(noise_in_auc(guarantee, head_count), 0.001), 0.5)
        return f"{forecast} Noise alone will leave its AUC uncertain by about {noise:.1g} each way."

    def _most_held_out(self) -> int:
        return 0 if self.by_folds else len(self.scope.sites) if self.options.hold_out_by else 1

    def _methods(self) -> tuple[str, ...]:
        """Name the methods that are fitted: those asked for and, if it is exact, the control."""
        control = () if self.agreement.guarantee else (CONFOUNDS,)
        return tuple(dict.fromkeys([*self.protocol.methods, *control]))

    def _requests(self) -> Requests:
        """List what a site may be asked, under each method's name."""
        requests, outcome = dict[str, RequestTypes](), self.agreement.outcome
        scoring = scoring_of(outcome)
        for name in self._methods():
            method = find_method(name)(self.agreement)
            noisy: RequestTypes = [scoring.noisy_request, *CONTROL_REQUESTS]
            tallying = noisy if self.agreement.guarantee else tallies(outcome)
            requests[name] = [*method.requests(), method.scoring, *tallying]
        if self.agreement.guarantee:
            return requests
        requests[CONFOUNDS].remove(AskSpread)
        reporting, lead = self.settings.reporting, leading(self.protocol.methods)
        requests[lead] += [
            AskCharacteristics,
            *[AskSiteGain] * (ALONE in requests and lead != ALONE),
            *[AskTrainingCount] * reporting.learning_curve,
        ]
        if scoring.has_site_mean and self.by_folds:
            requests[SITE_MEAN] = tallies(outcome)
        shuffling = {SHUFFLED: PERMUTING} if reporting.permutations else {}
        return {DESCRIBING: [Describe], **requests, **shuffling}

    def _splits(self) -> list[Split]:
        """There are none to list when sites are held out, since only they know their groups."""
        if not self.by_folds:
            return []
        private = self.agreement.guarantee
        named = self.protocol.private_splits(()) if private else self.protocol.splits({})
        return [split for _, split in named]

    def _fits(self) -> int:
        return len(self._splits()) or len(self.scope.sites) * self.protocol.repeats

    def _rounds(self) -> int:
        """Count about how many requests a site answers. A private evaluation's count is exact."""
        reporting, fits = self.settings.reporting, self._fits()
        fit = find_method(leading(self.protocol.methods))(self.agreement).expected_rounds(1)
        if self.agreement.guarantee:
            # A site that is held out only scores. The head count and the tallies are the rest.
            spared = (not self.by_folds) * self.protocol.repeats * (fit - 1)
            return fits * fit - spared + 2 + len(CONTROL_REQUESTS)
        curve = reporting.learning_curve * len(QUARTERS) * (fits * (fit + 2) + OTHER_ROUNDS)
        fitting = rounds_of_methods(self._methods(), self.agreement, fits)
        return fitting + curve + -(-reporting.permutations // BATCH) * (2 * fits + 2)

    def _whole(self, splits: Sequence[Split]) -> Sequence[Split]:
        """Undo ``thinned``, if these splits are one point of the learning curve."""
        alike = any(tuple(splits) == thinned(splits, quarters) for quarters in QUARTERS)
        return thinned(splits, 4) if self.settings.reporting.learning_curve and alike else splits

    def _has_split(self, split: Split) -> bool:
        (split,) = self._whole([split])
        if self.by_folds:
            return split in self._splits()
        # A site is wholly in or out, so which other sites are out cannot divide its people.
        held_out = split.held_out_sites
        return (
            split == Split(seed=self.scope.seed, repeat=split.repeat, held_out_sites=held_out)
            and split.repeat < self.protocol.repeats
            and 0 < len(held_out) <= self._most_held_out()
            and set(held_out) <= set(self.scope.sites)
        )

    def _are_all_splits(self, splits: Sequence[Split]) -> bool:
        splits = self._whole(splits)
        if self.by_folds:
            return list(splits) == self._splits()
        repeats = [split.repeat for split in splits]
        whole = sorted(repeats) == repeats and set(repeats) == set(range(self.protocol.repeats))
        known = all(self._has_split(split) and split.quarters == 4 for split in splits)
        return whole and known and len(splits) <= self._fits()

    def run(self, federation: Federation, progress: Progress) -> Results:
        private = partial(run_private_evaluation, in_all=self.scope.epsilon_in_all)
        evaluate = private if self.agreement.guarantee else run_evaluation
        study, command = self.scope.study, self.scope.command
        return evaluate(federation, self.protocol, study=study, command=command, progress=progress)

    def preview(self, federation: Federation, progress: Progress) -> None:
        if self.options.hold_out_by:
            asking = federation.coordinator(DESCRIBING, Split(seed=self.scope.seed))
            asking.collect(Describe(group_column=self.options.hold_out_by))
        two_folds = EvaluateOptions(methods=self.options.methods, folds=2)
        Evaluate(two_folds, self.scope).run(federation, progress)

    def prepare(self, cohort: Cohort) -> tuple[EvaluateOptions, Cohort]:
        cohort.require_learnable()
        cohort, people = with_groups_spelled_out(cohort), cohort.people
        outcome = cohort.agreement.outcome
        scoring_of(outcome).require_judgeable(len(people), outcome.cases(people.truth))
        if guarantee := self.agreement.guarantee:
            cohort = under_guarantee(cohort, guarantee.epsilon, guarantee.delta)
        warnings = cohort_warnings(cohort, 1 - 1 / self.protocol.folds if self.by_folds else 1)
        return self.options, replace(cohort, warnings=(*warnings, *cohort.warnings))

    def simulate(self, simulation: Simulation, progress: Progress) -> Results:
        """With a guarantee each fit is private, but the results are exact, as none leaves."""
        folder, cohort = simulation.checkpoints, simulation.cohort
        return evaluate_simulation(
            simulation,
            self.protocol,
            study=self.scope.study,
            command=self.scope.command,
            progress=progress,
            checkpoints=Checkpoints(folder, cohort, self.protocol) if folder else None,
        )

    def write(self, folder: Path, result: Results, home: Home | None) -> None:
        if home:
            if result.epsilon_of_results is None:
                splits = self.protocol.splits(result.sites)
            else:
                splits = self.protocol.private_splits(self.scope.sites)
            write_predictions(folder, result, home, self.protocol.methods, splits)
        write_results(folder, result)

    @staticmethod
    def summary(result: Results, out: Path) -> Iterator[Line]:
        return summary_of_results(result)
