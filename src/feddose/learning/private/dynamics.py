"""Which dynamic measures a private model reads: those that go with the outcome, beyond the noise.

All of them together would drown a planted one, and would cost a study that has none.
"""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from feddose.cohort.holding import SiteData
from feddose.cohort.networks import pairs_of
from feddose.cohort.outcome import Scale
from feddose.cohort.setup import Agreement
from feddose.core.message import Array
from feddose.federation.coordinator import Coordinator
from feddose.federation.private import PrivateRequest, release
from feddose.federation.request import Allowed
from feddose.federation.state import Memory
from feddose.learning.private.budget import PAIR_MEAN_SHARES, PAIR_SIGNS_SHARE
from feddose.learning.private.pairs import DynamicBlock, PairMeasures, channels_in, has_windows
from feddose.learning.private.requests import MEASURES, NoisyMean, descent_rows, mean_rows
from feddose.learning.private.sites import bounds_in, require_by_site, within_site

#: The chance that any measure is chosen where none goes with the outcome.
_FALSE_CHOICE = 0.02
#: In standard errors. The windows' mean holds any static effect too, so it must show this much more
#: than the whole scan does.
_BEYOND_STATIC = 2
#: A count of matrices is believed from this many deviations of its noise.
_SURELY_MATRICES = 4
#: The squared length of each chosen measure, and of all of them, as a share of the core's.
_EACH, _ALL = 0.08, 0.5


class AskPairMean(PrivateRequest):
    """As ``AskMean``, of the measures. They lie far from zero, so a rough mean comes first."""

    tells = "the sum of how each pair of networks changes through the scans, with noise"
    measures: PairMeasures
    length: Annotated[float, Field(gt=0)]
    step: Annotated[int, Field(ge=0, lt=len(PAIR_MEAN_SHARES))]

    @property
    def share(self) -> float:
        return PAIR_MEAN_SHARES[self.step]

    def size(self, agreement: Agreement) -> int:
        return self.measures.centre.size + MEASURES

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.measures.check(allowed.agreement)

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        for people, values in self.measures.of(self.training(site)):
            yield mean_rows(values, np.full(len(people), 0.5), self.length)


class AskPairSigns(PrivateRequest):
    """The first descent direction on the measures' signs. A matrix is only counted, at the end."""

    tells = "how those changes go with the outcome, and how many scans are matrices, with noise"
    measures: PairMeasures
    scale: Scale
    site_means: Array

    @property
    def share(self) -> float:
        return PAIR_SIGNS_SHARE

    def size(self, agreement: Agreement) -> int:
        return self.measures.centre.size + 1

    def check(self, allowed: Allowed) -> None:
        super().check(allowed)
        self.measures.check(allowed.agreement)
        require_by_site(self.site_means, allowed.agreement)

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        bounds, outcome = bounds_in(site.agreement), site.agreement.outcome
        for people, values in self.measures.of(self.training(site)):
            targets = self.scale.standard(people.truth.clip(*bounds))
            targets, weights = within_site(site, targets, self.site_means)
            signs, series = np.sign(values) / math.sqrt(values.shape[1]), has_windows(people)
            rows = descent_rows(signs, targets, np.zeros(values.shape[1]), outcome)
            yield np.column_stack([rows * (weights * series)[:, None], ~series])


def find_dynamics(
    coordinator: Coordinator,
    modules: tuple[int, ...],
    people: float,
    core_length: float,
    scale: Scale,
    site_means: Array,
) -> tuple[DynamicBlock | None, float]:
    """Return the block of any chosen measures, and the length of a typical core with it.

    None is chosen where some people have only a matrix, since the model must serve them too.
    """
    shape = channels_in(coordinator.agreement), len(pairs_of(modules))
    measures = PairMeasures(modules=modules, centre=np.zeros(shape))
    length = math.sqrt(max(modules) + 1)
    for step in range(len(PAIR_MEAN_SHARES)):
        request = AskPairMean(measures=measures, length=length / (1 + step), step=step)
        mean = NoisyMean.of(*release(coordinator, request), request.length, people)
        centre, length = measures.centre + mean.values.reshape(shape), mean.length
        measures = PairMeasures(modules=modules, centre=centre)
    signs = AskPairSigns(measures=measures, scale=scale, site_means=site_means)
    total, noise = release(coordinator, signs)
    size = measures.centre.size
    evidence = np.abs(total[:-1].reshape(shape)) / math.sqrt(noise**2 + people / size)
    chosen = evidence > -ndtri(_FALSE_CHOICE / 2 / (size - shape[1]))
    chosen[0] = False
    chosen[1] &= evidence[1] > evidence[0] + _BEYOND_STATIC
    if not chosen.any() or total[-1] > _SURELY_MATRICES * noise:
        return None, core_length
    each = min(_EACH, _ALL / chosen.sum())
    gains = chosen * core_length * math.sqrt(each * size) / length
    return DynamicBlock(measures=measures, gains=gains), core_length * (
        1 + each * chosen.sum()
    ) ** 0.5
