"""The coordinator's side of finding states by k-means from sums, and of judging them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feddose.analyses.states.clustered import Ratios
from feddose.analyses.states.requests import (
    EVERYONE,
    HALVES,
    MOST_STEPS,
    STARTS,
    AskExcess,
    AskScannerMeans,
    AskStateMatrices,
    AskStateSums,
    AskTimeInStates,
    AskWindowMoments,
    WindowMoments,
    fit_name,
)
from feddose.analyses.states.result import Excess, State, StatesTried, Surrogates
from feddose.analyses.states.scanners import Centring, SavedScanner
from feddose.analyses.states.windows import LEAST_WINDOWS
from feddose.cohort.disclosure import dominated, enough, few
from feddose.core.compute import generator
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Arrays
from feddose.federation.coordinator import Coordinator
from feddose.stats.rows import finite

#: Without a number of states. One more is fitted, to judge the last by.
CANDIDATES = range(2, 9)
#: A share of the second state's gain. Below it, a step in the curve's tail would seem an elbow.
LEAST_GAIN = 0.15
#: Below this, the curve is said to have no clear elbow.
CLEAR_ELBOW = 2
#: Starts lie well inside the windows, so that each is nearest to many.
_START_SPREAD = 0.3
#: Scans have no spikes if their kurtosis is surely within this factor of their surrogates'.
_LIGHT_TAILS = 1.02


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
    converged: bool

    @classmethod
    def of(cls, total: Array, asked: Array, minimum: int) -> "Clustering":
        sums, (squares, weights, people, shares) = total[:, :-4], total[:, -4:].T
        shareable = enough(people, minimum) & ~dominated(weights, shares, minimum)
        centroids = sums / np.where(weights > 0, weights, 1)[:, None]
        between, converged = float((sums * centroids).sum()), np.array_equal(centroids, asked)
        return cls(centroids, weights, between, float(squares.sum()), shareable, converged)

    def explained(self, variance: float) -> float:
        """The share of the windows' variance that is not within the states."""
        return 1 - (self.squares - self.between) / float(self.weights.sum()) / variance


def draw_starts(covariance: Array, part: str, states: int, seed: int) -> Arrays:
    """Each start's centroids (states x pairs), from the windows' normal distribution.

    k-means++ would pick single windows, which may not leave a site.
    """
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    draws = generator(seed, "starts", part, states).standard_normal((STARTS, states, len(root)))
    draws = _START_SPREAD * (draws - draws.mean(axis=1, keepdims=True)) @ root
    return {fit_name(part, states, start): centroids for start, centroids in enumerate(draws)}


def lloyd(
    coordinator: Coordinator, networks: tuple[int, ...], starts: Arrays
) -> dict[str, Clustering]:
    """Step all the fits together, each until its centroids stay as they are."""
    going = dict(starts)
    fits: dict[str, Clustering] = {}
    for _ in range(MOST_STEPS):
        totals = coordinator.sum(AskStateSums(networks=networks, centroids=going)).sums
        for name, asked in going.items():
            fits[name] = Clustering.of(totals[name], asked, coordinator.minimum_group)
        going = {name: fits[name].centroids for name in going if not fits[name].converged}
        if not going:
            break
    return fits


def best_start(fits: Mapping[str, Clustering], part: str, states: int) -> int | None:
    """The start that explains the most, of those whose every state may be written."""
    by_start = {start: fits[fit_name(part, states, start)] for start in range(STARTS)}
    shareable = [start for start, fit in by_start.items() if fit.shareable.all()]
    return max(shareable, key=lambda start: by_start[start].between, default=None)


def elbows(explained: Sequence[float]) -> list[float]:
    """The elbow criterion's ratio for 2, 3, ... states, from the variance that each explains.

    With g(k) the variance that k states explain beyond k - 1, it is
    ``g(k) / max(g(k + 1), g(k + 2), ..., LEAST_GAIN g(2))``. The last number of states has none.
    """
    gains = np.diff([0, *explained])
    least = max(LEAST_GAIN * gains[0], 1e-6)
    return [gain / max(*gains[at:], least) for at, gain in enumerate(gains[:-1], 1)]


def correlations(first: Array, second: Array) -> Array:
    """The cosines of matching rows. Centroids are deviations from the mean window already."""
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.asarray((first * second).sum(axis=1) / np.where(lengths > 0, lengths, np.nan))


def matched(centroids: Array, others: Array) -> Array:
    """The rows of ``others``, in the order in which they are nearest to ``centroids`` in all."""
    from scipy.optimize import linear_sum_assignment

    distances = np.square(centroids[:, None] - others).sum(axis=2)
    return np.asarray(others[linear_sum_assignment(distances)[1]])


def counts_tried(states: int | None) -> Sequence[int]:
    """The numbers of states that are fitted, if this number or none is asked for."""
    return [states] if states else [*CANDIDATES, CANDIDATES.stop]


@dataclass(frozen=True)
class ChosenStates:
    """The states, and the fit whose last assignments the sites hold, in that fit's own order."""

    centroids: Array
    repeatability: Array
    start: int
    order: Array
    fit: Clustering
    curve: tuple[StatesTried, ...] = ()


@dataclass(frozen=True)
class Search:
    """The rounds about one study's windows."""

    coordinator: Coordinator
    networks: tuple[int, ...]
    moments: WindowMoments
    #: That of the saved states, if the run uses any.
    centring: Centring | None = None

    @classmethod
    def begin(
        cls, coordinator: Coordinator, networks: tuple[int, ...], centring: Centring | None = None
    ) -> "Search":
        """The first round, in which the sites cut their windows."""
        try:
            moments = coordinator.sum(AskWindowMoments(networks=networks, centring=centring))
        except TooFewPeopleError:
            moments = None
        if moments is None or not enough(moments.people, coordinator.minimum_group):
            seconds = 2 * coordinator.agreement.settings.connectivity.window
            raise TooFewPeopleError(
                "Fewer people than the minimum group have a scan that is long enough for brain "
                f"states: {LEAST_WINDOWS} windows, and {seconds:g} s. Shorten connectivity.window, "
                "add people, or lower [privacy] minimum_group in the study file."
            )
        return cls(coordinator, networks, moments, centring)

    @property
    def _windows(self) -> dict[str, Any]:
        """The fields that every request has."""
        return {"networks": self.networks, "centring": self.centring}

    @property
    def _shareable_pairs(self) -> Array:
        """Which pairs enough people have. Any other is zero in the mean and in the states."""
        return np.asarray(enough(self.moments.having, self.coordinator.minimum_group))

    def means(self, study: str) -> tuple[Array, tuple[SavedScanner, ...]]:
        """Each pair's mean Fisher z over the people, and the scanners' means that may be saved."""
        minimum, scanners = self.coordinator.minimum_group, []
        stated_total, stated_people = np.zeros((2, len(self.moments.total)))
        for site, reply in self.coordinator.collect(AskScannerMeans(**self._windows)).items():
            for facts, mean, people in zip(reply.facts, reply.means, reply.people, strict=False):
                if (shown := enough(people, minimum)).any():
                    saved = [*map(finite, np.where(shown, mean, np.nan))]
                    scanners.append(SavedScanner(study=study, site=site, facts=facts, mean=saved))
                    stated_total += mean * people * shown
                    stated_people += people * shown
        # The mean of everybody, less the scanners', would be that of the few who are on none.
        without_rest = few(self.moments.having - stated_people, minimum) & (stated_people > 0)
        total = np.where(without_rest, stated_total, self.moments.total)
        people = np.where(without_rest, stated_people, self.moments.having)
        return total * self._shareable_pairs / np.maximum(people, 1), tuple(scanners)

    def centring_for_others(self, scanners: tuple[SavedScanner, ...]) -> Centring:
        """What a later study needs, to centre its windows as these are."""
        moments, minimum = self.moments, self.coordinator.minimum_group
        (controls, cases), side_by_side = moments.groups
        offset = moments.controls * self._shareable_pairs / max(controls, 1)
        return Centring(
            scanners=scanners,
            only=self.coordinator.agreement.settings.analysis.only,
            group="control" if enough(controls, minimum) else "case" if cases > controls else None,
            offset=offset.tolist() if enough(side_by_side, minimum).all() else (),
        )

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

    def find(self, states: int | None) -> ChosenStates:
        """Find so many states, or else the number at the elbow, and repeat that in two halves."""
        counts, people = counts_tried(states), self.moments.people
        best = self._best([EVERYONE], counts)
        shareable = [each for at, each in enumerate(best) if each and all(best[:at])]
        if not shareable:
            raise TooFewPeopleError(
                f"The {counts[0]} states are withheld: from every start, one of them rests on "
                f"fewer than {self.coordinator.minimum_group} people, or one person dominates it. "
                "Ask for fewer states, leave out any scan that feddose check finds unlike the "
                "others, or lower [privacy] minimum_group in the study file."
            )
        explained = [fit.explained(self.moments.scatter.trace() / people) for _, fit in shareable]
        ratios = elbows(explained)
        curve = (
            StatesTried(states=len(fit.weights), explained=share, elbow=ratio)
            for (_, fit), share, ratio in zip(shareable, explained, [*ratios, None], strict=True)
        )
        start, fit = shareable[int(np.argmax(ratios or [0]))]
        order = np.argsort(-fit.weights, kind="stable")
        centroids = fit.centroids[order] * self._shareable_pairs
        repeatability = np.full(len(order), np.nan)
        first, second = self._best(HALVES, [len(order)])
        if first and second:
            halves = (matched(centroids, half.centroids) for _, half in (first, second))
            repeatability = correlations(*halves)
        return ChosenStates(centroids, repeatability, start, order, fit, tuple(curve))

    def given(self, centroids: Array) -> ChosenStates:
        """Take saved states. One step shows how like each of them these people's windows are."""
        name = fit_name(EVERYONE, len(centroids), 0)
        total = self.coordinator.sum(AskStateSums(centroids={name: centroids}, **self._windows))
        fit = Clustering.of(total.sums[name], centroids, self.coordinator.minimum_group)
        alike = np.where(fit.shareable, correlations(centroids, fit.centroids), np.nan)
        return ChosenStates(centroids, alike, 0, np.arange(len(centroids)), fit)

    def matrices(self, chosen: ChosenStates) -> Array:
        """Each state's correlations (states x N x N), with NaN where too few have an edge."""
        count, regions = len(chosen.order), len(self.networks)
        asked = AskStateMatrices(states=count, start=chosen.start, **self._windows)
        total, (rows, columns) = self.coordinator.sum(asked), np.triu_indices(regions, 1)
        shown = enough(total.people, self.coordinator.minimum_group) & chosen.fit.shareable[:, None]
        means = total.sums / np.where(shown, total.weights, np.nan)
        matrices = np.ones((count, regions, regions), np.float32)
        matrices[:, rows, columns] = matrices[:, columns, rows] = means[chosen.order]
        return matrices

    def measure(self, chosen: ChosenStates) -> tuple[State, ...]:
        """The time spent in each state. Each site then holds its people's rows."""
        asked = AskTimeInStates(centroids=chosen.centroids, **self._windows)
        total, people = self.coordinator.sum(asked), self.moments.people
        mean_squares = np.square(total.occupancy) / people
        spread, several = total.squares - mean_squares, len(self.coordinator.contributors) > 1
        between = (total.site_squares - mean_squares) / np.where(
            several & (spread > 1e-6), spread, np.nan
        )
        return tuple(
            State(
                occupancy=total.occupancy[at] / people,
                repeatability=finite(chosen.repeatability[at]),
                between_sites=finite(between[at].clip(0, 1)),
                sites=total.sites[at],
                transitions=(total.transitions[at] / people).tolist(),
            )
            for at in range(len(chosen.order))
        )

    def surrogates(self) -> Surrogates | None:
        """Compare the windows with their surrogates', by t-tests of the people's log ratios."""
        total = self.coordinator.sum(AskExcess(**self._windows))
        means = Ratios(*total.means)
        if means.clusters[0] < 2:
            return None
        values, margins, p_values = means.values, means.margins, means.p_values
        ends = np.exp([values, values - margins, values + margins])
        plain, calm, unspiked, tails = (
            Excess(ratio=ratio, low=low, high=high, p_value=p_value)
            for ratio, low, high, p_value in zip(*ends[:, :-1], p_values[:-1], strict=True)
        )
        # The fence also takes clean volumes, which would hide weak states in scans without spikes.
        has_spikes = tails.is_significant or tails.high > _LIGHT_TAILS
        has_motion = means.clusters[-1] > 2
        return Surrogates(
            excess=plain,
            without_spikes=calm if has_spikes else unspiked,
            has_spikes=has_spikes,
            motion_correlation=means.top[-1] / np.sqrt(total.ranks.prod()) if has_motion else None,
            motion_p=p_values[-1] if has_motion else None,
        )
