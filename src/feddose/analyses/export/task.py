"""Each person's edges and network measures, written where their scans are."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from feddose.analyses.export.harmonisation import (
    FILE,
    WHOM,
    ExportedEdges,
    ExportedPairs,
    Harmonisation,
    SiteFit,
    fitted_model,
    read_harmonisation,
)
from feddose.analyses.export.options import ExportOptions
from feddose.analyses.export.tables import Tables
from feddose.analyses.task import OTHER_ROUNDS, Home, Mandate, Needs, Resolved, Task
from feddose.cohort.holding import Cohort, SiteData
from feddose.cohort.splits import Split
from feddose.core.compute import versions
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.message import Result, require
from feddose.core.progress import Progress
from feddose.core.wording import Line, at, counted, quote, some
from feddose.federation.coordinator import Coordinator, Federation
from feddose.federation.request import RequestTypes
from feddose.federation.simulation import Simulation
from feddose.federation.state import Memory
from feddose.report.page import render
from feddose.stats.combat import LEAST_FITTED, CombatModel
from feddose.stats.connectome import (
    kept_for,
    named_networks,
    networks_of,
    require_few_networks,
)
from feddose.stats.estimability import check_table, lost_terms, require_estimable
from feddose.stats.fit import Regression, centre
from feddose.stats.formula import Formula, rows_of
from feddose.stats.requests import AskMeans, AskProducts, about, blocks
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


class Export(Task[ExportOptions, Exported]):
    name = "export"
    needs_diagnosis = False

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

    def _pairs(self, networks: tuple[int, ...]) -> ExportedPairs:
        return ExportedPairs(
            **dict(self.edges), networks=networks, dynamic=self.settings.model.dynamic
        )

    @property
    def sums(self) -> bool:
        """Whether anything leaves a site: for ComBat, or to find networks in the mean edges."""
        options = self.options
        return not options.join and (options.harmonise or not named_networks(self.agreement))

    def check(self) -> None:
        options = self.options
        require_few_networks(self.agreement.atlas)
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

    def needs(self) -> Needs:
        dynamic = self.settings.model.dynamic
        kept = kept_for(self.options.measure, dynamic=dynamic)
        return Needs(windows=dynamic, kept=kept, columns=self.formula.variables)

    def mandate(self) -> Mandate:
        options, formula, details = self.options, self.formula, {}
        kinds: RequestTypes = [about(AskMeans, ExportedEdges), about(AskProducts, ExportedEdges)]
        if options.harmonise:
            kinds += Regression(self._pairs((0,))).requests()
            how = "as fitted before" if options.join else f"fitted on {options.fit_on}"
            details["Harmonisation"] = f"ComBat, {how}, keeping {str(formula) or 'nothing'}"
        handed_on = (
            f"The lead may hand {FILE} to later sites. It holds exact totals, with which someone "
            "who has a person's scan can often tell that this person took part."
        )
        return Mandate(
            purpose="write each person's connections into files that stay at this site",
            requests={self.name: kinds if self.sums else []},
            allowed=self.scope.allowing(approved=(formula, options.measure, options.fit_on)),
            rounds=OTHER_ROUNDS + 2 * len(blocks(formula, self.edges.size(self.agreement))),
            details=details,
            notices=[handed_on] * (self.sums and options.harmonise),
        )

    def review(self, site: SiteData) -> list[str]:
        self.formula.values(rows_of(site.people))
        fit = SiteFit(site, self.options.fit_on, self.formula)
        return fit.warnings() if self.options.harmonise else []

    def check_table(self, study: Study) -> None:
        if self.options.keep and not self.options.join:
            with at(_KEEPING):
                check_table(self.formula, study)

    def prepare(self, cohort: Cohort) -> tuple[ExportOptions, Cohort]:
        options, formula = self.options, self.formula
        if not options.harmonise:
            return options, cohort
        sites = cohort.sites()
        rows = [own for s in sites for own in rows_of(s.people.take(self.edges.eligible(s)))]
        if not rows:
            raise InputError(
                f"ComBat needs a site with {LEAST_FITTED} or more {WHOM[options.fit_on]}, and "
                "there is none. Check the sites and diagnoses with feddose check."
            )
        if options.keep is None:
            held = {key: {getattr(own[0], _USUAL[key]) for own in rows} for key in formula.names}
            formula = formula.without([key for key in held if len(held[key] - {None}) < 2])
        with at(_KEEPING):
            if options.join:
                formula.values(rows)
            elif (formula := formula.settled(rows)).terms:
                require_estimable(formula, rows)
        settled = {"keep": tuple(formula.variables), "levels": formula.levels}
        return options.model_copy(update=settled), cohort

    def run(self, federation: Federation, progress: Progress) -> Exported:
        if self.options.join:
            return _with(self._joined(str(self.options.join)))
        coordinator = federation.coordinator(self.name, Split(seed=self.scope.seed))
        if self.options.harmonise:
            with federation.reporting(
                progress, "Harmonising", self.mandate().rounds - OTHER_ROUNDS
            ):
                return self._harmonised(coordinator)
        networks, names = named_networks(self.agreement) or networks_of(
            coordinator, centre(coordinator, self.formula, self.edges).design, self.edges
        )
        return Exported(networks=networks, network_names=names)

    def _joined(self, file: str) -> Harmonisation:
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
        networks, names = networks_of(coordinator, centred.design, self.edges)
        edges, estimable = fitted_model(coordinator, centred.design, self.edges)
        if self.settings.model.dynamic:
            pairs = self._pairs(networks)
            whole, _ = fitted_model(coordinator, centred.design, pairs)
            spans = np.arange(len(whole.deviation)).reshape(-1, len(pairs.pairs))[1:]
            dynamics = [
                CombatModel(slopes=whole.slopes[:, s], deviation=whole.deviation[s]) for s in spans
            ]
        shared = Harmonisation(
            **dict(self.edges),
            atlas=self.agreement.atlas,
            connectivity=self.settings.connectivity,
            networks=networks,
            network_names=names,
            design=centred.design,
            sites=centred.sites,
            people=centred.people,
            edges=edges,
            dynamics=tuple(dynamics),
        )
        found = []
        if lost := lost_terms(self.formula, estimable):
            found.append(
                f"ComBat could not keep {some(lost)}, which no site's sums tell from the site and "
                "the other columns. If the sites differ in it, its effect was removed with theirs."
            )
        if len(shared.sites) == 1:
            found.append(
                f"Only site {quote(shared.sites[0])} is in the fit, so its values are unchanged. "
                "Other sites are harmonised to it, now or with --join."
            )
        withheld: Mapping[str, str] = {}
        if self.formula.terms and self.scope.exact:
            withheld = Regression(self._pairs(networks)).fit(coordinator, centred).withheld
        found += (
            f"The saved harmonisation does not keep {quote(name)}: {reason}."
            for name, reason in withheld.items()
        )
        return _with(shared, *found).model_copy(update={"withheld": withheld})

    def _at_home(self, result: Exported, sites: Sequence[SiteData]) -> Exported:
        result = result.model_copy(update={"people": sum(len(site.people) for site in sites)})
        return result.with_warnings(*(each for site in sites for each in self.review(site)))

    def simulate(self, simulation: Simulation, progress: Progress) -> Exported:
        sites = [site.data for site in simulation.sites.values()]
        return self._at_home(super().simulate(simulation, progress), sites)

    def _write_people(self, folder: Path, result: Exported, home: Home) -> None:
        options, shared, alone = self.options, result.harmonisation, None
        require(bool(shared) == options.harmonise, "harmonisation")
        if shared:
            sent = shared.design.formula, shared.measure, shared.fit_on
            require(sent == self.mandate().allowed.approved, "harmonisation")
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


def _with(shared: Harmonisation, *warnings: str) -> Exported:
    if lost := int((~shared.edges.varies).sum()):
        warnings += (
            f"The harmonised values of {counted(lost, 'edge')} are written as missing: too few of "
            "the people in the fit have them, or they do not vary.",
        )
    networks, names = shared.networks, shared.network_names
    return Exported(networks=networks, network_names=names, harmonisation=shared, warnings=warnings)
