"""Any linear model on every edge and network pair, as if the people were pooled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from feddose.analyses.associate.result import (
    NUMBERS,
    Association,
    edge_results,
    model_warnings,
    pair_results,
    stated_design,
)
from feddose.analyses.formulas import require_listed_levels, with_formula
from feddose.analyses.task import Requests, Task, with_warnings
from feddose.cohort.disclosure import shareable_counts, unless_few
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.splits import Split, families_of, has_relatives
from feddose.connectivity.cache import Kept
from feddose.core.compute import versions
from feddose.core.errors import InputError
from feddose.core.progress import Progress
from feddose.core.wording import at, some
from feddose.federation.coordinator import Federation
from feddose.federation.request import Terms
from feddose.federation.simulation import Simulation
from feddose.stats.connectome import (
    Edges,
    Measure,
    NetworkPairs,
    kept_for,
    named_networks,
    networks_of,
    require_few_networks,
)
from feddose.stats.estimability import check_table, lost_terms, require_estimable
from feddose.stats.fit import LEVEL, Regression, centre, require_resamples
from feddose.stats.formula import Formula, inestimable, rows_of
from feddose.stats.requests import AskMeans, about
from feddose.stats.responses import Included
from feddose.study.limits import MOST_NETWORKS
from feddose.study.load import Study
from feddose.study.spec.settings import Table

#: Of the edges' numbers, in the result that each site is sent. They fill over half a message.
_MOST_SENT = 80_000_000


class AssociateOptions(Table):
    #: Such as "diagnosis*sex + age". A plan lists each other factor's levels in a table ``levels``.
    formula: Formula
    #: Fisher's z of Pearson's correlation, or the entries of the matrix logarithm.
    measure: Measure = "correlation"
    #: The resamples from which the network pairs' corrected p-values come.
    permutations: Annotated[int, Field(strict=True)] = 1000
    #: Whether each site is asked for its own estimates, for the forest plots.
    site_rows: bool = True


class Associate(Task[AssociateOptions, Association]):
    name = "associate"
    purpose = "fit a regression to every connection in the brain"
    options_type = AssociateOptions
    needs_diagnosis = False
    refuses_epsilon = True

    @classmethod
    def proposed(cls, table: dict[str, Any], source: Path) -> dict[str, Any]:
        if "formula" not in table:
            raise InputError(
                'There is no formula. Give --formula "diagnosis + age + sex", or write formula = '
                '"..." under [tasks.associate].'
            )
        return with_formula(table, cls.name)

    @property
    def formula(self) -> Formula:
        return self.options.formula

    @property
    def _edges(self) -> Edges:
        return Edges(measure=self.options.measure)

    def _pairs(self, networks: Sequence[int] = ()) -> NetworkPairs:
        """Without ``networks``, the atlas's, or else as many as could be found."""
        most = [at % MOST_NETWORKS for at in range(self.agreement.regions)]
        networks = networks or (named_networks(self.agreement) or [most])[0]
        return NetworkPairs(
            measure=self.options.measure, networks=tuple(networks), dynamic=self.reads_windows()
        )

    def _regressions(self, pairs: NetworkPairs) -> tuple[Regression, Regression]:
        several = len(self.scope.sites) > 1
        return (
            Regression(
                pairs, self.options.permutations, several, several and self.options.site_rows
            ),
            Regression(self._edges, spread=several),
        )

    def check(self) -> None:
        if not self.formula.terms:
            raise InputError("The formula has no term.")
        require_resamples(self.options.permutations)
        require_few_networks(self.agreement.atlas)

    def check_in_consortium(self, others: Sequence[str]) -> None:
        require_listed_levels(self.formula, self.name)

    def reads_windows(self) -> bool:
        return self.settings.model.dynamic

    def keeps(self) -> set[Kept]:
        return kept_for(self.options.measure, dynamic=self.reads_windows())

    def requests(self) -> Requests:
        pairs, edges = self._regressions(self._pairs())
        return {self.name: [about(AskMeans, Edges), *pairs.requests(), *edges.requests()]}

    def rounds(self) -> int:
        both = self._regressions(self._pairs())
        pairs, edges = (each.rounds(self.formula, self.agreement) for each in both)
        return 1 + pairs + 2 * edges

    def result_numbers(self) -> int:
        # A pair's row is text, and each site has three numbers for it.
        edges = self._edges.size(self.agreement) * (len(NUMBERS) + 1)
        pairs = self._pairs().size(self.agreement) * (100 + 3 * len(self.scope.sites))
        return len(self.formula.tests) * (edges + pairs)

    def summed_columns(self) -> list[str]:
        return self.formula.variables

    def check_at_site(self, site: SiteData) -> None:
        self.formula.values(rows_of(site.people))

    def site_warnings(self, site: SiteData) -> list[str]:
        return Included.of(site, self.formula, self._edges).warnings()

    def particulars(self) -> dict[str, str]:
        levels = {f"Levels of {k}": ", ".join(own) for k, own in self.formula.levels.items()}
        return {"Formula": str(self.formula), **levels}

    def terms(self) -> Terms:
        approved = self.formula, self.options.measure
        return replace(super().terms(), permutations=self.options.permutations, approved=approved)

    def _warnings(
        self, federation: Federation, used: Sequence[str], stated: Sequence[str]
    ) -> Iterator[str]:
        dropped, permutations = federation.dropped, self.options.permutations
        yield from (f"Site {site} {reason}, and was dropped." for site, reason in dropped.items())
        if idle := [site for site in federation.sites if site not in used]:
            yield (
                f"Nobody is used of {some(idle, 20)}: it is under its minimum group, or nobody "
                "there has every column."
            )
        if stated and (private := [site for site in used if site not in stated]):
            yield f"The forest plots lack {some(private, 20)}, whose own estimates stay at home."
        if 1 / (1 + permutations) > LEVEL:
            yield f"With {permutations} permutations no pair's p-value can reach {LEVEL}. Use more."
        if self.settings.analysis.adjust_for:
            yield "analysis.adjust_for does not apply here. Add its columns to the formula."
        if not named_networks(self.agreement):
            yield (
                "The atlas names no networks, so these are communities of this study's mean "
                "connectivity. edges.tsv gives each region's."
            )

    def run(self, federation: Federation, progress: Progress) -> Association:
        coordinator = federation.coordinator(self.name, Split(seed=self.scope.seed))
        with federation.reporting(progress, "Fitting the model", self.rounds()):
            centred = centre(coordinator, self.formula, self._edges)
            networks, names = networks_of(coordinator, centred.design, self._edges)
            of_pairs, of_edges = self._regressions(pairs := self._pairs(networks))
            pair_fit = of_pairs.fit(coordinator, centred)
            # A preview has one site, in which a term need not vary.
            whole = len(federation.channel.sites) == len(self.scope.sites)
            if whole and (lost := lost_terms(self.formula, pair_fit.estimable)):
                raise inestimable(
                    lost[-1],
                    "among the people whom the sites can use, it varies within no site, or follows "
                    "from the other terms",
                )
            edges, terms = edge_results(of_edges.fit(coordinator, centred))
        measures = pairs.names(self.agreement)
        return Association(
            study=self.scope.study,
            seed=self.scope.seed,
            permutations=self.options.permutations,
            measure=self.options.measure,
            design=stated_design(centred, pair_fit.withheld, federation.minimum_group),
            settings=self.settings,
            atlas=self.agreement.atlas,
            network_names=names,
            measures=measures,
            networks=networks,
            people=centred.people,
            left_out=centred.left_out,
            sites=dict.fromkeys(centred.sites),
            terms=terms,
            network_pairs=tuple(pair_results(pair_fit, pairs, names, measures)),
            edges=edges,
            by_site=dict(pair_fit.by_site),
            warnings=(
                *model_warnings(centred, terms),
                *self._warnings(federation, centred.sites, list(pair_fit.by_site)),
            ),
            versions=versions(),
            command=self.scope.command,
        )

    def check_table(self, study: Study) -> None:
        with at(study.path):
            check_table(self.formula, study)

    def settled(self, cohort: Cohort) -> AssociateOptions:
        formula = self.formula.settled(rows := rows_of(cohort.people))
        require_estimable(formula, rows)
        return self.options.model_copy(update={"formula": formula})

    def simulate(self, simulation: Simulation, progress: Progress) -> Association:
        """Whoever runs it holds the data, so each site's people are counted."""
        found, people = self.run(simulation.federation, progress), simulation.cohort.people
        filled = np.isfinite(self.formula.values(rows_of(people)))
        used = people.take(np.flatnonzero(filled.all(axis=1)))
        warnings = [*found.warnings, *simulation.cohort.warnings]
        if not has_relatives(people) and len(families_of(used)) < len(used):
            warnings.append(
                "Near-identical scans count as separate people in the standard errors. List one "
                "of each under exclude.participants, or name a family under [columns]."
            )
        known = {
            "sites": dict(Counter(used.sites)),
            "left_out": len(people) - len(used),
            "excluded": simulation.cohort.excluded_kinds(),
            "relatives": has_relatives(people),
            "warnings": tuple(warnings),
        }
        return found.model_copy(update=known)

    def for_readers(self, result: Association, minimum: int) -> Association:
        counts = {
            "sites": shareable_counts(result.sites, minimum),
            "left_out": unless_few(result.left_out, minimum),
            "excluded": {kind: unless_few(n, minimum) for kind, n in result.excluded.items()},
        }
        return super().for_readers(result, minimum).model_copy(update=counts)

    def for_sites(self, result: Association) -> Association:
        if sum(each.size for each in result.edges.values()) <= _MOST_SENT:
            return result
        warning = "edges.tsv is too large to send to the sites. Ask the lead for it."
        return with_warnings(result.model_copy(update={"edges": {}}), warning)

    def write(self, folder: Path, result: Association) -> None:
        # Late, since it brings Matplotlib, which no site needs.
        from feddose.analyses.associate.report import write_association

        write_association(folder, result)
