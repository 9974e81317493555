import math

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from scipy.stats import norm

from feddose.core.errors import InputError
from feddose.federation.noise import (
    MOST_RHO,
    epsilon_of,
    epsilon_of_replacing,
    rho_of,
    rho_of_shares,
)


def by_formula(rho, delta):
    """The best conversion over Renyi orders, with the orders searched by SciPy."""

    def at(log):
        order = 1 + math.exp(log)
        return order * rho + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)

    return minimize_scalar(at, bounds=(-10, 15), method="bounded").fun


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-5), (1, 1e-9), (3, 1e-5), (50, 1e-3)])
def test_a_budget_is_used_up_and_never_exceeded(epsilon, delta):
    rho = rho_of(epsilon, delta)
    assert epsilon * (1 - 1e-4) < epsilon_of(rho, delta) <= epsilon
    assert by_formula(rho, delta) == pytest.approx(epsilon, rel=1e-4)
    # The exact curve of a Gaussian of that cost, which no sound conversion may undercut.
    mu = math.sqrt(2 * rho)
    exact = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert delta / 30 < exact <= delta


def test_replacing_a_person_costs_as_a_sum_that_moves_twice_as_far():
    once, twice = (rho_of_shares(moved, 1.5, 1, 1) for moved in (1, 2))
    assert epsilon_of_replacing(once, 1e-5) == pytest.approx(by_formula(twice, 1e-5), rel=1e-6)


@pytest.mark.parametrize(("scale", "shares"), [(0.5, 2), (0.5, 6), (0.7, 3), (3.0, 4)])
def test_the_cost_of_shares_bounds_their_exact_divergence(scale, shares):
    one = -(np.arange(-60, 61) ** 2) / (2 * scale**2)
    logs = one = one - logsumexp(one)
    for _ in range(shares - 1):
        shifted = [
            np.pad(logs + weight, (at, len(one) - 1 - at), constant_values=-np.inf)
            for at, weight in enumerate(one)
        ]
        logs = logsumexp(shifted, axis=0)
    exact = max(
        logsumexp(order * logs[1:] + (1 - order) * logs[:-1]) / (order - 1) / order
        for order in (1.01, 1.5, 2, 4, 8)
    )
    assert exact <= rho_of_shares(1, scale, shares, 1) * (1 + 1e-9)
    if scale == 0.5:
        assert exact > 1 / (2 * shares * scale**2), "the plain Gaussian's cost would be too low"


def test_budgets_past_what_the_integers_carry():
    assert rho_of(1e300, 1e-5) == MOST_RHO
    with pytest.raises(InputError, match="larger epsilon"):
        rho_of(1e-9, 1e-12)
    with pytest.raises(ValueError, match="one half"):
        rho_of_shares(1, 0.4, 3, 1)
