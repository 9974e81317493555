"""``benchmarks/association_null.py`` has the long studies of these tests' level."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from feddose.stats.least_squares import solve
from feddose.stats.robust import Sample, distance, resampled
from feddose.stats.rows import max_corrected

FIRST = [[0]]


def drawn(x, y, families=None, count=199, seed=0, terms=FIRST):
    sample = Sample(x, y.__getitem__, y.shape[1], families or [[at] for at in range(len(x))])
    slopes = solve(sample.products).slopes
    draws, covariances = resampled(sample, slopes, terms, count, np.random.default_rng(seed))
    return slopes.estimates[terms[0]], draws[0], covariances[0]


def test_a_resample_gives_signs_to_the_residuals_of_the_model_without_the_term():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(7, 2)), rng.normal(size=(7, 1))
    others = np.column_stack([np.ones(7), x[:, 1]])
    remainder = np.eye(7) - others @ np.linalg.pinv(others)
    weights = remainder @ x[:, 0] / (x[:, 0] @ remainder @ x[:, 0])
    scores = weights * (remainder @ y[:, 0]) / np.sqrt(remainder.diagonal())
    _, draws, covariance = drawn(x, y, count=2000)
    every = np.sort(np.array(list(product([-1, 1], repeat=7))) @ scores)
    np.testing.assert_allclose(np.unique(draws.round(12)), every, atol=1e-5)
    assert covariance.item() == pytest.approx(scores @ scores, 1e-5)


def test_a_joint_statistic_does_not_depend_on_the_order_of_the_columns():
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(30, 3)) @ rng.normal(size=(3, 3)), rng.normal(size=(30, 4))
    estimates, _, covariance = drawn(x, y, terms=[[0, 1]])
    expected = [b @ np.linalg.solve(c, b) for b, c in zip(estimates.T, covariance.T, strict=True)]
    np.testing.assert_allclose(distance(estimates, covariance) ** 2, expected)
    np.testing.assert_allclose(distance(estimates[::-1], covariance[::-1, ::-1]) ** 2, expected)


def cases_only_covariate(rng):
    cases = np.arange(60) % 2
    return np.column_stack([cases, cases * (rng.random(60) < 0.8)]), rng.normal(size=(60, 20)), None


def a_noisy_tenth(rng):
    marked = np.arange(100)[:, None] < 10
    return marked * 1.0, rng.normal(size=(100, 20)) * (1 + 2 * marked), None


def triplets(rng):
    x, y = (rng.normal(size=(25, width)).repeat(3, axis=0) for width in (2, 20))
    return x, y + 0.3 * rng.normal(size=y.shape), np.arange(75).reshape(25, 3).tolist()


@pytest.mark.parametrize("design", [cases_only_covariate, a_noisy_tenth, triplets])
def test_the_maximum_statistic_keeps_its_level(design):
    least = []
    for seed in range(200):
        estimates, draws, covariance = drawn(*design(np.random.default_rng(seed)), seed=seed)
        maxima = distance(draws, covariance).max(axis=1)
        least.append(max_corrected(distance(estimates, covariance), maxima).min())
    assert (np.array(least) <= 0.05).sum() <= stats.binom.ppf(0.995, 200, 0.05)
    assert 0.4 < np.mean(least) < 0.65
