"""The people whom ComBat is fitted on, and its shared model from their sums."""

from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from feddose.cohort.disclosure import enough
from feddose.cohort.holding import SiteData
from feddose.core.message import Array, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import Allowed
from feddose.stats.combat import CombatModel
from feddose.stats.design import Design
from feddose.stats.families.edges import Edges
from feddose.stats.families.network_pairs import NetworkPairs
from feddose.stats.fit import summed_products
from feddose.stats.formula import Formula
from feddose.stats.responses import Observations, Responses

FitOn: TypeAlias = Literal["everybody", "controls"]
WHOM = {"everybody": "people", "controls": "controls"}
NO_TERMS = Formula.adding(())
#: From fewer people, a batch's shifts would be largely their own differences.
LEAST_PEOPLE = 5


def visits_of(site: SiteData, formula: Formula) -> Observations:
    """The rows of an export, which are those of its fit: one for each visit and scanner."""
    return Observations.of(site, formula.model_copy(update={"by_visit": True}))


def may_be_fitted(observed: Observations, fit_on: FitOn) -> Array:
    """Which rows have every kept column, and are of the people whom ComBat is fitted on."""
    is_control = observed.site.people.labels == 0
    return np.asarray(observed.used & (is_control | (fit_on == "everybody")))


class _OfFitted(Responses):
    fit_on: FitOn

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.fit_on in allowed.approved, "people")

    def observe(self, site: SiteData, formula: Formula) -> Observations:
        observed = visits_of(site, formula)
        used, batch = may_be_fitted(observed, self.fit_on), observed.visits.batch
        large = [at for at in set(batch) if observed.count(used & (batch == at)) >= LEAST_PEOPLE]
        return replace(observed, used=used & np.isin(batch, large))


class ExportedEdges(_OfFitted, Edges):
    """The edges of the people whom ComBat is fitted on."""


class ExportedPairs(_OfFitted, NetworkPairs):
    """The network pairs' measures of the same people."""


def fitted_model(coordinator: Coordinator, design: Design, responses: Responses) -> CombatModel:
    """ComBat's shared model. A response that few people have gets none: its mean is theirs."""
    slopes, deviations = [], []
    for total in summed_products(coordinator, design, responses):
        model, shown = CombatModel.of(total), enough(total.people, coordinator.minimum_group)
        slopes.append(model.slopes * shown)
        deviations.append(model.deviation * shown)
    return CombatModel(slopes=np.hstack(slopes), deviation=np.hstack(deviations))
