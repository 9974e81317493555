"""A fit's set-up, from two rounds of sums over the training people."""

from collections import Counter
from dataclasses import replace
from typing import Generic

import numpy as np

from feddose.cohort.disclosure import enough
from feddose.cohort.holding import SiteData
from feddose.cohort.networks import find_modules, whole_brain
from feddose.cohort.outcome import Scale
from feddose.cohort.people import People
from feddose.cohort.setup import COVARIATES, Agreement, Setup
from feddose.cohort.splits import Count, Split
from feddose.core.errors import TooFewPeopleError
from feddose.core.message import Array, Message
from feddose.core.wording import quote
from feddose.federation.coordinator import Coordinator
from feddose.federation.fixed_point import Quantity, counts, from_wide, to_wide, wide
from feddose.federation.request import Allowed, Quantities, Reply, RequestTypes, TrainingRequest
from feddose.federation.state import Memory

_TINY = 1e-12
#: As shares of its squared mean: a variance of which sums about zero keep too few digits, and one
#: that is only the rounding of the values.
_FAR_FROM_ZERO, _CONSTANT = 1e-6, 1e-30


class TrainingCount(Message):
    people: Count


class AskTrainingCount(TrainingRequest[TrainingCount]):
    reply_type = TrainingCount
    tells = "how many people train"

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"people": counts()}

    def compute(self, people: People, site: SiteData, memory: Memory) -> TrainingCount:
        return TrainingCount(people=len(people))


class Totals(Message):
    """Sums over the training people. ``channels`` is (channels x E), and ``edge_counts`` (E)."""

    people: Count
    cases: float
    channels: Array
    edge_counts: Array
    #: For each covariate: how many people have it, its sum, and its sum of squares.
    covariates: Array


class AskTotals(TrainingRequest[Totals]):
    reply_type = Totals
    tells = (
        "the numbers of people and cases, and the sums of their connections, ages, sexes, head "
        "motion and scanner settings"
    )
    tells_of_a_number = tells.replace("numbers of people and cases", "number of people")
    #: Without them, the connections' sums are left at zero.
    scans: bool = True

    def quantities(self, agreement: Agreement) -> Quantities:
        shape = agreement.feature_shape
        return {
            "people": counts(),
            "cases": Quantity(),
            "channels": Quantity(shape),
            "edge_counts": counts(shape[1]),
            "covariates": Quantity((3, len(COVARIATES)), bound=2.0**36),
        }

    def compute(self, people: People, site: SiteData, memory: Memory) -> Totals:
        sums = np.zeros(site.agreement.feature_shape)
        for _, chunk in people.chunks(sums.size) if self.scans else ():
            sums += chunk.read(len(sums))[0].sum(axis=0)
        known, values = np.isfinite(people.covariates), np.nan_to_num(people.covariates)
        covariates = np.stack([known.sum(axis=0), values.sum(axis=0), (values**2).sum(axis=0)])
        return Totals(
            people=len(people),
            cases=people.outcome.cases(people.truth),
            channels=sums,
            edge_counts=people.edge_counts(),
            covariates=covariates,
        )


class OutcomeSums(Message):
    #: The people, the sum of their values and that of their squares, as wide numbers.
    sums: Array


class AskOutcome(TrainingRequest[OutcomeSums]):
    reply_type = OutcomeSums
    tells = "the sum of the outcome's values, and of their squares"
    #: What the values are measured from.
    origin: float = 0.0

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"sums": wide(3)}

    def check(self, allowed: Allowed) -> None:
        if self.at.split != Split(seed=allowed.seed):
            super().check(allowed)

    def compute(self, people: People, site: SiteData, memory: Memory) -> OutcomeSums:
        values = people.truth - self.origin
        return OutcomeSums(sums=to_wide(np.array([len(values), values.sum(), values @ values])))


def _mean_and_variance(coordinator: Coordinator, origin: float = 0) -> tuple[float, float]:
    people, summed, squares = from_wide(coordinator.sum(AskOutcome(origin=origin)).sums)
    return origin + summed / people, squares / people - (summed / people) ** 2


def outcome_scale(coordinator: Coordinator) -> Scale:
    """Measure a number's mean and standard deviation. A diagnosis needs no round for it."""
    if not coordinator.agreement.outcome.is_number:
        return Scale()
    mean, variance = _mean_and_variance(coordinator)
    if variance < _FAR_FROM_ZERO * mean**2:
        mean, variance = _mean_and_variance(coordinator, origin=mean)
    if variance <= _CONSTANT * mean**2:
        raise TooFewPeopleError(
            f"The outcome {quote(coordinator.agreement.settings.outcome.column)} is constant among "
            "the people who train. Choose another column."
        )
    return Scale(mean=mean, deviation=np.sqrt(variance))


def setup_requests(agreement: Agreement) -> RequestTypes:
    """List what ``measure_setup`` asks."""
    return [AskTotals, AskSpread, *[AskOutcome] * agreement.outcome.is_number]


class SpreadSums(Message):
    #: For each channel, sums of the centred squared norm, of its logarithm, and of that squared.
    #: The logarithms are of each person's first scan, to be compared with single scans.
    sums: Array


class SetupRequest(TrainingRequest[Reply], Generic[Reply]):
    """A request about the training people, centred by a fit's set-up."""

    setup: Setup

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.setup.check(allowed.agreement, allowed.sites)


class AskSpread(SetupRequest[SpreadSums]):
    reply_type = SpreadSums
    tells = "how far the scans lie from the mean scan"

    def quantities(self, agreement: Agreement) -> Quantities:
        return {"sums": Quantity((3, agreement.feature_shape[0]))}

    def _energies(self, people: People) -> Array:
        by_chunk = [np.vecdot(values, values) for _, values in people.stream(self.setup)]
        return np.concatenate(by_chunk).astype(np.float64)

    def compute(self, people: People, site: SiteData, memory: Memory) -> SpreadSums:
        energies = single = self._energies(people)
        if any(person.later_runs for person in people.members):
            single = self._energies(People(tuple(each.runs()[0] for each in people.members)))
        logs = np.log(single + _TINY)
        return SpreadSums(sums=np.stack([energies, logs, logs**2]).sum(axis=1))


def _training_sites(coordinator: Coordinator) -> tuple[str, ...]:
    """Name the sites that train. A pooled control must ask, as its sums came from the pool."""
    if not coordinator.pooled:
        return coordinator.contributors
    sites = replace(coordinator, pooled=False, bytes_sent=Counter())
    sites.sum(AskTrainingCount())
    return sites.contributors


def centred_setup(coordinator: Coordinator, totals: Totals, *, scans: bool = True) -> Setup:
    """Return a set-up that centres but does not yet scale.

    An edge or a covariate that only a few people have is left out, since its mean is theirs.
    """
    minimum = min(coordinator.minimum_group, totals.people)
    seen = enough(totals.edge_counts, minimum)
    mean = (totals.channels * seen / np.maximum(totals.edge_counts, 1)).astype(np.float32)
    known, covariate_sums, squares = totals.covariates * enough(totals.covariates[0], minimum)
    covariate_mean = covariate_sums / np.maximum(known, 1)
    variance = squares / np.maximum(known, 1) - covariate_mean**2
    # Rounding in the sums leaves a constant covariate a trace of variance.
    varies = variance > 1e-7 * (1 + covariate_mean**2)
    agreement, seed = coordinator.agreement, coordinator.address.split.seed
    modules, names = find_modules(agreement, mean[0], seed) if scans else whole_brain(agreement)
    return Setup(
        people=totals.people,
        case_share=totals.cases / totals.people,
        sites=_training_sites(coordinator),
        mean=mean,
        scale=np.ones(len(mean), dtype=np.float32),
        unseen_edges=np.flatnonzero(~seen),
        log_energy_mean=np.zeros(len(mean)),
        log_energy_deviation=np.zeros(len(mean)),
        covariate_mean=covariate_mean,
        covariate_scale=varies / np.sqrt(np.maximum(variance, _TINY)),
        modules=modules,
        module_names=names,
    )


def setup_without_scans(coordinator: Coordinator) -> Setup:
    """Measure the covariates and the outcome alone, for a method that reads no scan."""
    setup = centred_setup(coordinator, coordinator.sum(AskTotals(scans=False)), scans=False)
    return setup.model_copy(update={"outcome": outcome_scale(coordinator)})


def measure_setup(coordinator: Coordinator) -> Setup:
    """Centre on the training mean. Scale the whole scan and the windows' mean to unit norm."""
    setup = centred_setup(coordinator, coordinator.sum(AskTotals()))
    energy, log, log_square = coordinator.sum(AskSpread(setup=setup)).sums / setup.people
    # The cosines share one scale, so that the temporal factor stays a rotation of them.
    norms = np.sqrt(energy[np.minimum(np.arange(len(energy)), 1)] + _TINY)
    measured = {
        "scale": (1 / norms).astype(np.float32),
        "log_energy_mean": log,
        "log_energy_deviation": np.sqrt(np.maximum(log_square - log**2, 0)),
        "outcome": outcome_scale(coordinator),
    }
    return setup.model_copy(update=measured)
