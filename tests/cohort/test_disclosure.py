"""The rule on what is written."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feddose.cohort.disclosure import (
    as_printed,
    dominated,
    joined_bins,
    shareable_contributions,
    shareable_parts,
    shareable_summands,
)

SIZES = st.lists(st.integers(0, 12), min_size=1, max_size=6).map(np.array)


@settings(max_examples=200)
@given(SIZES, st.integers(1, 7))
def test_no_small_group_is_given_or_left_to_subtraction(sizes, minimum):
    shown = shareable_parts(sizes, minimum)
    assert (sizes[shown] >= minimum).all()
    assert sizes[~shown].sum() not in range(1, minimum) or not shown.any()
    if sizes[sizes > 0].min(initial=minimum) >= minimum:
        assert (shown == (sizes > 0)).all()


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=6))
def test_the_sites_that_are_not_given_have_no_small_cell_between_them(cells):
    def may_give(counts):
        return not {*counts.tolist()} & {1, 2, 3, 4}

    # The last site is in the total, and states nothing.
    total, stating = np.sum(cells, axis=0), np.array(cells)[:-1]
    shown = shareable_summands(stating, total, may_give)
    assert all(map(may_give, stating[shown]))
    assert may_give(total - stating[shown].sum(axis=0)) or not shown.any()
    assert shown.all() or not all(map(may_give, np.array(cells)))


def test_a_group_of_nearly_everybody_is_withheld_and_a_missing_value_hides_no_other():
    assert shareable_parts(np.array([48, 0]), 5, whole=50).tolist() == [False, False]
    assert shareable_parts(np.array([28, 20]), 5, whole=50).tolist() == [True, True]
    assert shareable_parts(np.array([50, 0]), 5, whole=50).tolist() == [True, False]


@settings(max_examples=200)
@given(SIZES, st.integers(1, 7))
def test_joined_bins_hold_everybody_and_none_holds_a_few(sizes, minimum):
    runs = joined_bins(sizes, minimum)
    assert [at for run in runs for at in run] == list(range(len(sizes)))
    assert min(sizes[run].sum() for run in runs) >= min(minimum, sizes.sum())


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=30))
def test_whoever_has_over_half_of_a_mean_dominates_it(others):
    weights = np.array([1.01 * sum(others), *others])
    assert dominated(weights.sum(), weights @ weights, 5)
    assert not dominated(weights.sum(), weights @ weights, 1)
    assert not dominated(5.0, 5.0, 5)


@pytest.mark.parametrize(
    ("mean", "printed"), [(17.0345, 17.0), (0.12345, 0.123), (-1234.56, -1235), (0, 0)]
)
def test_a_mean_keeps_three_digits_or_its_whole_number(mean, printed):
    assert as_printed(mean) == printed


@settings(max_examples=200)
@given(st.lists(st.lists(st.floats(0.01, 1), min_size=1, max_size=9), min_size=2, max_size=6))
def test_nobody_dominates_the_sites_that_are_not_given(people):
    # The last site is in the total, and states nothing.
    weights, squares = np.array([[sum(site), np.square(site).sum()] for site in people]).T
    asked, silent = ~dominated(weights, squares, 5)[:-1], np.array([weights[-1], squares[-1]])
    shown = shareable_contributions(asked, weights[:-1], squares[:-1], silent, 5)
    hidden = np.append(~shown, True)
    assert not dominated(weights[hidden].sum(), squares[hidden].sum(), 5) or not shown.any()
    assert (shown <= asked).all() and (shown.all() or dominated(weights, squares, 5).any())
