"""Each person's edges and network measures, written where their scans are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from feddose.analyses.export.harmonisation import (
    FILE,
    WHOM,
    ExportedEdges,
    ExportedPairs,
    FittedPeople,
    Harmonisation,
    fitted_model,
    read_harmonisation,
)
from feddose.analyses.export.options import ExportOptions
from feddose.analyses.export.tables import Tables
from feddose.analyses.regression import RegressionTask
from feddose.analyses.task import OTHER_ROUNDS, Home, Mandate, Resolved
from feddose.cohort.holding import Cohort, SiteData
from feddose.core.compute import versions
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.message import Result, require
from feddose.core.progress import Progress
from feddose.core.wording import Line, at, counted, quote, some
from feddose.federation.coordinator import Coordinator, Federation
from feddose.federation.simulation import Simulation
from feddose.federation.state import Memory
from feddose.report.page import render
from feddose.stats.centring import centre
from feddose.stats.combat import LEAST_FITTED, CombatModel
from feddose.stats.estimability import check_table, estimable_formula, lost_terms
from feddose.stats.families import Connectome, Measure
from feddose.stats.fit import Regression
from feddose.stats.formula import Formula
from feddose.stats.values import rows_of, values_of
from feddose.study.load import Study
from feddose.study.spec.settings import Settings

#: The columns that are kept by default, each with its attribute of a participant.
_USUAL = {"diagnosis": "label", "age": "age", "sex": "sex"}
_KEEPING = "The columns that ComBat keeps (--keep) are its formula"


class Exported(Result):
    """What was exported. ``people`` is known only where the files are."""

    networks: tuple[int, ...]
    network_names: tuple[str, ...]
    harmonisation: Harmonisation | None = None
    #: The kept columns' tests whose slopes the saved harmonisation lacks, each with the reason.
    withheld: dict[str, str] = {}  # noqa: RUF012
    people: int | None = None


class Export(RegressionTask[ExportOptions, Exported]):
    """Its formula is the columns whose effects ComBat keeps."""

    name = "export"
    purpose = "write each person's connections into files that stay at this site"

    @classmethod
    def resolve(cls, options: ExportOptions, asked: Settings) -> Resolved[ExportOptions]:
        """A harmonisation that is joined settles all the other options."""
        if options.join is None:
            return Resolved(options)
        saved = read_harmonisation(path := Path(options.join).resolve())
        formula = saved.design.formula
        fixed = {
            "harmonise": True,
            "measure": saved.measure,
            "fit_on": saved.fit_on,
            "keep": formula.variables,
        }
        for key, given in options.model_dump(mode="json", exclude_unset=True).items():
            if fixed.get(key, given) != given:
                raise InputError(
                    f"{path} was fitted with {key} = {fixed[key]!r}. Leave that option out."
                )
        options = options.model_copy(update=fixed | {"levels": formula.levels, "join": str(path)})
        return Resolved(options, saved.agreement(asked), {"join": saved.digest})

    @cached_property
    def formula(self) -> Formula:
        options = self.options
        usual = [name for name in _USUAL if name != "diagnosis" or options.fit_on == "everybody"]
        kept = usual if options.keep is None else options.keep
        return Formula.adding(kept, options.levels) if options.harmonise else Formula.adding(())

    @property
    def edges(self) -> ExportedEdges:
        return ExportedEdges(measure=self.options.measure, fit_on=self.options.fit_on)

    @property
    def measure(self) -> Measure:
        return self.options.measure

    def _pairs(self, networks: tuple[int, ...]) -> ExportedPairs:
        dynamic = self.settings.model.dynamic
        return ExportedPairs(**dict(self.edges), networks=networks, dynamic=dynamic)

    def families(self, connectome: Connectome) -> tuple[ExportedEdges, ExportedPairs]:
        return self.edges, self._pairs(connectome.networks)

    def regressions(self, connectome: Connectome) -> list[Regression]:
        """The pairs' tests show which slopes a saved harmonisation must leave out."""
        edges, pairs = self.families(connectome)
        asked = [Regression(edges, tested=()), *[Regression(pairs)] * self.options.harmonise]
        return asked if self.sums else []

    @property
    def sums(self) -> bool:
        """Whether anything leaves a site: for ComBat, or to find networks in the mean edges."""
        options = self.options
        return not options.join and (options.harmonise or not self.known_networks())

    def check(self) -> None:
        options = self.options
        super().check()
        if not options.harmonise and (options.keep or options.fit_on != "everybody"):
            raise InputError(
                "--keep and --fit-on say how to harmonise. Add --harmonise (harmonise = true), "
                "or leave them out."
            )
        if self.formula.names_diagnosis and options.fit_on == "controls":
            raise InputError(
                "A fit on controls alone leaves the diagnosis's effect as it is, and cannot "
                "estimate it. Leave diagnosis out of --keep."
            )
        if options.join and len(self.scope.planned) > 1:
            raise InputError("an export that joins takes its settings from there. Plan it alone.")

    def approved(self) -> tuple[object, ...]:
        return *super().approved(), self.options.fit_on

    def details(self) -> dict[str, str]:
        options, kept = self.options, str(self.formula) or "nothing"
        how = "as fitted before" if options.join else f"fitted on {options.fit_on}"
        return {"Harmonisation": f"ComBat, {how}, keeping {kept}"} if options.harmonise else {}

    def mandate(self) -> Mandate:
        handed_on = (
            f"The lead may hand {FILE} to later sites. It holds exact totals, with which someone "
            "who has a person's scan can often tell that this person took part."
        )
        mandate, notices = super().mandate(), [handed_on] * (self.sums and self.options.harmonise)
        return replace(mandate, rounds=mandate.rounds + OTHER_ROUNDS, notices=notices)

    def review(self, site: SiteData) -> list[str]:
        values_of(self.formula, rows_of(site.people))
        fit = FittedPeople(site, self.options.fit_on, self.formula)
        return fit.warnings() if self.options.harmonise else []

    def check_table(self, study: Study) -> None:
        if self.options.keep and not self.options.join:
            with at(_KEEPING):
                check_table(self.formula, study)

    def formula_for(self, cohort: Cohort) -> Formula:
        """By default it lacks the usual columns in which the fitted people do not differ."""
        options, formula = self.options, self.formula
        fitted = (site.people.take(self.edges.eligible(site)) for site in cohort.sites())
        if not (rows := [person for people in fitted for person in rows_of(people)]):
            raise InputError(
                f"ComBat needs a site with {LEAST_FITTED} or more {WHOM[options.fit_on]}, and "
                "there is none. Check the sites and diagnoses with feddose check."
            )
        if options.keep is None:
            held = {key: {getattr(row, _USUAL[key]) for row, *_ in rows} for key in formula.names}
            formula = formula.without([key for key in held if len(held[key] - {None}) < 2])
        with at(_KEEPING):
            if not options.join:
                return estimable_formula(formula, rows)
            values_of(formula, rows)
        return formula

    def options_for(self, formula: Formula) -> dict[str, Any]:
        return super().options_for(formula) | {"keep": tuple(formula.variables)}

    def prepare(self, cohort: Cohort) -> tuple[ExportOptions, Cohort]:
        if self.options.harmonise and not self.columns:
            # ComBat needs people even where it keeps nothing.
            self.formula_for(cohort)
        return super().prepare(cohort)

    def run(self, federation: Federation, progress: Progress) -> Exported:
        if self.options.join:
            return _exported_with(self._joined(str(self.options.join)))
        coordinator = federation.coordinator(self.step, self.scope.everybody)
        if self.options.harmonise:
            rounds = self.mandate().rounds - OTHER_ROUNDS
            with federation.reporting(progress, "Harmonising", rounds):
                return self._harmonised(coordinator)
        connectome = self.largest_connectome()
        if self.sums:
            design = centre(coordinator, self.formula, self.edges).design
            connectome = self.connectome(coordinator, design, self.edges)
        return Exported(networks=connectome.networks, network_names=connectome.network_names)

    def _joined(self, file: str) -> Harmonisation:
        """The saved harmonisation, which must still be the one that a plan named."""
        saved = read_harmonisation(path := self.scope.path_of(file))
        if file in self.scope.files and saved.digest != file:
            raise InputError(
                f"{path} is no longer the harmonisation that the sites approved. Put that one "
                "back, or propose a new plan."
            )
        return saved

    def preview(self, federation: Federation, progress: Progress) -> None:
        if self.sums:
            self.run(federation, progress)

    def _harmonised(self, coordinator: Coordinator) -> Exported:
        centred, dynamics = centre(coordinator, self.formula, self.edges), []
        connectome = self.connectome(coordinator, centred.design, self.edges)
        pairs = self._pairs(connectome.networks)
        edges, estimable = fitted_model(coordinator, centred.design, self.edges)
        if self.settings.model.dynamic:
            whole, _ = fitted_model(coordinator, centred.design, pairs)
            spans = np.arange(len(whole.deviation)).reshape(-1, len(pairs.pairs))[1:]
            dynamics = [
                CombatModel(slopes=whole.slopes[:, s], deviation=whole.deviation[s]) for s in spans
            ]
        shared = Harmonisation(
            measure=self.measure,
            fit_on=self.options.fit_on,
            atlas=self.agreement.atlas,
            connectivity=self.settings.connectivity,
            networks=connectome.networks,
            network_names=connectome.network_names,
            design=centred.design,
            sites=centred.sites,
            people=centred.people,
            edges=edges,
            dynamics=tuple(dynamics),
        )
        warnings = []
        if lost := lost_terms(self.formula, estimable):
            warnings.append(
                f"ComBat could not keep {some(lost)}, which no site's sums tell from the site and "
                "the other columns. If the sites differ in it, its effect was removed with theirs."
            )
        if len(shared.sites) == 1:
            warnings.append(
                f"Only site {quote(shared.sites[0])} is in the fit, so its values are unchanged. "
                "Other sites are harmonised to it, now or with --join."
            )
        withheld: Mapping[str, str] = {}
        if self.formula.terms and self.scope.exact:
            withheld = Regression(pairs).fit(coordinator, centred).withheld
        warnings += (
            f"The saved harmonisation does not keep {quote(name)}: {reason}."
            for name, reason in withheld.items()
        )
        return _exported_with(shared, *warnings).model_copy(update={"withheld": withheld})

    def _at_home(self, result: Exported, sites: Sequence[SiteData]) -> Exported:
        """The result, with the count and the warnings that only the people's holder has."""
        result = result.model_copy(update={"people": sum(len(site.people) for site in sites)})
        return result.with_warnings(*(each for site in sites for each in self.review(site)))

    def simulate(self, simulation: Simulation, progress: Progress) -> Exported:
        sites = [site.data for site in simulation.sites.values()]
        return self._at_home(super().simulate(simulation, progress), sites)

    def _write_people(self, folder: Path, result: Exported, home: Home) -> None:
        """Check what the lead sent against the plan, and write these sites' people."""
        options, shared, alone = self.options, result.harmonisation, None
        require(bool(shared) == options.harmonise, "harmonisation")
        if shared:
            sent = shared.design.formula, shared.measure, shared.fit_on
            require(sent == self.approved(), "harmonisation")
            shared.check(self.agreement)
            alone = shared.sites[0] if len(shared.sites) == 1 and not options.join else None
        measures = self._pairs(result.networks)
        measures.check(self.mandate().allowed)
        require(max(result.networks) < len(result.network_names), "networks")
        # After the last round, a site still has the pairs' measures that it summed.
        after = home.at.model_copy(update={"round": self.mandate().rounds})
        tables = Tables(self.agreement, measures, result.network_names, shared, alone)
        tables.write(folder, [(site.data, Memory(site.store, after)) for site in home.sites])

    def write(self, folder: Path, result: Exported, home: Home | None) -> None:
        if home and self.scope.planned:
            (site,) = (each.data for each in home.sites)
            result = self._at_home(result, [site]).shareable(site.minimum_group)
        if home:
            self._write_people(folder, result, home)
        if result.harmonisation and self.scope.exact:
            result.harmonisation.without(result.withheld).write(folder)
        text = render(
            Path(__file__).with_name("export.md.j2"),
            task=self,
            result=result,
            saved=FILE,
            version=versions()["feddose"],
        )
        write_atomically(folder / "README.md", text)

    @staticmethod
    def summary(result: Exported, out: Path) -> Iterator[Line]:
        regions, networks = len(result.networks), counted(len(result.network_names), "network")
        people = counted(result.people or 0, "person", "people")
        yield f"{people}, {counted(regions * (regions - 1) // 2, 'edge')} and {networks}."
        if shared := result.harmonisation:
            kept = ", ".join(shared.design.formula.names) or "no covariate"
            sites = counted(len(shared.sites), "site")
            yield f"Harmonised by ComBat, fitted on {shared.fit_on} at {sites}, keeping {kept}."
            yield "Do not cross-validate a predictor on these values: harmonising first leaks."
        yield f"Files: {out}\nHow to read them: {out / 'README.md'}"


def _exported_with(shared: Harmonisation, *warnings: str) -> Exported:
    """The result of an export under this harmonisation."""
    if lost := int((~shared.edges.varies).sum()):
        warnings += (
            f"The harmonised values of {counted(lost, 'edge')} are written as missing: too few of "
            "the people in the fit have them, or they do not vary.",
        )
    networks, names = shared.networks, shared.network_names
    return Exported(networks=networks, network_names=names, harmonisation=shared, warnings=warnings)
