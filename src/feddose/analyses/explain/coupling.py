"""The paper's own view of the model: coupling maps and the modules' attention, by class."""

from collections.abc import Sequence

import numpy as np
import torch

from feddose.analyses.explain.groups import Group, SiteGroups
from feddose.analyses.explain.result import Coupling
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.connectivity.summary import cosine_basis
from feddose.core.message import Array, Message
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Quantities, Request, Withheld
from feddose.federation.state import Memory
from feddose.learning.methods.feddose import FedDOSE
from feddose.learning.tensors import to_array
from feddose.learning.trained import Model

_TIME_POINTS = 10


class ClassMaps(Message):
    """For the site and then each age band. The last two are multiplied by the first."""

    weights: Array
    #: Cases' mean map less controls', as temporal coefficients.
    differences: Array
    #: The controls' mean, and the cases'.
    attention: Array


@torch.no_grad()
def class_maps(site: SiteData, model: Model, groups: Sequence[Group | None]) -> ClassMaps:
    means = np.zeros((len(groups), 2, len(site.people)))
    for own, group in zip(means, groups, strict=True):
        if group:
            classes = np.stack([1 - group.classes, group.classes])
            own[:, group.members] = group.weight * classes / classes.sum(axis=1, keepdims=True)
    network = FedDOSE(site.agreement).trained_network(model, site.device)
    maps, attention = [], []
    for _, values in site.people.stream(model.setup):
        seen = network(torch.as_tensor(values, device=site.device))
        maps.append(to_array(seen.maps))
        attention.append(to_array(seen.attention))
    return ClassMaps(
        weights=np.array([group.weight if group else 0.0 for group in groups]),
        differences=np.tensordot(means[:, 1] - means[:, 0], np.concatenate(maps), 1),
        attention=means @ np.concatenate(attention),
    )


class AskClassMaps(Request[ClassMaps]):
    reply_type = ClassMaps
    tells = "the model's mean maps of cases and of controls"
    tells_of_a_number = "the model's mean maps of those over and under the site's median outcome"
    model: Model

    def quantities(self, agreement: Agreement) -> Quantities:
        groups = 1 + len(agreement.settings.reporting.band_names())
        modules, columns = self.model.weights.network["coupling.query"].shape
        return {
            "weights": Quantity((groups,)),
            "differences": Quantity((groups, agreement.regions, columns), bound=2.0**24),
            "attention": Quantity((groups, 2, modules)),
        }

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.model.check(allowed, self.at.method)

    def answer(self, site: SiteData, memory: Memory) -> ClassMaps | Withheld:
        groups = SiteGroups(site, self.model.setup.outcome)
        if (everyone := groups.everyone()) is None:
            return Withheld()
        return class_maps(site, self.model, [everyone, *groups.age_bands()])


@torch.no_grad()
def _time_courses(agreement: Agreement, model: Model) -> Array:
    """``U_t'`` (Q x time points) on an even grid over the scan."""
    factor = to_array(FedDOSE(agreement).trained_network(model).tucker.temporal_factor())
    if not factor.size:
        return np.ones((1, _TIME_POINTS))
    cosines = cosine_basis(np.arange(_TIME_POINTS), _TIME_POINTS, len(factor))
    courses: Array = np.sqrt(_TIME_POINTS) * (cosines @ factor).T
    return courses


def coupling_of(
    agreement: Agreement, model: Model, maps: ClassMaps, row: int, kind: str, stratum: str
) -> Coupling:
    """Of one row of ``maps``: a weighted mean of differences within sites."""
    difference, attention = (
        own[row] / maps.weights[row] for own in (maps.differences, maps.attention)
    )
    return Coupling(
        kind=kind,
        stratum=stratum,
        difference=(difference @ _time_courses(agreement, model)).round(8).tolist(),
        attention=dict(zip(model.setup.module_names, attention.T.tolist(), strict=True)),
    )


def couplings(agreement: Agreement, model: Model, total: ClassMaps) -> list[Coupling]:
    """The consortium's, and then its age bands'."""
    bands = agreement.settings.reporting.band_names()
    strata = enumerate([("consortium", "all"), *(("age", band) for band in bands)])
    return [
        coupling_of(agreement, model, total, row, *of) for row, of in strata if total.weights[row]
    ]
