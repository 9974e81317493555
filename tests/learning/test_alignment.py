"""Optimal transport and Procrustes rotation of prototypes."""

import numpy as np
import ot
import pytest
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group

from feddose.learning.alignment import procrustes, site_terms, step, transport


def rotated_sites(seed, columns, noise=0.02):
    rng = np.random.default_rng(seed)
    case = rng.standard_normal((30, columns))
    truth = np.stack([-case + 0.2 * rng.standard_normal(case.shape), case])
    rotations = ortho_group.rvs(columns, size=6, random_state=rng)
    return truth, truth @ rotations[:, None] + rng.normal(0, noise, (6, *truth.shape))


def aligned(sites, weights, steps):
    reference = None
    for _ in range(steps):
        terms = [site_terms(p, w, w > 0, reference) for p, w in zip(sites, weights, strict=True)]
        joined, reference = step({name: sum(each[name] for each in terms) for name in terms[0]})
    return joined, reference


@pytest.mark.parametrize("columns", [2, 4])
@pytest.mark.parametrize("seed", range(5))
def test_planted_rotations_are_recovered_with_each_row_in_its_region(seed, columns):
    truth, sites = rotated_sites(seed, columns)
    weights = np.ones((6, 2))
    sites[0, 1], weights[0, 1] = 0, 0
    joined, reference = aligned(sites, weights, steps=5)
    for site in sites[1:]:
        np.testing.assert_allclose(joined @ procrustes(site, reference).T, site, atol=0.12)
    np.testing.assert_allclose(joined @ joined.mT, truth @ truth.mT, atol=0.3)
    assert np.abs(aligned(sites, weights, steps=1)[0] - sites[1]).max() > 0.5


def test_procrustes_equals_scipys_on_the_stacked_classes():
    truth, sites = rotated_sites(0, 3, noise=1)
    expected = orthogonal_procrustes(sites[2].reshape(-1, 3), truth.reshape(-1, 3))[0]
    np.testing.assert_allclose(procrustes(sites[2], truth), expected)


def test_transport_is_pots_and_moves_a_point_only_when_that_is_worth_its_cost():
    reference, cloud = np.random.default_rng(0).standard_normal((2, 40, 2))
    cost = ot.dist(reference, cloud) + 2 * np.square(cloud).sum(axis=1).mean() * (1 - np.eye(40))
    carried = transport(reference, cloud)
    np.testing.assert_allclose(carried, 40 * ot.emd([], [], cost) @ cloud, atol=1e-9)
    assert 0 < (carried != cloud).any(axis=1).sum() < 40


def test_the_sites_weights_weight_the_prototypes_and_not_the_reference():
    truth, _ = rotated_sites(0, 2)
    joined, reference = aligned([truth, 5 * truth], np.array([[3.0, 3], [1, 1]]), steps=2)
    np.testing.assert_allclose(joined, 2 * truth, atol=1e-9)
    np.testing.assert_allclose(reference, 3 * truth, atol=1e-9)
