"""What a site is asked about brain states. Every reply is a sum, and no window leaves."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Generic

import numpy as np

from feddose.analyses.states.windows import SiteWindows, places, runs_of, unit_windows, windows_at
from feddose.cohort.disclosure import enough
from feddose.cohort.holding import SiteData
from feddose.cohort.networks import pairs_of
from feddose.cohort.setup import Agreement
from feddose.cohort.splits import families_of
from feddose.cohort.variables import centred_ranks
from feddose.core.compute import generator
from feddose.core.message import Array, Arrays, Message, require
from feddose.federation.fixed_point import Quantity, counts
from feddose.federation.request import Allowed, Quantities, Reply, Request, Withheld
from feddose.federation.state import Memory
from feddose.stats.families import Networks

#: The step under whose name these are sent.
STATES = "states"
STARTS = 10
MOST_STEPS = 100
#: The steps among everyone and among the halves, and one of each other request.
MOST_ROUNDS = 2 * MOST_STEPS + 4
#: Whom a fit is over.
EVERYONE, HALVES = "all", ("first", "second")


def fit_name(part: str, states: int, start: int) -> str:
    """The key of one run of k-means: whom it is over, its number of states, and its start."""
    return f"{part}-{states}-{start}"


class WindowRequest(Request[Reply], Generic[Reply]):
    """A request about the windows of a site's people."""

    networks: Networks

    @property
    def pairs(self) -> int:
        return len(pairs_of(self.networks))

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        require(len(self.networks) == allowed.agreement.regions, "networks")
        require(self.at.round < MOST_ROUNDS, "round")

    def fits(self) -> Mapping[str, Array | None]:
        """The fits that it names, with any centroids, for the task to admit."""
        return {}

    def answer(self, site: SiteData, memory: Memory) -> Reply | Withheld:
        state = dict(memory.recall())
        windows = windows_at(site, self.networks, self.at.split.seed)
        reply = self.compute(windows, site, state)
        memory.keep(state)
        return reply if site.is_large_enough and windows.measured.any() else Withheld()

    @abstractmethod
    def compute(self, windows: SiteWindows, site: SiteData, state: Arrays) -> Reply | Withheld:
        """The reply. Whatever it puts into ``state`` is kept for the next round."""


class WindowMoments(Message):
    people: int
    too_short: int
    windows: int
    #: For each pair, the people who have it, and the sum of their means.
    having: Array
    total: Array
    #: Of the centred and weighted windows (pairs x pairs).
    scatter: Array


class AskWindowMoments(WindowRequest[WindowMoments]):
    """The first round, from whose totals the starts are drawn."""

    reply_type = WindowMoments
    tells = (
        "its numbers of people, of those whose scans are too short, and of windows, and the "
        "windows' mean and covariance between network pairs"
    )

    def quantities(self, agreement: Agreement) -> Quantities:
        return {
            "people": counts(),
            "too_short": counts(),
            "windows": Quantity(),
            "having": counts(self.pairs),
            "total": Quantity((self.pairs,)),
            "scatter": Quantity((self.pairs, self.pairs)),
        }

    def compute(self, windows: SiteWindows, site: SiteData, state: Arrays) -> WindowMoments:
        scatter = np.zeros((self.pairs, self.pairs))
        for rows, values in windows.chunks():
            scatter += (values.T * windows.weights[rows]) @ values
        return WindowMoments(
            people=windows.measured.sum(),
            too_short=(~windows.measured).sum(),
            windows=windows.counts.sum(),
            having=windows.having,
            total=np.nan_to_num(windows.mean) * windows.having,
            scatter=scatter,
        )


class ExcessSums(Message):
    #: The logarithms of the ratios and their squares, with spikes and without (2 x 2).
    powers: Array
    #: Products of the ranks of head motion and of the ratio (2 x 2), and their degrees of freedom.
    ranks: Array
    df: int


class AskExcess(WindowRequest[ExcessSums]):
    """The sums behind the comparison with stationary surrogates."""

    reply_type = ExcessSums
    tells = (
        "by how much the people's windows vary more than stationary noise would, summed, and how "
        "that goes with head motion"
    )

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"powers": Quantity((2, 2)), "ranks": Quantity((2, 2)), "df": counts()}

    def compute(self, windows: SiteWindows, site: SiteData, state: Arrays) -> ExcessSums:
        excess = windows.excess[windows.measured]
        motion = site.people.covariate("mean_fd")[windows.measured]
        known = np.where(np.isfinite(motion), excess[:, 0], np.nan)
        ranks = np.stack([centred_ranks(each) for each in (motion, known)])
        ranks *= ranks.any(axis=1).all()
        return ExcessSums(
            powers=np.stack([excess.sum(axis=0), np.square(excess).sum(axis=0)]),
            ranks=ranks @ ranks.T,
            df=np.isfinite(motion).sum() - 1 if ranks.any() else 0,
        )


class StateSums(Message):
    #: By fit (states x (pairs + 4)): the weighted windows, their squared lengths, their weights,
    #: the people who have any, and the squares of each such person's weight.
    sums: Arrays


def _parts(windows: SiteWindows, site: SiteData, seed: int) -> Arrays:
    """Which windows belong to everyone, and to each half of the people. Relatives share a half."""
    families, first = families_of(site.people), np.zeros(len(site.people), bool)
    for at in generator(seed, "halves", site.name).permutation(len(families))[::2]:
        first[families[at]] = True
    halves = np.stack([first, ~first]) & windows.measured
    parts = zip((EVERYONE, *HALVES), (windows.measured, *halves), strict=True)
    return {part: people[windows.person] for part, people in parts}


class AskStateSums(WindowRequest[StateSums]):
    """One of Lloyd's steps, for several fits at once."""

    reply_type = StateSums
    tells = (
        "for each candidate brain state, the sum of the windows nearest to it, as connectivity "
        "between networks"
    )
    centroids: Arrays

    def fits(self) -> Arrays:
        return self.centroids

    def quantities(self, agreement: Agreement) -> Quantities:
        shapes = {
            name: (len(centroids), self.pairs + 4) for name, centroids in self.centroids.items()
        }
        return {f"sums.{name}": Quantity(shape) for name, shape in shapes.items()}

    def compute(self, windows: SiteWindows, site: SiteData, state: Arrays) -> StateSums:
        if (key := (_parts, self.networks, self.at.split.seed)) not in site.derived:
            site.derived[key] = _parts(windows, site, self.at.split.seed)
        state |= windows.nearest(self.centroids)
        inside = {name: site.derived[key][name.partition("-")[0]] for name in self.centroids}
        sums = {}
        for name, centroids in self.centroids.items():
            shares = windows.by_person(state[name], len(centroids), windows.weights * inside[name])
            sums[name] = np.zeros((len(centroids), self.pairs + 4))
            sums[name][:, -2:] = np.stack([shares > 0, np.square(shares)], axis=2).sum(axis=0)
        for rows, values in windows.chunks():
            terms = np.column_stack([values, np.square(values).sum(axis=1), np.ones(len(values))])
            terms *= windows.weights[rows, None]
            for name, total in sums.items():
                members = state[name][rows] == np.arange(len(total))[:, None]
                total[:, :-2] += (members & inside[name][rows]) @ terms
        return StateSums(sums=sums)


class StateMatrices(Message):
    #: (states x edges), in the order of ``triu_indices(N, 1)``.
    sums: Array
    weights: Array
    people: Array


class AskStateMatrices(WindowRequest[StateMatrices]):
    """It uses one fit's last assignments, and so is over the windows of that fit's last sum."""

    reply_type = StateMatrices
    tells = "for each brain state, its windows' correlations between all regions, summed, once"
    states: int
    start: int

    def fits(self) -> dict[str, None]:
        return {fit_name(EVERYONE, self.states, self.start): None}

    def quantities(self, agreement: Agreement) -> Quantities:
        shape = self.states, agreement.regions * (agreement.regions - 1) // 2
        return {"sums": Quantity(shape), "weights": Quantity(shape), "people": counts(*shape)}

    def compute(
        self, windows: SiteWindows, site: SiteData, state: Arrays
    ) -> StateMatrices | Withheld:
        if (states := state.get(fit_name(EVERYONE, self.states, self.start))) is None:
            return Withheld()
        regions, first = site.agreement.regions, 0
        sums, shares = np.zeros((2, self.states, regions, regions))
        people = np.zeros((self.states, regions, regions), np.int32)
        for person in site.people.members:
            visited = np.zeros(people.shape, bool)
            for scan in (run.scan() for run in runs_of(person)):
                width, _, starts = places(scan, site.agreement.settings.connectivity)
                rows, first = slice(first, first + len(starts)), first + len(starts)
                edges = np.outer(scan.present_regions, scan.present_regions)
                for at in np.unique(states[rows]):
                    in_state, weight = starts[states[rows] == at], windows.weights[rows.start]
                    for chunk in unit_windows(scan.series, scan.kept_volumes, in_state, width):
                        stacked = chunk.reshape(-1, regions)
                        sums[at] += weight * (stacked.T @ stacked)
                    shares[at] += weight * len(in_state) * edges
                    visited[at] |= edges
            people += visited
        upper = slice(None), *np.triu_indices(regions, 1)
        return StateMatrices(sums=sums[upper], weights=shares[upper], people=people[upper])


class TimeInStates(Message):
    #: By state: the sum of the people's occupancy, of its square, and of the site's mean's square.
    occupancy: Array
    squares: Array
    site_squares: Array
    #: By state: whether enough people are ever in it.
    sites: Array
    #: From a row's state to a column's, per minute.
    transitions: Array


class AskTimeInStates(WindowRequest[TimeInStates]):
    """The site measures its people against the final states, and keeps their rows."""

    reply_type = TimeInStates
    tells = (
        "for each brain state, the people's share of time in it and their transitions, summed, "
        "and the square of the site's mean share"
    )
    centroids: Array

    def fits(self) -> Arrays:
        return {fit_name(EVERYONE, self.centroids.size // self.pairs, 0): self.centroids}

    def quantities(self, agreement: Agreement) -> Quantities:
        count = len(self.centroids)
        each = dict.fromkeys(("occupancy", "squares", "site_squares"), Quantity((count,)))
        return each | {"sites": counts(count), "transitions": Quantity((count, count))}

    def compute(self, windows: SiteWindows, site: SiteData, state: Arrays) -> TimeInStates:
        states = windows.nearest({"final": self.centroids})["final"]
        state |= windows.time_in(states, len(self.centroids))
        occupancy, minutes = state["occupancy"][windows.measured], state["minutes"]
        return TimeInStates(
            occupancy=occupancy.sum(axis=0),
            squares=np.square(occupancy).sum(axis=0),
            site_squares=np.square(occupancy.sum(axis=0)) / max(len(occupancy), 1),
            sites=enough((occupancy > 0).sum(axis=0), site.minimum_group).astype(float),
            transitions=np.tensordot(1 / np.where(minutes, minutes, 1), state["transitions"], 1),
        )
