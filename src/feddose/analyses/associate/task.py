"""Any linear model on every edge and network pair, as if the people were pooled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from feddose.analyses.associate.options import AssociateOptions
from feddose.analyses.associate.result import (
    NUMBERS,
    Association,
    edge_results,
    model_warnings,
    pair_results,
    stated_design,
)
from feddose.analyses.formulas import require_listed_levels
from feddose.analyses.task import Home, Mandate, Needs, Task
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.splits import Split, families_of, has_relatives
from feddose.core.compute import versions
from feddose.core.errors import InputError
from feddose.core.progress import Progress
from feddose.core.wording import Line, TextTable, at, counted, some
from feddose.federation.coordinator import Federation
from feddose.federation.simulation import Simulation
from feddose.stats.connectome import (
    Edges,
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


class Associate(Task[AssociateOptions, Association]):
    name = "associate"
    needs_diagnosis = False

    @cached_property
    def formula(self) -> Formula:
        if self.options.formula is None:
            raise InputError(
                'There is no formula. Give --formula "diagnosis + age + sex", or write formula = '
                '"..." under [tasks.associate].'
            )
        return Formula.parse(self.options.formula, self.options.levels)

    @property
    def _edges(self) -> Edges:
        return Edges(measure=self.options.measure)

    def _pairs(self, networks: Sequence[int] = ()) -> NetworkPairs:
        """Without ``networks``, the atlas's, or else as many as could be found."""
        most = [at % MOST_NETWORKS for at in range(self.agreement.regions)]
        networks = networks or (named_networks(self.agreement) or [most])[0]
        return NetworkPairs(
            measure=self.options.measure,
            networks=tuple(networks),
            dynamic=self.settings.model.dynamic,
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
        if self.scope.planned:
            require_listed_levels(self.formula, self.name)

    def needs(self) -> Needs:
        dynamic = self.settings.model.dynamic
        kept = kept_for(self.options.measure, dynamic=dynamic)
        return Needs(windows=dynamic, kept=kept, columns=self.formula.variables)

    def mandate(self) -> Mandate:
        formula, options, agreement = self.formula, self.options, self.agreement
        pairs, edges = self._regressions(self._pairs())
        # A pair's row is text, and each site has three numbers for it.
        numbers = self._edges.size(agreement) * (len(NUMBERS) + 1)
        numbers += self._pairs().size(agreement) * (100 + 3 * len(self.scope.sites))
        levels = {f"Levels of {name}": ", ".join(each) for name, each in formula.levels.items()}
        return Mandate(
            purpose="fit a regression to every connection in the brain",
            requests={self.name: [about(AskMeans, Edges), *pairs.requests(), *edges.requests()]},
            allowed=self.scope.allowing(
                permutations=options.permutations, approved=(formula, options.measure)
            ),
            rounds=1 + pairs.rounds(formula, agreement) + 2 * edges.rounds(formula, agreement),
            result_numbers=len(formula.tests) * numbers,
            details={"Formula": str(formula), **levels},
        )

    def review(self, site: SiteData) -> list[str]:
        return Included.of(site, self.formula, self._edges).warnings()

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
        with federation.reporting(progress, "Fitting the model", self.mandate().rounds):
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

    def prepare(self, cohort: Cohort) -> tuple[AssociateOptions, Cohort]:
        formula = self.formula.settled(rows := rows_of(cohort.people))
        require_estimable(formula, rows)
        return self.options.model_copy(update={"levels": formula.levels}), cohort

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

    def write(self, folder: Path, result: Association, home: Home | None) -> None:
        # Late, since it brings Matplotlib, which no site needs.
        from feddose.analyses.associate.report import write_association

        write_association(folder, result)

    @staticmethod
    def summary(result: Association, out: Path) -> Iterator[Line]:
        whom = (
            f"{counted(result.people, 'person', 'people')} at {counted(len(result.sites), 'site')}"
        )
        yield f"{result.study}: {whom}, and {result.left_out:,} left out for a missing value"
        yield TextTable(
            ["Term", "Network pairs (corrected p <= 0.05)", "Edges (q <= 0.05)", "Edges (Holm)"],
            (
                [
                    each.term,
                    *(
                        "withheld" if each.withheld else f"{n:,}"
                        for n in (
                            result.pairs_found(each.term),
                            each.edges_by_q,
                            each.edges_by_holm,
                        )
                    ),
                ]
                for each in result.terms
            ),
        )
