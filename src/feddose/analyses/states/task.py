"""Recurring states of connectivity, the time spent in each, and whether that is noise."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from feddose.analyses.regression import RegressionTask
from feddose.analyses.states.comparison import (
    DEFAULT_TERMS,
    TESTING,
    AskGroupTimes,
    StateTimes,
    compare,
    default_terms,
)
from feddose.analyses.states.options import MOST_STATES, StatesOptions
from feddose.analyses.states.requests import (
    EVERYONE,
    HALVES,
    MOST_ROUNDS,
    MOST_STEPS,
    STARTS,
    STATES,
    AskExcess,
    AskStateMatrices,
    AskStateSums,
    AskTimeInStates,
    AskWindowMoments,
    WindowRequest,
    fit_name,
)
from feddose.analyses.states.result import MEASURES, BrainStates, SavedStates, Tests, read_states
from feddose.analyses.states.search import CANDIDATES, Clustering, Search, counts_tried
from feddose.analyses.states.windows import LEAST_WINDOWS, too_short
from feddose.analyses.task import Home, Mandate, Needs, Resolved
from feddose.cohort.holding import Cohort
from feddose.cohort.setup import Agreement
from feddose.connectivity.cache import EntryKind
from feddose.core.compute import versions
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.files import format_table, write_atomically
from feddose.core.message import require
from feddose.core.progress import Progress
from feddose.core.wording import Line, TextTable, counted, listed, some
from feddose.federation.coordinator import Federation
from feddose.federation.request import Request, RequestTypes
from feddose.federation.simulation import Simulation
from feddose.federation.state import Memory
from feddose.stats.centring import centre, centring_requests
from feddose.stats.estimability import estimable_formula
from feddose.stats.families import Connectome
from feddose.stats.families.edges import Edges
from feddose.stats.fit import Regression, withheld_warnings
from feddose.stats.formula import Formula
from feddose.stats.requests import AskProducts, ModelRequest, about
from feddose.stats.values import rows_of
from feddose.study.checks.screen import require_series
from feddose.study.load import Study
from feddose.study.records import Exclusion
from feddose.study.spec.settings import Settings

#: The step that finds networks where the atlas names none, from the people's plain mean.
NETWORKS = "networks"
_NO_TERMS, _EDGES = Formula.adding([]), Edges(measure="correlation")
#: A share of a state's variance, beyond chance.
_MUCH_BETWEEN_SITES = 0.25


class StatesToUse(StatesOptions):
    """The options, with the states that ``against`` names, so that a site approves those."""

    saved: SavedStates | None = None


class States(RegressionTask[StatesToUse, BrainStates]):
    name = STATES
    purpose = "find recurring patterns of brain connectivity, and how long people stay in each"
    table_of_networks = "figures/regions.tsv"

    @classmethod
    def resolve(cls, options: StatesOptions, asked: Settings) -> Resolved[StatesToUse]:
        if options.against is None:
            return Resolved(StatesToUse(**dict(options)))
        saved = read_states(Path(options.against))
        windows = asked.connectivity.model_copy(update={"window": saved.window, "step": saved.step})
        settings = asked.model_copy(update={"connectivity": windows})
        return Resolved(
            StatesToUse(**dict(options) | {"against": None}, saved=saved),
            Agreement(settings=settings, atlas=saved.atlas),
        )

    @cached_property
    def formula(self) -> Formula:
        """A lead knows no site's table, so a plan that gives none has all the default terms."""
        text, levels = self.options.formula, self.options.levels
        if text is None:
            return Formula.adding(DEFAULT_TERMS, levels)
        return Formula.parse(text, levels) if text else _NO_TERMS

    @property
    def is_formula_given(self) -> bool:
        return self.options.formula is not None

    @property
    def permutations(self) -> int:
        return self.options.permutations

    @property
    def step(self) -> str:
        return TESTING

    def known_networks(self) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
        saved = self.options.saved
        return (saved.networks, saved.network_names) if saved else super().known_networks()

    def regressions(self, connectome: Connectome) -> list[Regression]:
        """Before the run, there may be as many states as are allowed."""
        times = StateTimes(states=MOST_STATES, seed=self.scope.seed)
        return [Regression(times, self.permutations)] if self.formula.terms else []

    def check(self) -> None:
        saved, count = self.options.saved, self.options.states
        if saved and count not in (None, len(saved.centroids)):
            raise InputError(
                f"{len(saved.centroids)} states were saved, and {count} are asked for. Leave out "
                "the number of states."
            )
        super().check()

    def needs(self) -> Needs:
        kept: set[EntryKind] = {"series"} if self.known_networks() else {"series", *_EDGES.kept}
        return replace(super().needs(), windows=True, kept=kept, exclusions=self._too_short)

    def approved(self) -> tuple[object, ...]:
        return *super().approved(), _NO_TERMS

    def details(self) -> dict[str, str]:
        saved = self.options.saved and f"those saved from {self.options.saved.study}"
        return {
            "Brain states": str(saved or self.options.states or "2 to 8"),
            "Formula for the states": str(self.formula) or "none",
        }

    def mandate(self) -> Mandate:
        testing = super().mandate()
        requests: dict[str, RequestTypes] = {
            STATES: [AskWindowMoments, AskExcess, AskStateSums, AskStateMatrices, AskTimeInStates],
            TESTING: [AskGroupTimes, *testing.requests[TESTING]],
        }
        if not self.known_networks():
            requests[NETWORKS] = [*centring_requests(Edges), about(AskProducts, Edges)]
        # The three more are for the groups' means, and for the first rounds that find networks.
        rounds = MOST_ROUNDS + testing.rounds + 3
        return replace(testing, requests=requests, also_check=self._check_request, rounds=rounds)

    def _check_request(self, request: Request[Any]) -> None:
        """Each step has its formula, and each fit its networks, its start and its shape."""
        if isinstance(request, ModelRequest):
            formula = _NO_TERMS if request.at.method == NETWORKS else self.formula
            require(request.model_formula.planned == formula, "formula")
        if not isinstance(request, WindowRequest):
            return
        saved, networks = self.options.saved, self.known_networks()
        require(networks is None or request.networks == networks[0], "networks")
        counts = [len(saved.centroids)] if saved else counts_tried(self.options.states)
        parts, starts = ([EVERYONE], [0]) if saved else ([EVERYONE, *HALVES], range(STARTS))
        fits = {fit_name(*each): each[1] for each in product(parts, counts, starts)}
        for name, centroids in request.fits().items():
            require(name in fits, "starts")
            if centroids is not None:
                shaped = centroids.shape == (fits[name], request.pairs)
                require(shaped and centroids.dtype == np.float64, "centroids")
                require(saved is None or np.array_equal(centroids, saved.centroids), "centroids")

    def _too_short(self, cohort: Cohort) -> list[Exclusion]:
        settings, left = self.settings.connectivity, []
        reason = (
            f"brain states need {LEAST_WINDOWS} windows in a run, and {2 * settings.window:g} s of "
            "usable volumes"
        )
        for person in cohort.people.members:
            row, short = person.participant, too_short(person, settings)
            which = "" if all(short) else "only one run; the person's other runs are used: "
            exclusion = Exclusion(row.participant_id, row.site, "too short", which + reason)
            left += [exclusion] * sum(short)
        return left

    def check_table(self, study: Study) -> None:
        require_series(study, "brain states are found in a scan's windows")
        super().check_table(study)

    def formula_for(self, cohort: Cohort) -> Formula:
        if self.is_formula_given or self.options.levels:
            return super().formula_for(cohort)
        rows = rows_of(cohort.people)
        return estimable_formula(Formula.adding(default_terms(rows)), rows)

    def options_for(self, formula: Formula) -> dict[str, Any]:
        return super().options_for(formula) | {"formula": self.options.formula or str(formula)}

    def run(self, federation: Federation, progress: Progress) -> BrainStates:
        split, against = self.scope.everybody, self.options.saved
        connectome = self.largest_connectome()
        if not self.known_networks():
            finding = federation.coordinator(NETWORKS, split)
            connectome = self.connectome(finding, centre(finding, _NO_TERMS, _EDGES).design, _EDGES)
        with federation.reporting(progress, "Cutting windows", 2):
            search = Search.begin(federation.coordinator(STATES, split), connectome.networks)
            sites, surrogates = search.coordinator.contributors, search.surrogates()
        with federation.reporting(progress, "Finding states", MOST_STEPS):
            given = against and search.given(np.array(against.centroids))
            chosen = given or search.find(self.options.states)
            matrices, states = search.matrices(chosen), search.measure(chosen)
        moments, windows = search.moments, self.settings.connectivity
        try:
            testing = federation.coordinator(TESTING, split)
            tests = compare(testing, self.formula, len(states), self.options.permutations)
        except TooFewPeopleError:
            tests = Tests(formula=str(self.formula))
        result = BrainStates(
            study=self.scope.study,
            command=self.scope.command,
            seed=self.scope.seed,
            settings=self.settings,
            versions=versions(),
            sites=sites,
            people=moments.people,
            too_short=moments.too_short,
            windows=moments.windows,
            saved=against
            or SavedStates(
                study=self.scope.study,
                atlas=self.agreement.atlas,
                window=windows.window,
                step=windows.step,
                networks=connectome.networks,
                network_names=connectome.network_names,
                mean=search.mean.tolist(),
                centroids=chosen.centroids.tolist(),
            ),
            against=against is not None,
            asked=self.options.states,
            states=states,
            curve=chosen.curve,
            surrogates=surrogates,
            tests=tests,
            matrices=matrices,
        )
        return result.with_warnings(
            *_state_warnings(result, chosen.fit, federation.sites),
            *_test_warnings(result),
            *self.run_warnings(federation),
        )

    def simulate(self, simulation: Simulation, progress: Progress) -> BrainStates:
        excluded = simulation.cohort.excluded_kinds()
        return super().simulate(simulation, progress).model_copy(update={"excluded": excluded})

    def _write_people(self, folder: Path, home: Home) -> None:
        """Write ``people.tsv``, from the rows that ``AskTimeInStates`` left at these sites."""
        rows, count = [], 0
        for site in home.sites:
            measures = Memory(site.store, home.at).final(home.at.split)
            if "stays" not in measures:
                continue
            count = measures["stays"].shape[1]
            for person, state in np.argwhere(np.isfinite(measures["occupancy"])):
                row = site.data.people.members[person].participant
                times = (measures[name][person, state] for name in MEASURES)
                counts = measures["stays"][person, state], *measures["transitions"][person, state]
                rows.append([row.participant_id, row.site, state + 1, *times, *map(int, counts)])
        moves = (f"transitions_to_{state + 1}" for state in range(count))
        header = ["participant_id", "site", "state", *MEASURES, "stays", *moves]
        write_atomically(folder / "people.tsv", format_table(header, rows), private=True)

    def write(self, folder: Path, result: BrainStates, home: Home | None) -> None:
        # Late, since it brings Matplotlib, which no site needs.
        from feddose.analyses.states.report import write_states

        if home:
            self._write_people(folder, home)
        write_states(folder, result)

    @staticmethod
    def summary(result: BrainStates, out: Path) -> Iterator[Line]:
        from feddose.report.page import number, p_value

        whom = (
            f"{counted(result.people, 'person', 'people')} at {counted(len(result.sites), 'site')}"
        )
        count, short = len(result.states), result.too_short
        yield f"{result.study}: {count} states in {whom}, and {short:,} too short"
        if noise := result.surrogates:
            yield f"{noise.verdict}: {noise.excess}, and without spikes {noise.without_spikes}."
            if noise.excess.is_significant:
                yield (
                    "An excess does not show that the brain changes state. Head motion gives "
                    "one too."
                )
        yield TextTable(
            [
                "State",
                "Occupancy",
                "Like the saved state (r)" if result.against else "Between halves (r)",
            ],
            (
                [str(at), f"{state.occupancy:.1%}", number(state.repeatability, ".2f")]
                for at, state in enumerate(result.states, 1)
            ),
        )
        for row in result.tests.significant:
            estimate = f"{number(row.estimate, '+.3g')}, corrected p = {p_value(row.p_corrected)}"
            yield f"{row.term}: {row.measure} of state {row.state}, {estimate}"
        if result.tests.rows and not result.tests.significant:
            yield f"No occupancy or dwell time goes significantly with {result.tests.formula}."


def _state_warnings(run: BrainStates, fit: Clustering, sites: list[str]) -> Iterator[str]:
    if idle := [site for site in sites if site not in run.sites]:
        yield (
            f"In no centroid, for too few people with a long enough scan: {some(idle, 20)}. Their "
            "people are measured from the mean of those few, so read their rows with care."
        )
    if not (run.against or fit.converged):
        yield f"The centroids were still moving after {MOST_STEPS} steps. Try another --seed."
    if small := [at for at, shareable in enumerate(fit.shareable, 1) if not shareable]:
        numbers = listed(map(str, small))
        yield f"Too few of these people are in state {numbers}, so its mean is withheld."
    if not (run.asked or run.against or run.curve[-1].states > CANDIDATES[-1]):
        yield f"There are too few people to report more than {run.curve[-1].states} states."
    chance = (len(run.sites) - 1) / max(run.people - 1, 1)
    for number, state in enumerate(run.states if len(run.sites) > 1 else (), 1):
        if state.sites == 1 or (state.between_sites or 0) > chance + _MUCH_BETWEEN_SITES:
            yield (
                f"State {number} may belong to a scanner: it is found at {state.sites} of "
                f"{len(run.sites)} sites, and {state.between_sites or 0:.0%} of the variance of "
                "its occupancy lies between sites."
            )


def _test_warnings(run: BrainStates) -> Iterator[str]:
    tests = run.tests
    if tests.formula and not tests.rows:
        yield f"Nothing was tested: no site has enough people with all of {tests.formula}."
    if not tests.rows:
        return
    if run.people > tests.people:
        yield "Those who lack a value in the formula are in no test."
    yield from withheld_warnings(tests.withheld)
    tested = {row.term for row in tests.rows if row.p_corrected is not None}
    if untested := sorted({row.term for row in tests.rows} - tested - {*tests.withheld}):
        yield f"There is no test of {some(untested)}: within sites, too few people differ in it."
