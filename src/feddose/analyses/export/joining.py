"""A site under a harmonisation: which of its batches keep their shifts, and who gives new ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feddose.analyses.export.batches import Batch, batch_warnings, batches_of, edges_in
from feddose.analyses.export.fitting import LEAST_PEOPLE, WHOM, may_be_fitted, visits_of
from feddose.analyses.export.harmonisation import FILE, OWN_FILE, Harmonisation, OwnShifts, Shifts
from feddose.analyses.export.usual import diagnostic_groups
from feddose.cohort.holding import SiteData
from feddose.cohort.variables import UNSELECTED
from feddose.core.errors import InputError
from feddose.core.message import Array
from feddose.core.wording import at, quote, some
from feddose.stats.combat import Harmoniser
from feddose.stats.formula import STANDARD_LEVELS
from feddose.stats.least_squares import ratio
from feddose.stats.responses import Observations
from feddose.study.scanners import SCANNER
from feddose.study.tables.columns import own_names
from feddose.study.tables.selection import Condition, Selection, names_somebody
from feddose.study.tables.visits import may_differ_between_runs

#: A new batch's people are like the fit's within this many of its standard deviations, or within
#: this share of a spline's width beyond its outer knots, which comes to the same.
_FARTHEST, _PAST_THE_KNOTS = 3, 0.4
#: Two estimates of one batch's shifts differ by under this many residual standard deviations, and
#: by a variance of under this much over the people. Chance gives two, if edges are independent.
_SLIGHT_GAP, _BY_CHANCE = 0.3, 6
_OF_A_BATCH = "site", "scanner_vendor", "field_strength", "tr", "echo_time", "flip_angle", SCANNER
_AFRESH = "harmonise everybody in one export, if need be with --fit-on controls"


@dataclass(frozen=True)
class Harmonised:
    """One site under a harmonisation, which it was fitted in just now or has ``joined``."""

    site: SiteData
    own: OwnShifts
    joined: bool

    @cached_property
    def observed(self) -> Observations:
        return visits_of(self.site, self.own.whole.design.formula)

    @cached_property
    def design(self) -> Array:
        """(rows x 1 + P), with NaN where a row lacks a kept column."""
        x = self.own.whole.design.matrix(self.observed.values)
        return np.column_stack([np.ones(len(x)), x])

    def edges_harmoniser(self, batch: Batch) -> Harmoniser:
        """A batch's map of the edges, as its people here give it."""
        shared = self.own.whole
        chunks = edges_in(self.observed, shared.measure, batch.fitted)
        return shared.edges.harmoniser((self.design[rows], y) for rows, y in chunks)

    @property
    def is_refitted(self) -> bool:
        """Whether it was in the saved fit, and its shifts of that time are not at hand."""
        return self.joined and self.site.name in self.own.whole.sites and not self._earlier

    @property
    def _earlier(self) -> list[Shifts]:
        return [each for each in self.own.batches if each.site == self.site.name]

    @cached_property
    def batches(self) -> list[Batch]:
        like = may_be_fitted(self.observed, self.own.whole.fit_on)
        if not self.joined:
            return batches_of(self.observed, like)
        like &= self._selected_as_the_fit() & self._of_levels_met()
        if not self.is_refitted:
            like &= self._in_range() & self._of_known_groups()
        return batches_of(self.observed, like, self._earlier)

    @property
    def is_unchanged(self) -> bool:
        """Whether its one batch with enough people was the only batch of the fit."""
        alone = self.own.whole.batches == sum(not each.is_withheld for each in self.batches) == 1
        return alone and (self.is_refitted or not self.joined)

    def warnings(self) -> list[str]:
        anew = (
            f"Site {quote(self.site.name)} was in this harmonisation, and its {OWN_FILE} is not at "
            "hand. Its shifts were estimated again, and are the same only if its people are."
        )
        whom = WHOM[self.own.whole.fit_on] + " like the fit's" * self.joined
        warnings = batch_warnings(self.observed, self.batches, whom)
        warnings += (
            f"{quote(batch.name)} keeps its saved shifts, but its people here differ from them by "
            "more than chance. If it is another site or scanner of the same name, rename it."
            for batch in self.batches
            if self._departs_from_saved(batch)
        )
        return [anew] * self.is_refitted + warnings

    def _departs_from_saved(self, batch: Batch) -> bool:
        if not (batch.saved and batch.saved.maps) or batch.people < LEAST_PEOPLE:
            return False
        gaps = self.edges_harmoniser(batch).shift - batch.saved.maps[0][0]
        squares = np.nanmean(ratio(gaps, self.own.whole.edges.deviation) ** 2)
        return bool(squares > _SLIGHT_GAP**2 + _BY_CHANCE / batch.people)

    # Who is like the people of a saved fit.

    def _conditions(self, only: Sequence[str]) -> Iterator[tuple[str, Condition]]:
        """Those of a selection that choose a kind of person, and not a batch or somebody named."""
        first = self.observed.site.people.members[0].participant
        for text in (text for text in only if not names_somebody(text)):
            ((condition,),) = Selection.of([text], [*first.meanings.values()]).rules
            if {condition.meaning.name, condition.meaning.role}.isdisjoint(_OF_A_BATCH):
                yield text, condition

    def _selected_as_the_fit(self) -> Array:
        shared, members = self.own.whole, self.observed.site.people.members
        with at(f"The harmonisation was fitted on people with {some(shared.only)}"):
            # Controls are known by their label, whatever each site's word for them is.
            of_controls = shared.unmet.get("diagnosis") == ("case",)
            only = [
                text
                for text, condition in self._conditions(shared.only)
                if not (of_controls and condition.meaning.name == "diagnosis")
            ]
        selection = Selection.of(only, [*members[0].participant.meanings.values()])
        return np.array([not selection.failure(each.participant) for each in members])

    def _of_levels_met(self) -> Array:
        formula, people = self.observed.formula, self.observed.site.people
        places: dict[str, Array] = {"diagnosis": people.labels, "sex": people.covariate("sex")}
        places |= dict(zip(formula.variables, self.observed.values.T, strict=True))
        levels, met = {**STANDARD_LEVELS, **formula.levels}, np.ones(len(people), dtype=bool)
        for name, unmet in self.own.whole.unmet.items():
            met &= ~np.isin(places[name], [*map(levels[name].index, unmet)])
        return met

    def _of_known_groups(self) -> Array:
        """Where a site has more disorders than the fit tells apart, only its controls are alike."""
        people, levels = self.observed.site.people, self.observed.formula.levels.values()
        is_merged = STANDARD_LEVELS["diagnosis"] in levels and bool(diagnostic_groups(people))
        return np.asarray((people.labels == 0) | (not is_merged))

    def _in_range(self) -> Array:
        """The rows for whom the fit's slopes need not be carried far beyond its own people."""
        shared, inside = self.own.whole, np.ones(len(self.observed.values), dtype=bool)
        design, formula = shared.design, shared.design.formula
        for part, centre, reach in zip(formula.parts, design.centres, design.scales, strict=True):
            if part.level is None and part.name not in shared.lacks:
                reach *= _FARTHEST
                if part.knot:
                    low, *_, high = formula.knots_of(part.name)
                    centre, reach = (low + high) / 2, (high - low) * (0.5 + _PAST_THE_KNOTS)
                values = self.observed.values[:, formula.variables.index(part.name)]
                inside &= np.abs(values - centre) <= reach
        return inside

    def _further_columns(self) -> set[str]:
        """The columns by which this export leaves out some of the site's scans, and the fit not."""
        only = (
            self.site.agreement.settings.analysis.only if UNSELECTED in self.site.excluded else ()
        )
        further = [text for text in only if text not in self.own.whole.only]
        return {condition.meaning.name for _, condition in self._conditions(further)}

    def require_like_the_fit(self) -> None:
        """Refuse a join that would estimate shifts on other people than the fit had."""
        shared, site, further = self.own.whole, quote(self.site.name), self._further_columns()
        formula, rows = shared.design.formula, [m.participant for m in self.site.people.members]
        if further - {"diagnosis", "sex"} and any(d.is_split for d in formula.derived.values()):
            raise InputError(
                "The harmonisation keeps changes between visits, so a value depends on all of a "
                f"person's visits. Join without selecting by {some(sorted(further))}, and choose "
                "among the exported rows."
            )
        new = [each for each in self.batches if not (each.saved or each.is_withheld)]
        if self.is_refitted and further:
            raise InputError(
                f"Site {site} was in this harmonisation, and must keep its shifts, which cannot be "
                f"estimated on a selection. Put the {OWN_FILE} of that export beside {FILE}, join "
                f"without --only, or {_AFRESH}."
            )
        if new and shared.lacks and not self.is_refitted:
            raise InputError(
                f"The saved harmonisation lacks the slope of {some(shared.lacks)}, whose effect "
                f"would be taken for that of site {site}. Ask for one that was fitted without the "
                "few people who dominate that column."
            )
        for batch in (each for each in self.batches if each.is_withheld and not each.earlier):
            if self.observed.count(batch.rows) >= LEAST_PEOPLE:
                raise _nobody_alike(batch, shared)
        allowed_for = own_names(rows, [*formula.table_columns, *shared.unmet])
        allowed_for |= {"diagnosis"} if shared.fit_on == "controls" else set()
        biasing = sorted(c for c in further - allowed_for if not may_differ_between_runs(c))
        if biasing and new:
            raise InputError(
                f"{quote(new[0].name)} is new to this harmonisation, which does not keep "
                f"{some(biasing)}. "
                "Shifts from a selection by that would take its effect away. Join without --only "
                f"and with --exact, and then join that export under any selection. Or {_AFRESH}."
            )


def _nobody_alike(batch: Batch, shared: Harmonisation) -> InputError:
    said = [*shared.only, *["controls"] * (shared.fit_on == "controls")]
    said += [f"{name} is not {' or '.join(unmet)}" for name, unmet in shared.unmet.items()]
    if columns := shared.design.formula.table_columns:
        said.append(f"within the fit's range of {', '.join(columns)}")
    return InputError(
        f"{quote(batch.name)} has fewer than {LEAST_PEOPLE} people like those whom the "
        f"harmonisation was fitted on ({'; '.join(said) or 'anybody'}), so its shifts would take "
        f"their differences away. Join with such people included, or {_AFRESH}."
    )


def harmonised_sites(
    sites: Sequence[SiteData], own: OwnShifts, *, joined: bool
) -> list[Harmonised]:
    """The sites under a harmonisation. A join that cannot be right is refused."""
    harmonised = [Harmonised(site, own, joined) for site in sites]
    if joined:
        for site in harmonised:
            site.require_like_the_fit()
        if all(batch.is_withheld for site in harmonised for batch in site.batches):
            raise _nobody_alike(harmonised[0].batches[0], own.whole)
        if len(again := [each for each in harmonised if each.is_refitted]) == len(own.whole.sites):
            _require_the_same_people(again, own.whole.people)
    return harmonised


def _require_the_same_people(sites: Sequence[Harmonised], fitted: int) -> None:
    """Refuse to estimate the shifts of all a fit's sites again, if their people are others."""
    like = sum(site.observed.count(np.any([b.fitted for b in site.batches], 0)) for site in sites)
    # Format 1 was fitted on batches that are too small now, so those may count or not.
    in_small = sum(batch.people for site in sites for batch in site.batches if batch.is_withheld)
    if not like - in_small <= fitted <= like:
        raise InputError(
            f"The harmonisation was fitted on {fitted:,} people, and its sites have {like:,} such "
            f"people here, so their values would change. Put the {OWN_FILE} of that export beside "
            f"{FILE}, or {_AFRESH}."
        )
