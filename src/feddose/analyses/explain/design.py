"""The regression of ``explain``: its formula, its responses, and the subgroups that it compares.

The outcome is the formula's first column, and is the only one tested. The covariates are those of
each person's record, so that no site needs a column that the others have.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from feddose.cohort.disclosure import class_sizes
from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, Agreement
from feddose.cohort.splits import Count, Split
from feddose.cohort.variables import confound, varies
from feddose.cohort.visits import Visits
from feddose.core.message import Array, Message, require
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.stats.families import Connectome
from feddose.stats.families.edges import Edges, EdgeTable
from feddose.stats.families.network_pairs import DRIFT, NetworkPairs, measure_names
from feddose.stats.formula import STANDARD_LEVELS, Formula
from feddose.stats.responses import Observations, Responses

MEASURE: Literal["logarithm"] = "logarithm"
MOTION = "mean_fd"
#: The column whose slope is the outcome's in one age band, less that in a site's other bands.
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
    def everyone(cls, people: People, least: int = 1) -> Self | None:
        """By default, a site that has any part in the pooled effect."""
        return cls.of(people, np.ones(len(people), dtype=bool), least)

    @classmethod
    def age_bands(cls, site: SiteData) -> list[Self | None]:
        cuts = site.agreement.settings.reporting.age_bands
        bands = site.people.age_bands(cuts)
        return [cls.of(site.people, bands == band) for band in range(len(cuts) + 1)]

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
    #: The people whose head motion is known.
    with_motion: bool = False

    def check(self, allowed: Allowed) -> None:
        bands = len(allowed.agreement.settings.reporting.band_names())
        require(self.band is None or self.band < bands, "age band")
        require(self.fold is None or allowed.has_split(self.fold), "split", "split")
        require(len(self.model_dump(exclude_defaults=True)) <= 1, "people")

    def members(self, site: SiteData) -> Array:
        """Which of a site's people are in it. A band or a fold that cannot be compared has none."""
        people = site.people
        if self.with_motion:
            return np.isfinite(people.covariate(MOTION))
        if self.band is not None:
            group = Group.age_bands(site)[self.band]
        elif self.fold:
            group = Group.of(people, ~self.fold.held_out(people))
        else:
            return np.ones(len(people), dtype=bool)
        return group.members if group else np.zeros(len(people), dtype=bool)


def _centred(values: Array, used: Array) -> Array:
    """A covariate less its mean among the ``used``. A missing value is at that mean."""
    if not varies(values[used]):
        return np.zeros(len(values))
    return np.asarray(np.nan_to_num(values - np.nanmean(values[used])))


def _gap_column(outcome: Array, inside: Array, others: Array) -> Array:
    """The outcome of the people ``inside`` a band, less its fit on the band and on ``others``.

    That gives each site its own slopes for those (Frisch and Waugh), so that ages are compared only
    within sites. Otherwise a site of adults would pass for an effect of age.
    """
    product, design = outcome * inside, np.column_stack([inside, ~inside, others])
    column = product - design @ np.linalg.lstsq(design, product)[0]
    # Where the others determine it, the design's scaling would blow up what rounding leaves.
    return np.asarray(column * (column.std() > 1e-6 * outcome.std()))


class _Compared(Responses):
    subgroup: Subgroup = Subgroup()

    def among(self, subgroup: Subgroup) -> Self:
        return self.model_copy(update={"subgroup": subgroup})

    @property
    def is_subgroup(self) -> bool:
        return self.subgroup != Subgroup()

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.subgroup.check(allowed)

    def check_formula(self, formula: Formula, allowed: Allowed) -> None:
        """The run chooses among the covariates, since only the sites know which of them vary."""
        require(formula == formula_of(allowed.agreement, formula.variables), "formula")
        require(GAP not in formula.variables or self.subgroup.band is not None, "formula")

    def observe(self, site: SiteData, formula: Formula) -> Observations:
        """Nobody is left out for a missing covariate, which a whole site may lack."""
        people, confounds = site.people, site.agreement.settings.analysis.adjust_for
        used = members = self.subgroup.members(site)
        if has_gap := GAP in formula.variables:
            banded = np.any([members, *(g.members for g in Group.age_bands(site) if g)], axis=0)
            used = banded & (members.any() and (banded != members).any())
        covariates = (
            confound(people, name) if name in confounds else people.covariate(name)
            for name in formula.variables[1 + has_gap :]
        )
        outcome = people.truth.astype(np.float64)
        values = np.column_stack([outcome, *(_centred(each, used) for each in covariates)])
        if has_gap:
            gap = np.zeros(len(people))
            if used.any():
                standard = (outcome[used] - outcome[used].mean()) / outcome[used].std()
                others = np.column_stack([standard, values[used, 1:]])
                gap[used] = _gap_column(standard, members[used], others)
            values = np.column_stack([gap, values])
        visits = Visits(people, np.arange(len(people)), ("",) * len(people))
        return Observations(site, visits, formula, values, used)


class ComparedPairs(_Compared, NetworkPairs):
    about = "each pair of networks (in everybody, by age band and by fold)"

    @classmethod
    def of(cls, connectome: Connectome) -> Self:
        """They have the windows' measures even where the model does without."""
        return cls(measure=MEASURE, networks=connectome.networks, dynamic=True)


class ComparedEdges(_Compared, Edges):
    about = "each connection (in everybody, by age band and by fold)"
    #: The place of its measure among ``edge_measures``.
    channel: Annotated[int, Field(ge=0, le=DRIFT)] = 0

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.channel < len(edge_measures(allowed.agreement)), "measures")

    def table(self, site: SiteData, memory: Memory) -> EdgeTable:
        return EdgeTable(site.people, self.measure, self.channel)


#: Each edge's strength, in everybody.
EDGES = ComparedEdges(measure=MEASURE)


def edge_measures(agreement: Agreement) -> tuple[str, ...]:
    """The measures that an edge has: those that are channels."""
    return measure_names(agreement)[: DRIFT + 1]
