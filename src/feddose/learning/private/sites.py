"""Each site's noisy mean outcome, which a private fit sets aside so that no scanner can earn it."""

import math
from collections.abc import Iterator

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.outcome import Scale
from feddose.cohort.setup import Agreement
from feddose.core.message import Array, require
from feddose.federation.coordinator import Coordinator
from feddose.federation.private import PrivateRequest, guarantee_in, release, require_floats
from feddose.federation.state import Memory
from feddose.learning.private.budget import FOLLOWING_SHARE, SITES_SHARE

#: The parts of a row for being counted, and for the outcome.
_COUNT, _VALUE = math.sqrt(0.2), math.sqrt(0.8)
#: A number counts up to this many standard deviations from its mean.
_REACH = 2


def bounds_in(agreement: Agreement) -> tuple[float, float]:
    """Return the public range of the outcome, to which each person's value is clipped."""
    bounds = agreement.outcome.bounds(agreement.settings)
    require(bounds, "lack of a range", "method")
    assert bounds
    return bounds


def shrunk(value: float, noise: float) -> float:
    """Return the best guess at a number between -1 and 1, usually within a third of zero."""
    return float(np.clip(value / (1 + (3 * noise) ** 2), -1, 1))


def require_by_site(values: Array, agreement: Agreement) -> None:
    require_floats(values, len(guarantee_in(agreement).sites))


def place_of(site: SiteData) -> int:
    return guarantee_in(site.agreement).sites.index(site.name)


def within_site(site: SiteData, targets: Array, site_means: Array) -> tuple[Array, Array]:
    """Return targets and weights from which the site's intercept is gone.

    A number loses its site's mean. For a diagnosis the commoner class is weighted down until the
    odds are even, which unlike an offset stays true when errors are clipped.
    """
    mean = site_means[place_of(site)]
    if site.agreement.outcome.is_number:
        return targets - mean, np.ones(len(targets))
    share = np.clip(mean, 0, 1)
    return targets, np.where(targets > 0, 1 - share, share) / max(share, 1 - share)


class AskSiteOutcomes(PrivateRequest):
    """A one and the outcome, in the place of the person's site. All sites add noise to each."""

    tells = "this site's numbers of cases and of controls, with noise"
    tells_of_a_number = "this site's mean outcome, with noise"
    keeps_sites_apart = True
    #: Of a number.
    scale: Scale | None = None

    @property
    def share(self) -> float:
        return SITES_SHARE - FOLLOWING_SHARE * (self.scale is not None)

    @property
    def unit(self) -> Scale:
        """What takes a target to between -1 and 1."""
        return Scale(deviation=_REACH) if self.scale else Scale(mean=0.5, deviation=0.5)

    def size(self, agreement: Agreement) -> int:
        return 2 * len(guarantee_in(agreement).sites)

    def rows(self, site: SiteData, memory: Memory) -> Iterator[Array]:
        truth = self.training(site).truth.clip(*bounds_in(site.agreement))
        values = self.unit.standard((self.scale or Scale()).standard(truth)).clip(-1, 1)
        rows = np.zeros((len(truth), self.size(site.agreement) // 2, 2))
        rows[:, place_of(site)] = np.column_stack([np.full(len(truth), _COUNT), _VALUE * values])
        yield rows.reshape(len(rows), self.size(site.agreement))


def find_site_means(
    coordinator: Coordinator, head_counts: Array, scale: Scale
) -> tuple[float, Array]:
    """Return the mean target, and each site's, shrunk as far as noise explains how they differ.

    ``head_counts`` are those who would train if nobody were excluded.
    """
    request = AskSiteOutcomes(scale=scale if coordinator.agreement.outcome.is_number else None)
    total, noise = release(coordinator, request)
    counted, sums = (total.reshape(-1, 2) / [_COUNT, _VALUE]).T
    people = np.clip(head_counts, counted - noise / _COUNT, counted + noise / _COUNT).clip(1)
    asked = head_counts > 0
    everybody = max(people @ asked, 1)
    overall = shrunk(sums @ asked / everybody, noise / _VALUE * asked.sum() ** 0.5 / everybody)
    gaps, noises = sums / people - overall, (noise / _VALUE / people) ** 2
    weights = asked * people**2
    between = max((gaps**2 - noises) @ weights / max(weights.sum(), 1), 0)
    # What is shrunk away is left for the scanner to explain, so clear differences stay whole.
    between *= (1 + between * weights.sum() / max(noises @ weights, 1e-30)) ** 2
    means, unit = (overall + asked * gaps * between / (between + noises)).clip(-1, 1), request.unit
    return unit.mean + unit.deviation * overall, unit.mean + unit.deviation * means
