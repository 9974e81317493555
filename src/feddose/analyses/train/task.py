"""One model, trained on everybody."""

from functools import partial
from pathlib import Path

from feddose.analyses.task import UNCITED, Requests, Task, with_warnings
from feddose.cohort.disclosure import require_both_classes
from feddose.cohort.holding import Cohort
from feddose.cohort.questions import require_private_forms
from feddose.core.errors import InputError, warn
from feddose.core.files import format_table, write_atomically
from feddose.core.message import Message
from feddose.core.progress import Progress
from feddose.core.wording import at, some
from feddose.federation.coordinator import Federation
from feddose.federation.describe import (
    DESCRIBING,
    Describe,
    Description,
    describe_sites,
    shareable_sites,
)
from feddose.federation.simulation import Simulation, Site
from feddose.federation.state import Address, Memory
from feddose.learning.catalogue import find_method, require_trainable, train_on_everyone
from feddose.learning.private.budget import (
    budget_warnings,
    cohort_warnings,
    fit_rho,
    private_forms,
    under_guarantee,
)
from feddose.learning.scoring.results import Results, read_results
from feddose.learning.trained import Model, SavedModel, convergence_warnings, write_model
from feddose.study.spec.settings import Table


class TrainOptions(Table):
    #: The method to train.
    method: str = "feddose"


class Trained(Message):
    model: Model
    card: str
    warnings: tuple[str, ...]


class Train(Task[TrainOptions, Trained]):
    """Its cards are imported late: they bring Matplotlib, which a site needs only at the end."""

    name = "train"
    options_type = TrainOptions
    is_handed_on = True
    _cited: tuple[Path, Results] | None = None

    @property
    def purpose(self) -> str:  # type: ignore[override]
        return f"train a model that {self.settings.aim}"

    @property
    def method(self) -> str:
        return private_forms([self.options.method], private=bool(self.agreement.guarantee))[0]

    def check(self) -> None:
        require_trainable(self.options.method)
        if self.agreement.guarantee:
            require_private_forms(self.settings, evaluating=False)
        # A method that cannot keep the settings refuses them as it is made.
        find_method(self.method)(self.agreement)

    def methods(self) -> tuple[str, ...]:
        return (self.method,)

    def requests(self) -> Requests:
        fit = {self.method: find_method(self.method)(self.agreement).requests()}
        return fit if self.agreement.guarantee else {DESCRIBING: [Describe]} | fit

    def rounds(self) -> int:
        if self.agreement.guarantee:
            # Less the round in which held-out people would be scored.
            return find_method(self.method)(self.agreement).expected_rounds(1) - 1
        return super().rounds()

    def rho(self) -> float | None:
        return fit_rho(self.agreement.guarantee) if self.agreement.guarantee else None

    def citing(self, results: Path) -> None:
        """Refuse all that is known to be wrong with them before the sites are asked anything."""
        from feddose.report.card import require_matching

        found = read_results(results)
        with at(results):
            require_matching(found, self.method, self.agreement, found.sites)
            if {*found.sites, *found.dropped_sites} != set(self.scope.sites):
                raise InputError(
                    f"it was measured on other sites, {some(found.sites, 20)}, which are not the "
                    "plan's sites or the study's. Evaluate this study."
                )
        self._cited = results, found

    def _described(self, federation: Federation) -> dict[str, Description]:
        if self.agreement.guarantee:
            return dict.fromkeys(self.scope.sites, Description())
        return describe_sites(federation, self.scope.seed)

    def run(self, federation: Federation, progress: Progress) -> Trained:
        from feddose.report.card import model_card

        sites, guarantee = self._described(federation), self.agreement.guarantee
        model, _ = train_on_everyone(federation, self.method, self.scope.seed, progress)
        if not (guarantee or self.agreement.outcome.is_number):
            people, share = model.setup.people, model.setup.case_share
            require_both_classes(people, round(share * people), federation.minimum_group)
        if not (guarantee or self.reads_windows()):
            # The model is then the same whether its sites hold series or matrices.
            model = model.model_copy(update={"setup": model.setup.of_whole_scan()})
        found = convergence_warnings(model.method, model.facts)
        if guarantee:
            found = budget_warnings(
                guarantee, self.settings, model.setup.people, self.scope.epsilon_in_all
            )
        saved, results = SavedModel(self.agreement, model), self._cited and self._cited[1]
        card_with = partial(
            model_card,
            saved,
            study=self.scope.study,
            sites=shareable_sites(sites, federation.minimum_group),
            in_all=self.scope.epsilon_in_all,
        )
        try:
            card = card_with(results=results)
        except InputError as error:
            # Results that prove unfit are left off, rather than lose the training.
            card = card_with()
            found.append(f"{UNCITED}: {error}")
        return Trained(model=model, card=card, warnings=tuple(found))

    def prepare(self, cohort: Cohort) -> Cohort:
        if self.agreement.guarantee or self.agreement.outcome.is_number:
            cohort.require_learnable()
        if guarantee := self.agreement.guarantee:
            sites = cohort.listed_sites()
            cohort = under_guarantee(cohort, guarantee.epsilon, guarantee.delta, sites)
        elif not self.agreement.outcome.is_number:
            people = cohort.people
            require_both_classes(len(people), int(people.labels.sum()), cohort.minimum_group)
        warn(cohort_warnings(cohort))
        return cohort

    def simulate(self, simulation: Simulation, progress: Progress) -> Trained:
        from feddose.report.card import require_matching

        if self._cited:
            path, results = self._cited
            sites = self._described(simulation.federation)
            with at(path):
                require_matching(results, self.method, self.agreement, sites)
        trained = self.run(simulation.federation, progress)
        if self.agreement.guarantee:
            # Those on the budget came before it was spent.
            trained = trained.model_copy(update={"warnings": ()})
        return with_warnings(trained, *simulation.cohort.warnings)

    def deliver(self, folder: Path, site: Site, result: Trained, at: Address) -> None:
        """The global model, the site's own, and what each makes of the site's people."""
        from feddose.report.card import write_site_card

        (model := result.model).check(self.terms(), self.method)
        data, method = site.data, find_method(self.method)(self.agreement)
        people, state = data.people, Memory(site.store, at).final(at.split)
        self.write(folder / "model", result)
        own = method.own_model(model, people, state, data.device)
        # The site's own is fitted to its people without noise, so it must claim no guarantee.
        exact = self.agreement.model_copy(update={"guarantee": None})
        write_model(folder / "site-model", SavedModel(exact, own))
        write_site_card(
            folder / "site-model",
            own,
            self.settings,
            study=self.scope.study,
            site=data.name,
            people=len(people),
        )
        outcome, scores = (
            method.outcome,
            (method.logits(m, people, data.device) for m in (model, own)),
        )
        rows = zip(
            [person.participant.participant_id for person in people.members],
            people.truth.astype(float if outcome.is_number else int).tolist(),
            *(outcome.expected(each).tolist() for each in scores),
            strict=True,
        )
        true = "observed" if outcome.is_number else "label"
        header = ["participant_id", true, outcome.heading, f"site_{outcome.heading}"]
        write_atomically(folder / "predictions.tsv", format_table(header, rows))

    def write(self, folder: Path, result: Trained) -> None:
        from feddose.report.card import write_card

        write_model(folder, SavedModel(self.agreement, result.model))
        write_card(folder, result.model, result.card)
