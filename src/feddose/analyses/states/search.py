"""The coordinator's side of finding states by k-means from sums, and of judging them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from feddose.analyses.states.requests import (
    EVERYONE,
    HALVES,
    MOST_STEPS,
    STARTS,
    AskExcess,
    AskStateMatrices,
    AskStateSums,
    AskTimeInStates,
    AskWindowMoments,
    WindowMoments,
    fit_name,
)
from feddose.analyses.states.result import Excess, State, StatesTried, Surrogates, known
from feddose.analyses.states.windows import LEAST_WINDOWS
from feddose.cohort.disclosure import dominated, enough
from feddose.core.compute import generator
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Arrays
from feddose.federation.coordinator import Coordinator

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


def counts_tried(states: int | None) -> Sequence[int]:
    return [states] if states else [*CANDIDATES, CANDIDATES.stop]


@dataclass(frozen=True)
class Found:
    """The states, and the fit whose last assignments the sites hold, in that fit's own order."""

    centroids: Array
    repeatability: Array
    start: int
    order: Array
    fit: Clustering
    curve: tuple[StatesTried, ...] = ()


@dataclass(frozen=True)
class Search:
    coordinator: Coordinator
    networks: tuple[int, ...]
    moments: WindowMoments

    @classmethod
    def begin(cls, coordinator: Coordinator, networks: tuple[int, ...]) -> "Search":
        """The sites cut their windows."""
        try:
            moments = coordinator.sum(AskWindowMoments(networks=networks))
        except TooFewPeopleError:
            moments = None
        if moments is None or not enough(moments.people, coordinator.minimum_group):
            seconds = 2 * coordinator.agreement.settings.connectivity.window
            raise TooFewPeopleError(
                "Fewer people than the minimum group have a scan that is long enough for brain "
                f"states: {LEAST_WINDOWS} windows, and {seconds:g} s. Shorten connectivity.window, "
                "add people, or lower [privacy] minimum_group in the study file."
            )
        return cls(coordinator, networks, moments)

    @property
    def _shareable_pairs(self) -> Array:
        """Those that enough people have. Any other is zero in the mean and in the states."""
        return np.asarray(enough(self.moments.having, self.coordinator.minimum_group))

    @property
    def mean(self) -> Array:
        """Of each pair, over the people who have it."""
        moments = self.moments
        return np.asarray(moments.total * self._shareable_pairs / np.maximum(moments.having, 1))

    def _best(
        self, parts: Sequence[str], counts: Sequence[int]
    ) -> list[tuple[int, Clustering] | None]:
        """For each part and number of states, the best start and its fit."""
        covariance = self.moments.scatter / self.moments.people
        seed, wanted = self.coordinator.address.split.seed, [(p, c) for p in parts for c in counts]
        starts = {k: v for each in wanted for k, v in draw_starts(covariance, *each, seed).items()}
        fits = lloyd(self.coordinator, self.networks, starts)
        chosen = ((each, best_start(fits, *each)) for each in wanted)
        return [None if at is None else (at, fits[fit_name(*each, at)]) for each, at in chosen]

    def find(self, states: int | None) -> Found:
        counts, people = counts_tried(states), self.moments.people
        best = self._best([EVERYONE], counts)
        whole = [each for at, each in enumerate(best) if each and all(best[:at])]
        if not whole:
            raise TooFewPeopleError(
                f"The {counts[0]} states are withheld: from every start, one of them rests on "
                f"fewer than {self.coordinator.minimum_group} people, or one person dominates it. "
                "Ask for fewer states, leave out any scan that feddose check finds unlike the "
                "others, or lower [privacy] minimum_group in the study file."
            )
        explained = [fit.explained(self.moments.scatter.trace() / people) for _, fit in whole]
        ratios = elbows(explained)
        curve = (
            StatesTried(states=len(fit.weights), explained=own, elbow=ratio)
            for (_, fit), own, ratio in zip(whole, explained, [*ratios, None], strict=True)
        )
        start, fit = whole[int(np.argmax(ratios or [0]))]
        order = np.argsort(-fit.weights, kind="stable")
        centroids = fit.centroids[order] * self._shareable_pairs
        repeatability = np.full(len(order), np.nan)
        first, second = self._best(HALVES, [len(order)])
        if first and second:
            halves = (matched(centroids, half.centroids) for _, half in (first, second))
            repeatability = correlations(*halves)
        return Found(centroids, repeatability, start, order, fit, tuple(curve))

    def given(self, centroids: Array) -> Found:
        """One step, which shows how like each state these people's windows are."""
        name = fit_name(EVERYONE, len(centroids), 0)
        fit = lloyd(self.coordinator, self.networks, {name: centroids}, steps=1)[name]
        alike = np.where(fit.shareable, correlations(centroids, fit.centroids), np.nan)
        return Found(centroids, alike, 0, np.arange(len(centroids)), fit)

    def matrices(self, found: Found) -> Array:
        """With NaN for an edge that too few people have in a state."""
        count, regions = len(found.order), len(self.networks)
        asked = AskStateMatrices(networks=self.networks, states=count, start=found.start)
        total, (rows, columns) = self.coordinator.sum(asked), np.triu_indices(regions, 1)
        shown = enough(total.people, self.coordinator.minimum_group) & found.fit.shareable[:, None]
        means = total.sums / np.where(shown, total.weights, np.nan)
        matrices = np.ones((count, regions, regions), np.float32)
        matrices[:, rows, columns] = matrices[:, columns, rows] = means[found.order]
        return matrices

    def measure(self, found: Found) -> tuple[State, ...]:
        """Each site then holds its people's rows."""
        asked = AskTimeInStates(networks=self.networks, centroids=found.centroids)
        total, people = self.coordinator.sum(asked), self.moments.people
        mean_squares = np.square(total.occupancy) / people
        spread, several = total.squares - mean_squares, len(self.coordinator.contributors) > 1
        between = (total.site_squares - mean_squares) / np.where(
            several & (spread > 1e-6), spread, np.nan
        )
        return tuple(
            State(
                occupancy=total.occupancy[at] / people,
                repeatability=known(found.repeatability[at]),
                between_sites=known(between[at].clip(0, 1)),
                sites=total.sites[at],
                transitions=(total.transitions[at] / people).tolist(),
            )
            for at in range(len(found.order))
        )

    def surrogates(self) -> Surrogates | None:
        """A paired t-test of the people's log ratios."""
        total, people = self.coordinator.sum(AskExcess(networks=self.networks)), self.moments.people
        if people < 2:
            return None
        means, squares = total.powers / people
        errors = np.sqrt((squares - means**2).clip(1e-12) / (people - 1))
        margins = stdtrit(people - 1, 0.975) * errors
        p_values = 2 * stdtr(people - 1, -np.abs(means / errors))
        ends = np.exp([means, means - margins, means + margins])
        plain, calm = (
            Excess(ratio=ratio, low=low, high=high, p_value=p_value)
            for ratio, low, high, p_value in zip(*ends, p_values, strict=True)
        )
        rho = p_value = None
        if (degrees := total.degrees - 1) > 0:
            rho = total.ranks[0, 1] / np.sqrt(total.ranks.diagonal().prod())
            p_value = 2 * stdtr(degrees, -abs(rho) * np.sqrt(degrees / max(1 - rho**2, 1e-12)))
        return Surrogates(
            excess=plain, without_spikes=calm, motion_correlation=rho, motion_p=p_value
        )
