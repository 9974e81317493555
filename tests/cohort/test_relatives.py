"""Synthetic families stay together in every split, permutation and resample."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddose.cohort.people import People
from feddose.cohort.splits import Split, permuted_labels, resampled_counts


@pytest.fixture(scope="module")
def related(make_cohort):
    person = make_cohort().people.members[0]

    def make(families):
        """From each family's labels. Also each person's family, as a number."""
        rows = [
            replace(person.participant, participant_id=f"{n}-{at}", label=label, family=f"F{n}")
            for n, labels in enumerate(families)
            for at, label in enumerate(labels)
        ]
        people = People(tuple(replace(person, participant=r, family=r.family) for r in rows))
        return people, np.repeat(np.arange(len(families)), list(map(len, families)))

    return make


def are_together(values, family):
    return (values == values[..., np.searchsorted(family, family)]).all()


FAMILIES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=5, max_size=30)


@given(families=FAMILIES, seed=st.integers(0, 1000))
def test_relatives_share_every_kind_of_fold(related, families, seed):
    people, family = related(families)
    split = Split(seed=seed, folds=3)
    for folds in (
        split.held_out(people),
        Split(seed=seed, folds=3, blind=True).held_out(people),
        Split(seed=seed, folds=3, quarters=2).training(people),
        split.inner_folds(people, 4, 2),
        split.kept_back(people, 4, 2),
    ):
        assert are_together(folds, family)


@given(seed=st.integers(0, 1000))
def test_large_and_mixed_families_leave_the_folds_even(related, seed):
    people, _ = related([[1] * 8, [0] * 8, [1, 0, 0, 0], [0, 1, 1, 1], *[[1], [0]] * 28])
    for fold in range(5):
        held = Split(seed=seed, folds=5, fold=fold).held_out(people)
        assert np.bincount(people.labels[held].astype(int)).tolist() == [8, 8]


def test_a_blind_fold_follows_from_a_person_s_own_row(related):
    people, _ = related([[0, 1]] * 30)
    split = Split(seed=0, folds=2, blind=True)
    alone = [
        replace(each, family="", participant=replace(each.participant, family=each.family.lower()))
        for each in people.members
    ]
    held = split.held_out(people)
    assert 0 < held.sum() < 60
    assert [split.held_out(People((each,)))[0] for each in alone] == held.tolist()


def test_permutations_swap_whole_families_and_relatives_within_them(related):
    people, family = related([[1, 1], [0, 0]] * 5 + [[1, 1, 1], [0, 0, 0]])
    shuffled = permuted_labels(people, 400, np.random.default_rng(0))
    assert are_together(shuffled, family)
    assert (shuffled.sum(axis=1) == 13).all()
    assert shuffled.mean(axis=0) == pytest.approx(0.5, abs=0.1)
    discordant = permuted_labels(related([[1, 0]] * 10)[0], 400, np.random.default_rng(0))
    assert (discordant[:, ::2] + discordant[:, 1::2] == 1).all()
    assert discordant.mean(axis=0) == pytest.approx(0.5, abs=0.1)


def test_a_resample_draws_whole_families(related, make_cohort):
    people, family = related([[1, 1, 0], [0], [1, 0]] * 10)
    counts = resampled_counts(people, 500, np.random.default_rng(0))
    assert are_together(counts, family)
    assert counts.mean(axis=0) == pytest.approx(1, abs=0.2)
    unrelated = resampled_counts(make_cohort().people, 5, np.random.default_rng(0))
    assert (unrelated == np.random.default_rng(0).multinomial(90, [1 / 90] * 90, 5)).all()
