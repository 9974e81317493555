"""A number's folds, halves and sums."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddose.cohort.outcome import CONTINUOUS
from feddose.cohort.splits import Split
from feddose.federation.fixed_point import from_wide, to_wide, wide
from feddose.learning.scoring.tally import band_edges


@pytest.mark.parametrize("values", [[1, 2, 3, 4], [0, 0, 0, 5, 9], [1, 2, 9, 9, 9]])
def test_both_halves_have_people_at_a_floor_and_at_a_ceiling(values):
    upper = CONTINUOUS.classes(values := np.array(values)) == 1
    assert min(upper.sum(), (~upper).sum()) == 2 and values[upper].min() > values[~upper].max()


def test_the_edges_of_the_bands_are_round():
    edges = {edge for mean in np.linspace(15, 19, 41) for edge in band_edges(mean, 8 + mean / 9)}
    assert all(edge % 5 == 0 for edge in edges)


def test_folds_share_the_values_evenly_and_differ_between_repeats(make_cohort):
    people = make_cohort(outcome="score", sites=1, regions=12, volumes=60).people
    first, second = (
        np.argmax([Split(seed=0, repeat=r, folds=5, fold=f).held_out(people) for f in range(5)], 0)
        for r in (0, 1)
    )
    assert (np.sort(first[np.argsort(people.truth)].reshape(-1, 5)) == np.arange(5)).all()
    assert len(set(zip(first, second, strict=True))) > 5


@given(st.lists(st.floats(1, 9), min_size=3, max_size=3), st.integers(-24, 28))
def test_a_sum_of_wide_numbers_keeps_its_digits_at_any_size(digits, exponent):
    values, quantity = np.array(digits) * [1, -0.1, 1] * 10.0**exponent, wide()
    words = sum(quantity.to_words(to_wide(each), 3) for each in values)
    assert from_wide(quantity.from_words(words, 3)) == pytest.approx(values.sum(), rel=1e-9, abs=0)
