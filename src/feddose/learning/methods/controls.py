"""Controls: FedDOSE's network pooled or at each site alone, and a regression that sees no scan.

Each site solves for its own intercept and keeps it, so that no sum has a row per site. What is
summed are the gradient and Hessian of the loss at those intercepts' optima.
"""

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, Agreement, Setup
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Message, require
from feddose.core.wording import listed
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Quantities, RequestTypes
from feddose.federation.state import Memory
from feddose.learning.method import Account, Inputs, Method, ScoreHeldOut, register_method
from feddose.learning.methods.feddose import FedDOSE
from feddose.learning.setup import SetupRequest, measure_setup, setup_without_scans
from feddose.learning.trained import Model, Weights


@register_method
class Centralised(FedDOSE):
    name = "centralised"
    source = f"{FedDOSE.source}, fitted to everybody's data in one place"
    pooled = True
    # An epoch over everybody already takes many steps.
    server_momentum = 0.0

    def fit(self, coordinator: Coordinator) -> Model:
        return super().fit(coordinator.of_pool())


@register_method
class Local(FedDOSE):
    name = "local"
    has_global_model = False
    alone = True
    server_momentum = 0.0

    def describe(self, inputs: Inputs) -> list[str]:
        """The coordinator keeps no site's model, so it cannot say what each had to work with."""
        return [f"{self.name} was {self.source}, which each site that trained fitted alone."]

    def expected_rounds(self, sites: int) -> int:
        return sites * super().expected_rounds(sites)

    def fit_and_score(self, coordinator: Coordinator) -> None:
        if coordinator.address.split.held_out_sites:
            return
        for site in coordinator.sites:
            alone = coordinator.of_site(site)
            try:
                model = self.fit(alone)
            except TooFewPeopleError:
                continue
            alone.collect(ScoreHeldOut(model=model))


_NAMES = ("age", "sex", "mean_fd")
_COLUMNS = [COVARIATES.index(name) for name in _NAMES]
_SHARED = 1 + len(_COLUMNS)
_PENALTY = 1.0
_NEWTON_STEPS = 5


def design(setup: Setup, people: People) -> Array:
    """A constant, and the covariates with missing values at the mean."""
    covariates = np.nan_to_num(setup.standardise(people.covariates)[:, _COLUMNS])
    return np.column_stack([np.ones(len(people)), covariates])


class NewtonTerms(Message):
    gradient: Array
    hessian: Array


class AskNewtonTerms(SetupRequest[NewtonTerms]):
    reply_type = NewtonTerms
    tells = "sums of age, sex and head motion, weighted by a model's errors"
    coefficients: Array

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"gradient": Quantity((_SHARED,)), "hessian": Quantity((_SHARED, _SHARED))}

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(self.coefficients.shape == (_SHARED,), "coefficients")

    def compute(self, people: People, site: SiteData, memory: Memory) -> NewtonTerms:
        columns = design(self.setup, people)
        logits = columns @ self.coefficients
        outcome, targets = people.outcome, self.setup.targets(people.truth)
        logits += outcome.intercept(logits, targets)
        errors, curvatures = outcome.derivatives(logits, targets)
        hessian = (columns.T * curvatures) @ columns
        # The intercept's column is the constant, so its Schur complement needs only that row.
        hessian -= np.outer(hessian[0], hessian[0]) / (hessian[0, 0] + outcome.precision)
        return NewtonTerms(gradient=errors @ columns, hessian=hessian)


@register_method
class Confounds(Method):
    name = "confounds"
    channels = 1
    #: It is the confounds, and stays as it is beside a method that is adjusted for them.
    adjusts = True

    def requests(self) -> RequestTypes:
        return [*super().requests(), AskNewtonTerms]

    def account(self, inputs: Inputs) -> Account:
        """A site that did not train has no intercept, so its name tells the model nothing."""
        covariates = inputs.columns(_NAMES)
        columns = ["site"] * (inputs.in_folds and inputs.sites > 1) + covariates
        named = listed(columns) or "a constant"
        words = f"{self.name} was a {self.outcome.regression} on {named}, with no imaging."
        words += " Any missing value was set to the training mean." * any(covariates)
        return Account(whole_scan=False, columns=tuple(columns), words=words)

    def fit(self, coordinator: Coordinator) -> Model:
        # Only a model that is kept needs the scans, to tell later people who are unlike these.
        in_fold = coordinator.address.split.folds or coordinator.address.split.held_out_sites
        setup = (setup_without_scans if in_fold else measure_setup)(coordinator)
        coefficients = np.zeros(_SHARED)
        penalty = np.diag([1e-3] + [_PENALTY] * len(_COLUMNS))
        for _ in range(_NEWTON_STEPS):
            terms = coordinator.sum(AskNewtonTerms(setup=setup, coefficients=coefficients))
            gradient = terms.gradient + penalty @ coefficients
            coefficients = coefficients - np.linalg.solve(terms.hessian + penalty, gradient)
        weights = Weights(coefficients=coefficients)
        return Model(method=self.name, setup=setup, weights=weights).in_units()

    def at_site(self, model: Model, training: People) -> Model:
        shift = self.outcome.intercept(self.logits(model, training), training.truth)
        return model.with_weights(offset=model.weights.offset + shift)

    def scores(self, model: Model, people: People, device: str) -> Array:
        coefficients = np.asarray(model.weights.coefficients)
        scores: Array = design(model.setup, people) @ coefficients[:_SHARED]
        # A model of the first release also holds each site's intercept.
        for site, intercept in zip(model.setup.sites, coefficients[_SHARED:], strict=False):
            scores[people.sites == site] += intercept
        return scores
