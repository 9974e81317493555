"""From the regression's rows, and what sites stated of themselves, to the rows of the tables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from feddose.analyses.explain.effects import (
    TOP_EDGES,
    TOP_PAIRS,
    EdgeTests,
    PairTests,
    share_of,
    stability,
)
from feddose.analyses.explain.result import EdgeEffects, Finding, StratumEdge, StratumEffect
from feddose.analyses.explain.sites import (
    Consistency,
    SiteFindings,
    agreement_of,
    strongest_edges,
)
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array, Arrays
from feddose.stats.families import Connectome
from feddose.stats.fit import Fit
from feddose.stats.rows import LEVEL, Row, clearest_first, finite


def standardised_interval(numbers: Mapping[str, Any]) -> Arrays:
    """The 95% interval of an ``effect``, from the fields of a ``Row`` or from arrays of them.

    It is wider than the estimate's, since the standard deviation is estimated too.
    """
    effect, estimate, error = (numbers[name] for name in ("effect", "estimate", "standard_error"))
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = np.divide(effect * error, estimate) ** 2 + effect**2 / (2 * numbers["people"])
        half = np.divide(numbers["high"] - estimate, error) * np.sqrt(variance)
    return {"low": effect - half, "high": effect + half}


def with_diagonal(values: Array, regions: int) -> Array:
    """From the edges between regions (... x edges) to all the E of ``edges_of``, with NaN."""
    edges = edges_of(regions)
    whole = np.full((*values.shape[:-1], len(edges)), np.nan)
    whole[..., edges.between] = values
    return whole


def _column(fit: Fit | None, name: str) -> Array | float:
    """The first test's numbers (F), or NaN without a fit."""
    return np.nan if fit is None else fit.table[name][0]


def _scope(row: Mapping[str, Any], holds_without_any_site: bool) -> str:
    kinds = [kind for kind in ("site", "age") if (row[f"{kind}_difference_p"] or 1) <= LEVEL]
    if kinds:
        return f"differs by {' and '.join(kinds)}"
    if row["p_value"] > LEVEL:
        return "not shown"
    return "across sites" if holds_without_any_site else "rests on one site"


@dataclass(frozen=True)
class Evidence:
    """All that the sites said of the outcome."""

    connectome: Connectome
    tests: PairTests
    #: (folds x measures x pairs): the effects among each fold's training people.
    pair_folds: Array
    edge_tests: EdgeTests
    consistency: Consistency
    stated: Mapping[str, SiteFindings]

    @cached_property
    def _labels(self) -> dict[str, list[str]]:
        return self.tests.pairs.labels(self.connectome)

    def _fields(self, at: int, row: Row) -> dict[str, Any]:
        """A ``PairEffect``'s, from a row of the response at this place."""
        assert row.p_value is not None and row.effect is not None
        return {
            **{label: texts[at] for label, texts in self._labels.items()},
            **row.model_dump(include={"effect", "estimate", "standard_error"}),
            **{name: finite(end) for name, end in standardised_interval(dict(row)).items()},
            "p_value": row.p_corrected,
            "z": np.copysign(ndtri(max(row.p_value, 1e-300) / 2), row.effect),
        }

    def _rows(self, fit: Fit, **more: Array | float) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each tested response's place and fields, with ``more`` columns (F), clearest first."""
        columns = {name: np.broadcast_to(values, fit.people.shape) for name, values in more.items()}
        tested = np.flatnonzero(np.isfinite(fit.table["p_corrected"][0])).tolist()
        for row in clearest_first(fit.row(0, at, place=at) for at in tested):
            further = {name: finite(values[row.place]) for name, values in columns.items()}
            yield row.place, self._fields(row.place, row) | further

    def findings(self, pattern: Array) -> list[Finding]:
        """``pattern`` is the model's, for each of the pairs' responses."""
        sites, motion, folds = self.consistency, self.tests.motion, self.pair_folds
        everybody = self.tests.everybody
        effect, adjusted = everybody.table["effect"][0], everybody if motion else None
        age_gaps = [
            band.gap.table["p_corrected"][0] for band in self.tests.bands.values() if band.gap
        ]
        rows = self._rows(
            everybody,
            stability=stability(effect.reshape(folds.shape[1:]), folds, TOP_PAIRS).ravel(),
            agreement=agreement_of(effect, sites.signs),
            site_difference_p=sites.least_gap(everybody.corrected_with),
            age_difference_p=np.fmin.reduce(age_gaps) if age_gaps else np.nan,
            pattern=pattern,
            motion_correlation=motion.correlations if motion else np.nan,
            motion_adjusted_effect=_column(adjusted, "effect"),
            motion_adjusted_p=_column(adjusted, "p_corrected"),
        )
        return [Finding(**row, scope=_scope(row, not sites.needed[at])) for at, row in rows]

    def _site_strata(self) -> Iterator[StratumEffect]:
        sites, (term,) = self.consistency, self.tests.everybody.tests
        measures = self.tests.everybody.corrected_with
        tests, gap_tests = sites.tests(measures), sites.gap_tests(measures)
        for site, stated in self.stated.items():
            for each in sorted(stated.rows, key=lambda each: each.p_value):
                numbers = each.model_dump(include=set(Row.model_fields))
                row = Row(term=term, p_corrected=min(each.p_value * tests[each.at], 1), **numbers)
                gap = each.difference_p
                yield StratumEffect(
                    **self._fields(each.at, row),
                    stability=each.stability,
                    difference_p=None if gap is None else min(gap * gap_tests[each.at], 1),
                    kind="site",
                    stratum=site,
                    people=stated.people,
                )

    def strata(self) -> list[StratumEffect]:
        """The rows of each site that stated them, and then of each age band."""
        strata = list(self._site_strata())
        names = self.connectome.agreement.settings.reporting.band_names()
        for at, band in self.tests.bands.items():
            stable, gaps = share_of(*self.consistency.bands[at]), _column(band.gap, "p_corrected")
            strata += [
                StratumEffect(**row, kind="age", stratum=names[at], people=band.people)
                for _, row in self._rows(band.fit, stability=stable, difference_p=gaps)
            ]
        return strata

    def edges(self, pattern: Array) -> EdgeEffects:
        """``pattern`` is the model's, for each edge's strength."""
        effects, folds = self.edge_tests.effects, self.edge_tests.folds
        strength = {name: values[0] for name, values in self.edge_tests.strength.table.items()}
        columns = {
            "effects": effects,
            "estimates": strength["estimate"],
            "standard_errors": strength["standard_error"],
            "p_values": strength["p_value"],
            "q_values": strength["q_value"],
            **standardised_interval(strength),
            "stability": stability(effects[:1], folds[:, :1], TOP_EDGES)[0],
            "agreement": agreement_of(effects[0], self.consistency.edge_signs),
            "pattern": pattern,
        }
        regions = self.connectome.agreement.regions
        return EdgeEffects(**{name: with_diagonal(each, regions) for name, each in columns.items()})

    def strata_edges(self) -> list[StratumEdge]:
        """The strongest edges of each site and each age band, by ``strength``."""
        agreement = self.connectome.agreement
        regions, (first, second) = agreement.atlas.regions, np.triu_indices(agreement.regions, 1)
        bands = agreement.settings.reporting.band_names()
        strata = {("site", site): list(stated.edges) for site, stated in self.stated.items()}
        for at, fit in self.edge_tests.bands.items():
            strata["age", bands[at]] = strongest_edges(fit.columns["effect"][0])
        return [
            StratumEdge(
                kind=kind,
                stratum=name,
                region_a=regions[first[at]].id,
                region_b=regions[second[at]].id,
                effect=effect,
            )
            for (kind, name), edges in strata.items()
            for at, effect in edges
        ]
