import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddose.federation.fixed_point import PastBoundError, Quantity, counts


@given(
    sites=st.integers(1, 128),
    bound=st.sampled_from([0.3, 1, 1024, 1e9]),
    step=st.sampled_from([0, 1e-4, 1]),
)
def test_a_total_is_the_real_one_to_its_step_and_never_wraps(sites, bound, step):
    quantity = Quantity((40,), bound, step)
    values = np.random.default_rng(sites).uniform(-bound, bound, (sites, 40))
    values[:, :2] = -bound, bound
    words = [quantity.to_words(own, sites) for own in values]
    total = quantity.from_words(np.sum(words, axis=0, dtype=words[0].dtype), sites)
    allowed = sites * max(step / 2, bound * sites * 1e-15)
    np.testing.assert_allclose(total, values.sum(axis=0), atol=allowed, rtol=0)


def test_counts_are_exact_and_take_32_bits():
    words = counts(3).to_words(np.array([0, 7, 2**23]), 100)
    assert words.dtype == np.uint32
    assert counts(3).from_words(100 * words, 100).tolist() == [0, 700, 100 * 2**23]


@pytest.mark.parametrize("value", [1.001, -1.001, np.nan, np.inf])
def test_a_value_past_its_bound_is_refused(value):
    with pytest.raises(PastBoundError):
        Quantity((2,), bound=1).to_words(np.array([0, value]), 3)
