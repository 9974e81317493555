"""Splits and resamples of a site's people. A request names one, and each site works it out."""

from collections import defaultdict
from collections.abc import Sequence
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


def _family_places(people: People) -> NDArray[np.intp]:
    places = np.empty(len(people), dtype=np.intp)
    for place, family in enumerate(families_of(people)):
        places[family] = place
    return places


def permuted_labels(people: People, count: int, rng: np.random.Generator) -> Array:
    """Return ``count`` permutations of the outcome: (count x people). None leaves its scanner.

    Families of one size swap their labels, and relatives swap theirs. Without the second swap,
    pairs of a case and a control would all keep their labels.
    """
    alike = defaultdict(list)
    for family in families_of(people):
        family.sort(key=lambda member: people.scanners[member])
        alike[tuple(people.scanners[family])].append(family)
    shuffled, related = np.empty((count, len(people))), has_relatives(people)
    for scanners, families in alike.items():
        blocks, within = np.array(families), related and len(set(scanners)) == 1
        orders = rng.permuted(np.tile(np.arange(len(blocks)), (count, 1)), axis=1)
        labels = people.truth[blocks[orders]]
        shuffled[:, blocks] = rng.permuted(labels, axis=2) if within else labels
    return shuffled


def resampled_counts(people: People, count: int, rng: np.random.Generator) -> Array:
    """Return how often each bootstrap resample of families holds each: (count x people)."""
    places = _family_places(people)
    families = places.max() + 1
    return rng.multinomial(families, np.full(families, 1 / families), count)[:, places]


def family_products(people: People, terms: Array) -> Array:
    """Return the products (2 x ... x K x K) of centred ``terms`` (... x K x people).

    They are summed over the people, and then over each family's totals. So they estimate the
    covariance of the terms' sums if everybody were a stranger, and as it is.
    """
    totals = np.zeros_like(terms)
    np.add.at(totals.T, _family_places(people), terms.T)
    return np.stack([terms @ terms.mT, totals @ totals.mT])


def design_effect(products: Array, weights: Sequence[float] = (1,)) -> float:
    """Return how many times relatives raise the variance of a weighted sum of terms.

    ``products`` (2 x K x K) are ``family_products``, added over the sites.
    """
    strangers, related = products @ np.array(weights) @ np.array(weights)
    return max(float(related / strangers), 1) if strangers > 0 else 1


def assign_folds(people: People, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Assign whole families to ``count`` folds, by stratum and scanner, from a random fold."""
    groups = families_of(people)
    start = int(rng.integers(count))
    shuffled = [groups[at] for at in rng.permutation(len(groups))]
    if has_relatives(people):
        return (start + _evenly(people, shuffled, count)) % count
    folds, firsts = np.empty(len(people), dtype=np.intp), [group[0] for group in shuffled]
    truth, scanners, strata = people.truth[firsts], people.scanners[firsts], np.empty(len(firsts))
    for members in (scanners == scanner for scanner in np.unique(scanners)):
        strata[members] = people.outcome.strata(truth[members], count)
    for turn, at in enumerate(np.lexsort((scanners, strata))):
        folds[shuffled[at]] = (start + turn) % count
    return folds


def _evenly(people: People, families: list[list[int]], count: int) -> NDArray[np.intp]:
    """Send each family, the largest first, to the fold that has the least of its kinds of people.

    A kind is a class on a scanner. Taking turns would not do, as families differ in size and may
    hold several kinds.
    """
    kinds = 2 * people.scanners + people.classes.astype(int)
    folds, sizes = np.empty(len(people), dtype=np.intp), np.zeros((count, kinds.max() + 1))
    for family in sorted(families, key=len, reverse=True):
        held = np.bincount(kinds[family], minlength=sizes.shape[1])
        folds[family] = fold = np.lexsort((sizes.sum(axis=1), sizes @ held))[0]
        sizes[fold] += held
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
