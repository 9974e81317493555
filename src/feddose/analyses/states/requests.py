"""What a site is asked about brain states. Every reply is a sum or a mean, and no window leaves."""

from abc import abstractmethod
from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, Generic

import numpy as np
from pydantic import Field

from feddose.analyses.states.clustered import Ratios
from feddose.analyses.states.scanners import Centring, ScannerFacts
from feddose.analyses.states.windows import SiteWindows, places, unit_windows, windows_at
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
MOST_ROUNDS = 2 * MOST_STEPS + 5
#: Of one site, whose means are saved.
MOST_SCANNERS = 16
#: Whom a fit is over.
EVERYONE, HALVES = "all", ("first", "second")


def fit_name(part: str, states: int, start: int) -> str:
    """The key of one run of k-means: whom it is over, its number of states, and its start."""
    return f"{part}-{states}-{start}"


class WindowRequest(Request[Reply], Generic[Reply]):
    """A request about the windows of a site's people."""

    networks: Networks
    #: That of the saved states, if the run uses any.
    centring: Centring | None = None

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
        windows = windows_at(site, self.networks, self.at.split.seed, self.centring)
        reply = self.compute(windows, site, state)
        memory.keep(state)
        return reply if windows.measured.any() else Withheld()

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
    #: The sum of the controls' centred means.
    controls: Array
    #: (2 x 2): the controls and the cases, in all and on scanners that have both.
    groups: Array
    #: How many scanners are centred on a few people.
    small_scanners: int


class AskWindowMoments(WindowRequest[WindowMoments]):
    """The first round, from whose totals the starts are drawn."""

    reply_type = WindowMoments
    tells = (
        "its numbers of people, controls and cases, of those whose scans are too short, of small "
        "scanners and of windows, the windows' mean and covariance between network pairs, and the "
        "controls' mean"
    )

    def quantities(self, agreement: Agreement) -> Quantities:
        return {
            "people": counts(),
            "too_short": counts(),
            "windows": Quantity(),
            "having": counts(self.pairs),
            "total": Quantity((self.pairs,)),
            "scatter": Quantity((self.pairs, self.pairs)),
            "controls": Quantity((self.pairs,)),
            "groups": counts(2, 2),
            "small_scanners": counts(),
        }

    def compute(self, windows: SiteWindows, site: SiteData, state: Arrays) -> WindowMoments:
        scatter, controls = np.zeros((self.pairs, self.pairs)), np.zeros(self.pairs)
        in_group = site.people.labels[windows.person] == np.array([[0], [1]])
        mixed = np.intersect1d(*(windows.scanner[members] for members in in_group))
        groups = [
            [len(np.unique(windows.person[members & among])) for members in in_group]
            for among in (True, np.isin(windows.scanner, mixed))
        ]
        for rows, values in windows.chunks():
            scatter += (values.T * windows.weights[rows]) @ values
            controls += (windows.weights[rows] * in_group[0, rows]) @ values
        return WindowMoments(
            people=windows.measured.sum(),
            too_short=(~windows.measured).sum(),
            windows=windows.counts.sum(),
            having=np.isfinite(windows.means).sum(axis=0),
            total=np.nansum(windows.means, axis=0),
            scatter=scatter,
            controls=controls,
            groups=np.array(groups),
            small_scanners=sum(each.is_of_few for each in windows.scanners),
        )


class ScannerMeans(Message):
    facts: Annotated[tuple[ScannerFacts, ...], Field(max_length=MOST_SCANNERS)]
    #: (``MOST_SCANNERS`` x pairs). Both are zero where too few people have a pair.
    means: Array
    people: Array


class AskScannerMeans(WindowRequest[ScannerMeans]):
    """For the saved states. The site's policy may keep this reply at home."""

    reply_type = ScannerMeans
    tells = (
        "for each of this site's scanners that has enough people, its settings, their number and "
        "their mean connectivity between networks, which is saved with the brain states"
    )
    summed = False
    optional = True

    def quantities(self, agreement: Agreement) -> Quantities:
        shape = MOST_SCANNERS, self.pairs
        return {"means": Quantity(shape), "people": counts(*shape)}

    def compute(self, windows: SiteWindows, site: SiteData, state: Arrays) -> ScannerMeans:
        stated = [s for s in windows.scanners if enough(s.people.max(), site.minimum_group)]
        means, people = np.zeros((2, MOST_SCANNERS, self.pairs))
        for at, scanner in enumerate(stated := stated[:MOST_SCANNERS]):
            people[at] = scanner.people * enough(scanner.people, site.minimum_group)
            means[at] = np.where(people[at], scanner.mean, 0)
        return ScannerMeans(facts=[each.facts for each in stated], means=means, people=people)


class ExcessSums(Message):
    #: ``Ratios`` of the four parts of ``SiteWindows.excess``, and of the products of the ranks of
    #: head motion and of the first part.
    means: Array
    #: The sums of the squares of those two ranks.
    ranks: Array


class AskExcess(WindowRequest[ExcessSums]):
    """The sums behind the comparison with stationary surrogates."""

    reply_type = ExcessSums
    tells = (
        "by how much the people's windows vary more than stationary noise would, summed, and how "
        "that goes with head motion"
    )

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"means": Quantity((len(Ratios._fields), 5)), "ranks": Quantity((2,))}

    def compute(self, windows: SiteWindows, site: SiteData, state: Arrays) -> ExcessSums:
        people, excess = site.people.take(windows.measured), windows.excess[windows.measured]
        has_motion = np.isfinite(motion := people.covariate("mean_fd"))
        known = np.where(has_motion, excess[:, 0], np.nan)
        ranks = np.stack([centred_ranks(each) for each in (motion, known)])
        ranks *= ranks.any(axis=1).all()
        values = np.column_stack([excess, ranks.prod(axis=0)])
        counted = np.column_stack([np.ones_like(excess), has_motion & ranks.any()])
        means = Ratios.of(values, counted, families_of(people))
        return ExcessSums(means=np.array(means), ranks=np.square(ranks).sum(axis=1))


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
        for _, scans in groupby(windows.scans, lambda each: each.participant.participant_id):
            visited = np.zeros(people.shape, bool)
            for scan in (scan for each in scans for scan in each.result.series()):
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
        occupancy, minutes = (
            state["occupancy"][windows.measured],
            state["exposure_seconds"].sum(axis=1) / 60,
        )
        return TimeInStates(
            occupancy=occupancy.sum(axis=0),
            squares=np.square(occupancy).sum(axis=0),
            site_squares=np.square(occupancy.sum(axis=0)) / max(len(occupancy), 1),
            sites=enough((occupancy > 0).sum(axis=0), site.minimum_group).astype(float),
            transitions=np.tensordot(1 / np.where(minutes, minutes, 1), state["transitions"], 1),
        )
