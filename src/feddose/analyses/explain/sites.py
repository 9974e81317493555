"""Each site against the consortium's totals: as counts that add up, and as the site's own row."""

from collections.abc import Mapping
from itertools import compress
from typing import Annotated

import numpy as np
from pydantic import Field

from feddose.analyses.explain.contrast import Contrast, group_contrast, rows_for
from feddose.analyses.explain.correlation import outcome_effects
from feddose.analyses.explain.coupling import class_maps, coupling_of
from feddose.analyses.explain.effects import TOP_PAIRS, recurrences, signs, stability
from feddose.analyses.explain.groups import Group, shareable
from feddose.analyses.explain.measures import PairRequest, edge_measures
from feddose.analyses.explain.permutation import LADDER, marks
from feddose.analyses.explain.result import NOMINAL_Z, Coupling
from feddose.cohort.disclosure import shareable_summands
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Count
from feddose.core.message import Array, Message, require
from feddose.federation.fixed_point import counts
from feddose.federation.request import Allowed, Quantities, Withheld
from feddose.federation.state import Memory
from feddose.learning.trained import Model
from feddose.stats.connectome import measure_names

EDGES_PER_STRATUM = 50
_DECIMALS = 4


def strongest_edges(effects: Array) -> list[tuple[int, float]]:
    order = np.argsort(-np.abs(effects), kind="stable")[:EDGES_PER_STRATUM].tolist()
    return [(at, round(float(effects[at]), _DECIMALS)) for at in order if effects[at]]


class Consistency(Message):
    """Counts of sites, for each of the F measures of pairs."""

    signs: Array
    #: Those without which the consortium's effect is no longer nominally significant.
    needed: Array
    #: The ``marks`` of their gaps to the other sites.
    gaps: Array
    #: For each age band, the ``recurrences`` of its effect without one site.
    bands: Array


class AskConsistency(PairRequest[Consistency]):
    reply_type = Consistency
    tells = "whether the site's differences agree with the others'"
    #: The consortium's ``Contrast``, and those of each of its age bands.
    everyone: Array
    bands: Array

    def quantities(self, agreement: Agreement) -> Quantities:
        size = self.space.size(agreement)
        return {
            "signs": counts(2, size),
            "needed": counts(size),
            "gaps": counts(size, len(LADDER)),
            "bands": counts(len(self.bands), 2, size),
        }

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        shape = rows_for(0), self.space.size(allowed.agreement)
        bands = len(allowed.agreement.settings.reporting.band_names())
        require((self.everyone.shape, self.bands.shape) == (shape, (bands, *shape)), "totals")

    def answer(self, site: SiteData, memory: Memory) -> Consistency | Withheld:
        if (group := self.groups(site).everyone()) is None:
            return Withheld()
        measures, everyone = self.space.recalled(site.people, memory), Contrast(self.everyone)
        own, rows = group_contrast(group, measures), len(measure_names(site.agreement))
        bands = np.zeros((len(self.bands), 2, measures.shape[1]))
        # A band's share of a fold is too few people to leave a site, so sites are left out.
        for found, band, whole in zip(
            bands, self.groups(site).age_bands(), map(Contrast, self.bands), strict=True
        ):
            if band:
                without = (whole - group_contrast(band, measures)).effect.reshape(1, rows, -1)
                found[:] = recurrences(whole.effect.reshape(rows, -1), without, TOP_PAIRS).reshape(
                    2, -1
                )
        return Consistency(
            signs=signs(own.effect),
            needed=np.nan_to_num((everyone - own).z * np.sign(everyone.z)) < NOMINAL_Z,
            gaps=marks(np.abs(own.against_rest_of(everyone).z), up=False),
            bands=bands,
        )


class SiteRow(Message):
    #: Which of the F measures of pairs.
    at: Count
    effect: float
    z: float
    difference_z: float | None
    stability: float | None
    low: float
    high: float


class SiteFindings(Message):
    """What a site states of its own people, in rounded numbers, strongest first."""

    people: Count
    #: See ``Group.support``.
    support: tuple[float, float, float, float]
    knows_motion: bool
    rows: tuple[SiteRow, ...]
    edges: Annotated[tuple[tuple[Count, float], ...], Field(max_length=EDGES_PER_STRATUM)]
    coupling: Coupling


def _rounded(value: float) -> float | None:
    return round(float(value), _DECIMALS) if np.isfinite(value) else None


class AskSiteFindings(PairRequest[SiteFindings]):
    """The site's rows, its strongest edges and its coupling map."""

    reply_type = SiteFindings
    tells = "its own differences between cases and controls"
    tells_of_a_number = "its own effects of the outcome"
    summed = False
    optional = True
    everyone: Array
    model: Model

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.everyone.shape == (rows_for(0), self.space.size(allowed.agreement)), "totals")
        self.model.check(allowed, self.at.method)

    def _rows(self, site: SiteData, group: Group, measures: Array) -> list[SiteRow]:
        own, shape = group_contrast(group, measures), (len(measure_names(site.agreement)), -1)
        without = self.groups(site).without_folds(self.at.split.seed)
        folds = outcome_effects([group, *without], [measures])[1:]
        stable = stability(own.effect.reshape(shape), folds.reshape(len(folds), *shape), TOP_PAIRS)
        columns = {
            "effect": own.effect,
            "z": own.z,
            "difference_z": own.against_rest_of(Contrast(self.everyone)).z,
            "stability": stable.ravel(),
            **own.interval,
        }
        return [
            SiteRow(at=at, **{name: _rounded(values[at]) for name, values in columns.items()})
            for at in np.argsort(-np.abs(columns["z"]), kind="stable").tolist()
            if np.isfinite(columns["z"][at] + columns["effect"][at])
        ]

    def answer(self, site: SiteData, memory: Memory) -> SiteFindings | Withheld:
        group = self.groups(site).everyone()
        if group is None or not shareable(group.support, site.minimum_group):
            return Withheld()
        effects = outcome_effects([group], edge_measures(site.people, self.space.setup, 1))[0]
        maps = class_maps(site, self.model, [group])
        return SiteFindings(
            people=len(group.people),
            support=tuple(group.support.tolist()),
            knows_motion=group.covariate("mean_fd") is not None,
            rows=tuple(self._rows(site, group, self.space.recalled(site.people, memory))),
            edges=tuple(strongest_edges(effects)),
            coupling=coupling_of(site.agreement, self.model, maps, 0, "site", site.name),
        )


def shareable_findings(
    stated: Mapping[str, SiteFindings], total: Array, minimum: int
) -> dict[str, SiteFindings]:
    """The findings that may stand beside everybody's, whose ``Group.support`` is ``total``."""

    def may_give(support: Array) -> bool:
        return not support[:2].any() or bool(shareable(support, minimum))

    supports = np.reshape([own.support for own in stated.values()], (len(stated), len(total)))
    return dict(compress(stated.items(), shareable_summands(supports, total, may_give)))
