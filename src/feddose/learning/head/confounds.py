"""Taking confounds and site effects out of a head's inputs: by regression, or by ComBat.

Beside the disease heads ``w_j``, a head ``v_c`` learns to read each confound from the scan. The
adjusted head is ``w_j - sum_c a_jc v_c``, where ``a`` makes its scores uncorrelated with every
confound within site and class. That is solved on inner validation's scores: a head fits its own
training people so closely that their scores say little of new people's.
"""

from collections.abc import Iterator

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, PHENOTYPES, Agreement, Setup
from feddose.core.message import Array, Message, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Quantities
from feddose.federation.state import Memory
from feddose.learning.setup import SetupRequest
from feddose.stats.combat import CombatModel, Harmoniser
from feddose.stats.least_squares import Products, products_of

#: ComBat preserves age and sex. The diagnosis is no covariate, since a new person's is unknown.
_PRESERVED = [COVARIATES.index(name) for name in PHENOTYPES]

#: A head must read its confound by this many standard errors, or there is nothing to take out.
_LEAST_EVIDENCE = 2.0
#: Confounds whose heads are this near to repeating each other count once.
_ALIKE = 0.02


def adjustment(gram: Array, views: int, confounds: int) -> tuple[Array, Array]:
    """Solve for the heads whose scores are uncorrelated with the confounds.

    It returns them as weights on all the heads (views x views + confounds), and how well each
    confound's head reads it, as a correlation. ``gram`` is of (1, label, the views' scores, the
    confound heads' scores, the confounds), the confounds being centred within site and class.
    """
    people, heads = max(gram[0, 0], 1), views + confounds
    centred = gram[2:, 2:] - gram[2:, :2] @ np.linalg.pinv(gram[:2, :2]) @ gram[:2, 2:]
    norms = np.sqrt(np.maximum(centred.diagonal(), 1e-12))
    correlations = gram[2 + heads :, 2 : 2 + heads] / np.outer(norms[heads:], norms[:heads])
    accuracies = correlations[:, views:].diagonal()
    readable = np.flatnonzero(accuracies * np.sqrt(people) >= _LEAST_EVIDENCE)
    weights = np.eye(views, heads)
    if len(readable):
        rows = correlations[readable]
        shares = np.linalg.pinv(rows[:, views + readable], rcond=_ALIKE) @ rows[:, :views]
        weights[:, views + readable] = -shares.T * norms[:views, None] / norms[views + readable]
    return weights, accuracies


def adjusted_gram(gram: Array, weights: Array) -> Array:
    """Return the Gram matrix of (1, label, the adjusted scores)."""
    mixing = np.zeros((2 + len(weights), len(gram)))
    mixing[:2, :2], mixing[2:, 2 : 2 + weights.shape[1]] = np.eye(2), weights
    mixed: Array = mixing @ gram @ mixing.T
    return mixed


def preserved_covariates(people: People, setup: Setup) -> Array:
    """Return age and sex (people x 2), standardised, and zero where missing.

    Like the edges, they average zero among the training people.
    """
    return np.nan_to_num(setup.standardise(people.covariates)[:, _PRESERVED])


def _chunks(x: Array, people: People, setup: Setup) -> Iterator[tuple[Array, Array]]:
    return ((x[rows], values[:, 0]) for rows, values in people.stream(setup, 1))


class Combat(CombatModel):
    """The part of ComBat that all sites share. Each estimates its scanners' shifts and scales."""

    def check(self, agreement: Agreement) -> None:
        edges = agreement.feature_shape[1]
        shapes = self.slopes.shape, self.deviation.shape
        require(shapes == ((len(_PRESERVED), edges), (edges,)), "harmonisation")

    def on_scanner(self, training: People, setup: Setup) -> Harmoniser:
        """Fit the part of the one scanner that these people are from.

        An edge that cannot be harmonised stays, as everybody needs a score.
        """
        site = self.harmoniser(_chunks(preserved_covariates(training, setup), training, setup))
        known = np.isfinite(site.scale)
        shift, scale = np.where(known, site.shift, 0), np.where(known, site.scale, 1)
        return Harmoniser(self.slopes, shift, scale)


class WithinSite(Message):
    """Products of the covariates and the edges, each centred on its scanner."""

    covariates: Array
    cross: Array
    squares: Array


class AskWithinSite(SetupRequest[WithinSite]):
    reply_type = WithinSite
    tells = "sums of each connection times age and sex"

    def quantities(self, agreement: Agreement) -> Quantities:
        preserved, edges = len(_PRESERVED), agreement.feature_shape[1]
        shapes = {
            "covariates": (preserved, preserved),
            "cross": (preserved, edges),
            "squares": (edges,),
        }
        return {name: Quantity(shape, bound=2.0**24) for name, shape in shapes.items()}

    def compute(self, people: People, site: SiteData, memory: Memory) -> WithinSite:
        by_scanner = [
            products_of(_chunks(preserved_covariates(group, self.setup), group, self.setup))
            for group in map(people.take, people.by_scanner())
        ]
        return WithinSite(
            covariates=sum(each.gram[..., 0] for each in by_scanner),
            cross=sum(each.cross for each in by_scanner),
            squares=sum(each.squares for each in by_scanner),
        )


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
