"""Splits and resamples of a site's people. A request names one, and each site works it out."""

from collections import defaultdict
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from feddose.cohort.people import People
from feddose.core.compute import generator
from feddose.core.message import Array, Message
from feddose.study.cells import code
from feddose.study.records import Participant

Count = Annotated[int, Field(ge=0)]
#: The people in a site's inner fold, unless its minimum group is lower.
_INNER_FOLD = 5


def families_of(people: People) -> list[list[int]]:
    """List the positions of each family's people. Near-identical scans make a family too."""
    families = defaultdict(list)
    for position, person in enumerate(people.members):
        families[person.family].append(position)
    return list(families.values())


def has_relatives(people: People) -> bool:
    """Say whether the study's column of families joins any of these people."""
    named = [family for each in people.members if (family := each.participant.family) is not None]
    return len(set(named)) < len(named)


def permuted_labels(people: People, count: int, rng: np.random.Generator) -> Array:
    """Return ``count`` permutations of the outcome: (count x people).

    Families of one size swap their labels, and relatives swap theirs. Without the second swap,
    pairs of a case and a control would all keep their labels.
    """
    by_size = defaultdict(list)
    for family in families_of(people):
        by_size[len(family)].append(family)
    shuffled, within = np.empty((count, len(people))), has_relatives(people)
    for blocks in map(np.array, by_size.values()):
        orders = rng.permuted(np.tile(np.arange(len(blocks)), (count, 1)), axis=1)
        labels = people.truth[blocks[orders]]
        shuffled[:, blocks] = rng.permuted(labels, axis=2) if within else labels
    return shuffled


def resampled_counts(people: People, count: int, rng: np.random.Generator) -> Array:
    """Return how often each bootstrap resample of families holds each: (count x people)."""
    unit = np.arange(len(people))
    for place, family in enumerate(families_of(people) if has_relatives(people) else ()):
        unit[family] = place
    units = unit.max() + 1
    return rng.multinomial(units, np.full(units, 1 / units), count)[:, unit]


def assign_folds(people: People, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Assign whole families to ``count`` folds, stratum by stratum, from a random fold."""
    groups = families_of(people)
    start = int(rng.integers(count))
    shuffled = [groups[at] for at in rng.permutation(len(groups))]
    if has_relatives(people):
        return (start + _evenly(people, shuffled, count)) % count
    folds = np.empty(len(people), dtype=np.intp)
    strata = people.outcome.strata(people.truth[[group[0] for group in shuffled]], count)
    for turn, at in enumerate(np.argsort(strata, kind="stable")):
        folds[shuffled[at]] = (start + turn) % count
    return folds


def _evenly(people: People, families: list[list[int]], count: int) -> NDArray[np.intp]:
    """Send each family, the largest first, to the fold that has the least of its classes.

    Taking turns would not do, as families differ in size and may hold both classes.
    """
    folds, sizes = np.empty(len(people), dtype=np.intp), np.zeros((count, 2))
    for family in sorted(families, key=len, reverse=True):
        classes = np.bincount(people.classes[family].astype(int), minlength=2)
        folds[family] = fold = np.lexsort((sizes.sum(axis=1), sizes @ classes))[0]
        sizes[fold] += classes
    return folds


def _most_folds(
    people: People, folds: int, minimum: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Assign as many folds as are large enough, in all and in each class that they hold."""
    least = min(minimum, _INNER_FOLD)
    for count in range(folds, 0, -1):
        assigned = assign_folds(people, count, rng)
        sizes = np.bincount(2 * assigned + people.classes.astype(int), minlength=2 * count)
        sizes = sizes.reshape(count, 2)
        if sizes.sum(axis=1).min() >= least and sizes[sizes > 0].min() > least // 2:
            break
    return assigned


class Split(Message):
    """Who is held out: one of ``folds`` folds at every site, whole sites, or nobody."""

    seed: Count
    repeat: Count = 0
    folds: Count = 0
    fold: Count = 0
    held_out_sites: tuple[str, ...] = ()
    #: Whether a person's fold follows from their own row, so that nobody else's data moves it.
    blind: bool = False
    #: How many quarters of each site's other people train, for a learning curve.
    quarters: int = Field(4, ge=1, le=4)

    def held_out(self, people: People) -> NDArray[np.bool_]:
        """Return a mask of the people who are held out."""
        held = np.zeros(len(people), dtype=bool)
        for site, members in people.by_site().items():
            if site in self.held_out_sites:
                held[members] = True
            elif self.folds and self.blind:
                rows = (each.participant for each in people.take(members).members)
                held[members] = [self._blind_fold(row) == self.fold for row in rows]
            elif self.folds:
                rng = generator(self.seed, "folds", site, self.repeat)
                held[members] = assign_folds(people.take(members), self.folds, rng) == self.fold
        return held

    def _blind_fold(self, row: Participant) -> int:
        if row.family is None:
            rng = generator(self.seed, "blind", row.site, self.repeat, row.participant_id)
        else:
            # The usual spelling of a family's id depends on other rows, and its code does not.
            rng = generator(self.seed, "blind family", self.repeat, code(row.family))
        return int(rng.integers(self.folds))

    def training(self, people: People) -> NDArray[np.bool_]:
        """Return a mask of those not held out, or of some ``quarters`` of them.

        Each share holds the smaller ones.
        """
        chosen = ~self.held_out(people)
        for site, members in people.by_site().items() if self.quarters < 4 else ():
            rng = generator(self.seed, "share", site, self.repeat, self.fold)
            left = members & chosen
            chosen[left] = assign_folds(people.take(left), 4, rng) < self.quarters
        return chosen

    def inner_folds(self, training: People, folds: int, minimum: int) -> NDArray[np.intp]:
        """Assign validation folds to the training people, none too small in all or in a class.

        A site too small to fill every fold fills as many as it can, from a random one.
        """
        assigned = np.empty(len(training), dtype=np.intp)
        for site, members in training.by_site().items():
            rng = generator(self.seed, "inner", site, self.repeat, self.fold)
            site_folds = _most_folds(training.take(members), folds, minimum, rng)
            assigned[members] = (site_folds + rng.integers(folds)) % folds
        return assigned

    def kept_back(self, training: People, folds: int, minimum: int) -> NDArray[np.bool_]:
        """Return a mask of one validation fold at each site that can fill two."""
        kept = np.zeros(len(training), dtype=bool)
        for site, members in training.by_site().items():
            rng = generator(self.seed, "inner", site, self.repeat, self.fold)
            kept[members] = _most_folds(training.take(members), folds, minimum, rng) == 1
        return kept
