"""The groups of a site's people that may be compared."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import orth

from feddose.cohort.columns import confound, varies
from feddose.cohort.disclosure import class_sizes, dominated, enough
from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Scale
from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES
from feddose.cohort.splits import Split
from feddose.core.message import Array

FOLDS = 5
#: Of each class at a site. Its variance cannot be told from fewer.
LEAST_COMPARED = 3
_PEOPLE_PER_COVARIATE = 5
#: In people. Under it, the covariates all but give the outcome away.
_LEAST_CONTRAST = 1.0


def fold_splits(seed: int) -> list[Split]:
    return [Split(seed=seed, folds=FOLDS, fold=fold) for fold in range(FOLDS)]


@dataclass(frozen=True)
class Group:
    """People of one site, with both classes, and the covariates that they are adjusted for."""

    #: Which of the site's people are in it.
    members: Array
    people: People
    #: The labels, or the number in standard deviations. Its classes are then the site's halves.
    target: Array
    classes: Array
    with_motion: bool = False
    #: The columns that the study adjusts for.
    confounds: tuple[str, ...] = ()

    def covariate(self, name: str) -> Array | None:
        return self._standardised(self.people.covariate(name))

    def _standardised(self, values: Array) -> Array | None:
        """With missing values at the mean. ``None`` unless people differ in it."""
        if not varies(values):
            return None
        column: Array = np.nan_to_num((values - np.nanmean(values)) / np.nanstd(values))
        return column

    def _confound(self, name: str) -> Array | None:
        return self._standardised(confound(self.people, name))

    def unadjusted_for(self, column: Array) -> "Group":
        """Without the confounds that are this ``covariate``, under whatever name."""
        own = ((name, self._confound(name)) for name in self.confounds)
        kept = (name for name, each in own if each is None or not np.allclose(each, column, 0, 0.1))
        return replace(self, confounds=tuple(kept))

    @cached_property
    def covariates(self) -> dict[str, Array]:
        """Those of age, sex and the scanner's columns that vary, and that its size allows."""
        found = ((name, self.covariate(name)) for name in COVARIATES if name != "mean_fd")
        varied = [(name, each) for name, each in found if each is not None]
        return dict(varied[: len(self.people) // _PEOPLE_PER_COVARIATE])

    @cached_property
    def basis(self) -> Array:
        """Centred orthonormal columns that span the covariates and the confounds."""
        asked = [self.covariate("mean_fd")] * self.with_motion
        asked += map(self._confound, self.confounds)
        columns = [*self.covariates.values(), *(each for each in asked if each is not None)]
        if not columns:
            return np.zeros((len(self.people), 0))
        return orth(np.column_stack(columns), rcond=1e-6)

    def design(self, *columns: Array) -> Array:
        return np.column_stack([*columns, self.basis * np.sqrt(len(self.people))])

    @cached_property
    def contrast(self) -> Array:
        """What the covariates leave of the target."""
        centred = self.target - self.target.mean()
        return np.asarray(centred - self.basis @ (centred @ self.basis))

    @property
    def weight(self) -> float:
        """One over the variance of an effect: ``n1 n0 / n``, less what the covariates explain."""
        return float(self.contrast @ self.contrast)

    @property
    def freedom(self) -> int:
        return len(self.people) - int(self.basis.shape[1]) - 2

    @property
    def support(self) -> Array:
        """For ``shareable``, and adding over sites: the people of each class, the sum of their
        weights in an effect's variance, and that of the weights' squares."""
        return np.array([*class_sizes(self.classes), self.weight, (self.contrast**4).sum()])

    def class_counts(self, rows: Array, known: Array) -> Array:
        """(2 x F): how many of these people, in each class, have each measure."""
        return np.stack([known[self.classes[rows] == each].sum(axis=0) for each in (0, 1)])

    def has_both(self, counts: Array) -> Array:
        return np.asarray(counts.min(axis=0) >= LEAST_COMPARED)


def shareable(support: Array, minimum: int) -> Array:
    """Whether the effects of each total of ``Group.support`` (... x 4) may be written."""
    has_both = enough(support[..., :2].min(axis=-1), minimum)
    return np.asarray(has_both & ~dominated(support[..., 2], support[..., 3], minimum))


@dataclass(frozen=True)
class SiteGroups:
    """Of one site. Each is ``None`` where its people cannot be compared."""

    site: SiteData
    #: Of the outcome, over all the sites.
    scale: Scale

    def _of(self, members: Array, with_motion: bool = False) -> Group | None:
        site, classes = self.site, self.site.people.classes[members]
        if not site.is_large_enough or class_sizes(classes).min() < LEAST_COMPARED:
            return None
        values = site.people.truth[members]
        target = self.scale.standard(values.astype(np.float64))
        confounds, people = site.agreement.settings.analysis.adjust_for, site.people.take(members)
        group = Group(members, people, target, classes, with_motion, confounds)
        varied = group.weight > _LEAST_CONTRAST * target.var() > 0 and group.freedom > 0
        return group if varied else None

    def everyone(self, *, with_motion: bool = False) -> Group | None:
        return self._of(np.ones(len(self.site.people), dtype=bool), with_motion)

    def age_bands(self) -> list[Group | None]:
        people, edges = self.site.people, self.site.agreement.settings.reporting.age_bands
        ages = people.covariate("age")
        places = np.where(np.isfinite(ages), np.searchsorted(edges, ages, side="right"), -1)
        return [self._of(places == band) for band in range(len(edges) + 1)]

    def without_folds(self, seed: int) -> list[Group | None]:
        """For each fold, people outside it."""
        return [self._of(~split.held_out(self.site.people)) for split in fold_splits(seed)]
