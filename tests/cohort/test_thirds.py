"""A column's thirds do not depend on its zero or its unit."""

from dataclasses import replace

import numpy as np
import pytest

from feddose.cohort.people import People
from feddose.cohort.variables import group_of, spelled_out
from feddose.study.spec.settings import Subgroups


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e9, 1), (0, 1e-9), (0, 1e9)])
def test_thirds_are_the_same_people_under_three_names(make_cohort, offset, unit):
    members = (
        replace(p, participant=replace(p.participant, columns={"x": repr(offset + unit * at)}))
        for at, p in enumerate(make_cohort().people.members)
    )
    people = People(tuple(members))
    groups = spelled_out(Subgroups(column="x"), people)
    assert len(set(groups.names())) == 3 and len(set(groups.names()[1].split(" to under "))) == 2
    assert (group_of(people, groups) == np.arange(90) // 30).all()
