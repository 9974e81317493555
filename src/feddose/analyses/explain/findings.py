"""From the totals, and what sites stated of themselves, to the rows of the tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feddose.analyses.explain.contrast import Contrast
from feddose.analyses.explain.correlation import pooled
from feddose.analyses.explain.effects import (
    BANDS,
    TOP_EDGES,
    TOP_PAIRS,
    WITHOUT_FOLDS,
    Effects,
    agreement_of,
    share_of,
    stability,
)
from feddose.analyses.explain.measures import edge_measure_names
from feddose.analyses.explain.permutation import (
    FIRST_BAND,
    MOTION_ADJUSTED,
    SITE,
    PairTests,
    highest,
)
from feddose.analyses.explain.result import LEVEL, EdgeEffects, Finding, StratumEdge, StratumEffect
from feddose.analyses.explain.sites import Consistency, SiteFindings, strongest_edges
from feddose.cohort.networks import Pairs
from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import edges_of
from feddose.core.message import Array
from feddose.stats.connectome import measure_names
from feddose.stats.fit import false_discovery
from feddose.stats.robust import corrected


def _scope(row: Mapping[str, Any], holds_without_any_site: bool) -> str:
    kinds = [kind for kind in ("site", "age") if (row[f"{kind}_difference_p"] or 1) <= LEVEL]
    if kinds:
        return f"differs by {' and '.join(kinds)}"
    if row["p_value"] > LEVEL:
        return "not shown"
    return "across sites" if holds_without_any_site else "rests on one site"


@dataclass(frozen=True)
class Evidence:
    """What the sites said of the outcome. F runs over the measures, and within each the pairs."""

    agreement: Agreement
    pairs: Pairs
    names: Sequence[str]
    tests: PairTests
    effects: Effects
    consistency: Consistency
    stated: Mapping[str, SiteFindings]

    def pair_effects(self, groups: slice) -> Array:
        """(groups x measures x pairs), over all sites."""
        mean = pooled(self.effects.pairs[:, groups])
        return mean.reshape(len(mean), -1, len(self.pairs))

    def edge_effects(self, groups: slice) -> Array:
        """(groups x measures x E), over all sites."""
        mean = pooled(self.effects.edges[:, groups])
        return mean.reshape(len(mean), len(edge_measure_names(self.agreement)), -1)

    def motion_effect(self) -> float | None:
        effect = pooled(self.effects.motion_effect).item()
        return effect if np.isfinite(effect) else None

    def _named(self, at: int) -> dict[str, Any]:
        measure, pair = divmod(at, len(self.pairs))
        first, second = (self.names[end] for end in self.pairs.ends[pair])
        name = measure_names(self.agreement)[measure]
        return {"network_a": first, "network_b": second, "measure": name}

    def _rows(self, contrast: Contrast, **columns: Array) -> Iterator[tuple[int, dict[str, Any]]]:
        """For each measure of each pair that could be tested, strongest first."""
        columns |= {"effect": contrast.effect, "z": contrast.z, **contrast.interval}
        for at in np.argsort(-np.abs(columns["z"]), kind="stable").tolist():
            if np.isfinite(columns["z"][at]):
                row = {k: float(v[at]) if np.isfinite(v[at]) else None for k, v in columns.items()}
                yield at, row | self._named(at)

    def findings(self, pattern: Array) -> list[Finding]:
        tests, sites, everyone = self.tests, self.consistency, self.tests.contrast(SITE)
        motion, folds = pooled(self.effects.motion), self.pair_effects(WITHOUT_FOLDS)
        known = np.where(np.isnan(motion), np.nan, 1)
        rows = self._rows(
            everyone,
            stability=stability(everyone.effect.reshape(folds.shape[1:]), folds, TOP_PAIRS).ravel(),
            p_value=tests.p_values["consortium"][0],
            agreement=agreement_of(everyone.effect, sites.signs),
            site_difference_p=corrected(highest(sites.gaps), tests.maxima["site difference"]),
            age_difference_p=np.fmin.reduce(tests.p_values["age difference"]),
            pattern=pattern,
            motion_correlation=motion,
            motion_adjusted_effect=known * tests.contrast(MOTION_ADJUSTED).effect,
            motion_adjusted_p=known * tests.p_values["motion"][0],
        )
        return [Finding(**row, scope=_scope(row, not sites.needed[at])) for at, row in rows]

    def _p_value(self, z: float | None, family: str) -> float | None:
        return None if z is None else float(corrected(np.array(z), self.tests.maxima[family]))

    def strata(self) -> list[StratumEffect]:
        tests = self.tests
        found = [
            StratumEffect(
                **self._named(row.at),
                **row.model_dump(include={"effect", "z", "stability", "low", "high"}),
                p_value=self._p_value(row.z, "site"),
                difference_p=self._p_value(row.difference_z, "site difference"),
                kind="site",
                stratum=site,
                people=own.people,
            )
            for site, own in self.stated.items()
            for row in own.rows
        ]
        for at, band in enumerate(self.agreement.settings.reporting.band_names()):
            rows = self._rows(
                tests.contrast(FIRST_BAND + at),
                stability=share_of(*self.consistency.bands[at]),
                p_value=tests.p_values["age"][at],
                difference_p=tests.p_values["age difference"][at],
            )
            people = int(tests.people[FIRST_BAND + at])
            found += [StratumEffect(**r, kind="age", stratum=band, people=people) for _, r in rows]
        return found

    def edges(self, pattern: Array) -> EdgeEffects:
        effects, folds = self.edge_effects(slice(1))[0], self.edge_effects(WITHOUT_FOLDS)
        strength = Contrast(self.effects.strength)
        effects[0], p_values = strength.effect, strength.p_value
        return EdgeEffects(
            p_values=p_values,
            q_values=false_discovery(p_values),
            **strength.interval,
            effects=effects,
            stability=stability(effects[:1], folds[:, :1], TOP_EDGES)[0],
            agreement=agreement_of(effects[0], self.effects.edge_signs),
            pattern=pattern[: effects.shape[1]],
        )

    def strata_edges(self) -> list[StratumEdge]:
        """The strongest edges of each site and each age band, by ``strength``."""
        regions, edges = self.agreement.atlas.regions, edges_of(self.agreement.regions)
        bands = self.agreement.settings.reporting.band_names()
        strata = {("site", site): list(own.edges) for site, own in self.stated.items()}
        for band, effects in zip(bands, self.edge_effects(BANDS), strict=True):
            if band not in self.tests.withheld_bands:
                strata["age", band] = strongest_edges(np.nan_to_num(effects[0]))
        return [
            StratumEdge(
                kind=kind,
                stratum=name,
                region_a=regions[edges.rows[at]].id,
                region_b=regions[edges.columns[at]].id,
                effect=effect,
            )
            for (kind, name), own in strata.items()
            for at, effect in own
        ]
