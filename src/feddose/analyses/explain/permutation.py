"""The resampled tests of the network pairs, corrected by the maximum statistic."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import compress
from typing import Annotated, Generic

import numpy as np
from pydantic import Field

from feddose.analyses.explain.contrast import Contrast, group_contrast, rows_for
from feddose.analyses.explain.groups import LEAST_COMPARED, Group, shareable
from feddose.analyses.explain.measures import PairRequest, PairSpace
from feddose.cohort.disclosure import shareable_parts
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Count
from feddose.core.compute import generator
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Message, require
from feddose.core.wording import listed, quote
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Allowed, Quantities, Reply, Withheld
from feddose.federation.state import Memory
from feddose.stats.robust import corrected

#: A reply's rows: the site, the site adjusted for motion too, the age bands, and then each band's
#: gap to the site's other bands.
SITE, MOTION_ADJUSTED, FIRST_BAND = range(3)
_LARGEST_BATCH = 1000
_NUMBERS_PER_REPLY = 2**19
#: A maximum over sites is no sum. So each site marks the step of this ladder that its |z| reaches,
#: and the total shows the highest mark, but not whose it is.
LADDER = np.append(np.linspace(0, 8, 511), np.inf)


def _band_count(agreement: Agreement) -> int:
    return len(agreement.settings.reporting.band_names())


def marks(sizes: Array, *, up: bool) -> Array:
    """(... x steps). Resampled values round up and observed ones down, so no p-value shrinks."""
    steps = np.searchsorted(LADDER, sizes) if up else np.searchsorted(LADDER, sizes, "right") - 1
    return np.asarray((steps[..., None] == np.arange(len(LADDER))) & ~np.isnan(sizes)[..., None])


def highest(totals: Array) -> Array:
    """NaN where no site left a mark."""
    return np.where(totals.any(axis=-1), np.where(totals > 0, LADDER, 0).max(axis=-1), np.nan)


class _BatchRequest(PairRequest[Reply], Generic[Reply]):
    """About the data and a batch of resamples, whose signs each site draws by its secret."""

    batch: Count
    permutations: Annotated[int, Field(ge=1, le=_LARGEST_BATCH)]

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.batch + self.permutations <= allowed.permutations, "number of permutations")

    def shape(self, agreement: Agreement) -> tuple[int, int]:
        return rows_for(self.permutations), self.space.size(agreement)

    def contrast(self, site: SiteData, row: int, group: Group | None, measures: Array) -> Contrast:
        rng = generator(self.at.split.seed, "permute", site.name, site.secret, self.batch, row)
        return group_contrast(group, measures, self.permutations, rng)


class Permuted(Message):
    #: Each row's ``Contrast``. A group that cannot be compared is zero.
    sums: Array
    #: ``Group.support`` of each row but the gaps.
    support: Array


class AskPermuted(_BatchRequest[Permuted]):
    reply_type = Permuted
    tells = (
        "the differences between cases and controls in each pair of networks, as they are and "
        "with a random sign for each person"
    )
    tells_of_a_number = tells.replace("differences between cases and controls", "outcome's effects")

    def quantities(self, agreement: Agreement) -> Quantities:
        bands = _band_count(agreement)
        sums = Quantity((FIRST_BAND + 2 * bands, *self.shape(agreement)))
        return {"sums": sums, "support": Quantity((FIRST_BAND + bands, 4), bound=2.0**40)}

    def answer(self, site: SiteData, memory: Memory) -> Permuted | Withheld:
        found = self.groups(site)
        if (everyone := found.everyone()) is None:
            return Withheld()
        groups = [everyone, found.everyone(with_motion=True), *found.age_bands()]
        measures = self.space.recalled(site.people, memory)
        own = [self.contrast(site, row, group, measures) for row, group in enumerate(groups)]
        # Ages are compared within sites, or a site of adults would pass for an effect of age.
        banded = sum(own[FIRST_BAND + 1 :], own[FIRST_BAND])
        gaps = [band.gap_to(banded - band) for band in own[FIRST_BAND:]]
        return Permuted(
            sums=np.stack([each.sums for each in (*own, *gaps)]),
            support=np.array([group.support if group else np.zeros(4) for group in groups]),
        )


class SiteMaxima(Message):
    #: (2 x permutations x steps): the largest |z| at the site, and of its gap to the others.
    marks: Array


class AskSiteMaxima(_BatchRequest[SiteMaxima]):
    reply_type = SiteMaxima
    tells = "the largest such effect under each choice of signs"
    #: The consortium's sums for the same batch.
    everyone: Array

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"marks": counts(2, self.permutations, len(LADDER))}

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.everyone.shape == self.shape(allowed.agreement), "totals")

    def answer(self, site: SiteData, memory: Memory) -> SiteMaxima | Withheld:
        if (group := self.groups(site).everyone()) is None:
            return Withheld()
        own = self.contrast(site, SITE, group, self.space.recalled(site.people, memory))
        z = np.stack([own.scores, own.against_rest_of(Contrast(self.everyone)).scores])
        return SiteMaxima(marks=marks(np.nan_to_num(np.abs(z[:, 1:])).max(axis=2), up=True))


@dataclass(frozen=True)
class PairTests:
    #: The sites that took part, and each row's total, as observed.
    sites: tuple[str, ...]
    sums: Array
    #: Of each row but the gaps. An age band that is withheld has none, and its sums are zero.
    people: Array
    withheld_bands: tuple[str, ...]
    #: Everybody's ``Group.support``.
    support: Array
    #: For each family of tests, each resample's largest |z|.
    maxima: dict[str, Array]
    #: For each family that is a sum over sites, (strata x F).
    p_values: dict[str, Array]

    def contrast(self, row: int) -> Contrast:
        return Contrast(self.sums[row])


def batch_sizes(agreement: Agreement, features: int, permutations: int) -> list[int]:
    size = _NUMBERS_PER_REPLY // (3 * (FIRST_BAND + _band_count(agreement)) * features)
    size = min(max(size, 1), _LARGEST_BATCH)
    return [min(size, permutations - first) for first in range(0, permutations, size)]


def nobody_to_compare(agreement: Agreement) -> TooFewPeopleError:
    if column := agreement.settings.outcome.column:
        return TooFewPeopleError(
            f"No site has enough people who differ in {quote(column)}, apart from the covariates. "
            f"People are compared only within a site, so one site needs {LEAST_COMPARED} on each "
            "side of its median, and [privacy] minimum_group in all."
        )
    apart = listed(["age", "sex", "scanner", *agreement.settings.analysis.adjust_for])
    return TooFewPeopleError(
        f"No site has enough of both cases and controls to compare them, apart from {apart}. "
        f"Classes are compared only within a site, so one site needs {LEAST_COMPARED} of each, and "
        "[privacy] minimum_group in all. See the counts with feddose check."
    )


def _shareable_rows(support: Array, minimum: int) -> Array:
    """Which rows of a total may be written. Nothing may, unless everybody's row may."""
    shown, people = shareable(support, minimum), support[:, :2].sum(axis=1)
    if not shown[SITE]:
        raise TooFewPeopleError(
            f"The effects are withheld: they would compare fewer than {minimum} people with the "
            "rest, or one person would dominate them. Look for an outlying value with feddose "
            "check, add people, or lower [privacy] minimum_group."
        )
    bands = shown[FIRST_BAND:] & shareable_parts(people[FIRST_BAND:], minimum, people[SITE])
    return np.concatenate([shown[:FIRST_BAND], bands, bands])


def permutation_tests(coordinator: Coordinator, space: PairSpace, permutations: int) -> PairTests:
    agreement, by_batch = coordinator.agreement, defaultdict(list)
    gaps = FIRST_BAND + _band_count(agreement)
    families = {
        "consortium": slice(SITE, SITE + 1),
        "motion": slice(MOTION_ADJUSTED, MOTION_ADJUSTED + 1),
        "age": slice(FIRST_BAND, gaps),
        "age difference": slice(gaps, None),
    }
    for batch, size in enumerate(batch_sizes(agreement, space.size(agreement), permutations)):
        try:
            total = coordinator.sum(AskPermuted(space=space, batch=batch, permutations=size))
        except TooFewPeopleError:
            raise nobody_to_compare(agreement) from None
        shown = _shareable_rows(total.support, coordinator.minimum_group)
        sums = total.sums * shown[:, None, None]
        z = np.stack([Contrast(row).scores for row in sums])
        for name, rows in families.items():
            by_batch[name].append(np.nan_to_num(np.abs(z[rows, 1:])).max(axis=(0, 2)))
        everyone = total.sums[SITE]
        asked = AskSiteMaxima(space=space, batch=batch, permutations=size, everyone=everyone)
        at_sites = highest(coordinator.sum(asked).marks)
        for name, largest in zip(("site", "site difference"), at_sites, strict=True):
            by_batch[name].append(largest)
    maxima = {name: np.concatenate(own) for name, own in by_batch.items()}
    p_values = {name: corrected(z[rows, 0], maxima[name]) for name, rows in families.items()}
    people, names = total.support[:, :2].sum(axis=1), agreement.settings.reporting.band_names()
    withheld = tuple(compress(names, (people * ~shown[:gaps])[FIRST_BAND:]))
    observed, people = sums[:, : rows_for(0)], people * shown[:gaps]
    sites, support = coordinator.contributors, total.support[SITE]
    return PairTests(sites, observed, people, withheld, support, maxima, p_values)
