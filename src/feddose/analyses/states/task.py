"""Recurring states of connectivity, the time spent in each, and whether that is noise."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from feddose.analyses.formulas import require_listed_levels, with_formula
from feddose.analyses.states.comparison import (
    DEFAULT_TERMS,
    TESTING,
    StateTimes,
    compare,
    default_terms,
    testing_requests,
)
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
from feddose.analyses.states.result import (
    MEASURES,
    MOST_STATES,
    BrainStates,
    SavedStates,
    Tests,
    read_states,
)
from feddose.analyses.states.search import Search, counts_tried
from feddose.analyses.states.warnings import doubts
from feddose.analyses.states.windows import LEAST_WINDOWS, too_short
from feddose.analyses.task import Requests, Task, with_warnings
from feddose.cohort.disclosure import unless_few
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Split
from feddose.connectivity.cache import Kept
from feddose.core.compute import versions
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.files import format_table, write_atomically
from feddose.core.message import require
from feddose.core.progress import Progress
from feddose.core.wording import at
from feddose.federation.coordinator import Federation
from feddose.federation.request import Request, RequestTypes, Terms
from feddose.federation.simulation import Simulation, Site
from feddose.federation.state import Address, Memory
from feddose.stats.connectome import Edges, named_networks, networks_of, require_few_networks
from feddose.stats.estimability import check_table, require_estimable
from feddose.stats.fit import Regression, centre, require_resamples
from feddose.stats.formula import Formula, rows_of
from feddose.stats.requests import AskMeans, AskProducts, BlockRequest, ModelRequest, about, blocks
from feddose.stats.responses import Included
from feddose.study.checks.screen import require_series
from feddose.study.load import Study
from feddose.study.records import Exclusion
from feddose.study.spec.settings import Settings, Table
from feddose.study.tables.participants import beside

#: The step that finds networks where the atlas names none, from the people's plain mean.
NETWORKS = "networks"
_NO_TERMS, _EDGES = Formula.adding([]), Edges(measure="correlation")


class StatesOptions(Table):
    #: How many states to find, from 2 to 20. By default it is chosen from 2 to 8.
    states: Annotated[int, Field(ge=2, le=MOST_STATES, strict=True)] | None = None
    #: What to test, as for associate. By default diagnosis, age, sex and mean_fd. "" tests nothing.
    formula: Formula | None = None
    #: Resamples, for the corrected p-values.
    permutations: Annotated[int, Field(strict=True)] = 1000
    #: An earlier run's folder or states.json, to measure people against. A plan holds its content.
    against: SavedStates | None = None


class States(Task[StatesOptions, BrainStates]):
    name = STATES
    purpose = "find recurring patterns of brain connectivity, and how long people stay in each"
    options_type = StatesOptions
    needs_diagnosis = False
    refuses_epsilon = True

    @classmethod
    def proposed(cls, table: dict[str, Any], source: Path) -> dict[str, Any]:
        options = dict(table)
        if table.get("formula") == "":
            options["formula"] = _NO_TERMS
        elif table.keys() & {"formula", "levels"}:
            options = with_formula({"formula": " + ".join(DEFAULT_TERMS)} | table, cls.name)
        if "against" in table:
            options["against"] = read_states(beside(source, str(table["against"])))
        return options

    @classmethod
    def fixed_agreement(cls, options: StatesOptions, asked: Settings) -> Agreement | None:
        if (saved := options.against) is None:
            return None
        windows = asked.connectivity.model_copy(update={"window": saved.window, "step": saved.step})
        settings = asked.model_copy(update={"connectivity": windows})
        return Agreement(settings=settings, atlas=saved.atlas)

    @property
    def formula(self) -> Formula:
        """A lead knows no site's table, so a plan that gives none has all the default terms."""
        return self.options.formula or Formula.adding(DEFAULT_TERMS)

    def _known_networks(self) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
        saved = self.options.against
        return (saved.networks, saved.network_names) if saved else named_networks(self.agreement)

    def check(self) -> None:
        saved, count = self.options.against, self.options.states
        if saved and count not in (None, len(saved.centroids)):
            raise InputError(
                f"{len(saved.centroids)} states were saved, and {count} are asked for. Leave out "
                "the number of states."
            )
        require_resamples(self.options.permutations)
        require_few_networks(self.agreement.atlas)

    def check_in_consortium(self, others: Sequence[str]) -> None:
        require_listed_levels(self.formula, self.name)

    def check_table(self, study: Study) -> None:
        require_series(study, "brain states are found in a scan's windows")
        if self.options.formula and self.formula.terms:
            with at(study.path):
                check_table(self.formula, study)

    def reads_windows(self) -> bool:
        return True

    def keeps(self) -> set[Kept]:
        return {"series"} if self._known_networks() else {"series", "correlations"}

    def requests(self) -> Requests:
        windows: RequestTypes = [
            AskWindowMoments,
            AskExcess,
            AskStateSums,
            AskStateMatrices,
            AskTimeInStates,
        ]
        own = {STATES: windows, TESTING: testing_requests(self.formula)}
        means: RequestTypes = [about(AskMeans, Edges), about(AskProducts, Edges)]
        return own if self._known_networks() else own | {NETWORKS: means}

    def rounds(self) -> int:
        tests = Regression(StateTimes(states=MOST_STATES, seed=0), self.options.permutations)
        testing = tests.rounds(self.formula, self.agreement) if self.formula.terms else 0
        return MOST_ROUNDS + 3 + testing + len(blocks(_NO_TERMS, _EDGES.size(self.agreement)))

    def summed_columns(self) -> list[str]:
        return self.formula.variables

    def _included(self, site: SiteData) -> Included:
        return Included.of(site, self.formula, StateTimes(states=2, seed=self.scope.seed))

    def check_at_site(self, site: SiteData) -> None:
        self._included(site)

    def site_warnings(self, site: SiteData) -> list[str]:
        return self._included(site).warnings()

    def particulars(self) -> dict[str, str]:
        saved = self.options.against
        found = f"those saved from {saved.study}" if saved else self.options.states or "2 to 8"
        return {"Brain states": str(found), "Formula for the states": str(self.formula) or "none"}

    def terms(self) -> Terms:
        approved = self.formula, _NO_TERMS, _EDGES.measure
        return replace(super().terms(), permutations=self.options.permutations, approved=approved)

    def admit(self, request: Request[Any]) -> None:
        super().admit(request)
        if isinstance(request, ModelRequest):
            holder: Any = request.design if isinstance(request, BlockRequest) else request
            formula = _NO_TERMS if request.at.method == NETWORKS else self.formula
            require(holder.formula == formula, "formula")
        if not isinstance(request, WindowRequest):
            return
        saved, networks = self.options.against, self._known_networks()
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

    def with_exclusions(self, cohort: Cohort) -> Cohort:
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
        return replace(cohort, excluded=(*cohort.excluded, *left))

    def settled(self, cohort: Cohort) -> StatesOptions:
        rows = rows_of(cohort.people)
        formula = (self.options.formula or Formula.adding(default_terms(rows))).settled(rows)
        if formula.terms:
            require_estimable(formula, rows)
        return self.options.model_copy(update={"formula": formula})

    def run(self, federation: Federation, progress: Progress) -> BrainStates:
        split, against = Split(seed=self.scope.seed), self.options.against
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
        return with_warnings(result, *doubts(result, found.fit, federation))

    def simulate(self, simulation: Simulation, progress: Progress) -> BrainStates:
        excluded = simulation.cohort.excluded_kinds()
        return super().simulate(simulation, progress).model_copy(update={"excluded": excluded})

    def for_readers(self, result: BrainStates, minimum: int) -> BrainStates:
        counts = {
            "too_short": unless_few(result.too_short, minimum),
            "excluded": {kind: unless_few(n, minimum) for kind, n in result.excluded.items()},
        }
        return super().for_readers(result, minimum).model_copy(update=counts)

    def at_site(
        self, folder: Path, sites: Sequence[Site], result: BrainStates, at: Address
    ) -> None:
        rows, count = [], 0
        for site in sites:
            kept = Memory(site.store, at).final(at.split)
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

    def write(self, folder: Path, result: BrainStates) -> None:
        # Late, since it brings Matplotlib, which no site needs.
        from feddose.analyses.states.report import write_states

        write_states(folder, result)
