"""Recurring states of connectivity, the time spent in each, and whether that is noise."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from feddose.analyses.formulas import require_listed_levels
from feddose.analyses.states.comparison import (
    DEFAULT_TERMS,
    TESTING,
    StateTimes,
    compare,
    default_terms,
    testing_requests,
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
from feddose.analyses.states.search import Search, counts_tried
from feddose.analyses.states.warnings import doubts
from feddose.analyses.states.windows import LEAST_WINDOWS, too_short
from feddose.analyses.task import Home, Mandate, Needs, Resolved, Task
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.core.compute import versions
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.files import format_table, write_atomically
from feddose.core.message import require
from feddose.core.progress import Progress
from feddose.core.wording import Line, TextTable, at, counted
from feddose.federation.coordinator import Federation
from feddose.federation.request import Request, RequestTypes
from feddose.federation.simulation import Simulation
from feddose.federation.state import Memory
from feddose.stats.connectome import Edges, named_networks, networks_of, require_few_networks
from feddose.stats.estimability import check_table, require_estimable
from feddose.stats.fit import Regression, centre, require_resamples
from feddose.stats.formula import Formula, rows_of
from feddose.stats.requests import AskMeans, AskProducts, BlockRequest, ModelRequest, about, blocks
from feddose.stats.responses import Included
from feddose.study.checks.screen import require_series
from feddose.study.load import Study
from feddose.study.records import Exclusion
from feddose.study.spec.settings import Settings

#: The step that finds networks where the atlas names none, from the people's plain mean.
NETWORKS = "networks"
_NO_TERMS, _EDGES = Formula.adding([]), Edges(measure="correlation")


class StatesToUse(StatesOptions):
    """With the states that ``against`` names, so that a site approves the states themselves."""

    saved: SavedStates | None = None


class States(Task[StatesToUse, BrainStates]):
    name = STATES
    needs_diagnosis = False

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

    def _known_networks(self) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
        saved = self.options.saved
        return (saved.networks, saved.network_names) if saved else named_networks(self.agreement)

    def check(self) -> None:
        saved, count = self.options.saved, self.options.states
        if saved and count not in (None, len(saved.centroids)):
            raise InputError(
                f"{len(saved.centroids)} states were saved, and {count} are asked for. Leave out "
                "the number of states."
            )
        require_resamples(self.options.permutations)
        require_few_networks(self.agreement.atlas)
        if self.scope.planned:
            require_listed_levels(self.formula, self.name)

    def check_table(self, study: Study) -> None:
        require_series(study, "brain states are found in a scan's windows")
        if self.options.formula and self.formula.terms:
            with at(study.path):
                check_table(self.formula, study)

    def needs(self) -> Needs:
        return Needs(
            windows=True,
            kept={"series"} if self._known_networks() else {"series", "correlations"},
            columns=self.formula.variables,
            exclusions=self._too_short,
        )

    def mandate(self) -> Mandate:
        formula, options = self.formula, self.options
        requests: dict[str, RequestTypes] = {
            STATES: [AskWindowMoments, AskExcess, AskStateSums, AskStateMatrices, AskTimeInStates],
            TESTING: testing_requests(formula),
        }
        if not self._known_networks():
            requests[NETWORKS] = [about(AskMeans, Edges), about(AskProducts, Edges)]
        tests = Regression(StateTimes(states=MOST_STATES, seed=0), options.permutations)
        testing = tests.rounds(formula, self.agreement) if formula.terms else 0
        which = options.saved and f"those saved from {options.saved.study}"
        return Mandate(
            purpose="find recurring patterns of brain connectivity, and how long people stay "
            "in each",
            requests=requests,
            allowed=self.scope.allowing(
                permutations=options.permutations, approved=(formula, _NO_TERMS, _EDGES.measure)
            ),
            also_check=self._check_request,
            rounds=MOST_ROUNDS + 3 + testing + len(blocks(_NO_TERMS, _EDGES.size(self.agreement))),
            details={
                "Brain states": str(which or options.states or "2 to 8"),
                "Formula for the states": str(formula) or "none",
            },
        )

    def review(self, site: SiteData) -> list[str]:
        times = StateTimes(states=2, seed=self.scope.seed)
        return Included.of(site, self.formula, times).warnings()

    def _check_request(self, request: Request[Any]) -> None:
        if isinstance(request, ModelRequest):
            holder: Any = request.design if isinstance(request, BlockRequest) else request
            formula = _NO_TERMS if request.at.method == NETWORKS else self.formula
            require(holder.formula == formula, "formula")
        if not isinstance(request, WindowRequest):
            return
        saved, networks = self.options.saved, self._known_networks()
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
            left += [Exclusion(row.participant_id, row.site, "too short", which + reason)] * sum(
                short
            )
        return left

    def prepare(self, cohort: Cohort) -> tuple[StatesToUse, Cohort]:
        rows, text, formula = rows_of(cohort.people), self.options.formula, self.formula
        if text is None and not self.options.levels:
            formula = Formula.adding(default_terms(rows))
        if (formula := formula.settled(rows)).terms:
            require_estimable(formula, rows)
        stated = {"formula": text or str(formula), "levels": formula.levels}
        return self.options.model_copy(update=stated), cohort

    def run(self, federation: Federation, progress: Progress) -> BrainStates:
        split, against = Split(seed=self.scope.seed), self.options.saved
        if not (known := self._known_networks()):
            finding = federation.coordinator(NETWORKS, split)
            known = networks_of(finding, centre(finding, _NO_TERMS, _EDGES).design, _EDGES)
        with federation.reporting(progress, "Cutting windows", 2):
            search = Search.begin(federation.coordinator(STATES, split), known[0])
            sites, surrogates = search.coordinator.contributors, search.surrogates()
        with federation.reporting(progress, "Finding states", MOST_STEPS):
            given = against and search.given(np.array(against.centroids))
            found = given or search.find(self.options.states)
            matrices, states = search.matrices(found), search.measure(found)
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
                networks=known[0],
                network_names=known[1],
                mean=search.mean.tolist(),
                centroids=found.centroids.tolist(),
            ),
            against=against is not None,
            asked=self.options.states,
            states=states,
            curve=found.curve,
            surrogates=surrogates,
            tests=tests,
            matrices=matrices,
        )
        return result.with_warnings(*doubts(result, found.fit, federation))

    def simulate(self, simulation: Simulation, progress: Progress) -> BrainStates:
        excluded = simulation.cohort.excluded_kinds()
        return super().simulate(simulation, progress).model_copy(update={"excluded": excluded})

    def _write_people(self, folder: Path, home: Home) -> None:
        rows, count = [], 0
        for site in home.sites:
            kept = Memory(site.store, home.at).final(home.at.split)
            if "stays" not in kept:
                continue
            count = kept["stays"].shape[1]
            for person, state in np.argwhere(np.isfinite(kept["occupancy"])):
                row = site.data.people.members[person].participant
                times = (kept[name][person, state] for name in MEASURES)
                counted = kept["stays"][person, state], *kept["transitions"][person, state]
                rows.append([row.participant_id, row.site, state + 1, *times, *map(int, counted)])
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
            if noise.excess.found:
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
                [str(at), f"{own.occupancy:.1%}", number(own.repeatability, ".2f")]
                for at, own in enumerate(result.states, 1)
            ),
        )
        for row in result.tests.significant:
            estimate = f"{number(row.estimate, '+.3g')}, corrected p = {p_value(row.p_corrected)}"
            yield f"{row.term}: {row.measure} of state {row.state}, {estimate}"
        if result.tests.rows and not result.tests.significant:
            yield f"No occupancy or dwell time goes significantly with {result.tests.formula}."
