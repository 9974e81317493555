"""How well scores follow their targets, from moments that are sums over people."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from feddose.cohort.outcome import Outcome
from feddose.core.message import Array, Message
from feddose.federation.fixed_point import Quantity

#: Keeps the blend of nearly equal scores stable.
_BLEND_RIDGE = 0.05
#: A score counts only for what it separates beyond this many standard errors.
_BLEND_CAUTION = 1.0
#: Without evidence, scores keep their order but stay this many logits per deviation small.
_LEAST_SLOPE = 0.02
_TINY = 1e-12


class ScoreMoments(Message):
    """The Gram matrix of (1, label, scores...) over the validation people."""

    gram: Array

    @staticmethod
    def quantities(scores: int) -> dict[str, Quantity]:
        return {"gram": Quantity((scores + 2, scores + 2))}

    @classmethod
    def of(cls, labels: Array, scores: Array) -> "ScoreMoments":
        columns = np.column_stack([np.ones(len(labels)), labels, scores]).astype(np.float64)
        return cls(gram=columns.T @ columns)


@dataclass(frozen=True)
class Separation:
    """The scores' rise with a unit of the target, and their covariance about those lines.

    For a diagnosis, that is their difference between the classes and covariance within them.
    """

    difference: Array
    covariance: Array
    #: The targets' sum of squares about their mean.
    label_spread: float
    people: float
    outcome: Outcome

    @classmethod
    def from_gram(cls, gram: Array, outcome: Outcome) -> "Separation":
        people = max(gram[0, 0], 1)
        centred = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]) / people
        spread = max(centred[0, 0], 1e-6)
        difference = centred[0, 1:] / spread
        covariance = (centred[1:, 1:] - spread * np.outer(difference, difference)) / people
        return cls(
            difference, covariance + _TINY * np.eye(len(difference)), spread, people, outcome
        )

    @property
    def deviations(self) -> Array:
        return np.sqrt(np.maximum(self.covariance.diagonal(), _TINY))

    @property
    def effect_sizes(self) -> Array:
        sizes: Array = self.difference / self.deviations
        return sizes

    def calibrated(self, weights: Array) -> Array:
        """Scale ``weights`` so that the weighted score can be taken at face value."""
        scatter = max(weights @ self.covariance @ weights, _TINY)
        rise, variance = float(weights @ self.difference), self.label_spread / self.people
        slope = self.outcome.slope(rise, scatter, variance)
        return weights * max(slope, _LEAST_SLOPE / math.sqrt(scatter))

    def best(self) -> Array:
        """Return calibrated weights that pick the one score that separates best."""
        return self.calibrated(np.eye(len(self.difference))[self.effect_sizes.argmax()])

    def blend(self) -> Array:
        """Return calibrated non-negative weights.

        Without evidence, the first score has them all.
        """
        correlation = self.covariance / np.outer(self.deviations, self.deviations)
        root = np.linalg.cholesky(correlation + _BLEND_RIDGE * np.eye(len(correlation)))
        evidence = self.effect_sizes - _BLEND_CAUTION / math.sqrt(self.label_spread)
        weights, _ = nnls(root.T, np.linalg.solve(root, evidence))
        if not weights.any():
            weights[0] = 1
        return self.calibrated(weights / self.deviations)
