"""The regression of ``explain``: its formula, its responses, and the subgroups that it compares.

It is ``associate``'s model. The outcome is the formula's first column, and is the only one tested.
The covariates are those of each person's record, so that a site's table may lack their columns.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from feddose.cohort.disclosure import class_sizes
from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Count, Split
from feddose.cohort.variables import confound
from feddose.core.message import Array, Message, require
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.stats.families import Connectome, Family
from feddose.stats.families.edges import Edges, EdgeTable
from feddose.stats.families.network_pairs import DRIFT, NetworkPairs, measure_names
from feddose.stats.formula import STANDARD_LEVELS, Formula
from feddose.stats.responses import Observations

MEASURE: Literal["logarithm"] = "logarithm"
MOTION = "mean_fd"
#: In the order in which they are taken into the formula. Each scanner has an intercept besides.
COVARIATES = ("age", "sex", MOTION)
#: The column whose slope is the outcome's in one age band, less that in a scanner's other bands.
GAP = "outcome by age band"
FOLDS = 5
#: Of each class, for a part of a site to be compared. A variance cannot be told from fewer.
LEAST_COMPARED = 3


def fold_splits(seed: int) -> list[Split]:
    return [Split(seed=seed, folds=FOLDS, fold=fold) for fold in range(FOLDS)]


def outcome_name(agreement: Agreement) -> str:
    return agreement.settings.outcome.column or "diagnosis"


def formula_of(agreement: Agreement, columns: Collection[str]) -> Formula:
    """The outcome, those of ``COVARIATES`` that are among ``columns``, and the study's confounds.

    If ``GAP`` is among them, it goes before the outcome.
    """
    outcome, confounds = outcome_name(agreement), agreement.settings.analysis.adjust_for
    covariates = [name for name in COVARIATES if name in columns and name not in confounds]
    names = dict.fromkeys([*[GAP] * (GAP in columns), outcome, *covariates, *confounds])
    levels = {} if agreement.outcome.is_number else {outcome: STANDARD_LEVELS["diagnosis"]}
    return Formula.of([((name, 1),) for name in names], levels)


@dataclass(frozen=True)
class Group:
    """Some people of one site, with both classes. For a number those are the site's halves."""

    #: Which of the site's people are in it.
    members: Array
    #: Of its members.
    classes: Array

    @classmethod
    def of(cls, people: People, members: Array, least: int = LEAST_COMPARED) -> Self | None:
        """These people, or ``None`` unless each class has the ``least``."""
        classes = people.classes[members]
        return cls(members, classes) if class_sizes(classes).min() >= least else None

    @classmethod
    def everyone(cls, people: People) -> Self | None:
        """The whole of a site, if it has both classes."""
        return cls.of(people, np.ones(len(people), dtype=bool), 1)

    @classmethod
    def age_bands(cls, site: SiteData, among: Array | bool = True) -> list[Self | None]:
        """A person's visits are all in the band of their mean age."""
        cuts = site.agreement.settings.reporting.age_bands
        bands = site.people.age_bands(cuts)
        return [cls.of(site.people, among & (bands == band)) for band in range(len(cuts) + 1)]

    @property
    def weight(self) -> float:
        """``n1 n0 / n``, which is one over the variance of a standardised difference."""
        return float(class_sizes(self.classes).prod() / len(self.classes))


class Subgroup(Message):
    """Whom a regression is of. By default it is everybody, and at most one field is set."""

    #: The people of one of the report's age bands.
    band: Count | None = None
    #: The training people of one fold.
    fold: Split | None = None
    #: The people of the sites where head motion is known.
    with_motion: bool = False

    def check(self, allowed: Allowed) -> None:
        bands = len(allowed.agreement.settings.reporting.band_names())
        require(self.band is None or self.band < bands, "age band")
        require(self.fold is None or allowed.has_split(self.fold), "split", "split")
        require(len(self.model_dump(exclude_defaults=True)) <= 1, "people")

    def members(self, site: SiteData, among: Array) -> Array:
        """Which of ``among`` are in it. A band or a fold that cannot be compared has nobody."""
        if self.band is not None:
            group = Group.age_bands(site, among)[self.band]
        elif self.fold:
            group = Group.of(site.people, among & ~self.fold.held_out(site.people))
        else:
            return among & (not self.with_motion or MOTION not in unknown_at(site))
        return group.members if group else np.zeros_like(among)


def people_in(site: SiteData, observed: Observations) -> Array:
    """Which of a site's people have a row in the sums."""
    return np.isin(np.arange(len(site.people)), observed.visits.person[observed.used])


def _is_known(people: People, covariate: str) -> bool:
    """Whether at least half of each class at a site have a covariate."""
    having = people.classes[np.isfinite(people.covariate(covariate))]
    return bool((2 * class_sizes(having) >= class_sizes(people.classes)).all())


@dataclass(frozen=True)
class _Records:
    """Reads a formula's values (rows x variables) at one site. ``GAP`` is left at zero."""

    #: Those of ``COVARIATES`` that the site is not adjusted for, and so keeps its people without.
    unknown: frozenset[str]

    def __call__(self, formula: Formula, rows: People) -> Array:
        zeros, gaps = np.zeros(len(rows)), int(GAP in formula.variables)

        def read(name: str) -> Array:
            if name not in COVARIATES:
                return confound(rows, name)
            return zeros if name in self.unknown else rows.covariate(name)

        covariates = map(read, formula.variables[1 + gaps :])
        return np.column_stack([*[zeros] * gaps, rows.truth, *covariates]).astype(np.float64)


def unknown_at(site: SiteData) -> frozenset[str]:
    """The covariates that a site is not adjusted for. No confound of the study is one."""
    outcome = site.people.members[0].participant.outcome_column if len(site.people) else None
    named = {outcome, *site.agreement.settings.analysis.adjust_for}
    return frozenset(n for n in COVARIATES if n not in named and not _is_known(site.people, n))


def _gap_column(values: Array, inside: Array, batch: Array) -> Array:
    """The outcome of the rows ``inside`` a band, less its fit on the band and on the ``values``.

    That gives each scanner its own slopes for those (Frisch and Waugh), so that ages are compared
    only on one scanner. Otherwise a site of adults would pass for an effect of age.
    """
    values = values - values.mean(axis=0)
    values /= np.where(values.std(axis=0) > 0, values.std(axis=0), 1)
    column, design = values[:, 0] * inside, np.column_stack([inside, ~inside, values])
    for rows in (batch == each for each in np.unique(batch)):
        column[rows] -= design[rows] @ np.linalg.lstsq(design[rows], column[rows])[0]
    # Where the others determine it, the design's scaling would blow up what rounding leaves.
    return np.asarray(column * (column.std() > 1e-6))


class _Compared(Family):
    subgroup: Subgroup = Subgroup()

    def among(self, subgroup: Subgroup) -> Self:
        return self.model_copy(update={"subgroup": subgroup})

    @property
    def is_subgroup(self) -> bool:
        return self.subgroup != Subgroup()

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.subgroup.check(allowed)
        require(self.comparable, "measures")

    def check_formula(self, formula: Formula, allowed: Allowed) -> None:
        """The run chooses among the covariates, since only the sites know which of them vary."""
        require(formula == formula_of(allowed.agreement, formula.variables), "formula")
        require(GAP not in formula.variables or self.subgroup.band is not None, "formula")

    def observe(self, site: SiteData, formula: Formula) -> Observations:
        """Whoever lacks a covariate is left out, since any value in its place would confound."""
        everybody = Observations.of(site, formula, _Records(unknown_at(site)))
        complete, person = people_in(site, everybody), everybody.visits.person
        members = self.subgroup.members(site, complete)
        if GAP not in formula.variables:
            return replace(everybody, used=everybody.used & members[person])
        bands = (group.members for group in Group.age_bands(site, complete) if group)
        banded, values = np.any([members, *bands], axis=0), everybody.values.copy()
        used = everybody.used & banded[person] & (members.any() and (banded != members).any())
        if used.any():
            batch = everybody.visits.batch[used]
            values[used, 0] = _gap_column(values[used, 1:], members[person[used]], batch)
        return replace(everybody, values=values, used=used)


class ComparedPairs(_Compared, NetworkPairs):
    about = "each pair of networks (in everybody, by age band and by fold)"

    @classmethod
    def of(cls, connectome: Connectome) -> Self:
        """They have the windows' measures even where the model does without."""
        return cls(measure=MEASURE, comparable=True, networks=connectome.networks, dynamic=True)


class ComparedEdges(_Compared, Edges):
    about = "each connection (in everybody, by age band and by fold)"
    #: The place of its measure among ``edge_measures``.
    channel: Annotated[int, Field(ge=0, le=DRIFT)] = 0

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.channel < len(edge_measures(allowed.agreement)), "measures")

    def table(self, site: SiteData, memory: Memory) -> EdgeTable:
        return EdgeTable(self.people(site), self.measure, self.channel)


#: Each edge's strength, in everybody.
EDGES = ComparedEdges(measure=MEASURE, comparable=True)


def edge_measures(agreement: Agreement) -> tuple[str, ...]:
    """The measures that an edge has: the model's first channels. Only the strength is tested."""
    return measure_names(agreement)[: DRIFT + 1]
