"""ComBat before a classifier: on the whole scan's centred edges, and on training people alone."""

from collections.abc import Iterator

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, PHENOTYPES, Agreement, Setup
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import Quantities
from feddose.federation.state import Memory
from feddose.linear.combat import CombatModel, Harmoniser
from feddose.linear.least_squares import Products, products_of
from feddose.message import Array, Message, require
from feddose.privacy.fixed_point import Quantity
from feddose.training.setup import SetupRequest

#: Age and sex are kept. The diagnosis is not a covariate, since a new person's is unknown.
_KEPT = [COVARIATES.index(name) for name in PHENOTYPES]


def kept_covariates(people: People, setup: Setup) -> Array:
    """Standardised, and zero where missing. With the edges, they average zero in training."""
    return np.nan_to_num(setup.standardise(people.covariates)[:, _KEPT])


def _chunks(x: Array, people: People, setup: Setup) -> Iterator[tuple[Array, Array]]:
    return ((x[rows], values[:, 0]) for rows, values in people.stream(setup, 1))


class Combat(CombatModel):
    def check(self, agreement: Agreement) -> None:
        edges = agreement.feature_shape[1]
        shapes = self.slopes.shape, self.deviation.shape
        require(shapes == ((len(_KEPT), edges), (edges,)), "harmonisation")

    def at_site(self, training: People, setup: Setup) -> Harmoniser:
        """An edge that cannot be harmonised is left as it is, since everybody needs a score."""
        own = self.harmoniser(_chunks(kept_covariates(training, setup), training, setup))
        known = np.isfinite(own.scale)
        return Harmoniser(self.slopes, np.where(known, own.shift, 0), np.where(known, own.scale, 1))


class WithinSite(Message):
    """Products of the covariates and the edges, each centred within the site."""

    covariates: Array
    cross: Array
    squares: Array


class AskWithinSite(SetupRequest[WithinSite]):
    reply_type = WithinSite
    tells = "sums of each connection times age and sex"

    def quantities(self, agreement: Agreement) -> Quantities:
        kept, edges = len(_KEPT), agreement.feature_shape[1]
        shapes = {"covariates": (kept, kept), "cross": (kept, edges), "squares": (edges,)}
        return {name: Quantity(shape, bound=2.0**24) for name, shape in shapes.items()}

    def compute(self, people: People, site: SiteData, memory: Memory) -> WithinSite:
        covariates = kept_covariates(people, self.setup)
        own = products_of(_chunks(covariates, people, self.setup))
        return WithinSite(covariates=own.gram[..., 0], cross=own.cross, squares=own.squares)


def fit_combat(coordinator: Coordinator, setup: Setup) -> Combat:
    total, zero = coordinator.sum(AskWithinSite(setup=setup)), np.zeros(1)
    products = Products(
        people=np.array([setup.people]),
        sites=np.array([len(setup.sites)]),
        x=zero,
        y=zero,
        gram=total.covariates[..., None],
        cross=total.cross,
        squares=total.squares,
    )
    return Combat.of(products, intercept=False)
