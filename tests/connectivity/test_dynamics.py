"""Drift and fluctuation follow changes in time, and nothing that a stationary scan has."""

import numpy as np
import pytest
from scipy.signal import lfilter

from feddose.connectivity.dynamics import drift_and_fluctuation, influences
from feddose.study.scans.scan import scan_from_array

NETWORKS, WIDTH = np.repeat(range(3), 3), 30
A_WITH_B = 1


def drawn(rng, volumes=150, *, coupling=0.0, smoothness=0.3, censored=0.0):
    """``coupling`` joins the first two networks. Like ``censored``, it may change with time."""
    noise = lfilter([1], [1, -smoothness], rng.normal(size=(volumes + 20, 12)), axis=0)[20:]
    signals = noise[:, 9:].copy()
    signals[:, 1] = coupling * signals[:, 0] + np.sqrt(1 - coupling**2) * signals[:, 1]
    series = 0.7 * noise[:, :9] + signals[:, NETWORKS]
    series[rng.random(volumes) < censored] = 0
    return scan_from_array(series, tr=2)


def measured(count, length=None, **design):
    rng = np.random.default_rng(0)
    scans = (drawn(rng, **design) for _ in range(count))
    return np.array([drift_and_fluctuation(scan, NETWORKS, WIDTH, length) for scan in scans])


def test_an_influence_is_the_change_in_a_pairs_mean_correlation_with_a_volumes_weight():
    scan = drawn(np.random.default_rng(0), 40, coupling=0.5)

    def means(extra):
        covariance = np.cov(scan.series.T, aweights=1 + extra * (np.arange(40) == 7))
        r = covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2))
        return np.array([r[np.triu_indices(3, 1)].mean(), r[:3, 3:6].mean()])

    expected = 40 * (means(1e-6) - means(0)) / 1e-6
    np.testing.assert_allclose(influences(scan, NETWORKS)[7, :2], expected, atol=1e-4)


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"coupling": 0.9},
        {"volumes": 60},
        {"smoothness": 0.6},
        {"smoothness": 0.6, "censored": np.linspace(0, 0.6, 150)},
    ],
    ids=["plain", "strongly coupled", "short", "smooth", "censored late"],
)
def test_both_average_zero_in_a_stationary_scan(design):
    values = measured(500, **design)
    assert (np.abs(values.mean(axis=(0, 2))) < 0.06 * values.std(axis=(0, 2))).all()


def test_drift_is_the_rise_in_correlation_from_start_to_end():
    drift = measured(200, coupling=np.linspace(-0.3, 0.3, 150))[:, 0].mean(axis=0)
    assert drift[A_WITH_B] == pytest.approx(0.6 / 1.49, abs=0.05)
    assert np.abs(np.delete(drift, A_WITH_B)).max() < 0.05


@pytest.mark.parametrize("measure", ["drift", "fluctuation"])
def test_the_same_changes_give_the_same_measure_in_a_longer_scan(measure):
    def mean(volumes):
        times = np.arange(volumes)
        coupling = times / 300 - 0.4 if measure == "drift" else 0.6 * (-1) ** (times // 30)
        values = measured(300, 120, volumes=volumes, coupling=coupling)
        return values[:, ["drift", "fluctuation"].index(measure), A_WITH_B].mean()

    assert 0.2 < mean(120) == pytest.approx(mean(240), rel=0.15)


def test_a_pair_without_edges_and_a_scan_of_a_few_blocks_have_no_value():
    series = drawn(np.random.default_rng(0)).series
    series[:, 1:3] = 0
    values = drift_and_fluctuation(scan_from_array(series, tr=2), NETWORKS, WIDTH)
    assert np.isnan(values[:, 0]).all() and np.isfinite(values[:, 1:]).all()
    short = drift_and_fluctuation(scan_from_array(series[:20], tr=2), NETWORKS, WIDTH)
    assert np.isnan(short[1]).all()
