"""Folds and inner folds of synthetic people."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feddose.cohort.people import People
from feddose.cohort.splits import Split


@given(seed=st.integers(0, 1000), folds=st.integers(2, 7))
def test_folds_partition_each_site_and_class_evenly(make_cohort, seed, folds):
    people = make_cohort(confounding=0.3).people
    held = np.array([Split(seed=seed, folds=folds, fold=k).held_out(people) for k in range(folds)])
    assert (held.sum(axis=0) == 1).all()
    for members in people.by_site().values():
        for group in (members, members & (people.labels == 0), members & (people.labels == 1)):
            assert np.ptp(held[:, group].sum(axis=1)) <= 1


@given(seed=st.integers(0, 1000))
def test_a_family_shares_a_fold_even_with_opposite_labels(make_cohort, seed):
    members = list(make_cohort().people.members)
    members[29] = replace(members[29], family=members[0].family)
    people, split = People(tuple(members)), Split(seed=seed, folds=2)
    for folds in (split.held_out(people), split.inner_folds(people, 4, 5)):
        assert folds[0] == folds[29]


@given(cases=st.integers(3, 15), controls=st.integers(3, 15))
def test_no_inner_fold_is_under_the_minimum_or_has_a_class_of_one_or_two(
    make_cohort, cases, controls
):
    site = make_cohort().people.take(slice(30))
    of_class = [np.flatnonzero(site.labels == label) for label in (1, 0)]
    people = site.take(np.append(of_class[0][:cases], of_class[1][:controls]))
    folds = Split(seed=0).inner_folds(people, 4, 5)
    sizes, by_class = np.bincount(folds), np.bincount(2 * folds + people.labels.astype(int))
    assert sizes[sizes > 0].min() >= 5
    assert by_class[by_class > 0].min() >= 3
    assert (sizes > 0).sum() == min(4, cases // 3, controls // 3)
