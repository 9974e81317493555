"""A finished model, scored unchanged on other people. It stays with the lead, and the plan holds
its digest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from feddose.biomarkers.person import misfits, unlike_warnings
from feddose.cohort.holding import Cohort
from feddose.cohort.questions import with_groups_spelled_out
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.errors import InputError
from feddose.evaluation.characteristics import AskCharacteristics
from feddose.evaluation.flow import flow_of
from feddose.evaluation.metrics import tallies
from feddose.evaluation.results import Results
from feddose.evaluation.run import CONFOUNDS
from feddose.evaluation.validation import (
    FOLD,
    ScoreFrozen,
    everybody,
    frozen_agreement,
    model_digest,
    run_validation,
)
from feddose.federation.coordinator import Federation
from feddose.federation.describe import DESCRIBING, Describe
from feddose.federation.request import Request, RequestTypes, Terms
from feddose.federation.simulation import Simulation
from feddose.message import require
from feddose.progress import Progress
from feddose.study.cautions import Caution
from feddose.study.spec.settings import Settings, Table
from feddose.study.tables.participants import beside
from feddose.tasks.scoring import ScoringTask
from feddose.tasks.task import Requests, with_warnings
from feddose.training.catalogue import find_method
from feddose.training.saved import read_model
from feddose.training.scoring import scorer_of
from feddose.training.trained import Model


class ValidateOptions(Table):
    #: The model's folder, on the lead's machine. The plan holds its digest instead.
    model: str
    method: str
    digest: str

    @classmethod
    def of(cls, folder: Path) -> "ValidateOptions":
        model = read_model(folder).model
        return cls(model=str(folder.resolve()), method=model.method, digest=model_digest(model))


class Validate(ScoringTask[ValidateOptions]):
    name = "validate"
    purpose = "measure how well a finished model scores these people"
    options_type = ValidateOptions

    @classmethod
    def proposed(cls, table: dict[str, Any], source: Path) -> dict[str, Any]:
        if list(table) != ["model"] or not isinstance(table["model"], str):
            raise InputError('[tasks.validate] has one key. Write model = "FOLDER".')
        return dict(ValidateOptions.of(beside(source, table["model"])))

    @classmethod
    def fixed_agreement(cls, options: ValidateOptions, asked: Settings) -> Agreement:
        return frozen_agreement(read_model(Path(options.model)).agreement, asked)

    @classmethod
    def file_digests(cls, options: ValidateOptions) -> dict[str, str]:
        return {"model": options.digest}

    def check_in_consortium(self, others: Sequence[str]) -> None:
        """Nothing is trained, so a pooled control's model will do."""
        find_method(self.options.method)
        if others:
            raise InputError("validate takes its settings from its model. Give it its own plan.")
        self.require_listed_groups()

    def methods(self) -> tuple[str, ...]:
        return (self.options.method,)

    def reads_windows(self) -> bool:
        return scorer_of(self.options.method, self.agreement).reads_windows

    def requests(self) -> Requests:
        scoring: RequestTypes = [ScoreFrozen, *tallies(self.agreement.outcome), AskCharacteristics]
        return {DESCRIBING: [Describe], self.options.method: scoring}

    def splits(self) -> list[Split]:
        return [everybody(self.scope.seed, self.scope.sites)]

    def particulars(self) -> dict[str, str]:
        return {"Model to validate": self.options.digest}

    def notices(self) -> list[str]:
        return []

    def terms(self) -> Terms:
        return replace(super().terms(), are_all_splits=lambda asked: list(asked) == self.splits())

    def admit(self, request: Request[Any]) -> None:
        super().admit(request)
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
        (split,), study, command = self.splits(), self.scope.study, self.scope.command
        return run_validation(federation, self._model(), split, study=study, command=command)

    def try_out(self, federation: Federation, progress: Progress) -> None:
        """The replies have the same form whichever model scored, and a site has none yet."""
        fit = federation.coordinator(CONFOUNDS, Split(seed=self.scope.seed))
        model = find_method(CONFOUNDS)(self.agreement).fit(fit)
        run_validation(federation, model, *self.splits(), study=self.scope.study)

    def prepare(self, cohort: Cohort) -> Cohort:
        if cohort.agreement.outcome.is_number:
            cohort.require_learnable()
        return with_groups_spelled_out(cohort)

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
        found = (Caution(each, general) for each in unlike_warnings(unlike, "feddose predict's"))
        return with_warnings(results, *found, *simulation.cohort.warnings)

    def named_splits(self, results: Results) -> list[tuple[str, Split]]:
        return [(FOLD, split) for split in self.splits()]
