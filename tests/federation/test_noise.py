import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import kstest

from feddose.federation.noise import UNIT, SharedNoise, bounded_sum


@settings(max_examples=100, derandomize=True, deadline=None)
@given(arrays(np.float64, (3, 7), elements=st.floats() | st.floats(-1, 1)))
def test_no_row_moves_the_sum_by_more_than_the_unit(rows):
    moved = bounded_sum(rows) - bounded_sum(rows[1:])
    assert sum(int(each) ** 2 for each in moved) <= UNIT**2


def test_short_rows_are_kept_long_ones_shortened_and_broken_ones_dropped():
    rows = np.array([[0.3, -0.4], [30, 40], [np.nan, 1], [1, np.inf]])
    np.testing.assert_allclose(bounded_sum(rows) / UNIT, [0.9, 0.4], atol=1e-5)
    assert bounded_sum(rows[:0]).tolist() == [0, 0]


def test_the_shares_add_up_to_the_noise_that_the_cost_demands():
    noise = SharedNoise(rho=0.125, shares=3, size=2000)
    for total in (noise.draw() + noise.draw() + noise.draw(), noise.draw(sites=3)):
        # The sampler takes no seed, so these fail by chance about once in a billion runs.
        assert total.std() / UNIT == pytest.approx(2, rel=0.1)
        assert kstest(total / UNIT / 2, "norm").pvalue > 1e-10


def test_noise_is_fresh_whatever_is_seeded():
    noise = SharedNoise(rho=1, shares=1, size=4)
    assert (noise.draw() != noise.draw()).any()


def test_noise_too_narrow_to_share_is_refused():
    with pytest.raises(ValueError, match="too narrow"):
        SharedNoise(rho=5e10, shares=20, size=1000)
