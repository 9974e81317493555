"""Controls: ridge-penalised linear models on the whole scan's logarithm, with or without ComBat."""

import numpy as np

from feddose.cohort.people import People
from feddose.cohort.setup import PHENOTYPES, Setup
from feddose.core.message import Array
from feddose.core.wording import listed
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import RequestTypes
from feddose.learning.catalogue import filter_scores
from feddose.learning.head.confounds import AskWithinSite, Combat, fit_combat, kept_covariates
from feddose.learning.head.linear import AskGradients, AskValidation, Views, fit_heads
from feddose.learning.method import Inputs, Method, register_method
from feddose.learning.setup import measure_setup
from feddose.learning.trained import GRADIENT_LEFT, STATIC_ROUNDS, Model, Weights

#: On features of unit mean norm, against the loss summed over people. Inner validation picks one.
PENALTIES = (0.03, 0.15, 0.75, 4.0)


@register_method
class StaticFederated(Method):
    name = "static-federated"
    channels = 1
    adjusts = True

    def requests(self) -> RequestTypes:
        return [*super().requests(), AskGradients, AskValidation]

    def expected_rounds(self, sites: int) -> int:
        return max(STATIC_ROUNDS, self.settings.training.head_rounds)

    def describe(self, inputs: Inputs) -> list[str]:
        how = "everybody's data in one place" if self.pooled else "gradients summed over the sites"
        return [
            f"{self.name} was a ridge-penalised {self.outcome.regression} on every edge of the "
            f"whole scan's connectivity{f', fitted from {how}' * (inputs.sites > 1)}.",
            f"Its penalty was chosen from {len(PENALTIES)} values, and its scores were calibrated, "
            f"by {self.settings.training.inner_folds}-fold validation among the training people.",
        ]

    def harmonisation(self, coordinator: Coordinator, setup: Setup) -> Combat | None:
        """Hook: what each site does to its scans before the head reads them."""
        return None

    def fit(self, coordinator: Coordinator) -> Model:
        setup = measure_setup(coordinator)
        combat = self.harmonisation(coordinator, setup)
        views = Views(
            mixing=np.ones((1, 1), dtype=np.float32),
            components=(0,) * len(PENALTIES),
            penalties=PENALTIES,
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
        facts = {"penalty": PENALTIES[chosen], GRADIENT_LEFT: fit.gradient_share} | fit.facts
        history = {"head": fit.history}
        model = Model(method=self.name, setup=setup, weights=weights, history=history, facts=facts)
        return model.in_units(gap)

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
    """A site with no training people has no estimates, so its scans are scored as they are."""

    name = "combat"

    def requests(self) -> RequestTypes:
        return [*super().requests(), AskWithinSite]

    def describe(self, inputs: Inputs) -> list[str]:
        kept, several = listed(inputs.columns(PHENOTYPES)), inputs.sites > 1
        return [
            *super().describe(inputs),
            f"The training people's edges were first {'harmonised' if several else 'standardised'} "
            f"by ComBat (Johnson et al., 2007){kept and f', which kept the effects of {kept}'}.",
            "Held-out people got the estimates from their site's training people."
            if inputs.in_folds
            else "Other people's scans are scored without it.",
        ]

    def harmonisation(self, coordinator: Coordinator, setup: Setup) -> Combat:
        return fit_combat(coordinator, setup)

    def at_site(self, model: Model, training: People) -> Model:
        """The site's harmonisation is linear, so it folds into the weights."""
        own = Combat(**model.weights.network).at_site(training, model.setup)
        shared, weights = model.edge_filter[0], model.weights
        return model.with_weights(
            edge_filter=(shared * own.scale)[None],
            coefficients=own.slopes @ (shared * (1 - own.scale)),
            offset=weights.offset - weights.slope * float(shared @ (own.scale * own.shift)),
        )

    def scores(self, model: Model, people: People, device: str) -> Array:
        scores = super().scores(model, people, device)
        if (coefficients := model.weights.coefficients) is not None:
            scores += kept_covariates(people, model.setup) @ coefficients
        return scores
