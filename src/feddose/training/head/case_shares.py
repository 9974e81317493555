"""The direction in which sites' mean scans follow their shares of cases, from two sums.

With ``m_k`` a site's centred mean and ``d_k`` its share of cases less the overall, the direction is
``b = sum n_k d_k m_k``. The multiple of it whose mean score at each site comes nearest to ``d_k``
is ``|b|^2 / sum n_k (m_k . b)^2``. For a number, a site's mean stands for its share.
"""

from collections.abc import Callable, Iterator
from typing import Generic

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import Agreement, Setup
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import Quantities, Reply, Terms
from feddose.federation.state import Memory
from feddose.message import Array, Message, require
from feddose.privacy.fixed_point import Quantity
from feddose.training.head.linear import recalled_means
from feddose.training.setup import SetupRequest

_ROUNDING = 1e-4


class ShareTrend(Message):
    edges: Array


class SiteSpread(Message):
    squares: float


class _SiteMeansRequest(SetupRequest[Reply], Generic[Reply]):
    """``mixing`` says how much of each channel the view reads."""

    mixing: Array

    def check(self, terms: Terms) -> None:
        super().check(terms)
        require(self.mixing.ndim == 1 and 0 < len(self.mixing) <= len(self.setup.mean), "mixing")

    def site_sums(self, people: People, memory: Memory) -> Iterator[tuple[People, Array]]:
        means = self.mixing @ recalled_means(people, self.setup, memory)[:, : len(self.mixing)]
        for own, mean in zip(people.by_site().values(), means, strict=True):
            yield people.take(own), own.sum() * mean


class AskShareTrend(_SiteMeansRequest[ShareTrend]):
    reply_type = ShareTrend
    tells = "the mean scan, weighted by the share of cases"
    tells_of_a_number = "the mean scan, weighted by the mean outcome"

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"edges": Quantity(agreement.feature_shape[1:])}

    def compute(self, people: People, site: SiteData, memory: Memory) -> ShareTrend:
        trend = np.zeros(site.agreement.feature_shape[1])
        for group, sums in self.site_sums(people, memory):
            targets = self.setup.targets(group.truth)
            share = float(targets.sum()) / len(group)
            trend += (share - self.setup.case_share) * sums
        return ShareTrend(edges=trend)


class AskSiteSpread(_SiteMeansRequest[SiteSpread]):
    reply_type = SiteSpread
    tells = "the square of the mean score"
    edge_filter: Array

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"squares": Quantity()}

    def check(self, terms: Terms) -> None:
        super().check(terms)
        require(self.edge_filter.shape == terms.agreement.feature_shape[1:], "filter")

    def compute(self, people: People, site: SiteData, memory: Memory) -> SiteSpread:
        squares = [
            (own @ self.edge_filter) ** 2 / len(k) for k, own in self.site_sums(people, memory)
        ]
        return SiteSpread(squares=sum(squares))


def case_share_filter(
    coordinator: Coordinator,
    setup: Setup,
    mixing: Array,
    lower: Callable[[Array], Array],
    lift: Callable[[Array], Array],
) -> Array:
    """In one view's parameters. ``lower`` takes edges to those, and ``lift`` is its adjoint."""
    trend = lower(coordinator.sum(AskShareTrend(setup=setup, mixing=mixing)).edges)
    length = max(float(np.linalg.norm(trend)), _ROUNDING)
    asked = AskSiteSpread(setup=setup, mixing=mixing, edge_filter=lift(trend / length))
    squares = coordinator.sum(asked).squares
    # One site, or sites with one share, leave nothing but rounding.
    return trend / squares if length > _ROUNDING and squares > 0 else np.zeros_like(trend)
