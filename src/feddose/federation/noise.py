"""Differential privacy for a sum: bound each person, add up exactly, add noise, and account for it.

OpenDP gives the cost of a discrete Gaussian, and turns a cost into (epsilon, delta).

All three steps are on integers, so no floating-point error carries anything about a person.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError

#: A budget outside these needs noise too wide, or too narrow, for the integers that carry it.
LEAST_RHO = 1e-10
MOST_RHO = 1e4
_DIGITS = 6


def discrete_gaussian(scale: float) -> Any:
    """OpenDP's measurement that adds discrete Gaussian noise to a vector of integers."""
    from opendp.domains import atom_domain, vector_domain
    from opendp.measurements import make_gaussian
    from opendp.metrics import l2_distance
    from opendp.mod import enable_features

    enable_features("contrib")
    return make_gaussian(vector_domain(atom_domain(T="i64")), l2_distance(T="f64"), scale)


def rho_of_shares(sensitivity: float, scale: float, shares: int, size: int) -> float:
    """The cost of ``size`` integers under a sum of ``shares`` discrete Gaussians of this scale.

    Such a sum is not quite a discrete Gaussian. By Kairouz, Liu and Steinke (2021, theorem 1),
    ``sqrt(2 rho) <= sensitivity / (sqrt(shares) scale) + tau sqrt(size)``, where
    ``tau = 10 sum_{0 < k < shares} exp(-2 pi^2 scale^2 k / (k + 1))`` and the scale is 1/2 or more.
    """
    if scale < 0.5:
        raise ValueError("shares of noise need a scale of one half or more")
    whole = discrete_gaussian(scale * math.sqrt(shares)).map(float(sensitivity))
    tau = 10 * sum(math.exp(-2 * (math.pi * scale) ** 2 * k / (k + 1)) for k in range(1, shares))
    return (math.sqrt(2 * whole) + tau * math.sqrt(size)) ** 2 / 2


@lru_cache(maxsize=256)
def epsilon_of(rho: float, delta: float) -> float:
    from opendp.combinators import make_zCDP_to_approxDP

    if not rho:
        return 0.0
    converted: Any = make_zCDP_to_approxDP(discrete_gaussian(1.0))
    return float(converted.map(math.sqrt(2 * rho)).epsilon(delta))


def epsilon_of_replacing(rho: float, delta: float) -> float:
    """For swapping one person for another, which moves a sum twice as far as removing one."""
    return epsilon_of(4 * rho, delta)


@lru_cache(maxsize=64)
def rho_of(epsilon: float, delta: float) -> float:
    """The most that (epsilon, delta) allows, in six digits so that every machine agrees."""
    from scipy.optimize import brentq

    if epsilon_of(MOST_RHO, delta) <= epsilon:
        return MOST_RHO
    if epsilon_of(2 * LEAST_RHO, delta) > epsilon:
        raise InputError(
            f"epsilon {epsilon:g} with delta {delta:g} needs more noise than a sum can carry. "
            "Give a larger epsilon: 1 to 8 is usual."
        )
    ends = math.log(LEAST_RHO), math.log(MOST_RHO)
    root = math.exp(
        brentq(lambda log: epsilon_of(math.exp(log), delta) - epsilon, *ends, xtol=1e-9)
    )
    decimals = _DIGITS - 1 - math.floor(math.log10(root))
    return float(math.floor(root * (1 - 1e-8) * 10**decimals) / 10**decimals)


Integers = NDArray[np.int64]

#: The length, in integers, of the most that one person adds to a sum: its sensitivity.
UNIT = 2**20
#: Far more than the rounding error of a length or a scale in double precision.
_SLACK = 1e-9


def bounded_sum(rows: NDArray[Any]) -> Integers:
    """The sum of people's rows (people x size), in which no row is longer than ``UNIT``.

    A row longer than 1 is shortened to 1, and one that is not finite counts as nothing. Each is
    rounded towards zero before it is added, so rounding adds nothing to the sensitivity.
    """
    with np.errstate(all="ignore"):
        rows = rows.astype(np.float64)
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        rows *= (UNIT * (1 - _SLACK) / np.maximum(lengths, 1))[:, None]
    total: Integers = np.where(np.isfinite(lengths)[:, None], rows, 0).astype(np.int64).sum(axis=0)
    return total


def draw(scale: float, size: int) -> Integers:
    """Discrete Gaussian noise from OpenDP's exact sampler, which no seed can replay."""
    return np.array(discrete_gaussian(scale)(np.zeros(size, dtype=np.int64)), dtype=np.int64)


@dataclass(frozen=True)
class SharedNoise:
    """Noise that costs a ``bounded_sum`` no more than ``rho``, once ``shares`` sites add theirs."""

    rho: float
    shares: int
    size: int

    def __post_init__(self) -> None:
        if rho_of_shares(UNIT, self.scale, self.shares, self.size) > self.rho:
            raise ValueError("the noise is too narrow to be shared among so many sites")

    @property
    def scale(self) -> float:
        """Of one site's share, in integers."""
        return UNIT * (1 + _SLACK) / math.sqrt(2 * self.rho * self.shares)

    def draw(self, sites: int = 1) -> Integers:
        """One site's share, or in one draw as much as ``sites`` shares add up to."""
        return draw(self.scale * math.sqrt(sites), self.size)
