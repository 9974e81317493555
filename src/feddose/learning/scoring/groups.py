"""Metrics for groups of people: by sex, by age band, and by the columns that a study names."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from feddose.cohort.columns import group_of
from feddose.cohort.disclosure import few, shareable_parts
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.core.compute import generator
from feddose.core.message import Array, Message
from feddose.federation.fixed_point import counts
from feddose.federation.request import Quantities
from feddose.federation.state import Memory
from feddose.learning.scoring import histograms
from feddose.learning.scoring.histograms import BINS
from feddose.learning.scoring.intervals import widened
from feddose.learning.scoring.results import GroupMetrics, estimate
from feddose.learning.scoring.tally import DRAWS, Scored, TallyRequest

SEXES = ("M", "F")
DIAGNOSES = ("controls", "cases")
#: A group with fewer in a class has no intervals.
LEAST_FOR_INTERVALS = 10


def group_names(agreement: Agreement) -> list[Sequence[str]]:
    """The sexes, the age bands, each column's groups and, beside a number, the diagnoses."""
    reporting = agreement.settings.reporting
    names = [SEXES, reporting.band_names(), *(each.names() for each in reporting.subgroups)]
    return names + [DIAGNOSES] * agreement.outcome.is_number


def group_members(site: SiteData) -> Array:
    """(groups x people). A person whose value is missing is in none of a column's groups."""
    people, reporting = site.people, site.agreement.settings.reporting
    cuts = [
        people.covariate("sex"),
        people.age_bands(reporting.age_bands),
        *(group_of(people, each) for each in reporting.subgroups),
        *[people.labels] * site.agreement.outcome.is_number,
    ]
    pairs = zip(cuts, group_names(site.agreement), strict=True)
    return np.vstack([np.arange(len(names))[:, None] == cut for cut, names in pairs])


def shareable_groups(agreement: Agreement, sizes: Array, people: float, minimum: int) -> Array:
    """Which groups may be given, from their sizes over all the sites."""
    ends = np.cumsum([*map(len, group_names(agreement))])[:-1]
    return np.concatenate([shareable_parts(own, minimum, people) for own in np.split(sizes, ends)])


def withheld_groups(agreement: Agreement, withheld: Array) -> tuple[str, ...]:
    """Their names, each with its column."""
    reporting = agreement.settings.reporting
    titles = ["Sex", "Age", *(each.column for each in reporting.subgroups), "Diagnosis"]
    named = zip(titles, group_names(agreement), strict=False)
    return tuple(compress((f"{title}: {name}" for title, own in named for name in own), withheld))


class GroupTally(Message):
    counts: Array


class AskGroups(TallyRequest[GroupTally]):
    reply_type = GroupTally
    tells = "counts of cases and of controls by their score, for each sex, age band and subgroup"

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"counts": counts(sum(map(len, group_names(agreement))), 2, BINS)}

    def compute(self, scored: Scored, site: SiteData, memory: Memory) -> GroupTally:
        return GroupTally(counts=scored.histograms(group_members(site), scored.binned, BINS))


def metrics_of(own: Array, repeats: int, widening: float | None = None) -> GroupMetrics:
    """Of one histogram. With a ``widening`` it has intervals, from resampling the histogram."""
    people = round(float(own.sum()) / repeats)
    resampled = widening and own.sum(axis=1).min() >= LEAST_FOR_INTERVALS * repeats

    def series(cells: Array) -> Array:
        chances, rng = cells.ravel() / cells.sum(), generator(0, "group")
        draws = rng.multinomial(people, chances, DRAWS if resampled else 0)
        return np.vstack([cells[None], draws.reshape(-1, *cells.shape)])

    accuracy = histograms.accuracy(series(own.reshape(2, 2, -1).sum(axis=2)))
    auc = histograms.auc(series(own[:, own.any(axis=0)]))
    return GroupMetrics(
        people=people,
        accuracy=widened(estimate(accuracy), widening or 1),
        auc=widened(estimate(auc), widening or 1),
    )


def named_groups(agreement: Agreement, measured: Iterable[GroupMetrics | None]) -> dict[str, Any]:
    """A method's ``by_sex``, ``by_age``, ``by_column`` and ``by_diagnosis``."""
    left = iter(measured)
    by_sex, by_age, *others = (
        {name: own for name, own in zip(names, left, strict=False) if own}
        for names in group_names(agreement)
    )
    found = {"by_sex": by_sex, "by_age": by_age}
    if agreement.outcome.is_number:
        found["by_diagnosis"] = others.pop()
    columns = (each.column for each in agreement.settings.reporting.subgroups)
    return found | {"by_column": dict(zip(columns, others, strict=True))}


def group_metrics(
    agreement: Agreement, total: Array, people: int, repeats: int, widening: float, minimum: int
) -> dict[str, Any]:
    """``named_groups``, and those withheld, from the total of ``AskGroups``."""
    classes = total.sum(axis=2) / repeats
    shown = shareable_groups(agreement, sizes := classes.sum(axis=1), people, minimum)

    def measured(at: int) -> GroupMetrics:
        metrics = metrics_of(total[at], repeats, widening)
        # The AUC of a few cases is their ranks, and its decimals show their number.
        return metrics.model_copy(update={"auc": None} if few(classes[at], minimum).any() else {})

    found = named_groups(agreement, (measured(at) if own else None for at, own in enumerate(shown)))
    return found | {"withheld": withheld_groups(agreement, (sizes > 0) & ~shown)}
