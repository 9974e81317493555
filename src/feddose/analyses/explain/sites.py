"""Each site against the others: as counts that add up, and as the rows that a site may state.

No sum here gives the lead one site's estimate, so a site that keeps those at home is compared too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Annotated, Any, Generic

import numpy as np
from pydantic import Field
from scipy.special import ndtr, ndtri

from feddose.analyses.explain.design import (
    COVARIATES,
    EDGES,
    LEAST_COMPARED,
    MOTION,
    ComparedPairs,
    Group,
    Subgroup,
    fold_splits,
    people_in,
    unknown_at,
)
from feddose.analyses.explain.effects import (
    TOP_PAIRS,
    Comparison,
    PairTests,
    recurrences,
    share_of,
    stability,
)
from feddose.analyses.explain.model import class_maps, coupling_of
from feddose.analyses.explain.result import NOMINAL_Z, Coupling
from feddose.cohort.disclosure import dominated_estimate, has_small_class
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import Count
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array, Message, require
from feddose.federation.fixed_point import counts
from feddose.federation.request import Allowed, Quantities, Reply, Withheld
from feddose.federation.state import Memory
from feddose.learning.methods.feddose import FedDOSE
from feddose.learning.trained import Model
from feddose.stats.least_squares import Products, ratio, solve
from feddose.stats.requests import DesignRequest, require_total
from feddose.stats.responses import SUPPORT_WIDTH, Responses
from feddose.stats.robust import sandwich
from feddose.stats.rows import finite, margin, two_sided
from feddose.stats.sites import SiteFit, shareable_by_influence, shareable_by_support, site_shares

EDGES_PER_STRATUM = 50
#: A least p-value over sites is no sum. So each site marks the step of this ladder that its |z|
#: reaches, and the total shows the highest mark, but not whose it is.
LADDER = np.linspace(0, 8, 511)


def marks(p_values: Array) -> Array:
    """Each p-value's mark (... x steps), or none for NaN. It is rounded so that p only grows."""
    steps = np.searchsorted(LADDER, -ndtri(p_values / 2), "right") - 1
    return np.asarray((steps[..., None] == np.arange(len(LADDER))) & ~np.isnan(p_values)[..., None])


def least_marked(totals: Array) -> Array:
    """The least p-value that any site marked, from a total of ``marks``. NaN where none did."""
    highest = np.where(totals > 0, LADDER, 0).max(axis=-1)
    return np.where(totals.any(axis=-1), 2 * ndtr(-highest), np.nan)


def signs(effect: Array) -> Array:
    """Where a site's effects are positive, and where negative (2 x F)."""
    return np.stack([effect > 0, effect < 0])


def agreement_of(effect: Array, sign_counts: Array) -> Array:
    """The share of sites whose effect has the pooled sign, from the total of ``signs``."""
    return share_of((signs(effect) * sign_counts).sum(axis=0), sign_counts.sum(axis=0))


def strongest_edges(effects: Array) -> list[tuple[int, float]]:
    """The places and effects of a stratum's strongest edges."""
    effects = np.nan_to_num(effects)
    order = np.argsort(-np.abs(effects), kind="stable")[:EDGES_PER_STRATUM].tolist()
    return [(at, round(float(effects[at]), 4)) for at in order if effects[at]]


@dataclass(frozen=True)
class _Slope:
    """The outcome's slope on F responses, in the design's units. NaN where there is none."""

    estimate: Array
    variance: Array
    inverse_df: Array

    def less(self, other: "_Slope") -> "_Slope":
        """The difference from an independent slope, with Welch's degrees of freedom."""
        variance = self.variance + other.variance
        terms = sum(each.inverse_df * (each.variance / variance) ** 2 for each in (self, other))
        return _Slope(self.estimate - other.estimate, variance, np.asarray(terms))

    @property
    def t(self) -> Array:
        return np.asarray(self.estimate / np.sqrt(self.variance))

    @property
    def df(self) -> Array:
        return ratio(np.ones(1), self.inverse_df)

    @property
    def p_value(self) -> Array:
        return two_sided(self.t, self.df)


@dataclass(frozen=True)
class _Sides:
    """One site's slopes on the pairs, and those of all the other sites together."""

    site: _Slope
    others: _Slope
    #: The site's standardised effects, and its people (F).
    effects: Array
    people: Array
    #: (3 x F), as ``shareable_by_influence`` takes it.
    influence: Array


class _SiteRequest(DesignRequest[Reply], Generic[Reply]):
    """It gives a site the pooled fit of the pairs, from which that can take its own part."""

    responses: ComparedPairs
    total: Products
    #: (F): the pooled slope's robust variance, and one over its df. Both are zero for no slope.
    variance: Array
    inverse_df: Array

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        size = self.responses.size(allowed.agreement)
        require(self.responses.subgroup == Subgroup(), "people")
        require(self.variance.shape == self.inverse_df.shape == (size,), "totals")
        require_total(self.total, len(self.design.units), size)

    def compared(self, site: SiteData, least: int = LEAST_COMPARED) -> Group | None:
        """The site's people in the pooled fit, unless a class has under the ``least``."""
        observed = self.responses.observe(site, self.design.formula)
        return Group.of(site.people, people_in(site, observed), least)

    def _has_both_classes(self, site: SiteData, memory: Memory) -> Array:
        """Whether enough of each of the site's classes have each response (F)."""
        observed = self.responses.observe(site, self.design.formula)
        rows = np.isfinite(self.responses.table(observed.site, memory)) & observed.used[:, None]
        known = np.zeros((len(site.people), rows.shape[1]), dtype=bool)
        np.logical_or.at(known, observed.visits.person, rows)
        having = [known[site.people.classes == each].sum(axis=0) for each in (0, 1)]
        return np.asarray(np.min(having, axis=0) >= LEAST_COMPARED)

    def sides(self, site: SiteData, memory: Memory) -> _Sides:
        """The site's fit, and the others', which is the pooled one less the site's part."""
        sample = self.responses.sample(site, memory, self.design)
        assert sample is not None
        alone, pooled = SiteFit.of(sample), solve(self.total).slopes
        others = solve(self.total.less(sample.products))
        ((covariance,),), parts = sandwich(sample, pooled, [[0]])
        shares = site_shares(sample.products, pooled)[0]
        # The others' weights in the pooled slope are nearly those of their own fit, made smaller.
        remainder = np.where(self.variance > covariance[0], 1 - shares, np.nan)
        scale = ratio(ratio(others.slopes.spread[0], pooled.spread[0]), remainder)
        inverse_df = ratio(np.maximum(self.inverse_df - parts[0], 0), remainder**2)
        scale = np.where(scale > 0, scale, np.nan)
        rest = _Slope(others.estimates[0], (self.variance - covariance[0]) * scale, inverse_df)
        has_slope = (alone.precisions[0] > 0) & (self.variance > 0)
        known = np.where(has_slope & self._has_both_classes(site, memory), 1, np.nan)
        variance = known / np.where(has_slope, alone.precisions[0], 1)
        return _Sides(
            _Slope(alone.estimates[0] * known, variance, alone.inverse_df[0]),
            rest,
            solve(sample.products).effects[0] * self.design.stretch[0] * known,
            sample.people,
            np.array(np.broadcast_arrays(shares, parts[0], alone.inverse_df[0])),
        )

    def effects(self, responses: Responses, site: SiteData, memory: Memory) -> Array:
        """The outcome's standardised effects (F) at this site alone, with NaN for none."""
        if (sample := responses.sample(site, memory, self.design)) is None:
            return np.full(responses.size(site.agreement), np.nan)
        return np.asarray(solve(sample.products).effects[0] * self.design.stretch[0])

    def edge_effects(self, site: SiteData, memory: Memory) -> Array:
        """The same of the edges' strength, where enough of each class have an edge."""
        people, between = site.people, edges_of(site.agreement.regions).between
        used = people_in(site, EDGES.observe(site, self.design.formula))
        classes = (people.take(used & (people.classes == each)) for each in (0, 1))
        having = [each.edge_counts()[between] for each in classes]
        enough = np.min(having, axis=0) >= LEAST_COMPARED
        return np.where(enough, self.effects(EDGES, site, memory), np.nan)


def pooled_fields(comparison: Comparison, tests: PairTests) -> dict[str, Any]:
    """The fields that ``AskConsistency`` and ``AskSiteFindings`` share."""
    design, columns = comparison.centred.design, tests.everybody.columns
    return {
        "responses": tests.pairs,
        "design": design,
        "total": tests.total,
        "variance": np.nan_to_num(columns["standard_error"][0] * design.units[0]) ** 2,
        "inverse_df": np.nan_to_num(1 / columns["freedom"][0]),
    }


class Consistency(Message):
    """Counts of sites. From ``signs`` to ``bands`` they are for each of the pairs' F responses."""

    #: The people who are compared.
    people: float
    #: Those that are not adjusted for each of ``COVARIATES``, and those where anybody has it.
    unadjusted: Array
    having: Array
    #: The ``signs`` of their effects.
    signs: Array
    #: Those without which the pooled effect is no longer nominally significant.
    needed: Array
    #: The ``marks`` of their differences from the other sites.
    gaps: Array
    #: For each age band, the ``recurrences`` of its effect without one site.
    bands: Array
    edge_signs: Array

    def unadjusted_sites(self) -> dict[str, int]:
        """How many lack each covariate that the study has. Head motion is always missed."""
        named = zip(COVARIATES, self.unadjusted, self.having, strict=True)
        return {name: int(n) for name, n, having in named if n and (having or name == MOTION)}

    def tests(self, measures: Array) -> Array:
        """For each response (F), how many effects of single sites are tested in its measure.

        Bonferroni's rule multiplies a p-value by that. ``measures`` gives each response's.
        """
        return np.asarray(np.bincount(measures, self.signs.sum(axis=0))[measures])

    def gap_tests(self, measures: Array) -> Array:
        """The same of the sites' differences from the others."""
        return np.asarray(np.bincount(measures, self.gaps.sum(axis=1))[measures])

    def least_gap(self, measures: Array) -> Array:
        """The least corrected p-value (F) of any site against the others."""
        return np.asarray(np.minimum(least_marked(self.gaps) * self.gap_tests(measures), 1))


class AskConsistency(_SiteRequest[Consistency]):
    """Every site that has a part in the pooled effect replies."""

    reply_type = Consistency
    tells = "whether the site's differences agree with the others'"
    #: Each age band's total, or ``None`` where it has no effects that may be written.
    bands: tuple[Products | None, ...]

    def quantities(self, agreement: Agreement) -> Quantities:
        size = self.responses.size(agreement)
        return {
            "people": counts(),
            "unadjusted": counts(len(COVARIATES)),
            "having": counts(len(COVARIATES)),
            "signs": counts(2, size),
            "needed": counts(size),
            "gaps": counts(size, len(LADDER)),
            "bands": counts(len(self.bands), 2, size),
            "edge_signs": counts(2, EDGES.size(agreement)),
        }

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        agreement = allowed.agreement
        require(len(self.bands) == len(agreement.settings.reporting.band_names()), "totals")
        for total in filter(None, self.bands):
            require_total(total, len(self.design.units), self.responses.size(agreement))

    def _band_recurrences(self, site: SiteData, memory: Memory) -> Array:
        """A band's share of a fold is too few people to fit, so its replicates leave out a site."""
        shape = -1, len(self.responses.pairs)
        recurring = np.zeros((len(self.bands), 2, len(self.variance)))
        for at, total in enumerate(self.bands):
            sample = self.responses.among(Subgroup(band=at)).sample(site, memory, self.design)
            if total and sample:
                effect = solve(total).effects[0].reshape(shape)
                without = solve(total.less(sample.products)).effects[0].reshape(1, *shape)
                recurring[at] = recurrences(effect, without, TOP_PAIRS).reshape(2, -1)
        return recurring

    def answer(self, site: SiteData, memory: Memory) -> Consistency | Withheld:
        if (group := self.compared(site, 1)) is None:
            return Withheld()
        sides, edges = self.sides(site, memory), np.zeros(EDGES.size(site.agreement))
        if self.compared(site):
            edges = self.edge_effects(site, memory)
        direction = np.sign(solve(self.total).estimates[0])
        return Consistency(
            people=len(group.classes),
            unadjusted=np.isin(COVARIATES, list(unknown_at(site))),
            having=np.isfinite([*map(site.people.covariate, COVARIATES)]).any(axis=1),
            signs=signs(sides.effects),
            needed=np.nan_to_num(sides.others.t * direction) < NOMINAL_Z,
            gaps=marks(sides.site.less(sides.others).p_value),
            bands=self._band_recurrences(site, memory),
            edge_signs=signs(edges),
        )


class SiteRow(Message):
    """One of the pairs' responses at one site. Its p-values are not yet corrected.

    It has only some of a ``Row``'s fields, so that those of 40 networks fit in one reply.
    """

    #: The response's place.
    at: Count
    people: Annotated[int, Field(ge=1)]
    estimate: float
    standard_error: float
    high: float
    effect: float
    p_value: float
    difference_p: float | None
    stability: float | None


class SiteFindings(Message):
    """What a site states of its people, in rounded numbers."""

    people: Count
    #: The outcome's ``Observations.support``.
    support: Annotated[tuple[float, ...], Field(min_length=SUPPORT_WIDTH, max_length=SUPPORT_WIDTH)]
    #: On the response that most people have, as ``shareable_by_influence`` takes it.
    influence: tuple[float, float, float]
    rows: tuple[SiteRow, ...]
    edges: Annotated[tuple[tuple[Count, float], ...], Field(max_length=EDGES_PER_STRATUM)]
    coupling: Coupling


def _rounded(value: float) -> float | None:
    return finite(float(f"{value:.4g}"))


class AskSiteFindings(_SiteRequest[SiteFindings]):
    """The site's rows, its strongest edges and its coupling map."""

    reply_type = SiteFindings
    tells = "its own differences between cases and controls"
    tells_of_a_number = "its own effects of the outcome"
    summed = False
    optional = True
    model: Model

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.model.check(allowed, FedDOSE.name)

    def rows(self, site: SiteData, memory: Memory, sides: _Sides) -> list[SiteRow]:
        """The site's rows, but for any response whose slope one person dominates."""
        slope, pairs, shape = sides.site, self.responses, (-1, len(self.responses.pairs))
        folds = [
            self.effects(pairs.among(Subgroup(fold=split)), site, memory).reshape(shape)
            for split in fold_splits(self.at.split.seed)
        ]
        stable = stability(sides.effects.reshape(shape), np.array(folds), TOP_PAIRS).ravel()
        estimate, error = np.array([slope.estimate, np.sqrt(slope.variance)]) / self.design.units[0]
        columns = {
            "estimate": estimate,
            "standard_error": error,
            "high": estimate + margin(slope.df) * error,
            "effect": sides.effects,
            "p_value": slope.p_value,
            "difference_p": slope.less(sides.others).p_value,
            "stability": stable,
        }
        shown = np.isfinite(slope.t) & ~dominated_estimate(slope.inverse_df, site.minimum_group)
        return [
            SiteRow(
                at=at, people=sides.people[at], **{k: _rounded(v[at]) for k, v in columns.items()}
            )
            for at in np.flatnonzero(shown).tolist()
        ]

    def answer(self, site: SiteData, memory: Memory) -> SiteFindings | Withheld:
        group, minimum = self.compared(site), site.minimum_group
        if group is None or has_small_class(group.classes, minimum):
            return Withheld()
        sides = self.sides(site, memory)
        influence = sides.influence[:, self.total.people.argmax()]
        rows = self.rows(site, memory, sides)
        if not rows or dominated_estimate(influence[-1], minimum):
            return Withheld()
        maps = class_maps(site, self.model, [group])
        return SiteFindings(
            people=len(group.classes),
            support=self.responses.observe(site, self.design.formula).support[0].tolist(),
            influence=influence.tolist(),
            rows=tuple(rows),
            edges=tuple(strongest_edges(self.edge_effects(site, memory))),
            coupling=coupling_of(site.agreement, self.model, maps, 0, "site", site.name),
        )


def shareable_findings(
    stated: Mapping[str, SiteFindings], comparison: Comparison, tests: PairTests
) -> dict[str, SiteFindings]:
    """The findings that give away nobody at the other sites, once taken from the pooled ones."""
    if not stated:
        return {}
    minimum = comparison.coordinator.minimum_group
    supports = np.array([[findings.support] for findings in stated.values()])
    shown = shareable_by_support(supports, comparison.centred.support[:1], minimum)[:, 0]
    influence = np.array([findings.influence for findings in stated.values()])
    pooled = pooled_fields(comparison, tests)["inverse_df"][tests.total.people.argmax()]
    return dict(compress(stated.items(), shareable_by_influence(shown, influence, pooled, minimum)))


def ask_consistency(comparison: Comparison, tests: PairTests) -> Consistency:
    """One round. The coordinator's ``contributors`` are then the sites that were compared."""
    names = comparison.coordinator.agreement.settings.reporting.band_names()
    bands = [tests.bands[at].total if at in tests.bands else None for at in range(len(names))]
    asked = AskConsistency(**pooled_fields(comparison, tests), bands=tuple(bands))
    return comparison.coordinator.sum(asked)
