"""Any linear model on every edge and every family of responses, as if the people were pooled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from feddose.analyses.associate.options import AssociateOptions
from feddose.analyses.associate.result import (
    Association,
    family_rows,
    model_warnings,
    stated_design,
    term_summaries,
)
from feddose.analyses.regression import RegressionTask
from feddose.analyses.task import Home, Mandate
from feddose.cohort.splits import families_of, has_relatives
from feddose.core.compute import versions
from feddose.core.errors import InputError
from feddose.core.progress import Progress
from feddose.core.wording import Line, TextTable, counted, some
from feddose.federation.coordinator import Federation
from feddose.federation.simulation import Simulation
from feddose.stats.estimability import lost_terms
from feddose.stats.families import Connectome, Measure, listed_families
from feddose.stats.families.edges import Edges
from feddose.stats.families.network_pairs import NetworkPairs
from feddose.stats.fit import Fit, Regression, centre
from feddose.stats.formula import Formula, inestimable, rows_of
from feddose.stats.rows import LEVEL, NUMBERS

#: A row is sent to the sites as text, which takes about as much room as this many numbers.
_ROW_SIZE = 100


class Associate(RegressionTask[AssociateOptions, Association]):
    name = "associate"
    purpose = "fit a regression to every connection in the brain"

    @cached_property
    def formula(self) -> Formula:
        if self.options.formula is None:
            raise InputError(
                'There is no formula. Give --formula "diagnosis + age + sex", or write formula = '
                '"..." under [tasks.associate].'
            )
        return Formula.parse(self.options.formula, self.options.levels)

    @property
    def measure(self) -> Measure:
        return self.options.measure

    @property
    def permutations(self) -> int:
        return self.options.permutations

    def regressions(self, connectome: Connectome) -> list[Regression]:
        """The edges' and then each listed family's. Only the families are resampled."""
        several = len(self.scope.sites) > 1
        stated = several and self.options.site_rows
        families = [
            Regression(kind.of(connectome), self.permutations, several, site_estimates=stated)
            for kind in listed_families()
        ]
        return [Regression(Edges.of(connectome), heterogeneity=several), *families]

    def mandate(self) -> Mandate:
        edges, *others = (f.size(self.agreement) for f in self.families(self.largest_connectome()))
        # Beside each row, each site has three numbers.
        numbers = edges * (len(NUMBERS) + 1) + sum(others) * (_ROW_SIZE + 3 * len(self.scope.sites))
        return replace(super().mandate(), result_numbers=len(self.formula.tests) * numbers)

    def run(self, federation: Federation, progress: Progress) -> Association:
        coordinator = federation.coordinator(self.step, self.scope.everybody)
        with federation.reporting(progress, "Fitting the model", self.mandate().rounds):
            centred = centre(coordinator, self.formula, edges := Edges(measure=self.measure))
            connectome = self.connectome(coordinator, centred.design, edges)
            of_edges, *regressions = self.regressions(connectome)
            fits = [each.fit(coordinator, centred) for each in regressions]
            self._require_estimated(federation, fits[0])
            edge_fit = of_edges.fit(coordinator, centred)
        fitted = list(zip(self.families(connectome)[1:], fits, strict=True))
        rows = {family.name: family_rows(fit, family.labels(connectome)) for family, fit in fitted}
        terms = term_summaries(edge_fit)
        return Association(
            study=self.scope.study,
            seed=self.scope.seed,
            permutations=self.permutations,
            measure=self.measure,
            design=stated_design(centred, fits[0].withheld, federation.minimum_group),
            settings=self.settings,
            atlas=self.agreement.atlas,
            network_names=connectome.network_names,
            measures=NetworkPairs.of(connectome).measures(self.agreement),
            networks=connectome.networks,
            people=centred.people,
            left_out=centred.left_out,
            sites=dict.fromkeys(centred.sites),
            terms=terms,
            edges=edge_fit.table,
            site_estimates={family.name: dict(fit.by_site) for family, fit in fitted},
            warnings=(
                *model_warnings(centred, terms),
                *_site_warnings(federation.sites, centred.sites, list(fits[0].by_site)),
                *self.run_warnings(federation),
            ),
            versions=versions(),
            command=self.scope.command,
            **rows,
        )

    def _require_estimated(self, federation: Federation, fit: Fit) -> None:
        # A preview has one site, in which a term need not vary.
        is_preview = len(federation.channel.sites) != len(self.scope.sites)
        if not is_preview and (lost := lost_terms(self.formula, fit.estimable)):
            raise inestimable(
                lost[-1],
                "among the people whom the sites can use, it varies within no site, or follows "
                "from the other terms",
            )

    def simulate(self, simulation: Simulation, progress: Progress) -> Association:
        """Whoever runs it holds the data, so each site's people are counted."""
        result, people = super().simulate(simulation, progress), simulation.cohort.people
        is_known = np.isfinite(self.formula.values(rows_of(people)))
        used = people.take(np.flatnonzero(is_known.all(axis=1)))
        if not has_relatives(people) and len(families_of(used)) < len(used):
            result = result.with_warnings(
                "Near-identical scans count as separate people in the standard errors. List one "
                "of each under exclude.participants, or name a family under [columns]."
            )
        counts = {
            "sites": dict(Counter(used.sites)),
            "left_out": len(people) - len(used),
            "excluded": simulation.cohort.excluded_kinds(),
            "relatives": has_relatives(people),
        }
        return result.model_copy(update=counts)

    def write(self, folder: Path, result: Association, home: Home | None) -> None:
        # Late, since it brings Matplotlib, which no site needs.
        from feddose.analyses.associate.report import write_association

        write_association(folder, result)

    @staticmethod
    def summary(result: Association, out: Path) -> Iterator[Line]:
        people, sites = (
            counted(result.people, "person", "people"),
            counted(len(result.sites), "site"),
        )
        left_out = f"{result.left_out:,} left out for a missing value"
        yield f"{result.study}: {people} at {sites}, and {left_out}"
        families, rows = result.families, []
        for each in result.terms:
            counts = [*result.finding_counts(each.term), each.edges_by_q, each.edges_by_holm]
            rows.append([each.term, *("withheld" if each.withheld else f"{n:,}" for n in counts)])
        titles = [f"{family.title} (corrected p <= {LEVEL})" for family in families]
        yield TextTable(["Term", *titles, f"Edges (q <= {LEVEL})", "Edges (Holm)"], rows)


def _site_warnings(
    sites: Sequence[str], used: Sequence[str], stated: Sequence[str]
) -> Iterator[str]:
    """About the sites that were not ``used``, or that have not ``stated`` their estimates."""
    if idle := [site for site in sites if site not in used]:
        yield (
            f"Nobody is used of {some(idle, 20)}: it is under its minimum group, or nobody "
            "there has every column."
        )
    if stated and (private := [site for site in used if site not in stated]):
        yield f"The forest plots lack {some(private, 20)}, whose own estimates stay at home."
