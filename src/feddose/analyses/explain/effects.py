"""The outcome's pooled effects: in everybody, by age band and by fold, and on head motion."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from feddose.analyses.explain.design import (
    COVARIATES,
    EDGES,
    GAP,
    MOTION,
    ComparedEdges,
    ComparedPairs,
    Subgroup,
    edge_measures,
    fold_splits,
    formula_of,
    outcome_name,
)
from feddose.cohort.disclosure import enough, shareable_contributions
from feddose.cohort.setup import Agreement
from feddose.core.errors import InputError, TooFewPeopleError
from feddose.core.message import Array
from feddose.core.wording import listed, quote
from feddose.federation.coordinator import Coordinator
from feddose.stats.centring import Centred, centre
from feddose.stats.families.network_pairs import DRIFT
from feddose.stats.fit import Fit, Regression, corrected_together, summed_products
from feddose.stats.formula import Formula
from feddose.stats.least_squares import Products, inverse_of, ratio, solve
from feddose.stats.responses import CELLS, Responses, rests_on_few, varies_within_sites
from feddose.stats.rows import finite
from feddose.stats.sites import shareable_by_support

#: The share of pairs, and of edges, that count as the strongest.
TOP_PAIRS, TOP_EDGES = 0.25, 0.1
_PEOPLE_PER_COVARIATE = 5


def nobody_to_compare(agreement: Agreement) -> TooFewPeopleError:
    if column := agreement.settings.outcome.column:
        return TooFewPeopleError(
            f"No site has enough people who differ in {quote(column)}, apart from the covariates. "
            "People are compared only within a site, which needs [privacy] minimum_group in all."
        )
    apart = listed(
        ["age", "sex", "head motion", "scanner", *agreement.settings.analysis.adjust_for]
    )
    return TooFewPeopleError(
        f"No site has enough of both cases and controls to compare them, apart from {apart}. "
        "Classes are compared only within a site, which needs [privacy] minimum_group in all. See "
        "the counts with feddose check."
    )


class Motion(NamedTuple):
    """How head motion goes with the pairs and with the outcome."""

    #: (F): each response's partial correlation with motion, given the outcome and the covariates.
    correlations: Array
    #: The outcome's effect on motion, in residual standard deviations.
    effect: float | None


class Band(NamedTuple):
    """The pairs' tests in one age band."""

    people: int
    fit: Fit
    #: Against the same sites' other bands, if any site has another.
    gap: Fit | None
    total: Products


@dataclass(frozen=True)
class PairTests:
    """All the pooled tests of the pairs. F runs over the measures, and within each the pairs."""

    pairs: ComparedPairs
    everybody: Fit
    total: Products
    motion: Motion | None
    #: By their places. A band is absent if it has nobody to compare, or is withheld.
    bands: Mapping[int, Band]
    withheld_bands: tuple[str, ...]


@dataclass(frozen=True)
class EdgeTests:
    """The edges' effects, in the order of ``triu_indices(N, 1)``. NaN marks one that is lacking."""

    #: Of each edge's strength: in everybody, and in each of ``PairTests.bands``.
    strength: Fit
    bands: Mapping[int, Fit]
    #: (``edge_measures`` x edges), and the same among each fold's training people.
    effects: Array
    folds: Array


def _centred(
    coordinator: Coordinator, formula: Formula, subgroup: Subgroup | None = None
) -> Centred | None:
    """The design among those who have every column, or ``None`` where those are too few."""
    with suppress(TooFewPeopleError):
        return centre(coordinator, formula, EDGES.among(subgroup or Subgroup()))
    return None


@dataclass(frozen=True)
class Comparison:
    """The regression on the outcome and its covariates, to be fitted in any subgroup."""

    coordinator: Coordinator
    #: Over everybody. Its scale of the outcome serves every subgroup.
    centred: Centred
    permutations: int

    @classmethod
    def begin(cls, coordinator: Coordinator, permutations: int) -> "Comparison":
        """Choose the covariates that vary on some scanner, as far as the people allow."""
        agreement = coordinator.agreement
        if not (widest := _centred(coordinator, formula_of(agreement, COVARIATES))):
            raise nobody_to_compare(agreement)
        varied = [*compress(widest.design.formula.variables, varies_within_sites(widest.support))]
        if outcome_name(agreement) not in varied:
            raise nobody_to_compare(agreement)
        formula = formula_of(agreement, varied[: 1 + widest.people // _PEOPLE_PER_COVARIATE])
        return cls(coordinator, centre(coordinator, formula, EDGES), permutations)

    @property
    def covariates(self) -> tuple[str, ...]:
        """Those of ``COVARIATES`` that it adjusts for, beside the study's confounds."""
        confounds = self.coordinator.agreement.settings.analysis.adjust_for
        return tuple(n for n in self.centred.design.formula.variables[1:] if n not in confounds)

    def _centre(self, subgroup: Subgroup, *more: str) -> Centred | None:
        """The subgroup's design, with ``more`` columns. It is ``None`` without anybody."""
        formula = formula_of(self.coordinator.agreement, [*self.covariates, *more])
        as_everybody = {"by_visit": self.centred.design.formula.by_visit}
        centred = _centred(self.coordinator, formula.model_copy(update=as_everybody), subgroup)
        return replace(centred, design=self.centred.design) if centred and not more else centred

    def _test(self, responses: Responses, centred: Centred) -> Fit:
        """Test the design's first column. The pairs are resampled, and the edges are not."""
        resamples = self.permutations if isinstance(responses, ComparedPairs) else 0
        tested = (centred.design.formula.names[0],)
        return Regression(responses, resamples, tested=tested).fit(self.coordinator, centred)

    def _total(self, responses: Responses, centred: Centred) -> Products:
        return Products.joined(summed_products(self.coordinator, centred.design, responses))

    def _effects(self, responses: Responses) -> Array:
        """The outcome's standardised effects (F), untested. NaN where too few people have one."""
        totals = summed_products(self.coordinator, self.centred.design, responses)
        minimum = self.coordinator.minimum_group
        effects = [np.where(enough(t.people, minimum), solve(t).effects[0], np.nan) for t in totals]
        return np.asarray(np.concatenate(effects) * self.centred.design.stretch[0])

    def test_pairs(self, pairs: ComparedPairs) -> PairTests:
        """Nothing is tested further unless the effects in everybody may be written."""
        everybody = self._test(pairs, self.centred)
        if reason := self.centred.absorbed.get(0):
            raise InputError(f"The effects of {quote(everybody.tests[0])} are withheld: {reason}.")
        if not everybody.estimable[0]:
            raise nobody_to_compare(self.coordinator.agreement)
        if everybody.withheld:
            raise TooFewPeopleError(
                "The effects are withheld: they would compare fewer than "
                f"{self.coordinator.minimum_group} people with the rest, or one person would "
                "dominate them, or a few outlying values. Look for those with feddose check, or "
                "add people. For a small study, lower [privacy] minimum_group."
            )
        total, motion = self._total(pairs, self.centred), self._motion(pairs)
        return PairTests(pairs, everybody, total, motion, *self._bands(pairs, total))

    def _motion(self, pairs: ComparedPairs) -> Motion | None:
        """Motion is described among those whose motion is known, if its slope may be written."""
        variables, known = self.centred.design.formula.variables, Subgroup(with_motion=True)
        if MOTION not in variables[1:] or not (moving := self._centre(known)):
            return None
        slopes = Regression(pairs.among(known), tested=(MOTION,)).fit(self.coordinator, moving)
        shown = np.where((slopes.people > 0) & (not slopes.withheld), 1, np.nan)
        total, at = self._total(pairs.among(known), moving), variables.index(MOTION)
        solution, fullest = solve(total), total.people.argmax()
        # A row of the inverse of X'X gives the regression of that column on the others.
        inverse = np.broadcast_to(solution.slopes.inverse, total.gram.shape)[at, :, fullest]
        effect = -inverse[0] * np.sqrt(ratio(np.abs(solution.df[fullest] + 1), inverse[at]))
        effect *= shown[fullest] * moving.design.stretch[0]
        return Motion(shown * solution.correlations[at], finite(effect))

    def _bands(
        self, pairs: ComparedPairs, total: Products
    ) -> tuple[dict[int, Band], tuple[str, ...]]:
        """The bands that may be written, and the names of those that are withheld."""
        names, bands, supports = self.coordinator.agreement.settings.reporting.band_names(), {}, []
        for at in range(len(names)):
            if centred := self._centre(band := Subgroup(band=at)):
                fit = self._test(pairs.among(band), centred)
                bands[at] = Band(centred.people, fit, None, self._total(pairs.among(band), centred))
                supports.append(centred.support[:1])
        if not bands:
            return {}, ()
        shown = self._shareable(list(bands.values()), np.array(supports), total)
        fits, gaps = {at: bands[at].fit for at in compress(bands, shown)}, {}
        for at in fits:
            if centred := self._centre(band := Subgroup(band=at), GAP):
                gaps[at] = self._test(pairs.among(band), centred)
        fits, gaps = corrected_together(fits), corrected_together(gaps)
        given = {at: bands[at]._replace(fit=fits[at], gap=gaps.get(at)) for at in fits}
        return given, tuple(names[at] for at in bands if at not in given)

    def _shareable(self, bands: list[Band], supports: Array, total: Products) -> Array:
        """Which bands may be given. Everybody's effect less theirs is nearly that of all the rest.

        So the rest must not be a few cases or controls, and nobody may dominate them.
        """
        minimum, fullest = self.coordinator.minimum_group, total.people.argmax()
        shown = np.array([band.fit.estimable[0] and not band.fit.withheld for band in bands])
        # Unlike the counts of cells, those of people with unusual values do not add over bands.
        cells, whole = (
            supports[..., :CELLS] * shown[:, None, None],
            self.centred.support[:1, :CELLS],
        )
        shown &= shareable_by_support(cells, whole, minimum)[:, 0]
        spreads = [inverse_of(band.total.gram[..., fullest])[0][0, 0] for band in bands]
        weights = np.nan_to_num(ratio(np.ones(1), np.array(spreads)))
        is_thin = rests_on_few(supports[:, 0, :CELLS], minimum)
        is_dominated = ~is_thin & [bool(band.fit.withheld) for band in bands]
        # At worst, such a band's effect is one person's.
        people = np.where(is_dominated, 1, [band.people for band in bands])
        return shareable_contributions(shown, weights, weights**2 / people, np.zeros(2), minimum)

    @property
    def _folds(self) -> list[Subgroup]:
        return [Subgroup(fold=split) for split in fold_splits(self.coordinator.address.split.seed)]

    def pair_folds(self, pairs: ComparedPairs) -> Array:
        """The pairs' effects (folds x measures x pairs) among each fold's training people."""
        effects = [self._effects(pairs.among(fold)) for fold in self._folds]
        return np.reshape(effects, (len(effects), -1, len(pairs.pairs)))

    def _edge_effects(self, edges: ComparedEdges, channels: range) -> list[Array]:
        # The first cosine falls with time, and a positive drift should be a rise.
        return [
            self._effects(edges.model_copy(update={"channel": at})) * (-1 if at == DRIFT else 1)
            for at in channels
        ]

    def test_edges(self, tests: PairTests) -> EdgeTests:
        """Only the strength is tested, and only the bands that may be written."""
        channels, bands = range(len(edge_measures(self.coordinator.agreement))), {}
        strength = self._test(EDGES, self.centred)
        for at in tests.bands:
            if centred := self._centre(band := Subgroup(band=at)):
                bands[at] = self._test(EDGES.among(band), centred)
        effects = [strength.columns["effect"][0], *self._edge_effects(EDGES, channels[1:])]
        folds = [self._edge_effects(EDGES.among(fold), channels) for fold in self._folds]
        return EdgeTests(strength, bands, np.array(effects), np.array(folds, np.float32))


def strongest(effects: Array, share: float) -> Array:
    """Which effects (... x measures x items) are as large as those of the top ``share`` of items.

    An item is as strong as its strongest measure.
    """
    sizes = np.nan_to_num(np.abs(effects))
    ranked = -np.sort(-sizes.max(axis=-2), axis=-1)
    count = np.ceil(share * (ranked > 0).sum(axis=-1, keepdims=True)).astype(int)
    least = np.take_along_axis(ranked, np.maximum(count - 1, 0), axis=-1)
    top: Array = (sizes >= least[..., None]) & (sizes > 0)
    return top


def recurrences(effect: Array, replicates: Array, share: float) -> Array:
    """How many replicates keep an effect's sign and among the strongest, and how many there are.

    ``effect`` is (measures x items), and the result is two such arrays. Each measure is ranked
    apart.
    """
    replicates = np.nan_to_num(replicates)
    replicates = replicates[replicates.any(axis=(1, 2))]
    of_its_measure = strongest(replicates[:, :, None], share)[:, :, 0]
    recurs = of_its_measure & (np.sign(replicates) == np.sign(effect))
    return np.stack([recurs.sum(axis=0), np.full(effect.shape, len(replicates))])


def share_of(part: Array, whole: Array) -> Array:
    """The part over the whole, with NaN where the whole is not two or more."""
    shares: Array = part / np.where(whole > 1, whole, np.nan)
    return shares


def stability(effect: Array, replicates: Array, share: float) -> Array:
    """The share of the replicates in which each effect recurs, as ``recurrences`` counts."""
    return share_of(*recurrences(effect, replicates, share))
