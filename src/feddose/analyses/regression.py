"""The task that ``associate``, ``explain``, ``export`` and ``states`` share: fitting a formula.

A subclass says which ``formula`` is fitted to which responses. What is read of each person, what a
site approves, and what is refused before the run all follow from that.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from feddose.analyses.task import Mandate, Needs, SomeOptions, SomeResult, Task
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.networks import find_networks, named_networks, require_few_networks
from feddose.connectivity.edges import edges_of
from feddose.core.errors import InputError
from feddose.core.wording import at, some
from feddose.federation.coordinator import Coordinator, Federation
from feddose.stats.centring import MOST_CENTRING_ROUNDS, centring_requests
from feddose.stats.design import Design
from feddose.stats.estimability import check_table, estimable_formula
from feddose.stats.families import Connectome, Family, Measure
from feddose.stats.families.edges import Edges
from feddose.stats.fit import Regression, summed_products
from feddose.stats.formula import Formula
from feddose.stats.requests import blocks
from feddose.stats.rows import LEVEL
from feddose.stats.values import rows_of
from feddose.study.limits import MOST_NETWORKS
from feddose.study.load import Study

MOST_RESAMPLES = 100_000


def given_formula(task: str, text: str | None, levels: Mapping[str, Sequence[str]]) -> Formula:
    """The formula of a task that has no default one."""
    if text is None:
        raise InputError(
            'There is no formula. Give --formula "diagnosis + age + sex", or write formula = '
            f'"..." under [tasks.{task}].'
        )
    return Formula.parse(text, levels)


def tested_terms(formula: Formula, text: str, asked: Sequence[str]) -> tuple[str, ...]:
    """The terms that ``--test`` names, or else the first that the formula's ``text`` does."""
    if not asked:
        return tuple(formula.names_of(text)[:1])
    with at("--test"):
        return tuple(dict.fromkeys(name for each in asked for name in formula.names_of(each)))


def lower_term_warnings(formula: Formula) -> Iterator[str]:
    if lower := formula.lower_names:
        yield (
            f"The formula has a product or a power without {some(lower)}. Columns are centred "
            "before they are multiplied, so this is not the model that R would fit. Add them."
        )


class RegressionTask(Task[SomeOptions, SomeResult]):
    """A subclass needs ``name``, ``purpose``, ``formula``, ``regressions`` and ``run``."""

    needs_diagnosis = False
    #: Completes "The software will ..." on the page to sign.
    purpose: ClassVar[str]
    #: The file that gives each region's network, where the atlas names none.
    table_of_networks: ClassVar[str] = "edges.tsv"

    # What a subclass says.

    @property
    @abstractmethod
    def formula(self) -> Formula:
        """What is fitted. On one machine a factor may lack its levels until ``prepare``."""

    @abstractmethod
    def regressions(self, connectome: Connectome) -> Sequence[Regression]:
        """All that is asked about the formula. The design is centred over the first's people."""

    @property
    def measure(self) -> Measure:
        """An edge's value."""
        return "correlation"

    @property
    def permutations(self) -> int | None:
        """The number of resamples, if the task has that option."""
        return None

    @property
    def columns(self) -> Sequence[str]:
        """The columns of the participants table that the formula is filled from."""
        return self.formula.table_columns

    @property
    def is_formula_given(self) -> bool:
        """Whether the user chose the terms. If not, ``prepare`` drops those that cannot be used."""
        return True

    @property
    def step(self) -> str:
        """The name under which the regressions' requests are sent."""
        return self.name

    # The responses.

    def known_networks(self) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
        """Each region's network and the networks' names, unless the run must find them."""
        return named_networks(self.agreement)

    def largest_connectome(self) -> Connectome:
        """Before the run: with the known networks, or else with as many as it could find."""
        most = tuple(region % MOST_NETWORKS for region in range(self.agreement.regions))
        networks = self.known_networks() or (most, tuple(map(str, range(MOST_NETWORKS))))
        return Connectome(self.agreement, self.measure, *networks)

    def connectome(self, coordinator: Coordinator, design: Design, edges: Edges) -> Connectome:
        """With the known networks, or else with communities of the mean of these ``edges``."""
        if not (networks := self.known_networks()):
            layout = edges_of(self.agreement.regions)
            totals = summed_products(coordinator, design, edges)
            mean = np.zeros(len(layout), np.float32)
            mean[layout.between] = np.concatenate([t.y / np.maximum(t.people, 1) for t in totals])
            networks = find_networks(self.agreement, mean, self.scope.seed)
            require_few_networks(self.agreement.atlas, len(networks[1]))
        return Connectome(self.agreement, self.measure, *networks)

    def families(self, connectome: Connectome) -> Sequence[Family]:
        """The responses that are read from the scans."""
        responses = (each.responses for each in self.regressions(connectome))
        return [each for each in responses if isinstance(each, Family)]

    # What a site approves.

    def check(self) -> None:
        formula, count = self.formula, self.permutations
        if count is not None and not 1 <= count <= MOST_RESAMPLES:
            raise InputError(
                f"--permutations is {count}. Give 1 to {MOST_RESAMPLES:,}; 1,000 is usual."
            )
        require_few_networks(self.agreement.atlas)
        unlisted = [name for name, levels in formula.levels.items() if not levels]
        if unlisted and self.scope.planned:
            raise InputError(
                f"the sites must agree on the levels of {some(unlisted)}. List them under "
                f"[tasks.{self.name}.levels], the reference first."
            )

    def needs(self) -> Needs:
        families = self.families(self.largest_connectome())
        return Needs(
            windows=any(family.reads_windows for family in families),
            kept={kept for family in families for kept in family.kept},
            columns=self.columns,
        )

    def approved(self) -> tuple[object, ...]:
        """The values that a request may name, as its responses check them."""
        return self.formula, self.measure

    def details(self) -> Mapping[str, str]:
        """The options that an officer should read, by their titles."""
        levels = {
            f"Levels of {name}": ", ".join(each) for name, each in self.formula.levels.items()
        }
        return {"Formula": str(self.formula), **levels}

    def mandate(self) -> Mandate:
        formula, agreement = self.formula, self.agreement
        regressions = self.regressions(self.largest_connectome())
        kinds = [k for each in regressions[:1] for k in centring_requests(type(each.responses))]
        kinds += [kind for each in regressions for kind in each.requests()]
        rounds = MOST_CENTRING_ROUNDS + sum(each.rounds(formula, agreement) for each in regressions)
        if not self.known_networks():
            rounds += len(blocks(formula, Edges(measure=self.measure).size(agreement)))
        return Mandate(
            purpose=self.purpose,
            requests={self.step: list(dict.fromkeys(kinds))},
            allowed=self.scope.allowing(
                permutations=self.permutations or 0, approved=self.approved()
            ),
            rounds=rounds,
            details=self.details(),
        )

    def review(self, site: SiteData) -> list[str]:
        first = self.regressions(self.largest_connectome())[:1]
        observed = (each.responses.observe(site, self.formula) for each in first)
        return [warning for observations in observed for warning in observations.warnings()]

    # The run.

    def check_table(self, study: Study) -> None:
        if self.columns and self.is_formula_given:
            with at(study.path):
                check_table(self.formula, study)

    def formula_for(self, cohort: Cohort) -> Formula:
        """On one machine: the formula with its levels. It is refused if it cannot be estimated."""
        return estimable_formula(self.formula, rows_of(cohort.people))

    def options_for(self, formula: Formula) -> dict[str, Any]:
        """The options that spell out a formula from ``formula_for``, as a plan would."""
        return {"levels": formula.levels}

    def prepare(self, cohort: Cohort) -> tuple[SomeOptions, Cohort]:
        stated = self.options_for(self.formula_for(cohort)) if self.columns else {}
        return self.options.model_copy(update=stated), cohort

    def run_warnings(self, federation: Federation) -> Iterator[str]:
        """The warnings that any run with tests can have."""
        for site, reason in federation.dropped.items():
            yield f"Site {site} {reason}, and was dropped."
        if (count := self.permutations) and self.formula.terms and 1 / (1 + count) > LEVEL:
            yield f"With {count} permutations no corrected p-value can reach {LEVEL}. Use more."
        yield from lower_term_warnings(self.formula)
        if self.settings.analysis.adjust_for and self.columns:
            yield "analysis.adjust_for does not apply here. Add its columns to the formula."
        if not self.known_networks():
            yield (
                "The atlas names no networks, so these are communities of this study's mean "
                f"connectivity. {self.table_of_networks} gives each region's."
            )
