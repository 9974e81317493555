import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyriemann.geometry.base import logm

from feddose import InputError, window_logs
from feddose.connectivity.edges import CPU
from feddose.connectivity.logarithm import log_ratio

# Wide white noise draws the hint that it may be transposed.
pytestmark = pytest.mark.filterwarnings("ignore:The series")


def series(volumes, regions, shared=1.0, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((volumes, regions)) + shared * rng.standard_normal((volumes, 1))


def oracle(window, shrinkage):
    varies = np.ptp(window, axis=0) > 0
    correlation = np.zeros((len(varies), len(varies)))
    correlation[np.ix_(varies, varies)] = np.corrcoef(window[:, varies].T)
    return logm((1 - shrinkage) * correlation + shrinkage * np.eye(len(varies)))


def assert_matches(values, width, stride, shrinkage):
    logs = window_logs(values, tr=2, window=2 * width, step=2 * stride, shrinkage=shrinkage)
    starts = range(0, len(values) - width + 1, stride)
    expected = [oracle(values[start : start + width], shrinkage) for start in starts]
    np.testing.assert_allclose(logs, expected, atol=1e-5, rtol=0)


@given(
    width=st.integers(3, 70),
    regions=st.integers(2, 90),
    shrinkage=st.sampled_from([0.001, 0.01, 0.05, 0.1, 0.5, 0.99]),
    shared=st.sampled_from([0, 1, 30]),
)
def test_logarithms_equal_pyriemanns(width, regions, shrinkage, shared):
    assert_matches(series(width + 9, regions, shared), width, 4, shrinkage)


@pytest.mark.parametrize(("width", "regions"), [(30, 200), (30, 400), (126, 116), (250, 16)])
@pytest.mark.parametrize("shared", [0, 3])
def test_logarithms_at_real_sizes_with_empty_regions(width, regions, shared):
    values = series(width + 10, regions, shared)
    values[:, 3], values[:, 7] = 0, 9876.5
    assert_matches(values, width, 5, 0.1)


def test_units_and_baselines_do_not_matter():
    assert_matches(series(50, 20) * np.logspace(-9, 9, 20), 30, 10, 0.1)
    assert_matches(series(50, 20) + 1e6, 30, 10, 0.1)


def test_a_region_that_is_flat_in_one_window_is_empty_there():
    values = series(60, 8)
    values[:30, 2] = 0.1
    assert_matches(values, 30, 15, 0.1)


def test_censored_volumes_leave_their_windows():
    values = series(90, 12)
    values[[4, 5]], values[30:50] = 0, 0
    logs = window_logs(values, tr=1, window=30, step=30, shrinkage=0.1)
    expected = [oracle(np.delete(values[:30], [4, 5], axis=0), 0.1), oracle(values[60:], 0.1)]
    np.testing.assert_allclose(logs, expected, atol=1e-5)


def test_the_quadrature_is_right_over_the_whole_spectrum():
    values = np.append(0, np.geomspace(1e-6, 1000, 500))
    ratios = log_ratio(values[:, None, None], 9.0, 1000, CPU).ravel()
    np.testing.assert_allclose(ratios * values, np.log1p(9 * values), atol=3e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"window": 500}, "no window"), ({"shrinkage": 0}, "shrinkage"), ({"tr": 2000}, "TR")],
)
def test_mistakes_name_their_cause(change, cause):
    with pytest.raises(InputError, match=cause):
        window_logs(series(60, 5), **{"tr": 2} | change)


def test_a_real_scan(shared_data):
    with np.load(shared_data / "abide1" / "packed" / "OHSU.npz") as site:
        assert_matches(site[site.files[0]].astype(float), 24, 12, 0.1)
