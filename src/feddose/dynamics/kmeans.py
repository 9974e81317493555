"""k-means from the sites' sums: the starts, Lloyd's steps, and the number of states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from feddose.cohort.disclosure import dominated, enough
from feddose.compute import generator
from feddose.dynamics.requests import MOST_STEPS, STARTS, AskStateSums, fit_name
from feddose.federation.coordinator import Coordinator
from feddose.message import Array, Arrays

#: Without a number of states. One more is fitted, to judge the last by.
CANDIDATES = range(2, 9)
#: A share of the second state's gain. Below it, a step in the curve's tail would seem an elbow.
LEAST_GAIN = 0.15
#: Below this, the curve is said to have no clear elbow.
CLEAR_ELBOW = 2
#: Starts lie well inside the windows, so that each is nearest to many.
_START_SPREAD = 0.3


@dataclass(frozen=True)
class Clustering:
    """One total of ``AskStateSums``. The centroid of a state that has no window is the mean."""

    centroids: Array
    weights: Array
    #: The windows' sums of squares, between the states and in all.
    between: float
    squares: float
    #: For each state, whether enough people are in it, of whom nobody dominates it.
    shareable: Array
    #: Whether the centroids are those that were asked about.
    settled: bool

    @classmethod
    def of(cls, total: Array, asked: Array, minimum: int) -> "Clustering":
        sums, (squares, weights, people, shares) = total[:, :-4], total[:, -4:].T
        shareable = enough(people, minimum) & ~dominated(weights, shares, minimum)
        centroids = sums / np.where(weights > 0, weights, 1)[:, None]
        between, settled = float((sums * centroids).sum()), np.array_equal(centroids, asked)
        return cls(centroids, weights, between, float(squares.sum()), shareable, settled)

    def explained(self, variance: float) -> float:
        """The share of the windows' variance that is not within the states."""
        return 1 - (self.squares - self.between) / float(self.weights.sum()) / variance


def draw_starts(covariance: Array, part: str, states: int, seed: int) -> Arrays:
    """From the normal distribution of the windows, since k-means++ would pick single windows."""
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    draws = generator(seed, "starts", part, states).standard_normal((STARTS, states, len(root)))
    draws = _START_SPREAD * (draws - draws.mean(axis=1, keepdims=True)) @ root
    return {fit_name(part, states, start): own for start, own in enumerate(draws)}


def lloyd(
    coordinator: Coordinator, networks: tuple[int, ...], starts: Arrays, steps: int = MOST_STEPS
) -> dict[str, Clustering]:
    """Step all the fits together, each until its centroids stay as they are."""
    going = dict(starts)
    fits: dict[str, Clustering] = {}
    for _ in range(steps):
        totals = coordinator.sum(AskStateSums(networks=networks, centroids=going)).sums
        for name, asked in going.items():
            fits[name] = Clustering.of(totals[name], asked, coordinator.minimum_group)
        if not (going := {name: fits[name].centroids for name in going if not fits[name].settled}):
            break
    return fits


def best_start(fits: Mapping[str, Clustering], part: str, states: int) -> int | None:
    """Of those in which every state may be written."""
    own = {start: fits[fit_name(part, states, start)] for start in range(STARTS)}
    whole = [start for start, fit in own.items() if fit.shareable.all()]
    return max(whole, key=lambda start: own[start].between, default=None)


def elbows(explained: Sequence[float]) -> list[float]:
    """From the variance that 2, 3, ... states explain: for all but the last, what that state
    gains, over the most that any later one does."""
    gains = np.diff([0, *explained])
    least = max(LEAST_GAIN * gains[0], 1e-6)
    return [gain / max(*gains[at:], least) for at, gain in enumerate(gains[:-1], 1)]


def correlations(first: Array, second: Array) -> Array:
    """Row by row, with no centring, since centroids are deviations from the mean window already."""
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.asarray((first * second).sum(axis=1) / np.where(lengths > 0, lengths, np.nan))


def matched(centroids: Array, others: Array) -> Array:
    """``others``, in the order in which they are nearest to ``centroids`` in all."""
    from scipy.optimize import linear_sum_assignment

    distances = np.square(centroids[:, None] - others).sum(axis=2)
    return np.asarray(others[linear_sum_assignment(distances)[1]])
