"""FedDOSE as the paper describes it: within-module cores of low rank, and rounds alone."""

from typing import ClassVar

from feddose.cohort.setup import Agreement, Setup
from feddose.core.message import Arrays
from feddose.federation.coordinator import Coordinator
from feddose.federation.request import RequestTypes
from feddose.learning.factors import start_factors
from feddose.learning.method import Inputs, register_method
from feddose.learning.methods.feddose import FedDOSE
from feddose.learning.rounds import Training
from feddose.learning.setup import measure_setup
from feddose.learning.tensors import loaded, to_array
from feddose.learning.trained import Model, Weights
from feddose.learning.trial import AskTrialScores, fit_after_trial, trial_in_words
from feddose.study.spec.settings import ModelSettings


@register_method
class FedDOSEPaper(FedDOSE):
    name = "feddose-paper"
    source = "FedDOSE as this software reads its description (Girish et al., 2026)"
    server_momentum = 0.0
    has_trial = True
    fallbacks: ClassVar[dict[str, object]] = {"alignment": True, "site_weights": "phenotype"}

    def __init__(self, agreement: Agreement) -> None:
        super().__init__(agreement)
        self.local_epochs = self.settings.paper.local_epochs

    @property
    def model_settings(self) -> ModelSettings:
        as_published = {
            "rank": self.settings.paper.rank,
            "rank_share": 1.0,
            "between_modules": False,
            "whole_scan": False,
        }
        return super().model_settings.model_copy(update=as_published)

    @property
    def rounds(self) -> int:
        return self.settings.paper.rounds

    @property
    def head_rounds(self) -> int:
        return 0

    def requests(self) -> RequestTypes:
        return [*super().requests(), AskTrialScores]

    def expected_rounds(self, sites: int) -> int:
        return 2 * self.rounds + 8

    def _training_in_words(self, inputs: Inputs) -> list[str]:
        return [trial_in_words(self)]

    def learning_rate(self, name: str) -> float:
        return self.settings.paper.learning_rate * super().learning_rate(name)

    def first_weights(self, coordinator: Coordinator, setup: Setup) -> Arrays:
        start = start_factors(coordinator, setup, self.model_settings)
        return self._first_weights(setup, coordinator.address.split.seed) | start.weights()

    def global_model(self, coordinator: Coordinator, training: Training) -> Model:
        """Without the network's bias, since the calibration sets the offset."""
        network = loaded(self.network(training.setup), training.weights)
        weights = Weights(
            edge_filter=to_array(network.edge_filter()),
            prototypes=training.shared.get("prototypes"),
            network=training.weights,
        )
        history = {name: tuple(values) for name, values in training.history.items()}
        return Model(method=self.name, setup=training.setup, weights=weights, history=history)

    def fit(self, coordinator: Coordinator) -> Model:
        """The trial run is ours, and the same as every baseline gets."""
        setup = measure_setup(coordinator)
        first = self.first_weights(coordinator, setup)
        return fit_after_trial(coordinator, self, setup, first, self.global_model)
