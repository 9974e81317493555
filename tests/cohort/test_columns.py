"""Any column of the participants table, as a selection, as groups or as a confound."""

from dataclasses import replace

import numpy as np
import pytest

from feddose import InputError, simulate
from feddose.cohort.people import People
from feddose.cohort.splits import Split
from feddose.cohort.variables import centred_ranks, confound, group_of, selected, spelled_out
from feddose.study.load import load_study
from feddose.study.spec.settings import Subgroups


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return simulate(
        tmp_path_factory.mktemp("s"), sites=3, people_per_site=8, regions=12, volumes=40
    )


def kept(study, *only):
    chosen = selected(load_study(study, overrides=[f"analysis.only={list(only)}"]))
    assert len(chosen.entries) + len(chosen.excluded) == 24
    return {(each.participant.site, each.participant.sex) for each in chosen.entries}


def test_values_of_one_column_are_alternatives_and_all_columns_must_match(study):
    ids = kept(study, "Site = SITE01", "site=site03", "sex=m")
    assert ids == {("site01", "M"), ("site03", "M")}


@pytest.mark.parametrize(
    ("only", "cause"),
    [
        (["hospital=a"], "no column 'hospital'.*'scanner_vendor'"),
        (["scanner_vendor=GE", "scanner_vendor=Canon"], "'Canon'. Its values are 'GE', 'Philips'"),
        (["site=site01", "scanner_vendor=GE"], "Nobody meets"),
        (["sex"], "COLUMN=VALUE"),
    ],
)
def test_a_wrong_selection_lists_what_exists(study, only, cause):
    with pytest.raises(InputError, match=cause):
        kept(study, *only)


def with_column(make_cohort, texts):
    pairs = zip(make_cohort().people.members, texts, strict=False)
    rows = ((person, replace(person.participant, columns={"x": text})) for person, text in pairs)
    return People(tuple(replace(person, participant=row) for person, row in rows))


def test_groups_are_a_column_s_values_or_its_thirds(make_cohort):
    people = with_column(make_cohort, ["L", "r", "R", "n/a", "-9999", None])
    assert group_of(people, spelled_out(Subgroups(column="x"), people)).tolist() == [
        0,
        1,
        1,
        -1,
        -1,
        -1,
    ]
    people = with_column(make_cohort, [f"{n},5" for n in range(12)])
    thirds = group_of(people, spelled_out(Subgroups(column="X"), people))
    assert thirds.tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_a_confound_is_numbers_or_two_words(make_cohort):
    values = confound(with_column(make_cohort, ["Yes", "no", "", "yes"]), "x")
    np.testing.assert_array_equal(values, [1, 0, np.nan, 1])
    with pytest.raises(InputError, match="with 'low'"):
        confound(with_column(make_cohort, ["1", "2", "low"]), "x")


def test_a_column_is_adjusted_for_wherever_it_varies():
    assert centred_ranks(np.array([0.0] * 20 + [1])).any()
    assert not centred_ranks(np.array([0.0] * 20 + [np.nan])).any()


def test_shares_of_the_training_people_are_nested_and_spare_the_held_out(make_cohort):
    people = make_cohort(unequal=True).people
    quarter, half, whole = (Split(seed=0, folds=5, quarters=q).training(people) for q in (1, 2, 4))
    assert (quarter <= half).all()
    assert (half <= whole).all()
    assert [mask.sum() for mask in (quarter, half, whole)] == [22, 44, 88]
