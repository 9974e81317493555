"""The controls: static linear models, FedDOSE pooled or alone, and a regression with no scan."""

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, PHENOTYPES, Agreement, Setup
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Message, require
from feddose.core.migrations import site_intercepts
from feddose.core.wording import listed
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity
from feddose.federation.request import Allowed, Quantities, RequestTypes
from feddose.federation.state import Memory
from feddose.learning.catalogue import filter_scores
from feddose.learning.head.confounds import AskWithinSite, Combat, fit_combat, preserved_covariates
from feddose.learning.head.linear import AskGradients, AskValidation, Views, fit_heads
from feddose.learning.method import Account, Inputs, Method, ScoreHeldOut, register_method
from feddose.learning.methods.feddose import FedDOSE
from feddose.learning.setup import SetupRequest, measure_setup, setup_without_scans
from feddose.learning.trained import GRADIENT_LEFT, STATIC_ROUNDS, Model, Weights
from feddose.learning.trial import AskTrialScores, finished

#: For features of unit mean norm, against the loss summed over people. Inner validation picks one.
_STATIC_PENALTIES = (0.03, 0.15, 0.75, 4.0)
_CONFOUNDS = ("age", "sex", "mean_fd")
_COLUMNS = [COVARIATES.index(name) for name in _CONFOUNDS]
#: The coefficients that all sites share: a constant's, and the confounds'.
_SHARED = 1 + len(_COLUMNS)
_CONFOUND_PENALTY = 1.0
_NEWTON_STEPS = 5


@register_method
class StaticFederated(Method):
    """A ridge-penalised linear model on the logarithm of the whole scan's correlation."""

    name = "static-federated"
    channels = 1
    adjusts = True

    def requests(self) -> RequestTypes:
        return [*super().requests(), AskGradients, AskValidation, AskTrialScores]

    def expected_rounds(self, sites: int) -> int:
        return max(STATIC_ROUNDS, self.settings.training.head_rounds)

    def describe(self, inputs: Inputs) -> list[str]:
        how = "everybody's data in one place" if self.pooled else "gradients summed over the sites"
        return [
            f"{self.name} was a ridge-penalised {self.outcome.regression} on every edge of the "
            f"whole scan's connectivity{f', fitted from {how}' * (inputs.sites > 1)}.",
            f"Its penalty was chosen from {len(_STATIC_PENALTIES)} values, and its scores were "
            f"calibrated, by {self.settings.training.inner_folds}-fold validation among the "
            "training people.",
        ]

    def harmonisation(self, coordinator: Coordinator, setup: Setup) -> Combat | None:
        """Hook: return what each site does to its scans before the head reads them."""
        return None

    def fit(self, coordinator: Coordinator) -> Model:
        setup = measure_setup(coordinator)
        combat = self.harmonisation(coordinator, setup)
        views = Views(
            mixing=np.ones((1, 1), dtype=np.float32),
            components=(0,) * len(_STATIC_PENALTIES),
            penalties=_STATIC_PENALTIES,
            size=setup.mean.shape[1],
            lift=np.asarray,
            lower=np.asarray,
            within_site=False,
            combat=combat,
        )
        fit = fit_heads(coordinator, setup, views, self.expected_rounds(1))
        slopes = fit.separation.best()
        chosen, gap = int(slopes.argmax()), float(slopes @ fit.separation.difference)
        offset = self.outcome.centre(setup.case_share, setup.people, gap)
        edge_filter = fit.combined(np.eye(len(slopes), dtype=np.float32)[chosen]).sum(axis=0)[None]
        weights = Weights(
            slope=slopes[chosen], offset=offset, edge_filter=edge_filter, network=dict(combat or {})
        )
        facts = {
            "penalty": _STATIC_PENALTIES[chosen],
            GRADIENT_LEFT: fit.gradient_share,
        } | fit.facts
        history = {"head": fit.history}
        model = Model(method=self.name, setup=setup, weights=weights, history=history, facts=facts)
        return finished(coordinator, model, gap)

    def scores(self, model: Model, people: People, device: str) -> Array:
        return filter_scores(model, people)


@register_method
class StaticPooled(StaticFederated):
    name = "static-pooled"
    pooled = True

    def fit(self, coordinator: Coordinator) -> Model:
        return super().fit(coordinator.of_pool())


@register_method
class StaticCombat(StaticFederated):
    """The same after ComBat. A scanner without training people has its scans scored as they are."""

    name = "combat"
    by_scanner = True

    def requests(self) -> RequestTypes:
        return [*super().requests(), AskWithinSite]

    def describe(self, inputs: Inputs) -> list[str]:
        columns, several = listed(inputs.columns(PHENOTYPES)), inputs.sites > 1 or inputs.scanners
        batch = "scanner" if inputs.scanners else "site"
        preserving = f", which kept the effects of {columns}" if columns else ""
        return [
            *super().describe(inputs),
            f"The training people's edges were first {'harmonised' if several else 'standardised'} "
            f"by ComBat (Johnson et al., 2007){preserving}.",
            f"Held-out people got the estimates from their {batch}'s training people."
            if inputs.in_folds
            else "Other people's scans are scored without it.",
        ]

    def harmonisation(self, coordinator: Coordinator, setup: Setup) -> Combat:
        return fit_combat(coordinator, setup)

    def at_site(self, model: Model, training: People) -> Model:
        """A scanner's harmonisation is linear, so it folds into the weights."""
        site = Combat(**model.weights.network).on_scanner(training, model.setup)
        shared, weights = model.edge_filter[0], model.weights
        return model.with_weights(
            edge_filter=(shared * site.scale)[None],
            coefficients=site.slopes @ (shared * (1 - site.scale)),
            offset=weights.offset - weights.slope * float(shared @ (site.scale * site.shift)),
        )

    def scores(self, model: Model, people: People, device: str) -> Array:
        scores = super().scores(model, people, device)
        if (coefficients := model.weights.coefficients) is not None:
            scores += preserved_covariates(people, model.setup) @ coefficients
        return scores


@register_method
class Centralised(FedDOSE):
    """FedDOSE with everybody's data in one place."""

    name = "centralised"
    source = f"{FedDOSE.source}, fitted to everybody's data in one place"
    pooled = True
    # An epoch over everybody already takes many steps.
    server_momentum = 0.0

    def fit(self, coordinator: Coordinator) -> Model:
        return super().fit(coordinator.of_pool())


@register_method
class Local(FedDOSE):
    """FedDOSE at each site alone."""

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


def design(setup: Setup, people: People) -> Array:
    """Return a constant and the confounds (people x 4), with missing values at the mean.

    None of n training people can lie √n deviations out, so no line is followed past that.
    """
    covariates = np.nan_to_num(setup.standardise(people.covariates)[:, _COLUMNS])
    reach = np.sqrt(setup.people)
    return np.column_stack([np.ones(len(people)), covariates.clip(-reach, reach)])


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
        gradients, hessians = zip(
            *(self._terms(people.take(on)) for on in people.by_scanner()), strict=True
        )
        return NewtonTerms(gradient=sum(gradients), hessian=sum(hessians))

    def _terms(self, people: People) -> tuple[Array, Array]:
        """Return the gradient and the Hessian of one scanner's people, at its best intercept."""
        columns = design(self.setup, people)
        logits = columns @ self.coefficients
        outcome, targets = people.outcome, self.setup.targets(people.truth)
        logits += outcome.intercept(logits, targets)
        errors, curvatures = outcome.derivatives(logits, targets)
        hessian = (columns.T * curvatures) @ columns
        # The intercept's column is the constant, so its Schur complement needs only that row.
        hessian -= np.outer(hessian[0], hessian[0]) / (hessian[0, 0] + outcome.precision)
        return errors @ columns, hessian


@register_method
class Confounds(Method):
    """A regression on site, scanner, age, sex and head motion.

    Each site solves for its scanners' intercepts and keeps them, so no sum has a row for each site.
    What is summed are the gradient and Hessian of the loss at those intercepts' optima.
    """

    name = "confounds"
    channels = 1
    by_scanner = True
    #: It is the confounds, and stays as it is beside a method that is adjusted for them.
    adjusts = True

    def requests(self) -> RequestTypes:
        return [*super().requests(), AskNewtonTerms]

    def account(self, inputs: Inputs) -> Account:
        """A site that did not train has no intercept, so its name tells the model nothing."""
        covariates = inputs.columns(_CONFOUNDS)
        places = ["site"] * (inputs.sites > 1) + ["scanner"] * inputs.scanners
        columns = places * inputs.in_folds + covariates
        named = listed(columns) or "a constant"
        words = f"{self.name} was a {self.outcome.regression} on {named}, with no imaging."
        words += " Any missing value was set to the training mean." * any(covariates)
        return Account(whole_scan=False, columns=tuple(columns), words=words)

    def fit(self, coordinator: Coordinator) -> Model:
        # Only a model that is kept needs the scans, to tell later people who are unlike these.
        in_fold = coordinator.address.split.folds or coordinator.address.split.held_out_sites
        setup = (setup_without_scans if in_fold else measure_setup)(coordinator)
        coefficients = np.zeros(_SHARED)
        penalty = np.diag([1e-3] + [_CONFOUND_PENALTY] * len(_COLUMNS))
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
        for site, intercept in site_intercepts(model.setup.sites, coefficients.tolist()).items():
            scores[people.sites == site] += intercept
        return scores
