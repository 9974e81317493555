"""The column of families in synthetic tables."""

import pytest

from feddose.cohort.variables import selected
from feddose.core.errors import InputError
from feddose.study.load import load_study

PAIRS = ["a", "A", "7", "7.0", "n/a", "n/a", "c", "d"]


def study(lab, tables="", heading="family_id", cells=PAIRS):
    rows = [row | {heading: cell} for row, cell in zip(lab.rows(len(cells)), cells, strict=True)]
    return lab.study(rows, tables)


def test_relatives_are_one_family_however_its_id_is_spelt(lab):
    scans = lab.screen(study(lab, "columns.family = 'Family ID'")).scans
    families = {scan.participant.participant_id: scan.family for scan in scans}
    assert [families[f"p{n}"][1] for n in range(8)] == list("00224567")


@pytest.mark.parametrize("heading", ["family", "FamID", "rel_family_id", "Mother_ID", "twin pair"])
def test_a_plain_column_of_families_is_used_unless_the_study_declines_it(lab, heading):
    def families(tables):
        return [e.participant.family for e in load_study(study(lab, tables, heading)).entries]

    assert families("") == ["A", "A", "7", "7", None, None, "c", "d"]
    assert set(families("columns.family = ''")) == {None}
    private = load_study(study(lab, "privacy.epsilon = 1.0", heading))
    assert {entry.participant.family for entry in private.entries} == {None}
    assert f"{heading!r} looks like a family's id, and is not used" in private.warnings[0]


def test_a_few_large_groups_are_not_taken_for_families_unasked(lab):
    loaded = load_study(study(lab, heading="family", cells="012" * 6))
    assert {entry.participant.family for entry in loaded.entries} == {None}
    assert "is not used" in loaded.warnings[0]


def test_a_code_for_no_family_stops_the_run_until_it_is_settled(lab):
    cells = [*"aabbcc", *"0" * 10]
    with pytest.raises(InputError, match=r"'family' = \[0\] under \[gaps\]"):
        selected(load_study(study(lab, cells=cells)))
    entries = selected(load_study(study(lab, "gaps.family = [0]", cells=cells))).entries
    assert {entry.participant.family for entry in entries} == {*"abc", None}


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("family_income", PAIRS), ("siblings", PAIRS), ("family", "ynynynyn"), ("fid", "abcdefgh")],
)
def test_other_columns_are_not_taken_for_families(lab, heading, cells):
    assert not load_study(study(lab, "", heading, cells)).warnings


def test_a_family_at_two_sites_is_named(lab):
    (warning,) = load_study(study(lab, "columns.family = 'family_id'", cells="abac")).warnings
    assert "1 family is at two sites or more: 'a'" in warning


def test_a_named_column_must_exist_except_to_predict(lab):
    path = study(lab, "columns.family = 'kin'")
    with pytest.raises(InputError, match="no column is named 'kin'"):
        load_study(path)
    assert len(load_study(path, need_diagnosis=False).entries) == 8
